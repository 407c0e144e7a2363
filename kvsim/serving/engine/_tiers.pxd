cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Checkpoints
from kvsim.cache._records cimport Arrival, Outcome
from kvsim.serving.engine._costs cimport StepCosts
from kvsim.serving.workload._traffic cimport Job


# Of a request, in blocks. They differ only where a prefix must be resumed at a checkpoint.
cdef struct Prefix:
    int32_t present     # on the GPU, once the loads are done
    int32_t resumed
    int32_t fork        # the deepest match anywhere
    int64_t wait_us     # for the loads that run beside the steps


@cython.final
cdef class TierCache:
    cdef Cache cache
    cdef Checkpoints side    # None unless the model is a hybrid
    cdef TierCache below     # None for the last
    cdef StepCosts costs
    cdef int32_t number, block_size
    cdef int64_t token_ps
    cdef bint skipped_if_slower, beside_steps
    cdef int64_t loaded      # slots, in the step that is being formed

    cdef int load(self, int64_t now, Job* job, Prefix* found) except -1
    cdef int64_t loading_us(self) noexcept
    cdef int store(self, int64_t now, Job* job, Arrival arrival, const vector[int32_t]& checkpoints) except -1
    cdef int release(self, int64_t now, Job* job, Outcome outcome) except -1
