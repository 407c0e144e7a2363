"""Measures how much prefill each possible change to a cache would save, by replaying the trace with that change."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim import text
from kvsim.analysis.compare import PolicySet, check_belady
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import LOGGED, Ttl, lifetimes_in_use, replay_expiring
from kvsim.diagnosis.regime import limits_hide_each_other
from kvsim.plain import INLINE, UNLISTED
from kvsim.policies import FOR_CHECKPOINTS
from kvsim.replay.replay import replay
from kvsim.sizes import UNLIMITED, rounded_up
from kvsim.stats import total
from kvsim.trace.arrange import start_sessions
from kvsim.trace.trace import Starts, Trace

# A lever is set to the smallest value that saves this share of the most that it could save.
_ENOUGH_SHARE = 0.8
# Each larger cache that is tried is this many times the one before.
_SIZE_STEP = 1.15
_TTL_SECONDS_TO_TRY = (60, 300, 600, 1800, 3600, 4 * 3600, 12 * 3600, 86_400, 7 * 86_400)


@dataclass(frozen=True, kw_only=True)
class Saving:
    """The prefill that one change would save."""

    setting: int | str | None
    """The value to give kvsim to see the saving: blocks, seconds, a policy's name or a number of sessions."""
    words: str = field(metadata=UNLISTED)
    saved_tokens: int
    saved_share: float
    """As a share of the tokens that are computed today."""
    details: dict[str, float] = field(metadata=INLINE)


@dataclass(frozen=True, eq=False, kw_only=True)
class CacheToday:
    """The cache as it is, against which every change is measured."""

    replays: Counterfactuals
    capacity: int
    ttl: Ttl
    lifetimes_on_sale: Mapping[int, np.ndarray]
    """If the cache is a provider's: the seconds of each lifetime that it sells, and the requests that should buy it."""
    policies: Sequence[str]
    """The eviction policies to try instead of LRU."""
    seed: int

    @property
    def computed_tokens(self) -> int:
        return self.replays.computed_tokens(self.capacity, self.ttl)

    def computed_tokens_at(self, capacity: int) -> int:
        """Return the tokens that would be computed with another capacity."""
        return self.replays.computed_tokens(capacity, self.ttl)

    @property
    def lacks_room(self) -> bool:
        """Whether an unlimited cache would save anything."""
        return self.replays.computed_tokens(UNLIMITED, self.ttl) < self.computed_tokens

    def saving(self, setting: int | str | None, words: str, computed_tokens: int, **details: float) -> Saving:
        """Describe a change after which `computed_tokens` are still computed."""
        saved_tokens = self.computed_tokens - computed_tokens
        return Saving(
            setting=setting,
            words=words,
            saved_tokens=saved_tokens,
            saved_share=saved_tokens / max(self.computed_tokens, 1),
            details=details,
        )

    def with_ttl(self, seconds: int) -> "CacheToday":
        """Return the cache with a longer TTL. At a provider, only the requests that should buy it get it."""
        if not self.lifetimes_on_sale:
            return replace(self, ttl=seconds)
        scenario = self.replays.scenario
        trace = scenario.schedule.trace
        lifetime = np.where(self._would_buy(seconds), seconds, trace.lifetime).astype(trace.lifetime.dtype)
        replays = Counterfactuals(scenario.on(replace(trace, lifetime=lifetime)), self.replays.lru)
        return replace(self, replays=replays, ttl=LOGGED)

    def _would_buy(self, seconds: int) -> np.ndarray:
        """Return whether each request should buy this lifetime, and has a shorter one today."""
        lifetime = self.replays.scenario.schedule.trace.lifetime
        return np.asarray(self.lifetimes_on_sale[seconds] & (lifetime > 0) & (lifetime < seconds))

    def sufficient_capacity(self, cache: "CacheToday") -> int:
        """Return the smallest capacity that, with the TTL of `cache`, saves most of what any capacity could."""
        distinct_blocks = self.replays.scenario.schedule.distinct_blocks
        num_steps = math.ceil(math.log(max(distinct_blocks / self.capacity, _SIZE_STEP), _SIZE_STEP))
        capacities = [rounded_up(self.capacity * _SIZE_STEP**step) for step in range(1, num_steps + 1)]
        return self._first_sufficient(capacities, cache.computed_tokens_at)

    def sufficient_ttl(self, capacity: int) -> int | None:
        """Return the shortest TTL that, with this capacity, saves most of what any could. None if none is on sale."""
        ttls = self.longer_ttls()
        if not ttls:
            return None
        return self._first_sufficient(ttls, lambda seconds: self.with_ttl(seconds).computed_tokens_at(capacity))

    def longer_ttls(self) -> list[int]:
        """Return the TTLs to try, from the shortest up: those that the provider sells, or else some round ones."""
        if self.lifetimes_on_sale:
            return [seconds for seconds in sorted(self.lifetimes_on_sale) if self._would_buy(seconds).any()]
        trace = self.replays.scenario.schedule.trace
        lifetimes = lifetimes_in_use(trace, self.ttl)
        ttls = [seconds for seconds in _TTL_SECONDS_TO_TRY if seconds > lifetimes[0] and seconds >= lifetimes[-1]]
        # The last one outlasts the trace, so that nothing expires.
        return [*ttls, max(math.ceil(trace.span_seconds), _TTL_SECONDS_TO_TRY[-1] + 1)]

    def _first_sufficient(self, settings: Sequence[int], computed_with: Callable[[int], int]) -> int:
        """Return the first of the settings that saves most of what the last one saves."""
        most_saved = self.computed_tokens - computed_with(settings[-1])
        max_computed = self.computed_tokens - _ENOUGH_SHARE * most_saved
        return next(setting for setting in settings if computed_with(setting) <= max_computed)


