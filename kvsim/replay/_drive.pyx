"""The replay's main loop, which admits and releases a trace's requests in the order that a script gives."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache, Hook
from kvsim.cache._records cimport Arrival, Outcome, ReuseSpans, TreeGrowth
from kvsim.policy._facts cimport RequestFacts
from kvsim.replay._hybrid cimport ReplayCheckpoints

cdef enum:
    REQUESTS_PER_SIGNAL_CHECK = 16
    REQUESTS_PER_PROGRESS_REPORT = 1024


@cython.final
cdef class Driver:
    """Feeds one cache a trace. The constructor does all the preparation, so that timing `run` times the replay alone.

    `schedule.py` explains the arrays.
    """

    cdef Cache cache
    cdef RequestFacts facts             # None if the policy has no hook that could read them
    cdef ReplayCheckpoints checkpoints  # None unless the model is a hybrid
    cdef const int64_t[::1] arrival, end
    cdef const int32_t[::1] release_order, released_before
    cdef const int32_t[::1] node_origin, node_end, nodes_after, kept_node
    cdef Py_ssize_t step                # The next of the script's steps
    cdef const int32_t[::1] awaited     # See `AnswerOrder`. None unless answers are cached.
    cdef vector[char] is_answered       # By request, if they are
    cdef bint reports_reuse             # Whether the policy has `on_reuse`, which needs the next three arrays
    cdef const int64_t[::1] reuse_offsets
    cdef const int32_t[::1] reuse_earlier, reuse_stop

    def __init__(self, Cache cache, schedule, script, bint offline):
        cdef Py_ssize_t request
        self.cache = cache
        self.checkpoints = <ReplayCheckpoints>cache.hybrid_blocks
        self.arrival = schedule.trace.arrival
        self.end = schedule.end
        self.release_order = schedule.release_order
        self.released_before = schedule.released_before
        self.node_origin, self.node_end, self.nodes_after, self.kept_node = script.growth
        self.awaited = None
        if script.answer_order:
            self.awaited = script.answer_order.awaited
            self.is_answered.assign(self.arrival.shape[0], False)
        cache.reserve(self.node_origin.shape[0], self.arrival.shape[0])
        if not cache.requests:
            return

        self.facts = RequestFacts(schedule.trace, schedule.chains.length)
        self.reports_reuse = cache.has(Hook.ON_REUSE)
        if self.reports_reuse:
            reuse = script.kept.reuse
            self.reuse_offsets = reuse.offsets
            self.reuse_earlier = reuse.earlier
            self.reuse_stop = reuse.stop
        if offline:
            cache.set_future(*script.future, self.arrival)
            for request in range(self.arrival.shape[0]):
                cache.requests[request].outcome = self.facts.outcome(request)
                cache.requests[request].ended_at = self.end[request]

    def run(self, Py_ssize_t num_requests, advance):
        """Replay the first `num_requests` arrivals, calling `advance(count)` to report progress.

        If that is the whole trace, also release the requests that are still in flight after the last arrival.
        """
        cdef Py_ssize_t released = 0
        cdef Py_ssize_t request
        for request in range(num_requests):
            while released < self.released_before[request]:
                self.release(self.release_order[released])
                released += 1
            if self.awaited is not None and self.awaited[request] >= 0:
                self.cache_answer(self.arrival[request], self.awaited[request])
            self.admit(request)
            if (request + 1) % REQUESTS_PER_SIGNAL_CHECK == 0:
                PyErr_CheckSignals()
            if (request + 1) % REQUESTS_PER_PROGRESS_REPORT == 0:
                advance(REQUESTS_PER_PROGRESS_REPORT)
                # Releasing the GIL lets other threads run, such as a cluster worker's heartbeat.
                with nogil:
                    pass
        if num_requests == self.release_order.shape[0]:
            for released in range(released, num_requests):
                self.release(self.release_order[released])
            if self.cache.recording:
                self.cache.drain()

    cdef inline int32_t take_step(self, TreeGrowth* growth) noexcept:
        """Set `growth` to that of the script's next step, and return the last node that its request then keeps."""
        cdef int32_t node = self.kept_node[self.step]
        growth[0] = TreeGrowth(self.nodes_after[self.step], &self.node_origin[0], &self.node_end[0])
        self.step += 1
        if self.checkpoints is None:
            return node
        growth[0] = self.checkpoints.renumbered(growth[0])
        return self.checkpoints.cache_node[node]

    cdef inline int admit(self, int32_t request) except -1:
        """Pin the blocks that the request keeps, and evict to make room for them."""
        cdef Arrival arrival
        cdef ReuseSpans reuse = ReuseSpans(0, NULL, NULL)
        cdef TreeGrowth growth
        cdef int32_t node = self.take_step(&growth)
        cdef int64_t first
        if self.facts is not None:
            arrival = self.facts.arrival(request)
        if self.reports_reuse:
            first = self.reuse_offsets[request]
            reuse.count = self.reuse_offsets[request + 1] - first
            reuse.earlier = &self.reuse_earlier[first]
            reuse.stop = &self.reuse_stop[first]

        if self.checkpoints is None:
            return self.cache.admit_precomputed(self.arrival[request], &arrival, node, &growth, &reuse, evict=True)
        self.cache.admit_precomputed(self.arrival[request], &arrival, node, &growth, &reuse, evict=False)
        return self.checkpoints.prefill(request)

    cdef int cache_answer(self, int64_t now, int32_t request) except -1:
        """Pin the blocks that a request keeps of its answer, unless that has been done, and evict to make room."""
        if self.is_answered[request]:
            return 0
        self.is_answered[request] = True
        cdef TreeGrowth growth
        cdef int32_t node = self.take_step(&growth)
        self.cache.extend_precomputed(now, request, node, &growth)
        if self.checkpoints is not None:
            self.checkpoints.keep_last_state(request)
        if self.cache.used > self.cache.capacity:
            self.cache.make_room()
        return 0

    cdef inline int release(self, int32_t request) except -1:
        """Unpin the request at its end time."""
        cdef Outcome outcome
        if self.awaited is not None:
            self.cache_answer(self.end[request], request)
        if self.facts is not None:
            outcome = self.facts.outcome(request)
        return self.cache.unpin(self.end[request], request, &outcome)
