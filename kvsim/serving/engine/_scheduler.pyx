"""A request's moves: queued, admitted, given tokens, preempted, finished. `_scheduler.pxd` explains the state."""

from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport find

from kvsim.serving.workload._traffic cimport NEVER, blocks_in


cdef class Listener:
    cdef int32_t choose(self, bint idle) except -2:
        """The waiting job to try next, or -1 for none."""
        raise NotImplementedError

    cdef int queued(self, int32_t job) except -1:
        raise NotImplementedError

    cdef int started(self, int32_t job) except -1:
        raise NotImplementedError

    cdef int answering(self, int32_t job) except -1:
        raise NotImplementedError

    cdef int finished(self, int32_t job) except -1:
        raise NotImplementedError


cdef class Scheduler:
    def __init__(self, setup, KvMemory memory, StepCosts costs):
        self.traffic, self.memory, self.costs = memory.traffic, memory, costs
        self.decoders = DecodeBatch(memory.traffic, costs, memory.block_size, memory.passing)
        self.budget = min(setup.max_num_batched_tokens, 2**31 - 1)
        self.most_running = min(setup.max_num_seqs, 2**31 - 1)
        self.last_admitted = self.prefilling = -1

    cdef bint enqueue(self, int32_t number) except -1:
        """Returns whether it could be admitted next, with no other request moving first."""
        self.waiting.push_back(number)
        if self.listener is not None:
            self.listener.queued(number)
        return self.waiting.size() == 1 or (self.listener is not None and self.listener.chooses)

    cdef int schedule(self, Batch* batch) except -1:
        """Give out the tokens of the next step."""
        raise NotImplementedError

    cdef int32_t next_waiting(self) except -2:
        """The request to try next, or -1 where the admission rule starts nobody."""
        cdef int32_t number = self.waiting.front()
        if self.listener is None or not self.listener.chooses or self.traffic.jobs[number].preemptions:
            return number
        self.listener.ask_again = NEVER
        number = self.listener.choose(not self.running)
        self.ask_again = self.listener.ask_again
        if self.running:
            # What expires changes the matches that a rule may go by.
            self.ask_again = min(self.ask_again, self.memory.cache.next_expiry())
        return number

    cdef int admit(self, int32_t number, Batch* batch) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        cdef int64_t tokens = self.memory.start(job, self.budget - batch.tokens)
        cdef bint is_first = job.scheduled < 0
        if number == self.waiting.front():
            self.waiting.pop_front()
        else:
            self.waiting.erase(find(self.waiting.begin(), self.waiting.end(), number))
        job.running, job.before, job.after = True, self.last_admitted, -1
        if self.last_admitted >= 0:
            self.traffic.jobs[self.last_admitted].after = number
        self.last_admitted, self.running = number, self.running + 1
        if is_first:
            job.scheduled, job.hit_tokens = self.traffic.now, job.computed
        self.count_to_compute(job)
        self.give(number, tokens, batch)
        return self.listener.started(number) if is_first and self.listener is not None else 0

    cdef int give(self, int32_t number, int64_t tokens, Batch* batch) except -1:
        """Tokens of a prefill, for which it has the slots."""
        cdef Job* job = &self.traffic.jobs[number]
        self.costs.give(batch, tokens, job.computed)
        job.computed += tokens
        self.prefilling = number if job.computed < job.known else -1
        if job.computed == job.known:
            self.sampling.push_back(number)
        return 0

    cdef int preempt(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        if number == self.prefilling:
            self.prefilling = -1
        else:
            self.decoders.remove(job)
            job.known = job.computed + 1
        job.preemptions += 1
        self.preempted = True
        self.waiting.push_front(number)
        return self.release(job, True)

    cdef int end_steps(self, int64_t steps) except -1:
        cdef int32_t number
        self.decoders.steps += steps
        while (number := self.decoders.next_finished()) >= 0:
            self.decoders.remove(&self.traffic.jobs[number])
            self.finish(number)
        for number in self.sampling:
            self.sample(number)
        self.sampling.clear()
        if self.prefilling >= 0:
            self.count_to_compute(&self.traffic.jobs[self.prefilling])
        return 0

    cdef int sample(self, int32_t number) except -1:
        """The first token since its admission."""
        cdef Job* job = &self.traffic.jobs[number]
        if job.first_token < 0:
            job.first_token = self.traffic.now
            if self.listener is not None:
                self.listener.answering(number)
        self.count_to_compute(job)
        self.memory.store(job)
        return self.finish(number) if job.known + 1 == <int64_t>job.prompt + job.output else self.decoders.add(number)

    cdef int finish(self, int32_t number) except -1:
        self.traffic.jobs[number].finish = self.traffic.now
        self.release(&self.traffic.jobs[number], False)
        if self.listener is not None:
            self.listener.finished(number)
        return self.traffic.leave(number)

    cdef int release(self, Job* job, bint preempted) except -1:
        self.memory.release(job, preempted)
        job.running, self.running = False, self.running - 1
        if job.before >= 0:
            self.traffic.jobs[job.before].after = job.after
        if job.after >= 0:
            self.traffic.jobs[job.after].before = job.before
        else:
            self.last_admitted = job.before
        return 0

    cdef void count_to_compute(self, Job* job) noexcept:
        if self.listener is not None:
            self.to_compute -= job.to_compute
            job.to_compute = max(job.chain.length - blocks_in(job.computed, self.memory.block_size), 0)
            self.to_compute += job.to_compute
