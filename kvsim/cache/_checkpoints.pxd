# The side blocks of a hybrid model: what its window or recurrent layers hold at one block of a chain.
#
# One that is kept is a run of its own under the root, so that any policy can evict it and none waits for it. It goes
# whole, and its number is then used again. Those that are not kept are no more than slots of their request.
#
# A policy ranks a leaf by its last request, whose end it may read. So a side block that a running request lets go is
# idle at once, but *hidden* from the policy until that request's release. Meanwhile it goes only when LRU would take
# it, and so a policy that imitates LRU equals LRU.

from libc.stdint cimport int32_t, int64_t
from libcpp.map cimport map
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache, SideBlocks
from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain


# A request's chain on the driver's lanes, and a number that stays its own across preemptions.
cdef struct Path:
    Chain chain
    int32_t owner


cdef struct Holder:
    Path path
    int32_t prompt_end, fork       # where it keeps a checkpoint; 0 for none
    int32_t output_end             # and one more side block
    vector[int32_t] pinned         # runs, by position
    vector[int32_t] passed         # runs that it let go
    vector[int32_t] checkpoints    # the positions of those that it has resumed at or kept


cdef class Checkpoints(SideBlocks):
    cdef Cache cache
    cdef LaneTable lanes
    cdef int32_t block_size, slots, window   # of a side block; a window of 0 means a recurrent state
    cdef int32_t interval                    # the blocks between checkpoints that are kept anyway
    cdef map[int64_t, int32_t] resident      # the run at each key
    cdef unordered_map[int32_t, Holder] holders
    cdef vector[int32_t] unused_runs
    cdef int64_t releases

    cdef int32_t deepest(self, Path path, int32_t limit) noexcept
    cdef Holder* begin(self, int32_t request, Path path, int32_t prompt_end, int32_t fork) except NULL
    cdef bint keeps(self, const Holder* holder, int32_t position, int32_t chunk_end) noexcept
    cdef int keep(self, int32_t request, int32_t position) except -1
    cdef int pin_checkpoint(self, int32_t request, int32_t position) except -1
    cdef int32_t unpinned_in(self, Path path, int32_t position) noexcept
    cdef int let_go(self, int64_t now, int32_t request, int32_t through) except -1

    cdef int64_t key(self, Path path, int32_t position) noexcept
    cdef int pin(self, int32_t request, int32_t position) except -1
