# How requests get into the cache of a tier, such as host memory, and how room is made for them.
#
# A tier's policy hears of a request as it would on the GPU: the request arrives when its prompt is written, and is
# released when the GPU releases it. What differs is which blocks take room, and which can be evicted.
#
# `request` is a request's number in the tier, which `write` returns. `gpu_request` is its number on the GPU.

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Arrival, Chain, Outcome


cdef class Writer:
    cdef Cache cache              # the tier's
    cdef vector[Chain] written    # by request: the blocks that `write` was given, on the cache's own lanes

    cdef int before_lookup(self, int64_t now) except -1
    cdef int32_t blocks_to_write(self, Chain chain, int32_t gpu_request) noexcept
    cdef int64_t slots_beside(self, int32_t num_blocks) noexcept
    cdef int32_t write(self, int64_t now, Chain chain, Arrival arrival, int32_t num_blocks) except -1
    cdef int write_answer(self, int64_t now, int32_t request, int32_t gpu_request, int32_t num_blocks) except -1
    cdef int repin(self, int64_t now, int32_t request, Chain chain) except -1
    cdef int release(self, int64_t now, int32_t request, Outcome outcome) except -1
    cdef int share_answer(self, int64_t now, int32_t request, int32_t gpu_request, Chain chain) except -1

    # Private.
    cdef int make_room(self) except -1
