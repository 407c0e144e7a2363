"""Adds requests to the decode batch, removes them, and works out their events. `_decoders.pxd` explains the idea."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t

from kvsim.serving.engine._memory cimport KvMemory
from kvsim.serving.workload._agenda cimport is_earlier, pack_key
from kvsim.serving.workload._traffic cimport final_num_tokens


@cython.final
cdef class DecodeBatch:
    def __init__(self, KvMemory memory, StepCosts costs, acceptance_length):
        cdef int32_t block_size = memory.block_size
        cdef int32_t num_drafts = memory.num_draft_tokens
        self.traffic = memory.traffic
        self.costs = costs
        self.block_size = block_size
        self.tokens_per_request = 1 + num_drafts
        self.drafts = Drafts(acceptance_length) if num_drafts else None

        # A step verifies one set of drafts and keeps room for the next, so it needs a slot that much sooner.
        needs_new_slot = (block_size - 2 * num_drafts % block_size) % block_size
        # A block is cached in the step that fills it, or else in the next.
        caches_full_block = 0 if num_drafts or memory.caches_lazily else block_size - 1
        is_hybrid = memory.hybrid_release_offset >= 0
        releases_hybrid_block = memory.hybrid_release_offset if is_hybrid else needs_new_slot
        self.event_offsets = [needs_new_slot, caches_full_block, releases_hybrid_block]
        self.visits_in_first_step = num_drafts > 0 or is_hybrid or costs.span > 0

    cdef int add(self, int32_t job_id) except -1:
        """Add a request that has just sampled a token."""
        cdef Job* job = &self.traffic.jobs[job_id]
        cdef int64_t num_computed_tokens = job.num_computed_tokens
        self.size += 1
        self.num_computed_tokens += num_computed_tokens
        job.decoding = True
        if self.drafts is None:
            job.num_computed_tokens -= self.num_steps
        else:
            self.drafts.add(self.traffic.jobs.data(), job_id)
            job.num_computed_tokens -= self.drafts.tokens_after(job.num_decode_steps)
            job.num_decode_steps -= self.num_steps
        if self.visits_in_first_step:
            return insert_event(self, job_id, self.num_steps)
        return insert_event(self, job_id, step_reaching(self, job, next_slot_change(self, job, num_computed_tokens)))

    cdef void remove(self, int32_t job_id) noexcept:
        """Take a request out, and bring its counts up to date."""
        cdef Job* job = &self.traffic.jobs[job_id]
        if job.decode_event >= 0:
            self.events.erase(self.events.begin() + index_of(self, event_of(job, job_id)))
        set_within_span(self, job, False)
        job.num_computed_tokens = self.computed_tokens_of(job)
        job.num_tokens = min(job.num_computed_tokens + 1, final_num_tokens(job))
        job.decoding = False
        self.size -= 1
        self.num_computed_tokens -= job.num_computed_tokens
        if self.drafts is not None:
            self.drafts.remove(self.traffic.jobs.data(), job)
            job.num_decode_steps += self.num_steps

    cdef int add_next_event(self, int32_t job_id) except -1:
        """Note when to visit a request again, now that it has its slots for the coming step."""
        cdef Job* job = &self.traffic.jobs[job_id]
        cdef int64_t num_computed_tokens = self.computed_tokens_of(job)
        cdef int64_t num_tokens_at_event = next_slot_change(self, job, num_computed_tokens + 1)
        set_within_span(self, job, num_computed_tokens + self.tokens_per_request < self.costs.span)
        if job.within_span:
            num_tokens_at_event = min(num_tokens_at_event, self.costs.span - self.tokens_per_request)
        return insert_event(self, job_id, step_reaching(self, job, num_tokens_at_event))

    cdef int visit_after(self, int32_t job_id, int64_t num_steps) except -1:
        """Move a request's event forward to just after the steps that are under way."""
        self.events.erase(self.events.begin() + index_of(self, event_of(&self.traffic.jobs[job_id], job_id)))
        return insert_event(self, job_id, self.num_steps + num_steps)


cdef inline int64_t next_slot_change(DecodeBatch batch, const Job* job, int64_t num_computed_tokens) noexcept:
    """Return the first count of computed tokens, from this one on, at which a request's slots may change."""
    cdef int32_t block_size = batch.block_size
    cdef int32_t offset = <uint32_t>num_computed_tokens % batch.block_size
    cdef int32_t least_distance = block_size
    cdef int32_t event_offset, distance
    if job.chain_with_answer.length > job.chain.length:
        # Other requests can hit this answer already, so each block must be cached in the step that fills it.
        least_distance = block_size - 1 - offset
    for event_offset in batch.event_offsets:
        distance = event_offset - offset
        if distance < 0:
            distance += block_size
        least_distance = min(least_distance, distance)
    return num_computed_tokens + least_distance


cdef inline int64_t step_reaching(DecodeBatch batch, const Job* job, int64_t num_computed_tokens) noexcept:
    """Return the first step at whose start a request has computed that many tokens."""
    if batch.drafts is None:
        return num_computed_tokens - job.num_computed_tokens
    return batch.drafts.steps_to_gain(num_computed_tokens - job.num_computed_tokens) - job.num_decode_steps


cdef inline int insert_event(DecodeBatch batch, int32_t job_id, int64_t step) except -1:
    """Give a request an event at the start of `step`, or at its finish if that comes first."""
    cdef Job* job = &batch.traffic.jobs[job_id]
    # The last token is sampled, and never computed.
    cdef int64_t last_step = step_reaching(batch, job, final_num_tokens(job) - 1) - 1
    job.decode_event = min(start_of_step(step), end_of_step(last_step))
    cdef Event event = event_of(job, job_id)
    batch.events.insert(batch.events.begin() + index_of(batch, event), event)
    return 0


cdef inline Event event_of(const Job* job, int32_t job_id) noexcept:
    return Event(job.decode_event, pack_key(job.running_order, job_id))


cdef inline size_t index_of(DecodeBatch batch, Event event) noexcept:
    """Return where an event is, or belongs, in `events`. Unlike `lower_bound`, this search has no branch to miss."""
    cdef const Event* events = batch.events.data()
    cdef size_t first = 0
    cdef size_t num_candidates = batch.events.size() + 1
    cdef size_t half
    while num_candidates > 1:
        half = num_candidates // 2
        first += half * is_earlier(event, events[first + half - 1])
        num_candidates -= half
    return first


cdef inline void set_within_span(DecodeBatch batch, Job* job, bint within_span) noexcept:
    """Move a request into or out of the sums over those whose context is shorter than the attention span."""
    if within_span == job.within_span:
        return
    cdef int64_t sign = 1 if within_span else -1
    batch.size_within_span += sign
    batch.num_computed_within_span += sign * batch.computed_tokens_of(job)
    job.within_span = within_span
    if batch.drafts is not None:
        batch.drafts.set_within_span(job, within_span)
