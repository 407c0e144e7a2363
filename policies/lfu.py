"""Least frequently used: evict the leaf with the fewest hits since it entered the cache. Ties go in LRU order.

Source: the textbook policy, as in SGLang's `lfu`. Hit counts do not decay, and are lost on eviction.
"""

from kvsim import Leaf, Policy


class LFU(Policy):
    compile_above = 1_000_000

    def priority(self, leaf: Leaf) -> float:
        return leaf.hits
