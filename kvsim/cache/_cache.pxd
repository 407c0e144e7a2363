# The cache, as its drivers and the policy's views see it.
#
# Only the deepest run of a request is pinned and stamped. Its ancestors have a resident child, so they
# cannot go; they inherit recency, counts and deadlines when that child leaves. The fields of a run are
# therefore complete whenever it is a leaf, and a request costs its misses and evictions, not its length.
#
# Requests are numbered as this cache admits them. Times are the driver's, in microseconds, and never go back.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t
from libcpp.vector cimport vector

from kvsim.cache._heap cimport Heap
from kvsim.cache._lanes cimport PinnedBlocks, RunIndex
from kvsim.cache._number_map cimport NumberMap
from kvsim.cache._records cimport Arrival, Chain, DepartureRecord, Details, Holding, Outcome, Pin, Request, Run, Side


cpdef enum Hook:
    PRIORITY, QUEUE, CHOOSE, KEEP_EVICTING, LIFETIME, ON_ARRIVAL, ON_REUSE, ON_RELEASE, ON_EVICT, ON_RESIZE

cpdef enum Departure:
    EVICTED, EXPIRED, TRACE_ENDED

cpdef enum:
    MAX_QUEUES = 1024


cdef class Hooks:
    cdef int overridden   # a bit for each Hook
    cdef double call(self, Hook hook, int32_t a, int32_t b, int32_t c, int32_t d) except? -1


# What a hybrid model adds to a cache. `_checkpoints.pxd` has it.
cdef class SideBlocks:
    cdef int32_t width     # the side blocks of a checkpoint
    cdef int before_release(self, int32_t request) except -1
    cdef int after_release(self, int32_t request) except -1
    cdef int evict(self, int32_t run) except -1
    cdef int32_t next_use(self, int32_t run) noexcept


