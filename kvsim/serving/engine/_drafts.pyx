"""Counts the tokens that the decode batch gains under speculative decoding. `_drafts.pxd` explains how."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from fractions import Fraction


@cython.final
cdef class Drafts:
    def __init__(self, acceptance_length):
        # Going through text gives the number as it was typed: 2.6 is 13/5.
        fraction = Fraction(str(acceptance_length)).limit_denominator(10**6)
        self.numerator = fraction.numerator
        self.denominator = fraction.denominator
        self.num_steps_ahead = -1

    cdef int add(self, Job* jobs, int32_t job_id) except -1:
        cdef Job* job = &jobs[job_id]
        job.draft_index = self.job_ids.size()
        self.job_ids.push_back(job_id)
        self.remainders.push_back(job.num_decode_steps * self.numerator % self.denominator)
        self.within_span.push_back(False)
        self.num_steps_ahead = -1
        return 0

    cdef void remove(self, Job* jobs, Job* job) noexcept:
        """Remove a request, by moving the last one into its place."""
        cdef int32_t index = job.draft_index
        jobs[self.job_ids.back()].draft_index = index
        self.job_ids[index] = self.job_ids.back()
        self.remainders[index] = self.remainders.back()
        self.within_span[index] = self.within_span.back()
        self.job_ids.pop_back()
        self.remainders.pop_back()
        self.within_span.pop_back()
        self.num_steps_ahead = -1

    cdef int look_ahead(self, int64_t num_steps) except -1:
        """Set `gain` and `gain_within_span` to what the next steps will bring, without taking them."""
        if not 0 <= self.num_steps_ahead <= num_steps:
            self.remainders_ahead = self.remainders
            self.num_steps_ahead = self.gain = self.gain_within_span = 0

        # Local 32-bit values, and masks in place of branches, let the compiler vectorize the inner loop.
        cdef int32_t denominator = self.denominator
        cdef int32_t whole_part = self.numerator // self.denominator
        cdef int32_t fractional_part = self.numerator % self.denominator
        cdef int32_t num_requests = self.remainders_ahead.size()
        cdef int32_t* remainders = self.remainders_ahead.data()
        cdef const int32_t* within_span = self.within_span.data()
        cdef int32_t index, carry, step_gain, step_gain_within_span
        while self.num_steps_ahead < num_steps:
            step_gain = step_gain_within_span = 0
            for index in range(num_requests):
                carry = remainders[index] + fractional_part >= denominator
                remainders[index] += fractional_part - only_if(carry, denominator)
                step_gain += whole_part + carry
                step_gain_within_span += only_if(within_span[index], whole_part + carry)
            self.num_steps_ahead += 1
            self.gain += step_gain
            self.gain_within_span += step_gain_within_span
        return 0

    cdef int advance(self, int64_t num_steps) except -1:
        """Take some steps. `gain` and `gain_within_span` then say what they brought."""
        self.look_ahead(num_steps)
        self.remainders.swap(self.remainders_ahead)
        self.num_steps_ahead = -1
        return 0


cdef inline int32_t only_if(int32_t condition, int32_t value) noexcept:
    """Return `value` if `condition` is 1, and 0 if it is 0."""
    return -condition & value
