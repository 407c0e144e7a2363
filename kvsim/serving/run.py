"""Runs simulations, one at a time or many on all cores, and compiles their policies first where that pays."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from kvsim.parallel import parallel_map
from kvsim.plain import IF_SET, INLINE, to_dict
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.policy.prepare import compiled_if_it_pays, pressing_capacity
from kvsim.policy.rule_contracts import ADMISSION, PART_SETTINGS, ROUTING
from kvsim.serving.config import DEFAULT_ROUTER, SIZES, Setup
from kvsim.serving.engine.serve import Served, serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.measures import (
    NO_TARGET,
    ServingMeasures,
    SourceMeasures,
    measure,
    measure_sources,
    per_request,
    per_request_table,
)
from kvsim.serving.scenario import Lookups, Scenario
from kvsim.serving.sessions import idle_engine_times
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions
from kvsim.sizes import blocks_or_none

Result = TypeVar("Result")
# An engine evicts for each chunk of a prompt and each block of output, so it calls a policy about this many times as
# often as a replay does.
_POLICY_CALLS_VS_REPLAY = 3


@dataclass(frozen=True, kw_only=True)
class SimulationRow:
    """One row of results: a set-up and its measures."""

    settings: Mapping[str, Any] = field(metadata=INLINE)
    """The settings that can differ between rows, from `setting_columns`."""
    gpus: int | None
    measures: ServingMeasures = field(metadata=INLINE)
    duration_seconds: float | None
    warmup_seconds: float | None
    mean_plays_per_session: float
    """How many times a session was played, including the warm-up. Sessions that were never played are left out."""
    max_plays_per_session: int
    output_reuse: bool
    """Whether a prompt could hit the answer before it."""
    compiled: bool
    """Whether an eviction policy ran as compiled code."""
    synthetic: bool
    """Whether the trace was generated, rather than recorded."""
    tier_bounds: Mapping[str, float | None] = field(default_factory=dict, metadata=INLINE)
    """What each tier held and what it could have, from `analysis/tier_bound.py`, if that was asked for."""
    intervals: Mapping[str, float | None] = field(default_factory=dict, metadata=INLINE)
    """The measures' confidence intervals, if `combine_seeds` made this row from several seeds."""
    by_source: list[SourceMeasures] | None = field(default=None, metadata=IF_SET)
    """The measures of each source's own requests, if the trace has several sources and they were asked for."""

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
        """Return a measure's value, and half the width of its interval, which is None for a single seed."""
        value = to_dict(self.measures)[name]
        low = self.intervals.get(f"{name}_low")
        high = self.intervals.get(f"{name}_high")
        if low is None or high is None:
            return value, None
        # One end may have been cut off at 0 or 1, so the wider half is the true one.
        return value, max(high - value, value - low)


@dataclass(frozen=True, kw_only=True)
class Simulated:
    """The result of simulating one scenario."""

    row: SimulationRow
    arrivals: dict[str, np.ndarray]
    """The columns from `per_request`, or an empty dict if the requests were not kept."""

    @property
    def requests(self) -> dict[str, np.ndarray]:
        """The per-request columns of the requests that finished."""
        return per_request_table(self.arrivals)


def setting_columns(scenario: Scenario) -> dict[str, object]:
    """Return the resolved values of the settings that take lists. Sizes are in blocks, and None if unlimited."""
    values = {option.name: getattr(scenario.engine.setup, option.name) for option in Setup.declared() if option.lists}
    sizes = {column: blocks_or_none(values.pop(name)) for name, column in SIZES.items()}
    return values | sizes


def serve_scenario(scenario: Scenario) -> Served:
    """Run the engine on a scenario, and return its raw record of every request."""
    return serve(scenario.workload, scenario.engine, scenario.load, scenario.seed)


def simulate(
    scenario: Scenario, keep_requests: bool = False, target: TargetOptions = NO_TARGET, slowdowns: bool = False
) -> Simulated:
    """Simulate a scenario and measure it. Asking for `slowdowns` costs a second simulation, of each session alone."""
    return _measured(scenario, serve_scenario(scenario), keep_requests, target, slowdowns)


