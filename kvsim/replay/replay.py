"""Replays one policy at one capacity."""

import math
import time
from dataclasses import dataclass

import numpy as np

from kvsim.policy.caches import CacheMaker
from kvsim.policy.loader import PolicyFactory
from kvsim.progress import progress
from kvsim.replay._drive import Driver
from kvsim.replay._hybrid import ReplayCheckpoints
from kvsim.replay.plan import Schedule


@dataclass(frozen=True)
class Replay:
    """By request, the blocks hit and those missed because they had expired.

    `departures` has a record for each stretch of blocks that left the cache, if records were asked for.
    A hybrid model hits only up to a checkpoint within its `matched_blocks`, and its checkpoints take
    `checkpoint_slots` just after each arrival.
    """

    hit_blocks: np.ndarray
    expired_blocks: np.ndarray
    seconds: float
    prepare_seconds: float
    references_left: int
    departures: np.ndarray
    matched_blocks: np.ndarray
    checkpoint_slots: np.ndarray | int


def replay(
    schedule: Schedule,
    factory: PolicyFactory,
    capacity: int,
    *,
    seed: int = 0,
    ttl: float = math.inf,
    record: bool = False,
    watch: tuple[int, int] = (-1, 0),
    requests: int | None = None,
) -> Replay:
    """Replay the trace, or its first `requests`.

    `ttl` expires idle blocks under any policy. `watch` names an arrival and a depth whose eviction is to be
    ranked in the records.
    """
    started = time.perf_counter()
    count = len(schedule.trace) if requests is None else min(requests, len(schedule.trace))

    def drive(maker: CacheMaker) -> Replay:
        cache, plan, checkpoints = maker.make(capacity, seed, ttl), schedule.plan(capacity), None
        if schedule.rules.layout:
            checkpoints = ReplayCheckpoints(cache, schedule, plan, schedule.ceiling_blocks if factory.offline else None)
        driver = Driver(cache, schedule, plan, factory.offline)
        if record:
            cache.keep_records(*watch)
        prepared = time.perf_counter()
        with progress(f"replaying {factory.name}", count) as advance:
            driver.run(count, advance)
        seconds = time.perf_counter() - prepared
        matched, expired = cache.hits_and_expiries(len(schedule.trace))
        hits, slots = (checkpoints.resumed_blocks(), checkpoints.resident_slots()) if checkpoints else (matched, 0)
        departures = cache.departures() if record else np.empty(0)
        return Replay(hits, expired, seconds, prepared - started, cache.references(), departures, matched, slots)

    return CacheMaker(factory, schedule.trace, schedule.rules.attention_length).drive(drive, seed)
