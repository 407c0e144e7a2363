"""Computes LRU stack distances (Mattson et al., 1970) for whole spans of blocks at a time."""

from libc.stdint cimport int32_t, int64_t

import numpy as np


def blocks_newer(const int64_t[::1] offsets, const int32_t[::1] earlier, const int32_t[::1] stop,
                 const int32_t[::1] length):
    """Return, for each reused span of blocks, how many blocks are above its first one in the LRU stack.

    Request r has `length[r]` blocks, and reuses the spans from `offsets[r]` up to `offsets[r + 1]`. A span ends at the
    depth `stop[span]`, and was last used by the request `earlier[span]`.

    A Fenwick tree counts the blocks of which each request is still the last user. A span starts with the newest block
    that its last user still has, so the blocks above it are exactly those of later requests.
    """
    cdef Py_ssize_t num_requests = length.shape[0]
    cdef int64_t[::1] blocks_by_last_user = np.zeros(num_requests + 1, np.int64)
    cdef int64_t[::1] newer = np.empty(earlier.shape[0], np.int64)
    cdef int64_t num_distinct_blocks = 0
    cdef Py_ssize_t request
    cdef int64_t span
    cdef int32_t reused_depth
    for request in range(num_requests):
        for span in range(offsets[request], offsets[request + 1]):
            newer[span] = num_distinct_blocks - sum_up_to(blocks_by_last_user, earlier[span])

        # This request now becomes the last user of all its blocks.
        reused_depth = 0
        for span in range(offsets[request], offsets[request + 1]):
            add(blocks_by_last_user, earlier[span], reused_depth - stop[span])
            reused_depth = stop[span]
        add(blocks_by_last_user, request, length[request])
        num_distinct_blocks += length[request] - reused_depth
    return newer.base


cdef inline int64_t sum_up_to(int64_t[::1] tree, Py_ssize_t index) noexcept:
    """Return the sum of a Fenwick tree's counts from 0 to `index`, inclusive."""
    cdef Py_ssize_t node = index + 1
    cdef int64_t total = 0
    while node:
        total += tree[node]
        node &= node - 1
    return total


cdef inline void add(int64_t[::1] tree, Py_ssize_t index, int64_t amount) noexcept:
    """Add `amount` to a Fenwick tree's count at `index`."""
    cdef Py_ssize_t node = index + 1
    while node < tree.shape[0]:
        tree[node] += amount
        node += node & -node
