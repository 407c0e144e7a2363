"""A replica's caches below the GPU's. Each call goes down the list."""

cimport cython
from libc.stdint cimport INT32_MAX, int32_t, int64_t

from kvsim.cache._checkpoints cimport Path
from kvsim.serving.workload._traffic cimport MOST_TIERS, blocks_in


@cython.final
cdef class TierCache:
    def __init__(self, tier, int32_t number, Cache cache, TierCache below, StepCosts costs, int32_t block_size):
        """`number` is its place in a job's arrays."""
        if number >= MOST_TIERS:
            raise ValueError("a job has no room for another tier: raise MOST_TIERS")
        self.number, self.cache, self.below, self.costs, self.block_size = number, cache, below, costs, block_size
        self.side = <Checkpoints>cache.side_blocks
        self.beside_steps = tier.kind.shared
        self.token_ps, self.skipped_if_slower = tier.token_ps, tier.kind.skipped_if_slower

    cdef int load(self, int64_t now, Job* job, Prefix* found) except -1:
        """Supply what it has past that which has been found."""
        cdef int64_t size = self.block_size, before = found.resumed
        cdef int32_t reach = self.cache.match(now, job.chain, -1), usable = blocks_in(job.known - 1, size), side = 0
        if self.side is not None:
            found.fork = max(found.fork, min(reach, usable))
            reach = self.side.deepest(Path(job.chain, 0), min(reach, usable))
            side = self.side.slots * min(self.side.width, reach)
        cdef int32_t blocks = max(reach - found.present, 0), loaded = 0
        if reach > before and not (self.skipped_if_slower and (reach - before) * self.costs.computing_ps(
                size * (reach - before), size * before) < <double>self.token_ps * (blocks + side)):
            found.present, found.resumed, loaded = found.present + blocks, reach, blocks
            if job.scheduled < 0:
                job.tier_hit_tokens[self.number] = size * (min(reach, usable) - min(before, usable))
        if self.below is not None:
            self.below.load(now, job, found)
        # Only the checkpoint at which it resumes is loaded.
        loaded += side if found.resumed == reach > before else 0
        # A request that must wait for one load takes its others meanwhile.
        if self.beside_steps or found.wait_us:
            found.wait_us += self.token_ps * size * loaded // 1000000
        else:
            self.loaded += loaded
        return 0

    cdef int64_t loading_us(self) noexcept:
        """What the loads since the last call add to a step."""
        cdef int64_t time = self.token_ps * self.block_size * self.loaded // 1000000
        self.loaded = 0
        return time if self.below is None else time + self.below.loading_us()

    cdef int store(self, int64_t now, Job* job, Arrival arrival, const vector[int32_t]& checkpoints) except -1:
        """As much of its chain as fits beside the pins of others, and then of its checkpoints, the deepest first."""
        cdef int32_t room = min(self.cache.available() + self.cache.pinned_prefix(job.chain), INT32_MAX)
        cdef int32_t kept = min(job.chain.length, room), first = checkpoints.size(), position, needed
        cdef Path path = Path(job.chain, 0)
        if self.side is not None:
            self.side.begin(self.cache.arrived, path, 0, 0)
            while first:
                needed = self.side.unpinned_in(path, checkpoints[first - 1]) if checkpoints[first - 1] <= kept else 0
                if kept + needed > room:
                    break
                room, first = room - needed, first - 1
            for position in range(first, <int32_t>checkpoints.size()):
                if checkpoints[position] <= kept:
                    self.side.pin_checkpoint(self.cache.arrived, checkpoints[position])
        job.tier_ticket[self.number] = self.cache.admit(now, job.chain, -1, arrival, kept, kept, kept)
        return 0 if self.below is None else self.below.store(now, job, arrival, checkpoints)

    cdef int release(self, int64_t now, Job* job, Outcome outcome) except -1:
        self.cache.release(now, job.tier_ticket[self.number], outcome)
        return 0 if self.below is None else self.below.release(now, job, outcome)
