cimport cython
from libc.stdint cimport int32_t
from libcpp.vector cimport vector

from kvsim.serving.engine._replica cimport Replica
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.rules._router_caller cimport RouterCaller
from kvsim.serving.workload._traffic cimport Traffic


@cython.final
cdef class Workers:
    cdef Traffic traffic
    cdef list ranks, timed_by     # by rank: its scheduler, and the `Replica` that times its steps
    cdef RouterCaller router      # None for round-robin
    cdef int32_t replicas, ranks_each
    cdef bint weighs_load
    cdef vector[int32_t] turns    # by replica: the rank that its balancer tries first

    cdef int32_t pick(self, int32_t job) except -2
    cdef int send(self, int32_t job, int32_t rank) except -1
    cdef int32_t balance(self, int32_t replica) except -1

    cdef inline Scheduler rank(self, int32_t number):
        return <Scheduler>self.ranks[number]

    cdef inline Replica replica_of(self, int32_t rank):
        return <Replica>self.timed_by[rank]
