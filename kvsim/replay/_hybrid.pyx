"""A hybrid model's checkpoints in a replay, where a prompt is computed in one instant.

A request passes its side blocks as an engine's would, and holds the last checkpoint until its release.
"""

cimport cython
from cython.operator cimport dereference
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport lower_bound, sort
from libcpp.map cimport map

from kvsim.cache._cache cimport Cache
from kvsim.cache._checkpoints cimport Holder
from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain

import numpy as np

# It matters only to a retention interval, which keeps a recurrent state where a chunk ends. This is vLLM's usual one.
cdef int64_t CHUNK_TOKENS = 8192


@cython.final
cdef class ReplayCheckpoints(Checkpoints):
    def __init__(self, Cache cache, schedule, plan, ideal):
        """`ideal` is for an offline policy: where each request would resume in an unlimited cache."""
        cdef int32_t request, position
        rules, kept = schedule.rules, plan.kept
        super().__init__(cache, LaneTable(kept.lane_parent, kept.lane_start), rules.layout, rules.retention_interval)
        self.lane, self.kept, self.reserves, self.ideal = kept.lane, kept.length, plan.reserves, ideal
        self.input_tokens, self.resumed = schedule.trace.input_tokens, np.zeros(len(kept.lane), np.int32)
        self.side_slots = np.zeros(len(kept.lane), np.int64)
        self.planned_origin, self.planned_end = plan.growth.origin, plan.growth.run_end
        self.run_of.push_back(0)
        if ideal is not None:
            for request in range(self.ideal.shape[0]):
                if self.ideal[request] <= self.kept[request]:
                    for position in range(max(self.ideal[request] - self.width, 0) + 1, self.ideal[request] + 1):
                        self.uses.push_back(pair[int64_t, int32_t](self.key(self.path_of(request), position), request))
            sort(self.uses.begin(), self.uses.end())

    def resumed_blocks(self):
        return self.resumed.base

    def resident_slots(self):
        """That side blocks take just after each arrival."""
        return self.side_slots.base

    cdef inline Path path_of(self, int32_t request) noexcept:
        return Path(Chain(self.lane[request], self.kept[request]), 0)

    cdef void renumber(self, int32_t planned_runs) noexcept:
        """Number the runs that the next arrival makes."""
        cdef int32_t planned, origin
        self.origin.resize(self.cache.run_count)
        self.run_end.resize(self.cache.run_count)
        for planned in range(self.run_of.size(), planned_runs):
            origin = self.planned_origin[planned]
            self.run_of.push_back(self.origin.size())
            self.origin.push_back(-self.run_of[-origin] if origin < 0 else self.run_of[origin])
            self.run_end.push_back(self.planned_end[planned])

    cdef int prefill(self, int32_t request) except -1:
        """Of a request that has just been admitted, before room is made for it."""
        cdef Cache cache = self.cache
        cdef int64_t prompt = self.input_tokens[request], computed
        cdef int32_t prompt_end = max(prompt - 1, 0) // self.block_size, position, chunk_end
        cdef int32_t fork = min(cache.pins[request].hit, prompt_end)
        cdef int32_t resumed = self.deepest(self.path_of(request), fork)
        cdef Holder* holder = self.begin(request, self.path_of(request), prompt_end, fork if fork > resumed else 0)
        cdef map[int64_t, int32_t].iterator at
        self.resumed[request], computed = resumed, <int64_t>resumed * self.block_size
        if self.reserves[request]:
            self.pin_checkpoint(request, resumed)
        if self.ideal is not None and cache.ranked and self.ideal[request] <= self.kept[request]:
            # What it was expected to use and did not would otherwise wait for it for ever.
            for position in range(max(self.ideal[request] - self.width, 0) + 1, self.ideal[request] + 1):
                at = self.resident.find(self.key(holder.path, position))
                if at != self.resident.end() and cache.details[dereference(at).second].queue >= 0:
                    cache.rank(dereference(at).second)
        while computed < prompt and self.reserves[request]:
            chunk_end = min(computed + CHUNK_TOKENS, prompt) // self.block_size
            for position in range(computed // self.block_size + 1, min(chunk_end, self.kept[request]) + 1):
                if self.keeps(holder, position, chunk_end):
                    self.let_go(cache.now, request, position - self.width)
                    self.keep(request, position)
            computed += CHUNK_TOKENS
        if cache.used > cache.capacity:
            cache.make_room()
        self.side_slots[request] = self.slots * self.resident.size()
        return 0

    cdef int32_t next_use(self, int32_t run) noexcept:
        cdef pair[int64_t, int32_t] coming = pair[int64_t, int32_t](self.cache.sides[run].key, self.cache.arrived)
        cdef vector[pair[int64_t, int32_t]].iterator at = lower_bound(self.uses.begin(), self.uses.end(), coming)
        return dereference(at).second if at != self.uses.end() and dereference(at).first == coming.first else -1
