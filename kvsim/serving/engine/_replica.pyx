"""One engine's scheduler. `_replica.pxd` explains its state."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t
from libcpp.algorithm cimport find

from kvsim.cache._records cimport Outcome
from kvsim.serving.workload._traffic cimport NEVER, Due


cdef inline int32_t blocks_for(int64_t tokens, int32_t block_size) noexcept:
    return <uint32_t>(tokens + block_size - 1) // <uint32_t>block_size


cdef inline int32_t blocks_in(int64_t tokens, int32_t block_size) noexcept:
    return <uint32_t>tokens // <uint32_t>block_size


cdef class Listener:
    cdef int32_t choose(self, bint idle) except -2:
        """The waiting job to try next, or -1 for none."""
        raise NotImplementedError

    cdef int queued(self, int32_t job) except -1:
        raise NotImplementedError

    cdef int started(self, int32_t job) except -1:
        raise NotImplementedError

    cdef int finished(self, int32_t job) except -1:
        raise NotImplementedError


@cython.final
cdef class Replica:
    def __init__(self, int32_t number, Traffic traffic, StepCosts costs, Cache cache, Cache host, Cache disk,
                 int32_t block_size, int64_t budget, int32_t most_running):
        self.number, self.traffic, self.costs = number, traffic, costs
        self.cache, self.host, self.disk = cache, host, disk
        self.block_size, self.budget, self.most_running = block_size, budget, most_running
        self.last_admitted, self.prefilling, self.wake = -1, -1, NEVER

    cdef int enqueue(self, int32_t job) except -1:
        """Afterwards, `wake` is the next moment at which it could be admitted, if that is sooner."""
        cdef bint may_start = self.waiting.empty() or (self.listener is not None and self.listener.chooses)
        self.traffic.jobs[job].replica = self.number
        self.waiting.push_back(job)
        if self.listener is not None:
            self.listener.queued(job)
        if not self.stretch:
            self.wake = self.traffic.now
        elif may_start and self.stretch > 1:
            self.stretch = self.steps_until(self.stretch, self.traffic.now, &self.wake)
        return 0

    # A step's start

    cdef int start(self) except -1:
        """Give out the tokens of the next step, and set `wake` to its end, or to that of its stretch."""
        cdef bint preempted = self.grow_decoders()
        cdef Batch batch = Batch(self.decoding, self.decoding, self.decoded + self.decoding * (self.steps + 1), 0, 0, 0)
        cdef int64_t tokens, until = NEVER, context = batch.context, time
        cdef Job* job
        if self.prefilling >= 0:
            job = &self.traffic.jobs[self.prefilling]
            tokens = min(job.known - job.computed, self.budget - batch.tokens)
            if (blocks_for(job.computed + tokens, self.block_size) - self.cache.holdings[job.ticket].slots
                    > self.cache.available()):
                preempted = True
                self.preempt_last()
            else:
                self.cache.extend(
                    self.traffic.now, job.ticket,
                    max(blocks_in(job.computed + tokens, self.block_size), self.cache.holdings[job.ticket].blocks),
                    blocks_for(job.computed + tokens, self.block_size))
                self.give(self.prefilling, tokens, &batch)
        if not preempted and not self.waiting.empty():
            self.admit_waiting(&batch)
            if self.listener is not None and self.listener.chooses:
                # What expires changes the matches that a rule may go by.
                until = min(self.listener.ask_again, self.cache.next_expiry() if batch.requests else NEVER)

        self.began = self.traffic.now
        if not batch.requests:
            self.stretch, self.wake = 0, until
        elif preempted or batch.requests > self.decoding:
            time = self.costs.microseconds(&batch)
            self.stretch, self.wake = 1, self.began + time
            batch.host_tokens = batch.disk_tokens = 0
            self.loading_us += time - self.costs.microseconds(&batch)
            self.prefill_us += self.costs.microseconds(&batch)
            self.prefill_us -= self.costs.decode_ps(self.decoding, context) // 1000000 if self.decoding else 0
        else:
            self.stretch = self.steps_until((self.next_due() + 1) // 2 - self.steps, until, &self.wake)
        return 0

    cdef int64_t steps_until(self, int64_t most, int64_t time, int64_t* end) noexcept:
        """How many steps of this stretch, at least one, it takes to reach `time`. Each is rounded by itself."""
        cdef int64_t ps = self.costs.decode_ps(self.decoding, self.decoded + self.decoding * (self.steps + 1))
        cdef int64_t growth = self.costs.kv_read * self.decoding, count = 1, now = self.began + ps // 1000000
        while count < most and now < time:
            ps += growth
            now += <unsigned long long>ps // 1000000
            count += 1
        end[0] = now
        return count

    cdef bint grow_decoders(self) except -1:
        """Serve the decoding requests that need a slot or fill a block in this step. Returns whether it preempted."""
        cdef bint preempted = False
        cdef int32_t number, slots
        cdef int64_t computed
        cdef Job* job
        while self.next_due() == 2 * self.steps:
            number = -self.due.top().second & 0x7FFFFFFF
            self.due.pop()
            job = &self.traffic.jobs[number]
            computed = job.computed + self.steps + 1
            slots = blocks_for(computed, self.block_size)
            while job.running and slots - self.cache.holdings[job.ticket].slots > self.cache.available():
                preempted = True
                self.preempt_last()
            if job.running:
                self.cache.extend(self.traffic.now, job.ticket, blocks_in(computed, self.block_size), slots)
                self.plan_decoder(number, self.steps + 1)
        return preempted

    cdef inline int plan_decoder(self, int32_t number, int64_t step) except -1:
        """Note when a decoding request must next be touched, from the start of `step` on."""
        cdef Job* job = &self.traffic.jobs[number]
        cdef int64_t computed = job.computed + step, filled = <uint32_t>computed % <uint32_t>self.block_size
        cdef int64_t grows = step + (self.block_size - 1 - filled if filled else 0)
        cdef int64_t ends = <int64_t>job.prompt + job.output - 2 - job.computed
        self.due.push(Due(-min(2 * grows, 2 * ends + 1), -(<int64_t>job.ticket << 32 | number)))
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

    cdef int admit_waiting(self, Batch* batch) except -1:
        cdef int32_t number
        cdef int64_t short_by
        cdef Job* job
        cdef bint chooses = self.listener is not None and self.listener.chooses
        if chooses:
            self.listener.ask_again = NEVER
        while batch.tokens < self.budget and self.running < self.most_running and not self.waiting.empty():
            number = self.waiting.front()
            if chooses and not self.traffic.jobs[number].preemptions:
                number = self.listener.choose(not self.running)
                if number < 0:
                    break
            job = &self.traffic.jobs[number]
            short_by = blocks_for(job.known, self.block_size) - self.cache.available()
            if short_by > 0 and short_by > self.cache.pinned_prefix(job.chain):
                break
            if number == self.waiting.front():
                self.waiting.pop_front()
            else:
                self.waiting.erase(find(self.waiting.begin(), self.waiting.end(), number))
            self.admit(number, batch)
        return 0

    cdef int admit(self, int32_t number, Batch* batch) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        cdef int64_t now = self.traffic.now, size = self.block_size, tokens
        cdef int32_t matched = self.cache.match(now, job.chain, job.ticket), in_host = matched, on_disk, held
        # The last token is always computed, since sampling needs its logits.
        cdef int32_t usable = blocks_in(job.known - 1, size)
        if self.host is not None:
            in_host = max(self.host.match(now, job.chain, -1), matched)
        on_disk = in_host
        if self.disk is not None:
            on_disk = max(self.disk.match(now, job.chain, -1), in_host)
            if self.costs.disk_is_slower(size * (on_disk - in_host), size * in_host):
                on_disk = in_host
        batch.host_tokens += size * (in_host - matched)
        batch.disk_tokens += size * (on_disk - in_host)
        job.computed = size * min(on_disk, usable)
        tokens = min(job.known - job.computed, self.budget - batch.tokens)
        held = max(on_disk, blocks_in(job.computed + tokens, size))
        job.ticket = self.cache.admit(now, job.chain, job.ticket, self.arrival_of(job), blocks_for(job.known, size),
                                      held, blocks_for(job.computed + tokens, size))

        job.running, job.before, job.after = True, self.last_admitted, -1
        if self.last_admitted >= 0:
            self.traffic.jobs[self.last_admitted].after = number
        self.last_admitted, self.running = number, self.running + 1
        cdef bint is_first = job.scheduled < 0
        if is_first:
            job.scheduled, job.hit_tokens = now, job.computed
            job.host_hit_tokens = size * (min(in_host, usable) - min(matched, usable))
            job.disk_hit_tokens = job.computed - size * min(in_host, usable)
        self.count_to_compute(job)
        self.give(number, tokens, batch)
        return self.listener.started(number) if is_first and self.listener is not None else 0

    cdef inline int give(self, int32_t number, int64_t tokens, Batch* batch) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        self.costs.give(batch, tokens, job.computed)
        job.computed += tokens
        self.prefilling = number if job.computed < job.known else -1
        if job.computed == job.known:
            self.sampling.push_back(number)
        return 0

    cdef int preempt_last(self) except -1:
        cdef int32_t number = self.last_admitted
        cdef Job* job = &self.traffic.jobs[number]
        if number == self.prefilling:
            self.prefilling = -1
        else:
            job.known = job.computed + self.steps + 1
            self.decoding, self.decoded = self.decoding - 1, self.decoded - job.computed
        job.preemptions += 1
        self.waiting.push_front(number)
        return self.release(number, True)

    # A step's end

    cdef int end(self) except -1:
        cdef int32_t number
        self.steps += self.stretch
        self.busy_us += self.wake - self.began if self.stretch else 0
        self.stretch, self.wake = 0, NEVER
        while self.next_due() < 2 * self.steps:
            number = -self.due.top().second & 0x7FFFFFFF
            self.due.pop()
            self.decoding, self.decoded = self.decoding - 1, self.decoded - self.traffic.jobs[number].computed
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
        self.count_to_compute(job)
        if self.host is not None:
            job.host_ticket = self.store(self.host, job)
        if self.disk is not None:
            job.disk_ticket = self.store(self.disk, job)
        if job.known + 1 == <int64_t>job.prompt + job.output:
            return self.finish(number)
        job.computed -= self.steps
        self.decoding, self.decoded = self.decoding + 1, self.decoded + job.computed
        return self.plan_decoder(number, self.steps)

    cdef int32_t store(self, Cache tier, Job* job) except -1:
        """As much of its chain as fits beside the pins of others."""
        cdef int32_t kept = min(job.chain.length, tier.available() + tier.pinned_prefix(job.chain))
        return tier.admit(self.traffic.now, job.chain, -1, self.arrival_of(job), kept, kept, kept)

    cdef int finish(self, int32_t number) except -1:
        self.traffic.jobs[number].finish = self.traffic.now
        self.release(number, False)
        if self.listener is not None:
            self.listener.finished(number)
        return self.traffic.leave(number)

    cdef int release(self, int32_t number, bint preempted) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        # Of a preempted request, a policy learns only what it has sampled so far.
        cdef Outcome outcome = Outcome(job.known - job.prompt, 0, 0, True)
        if not preempted and self.cache.requests:
            outcome = self.traffic.facts.outcome(job.row)
        self.cache.release(self.traffic.now, job.ticket, outcome)
        if job.host_ticket >= 0:
            self.host.release(self.traffic.now, job.host_ticket, outcome)
        if job.disk_ticket >= 0:
            self.disk.release(self.traffic.now, job.disk_ticket, outcome)
        job.running, job.host_ticket, job.disk_ticket = False, -1, -1
        self.running -= 1
        if job.before >= 0:
            self.traffic.jobs[job.before].after = job.after
        if job.after >= 0:
            self.traffic.jobs[job.after].before = job.before
        else:
            self.last_admitted = job.before
        return 0

    cdef inline void count_to_compute(self, Job* job) noexcept:
        if self.listener is not None:
            self.to_compute -= job.to_compute
            job.to_compute = max(job.chain.length - blocks_in(job.computed, self.block_size), 0)
            self.to_compute += job.to_compute

    cdef inline Arrival arrival_of(self, Job* job) noexcept:
        cdef Arrival arrival
        if self.cache.requests:
            arrival = self.traffic.facts.arrival(job.row)
            arrival.session, arrival.agent = job.session, job.agent
        return arrival
