"""Tells an eviction policy which of its leaves an engine's waiting requests need."""

from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._lanes cimport prefix
from kvsim.cache._records cimport Node


cdef class QueueNeeds(Needs):
    cdef double requests_ahead(self, int32_t node) noexcept:
        """Return how many requests wait ahead of the first that needs this tree node, or infinity if none needs it."""
        cdef int64_t position
        for position in range(self.waiting()):
            if self.blocks_needed_at(position, node):
                return position
        return INFINITY

    cdef int32_t blocks(self, int32_t node) noexcept:
        """Return the most of the node's resident blocks that any one waiting request needs."""
        cdef int64_t position
        cdef int32_t most_needed = 0
        for position in range(self.waiting()):
            most_needed = max(most_needed, self.blocks_needed_at(position, node))
        return most_needed

    cdef int32_t blocks_needed_at(self, size_t position, int32_t node) noexcept:
        """Return how many of the node's resident blocks the request at this place in the queue would reuse."""
        return 0

    cdef int32_t blocks_needed_by(self, Chain chain, int32_t earlier, int32_t node) noexcept:
        """Return how many of the node's resident blocks a request would reuse. The arguments are those of `match`."""
        cdef Node* leaf = &self.cache.nodes[node]
        cdef int32_t num_resident = leaf.cached_end - leaf.start

        # A preempted request also needs the output that it had generated.
        if earlier >= 0 and self.cache.holdings[earlier].private_node == node:
            return num_resident

        # Otherwise the node must lie on the request's chain.
        if num_resident == 0 or chain.length <= leaf.start:
            return 0
        cdef Chain seen_prefix = self.cache.index.known_prefix(chain)
        if seen_prefix.length <= leaf.start or node_at(self.cache, seen_prefix, leaf.start + 1) != node:
            return 0

        # The chain may branch off inside the node, so climb back up to the branch.
        cdef int32_t depth = min(seen_prefix.length, leaf.cached_end)
        cdef int32_t deepest_node = node_at(self.cache, seen_prefix, depth)
        while deepest_node != node:
            depth = self.cache.nodes[deepest_node].start
            deepest_node = node_at(self.cache, seen_prefix, depth)
        return depth - leaf.start


cdef inline int32_t node_at(Cache cache, Chain chain, int32_t depth) noexcept:
    """Return the tree node that holds the chain's block at this depth, counted from 1."""
    return cache.index.node_at(prefix(cache.index.table, chain, depth))
