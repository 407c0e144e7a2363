"""A prefix cache as a radix tree with pins. Read `_cache.pxd` first: it has the contract and explains the state.

The class has what other modules call. The functions after it are private, and are grouped by subject.
"""

cimport cython
from libc.math cimport INFINITY, NAN, llround
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.algorithm cimport reverse

from kvsim.cache._heap cimport Entry, push, remove, settle
from kvsim.cache._lanes cimport LaneTable, prefix
from kvsim.cache._number_map cimport exchange, number_of
from kvsim.cache._random cimport uniform

import numpy as np

cdef int64_t NEVER = 2 ** 62
# A lifetime of this many seconds counts as infinite, since it would overflow as microseconds.
cdef double ENDLESS_SECONDS = 1e12
# A bit of `Cache.overridden` above those of the hooks. Any bit there takes the cache off its fast path for plain LRU.
cdef int HAS_TTL = 1 << 16
# Recencies are 32-bit numbers.
cdef int64_t MAX_HYBRID_RELEASES = 2 ** 30


cdef class Hooks:
    """A policy that overrides no hook, which is LRU. `policy/_hooks.pyx` has the subclasses that call a policy."""

    cdef double call(self, Hook hook, int32_t a, int32_t b, int32_t c, int32_t d) except? -1:
        raise NotImplementedError


cdef class HybridBlocks:
    """What the cache calls to keep a hybrid model's window or state blocks in step with its tree."""

    cdef int before_release(self, int32_t request) except -1:
        """Unpin the request's hybrid blocks, before the policy hears of its release."""
        raise NotImplementedError

    cdef int after_release(self, int32_t request) except -1:
        """Show the policy the hybrid blocks that the request left idle."""
        raise NotImplementedError

    cdef int evict(self, int32_t node) except -1:
        """Evict one hybrid block, whole."""
        raise NotImplementedError

    cdef int32_t next_use(self, int32_t node) noexcept:
        """Return the next request that will resume from this hybrid block, or -1. For offline policies."""
        return -1


