# Speculation: a request's j-th decode step gains floor(j A) - floor((j - 1) A) tokens, where A is a fraction.
#
# So the decode batch's context grows unevenly. Each member has a remainder, and a step is one pass over them.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class Drafts:
    cdef int64_t numerator, denominator
    cdef vector[int32_t] members, remainders, within_span     # by a job's `place`
    # After `ahead` steps that have not been taken yet: the remainders, and the tokens gained by all and by those
    # within the span. `ahead` is -1 once the members change.
    cdef vector[int32_t] later
    cdef int64_t ahead, gain, gain_within

    cdef int add(self, Job* jobs, int32_t number) except -1
    cdef void remove(self, Job* jobs, Job* job) noexcept
    cdef int look_ahead(self, int64_t steps) except -1
    cdef int advance(self, int64_t steps) except -1

    cdef inline int64_t gained(self, int64_t decode_steps) noexcept:
        return decode_steps * self.numerator // self.denominator

    cdef inline int64_t steps_to_gain(self, int64_t tokens) noexcept:
        return (tokens * self.denominator + self.numerator - 1) // self.numerator
