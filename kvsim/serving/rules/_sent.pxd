# Where each prefix was ever sent. One table serves all replicas, so that a router's question about them all reads a
# few short lists.

cimport cython
from libc.stdint cimport int32_t
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain


cdef struct Reach:
    int32_t replica
    int32_t depth


@cython.final
cdef class SentPrefixes:
    cdef LaneTable table
    cdef vector[vector[Reach]] reaches     # by lane

    cdef int add(self, Chain chain, int32_t replica) except -1
    cdef void fill(self, Chain chain, vector[double]* blocks) noexcept