@cython.final
cdef class Cache:
    """A cache of `capacity` slots that evicts as `hooks` say, and expires blocks that are idle for `ttl` seconds.

    `lanes` describes the driver's chains. It is None for a driver that uses `admit_precomputed`.
    """

    def __init__(self, int64_t capacity, Hooks hooks, uint64_t seed, double ttl, LaneTable lanes):
        self.capacity = capacity
        self.hooks = hooks
        self.random_state = seed
        self.ttl = ttl
        self.overridden = hooks.overridden
        # A policy that only sets lifetimes still evicts in LRU order, and needs no queues.
        self.ranked = self.overridden & ~(1 << LIFETIME)
        if ttl < INFINITY:
            self.overridden |= HAS_TTL
        if lanes is not None:
            self.index = NodeIndex(lanes)
            self.pinned = PinnedBlocks(self.index.table)
        if self.ranked:
            self.queues.resize(MAX_QUEUES)
        self.oldest_recency = 1
        self.watched_request = -1
        self.buffers = {}
        self.reserve(1, 1)
        # The root is its own parent. A permanent pin keeps it from ever being evictable.
        self.nodes[0].end = 0
        self.create_node(0, 0)
        self.nodes[0].pins = 1

    # A request's life

    cpdef int32_t match(self, int64_t now, Chain chain, int32_t earlier) except -1:
        """Return how many leading blocks of the chain are cached, after expiring what is due.

        `earlier` is -1, or a released request whose private blocks continue the chain. Those then count too.
        """
        advance_time(self, now)
        cdef int32_t cached = self.index.resident(self.index.known_prefix(chain), self.nodes)
        if earlier >= 0 and cached == chain.length and self.holdings[earlier].private_node:
            return self.nodes[self.holdings[earlier].private_node].cached_end
        return cached

    cpdef int32_t admit(self, int64_t now, Chain chain, int32_t earlier, Arrival arrival, int32_t expected,
                        int32_t blocks, int32_t slots) except -1:
        """Pin a new request's first `blocks` blocks, in `slots` slots in all, and return the request's number.

        `blocks` must be at least what `match` returns. The policy is told that the request will keep `expected`
        blocks. It may end up with fewer. It may end up with more only if `expected` covers its whole chain.
        """
        cdef int32_t request = self.num_requests
        self.current = request
        advance_time(self, now)

        cdef Chain indexed
        cdef int32_t node = add_chain(self, chain, &indexed)
        if expected < chain.length:
            node = node_ending_at(self, prefix(self.index.table, indexed, expected))

        cdef int32_t private_node = self.holdings[earlier].private_node if earlier >= 0 else 0
        register_request(self, request, &arrival, expected)
        self.holdings[request] = Holding(
            chain=indexed, blocks=0, slots=0, expected=expected, private_node=private_node, is_released=False)
        if self.has(ON_REUSE):
            list_reuse_spans(self, request, node)
        # The request starts out pinned at the root, so that taking its first blocks is the same as taking more.
        pin_path(self, request, 0, 0)
        self.pins[request].hit = grow_holding(self, request, blocks, slots)
        if self.details:
            announce_with_expected_blocks(self, request)
        if self.used > self.capacity and not self.driver_evicts:
            self.make_room()
        return request

    cpdef int extend(self, int64_t now, int32_t request, int32_t blocks, int32_t slots) except -1:
        """Grow a running request to `blocks` blocks in `slots` slots. Blocks past its chain are private to it."""
        self.current = request
        if slots > self.holdings[request].slots:
            advance_time(self, now)
        self.now = now
        grow_holding(self, request, blocks, slots)
        if self.used > self.capacity and not self.driver_evicts:
            self.make_room()
        return 0

    cpdef int release(self, int64_t now, int32_t request, Outcome outcome) except -1:
        """Unpin a request. Its full blocks stay cached, and its other slots become free."""
        cdef Holding* holding = &self.holdings[request]
        cdef Chain shared = prefix(self.index.table, holding.chain, holding.blocks)
        self.now = now
        self.current = request
        if holding.blocks < holding.chain.length:
            # Split off the blocks that the request never reached, so that they do not count as used.
            node_ending_at(self, shared)
            forget_mid_node_pin(self, request)
        self.pinned.remove(shared)
        self.private_slots -= holding.slots - shared.length
        self.used -= holding.slots - holding.blocks
        holding.is_released = True
        if self.requests:
            self.requests[request].kept = holding.blocks
            announce_resize(self, holding, holding.expected, holding.blocks)
        return self.unpin(now, request, &outcome)

    cpdef int share_answer(self, int64_t now, int32_t request, Chain chain) except -1:
        """Make a request's private blocks those of `chain` at the same depths. `_cache.pxd` says when to call it."""
        cdef Holding* holding = &self.holdings[request]
        cdef Chain old_chain = holding.chain
        if chain.length <= old_chain.length:
            return 0
        cdef Chain known = self.index.known_prefix(chain)
        if known.length < old_chain.length or prefix(self.index.table, known, old_chain.length).lane != old_chain.lane:
            raise ValueError(f"the chain does not begin with the prompt of request {request}")
        self.current = request
        advance_time(self, now)
        if not holding.is_released:
            settle_expected_blocks(self, holding)

        cdef int32_t answer_node = detach_private_blocks(self, holding, chain.length)
        if answer_node and known.length == old_chain.length:
            # The usual case: no prompt has had these blocks before, so the node only has to be made findable.
            holding.chain = Chain(self.index.add(chain, known.length, answer_node), chain.length)
        else:
            add_chain(self, chain, &holding.chain)
            if answer_node:
                merge_into_chain(self, request, answer_node)
        if self.has(ON_REUSE):
            record_use_of_answer(self, request, old_chain.length)
        if not holding.is_released:
            recount_pinned_blocks(self, request, old_chain)
        return 0

    cpdef int64_t available(self) noexcept:
        """Return how many slots are free or hold an evictable block."""
        return self.capacity - self.pinned.blocks - self.private_slots

    cpdef int32_t pinned_prefix(self, Chain chain) noexcept:
        """Return how many leading blocks of the chain are pinned already, and so cost nothing to pin again."""
        return self.pinned.overlap(self.index.known_prefix(chain))

    cdef int64_t next_expiry(self) noexcept:
        """Return the first time at which some block will have expired."""
        if self.expiring.empty():
            return NEVER
        return self.deadline[self.expiring[0].node] + 1

    # The faster way for a replay

    cdef int reserve(self, size_t num_nodes, size_t num_requests) except -1:
        """Allocate the arrays once, instead of doubling them as they fill."""
        reserve_nodes(self, num_nodes)
        return reserve_requests(self, 0, num_requests)

    cdef int admit_precomputed(self, int64_t now, const Arrival* arrival, int32_t node, const TreeGrowth* growth,
                               const ReuseSpans* reuse, bint evict) except -1:
        """Add the nodes that `growth` lists, and pin the next request down to the end of `node`.

        A caller that has more to pin for this request passes `evict=False`, and calls `make_room` itself.
        """
        cdef int32_t request = self.num_requests
        self.current = request
        advance_time(self, now)
        grow_tree(self, growth)
        register_request(self, request, arrival, self.nodes[node].end)
        if self.deadline:
            count_expired_misses(self, request, node)
        self.pins[request].hit = pin_path(self, request, node, self.nodes[node].end)
        if self.ranked:
            announce_arrival(self, request, reuse)
        if evict and self.used > self.capacity:
            self.make_room()
        return 0

    cdef int extend_precomputed(self, int64_t now, int32_t request, int32_t node, const TreeGrowth* growth) except -1:
        """Add the nodes that `growth` lists, and move a request's pin down to `node`, a new child of its deepest.

        The caller then makes room.
        """
        cdef int32_t parent = self.pins[request].node
        self.current = request
        advance_time(self, now)
        grow_tree(self, growth)
        if node == parent:
            return 0
        pin_path(self, request, node, self.nodes[node].end)
        self.nodes[parent].pins -= 1
        if self.details:
            self.details[parent].uses -= 1
            self.copy_notes(parent, node)
        if self.requests:
            self.requests[request].kept = self.nodes[node].end
        if self.has(ON_RESIZE):
            self.hooks.call(ON_RESIZE, node, self.nodes[node].end - self.nodes[node].start, 0, 0)
        return 0

    cdef inline int make_room(self) except -1:
        """Evict until the cache fits its capacity, and then for as long as the policy's `keep_evicting` asks."""
        cdef int32_t node
        if self.is_plain_lru():
            evict_plain_lru(self, INT32_MAX)
            return 0
        while self.used > self.capacity:
            # The policy cannot choose a hidden hybrid block, so one is evicted when LRU would take it.
            node = least_recent_leaf(self) if self.num_hidden else 0
            if not node or not self.hybrid_info[node].hidden:
                node = choose_victim(self)
            trim_leaf(self, node, min(self.leaf_size(node), self.used - self.capacity), EVICTED)
        while self.has(KEEP_EVICTING) and self.num_leaves and self.hooks.call(KEEP_EVICTING, 0, 0, 0, 0):
            node = choose_victim(self)
            trim_leaf(self, node, self.leaf_size(node), EVICTED)
        return 0

    cdef int unpin(self, int64_t now, int32_t request, const Outcome* outcome) except -1:
        """Remove a request's pin, give its blocks their recency and deadline, and tell the policy."""
        cdef int32_t node = self.pins[request].node
        self.now = now
        self.current = request
        if self.hybrid_info:
            self.hybrid_blocks.before_release(request)
        self.mark_released(request, node)
        if self.requests:
            self.requests[request].outcome = outcome[0]
            self.requests[request].ended_at = now
            self.requests[request].finished = True
            if self.has(ON_RELEASE):
                self.hooks.call(ON_RELEASE, request, 0, 0, 0)
        if self.deadline:
            extend_deadline(self, request, node)
        if self.hybrid_info:
            self.hybrid_blocks.after_release(request)
        self.nodes[node].pins -= 1
        if self.overridden and is_evictable(self, node):
            self.add_leaf(node)
        return 0

    cdef int drain(self) except -1:
        """Empty the cache after the last release, so that every block gets a departure record. No hook is called."""
        cdef int32_t node
        self.overridden = 0
        self.current = self.num_requests
        advance_time(self, self.now)
        while self.used:
            node = choose_victim(self)
            trim_leaf(self, node, self.nodes[node].cached_end - self.nodes[node].start, TRACE_ENDED)
        return 0

    # For the policy's views

    cdef inline bint has(self, Hook hook) noexcept:
        """Return whether the policy overrides the hook."""
        return (self.overridden >> hook) & 1

    cdef int place(self, int32_t node, int32_t queue, double priority) except -1:
        """Put an evictable leaf in a queue with this priority, taking it out of any queue that it was in."""
        cdef int32_t recency = self.nodes[node].recency
        remove_from_queue(self, node)
        push(&self.queues[queue], self.queue_positions, Entry(priority, recency, node))
        if self.reversed_positions:
            push(&self.reversed_queues[queue], self.reversed_positions, Entry(-priority, -recency, node))
        self.details[node].queue = queue
        self.num_leaves += 1
        self.num_queues = max(self.num_queues, queue + 1)
        return 0

    cdef int32_t last_in(self, int32_t queue) except -1:
        """Return the leaf with the highest priority in a queue that is not empty."""
        if not self.reversed_positions:
            build_reversed_queues(self)
        return self.reversed_queues[queue][0].node

    cdef inline int32_t leaf_size(self, int32_t node) noexcept:
        """Return how many blocks the policy sees in a leaf.

        That is all its cached blocks, except that an offline policy sees only the last ones that share a next use.
        """
        cdef int32_t start = self.nodes[node].start
        cdef int64_t use
        if self.offline and self.ranked and self.nodes[node].cached_end > start and not self.hybrid_position(node):
            use = self.next_use_index(node)
            if use > self.future_offsets[self.details[node].newest_user]:
                start = max(start, self.future_stop[use - 1])
        return self.nodes[node].cached_end - start

    cdef int64_t next_use_index(self, int32_t node) noexcept:
        """Return the index in `future_request` of the next use of the node's deepest cached block.

        If it is never used again, return the index just past the entries of the node's newest user.
        """
        cdef int32_t user = self.details[node].newest_user
        cdef int64_t low = self.future_offsets[user]
        cdef int64_t high = self.future_offsets[user + 1]
        cdef int64_t middle
        while low < high:
            middle = (low + high) // 2
            if self.future_stop[middle] < self.nodes[node].cached_end:
                low = middle + 1
            else:
                high = middle
        return low

    cdef double random(self) noexcept:
        """Return the next number in [0, 1) of this cache's seeded sequence."""
        return uniform(&self.random_state)

    # For hybrid blocks, and for the cache itself

    cdef int attach(self, HybridBlocks hybrid_blocks) except -1:
        """Make this the cache of a hybrid model. It must be called before the first request."""
        self.hybrid_blocks = hybrid_blocks
        reserve_nodes(self, self.allocated_nodes)
        self.hybrid_info[0] = HybridInfo(key=0, idle_since=0, position=0, hidden=False)
        return 0

    cdef int reserve_hybrid_releases(self, int64_t count) except -1:
        """Allocate recencies for `count` releases of hybrid blocks, on top of one for each request."""
        if count > MAX_HYBRID_RELEASES:
            raise MemoryError("too many checkpoints were kept: use fewer requests, or a longer retention interval")
        self.allocated_hybrid_releases = count
        return reserve_requests(self, 0, self.allocated_requests)

    cdef inline int32_t hybrid_position(self, int32_t node) noexcept:
        """Return the depth that a hybrid block belongs to, or 0 for an ordinary node."""
        return self.hybrid_info[node].position if self.hybrid_info else 0

    cdef inline int32_t create_node(self, int32_t parent, int32_t end) except -1:
        """Add a child of `parent` that ends at depth `end` and has nothing cached, and return its number."""
        cdef int32_t node = self.num_nodes
        cdef int32_t start = self.nodes[parent].end
        if self.free_nodes.empty():
            if <size_t>node == self.allocated_nodes:
                reserve_nodes(self, 2 * self.allocated_nodes)
            self.num_nodes += 1
        else:
            node = self.free_nodes.back()
            self.free_nodes.pop_back()
        self.nodes[node] = Node(parent=parent, start=start, end=end, cached_end=start, children=0, pins=0, recency=0)
        if self.details:
            self.details[node] = Details(uses=0, uses_passed_up=0, uses_before_admission=0, admitted_by=0,
                                         newest_user=-1, queue=-1, tag=0, value=0, stamp=0)
        if self.deadline:
            self.deadline[node] = 0
            self.expired_end[node] = 0
        if self.hybrid_info:
            self.hybrid_info[node] = HybridInfo(key=0, idle_since=0, position=0, hidden=False)
        return node

    cdef inline void mark_released(self, int32_t request, int32_t node) noexcept:
        """Make the node the most recently used one."""
        self.num_releases += 1
        self.request_by_recency[self.num_releases] = request
        self.node_by_recency[self.num_releases] = node
        self.nodes[node].recency = self.num_releases

    cdef inline void copy_notes(self, int32_t source, int32_t node) noexcept:
        """Give `node` the policy's notes on `source`."""
        self.details[node].tag = self.details[source].tag
        self.details[node].value = self.details[source].value
        self.details[node].stamp = self.details[source].stamp

    cdef inline int add_leaf(self, int32_t node) except -1:
        """Enter a node that has become evictable in the expiry heap and the policy's queues."""
        if self.deadline:
            push(&self.expiring, self.expiry_positions, Entry(self.deadline[node], self.nodes[node].recency, node))
        if self.ranked:
            self.rank(node)
        return 0

    cdef inline void remove_leaf(self, int32_t node) noexcept:
        """Take a node that is no longer evictable out of the expiry heap and the policy's queues."""
        if self.deadline:
            remove(&self.expiring, self.expiry_positions, node)
        remove_from_queue(self, node)

    cdef inline int rank(self, int32_t node) except -1:
        """Ask the policy for a leaf's queue and priority, and place it accordingly."""
        cdef int32_t queue = <int32_t>self.hooks.call(QUEUE, node, 0, 0, 0) if self.has(QUEUE) else 0
        cdef double priority = self.hooks.call(PRIORITY, node, 0, 0, 0) if self.has(PRIORITY) else 0
        return self.place(node, queue, priority)

    # For a tier's writer

    cdef inline bint is_plain_lru(self) noexcept:
        """Return whether no policy, log or hybrid block needs to hear of each leaf that is evicted."""
        return not self.overridden and not self.recording and not self.hybrid_info

    cdef void evict_least_recent(self, int32_t newest_recency) noexcept:
        """Under plain LRU, evict down to the capacity, but nothing that was used after that release."""
        evict_plain_lru(self, newest_recency)

    cdef int evict_leaf(self) except -1:
        """Evict as much of the policy's chosen leaf as exceeds the capacity."""
        cdef int32_t node = choose_victim(self)
        return trim_leaf(self, node, min(self.leaf_size(node), self.used - self.capacity), EVICTED)

    cdef int discard(self, int32_t node) except -1:
        """Drop the blocks of a childless node that has just been unpinned, and was never offered to the policy."""
        cdef int32_t blocks = self.nodes[node].cached_end - self.nodes[node].start
        if self.has(ON_RESIZE):
            self.hooks.call(ON_RESIZE, node, -blocks, 0, 0)
        self.nodes[node].cached_end -= blocks
        self.used -= blocks
        pass_up_to_parent(self, node)
        return 0

    cdef int32_t split_at(self, Chain chain) except -1:
        """Return the node that ends where an indexed chain ends, splitting a node if none does."""
        return node_ending_at(self, chain)

    # For the horizon

    cdef bint forget_leaf(self, int32_t node) except -1:
        """Evict a node whole if it is an evictable leaf, and return whether it was."""
        if not is_evictable(self, node):
            return False
        trim_leaf(self, node, self.leaf_size(node), FORGOTTEN)
        return True

    cdef int drop_requests_before(self, int32_t first) except -1:
        """Free the entries of the requests and the recencies below `first`."""
        cdef size_t num_kept = self.num_requests - first
        return reserve_requests(self, first, first + num_kept + num_kept // 2 + 1)

    # For Python

    def keep_records(self, int32_t watched_request, int32_t watched_depth):
        """Log every departure. If that request evicts a block at that depth, also log how its leaf was ranked."""
        self.recording = True
        self.watched_request = watched_request
        self.watched_depth = watched_depth

    def departures(self):
        """Return the logged departures as a structured array with the fields of `DepartureRecord`."""
        if self.records.empty():
            # Cython cannot view an empty array, and the result still needs its fields.
            self.records.reserve(1)
            return np.array(<DepartureRecord[:1]>self.records.data())[:0]
        return np.array(<DepartureRecord[:self.records.size()]>self.records.data())

    def set_future(self, offsets, request, stop, arrival):
        """Let an offline policy see the future: the arrays of a replay's `Future`, and each request's arrival."""
        self.future_offsets = offsets
        self.future_request = request
        self.future_stop = stop
        self.future_arrival = arrival
        self.offline = True

    def forget_hooks(self):
        """Break the reference cycles through this cache, so that its memory is freed as soon as it is dropped."""
        self.hooks = None
        self.hybrid_blocks = None

    def hits_and_expiries(self, Py_ssize_t requests):
        """Return two rows by request: the blocks that it hit, and those that it missed because they had expired."""
        cdef int32_t[:, ::1] counts = np.zeros((2, max(requests, self.num_requests)), np.int32)
        cdef int32_t request
        for request in range(self.num_requests):
            counts[0, request] = self.pins[request].hit
            counts[1, request] = self.pins[request].expired
        return counts.base

    def references(self):
        """Return how many pins are held, not counting the root's permanent one."""
        cdef int64_t total = 0
        cdef int32_t node
        for node in range(self.num_nodes):
            total += self.nodes[node].pins
        return total - 1


# Memory

cdef int resize_array(Cache cache, void* address_of_pointer, size_t num_bytes, size_t first_byte=0) except -1:
    """Reallocate the array behind one of the cache's pointers, keeping its contents.

    Only the bytes from `first_byte` to `num_bytes` get memory. The pointer is set back by as much, so that an entry
    keeps its index when the entries before it are dropped.

    numpy allocates it because numpy asks for huge pages. With `realloc`, page faults make a replay of a million
    leaves take half as long again.
    """
    cdef void** pointer = <void**>address_of_pointer
    cdef size_t key = <size_t>address_of_pointer
    cdef unsigned char[::1] resized = np.empty(max(num_bytes - first_byte, 1), np.uint8)
    cdef size_t old_num_bytes
    if pointer[0]:
        old_num_bytes = cache.buffers[key][1]
        memcpy(&resized[0], <void*>(<size_t>pointer[0] + first_byte), min(num_bytes, old_num_bytes) - first_byte)
    pointer[0] = <void*>(<size_t>&resized[0] - first_byte)
    cache.buffers[key] = (resized.base, num_bytes)
    return 0


cdef int reserve_nodes(Cache cache, size_t count) except -1:
    """Allocate `count` nodes in each array that this cache's policy and model need."""
    resize_array(cache, &cache.nodes, count * sizeof(Node))
    if cache.overridden:
        resize_array(cache, &cache.details, count * sizeof(Details))
    if cache.ranked:
        resize_array(cache, &cache.queue_positions, count * sizeof(int32_t))
    if cache.reversed_positions:
        resize_array(cache, &cache.reversed_positions, count * sizeof(int32_t))
    if cache.overridden & HAS_TTL or cache.has(LIFETIME):
        resize_array(cache, &cache.expired_end, count * sizeof(int32_t))
        resize_array(cache, &cache.expiry_positions, count * sizeof(int32_t))
        resize_array(cache, &cache.deadline, count * sizeof(int64_t))
    if cache.hybrid_blocks is not None:
        resize_array(cache, &cache.hybrid_info, count * sizeof(HybridInfo))
    cache.allocated_nodes = count
    return 0


cdef int reserve_requests(Cache cache, size_t first, size_t count) except -1:
    """Allocate the requests from number `first` up to `count`, and a recency for each one's release."""
    cdef size_t num_recencies = count + cache.allocated_hybrid_releases + 1
    resize_array(cache, &cache.pins, count * sizeof(Pin), first * sizeof(Pin))
    resize_array(cache, &cache.request_by_recency, num_recencies * sizeof(int32_t), first * sizeof(int32_t))
    resize_array(cache, &cache.node_by_recency, num_recencies * sizeof(int32_t), first * sizeof(int32_t))
    if cache.index is not None:
        resize_array(cache, &cache.holdings, count * sizeof(Holding), first * sizeof(Holding))
    if cache.hooks.overridden:
        resize_array(cache, &cache.requests, count * sizeof(Request), first * sizeof(Request))
    cache.first_request = first
    cache.allocated_requests = count
    return 0


# What the policy is told about requests

cdef inline int register_request(Cache cache, int32_t request, const Arrival* arrival, int32_t kept) except -1:
    """Count a new request, and store what the policy may read about it."""
    if <size_t>request == cache.allocated_requests:
        reserve_requests(cache, cache.first_request, 2 * cache.allocated_requests - cache.first_request)
    cache.num_requests = request + 1
    cache.pins[request].expired = 0
    if not cache.requests:
        return 0

    cdef Request* record = &cache.requests[request]
    record.arrival = arrival[0]
    record.arrived_at = cache.now
    record.kept = kept
    record.finished = False
    record.arrival.kind = number_of(&cache.kinds, arrival.kind)

    cdef int32_t last_of_session = exchange(&cache.latest_of_session, arrival.session, request)
    if last_of_session >= 0:
        record.arrival.session = cache.requests[last_of_session].arrival.session
    else:
        record.arrival.session = cache.num_sessions
        cache.num_sessions += 1

    record.previous = exchange(&cache.latest_of_agent, arrival.agent, request)
    if record.previous >= 0:
        record.arrival.agent = cache.requests[record.previous].arrival.agent
        record.turn = cache.requests[record.previous].turn + 1
    else:
        record.arrival.agent = cache.num_agents
        cache.num_agents += 1
        record.turn = 0
    return 0


cdef int list_reuse_spans(Cache cache, int32_t request, int32_t node) except -1:
    """Divide the path that ends with `node` into spans by their last user, and make `request` their newest user."""
    cdef int32_t user
    cache.reuse_earlier.clear()
    cache.reuse_stop.clear()
    while node:
        user = cache.details[node].newest_user
        cache.details[node].newest_user = request
        if user >= 0 and (cache.reuse_earlier.empty() or cache.reuse_earlier.back() != user):
            cache.reuse_earlier.push_back(user)
            cache.reuse_stop.push_back(cache.nodes[node].end)
        node = cache.nodes[node].parent
    reverse(cache.reuse_earlier.begin(), cache.reuse_earlier.end())
    reverse(cache.reuse_stop.begin(), cache.reuse_stop.end())
    return 0


cdef inline int announce_arrival(Cache cache, int32_t request, const ReuseSpans* reuse) except -1:
    """Call the policy's `on_reuse` for each span, and then its `on_arrival`."""
    cdef size_t span
    cdef int32_t start = 0
    for span in range(reuse.count):
        cache.hooks.call(ON_REUSE, request, reuse.earlier[span], start, reuse.stop[span])
        start = reuse.stop[span]
    if cache.has(ON_ARRIVAL):
        cache.hooks.call(ON_ARRIVAL, request, 0, 0, 0)
    return 0


cdef int announce_with_expected_blocks(Cache cache, int32_t request) except -1:
    """Announce an arrival as if the request already held all the blocks that it is expected to keep.

    An engine computes a prompt in chunks, but policies classify all of a request's blocks when it arrives.
    """
    cdef Holding* holding = &cache.holdings[request]
    cdef int32_t pinned_node = cache.pins[request].node
    cdef int32_t expected_node = node_at_depth(cache, holding, holding.expected)
    if not cache.has(ON_ARRIVAL) and not cache.has(ON_REUSE):
        return 0

    cdef vector[int32_t] true_ends
    cdef int32_t node = expected_node
    while node and cache.nodes[node].cached_end < min(cache.nodes[node].end, holding.expected):
        true_ends.push_back(cache.nodes[node].cached_end)
        cache.nodes[node].cached_end = min(cache.nodes[node].end, holding.expected)
        node = cache.nodes[node].parent
    cache.pins[request].node = expected_node

    cdef ReuseSpans reuse = ReuseSpans(cache.reuse_stop.size(), cache.reuse_earlier.data(), cache.reuse_stop.data())
    announce_arrival(cache, request, &reuse)

    cdef int32_t true_end
    cache.pins[request].node = pinned_node
    node = expected_node
    for true_end in true_ends:
        cache.nodes[node].cached_end = true_end
        node = cache.nodes[node].parent
    return 0


cdef int announce_resize(Cache cache, Holding* holding, int32_t old_depth, int32_t new_depth) except -1:
    """Call `on_resize` for each node of a request's path between two depths. The policy has counted to the first."""
    if not cache.has(ON_RESIZE):
        return 0
    cdef int32_t low = min(old_depth, new_depth)
    cdef int32_t high = max(old_depth, new_depth)
    cdef int32_t node = node_at_depth(cache, holding, high)
    cdef int32_t blocks
    while low < high:
        blocks = high - max(cache.nodes[node].start, low)
        cache.hooks.call(ON_RESIZE, node, blocks if new_depth > old_depth else -blocks, 0, 0)
        high -= blocks
        node = cache.nodes[node].parent
    return 0


# Answers that come back in a later prompt

cdef int settle_expected_blocks(Cache cache, Holding* holding) except -1:
    """Tell the policy how many private blocks a running request has, which it would otherwise hear at the release.

    Other requests may now hit those blocks, or cache the next ones first, so the count cannot wait any longer.
    """
    cdef int32_t depth = max(holding.blocks, min(holding.expected, holding.chain.length))
    announce_resize(cache, holding, holding.expected, depth)
    holding.expected = depth
    return 0


cdef int announce_shared_answer(Cache cache, int32_t request, int32_t num_cached, int32_t depth) except -1:
    """Tell the policy of the blocks that a request has just added to its shared answer, down to `depth`.

    The first `num_cached` blocks of its path were cached before, and so have been counted.
    """
    cdef Holding* holding = &cache.holdings[request]
    cdef int32_t num_counted = max(num_cached, holding.expected)
    holding.expected = depth
    if num_counted >= depth:
        return 0
    # New nodes get the notes of the one above. The root has none, so a node directly under it keeps its own.
    cdef int32_t last_counted = node_at_depth(cache, holding, max(num_counted, 1))
    cdef int32_t node = cache.pins[request].node
    while node != last_counted:
        cache.copy_notes(last_counted, node)
        node = cache.nodes[node].parent
    return announce_resize(cache, holding, num_counted, depth)


cdef int32_t detach_private_blocks(Cache cache, Holding* holding, int32_t depth) except -1:
    """Return a node with the request's private blocks that ends at `depth`, or 0. Deeper blocks stay private."""
    cdef int32_t node = holding.private_node
    if not node:
        return 0
    if cache.nodes[node].cached_end > depth:
        return split_node(cache, node, depth)
    cache.nodes[node].end = depth
    holding.private_node = 0
    return node


cdef int merge_into_chain(Cache cache, int32_t request, int32_t answer_node) except -1:
    """Move an answer's cached blocks to the nodes that the request's chain has at their depths, and drop its own node.

    Those nodes exist because another prompt had the same blocks. Any that they still hold are not cached twice.
    """
    cdef Holding* holding = &cache.holdings[request]
    cdef Node answer = cache.nodes[answer_node]
    if answer.cached_end == answer.start:
        return 0
    cdef Chain answer_chain = prefix(cache.index.table, holding.chain, answer.cached_end)
    cdef int32_t num_cached = cache.index.resident(answer_chain, cache.nodes)
    cdef int32_t last_cached = node_ending_at(cache, prefix(cache.index.table, answer_chain, num_cached))
    cdef int32_t target = node_ending_at(cache, answer_chain)
    if num_cached > answer.start and cache.has(ON_RESIZE):
        cache.hooks.call(ON_RESIZE, answer_node, answer.start - num_cached, 0, 0)

    # Pinning the path caches it, and counts the request as a user of it instead of the answer's node.
    cdef int32_t pinned_node = cache.pins[request].node
    pin_path(cache, request, target, answer.cached_end)
    if cache.details:
        cache.details[answer_node].uses -= 1
        if is_evictable(cache, answer_node):
            cache.remove_leaf(answer_node)
    cache.nodes[answer_node].cached_end = answer.start
    cache.used -= answer.cached_end - answer.start
    pass_up_to_parent(cache, answer_node)

    cdef int32_t node = target
    while node != last_cached:
        cache.nodes[node].recency = answer.recency
        if cache.details:
            cache.copy_notes(answer_node, node)
        node = cache.nodes[node].parent
    if answer.recency >= cache.nodes[target].recency:
        cache.nodes[target].recency = answer.recency
        cache.node_by_recency[answer.recency] = target
    if cache.deadline:
        cache.deadline[target] = max(cache.deadline[target], cache.deadline[answer_node])

    if holding.private_node:
        # The rest of the answer now hangs under the chain, and is still the request's deepest node.
        cache.nodes[holding.private_node].parent = target
        cache.nodes[target].children += 1
        cache.node_by_recency[answer.recency] = holding.private_node
        cache.pins[request].node = pinned_node
    if holding.private_node or holding.is_released:
        cache.nodes[target].pins -= 1
    cache.nodes[answer_node].pins = 0
    if cache.overridden and is_evictable(cache, target):
        cache.add_leaf(target)
    return 0


cdef void record_use_of_answer(Cache cache, int32_t request, int32_t start) noexcept:
    """Note the request as a user of its chain past depth `start`, so that `on_reuse` names it for its answer too."""
    cdef int32_t node = cache.index.node_at(cache.holdings[request].chain)
    while cache.nodes[node].end > start:
        cache.details[node].newest_user = max(cache.details[node].newest_user, request)
        node = cache.nodes[node].parent


cdef int recount_pinned_blocks(Cache cache, int32_t request, Chain old_chain) except -1:
    """Count as shared those of a running request's pinned blocks that its chain has grown to cover."""
    cdef Holding* holding = &cache.holdings[request]
    cdef Chain was_shared = prefix(cache.index.table, old_chain, holding.blocks)
    cdef Chain shared = prefix(cache.index.table, holding.chain, holding.blocks)
    cache.pinned.add(shared)
    cache.pinned.remove(was_shared)
    cache.private_slots -= shared.length - was_shared.length
    return note_where_pin_stops(cache, request, holding.blocks)


# Pins

cdef int32_t grow_holding(Cache cache, int32_t request, int32_t blocks, int32_t slots) except -1:
    """Let a request hold `blocks` blocks in `slots` slots. Return how many of those blocks were cached already."""
    cdef Holding* holding = &cache.holdings[request]
    cdef int32_t private_before = holding.slots - min(holding.blocks, holding.chain.length)
    cdef int32_t private_after = slots - min(blocks, holding.chain.length)
    cdef int32_t hit = blocks
    if blocks > holding.blocks:
        hit = move_pin_down(cache, request, blocks)
    # Moving the pin has counted the full blocks. This adds the other slots.
    cache.used += (slots - blocks) - (holding.slots - holding.blocks)
    cache.private_slots += private_after - private_before
    holding.blocks = blocks
    holding.slots = slots
    if cache.available() < 0 and not cache.driver_evicts:
        raise OverflowError("the driver pinned more than the cache holds")
    return hit


cdef inline int32_t move_pin_down(Cache cache, int32_t request, int32_t depth) except -1:
    """Move a request's pin down to `depth`. Return how many blocks down to there were cached already."""
    cdef Holding* holding = &cache.holdings[request]
    cdef Chain shared
    if holding.blocks < holding.chain.length:
        shared = prefix(cache.index.table, holding.chain, depth)
        cache.pinned.add(shared)
        cache.pinned.remove(prefix(cache.index.table, shared, holding.blocks))
        split_at_other_pins(cache, request, shared)

    cdef int32_t node = node_at_depth(cache, holding, depth)
    if cache.nodes[node].cached_end > depth:
        # A pin holds every cached block of its node, so split off those that this request does not need yet.
        node = node_ending_at(cache, shared)

    cdef int32_t old_node = cache.pins[request].node
    cdef int32_t hit = pin_path(cache, request, node, depth)
    cache.nodes[old_node].pins -= 1
    if cache.details:
        cache.details[old_node].uses -= 1
        if holding.expected < min(depth, holding.chain.length):
            announce_shared_answer(cache, request, hit, min(depth, holding.chain.length))
    note_where_pin_stops(cache, request, depth)
    return hit


cdef inline int note_where_pin_stops(Cache cache, int32_t request, int32_t depth) except -1:
    """List the request in `pinned_mid_node` if its pin, at this depth, stops before the end of a shared node."""
    forget_mid_node_pin(cache, request)
    if depth < min(cache.nodes[cache.pins[request].node].end, cache.holdings[request].chain.length):
        cache.pinned_mid_node.push_back(request)
    return 0


cdef inline int split_at_other_pins(Cache cache, int32_t request, Chain chain) except -1:
    """Split the node where the chain's cached prefix ends, if another request is pinned there.

    A pin holds every cached block of its node. Caching more of that node would make the other request hold too much.
    """
    cdef size_t num_mid_node = cache.pinned_mid_node.size()
    if num_mid_node == 0 or (num_mid_node == 1 and cache.pinned_mid_node[0] == request):
        return 0
    cdef Chain cached = prefix(cache.index.table, chain, cache.index.resident(chain, cache.nodes))
    cdef int32_t node = cache.index.node_at(cached)
    cdef int32_t own_pins = 1 if node == cache.pins[request].node else 0
    if cached.length < chain.length and cache.nodes[node].pins > own_pins:
        node_ending_at(cache, cached)
    return 0


cdef inline void forget_mid_node_pin(Cache cache, int32_t request) noexcept:
    """Remove the request from `pinned_mid_node`, if it is there."""
    cdef size_t i
    for i in range(cache.pinned_mid_node.size()):
        if cache.pinned_mid_node[i] == request:
            cache.pinned_mid_node[i] = cache.pinned_mid_node.back()
            cache.pinned_mid_node.pop_back()
            return


cdef inline int32_t pin_path(Cache cache, int32_t request, int32_t deepest, int32_t depth) except -1:
    """Cache the path down to `depth` in node `deepest`, even beyond the capacity, and pin it.

    Return how many of its blocks were cached already.
    """
    cdef Node* nodes = cache.nodes
    cdef int32_t node = deepest
    cdef int32_t new_children = 0
    # Fill the empty nodes, climbing to the first that has a cached block.
    while node and nodes[node].cached_end == nodes[node].start:
        nodes[node].cached_end = nodes[node].end
        nodes[node].children = new_children
        if cache.details:
            cache.details[node].uses_before_admission = cache.details[node].uses
            cache.details[node].admitted_by = request
        new_children = 1
        node = nodes[node].parent
    if cache.overridden:
        if is_evictable(cache, node):
            cache.remove_leaf(node)
        cache.details[deepest].uses += 1
        cache.details[deepest].newest_user = max(cache.details[deepest].newest_user, request)
    cdef int32_t hit = nodes[node].cached_end
    nodes[node].cached_end = nodes[node].end
    nodes[node].children += new_children
    nodes[deepest].cached_end = depth
    nodes[deepest].pins += 1
    cache.pins[request].node = deepest
    cache.used += depth - hit
    return hit


# The shape of the tree

cdef inline bint is_evictable(Cache cache, int32_t node) noexcept:
    """Return whether the node has a cached block, no cached child and no pin."""
    cdef Node* record = &cache.nodes[node]
    return record.cached_end > record.start and not record.children and not record.pins


cdef inline int grow_tree(Cache cache, const TreeGrowth* growth) except -1:
    """Add the nodes that `growth` lists and the tree does not have yet."""
    cdef int32_t origin
    while cache.num_nodes < growth.num_nodes:
        origin = growth.origin[cache.num_nodes]
        if origin < 0:
            split_node(cache, -origin, growth.end[cache.num_nodes])
        else:
            cache.create_node(origin, growth.end[cache.num_nodes])
    return 0


cdef int32_t node_at_depth(Cache cache, Holding* holding, int32_t depth) except -1:
    """Return the node of a request's block at this depth. Past its chain, create or lengthen its private node."""
    if depth <= holding.chain.length:
        return cache.index.node_at(prefix(cache.index.table, holding.chain, depth))
    cdef int32_t node = holding.private_node
    cdef int32_t parent
    if not node:
        parent = cache.index.node_at(holding.chain)
        node = cache.create_node(parent, depth)
        holding.private_node = node
        if cache.details and depth > holding.expected:
            # The policy did not see this node on arrival, so it gets the notes of the prompt's last node.
            cache.copy_notes(parent, node)
    cache.nodes[node].end = max(cache.nodes[node].end, depth)
    return node


cdef inline int32_t add_chain(Cache cache, Chain driver_chain, Chain* indexed) except -1:
    """Return the node that ends where a driver's chain ends, adding one if need be. Set `indexed` to that chain."""
    cdef Chain known = cache.index.known_prefix(driver_chain)
    cdef int32_t node = node_ending_at(cache, known)
    if known.length < driver_chain.length:
        node = cache.create_node(node, driver_chain.length)
        known = Chain(cache.index.add(driver_chain, known.length, node), driver_chain.length)
    indexed[0] = known
    return node


cdef int32_t node_ending_at(Cache cache, Chain chain) except -1:
    """Return the node that ends where an indexed chain ends, splitting a node if none does."""
    cdef int32_t lower = cache.index.node_at(chain)
    if cache.nodes[lower].end == chain.length:
        return lower
    cdef int32_t upper = split_node(cache, lower, chain.length)
    cdef int32_t request
    cache.index.split(chain, cache.nodes[upper].start, upper)
    if cache.nodes[lower].pins and not cache.nodes[upper].children:
        # Nothing of the lower part is cached, so its pins really stop in the upper part. Move them there.
        for request in cache.pinned_mid_node:
            if cache.pins[request].node == lower:
                cache.pins[request].node = upper
        if cache.details:
            cache.details[lower].uses -= cache.nodes[lower].pins
            cache.details[lower].uses_passed_up = cache.details[lower].uses
        cache.nodes[upper].pins = cache.nodes[lower].pins
        cache.nodes[lower].pins = 0
    return upper


cdef int32_t split_node(Cache cache, int32_t lower, int32_t depth) except -1:
    """Split a node at `depth`, and return the new upper part. The lower part keeps the node's number."""
    cdef int32_t upper = cache.create_node(0, depth)
    cdef Node* old = &cache.nodes[lower]
    cdef bint was_leaf = cache.overridden and is_evictable(cache, lower)
    cdef bint lower_is_cached = old.cached_end > depth
    cdef bint only_upper_is_cached = old.start < old.cached_end <= depth
    if was_leaf:
        cache.remove_leaf(lower)
    cache.nodes[upper] = Node(parent=old.parent, start=old.start, end=depth, cached_end=min(old.cached_end, depth),
                              children=1 if lower_is_cached else 0, pins=0, recency=old.recency)
    # Plain LRU passes no recency up to a parent. The node at which it stopped evicting is thus listed as the oldest.
    cdef int32_t recency = max(old.recency, cache.oldest_recency)
    if only_upper_is_cached and recency <= cache.num_releases and cache.node_by_recency[recency] == lower:
        cache.node_by_recency[recency] = upper
    old.parent = upper
    old.start = depth
    old.cached_end = max(old.cached_end, depth)
    if cache.details:
        cache.details[upper] = cache.details[lower]
        cache.details[lower].uses_passed_up = cache.details[lower].uses
    if cache.deadline:
        cache.deadline[upper] = cache.deadline[lower]
        cache.expired_end[upper] = min(cache.expired_end[lower], depth)
    if was_leaf:
        cache.add_leaf(lower if lower_is_cached else upper)
    return upper


cdef inline void pass_up_to_parent(Cache cache, int32_t node) noexcept:
    """Give the parent of a node that has just become empty the recency, uses and deadline that stopped at the node."""
    cdef int32_t parent = cache.nodes[node].parent
    cdef int32_t recency = cache.nodes[node].recency
    cdef Details* details
    cache.nodes[parent].children -= 1
    if recency >= cache.nodes[parent].recency:
        cache.nodes[parent].recency = recency
        cache.node_by_recency[recency] = parent
    if cache.details:
        details = &cache.details[node]
        cache.details[parent].uses += details.uses - details.uses_passed_up
        cache.details[parent].newest_user = max(cache.details[parent].newest_user, details.newest_user)
        details.uses_passed_up = details.uses
    if cache.deadline:
        cache.deadline[parent] = max(cache.deadline[parent], cache.deadline[node])


# The policy's queues

cdef inline void remove_from_queue(Cache cache, int32_t node) noexcept:
    """Take the node out of its queue, if it is in one."""
    cdef int32_t queue = cache.details[node].queue
    if queue >= 0:
        remove(&cache.queues[queue], cache.queue_positions, node)
        if cache.reversed_positions:
            remove(&cache.reversed_queues[queue], cache.reversed_positions, node)
        cache.details[node].queue = -1
        cache.num_leaves -= 1


cdef int build_reversed_queues(Cache cache) except -1:
    """Start keeping each queue in reverse order too. Few policies need that, so it waits for the first use."""
    cdef Entry entry
    cdef int32_t queue
    resize_array(cache, &cache.reversed_positions, cache.allocated_nodes * sizeof(int32_t))
    cache.reversed_queues.resize(MAX_QUEUES)
    for queue in range(cache.num_queues):
        for entry in cache.queues[queue]:
            push(&cache.reversed_queues[queue], cache.reversed_positions, Entry(-entry.key, -entry.tie, entry.node))
    return 0


# Eviction

cdef int32_t choose_victim(Cache cache) except -1:
    """Return the leaf to evict from: the policy's choice, the head of its lowest queue, or the least recent."""
    cdef int32_t queue = 0
    if cache.has(CHOOSE):
        return <int32_t>cache.hooks.call(CHOOSE, 0, 0, 0, 0)
    if cache.ranked:
        while cache.queues[queue].empty():
            queue += 1
        return cache.queues[queue][0].node
    return least_recent_leaf(cache)


cdef inline int32_t least_recent_leaf(Cache cache) noexcept:
    """Return the evictable leaf that was released first. There must be one."""
    cdef int32_t node
    while True:
        node = cache.node_by_recency[cache.oldest_recency]
        if cache.nodes[node].recency == cache.oldest_recency and is_evictable(cache, node):
            return node
        cache.oldest_recency += 1


cdef inline void evict_plain_lru(Cache cache, int32_t newest_recency) noexcept:
    """Evict down to the capacity in LRU order, when no policy or log needs to hear of each leaf.

    The blocks of the oldest release go in one climb towards the root, and then those of the next oldest.
    Eviction stops short if what remains was used after release number `newest_recency`.
    """
    cdef int64_t excess = cache.used - cache.capacity
    cdef int32_t oldest = cache.oldest_recency
    if oldest > newest_recency:
        return
    cdef Node* nodes = cache.nodes
    cdef Node* node = &nodes[cache.node_by_recency[oldest]]
    while excess:
        if node.recency > oldest or node.children or node.pins or node.cached_end == node.start:
            if oldest == newest_recency:
                break
            oldest += 1
            node = &nodes[cache.node_by_recency[oldest]]
        elif node.cached_end - node.start > excess:
            node.cached_end -= excess
            excess = 0
        else:
            excess -= node.cached_end - node.start
            node.cached_end = node.start
            node = &nodes[node.parent]
            node.children -= 1
    cache.node_by_recency[oldest] = node - nodes
    cache.oldest_recency = oldest
    cache.used = cache.capacity + excess


cdef int trim_leaf(Cache cache, int32_t node, int32_t blocks, Departure departure) except -1:
    """Remove the last `blocks` cached blocks of a leaf. If that empties it, its parent may become a leaf."""
    cdef Node* leaf = &cache.nodes[node]
    cdef int32_t parent = leaf.parent
    if cache.hybrid_position(node):
        return cache.hybrid_blocks.evict(node)
    if cache.recording:
        record_departure(cache, node, blocks, departure)
    if cache.has(ON_EVICT):
        cache.hooks.call(ON_EVICT, node, blocks, 0, 0)
    leaf.cached_end -= blocks
    cache.used -= blocks
    if leaf.cached_end > leaf.start:
        return cache.rank(node) if cache.ranked else 0

    pass_up_to_parent(cache, node)
    if not cache.details:
        return 0
    if not is_evictable(cache, parent):
        cache.remove_leaf(node)
        return 0
    if cache.deadline:
        # The parent usually has the same deadline, so taking the node's place saves two trips through the heap.
        settle(&cache.expiring, cache.expiry_positions, cache.expiry_positions[node],
               Entry(cache.deadline[parent], cache.nodes[parent].recency, parent))
    remove_from_queue(cache, node)
    return cache.rank(parent) if cache.ranked else 0


# Expiry

cdef inline int advance_time(Cache cache, int64_t now) except -1:
    """Set the clock, and remove the leaves whose deadline has passed."""
    cdef int32_t node
    cache.now = now
    while not cache.expiring.empty() and cache.deadline[cache.expiring[0].node] < now:
        node = cache.expiring[0].node
        cache.expired_end[node] = cache.nodes[node].cached_end
        trim_leaf(cache, node, cache.nodes[node].cached_end - cache.nodes[node].start, EXPIRED)
    return 0


cdef inline int extend_deadline(Cache cache, int32_t request, int32_t node) except -1:
    """Keep the node for at least the lifetime of the request that is being released."""
    cdef double seconds = cache.ttl
    if cache.has(LIFETIME):
        seconds = min(cache.hooks.call(LIFETIME, request, 0, 0, 0), cache.ttl)
    cdef int64_t deadline = cache.now + llround(seconds * 1e6) if seconds < ENDLESS_SECONDS else NEVER
    cache.deadline[node] = max(cache.deadline[node], deadline)
    return 0


cdef void count_expired_misses(Cache cache, int32_t request, int32_t node) noexcept:
    """Count the blocks on the path to `node` that the request misses because they expired."""
    while cache.nodes[node].cached_end < cache.nodes[node].end:
        cache.pins[request].expired += max(cache.expired_end[node] - cache.nodes[node].cached_end, 0)
        cache.expired_end[node] = 0
        node = cache.nodes[node].parent


# The log of departures

cdef int record_departure(Cache cache, int32_t node, int32_t blocks, Departure departure) except -1:
    """Log that the last `blocks` cached blocks of a leaf are about to leave."""
    cdef Node* leaf = &cache.nodes[node]
    cdef DepartureRecord record = DepartureRecord(
        time=cache.deadline[node] if departure == EXPIRED else cache.now, priority=NAN, request=cache.current,
        last_user=cache.request_by_recency[leaf.recency], start=leaf.cached_end - blocks, stop=leaf.cached_end,
        leaves=0, rank=0, queue=0, departure=departure)
    if cache.current == cache.watched_request and record.start < cache.watched_depth <= record.stop:
        add_ranking(cache, node, &record)
    elif not cache.records.empty() and continues(&cache.records.back(), &record):
        cache.records.back().start = record.start
        return 0
    cache.records.push_back(record)
    return 0


cdef inline bint continues(const DepartureRecord* earlier, const DepartureRecord* later) noexcept:
    """Return whether two departures are adjacent spans of one event, which one record can describe."""
    return (earlier.start == later.stop and earlier.time == later.time and earlier.request == later.request
            and earlier.last_user == later.last_user and earlier.departure == later.departure)


cdef void add_ranking(Cache cache, int32_t node, DepartureRecord* record) noexcept:
    """Fill in how the leaf stood among the evictable leaves, which `kvsim explain` reports."""
    cdef int32_t other
    for other in range(cache.num_nodes):
        if is_evictable(cache, other):
            record.leaves += 1
            if cache.nodes[other].recency <= cache.nodes[node].recency:
                record.rank += 1
    if cache.ranked:
        record.queue = cache.details[node].queue
        if cache.has(PRIORITY):
            record.priority = cache.queues[record.queue][cache.queue_positions[node]].key
