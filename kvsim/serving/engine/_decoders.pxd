# The decode batch: the running requests that are past their prefill.
#
# Each of them is scheduled the same number of tokens in every step, so a step's time depends only on a few sums. The
# batch keeps those sums, and visits a request only at its *events*: when its slots may change, and when it finishes.
# The steps between two events pass in one go.
#
# So that steps need not update each request, a job's `num_computed_tokens` and `num_decode_steps` are stored here as
# they would have been at the batch's step 0. `computed_tokens_of` gives the true count, and `remove` restores both.

cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t
from libcpp.vector cimport vector

from kvsim.serving.engine._costs cimport Batch, StepCosts
from kvsim.serving.engine._drafts cimport Drafts
from kvsim.serving.workload._agenda cimport NEVER, Event, low_half
from kvsim.serving.workload._traffic cimport Job, Traffic


# An event's time is counted in half steps. A request finishes at the end of one step, before any takes slots at the
# start of the next.
cdef inline int64_t start_of_step(int64_t step) noexcept:
    return 2 * step


cdef inline int64_t end_of_step(int64_t step) noexcept:
    return 2 * step + 1


@cython.final
cdef class DecodeBatch:
    cdef Traffic traffic
    cdef StepCosts costs
    cdef Drafts drafts                     # None without speculative decoding
    cdef int32_t tokens_per_request        # in each step: one, and the draft tokens
    cdef uint32_t block_size
    cdef int32_t[3] event_offsets          # a request's slots may change when its last block has this many tokens
    cdef bint visits_in_first_step         # whether a request also has an event in its first step here

    cdef int64_t num_steps                 # that have ended
    cdef int64_t size                      # requests
    cdef int64_t num_computed_tokens       # over all of them
    # The same two sums, over the requests whose context is still shorter than the attention span.
    cdef int64_t size_within_span
    cdef int64_t num_computed_within_span

    # Each request's next event, sorted with the earliest last. Ties go by running order. A batch is small, so this is
    # quicker than a heap.
    cdef vector[Event] events

    cdef int add(self, int32_t job_id) except -1
    cdef void remove(self, int32_t job_id) noexcept
    cdef int add_next_event(self, int32_t job_id) except -1
    cdef int visit_after(self, int32_t job_id, int64_t num_steps) except -1

    cdef inline int64_t num_step_tokens(self) noexcept:
        return self.size * self.tokens_per_request

    cdef inline Batch as_batch(self) noexcept:
        """Return the sums that the time of the coming step depends on."""
        cdef int64_t context_within = self.num_computed_within_span + self.size_within_span * self.tokens_per_request
        cdef int64_t context_beyond = (self.size - self.size_within_span) * self.costs.span
        return Batch(
            num_requests=self.size,
            num_tokens=self.num_step_tokens(),
            num_chunks=0,
            decode_context=self.num_computed_tokens + self.num_step_tokens(),
            decode_span_context=context_within + context_beyond,
            chunk_attention_ps=0,
        )

    cdef inline int64_t computed_tokens_of(self, const Job* job) noexcept:
        """Return how many tokens a request in the batch has computed by now."""
        if self.drafts is None:
            return job.num_computed_tokens + self.num_steps
        return job.num_computed_tokens + self.drafts.tokens_after(job.num_decode_steps + self.num_steps)

    cdef inline int advance(self, int64_t num_steps) except -1:
        """Let some steps pass, in which no request has an event before the end of the last."""
        self.num_steps += num_steps
        if self.drafts is None:
            self.num_computed_tokens += self.size * num_steps
            self.num_computed_within_span += self.size_within_span * num_steps
        else:
            self.drafts.advance(num_steps)
            self.num_computed_tokens += self.drafts.gain
            self.num_computed_within_span += self.drafts.gain_within_span
        return 0

    cdef inline int64_t growth_ps(self, int64_t num_steps) except -1:
        """Return how much longer a step will take after `num_steps` more, since the contexts grow."""
        if self.drafts is None:
            return num_steps * (self.costs.kv_read_ps * self.size + self.costs.span_read_ps * self.size_within_span)
        self.drafts.look_ahead(num_steps)
        return self.costs.kv_read_ps * self.drafts.gain + self.costs.span_read_ps * self.drafts.gain_within_span

    cdef inline int32_t pop_needing_slots(self) noexcept:
        """Return the next request whose slots may change in the coming step, or -1. Call `add_next_event` for it."""
        return self.pop_event() if self.next_event_time() == start_of_step(self.num_steps) else -1

    cdef inline int32_t pop_finished(self) noexcept:
        """Return the next request that has sampled its last token, or -1."""
        return self.pop_event() if self.next_event_time() < start_of_step(self.num_steps) else -1

    cdef inline int64_t steps_until_event(self) noexcept:
        """Return how many steps can pass before a request must be visited."""
        return (self.next_event_time() + 1) // 2 - self.num_steps

    cdef inline int64_t next_event_time(self) noexcept:
        return NEVER if self.events.empty() else self.events.back().time

    cdef inline int32_t pop_event(self) noexcept:
        cdef int32_t job_id = low_half(self.events.back().key)
        self.events.pop_back()
        self.traffic.jobs[job_id].decode_event = -1
        return job_id
