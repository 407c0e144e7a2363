"""The two write policies of a tier: write-through and write-back. docs/tiers.md has the rules."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Hook
from kvsim.cache._lanes cimport PinnedBlocks, prefix
from kvsim.cache._records cimport DepartureRecord, Holding, Node

import numpy as np

from kvsim.trace.chains import Chains

cdef int32_t NOT_PINNED = -1


cdef class Writer:
    """Writes requests to a tier's cache. It takes over the cache's eviction, so the cache can have no other driver."""

    def __init__(self, Cache cache):
        self.cache = cache
        cache.driver_evicts = True

    cdef int before_lookup(self, int64_t now) except -1:
        """Bring the cache up to date, because the GPU is about to admit a request that may load from it."""
        return 0

    cdef int32_t blocks_to_write(self, Chain chain, int32_t gpu_request) noexcept:
        """Return how many leading blocks of a prompt the tier takes."""
        return min(chain.length, self.slots_beside(0))

    cdef int64_t slots_beside(self, int32_t num_blocks) noexcept:
        """Return how many slots are left for a hybrid model's checkpoints, beside that many blocks of a prompt."""
        # Only the checkpoints of running requests cannot be evicted.
        return self.cache.capacity - self.cache.private_slots - num_blocks

    cdef int32_t write(self, int64_t now, Chain chain, Arrival arrival, int32_t num_blocks) except -1:
        """Let a request arrive with the first `num_blocks` of its prompt, and return its number in the tier."""
        cdef int32_t request = self.cache.admit(now, chain, -1, arrival, num_blocks, num_blocks, num_blocks)
        self.written.push_back(prefix(self.cache.index.table, self.cache.holdings[request].chain, num_blocks))
        return request

    cdef int repin(self, int64_t now, int32_t request, Chain chain) except -1:
        """Let a request that is about to be released pin again whatever is still cached of its prompt."""
        return 0

    cdef int write_answer(self, int64_t now, int32_t request, int32_t gpu_request, int32_t num_blocks) except -1:
        """Add a finished request's answer, which ends at depth `num_blocks`, if the tier has all of its prompt."""
        cdef Holding* holding = &self.cache.holdings[request]
        # An answer takes the policy's notes from its prompt's last node, so there must be one.
        if 0 < holding.blocks == holding.chain.length < num_blocks:
            self.cache.extend(now, request, num_blocks, num_blocks)
        return 0

    cdef int release(self, int64_t now, int32_t request, Outcome outcome) except -1:
        """Unpin a request, and make room for its answer."""
        self.cache.release(now, request, outcome)
        return self.make_room()

    cdef int share_answer(self, int64_t now, int32_t request, int32_t gpu_request, Chain chain) except -1:
        """Let any request hit a released request's answer, which has come back as the end of `chain`."""
        return self.cache.share_answer(now, request, chain)

    cdef int make_room(self) except -1:
        """Evict down to the capacity."""
        raise NotImplementedError

    def written_prompts(self):
        """Return the chains that were written, in order, and how many blocks of each the tier had already."""
        lanes = self.cache.index.table.lanes
        chains = Chains(
            lane_parent=np.array([lane.parent for lane in lanes], np.int32),
            lane_start=np.array([lane.start for lane in lanes], np.int32),
            lane=np.array([chain.lane for chain in self.written], np.int32),
            length=np.array([chain.length for chain in self.written], np.int32),
        )
        return chains, np.array([self.cache.pins[request].hit for request in range(self.written.size())], np.int32)


