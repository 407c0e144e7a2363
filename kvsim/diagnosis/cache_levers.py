"""What each change to a cache would save, by replaying it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim import text
from kvsim.analysis.compare import Lineup, check_belady
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import Ttl, lifetimes_in_use, replay_expiring
from kvsim.diagnosis.regime import hide_each_other
from kvsim.plain import INLINE, UNLISTED
from kvsim.policies import FOR_CHECKPOINTS
from kvsim.replay.replay import replay
from kvsim.sizes import UNLIMITED, rounded_up
from kvsim.stats import total
from kvsim.trace.arrange import start_sessions
from kvsim.trace.trace import Starts, Trace

# A lever is set to the least that gives this share of all that it could give.
ENOUGH = 0.8
_SIZE_STEP = 1.15
_TTLS = (60, 300, 600, 1800, 3600, 4 * 3600, 12 * 3600, 86_400, 7 * 86_400)


@dataclass(frozen=True)
class Saving:
    """`setting` is what to pass to kvsim to see it: blocks, seconds, a policy or sessions."""

    setting: int | str | None
    words: str = field(metadata=UNLISTED)
    saved_tokens: int
    saved_share: float
    details: dict[str, float] = field(metadata=INLINE)


@dataclass(frozen=True, eq=False)
class CacheToday:
    """`policies` are the ones worth trying."""

    replays: Counterfactuals
    capacity: int
    ttl: Ttl
    policies: Sequence[str]
    seed: int

    @property
    def computed(self) -> int:
        return self.replays.computed(self.capacity, self.ttl)

    @property
    def lacks_room(self) -> bool:
        return self.replays.computed(UNLIMITED, self.ttl) < self.computed

    def saving(self, setting: int | str | None, words: str, computed: int, **details: float) -> Saving:
        saved = self.computed - computed
        return Saving(setting, words, saved, saved / max(self.computed, 1), details)

    def least(self, settings: Sequence[int], computed: Callable[[int], int]) -> tuple[int, int]:
        enough = self.computed - ENOUGH * (self.computed - computed(settings[-1]))
        return next((setting, computed(setting)) for setting in settings if computed(setting) <= enough)

    def least_size(self, ttl: Ttl) -> tuple[int, str, int]:
        """In blocks and in words, and what is then computed."""
        scenario = self.replays.scenario
        steps = math.ceil(math.log(max(scenario.schedule.distinct_blocks / self.capacity, _SIZE_STEP), _SIZE_STEP))
        sizes = [rounded_up(self.capacity * _SIZE_STEP ** (step + 1)) for step in range(steps)]
        size, computed = self.least(sizes, lambda size: self.replays.computed(size, ttl))
        return size, text.size(size, scenario.provenance()), computed

    def least_ttl(self, capacity: int) -> tuple[int, int]:
        trace = self.replays.scenario.schedule.trace
        lifetimes = lifetimes_in_use(trace, self.ttl)
        longer = [each for each in _TTLS if each > lifetimes[0] and each >= lifetimes[-1]]
        longer.append(max(math.ceil(trace.span_seconds), _TTLS[-1] + 1))
        return self.least(longer, lambda seconds: self.replays.computed(capacity, seconds))


def more_memory(today: CacheToday) -> Saving | None:
    if not today.lacks_room:
        return None
    size, words, computed = today.least_size(today.ttl)
    return today.saving(size, f"more memory: {words}, {size / today.capacity:.1f}× as much", computed)


def longer_ttl(today: CacheToday) -> Saving | None:
    if today.replays.computed(today.capacity, math.inf) >= today.computed:
        return None
    seconds, computed = today.least_ttl(today.capacity)
    return today.saving(seconds, f"a longer TTL: {text.duration(seconds)}", computed)


def more_memory_and_longer_ttl(today: CacheToday) -> Saving | None:
    if not hide_each_other(today.replays, today.capacity, today.ttl):
        return None
    seconds, _ = today.least_ttl(UNLIMITED)
    size, words, computed = today.least_size(seconds)
    return today.saving(size, f"{words} and a TTL of {text.duration(seconds)}, together", computed, ttl_seconds=seconds)


def better_policy(today: CacheToday) -> Saving | None:
    if not today.policies:
        return None
    replays, schedule, capacity = today.replays, today.replays.scenario.schedule, today.capacity
    names = [FOR_CHECKPOINTS, *today.policies] if schedule.rules.layout else today.policies
    lineup = Lineup.of_builtins(names, schedule, 1)
    hits = {
        each.name: replay_expiring(schedule, each, capacity, today.ttl, today.seed).hit_blocks
        for each in lineup.entrants
    }
    if schedule.rules.belady_is_a_bound:
        bound = total(replay(schedule, lineup.belady, capacity).hit_blocks)
        check_belady({name: total(each) for name, each in hits.items()}, bound, capacity)
    best = min(hits, key=lambda name: replays.computed_after(hits[name]))
    return today.saving(best, f"the {best} policy", replays.computed_after(hits[best]))


def retention_interval(today: CacheToday) -> Saving | None:
    scenario, rules = today.replays.scenario, today.replays.scenario.schedule.rules
    if not rules.layout:
        return None

    def computed_with(interval: int) -> int:
        changed = scenario.under(replace(rules, retention_interval=interval))
        return Counterfactuals(changed, today.replays.lru).computed(today.capacity, today.ttl)

    others = (each for each in (0, *rules.layout.retention_intervals) if each != rules.retention_interval)
    computed, best = min((computed_with(each), each) for each in others)
    return today.saving(best, f"{text.retention(best)}: --prefix-cache-retention-interval {best}", computed)


def fewer_sessions(today: CacheToday) -> Saving | None:
    scenario, trace = today.replays.scenario, today.replays.scenario.schedule.trace
    if not today.lacks_room or (live := live_sessions(trace)) <= 1:
        return None
    fewer = start_sessions(trace, Starts("concurrency", live // 2))
    slowdown = float(np.quantile(fewer.arrival, 0.9) / max(np.quantile(trace.arrival, 0.9), 1))
    computed = Counterfactuals(scenario.on(fewer), today.replays.lru).computed(today.capacity, today.ttl)
    words = f"fewer sessions at once: {live // 2:,}, not {live:,} (takes {slowdown:.1f}× as long)"
    return today.saving(live // 2, words, computed, live_sessions=live, slowdown=slowdown)


def stable_prefixes(today: CacheToday) -> Saving:
    computed = today.replays.with_stable_prefixes.computed(today.capacity, today.ttl)
    return today.saving(None, "stable prefixes, if no prompt were ever rewritten", computed)


def live_sessions(trace: Trace) -> int:
    """How many are between their first request and their last, as the median request finds it."""
    first, last = np.full(trace.sessions, np.iinfo(np.int64).max), np.zeros(trace.sessions, np.int64)
    np.minimum.at(first, trace.session, trace.arrival)
    np.maximum.at(last, trace.session, trace.end)
    begun = np.searchsorted(np.sort(first), trace.arrival, side="right")
    return int(np.median(begun - np.searchsorted(np.sort(last), trace.arrival)))


# Each tries one change, and returns None if there is nothing to try.
CACHE_LEVERS = {
    "better_policy": better_policy,
    "retention_interval": retention_interval,
    "more_memory": more_memory,
    "longer_ttl": longer_ttl,
    "more_memory_and_longer_ttl": more_memory_and_longer_ttl,
    "fewer_sessions": fewer_sessions,
    "stable_prefixes": stable_prefixes,
}
