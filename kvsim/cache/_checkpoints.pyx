"""Where a hybrid model's prefix can be resumed. `_checkpoints.pxd` explains the state."""

from cython.operator cimport dereference, predecrement
from libc.stdint cimport INT32_MAX, int32_t, int64_t

from kvsim.cache._cache cimport Hook
from kvsim.cache._lanes cimport above, prefix
from kvsim.cache._records cimport Details, Run, Side


cdef inline int64_t key_of(int64_t lane, int32_t position) noexcept:
    return lane * (<int64_t>1 << 32) + position


cdef class Checkpoints(SideBlocks):
    def __init__(self, Cache cache, LaneTable lanes, layout, int64_t interval_tokens):
        self.cache, self.lanes, self.block_size = cache, lanes, layout.block_size
        self.slots, self.window, self.width = layout.side_slots, layout.window, max(layout.checkpoint_blocks, 1)
        self.interval = min(interval_tokens // layout.block_size, INT32_MAX)
        cache.attach(self)

    cdef int64_t key(self, Path path, int32_t position) noexcept:
        if position > path.chain.length:
            return key_of(-1 - <int64_t>path.owner, position)
        return key_of(prefix(self.lanes, path.chain, position).lane, position)

    cdef int32_t deepest(self, Path path, int32_t limit) noexcept:
        """The deepest whole checkpoint, at or above `limit`."""
        cdef int32_t found = 0, wanted = -1, position
        cdef int64_t last, lane
        cdef map[int64_t, int32_t].iterator at
        while limit > 0:
            last = self.key(path, limit)
            at, lane = self.resident.upper_bound(last), last - limit
            while at != self.resident.begin() and dereference(predecrement(at)).first > lane:
                position = dereference(at).first - lane
                found, wanted = found if position == wanted else position, position - 1
                if found - wanted >= self.width or not wanted:
                    return found
            if limit <= path.chain.length:
                path.chain = above(self.lanes, prefix(self.lanes, path.chain, limit))
            limit = path.chain.length
        return 0

    # A request's side blocks. Pinning makes no room: the driver's next verb does.

    cdef Holder* begin(self, int32_t request, Path path, int32_t prompt_end, int32_t fork) except NULL:
        cdef Holder* holder = &self.holders[request]
        holder.path, holder.prompt_end, holder.fork = path, prompt_end, fork
        return holder

    cdef bint keeps(self, const Holder* holder, int32_t position, int32_t chunk_end) noexcept:
        """Whether it belongs to a checkpoint. A state is at hand only at `chunk_end`, its chunk's last full block."""
        if 0 <= holder.prompt_end - position < self.width or 0 <= holder.fork - position < self.width:
            return True
        if position == holder.output_end:
            return True
        if not self.interval or not (self.window or position == chunk_end):
            return False
        return self.interval - 1 - (position - 1) % self.interval < self.width

    cdef int keep(self, int32_t request, int32_t position) except -1:
        cdef Holder* holder = &self.holders[request]
        if position == holder.prompt_end or position == holder.fork or (self.interval and not position % self.interval):
            holder.checkpoints.push_back(position)
        return self.pin(request, position)

    cdef int pin_checkpoint(self, int32_t request, int32_t position) except -1:
        """All of one that is deeper than any which the request pins."""
        cdef Holder* holder = &self.holders[request]
        cdef int32_t each, held = 0 if holder.pinned.empty() else self.cache.sides[holder.pinned.back()].position
        if position:
            holder.checkpoints.push_back(position)
        for each in range(max(position - self.width, held) + 1, position + 1):
            self.pin(request, each)
        return 0

    cdef int32_t unpinned_in(self, Path path, int32_t position) noexcept:
        """The slots that pinning this checkpoint would take from those available."""
        cdef int32_t each, count = 0
        cdef map[int64_t, int32_t].iterator at
        for each in range(max(position - self.width, 0) + 1, position + 1):
            at = self.resident.find(self.key(path, each))
            count += at == self.resident.end() or not self.cache.runs[dereference(at).second].pins
        return count * self.slots

    cdef int pin(self, int32_t request, int32_t position) except -1:
        cdef Cache cache = self.cache
        cdef Holder* holder = &self.holders[request]
        cdef int64_t key = self.key(holder.path, position)
        cdef int32_t run = self.resident[key]
        if not run:
            if self.unused_runs.empty():
                self.unused_runs.push_back(cache.create(0, 0))
            run = self.resident[key] = self.unused_runs.back()
            self.unused_runs.pop_back()
            cache.runs[run], cache.sides[run] = Run(0, 0, self.slots, self.slots, 0, 0, 0), Side(key, 0, position, 0)
            cache.used += self.slots
            if cache.details:
                cache.details[run] = Details(0, 0, 0, request, -1, -1, 0, 0, 0)
        elif cache.sides[run].hidden:
            cache.sides[run].hidden, cache.hidden = False, cache.hidden - 1
        elif cache.details and not cache.runs[run].pins:
            if cache.has(Hook.ON_RESIZE):
                cache.hooks.call(Hook.ON_RESIZE, run, -self.slots, 0, 0)
            cache.withdraw(run)
        if cache.details:
            cache.details[run].uses += 1
        cache.private_slots += 0 if cache.runs[run].pins else self.slots
        cache.runs[run].pins += 1
        holder.pinned.push_back(run)
        return 0

    cdef int let_go(self, int64_t now, int32_t request, int32_t through) except -1:
        """Unpin its side blocks down to that position, the deepest first."""
        cdef Cache cache = self.cache
        cdef Holder* holder = &self.holders[request]
        cdef int32_t count = 0, at, run
        while <size_t>count < holder.pinned.size() and cache.sides[holder.pinned[count]].position <= through:
            count += 1
        self.releases += count
        if self.releases > cache.side_releases:
            cache.reserve_side_releases(2 * self.releases)
        for at in range(count - 1, -1, -1):
            run = holder.pinned[at]
            cache.runs[run].pins -= 1
            if not cache.runs[run].pins:
                cache.private_slots -= self.slots
                cache.mark_released(request, run)
                cache.sides[run].idle_since = now
                if cache.details:
                    cache.sides[run].hidden, cache.hidden = True, cache.hidden + 1
                    holder.passed.push_back(run)
        holder.pinned.erase(holder.pinned.begin(), holder.pinned.begin() + count)
        return 0

    # What the cache calls

    cdef int before_release(self, int32_t request) except -1:
        return self.let_go(self.cache.now, request, INT32_MAX)

    cdef int after_release(self, int32_t request) except -1:
        """Show the policy what the request let go, filed as its blocks were."""
        cdef Cache cache = self.cache
        cdef int32_t run, leaf = cache.pins[request].run
        for run in self.holders[request].passed:
            if cache.sides[run].hidden and cache.released[cache.runs[run].recency] == request:
                cache.sides[run].hidden, cache.hidden = False, cache.hidden - 1
                cache.copy_notes(leaf, run)
                if cache.deadline:
                    cache.deadline[run] = cache.deadline[leaf]
                if cache.has(Hook.ON_RESIZE):
                    cache.hooks.call(Hook.ON_RESIZE, run, self.slots, 0, 0)
                cache.offer(run)
        self.holders.erase(request)
        return 0

    cdef int evict(self, int32_t run) except -1:
        cdef Cache cache = self.cache
        if cache.sides[run].hidden:
            cache.sides[run].hidden, cache.hidden = False, cache.hidden - 1
        elif cache.details:
            if cache.has(Hook.ON_EVICT):
                cache.hooks.call(Hook.ON_EVICT, run, self.slots, 0, 0)
            cache.withdraw(run)
        cache.runs[run].top, cache.used = 0, cache.used - self.slots
        self.resident.erase(cache.sides[run].key)
        self.unused_runs.push_back(run)
        return 0
