"""Greedy-Dual-Size-Frequency: evict the leaf with the lowest clock + frequency × cost / size.

Source: Cherkasova, "Improving WWW proxies performance with Greedy-Dual-Size-Frequency caching policy", 1998.

Each eviction raises the clock to the evicted leaf's score. A leaf's score uses the clock as it was when the leaf was
last used, so leaves that have long been idle fall behind.

In a prefix tree every block has size 1, and a leaf has the cost of its deepest block. A parent can become a leaf with
a lower score than its child had, but the clock never goes back.
"""

from kvsim import Leaf, Policy, Request


class GDSF(Policy):
    compile_above = 200_000

    def __init__(self) -> None:
        self.clock = 0.0

    def on_release(self, request: Request) -> None:
        request.leaf.stamp = self.clock

    def priority(self, leaf: Leaf) -> float:
        return self.score(leaf)

    def on_evict(self, leaf: Leaf, blocks: int) -> None:
        self.clock = max(self.clock, self.score(leaf))
        # Only a request's deepest node was stamped, but its parent was used at the same time.
        leaf.parent.stamp = max(leaf.parent.stamp, leaf.stamp)

    def score(self, leaf: Leaf) -> float:
        """Return the leaf's score. Its `stamp` is the clock at its last use."""
        return leaf.stamp + (leaf.hits + 1) * leaf.cost
