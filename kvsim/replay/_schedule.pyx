"""The loops behind `schedule.py`: when requests are released, what each one keeps, and how the tree grows."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport LaneTable, PinnedBlocks, prefix
from kvsim.cache._records cimport Chain

import numpy as np

# The number of a tree node that no arrival has created yet. It compares as later than any real number.
cdef int32_t NOT_CREATED = INT32_MAX


def count_releases(const int64_t[::1] arrival, const int64_t[::1] end, const int32_t[::1] release_order):
    """Return how many requests have been released before each arrival."""
    cdef int32_t[::1] released_before = np.empty(arrival.shape[0], np.int32)
    cdef Py_ssize_t released = 0
    cdef Py_ssize_t request
    for request in range(arrival.shape[0]):
        while release_order[released] < request and end[release_order[released]] <= arrival[request]:
            released += 1
        released_before[request] = released
    return released_before.base


@cython.final
cdef class Fitter:
    """Works out how much of each request of a `Schedule` fits beside the requests in flight."""

    cdef int64_t capacity, checkpoint_slots
    cdef const int32_t[::1] release_order, released_before
    cdef const int32_t[::1] awaited    # See `AnswerOrder`. None unless answers are cached.
    # By request: its chain with any answer that is still to be cached, and the length of its prompt.
    cdef const int32_t[::1] lane, prompt_blocks
    cdef int32_t[::1] length

    cdef PinnedBlocks pinned
    cdef int64_t reserved              # The slots of the checkpoints of the requests in flight
    cdef int32_t[::1] kept             # By request: the blocks that it pins

    def __init__(self, schedule, int64_t capacity):
        chains = schedule.with_answers
        self.capacity = capacity
        self.checkpoint_slots = schedule.rules.checkpoint_slots
        self.release_order = schedule.release_order
        self.released_before = schedule.released_before
        self.awaited = schedule.answer_order.awaited if schedule.answer_order else None
        self.lane = chains.lane
        self.length = chains.length.copy()
        self.prompt_blocks = schedule.chains.length
        self.pinned = PinnedBlocks(LaneTable(chains.lane_parent, chains.lane_start))
        self.kept = np.zeros(len(chains.lane), np.int32)

    def fit_requests(self):
        """Return the arrays of a `Fit`.

        A request first reserves its checkpoint's slots if they fit, and then keeps as long a prefix as has room.
        """
        cdef Py_ssize_t num_requests = self.lane.shape[0]
        cdef int64_t[::1] pinned_slots = np.empty(num_requests, np.int64)
        cdef unsigned char[::1] has_checkpoint_room = np.zeros(num_requests, np.uint8)
        cdef Py_ssize_t released = 0
        cdef int32_t request
        for request in range(num_requests):
            while released < self.released_before[request]:
                self.release(self.release_order[released], has_checkpoint_room[self.release_order[released]])
                released += 1
            if self.awaited is not None and self.awaited[request] >= 0:
                self.add_answer(self.awaited[request])

            if self.pinned.blocks + self.reserved + self.checkpoint_slots <= self.capacity:
                has_checkpoint_room[request] = True
                self.reserved += self.checkpoint_slots
            self.pin_what_fits(request, self.prompt_blocks[request])
            if self.kept[request] < self.prompt_blocks[request]:
                self.length[request] = self.kept[request]
            pinned_slots[request] = self.pinned.blocks + self.reserved
        for released in range(released, num_requests):
            self.release(self.release_order[released], has_checkpoint_room[self.release_order[released]])
        return self.kept.base, pinned_slots.base, has_checkpoint_room.base

    cdef inline Chain first_blocks(self, int32_t request, int32_t count) noexcept:
        return prefix(self.pinned.table, Chain(self.lane[request], INT32_MAX), count)

    cdef inline int pin_what_fits(self, int32_t request, int32_t blocks) except -1:
        """Pin as many of a request's first `blocks` as there is room for."""
        cdef int64_t room = self.capacity - self.reserved - self.pinned.blocks
        self.kept[request] = min(blocks, room + self.pinned.overlap(self.first_blocks(request, blocks)))
        self.pinned.add(self.first_blocks(request, self.kept[request]))
        return 0

    cdef inline int add_answer(self, int32_t request) except -1:
        """Pin what fits of a request's answer, unless that has been done or the request has none to cache."""
        cdef Chain prompt = self.first_blocks(request, self.kept[request])
        if self.length[request] > prompt.length:
            self.pin_what_fits(request, self.length[request])
            self.pinned.remove(prompt)
            self.length[request] = self.kept[request]
        return 0

    cdef inline int release(self, int32_t request, bint has_checkpoint_room) except -1:
        self.add_answer(request)
        self.pinned.remove(self.first_blocks(request, self.kept[request]))
        if has_checkpoint_room:
            self.reserved -= self.checkpoint_slots
        return 0


def growth_order(const int32_t[::1] parent, const int32_t[::1] depth, const int32_t[::1] chain_end,
                 const int32_t[::1] kept_end):
    """Work out the order in which a live cache would have built a finished tree. Return the arrays of a `Growth`.

    `parent` and `depth` describe the finished tree's nodes. `chain_end` and `kept_end` give, by step, the node
    where its chain ends and the node where the part that it keeps ends.
    """
    cdef Py_ssize_t tree_size = parent.shape[0]
    cdef Py_ssize_t num_steps = chain_end.shape[0]
    cdef int32_t[::1] origin = np.zeros(tree_size, np.int32)
    cdef int32_t[::1] end = np.zeros(tree_size, np.int32)
    cdef int32_t[::1] nodes_after = np.empty(num_steps, np.int32)
    cdef int32_t[::1] kept_node = np.empty(num_steps, np.int32)
    # By node of the finished tree: its number in the live cache, whether some request has passed through it, and
    # the child that the first such request went on to.
    cdef vector[int32_t] number = vector[int32_t](tree_size, NOT_CREATED)
    cdef vector[char] seen = vector[char](tree_size, False)
    cdef vector[int32_t] below = vector[int32_t](tree_size, 0)
    cdef int32_t num_created = 1
    cdef Py_ssize_t step, node
    cdef int32_t fork, lower
    cdef int32_t[3] boundaries
    seen[0] = True
    number[0] = 0

    # A step needs a node to end where it leaves the known tree, where it ends, and where its kept part ends.
    for step in range(num_steps):
        fork = chain_end[step]
        while not seen[fork]:
            seen[fork] = True
            if not seen[parent[fork]]:
                below[parent[fork]] = fork
            fork = parent[fork]
        boundaries = [fork, chain_end[step], kept_end[step]]
        for node in boundaries:
            if number[node] == NOT_CREATED:
                origin[num_created] = number[fork]
                end[num_created] = depth[node]
                number[node] = num_created
                num_created += 1
        nodes_after[step] = num_created
        kept_node[step] = number[kept_end[step]]

    # A node that already had blocks below it was no new child: it was split off the nearest older node down there.
    for node in range(tree_size - 1, 0, -1):
        lower = below[node]
        if lower:
            while number[lower] >= number[node]:
                lower = below[lower]
            below[node] = lower
            if number[node] != NOT_CREATED:
                origin[number[node]] = -number[lower]
    return origin.base[:num_created], end.base[:num_created], nodes_after.base, kept_node.base
