# One rank's KV cache, as its scheduler sees it. A *slot* is the room for one block, whether full or not.

from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Arrival, Outcome
from kvsim.serving.engine._tiers cimport TierCache
from kvsim.serving.workload._traffic cimport Job, Traffic, blocks_for, full_blocks_in


cdef class KvMemory:
    cdef Traffic traffic
    cdef Cache cache                      # the GPU's
    cdef TierCache tiers                  # the first tier below it, or None
    cdef bint has_policy                  # whether one of those caches has a policy that can read of requests
    cdef int32_t block_size
    cdef int32_t num_draft_tokens         # a request keeps room for this many past those that are scheduled
    cdef bint caches_answers              # a prefill worker does not
    cdef bint caches_output_at_finish     # SGLang does; vLLM caches each block of the output as it fills
    # Whether a full block of output may be cached a step late, along with taking the next slot. That halves the
    # decode batch's events, and is done wherever nothing could tell the difference.
    cdef bint caches_lazily
    # How many tokens a decoding request's last block has when it releases a window or state block; -1 if it has none.
    cdef int32_t hybrid_release_offset
    cdef int64_t load_wait_us             # how long the request that was last admitted waits for the shared pool
    cdef int64_t last_wait_us             # from the arrival to the first admission of the request that had that last

    cdef bint can_admit(self, Job* job, int64_t num_reserved_slots) except -1
    cdef int64_t admit(self, Job* job, int64_t token_budget) except -1
    cdef int64_t admit_prefilled(self, Job* job) except -1
    cdef int64_t limit_chunk(self, Job* job, int64_t num_new_tokens) noexcept
    cdef bint allocate_slots(self, Job* job, int64_t num_computed_tokens, int64_t num_new_tokens) except -1
    cdef int offload(self, Job* job) except -1
    cdef int free_finished(self, Job* job) except -1
    cdef int share_answer(self, Job* job) except -1

    cdef inline int32_t match(self, Job* job) except -1:
        """Return how many of a waiting request's blocks the GPU has. After a preemption, its output counts too."""
        return self.cache.match(self.traffic.now, self.traffic.known_chain(job), job.admission_id)

    cdef inline int32_t pinned_prefix(self, Job* job) noexcept:
        """Return how many of a waiting request's blocks other requests pin."""
        return self.cache.pinned_prefix(self.traffic.known_chain(job))

    cdef inline int admit_to_cache(self, Job* job, int32_t num_blocks, int32_t num_slots) except -1:
        """Pin a waiting request's first `num_blocks` in `num_slots`, and set its `admission_id`."""
        cdef int32_t num_expected_blocks = blocks_for(job.num_tokens, self.block_size)
        if job.scheduled < 0:
            self.last_wait_us = self.traffic.now - job.arrival
        job.admission_id = self.cache.admit(self.traffic.now, self.traffic.known_chain(job), job.admission_id,
                                            self.arrival_of(job), num_expected_blocks, num_blocks, num_slots)
        job.caches_answer = self.caches_answers
        # At recorded times, its agent's next request may have arrived already.
        if job.caches_answer and job.chain_with_answer.length > job.chain.length:
            self.share_answer(job)
        return 0

    cdef inline int cache_full_blocks(self, Job* job, int64_t num_computed_tokens) except -1:
        """Cache any blocks that a request has filled, and that are not cached yet."""
        cdef int32_t num_blocks = full_blocks_in(num_computed_tokens, self.block_size)
        if num_blocks > self.cache.holdings[job.admission_id].blocks:
            self.cache.extend(
                self.traffic.now, job.admission_id, num_blocks, self.cache.holdings[job.admission_id].slots)
        return 0

    cdef inline int free(self, Job* job, Outcome outcome) except -1:
        """Unpin a request's blocks, on the GPU and in the tiers. They stay cached until they are evicted."""
        self.cache.release(self.traffic.now, job.admission_id, outcome)
        if job.in_tiers:
            self.tiers.free(self.traffic.now, job, outcome, self.cache.holdings[job.admission_id].blocks)
            job.in_tiers = False
        return 0

    cdef inline int32_t blocks_needed(self, int64_t num_tokens) noexcept:
        """Return the blocks that a request needs slots for, once that many of its tokens have been scheduled."""
        return blocks_for(num_tokens + self.num_draft_tokens, self.block_size)

    cdef inline int32_t cacheable_blocks(self, const Job* job, int64_t num_tokens) noexcept:
        """Return how many of a request's blocks are cached, once that many of its tokens have been scheduled."""
        if self.num_draft_tokens:
            # A drafting layer's keys depend on the next token too, so that must be known.
            num_tokens = min(num_tokens, job.num_tokens - 1)
        cdef int32_t num_blocks = full_blocks_in(num_tokens, self.block_size)
        return min(num_blocks, job.chain.length) if self.caches_output_at_finish else num_blocks

    cdef inline Arrival arrival_of(self, Job* job) noexcept:
        """Return what an eviction policy is told of a request. It is left unset where no policy will read it."""
        cdef Arrival arrival
        if self.has_policy:
            arrival = self.traffic.facts.arrival(job.row)
            arrival.session = job.session
            arrival.agent = job.shown_agent
        return arrival