@cython.final
cdef class Cache:
    # The four verbs, for any driver, in any order.
    cpdef int32_t match(self, int64_t now, Chain chain, int32_t earlier) except -1
    cpdef int32_t admit(self, int64_t now, Chain chain, int32_t earlier, Arrival arrival, int32_t expected,
                        int32_t blocks, int32_t slots) except -1
    cpdef int extend(self, int64_t now, int32_t request, int32_t blocks, int32_t slots) except -1
    cpdef int release(self, int64_t now, int32_t request, Outcome outcome) except -1
    # What a driver asks before it takes room.
    cpdef int64_t available(self) noexcept
    cpdef int32_t pinned_prefix(self, Chain chain) noexcept
    cdef int64_t next_expiry(self) noexcept

    # The short cut, for a driver that has worked out beforehand how the tree grows and what fits.
    cdef int reserve(self, size_t runs, size_t requests) except -1
    cdef int admit_planned(self, int64_t now, const Arrival* arrival, int32_t run, int32_t runs,
                           const int32_t* origin, const int32_t* run_end,
                           const int32_t* earlier, const int32_t* stop, size_t stretches, bint evicts) except -1
    cdef int unpin(self, int64_t now, int32_t request, const Outcome* outcome) except -1
    cdef int drain(self) except -1

    cdef Hooks hooks
    cdef int overridden
    cdef bint ranked      # leaves wait in the policy's queues, not in release order
    cdef bint recording
    cdef int64_t capacity, used, now
    cdef uint64_t random_state
    cdef readonly int32_t current
    cdef int32_t arrived, releases, run_count
    cdef size_t run_room, request_room
    cdef dict arrays      # what keeps each pointer's memory alive, by the pointer's own address

    cdef Run* runs
    cdef Details* details
    cdef Pin* pins              # by request
    cdef Request* requests      # only for a policy with hooks
    cdef NumberMap sessions, agents, kinds
    cdef vector[int32_t] latest_of_agent
    cdef int32_t* released      # by recency: the request
    cdef int32_t* holder        # by recency: the deepest run that still carries it
    cdef int32_t oldest

    cdef RunIndex index
    cdef PinnedBlocks pinned
    cdef int64_t private_slots        # pinned, and on no chain
    cdef vector[Holding] holdings
    cdef vector[int32_t] partway      # requests whose pin may stop short of its run's end
    cdef vector[int32_t] reused_from, reused_to

    cdef vector[Heap] queues, reversed_queues
    cdef int32_t* slots
    cdef int32_t* reversed_slots
    cdef int32_t leaves, queues_in_use

    cdef Heap expiring
    cdef int32_t* expiry_slots
    cdef int64_t* deadline
    cdef double ttl             # seconds; it caps whatever lifetime the policy gives
    cdef int32_t* expired_top   # by run: its blocks down to here last left by expiry

    # For an offline policy: who next uses each request's blocks, down to which depth, and when each arrives.
    cdef bint offline
    cdef const int64_t[::1] future_offsets, future_arrival
    cdef const int32_t[::1] future_request, future_stop

    cdef SideBlocks side_blocks  # None for a model that has none
    cdef Side* sides             # by run
    cdef int32_t hidden
    cdef int64_t side_releases   # the room that `released` and `holder` have for them

    cdef vector[DepartureRecord] records
    cdef int32_t watched_request, watched_depth

    # For the policy's views.
    cdef bint evictable(self, int32_t run) noexcept
    cdef int place(self, int32_t run, int32_t queue, double priority) except -1
    cdef int32_t last_in(self, int32_t queue) except -1
    cdef int32_t leaf_size(self, int32_t run) noexcept
    cdef int64_t next_stretch(self, int32_t run) noexcept
    cdef double random(self) noexcept

    # For side blocks.
    cdef int attach(self, SideBlocks side_blocks) except -1
    cdef int reserve_side_releases(self, int64_t count) except -1
    cdef int32_t position(self, int32_t run) noexcept
    cdef void mark_released(self, int32_t request, int32_t run) noexcept
    cdef void copy_notes(self, int32_t source, int32_t run) noexcept

    cdef bint has(self, Hook hook) noexcept
    cdef int grow(self, void* pointer, size_t size) except -1
    cdef int reserve_runs(self, size_t count) except -1
    cdef int reserve_requests(self, size_t count) except -1
    cdef int pass_time(self, int64_t now) except -1
    cdef int remember(self, int32_t request, const Arrival* arrival, int32_t kept) except -1
    cdef int announce(self, int32_t request, const int32_t* earlier, const int32_t* stop, size_t stretches) except -1
    cdef int announce_expected(self, int32_t request) except -1
    cdef int announce_resize(self, int32_t request) except -1
    cdef int list_reuse(self, int32_t request, int32_t run) except -1
    cdef int32_t hold(self, int32_t request, int32_t blocks, int32_t slots) except -1
    cdef void forget_partway(self, int32_t request) noexcept
    cdef int32_t pin(self, int32_t request, int32_t deepest, int32_t depth) except -1
    cdef void count_expired(self, int32_t request, int32_t run) noexcept
    cdef int32_t run_holding(self, Holding* holding, int32_t depth) except -1
    cdef int32_t boundary(self, Chain chain) except -1
    cdef int32_t create(self, int32_t parent, int32_t end) except -1
    cdef int32_t split(self, int32_t lower, int32_t depth) except -1
    cdef int offer(self, int32_t run) except -1
    cdef int rank(self, int32_t run) except -1
    cdef void unqueue(self, int32_t run) noexcept
    cdef void withdraw(self, int32_t run) noexcept
    cdef void pass_up(self, int32_t run) noexcept
    cdef int32_t victim(self) except -1
    cdef int32_t least_recent(self) noexcept
    cdef int make_room(self) except -1
    cdef void drop_oldest(self) noexcept
    cdef int expire(self) except -1
    cdef int trim(self, int32_t run, int32_t blocks, Departure departure) except -1
    cdef int record(self, int32_t run, int32_t blocks, Departure departure) except -1
