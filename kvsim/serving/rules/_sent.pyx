"""What was ever sent to each replica. `_sent.pxd` explains it."""

cimport cython
from libc.stdint cimport int32_t
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport above


@cython.final
cdef class SentPrefixes:
    def __init__(self, LaneTable table):
        self.table = table

    cdef int add(self, Chain chain, int32_t replica) except -1:
        cdef vector[Reach]* reaches
        cdef size_t at
        self.reaches.resize(self.table.lanes.size())
        while chain.lane >= 0:
            reaches = &self.reaches[chain.lane]
            for at in range(reaches.size()):
                if reaches[0][at].replica == replica:
                    reaches[0][at].depth = max(reaches[0][at].depth, chain.length)
                    return 0
            reaches.push_back(Reach(replica, chain.length))
            chain = above(self.table, chain)
        return 0

    cdef void fill(self, Chain chain, vector[double]* blocks) noexcept:
        """Raise each replica's entry to the longest prefix of the chain that it was sent."""
        cdef Reach reach
        while chain.lane >= 0:
            if <size_t>chain.lane < self.reaches.size():
                for reach in self.reaches[chain.lane]:
                    blocks[0][reach.replica] = max(blocks[0][reach.replica], min(reach.depth, chain.length))
            chain = above(self.table, chain)
