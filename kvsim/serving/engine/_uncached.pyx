"""The memory of SGLang's decode workers, which keep no prefix cache: a request has slots, and nothing else."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Chain
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.workload._traffic cimport Job, Traffic

# Of its answer, which a request has room for before its prefill may begin.
cdef int64_t RESERVED_TOKENS = 512


@cython.final
cdef class UncachedMemory(KvMemory):
    cdef int64_t side_slots, side_blocks, checkpoint_blocks

    def __init__(self, Traffic traffic, Cache cache, tiers, int32_t block_size, engine):
        super().__init__(traffic, cache, None, block_size, engine)
        self.caches_late = self.may_lag = False
        if engine.hybrid:
            self.side_slots, self.side_blocks = engine.hybrid.side_slots, engine.decoding_side_blocks
            self.checkpoint_blocks = engine.hybrid.checkpoint_blocks

    cdef int64_t slots_for(self, int64_t tokens) noexcept:
        cdef int64_t blocks = self.reach(tokens)
        return min(blocks + self.side_slots * min(blocks + self.drafts, self.side_blocks), self.cache.capacity)

    cdef inline int64_t slots_to_start(self, Job* job) noexcept:
        return self.slots_for(job.known + RESERVED_TOKENS)

    cdef bint has_room_to_start(self, Job* job, int64_t spare) except -1:
        return self.slots_to_start(job) + spare <= self.cache.available()

    cdef int64_t start(self, Job* job, int64_t budget) except -1:
        self.receive(job)
        job.computed = 0
        return min(job.known, budget)

    cdef int64_t receive(self, Job* job) except -1:
        job.ticket = self.cache.admit(self.traffic.now, Chain(-1, 0), -1, self.arrival_of(job), 0, 0,
                                      self.slots_to_start(job))
        return job.known + self.block_size * self.side_slots * min(self.reach(job.known), self.checkpoint_blocks)

    cdef bint allocate(self, Job* job, int64_t computed, int64_t tokens) except -1:
        cdef int32_t held = self.cache.holdings[job.ticket].slots, slots = max(self.slots_for(computed + tokens), held)
        if slots - held > self.cache.available():
            return False
        self.cache.extend(self.traffic.now, job.ticket, 0, slots)
        return True
