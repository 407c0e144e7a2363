"""The memory of a model with sliding-window or recurrent layers. docs/hybrid.md has the rules.

Beside its full-attention blocks, a request holds *hybrid blocks*: the window's KV, or the recurrent state, at one
position of its chain. Positions count blocks from 1. A cached prefix can be used only up to a *checkpoint*, which is a
position whose hybrid blocks are still cached.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Checkpoints, Holder, Path
from kvsim.cache._records cimport Holding
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.engine._tiers cimport CacheHit, TierCache, max_hit_blocks
from kvsim.serving.workload._traffic cimport Job, Traffic, blocks_for, final_num_tokens, full_blocks_in


@cython.final
cdef class HybridMemory(KvMemory):
    """`KvMemory` documents the methods that this overrides."""

    cdef Checkpoints checkpoints
    cdef int64_t window               # tokens; 0 for a recurrent model
    cdef int64_t slots_per_hybrid_block
    cdef int64_t max_chunk_tokens

    def __init__(self, Traffic traffic, Cache cache, TierCache tiers, int32_t block_size, engine):
        super().__init__(traffic, cache, tiers, block_size, engine)
        self.checkpoints = <Checkpoints?>cache.hybrid_blocks
        self.window = self.checkpoints.window
        self.slots_per_hybrid_block = self.checkpoints.slots
        self.max_chunk_tokens = engine.step_limits.token_budget
        self.hybrid_release_offset = (self.window - 1 if self.window else 1) % self.block_size

    cdef bint can_admit(self, Job* job, int64_t num_reserved_slots) except -1:
        cdef CacheHit hit = self.hit_on_gpu(job)
        cdef int32_t num_shared_blocks = min(self.pinned_prefix(job), hit.num_computed)
        cdef int64_t num_slots = (self.blocks_needed(job.num_tokens) - num_shared_blocks
                                  + self.slots_per_hybrid_block * self.peak_hybrid_blocks(job, hit))
        # A request that grew before its preemption may not fit in whole chunks. It starts alone, in smaller ones.
        return min(num_slots + num_reserved_slots, self.cache.capacity) <= self.cache.available()

    cdef int64_t admit(self, Job* job, int64_t token_budget) except -1:
        cdef int64_t now = self.traffic.now
        cdef int32_t admission_id = self.cache.num_requests    # the one that the cache is about to give
        cdef int32_t num_pinned_blocks = self.pinned_prefix(job)
        cdef CacheHit hit = self.hit_on_gpu(job)
        if self.tiers is not None:
            self.tiers.load(now, job, &hit)
        self.load_wait_us = hit.wait_us

        # Where the prompt matches past its checkpoint, it keeps one at the fork, for later prompts that part there.
        cdef int32_t fork = hit.num_matched if hit.num_matched > hit.num_computed else 0
        cdef Holder* holder = self.checkpoints.begin(admission_id, self.path_of(job), self.prompt_end(job), fork)
        holder.output_end = self.output_end(job)
        cdef int64_t num_computed_tokens = <int64_t>self.block_size * hit.num_computed
        job.num_computed_tokens = num_computed_tokens
        job.duplicate_slots = max(num_pinned_blocks - hit.num_computed, 0)

        cdef int64_t num_new_tokens = 0 if hit.wait_us else min(job.num_tokens - num_computed_tokens, token_budget)
        num_new_tokens = self.halve_until_it_fits(
            job, holder, hit.num_resident, num_new_tokens, self.cache.available() + num_pinned_blocks)
        cdef int32_t num_blocks = max(
            hit.num_resident, self.cacheable_blocks(job, num_computed_tokens + num_new_tokens))
        self.checkpoints.pin_checkpoint(admission_id, hit.num_computed)
        self.keep_checkpoints(job, admission_id, num_computed_tokens, num_new_tokens)
        cdef int64_t num_slots = self.slots_beside_checkpoints(
            job, holder, num_blocks, num_computed_tokens, num_new_tokens)
        self.admit_to_cache(job, num_blocks, num_slots)
        return num_new_tokens

    cdef int64_t admit_prefilled(self, Job* job) except -1:
        cdef int64_t now = self.traffic.now
        cdef int32_t admission_id = self.cache.num_requests    # the one that the cache is about to give
        cdef int32_t prompt_end = self.prompt_end(job)
        cdef CacheHit hit = self.hit_on_gpu(job)
        cdef Holder* holder = self.checkpoints.begin(admission_id, self.path_of(job), prompt_end, 0)
        holder.output_end = self.output_end(job)
        job.num_computed_tokens = job.num_tokens - 1
        job.duplicate_slots = 0
        self.checkpoints.pin_checkpoint(admission_id, prompt_end)
        self.checkpoints.unpin_through(now, admission_id, self.last_unneeded_position(job.num_computed_tokens))

        cdef int64_t num_slots = self.slots_beside_checkpoints(
            job, holder, hit.num_resident, job.num_computed_tokens, 1)
        self.admit_to_cache(job, hit.num_resident, num_slots)
        cdef int64_t num_hybrid_slots_sent = (
            self.slots_per_hybrid_block * min(self.checkpoints.width, prompt_end - hit.num_computed))
        return job.num_tokens + self.block_size * (num_hybrid_slots_sent - hit.num_resident)

    cdef int64_t limit_chunk(self, Job* job, int64_t num_new_tokens) noexcept:
        cdef Holder* holder = &self.checkpoints.holders[job.admission_id]
        cdef int32_t num_blocks = self.cache.holdings[job.admission_id].blocks
        return self.halve_until_it_fits(job, holder, num_blocks, num_new_tokens, self.cache.capacity)

    cdef bint allocate_slots(self, Job* job, int64_t num_computed_tokens, int64_t num_new_tokens) except -1:
        cdef Holding* holding = &self.cache.holdings[job.admission_id]
        cdef Holder* holder = &self.checkpoints.holders[job.admission_id]
        cdef int32_t num_blocks = max(self.cacheable_blocks(job, num_computed_tokens + num_new_tokens), holding.blocks)
        self.checkpoints.unpin_through(self.traffic.now, job.admission_id,
                                       self.last_unneeded_position(num_computed_tokens))
        cdef int64_t num_slots = self.slots_beside_checkpoints(
            job, holder, num_blocks, num_computed_tokens, num_new_tokens)
        if num_slots - holding.slots > self.cache.available():
            return False
        self.keep_checkpoints(job, job.admission_id, num_computed_tokens, num_new_tokens)
        num_slots = self.slots_beside_checkpoints(job, holder, num_blocks, num_computed_tokens, num_new_tokens)
        self.cache.extend(self.traffic.now, job.admission_id, num_blocks, num_slots)
        return True

    cdef int offload(self, Job* job) except -1:
        cdef Holder* holder = &self.checkpoints.holders[job.admission_id]
        job.in_tiers = True
        return self.tiers.store(self.traffic.now, job, self.arrival_of(job), holder.checkpoints)

    cdef int free_finished(self, Job* job) except -1:
        cdef Holding* holding = &self.cache.holdings[job.admission_id]
        # Where the output is cached late, so is its last state. That takes the place of the one that was being written.
        cdef bint caches_late = self.caches_output_at_finish or self.num_draft_tokens
        cdef int64_t num_slots = holding.slots - self.slots_per_hybrid_block
        if caches_late and self.prompt_end(job) < self.output_end(job) <= num_slots:
            self.checkpoints.keep(job.admission_id, self.output_end(job))
            self.cache.extend(self.traffic.now, job.admission_id, holding.blocks, num_slots)
        return KvMemory.free_finished(self, job)

    cdef int share_answer(self, Job* job) except -1:
        KvMemory.share_answer(self, job)
        return self.checkpoints.share_answer(job.admission_id, self.path_of(job))

    # Checkpoints

    cdef inline Path path_of(self, Job* job) noexcept:
        """Return a request's chain with its job id, which together name its hybrid blocks."""
        return Path(job.chain_with_answer, job - self.traffic.jobs.data())

    cdef CacheHit hit_on_gpu(self, Job* job) except *:
        """Return how much of a request's prefix the GPU has, and the deepest checkpoint in that."""
        cdef int32_t num_resident = self.match(job)
        cdef int32_t num_usable = min(num_resident, max_hit_blocks(job, self.block_size))
        cdef int32_t checkpoint = self.checkpoints.deepest_checkpoint(self.path_of(job), num_usable)
        return CacheHit(num_resident=num_resident, num_computed=checkpoint, num_matched=num_usable, wait_us=0)

    cdef inline int32_t prompt_end(self, Job* job) noexcept:
        """Return the position of the checkpoint that a request keeps for its prompt."""
        return full_blocks_in(job.prompt - 1, self.block_size)

    cdef inline int32_t output_end(self, Job* job) noexcept:
        """Return the last block boundary of a request's output, where vLLM keeps a recurrent state too; or 0."""
        return 0 if self.window else full_blocks_in(final_num_tokens(job) - 1, self.block_size)

    cdef inline int32_t last_unneeded_position(self, int64_t num_computed_tokens) noexcept:
        """Return the deepest position whose hybrid block a request no longer reads."""
        if self.window:
            return full_blocks_in(max(num_computed_tokens - self.window + 1, 0), self.block_size)
        return max(blocks_for(num_computed_tokens, self.block_size) - 1, 0)

    cdef int keep_checkpoints(
            self, Job* job, int32_t admission_id, int64_t num_computed_tokens, int64_t num_new_tokens) except -1:
        """Cache and pin those of the hybrid blocks that the new tokens fill which belong to a checkpoint."""
        cdef Holder* holder = &self.checkpoints.holders[admission_id]
        cdef int32_t last_filled = self.cacheable_blocks(job, num_computed_tokens + num_new_tokens)
        cdef int32_t position
        for position in range(full_blocks_in(num_computed_tokens, self.block_size) + 1, last_filled + 1):
            if self.checkpoints.keeps(holder, position, last_filled):
                self.checkpoints.keep(admission_id, position)
        return 0

    # Counting slots

    cdef int32_t hybrid_blocks_held(
            self, Job* job, const Holder* holder, int64_t num_computed_tokens, int64_t num_new_tokens) noexcept:
        """Return how many window or state blocks a request holds while it computes `num_new_tokens` more."""
        cdef int32_t last_position = self.blocks_needed(num_computed_tokens + num_new_tokens)
        if self.window:
            return last_position - self.last_unneeded_position(num_computed_tokens)

        # It writes one state, and one more for each draft token.
        cdef int32_t num_states = 1 + self.num_draft_tokens
        # It reads the state that it has reached, which takes a block of its own if the new tokens cross a boundary.
        cdef int32_t read_position = blocks_for(num_computed_tokens, self.block_size)
        if 0 < read_position < last_position:
            num_states += 1
        # It also writes any checkpoints that lie between the two.
        cdef int32_t last_filled = self.cacheable_blocks(job, num_computed_tokens + num_new_tokens)
        cdef int32_t position
        for position in range(read_position + 1, min(last_position, last_filled + 1)):
            if self.checkpoints.keeps(holder, position, last_filled):
                num_states += 1
        return num_states

    cdef int64_t peak_hybrid_blocks(self, Job* job, CacheHit hit) noexcept:
        """Return the most window or state blocks that a waiting request would hold during its prefill."""
        cdef Holder holder
        holder.prompt_end = self.prompt_end(job)
        holder.fork = hit.num_matched
        holder.output_end = self.output_end(job)
        cdef int64_t num_computed_tokens = <int64_t>self.block_size * hit.num_computed
        cdef int64_t peak = self.hybrid_blocks_held(
            job, &holder, num_computed_tokens, job.num_tokens - num_computed_tokens)
        cdef int32_t num_chunk_blocks
        if self.window:
            # A chunk need not start where a block does, so it may touch one block more.
            num_chunk_blocks = self.blocks_needed(min(self.max_chunk_tokens, job.num_tokens)) + 1
            return min(peak, self.checkpoints.width + num_chunk_blocks)

        # That count is for one chunk. A prompt's first chunk reads no state, but any later one does.
        if num_computed_tokens == 0 and job.num_tokens > self.max_chunk_tokens:
            peak += 1
        peak = max(peak, 2 + self.num_draft_tokens)
        return min(peak, self.blocks_needed(job.num_tokens) + self.num_draft_tokens)

    cdef int64_t slots_needed(self, Job* job, const Holder* holder, int32_t num_pinned_blocks,
                              int64_t num_computed_tokens, int64_t num_new_tokens) noexcept:
        """Return all the slots that a request takes while it computes `num_new_tokens` more."""
        cdef int32_t num_blocks = max(num_pinned_blocks, self.blocks_needed(num_computed_tokens + num_new_tokens))
        cdef int32_t num_hybrid_blocks = self.hybrid_blocks_held(job, holder, num_computed_tokens, num_new_tokens)
        return num_blocks + job.duplicate_slots + self.slots_per_hybrid_block * num_hybrid_blocks

    cdef int64_t slots_beside_checkpoints(self, Job* job, const Holder* holder, int32_t num_pinned_blocks,
                                          int64_t num_computed_tokens, int64_t num_new_tokens) noexcept:
        """Return `slots_needed`, less the slots of the cached hybrid blocks that it pins. The cache counts those."""
        cdef int64_t num_slots = self.slots_needed(job, holder, num_pinned_blocks, num_computed_tokens, num_new_tokens)
        return num_slots - self.slots_per_hybrid_block * <int64_t>holder.pinned.size()

    cdef int64_t halve_until_it_fits(self, Job* job, const Holder* holder, int32_t num_pinned_blocks,
                                     int64_t num_new_tokens, int64_t max_slots) noexcept:
        """Return a chunk's tokens, halved until the request takes at most `max_slots`, or one token is left."""
        while num_new_tokens > 1:
            if self.slots_needed(job, holder, num_pinned_blocks, job.num_computed_tokens, num_new_tokens) <= max_slots:
                break
            num_new_tokens //= 2
        return num_new_tokens
