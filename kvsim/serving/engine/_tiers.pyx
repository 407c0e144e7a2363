"""A replica's caches below the GPU's. Each call goes down the list."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.serving.workload._traffic cimport MOST_TIERS, blocks_in


@cython.final
cdef class TierCache:
    def __init__(self, tier, int32_t number, Cache cache, TierCache below, StepCosts costs, int32_t block_size):
        """`number` is its place in a job's arrays."""
        if number >= MOST_TIERS:
            raise ValueError("a job has no room for another tier: raise MOST_TIERS")
        self.number, self.cache, self.below, self.costs, self.block_size = number, cache, below, costs, block_size
        self.token_ps, self.skipped_if_slower = tier.token_ps, tier.kind.skipped_if_slower

    cdef int32_t load(self, int64_t now, Job* job, int32_t present) except -1:
        """Supply the blocks past those that are `present`. Returns how many there are then."""
        cdef int64_t size = self.block_size
        cdef int32_t found = max(self.cache.match(now, job.chain, -1), present), usable = blocks_in(job.known - 1, size)
        if self.skipped_if_slower and self.costs.computing_ps(size * (found - present), size * present) < self.token_ps:
            found = present
        self.loaded += found - present
        if job.scheduled < 0:
            job.tier_hit_tokens[self.number] = size * (min(found, usable) - min(present, usable))
        return found if self.below is None else self.below.load(now, job, found)

    cdef int64_t loading_us(self) noexcept:
        """What the loads since the last call add to a step."""
        cdef int64_t time = self.token_ps * self.block_size * self.loaded // 1000000
        self.loaded = 0
        return time if self.below is None else time + self.below.loading_us()

    cdef int store(self, int64_t now, Job* job, Arrival arrival) except -1:
        """As much of its chain as fits beside the pins of others."""
        cdef int32_t kept = min(job.chain.length, self.cache.available() + self.cache.pinned_prefix(job.chain))
        job.tier_ticket[self.number] = self.cache.admit(now, job.chain, -1, arrival, kept, kept, kept)
        return 0 if self.below is None else self.below.store(now, job, arrival)

    cdef int release(self, int64_t now, Job* job, Outcome outcome) except -1:
        self.cache.release(now, job.tier_ticket[self.number], outcome)
        return 0 if self.below is None else self.below.release(now, job, outcome)
