from libc.stdint cimport int32_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Chain
from kvsim.policy._gateway cimport Needs


# What a queue of requests needs from `cache`. Each engine has a subclass with `waiting` and `blocks_needed_at`.
cdef class QueueNeeds(Needs):
    cdef Cache cache

    cdef int32_t blocks_needed_at(self, size_t position, int32_t node) noexcept
    cdef int32_t blocks_needed_by(self, Chain chain, int32_t earlier, int32_t node) noexcept
