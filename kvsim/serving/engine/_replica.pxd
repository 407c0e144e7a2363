cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.serving.engine._costs cimport StepCosts
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Agenda


# When each replica's steps end. A replica that is woken sooner leaves its old entry behind.
@cython.final
cdef class Timetable:
    cdef Agenda ends


# What the ranks' batches come to in one step.
cdef struct Step:
    int64_t slowest_ps, tokens, most_tokens, chunks


@cython.final
cdef class Replica:
    cdef list ranks                      # their schedulers
    cdef Scheduler only                  # or None, where there are several
    cdef StepCosts costs
    cdef Timetable timetable
    cdef int32_t number
    cdef int64_t stretch, began, wake    # the steps under way: how many, since when and until when
    cdef int64_t shared_ps               # of a stretch's first step: what its ranks spend together
    cdef vector[int64_t] own_ps          # and each by itself
    cdef int64_t steps, busy_us, prefill_us, loading_us

    cdef int enqueue(self, Scheduler rank, int32_t job, int64_t now) except -1
    cdef int wake_by(self, int64_t time) except -1
    cdef int start(self, int64_t now) except -1
    cdef int end(self) except -1
    cdef int64_t steps_ended(self, int64_t now) except -1

    cdef int time_one_step(self) except -1
    cdef int64_t experts_ps(self, const Step* step) noexcept
    cdef int64_t steps_until(self, int64_t most, int64_t until, int64_t* end) except -1
