"""Look at the engine's queue, and evict the leaf that is needed latest for what it costs to compute again.

Source: kvsim's own. It is Belady's policy, weighted by cost, on the part of the future that an engine already knows.

A leaf is worth its cost divided by the number of requests that will start before it is needed. If a waiting request
needs at least half of the leaf, that number is the request's place in the queue. Any other leaf is wanted, if at all,
by a request that has yet to join the back of the queue, and the longer it has been idle, the later that is likely to
be. Of those leaves, only the least recently used is considered. In `kvsim run` nothing waits, so this is LRU.

`PLACES_PER_RELEASE` was chosen on the two thirds of claude-code's sessions that `trace.split()` gives first. There,
with two requests running at a time, leaving out the cost served 9% fewer requests.
"""

import math

from kvsim import Leaf, Policy, Request

# The two queues of leaves.
UNCLAIMED = 0
NEEDED = 1
# An unclaimed leaf counts as this many places further back for each request that has finished since its last use.
PLACES_PER_RELEASE = 5


class QueueAware(Policy):
    compile_above = 20_000

    def __init__(self) -> None:
        self.num_releases = 0

    def on_release(self, request: Request) -> None:
        self.num_releases += 1

    def choose(self) -> Leaf:
        cache = self.cache
        # No hook reports a change in the engine's queue, so a leaf is checked only when it is next to be evicted.
        # Once it is needed it stays so, until the waiting request starts and pins it.
        while cache.count(UNCLAIMED) and 2 * cache.first(UNCLAIMED).needed_blocks >= cache.first(UNCLAIMED).size:
            cache.first(UNCLAIMED).place(NEEDED, 0)

        if cache.count(UNCLAIMED):
            victim = cache.first(UNCLAIMED)
            releases_since_use = self.num_releases - victim.recency
            lowest_worth = victim.cost / (1 + cache.waiting + PLACES_PER_RELEASE * releases_since_use)
        else:
            victim = cache.first(NEEDED)
            lowest_worth = math.inf

        # A cost is at least 1, so a needed leaf is worth at least 1 / (1 + waiting). That often spares the scan.
        if cache.count(NEEDED) and lowest_worth * (1 + cache.waiting) > 1:
            for leaf in cache.all_leaves():
                if leaf.queue == NEEDED:
                    worth = leaf.cost / (1 + leaf.needed_after)
                    if worth < lowest_worth or (worth == lowest_worth and leaf.recency < victim.recency):
                        victim = leaf
                        lowest_worth = worth
        return victim
