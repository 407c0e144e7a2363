"""Least frequently used, as in SGLang's `lfu`.

Rule: evict the leaf with the fewest hits since it entered the cache; ties go in LRU order. Counts do not
age, and are lost on eviction.
"""

from kvsim import Leaf, Policy


class LFU(Policy):
    compile_above = 1_000_000

    def priority(self, leaf: Leaf) -> float:
        return leaf.hits