@cython.final
cdef class WriteThrough(Writer):
    """Copies each prompt as soon as it has been computed, as vLLM's `OffloadingConnector` does.

    vLLM pins nothing in the tier for a running request. But a policy ranks a leaf by its last request, and may read how
    that request ended. So a running request does pin its blocks here, which hides them from the policy, and it gives
    them up when LRU would take them. A policy that imitates LRU thus gives exactly LRU's results.
    """

    # By request: how many releases came before it was written, which is the recency of its blocks; or NOT_PINNED.
    cdef vector[int32_t] recency
    cdef int32_t oldest_pinned    # No earlier request pins a block

    cdef int32_t write(self, int64_t now, Chain chain, Arrival arrival, int32_t num_blocks) except -1:
        cdef int32_t request = Writer.write(self, now, chain, arrival, num_blocks)
        self.recency.push_back(self.cache.num_releases)
        self.make_room()
        return request

    cdef int repin(self, int64_t now, int32_t request, Chain chain) except -1:
        cdef Holding* holding = &self.cache.holdings[request]
        cdef int32_t num_blocks
        if holding.blocks < holding.expected:
            # What was evicted is not written again.
            num_blocks = min(self.cache.match(now, chain, -1), holding.expected)
            self.cache.extend(now, request, num_blocks, num_blocks)
            # The policy has been told of the other blocks already, as they left.
            holding.expected = num_blocks
        return 0

    cdef int release(self, int64_t now, int32_t request, Outcome outcome) except -1:
        self.recency[request] = NOT_PINNED
        return Writer.release(self, now, request, outcome)

    cdef int make_room(self) except -1:
        """Evict down to the capacity. The policy chooses, except when a running request's blocks are the oldest."""
        cdef Cache cache = self.cache
        cdef int32_t recency
        if cache.used <= cache.capacity:
            return 0
        while cache.used > cache.capacity:
            recency = self.oldest_pinned_recency()
            if cache.is_plain_lru():
                cache.evict_least_recent(recency)
            else:
                while cache.used > cache.capacity and has_leaf_up_to(cache, recency):
                    cache.evict_leaf()
            if cache.used > cache.capacity:
                self.give_up_blocks(self.oldest_pinned)
        return evict_more_if_asked(cache)

    cdef int32_t oldest_pinned_recency(self) noexcept:
        """Move `oldest_pinned` to the first request that pins blocks, and return its recency, or else the newest."""
        while self.oldest_pinned < self.cache.num_requests:
            if self.recency[self.oldest_pinned] != NOT_PINNED:
                return self.recency[self.oldest_pinned]
            self.oldest_pinned += 1
        return self.cache.num_releases

    cdef int give_up_blocks(self, int32_t request) except -1:
        """Evict a running request's blocks, deepest first, until there is room or the rest have been used since."""
        cdef Cache cache = self.cache
        cdef Chain chain = cache.holdings[request].chain
        cdef int32_t node, depth
        cdef Node* record
        while cache.used > cache.capacity:
            node = cache.pins[request].node
            record = &cache.nodes[node]
            if not node or record.children or record.pins > 1 or record.recency > self.recency[request]:
                # What remains of its prompt is ranked by the later requests that use it.
                self.recency[request] = NOT_PINNED
                self.move_pin_up(request, 0)
                return offer_if_leaf(cache, node)
            depth = max(record.start, record.cached_end - (cache.used - cache.capacity))
            self.move_pin_up(request, cache.split_at(prefix(cache.index.table, chain, depth)))
            cache.discard(node)
        return 0

    cdef int move_pin_up(self, int32_t request, int32_t ancestor) except -1:
        """Let a running request pin its prompt only down to the end of this node."""
        cdef Cache cache = self.cache
        cdef Holding* holding = &cache.holdings[request]
        cdef int32_t node = cache.pins[request].node
        cdef int32_t depth = cache.nodes[ancestor].end
        cache.pinned.add(prefix(cache.index.table, holding.chain, depth))
        cache.pinned.remove(prefix(cache.index.table, holding.chain, holding.blocks))
        holding.blocks = depth
        holding.slots = depth
        cache.pins[request].node = ancestor
        cache.nodes[node].pins -= 1
        cache.nodes[ancestor].pins += 1
        if cache.details:
            cache.details[node].uses -= 1
            cache.details[ancestor].uses += 1
        return 0


