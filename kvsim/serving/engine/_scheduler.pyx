"""The moves that every scheduler makes with a request: queue, admit, schedule tokens, preempt, sample and finish.

`_scheduler.pxd` explains the state. `_vllm.pyx` and `_sglang.pyx` decide which moves to make.
"""

from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libcpp.algorithm cimport find

from kvsim.cache._records cimport Outcome
from kvsim.serving.engine._costs cimport empty_batch, to_microseconds
from kvsim.serving.workload._agenda cimport NEVER, add_event, next_event_time, pop_event
from kvsim.serving.workload._traffic cimport final_num_tokens, full_blocks_in


cdef class Listener:
    """What a scheduler tells routers and admission rules, and asks them. `serving/rules` implements it."""

    cdef int32_t choose(self, bint idle) except -2:
        """Return the waiting job to try next, or -1 for none. `idle` says that no request is under way."""
        raise NotImplementedError

    cdef int queued(self, int32_t job) except -1:
        """Hear that a request has joined the waiting queue."""
        raise NotImplementedError

    cdef int started(self, int32_t job) except -1:
        """Hear that a request has been admitted here for the first time."""
        raise NotImplementedError

    cdef int answering(self, int32_t job) except -1:
        """Hear that a request has sampled its first token."""
        raise NotImplementedError

    cdef int finished(self, int32_t job) except -1:
        """Hear that a request has sampled its last token."""
        raise NotImplementedError

    cdef int shared_answer(self, int32_t job) except -1:
        """Hear that other requests can now hit the blocks of a request's answer."""
        raise NotImplementedError

    cdef void publish_load(self) noexcept:
        """Copy the scheduler's load to where routers read it."""


cdef class Handover:
    """Moves requests from prefill workers to decode workers. `_handover.pyx` implements it for each engine."""

    cdef bint may_prefill(self, int32_t job_id) except -1:
        """Return whether the decode workers are ready for this request's prefill to begin."""
        return True

    cdef int on_prefilled(self, int32_t job_id) except -1:
        """Send on a request whose prefill has ended."""
        raise NotImplementedError

    cdef int on_landed(self, int32_t job_id) except -1:
        """Hear that a request's KV blocks have reached its decode worker."""
        raise NotImplementedError

    cdef int on_finished(self, int32_t job_id) except -1:
        """Hear that a request has finished on its decode worker."""
        raise NotImplementedError


