"""Reasons not to trust a verdict."""

import math
from dataclasses import replace

from kvsim.analysis.evidence import FEWEST_REQUESTS
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import Ttl, lifetimes_in_use
from kvsim.diagnosis.regime import Verdict, judge
from kvsim.diagnosis.timeline import AgeSummary
from kvsim.sizes import UNLIMITED
from kvsim.trace.arrange import start_sessions

FEWEST_LIFETIMES = 5


def too_short(replays: Counterfactuals, capacity: int, ttl: Ttl, ages: AgeSummary) -> list[str]:
    trace, first_eviction = replays.scenario.schedule.trace, ages.first_eviction_request
    eviction_age = ages.eviction_age_seconds.p50 if ages.eviction_age_seconds else math.inf
    lifetime = min(*lifetimes_in_use(trace, ttl), eviction_age)
    if len(trace) < FEWEST_REQUESTS:
        reason = f"it has only {len(trace):,} requests"
    elif FEWEST_LIFETIMES * lifetime > trace.span_seconds and math.isfinite(lifetime):
        reason = f"it spans {trace.span_seconds:,.0f} s, and an idle block lasts {lifetime:,.0f} s"
    elif capacity < UNLIMITED and ttl == math.inf and (first_eviction or len(trace)) > len(trace) / 2:
        reason = "the cache never fills" if first_eviction is None else "the cache fills only in its second half"
    else:
        return []
    return [f"The trace is too short for a firm verdict: {reason}."]


def made_up_starts(replays: Counterfactuals, capacity: int, ttl: Ttl, verdict: Verdict) -> list[str]:
    trace = replays.scenario.schedule.trace
    if trace.starts.rule not in ("stagger", "window") or trace.sessions < 2:
        return []
    advice = "Set --stagger or --concurrency to match your load."
    if capacity >= UNLIMITED:
        return [f"The ranges of sizes hang on made-up start times ({trace.starts}). {advice}"]
    for factor, how in ((0.5, "twice as close together"), (2, "twice as far apart")):
        moved = start_sessions(trace, replace(trace.starts, value=factor * (trace.starts.value or 30)))
        other = judge(Counterfactuals(replays.scenario.on(moved), replays.lru), capacity, ttl)
        if set(other.parts) != set(verdict.parts):
            return [f"The verdict hangs on made-up start times: with sessions {how} it is {other}. {advice}"]
    return []
