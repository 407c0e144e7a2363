"""First in, first out: evict the leaf that entered the cache first. A hit changes nothing.

Source: the textbook policy, as in SGLang's `fifo`.

In a prefix tree, an older block that still has a cached child waits until it becomes a leaf. A node that was partly
evicted and then filled again keeps its place.
"""

from kvsim import Leaf, Policy


class FIFO(Policy):
    compile_above = 1_000_000

    def priority(self, leaf: Leaf) -> float:
        return leaf.admitted
