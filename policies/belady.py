"""Belady's offline policy: evict the block whose next use is furthest in the future, and the deeper one on a tie.

Source: Belady, "A study of replacement algorithms for a virtual-storage computer", IBM Systems Journal, 1966.

The future is counted in replay order, and a use is a request that keeps the block. No policy can hit more blocks than
this one. Another could still save more compute, since a block costs more the deeper it lies in its prompt.
"""

from kvsim import Leaf, Policy


class Belady(Policy):
    offline = True
    compile_above = 2_000_000

    def priority(self, leaf: Leaf) -> float:
        return -leaf.next_use
