# Lanes give every prefix a short name, so that no chain has to be compared block by block.
#
# A lane is a path of blocks that branches off its parent lane at some depth. A conversation that only grows stays on
# one lane, and a prompt that departs from all earlier ones starts a new lane:
#
#     lane 0:  a b c d e          Chain(lane=0, length=4) is "a b c d"
#     lane 1:      x y            Chain(lane=1, length=3) is "a b x"; the lane has parent 0 and start 2
#
# A chain crosses few lanes, however many tree nodes it has, so questions about whole chains are answered by lane.
# Policies never see lanes.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._number_map cimport NumberMap
from kvsim.cache._records cimport Chain, Node


cdef struct Lane:
    int32_t parent  # -1 for a lane that starts at the root
    int32_t start   # How many blocks precede its first

# The part of a node that lies on one lane. It begins where the lane's previous piece stops.
cdef struct Piece:
    int32_t stop
    int32_t node


@cython.final
cdef class LaneTable:
    cdef vector[Lane] lanes


@cython.final
cdef class PinnedBlocks:
    cdef LaneTable table
    cdef vector[vector[int32_t]] marks  # By lane: the sorted depths at which pinned chains end or branch off
    cdef int64_t blocks                 # How many distinct blocks are pinned

    cdef int32_t overlap(self, Chain chain) noexcept
    cdef int add(self, Chain chain) except -1
    cdef void remove(self, Chain chain) noexcept


@cython.final
cdef class NodeIndex:
    cdef LaneTable driver_table        # All the driver's lanes
    cdef LaneTable table               # Only those that this cache has seen, so that a replica's index stays small
    cdef NumberMap own_lane            # From a lane of `driver_table` to a lane of `table`
    cdef vector[vector[Piece]] pieces  # By lane of `table`, in order of depth
    cdef vector[int32_t] last_lane     # By node: the lane of `driver_table` on which it ends, or -1 if it is on none

    cdef Chain known_prefix(self, Chain driver_chain) noexcept
    cdef Chain driver_chain(self, Chain chain) noexcept
    cdef Chain driver_chain_to(self, int32_t node, int32_t depth) noexcept
    cdef int set_last_lane(self, int32_t node, int32_t driver_lane) except -1
    cdef int32_t add(self, Chain driver_chain, int32_t fork, int32_t node) except -2
    cdef size_t piece_at(self, Chain chain) noexcept
    cdef int32_t node_at(self, Chain chain) noexcept
    cdef int32_t resident(self, Chain chain, const Node* nodes) noexcept
    cdef int split(self, Chain chain, int32_t start, int32_t upper) except -1


cdef inline Chain prefix(LaneTable table, Chain chain, int32_t length) noexcept:
    """Return the chain's first `length` blocks, or all of it if it is shorter."""
    while chain.lane >= 0 and table.lanes[chain.lane].start >= length:
        chain.lane = table.lanes[chain.lane].parent
    chain.length = min(chain.length, length)
    return chain


cdef inline Chain above(LaneTable table, Chain chain) noexcept:
    """Return the part of a chain that precedes its last lane."""
    chain.length = table.lanes[chain.lane].start
    chain.lane = table.lanes[chain.lane].parent
    return chain
