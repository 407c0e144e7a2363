# A trace's columns, split into what is known when a request arrives and what is known at its release.

cimport cython
from libc.stdint cimport int8_t, int32_t, int64_t

from kvsim.cache._records cimport Arrival, Outcome


@cython.final
cdef class RequestFacts:
    cdef const int32_t[::1] session, agent, kind, blocks, tool
    cdef const int64_t[::1] input_tokens, output_tokens
    cdef const int8_t[::1] stop
    cdef const double[::1] hint

    cdef inline Arrival arrival(self, int32_t row) noexcept:
        """Return what is known of the request in this row when it arrives."""
        return Arrival(self.session[row], self.agent[row], self.kind[row], row, self.blocks[row],
                       self.input_tokens[row], self.hint[row])

    cdef inline Outcome outcome(self, int32_t row) noexcept:
        """Return how the request in this row ends, if it is not preempted."""
        return Outcome(self.output_tokens[row], self.tool[row], self.stop[row], False)
