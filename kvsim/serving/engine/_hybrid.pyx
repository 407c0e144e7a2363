"""The memory of a model with window or recurrent layers: a request resumes at a checkpoint, and holds side blocks."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Checkpoints, Holder, Path
from kvsim.cache._records cimport Holding
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.engine._tiers cimport Prefix, TierCache
from kvsim.serving.workload._traffic cimport Job, Traffic, blocks_for, blocks_in


@cython.final
cdef class HybridMemory(KvMemory):
    cdef Checkpoints side
    cdef int64_t budget

    def __init__(self, Traffic traffic, Cache cache, TierCache tiers, int32_t block_size, engine):
        super().__init__(traffic, cache, tiers, block_size, engine)
        self.side, self.budget = <Checkpoints?>cache.side_blocks, engine.step_limits[0]
        self.passing = (self.side.window - 1 if self.side.window else 1) % self.block_size

    cdef inline Path path_of(self, Job* job) noexcept:
        return Path(job.chain, job - self.traffic.jobs.data())

    cdef Prefix on_gpu(self, Job* job) except *:
        cdef int32_t matched = self.cache.match(self.traffic.now, job.chain, job.ticket)
        cdef int32_t usable = min(matched, blocks_in(job.known - 1, self.block_size))
        return Prefix(matched, self.side.deepest(self.path_of(job), usable), usable, 0)

    cdef inline int32_t output_end(self, Job* job) noexcept:
        """vLLM also keeps the last state that an answer leaves on a block's boundary."""
        return 0 if self.side.window else blocks_in(<int64_t>job.prompt + job.output - 1, self.block_size)

    cdef inline int32_t passed(self, int64_t computed) noexcept:
        """The deepest side block that it no longer reads."""
        if self.side.window:
            return blocks_in(max(computed - self.side.window + 1, 0), self.block_size)
        return max(blocks_for(computed, self.block_size) - 1, 0)

    cdef int32_t held(self, Job* job, const Holder* holder, int64_t computed, int64_t tokens) noexcept:
        """Side blocks, while it is given these tokens. Each draft leaves a state of its own."""
        cdef int32_t last = self.reach(computed + tokens), position
        cdef int32_t read = blocks_for(computed, self.block_size), count = 1 + (0 < read < last) + self.drafts
        if self.side.window:
            return last - self.passed(computed)
        cdef int32_t filled = self.filled(job, computed + tokens)
        for position in range(read + 1, min(last, filled + 1)):
            count += self.side.keeps(holder, position, filled)
        return count

    cdef int64_t slots_for(self, Job* job, const Holder* holder, int32_t blocks, int64_t computed,
                           int64_t tokens) noexcept:
        """All that it takes while it is given these tokens, if it pins at least `blocks`."""
        return (max(blocks, self.reach(computed + tokens)) + job.copies
                + <int64_t>self.side.slots * self.held(job, holder, computed, tokens))

    cdef bint has_room_to_start(self, Job* job, int64_t spare) except -1:
        """For all that it knows, and for the most side blocks that its prefill will hold."""
        cdef Prefix found = self.on_gpu(job)
        cdef Holder holder
        cdef int64_t computed = <int64_t>self.block_size * found.resumed, most
        cdef int32_t blocks = self.reach(job.known)
        holder.prompt_end, holder.fork = blocks_in(job.prompt - 1, self.block_size), found.fork
        holder.output_end = self.output_end(job)
        most = self.held(job, &holder, computed, job.known - computed)
        if self.side.window:
            # A chunk need not start where a block does.
            most = min(most, self.side.width + self.reach(min(self.budget, job.known)) + 1)
        else:
            # Any chunk but a first one reads a state too.
            most = min(max(most + (not computed and job.known > self.budget), 2 + self.drafts), blocks + self.drafts)
        most = blocks - min(self.cache.pinned_prefix(job.chain), found.resumed) + self.side.slots * most
        # One that has grown since a preemption may not fit in whole chunks. It starts alone, in smaller ones.
        return min(most + spare, self.cache.capacity) <= self.cache.available()

    cdef int64_t start(self, Job* job, int64_t budget) except -1:
        cdef int64_t now = self.traffic.now, tokens, size = self.block_size
        cdef int32_t request = self.cache.arrived, pinned = self.cache.pinned_prefix(job.chain)
        cdef Prefix found = self.on_gpu(job)
        if self.tiers is not None:
            self.tiers.load(now, job, &found)
        cdef Holder* holder = self.side.begin(request, self.path_of(job), blocks_in(job.prompt - 1, size),
                                              found.fork if found.fork > found.resumed else 0)
        holder.output_end = self.output_end(job)
        job.computed, job.copies = size * found.resumed, max(pinned - found.resumed, 0)
        tokens, self.wait_us = 0 if found.wait_us else min(job.known - job.computed, budget), found.wait_us
        while tokens > 1 and (self.slots_for(job, holder, found.present, job.computed, tokens)
                              > self.cache.available() + pinned):
            tokens //= 2
        self.side.pin_checkpoint(request, found.resumed)
        cdef int32_t blocks = max(found.present, self.filled(job, job.computed + tokens))
        job.ticket = self.cache.admit(now, job.chain, job.ticket, self.arrival_of(job), blocks_for(job.known, size),
                                      blocks, self.keep(job, request, job.computed, tokens, blocks))
        return tokens

    cdef int64_t receive(self, Job* job) except -1:
        cdef int64_t now = self.traffic.now, size = self.block_size
        cdef int32_t request = self.cache.arrived, prompt_end = blocks_in(job.prompt - 1, size)
        cdef Prefix found = self.on_gpu(job)
        cdef Holder* holder = self.side.begin(request, self.path_of(job), prompt_end, 0)
        holder.output_end, job.computed, job.copies = self.output_end(job), job.known - 1, 0
        self.side.pin_checkpoint(request, prompt_end)
        self.side.let_go(now, request, self.passed(job.computed))
        cdef int64_t slots = self.slots_for(job, holder, found.present, job.computed, 1)
        job.ticket = self.cache.admit(now, job.chain, -1, self.arrival_of(job), blocks_for(job.known, size),
                                      found.present, slots - self.side.slots * <int64_t>holder.pinned.size())
        cdef int32_t side = self.side.slots * min(self.side.width, prompt_end - found.resumed)
        return job.known + size * (side - found.present)

    cdef int64_t chunk(self, Job* job, int64_t tokens) noexcept:
        cdef Holder* holder = &self.side.holders[job.ticket]
        cdef int32_t blocks = self.cache.holdings[job.ticket].blocks
        while tokens > 1 and self.slots_for(job, holder, blocks, job.computed, tokens) > self.cache.capacity:
            tokens //= 2
        return tokens

    cdef bint allocate(self, Job* job, int64_t computed, int64_t tokens) except -1:
        cdef Holding* holding = &self.cache.holdings[job.ticket]
        cdef Holder* holder = &self.side.holders[job.ticket]
        cdef int32_t blocks = max(self.filled(job, computed + tokens), holding.blocks)
        self.side.let_go(self.traffic.now, job.ticket, self.passed(computed))
        cdef int64_t more = self.slots_for(job, holder, blocks, computed, tokens) - holding.slots
        if more - self.side.slots * <int64_t>holder.pinned.size() > self.cache.available():
            return False
        self.cache.extend(self.traffic.now, job.ticket, blocks, self.keep(job, job.ticket, computed, tokens, blocks))
        return True

    cdef int32_t keep(self, Job* job, int32_t request, int64_t computed, int64_t tokens, int32_t blocks) except -1:
        """Pin the checkpoints that these tokens fill. Returns its slots apart from those, when it pins `blocks`."""
        cdef Holder* holder = &self.side.holders[request]
        cdef int32_t position, filled = self.filled(job, computed + tokens)
        for position in range(blocks_in(computed, self.block_size) + 1, filled + 1):
            if self.side.keeps(holder, position, filled):
                self.side.keep(request, position)
        return self.slots_for(job, holder, blocks, computed, tokens) - self.side.slots * <int64_t>holder.pinned.size()

    cdef int store(self, Job* job) except -1:
        job.stored = self.tiers is not None
        if job.stored:
            self.tiers.store(self.traffic.now, job, self.arrival_of(job), self.side.holders[job.ticket].checkpoints)
        return 0
