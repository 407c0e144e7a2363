"""Defines ChainBuilder, which is called once for every request of a log that has no ids. `chains.py` explains lanes."""

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

import numpy as np

from kvsim.errors import TraceError
from kvsim.trace import limits

cdef int64_t MAX_CHAIN_BLOCKS = limits.MAX_CHAIN_BLOCKS


cdef class ChainBuilder:
    """Builds chains from lengths alone, where there are no ids to compare."""

    cdef vector[int32_t] parent
    cdef vector[int32_t] start

    def __init__(self, lane_parent=(), lane_start=()):
        """Begin with no lanes, or with those that some existing chains lie on."""
        self.parent = lane_parent
        self.start = lane_start

    def extend(self, chain, int64_t shared, int64_t length):
        """Return a chain of `length` blocks: at most `shared` from the start of `chain`, and new ones after them."""
        if length > MAX_CHAIN_BLOCKS:
            raise TraceError(f"a prompt of {length:,} blocks is past the limit of {MAX_CHAIN_BLOCKS:,}")
        cdef int64_t lane, old_length
        lane, old_length = chain
        if lane >= <int64_t>self.start.size():
            raise IndexError("the chain does not lie on this builder's lanes")
        shared = min(shared, old_length, length)
        while lane >= 0 and self.start[lane] >= shared:
            lane = self.parent[lane]
        if length == shared:
            return lane, length
        self.parent.push_back(lane)
        self.start.push_back(shared)
        return self.parent.size() - 1, length

    def arrays(self):
        """Return each lane's parent and start."""
        return as_array(self.parent), as_array(self.start)


cdef as_array(vector[int32_t]& values):
    cdef int32_t[::1] copy = np.empty(values.size(), np.int32)
    cdef Py_ssize_t index
    for index in range(copy.shape[0]):
        copy[index] = values[index]
    return copy.base
