"""The built-in eviction policies, one in each file. They use only kvsim's public contract, so any can be copied.

Every file here can be selected by its name. Only the policies listed below are ranked by `kvsim evaluate` and in the
leaderboard, so you can keep a policy of your own in this folder without changing either.

Many of the papers describe caches in which any item can be evicted. In a prefix cache only the leaves of the radix
tree can be, so a file's header says how the published rule was adapted to that.
"""

ONLINE = (
    "adaptive",
    "arc",
    "continuum",
    "cost",
    "fifo",
    "gdsf",
    "hazard",
    "hazard-ttl",
    "lfu",
    "lru",
    "random",
    "s3fifo",
    "session",
    "slru",
    "tlru",
    "trust-hint",
    "ttl",
    "workload-aware",
)
BUILT_IN = tuple(sorted((*ONLINE, "belady")))
# This policy differs from LRU only on a model with window or recurrent layers, and is ranked only there.
FOR_CHECKPOINTS = "supersede"
