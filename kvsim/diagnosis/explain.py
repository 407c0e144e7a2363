"""Explains why one request missed the cache, span by span of its prompt."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from kvsim.analysis.capacity import pressure_capacities
from kvsim.cache._cache import Departure
from kvsim.errors import KvsimError
from kvsim.plain import IF_SET, INLINE
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import Replay, replay
from kvsim.replay.schedule import Schedule
from kvsim.settings import WorkOptions
from kvsim.sizes import blocks_or_none
from kvsim.trace.trace import SECOND

# Ranking an eviction takes one more replay, so only this many of a request's misses are ranked.
RANKED_EVICTIONS = 5
# About how many replays an explanation takes. It decides only whether the policy is worth compiling.
_USUAL_REPLAYS = 3


@dataclass(frozen=True, kw_only=True)
class Removal:
    """When and why a span of blocks left the cache."""

    at_seconds: float
    last_used_by: int
    """The last request to use the blocks."""
    idle_seconds: float
    by_request: int | None = field(metadata=IF_SET)
    """The request whose arrival evicted the blocks, or None if they expired."""
    by_session: str | None = field(metadata=IF_SET)


@dataclass(frozen=True, kw_only=True)
class VictimRank:
    """Where an evicted leaf stood among all the leaves that could have been evicted."""

    lru_rank: int
    """1 if LRU would have evicted this leaf too."""
    leaves: int
    queue: int
    priority: float | str | None
    """The policy's priority for the leaf. An infinite one is text, since JSON has no such number."""


@dataclass(kw_only=True)
class Miss:
    """The blocks of a prompt from `start` up to `stop`, which were all missed for one cause."""

    start: int
    stop: int
    cause: Literal["evicted", "expired", "overflow", "new", "lost_checkpoint", "no_checkpoint"]
    removal: Removal | None = field(default=None, metadata=INLINE)
    rank: VictimRank | None = field(default=None, metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What `kvsim explain --json` prints."""

    request: int
    policy: str
    capacity_blocks: int | None
    session: str
    arrival_seconds: float
    idle_gap_seconds: float | None
    blocks: int
    hit_blocks: int
    overflow_blocks: int
    misses: list[Miss]
    """Together these cover all the missed blocks, in order."""


def run_explanation(
    scenario: ReplayScenario, factory: PolicyFactory, capacity: float | str | None, request: int, work: WorkOptions
) -> Explanation:
    """Do the work of `kvsim explain`. With no `capacity`, use the one at which the cache is under medium pressure."""
    schedule = scenario.schedule
    size = pressure_capacities(schedule)["medium"] if capacity is None else scenario.capacity(capacity)
    factory = prepare(factory, schedule, _USUAL_REPLAYS * min(request, len(schedule.trace)), work.compile)
    return explain_request(schedule, factory, size, request, work.seed)


def explain_request(
    schedule: Schedule, factory: PolicyFactory, capacity: int, request: int, seed: int = 0
) -> Explanation:
    """Replay the trace up to one request, and return the cause of each block that it missed."""
    trace = schedule.trace
    if not 0 <= request < len(trace):
        raise KvsimError(f"--request must be from 0 to {len(trace) - 1:,} for this trace, not {request}")
    result = replay(schedule, factory, capacity, seed=seed, record=True, requests=request + 1)

    removed = _removed_spans(schedule, capacity, request, result)
    evicted = [miss for miss in removed if miss.cause == "evicted"]
    for miss in evicted[:RANKED_EVICTIONS]:
        miss.rank = _rank_victim(schedule, factory, capacity, seed, request, miss)

    # Ever longer prefixes of the prompt, in blocks. Only for a hybrid model can the first three differ.
    hit = int(result.hit_blocks[request])
    matched = int(result.matched_blocks[request])
    resumable = min(max(int(schedule.ceiling_blocks[request]), hit), matched)
    once_cached = removed[-1].stop if removed else matched
    seen = int(schedule.with_answers.reuse.seen_blocks[request])
    blocks = int(schedule.chains.length[request])
    misses = [
        Miss(start=hit, stop=resumable, cause="lost_checkpoint"),
        Miss(start=resumable, stop=matched, cause="no_checkpoint"),
        *removed,
        Miss(start=once_cached, stop=seen, cause="overflow"),
        Miss(start=seen, stop=blocks, cause="new"),
    ]

    idle_gap = float(trace.idle_gaps[request])
    return Explanation(
        request=request,
        policy=factory.name,
        capacity_blocks=blocks_or_none(capacity),
        session=trace.session_name(trace.session[request]),
        arrival_seconds=trace.arrival[request] / SECOND,
        idle_gap_seconds=None if math.isnan(idle_gap) else idle_gap,
        blocks=blocks,
        hit_blocks=hit,
        overflow_blocks=int(schedule.script(capacity).overflow[request]),
        misses=[miss for miss in misses if miss.stop > miss.start],
    )


def _removed_spans(schedule: Schedule, capacity: int, request: int, result: Replay) -> list[Miss]:
    """Return the spans of a request's prompt that had been cached, but were evicted or expired before it arrived."""
    kept = schedule.script(capacity).kept
    once_cached = int(kept.reuse.seen_blocks[request])
    depth = int(result.matched_blocks[request])
    misses = []
    # A block leaves no later than its parent, so the latest departures explain the shallowest misses.
    for departure in result.departures[::-1]:
        if depth == once_cached:
            break
        expired = departure["departure"] == Departure.EXPIRED
        # On an arrival, blocks expire before the prompt is looked up, and are evicted only afterwards.
        left_before_lookup = departure["request"] < request or (departure["request"] == request and expired)
        if not (left_before_lookup and departure["start"] <= depth < departure["stop"]):
            continue
        stop = min(int(departure["stop"]), kept.shared_length(request, int(departure["last_user"])))
        if stop > depth:
            removal = _removal(schedule, departure, expired)
            misses.append(Miss(start=depth, stop=stop, cause="expired" if expired else "evicted", removal=removal))
            depth = stop
    return misses


def _removal(schedule: Schedule, departure: np.void, expired: bool) -> Removal:
    """Describe one of a replay's departure records."""
    trace = schedule.trace
    evictor = None if expired else int(departure["request"])
    return Removal(
        at_seconds=departure["time"] / SECOND,
        last_used_by=int(departure["last_user"]),
        idle_seconds=(departure["time"] - schedule.end[departure["last_user"]]) / SECOND,
        by_request=evictor,
        by_session=None if evictor is None else trace.session_name(trace.session[evictor]),
    )


def _rank_victim(
    schedule: Schedule, factory: PolicyFactory, capacity: int, seed: int, request: int, miss: Miss
) -> VictimRank:
    """Replay up to a request, and return where the victim behind one of its misses stood among the other leaves."""
    assert miss.removal and miss.removal.by_request is not None
    watch = (miss.removal.by_request, miss.start + 1)
    departures = replay(
        schedule, factory, capacity, seed=seed, record=True, watch=watch, requests=request + 1
    ).departures
    victim = departures[(departures["rank"] > 0) & (departures["last_user"] == miss.removal.last_used_by)][0]
    return VictimRank(
        lru_rank=int(victim["rank"]),
        leaves=int(victim["leaves"]),
        queue=int(victim["queue"]),
        priority=_priority_for_json(float(victim["priority"])),
    )


def _priority_for_json(priority: float) -> float | str | None:
    if math.isnan(priority):
        return None
    return priority if math.isfinite(priority) else str(priority)
