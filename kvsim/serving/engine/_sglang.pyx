"""SGLang's scheduler: while anything can be prefilled, a step is all prefill, and the decodes stall.

Admission reserves room for a share of the output that the running requests may still generate. That share is
SGLang's `new_token_ratio`. It falls with each decode step, and rises when a request has to be *retracted*, which is
SGLang's word for preempted.
"""

cimport cython
from libc.math cimport ceil
from libc.stdint cimport int32_t, int64_t

from kvsim.serving.engine._costs cimport StepCosts
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Job

# SGLang's defaults.
cdef int64_t MAX_RESERVED_TOKENS = 4096       # for one request's output
cdef int64_t RETRACT_DECODE_STEPS = 20        # that the running requests should have room for after a retraction
cdef double INITIAL_RATIO = 0.7
cdef double DATA_PARALLEL_RATIO_FACTOR = 0.3
cdef double MIN_RATIO_FACTOR = 0.14           # the ratio falls to this share of its initial value
cdef double RATIO_DECAY_STEPS = 600           # over this many decode steps


@cython.final
cdef class SglangScheduler(Scheduler):
    cdef int64_t max_output_tokens            # the clients' limit; 0 where each asks for exactly what it gets
    cdef double initial_ratio
    cdef double ratio_when_set
    cdef int64_t num_decay_steps              # decode steps since the ratio was set
    cdef int64_t num_steps_counted            # the decode batch's step count when `num_decay_steps` was last updated
    cdef bint last_decode_decays              # whether the last decode steps that were scheduled lower the ratio
    cdef int64_t num_departures_when_full     # `num_departures` when a waiting request last did not fit

    def __init__(self, KvMemory memory, StepCosts costs, engine):
        super().__init__(memory, costs, engine)
        self.max_output_tokens = engine.setup.max_output_tokens
        self.initial_ratio = INITIAL_RATIO
        if engine.ranks > 1:
            self.initial_ratio *= DATA_PARALLEL_RATIO_FACTOR
        self.ratio_when_set = self.initial_ratio
        self.num_departures_when_full = -1

    cdef int schedule(self) except -1:
        self.decay_ratio()
        if self.prefilling >= 0 and not self.continue_prefill():
            self.retract(self.prefilling)
        if self.resume_landed() and not self.batch_is_full():
            self.schedule_waiting()
        self.runs_decode_batch = self.batch.num_requests == 0
        if self.runs_decode_batch:
            self.schedule_decodes()
        return 0

    cdef inline bint batch_is_full(self) noexcept:
        """Return whether a request has failed to fit, and none has left since. Until then, no other is tried."""
        return self.num_departures_when_full == self.num_departures

    cdef int schedule_waiting(self) except -1:
        """Admit waiting requests while there is room for their prompts, and for the output that is expected."""
        cdef int32_t job_id
        cdef Job* job
        cdef int64_t num_reserved_slots
        # Summing this visits every running request, so it is put off until there is one to admit.
        cdef double num_reserved_tokens = -1
        while (job_id := self.next_waiting()) >= 0:
            job = self.job(job_id)
            if num_reserved_tokens < 0:
                num_reserved_tokens = self.new_token_ratio() * self.output_left_of_running()
            num_reserved_tokens += self.output_left(job)
            # An idle engine reserves nothing: SGLang shortens the limit of a request that could not otherwise run.
            num_reserved_slots = <int64_t>ceil(num_reserved_tokens / self.memory.block_size) if self.num_running else 0
            if not self.memory.can_admit(job, num_reserved_slots):
                self.num_departures_when_full = self.num_departures
                break
            if self.only_prefills and not self.handover.may_prefill(job_id):
                break
            self.admit(job_id)
        return 0

    cdef int schedule_decodes(self) except -1:
        """Schedule the decode batch. While slots are short, retract the request that has got least far."""
        cdef int32_t job_id
        cdef Job* job
        cdef bint has_retracted = False
        while (job_id := self.decode_batch.pop_needing_slots()) >= 0:
            job = self.job(job_id)
            while job.running and not self.allocate_decode_slots(job):
                self.retract(self.least_advanced())
                has_retracted = True
            if job.running:
                self.decode_batch.add_next_event(job_id)
        self.batch = self.decode_batch.as_batch()
        if has_retracted:
            self.raise_ratio()
        # The ratio does not fall in the step that raised it.
        self.last_decode_decays = self.decode_batch.size > 0 and not has_retracted
        return 0

    cdef int retract(self, int32_t job_id) except -1:
        """Preempt a request to the back of the queue.

        Under an admission rule it goes to the front, since the rule sees only new requests and would never pick it.
        """
        return self.preempt(job_id, to_front=self.has_admission_rule())

    cdef int32_t least_advanced(self) noexcept:
        """Return the running request with the fewest output tokens; on ties the longest prompt, then the latest."""
        cdef int32_t least_id = self.last_running
        cdef int32_t job_id = self.last_running
        cdef int64_t lead
        while (job_id := self.job(job_id).previous_running) >= 0:
            lead = self.num_output_tokens(self.job(job_id)) - self.num_output_tokens(self.job(least_id))
            if lead < 0 or (lead == 0 and self.job(job_id).prompt > self.job(least_id).prompt):
                least_id = job_id
        return least_id

    # The room that is reserved for output

    cdef inline int64_t num_output_tokens(self, const Job* job) noexcept:
        """Return how many tokens a request has sampled so far."""
        if job.decoding:
            return self.decode_batch.computed_tokens_of(job) + 1 - job.prompt
        return job.num_tokens - job.prompt

    cdef inline int64_t max_new_tokens(self, const Job* job) noexcept:
        return max(self.max_output_tokens, job.output)

    cdef inline int64_t output_left(self, const Job* job) noexcept:
        """Return how many more tokens SGLang assumes that a request may generate on this worker."""
        if self.only_prefills:
            return 0
        return min(self.max_new_tokens(job) - self.num_output_tokens(job), MAX_RESERVED_TOKENS)

    cdef int64_t output_left_of_running(self) noexcept:
        cdef int32_t job_id = self.last_running
        cdef int64_t num_tokens = 0
        while job_id >= 0:
            num_tokens += self.output_left(self.job(job_id))
            job_id = self.job(job_id).previous_running
        return num_tokens

    cdef double new_token_ratio(self) noexcept:
        cdef double min_ratio = MIN_RATIO_FACTOR * self.initial_ratio
        cdef double decay = self.num_decay_steps * (self.initial_ratio - min_ratio) / RATIO_DECAY_STEPS
        return max(self.ratio_when_set - decay, min_ratio)

    cdef void decay_ratio(self) noexcept:
        """Count the decode steps since the last call. An idle engine resets the ratio."""
        if self.last_decode_decays:
            self.num_decay_steps += self.decode_batch.num_steps - self.num_steps_counted
        self.num_steps_counted = self.decode_batch.num_steps
        if self.num_running == 0 and self.waiting.empty():
            self.set_ratio(self.initial_ratio)

    cdef void raise_ratio(self) noexcept:
        """After a retraction, set the ratio to the share of their limits that the running requests will soon reach."""
        cdef int32_t job_id = self.last_running
        cdef int64_t num_expected_tokens = 0
        cdef int64_t num_allowed_tokens = 0
        cdef Job* job
        while job_id >= 0:
            job = self.job(job_id)
            num_expected_tokens += self.num_output_tokens(job) + RETRACT_DECODE_STEPS
            num_allowed_tokens += self.max_new_tokens(job)
            job_id = job.previous_running
        self.set_ratio(min(<double>num_expected_tokens / max(num_allowed_tokens, 1), 1))

    cdef inline void set_ratio(self, double ratio) noexcept:
        self.ratio_when_set = ratio
        self.num_decay_steps = 0
