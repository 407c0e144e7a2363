from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Arrival, Outcome
from kvsim.serving.engine._tiers cimport TierCache
from kvsim.serving.workload._traffic cimport Job, Traffic, blocks_for, blocks_in


cdef class KvMemory:
    cdef Traffic traffic
    cdef Cache cache
    cdef TierCache tiers          # the nearest, or None
    cdef int32_t block_size
    cdef int32_t drafts           # tokens past those given that it keeps room for
    cdef bint caches_late         # whether an answer's blocks are cached only once it has finished
    cdef bint may_lag             # whether nothing could tell that an answer's full block is cached a step late
    cdef int32_t passing          # the tokens in its last block when a decoding request lets a side block go, or -1
    cdef int64_t wait_us          # for what the last request to start loads beside the steps

    cdef bint has_room_to_start(self, Job* job, int64_t spare) except -1
    cdef int64_t start(self, Job* job, int64_t budget) except -1
    cdef int64_t receive(self, Job* job) except -1
    cdef int64_t chunk(self, Job* job, int64_t tokens) noexcept
    cdef bint allocate(self, Job* job, int64_t computed, int64_t tokens) except -1
    cdef int store(self, Job* job) except -1
    cdef int catch_up(self, Job* job, int64_t computed) except -1
    cdef int finish(self, Job* job) except -1
    cdef int release(self, Job* job, Outcome outcome) except -1
    cdef Arrival arrival_of(self, Job* job) noexcept

    cdef inline int32_t reach(self, int64_t tokens) noexcept:
        """The blocks that a request needs slots for, once it has been given that many tokens in all."""
        return blocks_for(tokens + self.drafts, self.block_size)

    cdef inline int32_t filled(self, const Job* job, int64_t tokens) noexcept:
        """Those of them that are cached then. A drafting layer's keys depend on the next token too."""
        cdef int32_t blocks = blocks_in(min(tokens, job.known - 1) if self.drafts else tokens, self.block_size)
        return min(blocks, job.chain.length) if self.caches_late else blocks
