# The requests of one simulation, and the source that says which of them arrives next.

cimport cython
from libc.stdint cimport int8_t, int32_t, int64_t, uint32_t, uint64_t
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport LaneTable, prefix
from kvsim.cache._records cimport Chain
from kvsim.policy._facts cimport RequestFacts
from kvsim.serving.workload._agenda cimport NEVER, Agenda, next_event_time


cdef enum:
    MOST_TIERS = 4
    UNPLACED = -2    # the `replica` of a request that was not rejected, and has not been routed yet


# One arrival of a request, on its way through an engine. Its `job_id` is its index in `Traffic.jobs`. A row of the
# trace makes several jobs if its session is played several times.
cdef struct Job:
    # Times are in microseconds, and -1 until they have happened.
    int64_t arrival
    int64_t scheduled                  # its first admission
    int64_t first_token
    int64_t finish

    # While the job is in the decode batch, these two are offsets from the batch's step count: see `_decoders.pxd`.
    int64_t num_computed_tokens
    int64_t num_decode_steps           # over its whole life. Only speculative decoding counts them.
    int64_t decode_event               # the time of its event in the decode batch, or -1 if it has none

    Chain chain                        # its prompt's full blocks
    Chain chain_with_answer            # those, and the blocks of its answer once they have come back in a prompt
    int32_t row                        # in the trace
    int32_t play                       # in a closed loop, its index in `Traffic.plays`: its seat, or else its session
    int32_t session
    int32_t agent
    int32_t shown_agent                # the one that policies and rules are told of, whose turns `turn` counts
    int32_t turn
    int32_t prompt                     # tokens
    int32_t output                     # tokens that it will have generated when it finishes
    int32_t num_tokens                 # its prompt and the tokens sampled so far. The decode batch updates it lazily.

    int32_t replica                    # the rank that serves it, numbered over all replicas; -1 if it was rejected
    int32_t prefill_rank               # the rank that prefills it, numbered over all prefill workers, or -1
    int32_t hit_tokens                 # cached at its first admission, on the GPU or in a tier
    int32_t[MOST_TIERS] tier_hit_tokens
    int32_t transferred                # tokens that were sent to its decode worker
    int32_t preemptions
    int32_t blocks_to_compute          # what is left of its prompt, as routers see it

    # A cache numbers its admissions, and the engine names a request to the cache by that number.
    int32_t admission_id               # of its latest admission to the GPU's cache, or -1
    int32_t other_admission_id         # on the other worker, while it holds slots on a prefill and a decode worker
    int32_t[MOST_TIERS] tier_admission_ids

    int32_t running_order              # rises along the list of running requests
    int32_t previous_running           # its neighbours in the list of running requests, or -1
    int32_t next_running
    int32_t draft_index                # its index in the arrays of `Drafts`
    int32_t duplicate_slots            # for blocks that it computes again while other requests pin them

    int8_t within_span                 # whether its context is still shorter than the attention span
    int8_t running                     # whether it is in the list of running requests
    int8_t decoding                    # whether it is in the decode batch
    int8_t in_transit                  # from the end of its prefill until it has landed on a decode worker
    int8_t caches_answer               # whether it has been admitted to the cache that gets its answer's blocks
    int8_t in_tiers                    # whether its prompt is pinned in the tiers


cdef inline int64_t final_num_tokens(const Job* job) noexcept:
    """Return the tokens of a request's prompt and its whole output."""
    return <int64_t>job.prompt + job.output


cdef inline int32_t blocks_for(int64_t num_tokens, int32_t block_size) noexcept:
    """Return how many blocks it takes to hold the tokens, a partly filled one included."""
    return <uint32_t>(num_tokens + block_size - 1) // <uint32_t>block_size


cdef inline int32_t full_blocks_in(int64_t num_tokens, int32_t block_size) noexcept:
    return <uint32_t>num_tokens // <uint32_t>block_size


