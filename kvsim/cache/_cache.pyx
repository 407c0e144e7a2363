"""A radix-tree block cache with refcount pins. `_cache.pxd` explains its state."""

cimport cython
from libc.math cimport INFINITY, NAN, llround
from libc.stdint cimport int32_t, int64_t, uint64_t
from libc.string cimport memcpy
from libcpp.algorithm cimport reverse

from kvsim.cache._heap cimport Entry, push, remove, settle
from kvsim.cache._lanes cimport LaneTable, prefix
from kvsim.cache._number_map cimport number_of
from kvsim.cache._random cimport uniform

import numpy as np

cdef int64_t NEVER = 2 ** 62
# Above the bits of the hooks. Any bit in `overridden` takes the cache off its plain-LRU path.
cdef int HAS_TTL = 1 << 16


cdef class Hooks:
    """A policy that overrides nothing. `policy/_hooks.pyx` has the ones that do."""

    cdef double call(self, Hook hook, int32_t a, int32_t b, int32_t c, int32_t d) except? -1:
        raise NotImplementedError


cdef class SideBlocks:
    cdef int before_release(self, int32_t request) except -1:
        raise NotImplementedError

    cdef int after_release(self, int32_t request) except -1:
        raise NotImplementedError

    cdef int evict(self, int32_t run) except -1:
        raise NotImplementedError

    cdef int32_t next_use(self, int32_t run) noexcept:
        """For an offline policy: the next request to resume there, or -1."""
        return -1


