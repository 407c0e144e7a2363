"""The built-in policies, one file each. They use the public contract and nothing else.

Any file here can be run by its name. Only those listed below are ranked in `evaluate` and the leaderboard, so a
policy of your own can lie here without changing either.
"""

ONLINE = (
    *("adaptive", "arc", "continuum", "cost", "fifo", "gdsf", "hazard", "hazard-ttl", "lfu", "lru", "random"),
    *("s3fifo", "session", "slru", "tlru", "trust-hint", "ttl", "workload-aware"),
)
BUILT_IN = tuple(sorted((*ONLINE, "belady")))
# It differs from LRU, and so is ranked, only on a model with window or recurrent layers.
FOR_CHECKPOINTS = "supersede"