def more_memory(today: CacheToday) -> Saving | None:
    """Try a larger cache."""
    if not today.lacks_room:
        return None
    capacity = today.sufficient_capacity(today)
    size = text.size(capacity, today.replays.scenario.provenance())
    words = f"more memory: {size}, {capacity / today.capacity:.1f}× as much"
    return today.saving(capacity, words, today.replays.computed_tokens(capacity, today.ttl))


def longer_ttl(today: CacheToday) -> Saving | None:
    """Try keeping idle blocks for longer."""
    if today.replays.computed_tokens(today.capacity, math.inf) >= today.computed_tokens:
        return None
    seconds = today.sufficient_ttl(today.capacity)
    if seconds is None:
        return None
    words = f"a longer TTL: {text.duration(seconds)}"
    if today.lifetimes_on_sale:
        words += ", which also lowers the bill"
    return today.saving(seconds, words, today.with_ttl(seconds).computed_tokens)


def more_memory_and_longer_ttl(today: CacheToday) -> Saving | None:
    """Try both changes together, where either alone would save little."""
    if not limits_hide_each_other(today.replays, today.capacity, today.ttl):
        return None
    seconds = today.sufficient_ttl(UNLIMITED)
    if seconds is None:
        return None
    with_longer_ttl = today.with_ttl(seconds)
    capacity = today.sufficient_capacity(with_longer_ttl)
    size = text.size(capacity, today.replays.scenario.provenance())
    words = f"{size} and a TTL of {text.duration(seconds)}, together"
    return today.saving(capacity, words, with_longer_ttl.computed_tokens_at(capacity), ttl_seconds=seconds)


