"""Segmented LRU.

Source: SGLang's `slru`.
Rule: leaves that fewer than `protect` requests have used since they entered the cache go first. LRU within
each segment.
Leaf-only: SGLang's rule is already one for leaves. Unlike the classic SLRU, the protected segment has no limit.
"""

from kvsim import Leaf, Policy


class SLRU(Policy):
    compile_above = 1_000_000

    def __init__(self, protect: int = 2) -> None:
        self.protect = protect

    def priority(self, leaf: Leaf) -> float:
        return 1 if leaf.hits + 1 >= self.protect else 0