@cython.final
cdef class Cache:
    def __init__(self, int64_t capacity, Hooks hooks, uint64_t seed, double ttl, LaneTable lanes):
        """`lanes` names the driver's chains. A driver that takes the short cut has none."""
        self.hooks, self.overridden = hooks, hooks.overridden
        self.ranked = self.overridden & ~(1 << LIFETIME)
        self.capacity, self.random_state, self.ttl = capacity, seed, ttl
        if ttl < INFINITY:
            self.overridden |= HAS_TTL
        if lanes is not None:
            self.index = RunIndex(lanes)
            self.pinned = PinnedBlocks(self.index.table)
        if self.ranked:
            self.queues.resize(MAX_QUEUES)
        self.arrays = {}
        self.reserve(1, 1)
        self.runs[0].end = 0
        self.create(0, 0)
        # The root's own pin keeps it from ever looking evictable.
        self.runs[0].pins, self.oldest, self.watched_request = 1, 1, -1

    cdef int grow(self, void* pointer, size_t size) except -1:
        """Give the array behind one of the cache's pointers that many bytes.

        numpy asks for huge pages. With `realloc`, page faults make a replay of a million leaves half as long again.
        """
        cdef void** array = <void**>pointer
        cdef unsigned char[::1] larger = np.empty(max(size, 1), np.uint8)
        if array[0]:
            memcpy(&larger[0], array[0], min(size, <size_t>len(self.arrays[<size_t>pointer])))
        array[0], self.arrays[<size_t>pointer] = &larger[0], larger.base
        return 0

    cdef int reserve(self, size_t runs, size_t requests) except -1:
        self.reserve_runs(runs)
        return self.reserve_requests(requests)

    cdef int reserve_runs(self, size_t count) except -1:
        self.grow(&self.runs, count * sizeof(Run))
        if self.overridden:
            self.grow(&self.details, count * sizeof(Details))
        if self.ranked:
            self.grow(&self.slots, count * sizeof(int32_t))
        if self.reversed_slots:
            self.grow(&self.reversed_slots, count * sizeof(int32_t))
        if self.overridden & (HAS_TTL | 1 << LIFETIME):
            self.grow(&self.expired_top, count * sizeof(int32_t))
            self.grow(&self.expiry_slots, count * sizeof(int32_t))
            self.grow(&self.deadline, count * sizeof(int64_t))
        if self.side_blocks is not None:
            self.grow(&self.sides, count * sizeof(Side))
        self.run_room = count
        return 0

    cdef int reserve_requests(self, size_t count) except -1:
        self.grow(&self.pins, count * sizeof(Pin))
        self.grow(&self.released, (count + self.side_releases + 1) * sizeof(int32_t))
        self.grow(&self.holder, (count + self.side_releases + 1) * sizeof(int32_t))
        if self.hooks.overridden:
            self.grow(&self.requests, count * sizeof(Request))
        self.request_room = count
        return 0

    cdef int attach(self, SideBlocks side_blocks) except -1:
        """Before the first request."""
        self.side_blocks = side_blocks
        self.reserve_runs(self.run_room)
        self.sides[0] = Side(0, 0, 0, False)
        return 0

    cdef int reserve_side_releases(self, int64_t count) except -1:
        if count > 2 ** 30:
            raise MemoryError("too many checkpoints were kept: give a shorter run, or a longer retention interval")
        self.side_releases = count
        return self.reserve_requests(self.request_room)

    cdef inline int32_t position(self, int32_t run) noexcept:
        """Of a side block, and 0 for a run of the tree."""
        return self.sides[run].position if self.sides else 0

    cdef inline bint has(self, Hook hook) noexcept:
        return self.overridden >> hook & 1

    cdef inline bint evictable(self, int32_t run) noexcept:
        cdef Run* it = &self.runs[run]
        return it.top > it.start and not it.children and not it.pins

    cdef inline int pass_time(self, int64_t now) except -1:
        self.now = now
        return self.expire() if self.deadline else 0

    # The verbs

    cpdef int32_t match(self, int64_t now, Chain chain, int32_t earlier) except -1:
        """The resident prefix. `earlier` is -1, or a released request whose own blocks continue the chain."""
        self.pass_time(now)
        cdef int32_t blocks = self.index.resident(self.index.known(chain), self.runs)
        if earlier >= 0 and blocks == chain.length and self.holdings[earlier].own_run:
            return self.runs[self.holdings[earlier].own_run].top
        return blocks

    cpdef int32_t admit(self, int64_t now, Chain chain, int32_t earlier, Arrival arrival, int32_t expected,
                        int32_t blocks, int32_t slots) except -1:
        """Pin a request's first `blocks`, which are at least its match, in `slots` in all. Returns its number.

        The policy is told that it keeps `expected` blocks. It may come to hold fewer; or more, if those
        cover its chain.
        """
        cdef int32_t request = self.arrived, run, depth = min(expected, chain.length)
        self.current = request
        self.pass_time(now)
        cdef Chain known = self.index.known(chain)
        run = self.boundary(known)
        if known.length < chain.length:
            run = self.create(run, chain.length)
            known = Chain(self.index.add(chain, known.length, run), chain.length)
        if depth < chain.length:
            run = self.boundary(prefix(self.index.table, known, depth))
        self.holdings.push_back(Holding(known, 0, 0, expected, self.holdings[earlier].own_run if earlier >= 0 else 0))
        if self.has(ON_REUSE):
            self.list_reuse(request, run)
        self.remember(request, &arrival, expected)
        # It starts out pinned at the root, so that taking its first blocks is the same as taking more.
        self.pin(request, 0, 0)
        self.pins[request].hit = self.hold(request, blocks, slots)
        if self.details:
            self.announce_expected(request)
        if self.used > self.capacity:
            self.make_room()
        return request

    cpdef int extend(self, int64_t now, int32_t request, int32_t blocks, int32_t slots) except -1:
        """Let a request hold more. Past its chain, blocks are its own."""
        self.current = request
        if slots > self.holdings[request].slots:
            self.pass_time(now)
        self.now = now
        self.hold(request, blocks, slots)
        return self.make_room() if self.used > self.capacity else 0

    cpdef int release(self, int64_t now, int32_t request, Outcome outcome) except -1:
        cdef Holding* holding = &self.holdings[request]
        cdef Chain shared = prefix(self.index.table, holding.chain, holding.blocks)
        self.now, self.current = now, request
        if holding.blocks < holding.chain.length:
            # What it never reached must not count as used.
            self.boundary(shared)
            self.forget_partway(request)
        self.pinned.remove(shared)
        self.private_slots -= holding.slots - shared.length
        self.used -= holding.slots - holding.blocks
        if self.requests:
            self.requests[request].kept = holding.blocks
            if self.has(ON_RESIZE):
                self.announce_resize(request)
        return self.unpin(now, request, &outcome)

    cpdef int64_t available(self) noexcept:
        """Slots that are empty, or hold an idle block."""
        return self.capacity - self.pinned.blocks - self.private_slots

    cpdef int32_t pinned_prefix(self, Chain chain) noexcept:
        return self.pinned.overlap(self.index.known(chain))

    cdef int64_t next_expiry(self) noexcept:
        """The first time at which some block is gone."""
        return NEVER if self.expiring.empty() else self.deadline[self.expiring[0].run] + 1

    cdef int admit_planned(self, int64_t now, const Arrival* arrival, int32_t run, int32_t runs,
                           const int32_t* origin, const int32_t* run_end,
                           const int32_t* earlier, const int32_t* stop, size_t stretches, bint evicts) except -1:
        """Grow the tree to `runs`, and pin all of `run`.

        Run n ends at `run_end[n]`. It is new content under run `origin[n]`, or, where that is negative, the upper
        part of run `-origin[n]`. `earlier`, `stop` and `stretches` are for `on_reuse`.
        """
        cdef int32_t request = self.arrived
        self.current = request
        self.pass_time(now)
        while self.run_count < runs:
            if origin[self.run_count] < 0:
                self.split(-origin[self.run_count], run_end[self.run_count])
            else:
                self.create(origin[self.run_count], run_end[self.run_count])
        self.remember(request, arrival, self.runs[run].end)
        if self.deadline:
            self.count_expired(request, run)
        self.pins[request].hit = self.pin(request, run, self.runs[run].end)
        if self.ranked:
            self.announce(request, earlier, stop, stretches)
        return self.make_room() if evicts and self.used > self.capacity else 0

    cdef int drain(self) except -1:
        """Record how the blocks that outlast the last release leave, without consulting the policy."""
        cdef int32_t run
        self.overridden, self.current = 0, self.arrived
        self.pass_time(self.now)
        while self.used:
            run = self.victim()
            self.trim(run, self.runs[run].top - self.runs[run].start, TRACE_ENDED)
        return 0

    # What the policy is told

    cdef inline int remember(self, int32_t request, const Arrival* arrival, int32_t kept) except -1:
        if <size_t>request == self.request_room:
            self.reserve_requests(2 * self.request_room)
        self.arrived, self.pins[request].expired = request + 1, 0
        if not self.requests:
            return 0
        cdef Request* it = &self.requests[request]
        it.arrival, it.arrived_at, it.kept, it.finished = arrival[0], self.now, kept, False
        it.arrival.session = number_of(&self.sessions, arrival.session)
        it.arrival.agent = number_of(&self.agents, arrival.agent)
        it.arrival.kind = number_of(&self.kinds, arrival.kind)
        if <size_t>it.arrival.agent == self.latest_of_agent.size():
            self.latest_of_agent.push_back(-1)
        it.previous, self.latest_of_agent[it.arrival.agent] = self.latest_of_agent[it.arrival.agent], request
        it.turn = self.requests[it.previous].turn + 1 if it.previous >= 0 else 0
        return 0

    cdef int list_reuse(self, int32_t request, int32_t run) except -1:
        """Cut the chain that ends with `run` into stretches by their last user, and become that user."""
        cdef int32_t user
        self.reused_from.clear()
        self.reused_to.clear()
        while run:
            user, self.details[run].newest_user = self.details[run].newest_user, request
            if user >= 0 and (self.reused_from.empty() or self.reused_from.back() != user):
                self.reused_from.push_back(user)
                self.reused_to.push_back(self.runs[run].end)
            run = self.runs[run].parent
        reverse(self.reused_from.begin(), self.reused_from.end())
        reverse(self.reused_to.begin(), self.reused_to.end())
        return 0

    cdef inline int announce(self, int32_t request, const int32_t* earlier, const int32_t* stop,
                             size_t stretches) except -1:
        cdef size_t at
        for at in range(stretches):
            self.hooks.call(ON_REUSE, request, earlier[at], stop[at - 1] if at else 0, stop[at])
        if self.has(ON_ARRIVAL):
            self.hooks.call(ON_ARRIVAL, request, 0, 0, 0)
        return 0

    cdef int announce_expected(self, int32_t request) except -1:
        """Policies file an arrival's blocks when they hear of it, so for that moment it is shown whole."""
        cdef Holding* holding = &self.holdings[request]
        cdef int32_t held = self.pins[request].run, deepest = self.run_holding(holding, holding.expected)
        cdef int32_t run = deepest
        if not self.has(ON_ARRIVAL) and not self.has(ON_REUSE):
            return 0
        cdef vector[int32_t] tops
        while run and self.runs[run].top < min(self.runs[run].end, holding.expected):
            tops.push_back(self.runs[run].top)
            self.runs[run].top = min(self.runs[run].end, holding.expected)
            run = self.runs[run].parent
        self.pins[request].run = deepest
        self.announce(request, self.reused_from.data(), self.reused_to.data(), self.reused_to.size())
        self.pins[request].run, run = held, deepest
        for held in tops:
            self.runs[run].top, run = held, self.runs[run].parent
        return 0

    cdef int announce_resize(self, int32_t request) except -1:
        cdef Holding* holding = &self.holdings[request]
        cdef int32_t low = min(holding.blocks, holding.expected), high = max(holding.blocks, holding.expected)
        cdef int32_t run = self.run_holding(holding, high), blocks
        while low < high:
            blocks = high - max(self.runs[run].start, low)
            self.hooks.call(ON_RESIZE, run, blocks if holding.blocks > holding.expected else -blocks, 0, 0)
            high, run = high - blocks, self.runs[run].parent
        return 0

    # Pins

    cdef int32_t hold(self, int32_t request, int32_t blocks, int32_t slots) except -1:
        """Move a request's pin down to `blocks`. Returns how many of them were resident."""
        cdef Holding* holding = &self.holdings[request]
        cdef int32_t before = min(holding.blocks, holding.chain.length), hit = blocks, run, old
        cdef Chain shared
        if blocks > holding.blocks:
            if before < holding.chain.length:
                shared = prefix(self.index.table, holding.chain, blocks)
                self.pinned.add(shared)
                self.pinned.remove(prefix(self.index.table, shared, before))
                # A pin holds its run down to the top. So the run is cut where this pin would stop above
                # the top, or would push the top past another's pin.
                if self.partway.size() > 1 or (self.partway.size() and self.partway[0] != request):
                    hit = self.index.resident(shared, self.runs)
                    run = self.index.run_at(prefix(self.index.table, shared, hit))
                    if hit < shared.length and self.runs[run].pins > (run == self.pins[request].run):
                        self.boundary(prefix(self.index.table, shared, hit))
            run = self.run_holding(holding, blocks)
            if self.runs[run].top > blocks:
                run = self.boundary(shared)
            old = self.pins[request].run
            hit = self.pin(request, run, blocks)
            self.runs[old].pins -= 1
            if self.details:
                self.details[old].uses -= 1
            self.forget_partway(request)
            if blocks < min(self.runs[run].end, holding.chain.length):
                self.partway.push_back(request)
        self.used += slots - blocks - (holding.slots - holding.blocks)
        self.private_slots += slots - min(blocks, holding.chain.length) - (holding.slots - before)
        holding.blocks, holding.slots = blocks, slots
        if self.available() < 0:
            raise OverflowError("the driver pinned more than the cache holds")
        return hit

    cdef inline void forget_partway(self, int32_t request) noexcept:
        cdef size_t at
        for at in range(self.partway.size()):
            if self.partway[at] == request:
                self.partway[at] = self.partway.back()
                self.partway.pop_back()
                return

    cdef inline int32_t pin(self, int32_t request, int32_t deepest, int32_t depth) except -1:
        """Make a path resident, even past the capacity, and pin it. Returns how much of it was resident."""
        cdef int32_t run = deepest, hit
        cdef Run* runs = self.runs
        cdef bint extended = False
        while run and runs[run].top == runs[run].start:
            runs[run].top = runs[run].end
            runs[run].children = extended
            if self.details:
                self.details[run].uses_before_admission = self.details[run].uses
                self.details[run].admitted_by = request
            extended, run = True, runs[run].parent
        if self.overridden:
            if self.evictable(run):
                self.withdraw(run)
            self.details[deepest].uses += 1
            self.details[deepest].newest_user = max(self.details[deepest].newest_user, request)
        hit = runs[run].top
        runs[run].top = runs[run].end
        runs[run].children += extended
        runs[deepest].top = depth
        runs[deepest].pins += 1
        self.pins[request].run = deepest
        self.used += depth - hit
        return hit

    cdef int unpin(self, int64_t now, int32_t request, const Outcome* outcome) except -1:
        cdef int32_t run = self.pins[request].run
        cdef double seconds
        self.now, self.current = now, request
        if self.sides:
            self.side_blocks.before_release(request)
        self.mark_released(request, run)
        if self.requests:
            self.requests[request].outcome, self.requests[request].ended_at = outcome[0], now
            self.requests[request].finished = True
            if self.has(ON_RELEASE):
                self.hooks.call(ON_RELEASE, request, 0, 0, 0)
        if self.deadline:
            seconds = min(self.hooks.call(LIFETIME, request, 0, 0, 0), self.ttl) if self.has(LIFETIME) else self.ttl
            self.deadline[run] = max(self.deadline[run], now + llround(seconds * 1e6) if seconds < 1e12 else NEVER)
        if self.sides:
            self.side_blocks.after_release(request)
        self.runs[run].pins -= 1
        if self.overridden and self.evictable(run):
            self.offer(run)
        return 0

    cdef inline void mark_released(self, int32_t request, int32_t run) noexcept:
        self.releases += 1
        self.released[self.releases], self.holder[self.releases] = request, run
        self.runs[run].recency = self.releases

    cdef void count_expired(self, int32_t request, int32_t run) noexcept:
        while self.runs[run].top < self.runs[run].end:
            self.pins[request].expired += max(self.expired_top[run] - self.runs[run].top, 0)
            self.expired_top[run] = 0
            run = self.runs[run].parent

    # The tree

    cdef int32_t run_holding(self, Holding* holding, int32_t depth) except -1:
        """The run of a request's block at that depth. Its own run is made, or made longer, as needed."""
        cdef int32_t parent, own = holding.own_run
        if depth <= holding.chain.length:
            return self.index.run_at(prefix(self.index.table, holding.chain, depth))
        if not own:
            parent = self.index.run_at(holding.chain)
            own = holding.own_run = self.create(parent, depth)
            if self.details and depth > holding.expected:
                # The policy has not been shown it, so it is filed as the prompt was.
                self.copy_notes(parent, own)
        self.runs[own].end = max(self.runs[own].end, depth)
        return own

    cdef inline void copy_notes(self, int32_t source, int32_t run) noexcept:
        self.details[run].tag = self.details[source].tag
        self.details[run].value = self.details[source].value
        self.details[run].stamp = self.details[source].stamp

    cdef int32_t boundary(self, Chain chain) except -1:
        """The run that ends where a known chain does, split off if there is none."""
        cdef int32_t lower = self.index.run_at(chain), upper, request
        if self.runs[lower].end == chain.length:
            return lower
        upper = self.split(lower, chain.length)
        self.index.split(chain, self.runs[upper].start, upper)
        if self.runs[lower].pins and not self.runs[upper].children:
            for request in self.partway:
                if self.pins[request].run == lower:
                    self.pins[request].run = upper
            if self.details:
                self.details[lower].uses -= self.runs[lower].pins
                self.details[lower].uses_passed_up = self.details[lower].uses
            self.runs[upper].pins, self.runs[lower].pins = self.runs[lower].pins, 0
        return upper

    cdef inline int32_t create(self, int32_t parent, int32_t end) except -1:
        cdef int32_t run = self.run_count, start = self.runs[parent].end
        if <size_t>run == self.run_room:
            self.reserve_runs(2 * self.run_room)
        self.run_count += 1
        self.runs[run] = Run(parent, start, end, start, 0, 0, 0)
        if self.details:
            self.details[run] = Details(0, 0, 0, 0, -1, -1, 0, 0, 0)
        if self.deadline:
            self.deadline[run] = self.expired_top[run] = 0
        if self.sides:
            self.sides[run] = Side(0, 0, 0, False)
        return run

    cdef int32_t split(self, int32_t lower, int32_t depth) except -1:
        """The lower part keeps its number. Returns the upper."""
        cdef int32_t upper = self.create(0, depth)
        cdef Run* low = &self.runs[lower]
        cdef bint offered = self.overridden and self.evictable(lower), stays = low.top > depth
        if offered:
            self.withdraw(lower)
        self.runs[upper] = Run(low.parent, low.start, depth, min(low.top, depth), stays, 0, low.recency)
        if low.top > low.start and not stays and low.recency and self.holder[low.recency] == lower:
            self.holder[low.recency] = upper
        low.parent, low.start, low.top = upper, depth, max(low.top, depth)
        if self.details:
            self.details[upper] = self.details[lower]
            self.details[lower].uses_passed_up = self.details[lower].uses
        if self.deadline:
            self.deadline[upper] = self.deadline[lower]
            self.expired_top[upper] = min(self.expired_top[lower], depth)
        if offered:
            self.offer(lower if stays else upper)
        return upper

    cdef inline void pass_up(self, int32_t run) noexcept:
        """Hand the parent what it was never told while `run` stood below it."""
        cdef int32_t parent = self.runs[run].parent, recency = self.runs[run].recency
        cdef Details* own
        self.runs[parent].children -= 1
        if recency >= self.runs[parent].recency:
            self.runs[parent].recency, self.holder[recency] = recency, parent
        if self.details:
            own = &self.details[run]
            self.details[parent].uses += own.uses - own.uses_passed_up
            self.details[parent].newest_user = max(self.details[parent].newest_user, own.newest_user)
            own.uses_passed_up = own.uses
        if self.deadline:
            self.deadline[parent] = max(self.deadline[parent], self.deadline[run])

    # The evictable leaves

    cdef inline int offer(self, int32_t run) except -1:
        if self.deadline:
            push(&self.expiring, self.expiry_slots, Entry(self.deadline[run], self.runs[run].recency, run))
        return self.rank(run) if self.ranked else 0

    cdef inline int rank(self, int32_t run) except -1:
        cdef int32_t queue = <int32_t>self.hooks.call(QUEUE, run, 0, 0, 0) if self.has(QUEUE) else 0
        return self.place(run, queue, self.hooks.call(PRIORITY, run, 0, 0, 0) if self.has(PRIORITY) else 0)

    cdef int place(self, int32_t run, int32_t queue, double priority) except -1:
        cdef int32_t recency = self.runs[run].recency
        self.unqueue(run)
        push(&self.queues[queue], self.slots, Entry(priority, recency, run))
        if self.reversed_slots:
            push(&self.reversed_queues[queue], self.reversed_slots, Entry(-priority, -recency, run))
        self.details[run].queue = queue
        self.leaves += 1
        self.queues_in_use = max(self.queues_in_use, queue + 1)
        return 0

    cdef inline void unqueue(self, int32_t run) noexcept:
        cdef int32_t queue = self.details[run].queue
        if queue >= 0:
            remove(&self.queues[queue], self.slots, run)
            if self.reversed_slots:
                remove(&self.reversed_queues[queue], self.reversed_slots, run)
            self.details[run].queue = -1
            self.leaves -= 1

    cdef inline void withdraw(self, int32_t run) noexcept:
        if self.deadline:
            remove(&self.expiring, self.expiry_slots, run)
        self.unqueue(run)

    cdef int32_t last_in(self, int32_t queue) except -1:
        """The far end of a queue. Few policies want it, so its heaps are built on first use."""
        cdef Entry entry
        cdef int32_t each
        if not self.reversed_slots:
            self.grow(&self.reversed_slots, self.run_room * sizeof(int32_t))
            self.reversed_queues.resize(MAX_QUEUES)
            for each in range(self.queues_in_use):
                for entry in self.queues[each]:
                    push(&self.reversed_queues[each], self.reversed_slots,
                         Entry(-entry.key, -entry.tie, entry.run))
        return self.reversed_queues[queue][0].run

    # Eviction

    cdef int32_t victim(self) except -1:
        cdef int32_t queue = 0
        if self.has(CHOOSE):
            return <int32_t>self.hooks.call(CHOOSE, 0, 0, 0, 0)
        if self.ranked:
            while self.queues[queue].empty():
                queue += 1
            return self.queues[queue][0].run
        return self.least_recent()

    cdef inline int32_t least_recent(self) noexcept:
        cdef int32_t run
        while True:
            run = self.holder[self.oldest]
            if self.runs[run].recency == self.oldest and self.evictable(run):
                return run
            self.oldest += 1

    cdef int64_t next_stretch(self, int32_t run) noexcept:
        """Where the future lists the next use of the run's deepest block; the list's end if it has none."""
        cdef int32_t user = self.details[run].newest_user
        cdef int64_t low = self.future_offsets[user], high = self.future_offsets[user + 1], middle
        while low < high:
            middle = (low + high) // 2
            if self.future_stop[middle] < self.runs[run].top:
                low = middle + 1
            else:
                high = middle
        return low

    cdef inline int32_t leaf_size(self, int32_t run) noexcept:
        """For an offline policy, a leaf also ends where the next use changes."""
        cdef int32_t start = self.runs[run].start
        cdef int64_t stretch
        if self.offline and self.ranked and self.runs[run].top > start and not self.position(run):
            stretch = self.next_stretch(run)
            if stretch > self.future_offsets[self.details[run].newest_user]:
                start = max(start, self.future_stop[stretch - 1])
        return self.runs[run].top - start

    cdef inline int make_room(self) except -1:
        cdef int32_t run
        if not self.overridden and not self.recording and not self.sides:
            self.drop_oldest()
            return 0
        while self.used > self.capacity:
            run = self.least_recent() if self.hidden else 0
            if not run or not self.sides[run].hidden:
                run = self.victim()
            self.trim(run, min(self.leaf_size(run), self.used - self.capacity), EVICTED)
        while self.has(KEEP_EVICTING) and self.leaves and self.hooks.call(KEEP_EVICTING, 0, 0, 0, 0):
            run = self.victim()
            self.trim(run, self.leaf_size(run), EVICTED)
        return 0

    cdef inline void drop_oldest(self) noexcept:
        """`make_room` where nobody is told: the oldest release's blocks go in one climb."""
        cdef int64_t shortfall = self.used - self.capacity
        cdef int32_t oldest = self.oldest
        cdef Run* runs = self.runs
        cdef Run* run = &runs[self.holder[oldest]]
        while shortfall:
            if run.recency > oldest or run.children or run.pins or run.top == run.start:
                oldest += 1
                run = &runs[self.holder[oldest]]
            elif run.top - run.start > shortfall:
                run.top -= shortfall
                break
            else:
                shortfall -= run.top - run.start
                run.top = run.start
                run = &runs[run.parent]
                run.children -= 1
        self.holder[oldest], self.oldest, self.used = run - runs, oldest, self.capacity

    cdef int expire(self) except -1:
        cdef int32_t run
        while not self.expiring.empty() and self.deadline[self.expiring[0].run] < self.now:
            run = self.expiring[0].run
            self.expired_top[run] = self.runs[run].top
            self.trim(run, self.runs[run].top - self.runs[run].start, EXPIRED)
        return 0

    cdef int trim(self, int32_t run, int32_t blocks, Departure departure) except -1:
        cdef Run* it = &self.runs[run]
        cdef int32_t parent = it.parent
        if self.position(run):
            return self.side_blocks.evict(run)
        if self.recording:
            self.record(run, blocks, departure)
        if self.has(ON_EVICT):
            self.hooks.call(ON_EVICT, run, blocks, 0, 0)
        it.top -= blocks
        self.used -= blocks
        if it.top > it.start:
            return self.rank(run) if self.ranked else 0
        self.pass_up(run)
        if not self.details:
            return 0
        if not self.evictable(parent):
            self.withdraw(run)
            return 0
        # The parent usually has the same deadline, so taking over the slot saves two trips through the heap.
        if self.deadline:
            settle(&self.expiring, self.expiry_slots, self.expiry_slots[run],
                   Entry(self.deadline[parent], self.runs[parent].recency, parent))
        self.unqueue(run)
        return self.rank(parent) if self.ranked else 0

    cdef int record(self, int32_t run, int32_t blocks, Departure departure) except -1:
        cdef Run* it = &self.runs[run]
        cdef DepartureRecord entry = DepartureRecord(
            self.deadline[run] if departure == EXPIRED else self.now, NAN, self.current,
            self.released[it.recency], it.top - blocks, it.top, 0, 0, 0, departure)
        cdef DepartureRecord* last = <DepartureRecord*>NULL if self.records.empty() else &self.records.back()
        cdef int32_t other
        if self.current == self.watched_request and entry.start < self.watched_depth <= entry.stop:
            for other in range(self.run_count):
                entry.leaves += self.evictable(other)
                entry.rank += self.evictable(other) and self.runs[other].recency <= it.recency
            if self.ranked:
                entry.queue = self.details[run].queue
                if self.has(PRIORITY):
                    entry.priority = self.queues[entry.queue][self.slots[run]].key
        elif (last and last.start == entry.stop and last.time == entry.time and last.request == entry.request
              and last.last_user == entry.last_user and last.departure == departure):
            last.start = entry.start
            return 0
        self.records.push_back(entry)
        return 0

    cdef double random(self) noexcept:
        return uniform(&self.random_state)

    def keep_records(self, int32_t watched_request, int32_t watched_depth):
        """Log every departure, and rank the leaf if that request evicts a block at that depth."""
        self.recording, self.watched_request, self.watched_depth = True, watched_request, watched_depth

    def departures(self):
        if self.records.empty():
            self.records.reserve(1)
            return np.array(<DepartureRecord[:1]>self.records.data())[:0]
        return np.array(<DepartureRecord[:self.records.size()]>self.records.data())

    def foresee(self, offsets, request, stop, arrival):
        """Show an offline policy the future."""
        self.future_offsets, self.future_request, self.future_stop = offsets, request, stop
        self.future_arrival, self.offline = arrival, True

    def forget_hooks(self):
        self.hooks = self.side_blocks = None

    def hits_and_expiries(self, Py_ssize_t requests):
        """By request, the blocks that it hit, and those that it missed because they had expired."""
        cdef int32_t[:, ::1] counts = np.zeros((2, max(requests, self.arrived)), np.int32)
        cdef int32_t request
        for request in range(self.arrived):
            counts[0, request], counts[1, request] = self.pins[request].hit, self.pins[request].expired
        return counts.base

    def references(self):
        """Pins still held, the root's own aside."""
        cdef int64_t total = -1
        cdef int32_t run
        for run in range(self.run_count):
            total += self.runs[run].pins
        return total
