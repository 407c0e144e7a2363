"""Greedy-Dual-Size-Frequency.

Source: Cherkasova, "Improving WWW proxies performance with Greedy-Dual-Size-Frequency caching policy" (1998).
Rule: evict the lowest H = L + frequency × cost / size, and raise the clock L to the evicted H. L is read when
the block was last used.
Leaf-only: every block has size 1, and a leaf has the cost of its deepest block. L never falls, though a parent
may surface with a lower H than its child had.
"""

from kvsim import Leaf, Policy, Request


class GDSF(Policy):
    compile_above = 200_000

    def __init__(self) -> None:
        self.clock = 0.0

    def on_release(self, request: Request) -> None:
        request.leaf.stamp = self.clock

    def priority(self, leaf: Leaf) -> float:
        return self.worth(leaf)

    def on_evict(self, leaf: Leaf, blocks: int) -> None:
        self.clock = max(self.clock, self.worth(leaf))
        # Only a request's deepest run was stamped, and its parent was used then too.
        leaf.parent.stamp = max(leaf.parent.stamp, leaf.stamp)

    def worth(self, leaf: Leaf) -> float:
        return leaf.stamp + (leaf.hits + 1) * leaf.cost
