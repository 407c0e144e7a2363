"""vLLM's scheduler: running requests go first, in the order of their admission, and waiting ones get what is left."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport reverse
from libcpp.vector cimport vector

from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Job, final_num_tokens


@cython.final
cdef class VllmScheduler(Scheduler):
    # With draft tokens, the token budget may not cover every decode. The requests that were admitted last are then
    # *deferred*: they leave the decode batch for one step. The first of them gets what is left of the token budget.
    cdef vector[int32_t] deferred
    cdef int64_t num_leftover_tokens

    cdef int schedule(self) except -1:
        self.schedule_running()
        if not self.has_preempted:
            self.schedule_waiting()
        return 0

    cdef int schedule_running(self) except -1:
        """Schedule the decodes, and then the unfinished prefill. While slots are short, preempt the last admitted."""
        cdef int32_t job_id
        cdef Job* job
        if self.decode_batch.num_step_tokens() > self.token_budget:
            self.defer_decodes()

        # Most decodes have room in their last block, and need no visit.
        while (job_id := self.decode_batch.pop_needing_slots()) >= 0:
            job = self.job(job_id)
            while job.running and not self.allocate_decode_slots(job):
                self.preempt(self.last_running, to_front=True)
            if job.running:
                self.decode_batch.add_next_event(job_id)
        self.batch = self.decode_batch.as_batch()
        if not self.deferred.empty():
            self.schedule_leftover_tokens()

        # An unfinished prefill used up the token budget when it was admitted, so it is the last admitted.
        if self.prefilling >= 0 and self.token_budget_left() > 0 and not self.continue_prefill():
            self.preempt(self.prefilling, to_front=True)
        return 0

    cdef int schedule_waiting(self) except -1:
        """Admit waiting requests until one does not fit. No request overtakes that one."""
        cdef int32_t job_id
        if not self.landed.empty() and not self.resume_landed():
            return 0
        while (job_id := self.next_waiting()) >= 0:
            if not self.memory.can_admit(self.job(job_id), num_reserved_slots=0):
                break
            self.admit(job_id)
        return 0

    # The rest is only for speculative decoding.

    cdef int defer_decodes(self) except -1:
        """Take the last admitted out of the decode batch, until the token budget covers the others."""
        cdef int32_t job_id = self.last_running
        while self.decode_batch.num_step_tokens() > self.token_budget:
            if self.job(job_id).decoding:
                self.decode_batch.remove(job_id)
                self.deferred.push_back(job_id)
            job_id = self.job(job_id).previous_running
        reverse(self.deferred.begin(), self.deferred.end())
        self.is_repeatable = False
        return 0

    cdef int schedule_leftover_tokens(self) except -1:
        """Give what is left of the token budget to the first deferred request."""
        cdef Job* job = self.job(self.deferred[0])
        self.num_leftover_tokens = self.token_budget_left()
        if self.num_leftover_tokens:
            while job.running and not self.memory.allocate_slots(
                    job, job.num_computed_tokens, self.num_leftover_tokens):
                self.preempt(self.last_running, to_front=True)
            if job.running:
                self.costs.add_decode(&self.batch, self.num_leftover_tokens, job.num_computed_tokens)
        # Forget those that this step has preempted.
        while not self.deferred.empty() and not self.job(self.deferred.back()).running:
            self.deferred.pop_back()
        return 0

    cdef int end_deferred_decodes(self) except -1:
        """Count the first deferred request's accepted tokens, and put them all back into the decode batch."""
        cdef int32_t job_id
        cdef int64_t num_accepted_tokens
        cdef Job* job
        for job_id in self.deferred:
            job = self.job(job_id)
            if job_id == self.deferred[0] and self.num_leftover_tokens:
                job.num_decode_steps += 1
                num_accepted_tokens = self.decode_batch.drafts.tokens_in_step(job.num_decode_steps)
                job.num_computed_tokens += min(num_accepted_tokens, self.num_leftover_tokens)
            if job.num_computed_tokens + 1 >= final_num_tokens(job):
                self.finish(job_id)
            else:
                self.decode_batch.add(job_id)
        self.deferred.clear()
        return 0
