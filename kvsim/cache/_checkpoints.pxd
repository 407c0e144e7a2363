# Checkpoints of a hybrid model, which has sliding-window or recurrent layers beside its full-attention ones.
#
# A *hybrid block* is what those layers hold for one block of a chain: a block of the window, or a recurrent state.
# Its *position* is that block's depth. A *checkpoint* is the `width` consecutive hybrid blocks that a request needs
# to resume from the last one's position.
#
# A hybrid block that is kept is a node of its own under the root, so that any policy can evict it, and no other node
# has to wait for it. It is evicted whole, and its node is then reused. One that is not kept is only some slots that
# its request holds.
#
# A policy ranks a leaf by its last request, and may read how that request ended. So a hybrid block that a running
# request unpins is idle at once, but *hidden* from the policy until the request is released. Until then it is evicted
# only when LRU would take it, so a policy that imitates LRU gives exactly LRU's results.

from libc.stdint cimport int32_t, int64_t
from libcpp.map cimport map
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache, HybridBlocks
from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain


# Names every block of a request, including those past its prompt.
cdef struct Path:
    Chain chain    # Its prompt and any shared part of its answer, on the driver's lanes
    int32_t owner  # A number of its own that stays the same across preemptions


# The hybrid blocks of one running request. A position of 0 means none.
cdef struct Holder:
    Path path
    int32_t prompt_end           # It keeps a checkpoint at the end of its prompt,
    int32_t fork                 # one where its prompt leaves the cached prefix,
    int32_t output_end           # and one hybrid block at the end of its output.
    vector[int32_t] pinned       # The nodes that it pins, in order of position
    vector[int32_t] passed       # The nodes that it has unpinned, to show to the policy at its release
    vector[int32_t] checkpoints  # The positions of the checkpoints that it has resumed from or kept


cdef class Checkpoints(HybridBlocks):
    cdef Cache cache
    cdef LaneTable lanes
    cdef int32_t block_size                      # In tokens
    cdef int32_t slots                           # The size of one hybrid block
    cdef int32_t window                          # In tokens. 0 for a recurrent state.
    cdef int32_t interval                        # A checkpoint is also kept every so many blocks, unless this is 0
    cdef map[int64_t, int32_t] resident          # From the key of each cached hybrid block to its node
    cdef unordered_map[int32_t, Holder] holders  # By running request
    cdef vector[int32_t] unused_nodes
    cdef int64_t num_releases

    cdef int64_t key(self, Path path, int32_t position) noexcept
    cdef Path path_to(self, int32_t node) noexcept
    cdef int32_t deepest_checkpoint(self, Path path, int32_t limit) noexcept
    cdef int32_t slots_to_pin(self, Path path, int32_t position) noexcept
    cdef int share_answer(self, int32_t request, Path path) except -1  # Call it along with the cache's own

    # These pin without evicting. The driver's next call to the cache makes the room.
    cdef Holder* begin(self, int32_t request, Path path, int32_t prompt_end, int32_t fork) except NULL
    cdef int pin_checkpoint(self, int32_t request, int32_t position) except -1
    cdef bint keeps(self, const Holder* holder, int32_t position, int32_t chunk_end) noexcept
    cdef int keep(self, int32_t request, int32_t position) except -1
    cdef int pin(self, int32_t request, int32_t position) except -1
    cdef int unpin_through(self, int64_t now, int32_t request, int32_t through) except -1
