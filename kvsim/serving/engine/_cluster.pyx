"""The simulation's event loop. At each instant, steps end, then arrivals are routed, and then steps begin."""

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport int32_t, int64_t
from libcpp.algorithm cimport sort
from libcpp.vector cimport vector

from kvsim.serving.engine._costs cimport to_microseconds
from kvsim.serving.engine._replica cimport Replica, Timetable
from kvsim.serving.engine._scheduler cimport Scheduler
from kvsim.serving.engine._workers cimport Workers
from kvsim.serving.rules._router_caller cimport RouterCaller
from kvsim.serving.workload._agenda cimport (
    NEVER, Agenda, add_event, high_half, low_half, next_event_time, pack_key, pop_event)
from kvsim.serving.workload._traffic cimport UNPLACED, Job, Traffic

import numpy as np

from kvsim.serving.workload._traffic import JOB_DTYPE


cdef enum:
    INSTANTS_PER_SIGNAL_CHECK = 64
    INSTANTS_PER_PROGRESS_REPORT = 4096

# What a request is doing on its way to the router.
cdef enum:
    TOKENIZING = 0
    MISSING_A_STEP = 1


@cython.final
cdef class JobMemory:
    """Owns the jobs of a finished simulation for as long as a numpy array shows them."""

    cdef vector[Job] jobs

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.jobs.data(), self.jobs.size() * sizeof(Job), False, flags)


@cython.final
cdef class FrontEnd:
    """The API servers of all replicas. Their threads tokenize prompts in the order of arrival, one prompt each."""

    cdef int64_t request_ps       # a delay that keeps no thread busy
    cdef int64_t token_ps
    cdef size_t num_threads
    cdef Agenda busy_threads      # when each will have tokenized all the prompts that it has taken

    def __init__(self, engine):
        self.request_ps = engine.step_time.front_ps
        if engine.only_prefills:
            self.request_ps += engine.step_time.handover_ps
        self.token_ps = engine.tokenizing_ps
        self.num_threads = engine.tokenizer_threads

    cdef inline int64_t take(self, int64_t now, int64_t prompt_tokens) except -1:
        """Queue a prompt that arrives now, and return when it will be ready for an engine."""
        cdef int64_t tokenizing_ps = self.token_ps * prompt_tokens
        cdef int64_t start = now
        if tokenizing_ps:
            while next_event_time(&self.busy_threads) <= now:
                pop_event(&self.busy_threads)
            if self.busy_threads.size() == self.num_threads:
                start = next_event_time(&self.busy_threads)
                pop_event(&self.busy_threads)
            add_event(&self.busy_threads, start + to_microseconds(tokenizing_ps), 0)
        return start + to_microseconds(tokenizing_ps + self.request_ps)


