cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Arrival, Outcome
from kvsim.serving.engine._costs cimport StepCosts
from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class TierCache:
    cdef Cache cache
    cdef TierCache below     # None for the last
    cdef StepCosts costs
    cdef int32_t number, block_size
    cdef int64_t token_ps
    cdef bint skipped_if_slower
    cdef int64_t loaded      # blocks, in the step that is being formed

    cdef int32_t load(self, int64_t now, Job* job, int32_t present) except -1
    cdef int64_t loading_us(self) noexcept
    cdef int store(self, int64_t now, Job* job, Arrival arrival) except -1
    cdef int release(self, int64_t now, Job* job, Outcome outcome) except -1
