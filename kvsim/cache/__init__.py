"""The prefix cache: a radix tree of blocks with pins, eviction queues and expiry.

It knows nothing of traces or engines. A driver (`replay/` or `serving/`) tells it what happens and when.
Start reading at `_cache.pxd`.
"""
