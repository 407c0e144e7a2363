"""Runs scenarios, one or many on all cores, compiling their policies first. Every simulation goes through here."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from kvsim.parallel import parallel_map
from kvsim.plain import INLINE, to_dict
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.policy.prepare import compiled_if_it_pays, pressing_capacity
from kvsim.policy.rule_contracts import ADMISSION, PARTS, ROUTING
from kvsim.serving.config import DEFAULT_ROUTER, SIZES, Setup
from kvsim.serving.engine.serve import Served, serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.measures import NO_TARGET, ServingMeasures, listed, measure, per_request
from kvsim.serving.scenario import Lookups, Scenario
from kvsim.serving.sessions import on_an_idle_engine
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions
from kvsim.sizes import blocks_or_none

Result = TypeVar("Result")
# An engine evicts for each chunk and each block of output, so it calls a policy this much more often than a replay.
_CALLS_A_REQUEST = 3


@dataclass(frozen=True)
class SimulationRow:
    """`settings` are those of `setting_columns`. A row of several seeds has `intervals`, as `over_seeds` gives them."""

    settings: Mapping[str, Any] = field(metadata=INLINE)
    gpus: int | None
    measures: ServingMeasures = field(metadata=INLINE)
    duration_seconds: float | None
    warmup_seconds: float | None
    mean_plays_per_session: float
    """How often a session was played, warm-up included, over those that were played at all."""
    max_plays_per_session: int
    compiled: bool
    synthetic: bool
    intervals: Mapping[str, float | None] = field(default_factory=dict, metadata=INLINE)

    @property
    def replicas(self) -> int:
        return self.settings["replicas"]

    @property
    def agents(self) -> int | None:
        return self.settings["agents"]

    @property
    def capacity_blocks(self) -> int | None:
        return self.settings["capacity_blocks"]

    def figure(self, name: str) -> tuple[float | None, float | None]:
        """A measure, and half the width of its interval over several seeds."""
        value, low, high = (
            to_dict(self.measures)[name],
            *(self.intervals.get(f"{name}_{end}") for end in ("low", "high")),
        )
        # One end may have been cut off at what is possible.
        return value, None if low is None or high is None else max(high - value, value - low)


@dataclass(frozen=True)
class Simulated:
    """`arrivals` is what `per_request` gives, where that was asked for."""

    row: SimulationRow
    arrivals: dict[str, np.ndarray]

    @property
    def requests(self) -> dict[str, np.ndarray]:
        """Those that finished."""
        return listed(self.arrivals)


def setting_columns(scenario: Scenario) -> dict[str, object]:
    """The settings that take lists, as they were worked out. Sizes are in blocks, and None where unlimited."""
    values = {each.name: getattr(scenario.engine.setup, each.name) for each in Setup.declared() if each.lists}
    sizes = {column: blocks_or_none(values.pop(name)) for name, column in SIZES.items()}
    return values | sizes


def serve_scenario(scenario: Scenario) -> Served:
    return serve(scenario.workload, scenario.engine, scenario.load, scenario.seed)


def simulate(
    scenario: Scenario, keep_requests: bool = False, target: TargetOptions = NO_TARGET, slowdowns: bool = False
) -> Simulated:
    """`slowdowns` take a second simulation, of each session alone."""
    return _measured(scenario, serve_scenario(scenario), keep_requests, target, slowdowns)


def _measured(
    scenario: Scenario, served: Served, keep_requests: bool, target: TargetOptions, slowdowns: bool
) -> Simulated:
    load = served.load
    plays = _plays_per_session(scenario, served)
    row = SimulationRow(
        setting_columns(scenario),
        scenario.gpus,
        measure(served, target, on_an_idle_engine(scenario, served) if slowdowns else None),
        duration_seconds=load.duration if load.agents else None,
        warmup_seconds=load.warmup if load.agents else None,
        mean_plays_per_session=float(plays.mean()),
        max_plays_per_session=int(plays.max()),
        compiled=bool(scenario.engine.policy.compiled),
        synthetic=scenario.workload.trace.origin.synthetic,
    )
    return Simulated(row, per_request(served) if keep_requests else {})


def _plays_per_session(scenario: Scenario, served: Served) -> np.ndarray:
    """Return how often each of the trace's sessions was played, leaving out those that never were."""
    if not served.load.agents:
        return np.ones(1, int)
    play = served.jobs["session"]
    session_of_play = np.zeros(play.max() + 1, int)
    session_of_play[play] = scenario.workload.trace.session[served.jobs["row"]]
    plays = np.bincount(session_of_play)
    return plays[plays > 0]


