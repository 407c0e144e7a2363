"""Times the steps of ranks that step together. Their schedulers say what is in them, and the slowest sets the time."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from kvsim.serving.engine._costs cimport Batch
from kvsim.serving.workload._traffic cimport NEVER, Due


@cython.final
cdef class Timetable:
    pass


cdef inline int64_t add_rank(Step* step, StepCosts costs, const Batch* batch) noexcept:
    cdef int64_t ps = costs.picoseconds(batch) if batch.requests else 0
    step.slowest_ps, step.most_tokens = max(step.slowest_ps, ps), max(step.most_tokens, batch.tokens)
    step.tokens, step.chunks = step.tokens + batch.tokens, step.chunks + batch.chunks
    return ps


@cython.final
cdef class Replica:
    def __init__(self, int32_t number, list ranks, Timetable timetable):
        self.number, self.ranks, self.timetable, self.wake = number, ranks, timetable, NEVER
        self.only, self.costs = ranks[0] if len(ranks) == 1 else None, (<Scheduler?>ranks[0]).costs
        self.own_ps.resize(len(ranks))

    cdef int enqueue(self, Scheduler rank, int32_t job, int64_t now) except -1:
        return self.wake_by(now) if rank.enqueue(job) or not self.stretch else 0

    cdef int wake_by(self, int64_t time) except -1:
        """Make the first boundary between steps from that time on the end of the stretch."""
        cdef int64_t wake = self.wake
        if not self.stretch:
            self.wake = min(wake, time)
        elif self.stretch > 1 and time < wake:
            self.stretch = self.steps_until(self.stretch, time, &self.wake)
        if self.wake < wake:
            self.timetable.ends.push(Due(-self.wake, -self.number))
        return 0

    cdef int start(self, int64_t now) except -1:
        """Begin the next step, and set `wake` to its end, or to that of its stretch."""
        cdef Step step = Step(0, 0, 0, 0)
        cdef int64_t until = NEVER, quiet = NEVER
        cdef bint steady = True
        cdef size_t place
        cdef Scheduler rank
        for place in range(self.own_ps.size()):
            rank = <Scheduler>self.ranks[place]
            rank.form_step()
            self.own_ps[place] = add_rank(&step, self.costs, &rank.batch)
            until, steady = min(until, rank.ask_again), steady and rank.steady
            if steady and rank.batch.requests:
                quiet = min(quiet, rank.decoders.quiet_steps())
        self.began, self.shared_ps = now, self.experts_ps(&step)
        if not step.tokens:
            self.stretch, self.wake = 0, until
        elif steady:
            self.stretch = self.steps_until(quiet, until, &self.wake)
        else:
            self.stretch, self.wake = 1, now + (step.slowest_ps + self.shared_ps) // 1000000
            self.time_one_step()
        if self.wake < NEVER:
            self.timetable.ends.push(Due(-self.wake, -self.number))
        return 0

    cdef int time_one_step(self) except -1:
        """Add its loading, and count what prompts add to it."""
        cdef Step decodes = Step(0, 0, 0, 0)
        cdef Batch batch
        cdef int64_t loading = 0
        cdef size_t place
        cdef Scheduler rank
        for place in range(self.own_ps.size()):
            rank = <Scheduler>self.ranks[place]
            if rank.decodes:
                batch = rank.decoders.batch()
                add_rank(&decodes, self.costs, &batch)
            if rank.memory.tiers is not None:
                loading = max(loading, rank.memory.tiers.loading_us())
        self.prefill_us += self.wake - self.began - (decodes.slowest_ps + self.experts_ps(&decodes)) // 1000000
        self.loading_us += loading
        self.wake += loading
        return 0

    cdef inline int64_t experts_ps(self, const Step* step) noexcept:
        """Batches that all fit a graph are padded to the largest."""
        if not step.tokens:
            return 0
        if not step.chunks and step.most_tokens <= self.costs.graph_tokens:
            return self.costs.experts_ps(step.most_tokens * self.own_ps.size())
        return self.costs.experts_ps(step.tokens)

    cdef int64_t steps_until(self, int64_t most, int64_t until, int64_t* end) except -1:
        """How many steps of this stretch, at least one, it takes to reach `until`. Each is rounded by itself."""
        cdef int64_t count = 0, now = self.began, ps, growth
        cdef size_t place
        if self.only is not None and self.only.decoders.drafts is None:
            ps, growth = self.own_ps[0] + self.shared_ps, self.only.decoders.growth_ps(1)
            while not count or (count < most and now < until):
                now, ps, count = now + <uint64_t>ps // 1000000, ps + growth, count + 1
        while not count or (count < most and now < until):
            ps = 0
            for place in range(self.own_ps.size()):
                if self.own_ps[place]:
                    ps = max(ps, self.own_ps[place] + (<Scheduler>self.ranks[place]).decoders.growth_ps(count))
            now, count = now + <uint64_t>(ps + self.shared_ps) // 1000000, count + 1
        end[0] = now
        return count

    cdef int end(self) except -1:
        cdef int64_t steps = self.stretch
        cdef size_t place
        self.steps += steps
        self.busy_us += self.wake - self.began if steps else 0
        self.stretch, self.wake = 0, NEVER
        for place in range(self.own_ps.size()):
            (<Scheduler>self.ranks[place]).end_steps(steps)
        return 0

    cdef int64_t steps_ended(self, int64_t now) except -1:
        cdef int64_t end
        return self.steps + (self.steps_until(self.stretch, now + 1, &end) - 1 if self.stretch > 1 else 0)
