"""The decode batch. `_decoders.pxd` explains it."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from kvsim.serving.engine._memory cimport KvMemory


cdef inline int64_t step_reaching(DecodeBatch self, const Job* job, int64_t computed) noexcept:
    """The first at whose start it has computed that many tokens."""
    if self.drafts is None:
        return computed - job.computed
    return self.drafts.steps_to_gain(computed - job.computed) - job.decode_steps


cdef inline int touch(DecodeBatch self, int32_t number, int64_t step) except -1:
    cdef Job* job = &self.traffic.jobs[number]
    job.due = min(2 * step, 2 * step_reaching(self, job, <int64_t>job.prompt + job.output - 1) - 1)
    self.due.push(Due(-job.due, -(<int64_t>job.ticket << 32 | number)))
    return 0


cdef inline int64_t next_change(DecodeBatch self, int64_t computed) noexcept:
    """The first count of tokens, from this one on, at which a request's slots may change."""
    cdef int32_t filled = <uint32_t>computed % self.block_size, wait = self.block_size, at
    for at in self.touched_at:
        wait = min(wait, at - filled + (<int32_t>self.block_size if at < filled else 0))
    return computed + wait


cdef inline void count_within(DecodeBatch self, Job* job, bint within_span) noexcept:
    if within_span != job.within_span:
        self.within += within_span - job.within_span
        self.within_computed += (within_span - job.within_span) * self.computed_by(job)
        job.within_span = within_span
        if self.drafts is not None:
            self.drafts.within_span[job.place], self.drafts.ahead = within_span, -1


@cython.final
cdef class DecodeBatch:
    def __init__(self, KvMemory memory, StepCosts costs, acceptance_length):
        cdef int32_t size = memory.block_size, drafts = memory.drafts
        self.traffic, self.costs, self.block_size, self.width = memory.traffic, costs, size, 1 + drafts
        self.drafts = Drafts(acceptance_length) if drafts else None
        needs_a_slot = (size - 2 * drafts % size) % size
        # Where it can wait for the next slot, filling a block costs no touch of its own.
        fills = 0 if drafts or memory.may_lag else size - 1
        self.touched_at = [needs_a_slot, fills, needs_a_slot if memory.passing < 0 else memory.passing]
        self.touches_first_step = drafts or memory.passing >= 0 or costs.span

    cdef int add(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        cdef int64_t computed = job.computed
        self.size, self.computed, job.decoding = self.size + 1, self.computed + computed, True
        if self.drafts is None:
            job.computed -= self.steps
        else:
            self.drafts.add(self.traffic.jobs.data(), number)
            job.computed -= self.drafts.gained(job.decode_steps)
            job.decode_steps -= self.steps
        if self.touches_first_step:
            return touch(self, number, self.steps)
        return touch(self, number, step_reaching(self, job, next_change(self, computed)))

    cdef void remove(self, Job* job) noexcept:
        count_within(self, job, False)
        job.computed = self.computed_by(job)
        self.size, self.computed, job.decoding = self.size - 1, self.computed - job.computed, False
        job.known = min(job.computed + 1, <int64_t>job.prompt + job.output)
        if self.drafts is not None:
            self.drafts.remove(self.traffic.jobs.data(), job)
            job.decode_steps += self.steps

    cdef int plan(self, int32_t number) except -1:
        """Note when a request that has its slots for the coming step must next be touched."""
        cdef Job* job = &self.traffic.jobs[number]
        cdef int64_t computed = self.computed_by(job), change = next_change(self, computed + 1)
        count_within(self, job, computed + self.width < self.costs.span)
        if job.within_span:
            change = min(change, self.costs.span - self.width)
        return touch(self, number, step_reaching(self, job, change))

    cdef int advance(self, int64_t steps) except -1:
        self.steps += steps
        if self.drafts is None:
            self.computed += self.size * steps
            self.within_computed += self.within * steps
        else:
            self.drafts.advance(steps)
            self.computed += self.drafts.gain
            self.within_computed += self.drafts.gain_within
        return 0

    cdef int64_t growth_ps(self, int64_t steps) except -1:
        """How much longer than the coming step is the one that many steps later."""
        if self.drafts is None:
            return steps * (self.costs.kv_read * self.size + self.costs.span_read * self.within)
        self.drafts.look_ahead(steps)
        return self.costs.kv_read * self.drafts.gain + self.costs.span_read * self.drafts.gain_within