@dataclass(eq=False)
class Simulator:
    """For the simulations of one command. It reads each file once, and compiles each policy once."""

    work: WorkOptions
    target: TargetOptions = NO_TARGET
    slowdowns: bool = False
    _lookups: Lookups = field(default_factory=Lookups)
    _compiled: dict[PolicyFactory, PolicyFactory] = field(default_factory=dict)

    def scenario(self, workload: Workload, setup: Setup, seed: int | None = None) -> Scenario:
        return Scenario.of(workload, setup, self.work.seed if seed is None else seed, self._lookups)

    def scenarios(self, workload: Workload, setups: Iterable[Setup]) -> list[Scenario]:
        """One for each set-up that differs once it is worked out."""
        scenarios = [self.scenario(workload, setup) for setup in setups]
        # Two rules of one class have one name.
        parts = {each: tuple(getattr(each.engine, part) for part in PARTS) for each in scenarios}
        return list({(each.engine.setup, parts[each]): each for each in scenarios}.values())

    def compile(self, scenarios: Sequence[Scenario], runs: float = 1) -> None:
        """Each policy for which that pays, if the work to come is `runs` times these scenarios."""
        requests: Counter[PolicyFactory] = Counter()
        for each in scenarios:
            requests[each.engine.policy] += each.expected_requests
        for policy, scenario in {each.engine.policy: each for each in scenarios}.items():
            if policy not in self._compiled:
                ready = prepared_policy(scenario, round(runs * requests[policy]), self.work.compile)
                self._compiled |= {policy: ready} if ready.compiled else {}

    def ready(self, scenario: Scenario) -> Scenario:
        """With its policy compiled, if it has been."""
        return scenario.with_part("policy", self._compiled.get(scenario.engine.policy, scenario.engine.policy))

    def map(self, job: Callable[[Scenario], Result], scenarios: Sequence[Scenario], label: str) -> list[Result]:
        self.compile(scenarios)
        ready = list(map(self.ready, scenarios))
        # Alone, a simulation shows its own progress.
        return [job(ready[0])] if len(ready) == 1 else parallel_map(job, ready, self.work.jobs, label)

    def run(self, scenarios: Sequence[Scenario], keep_requests: bool = False) -> list[Simulated]:
        return self.map(lambda scenario: self.simulate(scenario, keep_requests), scenarios, "simulating")

    def simulate(self, scenario: Scenario, keep_requests: bool = False) -> Simulated:
        return _measured(scenario, self.serve(scenario), keep_requests, self.target, self.slowdowns)

    def serve(self, scenario: Scenario) -> Served:
        return serve_scenario(scenario)


def prepared_policy(scenario: Scenario, requests: int, compile: bool | None) -> PolicyFactory:
    """The scenario's policy, for a job of `requests` in all. Compiled, it must serve as it does in Python."""

    def outcomes(policy: PolicyFactory, count: int) -> np.ndarray:
        start = Workload(scenario.workload.trace.head(count))
        capacity = max(pressing_capacity(start.chains), int(start.tokens.max()) // start.trace.block_size + 1)
        alone = replace(scenario.engine.setup, replicas=1, max_model_len=None)
        rules = builtin(DEFAULT_ROUTER, ROUTING), builtin("fcfs", ADMISSION)
        engine = Engine(
            alone, scenario.engine.step_time, capacity, (), policy, *rules, scenario.engine.attention_length
        )
        jobs = serve(start, engine, Load()).jobs
        return np.column_stack([jobs[column] for column in ("row", "hit_tokens", "finish")])

    policy = scenario.engine.policy
    return policy if policy.offline else compiled_if_it_pays(policy, _CALLS_A_REQUEST * requests, compile, outcomes)
