# Everything that a policy can learn or do goes through `Gateway.ask`, in Python and compiled alike.
# That one function is where the future is hidden, and where a policy's arguments are checked.

cimport cython
from libc.stdint cimport int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache


# What a policy can ask. `views.py` gives each its public name. `Gateway.ask` relies on the order of the groups.
cpdef enum Question:
    # about the cache
    NOW, CAPACITY, USED, BLOCK_SIZE, CHECKPOINT_BLOCKS, TIER, LEAVES, WAITING, LAST_WAIT
    RANDOM, NTH_LEAF, FIND_LEAF, FIND_REQUEST
    # about a queue
    COUNT, FIRST, LAST, SAMPLE
    # about a node
    ID, PARENT, START, DEPTH, SIZE, COST, EVICTABLE, HITS, USES, ADMITTED, RECENCY, IN_QUEUE, IS_CHECKPOINT
    TAG, VALUE, STAMP, SET_TAG, SET_VALUE, SET_STAMP, PLACE, NEXT_USE, NEXT_USE_TIME
    NEEDED_AFTER, NEEDED_BLOCKS
    # about a node's last finished request
    LAST_REQUEST, LAST_USED, IDLE, LAST_SESSION, LAST_AGENT, LAST_TURN, LAST_STOP
    # about a request
    INDEX, ARRIVAL, SESSION, AGENT, TURN, PREVIOUS, KIND, INPUT_TOKENS, BLOCKS, KEPT_BLOCKS, HIT_BLOCKS
    NODE, HINT, COLUMN, FINISHED
    # about a finished request
    END, DURATION, OUTPUT_TOKENS, STOP, TOOL


# What the requests that wait in an engine need from the cache. This base class is for a replay, where none waits.
cdef class Needs:
    cdef int64_t waiting(self) noexcept
    cdef int64_t last_wait_us(self) noexcept
    cdef double requests_ahead(self, int32_t node) noexcept
    cdef int32_t blocks(self, int32_t node) noexcept


@cython.final
cdef class Gateway:
    cdef Cache cache
    cdef public Needs needs
    cdef public int tier             # A `kvsim.CacheTier`
    cdef double block_size, attention_length
    cdef dict columns                # The user's own columns of the trace, by name
    cdef vector[double] column_keys  # The `column_key` of each
    cdef vector[const double*] column_values

    cdef double ask(self, int question, int64_t target, double a, double b) except? -1
    cdef double about_cache(self, int question, double a) except? -1
    cdef double nth_leaf(self, double number) except? -1
    cdef double about_queue(self, int question, double number) except? -1
    cdef double about_node(self, int question, int32_t node, double a, double b) except? -1
    cdef double about_next_use(self, int question, int32_t node) except? -1
    cdef double change_node(self, int question, int32_t node, double a, double b) except? -1
    cdef double about_last_request(self, int question, int32_t node) except? -1
    cdef double about_request(self, int question, int32_t request, double a) except? -1
    cdef double column_value(self, int32_t row, double key) except? -1


cdef class View:
    cdef Gateway gateway
    cdef int64_t target  # The number of the node or request that it shows


cdef int32_t checked_queue(double number) except -1
cdef View make_view(type view_class, Gateway gateway, int64_t target)
