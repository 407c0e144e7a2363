"""Estimates the load that a log shows, and finds the cliff in a curve of throughput against load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvsim.serving.config import MAX_AGENTS, Setup
from kvsim.serving.run import SimulationRow
from kvsim.serving.workload.load import DEFAULT_MAX_GAP
from kvsim.trace.trace import SECOND, Trace

# With fewer requests per session than this, the traffic is taken to be chat: an open loop, in which requests arrive
# whether or not earlier ones were answered.
AGENT_SESSION_REQUESTS = 4
# Throughput is near its peak from this share of it up, and has collapsed below the second share.
NEAR_PEAK = 0.9
COLLAPSED = 0.75
# Throughput is still rising if twice the load multiplies it by more than this.
_RISE_PER_DOUBLING = 1.25


@dataclass(frozen=True, kw_only=True)
class LoadPoint:
    """A service's throughput and latency at one load."""

    load: float
    """A number of agents, or a multiple of some other load."""
    requests_per_hour: float
    p50_ttft_seconds: float | None
    p90_ttft_seconds: float | None
    token_hit_rate: float | None

    @classmethod
    def of(cls, load: float, row: SimulationRow) -> "LoadPoint":
        measures = row.measures
        return cls(
            load=load,
            requests_per_hour=measures.requests_per_hour,
            p50_ttft_seconds=measures.p50_ttft_seconds,
            p90_ttft_seconds=measures.p90_ttft_seconds,
            token_hit_rate=measures.token_hit_rate,
        )


def busy_agents(trace: Trace, max_gap: float | None) -> int:
    """Return the 90th percentile, over all arrivals, of the number of sessions that are active.

    A session is active during its requests, and for up to `max_gap` seconds of each pause between two of them.
    """
    by_session = np.lexsort((trace.arrival, trace.session))
    session = trace.session[by_session]
    arrival = trace.arrival[by_session]
    end = trace.end[by_session]

    max_gap = DEFAULT_MAX_GAP if max_gap is None else max_gap
    longest_pause_us = round(min(max_gap, trace.span_seconds) * SECOND)
    has_next_request = np.append(session[1:] == session[:-1], False)
    next_arrival = np.roll(arrival, -1)
    active_until = np.where(has_next_request, np.minimum(next_arrival, end + longest_pause_us), end)

    num_started = np.searchsorted(np.sort(arrival), arrival, "right")
    num_stopped = np.searchsorted(np.sort(active_until), arrival, "right")
    agents = round(float(np.quantile(num_started - num_stopped, 0.9)))
    return min(max(agents, 1), MAX_AGENTS)


def with_load(trace: Trace, setup: Setup) -> tuple[Setup, list[str]]:
    """Give a set-up the log's own load if the user gave none. Return it with notes of what was assumed."""
    if setup.agents or setup.arrivals or setup.speedup is not None:
        return setup, []
    is_chat = len(trace) < AGENT_SESSION_REQUESTS * trace.sessions and trace.starts.rule == "recorded"
    has_agent_options = any(value is not None for value in (setup.max_gap, setup.duration, setup.warmup_seconds))
    if is_chat and not has_agent_options:
        return setup, ["--arrivals recorded, since the log's sessions are too short to be agents'"]

    agents = busy_agents(trace, setup.max_gap)
    note = f"--agents {agents}, as in the log's busiest tenth"
    if trace.starts.rule != "recorded":
        note += f", with made-up start times ({trace.starts})"
    return replace(setup, agents=agents), [note]


def throughput_rises(low: LoadPoint, high: LoadPoint) -> bool:
    """Return whether throughput rises by more than a quarter for each doubling of the load between two points."""
    doublings = math.log2(high.load / low.load)
    return high.requests_per_hour > low.requests_per_hour * math.pow(_RISE_PER_DOUBLING, doublings)


def find_cliff(curve: Sequence[LoadPoint]) -> tuple[float | None, bool]:
    """Return the load beyond which throughput stops rising, and whether throughput then collapses.

    If it collapses, the cliff is the highest load that is near the peak. If it only levels off, the cliff is the lowest
    such load. The cliff is None if throughput is still rising at the last point. `curve` is in order of load.
    """
    peak = max(curve, key=lambda point: point.requests_per_hour)
    if peak is curve[-1] and throughput_rises(curve[-2], peak):
        return None, False
    loads_near_peak = [point.load for point in curve if point.requests_per_hour >= NEAR_PEAK * peak.requests_per_hour]
    points_beyond = [point for point in curve if point.load > loads_near_peak[-1]]
    if any(point.requests_per_hour < COLLAPSED * peak.requests_per_hour for point in points_beyond):
        return loads_near_peak[-1], True
    return loads_near_peak[0], False
