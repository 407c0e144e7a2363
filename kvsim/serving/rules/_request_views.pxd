cimport cython
from libc.stdint cimport int32_t

from kvsim.serving.workload._traffic cimport Job, Traffic


cdef class SimulatedRequest


@cython.final
cdef class RequestViews:
    cdef Traffic traffic     # None once the simulation is over
    cdef dict columns        # the trace's extra columns, by name
    cdef dict view_by_id     # the views of the requests that have not finished

    cdef SimulatedRequest view(self, int32_t request_id)


@cython.final
cdef class SimulatedRequest:
    cdef RequestViews views
    cdef readonly int32_t index

    cdef Job* job(self) except NULL
    cdef Job* finished_job(self, str attribute) except NULL


cdef int raise_detached_view() except -1
