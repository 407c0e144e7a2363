"""The clock: ends steps, routes arrivals and starts steps, in that order at each instant."""

from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport sort
from libcpp.vector cimport vector

from kvsim.serving.engine._replica cimport Replica
from kvsim.serving.rules._views cimport RouterCaller
from kvsim.serving.workload._traffic cimport NEVER, Agenda, Due, Traffic

import numpy as np


cdef class Cluster:
    cdef Traffic traffic
    cdef list replicas
    cdef RouterCaller router     # None for round-robin
    cdef const unsigned char[::1] rejected
    cdef Agenda agenda
    cdef vector[int32_t] ready   # the replicas that start a step at this instant

    def __init__(self, Traffic traffic, list replicas, RouterCaller router, rejected):
        self.traffic, self.replicas, self.router, self.rejected = traffic, replicas, router, rejected

    def run(self, int64_t until, size_t most_jobs, report):
        """Up to and including `until`, or until there are more than `most_jobs`. `report` gets the time and jobs."""
        cdef Traffic traffic = self.traffic
        cdef Replica replica
        cdef int32_t number, job
        cdef int64_t now, rounds = 0
        while traffic.jobs.size() <= most_jobs:
            now = min(traffic.next_arrival(), NEVER if self.agenda.empty() else -self.agenda.top().first)
            if self.router is not None:
                now = min(now, self.router.ask_again)
            if now > until or now == NEVER:
                return True
            traffic.now = now
            while not self.agenda.empty() and -self.agenda.top().first == now:
                replica = <Replica>self.replicas[-self.agenda.top().second]
                self.agenda.pop()
                # An arrival that cuts a stretch short leaves its entry behind.
                if replica.wake == now:
                    replica.end()
                    self.ready.push_back(replica.number)
            while traffic.next_arrival() == now and traffic.jobs.size() <= most_jobs:
                job = traffic.arrive()
                if self.rejected[traffic.jobs[job].row]:
                    traffic.leave(job)
                    continue
                number = job % len(self.replicas) if self.router is None else self.router.route(job)
                if number >= 0:
                    self.send(job, number)
            while self.router is not None and self.router.ask_again == now and (job := self.router.route_held()) >= 0:
                self.send(job, traffic.jobs[job].replica)
            if self.ready.size() > 1:
                sort(self.ready.begin(), self.ready.end())
            job = -1
            for number in self.ready:
                if number != job:
                    replica, job = <Replica>self.replicas[number], number
                    replica.start(now)
                    if replica.wake < NEVER:
                        self.agenda.push(Due(-replica.wake, -number))
            self.ready.clear()
            rounds += 1
            if not rounds & 63:
                PyErr_CheckSignals()
            if not rounds & 4095:
                report(now, traffic.jobs.size())
                # Lets other threads run, such as a cluster worker's heartbeat.
                with nogil:
                    pass
        return False

    cdef inline int send(self, int32_t job, int32_t number) except -1:
        cdef Replica replica = <Replica>self.replicas[number]
        cdef int64_t wake = replica.wake
        self.traffic.jobs[job].replica = number
        replica.enqueue(job, self.traffic.now)
        if replica.wake == self.traffic.now:
            replica.end()
            self.ready.push_back(number)
        elif replica.wake < wake:
            self.agenda.push(Due(-replica.wake, -number))
        return 0

    def totals(self, int64_t now):
        """Up to `now`, over all replicas: arrivals, steps ended, and microseconds busy, in prefill and in loading."""
        cdef Replica replica
        totals = np.array([self.traffic.jobs.size(), 0, 0, 0, 0], np.int64)
        for replica in self.replicas:
            totals += (0, replica.steps_ended(now), replica.busy_us + (now - replica.began if replica.stretch else 0),
                       replica.prefill_us, replica.loading_us)
        return totals
