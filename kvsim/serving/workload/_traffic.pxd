cimport cython
from libc.stdint cimport int8_t, int32_t, int64_t, uint32_t, uint64_t
from libcpp.pair cimport pair
from libcpp.queue cimport priority_queue
from libcpp.unordered_map cimport unordered_map
from libcpp.vector cimport vector

from kvsim.cache._lanes cimport LaneTable
from kvsim.cache._records cimport Chain
from kvsim.policy._facts cimport RequestFacts

# A time and a tie-break, both negated, so that the earliest is on top.
ctypedef pair[int64_t, int64_t] Due
ctypedef priority_queue[Due] Agenda

cdef extern from *:
    const int64_t NEVER "(INT64_C(1) << 62)"

cdef enum:
    MOST_TIERS = 4
    UNPLACED = -2    # the `replica` of a request that was not rejected, and has none yet


# One request on its way through an engine. Times and `replica` are -1 until they are known.
cdef struct Job:
    int64_t arrival
    int64_t scheduled
    int64_t first_token
    int64_t finish
    int64_t computed     # the decode batch counts it from its own step 0
    int64_t decode_steps  # over its whole life, under speculation
    int64_t due          # its entry in the decode batch's agenda
    Chain chain
    int32_t row          # in the trace
    int32_t play         # its seat, or under closed arrivals its session
    int32_t session
    int32_t agent
    int32_t turn
    int32_t prompt
    int32_t output
    int32_t known        # as of when it was last touched
    int32_t replica      # its rank, counted over all replicas
    int32_t prefill_rank  # likewise, among the prefill workers
    int32_t other_ticket  # on the other side, while it is on one and holds slots on both
    int32_t place        # among the members of the decode batch's drafts
    int32_t hit_tokens
    int32_t[MOST_TIERS] tier_hit_tokens
    int32_t transferred  # tokens, to its decode worker
    int32_t preemptions
    int32_t to_compute   # prompt blocks, as a router is told
    int32_t ticket       # its number in the GPU's cache, from its latest admission
    int32_t[MOST_TIERS] tier_ticket
    int32_t before       # its neighbours among the running, in the order of admission
    int32_t after
    int32_t copies       # slots for the blocks that it computes again while others pin them
    int8_t within_span   # whether, as it decodes, its attention still grows
    int8_t running
    int8_t decoding
    int8_t in_transit    # from the end of its prefill until it has landed on a decode worker
    int8_t stored        # whether the tiers hold it


cdef inline int32_t blocks_for(int64_t tokens, int32_t block_size) noexcept:
    return <uint32_t>(tokens + block_size - 1) // <uint32_t>block_size


cdef inline int32_t blocks_in(int64_t tokens, int32_t block_size) noexcept:
    return <uint32_t>tokens // <uint32_t>block_size


# One session being played in a closed loop. Its arrays go by a request's place in the session.
cdef struct Play:
    int32_t offset          # of the session in the arrays that go by place
    int32_t size
    int32_t first           # those before it count as done
    int32_t left
    int32_t done_prefix     # of the session's requests, in the order in which they ended on record
    int32_t unlocked        # the requests before this place wait for no more of that prefix
    int32_t session
    uint64_t random_state
    vector[char] done
    vector[char] awaited
    vector[int32_t] job
    unordered_map[int32_t, int32_t] renamed


@cython.final
cdef class Traffic:
    cdef vector[Job] jobs
    cdef RequestFacts facts
    cdef readonly LaneTable lanes
    cdef int64_t now
    cdef const int64_t[::1] arrival
    cdef const int32_t[::1] lane, turn

    # Under recorded arrivals: the next row that comes by the clock; and by row, the summary that it waits for
    # instead, and the request that waits for it.
    cdef Py_ssize_t next_row
    cdef const int32_t[::1] awaited_summary, after_summary

    cdef bint closed, seated, repeats_sessions
    cdef Py_ssize_t sessions_taken    # from `drawable`, in its order, when sessions do not repeat
    cdef int64_t max_gap
    cdef int32_t sessions, agents
    cdef vector[Play] plays
    cdef Agenda agenda
    cdef const int64_t[::1] offsets, row_at, wait
    cdef const int32_t[::1] session_of, place_of, ended_before, by_end, previous, follower, owner, drawable
    cdef vector[int32_t] latest_copy

    cdef int64_t next_arrival(self) noexcept
    cdef int32_t arrive(self) except -1
    cdef int leave(self, int32_t job) except -1

    cdef int32_t pop_recorded(self) noexcept
    cdef int begin(self, int32_t play, int32_t session, int32_t first) except -1
    cdef int seat(self, int32_t play, bint midway) except -1
    cdef int expect(self, int32_t play, int32_t place, int64_t time) except -1
    cdef int satisfy(self, int32_t play, int32_t place) except -1
    cdef int32_t rename(self, Play* play, int32_t session, int32_t lane) except -2
