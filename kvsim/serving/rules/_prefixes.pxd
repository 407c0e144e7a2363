# Tables of which replicas have been sent a prefix, and which are serving it now.
#
# For each request, a router asks how much of its prompt every replica has, and few replicas have any of it. So one
# table serves all the replicas, and is indexed by lane: an unbranched path of the prefix tree (see `trace/chains.py`).
# A question then reads one short list for each lane that the prompt crosses.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain

# A replica's index (`first`), and the depth in blocks to which one of its prompts follows a lane (`second`).
ctypedef pair[int32_t, int32_t] Entry


cdef class PrefixTable:
    cdef LaneTable lane_table
    cdef vector[vector[Entry]] entries_by_lane   # each lane's entries are sorted

    cdef int32_t depth_on(self, int32_t lane, int32_t replica) noexcept
    cdef int32_t longest_prefix(self, Chain chain, int32_t replica) noexcept
    cdef void fill_longest_prefixes(self, Chain chain, vector[double]* lengths) noexcept


@cython.final
cdef class SentPrefixes(PrefixTable):
    cdef int add(self, Chain chain, int32_t replica) except -1


@cython.final
cdef class ActivePrefixes(PrefixTable):
    cdef int64_t add(self, Chain chain, int32_t replica) except -1
    cdef int64_t remove(self, Chain chain, int32_t replica) noexcept
