"""Receives a scheduler's events, updates the replica's view, and passes the events on to the rules."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.policy._rule_caller cimport AdmissionCaller
from kvsim.serving.engine._scheduler cimport Listener, Scheduler
from kvsim.serving.rules._replica_views cimport Fleet, SimulatedReplica, new_replica_view
from kvsim.serving.rules._request_views cimport RequestViews
from kvsim.serving.rules._router_caller cimport RouterCaller
from kvsim.serving.workload._agenda cimport NEVER
from kvsim.serving.workload._traffic cimport Job


@cython.final
cdef class ReplicaListener(Listener):
    """Connects one replica's scheduler to its admission rule and its router. It attaches itself to the scheduler."""

    cdef readonly SimulatedReplica replica
    cdef Scheduler scheduler
    cdef RequestViews views
    cdef Fleet fleet
    cdef AdmissionCaller admission   # None under first come, first served
    cdef RouterCaller router         # None under round-robin

    def __init__(self, int32_t index, Scheduler scheduler, RequestViews views, Fleet fleet, AdmissionCaller admission):
        self.replica = new_replica_view(index, scheduler, views, fleet)
        self.scheduler = scheduler
        self.views = views
        self.fleet = fleet
        self.admission = admission
        self.chooses = admission is not None
        self.forgets = True
        self.ask_again = NEVER
        scheduler.listener = self

    def report_to(self, RouterCaller router):
        """Begin to tell a router of this replica's load, first tokens and finishes."""
        self.router = router
        self.publish_load()

    def close(self):
        """Detach the replica's view, so that a rule that keeps it does not keep the simulation alive."""
        self.replica.detach()

    cdef void publish_load(self) noexcept:
        """Bring the router's figures for this replica up to date."""
        if self.router is not None:
            self.replica.publish_gauges()

    cdef int queued(self, int32_t request_id) except -1:
        """Handle a request that has joined the queue."""
        cdef Job* job = &self.views.traffic.jobs[request_id]
        self.fleet.queued.add(job.chain, self.replica.index)
        self.replica.num_active_blocks += self.fleet.active.add(job.chain, self.replica.index)
        job.blocks_to_compute = job.chain.length - self.replica.gpu.match(self.views.traffic.now, job.chain, -1)
        self.scheduler.blocks_to_compute += job.blocks_to_compute
        request = self.views.view(request_id)
        self.replica.queue.add(request_id, request, job.chain)
        if self.admission is not None:
            self.admission.notify("on_arrival", request_id, request, self.replica)
        return 0

    cdef int started(self, int32_t request_id) except -1:
        """Handle a request's first admission on this replica."""
        request = self.replica.queue.remove(request_id)
        if self.admission is not None:
            self.admission.notify("on_start", request_id, request, self.replica)
        return 0

    cdef int answering(self, int32_t request_id) except -1:
        """Handle a request's first token."""
        if self.router is not None and "on_first_token" in self.router.hooks:
            self.publish_load()
            self.router.notify("on_first_token", request_id, self.views.view(request_id), self.replica)
        return 0

    cdef int finished(self, int32_t request_id) except -1:
        """Handle a request that has produced its last token and released its blocks."""
        cdef Job* job = &self.views.traffic.jobs[request_id]
        self.replica.num_active_blocks -= self.fleet.active.remove(job.chain, self.replica.index)
        self.publish_load()
        # With prefill workers, two listeners hear of each finish. The last of them drops the request's view.
        if self.forgets:
            request = self.views.view_by_id.pop(request_id)
        else:
            request = self.views.view(request_id)
        if self.admission is not None:
            self.admission.notify("on_finish", request_id, request, self.replica)
        if self.router is not None:
            self.router.num_placed -= 1
            self.router.notify("on_finish", request_id, request, self.replica)
        return 0

    cdef int shared_answer(self, int32_t request_id) except -1:
        """Handle an answer that has come back in a prompt. If it was cached twice, slots have become free."""
        self.fleet.answers.add(self.views.traffic.jobs[request_id].chain_with_answer, self.replica.index)
        self.publish_load()
        return 0

    cdef int32_t choose(self, bint engine_is_idle) except -2:
        """Return the id of the waiting request to try next, or -1 for none. Set `ask_again` to when to ask again."""
        cdef int64_t now = self.views.traffic.now
        self.replica.clock_was_read = False
        cdef int32_t request_id = self.admission.choose(now, self.replica.queue, self.replica, engine_is_idle)
        self.ask_again = min(self.admission.ask_again, NEVER)
        # The engine skips over decode steps in which nothing changes. But if the chosen request does not fit, a rule
        # that goes by the clock may prefer another at the very next step.
        cdef bint goes_by_clock = self.replica.clock_was_read and self.admission.watches_slots
        if request_id >= 0 and goes_by_clock and self.scheduler.decode_batch.size:
            self.ask_again = now + 1
        return request_id
