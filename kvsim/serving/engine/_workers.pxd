cimport cython
from libc.stdint cimport int32_t
from libcpp.vector cimport vector

from kvsim.serving.engine._replica cimport Replica
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.rules._router_caller cimport RouterCaller
from kvsim.serving.workload._traffic cimport Traffic


# Ranks are numbered over all the replicas: the first replica's, then the second's, and so on.
@cython.final
cdef class Workers:
    cdef Traffic traffic
    cdef list schedulers                # by rank
    cdef list replica_by_rank           # the `Replica` that times the rank's steps
    cdef RouterCaller router            # None for round-robin
    cdef int32_t num_replicas
    cdef int32_t ranks_per_replica
    cdef bint balances_by_load          # whether a replica picks its least loaded rank, or the next in turn
    cdef vector[int32_t] next_in_turn   # by replica: a rank, counted within that replica

    cdef int32_t pick_rank(self, int32_t job_id) except -2
    cdef int send(self, int32_t job_id, int32_t rank) except -1
    cdef int32_t pick_within_replica(self, int32_t replica) except -1

    cdef inline Scheduler scheduler_of(self, int32_t rank):
        return <Scheduler>self.schedulers[rank]

    cdef inline Replica replica_of(self, int32_t rank):
        return <Replica>self.replica_by_rank[rank]
