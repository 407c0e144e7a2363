# The requests that decode. Each gets the same number of tokens in every step, whatever the scheduler.
#
# They are kept as sums, and a request is touched only when its slots change or it finishes. Steps in which none is
# touched are a *stretch*, and pass in one go. While a job is here, its `computed` and `decode_steps` are as they
# would have been at step 0.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from kvsim.serving.engine._costs cimport Batch, StepCosts
from kvsim.serving.engine._drafts cimport Drafts
from kvsim.serving.workload._traffic cimport NEVER, Agenda, Due, Job, Traffic


@cython.final
cdef class DecodeBatch:
    cdef Traffic traffic
    cdef StepCosts costs
    cdef Drafts drafts                       # None without speculation
    cdef int32_t width                       # the tokens that each is given
    cdef uint32_t block_size
    cdef int32_t[3] touched_at               # the tokens in a request's last block at which its slots may change
    cdef bint touches_first_step
    cdef int64_t steps, size, computed
    cdef int64_t within, within_computed     # the same sums, of those within the span of the step costs
    cdef Agenda due                          # by step and then by admission: twice the step, plus 1 for a finish

    cdef int add(self, int32_t number) except -1
    cdef void remove(self, Job* job) noexcept
    cdef int plan(self, int32_t number) except -1
    cdef int advance(self, int64_t steps) except -1
    cdef int64_t growth_ps(self, int64_t steps) except -1

    cdef inline Batch batch(self) noexcept:
        cdef int64_t spanned = self.within_computed + self.within * self.width
        return Batch(self.size, self.size * self.width, 0, self.computed + self.size * self.width,
                     spanned + (self.size - self.within) * self.costs.span, 0)

    cdef inline int64_t computed_by(self, const Job* job) noexcept:
        return job.computed + (self.steps if self.drafts is None else self.drafts.gained(job.decode_steps + self.steps))

    cdef inline int64_t next_due(self) noexcept:
        cdef Job* job
        while not self.due.empty():
            # A request that is taken out leaves its entry behind.
            job = &self.traffic.jobs[-self.due.top().second & 0x7FFFFFFF]
            if job.decoding and job.due == -self.due.top().first and job.ticket == -self.due.top().second >> 32:
                return job.due
            self.due.pop()
        return NEVER

    cdef inline int32_t pop(self) noexcept:
        cdef int32_t number = -self.due.top().second & 0x7FFFFFFF
        self.due.pop()
        self.traffic.jobs[number].due = -1
        return number

    cdef inline int32_t next_to_grow(self) noexcept:
        """The earliest admitted whose slots may change in the coming step, or -1. `plan` it again afterwards."""
        return self.pop() if self.next_due() == 2 * self.steps else -1

    cdef inline int32_t next_finished(self) noexcept:
        """The earliest admitted that has had its last token, or -1."""
        return self.pop() if self.next_due() < 2 * self.steps else -1

    cdef inline int64_t quiet_steps(self) noexcept:
        """How many steps can pass before a request must be touched."""
        return (self.next_due() + 1) // 2 - self.steps
