# Counts the tokens that the decode batch gains under speculative decoding.
#
# With a mean acceptance length of A, a request has gained floor(j A) tokens after j decode steps. So a step gains it
# the whole part of A, and one more token whenever the fractional parts carry over. Requests carry in different steps,
# so each has a remainder here, and a step is one pass over the remainders.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class Drafts:
    cdef int64_t numerator, denominator    # of the acceptance length

    # By a job's `draft_index`.
    cdef vector[int32_t] job_ids
    cdef vector[int32_t] remainders        # in units of 1 / denominator
    cdef vector[int32_t] within_span

    # What `look_ahead` last worked out. Timing a sequence of steps asks for one after another, and so goes on from it.
    cdef int64_t num_steps_ahead           # -1 once the requests have changed
    cdef vector[int32_t] remainders_ahead
    cdef int64_t gain                      # the tokens that all requests gain in those steps
    cdef int64_t gain_within_span          # the part that goes to requests within the attention span

    cdef int add(self, Job* jobs, int32_t job_id) except -1
    cdef void remove(self, Job* jobs, Job* job) noexcept
    cdef int look_ahead(self, int64_t num_steps) except -1
    cdef int advance(self, int64_t num_steps) except -1

    cdef inline void set_within_span(self, const Job* job, bint within_span) noexcept:
        self.within_span[job.draft_index] = within_span
        self.num_steps_ahead = -1

    cdef inline int64_t tokens_after(self, int64_t num_decode_steps) noexcept:
        """Return the tokens that a request gains in its first `num_decode_steps` steps."""
        return num_decode_steps * self.numerator // self.denominator

    cdef inline int64_t tokens_in_step(self, int64_t step) noexcept:
        """Return the tokens that a request gains in one of its decode steps, counted from 1."""
        return self.tokens_after(step) - self.tokens_after(step - 1)

    cdef inline int64_t steps_to_gain(self, int64_t num_tokens) noexcept:
        """Return the fewest decode steps in which a request gains that many tokens."""
        return (num_tokens * self.denominator + self.numerator - 1) // self.numerator
