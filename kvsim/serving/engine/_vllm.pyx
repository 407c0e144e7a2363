"""vLLM's scheduler: running requests first, in the order of their admission, and then the queue."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.serving.engine._costs cimport Batch
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class VllmScheduler(Scheduler):
    cdef int schedule(self, Batch* batch) except -1:
        cdef int32_t number
        cdef int64_t tokens
        cdef Job* job
        while (number := self.decoders.next_to_grow()) >= 0:
            job = &self.traffic.jobs[number]
            if self.allocate_or_preempt(job, job.computed + self.decoders.steps, 1):
                self.decoders.plan(number, self.decoders.steps + 1)
        batch[0] = self.decoders.batch()

        # A request is admitted only while budget is left, so an unfinished prefill is the last admitted.
        if (number := self.prefilling) >= 0:
            job = &self.traffic.jobs[number]
            tokens = self.memory.chunk(job, min(job.known - job.computed, self.budget - batch.tokens))
            if self.allocate_or_preempt(job, job.computed, tokens):
                self.give(number, tokens, batch)

        while (not self.preempted and not self.waiting.empty() and batch.tokens < self.budget
               and self.running < self.most_running and self.prefilling < 0):
            number = self.next_waiting()
            # Nobody overtakes a request that does not fit.
            if number < 0 or not self.memory.has_room_to_start(&self.traffic.jobs[number]):
                break
            self.admit(number, batch)
        return 0

    cdef inline bint allocate_or_preempt(self, Job* job, int64_t computed, int64_t tokens) except -1:
        """Preempts the last admitted until there is room. Returns False if that came to the job itself."""
        while job.running and not self.memory.allocate(job, computed, tokens):
            self.preempt(self.last_admitted)
        return job.running
