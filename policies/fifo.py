"""First in, first out.

Source: the textbook rule, as in SGLang's `fifo`.
Rule: evict the leaf that entered the cache first. A hit changes nothing.
Leaf-only: an older block that still has a cached child waits until it is a leaf. A run that was partly
trimmed and then filled again keeps its place.
"""

from kvsim import Leaf, Policy


class FIFO(Policy):
    compile_above = 1_000_000

    def priority(self, leaf: Leaf) -> float:
        return leaf.admitted
