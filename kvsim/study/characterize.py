"""Describes a trace's traffic: its idle gaps, the lengths of its prompts and sessions, and how busy sessions are."""

from dataclasses import dataclass

import numpy as np

from kvsim.study import published
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.trace.trace import SECOND, Trace


@dataclass(frozen=True, kw_only=True)
class TrafficFigure:
    """One statistic by name, for this trace and for the published study's AgentX trace."""

    figure: str
    ours: float
    study_agentx: float


def characterize(data: StudyTrace) -> ExperimentResult[TrafficFigure]:
    """Set the trace's statistics beside those that the published study gives for its own."""
    trace = data.trace
    figures = describe_traffic(trace)
    sessions = "inferred sessions" if trace.origin.sessions_inferred else "sessions"
    return ExperimentResult(
        question="What does the traffic look like? In particular, how long does an agent pause between requests, "
        "while its blocks wait in the cache?",
        findings=[
            f"The median pause between an agent's requests is {figures['idle gap p50 (s)']:.1f} s, and "
            f"{figures['gaps over 300 s (%)']:.1f}% of pauses last over five minutes.",
            f"The median session has a request in flight {figures['duty cycle p50 (%)']:.0f}% of the time.",
        ],
        method=[f"The trace has {len(trace):,} requests in {trace.sessions:,} {sessions}."],
        rows=[
            TrafficFigure(figure=name, ours=value, study_agentx=published.CHARACTER[name])
            for name, value in figures.items()
        ],
    )


def describe_traffic(trace: Trace) -> dict[str, float]:
    """Return the trace's statistics, under the names that `published.CHARACTER` uses."""
    idle_gaps = trace.idle_gaps[~np.isnan(trace.idle_gaps)]
    busy_seconds, span_seconds = _busy_and_span_seconds(trace)
    has_span = span_seconds > 0
    duty_percent = 100 * busy_seconds[has_span] / span_seconds[has_span]

    def percentiles(name_template: str, values: np.ndarray, ranks: tuple[int, ...]) -> dict[str, float]:
        return {name_template.format(rank): float(np.percentile(values, rank)) for rank in ranks}

    return {
        **percentiles("idle gap p{} (s)", idle_gaps, (50, 90, 99)),
        **{f"gaps over {limit} s (%)": 100 * float(np.mean(idle_gaps > limit)) for limit in (60, 300, 3600)},
        **percentiles("session span p{} (h)", span_seconds / 3600, (50, 90)),
        **percentiles("input tokens p{}", trace.input_tokens, (50, 90)),
        **percentiles("output tokens p{}", trace.output_tokens, (50, 90)),
        **percentiles("requests a session p{}", np.bincount(trace.session), (50,)),
        **percentiles("duty cycle p{} (%)", duty_percent, (25, 50, 75)),
        "sessions under 50% duty (%)": 100 * float(np.mean(duty_percent < 50)),
    }


def _busy_and_span_seconds(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """Return each session's time with a request in flight, and its time from first arrival to last end."""
    busy_times = []
    spans = []
    by_session = np.argsort(trace.session, kind="stable")
    session_starts = np.flatnonzero(np.diff(trace.session[by_session])) + 1
    for requests in np.split(by_session, session_starts):
        arrivals = trace.arrival[requests]
        # A session's requests may overlap, so it is idle only once all of the earlier ones have ended.
        busy_until = np.maximum.accumulate(trace.end[requests])
        idle_time = np.maximum(arrivals[1:] - busy_until[:-1], 0).sum()
        span = busy_until[-1] - arrivals[0]
        spans.append(span)
        busy_times.append(span - idle_time)
    return np.array(busy_times) / SECOND, np.array(spans) / SECOND
