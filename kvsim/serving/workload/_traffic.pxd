cimport cython
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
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
    MOST_TIERS = 3


# One request on its way through an engine. Times and `replica` are -1 until they are known.
cdef struct Job:
    int64_t arrival
    int64_t scheduled
    int64_t first_token
    int64_t finish
    int64_t computed     # while it decodes, less the decode batch's count of steps
    Chain chain
    int32_t row          # in the trace
    int32_t play         # its seat, or under closed arrivals its session
    int32_t session
    int32_t agent
    int32_t turn
    int32_t prompt
    int32_t output
    int32_t known        # as of its last admission or preemption
    int32_t replica
    int32_t hit_tokens
    int32_t[MOST_TIERS] tier_hit_tokens
    int32_t preemptions
    int32_t to_compute   # prompt blocks, as a router is told
    int32_t ticket       # its number in the GPU's cache, from its latest admission
    int32_t[MOST_TIERS] tier_ticket
    int32_t before       # its neighbours among the running, in the order of admission
    int32_t after
    int32_t copies       # slots for the blocks that it computes again while others pin them
    int32_t within_span  # whether, as it decodes, its attention still grows
    int32_t running
    int32_t stored       # whether the tiers hold it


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

    cdef bint closed, seated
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

    cdef int begin(self, int32_t play, int32_t session, int32_t first) except -1
    cdef int seat(self, int32_t play, bint midway) except -1
    cdef int expect(self, int32_t play, int32_t place, int64_t time) except -1
    cdef int satisfy(self, int32_t play, int32_t place) except -1
    cdef int32_t rename(self, Play* play, int32_t session, int32_t lane) except -2
