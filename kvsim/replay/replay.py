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
from kvsim.replay.schedule import Schedule


@dataclass(frozen=True, kw_only=True)
class Replay:
    """What happened in one replay."""

    hit_blocks: np.ndarray
    """By request: the blocks that it did not have to compute."""
    matched_blocks: np.ndarray
    """By request: the length of its cached prefix. A hybrid model hits only up to a checkpoint within that."""
    expired_blocks: np.ndarray
    """By request: the blocks that it missed because they had expired."""
    checkpoint_slots: np.ndarray | int
    """By request: the slots that all checkpoints took just after it arrived. 0 unless the model is a hybrid."""
    departures: np.ndarray
    """A `DepartureRecord` for each span of blocks that left the cache. Empty unless records were asked for."""
    references_left: int
    """The pins still held at the end. 0 after a whole trace."""
    seconds: float
    """The wall time of the replay itself."""
    prepare_seconds: float
    """The wall time spent before it, on the script and on starting the policy."""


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
    """Replay the trace, or its first `requests` requests, in a cache of `capacity` slots.

    `ttl` expires blocks that are idle for that many seconds, under any policy. `record` logs every departure.
    `watch` is a request and a depth: if that request evicts a block at that depth, the log also says how it ranked.
    """
    started = time.perf_counter()
    count = len(schedule.trace) if requests is None else min(requests, len(schedule.trace))

    def drive(maker: CacheMaker) -> Replay:
        cache = maker.make(capacity, seed, ttl)
        script = schedule.script(capacity)
        checkpoints = None
        if schedule.rules.layout:
            ideal_resume = schedule.ceiling_blocks if factory.offline else None
            checkpoints = ReplayCheckpoints(cache, schedule, script, ideal_resume)
        driver = Driver(cache, schedule, script, factory.offline)
        if record:
            cache.keep_records(*watch)
        prepared = time.perf_counter()
        with progress(f"replaying {factory.name}", count) as advance:
            driver.run(count, advance)
        seconds = time.perf_counter() - prepared
        matched, expired = cache.hits_and_expiries(len(schedule.trace))
        return Replay(
            hit_blocks=checkpoints.resumed_blocks() if checkpoints else matched,
            matched_blocks=matched,
            expired_blocks=expired,
            checkpoint_slots=checkpoints.resident_slots() if checkpoints else 0,
            departures=cache.departures() if record else np.empty(0),
            references_left=cache.references(),
            seconds=seconds,
            prepare_seconds=prepared - started,
        )

    return CacheMaker(factory, schedule.trace, schedule.rules.attention_length).drive(drive, seed)
