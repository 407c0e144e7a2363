"""Segmented LRU: evict leaves that few requests have used before those that many have, in LRU order within each group.

Source: SGLang's `slru`, after Karedla, Love and Wherry, "Caching strategies to improve disk system performance", 1994.

A leaf is protected once `protect` requests have used it since it entered the cache. As in SGLang, and unlike in the
paper, the protected segment has no size limit.
"""

from kvsim import Leaf, Policy


class SLRU(Policy):
    compile_above = 1_000_000

    def __init__(self, protect: int = 2) -> None:
        self.protect = protect

    def priority(self, leaf: Leaf) -> float:
        num_uses = leaf.hits + 1
        return 1 if num_uses >= self.protect else 0
