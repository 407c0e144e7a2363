"""The contract between the engine and every policy, built in or not."""

import math
from typing import ClassVar

from kvsim.policy.views import CacheView, Leaf, Request


class Policy:
    """Chooses what to evict. The engine owns residency, pins, the leaf rule and all counting.

    Override only what you need: a hook that is not overridden is never called, and with none this is LRU.
    Each replay works on a fresh copy. Keywords of `__init__` are the parameters in `name:key=value`.
    """

    offline: ClassVar[bool] = False
    """Whether it may read the future, through `leaf.next_use`."""

    compile_above: ClassVar[float] = math.inf
    """Compile with numba once a job replays more requests than this in all, and run in Python below."""

    cache: CacheView
    """Set by the engine after `__init__`, before the first hook."""

    def priority(self, leaf: Leaf) -> float:
        """Rank a leaf that became evictable or changed size. The lowest goes first; ties go in LRU order."""
        return 0.0

    def queue(self, leaf: Leaf) -> int:
        """Which queue the leaf waits in, from 0 to 1023. Each queue is ordered by `priority`."""
        return 0

    def choose(self) -> Leaf:
        """The evictable leaf to trim next. By default, the first of the lowest queue that has one."""
        queue = 0
        while not self.cache.count(queue):
            queue += 1
        return self.cache.first(queue)

    def keep_evicting(self) -> bool:
        """Asked once an arrival's shortfall is met. While it is true, the chosen leaves go whole."""
        return False

    def lifetime(self, request: Request) -> float:
        """Seconds for which a released request's blocks may stay idle. A block keeps its latest deadline."""
        return math.inf

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        """An arriving request uses blocks `start:stop`, cached or not, which `earlier` used last."""

    def on_arrival(self, request: Request) -> None:
        """A request has been matched and pinned. Room is made for it next."""

    def on_release(self, request: Request) -> None:
        """A request has finished. Its blocks become evictable next."""

    def on_evict(self, leaf: Leaf, blocks: int) -> None:
        """The last `blocks` of a leaf are about to be evicted, or to expire."""

    def on_resize(self, leaf: Leaf, blocks: int) -> None:
        """A run holds `blocks` more than `on_arrival` showed, or fewer.

        In an engine, just before `on_release`, that is the request's output, or what a preemption kept it from
        computing. With a hybrid model it is also a checkpoint's leaf that is released, or is taken up again.
        """
