from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Arrival
from kvsim.serving.engine._tiers cimport TierCache
from kvsim.serving.workload._traffic cimport Job, Traffic


cdef class KvMemory:
    cdef Traffic traffic
    cdef Cache cache
    cdef TierCache tiers     # the nearest, or None
    cdef int32_t block_size
    cdef int32_t passing     # the tokens in its last block when a decoding request lets a side block go, or -1

    cdef bint has_room_to_start(self, Job* job) except -1
    cdef int64_t start(self, Job* job, int64_t budget) except -1
    cdef int64_t chunk(self, Job* job, int64_t tokens) noexcept
    cdef bint allocate(self, Job* job, int64_t computed, int64_t tokens) except -1
    cdef int store(self, Job* job) except -1
    cdef int release(self, Job* job, bint preempted) except -1
    cdef Arrival arrival_of(self, Job* job) noexcept
