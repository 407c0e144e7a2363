cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Chain
from kvsim.policy._waiting_queue cimport WaitingQueue
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.rules._prefixes cimport ActivePrefixes, SentPrefixes
from kvsim.serving.rules._request_views cimport RequestViews, SimulatedRequest


# The figures that describe how busy a replica is. A router can read each of them for all replicas at once.
cdef enum Gauge:
    AVAILABLE, WAITING, RUNNING, LOAD, BLOCKS_TO_COMPUTE, ACTIVE_BLOCKS, NUM_GAUGES


@cython.final
cdef class Fleet:
    cdef object replicas                 # the router's `SimulatedReplicas`, or None if no router is called
    cdef vector[vector[double]] gauges   # indexed by `Gauge`, and then by replica
    cdef ActivePrefixes active           # the prompts of each replica's waiting and running requests

    # The prompts that were ever routed to each replica, and those that ever reached its queue. The two differ only on
    # SGLang's decode workers, which are picked some time before they take a request.
    cdef SentPrefixes routed, queued
    cdef SentPrefixes answers            # what each replica has written, once it has come back in a prompt


@cython.final
cdef class SimulatedReplica:
    cdef readonly int32_t index
    cdef Scheduler scheduler     # None once the simulation is over
    cdef Cache gpu, host, disk   # a tier that the replica lacks is None
    cdef RequestViews views
    cdef Fleet fleet
    cdef WaitingQueue queue
    cdef int64_t num_active_blocks   # the distinct prompt blocks of its waiting and running requests
    cdef bint clock_was_read         # set whenever a rule reads `now`

    cdef void detach(self) noexcept
    cdef void publish_gauges(self) noexcept
    cdef int check_attached(self) except -1
    cdef Chain chain_of(self, SimulatedRequest request) except *
    cdef int32_t match_in(self, Cache cache, SimulatedRequest request) except -1
    cdef int64_t gauge(self, Gauge gauge) noexcept
    cdef int64_t checked_gauge(self, Gauge gauge) except? -1


cdef SimulatedReplica new_replica_view(int32_t index, Scheduler scheduler, RequestViews views, Fleet fleet)
