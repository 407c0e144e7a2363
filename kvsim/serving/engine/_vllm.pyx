"""vLLM's scheduler: running requests first, in the order of their admission, and then the queue."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport reverse
from libcpp.vector cimport vector

from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class VllmScheduler(Scheduler):
    # With drafts, the budget may not cover every decode. The latest admitted then leave the batch for a step, and
    # the first of them gets what is left.
    cdef vector[int32_t] aside
    cdef int64_t leftover

    cdef int schedule(self) except -1:
        cdef int32_t number
        cdef Job* job
        if self.decoders.size * self.decoders.width > self.budget:
            self.set_aside()
        while (number := self.decoders.next_to_grow()) >= 0:
            job = &self.traffic.jobs[number]
            while job.running and not self.allocate_decode(job):
                self.preempt(self.last_admitted, True)
            if job.running:
                self.decoders.plan(number)
        self.batch = self.decoders.batch()
        if not self.aside.empty():
            self.give_leftover()

        # A request is admitted only while budget is left, so an unfinished prefill is the last admitted.
        if self.prefilling >= 0 and self.batch.tokens < self.budget and not self.continue_prefill():
            self.preempt(self.prefilling, True)

        if self.preempted or (not self.landed.empty() and not self.resume_landed()):
            return 0
        # Nobody overtakes a request that does not fit.
        while (not self.waiting.empty() and (number := self.next_waiting()) >= 0
               and self.memory.has_room_to_start(&self.traffic.jobs[number], 0)):
            self.admit(number)
        return 0

    cdef int set_aside(self) except -1:
        cdef int32_t number = self.last_admitted
        while self.decoders.size * self.decoders.width > self.budget:
            if self.traffic.jobs[number].decoding:
                self.decoders.remove(&self.traffic.jobs[number])
                self.aside.push_back(number)
            number = self.traffic.jobs[number].before
        reverse(self.aside.begin(), self.aside.end())
        self.steady = False
        return 0

    cdef int give_leftover(self) except -1:
        cdef Job* job = &self.traffic.jobs[self.aside[0]]
        self.leftover = self.budget - self.batch.tokens
        while self.leftover and job.running and not self.memory.allocate(job, job.computed, self.leftover):
            self.preempt(self.last_admitted, True)
        if self.leftover and job.running:
            self.costs.add_decode(&self.batch, self.leftover, job.computed)
        while not self.aside.empty() and not self.traffic.jobs[self.aside.back()].running:
            self.aside.pop_back()
        return 0

    cdef int end_decodes(self) except -1:
        cdef int32_t number
        cdef int64_t gain
        cdef Job* job
        for number in self.aside:
            job = &self.traffic.jobs[number]
            if number == self.aside[0] and self.leftover:
                gain = self.decoders.drafts.gained(job.decode_steps + 1) - self.decoders.drafts.gained(job.decode_steps)
                job.computed, job.decode_steps = job.computed + min(gain, self.leftover), job.decode_steps + 1
            if job.computed + 1 >= <int64_t>job.prompt + job.output:
                self.finish(number)
            else:
                self.decoders.add(number)
        self.aside.clear()
        return 0
