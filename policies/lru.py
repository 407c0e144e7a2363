"""Least recently used, as in vLLM and SGLang.

Rule: a block becomes most recent when its last reference is released, and within one release deeper blocks
are older. That is the engine's own tie-break, so there is nothing to override.
"""

from kvsim import Policy


class LRU(Policy):
    pass
