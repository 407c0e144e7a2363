"""Least recently used: evict the leaf that has been idle the longest.

Source: the textbook policy, and the default of vLLM and SGLang.

A block counts as used when the last request that holds it is released. Among the blocks of one release, the deeper
ones go first. That is how the cache breaks ties for every policy, so there is nothing to override.
"""

from kvsim import Policy


class LRU(Policy):
    pass
