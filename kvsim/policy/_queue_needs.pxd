from libc.stdint cimport int32_t

from kvsim.cache._cache cimport Cache
from kvsim.policy._gateway cimport Needs
from kvsim.policy._queue_index cimport QueueIndex


# What a queue of requests needs from `cache`. Each engine has a subclass with `waiting` and `queue_index`.
cdef class QueueNeeds(Needs):
    cdef Cache cache
    cdef bint is_tier  # A preempted request finds its output again only on the GPU

    cdef QueueIndex queue_index(self)
    cdef double place_of_checkpoint(self, int32_t node) noexcept
