"""Redraws a trace for an interval without repeating a session, which a policy could learn by heart."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvsim.analysis.stack import LruCurve
from kvsim.sizes import UNLIMITED
from kvsim.trace.arrange import select, start_sessions
from kvsim.trace.trace import Starts, Trace


def reshuffled(trace: Trace, seed: int, parts: int = 1) -> list[Trace]:
    """Deal the sessions at random into `parts` traces, with new start times that come at the same rate as before."""
    random = np.random.default_rng(seed)
    starts = trace.starts
    if starts.rule != "concurrency":
        window = starts.value * trace.sessions if starts.rule == "stagger" else starts.value
        starts = Starts("window", window / parts)
    sessions = random.permutation(np.flatnonzero(np.bincount(trace.session)))
    return [
        start_sessions(select(trace, chosen), replace(starts, seed=int(random.integers(2**31))))
        for chosen in np.array_split(sessions, parts)
    ]


def capacity_for_halves(capacity: int, whole: LruCurve, halves: Sequence[LruCurve]) -> int:
    """Return the size at which LRU misses as large a share on the two halves together as on the whole at `capacity`.

    Fewer sessions overlap in half a trace, so the same cache would be under less pressure. Both halves get one size,
    so that the half with the heavier sessions still shows it.
    """
    if capacity >= UNLIMITED or not whole.reusable_blocks:
        return capacity
    hits = whole.hit_blocks(capacity)
    wanted = hits / whole.reusable_blocks * sum(half.reusable_blocks for half in halves)
    size = 1 + bisect_left(range(1, capacity), wanted, key=lambda size: sum(half.hit_blocks(size) for half in halves))
    # Where LRU's curve is flat, `capacity` is more than those hits need. The halves get as much to spare.
    with_spare = size * capacity // whole.size_for(hits)
    return min(max(with_spare, capacity // 2, 1), capacity)
