"""Which replicas were sent a prefix, and which are serving it now. `_prefixes.pxd` explains the idea."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libcpp.algorithm cimport lower_bound
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport above


cdef inline vector[Reach].iterator place_of(vector[Reach]* reaches, int32_t replica, int32_t depth) noexcept:
    return lower_bound(reaches.begin(), reaches.end(), Reach(replica, depth))


cdef class PrefixTable:
    def __init__(self, LaneTable table):
        self.table = table

    cdef int32_t depth_on(self, int32_t lane, int32_t replica) noexcept:
        """Return how deep the replica's prompts go on the lane, or 0 if none crosses it."""
        if <size_t>lane >= self.reaches.size():
            return 0
        cdef vector[Reach]* reaches = &self.reaches[lane]
        cdef size_t after = place_of(reaches, replica, INT32_MAX) - reaches.begin()
        return reaches[0][after - 1].second if after and reaches[0][after - 1].first == replica else 0

    cdef int32_t longest(self, Chain chain, int32_t replica) noexcept:
        """Return the longest prefix of the chain that the replica has."""
        cdef int32_t depth
        while chain.lane >= 0:
            if depth := self.depth_on(chain.lane, replica):
                return min(depth, chain.length)
            chain = above(self.table, chain)
        return 0

    cdef void fill(self, Chain chain, vector[double]* blocks) noexcept:
        """Raise each replica's entry to the longest prefix of the chain that it has."""
        cdef Reach reach
        while chain.lane >= 0:
            if <size_t>chain.lane < self.reaches.size():
                for reach in self.reaches[chain.lane]:
                    blocks[0][reach.first] = max(blocks[0][reach.first], min(reach.second, chain.length))
            chain = above(self.table, chain)


@cython.final
cdef class SentPrefixes(PrefixTable):
    """Every prompt that a replica was ever sent. A lane has one entry for each replica: the deepest."""

    cdef int add(self, Chain chain, int32_t replica) except -1:
        cdef vector[Reach]* reaches
        cdef size_t at
        self.reaches.resize(self.table.lanes.size())
        while chain.lane >= 0:
            reaches = &self.reaches[chain.lane]
            at = place_of(reaches, replica, 0) - reaches.begin()
            if at < reaches.size() and reaches[0][at].first == replica:
                reaches[0][at].second = max(reaches[0][at].second, chain.length)
                break
            reaches.insert(reaches.begin() + at, Reach(replica, chain.length))
            chain = above(self.table, chain)
        return 0


@cython.final
cdef class ActivePrefixes(PrefixTable):
    """The prompts of each replica's waiting and running requests.

    A prompt has an entry on its last lane. A lane on which a replica has any entries has one on its parent.
    """

    cdef int64_t add(self, Chain chain, int32_t replica) except -1:
        """Return how many of the chain's blocks no other request of the replica has."""
        cdef int64_t length = chain.length
        cdef int32_t depth
        cdef vector[Reach]* reaches
        self.reaches.resize(self.table.lanes.size())
        while chain.lane >= 0:
            depth = self.depth_on(chain.lane, replica)
            reaches = &self.reaches[chain.lane]
            reaches.insert(place_of(reaches, replica, chain.length), Reach(replica, chain.length))
            if depth:
                return length - min(depth, chain.length)
            chain = above(self.table, chain)
        return length

    cdef int64_t remove(self, Chain chain, int32_t replica) noexcept:
        """Return how many of the chain's blocks no other request of the replica has."""
        cdef int64_t length = chain.length
        cdef int32_t depth
        cdef vector[Reach]* reaches
        while chain.lane >= 0:
            reaches = &self.reaches[chain.lane]
            reaches.erase(place_of(reaches, replica, chain.length))
            if depth := self.depth_on(chain.lane, replica):
                return length - min(depth, chain.length)
            chain = above(self.table, chain)
        return length
