"""Tells an eviction policy which of its leaves the engine's waiting requests need."""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Checkpoints, Path
from kvsim.cache._lanes cimport prefix
from kvsim.cache._records cimport Chain, Node
from kvsim.policy._gateway cimport Needs
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class QueueNeeds(Needs):
    """Answers a policy's questions about one scheduler's queue. `cache` is the GPU's cache or one of its tiers."""

    cdef Scheduler scheduler
    cdef Cache cache

    def __init__(self, Scheduler scheduler, Cache cache):
        self.scheduler = scheduler
        self.cache = cache

    cdef int64_t waiting(self) noexcept:
        """Return the number of requests in the queue."""
        return self.scheduler.waiting.size()

    cdef int64_t last_wait_us(self) noexcept:
        """Return how long the request that was last admitted for the first time had waited."""
        return self.scheduler.memory.last_wait_us

    cdef double requests_ahead(self, int32_t node) noexcept:
        """Return how many requests wait ahead of the first that needs this tree node, or infinity if none needs it."""
        cdef int32_t request_id
        cdef int32_t num_ahead = 0
        for request_id in self.scheduler.waiting:
            if self.blocks_needed_by(request_id, node):
                return num_ahead
            num_ahead += 1
        return INFINITY

    cdef int32_t blocks(self, int32_t node) noexcept:
        """Return the most of the node's resident blocks that any one waiting request needs."""
        cdef int32_t request_id
        cdef int32_t most_needed = 0
        for request_id in self.scheduler.waiting:
            most_needed = max(most_needed, self.blocks_needed_by(request_id, node))
        return most_needed

    cdef int32_t blocks_needed_by(self, int32_t request_id, int32_t node) noexcept:
        """Return how many of the node's resident blocks the request would reuse."""
        cdef Job* job = &self.scheduler.traffic.jobs[request_id]
        cdef Node* leaf = &self.cache.nodes[node]
        cdef int32_t num_resident = leaf.cached_end - leaf.start

        # A hybrid model's checkpoint is needed whole, or not at all.
        cdef int32_t checkpoint_position = self.cache.hybrid_position(node)
        cdef Path path = Path(job.chain_with_answer, request_id)
        cdef int64_t key
        if checkpoint_position:
            key = (<Checkpoints>self.cache.hybrid_blocks).key(path, checkpoint_position)
            return num_resident if key == self.cache.hybrid_info[node].key else 0

        # A preempted request also needs the output that it had generated.
        if job.admission_id >= 0 and self.cache is self.scheduler.memory.cache:
            if self.cache.holdings[job.admission_id].private_node == node:
                return num_resident

        # Otherwise the node must lie on the request's prompt, or on the part of its output that is shared.
        cdef Chain chain = self.scheduler.traffic.known_chain(job)
        if num_resident == 0 or chain.length <= leaf.start:
            return 0
        cdef Chain seen_prefix = self.cache.index.known_prefix(chain)
        if seen_prefix.length <= leaf.start or self.node_at(seen_prefix, leaf.start + 1) != node:
            return 0

        # The prompt may branch off inside the node, so climb back up to the branch.
        cdef int32_t depth = min(seen_prefix.length, leaf.cached_end)
        cdef int32_t deepest_node = self.node_at(seen_prefix, depth)
        while deepest_node != node:
            depth = self.cache.nodes[deepest_node].start
            deepest_node = self.node_at(seen_prefix, depth)
        return depth - leaf.start

    cdef inline int32_t node_at(self, Chain chain, int32_t depth) noexcept:
        """Return the tree node that holds the chain's block at this depth, counted from 1."""
        return self.cache.index.node_at(prefix(self.cache.index.table, chain, depth))
