"""Moves requests from prefill workers to decode workers. A prefill worker pins a prompt until its KV has landed.

For a while, a request holds slots on both workers. Its `admission_id` is then that of the worker that is serving it,
and `other_admission_id` that of the other.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.set cimport set as ordered_set
from libcpp.unordered_map cimport unordered_map

from kvsim.cache._records cimport Outcome
from kvsim.serving.engine._costs cimport to_microseconds
from kvsim.serving.engine._scheduler cimport Handover, Scheduler
from kvsim.serving.engine._workers cimport Workers
from kvsim.serving.workload._traffic cimport Job, Traffic


cdef inline void swap_admission_ids(Job* job) noexcept:
    job.admission_id, job.other_admission_id = job.other_admission_id, job.admission_id


cdef class Transfers(Handover):
    """What both engines' handovers share. Making one connects the two groups of workers."""

    cdef Traffic traffic
    cdef Workers prefill_workers
    cdef Workers decode_workers

    def __init__(self, Workers prefill_workers, Workers decode_workers):
        cdef Scheduler scheduler
        self.traffic = prefill_workers.traffic
        self.prefill_workers = prefill_workers
        self.decode_workers = decode_workers
        for scheduler in prefill_workers.schedulers + decode_workers.schedulers:
            scheduler.handover = self
            if scheduler.only_prefills and scheduler.listener is not None:
                scheduler.listener.forgets = False

    cdef int free_on_prefill_worker(self, int32_t job_id) except -1:
        """Unpin a prompt whose KV has landed, and wake its prefill worker, which may now have room for another."""
        cdef Job* job = &self.traffic.jobs[job_id]
        cdef Scheduler source = self.prefill_workers.scheduler_of(job.prefill_rank)
        swap_admission_ids(job)
        # A prefill worker sees just one token of the output.
        source.memory.free(job, Outcome(1, 0, 0, False))
        swap_admission_ids(job)
        job.in_transit = False
        source.num_departures += 1
        source.publish_load()
        return self.prefill_workers.replica_of(job.prefill_rank).wake_by(self.traffic.now)

    cdef int on_finished(self, int32_t job_id) except -1:
        """Tell the prefill worker's rules too. They follow whole sessions, as a gateway would."""
        cdef int32_t prefill_rank = self.traffic.jobs[job_id].prefill_rank
        cdef Scheduler source = self.prefill_workers.scheduler_of(prefill_rank)
        source.num_handed_over -= 1
        if source.listener is not None:
            source.listener.finished(job_id)
            self.prefill_workers.replica_of(prefill_rank).wake_by(self.traffic.now)
        return 0


@cython.final
cdef class PulledTransfers(Transfers):
    """vLLM's handover. A prefilled request queues again at a decode worker.

    Once it is admitted there, that worker pulls the blocks that its own cache lacks, and computes the last token again.
    """

    cdef int on_prefilled(self, int32_t job_id) except -1:
        cdef Job* job = &self.traffic.jobs[job_id]
        swap_admission_ids(job)
        job.in_transit = True
        return self.decode_workers.send(job_id, self.decode_workers.pick_rank(job_id))

    cdef int on_landed(self, int32_t job_id) except -1:
        self.decode_workers.scheduler_of(self.traffic.jobs[job_id].replica).landed.push_back(job_id)
        return self.free_on_prefill_worker(job_id)


@cython.final
cdef class PushedTransfers(Transfers):
    """SGLang's handover. A decode worker takes the slots before the prefill may begin, and is sent every chunk."""

    cdef unordered_map[int32_t, int32_t] picked_rank        # by job, until that decode rank has room for it
    cdef unordered_map[int32_t, int64_t] earliest_landing   # by job: when the link could have carried all of it
    cdef ordered_set[int32_t] blocked_prefill_ranks         # that wait for room on a decode worker

    cdef bint may_prefill(self, int32_t job_id) except -1:
        cdef Job* job = &self.traffic.jobs[job_id]
        if job.other_admission_id >= 0:
            # It was retracted during its prefill, and still has its slots on the decode worker.
            return True
        if not self.picked_rank.count(job_id):
            self.picked_rank[job_id] = self.decode_workers.pick_rank(job_id)
            # A router notes its pick in the job, but the request is not that rank's until there is room for it.
            job.replica = job.prefill_rank
        cdef Scheduler target = self.decode_workers.scheduler_of(self.picked_rank[job_id])
        if not (target.waiting.empty() and target.num_running < target.max_num_seqs
                and target.memory.can_admit(job, num_reserved_slots=0)):
            self.blocked_prefill_ranks.insert(job.prefill_rank)
            return False
        job.replica = self.picked_rank[job_id]
        self.picked_rank.erase(job_id)
        self.preallocate(job_id, target)
        return True

    cdef int preallocate(self, int32_t job_id, Scheduler target) except -1:
        """Admit a request to its decode worker, ahead of its prefill."""
        cdef Job* job = &self.traffic.jobs[job_id]
        cdef int32_t blocks_to_prefill = job.blocks_to_compute
        target.num_running += 1
        self.earliest_landing[job_id] = target.queue_transfer(target.allocate_for_transfer(job))
        job.other_admission_id = job.admission_id
        job.admission_id = -1
        if target.listener is not None:
            target.listener.queued(job_id)
            target.listener.started(job_id)
            # Queueing counted the prompt as this worker's to compute, but it is the prefill worker's.
            target.blocks_to_compute -= job.blocks_to_compute
            job.blocks_to_compute = blocks_to_prefill
        target.publish_load()
        return 0

    cdef int on_prefilled(self, int32_t job_id) except -1:
        """Park the request on its decode worker until its last chunk has landed. The others were sent meanwhile."""
        cdef Job* job = &self.traffic.jobs[job_id]
        cdef Scheduler source = self.prefill_workers.scheduler_of(job.prefill_rank)
        cdef Scheduler target = self.decode_workers.scheduler_of(job.replica)
        cdef int64_t last_chunk_tokens = min(job.prompt - job.hit_tokens, source.token_budget)
        cdef int64_t last_chunk_us = to_microseconds(target.costs.transfer_token_ps * last_chunk_tokens)
        cdef int64_t lands_at = max(self.traffic.now + last_chunk_us, self.earliest_landing[job_id])
        self.earliest_landing.erase(job_id)
        swap_admission_ids(job)
        job.in_transit = True
        target.park(job_id, lands_at)
        return self.decode_workers.replica_of(job.replica).wake_by(lands_at)

    cdef int on_landed(self, int32_t job_id) except -1:
        """Start decoding. The first token has come with the KV blocks."""
        cdef Scheduler target = self.decode_workers.scheduler_of(self.traffic.jobs[job_id].replica)
        self.free_on_prefill_worker(job_id)
        target.append_running(job_id)
        return target.sample(job_id)

    cdef int on_finished(self, int32_t job_id) except -1:
        cdef int32_t rank
        for rank in self.blocked_prefill_ranks:
            self.prefill_workers.replica_of(rank).wake_by(self.traffic.now)
        self.blocked_prefill_ranks.clear()
        return Transfers.on_finished(self, job_id)
