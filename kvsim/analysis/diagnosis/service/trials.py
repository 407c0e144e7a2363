"""Simulates variations of one set-up, each for as long as its share of a few seconds allows."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.parallel import parallel_map
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow, Simulator, simulate
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.sizes import rounded_up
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

    setup: Setup
    effort: float | None = None


@dataclass(frozen=True)
class TrialResult:
    """`finishes` and `seconds` are those of each of SLICES successive parts of the run.

    `rejected` counts the trace's requests. `answer_seconds` is the mean time to the end of an answer of the trace's
    mean length: one length for all, since set-ups of different speeds reach different sessions.
    """

    row: SimulationRow
    rejected: int
    answer_seconds: float
    finishes: np.ndarray
    seconds: np.ndarray

    @property
    def requests_per_hour(self) -> float:
        return self.row.measures.requests_per_hour

    @property
    def ttft_seconds(self) -> float:
        return self.row.measures.mean_ttft_seconds or 0.0

    def worse_than(self, other: "TrialResult", by: float = 0) -> list[str]:
        """What is worse here, by more than that share. Work that is rejected takes no time, so it counts too."""
        pairs = {
            "mean TTFT": (self.ttft_seconds, other.ttft_seconds),
            "p90 TTFT": (self.row.measures.p90_ttft_seconds or 0, other.row.measures.p90_ttft_seconds or 0),
            "an answer's time": (self.answer_seconds, other.answer_seconds),
        }
        slower = [name for name, (own, theirs) in pairs.items() if own > (1 + by) * theirs]
        return slower + ["rejections"] * (self.rejected > other.rejected)


@dataclass(eq=False)
class Trials:
    workload: Workload
    simulator: Simulator
    _results: dict[Trial, TrialResult] = field(default_factory=dict)

    def scenario(self, setup: Setup) -> Scenario:
        return self.simulator.scenario(self.workload, setup)

    def run(self, trials: Sequence[Trial], label: str) -> list[TrialResult]:
        new = [trial for trial in dict.fromkeys(trials) if trial not in self._results]
        # Done here, it is done once for all workers.
        self.simulator.compile([self.scenario(trial.setup) for trial in new if not trial.effort])
        self._results |= zip(new, parallel_map(self._run, new, self.simulator.work.jobs, label), strict=True)
        return [self._results[trial] for trial in trials]

    def effort_a_second(self, setup: Setup) -> float:
        """From a short pilot. A simulation's cost goes with its requests and the chunks of prompt that it computes."""
        agents = setup.agents or 1
        expected = self.workload.expected_requests(self.workload.steady(agents, setup.max_gap, 10**6, 0))
        seconds = max(10**6 * max(_PILOT_REQUESTS, _PILOT_REQUESTS_AN_AGENT * agents) / max(expected, 1), 1)
        seconds = min(seconds, setup.duration or MAX_SECONDS)
        pilot = self.scenario(replace(setup, policy="lru", duration=seconds, warmup_seconds=0))
        found = simulate(pilot).row.measures
        chunks = (found.input_tokens - found.hit_tokens) / pilot.engine.step_limits[0]
        return (found.requests + chunks) / seconds

    def _run(self, trial: Trial) -> TrialResult:
        setup = trial.setup
        if trial.effort and setup.agents:
            shorter = timed(replace(setup, warmup_seconds=None), trial.effort / self.effort_a_second(setup))
            setup = min(setup, shorter, key=lambda each: each.duration or 0)
        return self._simulate(setup)

    def _simulate(self, setup: Setup) -> TrialResult:
        scenario = self.simulator.ready(self.scenario(setup))
        simulated = simulate(scenario, keep_requests=True)
        requests, finish = simulated.requests, simulated.requests["finish_us"]
        if setup.agents:
            start, end = scenario.load.measured_us
            edges = np.linspace(start, end, SLICES + 1)
            finishes = np.histogram(finish, edges)[0]
        else:
            # Every set-up serves the same requests here, so the parts hold equal numbers and differ in length.
            start, finishes = int(requests["arrival_us"].min()), np.full(SLICES, len(finish) / SLICES)
            edges = np.append(start, np.quantile(finish, np.arange(1, SLICES + 1) / SLICES))
        decoding, tokens = finish - requests["first_token_us"], requests["output_tokens"] - 1
        token_seconds = decoding[finish >= start].sum() / max(tokens[finish >= start].sum(), 1) / SECOND
        later_tokens = np.maximum(scenario.workload.trace.output_tokens, 1).mean() - 1
        answer = (simulated.row.measures.mean_ttft_seconds or 0) + token_seconds * later_tokens
        return TrialResult(simulated.row, scenario.rejected, float(answer), finishes, np.diff(edges) / SECOND)


def timed(setup: Setup, seconds: float) -> Setup:
    """With a round duration and a warm-up that come to about `seconds`. A warm-up that is set stays."""
    duration = min(seconds / (1 + WARMUP_SHARE), MAX_SECONDS / 2)
    unit = 3600 if duration > 36_000 else 60 if duration > 600 else 1
    duration = unit * rounded_up(duration / unit)
    warmup = round(WARMUP_SHARE * duration) if setup.warmup_seconds is None else setup.warmup_seconds
    return replace(setup, duration=duration, warmup_seconds=warmup)
