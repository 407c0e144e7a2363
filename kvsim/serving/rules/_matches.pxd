# Which waiting requests a cache holds the most of, without matching each of them for every question.
#
# A prompt's match cannot pass the first block that was missing when it was last matched, until that block comes.
# Whether it has come takes one look at its run.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Chain


cdef struct Prompt:
    int32_t job
    Chain chain
    int32_t resident     # when it was last matched
    int32_t next_run     # that of the block after those, or 0 where the cache knows none


@cython.final
cdef class WaitingMatches:
    cdef Cache cache
    cdef vector[Prompt] prompts     # in order of arrival

    cdef int add(self, int32_t job, Chain chain) except -1
    cdef void remove(self, int32_t job) noexcept
    cdef int32_t longest(self, int64_t now) except -2
    cdef int collect(self, int64_t now, double share, vector[int32_t]* jobs) except -1
    cdef int32_t bound(self, Prompt* prompt) noexcept
    cdef int32_t match(self, int64_t now, Prompt* prompt) except -1
