cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.serving.engine._costs cimport StepCosts
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._agenda cimport NEVER, Agenda


# When each replica next needs the event loop. A replica that is woken sooner leaves its old event behind.
@cython.final
cdef class Timetable:
    cdef Agenda wakes    # an event's key is the replica's id


@cython.final
cdef class Replica:
    cdef list schedulers               # one for each of the ranks that step together
    cdef Scheduler only_scheduler      # None where there are several
    cdef StepCosts costs
    cdef Timetable timetable
    cdef int32_t replica_id

    # The steps that are under way. There are several only if they are decodes with no event between them.
    cdef int64_t num_steps_under_way   # 0 while the replica is idle
    cdef int64_t began_at
    cdef int64_t wake_at               # when they end, or when an idle replica schedules again; or NEVER
    cdef vector[int64_t] rank_ps       # the first step's time on each rank
    cdef int64_t experts_ps            # and in the experts that the ranks share

    # Totals.
    cdef int64_t num_steps_ended
    cdef int64_t busy_us
    cdef int64_t prefill_us            # what prefills added to the steps
    cdef int64_t loading_us            # what loads from the tiers added to them

    cdef int add_request(self, Scheduler scheduler, int32_t job_id, int64_t now) except -1
    cdef int wake_by(self, int64_t time) except -1
    cdef int begin_steps(self, int64_t now) except -1
    cdef int64_t steps_ended_by(self, int64_t now) except -1

    # Private.
    cdef int64_t time_single_step(self, int64_t compute_us) except -1
    cdef int64_t count_steps_until(self, int64_t max_steps, int64_t time, int64_t* end) except -1

    cdef inline int end_steps(self) except -1:
        """End the steps that are under way, if any, now that the clock has reached `wake_at`."""
        cdef int64_t num_steps = self.num_steps_under_way
        cdef size_t rank
        if num_steps:
            self.num_steps_ended += num_steps
            self.busy_us += self.wake_at - self.began_at
        self.num_steps_under_way = 0
        self.wake_at = NEVER
        for rank in range(self.rank_ps.size()):
            (<Scheduler>self.schedulers[rank]).end_steps(num_steps)
        return 0
