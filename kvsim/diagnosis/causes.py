"""A cause for every computed token."""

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


@dataclass(frozen=True)
class SessionCost:
    session: str
    requests: int
    computed_tokens: int
    recomputed_tokens: int
    broken_prefix_tokens: int


class _BeladyWithTTL(Policy):
    """Belady, knowing that a block which will expire before its next use is worth nothing."""

    offline = True

    def __init__(self, seconds: np.ndarray) -> None:
        self.seconds = seconds

    def priority(self, leaf: Leaf) -> float:
        # Times are whole microseconds; the margin absorbs their rounding as floats.
        expires = leaf.next_use_time - leaf.last_used > self.seconds[leaf.last.index] + 5e-7
        return -math.inf if expires else -leaf.next_use


def causes_by_request(replays: Counterfactuals, capacity: int, ttl: Ttl, actual: Replay) -> dict[str, np.ndarray]:
    """Tokens. Each level below is at most the one before, so the differences sum to the computed tokens."""
    scenario, schedule, hits = replays.scenario, replays.scenario.schedule, actual.hit_blocks
    seen, resumable = schedule.chains.reuse.seen_blocks, np.maximum(schedule.ceiling_blocks, hits)
    once_cached = np.minimum(schedule.plan(capacity).kept.reuse.seen_blocks, resumable)
    expired = actual.expired_blocks
    if schedule.rules.layout and ttl != math.inf:
        # Blocks that are still there count as expired if their checkpoint would have expired in any room.
        lasting = np.clip(replay_expiring(schedule, replays.lru, UNLIMITED, ttl).hit_blocks, hits, once_cached)
        expired = np.minimum(expired + actual.matched_blocks - hits, once_cached - lasting)
    levels = {
        "new": np.maximum(replays.stable_blocks, seen),
        "broken_prefix": seen,
        **({"no_checkpoint": resumable} if schedule.rules.layout else {}),
        "overflow": once_cached,
        "evicted": hits + expired,
        "expired": hits,
    }
    tokens = [scenario.input_tokens, *map(scenario.hit_tokens, levels.values())]
    return dict(zip(levels, -np.diff(tokens, axis=0), strict=True))


def split_causes(
    replays: Counterfactuals, capacity: int, ttl: Ttl, actual: Replay, by_request: dict[str, np.ndarray]
) -> dict[str, int]:
    """Belady's misses fall on other requests than LRU's, so evictions are split in total only."""
    sums = {cause: total(tokens) for cause, tokens in by_request.items()}
    evicted, avoidable = sums.pop("evicted"), 0
    if evicted:
        schedule = replays.scenario.schedule
        seconds = idle_seconds(schedule.trace, ttl)
        belady = builtin("belady") if ttl == math.inf else PolicyFactory("belady", _BeladyWithTTL, {"seconds": seconds})
        hits = replay_expiring(schedule, belady, capacity, ttl).hit_blocks
        # Where lifetimes differ, an earlier and longer one may still cover a block, so this is no strict bound.
        if ttl != LOGGED and schedule.rules.belady_is_a_bound:
            check_belady({"lru": total(actual.hit_blocks)}, total(hits), capacity)
        avoidable = min(max(replays.computed_after(actual.hit_blocks) - replays.computed_after(hits), 0), evicted)
    order = "new", "broken_prefix", "no_checkpoint", "expired", "overflow"
    ordered = {cause: sums[cause] for cause in order if cause in sums}
    return {**ordered, "evicted_avoidable": avoidable, "evicted_unavoidable": evicted - avoidable}


def costliest_sessions(
    replays: Counterfactuals, by_request: dict[str, np.ndarray], most: int = 10
) -> list[SessionCost]:
    """By the tokens that were recomputed, or lost to a broken prefix."""
    trace = replays.scenario.schedule.trace
    session = trace.session[replays.scenario.skip :]
    recomputed = by_request["overflow"] + by_request["evicted"] + by_request["expired"]
    columns = np.ones(len(session)), sum(by_request.values()), recomputed, by_request["broken_prefix"]
    sums = np.column_stack([np.bincount(session, values, trace.sessions) for values in columns]).astype(np.int64)
    lost = np.bincount(session, recomputed + by_request["broken_prefix"], trace.sessions)
    costliest = np.argsort(-lost, kind="stable")[:most].tolist()
    return [SessionCost(trace.session_name(index), *sums[index].tolist()) for index in costliest if lost[index]]
