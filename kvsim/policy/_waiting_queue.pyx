"""The requests that wait to start on one replica. `_waiting_queue.pxd` explains how their matches are tracked."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport find

from kvsim.cache._lanes cimport prefix


@cython.final
cdef class WaitingMatches:
    """Tracks how much of each waiting prompt one cache holds. A prompt is named by its position in the queue."""

    def __init__(self, Cache cache):
        self.cache = cache

    cdef inline int32_t upper_bound(self, size_t position) noexcept:
        """Return a number of blocks that the prompt's match cannot exceed, without walking the tree."""
        cdef WaitingPrompt* prompt = &self.prompts[position]
        if not prompt.next_node:
            return self.cache.index.known_prefix(prompt.chain).length
        if self.cache.nodes[prompt.next_node].cached_end <= prompt.num_resident:
            # The first block that it lacked is still missing.
            return prompt.num_resident
        return prompt.chain.length

    cdef int32_t match(self, int64_t now, size_t position) except -1:
        """Return how many of the prompt's blocks would hit now, and remember where its resident blocks end."""
        cdef WaitingPrompt* prompt = &self.prompts[position]
        cdef int32_t num_matched = self.cache.match(now, prompt.chain, -1)
        cdef Chain seen_prefix = self.cache.index.known_prefix(prompt.chain)
        cdef Chain first_missing
        prompt.num_resident = self.cache.index.resident(seen_prefix, self.cache.nodes)
        prompt.next_node = 0
        if prompt.num_resident < seen_prefix.length:
            first_missing = prefix(self.cache.index.table, seen_prefix, prompt.num_resident + 1)
            prompt.next_node = self.cache.index.node_at(first_missing)
        return num_matched

    cdef inline bint has_share(self, int64_t now, size_t position, double share) except -1:
        """Return whether at least `share` of the prompt's blocks would hit now."""
        cdef double num_needed = share * self.prompts[position].chain.length
        return self.upper_bound(position) >= num_needed and self.match(now, position) >= num_needed


@cython.final
cdef class WaitingQueue:
    """The requests that have joined a replica's queue and have never been admitted there."""

    def __init__(self):
        self.requests = []
        self.request_by_id = {}
        self.matches_by_cache = {}

    cpdef int add(self, int32_t request_id, object request, Chain chain) except -1:
        """Append a request. `request` is the view that rules see, and its `index` must be `request_id`."""
        cdef WaitingMatches matches
        self.requests.append(request)
        self.request_ids.push_back(request_id)
        self.chains.push_back(chain)
        self.request_by_id[request_id] = request
        for matches in self.matches_by_cache.values():
            matches.prompts.push_back(WaitingPrompt(chain, 0, 0))
        return 0

    cpdef object remove(self, int32_t request_id):
        """Take a request out of the queue, and return its view. Raise KeyError if it is not waiting."""
        cdef WaitingMatches matches
        request = self.request_by_id.pop(request_id)
        cdef size_t position = (
            find(self.request_ids.begin(), self.request_ids.end(), request_id) - self.request_ids.begin())
        self.requests.pop(position)
        self.request_ids.erase(self.request_ids.begin() + position)
        self.chains.erase(self.chains.begin() + position)
        for matches in self.matches_by_cache.values():
            matches.prompts.erase(matches.prompts.begin() + position)
        return request

    cpdef object best_matched(self, int64_t now, Cache cache):
        """Return the earliest of the requests with the most blocks in `cache`, or None if the queue is empty."""
        cdef WaitingMatches matches = self.matches_in(cache)
        cdef int32_t best_id = -1
        cdef int32_t most_matched = -1
        cdef int32_t num_matched
        cdef size_t position
        for position in range(self.request_ids.size()):
            if matches.upper_bound(position) <= most_matched:
                continue
            num_matched = matches.match(now, position)
            if num_matched > most_matched:
                best_id = self.request_ids[position]
                most_matched = num_matched
        return self.request_by_id.get(best_id)

    cpdef list cached(self, int64_t now, double share, Cache gpu, Cache host):
        """Return the requests with at least `share` of their blocks in either cache. `host` may be None."""
        cdef WaitingMatches gpu_matches = self.matches_in(gpu)
        cdef WaitingMatches host_matches = None if host is None else self.matches_in(host)
        cdef list cached_requests = []
        cdef bint on_gpu, in_host
        cdef size_t position
        for position in range(self.request_ids.size()):
            on_gpu = gpu_matches.has_share(now, position, share)
            in_host = host_matches is not None and host_matches.has_share(now, position, share)
            if on_gpu or in_host:
                cached_requests.append(self.request_by_id[self.request_ids[position]])
        return cached_requests

    cdef int32_t id_of(self, object candidate) except -2:
        """Return the id of a waiting request, or -1 if `candidate` is anything else."""
        if candidate is None or type(candidate) is float:
            return -1
        request_id = getattr(candidate, "index", None)
        if type(request_id) is int and self.request_by_id.get(request_id) is candidate:
            return request_id
        return -1

    cdef WaitingMatches matches_in(self, Cache cache):
        """Return the waiting prompts' matches in `cache`, and begin to track them if this is the first time."""
        cdef WaitingMatches matches = self.matches_by_cache.get(cache)
        cdef Chain chain
        if matches is None:
            matches = WaitingMatches(cache)
            for chain in self.chains:
                matches.prompts.push_back(WaitingPrompt(chain, 0, 0))
            self.matches_by_cache[cache] = matches
        return matches
