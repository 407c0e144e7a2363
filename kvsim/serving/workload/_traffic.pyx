"""Says which request arrives next: at recorded times, or as agents get their answers. `workload.py` prepares it."""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from kvsim.cache._lanes cimport Lane
from kvsim.cache._random cimport uniform

import numpy as np

from kvsim.serving.workload.compaction import awaited_summaries, requests_after_summaries

cdef Job blank
JOB = np.asarray(<Job[:1]>&blank).dtype


@cython.final
cdef class Traffic:
    def __init__(self, trace, chains, arrival):
        self.facts, self.lanes = RequestFacts(trace, chains.length), LaneTable(chains.lane_parent, chains.lane_start)
        self.arrival, self.lane, self.turn = arrival, chains.lane, trace.turns[1]
        self.session_of = trace.session
        self.awaited_summary = awaited_summaries(trace)
        self.after_summary = requests_after_summaries(trace)
        self.jobs.reserve(len(trace))

    def close_loop(self, order, int64_t max_gap):
        self.closed, self.max_gap = True, max_gap
        self.offsets, self.row_at, self.place_of, self.wait = order.offsets, order.row_at, order.place_of, order.wait
        self.ended_before, self.by_end = order.ended_before, order.by_end
        self.previous, self.follower = order.previous, order.follower

    def play_each_session(self):
        cdef int32_t session
        self.plays.resize(self.offsets.shape[0] - 1)
        for session in range(<int32_t>self.plays.size()):
            self.begin(session, session, 0)

    def fill_seats(self, const uint64_t[::1] seeds, drawable, owner, bint repeats_sessions):
        """Start a session in each seat. `owner` is the session that first sent each lane.

        With `repeats_sessions`, a seat draws each of its sessions from `drawable` at random. Without it, seats take
        them in the order given, and stay empty once none is left.
        """
        cdef int32_t play
        self.repeats_sessions = repeats_sessions
        self.seated, self.drawable, self.owner = True, drawable, owner
        self.latest_copy = range(len(owner))
        self.plays.resize(seeds.shape[0])
        for play in range(seeds.shape[0]):
            self.plays[play].random_state = seeds[play]
            self.seat(play, True)

    cdef int64_t next_arrival(self) noexcept:
        cdef int64_t awaited = NEVER if self.agenda.empty() else -self.agenda.top().first
        if self.closed or self.next_row == self.arrival.shape[0]:
            return awaited
        return min(awaited, self.arrival[self.next_row])

    cdef int32_t pop_recorded(self) noexcept:
        """Return the row that arrives now: a request whose summary has just been written, or else the next."""
        cdef int32_t row = self.next_row
        if not self.agenda.empty():
            row = -self.agenda.top().second
            self.agenda.pop()
            return row
        self.next_row += 1
        while self.next_row < self.arrival.shape[0] and self.awaited_summary[self.next_row] >= 0:
            self.next_row += 1
        return row

    cdef int32_t arrive(self) except -1:
        """Jobs are numbered as they arrive, and so are sessions and agents, so that no number tells of the future."""
        cdef int32_t number = self.jobs.size(), row, place, previous
        cdef Play* play
        self.jobs.resize(number + 1)
        cdef Job* job = &self.jobs[number]
        if self.closed:
            row, job.play = -self.agenda.top().second & 0x7FFFFFFF, -self.agenda.top().second >> 32
            self.agenda.pop()
        else:
            row = self.pop_recorded()
        job.row, job.chain = row, Chain(self.lane[row], self.facts.blocks[row])
        job.prompt = job.known = self.facts.input_tokens[row]
        job.output = max(self.facts.output_tokens[row], 1)
        job.arrival, job.scheduled, job.first_token, job.finish = self.now, -1, -1, -1
        job.replica = job.prefill_rank = job.ticket = job.other_ticket = -1
        if not self.closed:
            job.session, job.agent, job.turn = self.facts.session[row], self.facts.agent[row], self.turn[row]
            return number

        if not self.seated:
            job.play = self.session_of[row]
        play, place = &self.plays[job.play], self.place_of[row]
        previous, play.job[place] = self.previous[play.offset + place], number
        if play.session < 0:
            play.session, self.sessions = self.sessions, self.sessions + 1
        job.session = play.session
        if previous >= play.first:
            job.agent, job.turn = self.jobs[play.job[previous]].agent, self.jobs[play.job[previous]].turn + 1
        else:
            job.agent, self.agents = self.agents, self.agents + 1
        if self.seated:
            job.chain.lane = self.rename(play, self.session_of[row], job.chain.lane)
        return number

    cdef int leave(self, int32_t job) except -1:
        """A request has finished, or been rejected."""
        if not self.closed:
            if self.after_summary[self.jobs[job].row] >= 0:
                self.agenda.push(Due(-self.now, -self.after_summary[self.jobs[job].row]))
            return 0
        cdef int32_t number = self.jobs[job].play, place = self.place_of[self.jobs[job].row]
        cdef Play* play = &self.plays[number]
        play.done[place] = True
        play.left -= 1
        if not play.left:
            return self.seat(number, False) if self.seated else 0
        if self.follower[play.offset + place] >= 0:
            self.satisfy(number, self.follower[play.offset + place])
        while play.done_prefix < play.size and play.done[self.by_end[play.offset + play.done_prefix]]:
            play.done_prefix += 1
        while play.unlocked < play.size and self.ended_before[play.offset + play.unlocked] <= play.done_prefix:
            self.satisfy(number, play.unlocked)
            play.unlocked += 1
        return 0

    cdef int seat(self, int32_t play, bint midway) except -1:
        cdef uint64_t* state = &self.plays[play].random_state
        cdef int32_t session
        if self.repeats_sessions:
            session = self.drawable[<Py_ssize_t>(uniform(state) * self.drawable.shape[0])]
        elif self.sessions_taken < self.drawable.shape[0]:
            session = self.drawable[self.sessions_taken]
            self.sessions_taken += 1
        else:
            return 0
        cdef int64_t size = self.offsets[session + 1] - self.offsets[session]
        return self.begin(play, session, <int32_t>(uniform(state) * size) if midway else 0)

    cdef int begin(self, int32_t number, int32_t session, int32_t first) except -1:
        cdef Play* play = &self.plays[number]
        cdef int32_t place
        cdef int64_t time
        play.offset, play.size = self.offsets[session], self.offsets[session + 1] - self.offsets[session]
        play.first, play.left, play.session = first, play.size - first, -1
        play.done_prefix, play.unlocked = 0, first
        play.done.assign(first, True)
        play.done.resize(play.size, False)
        play.awaited.resize(play.size)
        play.job.resize(play.size)
        play.renamed.clear()
        while play.done_prefix < play.size and play.done[self.by_end[play.offset + play.done_prefix]]:
            play.done_prefix += 1
        for place in range(first, play.size):
            if self.ended_before[play.offset + place] <= play.done_prefix:
                play.unlocked = place + 1
            play.awaited[place] = (place >= play.unlocked) + (self.previous[play.offset + place] >= first)
            if not play.awaited[place]:
                time = self.arrival[self.row_at[play.offset + place]]
                if self.seated:
                    time = self.now + min(time - self.arrival[self.row_at[play.offset + first]], self.max_gap)
                self.expect(number, place, time)
        return 0

    cdef inline int satisfy(self, int32_t play, int32_t place) except -1:
        self.plays[play].awaited[place] -= 1
        if self.plays[play].awaited[place]:
            return 0
        return self.expect(play, place, self.now + min(self.wait[self.plays[play].offset + place], self.max_gap))

    cdef inline int expect(self, int32_t play, int32_t place, int64_t time) except -1:
        """Ties go in replay order, and among seats by seat."""
        cdef int64_t tie = self.row_at[self.plays[play].offset + place] | (<int64_t>play << 32 if self.seated else 0)
        self.agenda.push(Due(-time, -tie))
        return 0

    cdef int32_t rename(self, Play* play, int32_t session, int32_t lane) except -2:
        """The copy of a lane that this play uses.

        What its session was the first to send, it sends anew. For the rest it takes the latest copy that another
        session made. So it can hit only what it could in the trace, and a system prompt is still shared.
        """
        cdef int32_t parent
        if lane >= 0 and not play.renamed.count(lane):
            if self.owner[lane] == session:
                parent = self.rename(play, session, self.lanes.lanes[lane].parent)
                self.latest_copy[lane] = self.lanes.lanes.size()
                self.lanes.lanes.push_back(Lane(parent, self.lanes.lanes[lane].start))
            play.renamed[lane] = self.latest_copy[lane]
        return play.renamed[lane] if lane >= 0 else lane
