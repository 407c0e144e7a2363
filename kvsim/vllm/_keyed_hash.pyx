"""Hashes block ids with a secret key, by SipHash-2-4 (Aumasson and Bernstein, 2012).

A long prompt has thousands of blocks. One call of `hashlib` for each would take a third as long as scheduling it.
"""

from libc.stdint cimport int32_t, uint64_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from kvsim.vllm._prompts cimport id_at


cdef struct State:
    uint64_t v0, v1, v2, v3


cdef inline uint64_t rotated(uint64_t word, int bits) noexcept:
    return word << bits | word >> (64 - bits)


cdef inline void mix(State* state, int num_rounds) noexcept:
    """Apply that many of the paper's SipRounds."""
    for _ in range(num_rounds):
        state.v0 += state.v1
        state.v1 = rotated(state.v1, 13) ^ state.v0
        state.v0 = rotated(state.v0, 32)
        state.v2 += state.v3
        state.v3 = rotated(state.v3, 16) ^ state.v2
        state.v0 += state.v3
        state.v3 = rotated(state.v3, 21) ^ state.v0
        state.v2 += state.v1
        state.v1 = rotated(state.v1, 17) ^ state.v2
        state.v2 = rotated(state.v2, 32)


cdef inline void absorb(State* state, uint64_t word) noexcept:
    """Take in the next 8 bytes of the message."""
    state.v3 ^= word
    mix(state, 2)
    state.v0 ^= word


cdef inline uint64_t siphash(const uint64_t* key, uint64_t message) noexcept:
    """Return the hash of an 8-byte message."""
    cdef State state = State(key[0] ^ 0x736f6d6570736575ULL, key[1] ^ 0x646f72616e646f6dULL,
                             key[0] ^ 0x6c7967656e657261ULL, key[1] ^ 0x7465646279746573ULL)
    absorb(&state, message)
    # The last word holds the message's length in its top byte.
    absorb(&state, <uint64_t>sizeof(message) << 56)
    state.v2 ^= 0xff
    mix(&state, 4)
    return state.v0 ^ state.v1 ^ state.v2 ^ state.v3


def keyed_ids(list hashes, int32_t num_blocks, bytes key):
    """Return 8 bytes for each of the first `num_blocks` hashes. Without the 16-byte key they say nothing of a block."""
    cdef uint64_t[2] key_words
    cdef vector[uint64_t] ids = vector[uint64_t](num_blocks + 1)
    cdef int32_t position
    if len(key) != sizeof(key_words):
        raise ValueError("the key must be 16 bytes")
    memcpy(key_words, <const char*>key, sizeof(key_words))
    for position in range(num_blocks):
        ids[position] = siphash(key_words, id_at(hashes, position))
    return (<char*>ids.data())[:num_blocks * sizeof(uint64_t)]
