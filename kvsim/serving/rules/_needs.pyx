"""Shows an eviction policy the requests that wait in a simulated engine."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Checkpoints, Path
from kvsim.policy._queue_index cimport QueueIndex
from kvsim.policy._queue_needs cimport QueueNeeds
from kvsim.serving.engine._scheduler cimport Scheduler


@cython.final
cdef class SchedulerNeeds(QueueNeeds):
    """Answers a policy's questions about one scheduler's queue. `cache` is the GPU's cache or one of its tiers."""

    cdef Scheduler scheduler

    def __init__(self, Scheduler scheduler, Cache cache):
        self.scheduler = scheduler
        self.cache = cache
        self.is_tier = cache is not scheduler.memory.cache

    cdef int64_t waiting(self) noexcept:
        return self.scheduler.waiting.size()

    cdef int64_t last_wait_us(self) noexcept:
        return self.scheduler.memory.last_wait_us

    cdef QueueIndex queue_index(self):
        return self.scheduler.indexed_queue()

    cdef double place_of_checkpoint(self, int32_t node) noexcept:
        cdef Path path = (<Checkpoints>self.cache.hybrid_blocks).path_to(node)
        if path.chain.length:
            return self.queue_index().first_place_with(path.chain)
        return self.queue_index().place_of_request(path.owner)
