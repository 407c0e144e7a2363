"""Reshuffles a trace's sessions, or splits them in halves, to measure how much a result depends on chance.

No session is ever repeated, as it would be in an ordinary bootstrap, because a policy could memorise it.
"""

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
        window_seconds = starts.value * trace.sessions if starts.rule == "stagger" else starts.value
        starts = Starts("window", window_seconds / parts)
    sessions_with_requests = np.flatnonzero(np.bincount(trace.session))
    return [
        start_sessions(select(trace, sessions), replace(starts, seed=int(random.integers(2**31))))
        for sessions in np.array_split(random.permutation(sessions_with_requests), parts)
    ]


def capacity_for_halves(capacity: int, whole: LruCurve, halves: Sequence[LruCurve]) -> int:
    """Return the capacity that puts the halves of a trace under the pressure that `capacity` puts the whole under.

    Fewer sessions overlap in half a trace, so the same cache would be roomier. The result is the size at which LRU
    misses the same share of reusable blocks, over both halves together. Both get that one size, so that the half with
    the heavier sessions still does worse.
    """
    if capacity >= UNLIMITED or not whole.reusable_blocks:
        return capacity

    def hits_of_halves(size: int) -> int:
        return sum(half.hit_blocks(size) for half in halves)

    hits_of_whole = whole.hit_blocks(capacity)
    wanted_hits = hits_of_whole / whole.reusable_blocks * sum(half.reusable_blocks for half in halves)
    size = 1 + bisect_left(range(1, capacity), wanted_hits, key=hits_of_halves)
    # Where LRU's curve is flat, `capacity` is more than its hits need. The halves get the same share of spare room.
    size_with_spare_room = size * capacity // whole.size_for(hits_of_whole)
    return min(max(size_with_spare_room, capacity // 2, 1), capacity)
