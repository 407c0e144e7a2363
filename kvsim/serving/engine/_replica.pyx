"""Times the steps of one replica. Its ranks' schedulers say what is in a step, and the slowest rank sets its time."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.serving.engine._costs cimport Batch, to_microseconds
from kvsim.serving.workload._agenda cimport NEVER, add_event


# One step, summed up over the ranks that take it together.
cdef struct JointStep:
    int64_t slowest_rank_ps
    int64_t num_tokens
    int64_t max_rank_tokens
    int64_t num_chunks


cdef inline int64_t add_rank(JointStep* step, StepCosts costs, const Batch* batch) noexcept:
    """Add one rank's batch to a step, and return that rank's own time."""
    cdef int64_t ps = costs.batch_ps(batch) if batch.num_requests else 0
    step.slowest_rank_ps = max(step.slowest_rank_ps, ps)
    step.num_tokens += batch.num_tokens
    step.max_rank_tokens = max(step.max_rank_tokens, batch.num_tokens)
    step.num_chunks += batch.num_chunks
    return ps


cdef inline int64_t shared_experts_ps(const JointStep* step, StepCosts costs, int64_t num_ranks) noexcept:
    """Return the time that the ranks spend together in the experts."""
    if step.num_tokens == 0:
        return 0
    if step.num_chunks == 0 and step.max_rank_tokens <= costs.graph_tokens:
        # Decode batches that all fit a CUDA graph are padded to the largest.
        return costs.experts_ps(step.max_rank_tokens * num_ranks)
    return costs.experts_ps(step.num_tokens)


@cython.final
cdef class Timetable:
    pass


@cython.final
cdef class Replica:
    def __init__(self, int32_t replica_id, list schedulers, Timetable timetable):
        self.replica_id = replica_id
        self.schedulers = schedulers
        self.only_scheduler = schedulers[0] if len(schedulers) == 1 else None
        self.costs = (<Scheduler?>schedulers[0]).costs
        self.timetable = timetable
        self.wake_at = NEVER
        self.rank_ps.resize(len(schedulers))

    cdef int add_request(self, Scheduler scheduler, int32_t job_id, int64_t now) except -1:
        """Queue a request at one of the ranks, and schedule again as soon as that could make a difference."""
        cdef bint may_start_next = scheduler.add_request(job_id)
        if may_start_next or self.num_steps_under_way == 0:
            self.wake_by(now)
        return 0

    cdef int wake_by(self, int64_t time) except -1:
        """Make sure that the ranks schedule again at `time`, or else at the end of the step that is then running."""
        cdef int64_t old_wake_at = self.wake_at
        if self.num_steps_under_way == 0:
            self.wake_at = min(old_wake_at, time)
        elif self.num_steps_under_way > 1 and time < old_wake_at:
            self.num_steps_under_way = self.count_steps_until(self.num_steps_under_way, time, &self.wake_at)
        if self.wake_at < old_wake_at:
            add_event(&self.timetable.wakes, self.wake_at, self.replica_id)
        return 0

    cdef int begin_steps(self, int64_t now) except -1:
        """Schedule the next step on every rank. If it only decodes, repeat it until something has to be decided."""
        cdef JointStep step = JointStep(0, 0, 0, 0)
        cdef int64_t reschedule_at = NEVER
        cdef int64_t max_steps = NEVER
        cdef bint is_repeatable = True
        cdef size_t rank
        cdef Scheduler scheduler
        for rank in range(self.rank_ps.size()):
            scheduler = <Scheduler>self.schedulers[rank]
            scheduler.begin_step()
            self.rank_ps[rank] = add_rank(&step, self.costs, &scheduler.batch)
            reschedule_at = min(reschedule_at, scheduler.reschedule_at)
            if not scheduler.is_repeatable:
                is_repeatable = False
            elif scheduler.batch.num_requests:
                max_steps = min(max_steps, scheduler.decode_batch.steps_until_event())

        self.began_at = now
        self.experts_ps = shared_experts_ps(&step, self.costs, self.rank_ps.size())
        if step.num_tokens == 0:
            self.num_steps_under_way = 0
            self.wake_at = reschedule_at
        elif is_repeatable:
            self.num_steps_under_way = self.count_steps_until(max_steps, reschedule_at, &self.wake_at)
        else:
            self.num_steps_under_way = 1
            self.wake_at = now + self.time_single_step(to_microseconds(step.slowest_rank_ps + self.experts_ps))
        if self.wake_at < NEVER:
            add_event(&self.timetable.wakes, self.wake_at, self.replica_id)
        return 0

    cdef inline int64_t time_single_step(self, int64_t compute_us) except -1:
        """Return a step's time with its loads from the tiers, and add to the totals what it takes beyond decoding."""
        cdef JointStep decodes = JointStep(0, 0, 0, 0)
        cdef Batch batch
        cdef int64_t loading_us = 0
        cdef size_t rank
        cdef Scheduler scheduler
        for rank in range(self.rank_ps.size()):
            scheduler = <Scheduler>self.schedulers[rank]
            if scheduler.runs_decode_batch:
                batch = scheduler.decode_batch.as_batch()
                add_rank(&decodes, self.costs, &batch)
            if scheduler.memory.tiers is not None:
                loading_us = max(loading_us, scheduler.memory.tiers.take_loading_us())
        cdef int64_t decodes_ps = decodes.slowest_rank_ps + shared_experts_ps(&decodes, self.costs, self.rank_ps.size())
        self.prefill_us += compute_us - to_microseconds(decodes_ps)
        self.loading_us += loading_us
        return compute_us + loading_us

    cdef int64_t count_steps_until(self, int64_t max_steps, int64_t time, int64_t* end) except -1:
        """Return how many decode steps from `began_at` reach `time`: from 1 to `max_steps`. Set `end` to their end.

        Each step is rounded to microseconds by itself, as if it had been simulated alone.
        """
        cdef int64_t num_steps = 0
        cdef int64_t now = self.began_at
        cdef int64_t step_ps, growth_ps
        cdef size_t rank
        if self.only_scheduler is not None and self.only_scheduler.decode_batch.drafts is None:
            # The usual case is quicker: each step is longer than the last by the same amount.
            step_ps = self.rank_ps[0] + self.experts_ps
            growth_ps = self.only_scheduler.decode_batch.growth_ps(1)
            while num_steps == 0 or (num_steps < max_steps and now < time):
                now += to_microseconds(step_ps)
                step_ps += growth_ps
                num_steps += 1
        else:
            while num_steps == 0 or (num_steps < max_steps and now < time):
                step_ps = 0
                for rank in range(self.rank_ps.size()):
                    if self.rank_ps[rank]:
                        growth_ps = (<Scheduler>self.schedulers[rank]).decode_batch.growth_ps(num_steps)
                        step_ps = max(step_ps, self.rank_ps[rank] + growth_ps)
                now += to_microseconds(step_ps + self.experts_ps)
                num_steps += 1
        end[0] = now
        return num_steps

    cdef int64_t steps_ended_by(self, int64_t now) except -1:
        """Return how many steps have ended by `now`, which is before `wake_at`."""
        cdef int64_t end
        if self.num_steps_under_way <= 1:
            return self.num_steps_ended
        return self.num_steps_ended + self.count_steps_until(self.num_steps_under_way, now + 1, &end) - 1
