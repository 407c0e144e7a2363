"""Simulates variations of one set-up, each for as long as its share of a few seconds allows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.analysis.runner import Runner, Trial
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow, simulate
from kvsim.serving.scenario import Scenario
from kvsim.sizes import rounded_up
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND

SLICES = 8
_PILOT_REQUESTS = 1500
_PILOT_REQUESTS_AN_AGENT = 8
# Seats start on short sessions more often than they later sit in them, so a short run needs a longer lead-in.
WARMUP_SHARE = 0.5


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
class Variations:
    """Simulates variations of today's set-up, and keeps enough of each to put an interval on a gain."""

    runner: Runner
    _results: dict[Setup, TrialResult] = field(default_factory=dict)

    def results(self, setups: Sequence[Setup], label: str) -> list[TrialResult]:
        new = [setup for setup in dict.fromkeys(setups) if setup not in self._results]
        if new:
            self._results.update(zip(new, self.runner.map(_simulate, list(map(Trial, new)), label), strict=True))
        return [self._results[setup] for setup in setups]

    def efforts_per_second(self, setups: Sequence[Setup]) -> list[float]:
        """Return what a simulated second of each set-up costs to compute, from a short pilot.

        The unit of effort is one request, or one chunk of prompt that is computed.
        """
        pilots = [self._pilot(setup) for setup in setups]
        efforts = []
        for pilot, row in zip(pilots, self.runner.rows(map(Trial, pilots)), strict=True):
            tokens_in_a_chunk = self.runner.scenario(pilot).engine.step_limits[0]
            chunks = (row.measures.input_tokens - row.measures.hit_tokens) / tokens_in_a_chunk
            efforts.append((row.measures.requests + chunks) / (pilot.duration or 1))
        return efforts

    def shortened(self, setups: Sequence[Setup], effort: float) -> list[Setup]:
        """Return set-ups that have agents, each cut to about that much effort if it would take more."""
        shortened = []
        for setup, effort_per_second in zip(setups, self.efforts_per_second(setups), strict=True):
            shorter = timed(replace(setup, warmup_seconds=None), effort / effort_per_second)
            shortened.append(min(setup, shorter, key=lambda each: each.duration or math.inf))
        return shortened

    def _pilot(self, setup: Setup) -> Setup:
        workload = self.runner.workload
        agents = setup.agents or 1
        long_time = 10**6
        requests = workload.expected_requests(workload.steady(agents, setup.max_gap, long_time, 0))
        seconds = long_time * max(_PILOT_REQUESTS, _PILOT_REQUESTS_AN_AGENT * agents) / max(requests, 1)
        seconds = min(max(seconds, 1), setup.duration or MAX_SECONDS)
        return replace(setup, policy="lru", duration=seconds, warmup_seconds=0)


def _simulate(scenario: Scenario) -> TrialResult:
    simulated = simulate(scenario, keep_requests=True)
    requests = simulated.requests
    finish = requests["finish_us"]
    if scenario.load.agents:
        start, end = scenario.load.measured_us
        edges = np.linspace(start, end, SLICES + 1)
        finishes = np.histogram(finish, edges)[0]
    else:
        # Every set-up serves the same requests here, so the parts hold equal numbers and differ in length.
        start = int(requests["arrival_us"].min())
        finishes = np.full(SLICES, len(finish) / SLICES)
        edges = np.append(start, np.quantile(finish, np.arange(1, SLICES + 1) / SLICES))
    measured = finish >= start
    decoding_us = (finish - requests["first_token_us"])[measured].sum()
    seconds_per_token = decoding_us / max((requests["output_tokens"] - 1)[measured].sum(), 1) / SECOND
    later_tokens = np.maximum(scenario.workload.trace.output_tokens, 1).mean() - 1
    answer_seconds = (simulated.row.measures.mean_ttft_seconds or 0) + seconds_per_token * later_tokens
    return TrialResult(simulated.row, scenario.rejected, float(answer_seconds), finishes, np.diff(edges) / SECOND)


def timed(setup: Setup, seconds: float) -> Setup:
    """With a round duration and a warm-up that come to about `seconds`. A warm-up that is set stays."""
    duration = min(seconds / (1 + WARMUP_SHARE), MAX_SECONDS / 2)
    unit = 3600 if duration > 36_000 else 60 if duration > 600 else 1
    duration = unit * rounded_up(duration / unit)
    warmup = round(WARMUP_SHARE * duration) if setup.warmup_seconds is None else setup.warmup_seconds
    return replace(setup, duration=duration, warmup_seconds=warmup)
