cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.serving.engine._scheduler cimport Scheduler


@cython.final
cdef class Replica:
    cdef Scheduler scheduler
    cdef int32_t number
    cdef int64_t stretch, began, wake    # the steps under way: how many, since when and until when
    cdef int64_t steps, busy_us, prefill_us, loading_us

    cdef int enqueue(self, int32_t job, int64_t now) except -1
    cdef int start(self, int64_t now) except -1
    cdef int end(self) except -1
    cdef int64_t steps_ended(self, int64_t now) noexcept
