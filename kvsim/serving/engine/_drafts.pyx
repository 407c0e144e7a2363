"""What the decode batch gains in each step under speculation. `_drafts.pxd` explains it."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from fractions import Fraction


@cython.final
cdef class Drafts:
    def __init__(self, acceptance_length):
        # As it was typed: 2.6 is 13/5.
        exact = Fraction(str(acceptance_length)).limit_denominator(10**6)
        self.numerator, self.denominator, self.ahead = exact.numerator, exact.denominator, -1

    cdef int add(self, Job* jobs, int32_t number) except -1:
        jobs[number].place, self.ahead = self.members.size(), -1
        self.members.push_back(number)
        self.remainders.push_back(jobs[number].decode_steps * self.numerator % self.denominator)
        self.within_span.push_back(False)
        return 0

    cdef void remove(self, Job* jobs, Job* job) noexcept:
        cdef int32_t place = job.place
        jobs[self.members.back()].place, self.ahead = place, -1
        self.members[place], self.remainders[place] = self.members.back(), self.remainders.back()
        self.within_span[place] = self.within_span.back()
        self.members.pop_back()
        self.remainders.pop_back()
        self.within_span.pop_back()

    cdef int look_ahead(self, int64_t steps) except -1:
        if not 0 <= self.ahead <= steps:
            self.later, self.ahead, self.gain, self.gain_within = self.remainders, 0, 0, 0
        cdef int32_t whole = self.numerator // self.denominator, part = self.numerator % self.denominator
        cdef int32_t denominator = self.denominator, count = self.later.size(), place, carry, gain, gain_within
        cdef int32_t* later = self.later.data()
        cdef const int32_t* within = self.within_span.data()
        while self.ahead < steps:
            gain = gain_within = 0
            for place in range(count):
                carry = later[place] + part >= denominator
                later[place] += part - (-carry & denominator)
                gain += whole + carry
                gain_within += -within[place] & (whole + carry)
            self.ahead, self.gain, self.gain_within = self.ahead + 1, self.gain + gain, self.gain_within + gain_within
        return 0

    cdef int advance(self, int64_t steps) except -1:
        """`gain` and `gain_within` are then those of these steps."""
        self.look_ahead(steps)
        self.remainders.swap(self.later)
        self.ahead = -1
        return 0