cdef class Scheduler:
    """The waiting and running requests of one data-parallel rank."""

    def __init__(self, KvMemory memory, StepCosts costs, engine):
        self.traffic = memory.traffic
        self.memory = memory
        self.costs = costs
        self.decode_batch = DecodeBatch(memory, costs, engine.setup.acceptance_length)
        self.only_prefills = engine.only_prefills
        self.token_budget, self.max_num_seqs = engine.step_limits
        self.last_running = -1
        self.prefilling = -1

    def close(self):
        """Let go of what refers back to this scheduler, once the simulation is over."""
        self.listener = None
        self.handover = None

    cdef bint add_request(self, int32_t job_id) except -1:
        """Queue a request. Return whether it could be the next one admitted, and so change the coming step."""
        enqueue(self, job_id, to_front=False)
        if self.listener is not None:
            self.listener.queued(job_id)
        self.publish_load()
        return self.waiting.front() == job_id or self.has_admission_rule()

    cdef int share_answer(self, int32_t job_id) except -1:
        """Let other requests hit the blocks of a request's answer, which has come back in a prompt."""
        cdef Job* job = self.job(job_id)
        if self.queue_index is not None:
            self.queue_index.update(job_id, self.traffic.known_chain(job), private_node_of(self, job))
        self.memory.share_answer(job)
        if self.listener is not None:
            self.listener.shared_answer(job_id)
        return 0

    cdef QueueIndex indexed_queue(self):
        """Return the index of the waiting requests, and begin to keep it if this is the first time."""
        cdef int32_t job_id
        if self.queue_index is None:
            self.queue_index = QueueIndex(self.traffic.lanes)
            for job_id in self.waiting:
                add_to_index(self, job_id, to_front=False)
        return self.queue_index

    # The start of a step

    cdef int begin_step(self) except -1:
        """Decide what the next step computes, and describe that in `batch`."""
        self.is_repeatable = True
        self.runs_decode_batch = True
        while True:
            self.batch = empty_batch()
            self.has_preempted = False
            self.reschedule_at = NEVER
            self.schedule()
            # A step that only preempts takes no time, so the one after it is scheduled at once.
            if self.batch.num_requests or not self.has_preempted:
                break
        self.reschedule_at = min(self.reschedule_at, next_event_time(&self.parked))
        self.publish_load()
        return 0

    cdef int schedule(self) except -1:
        """Share out the token budget of the next step, and add the scheduled tokens to `batch`."""
        raise NotImplementedError

    cdef bint allocate_decode_slots(self, Job* job) except -1:
        """Take the slots for a decoding request's next step. Return False if too few are available."""
        cdef int64_t num_computed_tokens = self.decode_batch.computed_tokens_of(job)
        job.num_tokens = num_computed_tokens + 1
        return self.memory.allocate_slots(job, num_computed_tokens, self.decode_batch.tokens_per_request)

    cdef bint continue_prefill(self) except -1:
        """Schedule the next chunk of the unfinished prefill. Return False if too few slots are available."""
        cdef Job* job = self.job(self.prefilling)
        cdef int64_t num_new_tokens = min(job.num_tokens - job.num_computed_tokens, self.token_budget_left())
        num_new_tokens = self.memory.limit_chunk(job, num_new_tokens)
        if not self.memory.allocate_slots(job, job.num_computed_tokens, num_new_tokens):
            return False
        schedule_chunk(self, self.prefilling, num_new_tokens)
        return True

    cdef bint resume_landed(self) except -1:
        """Start the parked requests whose transfers have landed. Return whether all of them have started."""
        cdef int32_t job_id
        while not self.landed.empty() and self.prefilling < 0 and self.token_budget_left() > 0:
            job_id = self.landed.front()
            self.prefilling = job_id
            if self.continue_prefill():
                self.append_running(job_id)
            elif self.last_running >= 0:
                # A running request will free slots in time.
                self.prefilling = -1
                return False
            else:
                # Only other parked requests hold the slots that it needs, and they may be waiting for its own.
                self.append_running(job_id)
                self.preempt(job_id, to_front=True)
            self.landed.pop_front()
        return self.landed.empty()

    cdef int32_t ask_admission_rule(self) except -2:
        """Return the waiting request that the admission rule picks, or -1, and note when to ask it again."""
        cdef bint is_idle = self.num_running == 0 and self.num_handed_over == 0
        self.listener.ask_again = NEVER
        cdef int32_t job_id = self.listener.choose(is_idle)
        self.reschedule_at = self.listener.ask_again
        if self.num_running:
            # A rule may go by cache hits, which change when blocks expire.
            self.reschedule_at = min(self.reschedule_at, self.memory.cache.next_expiry())
        return job_id

    cdef int admit(self, int32_t job_id) except -1:
        """Take a request out of the queue. Schedule its first chunk, or park it until its KV blocks have come."""
        cdef Job* job = self.job(job_id)
        cdef bint is_new_here = job.scheduled < 0 or job.in_transit
        cdef int64_t num_new_tokens = 0
        cdef int64_t transfer_us
        if job.in_transit:
            transfer_us = self.allocate_for_transfer(job)
        else:
            num_new_tokens = self.memory.admit(job, self.token_budget_left())
            transfer_us = self.memory.load_wait_us

        dequeue(self, job_id)
        self.num_running += 1
        if job.scheduled < 0:
            job.scheduled = self.traffic.now
            job.hit_tokens = job.num_computed_tokens
        update_blocks_to_compute(self, job)

        if num_new_tokens:
            self.append_running(job_id)
            schedule_chunk(self, job_id, num_new_tokens)
        else:
            self.park(job_id, self.queue_transfer(transfer_us))
        if is_new_here and self.listener is not None:
            self.listener.started(job_id)
            if job.chain_with_answer.length > job.chain.length:
                self.listener.shared_answer(job_id)
        return 0

    cdef int preempt(self, int32_t job_id, bint to_front) except -1:
        """Free a running request's blocks, and put it back at the front or the back of the waiting queue."""
        cdef Job* job = self.job(job_id)
        if job.decoding:
            self.decode_batch.remove(job_id)
            if self.memory.caches_lazily:
                self.memory.cache_full_blocks(job, job.num_computed_tokens)
        if job_id == self.prefilling:
            self.prefilling = -1
        job.preemptions += 1
        self.has_preempted = True
        self.is_repeatable = False
        enqueue(self, job_id, to_front)
        # The eviction policy learns only how many tokens have been sampled so far.
        self.memory.free(job, Outcome(job.num_tokens - job.prompt, 0, 0, True))
        remove_running(self, job)
        return 0

    # Transfers of KV blocks to this rank

    cdef int64_t allocate_for_transfer(self, Job* job) except -1:
        """Take the slots for a prompt from a prefill worker. Return the microseconds that sending it takes."""
        cdef int64_t num_tokens_sent = self.memory.admit_prefilled(job)
        job.transferred = min(num_tokens_sent, INT32_MAX)
        return to_microseconds(self.costs.transfer_token_ps * num_tokens_sent)

    cdef int64_t queue_transfer(self, int64_t duration_us) noexcept:
        """Start a transfer as soon as the earlier ones have ended. Return when it ends."""
        self.link_free_at = max(self.link_free_at, self.traffic.now) + duration_us
        return self.link_free_at

    cdef int park(self, int32_t job_id, int64_t until) except -1:
        return add_event(&self.parked, until, job_id)

    # The end of a step

    cdef int end_steps(self, int64_t num_steps) except -1:
        """Apply the results of the steps that end now. `num_steps` is 0 when an idle rank has been woken."""
        cdef int32_t job_id
        if num_steps and self.runs_decode_batch:
            self.decode_batch.advance(num_steps)
            while (job_id := self.decode_batch.pop_finished()) >= 0:
                self.decode_batch.remove(job_id)
                self.finish(job_id)

        if num_steps and not self.is_repeatable:
            self.end_deferred_decodes()
            for job_id in self.sampling:
                self.sample(job_id)
            self.sampling.clear()
            if self.prefilling >= 0:
                update_blocks_to_compute(self, self.job(self.prefilling))

        while next_event_time(&self.parked) <= self.traffic.now:
            job_id = pop_event(&self.parked)
            if self.job(job_id).in_transit:
                self.handover.on_landed(job_id)
            else:
                self.landed.push_back(job_id)
        self.publish_load()
        return 0

    cdef int end_deferred_decodes(self) except -1:
        """End the step of any requests that `schedule` took out of the decode batch."""
        return 0

    cdef int sample(self, int32_t job_id) except -1:
        """Sample the token that ends a prefill. The request then decodes, finishes, or goes to a decode worker."""
        cdef Job* job = self.job(job_id)
        if job.first_token < 0:
            # The client gets no token from a prefill worker.
            if not self.only_prefills:
                job.first_token = self.traffic.now
            if self.listener is not None:
                self.listener.answering(job_id)
        update_blocks_to_compute(self, job)
        if self.memory.tiers is not None:
            self.memory.offload(job)

        if self.only_prefills:
            remove_running(self, job)
            self.num_handed_over += 1
            self.handover.on_prefilled(job_id)
        elif job.num_tokens + 1 == final_num_tokens(job):
            self.finish(job_id)
        else:
            self.decode_batch.add(job_id)
        return 0

    cdef int finish(self, int32_t job_id) except -1:
        """Free the blocks of a request that has sampled its last token, and tell whoever waits for that."""
        cdef Job* job = self.job(job_id)
        job.finish = self.traffic.now
        self.memory.free_finished(job)
        remove_running(self, job)
        if self.handover is not None:
            self.handover.on_finished(job_id)
        if self.listener is not None:
            self.listener.finished(job_id)
        return self.traffic.leave(job_id)


