"""The loops behind `schedule.py`: when requests are released, what each one keeps, and how the tree grows."""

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


def fit_requests(chains, const int32_t[::1] release_order, const int32_t[::1] released_before,
                 int64_t capacity, int64_t checkpoint_slots):
    """Work out how much of each request fits beside the requests in flight. Return the arrays of a `Fit`.

    A request first reserves `checkpoint_slots` if they fit, and then keeps as long a prefix as there is room for.
    """
    cdef PinnedBlocks pinned = PinnedBlocks(LaneTable(chains.lane_parent, chains.lane_start))
    cdef int32_t[::1] lane = chains.lane.copy()
    cdef int32_t[::1] kept = chains.length.copy()
    cdef int64_t[::1] pinned_slots = np.empty(lane.shape[0], np.int64)
    cdef unsigned char[::1] has_checkpoint_room = np.zeros(lane.shape[0], np.uint8)
    cdef Py_ssize_t released = 0
    cdef int64_t reserved = 0
    cdef Py_ssize_t request, finished
    cdef int64_t room
    cdef Chain chain
    for request in range(lane.shape[0]):
        while released < released_before[request]:
            finished = release_order[released]
            pinned.remove(Chain(lane[finished], kept[finished]))
            if has_checkpoint_room[finished]:
                reserved -= checkpoint_slots
            released += 1

        if pinned.blocks + reserved + checkpoint_slots <= capacity:
            has_checkpoint_room[request] = True
            reserved += checkpoint_slots
        room = capacity - reserved - pinned.blocks
        chain = Chain(lane[request], kept[request])
        chain = prefix(pinned.table, chain, min(chain.length, room + pinned.overlap(chain)))
        pinned.add(chain)
        lane[request] = chain.lane
        kept[request] = chain.length
        pinned_slots[request] = pinned.blocks + reserved
    return kept.base, pinned_slots.base, has_checkpoint_room.base


def growth_order(const int32_t[::1] parent, const int32_t[::1] depth, const int32_t[::1] chain_end,
                 const int32_t[::1] kept_end):
    """Work out the order in which a live cache would have built a finished tree. Return the arrays of a `Growth`.

    `parent` and `depth` describe the finished tree's nodes. `chain_end` and `kept_end` give, by request, the node
    where its prompt ends and the node where the part that it keeps ends.
    """
    cdef Py_ssize_t tree_size = parent.shape[0]
    cdef Py_ssize_t num_requests = chain_end.shape[0]
    cdef int32_t[::1] origin = np.zeros(tree_size, np.int32)
    cdef int32_t[::1] end = np.zeros(tree_size, np.int32)
    cdef int32_t[::1] nodes_after = np.empty(num_requests, np.int32)
    cdef int32_t[::1] kept_node = np.empty(num_requests, np.int32)
    # By node of the finished tree: its number in the live cache, whether some request has passed through it, and
    # the child that the first such request went on to.
    cdef vector[int32_t] number = vector[int32_t](tree_size, NOT_CREATED)
    cdef vector[char] seen = vector[char](tree_size, False)
    cdef vector[int32_t] below = vector[int32_t](tree_size, 0)
    cdef int32_t num_created = 1
    cdef Py_ssize_t request, node
    cdef int32_t fork, lower
    cdef int32_t[3] boundaries
    seen[0] = True
    number[0] = 0

    # An arrival needs a node to end where it leaves the known tree, where it ends, and where its kept part ends.
    for request in range(num_requests):
        fork = chain_end[request]
        while not seen[fork]:
            seen[fork] = True
            if not seen[parent[fork]]:
                below[parent[fork]] = fork
            fork = parent[fork]
        boundaries = [fork, chain_end[request], kept_end[request]]
        for node in boundaries:
            if number[node] == NOT_CREATED:
                origin[num_created] = number[fork]
                end[num_created] = depth[node]
                number[node] = num_created
                num_created += 1
        nodes_after[request] = num_created
        kept_node[request] = number[kept_end[request]]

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
