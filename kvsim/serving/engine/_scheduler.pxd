# What every scheduler has: a waiting queue, the running requests, and the moves between them. A subclass adds
# `schedule`. docs/engine.md has the rules.
#
# A request that has been admitted is in one of four states:
# - *prefilling*: it has prompt tokens left after this step. At most one request is.
# - *sampling*: its prefill ends with this step.
# - *decoding*: it is in the decode batch.
# - *parked*: it holds its slots, and waits for KV blocks from a prefill worker or the shared pool.

from libc.stdint cimport int32_t, int64_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from kvsim.policy._queue_index cimport QueueIndex
from kvsim.serving.engine._costs cimport Batch, StepCosts
from kvsim.serving.engine._decoders cimport DecodeBatch
from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.workload._agenda cimport Agenda
from kvsim.serving.workload._traffic cimport Job, Traffic


# A scheduler's link to the router and the admission rule.
cdef class Listener:
    cdef bint chooses          # whether an admission rule picks the next request
    cdef bint forgets          # whether this is the last listener to hear of a request, and so drops its view
    cdef int64_t ask_again     # when the answer of `choose` lapses
    cdef int32_t choose(self, bint idle) except -2
    cdef int queued(self, int32_t job) except -1
    cdef int started(self, int32_t job) except -1
    cdef int answering(self, int32_t job) except -1
    cdef int finished(self, int32_t job) except -1
    cdef int shared_answer(self, int32_t job) except -1
    cdef void publish_load(self) noexcept


# A scheduler's link to the workers of the other role, where prefill and decode are disaggregated.
cdef class Handover:
    cdef bint may_prefill(self, int32_t job_id) except -1
    cdef int on_prefilled(self, int32_t job_id) except -1
    cdef int on_landed(self, int32_t job_id) except -1
    cdef int on_finished(self, int32_t job_id) except -1


cdef class Scheduler:
    cdef Traffic traffic
    cdef StepCosts costs
    cdef KvMemory memory
    cdef DecodeBatch decode_batch
    cdef Listener listener           # None under round-robin and fcfs
    cdef Handover handover           # None where one replica both prefills and decodes
    cdef bint only_prefills
    cdef int64_t token_budget        # vLLM's max_num_batched_tokens
    cdef int64_t max_num_seqs

    # Requests are held by their job ids.
    cdef deque[int32_t] waiting
    cdef QueueIndex queue_index      # of `waiting`. None until an eviction policy asks what those requests need.
    cdef int32_t num_running         # the parked included
    cdef int32_t last_running        # the tail of the list of running requests, in the order of admission; or -1
    cdef int32_t prefilling          # or -1
    cdef vector[int32_t] sampling
    cdef Agenda parked               # by when their transfers land
    cdef deque[int32_t] landed       # parked requests whose transfers are over
    cdef int32_t num_handed_over     # to decode workers, and not yet finished there
    cdef int64_t link_free_at        # when the last transfer to this rank ends
    cdef int64_t num_departures      # how often a request has given back its slots or its place among the running
    cdef int64_t blocks_to_compute   # over all waiting and running requests. It is kept only for a listener.

    # The step that is under way.
    cdef Batch batch
    cdef bint has_preempted
    cdef bint runs_decode_batch      # false in SGLang's prefill steps
    cdef bint is_repeatable          # whether it is the decode batch alone, so that the next steps may be the same
    cdef int64_t reschedule_at       # when an admission rule's answer lapses or a transfer lands, or NEVER

    # Called by the replica.
    cdef bint add_request(self, int32_t job_id) except -1
    cdef int begin_step(self) except -1
    cdef int end_steps(self, int64_t num_steps) except -1

    # Called by the cluster, and by an eviction policy's view.
    cdef int share_answer(self, int32_t job_id) except -1
    cdef QueueIndex indexed_queue(self)

    # Implemented by a subclass.
    cdef int schedule(self) except -1
    cdef int end_deferred_decodes(self) except -1

    # Called by a subclass.
    cdef bint allocate_decode_slots(self, Job* job) except -1
    cdef bint continue_prefill(self) except -1
    cdef bint resume_landed(self) except -1
    cdef int32_t ask_admission_rule(self) except -2
    cdef int admit(self, int32_t job_id) except -1
    cdef int preempt(self, int32_t job_id, bint to_front) except -1
    cdef int finish(self, int32_t job_id) except -1

    # Called by a handover.
    cdef int64_t allocate_for_transfer(self, Job* job) except -1
    cdef int64_t queue_transfer(self, int64_t duration_us) noexcept
    cdef int park(self, int32_t job_id, int64_t until) except -1
    cdef int sample(self, int32_t job_id) except -1

    cdef inline Job* job(self, int32_t job_id) noexcept:
        return &self.traffic.jobs[job_id]

    cdef inline int64_t token_budget_left(self) noexcept:
        return self.token_budget - self.batch.num_tokens

    cdef inline bint has_admission_rule(self) noexcept:
        return self.listener is not None and self.listener.chooses

    cdef inline int32_t next_waiting(self) except -2:
        """Return the waiting request to try next; or -1 if the step is full, or the admission rule starts none."""
        if self.waiting.empty() or self.has_preempted or self.prefilling >= 0:
            return -1
        if self.token_budget_left() <= 0 or self.num_running >= self.max_num_seqs:
            return -1
        # Preempted requests go first, whatever the rule.
        if self.has_admission_rule() and not self.job(self.waiting.front()).preemptions:
            return self.ask_admission_rule()
        return self.waiting.front()

    cdef inline void append_running(self, int32_t job_id) noexcept:
        """Add a request to the end of the list of running requests."""
        cdef Job* job = self.job(job_id)
        job.running = True
        job.previous_running = self.last_running
        job.next_running = -1
        job.running_order = 0
        if self.last_running >= 0:
            job.running_order = self.job(self.last_running).running_order + 1
            self.job(self.last_running).next_running = job_id
        self.last_running = job_id

    cdef inline void publish_load(self) noexcept:
        """Update what routers see. Call this after any change to the queue, the running requests or the slots."""
        if self.listener is not None:
            self.listener.publish_load()
