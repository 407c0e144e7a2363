"""How a request gets from a prefill worker to a decode worker. The first keeps its blocks until they have landed."""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.set cimport set as ordered_set
from libcpp.unordered_map cimport unordered_map

from kvsim.cache._records cimport Outcome
from kvsim.serving.engine._scheduler cimport Handover, Scheduler
from kvsim.serving.engine._workers cimport Workers
from kvsim.serving.workload._traffic cimport Job, Traffic


cdef class Transfers(Handover):
    cdef Traffic traffic
    cdef Workers prefill, decode

    def __init__(self, Workers prefill, Workers decode):
        cdef Scheduler rank
        self.traffic, self.prefill, self.decode = prefill.traffic, prefill, decode
        for rank in prefill.ranks + decode.ranks:
            rank.handover = self
            if rank.only_prefills and rank.listener is not None:
                rank.listener.forgets = False

    cdef int unpin(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        cdef Scheduler source = self.prefill.rank(job.prefill_rank)
        job.ticket, job.other_ticket = job.other_ticket, job.ticket
        # All that a prefill worker sees of the answer is one token.
        source.memory.release(job, Outcome(1, 0, 0, False))
        job.ticket, job.in_transit, source.departures = job.other_ticket, False, source.departures + 1
        source.publish_load()
        return self.prefill.replica_of(job.prefill_rank).wake_by(self.traffic.now)

    cdef int finished(self, int32_t number) except -1:
        """Rules on the prefill side follow sessions, so they hear of the end as a gateway would."""
        cdef int32_t rank = self.traffic.jobs[number].prefill_rank
        cdef Scheduler source = self.prefill.rank(rank)
        source.handed_over -= 1
        if source.listener is None:
            return 0
        source.listener.finished(number)
        return self.prefill.replica_of(rank).wake_by(self.traffic.now)


@cython.final
cdef class PulledTransfers(Transfers):
    """vLLM's. The request queues again at a decode worker, which pulls what it lacks and computes the last token."""

    cdef int prefilled(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        job.ticket, job.other_ticket, job.in_transit = -1, job.ticket, True
        return self.decode.send(number, self.decode.pick(number))

    cdef int landed(self, int32_t number) except -1:
        self.decode.rank(self.traffic.jobs[number].replica).landed.push_back(number)
        return self.unpin(number)


@cython.final
cdef class PushedTransfers(Transfers):
    """SGLang's. A decode worker makes room before the prefill may begin, and is sent all of it, chunk by chunk."""

    cdef unordered_map[int32_t, int32_t] picked     # by job, its decode rank, until that has made room
    cdef unordered_map[int32_t, int64_t] sent_by    # by job, the earliest that all of it could have crossed
    cdef ordered_set[int32_t] held_up               # prefill ranks

    cdef bint may_prefill(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        if job.other_ticket >= 0:
            return True
        if not self.picked.count(number):
            self.picked[number] = self.decode.pick(number)
        cdef Scheduler target = self.decode.rank(self.picked[number])
        if not (target.waiting.empty() and target.running < target.most_running
                and target.memory.has_room_to_start(job, 0)):
            self.held_up.insert(job.prefill_rank)
            return False
        cdef int32_t to_compute = job.to_compute
        job.replica, target.running = self.picked[number], target.running + 1
        self.picked.erase(number)
        self.sent_by[number] = target.transfer(self.traffic.now, target.receive(job))
        job.ticket, job.other_ticket = -1, job.ticket
        if target.listener is not None:
            target.listener.queued(number)
            target.listener.started(number)
            target.to_compute, job.to_compute = target.to_compute - job.to_compute, to_compute
        target.publish_load()
        return True

    cdef int prefilled(self, int32_t number) except -1:
        cdef Job* job = &self.traffic.jobs[number]
        cdef Scheduler target = self.decode.rank(job.replica)
        cdef int64_t last_chunk = min(job.prompt - job.hit_tokens, self.prefill.rank(job.prefill_rank).budget)
        cdef int64_t lands = self.traffic.now + target.costs.transfer_token * last_chunk // 1000000
        job.ticket, job.other_ticket, job.in_transit = job.other_ticket, job.ticket, True
        lands = max(lands, self.sent_by[number])
        self.sent_by.erase(number)
        target.park(number, lands)
        return self.decode.replica_of(job.replica).wake_by(lands)

    cdef int landed(self, int32_t number) except -1:
        cdef Scheduler target = self.decode.rank(self.traffic.jobs[number].replica)
        self.unpin(number)
        target.join(number)
        return target.sample(number)

    cdef int finished(self, int32_t number) except -1:
        cdef int32_t rank
        for rank in self.held_up:
            self.prefill.replica_of(rank).wake_by(self.traffic.now)
        self.held_up.clear()
        return Transfers.finished(self, number)
