# The random numbers that policies and workloads draw.

from libc.stdint cimport uint64_t


cdef inline double uniform(uint64_t* state) noexcept:
    """Advance the state, and return a number in [0, 1).

    The generator is SplitMix64, so that Python and compiled code draw the same numbers on every machine.
    """
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t bits = state[0]
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9ULL
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EBULL
    # The top 53 bits, divided by 2 ** 53.
    return ((bits ^ bits >> 31) >> 11) / 9007199254740992.0
