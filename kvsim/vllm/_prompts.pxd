# Turns lists of block hashes into chains, as prompts arrive. cache/_lanes.pxd explains lanes.
#
# An engine's block hashes are chained: each covers the block and all that precede it. Two prompts that agree on one
# hash thus agree on all the earlier ones, so a binary search finds where a prompt leaves a lane.
#
# A block's *id* is the first 8 bytes of its hash. Two blocks with one id could only mislead the policy, since the
# engine finds its own hits from the whole hashes.

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain


@cython.final
cdef class PromptIndex:
    cdef readonly LaneTable table
    cdef vector[vector[uint64_t]] ids    # By lane: the id of each of its blocks. Empty for a lane that is not in use.
    cdef unordered_map[uint64_t, int32_t] lane_by_first_id
    cdef vector[int32_t] free_lanes
    # By lane: None, or a list of (depth, user). Each user followed the lane less far than the one before, and later.
    cdef list last_users
    # By lane: None, or a list with the engine's whole hash of each leading block that is cached, or None where the
    # request that cached it is still running.
    cdef list cached_hashes

    cdef Chain known_prefix(self, list hashes, int32_t length) except *
    cdef Chain add(self, Chain known, list hashes, int32_t length) except *
    cdef uint64_t last_id(self, Chain chain) noexcept
    cdef bint still_has(self, Chain chain, uint64_t last_id) noexcept
    cdef list short_hashes(self, Chain chain)
    cdef int keep_hashes(self, Chain chain, list hashes) except -1
    cdef list take_hashes(self, Chain chain, int32_t start)
    cdef int drop_all_hashes(self) except -1
    cdef tuple replace_last_user(self, Chain chain, object user)
    cdef int keep_only(self, const vector[Chain]& chains) except -1


cdef inline uint64_t id_at(list hashes, Py_ssize_t position) except? 0:
    """Return the id of the block whose hash is at this position in the list."""
    cdef uint64_t block_id
    if not 0 <= position < len(hashes):
        raise IndexError("a request has fewer block hashes than blocks")
    block_hash = hashes[position]
    if not isinstance(block_hash, bytes) or PyBytes_GET_SIZE(block_hash) < <Py_ssize_t>sizeof(block_id):
        raise TypeError("a block's hash must be at least 8 bytes")
    memcpy(&block_id, PyBytes_AS_STRING(block_hash), sizeof(block_id))
    return block_id
