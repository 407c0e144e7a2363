"""LRU's hits at every cache size, from one pass. It is exact where requests hold no pins.

A hybrid model's hits depend on checkpoints that differ from size to size, so its curve is replayed instead.
"""

from bisect import bisect_left
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from kvsim.analysis._stack import blocks_newer
from kvsim.policy.loader import builtin
from kvsim.replay.plan import Schedule
from kvsim.replay.replay import replay
from kvsim.stats import total


@dataclass(frozen=True)
class LruCurve:
    """A stretch of reused blocks starts to hit above the size `first`, and hits whole from `last`."""

    first: np.ndarray
    last: np.ndarray
    first_sums: np.ndarray
    last_sums: np.ndarray

    @classmethod
    def of(cls, schedule: Schedule, skip: int = 0) -> "LruCurve":
        reuse = schedule.chains.reuse
        counted = slice(reuse.offsets[skip], None)
        newer = blocks_newer(reuse.offsets, reuse.earlier, reuse.stop, schedule.chains.length)[counted]
        first, last = np.sort(newer), np.sort(newer + (reuse.stop - reuse.start)[counted])
        return cls(first, last, *(np.concatenate([[0], np.cumsum(edges)]) for edges in (first, last)))

    @property
    def reusable_blocks(self) -> int:
        return int(self.last_sums[-1] - self.first_sums[-1])

    @property
    def full_size(self) -> int:
        """The least size at which LRU hits everything that can be hit."""
        return int(self.last[-1]) if len(self.last) else 1

    def hit_blocks(self, capacity: int) -> int:
        capacity = min(capacity, self.full_size)
        begun, whole = (int(np.searchsorted(edges, capacity)) for edges in (self.first, self.last))
        return (begun - whole) * capacity - int(self.first_sums[begun] - self.last_sums[whole])

    def size_for(self, hit_blocks: float) -> int:
        """The least size with that many hits, or `full_size` if none has."""
        return 1 + bisect_left(range(1, self.full_size), hit_blocks, key=self.hit_blocks)


@dataclass(frozen=True)
class ReplayedLruCurve:
    """The same answers from a replay at each size. Sizes are searched among those of two significant figures."""

    schedule: Schedule
    skip: int
    _hits: dict[int, int] = field(default_factory=dict)

    @property
    def reusable_blocks(self) -> int:
        return total(self.schedule.ceiling_blocks[self.skip :])

    @cached_property
    def full_size(self) -> int:
        return self.size_for(self.reusable_blocks)

    def hit_blocks(self, capacity: int) -> int:
        if capacity not in self._hits:
            self._hits[capacity] = total(replay(self.schedule, builtin("lru"), capacity).hit_blocks[self.skip :])
        return self._hits[capacity]

    def size_for(self, hit_blocks: float) -> int:
        """A size with that many hits, where the next smaller has fewer. Hits need not rise with every step."""
        enough = self.schedule.distinct_blocks + self.schedule.rules.checkpoint_slots
        round_sizes = {digits * 10**power for power in range(len(str(enough))) for digits in range(1, 100)}
        sizes = [*sorted(size for size in round_sizes if size < enough), enough]
        return sizes[bisect_left(sizes, hit_blocks, hi=len(sizes) - 1, key=self.hit_blocks)]


def lru_curve(schedule: Schedule, skip: int = 0) -> LruCurve | ReplayedLruCurve:
    if not schedule.rules.layout:
        return LruCurve.of(schedule, skip)
    return ReplayedLruCurve(Schedule(schedule.trace, replace(schedule.rules, hold="none")), skip)
