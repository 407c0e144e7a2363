"""The clock: ends steps, routes arrivals and starts steps, in that order at each instant."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport sort
from libcpp.vector cimport vector

from kvsim.serving.engine._replica cimport Replica, Timetable
from kvsim.serving.engine._workers cimport Workers
from kvsim.serving.rules._router_caller cimport RouterCaller
from kvsim.serving.workload._traffic cimport NEVER, UNPLACED, Agenda, Due, Job, Traffic

import numpy as np

from kvsim.serving.workload._traffic import JOB


cdef inline int64_t earliest(const Agenda& agenda) noexcept:
    return NEVER if agenda.empty() else -agenda.top().first


@cython.final
cdef class JobMemory:
    """Owns the jobs of a finished simulation for as long as a numpy array shows them."""

    cdef vector[Job] jobs

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.jobs.data(), self.jobs.size() * sizeof(Job), False, flags)


@cython.final
cdef class Cluster:
    cdef Traffic traffic
    cdef list replicas
    cdef Timetable timetable
    cdef Workers entry           # those that arrivals go to
    cdef RouterCaller router     # theirs, or None
    cdef const unsigned char[::1] rejected
    cdef int64_t front_ps, front_token_ps
    cdef Agenda in_front         # the arrivals that have yet to reach the router
    cdef vector[int32_t] ready   # the replicas that start a step at this instant

    def __init__(self, list replicas, Timetable timetable, Workers entry, rejected, step_time):
        self.traffic, self.replicas, self.timetable, self.rejected = entry.traffic, replicas, timetable, rejected
        self.entry, self.router = entry, entry.router
        self.front_ps, self.front_token_ps = step_time.front_ps, step_time.front_token_ps

    def reserve_jobs(self, size_t count):
        """Make room for that many arrivals. Unused room takes no memory, whereas growing holds every job twice."""
        self.traffic.jobs.reserve(count)

    def take_jobs(self):
        """Return the jobs as an array, without copying them. The simulation cannot go on afterwards."""
        cdef JobMemory memory = JobMemory()
        memory.jobs.swap(self.traffic.jobs)
        return np.frombuffer(memory, JOB)

    def run(self, int64_t until, size_t most_jobs, report):
        """Up to and including `until`, or until there are more than `most_jobs`. `report` gets the time and jobs."""
        cdef Traffic traffic = self.traffic
        cdef int64_t now, rounds = 0
        while traffic.jobs.size() <= most_jobs:
            now = min(traffic.next_arrival(), earliest(self.timetable.ends), earliest(self.in_front))
            if self.router is not None:
                now = min(now, self.router.ask_again)
            if now > until or now == NEVER:
                return True
            traffic.now = now
            self.end_steps(now)
            self.route_arrivals(now, most_jobs)
            # An arrival may have cut a stretch short, or woken an idle replica.
            self.end_steps(now)
            self.start_steps(now)
            rounds += 1
            if not rounds & 63:
                PyErr_CheckSignals()
            if not rounds & 4095:
                report(now, traffic.jobs.size())
                # Lets other threads run, such as a cluster worker's heartbeat.
                with nogil:
                    pass
        return False

    cdef inline int end_steps(self, int64_t now) except -1:
        cdef Replica replica
        while earliest(self.timetable.ends) == now:
            replica = <Replica>self.replicas[-self.timetable.ends.top().second]
            self.timetable.ends.pop()
            if replica.wake == now:
                replica.end()
                self.ready.push_back(replica.number)
        return 0

    cdef inline int route_arrivals(self, int64_t now, size_t most_jobs) except -1:
        cdef int32_t number
        cdef int64_t delay
        cdef Job* job
        while earliest(self.in_front) == now:
            number = -self.in_front.top().second
            self.in_front.pop()
            self.route(number)
        while self.traffic.next_arrival() == now and self.traffic.jobs.size() <= most_jobs:
            number = self.traffic.arrive()
            job = &self.traffic.jobs[number]
            if self.rejected[job.row]:
                self.traffic.leave(number)
            elif delay := (self.front_ps + self.front_token_ps * job.prompt) // 1000000:
                job.replica = UNPLACED
                self.in_front.push(Due(-now - delay, -number))
            else:
                self.route(number)
        while self.router is not None and self.router.ask_again == now and (number := self.router.route_held()) >= 0:
            self.entry.send(number, self.traffic.jobs[number].replica)
        return 0

    cdef inline int route(self, int32_t job) except -1:
        cdef int32_t rank = self.entry.pick(job)
        return self.entry.send(job, rank) if rank >= 0 else 0

    cdef inline int start_steps(self, int64_t now) except -1:
        cdef int32_t number, last = -1
        if self.ready.size() > 1:
            sort(self.ready.begin(), self.ready.end())
        for number in self.ready:
            if number != last:
                (<Replica>self.replicas[number]).start(now)
            last = number
        self.ready.clear()
        return 0

    def totals(self, int64_t now):
        """Up to `now`, over all replicas: arrivals, steps ended, and microseconds busy, in prefill and in loading."""
        cdef Replica replica
        totals = np.array([self.traffic.jobs.size(), 0, 0, 0, 0], np.int64)
        for replica in self.replicas:
            totals += (0, replica.steps_ended(now), replica.busy_us + (now - replica.began if replica.stretch else 0),
                       replica.prefill_us, replica.loading_us)
        return totals
