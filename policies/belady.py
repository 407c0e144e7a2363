"""Belady's offline rule (IBM Systems Journal, 1966): no policy can hit more blocks.

Rule: evict the block whose next use is furthest in replay order, deeper first. A use is a request that
keeps the block. It bounds hit blocks only: it is not optimal for position-weighted cost.
"""

from kvsim import Leaf, Policy


class Belady(Policy):
    offline = True
    compile_above = 2_000_000

    def priority(self, leaf: Leaf) -> float:
        return -leaf.next_use
