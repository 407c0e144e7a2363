"""Simulates variations of one set-up, each kept short so that a whole diagnosis takes seconds.

The cost of a simulation is counted as *effort*: one unit for each request, and one for each chunk of prompt that is
computed. Unlike a measured time, that is the same on every machine, and so are the durations chosen from it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.analysis.runner import AS_SIMULATED, Runner, Trial
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow, simulate
from kvsim.serving.scenario import Scenario
from kvsim.sizes import rounded_up
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND

# A simulation is cut into this many successive slices, whose differences give the interval of a gain.
SLICES = 8
# A pilot simulation has at least this many requests in all, and this many for each agent.
_PILOT_REQUESTS = 1500
_PILOT_REQUESTS_PER_AGENT = 8
# The warm-up, as a share of the measured duration. It is long because agents start on short sessions more often than
# they later sit in them, and a short simulation has little time to even that out.
WARMUP_SHARE = 0.5


@dataclass(frozen=True, kw_only=True)
class TrialResult:
    """One simulation's measures, and enough detail to compare it with another's."""

    row: SimulationRow
    rejected: int
    """How many of the trace's requests this set-up rejects."""
    answer_seconds: float
    """The mean time to the end of an answer of the trace's mean length.

    One length serves for all set-ups, since faster ones reach other sessions, with other lengths of answer.
    """
    finishes: np.ndarray
    """The number of requests that finished in each slice."""
    seconds: np.ndarray
    """The length of each slice."""

    @property
    def requests_per_hour(self) -> float:
        return self.row.measures.requests_per_hour

    @property
    def ttft_seconds(self) -> float:
        return self.row.measures.mean_ttft_seconds or 0.0

    def worse_than(self, other: "TrialResult", by: float = 0) -> list[str]:
        """Return the names of the latencies that exceed the other result's by more than the share `by`.

        More rejections are listed too, since rejected work takes no time and would otherwise look like a gain.
        """
        latencies = {
            "mean TTFT": (self.ttft_seconds, other.ttft_seconds),
            "p90 TTFT": (self.row.measures.p90_ttft_seconds or 0, other.row.measures.p90_ttft_seconds or 0),
            "an answer's time": (self.answer_seconds, other.answer_seconds),
        }
        worse = [name for name, (seconds, other_seconds) in latencies.items() if seconds > (1 + by) * other_seconds]
        if self.rejected > other.rejected:
            worse.append("rejections")
        return worse


@dataclass(eq=False)
class Variations:
    """Simulates variations of today's set-up, and keeps enough of each to put an interval on a gain."""

    runner: Runner
    _results: dict[Setup, TrialResult] = field(default_factory=dict)

    def results(self, setups: Sequence[Setup], label: str) -> list[TrialResult]:
        """Return each set-up's result. New ones are simulated in parallel, under a progress bar with this label."""
        new_setups = [setup for setup in dict.fromkeys(setups) if setup not in self._results]
        if new_setups:
            trials = [Trial(setup, time_factors=AS_SIMULATED) for setup in new_setups]
            results = self.runner.map(_simulate, trials, label)
            self._results.update(zip(new_setups, results, strict=True))
        return [self._results[setup] for setup in setups]

    def efforts_per_second(self, setups: Sequence[Setup]) -> list[float]:
        """Return the effort of simulating one second of each set-up, as measured in a short pilot."""
        pilots = [self._pilot(setup) for setup in setups]
        rows = self.runner.rows(Trial(pilot, time_factors=AS_SIMULATED) for pilot in pilots)
        efforts = []
        for pilot, row in zip(pilots, rows, strict=True):
            tokens_per_chunk = self.runner.scenario(pilot).engine.step_limits[0]
            chunks = (row.measures.input_tokens - row.measures.hit_tokens) / tokens_per_chunk
            efforts.append((row.measures.requests + chunks) / (pilot.duration or 1))
        return efforts

    def shortened(self, setups: Sequence[Setup], effort: float) -> list[Setup]:
        """Return the set-ups, each cut to about that much effort if it would take more. They must have agents."""
        shortened = []
        for setup, effort_per_second in zip(setups, self.efforts_per_second(setups), strict=True):
            within_effort = timed(replace(setup, warmup_seconds=None), effort / effort_per_second)
            shortened.append(min(setup, within_effort, key=lambda option: option.duration or math.inf))
        return shortened

    def _pilot(self, setup: Setup) -> Setup:
        """Return a short version of the set-up, under LRU and with no warm-up."""
        workload = self.runner.workload
        agents = setup.agents or 1
        long_seconds = 10**6
        requests_in_long_seconds = workload.expected_requests(
            workload.agents_load(agents, setup.max_gap, long_seconds, 0)
        )
        wanted_requests = max(_PILOT_REQUESTS, _PILOT_REQUESTS_PER_AGENT * agents)
        seconds = long_seconds * wanted_requests / max(requests_in_long_seconds, 1)
        seconds = min(max(seconds, 1), setup.duration or MAX_SECONDS)
        return replace(setup, policy="lru", duration=seconds, warmup_seconds=0)


def _simulate(scenario: Scenario) -> TrialResult:
    """Simulate a scenario, and reduce its requests to slices and a mean answer time."""
    simulated = simulate(scenario, keep_requests=True)
    requests = simulated.requests
    finish_us = requests["finish_us"]
    if scenario.load.agents:
        start_us, end_us = scenario.load.measured_us
        slice_edges_us = np.linspace(start_us, end_us, SLICES + 1)
        finishes = np.histogram(finish_us, slice_edges_us)[0]
    else:
        # Every set-up serves the same requests here, so the slices hold equal numbers of them and differ in length.
        start_us = int(requests["arrival_us"].min())
        slice_edges_us = np.append(start_us, np.quantile(finish_us, np.arange(1, SLICES + 1) / SLICES))
        finishes = np.full(SLICES, len(finish_us) / SLICES)

    is_measured = finish_us >= start_us
    decode_us = (finish_us - requests["first_token_us"])[is_measured].sum()
    decoded_tokens = (requests["output_tokens"] - 1)[is_measured].sum()
    seconds_per_token = decode_us / max(decoded_tokens, 1) / SECOND
    mean_tokens_after_first = np.maximum(scenario.workload.trace.output_tokens, 1).mean() - 1
    answer_seconds = (simulated.row.measures.mean_ttft_seconds or 0) + seconds_per_token * mean_tokens_after_first
    return TrialResult(
        row=simulated.row,
        rejected=scenario.rejected,
        answer_seconds=float(answer_seconds),
        finishes=finishes,
        seconds=np.diff(slice_edges_us) / SECOND,
    )


def timed(setup: Setup, seconds: float) -> Setup:
    """Return the set-up with a round duration and a warm-up that add up to about `seconds`. A given warm-up stays."""
    duration = min(seconds / (1 + WARMUP_SHARE), MAX_SECONDS / 2)
    if duration > 10 * 3600:
        unit_seconds = 3600
    elif duration > 10 * 60:
        unit_seconds = 60
    else:
        unit_seconds = 1
    duration = unit_seconds * rounded_up(duration / unit_seconds)
    warmup = round(WARMUP_SHARE * duration) if setup.warmup_seconds is None else setup.warmup_seconds
    return replace(setup, duration=duration, warmup_seconds=warmup)
