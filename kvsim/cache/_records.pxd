# What a cache remembers, and what its driver tells it.

from libc.stdint cimport int8_t, int32_t, int64_t, uint32_t


# A path from the root: the lane of its last block (-1 if it is empty), and its length.
cdef struct Chain:
    int32_t lane
    int32_t length


cdef struct Run:
    int32_t parent
    int32_t start      # it covers the depths start < d <= end
    int32_t end
    int32_t top        # and is resident down to here: not at all if top == start
    int32_t children   # resident ones
    int32_t pins       # each holds it down to its top
    int32_t recency    # the number of the last release, from 1


# What only a policy with hooks needs. Plain recency never allocates it.
cdef struct Details:
    int32_t uses
    int32_t uses_passed_up
    int32_t uses_before_admission
    int32_t admitted_by
    int32_t newest_user
    int32_t queue      # -1 unless it is an evictable leaf
    int64_t tag
    double value
    double stamp


# What only a hybrid model's cache has. `position` is 0 for a run of the tree.
cdef struct Side:
    int64_t key
    int64_t idle_since
    int32_t position
    int32_t hidden


# What is known of a request when it comes. Sessions, agents and kinds are the driver's own small numbers.
cdef struct Arrival:
    int32_t session
    int32_t agent
    int32_t kind
    int32_t row        # of the user's own columns
    int32_t blocks
    uint32_t input_tokens
    double hint        # NaN for none


# What is known of it only when it goes.
cdef struct Outcome:
    uint32_t output_tokens
    int32_t tool
    int8_t stop
    int8_t preempted


# A request as a policy sees it. Its session, agent and kind are renumbered in the order in which this cache met them.
cdef struct Request:
    Arrival arrival
    Outcome outcome
    int32_t turn
    int32_t previous
    int32_t kept
    int32_t finished
    int64_t arrived_at
    int64_t ended_at


cdef struct Pin:
    int32_t run
    int32_t hit
    int32_t expired    # of the blocks that it missed, those that last left by expiry


# A request's room, where no plan has settled it.
cdef struct Holding:
    Chain chain        # on the index's own lanes
    int32_t blocks     # pinned: a prefix of its chain, and then its own
    int32_t slots      # those, and the part-filled block
    int32_t expected   # what the policy was told that it would keep
    int32_t own_run    # 0 until it has blocks past its chain


cdef struct DepartureRecord:
    int64_t time
    double priority
    int32_t request    # the arrival that was being served
    int32_t last_user
    int32_t start
    int32_t stop
    int32_t leaves
    int32_t rank       # its place among those leaves in LRU order, from 1; 0 unless watched
    int32_t queue
    int32_t departure
