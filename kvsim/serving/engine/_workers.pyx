"""Routes requests among the replicas behind one router: all replicas, the prefill workers, or the decode workers."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from kvsim.cache._cache cimport Cache

# vLLM's balancer counts a waiting request for more once a rank's cache is over half full: up to 4 times, when full.
cdef double CROWDED_CACHE_USAGE = 0.5
cdef double WAITING_WEIGHT_PER_USAGE = 6


cdef double balancer_load(Scheduler scheduler) noexcept:
    """Return a rank's load, as vLLM's data-parallel balancer scores it."""
    cdef Cache cache = scheduler.memory.cache
    cdef double usage = <double>(cache.capacity - cache.available()) / cache.capacity
    cdef double waiting_weight = 1 + WAITING_WEIGHT_PER_USAGE * max(usage - CROWDED_CACHE_USAGE, 0)
    return scheduler.num_running + scheduler.waiting.size() * waiting_weight


@cython.final
cdef class Workers:
    def __init__(self, *, Traffic traffic, list schedulers, list replica_by_rank, RouterCaller router, engine):
        self.traffic = traffic
        self.schedulers = schedulers
        self.replica_by_rank = replica_by_rank
        self.router = router
        self.num_replicas = engine.setup.replicas
        self.ranks_per_replica = engine.ranks
        self.balances_by_load = engine.setup.engine == "vllm"
        self.next_in_turn.resize(self.num_replicas)

    cdef int32_t pick_rank(self, int32_t job_id) except -2:
        """Return the rank for a request, or -1 if the router holds it back.

        Round-robin picks only the replica, which then picks one of its ranks.
        """
        if self.router is not None:
            return self.router.route(job_id)
        cdef int32_t replica = job_id % self.num_replicas
        if self.ranks_per_replica == 1:
            return replica
        return replica * self.ranks_per_replica + self.pick_within_replica(replica)

    cdef int32_t pick_within_replica(self, int32_t replica) except -1:
        """Return one of a replica's ranks: in vLLM the least loaded, in SGLang the next. Neither looks at prefixes."""
        cdef int32_t chosen = self.next_in_turn[replica]
        cdef double least_load = INFINITY
        cdef double load
        cdef int32_t offset, candidate
        if self.balances_by_load:
            for offset in range(self.ranks_per_replica):
                candidate = (self.next_in_turn[replica] + offset) % self.ranks_per_replica
                load = balancer_load(self.scheduler_of(replica * self.ranks_per_replica + candidate))
                if load < least_load:
                    least_load = load
                    chosen = candidate
        self.next_in_turn[replica] = (chosen + 1) % self.ranks_per_replica
        return chosen

    cdef int send(self, int32_t job_id, int32_t rank) except -1:
        """Put a request into a rank's waiting queue."""
        cdef Scheduler scheduler = self.scheduler_of(rank)
        self.traffic.jobs[job_id].replica = rank
        if scheduler.only_prefills:
            self.traffic.jobs[job_id].prefill_rank = rank
        return self.replica_of(rank).add_request(scheduler, job_id, self.traffic.now)