def _measured(
    scenario: Scenario, served: Served, keep_requests: bool, target: TargetOptions, slowdowns: bool
) -> Simulated:
    """Return the row of results for a scenario that the engine has served."""
    load = served.load
    idle_times = idle_engine_times(scenario, served) if slowdowns else None
    plays = _plays_per_session(scenario, served)
    row = SimulationRow(
        settings=setting_columns(scenario),
        gpus=scenario.gpus,
        measures=measure(served, target, idle_times),
        duration_seconds=load.duration if load.agents else None,
        warmup_seconds=load.warmup if load.agents else None,
        mean_plays_per_session=float(plays.mean()),
        max_plays_per_session=int(plays.max()),
        output_reuse=scenario.setup.reuses_outputs,
        compiled=any(policy.compiled for policy in scenario.engine.policies.values()),
        synthetic=scenario.workload.trace.origin.synthetic,
    )
    return Simulated(row=row, arrivals=per_request(served) if keep_requests else {})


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
    """Runs all the simulations of one command, reading each file once and compiling each policy once."""

    work: WorkOptions
    target: TargetOptions = NO_TARGET
    slowdowns: bool = False
    by_source: bool = False
    """Whether to measure each source of a mixed trace on its own too."""
    _lookups: Lookups = field(default_factory=Lookups)
    _compiled: dict[PolicyFactory, PolicyFactory] = field(default_factory=dict)

    def scenario(self, workload: Workload, setup: Setup, seed: int | None = None) -> Scenario:
        """Resolve a set-up into a scenario. The seed defaults to the command's."""
        return Scenario.of(workload, setup, self.work.seed if seed is None else seed, self._lookups)

    def scenarios(self, workload: Workload, setups: Iterable[Setup]) -> list[Scenario]:
        """Resolve set-ups into scenarios, leaving out any that turns out to be the same as another."""
        distinct = {}
        for setup in setups:
            scenario = self.scenario(workload, setup)
            # A set-up names its policy and rules, but two instances of one class have the same name.
            parts = tuple(getattr(scenario.engine, part) for part in PART_SETTINGS)
            distinct[scenario.engine.setup, parts] = scenario
        return list(distinct.values())

    def compile(self, scenarios: Sequence[Scenario], runs: float = 1) -> None:
        """Compile each policy for which that pays, given that the scenarios will be simulated `runs` times."""
        num_requests: Counter[PolicyFactory] = Counter()
        example_scenario = {}
        for scenario in scenarios:
            for policy in scenario.engine.policies.values():
                num_requests[policy] += scenario.expected_requests
                example_scenario[policy] = scenario
        for policy, scenario in example_scenario.items():
            if policy in self._compiled:
                continue
            prepared = prepared_policy(policy, scenario, round(runs * num_requests[policy]), self.work.compile)
            if prepared.compiled:
                self._compiled[policy] = prepared

    def ready(self, scenario: Scenario) -> Scenario:
        """Return the scenario with the compiled form of each of its policies, where `compile` has made one."""
        for setting, policy in scenario.engine.policies.items():
            scenario = scenario.with_part(setting, self._compiled.get(policy, policy))
        return scenario

    def map(self, job: Callable[[Scenario], Result], scenarios: Sequence[Scenario], label: str) -> list[Result]:
        """Return `job(scenario)` for each scenario, computed in parallel. `label` names the progress bar."""
        self.compile(scenarios)
        ready_scenarios = [self.ready(scenario) for scenario in scenarios]
        if len(ready_scenarios) == 1:
            # A single simulation shows its own progress.
            return [job(ready_scenarios[0])]
        return parallel_map(job, ready_scenarios, self.work.jobs, label)

    def run(self, scenarios: Sequence[Scenario], keep_requests: bool = False) -> list[Simulated]:
        """Simulate and measure the scenarios in parallel."""
        return self.map(lambda scenario: self.simulate(scenario, keep_requests), scenarios, "simulating")

    def simulate(self, scenario: Scenario, keep_requests: bool = False) -> Simulated:
        """Simulate and measure one scenario in this process."""
        served = self.serve(scenario)
        result = _measured(scenario, served, keep_requests, self.target, self.slowdowns)
        if not self.by_source or len(served.trace.sources) == 1:
            return result
        by_source = measure_sources(served, self.target, result.row.measures.sessions)
        return replace(result, row=replace(result.row, by_source=by_source))

    def serve(self, scenario: Scenario) -> Served:
        """Run the engine on one scenario. A subclass can override this to change how that is done."""
        return serve_scenario(scenario)


def prepared_policy(policy: PolicyFactory, scenario: Scenario, requests: int, compile: bool | None) -> PolicyFactory:
    """Return one of a scenario's policies, compiled if that pays for this many requests, or if `compile` says so.

    A compiled policy is accepted only if it serves the start of the trace exactly as the Python one does.
    """

    def outcomes(policy: PolicyFactory, num_requests: int) -> np.ndarray:
        """Return each request's hits and finish on one small replica, where the policy has to evict."""
        workload = Workload(scenario.workload.trace.head(num_requests))
        longest_request_blocks = int(workload.tokens.max()) // workload.trace.block_size + 1
        engine = Engine(
            setup=replace(scenario.engine.setup, replicas=1, max_model_len=None),
            step_time=scenario.engine.step_time,
            capacity=max(pressing_capacity(workload.chains), longest_request_blocks),
            tiers=(),
            policy=policy,
            router=builtin(DEFAULT_ROUTER, ROUTING),
            admission=builtin("fcfs", ADMISSION),
            attention_length=scenario.engine.attention_length,
        )
        jobs = serve(workload, engine, Load()).jobs
        return np.column_stack([jobs[column] for column in ("row", "hit_tokens", "finish")])

    if policy.offline:
        # The engine will refuse it, with the reason.
        return policy
    return compiled_if_it_pays(policy, _POLICY_CALLS_VS_REPLAY * requests, compile, outcomes)
