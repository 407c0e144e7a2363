"""Tables of which replicas have been sent a prefix, and which are serving it now. `_prefixes.pxd` explains them."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libcpp.algorithm cimport lower_bound
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport above


cdef inline vector[Entry].iterator sorted_position(vector[Entry]* entries, int32_t replica, int32_t depth) noexcept:
    """Return where an entry for this replica and depth is, or would be inserted."""
    return lower_bound(entries.begin(), entries.end(), Entry(replica, depth))


cdef class PrefixTable:
    """A set of prompts for each replica, which can be searched for the longest prefix of another prompt."""

    def __init__(self, LaneTable lane_table):
        self.lane_table = lane_table

    cdef int32_t depth_on(self, int32_t lane, int32_t replica) noexcept:
        """Return how deep the replica's prompts go on the lane, or 0 if none crosses it."""
        if <size_t>lane >= self.entries_by_lane.size():
            return 0
        cdef vector[Entry]* entries = &self.entries_by_lane[lane]
        cdef size_t end = sorted_position(entries, replica, INT32_MAX) - entries.begin()
        if end == 0 or entries[0][end - 1].first != replica:
            return 0
        return entries[0][end - 1].second

    cdef int32_t longest_prefix(self, Chain chain, int32_t replica) noexcept:
        """Return the length in blocks of the longest prefix of the chain that the replica has."""
        cdef int32_t depth
        while chain.lane >= 0:
            depth = self.depth_on(chain.lane, replica)
            if depth:
                return min(depth, chain.length)
            chain = above(self.lane_table, chain)
        return 0

    cdef void fill_longest_prefixes(self, Chain chain, vector[double]* lengths) noexcept:
        """Raise each replica's entry in `lengths` to its `longest_prefix` of the chain."""
        cdef Entry entry
        while chain.lane >= 0:
            if <size_t>chain.lane < self.entries_by_lane.size():
                for entry in self.entries_by_lane[chain.lane]:
                    lengths[0][entry.first] = max(lengths[0][entry.first], min(entry.second, chain.length))
            chain = above(self.lane_table, chain)


@cython.final
cdef class SentPrefixes(PrefixTable):
    """Every prompt that each replica was ever sent. A lane keeps only the deepest entry for each replica."""

    cdef int add(self, Chain chain, int32_t replica) except -1:
        """Record that the replica was sent a prompt."""
        cdef vector[Entry]* entries
        cdef size_t position
        self.entries_by_lane.resize(self.lane_table.lanes.size())
        while chain.lane >= 0:
            entries = &self.entries_by_lane[chain.lane]
            position = sorted_position(entries, replica, 0) - entries.begin()
            if position < entries.size() and entries[0][position].first == replica:
                # The replica has been on this lane before, so the lanes above it are already recorded.
                entries[0][position].second = max(entries[0][position].second, chain.length)
                break
            entries.insert(entries.begin() + position, Entry(replica, chain.length))
            chain = above(self.lane_table, chain)
        return 0


@cython.final
cdef class ActivePrefixes(PrefixTable):
    """The prompts of each replica's waiting and running requests.

    Each prompt has an entry on the lane where it ends. While a replica has any entries on a lane, it also has one on
    the parent lane, at the depth where the two branch.
    """

    cdef int64_t add(self, Chain chain, int32_t replica) except -1:
        """Add a prompt, and return how many of its blocks no other request on the replica has."""
        cdef int64_t num_blocks = chain.length
        cdef int32_t depth_of_others
        cdef vector[Entry]* entries
        self.entries_by_lane.resize(self.lane_table.lanes.size())
        while chain.lane >= 0:
            depth_of_others = self.depth_on(chain.lane, replica)
            entries = &self.entries_by_lane[chain.lane]
            entries.insert(sorted_position(entries, replica, chain.length), Entry(replica, chain.length))
            if depth_of_others:
                return num_blocks - min(depth_of_others, chain.length)
            chain = above(self.lane_table, chain)
        return num_blocks

    cdef int64_t remove(self, Chain chain, int32_t replica) noexcept:
        """Remove a prompt, and return how many of its blocks no other request on the replica has."""
        cdef int64_t num_blocks = chain.length
        cdef int32_t depth_of_others
        cdef vector[Entry]* entries
        while chain.lane >= 0:
            entries = &self.entries_by_lane[chain.lane]
            entries.erase(sorted_position(entries, replica, chain.length))
            depth_of_others = self.depth_on(chain.lane, replica)
            if depth_of_others:
                return num_blocks - min(depth_of_others, chain.length)
            chain = above(self.lane_table, chain)
        return num_blocks
