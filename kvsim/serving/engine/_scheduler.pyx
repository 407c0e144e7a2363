"""A request's moves: queued, admitted, given tokens, preempted, finished. `_scheduler.pxd` explains the state."""

from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport find

from kvsim.cache._records cimport Outcome
from kvsim.serving.workload._traffic cimport NEVER, Due, blocks_in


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

    cdef void publish_load(self) noexcept:
        pass


cdef class Handover:
    cdef bint may_prefill(self, int32_t job) except -1:
        return True

    cdef int prefilled(self, int32_t job) except -1:
        raise NotImplementedError

    cdef int landed(self, int32_t job) except -1:
        raise NotImplementedError

    cdef int finished(self, int32_t job) except -1:
        raise NotImplementedError


cdef class Scheduler:
    def __init__(self, KvMemory memory, StepCosts costs, engine):
        self.traffic, self.memory, self.costs, self.only_prefills = memory.traffic, memory, costs, engine.only_prefills
        self.decoders = DecodeBatch(memory, costs, engine.setup.acceptance_length)
        self.budget, self.most_running = engine.step_limits
        self.last_admitted = self.prefilling = -1

    def close(self):
        """Let go of what refers back to this scheduler, once the simulation is over."""
        self.listener = None
        self.handover = None

    cdef bint enqueue(self, int32_t number) except -1:
        """Returns whether it could be admitted next, with no other request moving first."""
        self.waiting.push_back(number)
        if self.listener is not None:
            self.listener.queued(number)
        self.publish_load()
        return self.waiting.size() == 1 or (self.listener is not None and self.listener.chooses)

    # A step's start

    cdef int form_step(self) except -1:
        self.steady = self.decodes = True
        while True:
            self.batch, self.preempted, self.ask_again = Batch(0, 0, 0, 0, 0, 0), False, NEVER
            self.schedule()
            # A step that would only have preempted takes no time.
            if self.batch.requests or not self.preempted:
                break
        if not self.parked.empty():
            self.ask_again = min(self.ask_again, -self.parked.top().first)
        self.publish_load()
        return 0

    cdef int schedule(self) except -1:
        """Give out the tokens of the next step, into `batch`."""
        raise NotImplementedError

    cdef bint allocate_decode(self, Job* job) except -1:
        """The slots of a request in the decode batch."""
        job.known = self.decoders.computed_by(job) + 1
        return self.memory.allocate(job, job.known - 1, self.decoders.width)

    cdef bint continue_prefill(self) except -1:
        """Give the unfinished prefill what is left of the budget, unless it lacks the slots."""
        cdef Job* job = &self.traffic.jobs[self.prefilling]
        cdef int64_t tokens = self.memory.chunk(job, min(job.known - job.computed, self.budget - self.batch.tokens))
        if not self.memory.allocate(job, job.computed, tokens):
            return False
        self.give(self.prefilling, tokens)
        return True

    cdef bint resume_landed(self) except -1:
        """Start those whose transfers have landed. Returns whether the queue may follow them."""
        cdef int32_t number
        while not self.landed.empty() and self.prefilling < 0 and self.batch.tokens < self.budget:
            number = self.prefilling = self.landed.front()
            if self.continue_prefill():
                self.join(number)
            elif self.last_admitted >= 0:
                self.prefilling = -1
                return False
            else:
                # Only other parked requests hold what it needs, and they may be waiting for its slots.
                self.join(number)
                self.preempt(number, True)
            self.landed.pop_front()
        return self.landed.empty()

    cdef int32_t next_waiting(self) except -2:
        """The request to try next; or -1 where the step is full, or the admission rule starts nobody."""
        if (self.waiting.empty() or self.preempted or self.prefilling >= 0 or self.batch.tokens >= self.budget
                or self.running >= self.most_running):
            return -1
        cdef int32_t number = self.waiting.front()
        if self.listener is None or not self.listener.chooses or self.traffic.jobs[number].preemptions:
            return number
        self.listener.ask_again = NEVER
        number = self.listener.choose(not self.running and not self.handed_over)
        self.ask_again = self.listener.ask_again
        if self.running:
            # What expires changes the matches that a rule may go by.
            self.ask_again = min(self.ask_again, self.memory.cache.next_expiry())
        return number

    cdef int admit(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        cdef bint is_new = job.scheduled < 0 or job.in_transit
        cdef int64_t now = self.traffic.now, tokens = 0, wait_us
        if job.in_transit:
            wait_us = self.receive(job)
        else:
            tokens = self.memory.start(job, self.budget - self.batch.tokens)
            wait_us = self.memory.wait_us
        if number == self.waiting.front():
            self.waiting.pop_front()
        else:
            self.waiting.erase(find(self.waiting.begin(), self.waiting.end(), number))
        self.running += 1
        if job.scheduled < 0:
            job.scheduled, job.hit_tokens = now, job.computed
        self.count_to_compute(job)
        if tokens:
            self.join(number)
            self.give(number, tokens)
        else:
            self.park(number, self.transfer(now, wait_us))
        return self.listener.started(number) if is_new and self.listener is not None else 0

    cdef int64_t receive(self, Job* job) except -1:
        """Take the slots for a prompt from a prefill worker. Returns the microseconds that sending it takes."""
        cdef int64_t tokens = self.memory.receive(job)
        job.transferred = min(tokens, 2 ** 31 - 1)
        return self.costs.transfer_token * tokens // 1000000

    cdef int64_t transfer(self, int64_t start, int64_t microseconds) noexcept:
        """When one that takes this long ends."""
        self.link_free = max(self.link_free, start) + microseconds
        return self.link_free

    cdef int park(self, int32_t number, int64_t until) except -1:
        self.parked.push(Due(-until, -number))
        return 0

    cdef void join(self, int32_t number) noexcept:
        """The list of those that are given tokens, which is in the order of admission."""
        cdef Job* job = &self.traffic.jobs[number]
        job.running, job.before, job.after = True, self.last_admitted, -1
        if self.last_admitted >= 0:
            self.traffic.jobs[self.last_admitted].after = number
        self.last_admitted = number

    cdef int give(self, int32_t number, int64_t tokens) except -1:
        """Tokens of a prefill, for which it has the slots."""
        cdef Job* job = &self.traffic.jobs[number]
        self.costs.add_prefill(&self.batch, tokens, job.computed)
        job.computed += tokens
        self.prefilling, self.steady = number if job.computed < job.known else -1, False
        if job.computed == job.known:
            self.sampling.push_back(number)
        return 0

    cdef int preempt(self, int32_t number, bint to_the_head) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        if job.decoding:
            self.decoders.remove(job)
            if self.memory.may_lag:
                self.memory.catch_up(job, job.computed)
        if number == self.prefilling:
            self.prefilling = -1
        job.preemptions += 1
        self.preempted, self.steady = True, False
        if to_the_head:
            self.waiting.push_front(number)
        else:
            self.waiting.push_back(number)
        # A policy learns only what it has sampled so far.
        self.memory.release(job, Outcome(job.known - job.prompt, 0, 0, True))
        self.leave(job)
        return 0

    # A step's end

    cdef int end_steps(self, int64_t steps) except -1:
        cdef int32_t number
        if steps and self.decodes:
            self.decoders.advance(steps)
            while (number := self.decoders.next_finished()) >= 0:
                self.decoders.remove(&self.traffic.jobs[number])
                self.finish(number)
        if steps and not self.steady:
            self.end_decodes()
            for number in self.sampling:
                self.sample(number)
            self.sampling.clear()
            if self.prefilling >= 0:
                self.count_to_compute(&self.traffic.jobs[self.prefilling])
        while not self.parked.empty() and -self.parked.top().first <= self.traffic.now:
            number = -self.parked.top().second
            self.parked.pop()
            if self.traffic.jobs[number].in_transit:
                self.handover.landed(number)
            else:
                self.landed.push_back(number)
        self.publish_load()
        return 0

    cdef int end_decodes(self) except -1:
        """Of any requests that `schedule` took out of the decode batch."""
        return 0

    cdef int sample(self, int32_t number) except -1:
        """The first token since its admission."""
        cdef Job* job = &self.traffic.jobs[number]
        if job.first_token < 0:
            job.first_token = -1 if self.only_prefills else self.traffic.now
            if self.listener is not None:
                self.listener.answering(number)
        self.count_to_compute(job)
        self.memory.store(job)
        if self.only_prefills:
            self.leave(job)
            self.handed_over += 1
            return self.handover.prefilled(number)
        return self.finish(number) if job.known + 1 == <int64_t>job.prompt + job.output else self.decoders.add(number)

    cdef int finish(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        job.finish = self.traffic.now
        self.memory.finish(job)
        self.leave(job)
        if self.handover is not None:
            self.handover.finished(number)
        if self.listener is not None:
            self.listener.finished(number)
        return self.traffic.leave(number)

    cdef void leave(self, Job* job) noexcept:
        job.running, self.running, self.departures = False, self.running - 1, self.departures + 1
        if job.before >= 0:
            self.traffic.jobs[job.before].after = job.after
        if job.after >= 0:
            self.traffic.jobs[job.after].before = job.before
        else:
            self.last_admitted = job.before

    cdef void count_to_compute(self, Job* job) noexcept:
        if self.listener is not None:
            self.to_compute -= job.to_compute
            job.to_compute = max(job.chain.length - blocks_in(job.computed, self.memory.block_size), 0)
            self.to_compute += job.to_compute
