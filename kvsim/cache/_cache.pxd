# The prefix cache's contract. See _cache.pyx for the implementation, and _records.pxd for the structs.
#
# The cache is a radix tree. A node is a span of consecutive blocks that requests have always used together.
# Node 0 is the empty root. Eviction only shortens the cached part of a leaf, and deletes no node. Only a cache in a
# real server ever forgets one: see _horizon.pxd.
#
#     root --- [system prompt] --+-- [A's turn 1] --- [A's turn 2]   pinned: A is running
#                                +-- [B's turn 1]                    an evictable leaf
#
# A request pins and stamps only its deepest node. The ancestors have a cached child, so they cannot be evicted, and
# they inherit recency, use counts and deadlines when that child leaves. A node's fields are thus complete whenever
# it is a leaf, and a request costs time in proportion to its misses and evictions, not to its length.
#
# Requests are numbered from 0 as this cache admits them. Times are in microseconds, and never decrease.
# A slot is the memory of one block. A request may hold more slots than full blocks, as for a part-filled block.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from kvsim.cache._heap cimport Heap
from kvsim.cache._lanes cimport NodeIndex, PinnedBlocks
from kvsim.cache._number_map cimport NumberMap
from kvsim.cache._records cimport (Arrival, Chain, DepartureRecord, Details, Holding, HybridInfo, Node, Outcome, Pin,
                                   Request, ReuseSpans, TreeGrowth)


# The methods of `kvsim.Policy`.
cpdef enum Hook:
    PRIORITY, QUEUE, CHOOSE, KEEP_EVICTING, LIFETIME, ON_ARRIVAL, ON_REUSE, ON_RELEASE, ON_EVICT, ON_RESIZE

# Why blocks left the cache.
cpdef enum Departure:
    EVICTED, EXPIRED, TRACE_ENDED, FORGOTTEN

cpdef enum:
    MAX_QUEUES = 1024


# The eviction policy. `call` runs one hook on up to four numbers (nodes, requests or block counts).
cdef class Hooks:
    cdef int overridden  # Bit n is set if the policy overrides Hook n. The others are never called.
    cdef double call(self, Hook hook, int32_t a, int32_t b, int32_t c, int32_t d) except? -1


# The window or state blocks of a hybrid model. _checkpoints.pxd has the implementation.
cdef class HybridBlocks:
    cdef int32_t width  # How many hybrid blocks make one checkpoint
    cdef int before_release(self, int32_t request) except -1
    cdef int after_release(self, int32_t request) except -1
    cdef int evict(self, int32_t node) except -1
    cdef int32_t next_use(self, int32_t node) noexcept


