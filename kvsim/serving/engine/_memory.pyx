"""What a scheduler asks of the caches, in requests and tokens: the part of vLLM's `KVCacheManager`."""

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._records cimport Holding, Outcome
from kvsim.serving.engine._tiers cimport Prefix
from kvsim.serving.workload._traffic cimport blocks_for, blocks_in


cdef class KvMemory:
    def __init__(self, Traffic traffic, Cache cache, TierCache tiers, int32_t block_size):
        self.traffic, self.cache, self.tiers, self.block_size = traffic, cache, tiers, block_size
        self.passing = -1

    cdef bint has_room_to_start(self, Job* job) except -1:
        """For all that it knows, less the blocks that others pin."""
        cdef int64_t short_by = blocks_for(job.known, self.block_size) - self.cache.available()
        return short_by <= 0 or short_by <= self.cache.pinned_prefix(job.chain)

    cdef int64_t start(self, Job* job, int64_t budget) except -1:
        """Pin its match, load what the tiers have, and set `computed`. Returns the tokens that it has slots for."""
        cdef int64_t now = self.traffic.now, size = self.block_size, tokens
        cdef int32_t present = self.cache.match(now, job.chain, job.ticket)
        cdef Prefix found = Prefix(present, present, 0)
        if self.tiers is not None:
            self.tiers.load(now, job, &found)
            present = found.present
        # The last token is always computed, since sampling needs its logits.
        job.computed = size * min(present, blocks_in(job.known - 1, size))
        tokens = min(job.known - job.computed, budget)
        job.ticket = self.cache.admit(
            now, job.chain, job.ticket, self.arrival_of(job), blocks_for(job.known, size),
            max(present, blocks_in(job.computed + tokens, size)), blocks_for(job.computed + tokens, size))
        return tokens

    cdef int64_t chunk(self, Job* job, int64_t tokens) noexcept:
        """As many of these tokens of a prefill as the cache could hold with nothing else in it."""
        return tokens

    cdef bint allocate(self, Job* job, int64_t computed, int64_t tokens) except -1:
        """Take the slots for more tokens, unless too few are available."""
        cdef Holding* held = &self.cache.holdings[job.ticket]
        cdef int32_t slots = blocks_for(computed + tokens, self.block_size)
        cdef int32_t blocks = max(blocks_in(computed + tokens, self.block_size), held.blocks)
        if slots > held.slots and slots - held.slots > self.cache.available():
            return False
        self.cache.extend(self.traffic.now, job.ticket, blocks, slots)
        return True

    cdef int store(self, Job* job) except -1:
        """Copy a prompt that has been computed to the tiers."""
        job.stored = self.tiers is not None
        return self.tiers.store(self.traffic.now, job, self.arrival_of(job), vector[int32_t]()) if job.stored else 0

    cdef int release(self, Job* job, bint preempted) except -1:
        # Of a preempted request, a policy learns only what it has sampled so far.
        cdef Outcome outcome = Outcome(job.known - job.prompt, 0, 0, True)
        if not preempted and self.cache.requests:
            outcome = self.traffic.facts.outcome(job.row)
        self.cache.release(self.traffic.now, job.ticket, outcome)
        if job.stored:
            self.tiers.release(self.traffic.now, job, outcome)
        job.stored = False
        return 0

    cdef Arrival arrival_of(self, Job* job) noexcept:
        cdef Arrival arrival
        if self.cache.requests:
            arrival = self.traffic.facts.arrival(job.row)
            arrival.session, arrival.agent = job.session, job.agent
        return arrival
