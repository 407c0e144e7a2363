"""Shows an eviction policy the requests that wait in a simulated engine."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Checkpoints, Path
from kvsim.policy._queue_needs cimport QueueNeeds
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class SchedulerNeeds(QueueNeeds):
    """Answers a policy's questions about one scheduler's queue. `cache` is the GPU's cache or one of its tiers."""

    cdef Scheduler scheduler

    def __init__(self, Scheduler scheduler, Cache cache):
        self.scheduler = scheduler
        self.cache = cache

    cdef int64_t waiting(self) noexcept:
        return self.scheduler.waiting.size()

    cdef int64_t last_wait_us(self) noexcept:
        return self.scheduler.memory.last_wait_us

    cdef int32_t blocks_needed_at(self, size_t position, int32_t node) noexcept:
        cdef int32_t request_id = self.scheduler.waiting[position]
        cdef Job* job = &self.scheduler.traffic.jobs[request_id]

        # A hybrid model's checkpoint is needed whole, or not at all.
        cdef int32_t checkpoint_position = self.cache.hybrid_position(node)
        cdef Path path = Path(job.chain_with_answer, request_id)
        cdef int64_t key
        if checkpoint_position:
            key = (<Checkpoints>self.cache.hybrid_blocks).key(path, checkpoint_position)
            if key != self.cache.hybrid_info[node].key:
                return 0
            return self.cache.nodes[node].cached_end - self.cache.nodes[node].start

        cdef int32_t earlier = job.admission_id if self.cache is self.scheduler.memory.cache else -1
        return self.blocks_needed_by(self.scheduler.traffic.known_chain(job), earlier, node)
