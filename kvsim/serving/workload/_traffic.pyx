"""Says which request arrives next: at its recorded time, or once the answers that it depends on have come.

`Workload.traffic` builds a `Traffic` for each simulation, and `_traffic.pxd` explains the fields.
"""

cimport cython
from libc.stdint cimport int32_t, int64_t, uint64_t

from kvsim.cache._lanes cimport Lane
from kvsim.cache._random cimport uniform
from kvsim.serving.workload._agenda cimport add_event, high_half, low_half, pack_key, pop_event

import numpy as np

from kvsim.serving.workload.compaction import awaited_summaries, requests_after_summaries

cdef Job blank_job    # all zeros
JOB_DTYPE = np.asarray(<Job[:1]>&blank_job).dtype


@cython.final
cdef class Traffic:
    """The source of one simulation's requests. They come at the times in `arrival`, unless the loop is closed."""

    def __init__(self, trace, chains, arrival, repeated_answer_end):
        self.facts = RequestFacts(trace, chains.length)
        self.lanes = LaneTable(chains.lane_parent, chains.lane_start)
        self.block_size = trace.block_size
        self.reuses_outputs = repeated_answer_end is not None
        self.repeated_answer_end = repeated_answer_end
        self.recorded_arrival = arrival
        self.lane = chains.lane
        self.previous_row, self.turn = trace.turns
        self.job_of_row.assign(len(trace), -1)
        self.session_of = trace.session
        self.awaited_summary = awaited_summaries(trace)
        self.after_summary = requests_after_summaries(trace)
        self.jobs.reserve(len(trace))

    def withhold(self, signals):
        """Hide these signals from policies and rules. The requests and their times stay as they are."""
        self.facts.withhold(signals)
        self.hides_agents = "agent" in signals

    def close_loop(self, order, int64_t max_gap):
        """Make requests wait for those that they depend on, and then pause for at most `max_gap` microseconds.

        Call `play_each_session` or `fill_seats` next.
        """
        self.is_closed_loop = True
        self.max_gap = max_gap
        self.offsets = order.offsets
        self.row_at = order.row_at
        self.place_of = order.place_of
        self.wait = order.wait
        self.ended_before = order.ended_before
        self.by_end = order.by_end
        self.previous = order.previous
        self.follower = order.follower

    def play_each_session(self):
        """Play every session once, from its recorded start."""
        cdef int32_t session
        self.plays.resize(self.offsets.shape[0] - 1)
        for session in range(<int32_t>self.plays.size()):
            # A part of a trace still has all the sessions of the whole.
            if self.offsets[session + 1] > self.offsets[session]:
                self.begin_play(session, session, 0)

    def fill_seats(self, const uint64_t[::1] seeds, sessions, lane_owner, bint repeats_sessions):
        """Make a seat for each seed, and start a session in it. `lane_owner` is the session that first sent each lane.

        With `repeats_sessions`, a seat draws each of its sessions from `sessions` at random. Without it, seats take
        them in the order given, and stay empty once none is left.
        """
        cdef int32_t seat
        self.has_seats = True
        self.repeats_sessions = repeats_sessions
        self.playable_sessions = sessions
        self.lane_owner = lane_owner
        self.latest_lane_copy = range(len(lane_owner))
        self.plays.resize(seeds.shape[0])
        for seat in range(seeds.shape[0]):
            self.plays[seat].random_state = seeds[seat]
            self.take_next_session(seat, starts_midway=True)

    cdef int32_t arrive(self) except -1:
        """Make a job of the request that arrives now, and return its id."""
        cdef int32_t job_id = self.jobs.size()
        cdef int32_t row
        cdef int64_t key
        self.jobs.push_back(blank_job)
        cdef Job* job = &self.jobs[job_id]
        if self.is_closed_loop:
            key = pop_event(&self.arrivals)
            row = low_half(key)
            job.play = high_half(key) if self.has_seats else self.session_of[row]
        else:
            row = self.pop_recorded_row()

        job.row = row
        job.chain = Chain(self.lane[row], self.facts.blocks[row])
        job.prompt = job.num_tokens = self.facts.input_tokens[row]
        job.output = max(self.facts.output_tokens[row], 1)
        job.arrival = self.now
        job.scheduled = job.first_token = job.finish = -1
        job.replica = job.prefill_rank = -1
        job.admission_id = job.other_admission_id = -1
        if self.is_closed_loop:
            self.join_play(job_id)
        else:
            job.session = self.facts.session[row]
            job.agent = self.facts.agent[row]
            job.turn = self.turn[row]
            self.job_of_row[row] = job_id
        job.shown_agent = job.agent
        if self.hides_agents:
            if <size_t>job.session >= self.turns_of_session.size():
                self.turns_of_session.resize(job.session + 1)
            job.shown_agent = job.session
            job.turn = self.turns_of_session[job.session]
            self.turns_of_session[job.session] += 1
        job.chain_with_answer = job.chain
        return job_id

    cdef int32_t recognize_answer(self, int32_t job_id) noexcept:
        """Return the job whose answer comes back in the prompt that has just arrived, or -1.

        That job's `chain_with_answer` then has the blocks in question. Until this moment nothing has looked at the
        prompt, so nothing in the simulation can depend on whether an answer will come back.
        """
        cdef Job* job = &self.jobs[job_id]
        if not self.reuses_outputs or not self.repeated_answer_end[job.row]:
            return -1
        cdef int32_t earlier_id = self.previous_job(job)
        if earlier_id < 0:
            return -1
        cdef Job* earlier = &self.jobs[earlier_id]
        cdef Chain with_answer = prefix(self.lanes, job.chain, self.repeated_answer_end[job.row])
        # Under seats, another play may have renamed the blocks that the two prompts shared on record.
        if prefix(self.lanes, with_answer, earlier.chain.length).lane != earlier.chain.lane:
            return -1
        earlier.chain_with_answer = with_answer
        return earlier_id

    cdef int32_t previous_job(self, const Job* job) noexcept:
        """Return the job of the previous request of a new arrival's agent, or -1 if none has arrived."""
        if not self.is_closed_loop:
            return self.job_of_row[self.previous_row[job.row]] if self.previous_row[job.row] >= 0 else -1
        cdef Play* play = &self.plays[job.play]
        cdef int32_t previous_place = self.previous[play.offset + self.place_of[job.row]]
        return play.job_ids[previous_place] if previous_place >= play.first_place else -1

    cdef int leave(self, int32_t job_id) except -1:
        """Note that a request has finished or been rejected, and schedule the requests that waited for it."""
        cdef Job* job = &self.jobs[job_id]
        if self.is_closed_loop:
            self.leave_play(job.play, self.place_of[job.row])
        elif self.after_summary[job.row] >= 0:
            add_event(&self.arrivals, self.now, self.after_summary[job.row])
        return 0

    # Recorded arrivals

    cdef int32_t pop_recorded_row(self) noexcept:
        """Return the row that arrives now: a request whose summary has just been written, or else the next."""
        if not self.arrivals.empty():
            return pop_event(&self.arrivals)
        cdef int32_t row = self.next_row
        self.next_row += 1
        while self.next_row < self.recorded_arrival.shape[0] and self.awaited_summary[self.next_row] >= 0:
            self.next_row += 1
        return row

    # The closed loop. A request waits for two conditions: that its agent's previous request is done, and that all
    # the requests of its session are done which had ended before it on record.

    cdef int join_play(self, int32_t job_id) except -1:
        """Give a new job its session, agent and turn, and in a seat the play's own copy of its blocks.

        Sessions and agents are numbered as they arrive, so that no number tells a policy anything of the future.
        """
        cdef Job* job = &self.jobs[job_id]
        cdef Play* play = &self.plays[job.play]
        cdef int32_t previous_id = self.previous_job(job)
        play.job_ids[self.place_of[job.row]] = job_id
        if play.session_id < 0:
            play.session_id = self.num_sessions
            self.num_sessions += 1
        job.session = play.session_id
        if previous_id >= 0:
            job.agent = self.jobs[previous_id].agent
            job.turn = self.jobs[previous_id].turn + 1
        else:
            job.agent = self.num_agents
            self.num_agents += 1
        if self.has_seats:
            job.chain.lane = self.lane_copy(play, self.session_of[job.row], job.chain.lane)
        return 0

    cdef int leave_play(self, int32_t play_id, int32_t place) except -1:
        """Mark a request as done, and pass that on to those that wait for it. After the last, its seat moves on."""
        cdef Play* play = &self.plays[play_id]
        play.is_done[place] = True
        play.num_unfinished -= 1
        if play.num_unfinished == 0:
            if self.has_seats:
                self.take_next_session(play_id, starts_midway=False)
            return 0

        cdef int32_t follower = self.follower[play.offset + place]
        if follower >= 0:
            self.meet_condition(play_id, follower)
        self.count_done_in_order(play)
        while (play.first_locked_place < play.size
               and self.ended_before[play.offset + play.first_locked_place] <= play.num_done_in_order):
            self.meet_condition(play_id, play.first_locked_place)
            play.first_locked_place += 1
        return 0

    cdef int take_next_session(self, int32_t play_id, bint starts_midway) except -1:
        """Start a session in a seat. With `starts_midway`, start at a random request, as in a steady state."""
        cdef uint64_t* random_state = &self.plays[play_id].random_state
        cdef Py_ssize_t num_playable = self.playable_sessions.shape[0]
        cdef int32_t session
        if self.repeats_sessions:
            session = self.playable_sessions[<Py_ssize_t>(uniform(random_state) * num_playable)]
        elif self.num_sessions_taken < num_playable:
            session = self.playable_sessions[self.num_sessions_taken]
            self.num_sessions_taken += 1
        else:
            return 0
        cdef int64_t size = self.offsets[session + 1] - self.offsets[session]
        cdef int32_t first_place = <int32_t>(uniform(random_state) * size) if starts_midway else 0
        return self.begin_play(play_id, session, first_place)

    cdef int begin_play(self, int32_t play_id, int32_t session, int32_t first_place) except -1:
        """Reset a play for a session, and schedule those of its requests that wait for no other."""
        cdef Play* play = &self.plays[play_id]
        play.offset = self.offsets[session]
        play.size = self.offsets[session + 1] - self.offsets[session]
        play.first_place = play.first_locked_place = first_place
        play.num_unfinished = play.size - first_place
        play.session_id = -1
        play.is_done.assign(first_place, True)
        play.is_done.resize(play.size, False)
        play.num_conditions.resize(play.size)
        play.job_ids.resize(play.size)
        play.lane_copies.clear()
        play.num_done_in_order = 0
        self.count_done_in_order(play)

        cdef int64_t recorded_start = self.recorded_arrival[self.row_at[play.offset + first_place]]
        cdef int64_t time
        cdef int32_t place
        for place in range(first_place, play.size):
            play.num_conditions[place] = 0
            if self.ended_before[play.offset + place] <= play.num_done_in_order:
                play.first_locked_place = place + 1
            else:
                play.num_conditions[place] += 1
            if self.previous[play.offset + place] >= first_place:
                play.num_conditions[place] += 1
            if play.num_conditions[place] == 0:
                time = self.recorded_arrival[self.row_at[play.offset + place]]
                if self.has_seats:
                    time = self.now + min(time - recorded_start, self.max_gap)
                self.schedule_arrival(play_id, place, time)
        return 0

    cdef inline void count_done_in_order(self, Play* play) noexcept:
        while play.num_done_in_order < play.size and play.is_done[self.by_end[play.offset + play.num_done_in_order]]:
            play.num_done_in_order += 1

    cdef inline int meet_condition(self, int32_t play_id, int32_t place) except -1:
        """Count one of a request's conditions as met. After the last, it arrives once its recorded pause is over."""
        cdef Play* play = &self.plays[play_id]
        play.num_conditions[place] -= 1
        if play.num_conditions[place] == 0:
            self.schedule_arrival(play_id, place, self.now + min(self.wait[play.offset + place], self.max_gap))
        return 0

    cdef inline int schedule_arrival(self, int32_t play_id, int32_t place, int64_t time) except -1:
        """Put a request on the agenda. Those that arrive at one time go by seat, and then by their row in the trace."""
        cdef int32_t seat = play_id if self.has_seats else 0
        return add_event(&self.arrivals, time, pack_key(seat, self.row_at[self.plays[play_id].offset + place]))

    cdef int32_t lane_copy(self, Play* play, int32_t session, int32_t lane) except -2:
        """Return the copy of a lane that this play uses.

        Playing a session again must not hit the blocks of its earlier plays. So a play gets new copies of the lanes
        that its session was the first to send. For any other lane it takes the latest copy that the owner made. It
        can then hit only what it could hit in the trace, and a system prompt is still shared.
        """
        cdef int32_t parent
        if lane < 0:
            return lane
        if not play.lane_copies.count(lane):
            if self.lane_owner[lane] == session:
                parent = self.lane_copy(play, session, self.lanes.lanes[lane].parent)
                self.latest_lane_copy[lane] = self.lanes.lanes.size()
                self.lanes.lanes.push_back(Lane(parent, self.lanes.lanes[lane].start))
            play.lane_copies[lane] = self.latest_lane_copy[lane]
        return play.lane_copies[lane]
