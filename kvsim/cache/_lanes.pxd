# Chains are named by *lanes*: paths that leave a parent lane at some depth. A chain crosses few of them, however
# many runs it has, so whatever concerns a whole chain is worked out by lane. No policy ever sees a lane.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._number_map cimport NumberMap
from kvsim.cache._records cimport Chain, Run


cdef struct Lane:
    int32_t parent
    int32_t start

# The part of a run that lies on one lane.
cdef struct Piece:
    int32_t stop
    int32_t run


@cython.final
cdef class LaneTable:
    cdef vector[Lane] lanes


@cython.final
cdef class PinnedBlocks:
    cdef LaneTable table
    cdef vector[vector[int32_t]] marks
    cdef int64_t blocks

    cdef int32_t overlap(self, Chain chain) noexcept
    cdef int add(self, Chain chain) except -1
    cdef void remove(self, Chain chain) noexcept


@cython.final
cdef class RunIndex:
    cdef LaneTable named         # the driver's
    cdef LaneTable table         # those of them that this cache has seen, so that its memory follows its own requests
    cdef NumberMap own_lane      # by the driver's lane
    cdef vector[vector[Piece]] pieces

    cdef Chain known(self, Chain named) noexcept
    cdef int32_t add(self, Chain named, int32_t fork, int32_t run) except -2
    cdef size_t piece_at(self, Chain chain) noexcept
    cdef int32_t run_at(self, Chain chain) noexcept
    cdef int32_t resident(self, Chain chain, const Run* runs) noexcept
    cdef int split(self, Chain chain, int32_t start, int32_t upper) except -1


cdef inline Chain prefix(LaneTable table, Chain chain, int32_t length) noexcept:
    while chain.lane >= 0 and table.lanes[chain.lane].start >= length:
        chain.lane = table.lanes[chain.lane].parent
    chain.length = min(chain.length, length)
    return chain


cdef inline Chain above(LaneTable table, Chain chain) noexcept:
    """The part of a chain that precedes its last lane."""
    chain.length = table.lanes[chain.lane].start
    chain.lane = table.lanes[chain.lane].parent
    return chain
