"""A hybrid model's checkpoints in a replay, where a whole prompt is computed in one instant.

A request pins and unpins its hybrid blocks in the order in which an engine would, and holds its last checkpoint until
its release.
"""

cimport cython
from cython.operator cimport dereference
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport lower_bound, sort
from libcpp.map cimport map

from kvsim.cache._cache cimport Cache
from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain

import numpy as np

# vLLM's usual prefill chunk. It matters only with a retention interval, which saves a state where a chunk ends.
cdef int64_t CHUNK_TOKENS = 8192


@cython.final
cdef class ReplayCheckpoints(Checkpoints):
    """The hybrid blocks of a replay's cache.

    `ideal_resume` is None, or for an offline policy, where each request would resume in an unlimited cache.
    """

    def __init__(self, Cache cache, schedule, script, ideal_resume):
        rules = schedule.rules
        kept = script.kept
        super().__init__(cache, LaneTable(kept.lane_parent, kept.lane_start), rules.layout, rules.retention_interval)
        self.lane = kept.lane
        self.kept = kept.length
        self.output_end = schedule.with_answers.length
        self.input_tokens = schedule.trace.input_tokens
        self.has_checkpoint_room = script.has_checkpoint_room
        self.ideal_resume = ideal_resume
        self.resumed = np.zeros(len(kept.lane), np.int32)
        self.slots_after_arrival = np.zeros(len(kept.lane), np.int64)
        self.cache_node.push_back(0)
        if ideal_resume is not None:
            self.list_uses()

    def resumed_blocks(self):
        """Return, by request, the position of the checkpoint that it resumed from, or 0."""
        return self.resumed.base

    def resident_slots(self):
        """Return the slots that all cached hybrid blocks took just after each arrival."""
        return self.slots_after_arrival.base

    cdef TreeGrowth renumbered(self, TreeGrowth scripted) noexcept:
        """Return the growth that the next step causes, in the cache's node numbers instead of the script's."""
        cdef int32_t node, origin
        self.node_origin.resize(self.cache.num_nodes)
        self.node_end.resize(self.cache.num_nodes)
        for node in range(self.cache_node.size(), scripted.num_nodes):
            origin = scripted.origin[node]
            self.cache_node.push_back(self.node_origin.size())
            self.node_origin.push_back(-self.cache_node[-origin] if origin < 0 else self.cache_node[origin])
            self.node_end.push_back(scripted.end[node])
        return TreeGrowth(self.node_origin.size(), self.node_origin.data(), self.node_end.data())

    cdef int prefill(self, int32_t request) except -1:
        """Resume a request that has just been admitted, keep its new checkpoints, and make room for it all."""
        cdef Cache cache = self.cache
        # The prompt's last token is always computed, so a checkpoint is of use only before it.
        cdef int32_t prompt_end = max(self.input_tokens[request] - 1, 0) // self.block_size
        cdef int32_t fork = min(cache.pins[request].hit, prompt_end)
        cdef int32_t resumed = self.deepest_checkpoint(self.path_of(request), fork)
        cdef Holder* holder = self.begin(request, self.path_of(request), prompt_end, fork if fork > resumed else 0)
        self.resumed[request] = resumed
        if self.has_checkpoint_room[request]:
            self.pin_checkpoint(request, resumed)
        if self.ideal_resume is not None and cache.ranked:
            self.rank_unused_checkpoint(request)
        if self.has_checkpoint_room[request]:
            self.keep_new_checkpoints(request, holder)
        if cache.used > cache.capacity:
            cache.make_room()
        self.slots_after_arrival[request] = self.slots * self.resident.size()
        return 0

    cdef int keep_last_state(self, int32_t request) except -1:
        """Move a recurrent model's checkpoint to the last block of an answer that has just been cached."""
        cdef int32_t position = self.output_end[request]
        if self.window or not self.has_checkpoint_room[request] or self.kept[request] < position:
            return 0
        if position > self.holders[request].prompt_end:
            self.unpin_through(self.cache.now, request, position - 1)
            self.keep(request, position)
        return 0

    cdef inline Path path_of(self, int32_t request) noexcept:
        """Return the path of the blocks that the request keeps. A replay has no private blocks, so it has no owner."""
        return Path(Chain(self.lane[request], self.kept[request]), 0)

    cdef int keep_new_checkpoints(self, int32_t request, const Holder* holder) except -1:
        """Go through the rest of the prompt a chunk at a time, and cache the hybrid blocks that the request keeps."""
        cdef int64_t prompt_tokens = self.input_tokens[request]
        cdef int64_t computed_tokens = <int64_t>self.resumed[request] * self.block_size
        cdef int32_t position, chunk_end
        while computed_tokens < prompt_tokens:
            chunk_end = min(computed_tokens + CHUNK_TOKENS, prompt_tokens) // self.block_size
            for position in range(computed_tokens // self.block_size + 1, min(chunk_end, self.kept[request]) + 1):
                if self.keeps(holder, position, chunk_end):
                    self.unpin_through(self.cache.now, request, position - self.width)
                    self.keep(request, position)
            computed_tokens += CHUNK_TOKENS
        return 0

    # For an offline policy

    cdef int list_uses(self) except -1:
        """Fill `uses` with every hybrid block that a request would resume from in an unlimited cache."""
        cdef int32_t request, resume, position
        for request in range(self.ideal_resume.shape[0]):
            resume = self.ideal_resume[request]
            if resume <= self.kept[request]:
                for position in range(max(resume - self.width, 0) + 1, resume + 1):
                    self.uses.push_back(Use(self.key(self.path_of(request), position), request))
        sort(self.uses.begin(), self.uses.end())
        return 0

    cdef int rank_unused_checkpoint(self, int32_t request) except -1:
        """Rank again the idle hybrid blocks that this request was expected to use, since their next use has changed."""
        cdef int32_t resume = self.ideal_resume[request]
        cdef int32_t position
        cdef map[int64_t, int32_t].iterator entry
        if resume > self.kept[request]:
            return 0
        for position in range(max(resume - self.width, 0) + 1, resume + 1):
            entry = self.resident.find(self.key(self.path_of(request), position))
            if entry != self.resident.end() and self.cache.details[dereference(entry).second].queue >= 0:
                self.cache.rank(dereference(entry).second)
        return 0

    cdef int32_t next_use(self, int32_t node) noexcept:
        """Return the next request that would resume from this hybrid block in an unlimited cache, or -1."""
        cdef int64_t key = self.cache.hybrid_info[node].key
        cdef Use earliest = Use(key, self.cache.num_requests)
        cdef vector[Use].iterator use = lower_bound(self.uses.begin(), self.uses.end(), earliest)
        if use == self.uses.end() or dereference(use).first != key:
            return -1
        return dereference(use).second