# These are functions, so that the compiler can inline them. A method could be overridden.

cdef inline int enqueue(Scheduler scheduler, int32_t job_id, bint to_front) except -1:
    """Put a request at the front or the back of the waiting queue."""
    if to_front:
        scheduler.waiting.push_front(job_id)
    else:
        scheduler.waiting.push_back(job_id)
    if scheduler.queue_index is not None:
        add_to_index(scheduler, job_id, to_front)
    return 0


cdef inline int dequeue(Scheduler scheduler, int32_t job_id) except -1:
    """Take a request out of the waiting queue."""
    if job_id == scheduler.waiting.front():
        scheduler.waiting.pop_front()
    else:
        scheduler.waiting.erase(find(scheduler.waiting.begin(), scheduler.waiting.end(), job_id))
    if scheduler.queue_index is not None:
        scheduler.queue_index.remove(job_id)
    return 0


cdef int add_to_index(Scheduler scheduler, int32_t job_id, bint to_front) except -1:
    """Tell the queue's index what a waiting request needs."""
    cdef Job* job = scheduler.job(job_id)
    return scheduler.queue_index.add(
        job_id, scheduler.traffic.known_chain(job), private_node_of(scheduler, job), to_front)


cdef inline int32_t private_node_of(Scheduler scheduler, const Job* job) noexcept:
    """Return the node of the GPU's cache that holds a request's unshared output, or 0 if it has none."""
    return scheduler.memory.cache.holdings[job.admission_id].private_node if job.admission_id >= 0 else 0


cdef inline int schedule_chunk(Scheduler scheduler, int32_t job_id, int64_t num_new_tokens) except -1:
    """Add tokens of a prefill to the step. The request already has the slots for them."""
    cdef Job* job = scheduler.job(job_id)
    scheduler.costs.add_prefill(&scheduler.batch, num_new_tokens, job.num_computed_tokens)
    scheduler.is_repeatable = False
    job.num_computed_tokens += num_new_tokens
    if job.num_computed_tokens < job.num_tokens:
        scheduler.prefilling = job_id
    else:
        scheduler.prefilling = -1
        scheduler.sampling.push_back(job_id)
    return 0


cdef inline void remove_running(Scheduler scheduler, Job* job) noexcept:
    """Take a request out of the list of running requests."""
    job.running = False
    scheduler.num_running -= 1
    scheduler.num_departures += 1
    if job.previous_running >= 0:
        scheduler.job(job.previous_running).next_running = job.next_running
    if job.next_running >= 0:
        scheduler.job(job.next_running).previous_running = job.previous_running
    else:
        scheduler.last_running = job.previous_running


cdef inline void update_blocks_to_compute(Scheduler scheduler, Job* job) noexcept:
    """Recount the prompt blocks that a request has left to compute, for routers to see."""
    if scheduler.listener is None:
        return
    cdef int32_t num_computed_blocks = full_blocks_in(job.num_computed_tokens, scheduler.memory.block_size)
    scheduler.blocks_to_compute -= job.blocks_to_compute
    job.blocks_to_compute = max(job.chain.length - num_computed_blocks, 0)
    scheduler.blocks_to_compute += job.blocks_to_compute
