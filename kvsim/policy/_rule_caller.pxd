# Calls the hooks of a router or an admission rule, and checks what they return.
#
# Nothing here depends on the engine, which passes in its own views. The engine's times are in microseconds, and a
# rule's are in seconds.

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.policy._waiting_queue cimport WaitingQueue


cdef class RuleCaller:
    cdef readonly object rule
    cdef dict hooks                   # the bound methods that the rule overrides, by name
    cdef int num_idle_refusals        # how many times in a row it has refused while the engine had nothing to do

    # For error messages, and for noticing a call that never returns.
    cdef readonly object running      # the hook that is being called or whose answer was wrong, or else None
    cdef readonly int32_t request     # the id of the request that the latest call was about
    cdef readonly int64_t num_calls

    cdef object call(self, str hook, int32_t request_id, object first_argument, object second_argument)
    cdef int reject_answer(self, str hook, str reason) except -1
    cdef int64_t retry_time(self, str hook, object answer, int64_t now, bint engine_is_idle, str expected) except -1


@cython.final
cdef class AdmissionCaller(RuleCaller):
    cdef bint watches_slots, shares_queue   # the rule's class attributes

    # The rule's latest answer.
    cdef int32_t chosen_id            # -1 if it chose no request
    cdef readonly int64_t ask_again   # the time that it named, or INT64_MAX if it named none
    cdef bint answer_is_reusable

    cpdef int notify(self, str hook, int32_t request_id, object request, object replica) except -1
    cpdef int32_t choose(self, int64_t now, WaitingQueue queue, object replica, bint engine_is_idle) except -2


cdef inline bint is_number(object answer, object number_type):
    """Return whether `answer` is of that type from `numbers`. True and False do not count as numbers."""
    return isinstance(answer, number_type) and not isinstance(answer, bool)
