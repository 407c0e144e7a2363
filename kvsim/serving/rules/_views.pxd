from libc.stdint cimport int32_t, int64_t


cdef class RuleCaller:
    cdef readonly object rule, running
    cdef readonly int64_t calls
    cdef readonly int32_t request
    cdef object call(self, str hook, int32_t request, tuple arguments)


cdef class RouterCaller(RuleCaller):
    cdef object views
    cdef tuple replicas
    cdef bint hears_first_tokens
    cdef int32_t route(self, int32_t job) except -1
