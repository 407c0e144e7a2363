"""Tells an eviction policy which of its leaves an engine's waiting requests need."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t

from kvsim.cache._records cimport Chain, Node


cdef class QueueNeeds(Needs):
    cdef double requests_ahead(self, int32_t node) noexcept:
        """Return how many requests wait ahead of the first that needs this tree node, or infinity if none needs it."""
        cdef Node* record = &self.cache.nodes[node]
        if record.cached_end == record.start:
            return INFINITY
        if self.cache.hybrid_position(node):
            return self.place_of_checkpoint(node)
        cdef Chain first_block = self.cache.index.driver_chain_to(node, record.start + 1)
        if first_block.length:
            return self.queue_index().first_place_with(first_block)
        return INFINITY if self.is_tier else self.queue_index().place_of_owner(node)

    cdef int32_t blocks(self, int32_t node) noexcept:
        """Return the most of the node's resident blocks that any one waiting request needs."""
        cdef Node* record = &self.cache.nodes[node]
        cdef Chain resident = self.cache.index.driver_chain_to(node, record.cached_end)
        if resident.length:
            return max(self.queue_index().longest_overlap(resident) - record.start, 0)
        # A checkpoint, or the output of a preempted request, is needed whole or not at all.
        return record.cached_end - record.start if self.requests_ahead(node) < INFINITY else 0

    cdef QueueIndex queue_index(self):
        """Return the index of the waiting requests."""
        raise NotImplementedError

    cdef double place_of_checkpoint(self, int32_t node) noexcept:
        """Return `requests_ahead` for a node that is a hybrid model's checkpoint."""
        return INFINITY
