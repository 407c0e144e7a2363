# The requests that wait to start on one replica, and how much of each one's prompt is cached.
#
# Rules often ask which waiting requests are cached, and matching every prompt for every question would be slow. But a
# prompt's match cannot grow until the first block that it lacked is cached, and one look at that block's tree node
# tells whether it is. So each prompt remembers its last match, and most prompts are ruled out without a new one.
#
# Nothing here depends on the engine: a request is an id, a chain of blocks, and whatever object rules see it as.
# Times are in microseconds.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache
from kvsim.cache._records cimport Chain


cdef struct WaitingPrompt:
    Chain chain
    int32_t num_resident   # how many of its leading blocks were in the cache when it was last matched
    int32_t next_node      # the tree node of the block after those, or 0 if the cache had never seen that block


# The waiting prompts' matches in one cache.
@cython.final
cdef class WaitingMatches:
    cdef Cache cache
    cdef vector[WaitingPrompt] prompts   # in the order of the queue

    cdef int32_t upper_bound(self, size_t position) noexcept
    cdef int32_t match(self, int64_t now, size_t position) except -1
    cdef bint has_share(self, int64_t now, size_t position, double share) except -1


@cython.final
cdef class WaitingQueue:
    # These three are in the order in which the requests joined the queue.
    cdef list requests
    cdef vector[int32_t] request_ids
    cdef vector[Chain] chains

    cdef dict request_by_id
    cdef dict matches_by_cache   # a cache is tracked only from the first question about it

    cpdef int add(self, int32_t request_id, object request, Chain chain) except -1
    cpdef object remove(self, int32_t request_id)
    cpdef object best_matched(self, int64_t now, Cache cache)
    cpdef list cached(self, int64_t now, double share, Cache gpu, Cache host)
    cdef int32_t id_of(self, object candidate) except -2
    cdef WaitingMatches matches_in(self, Cache cache)
