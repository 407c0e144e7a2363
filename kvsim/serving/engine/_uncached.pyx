"""The memory of SGLang's decode workers. They keep no prefix cache, so a request only takes slots and returns them."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Chain
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.workload._traffic cimport Job, Traffic

# A request must have room for this much output before its prefill may begin.
cdef int64_t NUM_RESERVED_DECODE_TOKENS = 512


@cython.final
cdef class UncachedMemory(KvMemory):
    """`KvMemory` documents the methods that this overrides."""

    # These are 0 unless the model has window or recurrent layers.
    cdef int64_t slots_per_hybrid_block
    cdef int64_t max_hybrid_blocks               # that a decoding request holds
    cdef int64_t hybrid_blocks_per_checkpoint

    def __init__(self, Traffic traffic, Cache cache, tiers, int32_t block_size, engine):
        super().__init__(traffic, cache, None, block_size, engine)
        self.caches_output_at_finish = False
        self.caches_lazily = False
        self.caches_answers = False
        if engine.hybrid:
            self.slots_per_hybrid_block = engine.hybrid.slots_per_hybrid_block
            self.max_hybrid_blocks = engine.max_decode_hybrid_blocks
            self.hybrid_blocks_per_checkpoint = engine.hybrid.checkpoint_blocks

    cdef int64_t slots_needed(self, int64_t num_tokens) noexcept:
        """Return the slots that a request with that many tokens holds, its window or state blocks included."""
        cdef int64_t num_blocks = self.blocks_needed(num_tokens)
        cdef int64_t num_hybrid_blocks = min(num_blocks + self.num_draft_tokens, self.max_hybrid_blocks)
        return min(num_blocks + self.slots_per_hybrid_block * num_hybrid_blocks, self.cache.capacity)

    cdef inline int64_t slots_at_admission(self, Job* job) noexcept:
        return self.slots_needed(job.num_tokens + NUM_RESERVED_DECODE_TOKENS)

    cdef bint can_admit(self, Job* job, int64_t num_reserved_slots) except -1:
        return self.slots_at_admission(job) + num_reserved_slots <= self.cache.available()

    cdef int64_t admit(self, Job* job, int64_t token_budget) except -1:
        # Only a retracted request comes this way. It is computed again from its first token.
        self.admit_prefilled(job)
        job.num_computed_tokens = 0
        return min(job.num_tokens, token_budget)

    cdef int64_t admit_prefilled(self, Job* job) except -1:
        cdef Chain no_blocks = Chain(-1, 0)
        job.admission_id = self.cache.admit(
            self.traffic.now, no_blocks, -1, self.arrival_of(job), 0, 0, self.slots_at_admission(job))
        cdef int64_t num_hybrid_blocks = min(self.blocks_needed(job.num_tokens), self.hybrid_blocks_per_checkpoint)
        return job.num_tokens + self.block_size * self.slots_per_hybrid_block * num_hybrid_blocks

    cdef bint allocate_slots(self, Job* job, int64_t num_computed_tokens, int64_t num_new_tokens) except -1:
        cdef int32_t num_held = self.cache.holdings[job.admission_id].slots
        cdef int32_t num_slots = max(self.slots_needed(num_computed_tokens + num_new_tokens), num_held)
        if num_slots - num_held > self.cache.available():
            return False
        self.cache.extend(self.traffic.now, job.admission_id, 0, num_slots)
        return True
