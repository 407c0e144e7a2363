"""Times one replica's steps. Its scheduler says what is in them."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.serving.engine._costs cimport Batch
from kvsim.serving.workload._traffic cimport NEVER


@cython.final
cdef class Replica:
    def __init__(self, int32_t number, Scheduler scheduler):
        self.number, self.scheduler, self.wake = number, scheduler, NEVER

    cdef int enqueue(self, int32_t job, int64_t now) except -1:
        """Afterwards, `wake` is the next moment at which it could be admitted, if that is sooner."""
        cdef bint may_start = self.scheduler.enqueue(job)
        if not self.stretch:
            self.wake = now
        elif may_start and self.stretch > 1:
            self.stretch = self.scheduler.decoders.stretch(self.stretch, self.began, now, &self.wake)
        return 0

    cdef int start(self, int64_t now) except -1:
        """Begin the next step, and set `wake` to its end, or to that of its stretch."""
        cdef Batch batch, decodes
        cdef int64_t computing, loading = 0
        self.scheduler.preempted, self.scheduler.ask_again, self.began = False, NEVER, now
        self.scheduler.schedule(&batch)
        if not batch.requests:
            self.stretch, self.wake = 0, self.scheduler.ask_again
        elif batch.requests == self.scheduler.decoders.size and not self.scheduler.preempted:
            self.stretch = self.scheduler.decoders.stretch(
                self.scheduler.decoders.quiet_steps(), now, self.scheduler.ask_again, &self.wake)
        else:
            computing, decodes = self.scheduler.costs.picoseconds(&batch) // 1000000, self.scheduler.decoders.batch()
            if self.scheduler.memory.tiers is not None:
                loading = self.scheduler.memory.tiers.loading_us()
            self.stretch, self.wake = 1, now + computing + loading
            self.loading_us += loading
            self.prefill_us += computing
            self.prefill_us -= self.scheduler.costs.picoseconds(&decodes) // 1000000 if decodes.requests else 0
        return 0

    cdef int end(self) except -1:
        cdef int64_t steps = self.stretch
        self.steps += steps
        self.busy_us += self.wake - self.began if steps else 0
        self.stretch, self.wake = 0, NEVER
        return self.scheduler.end_steps(steps)

    cdef int64_t steps_ended(self, int64_t now) noexcept:
        cdef int64_t end
        if self.stretch <= 1:
            return self.steps
        return self.steps + self.scheduler.decoders.stretch(self.stretch, self.began, now + 1, &end) - 1
