cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from kvsim.cache._checkpoints cimport Checkpoints, Path


@cython.final
cdef class ReplayCheckpoints(Checkpoints):
    cdef const int32_t[::1] lane, kept, ideal, planned_origin, planned_end
    cdef const int64_t[::1] input_tokens
    cdef const unsigned char[::1] reserves
    cdef int32_t[::1] resumed
    cdef int64_t[::1] side_slots
    # Side blocks take run numbers too, so the plan's growth is renumbered as it happens.
    cdef vector[int32_t] run_of                  # by the plan's number
    cdef vector[int32_t] origin, run_end         # by the cache's
    cdef vector[pair[int64_t, int32_t]] uses     # a side block's key and a request that would resume on it, sorted

    cdef Path path_of(self, int32_t request) noexcept
    cdef void renumber(self, int32_t planned_runs) noexcept
    cdef int prefill(self, int32_t request) except -1
