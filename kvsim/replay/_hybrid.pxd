# A hybrid model's checkpoints in a replay. cache/_checkpoints.pxd explains the terms.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.pair cimport pair
from libcpp.vector cimport vector

from kvsim.cache._checkpoints cimport Checkpoints, Holder, Path
from kvsim.cache._records cimport TreeGrowth

# A hybrid block's key, and a request that would resume from it in an unlimited cache.
ctypedef pair[int64_t, int32_t] Use


@cython.final
cdef class ReplayCheckpoints(Checkpoints):
    # By request
    cdef const int32_t[::1] lane, kept     # The chain that it keeps
    cdef const int32_t[::1] output_end     # Its blocks with all of its answer, if answers are cached
    cdef const int64_t[::1] input_tokens
    cdef const unsigned char[::1] has_checkpoint_room
    cdef const int32_t[::1] ideal_resume   # Where it would resume in an unlimited cache. None unless offline.
    cdef int32_t[::1] resumed              # Where it did resume
    cdef int64_t[::1] slots_after_arrival  # The slots of all cached hybrid blocks, once it was admitted

    # Hybrid blocks take node numbers too, so the cache's numbers differ from the script's.
    cdef vector[int32_t] cache_node             # By the script's number: the cache's
    cdef vector[int32_t] node_origin, node_end  # The tree's growth, in the cache's numbers

    cdef vector[Use] uses                  # Sorted. Empty unless the policy is offline.

    cdef TreeGrowth renumbered(self, TreeGrowth scripted) noexcept
    cdef int prefill(self, int32_t request) except -1
    cdef int keep_last_state(self, int32_t request) except -1

    cdef Path path_of(self, int32_t request) noexcept
    cdef int list_uses(self) except -1
    cdef int rank_unused_checkpoint(self, int32_t request) except -1
    cdef int keep_new_checkpoints(self, int32_t request, const Holder* holder) except -1
