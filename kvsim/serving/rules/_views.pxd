from libc.stdint cimport int32_t, int64_t


cdef class RuleCaller:
    cdef readonly object rule, running
    cdef readonly int64_t calls
    cdef readonly int32_t request
    cdef dict hooks      # those that the rule overrides, bound
    cdef int idle_refusals
    cdef object call(self, str hook, int32_t request, object first, object second)
    cdef int64_t time_named(self, str hook, object answer, int64_t now, bint idle, str wanted) except -1


cdef class RouterCaller(RuleCaller):
    cdef object views, replicas, fleet
    cdef dict held           # by job, in order of arrival
    cdef int64_t ask_again   # about those
    cdef int64_t placed      # the requests that are on a replica
    cdef int32_t route(self, int32_t job) except -2
    cdef int32_t route_held(self) except -2
    cdef int32_t place(self, str hook, int32_t job, object replica) except -1
    cdef int tell(self, str hook, int32_t job, object request, object replica) except -1
