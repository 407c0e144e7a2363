"""A cause for every computed token."""

import math
from dataclasses import dataclass

import numpy as np

from kvsim.analysis.compare import check_belady
from kvsim.analysis.diagnosis.counterfactuals import Counterfactuals
from kvsim.analysis.diagnosis.lifetimes import LOGGED, Ttl, idle_seconds, replay_expiring
from kvsim.policy.contract import Policy
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.policy.views import Leaf
from kvsim.replay.replay import Replay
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


def causes_by_request(replays: Counterfactuals, capacity: int, actual: Replay) -> dict[str, np.ndarray]:
    """Tokens. Each level below is at most the one before, so the differences sum to the computed tokens."""
    scenario = replays.scenario
    seen = scenario.schedule.chains.reuse.seen_blocks
    once_cached = scenario.schedule.plan(capacity).kept.reuse.seen_blocks
    levels = np.maximum(replays.stable_blocks, seen), seen, once_cached, actual.hit_blocks + actual.expired_blocks
    tokens = [scenario.input_tokens, *map(scenario.hit_tokens, (*levels, actual.hit_blocks))]
    return dict(zip(("new", "broken_prefix", "overflow", "evicted", "expired"), -np.diff(tokens, axis=0), strict=True))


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
        if ttl != LOGGED:
            check_belady({"lru": total(actual.hit_blocks)}, total(hits), capacity)
        avoidable = min(max(replays.computed_after(actual.hit_blocks) - replays.computed_after(hits), 0), evicted)
    ordered = {cause: sums[cause] for cause in ("new", "broken_prefix", "expired", "overflow")}
    return {**ordered, "evicted_avoidable": avoidable, "evicted_unavoidable": evicted - avoidable}


def costliest_sessions(
    replays: Counterfactuals, by_request: dict[str, np.ndarray], most: int = 10
) -> list[SessionCost]:
    """By the tokens that were not new content."""
    trace = replays.scenario.schedule.trace
    session = trace.session[replays.scenario.skip :]
    recomputed = by_request["overflow"] + by_request["evicted"] + by_request["expired"]
    columns = np.ones(len(session)), sum(by_request.values()), recomputed, by_request["broken_prefix"]
    sums = np.column_stack([np.bincount(session, values, trace.sessions) for values in columns]).astype(np.int64)
    lost = np.bincount(session, recomputed + by_request["broken_prefix"], trace.sessions)
    costliest = np.argsort(-lost, kind="stable")[:most].tolist()
    return [SessionCost(trace.session_name(index), *sums[index].tolist()) for index in costliest if lost[index]]
