# Which replicas were sent a prefix, and which are serving it now.
#
# A router asks that of all replicas for each request, and few of them have any part of its prompt. So each table
# serves all replicas and goes by lane: a question reads one short list for each lane that the prompt crosses.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain

# A replica, and how deep one of its prompts goes on a lane.
ctypedef pair[int32_t, int32_t] Reach


cdef class PrefixTable:
    cdef LaneTable table
    cdef vector[vector[Reach]] reaches     # by lane, sorted

    cdef int32_t depth_on(self, int32_t lane, int32_t replica) noexcept
    cdef int32_t longest(self, Chain chain, int32_t replica) noexcept
    cdef void fill(self, Chain chain, vector[double]* blocks) noexcept


@cython.final
cdef class SentPrefixes(PrefixTable):
    cdef int add(self, Chain chain, int32_t replica) except -1


@cython.final
cdef class ActivePrefixes(PrefixTable):
    cdef int64_t add(self, Chain chain, int32_t replica) except -1
    cdef int64_t remove(self, Chain chain, int32_t replica) noexcept
