"""LRU's hits at every cache size, from one pass over the trace. The result is exact if requests pin no blocks.

A hybrid model's hits depend on its checkpoints, which differ from size to size, so its curve is replayed instead.
"""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kvsim.analysis._stack import blocks_newer
from kvsim.analysis.boundary import boundary
from kvsim.policy.loader import builtin
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Schedule
from kvsim.stats import total


@dataclass(frozen=True, kw_only=True)
class LruCurve:
    """The number of blocks that LRU hits, as a function of the cache's size in blocks.

    Each reused span of blocks hits nothing up to one size, then one more block for each block of cache, and hits in
    full from a second size on. The curve is the sum of those ramps.
    """

    ramp_starts: np.ndarray
    """The first size of every span, sorted."""
    ramp_ends: np.ndarray
    """The second size of every span, sorted."""
    start_sums: np.ndarray
    """`start_sums[n]` is the sum of the first n `ramp_starts`."""
    end_sums: np.ndarray
    """`end_sums[n]` is the sum of the first n `ramp_ends`."""

    @classmethod
    def of(cls, schedule: Schedule, skip: int = 0, extra_blocks: np.ndarray | None = None) -> "LruCurve":
        """Compute the curve of a trace, not counting the hits of its first `skip` requests.

        `extra_blocks` gives, for each reused span, any other room that must stay cached for as long as the span does.
        """
        reuse = schedule.with_answers.reuse
        starts = blocks_newer(reuse.offsets, reuse.earlier, reuse.stop, schedule.with_answers.length)
        if extra_blocks is not None:
            starts += extra_blocks
        ends = starts + (reuse.stop - reuse.start)
        first_counted_span = reuse.offsets[skip]
        starts = np.sort(starts[first_counted_span:])
        ends = np.sort(ends[first_counted_span:])
        return cls(
            ramp_starts=starts,
            ramp_ends=ends,
            start_sums=np.concatenate([[0], np.cumsum(starts)]),
            end_sums=np.concatenate([[0], np.cumsum(ends)]),
        )

    @property
    def reusable_blocks(self) -> int:
        """The blocks that an unlimited cache hits."""
        return int(self.end_sums[-1] - self.start_sums[-1])

    @property
    def full_size(self) -> int:
        """The smallest size at which LRU hits everything that can be hit."""
        return int(self.ramp_ends[-1]) if len(self.ramp_ends) else 1

    def hit_blocks(self, capacity: int) -> int:
        """Return the number of blocks that LRU hits at this capacity."""
        capacity = min(capacity, self.full_size)
        num_started = int(np.searchsorted(self.ramp_starts, capacity))
        num_ended = int(np.searchsorted(self.ramp_ends, capacity))
        return (num_started - num_ended) * capacity - int(self.start_sums[num_started] - self.end_sums[num_ended])

    def size_for(self, hit_blocks: float) -> int:
        """Return the smallest size with at least that many hits, or `full_size` if no size has."""
        return 1 + bisect_left(range(1, self.full_size), hit_blocks, key=self.hit_blocks)


@dataclass(frozen=True)
class ReplayedLruCurve:
    """LRU's curve for a hybrid model. It has the same methods as `LruCurve`, but each size costs a replay."""

    schedule: Schedule
    skip: int
    _hits_by_capacity: dict[int, int] = field(default_factory=dict)

    @property
    def reusable_blocks(self) -> int:
        return total(self.schedule.ceiling_blocks[self.skip :])

    @cached_property
    def full_size(self) -> int:
        return self.size_for(self.reusable_blocks)

    def hit_blocks(self, capacity: int) -> int:
        if capacity not in self._hits_by_capacity:
            hit_blocks = replay(self.schedule, builtin("lru"), capacity).hit_blocks
            self._hits_by_capacity[capacity] = total(hit_blocks[self.skip :])
        return self._hits_by_capacity[capacity]

    def size_for(self, hit_blocks: float) -> int:
        """Return a size of two significant figures that has that many hits, where the next smaller one has fewer.

        A hybrid model's hits can dip as its cache grows, so a still smaller size may also have enough.
        """
        largest = self.schedule.distinct_blocks + self.schedule.rules.checkpoint_slots
        round_sizes = {digits * 10**power for power in range(len(str(largest))) for digits in range(1, 100)}
        sizes = [*sorted(size for size in round_sizes if size < largest), largest]

        # An estimate only says where to start, and saves most of the replays. Replays decide the answer.
        share = hit_blocks / max(self.reusable_blocks, 1)
        guess = self._estimate.size_for(share * self._estimate.reusable_blocks)
        num_too_small, _ = boundary(
            lambda count: self.hit_blocks(sizes[count - 1]) < hit_blocks,
            most=len(sizes) - 1,
            guess=bisect_left(sizes, guess),
            exact=True,
        )
        return sizes[num_too_small]

    @cached_property
    def _estimate(self) -> LruCurve:
        """An approximate curve, in which every request adds an equal share of all the checkpoints to the LRU stack."""
        chains = self.schedule.with_answers
        checkpoint_slots = self.schedule.distinct_blocks - total(chains.length - chains.reuse.seen_blocks)
        slots_per_request = checkpoint_slots / len(self.schedule.trace)
        requests_since_last_use = chains.reuse.request - chains.reuse.earlier
        newer_slots = (slots_per_request * requests_since_last_use).astype(np.int64)
        return LruCurve.of(self.schedule, self.skip, extra_blocks=newer_slots)


def lru_curve(schedule: Schedule, skip: int = 0) -> LruCurve | ReplayedLruCurve:
    """Return LRU's curve for the trace, as if requests in flight pinned no blocks."""
    if not schedule.rules.layout:
        return LruCurve.of(schedule, skip)
    return ReplayedLruCurve(Schedule(schedule.trace, replace(schedule.rules, hold="none")), skip)
