"""Feeds a cache a trace at its recorded times, by the plan's short cut."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache, Hook
from kvsim.cache._records cimport Arrival, Outcome
from kvsim.policy._facts cimport RequestFacts
from kvsim.replay._hybrid cimport ReplayCheckpoints


cdef class Driver:
    """Making one does what the plan has left undone, so that `run` is the replay alone."""

    cdef Cache cache
    cdef RequestFacts facts    # None where no policy could ask
    cdef const int64_t[::1] arrival, end, reuse_offsets
    cdef const int32_t[::1] release_order, released_before, origin, run_end, runs_after, kept_run, earlier, stop
    cdef bint reuses
    cdef ReplayCheckpoints checkpoints    # None unless the model is a hybrid

    def __init__(self, Cache cache, schedule, plan, bint offline):
        cdef Py_ssize_t request
        self.cache, self.arrival, self.end = cache, schedule.trace.arrival, schedule.end
        self.release_order, self.released_before = schedule.release_order, schedule.released_before
        self.origin, self.run_end, self.runs_after, self.kept_run = plan.growth
        cache.reserve(self.origin.shape[0], self.arrival.shape[0])
        self.checkpoints = <ReplayCheckpoints>cache.side_blocks
        if not cache.requests:
            return
        self.facts = RequestFacts(schedule.trace, schedule.chains.length)
        self.reuses = cache.has(Hook.ON_REUSE)
        if self.reuses:
            reuse = plan.kept.reuse
            self.reuse_offsets, self.earlier, self.stop = reuse.offsets, reuse.earlier, reuse.stop
        if offline:
            cache.foresee(*plan.future, self.arrival)
            for request in range(self.arrival.shape[0]):
                cache.requests[request].outcome = self.facts.outcome(request)
                cache.requests[request].ended_at = self.end[request]

    def run(self, Py_ssize_t requests, advance):
        """The first arrivals, and the releases before them. `advance` is told of progress."""
        cdef Cache cache = self.cache
        cdef Py_ssize_t request, released = 0, first = 0, stretches = 0
        cdef Arrival arrival
        cdef ReplayCheckpoints side = self.checkpoints
        for request in range(requests):
            while released < self.released_before[request]:
                release(self, self.release_order[released])
                released += 1
            if self.facts is not None:
                arrival = self.facts.arrival(request)
                if self.reuses:
                    first = self.reuse_offsets[request]
                    stretches = self.reuse_offsets[request + 1] - first
            if side is None:
                cache.admit_planned(self.arrival[request], &arrival, self.kept_run[request], self.runs_after[request],
                                    &self.origin[0], &self.run_end[0], &self.earlier[first], &self.stop[first],
                                    stretches, True)
            else:
                side.renumber(self.runs_after[request])
                cache.admit_planned(self.arrival[request], &arrival, side.run_of[self.kept_run[request]],
                                    side.origin.size(), side.origin.data(), side.run_end.data(), &self.earlier[first],
                                    &self.stop[first], stretches, False)
                side.prefill(request)
            if request & 15 == 15:
                PyErr_CheckSignals()
            if request & 1023 == 1023:
                advance(1024)
                # Lets other threads run, such as a cluster worker's heartbeat.
                with nogil:
                    pass
        if requests == self.release_order.shape[0]:
            for released in range(released, requests):
                release(self, self.release_order[released])
            if cache.recording:
                cache.drain()


cdef inline int release(Driver self, int32_t request) except -1:
    cdef Outcome outcome
    if self.facts is not None:
        outcome = self.facts.outcome(request)
    return self.cache.unpin(self.end[request], request, &outcome)
