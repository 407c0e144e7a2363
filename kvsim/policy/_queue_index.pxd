# Finds the waiting requests that need a block, without a pass over the queue.
#
# Each request has a *ticket*, and tickets rise from the front of the queue to its back. For every lane that its chain
# crosses, a request leaves a *reach*: the lane, the depth to which it follows that lane, and its ticket. The requests
# that need a block are then those whose reach on the block's lane is at least the block's depth.
#
# Chains are on the driver's lanes, so one index serves a rank's GPU cache and its tiers. A place counts from 0.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.deque cimport deque
from libcpp.set cimport set as ordered_set
from libcpp.unordered_map cimport unordered_map
from libcpp.utility cimport pair

from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain

# A lane and a depth, packed by `block_key`, and a ticket.
ctypedef pair[int64_t, int64_t] Reach


cdef struct Waiter:
    int64_t ticket
    Chain chain
    int32_t private_node  # The node that holds the output which it had generated before a preemption, or 0


@cython.final
cdef class QueueIndex:
    cdef LaneTable lanes
    cdef deque[int64_t] tickets                  # In the order of the queue
    cdef unordered_map[int64_t, Waiter] waiters  # By the request's id, which the engine chooses
    cdef unordered_map[int32_t, int64_t] ticket_by_private_node
    cdef ordered_set[Reach] reaches

    cdef int add(self, int64_t request_id, Chain chain, int32_t private_node, bint to_front) except -1
    cdef int update(self, int64_t request_id, Chain chain, int32_t private_node) except -1
    cdef int remove(self, int64_t request_id) except -1

    # A place is infinity if there is no such request.
    cdef double place_of_request(self, int64_t request_id) noexcept
    cdef double place_of_owner(self, int32_t private_node) noexcept
    cdef double first_place_with(self, Chain chain) noexcept
    cdef int32_t longest_overlap(self, Chain chain) noexcept

    # Private.
    cdef int enter(self, Waiter waiter) except -1
    cdef void withdraw(self, Waiter waiter) noexcept
    cdef double place_of_ticket(self, int64_t ticket) noexcept
