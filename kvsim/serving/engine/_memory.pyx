"""What a scheduler asks of the caches, in requests and tokens: the part of vLLM's `KVCacheManager`."""

from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._records cimport Holding
from kvsim.serving.engine._tiers cimport Prefix


cdef class KvMemory:
    def __init__(self, Traffic traffic, Cache cache, TierCache tiers, int32_t block_size, engine):
        self.traffic, self.cache, self.tiers, self.passing = traffic, cache, tiers, -1
        self.block_size, self.drafts, self.caches_late = block_size, engine.drafts, engine.caches_late
        self.may_lag = not (self.drafts or self.caches_late or cache.overridden or cache.sides)

    cdef bint has_room_to_start(self, Job* job, int64_t spare) except -1:
        """For all that it knows, less the blocks that others pin, with that many slots to spare."""
        cdef int64_t short_by = self.reach(job.known) + spare - self.cache.available()
        return short_by <= 0 or short_by <= self.cache.pinned_prefix(job.chain)

    cdef int64_t start(self, Job* job, int64_t budget) except -1:
        """Pin its match, load what the tiers have, and set `computed` and `wait_us`.

        Returns the tokens that it has slots for, which is none if it must wait.
        """
        cdef int64_t now = self.traffic.now, size = self.block_size, tokens
        cdef int32_t matched = self.cache.match(now, job.chain, job.ticket), blocks
        cdef Prefix found = Prefix(matched, matched, 0, 0)
        if self.tiers is not None:
            self.tiers.load(now, job, &found)
        # The last token is always computed, since sampling needs its logits.
        job.computed, self.wait_us = size * min(found.present, blocks_in(job.known - 1, size)), found.wait_us
        tokens = 0 if found.wait_us else min(job.known - job.computed, budget)
        blocks = max(found.present, self.filled(job, job.computed + tokens))
        job.ticket = self.cache.admit(now, job.chain, job.ticket, self.arrival_of(job), blocks_for(job.known, size),
                                      blocks, max(blocks, self.reach(job.computed + tokens)))
        return tokens

    cdef int64_t receive(self, Job* job) except -1:
        """Take the slots for a prompt that another replica has computed. Returns the tokens that must be sent."""
        cdef int32_t matched = self.cache.match(self.traffic.now, job.chain, -1)
        job.ticket = self.cache.admit(self.traffic.now, job.chain, -1, self.arrival_of(job),
                                      blocks_for(job.known, self.block_size), matched, self.reach(job.known))
        job.computed = job.known - 1
        return job.known - <int64_t>self.block_size * matched

    cdef int64_t chunk(self, Job* job, int64_t tokens) noexcept:
        """As many of these tokens of a prefill as the cache could hold with nothing else in it."""
        return tokens

    cdef bint allocate(self, Job* job, int64_t computed, int64_t tokens) except -1:
        """Take the slots for more tokens, unless too few are available."""
        cdef Holding* held = &self.cache.holdings[job.ticket]
        cdef int32_t slots = max(self.reach(computed + tokens), held.slots)
        if slots > held.slots and slots - held.slots > self.cache.available():
            return False
        self.cache.extend(self.traffic.now, job.ticket, max(self.filled(job, computed + tokens), held.blocks), slots)
        return True

    cdef int store(self, Job* job) except -1:
        """Copy a prompt that has been computed to the tiers."""
        job.stored = self.tiers is not None
        return self.tiers.store(self.traffic.now, job, self.arrival_of(job), vector[int32_t]()) if job.stored else 0

    cdef int catch_up(self, Job* job, int64_t computed) except -1:
        """Cache the blocks that it has filled."""
        cdef Holding* held = &self.cache.holdings[job.ticket]
        cdef int32_t blocks = blocks_in(computed, self.block_size)
        return self.cache.extend(self.traffic.now, job.ticket, blocks, held.slots) if blocks > held.blocks else 0

    cdef int finish(self, Job* job) except -1:
        cdef Outcome outcome
        if self.caches_late or self.may_lag:
            self.catch_up(job, <int64_t>job.prompt + job.output - 1)
        if self.cache.requests:
            outcome = self.traffic.facts.outcome(job.row)
        return self.release(job, outcome)

    cdef int release(self, Job* job, Outcome outcome) except -1:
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
