# The requests that decode. Each gets one token in every step, whatever the scheduler.
#
# They are kept as two sums, and a request is touched only when it needs a slot, fills a block or finishes. Steps in
# which none does are a *stretch*, and pass in one go. While a job is here, its `computed` is less the count of steps.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from kvsim.serving.engine._costs cimport Batch, StepCosts
from kvsim.serving.workload._traffic cimport NEVER, Agenda, Due, Job, Traffic


@cython.final
cdef class DecodeBatch:
    cdef Traffic traffic
    cdef StepCosts costs
    cdef uint32_t block_size
    cdef int32_t passing
    cdef int64_t steps, size, computed
    cdef int64_t within, within_computed     # the same sums, of those within the span of the step costs
    cdef Agenda due     # by step and then by admission: twice the step, plus 1 for a finish

    cdef int64_t stretch(self, int64_t most, int64_t start, int64_t until, int64_t* end) noexcept

    cdef inline Batch batch(self) noexcept:
        return Batch(self.size, self.size, self.computed + self.size * (self.steps + 1),
                     self.within_computed + self.within * (self.steps + 1)
                     + (self.size - self.within) * self.costs.span, 0)

    cdef inline int add(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        job.computed -= self.steps
        self.size, self.computed = self.size + 1, self.computed + job.computed
        self.count_within(job, job.computed + self.steps < self.costs.span)
        # The side blocks of its last chunk go with its first step.
        return self.plan(number, self.steps) if self.passing < 0 else self.touch(number, self.steps)

    cdef inline void remove(self, Job* job) noexcept:
        self.count_within(job, False)
        self.size, self.computed = self.size - 1, self.computed - job.computed
        job.computed += self.steps

    cdef inline void count_within(self, Job* job, bint within_span) noexcept:
        if within_span != job.within_span:
            self.within += within_span - job.within_span
            self.within_computed += (within_span - job.within_span) * job.computed
            job.within_span = within_span

    cdef inline int plan(self, int32_t number, int64_t step) except -1:
        """Note when a request must next be touched, from the start of `step` on."""
        cdef Job* job = &self.traffic.jobs[number]
        cdef int64_t filled = <uint32_t>(job.computed + step) % self.block_size
        cdef int64_t wait = self.block_size - 1 - filled if filled else 0
        if self.passing >= filled:
            wait = min(wait, self.passing - filled)
        if job.within_span:
            self.count_within(job, job.computed + self.steps + 1 < self.costs.span)
            wait = min(wait, self.costs.span - 1 - job.computed - step) if job.within_span else wait
        return self.touch(number, step + wait)

    cdef inline int touch(self, int32_t number, int64_t step) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        cdef int64_t ends = <int64_t>job.prompt + job.output - 2 - job.computed
        self.due.push(Due(-min(2 * step, 2 * ends + 1), -(<int64_t>job.ticket << 32 | number)))
        return 0

    cdef inline int64_t next_due(self) noexcept:
        cdef Job* job
        while not self.due.empty():
            # A preempted request leaves its entry behind.
            job = &self.traffic.jobs[-self.due.top().second & 0x7FFFFFFF]
            if job.running and job.ticket == -self.due.top().second >> 32:
                return -self.due.top().first
            self.due.pop()
        return NEVER

    cdef inline int32_t pop(self) noexcept:
        cdef int32_t number = -self.due.top().second & 0x7FFFFFFF
        self.due.pop()
        return number

    cdef inline int32_t next_to_grow(self) noexcept:
        """The earliest admitted whose slots change in the coming step, or -1. `plan` it again afterwards."""
        return self.pop() if self.next_due() == 2 * self.steps else -1

    cdef inline int32_t next_finished(self) noexcept:
        """The earliest admitted that has had its last token, or -1."""
        return self.pop() if self.next_due() < 2 * self.steps else -1

    cdef inline int64_t quiet_steps(self) noexcept:
        """How many steps can pass before a request must be touched."""
        return (self.next_due() + 1) // 2 - self.steps
