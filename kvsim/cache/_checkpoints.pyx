"""Tracks where a hybrid model can resume a prefix. `_checkpoints.pxd` explains the terms and the state."""

from cython.operator cimport dereference, predecrement, preincrement
from libc.stdint cimport INT32_MAX, int32_t, int64_t

from kvsim.cache._cache cimport Hook
from kvsim.cache._lanes cimport above, prefix
from kvsim.cache._records cimport Details, HybridInfo, Node


cdef inline int64_t key_of(int64_t lane, int32_t position) noexcept:
    """Pack a lane and a position into one number, so that the keys of a lane sort together by position."""
    return lane * (<int64_t>1 << 32) + position


cdef inline int64_t private_lane(Path path) noexcept:
    """Return the lane of a request's blocks past its chain. It is negative, and no other request has it."""
    return -1 - <int64_t>path.owner


cdef class Checkpoints(HybridBlocks):
    """The hybrid blocks of one cache. Creating this attaches it to the cache."""

    def __init__(self, Cache cache, LaneTable lanes, layout, int64_t interval_tokens):
        self.cache = cache
        self.lanes = lanes
        self.block_size = layout.block_size
        self.slots = layout.slots_per_hybrid_block
        self.window = layout.window
        self.width = max(layout.checkpoint_blocks, 1)
        self.interval = min(interval_tokens // layout.block_size, INT32_MAX)
        cache.attach(self)

    cdef int64_t key(self, Path path, int32_t position) noexcept:
        """Return the key of the hybrid block at this position. Requests with the same prefix get the same key."""
        if position > path.chain.length:
            return key_of(private_lane(path), position)
        return key_of(prefix(self.lanes, path.chain, position).lane, position)

    cdef Path path_to(self, int32_t node) noexcept:
        """Return the chain that ends at a cached hybrid block. For a private one, return only its owner."""
        cdef HybridInfo* info = &self.cache.hybrid_info[node]
        cdef int64_t lane = (info.key - info.position) // key_of(1, 0)
        if lane < 0:
            return Path(Chain(-1, 0), -1 - lane)
        return Path(Chain(lane, info.position), -1)

    cdef int32_t deepest_checkpoint(self, Path path, int32_t limit) noexcept:
        """Return the position of the deepest fully cached checkpoint that is no deeper than `limit`, or 0."""
        # Walk the cached hybrid blocks towards the root, a lane at a time, looking for `width` consecutive ones.
        cdef int32_t candidate = 0
        cdef int32_t next_needed = -1
        cdef int32_t position
        cdef int64_t limit_key, lane_key
        cdef map[int64_t, int32_t].iterator entry
        while limit > 0:
            limit_key = self.key(path, limit)
            lane_key = limit_key - limit
            entry = self.resident.upper_bound(limit_key)
            while entry != self.resident.begin() and dereference(predecrement(entry)).first > lane_key:
                position = dereference(entry).first - lane_key
                if position != next_needed:
                    candidate = position
                next_needed = position - 1
                if candidate - next_needed >= self.width or next_needed == 0:
                    return candidate
            if limit <= path.chain.length:
                path.chain = above(self.lanes, prefix(self.lanes, path.chain, limit))
            limit = path.chain.length
        return 0

    cdef int32_t slots_to_pin(self, Path path, int32_t position) noexcept:
        """Return how many of the available slots it would take to pin the checkpoint at this position."""
        cdef int32_t num_unpinned = 0
        cdef int32_t block
        cdef map[int64_t, int32_t].iterator entry
        for block in range(max(position - self.width, 0) + 1, position + 1):
            entry = self.resident.find(self.key(path, block))
            if entry == self.resident.end() or not self.cache.nodes[dereference(entry).second].pins:
                num_unpinned += 1
        return num_unpinned * self.slots

    cdef int share_answer(self, int32_t request, Path path) except -1:
        """Let any request find the private hybrid blocks that lie on a request's chain, now that it has grown.

        One that the cache already has from another request stays private, until it is evicted.
        """
        if self.holders.count(request):
            self.holders[request].path = path
        cdef int64_t lane_key = key_of(private_lane(path), 0)
        cdef int64_t shared_key
        cdef int32_t node
        cdef map[int64_t, int32_t].iterator entry = self.resident.upper_bound(lane_key)
        while entry != self.resident.end() and dereference(entry).first <= lane_key + path.chain.length:
            node = dereference(entry).second
            shared_key = self.key(path, self.cache.hybrid_info[node].position)
            if self.resident.count(shared_key):
                preincrement(entry)
                continue
            entry = self.resident.erase(entry)
            self.resident[shared_key] = node
            self.cache.hybrid_info[node].key = shared_key
        return 0

    # A running request's hybrid blocks

    cdef Holder* begin(self, int32_t request, Path path, int32_t prompt_end, int32_t fork) except NULL:
        """Start tracking a request's hybrid blocks, and return its record."""
        cdef Holder* holder = &self.holders[request]
        holder.path = path
        holder.prompt_end = prompt_end
        holder.fork = fork
        return holder

    cdef int pin_checkpoint(self, int32_t request, int32_t position) except -1:
        """Pin the whole checkpoint at this position, which must be deeper than any that the request pins."""
        cdef Holder* holder = &self.holders[request]
        cdef int32_t pinned_through = 0
        cdef int32_t block
        if not holder.pinned.empty():
            pinned_through = self.cache.hybrid_info[holder.pinned.back()].position
        if position:
            holder.checkpoints.push_back(position)
        for block in range(max(position - self.width, pinned_through) + 1, position + 1):
            self.pin(request, block)
        return 0

    cdef bint keeps(self, const Holder* holder, int32_t position, int32_t chunk_end) noexcept:
        """Return whether the request keeps the hybrid block at this position, as part of a checkpoint.

        `chunk_end` is the last full block of the prefill chunk. A recurrent state can be saved only there.
        """
        if 0 <= holder.prompt_end - position < self.width or 0 <= holder.fork - position < self.width:
            return True
        if position == holder.output_end:
            return True
        if not self.interval or not (self.window or position == chunk_end):
            return False
        cdef int32_t blocks_to_next_interval = self.interval - 1 - (position - 1) % self.interval
        return blocks_to_next_interval < self.width

    cdef int keep(self, int32_t request, int32_t position) except -1:
        """Pin a hybrid block that `keeps` has accepted, and note any checkpoint that it completes."""
        cdef Holder* holder = &self.holders[request]
        cdef bint ends_interval = self.interval and position % self.interval == 0
        if position == holder.prompt_end or position == holder.fork or ends_interval:
            holder.checkpoints.push_back(position)
        return self.pin(request, position)

    cdef int pin(self, int32_t request, int32_t position) except -1:
        """Pin one hybrid block, caching it first if need be."""
        cdef Cache cache = self.cache
        cdef Holder* holder = &self.holders[request]
        cdef int64_t key = self.key(holder.path, position)
        cdef int32_t node = self.resident[key]
        if not node:
            node = add_block(self, request, key, position)
        elif cache.hybrid_info[node].hidden:
            unhide(cache, node)
        elif cache.details and not cache.nodes[node].pins:
            if cache.has(Hook.ON_RESIZE):
                cache.hooks.call(Hook.ON_RESIZE, node, -self.slots, 0, 0)
            cache.remove_leaf(node)
        if cache.details:
            cache.details[node].uses += 1
        if not cache.nodes[node].pins:
            cache.private_slots += self.slots
        cache.nodes[node].pins += 1
        holder.pinned.push_back(node)
        return 0

    cdef int unpin_through(self, int64_t now, int32_t request, int32_t through) except -1:
        """Unpin the request's hybrid blocks at positions up to and including `through`, the deepest first."""
        cdef Cache cache = self.cache
        cdef Holder* holder = &self.holders[request]
        cdef int32_t count = 0
        cdef int32_t i, node
        while <size_t>count < holder.pinned.size() and cache.hybrid_info[holder.pinned[count]].position <= through:
            count += 1
        self.num_releases += count
        if self.num_releases > cache.allocated_hybrid_releases:
            cache.reserve_hybrid_releases(2 * self.num_releases)
        for i in range(count - 1, -1, -1):
            node = holder.pinned[i]
            cache.nodes[node].pins -= 1
            if cache.nodes[node].pins:
                continue
            cache.private_slots -= self.slots
            cache.mark_released(request, node)
            cache.hybrid_info[node].idle_since = now
            if cache.details:
                cache.hybrid_info[node].hidden = True
                cache.num_hidden += 1
                holder.passed.push_back(node)
        holder.pinned.erase(holder.pinned.begin(), holder.pinned.begin() + count)
        return 0

    # What the cache calls

    cdef int before_release(self, int32_t request) except -1:
        """Unpin all the request's hybrid blocks."""
        return self.unpin_through(self.cache.now, request, INT32_MAX)

    cdef int after_release(self, int32_t request) except -1:
        """Show the policy the hybrid blocks that the request left idle, with the notes and deadline of its leaf."""
        cdef Cache cache = self.cache
        cdef int32_t leaf = cache.pins[request].node
        cdef int32_t node
        for node in self.holders[request].passed:
            # Since the request unpinned it, the node may have been evicted, or used by another request.
            if cache.hybrid_info[node].hidden and cache.request_by_recency[cache.nodes[node].recency] == request:
                unhide(cache, node)
                cache.copy_notes(leaf, node)
                if cache.deadline:
                    cache.deadline[node] = cache.deadline[leaf]
                if cache.has(Hook.ON_RESIZE):
                    cache.hooks.call(Hook.ON_RESIZE, node, self.slots, 0, 0)
                cache.add_leaf(node)
        self.holders.erase(request)
        return 0

    cdef int evict(self, int32_t node) except -1:
        """Evict a hybrid block, and keep its node for reuse."""
        cdef Cache cache = self.cache
        if cache.hybrid_info[node].hidden:
            unhide(cache, node)
        elif cache.details:
            if cache.has(Hook.ON_EVICT):
                cache.hooks.call(Hook.ON_EVICT, node, self.slots, 0, 0)
            cache.remove_leaf(node)
        cache.nodes[node].cached_end = 0
        cache.used -= self.slots
        self.resident.erase(cache.hybrid_info[node].key)
        self.unused_nodes.push_back(node)
        return 0


cdef inline int32_t add_block(Checkpoints checkpoints, int32_t request, int64_t key, int32_t position) except -1:
    """Cache a new hybrid block, and return its node."""
    cdef Cache cache = checkpoints.cache
    cdef int32_t slots = checkpoints.slots
    cdef int32_t node
    if checkpoints.unused_nodes.empty():
        node = cache.create_node(0, 0)
    else:
        node = checkpoints.unused_nodes.back()
        checkpoints.unused_nodes.pop_back()
    checkpoints.resident[key] = node
    cache.nodes[node] = Node(parent=0, start=0, end=slots, cached_end=slots, children=0, pins=0, recency=0)
    cache.hybrid_info[node] = HybridInfo(key=key, idle_since=0, position=position, hidden=False)
    cache.used += slots
    if cache.details:
        cache.details[node] = Details(uses=0, uses_passed_up=0, uses_before_admission=0, admitted_by=request,
                                      newest_user=-1, queue=-1, tag=0, value=0, stamp=0)
    return node


cdef inline void unhide(Cache cache, int32_t node) noexcept:
    """Stop counting a hybrid block as hidden."""
    cache.hybrid_info[node].hidden = False
    cache.num_hidden -= 1
