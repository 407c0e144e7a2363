"""The matches of a replica's waiting requests. `_matches.pxd` explains the idea."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport prefix


@cython.final
cdef class WaitingMatches:
    def __init__(self, Cache cache):
        self.cache = cache

    cdef int add(self, int32_t job, Chain chain) except -1:
        self.prompts.push_back(Prompt(job, chain, 0, 0))
        return 0

    cdef void remove(self, int32_t job) noexcept:
        cdef size_t at = 0
        while self.prompts[at].job != job:
            at += 1
        self.prompts.erase(self.prompts.begin() + at)

    cdef int32_t longest(self, int64_t now) except -2:
        """The job with the most blocks matched, and the earliest on ties; or -1 where none waits."""
        cdef int32_t best = -1, most = -1, blocks
        cdef size_t at
        for at in range(self.prompts.size()):
            if self.bound(&self.prompts[at]) > most and (blocks := self.match(now, &self.prompts[at])) > most:
                best, most = self.prompts[at].job, blocks
        return best

    cdef int collect(self, int64_t now, double share, vector[int32_t]* jobs) except -1:
        """Add the jobs with at least that share of their blocks matched."""
        cdef double enough
        cdef size_t at
        for at in range(self.prompts.size()):
            enough = share * self.prompts[at].chain.length
            if self.bound(&self.prompts[at]) >= enough and self.match(now, &self.prompts[at]) >= enough:
                jobs.push_back(self.prompts[at].job)
        return 0

    cdef inline int32_t bound(self, Prompt* prompt) noexcept:
        """At least its match."""
        if not prompt.next_run:
            return self.cache.index.known(prompt.chain).length
        return prompt.resident if self.cache.runs[prompt.next_run].top <= prompt.resident else prompt.chain.length

    cdef int32_t match(self, int64_t now, Prompt* prompt) except -1:
        cdef int32_t blocks = self.cache.match(now, prompt.chain, -1)
        cdef Chain known = self.cache.index.known(prompt.chain)
        prompt.resident, prompt.next_run = self.cache.index.resident(known, self.cache.runs), 0
        if prompt.resident < known.length:
            prompt.next_run = self.cache.index.run_at(prefix(self.cache.index.table, known, prompt.resident + 1))
        return blocks
