"""SGLang's scheduler: a step is all prefill while anything can be prefilled, and admission keeps room for answers."""

cimport cython
from libc.math cimport ceil
from libc.stdint cimport int32_t, int64_t

from kvsim.serving.engine._costs cimport StepCosts
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Job

cdef int64_t MOST_RESERVED_TOKENS = 4096, TOKENS_AFTER_RETRACTION = 20
cdef double FIRST_RATIO = 0.7, WITH_RANKS = 0.3, LEAST_SHARE_OF_RATIO = 0.14, DECAY_STEPS = 600


@cython.final
cdef class SglangScheduler(Scheduler):
    cdef int64_t output_limit          # the clients'; 0 where each asks for exactly what it gets
    # The share of their remaining output that is kept free for running requests, and the decode steps since it was set.
    cdef double first_ratio, ratio
    cdef int64_t decayed, steps_seen
    cdef bint was_decoding
    cdef int64_t full_at               # the departures when a request last did not fit

    def __init__(self, KvMemory memory, StepCosts costs, engine):
        super().__init__(memory, costs, engine)
        self.output_limit, self.full_at = engine.setup.max_output_tokens, -1
        self.first_ratio = self.ratio = FIRST_RATIO * (WITH_RANKS if engine.ranks > 1 else 1)

    cdef int schedule(self) except -1:
        self.decayed += self.decoders.steps - self.steps_seen if self.was_decoding else 0
        self.steps_seen = self.decoders.steps
        if not self.running and self.waiting.empty():
            self.ratio, self.decayed = self.first_ratio, 0
        if self.prefilling >= 0 and not self.continue_prefill():
            self.retract(self.prefilling)
        # Once a request has not fitted, none is tried until one has left.
        if self.resume_landed() and self.full_at != self.departures and not self.waiting.empty():
            self.admit_waiting()
        self.decodes = not self.batch.requests
        return self.decode() if self.decodes else 0

    cdef int admit_waiting(self) except -1:
        cdef int32_t number
        cdef double kept_free = -1
        cdef Job* job
        while (number := self.next_waiting()) >= 0:
            job = &self.traffic.jobs[number]
            if kept_free < 0:
                kept_free = self.current_ratio() * self.reserve_of_running()
            # An engine shortens the limit of a request that could not otherwise run.
            kept_free += self.reserve(job)
            if not self.memory.has_room_to_start(
                    job, <int64_t>ceil(kept_free / self.memory.block_size) if self.running else 0):
                self.full_at = self.departures
                break
            if self.only_prefills and not self.handover.may_prefill(number):
                break
            self.admit(number)
        return 0

    cdef int decode(self) except -1:
        cdef int32_t number
        cdef bint retracted = False
        cdef Job* job
        while (number := self.decoders.next_to_grow()) >= 0:
            job = &self.traffic.jobs[number]
            while job.running and not self.allocate_decode(job):
                self.retract(self.least_advanced())
                retracted = True
            if job.running:
                self.decoders.plan(number)
        if retracted:
            self.raise_ratio()
        # The ratio does not fall in the step that raised it.
        self.batch, self.was_decoding = self.decoders.batch(), self.decoders.size and not retracted
        return 0

    cdef int retract(self, int32_t number) except -1:
        """To the queue's tail; but an admission rule sees only new requests, and would never let it out."""
        return self.preempt(number, self.listener is not None and self.listener.chooses)

    cdef int32_t least_advanced(self) noexcept:
        """The fewest output tokens, then the longest prompt, then the last admitted."""
        cdef int32_t number = self.last_admitted, least = number
        cdef int64_t lead
        cdef Job* jobs = self.traffic.jobs.data()
        while (number := jobs[number].before) >= 0:
            lead = self.sampled(&jobs[number]) - self.sampled(&jobs[least])
            if lead < 0 or (lead == 0 and jobs[number].prompt > jobs[least].prompt):
                least = number
        return least

    cdef inline int64_t sampled(self, const Job* job) noexcept:
        return (self.decoders.computed_by(job) + 1 if job.decoding else job.known) - job.prompt

    cdef inline int64_t limit(self, const Job* job) noexcept:
        return max(self.output_limit, job.output)

    cdef inline int64_t reserve(self, const Job* job) noexcept:
        return 0 if self.only_prefills else min(self.limit(job) - self.sampled(job), MOST_RESERVED_TOKENS)

    cdef int64_t reserve_of_running(self) noexcept:
        cdef int32_t number = self.last_admitted
        cdef int64_t tokens = 0
        while number >= 0:
            tokens, number = tokens + self.reserve(&self.traffic.jobs[number]), self.traffic.jobs[number].before
        return tokens

    cdef double current_ratio(self) noexcept:
        cdef double least = LEAST_SHARE_OF_RATIO * self.first_ratio
        return max(self.ratio - self.decayed * (self.first_ratio - least) / DECAY_STEPS, least)

    cdef void raise_ratio(self) noexcept:
        cdef int32_t number = self.last_admitted
        cdef int64_t expected = 0, limits = 0
        while number >= 0:
            expected += self.sampled(&self.traffic.jobs[number]) + TOKENS_AFTER_RETRACTION
            limits, number = limits + self.limit(&self.traffic.jobs[number]), self.traffic.jobs[number].before
        self.ratio, self.decayed = min(<double>expected / max(limits, 1), 1), 0
