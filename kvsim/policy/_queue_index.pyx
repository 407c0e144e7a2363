"""An index of the blocks that an engine's waiting requests need. `_queue_index.pxd` explains it."""

cimport cython
from cython.operator cimport dereference, predecrement, preincrement
from libc.math cimport INFINITY
from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t
from libcpp.algorithm cimport lower_bound

from kvsim.cache._lanes cimport above


cdef inline int64_t block_key(int64_t lane, int32_t depth) noexcept:
    """Pack a lane and a depth into one number, so that the keys of a lane sort together by depth."""
    return (lane << 32) + depth


@cython.final
cdef class QueueIndex:
    """The requests that wait on one rank. The engine reports every change in its queue."""

    def __init__(self, LaneTable lanes):
        self.lanes = lanes

    cdef int add(self, int64_t request_id, Chain chain, int32_t private_node, bint to_front) except -1:
        """Note that a request has joined the queue, at its front or else at its back."""
        cdef int64_t ticket = 0
        if not self.tickets.empty():
            ticket = self.tickets.front() - 1 if to_front else self.tickets.back() + 1
        if to_front:
            self.tickets.push_front(ticket)
        else:
            self.tickets.push_back(ticket)
        self.waiters[request_id] = Waiter(ticket, chain, private_node)
        return self.enter(self.waiters[request_id])

    cdef int update(self, int64_t request_id, Chain chain, int32_t private_node) except -1:
        """Note that a request needs other blocks now. Do nothing if it is not waiting."""
        if not self.waiters.count(request_id):
            return 0
        cdef Waiter waiter = self.waiters[request_id]
        self.withdraw(waiter)
        self.waiters[request_id] = Waiter(waiter.ticket, chain, private_node)
        return self.enter(self.waiters[request_id])

    cdef int remove(self, int64_t request_id) except -1:
        """Note that a request has left the queue."""
        cdef Waiter waiter = self.waiters.at(request_id)
        self.withdraw(waiter)
        self.waiters.erase(request_id)
        self.tickets.erase(lower_bound(self.tickets.begin(), self.tickets.end(), waiter.ticket))
        return 0

    cdef double place_of_request(self, int64_t request_id) noexcept:
        """Return the place of the request with this id."""
        if not self.waiters.count(request_id):
            return INFINITY
        return self.place_of_ticket(self.waiters[request_id].ticket)

    cdef double place_of_owner(self, int32_t private_node) noexcept:
        """Return the place of the preempted request whose output this node holds."""
        if not self.ticket_by_private_node.count(private_node):
            return INFINITY
        return self.place_of_ticket(self.ticket_by_private_node[private_node])

    cdef double first_place_with(self, Chain chain) noexcept:
        """Return the place of the first request whose own chain begins with this one, which must not be empty."""
        cdef int64_t next_lane = block_key(chain.lane + 1, 0)
        cdef int64_t first_ticket = INT64_MAX
        cdef int64_t key
        cdef ordered_set[Reach].iterator reach = self.reaches.lower_bound(
            Reach(block_key(chain.lane, chain.length), INT64_MIN))
        while reach != self.reaches.end() and dereference(reach).first < next_lane:
            key = dereference(reach).first
            first_ticket = min(first_ticket, dereference(reach).second)
            preincrement(reach)
            # Thousands may leave a lane at one depth, as after a system prompt. Only the first of them matters.
            if reach != self.reaches.end() and dereference(reach).first == key:
                reach = self.reaches.upper_bound(Reach(key, INT64_MAX))
        return INFINITY if first_ticket == INT64_MAX else self.place_of_ticket(first_ticket)

    cdef int32_t longest_overlap(self, Chain chain) noexcept:
        """Return the most leading blocks of the chain that any one waiting request has."""
        cdef ordered_set[Reach].iterator reach
        cdef int64_t depth
        while chain.lane >= 0:
            # The lane's deepest reach, if it has any, is the last before the next lane's.
            reach = self.reaches.lower_bound(Reach(block_key(chain.lane + 1, 0), INT64_MIN))
            if reach != self.reaches.begin():
                depth = dereference(predecrement(reach)).first - block_key(chain.lane, 0)
                if depth > 0:
                    return min(depth, chain.length)
            chain = above(self.lanes, chain)
        return 0

    cdef int enter(self, Waiter waiter) except -1:
        """Let a request be found by its blocks."""
        cdef Chain chain = waiter.chain
        while chain.lane >= 0:
            self.reaches.insert(Reach(block_key(chain.lane, chain.length), waiter.ticket))
            chain = above(self.lanes, chain)
        if waiter.private_node:
            self.ticket_by_private_node[waiter.private_node] = waiter.ticket
        return 0

    cdef void withdraw(self, Waiter waiter) noexcept:
        """Undo `enter`."""
        cdef Chain chain = waiter.chain
        while chain.lane >= 0:
            self.reaches.erase(Reach(block_key(chain.lane, chain.length), waiter.ticket))
            chain = above(self.lanes, chain)
        self.ticket_by_private_node.erase(waiter.private_node)

    cdef double place_of_ticket(self, int64_t ticket) noexcept:
        """Return how many requests wait ahead of the one that has this ticket."""
        return lower_bound(self.tickets.begin(), self.tickets.end(), ticket) - self.tickets.begin()
