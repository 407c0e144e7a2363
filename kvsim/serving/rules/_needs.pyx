"""Tells an eviction policy which of its leaves the engine's waiting requests need."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Checkpoints, Path
from kvsim.cache._lanes cimport prefix
from kvsim.cache._records cimport Chain, Run
from kvsim.policy._gateway cimport Needs
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class QueueNeeds(Needs):
    """`cache` is that of the scheduler's GPU, or one of its tiers."""

    cdef Scheduler scheduler
    cdef Cache cache

    def __init__(self, Scheduler scheduler, Cache cache):
        self.scheduler, self.cache = scheduler, cache

    cdef int64_t waiting(self) noexcept:
        return self.scheduler.waiting.size()

    cdef double requests_ahead(self, int32_t run) noexcept:
        cdef int32_t job, ahead = 0
        for job in self.scheduler.waiting:
            if self.needed_by(job, run):
                return ahead
            ahead += 1
        return INFINITY

    cdef int32_t blocks(self, int32_t run) noexcept:
        cdef int32_t job, most = 0
        for job in self.scheduler.waiting:
            most = max(most, self.needed_by(job, run))
        return most

    cdef int32_t needed_by(self, int32_t number, int32_t run) noexcept:
        """How many of the run's resident blocks are the job's: of its prompt, or its own from before a preemption."""
        cdef Job* job = &self.scheduler.traffic.jobs[number]
        cdef Run* leaf = &self.cache.runs[run]
        cdef int32_t position = self.cache.position(run)
        cdef int64_t key
        if position:
            key = (<Checkpoints>self.cache.side_blocks).key(Path(job.chain, number), position)
            return leaf.top - leaf.start if key == self.cache.sides[run].key else 0
        if job.ticket >= 0 and self.cache is self.scheduler.memory.cache:
            if self.cache.holdings[job.ticket].own_run == run:
                return leaf.top - leaf.start
        if leaf.top == leaf.start or job.chain.length <= leaf.start:
            return 0
        cdef Chain known = self.cache.index.known(job.chain)
        if known.length <= leaf.start or self.run_at(known, leaf.start + 1) != run:
            return 0
        # The prompt may branch off inside the run.
        cdef int32_t depth = min(known.length, leaf.top), below
        while (below := self.run_at(known, depth)) != run:
            depth = self.cache.runs[below].start
        return depth - leaf.start

    cdef inline int32_t run_at(self, Chain known, int32_t depth) noexcept:
        return self.cache.index.run_at(prefix(self.cache.index.table, known, depth))
