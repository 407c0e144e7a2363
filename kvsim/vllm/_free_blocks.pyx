"""Finds the blocks of vLLM's pool that a list of hashes stands for."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_GET_SIZE
from libc.string cimport memcmp


def idle_blocks(list hashes, find):
    """Return, by their ids, the cached blocks with these hashes that no request uses. `find` looks one hash up.

    vLLM frees a request's blocks from the deepest up, which is the order of `hashes` too. So the next block is usually
    the next in vLLM's list of free blocks, and trying that one first saves most of the time of a large eviction.
    """
    cdef dict blocks = {}
    cdef bytes block_hash
    block = None
    for block_hash in hashes:
        if block is not None:
            block = block.next_free_block
        if block is None or not begins_with(block.block_hash, block_hash):
            block = find(block_hash)
        if block is not None and block.ref_cnt == 0:
            blocks[block.block_id] = block
    return blocks


cdef inline bint begins_with(bytes key, bytes block_hash) noexcept:
    """Return whether a block's key, which is None or its hash and its group, has this hash."""
    cdef Py_ssize_t size = PyBytes_GET_SIZE(block_hash)
    if key is None or PyBytes_GET_SIZE(key) < size:
        return False
    return memcmp(PyBytes_AS_STRING(key), PyBytes_AS_STRING(block_hash), size) == 0
