"""Simulates variations of one set-up, each for as long as its share of a few seconds allows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.analysis.capacity import rounded_up
from kvsim.analysis.simulation.run import SimulationRow, simulate_one
from kvsim.analysis.simulation.scenarios import plan_scenarios
from kvsim.parallel import parallel_map
from kvsim.policy.loader import PolicyFactory, builtin, find_policies
from kvsim.replay.plan import Rules, Schedule
from kvsim.replay.prepare import prepare
from kvsim.serving.workload.workload import Workload
from kvsim.settings import ServingOptions, WorkOptions
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND

SLICES = 8
_PILOT_REQUESTS = 1500
_PILOT_REQUESTS_AN_AGENT = 8
# Seats start on short sessions more often than they later sit in them, so a short run needs a longer lead-in.
WARMUP_SHARE = 0.5


@dataclass(frozen=True)
class Trial:
    """Under `agents`, a trial with an `effort` is cut to about that many units of `Trials.effort_a_second`."""

    options: ServingOptions
    effort: float | None = None


@dataclass(frozen=True)
class TrialResult:
    """`finishes` and `seconds` are those of each of SLICES successive parts of the run."""

    row: SimulationRow
    token_seconds: float
    finishes: np.ndarray
    seconds: np.ndarray

    @property
    def requests_per_hour(self) -> float:
        return self.row.measures.requests_per_hour

    @property
    def ttft_seconds(self) -> float:
        return self.row.measures.mean_ttft_seconds or 0.0


@dataclass(eq=False)
class Trials:
    workload: Workload
    work: WorkOptions
    _ready: dict[tuple[str, ...], PolicyFactory] = field(default_factory=dict)

    def run(self, trials: Sequence[Trial], label: str) -> list[TrialResult]:
        return parallel_map(self._run, trials, self.work.jobs, label)

    def prepare(self, options: ServingOptions, effort: float) -> None:
        """Compile its policy, if that pays. Done here, it is done once for all workers."""
        if options.policy not in self._ready:
            (policy,), schedule = find_policies(options.policy), Schedule(self.workload.trace, Rules())
            self._ready[options.policy] = prepare(policy, schedule, round(effort), self.work.compile)

    def effort_a_second(self, options: ServingOptions) -> float:
        """From a short pilot. A simulation's cost goes with its requests and the chunks of prompt that it computes."""
        (agents,) = options.agents
        expected = self.workload.expected_requests(self.workload.steady(agents, options.max_gap, 10**6, 0))
        seconds = max(10**6 * max(_PILOT_REQUESTS, _PILOT_REQUESTS_AN_AGENT * agents) / max(expected, 1), 1)
        seconds = min(seconds, options.duration or MAX_SECONDS)
        pilot = replace(options, duration=seconds, warmup_seconds=0)
        found = self._simulate(pilot, builtin("lru")).row.measures
        chunks = (found.input_tokens - found.hit_tokens) / options.max_num_batched_tokens
        return (found.requests + chunks) / seconds

    def _run(self, trial: Trial) -> TrialResult:
        options = trial.options
        if trial.effort and options.agents:
            shorter = timed(replace(options, warmup_seconds=None), trial.effort / self.effort_a_second(options))
            options = min(options, shorter, key=lambda each: each.duration or 0)
        return self._simulate(options, self._ready.get(options.policy))

    def _simulate(self, options: ServingOptions, policy: PolicyFactory | None) -> TrialResult:
        (scenario,) = plan_scenarios(self.workload, options).each
        scenario = replace(scenario, engine=replace(scenario.engine, policy=policy or scenario.engine.policy))
        simulated = simulate_one(self.workload, scenario, self.work.seed, keep_requests=True)
        requests, finish = simulated.requests, simulated.requests["finish_us"]
        if options.agents:
            start, end = scenario.load.measured_us
            edges = np.linspace(start, end, SLICES + 1)
            finishes = np.histogram(finish, edges)[0]
        else:
            # Every set-up serves the same requests here, so the parts hold equal numbers and differ in length.
            start, finishes = int(requests["arrival_us"].min()), np.full(SLICES, len(finish) / SLICES)
            edges = np.append(start, np.quantile(finish, np.arange(1, SLICES + 1) / SLICES))
        decoding, tokens = finish - requests["first_token_us"], requests["output_tokens"] - 1
        token_seconds = decoding[finish >= start].sum() / max(tokens[finish >= start].sum(), 1) / SECOND
        return TrialResult(simulated.row, float(token_seconds), finishes, np.diff(edges) / SECOND)


def timed(options: ServingOptions, seconds: float) -> ServingOptions:
    """With a round duration and a warm-up that come to about `seconds`. A warm-up that is set stays."""
    duration = min(seconds / (1 + WARMUP_SHARE), MAX_SECONDS / 2)
    unit = 3600 if duration > 36_000 else 60 if duration > 600 else 1
    duration = unit * rounded_up(duration / unit)
    warmup = round(WARMUP_SHARE * duration) if options.warmup_seconds is None else options.warmup_seconds
    return replace(options, duration=duration, warmup_seconds=warmup)
