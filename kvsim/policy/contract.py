"""The base class of every eviction policy, built in or not. docs/policies.md shows how to write one."""

import math
from enum import IntEnum
from typing import Any, ClassVar

from kvsim.policy.views import CacheView, Leaf, Request


class CacheTier(IntEnum):
    """Which cache a policy serves: the values of `self.cache.tier`. The one cache of a replay counts as the GPU's."""

    GPU = 0
    HOST = 1
    DISK = 2
    POOL = 3


class Policy:
    """Chooses what to evict.

    The cache does the rest: it tracks what is cached and pinned, offers only leaves for eviction, and counts hits.

    Override only what you need: a hook that is not overridden is never called, and with none this is LRU.
    Each replay works on a fresh copy. Keywords of `__init__` are the parameters in `name:key=value`.
    """

    offline: ClassVar[bool] = False
    """Whether the policy may read the future, through `leaf.next_use`."""

    compile_above: ClassVar[float] = math.inf
    """The policy is compiled with numba if a job replays more requests than this in all."""

    trained_on: Any = None
    """The trace that a learned policy was fitted to: anything that `kvsim.load` takes, or a method that returns it.

    `kvsim evaluate` then checks that it judges the policy on other sessions.
    """

    cache: CacheView
    """The cache that this instance serves. It is set after `__init__`, before the first hook."""

    def priority(self, leaf: Leaf) -> float:
        """Return the rank of a leaf that became evictable or changed size.

        The lowest is evicted first, and ties go in LRU order.
        """
        return 0.0

    def queue(self, leaf: Leaf) -> int:
        """Return which queue the leaf waits in, from 0 to 1023. Each queue is ordered by `priority`."""
        return 0

    def choose(self) -> Leaf:
        """Return the evictable leaf to evict from next. By default it is the first of the lowest queue that has one."""
        queue = 0
        while not self.cache.count(queue):
            queue += 1
        return self.cache.first(queue)

    def keep_evicting(self) -> bool:
        """Return True to evict more than is needed.

        It is asked once enough room has been made. While it returns True, the chosen leaves are evicted whole.
        """
        return False

    def lifetime(self, request: Request) -> float:
        """Return the seconds for which a released request's blocks may stay idle before they expire.

        A block that several requests used keeps the latest of their deadlines.
        """
        return math.inf

    def on_reuse(self, request: Request, earlier: Request, start: int, stop: int) -> None:
        """Called when an arriving request uses blocks `start:stop`, cached or not, that `earlier` used last."""

    def on_arrival(self, request: Request) -> None:
        """Called when a request has been matched and pinned, before room is made for it."""

    def on_release(self, request: Request) -> None:
        """Called when a request has finished, before its blocks become evictable."""

    def on_evict(self, leaf: Leaf, blocks: int) -> None:
        """Called just before the last `blocks` blocks of a leaf are evicted or expire."""

    def on_resize(self, leaf: Leaf, blocks: int) -> None:
        """Called when a node holds `blocks` more blocks than `on_arrival` showed, or fewer if that is negative.

        This happens just before `on_release`, for the request's answer if that is cached, or for the blocks that a
        preemption kept it from computing. A new node starts with its parent's notes. It happens sooner if the answer
        comes back in a prompt before then. With a hybrid model it also happens when a checkpoint's leaf is released
        or pinned again. In a tier it happens when the blocks of a running request are dropped to make room.
        """