# One playing of a session in a closed loop. A request's *place* is its index within the session, as in `order.py`.
cdef struct Play:
    int32_t offset                # where the session starts in the arrays of `SessionOrder`
    int32_t size                  # the session's requests
    int32_t first_place           # where the play began. Earlier requests count as done.
    int32_t num_unfinished
    int32_t num_done_in_order     # how many of the session's requests are done, in the order of their recorded ends
    int32_t first_locked_place    # requests from here on still wait for `num_done_in_order` to grow
    int32_t session_id            # what rules and policies see; -1 until its first request arrives
    uint64_t random_state         # draws the seat's sessions
    vector[char] is_done          # by place
    vector[char] num_conditions   # by place: how many of its two conditions a request still waits for
    vector[int32_t] job_ids       # by place
    unordered_map[int32_t, int32_t] lane_copies    # by lane of the trace: the copy that this play uses


@cython.final
cdef class Traffic:
    cdef vector[Job] jobs         # all that have arrived, in order
    cdef RequestFacts facts
    cdef bint hides_agents        # whether policies and rules see each session as one agent
    cdef vector[int32_t] turns_of_session  # how many requests each session has made, if so
    cdef readonly LaneTable lanes
    cdef int32_t block_size
    cdef bint reuses_outputs      # whether an answer that comes back in its agent's next prompt can be hit
    cdef const int32_t[::1] repeated_answer_end  # by row, if so: see `repeated_answer_ends` in trace/answers.py
    cdef int64_t now              # the simulation's clock, in microseconds
    cdef Agenda arrivals          # that depend on other requests, and whose times are now known

    # By row of the trace.
    cdef const int64_t[::1] recorded_arrival
    cdef const int32_t[::1] lane, turn, session_of

    # Under recorded arrivals.
    cdef Py_ssize_t next_row                   # the next that arrives at its recorded time
    cdef const int32_t[::1] previous_row       # by row: its agent's previous request, or -1
    cdef vector[int32_t] job_of_row            # by row: its job, or -1 until it has arrived
    cdef const int32_t[::1] awaited_summary    # by row: the summary that it waits for instead, or -1
    cdef const int32_t[::1] after_summary      # by row: the request that waits for this summary, or -1

    # In a closed loop. `SessionOrder` explains the arrays.
    cdef bint is_closed_loop
    cdef int64_t max_gap
    cdef int32_t num_sessions, num_agents      # that have arrived so far
    cdef vector[Play] plays
    cdef const int64_t[::1] offsets, row_at, wait
    cdef const int32_t[::1] place_of, ended_before, by_end, previous, follower

    # Under `--agents`, where each seat plays one session after another.
    cdef bint has_seats
    cdef bint repeats_sessions
    cdef const int32_t[::1] playable_sessions
    cdef Py_ssize_t num_sessions_taken         # from `playable_sessions`, where sessions do not repeat
    cdef const int32_t[::1] lane_owner         # by lane of the trace: the session that first sent it
    cdef vector[int32_t] latest_lane_copy      # by lane of the trace

    cdef inline int64_t next_arrival(self) noexcept:
        """Return when the next request arrives, or NEVER if none will before another has finished."""
        cdef int64_t time = next_event_time(&self.arrivals)
        if self.is_closed_loop or self.next_row == self.recorded_arrival.shape[0]:
            return time
        return min(time, self.recorded_arrival[self.next_row])

    cdef inline Chain known_chain(self, const Job* job) noexcept:
        """Return the blocks that a waiting request could share with others: its prompt's, and any of its answer's."""
        if job.chain_with_answer.length == job.chain.length:
            return job.chain
        return prefix(self.lanes, job.chain_with_answer, full_blocks_in(job.num_tokens, self.block_size))

    cdef int32_t arrive(self) except -1
    cdef int32_t recognize_answer(self, int32_t job_id) noexcept
    cdef int leave(self, int32_t job_id) except -1

    # Private.
    cdef int32_t previous_job(self, const Job* job) noexcept
    cdef int32_t pop_recorded_row(self) noexcept
    cdef int join_play(self, int32_t job_id) except -1
    cdef int leave_play(self, int32_t play_id, int32_t place) except -1
    cdef int take_next_session(self, int32_t play_id, bint starts_midway) except -1
    cdef int begin_play(self, int32_t play_id, int32_t session, int32_t first_place) except -1
    cdef void count_done_in_order(self, Play* play) noexcept
    cdef int meet_condition(self, int32_t play_id, int32_t place) except -1
    cdef int schedule_arrival(self, int32_t play_id, int32_t place, int64_t time) except -1
    cdef int32_t lane_copy(self, Play* play, int32_t session, int32_t lane) except -2
