"""The replicas behind one router: all of them, or the prefill or the decode workers."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from kvsim.cache._cache cimport Cache


@cython.final
cdef class Workers:
    def __init__(self, Traffic traffic, list ranks, list timed_by, RouterCaller router, engine):
        self.traffic, self.ranks, self.timed_by, self.router = traffic, ranks, timed_by, router
        self.replicas, self.ranks_each = engine.setup.replicas, engine.ranks
        self.weighs_load = engine.setup.engine == "vllm"
        self.turns.resize(self.replicas)

    cdef int32_t pick(self, int32_t job) except -2:
        """A rank, or -1 where the router holds the request. Round-robin leaves the rank to the replica."""
        if self.router is not None:
            return self.router.route(job)
        cdef int32_t replica = job % self.replicas
        return replica * self.ranks_each + (self.balance(replica) if self.ranks_each > 1 else 0)

    cdef int32_t balance(self, int32_t replica) except -1:
        """vLLM takes the least loaded and SGLang the next. Neither looks at prefixes."""
        cdef int32_t chosen = self.turns[replica], place, at
        cdef double least = INFINITY, load, held
        cdef Scheduler rank
        cdef Cache cache
        for at in range(self.ranks_each if self.weighs_load else 0):
            place = (self.turns[replica] + at) % self.ranks_each
            rank = self.rank(replica * self.ranks_each + place)
            cache = rank.memory.cache
            held = <double>(cache.capacity - cache.available()) / cache.capacity
            load = rank.running + rank.waiting.size() * (1 + 6 * max(held - 0.5, 0))
            if load < least:
                least, chosen = load, place
        self.turns[replica] = (chosen + 1) % self.ranks_each
        return chosen

    cdef int send(self, int32_t job, int32_t rank) except -1:
        self.traffic.jobs[job].replica = rank
        if self.rank(rank).only_prefills:
            self.traffic.jobs[job].prefill_rank = rank
        return self.replica_of(rank).enqueue(self.rank(rank), job, self.traffic.now)
