"""The load that a log shows, and the cliff in a curve of throughput against load."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kvsim.serving.config import MOST_AGENTS, Setup
from kvsim.serving.run import SimulationRow
from kvsim.serving.workload.load import DEFAULT_MAX_GAP
from kvsim.trace.trace import SECOND, Trace

# With fewer requests than this a session, the traffic is chat: its callers come whether or not others were answered.
AGENT_SESSION_REQUESTS = 4
NEAR_PEAK = 0.9
COLLAPSED = 0.75
_STILL_GROWING = 1.25


@dataclass(frozen=True)
class LoadPoint:
    load: float
    requests_per_hour: float
    p50_ttft_seconds: float | None
    p90_ttft_seconds: float | None
    token_hit_rate: float | None

    @classmethod
    def of(cls, load: float, row: SimulationRow) -> "LoadPoint":
        found = row.measures
        return cls(load, found.requests_per_hour, found.p50_ttft_seconds, found.p90_ttft_seconds, found.token_hit_rate)


def busy_agents(trace: Trace, max_gap: float | None) -> int:
    """The sessions at work, as a request finds them in the busiest tenth. A pause counts for at most `max_gap`."""
    order = np.lexsort((trace.arrival, trace.session))
    session, start, end = trace.session[order], trace.arrival[order], trace.end[order]
    goes_on = np.append(session[1:] == session[:-1], False)
    pause = round(min(DEFAULT_MAX_GAP if max_gap is None else max_gap, trace.span_seconds) * SECOND)
    stop = np.where(goes_on, np.minimum(np.roll(start, -1), end + pause), end)
    at_work = np.searchsorted(np.sort(start), start, "right") - np.searchsorted(np.sort(stop), start, "right")
    return min(max(round(float(np.quantile(at_work, 0.9))), 1), MOST_AGENTS)


def with_load(trace: Trace, setup: Setup) -> tuple[Setup, list[str]]:
    """The log's own load where none was given, and a note of that."""
    if setup.agents or setup.arrivals or setup.speedup is not None:
        return setup, []
    steady = setup.max_gap, setup.duration, setup.warmup_seconds
    is_chat = len(trace) < AGENT_SESSION_REQUESTS * trace.sessions and trace.starts.rule == "recorded"
    if is_chat and all(each is None for each in steady):
        return setup, ["--arrivals recorded, since the log's sessions are too short to be agents'"]
    agents = busy_agents(trace, setup.max_gap)
    made_up = "" if trace.starts.rule == "recorded" else f", with made-up start times ({trace.starts})"
    return replace(setup, agents=agents), [f"--agents {agents}, as in the log's busiest tenth{made_up}"]


def throughput_rises(low: LoadPoint, high: LoadPoint) -> bool:
    """By a quarter for a doubling of the load."""
    return high.requests_per_hour > low.requests_per_hour * _STILL_GROWING ** math.log2(high.load / low.load)


def find_cliff(curve: Sequence[LoadPoint]) -> tuple[float | None, bool]:
    """The last load near the peak if throughput then falls, and the first if it levels off."""
    peak = max(curve, key=lambda point: point.requests_per_hour)
    if peak is curve[-1] and throughput_rises(curve[-2], peak):
        return None, False
    near = [point.load for point in curve if point.requests_per_hour >= NEAR_PEAK * peak.requests_per_hour]
    beyond = (point.requests_per_hour for point in curve if point.load > near[-1])
    collapses = min(beyond, default=math.inf) < COLLAPSED * peak.requests_per_hour
    return near[-1 if collapses else 0], collapses
