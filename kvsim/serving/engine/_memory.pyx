"""Turns a scheduler's requests and tokens into the cache's blocks and slots, as vLLM's `KVCacheManager` does.

This class is for models with full attention alone. `_hybrid.pyx` and `_uncached.pyx` have its subclasses.
"""

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._records cimport Holding
from kvsim.serving.engine._tiers cimport CacheHit, max_hit_blocks
from kvsim.serving.workload._traffic cimport final_num_tokens


cdef class KvMemory:
    def __init__(self, Traffic traffic, Cache cache, TierCache tiers, int32_t block_size, engine):
        self.traffic = traffic
        self.cache = cache
        self.tiers = tiers
        self.has_policy = cache.requests != NULL
        while tiers is not None:
            self.has_policy |= tiers.cache.requests != NULL
            tiers = tiers.below
        self.block_size = block_size
        self.num_draft_tokens = engine.drafts
        self.caches_output_at_finish = engine.caches_output_at_finish
        self.caches_answers = not engine.only_prefills
        self.caches_lazily = not (
            self.num_draft_tokens or self.caches_output_at_finish or cache.overridden or cache.hybrid_info)
        self.hybrid_release_offset = -1

    cdef bint can_admit(self, Job* job, int64_t num_reserved_slots) except -1:
        """Return whether all of a request's tokens fit, with `num_reserved_slots` left over.

        Blocks that other requests have pinned are shared, and take no more slots.
        """
        cdef int64_t shortfall = self.blocks_needed(job.num_tokens) + num_reserved_slots - self.cache.available()
        return shortfall <= 0 or shortfall <= self.pinned_prefix(job)

    cdef int64_t admit(self, Job* job, int64_t token_budget) except -1:
        """Pin a request's cached prefix, load more of it from the tiers, and take the slots for its first chunk.

        Set `job.num_computed_tokens` and `load_wait_us`. Return the chunk's tokens, which are 0 if it must wait.
        """
        cdef int64_t now = self.traffic.now
        cdef int32_t num_matched = self.match(job)
        cdef CacheHit hit = CacheHit(num_resident=num_matched, num_computed=num_matched, num_matched=0, wait_us=0)
        if self.tiers is not None:
            self.tiers.load(now, job, &hit)
        self.load_wait_us = hit.wait_us
        job.num_computed_tokens = <int64_t>self.block_size * min(hit.num_resident, max_hit_blocks(job, self.block_size))

        cdef int64_t num_new_tokens = 0 if hit.wait_us else min(job.num_tokens - job.num_computed_tokens, token_budget)
        cdef int64_t chunk_end = job.num_computed_tokens + num_new_tokens
        cdef int32_t num_blocks = max(hit.num_resident, self.cacheable_blocks(job, chunk_end))
        self.admit_to_cache(job, num_blocks, max(num_blocks, self.blocks_needed(chunk_end)))
        return num_new_tokens

    cdef int64_t admit_prefilled(self, Job* job) except -1:
        """Take the slots for a prompt that a prefill worker computes. Return how many tokens' worth must be sent."""
        cdef int32_t num_matched = self.match(job)
        self.admit_to_cache(job, num_matched, self.blocks_needed(job.num_tokens))
        job.num_computed_tokens = job.num_tokens - 1
        return job.num_tokens - <int64_t>self.block_size * num_matched

    cdef int64_t limit_chunk(self, Job* job, int64_t num_new_tokens) noexcept:
        """Return as many of a chunk's tokens as an otherwise empty cache could hold. Here that is all of them."""
        return num_new_tokens

    cdef bint allocate_slots(self, Job* job, int64_t num_computed_tokens, int64_t num_new_tokens) except -1:
        """Take the slots for a running request's new tokens. Return False if too few are available."""
        cdef Holding* holding = &self.cache.holdings[job.admission_id]
        cdef int64_t num_tokens = num_computed_tokens + num_new_tokens
        cdef int32_t num_slots = max(self.blocks_needed(num_tokens), holding.slots)
        if num_slots > holding.slots and num_slots - holding.slots > self.cache.available():
            return False
        cdef int32_t num_blocks = max(self.cacheable_blocks(job, num_tokens), holding.blocks)
        self.cache.extend(self.traffic.now, job.admission_id, num_blocks, num_slots)
        return True

    cdef int offload(self, Job* job) except -1:
        """Copy a prompt that has been computed to the tiers, of which there must be one."""
        job.in_tiers = True
        return self.tiers.store(self.traffic.now, job, self.arrival_of(job), vector[int32_t]())

    cdef int free_finished(self, Job* job) except -1:
        """Cache the rest of a finished request's output, and unpin its blocks."""
        cdef Outcome outcome = Outcome(output_tokens=0, tool=0, stop=0, preempted=False)
        # With draft tokens, a block that the last step filled has not been cached yet.
        if self.caches_output_at_finish or self.caches_lazily or (self.num_draft_tokens and self.caches_answers):
            self.cache_full_blocks(job, final_num_tokens(job) - 1)
        if self.has_policy:
            outcome = self.traffic.facts.outcome(job.row)
        self.free(job, outcome)
        # At recorded times, its agent's next request may have arrived already.
        if self.tiers is not None and job.chain_with_answer.length > job.chain.length:
            self.tiers.share_answer(self.traffic.now, job)
        return 0

    cdef int share_answer(self, Job* job) except -1:
        """Let other requests hit the blocks of a request's answer, now that a prompt has arrived that holds them."""
        self.cache.share_answer(self.traffic.now, job.admission_id, job.chain_with_answer)
        if self.tiers is not None and job.finish >= 0:
            self.tiers.share_answer(self.traffic.now, job)
        return 0