@cython.final
cdef class Cluster:
    """All the replicas of one simulation, and its clock. Times are in microseconds."""

    cdef Traffic traffic
    cdef list replicas                        # by id, prefill and decode workers alike
    cdef Timetable timetable
    cdef Workers entry_workers                # those that arrivals go to
    cdef RouterCaller router                  # of those workers, or None
    cdef Workers decode_workers               # those that write answers: the same, unless prefill is disaggregated
    cdef const unsigned char[::1] rejected    # by row of the trace
    cdef FrontEnd front_end
    cdef bint schedules_ahead                 # whether a step is scheduled while the one before it runs
    cdef Agenda in_front_end                  # arrivals that have yet to reach the router, by job and stage
    cdef vector[int32_t] woken                # the replicas that schedule a step at this instant

    def __init__(self, *, list replicas, Timetable timetable, Workers entry_workers, Workers decode_workers, rejected,
                 engine):
        self.traffic = entry_workers.traffic
        self.replicas = replicas
        self.timetable = timetable
        self.entry_workers = entry_workers
        self.router = entry_workers.router
        self.decode_workers = decode_workers
        self.rejected = rejected
        self.front_end = FrontEnd(engine)
        self.schedules_ahead = engine.step_time.schedules_ahead

    @property
    def num_jobs(self):
        """How many requests have arrived so far."""
        return self.traffic.jobs.size()

    def reserve_jobs(self, size_t count):
        """Make room for that many arrivals. Unused room takes no memory, whereas growing holds every job twice."""
        self.traffic.jobs.reserve(count)

    def take_jobs(self):
        """Return the jobs as an array, without copying them. The simulation cannot go on afterwards."""
        cdef JobMemory memory = JobMemory()
        memory.jobs.swap(self.traffic.jobs)
        return np.frombuffer(memory, JOB_DTYPE)

    def run(self, int64_t until, size_t max_jobs, report_progress):
        """Simulate up to and including the time `until`. Return False if more than `max_jobs` arrive before that.

        Now and then, `report_progress` is called with the time and the number of arrivals.
        """
        cdef int64_t now
        cdef size_t num_instants = 0
        while self.traffic.jobs.size() <= max_jobs:
            now = self.next_instant()
            if now > until or now == NEVER:
                return True
            self.traffic.now = now
            self.end_steps(now)
            self.route_arrivals(now, max_jobs)
            # An arrival may have woken an idle replica, or cut a sequence of decode steps short.
            self.end_steps(now)
            self.begin_steps(now)

            num_instants += 1
            if num_instants % INSTANTS_PER_SIGNAL_CHECK == 0:
                PyErr_CheckSignals()
            if num_instants % INSTANTS_PER_PROGRESS_REPORT == 0:
                report_progress(now, self.traffic.jobs.size())
                # Let other threads run, such as a cluster worker's heartbeat.
                with nogil:
                    pass
        return False

    cdef inline int64_t next_instant(self) noexcept:
        """Return the next time at which anything happens, or NEVER."""
        cdef int64_t time = min(
            self.traffic.next_arrival(), next_event_time(&self.timetable.wakes), next_event_time(&self.in_front_end))
        return time if self.router is None else min(time, self.router.ask_again)

    cdef inline int end_steps(self, int64_t now) except -1:
        cdef Replica replica
        while next_event_time(&self.timetable.wakes) == now:
            replica = <Replica>self.replicas[pop_event(&self.timetable.wakes)]
            # The event is stale if the replica has been woken sooner.
            if replica.wake_at == now:
                replica.end_steps()
                self.woken.push_back(replica.replica_id)
        return 0

    cdef inline int route_arrivals(self, int64_t now, size_t max_jobs) except -1:
        """Route the requests that leave the front end now, then new arrivals, then those that the router held back."""
        cdef int32_t job_id
        cdef int64_t key
        while next_event_time(&self.in_front_end) == now:
            key = pop_event(&self.in_front_end)
            if low_half(key) == TOKENIZING:
                self.leave_front_end(high_half(key))
            else:
                self.route(high_half(key))
        while self.traffic.next_arrival() == now and self.traffic.jobs.size() <= max_jobs:
            self.receive(self.traffic.arrive())
        while self.router is not None and self.router.ask_again == now:
            job_id = self.router.route_held()
            if job_id < 0:
                break
            self.entry_workers.send(job_id, self.traffic.jobs[job_id].replica)
        return 0

    cdef inline int receive(self, int32_t job_id) except -1:
        """Reject a new arrival, or pass it through the front end to the router."""
        cdef Job* job = &self.traffic.jobs[job_id]
        if self.rejected[job.row]:
            return self.traffic.leave(job_id)
        cdef int32_t earlier_id = self.traffic.recognize_answer(job_id)
        if earlier_id >= 0 and self.traffic.jobs[earlier_id].caches_answer:
            self.share_answer(earlier_id)
        cdef int64_t ready_at = self.front_end.take(self.traffic.now, job.prompt)
        if ready_at == self.traffic.now:
            return self.leave_front_end(job_id)
        job.replica = UNPLACED
        return add_event(&self.in_front_end, ready_at, pack_key(job_id, TOKENIZING))

    cdef inline int leave_front_end(self, int32_t job_id) except -1:
        """Route a tokenized request. If the next step is scheduled already, first let that step begin without it.

        The wait comes before the routing, so that a router always sees the requests that it has sent. It is therefore
        timed by the replica that round-robin would pick, whatever the router.
        """
        if not self.schedules_ahead:
            return self.route(job_id)
        cdef Workers workers = self.entry_workers
        cdef Replica replica = workers.replica_of(job_id % workers.num_replicas * workers.ranks_per_replica)
        cdef int64_t step_end = self.traffic.now
        if replica.num_steps_under_way == 1:
            step_end = replica.wake_at
        elif replica.num_steps_under_way > 1:
            replica.count_steps_until(replica.num_steps_under_way, self.traffic.now, &step_end)
        if step_end == self.traffic.now:
            return self.route(job_id)
        self.traffic.jobs[job_id].replica = UNPLACED
        return add_event(&self.in_front_end, step_end + 1, pack_key(job_id, MISSING_A_STEP))

    cdef int share_answer(self, int32_t job_id) except -1:
        """Tell the rank that has an answer's blocks that they have come back in a prompt, so that routers see them."""
        cdef Job* job = &self.traffic.jobs[job_id]
        cdef Scheduler scheduler = self.decode_workers.scheduler_of(job.replica)
        cdef Replica replica = self.decode_workers.replica_of(job.replica)
        if job.decoding and scheduler.memory.caches_lazily:
            # Its blocks may no longer be cached late. Catch up with the step that is under way, and stop after that.
            replica.wake_by(self.traffic.now)
            scheduler.memory.cache_full_blocks(
                job, scheduler.decode_batch.computed_tokens_of(job) + replica.num_steps_under_way)
            scheduler.decode_batch.visit_after(job_id, replica.num_steps_under_way)
        scheduler.share_answer(job_id)
        # A waiting request with the same blocks may now fit, or be the admission rule's choice.
        if not scheduler.waiting.empty() and (job.finish < 0 or scheduler.has_admission_rule()):
            replica.wake_by(self.traffic.now)
        return 0

    cdef inline int route(self, int32_t job_id) except -1:
        cdef int32_t rank = self.entry_workers.pick_rank(job_id)
        if rank >= 0:
            self.entry_workers.send(job_id, rank)
        return 0

    cdef inline int begin_steps(self, int64_t now) except -1:
        """Let each woken replica schedule once, in the order of their ids."""
        cdef int32_t replica_id
        cdef int32_t previous_id = -1
        if self.woken.size() > 1:
            sort(self.woken.begin(), self.woken.end())
        for replica_id in self.woken:
            if replica_id != previous_id:
                (<Replica>self.replicas[replica_id]).begin_steps(now)
            previous_id = replica_id
        self.woken.clear()
        return 0

    def totals(self, int64_t now):
        """Return what all the replicas together have done up to `now`, by the names of `serve.py`'s `_Totals`."""
        cdef Replica replica
        cdef int64_t steps = 0, busy_us = 0, prefill_us = 0, loading_us = 0
        for replica in self.replicas:
            steps += replica.steps_ended_by(now)
            busy_us += replica.busy_us
            if replica.num_steps_under_way:
                busy_us += now - replica.began_at
            prefill_us += replica.prefill_us
            loading_us += replica.loading_us
        return dict(arrivals=self.num_jobs, steps=steps, busy_us=busy_us, prefill_us=prefill_us, loading_us=loading_us)
