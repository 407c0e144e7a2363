"""Runs the simulations of `fit`, `diagnose` and `plan`, on this machine's cores or on a cluster, and none twice."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeVar

from kvsim.analysis import targets
from kvsim.analysis.allowance import allowance_for
from kvsim.serving.config import MAX_AGENTS, Setup
from kvsim.serving.run import SimulationRow, Simulator, simulate
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import MIN_REQUESTS_PER_AGENT
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions

Result = TypeVar("Result")
# Simulates scenarios somewhere else, such as on a Dask cluster.
Player = Callable[[Sequence[Scenario]], list[SimulationRow]]

# Values of `Trial.length`. Short trials guide a search, and medium ones give the estimates that stand beside a plan.
SHORT = 1 / 10
MEDIUM = 1 / 4
# The value of `Trial.time_factors` for figures that `kvsim simulate` must repeat. No target is tested with it.
AS_SIMULATED = (1.0, 1.0)
_FEWEST_REQUESTS_IN_A_TRIAL = 1000
# A full-length trial gives each agent a few sessions, so that the mix of contexts settles. With few agents it runs
# longer, to average out chance. A very large fleet averages out its own, and gets fewer sessions to save memory.
_SESSIONS_PER_AGENT = 2.5
_REQUESTS_IN_A_FULL_TRIAL = (60_000, 700_000)
_REQUESTS_IN_A_LONG_SESSION = 100


@dataclass(frozen=True)
class Trial:
    """One simulation of a set-up."""

    setup: Setup
    _: KW_ONLY
    length: float = 1
    """The share of the set-up's duration to simulate. Without agents, the whole trace is always played."""
    seed_offset: int = 0
    """Added to the command's seed."""
    time_factors: tuple[float, float] | None = None
    """By how much the times of prefill and of decode steps are multiplied. None stands for the allowance for bias."""


@dataclass(eq=False)
class Runner:
    """Simulates set-ups on one workload, and remembers each result in `played`."""

    workload: Workload
    simulator: Simulator
    target: TargetOptions
    player: Player | None = None
    played: dict[Trial, SimulationRow] = field(default_factory=dict)
    _scenarios: dict[Setup, Scenario] = field(default_factory=dict)

    def scenario(self, setup: Setup) -> Scenario:
        """Return the set-up with its hardware and load worked out. Raise KvsimError if it could not start."""
        if setup not in self._scenarios:
            self._scenarios[setup] = self.simulator.scenario(self.workload, setup)
        return self._scenarios[setup]

    def rows(self, trials: Iterable[Trial]) -> list[SimulationRow]:
        """Return each trial's measures. Those not simulated before run side by side."""
        wanted = [self._spelled_out(trial) for trial in trials]
        new = [trial for trial in dict.fromkeys(wanted) if trial not in self.played]
        if new:
            if self.player:
                rows = self.player([self._scenario_of(trial) for trial in new])
            else:
                rows = self.map(lambda scenario: simulate(scenario).row, new, "simulating")
            self.played.update(zip(new, rows, strict=True))
        return [self.played[trial] for trial in wanted]

    def row(self, trial: Trial) -> SimulationRow:
        return self.rows([trial])[0]

    def latencies_over_target(self, trials: Iterable[Trial]) -> list[float]:
        """Return each trial's worst latency as a multiple of its target."""
        return [targets.latency_over_target(self.target, row.measures) for row in self.rows(trials)]

    def latency_over_target(self, trial: Trial) -> float:
        return self.latencies_over_target([trial])[0]

    def map(self, job: Callable[[Scenario], Result], trials: Sequence[Trial], label: str) -> list[Result]:
        """Apply `job` to each trial's scenario on this machine's cores, for callers that need more than a row."""
        scenarios = [self._scenario_of(trial) for trial in trials]
        for scenario in scenarios:
            # Cached before the workers fork, these are worked out once for all of them.
            _ = scenario.workload.order, scenario.workload.owned_lanes
        return self.simulator.map(job, scenarios, label)

    def _spelled_out(self, trial: Trial) -> Trial:
        """Return the trial in a form that is the same for all trials that give the same simulation."""
        length = trial.length if trial.setup.agents else 1
        return replace(trial, length=length, time_factors=self._time_factors(trial))

    def _time_factors(self, trial: Trial) -> tuple[float, float]:
        if trial.time_factors:
            return trial.time_factors
        allowance = allowance_for(self.scenario(trial.setup))
        return allowance.prefill_bias, allowance.decode_bias

    def _scenario_of(self, trial: Trial) -> Scenario:
        scenario = self.scenario(trial.setup)
        load = scenario.load
        if load.agents and trial.length < 1:
            fewest_requests = max(_FEWEST_REQUESTS_IN_A_TRIAL, MIN_REQUESTS_PER_AGENT * load.agents)
            share = min(max(trial.length, fewest_requests / max(scenario.expected_requests, 1)), 1)
            # Agents start on short sessions more often than they later sit in them, so the warm-up shrinks less.
            warmup = min(2 * share, 1) * load.warmup
            load = replace(load, duration=share * load.duration, warmup=warmup, least_requests=0)

        engine = scenario.engine
        factors = self._time_factors(trial)
        if factors != AS_SIMULATED:
            prefill = engine.prefill and engine.prefill._replace(step_time=engine.prefill.step_time.scaled(*factors))
            engine = replace(engine, step_time=engine.step_time.scaled(*factors), prefill=prefill)
        return replace(scenario, load=load, engine=engine, seed=scenario.seed + trial.seed_offset)


def with_fixed_duration(workload: Workload, setup: Setup) -> Setup:
    """Return the set-up with the `duration` at which targets are tested, if it has agents and none of its own.

    That is shorter than `simulate`'s default, since a test pools several seeds. It is also fixed, where `simulate` runs
    longer if agents are kept waiting: a search meets many such set-ups, and has no use for their exact figures.
    """
    if not setup.agents or setup.duration:
        return setup
    default = workload.agents_load(setup.agents, setup.max_gap)
    requests_per_session = min(len(workload.trace) / workload.trace.sessions, _REQUESTS_IN_A_LONG_SESSION)
    one_session_each = setup.agents * requests_per_session
    fewest, most = _REQUESTS_IN_A_FULL_TRIAL
    requests = max(min(_SESSIONS_PER_AGENT * one_session_each, most), one_session_each, fewest)
    seconds = default.duration * min(requests / workload.expected_requests(default), 1)
    unit = 3600 if seconds > 36_000 else 600
    return replace(setup, duration=math.ceil(seconds / unit) * unit)


def with_scaled_load(setup: Setup, factor: float) -> Setup:
    """Return the set-up under `factor` times its load: that many times the agents, or that much faster arrivals.

    More agents run for less time, so that the simulation costs about the same.
    """
    if not setup.agents:
        return replace(setup, speedup=float(f"{(setup.speedup or 1) * factor:.3g}"))
    agents = min(max(round(setup.agents * factor), 1), MAX_AGENTS)
    return replace(setup, agents=agents, duration=setup.duration and setup.duration / max(factor, 1))
