cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.policy._rule_caller cimport RuleCaller
from kvsim.serving.rules._replica_views cimport Fleet
from kvsim.serving.rules._request_views cimport RequestViews


@cython.final
cdef class RouterCaller(RuleCaller):
    cdef RequestViews views
    cdef Fleet fleet
    cdef dict held            # the views of the requests that the router holds, by id, in order of arrival
    cdef int64_t ask_again    # when to call `route_held` next, in microseconds, or NEVER
    cdef int64_t num_placed   # the requests that have been sent to a replica and have not finished

    cdef int32_t route(self, int32_t request_id) except -2
    cdef int32_t route_held(self) except -2
    cdef int notify(self, str hook, int32_t request_id, object request, object replica) except -1
    cdef int32_t held_request_in(self, object answer) except -2
    cdef int32_t replica_index(self, str hook, object answer) except -1
    cdef int32_t place(self, str hook, int32_t request_id, object replica) except -1
