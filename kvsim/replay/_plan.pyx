"""The loops behind `plan.py`: what each request keeps, and how the tree grows."""

from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport LaneTable, PinnedBlocks, prefix
from kvsim.cache._records cimport Chain

import numpy as np


def kept_lengths(chains, const int32_t[::1] release_order, const int32_t[::1] released_before,
                 int64_t capacity, int64_t checkpoint):
    """The prefix of each chain that fits beside the pins of others, and the slots pinned once it is in.

    Each request first sets `checkpoint` slots aside, if they fit. The third array says whether they did.
    """
    cdef PinnedBlocks pinned = PinnedBlocks(LaneTable(chains.lane_parent, chains.lane_start))
    cdef int32_t[::1] lane = chains.lane.copy()
    cdef int32_t[::1] kept = chains.length.copy()
    cdef int64_t[::1] pinned_blocks = np.empty(lane.shape[0], np.int64)
    cdef unsigned char[::1] reserves = np.zeros(lane.shape[0], np.uint8)
    cdef Py_ssize_t request, released = 0
    cdef int64_t reserved = 0, room
    cdef Chain chain
    for request in range(lane.shape[0]):
        while released < released_before[request]:
            pinned.remove(Chain(lane[release_order[released]], kept[release_order[released]]))
            reserved -= checkpoint * reserves[release_order[released]]
            released += 1
        reserves[request] = pinned.blocks + reserved + checkpoint <= capacity
        reserved += checkpoint * reserves[request]
        chain, room = Chain(lane[request], kept[request]), capacity - reserved - pinned.blocks
        chain = prefix(pinned.table, chain, min(chain.length, room + pinned.overlap(chain)))
        pinned.add(chain)
        lane[request], kept[request], pinned_blocks[request] = chain.lane, chain.length, pinned.blocks + reserved
    return kept.base, pinned_blocks.base, reserves.base


def count_releases(const int64_t[::1] arrival, const int64_t[::1] end, const int32_t[::1] release_order):
    """How many requests have been released before each arrival."""
    cdef int32_t[::1] result = np.empty(arrival.shape[0], np.int32)
    cdef Py_ssize_t request, released = 0
    for request in range(arrival.shape[0]):
        while release_order[released] < request and end[release_order[released]] <= arrival[request]:
            released += 1
        result[request] = released
    return result.base


def grow(const int32_t[::1] parent, const int32_t[::1] depth, const int32_t[::1] chain_end,
         const int32_t[::1] kept_end):
    """Turn the finished tree into the order in which a live cache would have built it: see `Growth`."""
    cdef Py_ssize_t nodes = parent.shape[0], requests = chain_end.shape[0], request, node
    cdef int32_t[::1] origin = np.zeros(nodes, np.int32)
    cdef int32_t[::1] run_end = np.zeros(nodes, np.int32)
    cdef int32_t[::1] runs_after = np.empty(requests, np.int32)
    cdef int32_t[::1] kept_run = np.empty(requests, np.int32)
    cdef vector[int32_t] run = vector[int32_t](nodes, INT32_MAX)
    cdef vector[int32_t] below = vector[int32_t](nodes, 0)
    cdef vector[char] seen = vector[char](nodes, 0)
    cdef int32_t runs = 1, fork, lower
    cdef int32_t[3] boundaries
    seen[0], run[0] = 1, 0
    for request in range(requests):
        fork = chain_end[request]
        while not seen[fork]:
            seen[fork] = 1
            if not seen[parent[fork]]:
                below[parent[fork]] = fork
            fork = parent[fork]
        boundaries[0], boundaries[1], boundaries[2] = fork, chain_end[request], kept_end[request]
        for node in boundaries:
            if run[node] == INT32_MAX:
                run[node], run_end[runs], origin[runs] = runs, depth[node], run[fork]
                runs += 1
        runs_after[request], kept_run[request] = runs, run[kept_end[request]]

    # A boundary with blocks already below it splits the nearest run down there that is older than itself.
    for node in range(nodes - 1, 0, -1):
        lower = below[node]
        if lower:
            while run[lower] >= run[node]:
                lower = below[lower]
            below[node] = lower
            if run[node] != INT32_MAX:
                origin[run[node]] = -run[lower]
    return origin.base[:runs], run_end.base[:runs], runs_after.base, kept_run.base
