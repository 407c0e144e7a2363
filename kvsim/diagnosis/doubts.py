"""Warnings for a verdict that should not be trusted, because the trace is short or its start times are made up."""

import math
from dataclasses import replace

from kvsim.analysis.evidence import FEWEST_REQUESTS
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import Ttl, lifetimes_in_use
from kvsim.diagnosis.regime import Verdict, judge
from kvsim.diagnosis.timeline import AgeSummary
from kvsim.sizes import UNLIMITED
from kvsim.trace.arrange import start_sessions

# A trace should span this many times as long as an idle block stays cached.
_MIN_LIFETIMES_IN_A_TRACE = 5
# Sessions that all start at once cannot be spread out by a factor, so this many seconds stand in for their spacing.
_FALLBACK_SPACING_SECONDS = 30


def too_short(replays: Counterfactuals, capacity: int, ttl: Ttl, ages: AgeSummary) -> list[str]:
    """Return a warning if the trace is too short for the cache to reach a steady state, or else an empty list."""
    trace = replays.scenario.schedule.trace
    eviction_age = ages.eviction_age_seconds.p50 if ages.eviction_age_seconds else math.inf
    lifetime = min(*lifetimes_in_use(trace, ttl), eviction_age)
    first_eviction = ages.first_eviction_request
    fills_late = (first_eviction or len(trace)) > len(trace) / 2

    if len(trace) < FEWEST_REQUESTS:
        reason = f"it has only {len(trace):,} requests"
    elif math.isfinite(lifetime) and trace.span_seconds < _MIN_LIFETIMES_IN_A_TRACE * lifetime:
        reason = f"it spans {trace.span_seconds:,.0f} s, and an idle block lasts {lifetime:,.0f} s"
    elif capacity < UNLIMITED and ttl == math.inf and fills_late:
        reason = "the cache never fills" if first_eviction is None else "the cache fills only in its second half"
    else:
        return []
    return [f"The trace is too short for a firm verdict: {reason}."]


def made_up_starts(replays: Counterfactuals, capacity: int, ttl: Ttl, verdict: Verdict) -> list[str]:
    """Return a warning if kvsim chose the sessions' start times, and other start times would change the answer."""
    trace = replays.scenario.schedule.trace
    if trace.starts.rule not in ("stagger", "window") or trace.sessions < 2:
        return []
    advice = "Set --stagger or --concurrency to match your load."
    if capacity >= UNLIMITED:
        return [f"The ranges of sizes depend on made-up start times ({trace.starts}). {advice}"]

    seconds = trace.starts.value or _FALLBACK_SPACING_SECONDS
    for factor, spacing in ((0.5, "twice as close together"), (2, "twice as far apart")):
        moved = start_sessions(trace, replace(trace.starts, value=factor * seconds))
        moved_verdict = judge(Counterfactuals(replays.scenario.on(moved), replays.lru), capacity, ttl)
        if set(moved_verdict.parts) != set(verdict.parts):
            return [
                f"The verdict depends on made-up start times: with sessions {spacing} it is {moved_verdict}. {advice}"
            ]
    return []
