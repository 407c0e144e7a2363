"""Mattson's stack distances, a stretch of blocks at a time."""

from libc.stdint cimport int32_t, int64_t

import numpy as np


def blocks_newer(const int64_t[::1] offsets, const int32_t[::1] earlier, const int32_t[::1] stop,
                 const int32_t[::1] length):
    """For each stretch, how many blocks stand above its first one in the LRU stack.

    A Fenwick tree counts the blocks of which each request is still the last user. Those that `earlier`
    keeps are its deepest, so the stretch starts with the newest of them.
    """
    cdef Py_ssize_t requests = length.shape[0], request, at
    cdef int64_t[::1] owned = np.zeros(requests + 1, np.int64)
    cdef int64_t[::1] newer = np.empty(earlier.shape[0], np.int64)
    cdef int64_t stretch, distinct = 0
    cdef int32_t start
    for request in range(requests):
        for stretch in range(offsets[request], offsets[request + 1]):
            newer[stretch] = distinct
            at = earlier[stretch] + 1
            while at:
                newer[stretch] -= owned[at]
                at &= at - 1
        start = 0
        for stretch in range(offsets[request], offsets[request + 1]):
            add(owned, earlier[stretch] + 1, start - stop[stretch])
            start = stop[stretch]
        add(owned, request + 1, length[request])
        distinct += length[request] - start
    return newer.base


cdef inline void add(int64_t[::1] tree, Py_ssize_t at, int64_t amount) noexcept:
    while at < tree.shape[0]:
        tree[at] += amount
        at += at & -at