@cython.final
cdef class Cache:
    # A request's life, for any driver. `admit` and `extend` evict what they must, and raise OverflowError if the
    # pins would exceed the capacity, so ask `available` first. `earlier` is -1, or the number that a preempted
    # request had before.
    cpdef int32_t match(self, int64_t now, Chain chain, int32_t earlier) except -1  # Length of the cached prefix
    cpdef int32_t admit(self, int64_t now, Chain chain, int32_t earlier, Arrival arrival, int32_t expected,
                        int32_t blocks, int32_t slots) except -1                    # Pin; return the request's number
    cpdef int extend(self, int64_t now, int32_t request, int32_t blocks, int32_t slots) except -1  # Pin more
    cpdef int release(self, int64_t now, int32_t request, Outcome outcome) except -1               # Unpin everything
    cpdef int64_t available(self) noexcept                   # Slots that are free or evictable
    cpdef int32_t pinned_prefix(self, Chain chain) noexcept  # Leading blocks that running requests already pin
    cdef int64_t next_expiry(self) noexcept                  # When the next block expires

    # An answer's blocks are private to its request, since nobody knows yet whether a prompt will ever hold them. When
    # one does, call this before `match` or `admit` for that prompt. `request` is the one that wrote the answer, and
    # `chain` is the new prompt, cut after the last block that it has in common with the answer. Any request can then
    # hit those blocks. Their recency, uses and notes stay as they were, and a block that is cached twice is kept once.
    #
    # `request` may be released, evicted or still running. If it runs, the blocks that it has yet to fill are shared
    # too. If it is admitted again after a preemption, pass `admit` as much of `chain` as it has tokens for, and then
    # call this with its new number. Raises ValueError unless `chain` begins with the request's own.
    cpdef int share_answer(self, int64_t now, int32_t request, Chain chain) except -1

    # A faster way for a replay, which knows beforehand how the tree grows and what fits.
    cdef int reserve(self, size_t num_nodes, size_t num_requests) except -1
    cdef int admit_precomputed(self, int64_t now, const Arrival* arrival, int32_t node, const TreeGrowth* growth,
                               const ReuseSpans* reuse, bint evict) except -1
    cdef int extend_precomputed(self, int64_t now, int32_t request, int32_t node, const TreeGrowth* growth) except -1
    cdef int make_room(self) except -1
    cdef int unpin(self, int64_t now, int32_t request, const Outcome* outcome) except -1
    cdef int drain(self) except -1

    # For the policy's views (policy/_gateway.pyx).
    cdef bint has(self, Hook hook) noexcept
    cdef int place(self, int32_t node, int32_t queue, double priority) except -1
    cdef int32_t last_in(self, int32_t queue) except -1
    cdef int32_t leaf_size(self, int32_t node) noexcept
    cdef int64_t next_use_index(self, int32_t node) noexcept
    cdef double random(self) noexcept

    # For hybrid blocks, which manage nodes of their own.
    cdef int attach(self, HybridBlocks hybrid_blocks) except -1
    cdef int reserve_hybrid_releases(self, int64_t count) except -1
    cdef int32_t hybrid_position(self, int32_t node) noexcept
    cdef int32_t create_node(self, int32_t parent, int32_t end) except -1
    cdef void mark_released(self, int32_t request, int32_t node) noexcept
    cdef void copy_notes(self, int32_t source, int32_t node) noexcept
    cdef int add_leaf(self, int32_t node) except -1
    cdef void remove_leaf(self, int32_t node) noexcept
    cdef int rank(self, int32_t node) except -1

    # For a tier's writer (_writers.pyx), which sets `driver_evicts` and makes room itself.
    cdef bint is_plain_lru(self) noexcept
    cdef void evict_least_recent(self, int32_t newest_recency) noexcept
    cdef int evict_leaf(self) except -1
    cdef int discard(self, int32_t node) except -1
    cdef int32_t split_at(self, Chain chain) except -1

    # For _horizon.pyx.
    cdef bint forget_leaf(self, int32_t node) except -1
    cdef int drop_requests_before(self, int32_t first) except -1

    # The rest is state. An array that the policy does not need stays NULL.
    cdef Hooks hooks
    cdef int overridden                  # The hooks' bits, and one for a time to live. 0 means plain LRU.
    cdef bint ranked                     # Whether leaves wait in the policy's queues, not in release order
    cdef bint driver_evicts              # If so, `admit` and `extend` neither evict nor check that the pins fit
    cdef int64_t capacity, used          # In slots
    cdef int64_t now
    cdef readonly int32_t current        # The request being served, for records and error messages
    cdef uint64_t random_state
    cdef dict buffers                    # For each pointer below: the numpy array that owns its memory, and its end

    cdef Node* nodes                     # The tree
    cdef Details* details                # By node: what a policy can read and write
    cdef int32_t num_nodes
    cdef size_t allocated_nodes
    cdef vector[int32_t] free_nodes      # The numbers of forgotten nodes, which new ones take
    cdef NodeIndex index                 # Finds a chain's nodes. None in a replay.

    cdef Pin* pins                       # By request
    cdef Request* requests               # By request: what a policy can read
    cdef Holding* holdings               # By request. NULL in a replay.
    cdef int32_t num_requests
    # The arrays by request and by recency have no entry below `first_request`, which is 0 until the cache forgets.
    cdef int32_t first_request
    cdef size_t allocated_requests       # The first request that has no entry yet
    cdef NumberMap latest_of_session, latest_of_agent  # From the driver's number to that of its latest request
    cdef int32_t num_sessions, num_agents
    cdef NumberMap kinds                 # From the driver's numbers to those that the policy sees
    cdef vector[int32_t] reuse_earlier, reuse_stop  # The arriving request's ReuseSpans
    cdef PinnedBlocks pinned             # The pinned blocks of prompts, each counted once
    cdef int64_t private_slots           # The pinned slots that belong to no prompt's chain
    cdef vector[int32_t] pinned_mid_node  # Requests whose pin may stop before the end of its node

    cdef int32_t num_releases            # A release's number, from 1, is the recency of its blocks
    cdef int32_t* request_by_recency
    cdef int32_t* node_by_recency        # The deepest node that still has this recency
    cdef int32_t oldest_recency          # No evictable leaf is older

    cdef vector[Heap] queues, reversed_queues  # The evictable leaves, if `ranked`
    cdef int32_t* queue_positions        # By node: its index in its heap
    cdef int32_t* reversed_positions
    cdef int32_t num_leaves, num_queues

    cdef Heap expiring                   # The evictable leaves, by deadline
    cdef int32_t* expiry_positions       # By node: its index in that heap
    cdef int64_t* deadline               # By node
    cdef int32_t* expired_end            # By node: its blocks down to this depth last left by expiry
    cdef double ttl                      # Seconds. It caps the lifetime that the policy gives.

    cdef bint offline                    # Whether the future is known: see `Future` in replay/schedule.py
    cdef const int64_t[::1] future_offsets, future_arrival
    cdef const int32_t[::1] future_request, future_stop

    cdef HybridBlocks hybrid_blocks      # None unless the model is a hybrid
    cdef HybridInfo* hybrid_info         # By node
    cdef int32_t num_hidden              # Idle hybrid blocks that the policy has not been shown yet
    cdef int64_t allocated_hybrid_releases

    cdef bint recording                  # Whether departures are logged: see `keep_records`
    cdef vector[DepartureRecord] records
    cdef int32_t watched_request, watched_depth
