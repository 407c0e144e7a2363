"""Assigns every computed token a cause: it was new, its prefix was broken, its block was evicted, and so on."""

import math
from dataclasses import dataclass

import numpy as np

from kvsim.analysis.compare import check_belady
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import LOGGED, Ttl, idle_seconds, replay_expiring
from kvsim.policy.contract import Policy
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.policy.views import Leaf
from kvsim.replay.replay import Replay
from kvsim.sizes import UNLIMITED
from kvsim.stats import total

_NUM_COSTLIEST_SESSIONS = 10
# Times are whole microseconds. This absorbs their rounding once they are floats in seconds.
_HALF_A_MICROSECOND = 5e-7


@dataclass(frozen=True, kw_only=True)
class SessionCost:
    """The prefill that one session needed, and how much of it a cache could have saved."""

    session: str
    requests: int
    computed_tokens: int
    recomputed_tokens: int
    """Tokens that were computed again because their blocks had been evicted, had expired or had overflowed."""
    broken_prefix_tokens: int


class _BeladyWithTTL(Policy):
    """Belady's policy, except that it first evicts the blocks that will expire before their next use."""

    offline = True

    def __init__(self, seconds: np.ndarray) -> None:
        """`seconds` is how long each request's blocks may stay idle."""
        self.seconds = seconds

    def priority(self, leaf: Leaf) -> float:
        will_expire = leaf.next_use_time - leaf.last_used > self.seconds[leaf.last.index] + _HALF_A_MICROSECOND
        return -math.inf if will_expire else -leaf.next_use


def causes_by_request(replays: Counterfactuals, capacity: int, ttl: Ttl, actual: Replay) -> dict[str, np.ndarray]:
    """Return, for each cause, the tokens that each request computed because of it. `actual` is the replay to explain.

    A prompt is cut at a series of ever shorter prefixes, down to the one that was hit. The part between two cuts has
    one cause, so the causes add up to exactly the computed tokens.
    """
    scenario = replays.scenario
    schedule = scenario.schedule
    hit_blocks = actual.hit_blocks
    seen_blocks = schedule.with_answers.reuse.seen_blocks
    resumable_blocks = np.maximum(schedule.ceiling_blocks, hit_blocks)
    once_cached_blocks = np.minimum(schedule.script(capacity).kept.reuse.seen_blocks, resumable_blocks)

    expired_blocks = actual.expired_blocks
    if schedule.rules.layout and ttl != math.inf:
        # A hybrid model cannot use blocks that are still cached if their checkpoint is gone. They count as expired
        # if that checkpoint would have expired even in an unlimited cache.
        unlimited_hits = replay_expiring(schedule, replays.lru, UNLIMITED, ttl).hit_blocks
        unexpired_blocks = np.clip(unlimited_hits, hit_blocks, once_cached_blocks)
        unusable_blocks = actual.matched_blocks - hit_blocks
        expired_blocks = np.minimum(expired_blocks + unusable_blocks, once_cached_blocks - unexpired_blocks)

    # Each cause covers the blocks from its own cut up to the cut before it.
    cuts = {"new": np.maximum(replays.stable_blocks, seen_blocks), "broken_prefix": seen_blocks}
    if schedule.rules.layout:
        cuts["no_checkpoint"] = resumable_blocks
    cuts |= {"overflow": once_cached_blocks, "evicted": hit_blocks + expired_blocks, "expired": hit_blocks}
    tokens_at_cuts = [scenario.input_tokens, *(scenario.hit_tokens(blocks) for blocks in cuts.values())]
    return dict(zip(cuts, -np.diff(tokens_at_cuts, axis=0), strict=True))


def split_causes(
    replays: Counterfactuals, capacity: int, ttl: Ttl, actual: Replay, by_request: dict[str, np.ndarray]
) -> dict[str, int]:
    """Return the total tokens of each cause, with evictions split into those that Belady would avoid and the rest.

    Belady's misses fall on other requests than LRU's, so this split exists only for the totals.
    """
    order = ("new", "broken_prefix", "no_checkpoint", "expired", "overflow")
    totals = {cause: total(by_request[cause]) for cause in order if cause in by_request}
    evicted = total(by_request["evicted"])
    avoidable = min(_saved_by_belady(replays, capacity, ttl, actual), evicted) if evicted else 0
    return {**totals, "evicted_avoidable": avoidable, "evicted_unavoidable": evicted - avoidable}


def _saved_by_belady(replays: Counterfactuals, capacity: int, ttl: Ttl, actual: Replay) -> int:
    """Return how many fewer tokens Belady computes than the `actual` replay did, or 0 if it computes more."""
    schedule = replays.scenario.schedule
    if ttl == math.inf:
        belady = builtin("belady")
    else:
        belady = PolicyFactory("belady", _BeladyWithTTL, {"seconds": idle_seconds(schedule.trace, ttl)})
    belady_hits = replay_expiring(schedule, belady, capacity, ttl).hit_blocks
    # Where lifetimes differ, an earlier and longer one may still cover a block, so Belady is no strict bound.
    if ttl != LOGGED and schedule.rules.belady_is_a_bound:
        check_belady({"lru": total(actual.hit_blocks)}, total(belady_hits), capacity)
    return max(replays.computed_after(actual.hit_blocks) - replays.computed_after(belady_hits), 0)


def costliest_sessions(replays: Counterfactuals, by_request: dict[str, np.ndarray]) -> list[SessionCost]:
    """Return the sessions that lost the most tokens to recomputation and broken prefixes, the worst first."""
    trace = replays.scenario.schedule.trace
    session_of_request = trace.session[replays.scenario.skip :]

    def by_session(amounts: np.ndarray) -> np.ndarray:
        return np.bincount(session_of_request, amounts, trace.sessions).astype(np.int64)

    requests = by_session(np.ones(len(session_of_request)))
    computed = by_session(np.sum(list(by_request.values()), axis=0))
    recomputed = by_session(by_request["overflow"] + by_request["evicted"] + by_request["expired"])
    broken_prefix = by_session(by_request["broken_prefix"])
    lost = recomputed + broken_prefix
    return [
        SessionCost(
            session=trace.session_name(session),
            requests=int(requests[session]),
            computed_tokens=int(computed[session]),
            recomputed_tokens=int(recomputed[session]),
            broken_prefix_tokens=int(broken_prefix[session]),
        )
        for session in np.argsort(-lost, kind="stable")[:_NUM_COSTLIEST_SESSIONS].tolist()
        if lost[session]
    ]