@cython.final
cdef class WriteBack(Writer):
    """Copies a block when the GPU evicts it, and gives up the copy once the GPU has it again, as SGLang's HiCache does.

    The tier so holds the ends of prompts whose beginnings are on the GPU. Its tree has those beginnings too, so that
    a policy sees whole prompts. But they take no room, and a *mark* pins each one's last node until the GPU evicts it.
    """

    cdef Cache gpu_cache
    cdef PinnedBlocks on_gpu    # The blocks of the tier's tree that the GPU holds: the marked chains
    cdef vector[Chain] marks    # By node: the chain that ends with it if it is marked, or else an empty one
    # By request of the GPU: the node of an answer that is on no chain yet. It is pinned, and takes no room.
    cdef unordered_map[int32_t, int32_t] answers_on_gpu

    def __init__(self, Cache cache, Cache gpu_cache):
        super().__init__(cache)
        self.gpu_cache = gpu_cache
        self.on_gpu = PinnedBlocks(cache.index.table)
        gpu_cache.keep_records(-1, 0)

    cdef int before_lookup(self, int64_t now) except -1:
        self.take_in_evicted(now)
        return self.make_room()

    cdef int32_t blocks_to_write(self, Chain chain, int32_t gpu_request) noexcept:
        # Under speculative decoding the GPU may not have cached the last block yet.
        return min(chain.length, self.gpu_cache.holdings[gpu_request].blocks)

    cdef int64_t slots_beside(self, int32_t num_blocks) noexcept:
        return Writer.slots_beside(self, 0)

    cdef int32_t write(self, int64_t now, Chain chain, Arrival arrival, int32_t num_blocks) except -1:
        self.take_in_evicted(now)
        cdef int32_t request = Writer.write(self, now, chain, arrival, num_blocks)
        self.mark(self.written[request])
        self.make_room()
        return request

    cdef int write_answer(self, int64_t now, int32_t request, int32_t gpu_request, int32_t num_blocks) except -1:
        Writer.write_answer(self, now, request, gpu_request, num_blocks)
        cdef int32_t node = self.cache.holdings[request].private_node
        if node:
            self.answers_on_gpu[gpu_request] = node
            self.cache.used -= self.cache.leaf_size(node)
            self.cache.nodes[node].pins += 1
        return 0

    cdef int share_answer(self, int64_t now, int32_t request, int32_t gpu_request, Chain chain) except -1:
        cdef Cache cache = self.cache
        cdef int32_t num_on_gpu = self.gpu_cache.match(now, chain, -1)
        self.take_in_evicted(now)
        self.take_in_answer(gpu_request)
        cache.share_answer(now, request, chain)
        cdef int32_t num_in_both = min(num_on_gpu, cache.match(now, chain, -1))
        self.mark(prefix(cache.index.table, cache.holdings[request].chain, num_in_both))
        return self.make_room()

    cdef int take_in_evicted(self, int64_t now) except -1:
        """Count as the tier's own the blocks that the GPU has evicted since the last call."""
        cdef vector[DepartureRecord]* records = &self.gpu_cache.records
        cdef DepartureRecord span
        cdef Chain gpu_chain
        cdef size_t position = 0
        self.cache.now = now
        while position < records.size():
            span = records[0][position]
            position += 1
            # Decoding evicts a block at a time. Joining such spans keeps the tree from being cut into single blocks.
            while (position < records.size() and records[0][position].last_user == span.last_user
                   and records[0][position].stop == span.start):
                span.start = records[0][position].start
                position += 1
            self.take_in_answer(span.last_user)
            gpu_chain = self.gpu_cache.holdings[span.last_user].chain
            self.take_in(self.gpu_cache.index.driver_chain(gpu_chain), span.start, span.stop)
        records.clear()
        return 0

    cdef int take_in_answer(self, int32_t gpu_request) except -1:
        """Count a request's whole answer as the tier's own, unless it is already. SGLang too copies whole nodes."""
        if not self.answers_on_gpu.count(gpu_request):
            return 0
        cdef int32_t node = self.answers_on_gpu[gpu_request]
        self.answers_on_gpu.erase(gpu_request)
        self.cache.used += self.cache.leaf_size(node)
        self.cache.nodes[node].pins -= 1
        return offer_if_leaf(self.cache, node)

    cdef int take_in(self, Chain prompt, int32_t start, int32_t stop) except -1:
        """Move the marks that lie on a prompt's blocks `start:stop` up to `start`, since the GPU has evicted those."""
        cdef Cache cache = self.cache
        cdef Chain chain = prefix(cache.index.table, cache.index.known_prefix(prompt), stop)
        if chain.length <= start:
            # These are blocks of an answer, or of a prompt that was preempted before it was written.
            return 0
        cdef int32_t node = cache.index.node_at(chain)
        cdef bint start_is_marked = False
        while cache.nodes[node].end > start:
            if <size_t>node < self.marks.size() and self.marks[node].length:
                if not start_is_marked:
                    self.mark(prefix(cache.index.table, chain, start))
                    start_is_marked = True
                self.unmark(node)
            node = cache.nodes[node].parent
        return 0

    cdef int mark(self, Chain chain) except -1:
        """Note that the GPU holds this chain, which is in the tier's tree already."""
        cdef int32_t node = self.cache.split_at(chain)
        self.marks.resize(self.cache.num_nodes, Chain(-1, 0))
        if not node or self.marks[node].length:
            return 0
        cdef int64_t num_on_gpu = self.on_gpu.blocks
        self.marks[node] = chain
        self.on_gpu.add(chain)
        self.cache.used -= self.on_gpu.blocks - num_on_gpu
        if self.cache.overridden and is_leaf(&self.cache.nodes[node]):
            self.cache.remove_leaf(node)
        self.cache.nodes[node].pins += 1
        return 0

    cdef int unmark(self, int32_t node) except -1:
        """Note that the GPU no longer holds this marked node."""
        cdef int64_t num_on_gpu = self.on_gpu.blocks
        self.on_gpu.remove(self.marks[node])
        self.marks[node] = Chain(-1, 0)
        self.cache.used += num_on_gpu - self.on_gpu.blocks
        self.cache.nodes[node].pins -= 1
        return offer_if_leaf(self.cache, node)

    cdef int make_room(self) except -1:
        cdef Cache cache = self.cache
        if cache.used <= cache.capacity:
            return 0
        while cache.used > cache.capacity:
            cache.evict_leaf()
        return evict_more_if_asked(cache)


cdef inline bint has_leaf_up_to(Cache cache, int32_t recency) noexcept:
    """Return whether some evictable leaf was last used by that release or an earlier one."""
    cdef int32_t node
    while cache.oldest_recency <= recency:
        node = cache.node_by_recency[cache.oldest_recency]
        if cache.nodes[node].recency == cache.oldest_recency and is_leaf(&cache.nodes[node]):
            return True
        cache.oldest_recency += 1
    return False


cdef inline bint is_leaf(const Node* node) noexcept:
    """Return whether the node can be evicted."""
    return node.cached_end > node.start and not node.children and not node.pins


cdef inline int offer_if_leaf(Cache cache, int32_t node) except -1:
    """Offer a node that has lost a pin for eviction, unless something else still holds it."""
    if not is_leaf(&cache.nodes[node]):
        return 0
    # It may be older than the leaves that were evicted while it was pinned.
    cache.oldest_recency = min(cache.oldest_recency, cache.nodes[node].recency)
    return cache.add_leaf(node) if cache.overridden else 0


cdef inline int evict_more_if_asked(Cache cache) except -1:
    """Once there is room, go on evicting for as long as the policy's `keep_evicting` asks."""
    return cache.make_room() if cache.has(Hook.KEEP_EVICTING) else 0