def better_policy(today: CacheToday) -> Saving | None:
    """Try other eviction policies, and return the best one's saving."""
    if not today.policies:
        return None
    replays = today.replays
    schedule = replays.scenario.schedule
    names = [FOR_CHECKPOINTS, *today.policies] if schedule.rules.layout else today.policies
    policy_set = PolicySet.of_builtins(names, schedule, replays=1)
    hits_by_policy = {
        factory.name: replay_expiring(schedule, factory, today.capacity, today.ttl, today.seed).hit_blocks
        for factory in policy_set.requested
    }
    if schedule.rules.belady_is_a_bound:
        belady_hits = total(replay(schedule, policy_set.belady, today.capacity).hit_blocks)
        check_belady({name: total(hits) for name, hits in hits_by_policy.items()}, belady_hits, today.capacity)
    best = min(hits_by_policy, key=lambda name: replays.computed_after(hits_by_policy[name]))
    return today.saving(best, f"the {best} policy", replays.computed_after(hits_by_policy[best]))


def retention_interval(today: CacheToday) -> Saving | None:
    """Try the other intervals at which a hybrid model could keep checkpoints, and return the best one's saving."""
    scenario = today.replays.scenario
    rules = scenario.schedule.rules
    if not rules.layout:
        return None

    def computed_with(interval: int) -> int:
        changed = scenario.under(replace(rules, retention_interval=interval))
        return Counterfactuals(changed, today.replays.lru).computed_tokens(today.capacity, today.ttl)

    intervals = [value for value in (0, *rules.layout.retention_intervals) if value != rules.retention_interval]
    computed_tokens, best = min((computed_with(interval), interval) for interval in intervals)
    return today.saving(best, f"{text.retention(best)}: --prefix-cache-retention-interval {best}", computed_tokens)


def fewer_sessions(today: CacheToday) -> Saving | None:
    """Try running half as many sessions at once, which takes longer to do the same work."""
    scenario = today.replays.scenario
    trace = scenario.schedule.trace
    if not today.lacks_room:
        return None
    num_live = live_sessions(trace)
    if num_live <= 1:
        return None
    concurrency = num_live // 2
    throttled = start_sessions(trace, Starts("concurrency", concurrency))
    # The time until 90% of the requests have arrived is not swayed by one session that idles for days.
    slowdown = float(np.quantile(throttled.arrival, 0.9) / max(np.quantile(trace.arrival, 0.9), 1))
    replays = Counterfactuals(scenario.on(throttled), today.replays.lru)
    computed_tokens = replays.computed_tokens(today.capacity, today.ttl)
    words = f"fewer sessions at once: {concurrency:,}, not {num_live:,} (takes {slowdown:.1f}× as long)"
    return today.saving(concurrency, words, computed_tokens, live_sessions=num_live, slowdown=slowdown)


def stable_prefixes(today: CacheToday) -> Saving:
    """Try prompts that only ever grow, so that no request breaks its conversation's prefix."""
    computed_tokens = today.replays.with_stable_prefixes.computed_tokens(today.capacity, today.ttl)
    return today.saving(None, "stable prefixes, if no prompt were ever rewritten", computed_tokens)


def live_sessions(trace: Trace) -> int:
    """Return the median, over all arrivals, of the number of sessions that have started and not yet ended."""
    session_starts = np.full(trace.sessions, np.iinfo(np.int64).max)
    session_ends = np.zeros(trace.sessions, np.int64)
    np.minimum.at(session_starts, trace.session, trace.arrival)
    np.maximum.at(session_ends, trace.session, trace.end)
    num_started = np.searchsorted(np.sort(session_starts), trace.arrival, side="right")
    num_ended = np.searchsorted(np.sort(session_ends), trace.arrival)
    return int(np.median(num_started - num_ended))


# Each function tries one change, and returns None if there is nothing to try.
CACHE_LEVERS = {
    "better_policy": better_policy,
    "retention_interval": retention_interval,
    "more_memory": more_memory,
    "longer_ttl": longer_ttl,
    "more_memory_and_longer_ttl": more_memory_and_longer_ttl,
    "fewer_sessions": fewer_sessions,
    "stable_prefixes": stable_prefixes,
}
