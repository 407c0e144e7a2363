"""What each change would save, by replaying it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from kvsim.analysis.compare import Lineup, check_belady
from kvsim.analysis.diagnosis.counterfactuals import Counterfactuals
from kvsim.analysis.diagnosis.lifetimes import Ttl, lifetimes_in_use, replay_expiring
from kvsim.analysis.diagnosis.regime import hide_each_other
from kvsim.plain import IF_SET
from kvsim.replay.replay import replay
from kvsim.sizes import UNLIMITED, rounded_up
from kvsim.stats import total
from kvsim.trace.arrange import start_sessions
from kvsim.trace.trace import Starts, Trace

# A lever is set to the least that gives this share of all that it could give.
ENOUGH = 0.8
POLICY_MATTERS = 0.01
POLICIES = ("adaptive", "arc", "fifo")
_SIZE_STEP = 1.15
_TTLS = (60, 300, 600, 1800, 3600, 4 * 3600, 12 * 3600, 86_400, 7 * 86_400)
LeverKind = Literal[
    "more_memory", "longer_ttl", "more_memory_and_longer_ttl", "better_policy", "fewer_sessions", "stable_prefixes"
]


@dataclass(frozen=True)
class Lever:
    """`setting` is what to pass to kvsim to see it: blocks, seconds, a policy or sessions."""

    lever: LeverKind
    setting: Any
    saved_tokens: int
    saved_share: float
    ttl_seconds: int | None = field(default=None, metadata=IF_SET)
    live_sessions: int | None = field(default=None, metadata=IF_SET)
    slowdown: float | None = field(default=None, metadata=IF_SET)


def live_sessions(trace: Trace) -> int:
    """How many are between their first request and their last, as the median request finds it."""
    first, last = np.full(trace.sessions, np.iinfo(np.int64).max), np.zeros(trace.sessions, np.int64)
    np.minimum.at(first, trace.session, trace.arrival)
    np.maximum.at(last, trace.session, trace.end)
    begun = np.searchsorted(np.sort(first), trace.arrival, side="right")
    return int(np.median(begun - np.searchsorted(np.sort(last), trace.arrival)))


def rank_levers(
    replays: Counterfactuals, capacity: int, ttl: Ttl, avoidable: int, seed: int, policies: Sequence[str] | None = None
) -> list[Lever]:
    """Largest saving first."""
    scenario, now = replays.scenario, replays.computed(capacity, ttl)
    schedule, levers = scenario.schedule, []

    def add(lever: LeverKind, setting: Any, computed: int, **more: Any) -> None:
        levers.append(Lever(lever, setting, now - computed, (now - computed) / max(now, 1), **more))

    def least(settings: Sequence[Any], computed: Callable[[Any], int]) -> tuple[Any, int]:
        enough = now - ENOUGH * (now - computed(settings[-1]))
        return next((setting, computed(setting)) for setting in settings if computed(setting) <= enough)

    steps = math.ceil(math.log(max(schedule.distinct_blocks / capacity, _SIZE_STEP), _SIZE_STEP))
    sizes = [rounded_up(capacity * _SIZE_STEP ** (step + 1)) for step in range(steps)]
    lifetimes = lifetimes_in_use(schedule.trace, ttl)
    longer = [each for each in _TTLS if each > lifetimes[0] and each >= lifetimes[-1]]
    longer.append(max(math.ceil(schedule.trace.span_seconds), _TTLS[-1] + 1))
    if replays.computed(UNLIMITED, ttl) < now:
        add("more_memory", *least(sizes, lambda size: replays.computed(size, ttl)))
    if replays.computed(capacity, math.inf) < now:
        add("longer_ttl", *least(longer, lambda seconds: replays.computed(capacity, seconds)))
    if hide_each_other(replays, capacity, ttl):
        seconds, _ = least(longer, lambda seconds: replays.computed(UNLIMITED, seconds))
        size, computed = least(sizes, lambda size: replays.computed(size, seconds))
        add("more_memory_and_longer_ttl", size, computed, ttl_seconds=seconds)
    if avoidable >= max(POLICY_MATTERS * now, 1):
        lineup = Lineup.of_builtins(policies or POLICIES, schedule, 1)
        hits = {
            factory.name: replay_expiring(schedule, factory, capacity, ttl, seed).hit_blocks
            for factory in lineup.entrants
        }
        bound = total(replay(schedule, lineup.belady, capacity).hit_blocks)
        check_belady({name: total(each) for name, each in hits.items()}, bound, capacity)
        best = min(hits, key=lambda name: replays.computed_after(hits[name]))
        add("better_policy", best, replays.computed_after(hits[best]))
    if replays.computed(UNLIMITED, ttl) < now and (live := live_sessions(schedule.trace)) > 1:
        fewer = start_sessions(schedule.trace, Starts("concurrency", live // 2))
        slowdown = float(np.quantile(fewer.arrival, 0.9) / max(np.quantile(schedule.trace.arrival, 0.9), 1))
        computed = Counterfactuals(scenario.on(fewer), replays.lru).computed(capacity, ttl)
        add("fewer_sessions", live // 2, computed, live_sessions=live, slowdown=slowdown)
    add("stable_prefixes", None, replays.with_stable_prefixes.computed(capacity, ttl))
    return sorted((lever for lever in levers if lever.saved_tokens > 0), key=lambda lever: -lever.saved_tokens)
