# The structs that a cache keeps, and those that its driver passes in. A depth counts blocks from the root.

from libc.stdint cimport int8_t, int32_t, int64_t, uint32_t


# A sequence of blocks from the root, such as a prompt. _lanes.pxd explains lanes.
cdef struct Chain:
    int32_t lane    # The lane of its last block, or -1 if it is empty
    int32_t length


# A node of the radix tree. It covers the blocks at depths start < depth <= end.
cdef struct Node:
    int32_t parent
    int32_t start
    int32_t end
    int32_t cached_end  # Its blocks are cached down to this depth. None is if this equals `start`.
    int32_t children    # How many of its children have a cached block
    int32_t pins        # How many requests pin it. Each holds it down to `cached_end`.
    int32_t recency     # The number of the last release that used it, from 1


# What a node needs besides under a policy with hooks, or a time to live. Plain LRU never allocates these.
cdef struct Details:
    int32_t uses                   # Requests that have used it, as far as its children have reported
    int32_t uses_passed_up         # The part of `uses` that its parent has counted already
    int32_t uses_before_admission  # `uses` when it last entered the cache
    int32_t admitted_by            # The request that last brought it into the cache
    int32_t newest_user            # The latest request to arrive that uses it, or -1
    int32_t queue                  # Its queue, or -1 unless it is an evictable leaf
    int64_t tag                    # `tag`, `value` and `stamp` are the policy's own notes
    double value
    double stamp


# What a node needs besides under a hybrid model. All 0 for an ordinary node. See _checkpoints.pxd.
cdef struct HybridInfo:
    int64_t key         # Identifies the prefix that this hybrid block belongs to
    int64_t idle_since
    int32_t position    # The depth of that prefix's last block
    int32_t hidden      # Whether it is idle, but has not been shown to the policy yet


# What is known of a request when it arrives. Sessions, agents and kinds are small numbers that the driver chooses.
cdef struct Arrival:
    int32_t session
    int32_t agent
    int32_t kind
    int32_t row        # Its row in the trace, for the user's own columns
    int32_t blocks     # The length of its prompt
    uint32_t input_tokens
    double hint        # NaN if it has none


# What is known of a request only when it is released.
cdef struct Outcome:
    uint32_t output_tokens
    int32_t tool
    int8_t stop
    int8_t preempted


# A request as a policy sees it. Its session, agent and kind are renumbered in the order in which this cache met them,
# so that the numbers reveal nothing about later requests.
cdef struct Request:
    Arrival arrival
    Outcome outcome
    int32_t turn       # How many earlier requests its agent has made
    int32_t previous   # Its agent's previous request, or -1
    int32_t kept       # How many blocks it keeps in the cache
    int32_t finished
    int64_t arrived_at
    int64_t ended_at


# Where a request is pinned, and what it found in the cache.
cdef struct Pin:
    int32_t node
    int32_t hit        # Blocks that were cached
    int32_t expired    # Blocks that were missing because they had expired


# The memory that a request holds between `admit` and `release`.
cdef struct Holding:
    Chain chain           # Its prompt and any shared part of its answer, on the NodeIndex's own lanes
    int32_t blocks        # Pinned blocks: a prefix of its chain, and then blocks that are private to it
    int32_t slots         # Those blocks, and any other slots, such as a part-filled block
    int32_t expected      # How many blocks the policy was told that it would keep
    int32_t private_node  # The node of its blocks past the chain, or 0 if it has none
    int32_t is_released   # Whether it has ended. The record stays, since its answer may yet be shared.


# The nodes that a replay's tree must have. Node n ends at depth `end[n]`. If `origin[n]` is 0 or more, it is a new
# child of that node. Otherwise it is split off the upper end of node `-origin[n]`.
cdef struct TreeGrowth:
    int32_t num_nodes
    const int32_t* origin
    const int32_t* end


# Who last used the blocks of an arriving request, for `on_reuse`. Span n begins where span n - 1 stops, and
# request `earlier[n]` used it last.
cdef struct ReuseSpans:
    size_t count
    const int32_t* earlier
    const int32_t* stop


# A span of blocks that left the cache together, at depths start < depth <= stop.
cdef struct DepartureRecord:
    int64_t time
    double priority    # The leaf's priority. NaN unless the eviction is watched.
    int32_t request    # The request that was being served
    int32_t last_user  # The last request that released the blocks
    int32_t start
    int32_t stop
    int32_t leaves     # How many leaves were evictable. 0 unless watched.
    int32_t rank       # Its place among those leaves in LRU order, from 1. 0 unless watched.
    int32_t queue      # The leaf's queue. 0 unless watched.
    int32_t departure  # A Departure: why they left
