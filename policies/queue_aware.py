"""Evicts what is needed last for what it costs, going by the engine's queue.

Source: kvsim's own. It is Belady's rule, weighted by cost, on the part of the future that an engine knows.

Rule: a leaf is worth its cost divided by the requests that will start before it is needed. For one of which a waiting
request needs at least half, that is its place in the queue. Whoever wants any other must still join the back of the
queue, and the longer it has been idle, the later that will be: of those, only the least recently used is considered.
In `kvsim run` nothing waits, so this is LRU.

`STALENESS` was chosen on the two thirds of claude-code's sessions that `trace.split()` gives first. There, leaving out
the cost served 9% fewer requests with two sequences.
"""

import math

from kvsim import Leaf, Policy, Request

UNCLAIMED, NEEDED = 0, 1
STALENESS = 5  # places in the queue, for each request that has finished since the leaf was used


class QueueAware(Policy):
    compile_above = 20_000

    def __init__(self) -> None:
        self.releases = 0

    def on_release(self, request: Request) -> None:
        self.releases += 1

    def choose(self) -> Leaf:
        cache, least = self.cache, math.inf
        # The queue changes unannounced, so a leaf is asked about only when its turn comes. Once needed it stays so,
        # until that request starts and pins it.
        while cache.count(UNCLAIMED) and 2 * cache.first(UNCLAIMED).needed_blocks >= cache.first(UNCLAIMED).size:
            cache.first(UNCLAIMED).place(NEEDED, 0)
        victim = cache.first(UNCLAIMED if cache.count(UNCLAIMED) else NEEDED)
        if cache.count(UNCLAIMED):
            least = victim.cost / (1 + cache.waiting + STALENESS * (self.releases - victim.recency))
        # No cost is under 1, so this spares the search wherever the cache has old leaves to give.
        if cache.count(NEEDED) and least * (1 + cache.waiting) > 1:
            for leaf in cache.all_leaves():
                if leaf.queue == NEEDED:
                    worth = leaf.cost / (1 + leaf.needed_after)
                    if worth < least or (worth == least and leaf.recency < victim.recency):
                        victim, least = leaf, worth
        return victim
