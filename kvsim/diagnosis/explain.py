"""Why did one request miss?"""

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
from kvsim.replay.plan import Schedule
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.settings import WorkOptions
from kvsim.sizes import blocks_or_none
from kvsim.trace.trace import SECOND

RANKED_EVICTIONS = 5


@dataclass(frozen=True)
class Removal:
    """When blocks left the cache, and whose arrival evicted them unless they expired."""

    at_seconds: float
    last_used_by: int
    idle_seconds: float
    by_request: int | None = field(metadata=IF_SET)
    by_session: str | None = field(metadata=IF_SET)


@dataclass(frozen=True)
class VictimRank:
    """An infinite `priority` is text, since JSON has no such number."""

    lru_rank: int
    leaves: int
    queue: int
    priority: float | str | None


@dataclass
class Miss:
    start: int
    stop: int
    cause: Literal["evicted", "expired", "overflow", "new", "lost_checkpoint", "no_checkpoint"]
    removal: Removal | None = field(default=None, metadata=INLINE)
    rank: VictimRank | None = field(default=None, metadata=INLINE)


@dataclass(frozen=True)
class Explanation:
    """`misses` covers the request's missed blocks in order, each stretch with its cause."""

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


def run_explanation(
    scenario: ReplayScenario, factory: PolicyFactory, capacity: float | str | None, request: int, work: WorkOptions
) -> Explanation:
    schedule = scenario.schedule
    size = pressure_capacities(schedule)["medium"] if capacity is None else scenario.capacity(capacity)
    factory = prepare(factory, schedule, 3 * min(request, len(schedule.trace)), work.compile)
    return explain_request(schedule, factory, size, request, work.seed)


def explain_request(
    schedule: Schedule, factory: PolicyFactory, capacity: int, request: int, seed: int = 0
) -> Explanation:
    trace, plan = schedule.trace, schedule.plan(capacity)
    if not 0 <= request < len(trace):
        raise KvsimError(f"--request must be from 0 to {len(trace) - 1:,} for this trace, not {request}")
    result = replay(schedule, factory, capacity, seed=seed, record=True, requests=request + 1)
    hit, blocks = int(result.hit_blocks[request]), int(plan.chains.length[request])
    once_cached = int(plan.kept.reuse.seen_blocks[request])

    depth = int(result.matched_blocks[request])
    resumable = min(max(int(schedule.ceiling_blocks[request]), hit), depth)
    unusable = Miss(hit, resumable, "lost_checkpoint"), Miss(resumable, depth, "no_checkpoint")
    misses = [miss for miss in unusable if miss.stop > miss.start]
    # A block leaves no later than its parent, so the latest departures explain the shallowest misses.
    for gone in result.departures[::-1]:
        if depth == once_cached:
            break
        after_match = gone["request"] > request or (
            gone["request"] == request and gone["departure"] != Departure.EXPIRED
        )
        if after_match or not gone["start"] <= depth < gone["stop"]:
            continue
        stop = min(int(gone["stop"]), plan.kept.shared_length(request, int(gone["last_user"])))
        if stop > depth:
            expired = gone["departure"] == Departure.EXPIRED
            misses.append(Miss(depth, stop, "expired" if expired else "evicted", _removal(schedule, gone, expired)))
            depth = stop
    evictions = [
        (miss, left.by_request, left.last_used_by)
        for miss in misses
        if (left := miss.removal) and left.by_request is not None
    ]
    for miss, evictor, last_user in evictions[:RANKED_EVICTIONS]:
        watch = evictor, miss.start + 1
        records = replay(
            schedule, factory, capacity, seed=seed, record=True, watch=watch, requests=evictor + 1
        ).departures
        ranked = records[(records["rank"] > 0) & (records["last_user"] == last_user)][0]
        priority = float(ranked["priority"])
        shown = None if math.isnan(priority) else priority if math.isfinite(priority) else str(priority)
        miss.rank = VictimRank(int(ranked["rank"]), int(ranked["leaves"]), int(ranked["queue"]), shown)

    seen, gap = int(plan.chains.reuse.seen_blocks[request]), float(trace.idle_gaps[request])
    misses += [miss for miss in (Miss(depth, seen, "overflow"), Miss(seen, blocks, "new")) if miss.stop > miss.start]
    return Explanation(
        request=request,
        policy=factory.name,
        capacity_blocks=blocks_or_none(capacity),
        session=trace.session_name(trace.session[request]),
        arrival_seconds=trace.arrival[request] / SECOND,
        idle_gap_seconds=None if math.isnan(gap) else gap,
        blocks=blocks,
        hit_blocks=hit,
        overflow_blocks=int(plan.overflow[request]),
        misses=misses,
    )


def _removal(schedule: Schedule, gone: np.void, expired: bool) -> Removal:
    trace, evictor = schedule.trace, None if expired else int(gone["request"])
    session = None if evictor is None else trace.session_name(trace.session[evictor])
    idle = (gone["time"] - schedule.end[gone["last_user"]]) / SECOND
    return Removal(gone["time"] / SECOND, int(gone["last_user"]), idle, evictor, session)
