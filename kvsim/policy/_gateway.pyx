"""Answers a policy's questions about the cache, and defines the descriptors that `views.py` builds its classes from.

Every question and answer is a number, so that Python and compiled policies can share this code.
"""

cimport cython
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, isnan
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport MAX_QUEUES, Cache
from kvsim.cache._records cimport Details, Node, Request

from zlib import crc32

from kvsim.specs import unknown_name_message

# NaN tells compiled code that a question was refused, so another number must stand for None.
cdef double NOTHING = -DBL_MAX
NO_VALUE = NOTHING


cdef extern from "Python.h":
    object PyMethod_New(object function, object instance)


class ContractError(Exception):
    """The policy asked for, or answered with, something that the contract forbids."""


def column_key(str name):
    """Return the number that stands for a column's name in a question: the checksum of the name."""
    return crc32(name.encode(errors="replace"))


def no_such_column(name, columns):
    """Return the error message for a column that the trace does not have."""
    if not columns:
        return f"the trace has no column {name!r}, nor any other column of your own"
    return unknown_name_message("column", str(name), columns)


cdef int32_t checked_queue(double number) except -1:
    """Return the number as a queue's index, or raise ContractError if no queue has it."""
    if not 0 <= number < <int>MAX_QUEUES or number != <int32_t>number:
        raise ContractError(f"a queue is a whole number from 0 to {MAX_QUEUES - 1}, not {number:g}")
    return <int32_t>number


cdef class Needs:
    cdef int64_t waiting(self) noexcept:
        """Return how many requests wait."""
        return 0

    cdef int64_t last_wait_us(self) noexcept:
        """Return how long the request that started last had waited."""
        return 0

    cdef double requests_ahead(self, int32_t node) noexcept:
        """Return how many requests wait ahead of the first that needs this node, or infinity if none needs it."""
        return INFINITY

    cdef int32_t blocks(self, int32_t node) noexcept:
        """Return how many of the node's blocks some waiting request needs."""
        return 0


@cython.final
cdef class Gateway:
    """A policy's access to one cache. `columns` has the user's own columns of the trace, by name."""

    def __init__(self, Cache cache, double block_size, double attention_length, dict columns):
        cdef const double[::1] values
        self.cache = cache
        self.block_size = block_size
        self.attention_length = attention_length
        self.columns = columns
        self.needs = Needs()
        for name, values in columns.items():
            self.column_keys.push_back(column_key(name))
            self.column_values.push_back(&values[0])

    cdef double ask(self, int question, int64_t target, double a, double b) except? -1:
        """Answer a question about `target`, a node or a request. `a` and `b` are its arguments, if it has any."""
        if question >= INDEX:
            return self.about_request(question, target, a)
        if question >= LAST_REQUEST:
            return self.about_last_request(question, target)
        if question >= ID:
            return self.about_node(question, target, a, b)
        if question >= COUNT:
            return self.about_queue(question, a)
        return self.about_cache(question, a)

    cdef inline double about_cache(self, int question, double a) except? -1:
        """Answer a question about the whole cache. FIND_LEAF and FIND_REQUEST check `a`, and return it."""
        if question == NOW:
            return self.cache.now / 1e6
        elif question == CAPACITY:
            return self.cache.capacity if self.cache.capacity < 2 ** 62 else INFINITY
        elif question == USED:
            return self.cache.used
        elif question == BLOCK_SIZE:
            return self.block_size
        elif question == CHECKPOINT_BLOCKS:
            return self.cache.hybrid_blocks.width if self.cache.hybrid_info else 0
        elif question == TIER:
            return self.tier
        elif question == LEAVES:
            return self.cache.num_leaves
        elif question == WAITING:
            return self.needs.waiting()
        elif question == LAST_WAIT:
            return self.needs.last_wait_us() / 1e6
        elif question == RANDOM:
            return self.cache.random()
        elif question == NTH_LEAF:
            return self.nth_leaf(a)
        elif question == FIND_LEAF and not 0 <= a < self.cache.num_nodes:
            raise ContractError(f"no node has the id {a:g}")
        elif question == FIND_REQUEST and not 0 <= a < self.cache.num_requests:
            raise ContractError(f"request {a:g} has not arrived")
        return a

    cdef inline double nth_leaf(self, double number) except? -1:
        """Return the evictable leaf with this number, counting from 0 through the queues."""
        cdef size_t queue = 0
        if not 0 <= number < self.cache.num_leaves:
            raise ContractError(f"there are {self.cache.num_leaves} evictable leaves, so none is number {number:g}")
        while number >= self.cache.queues[queue].size():
            number -= self.cache.queues[queue].size()
            queue += 1
        return self.cache.queues[queue][<size_t>number].node

    cdef inline double about_queue(self, int question, double number) except? -1:
        """Answer a question about the queue with this number."""
        cdef int32_t queue = checked_queue(number)
        cdef size_t count = self.cache.queues[queue].size() if self.cache.ranked else 0
        if question == COUNT:
            return count
        if not count:
            raise ContractError(f"queue {queue} is empty: check cache.count({queue}) first")
        if question == LAST:
            return self.cache.last_in(queue)
        if question == SAMPLE:
            return self.cache.queues[queue][<size_t>(self.cache.random() * count)].node
        return self.cache.queues[queue][0].node

    cdef inline double about_node(self, int question, int32_t node, double a, double b) except? -1:
        """Answer a question about a node."""
        cdef Node* record = &self.cache.nodes[node]
        cdef Details* details = &self.cache.details[node]
        cdef int32_t hybrid_position = self.cache.hybrid_position(node)
        cdef int32_t depth = hybrid_position if hybrid_position else record.cached_end
        if question == ID:
            return node
        elif question == PARENT:
            return record.parent
        elif question == START:
            return depth - 1 if hybrid_position else depth - self.cache.leaf_size(node)
        elif question == DEPTH:
            return depth
        elif question == SIZE:
            return self.cache.leaf_size(node)
        elif question == COST:
            # The mean cost of a token in the deepest block, where the token at position p costs 1 + p / L.
            return 1 + (depth * self.block_size - (self.block_size + 1) / 2) / self.attention_length
        elif question == EVICTABLE:
            return details.queue >= 0
        elif question == HITS:
            return max(details.uses - details.uses_before_admission - 1, 0)
        elif question == USES:
            return details.uses
        elif question == ADMITTED:
            return details.admitted_by
        elif question == RECENCY:
            return record.recency
        elif question == IN_QUEUE:
            return details.queue
        elif question == IS_CHECKPOINT:
            return hybrid_position > 0
        elif question == TAG:
            return details.tag
        elif question == VALUE:
            return details.value
        elif question == STAMP:
            return details.stamp
        elif question == NEEDED_AFTER:
            return self.needs.requests_ahead(node)
        elif question == NEEDED_BLOCKS:
            return self.needs.blocks(node)
        elif question == NEXT_USE or question == NEXT_USE_TIME:
            return self.about_next_use(question, node)
        return self.change_node(question, node, a, b)

    cdef inline double about_next_use(self, int question, int32_t node) except? -1:
        """Return which request next uses the node, or when, in seconds. Return infinity if none does."""
        cdef int32_t user = -1
        cdef int64_t use
        if not self.cache.offline:
            raise ContractError("only a policy with `offline = True` may read the next use")
        if self.cache.nodes[node].cached_end == self.cache.nodes[node].start:
            raise ContractError(f"node {node} is not in the cache, so it has no next use")
        if self.cache.hybrid_position(node):
            user = self.cache.hybrid_blocks.next_use(node)
        else:
            use = self.cache.next_use_index(node)
            if use < self.cache.future_offsets[self.cache.details[node].newest_user + 1]:
                user = self.cache.future_request[use]
        if user < 0:
            return INFINITY
        return user if question == NEXT_USE else self.cache.future_arrival[user] / 1e6

    cdef inline double change_node(self, int question, int32_t node, double a, double b) except? -1:
        """Set one of the node's notes to `a`, or place the node in queue `a` with priority `b`."""
        cdef Details* details = &self.cache.details[node]
        if isnan(a) or isnan(b):
            raise ContractError("NaN cannot be stored or ranked")
        if question == SET_TAG:
            if not -2.0 ** 53 <= a <= 2.0 ** 53 or a != <int64_t>a:
                raise ContractError(f"a tag is a whole number of at most 53 bits, not {a:g}")
            details.tag = <int64_t>a
        elif question == SET_VALUE:
            details.value = a
        elif question == SET_STAMP:
            details.stamp = a
        elif details.queue < 0:
            raise ContractError(f"node {node} is not an evictable leaf, so it cannot be placed in a queue")
        else:
            self.cache.place(node, checked_queue(a), b)
        return 0

    cdef inline double about_last_request(self, int question, int32_t node) except? -1:
        """Answer a question about the last request that released a node."""
        if not self.cache.nodes[node].recency:
            raise ContractError(f"node {node} has no finished request on record yet")
        cdef int32_t request = self.cache.request_by_recency[self.cache.nodes[node].recency]
        cdef Request* record = &self.cache.requests[request]
        cdef int64_t since = record.ended_at
        if self.cache.hybrid_position(node):
            since = self.cache.hybrid_info[node].idle_since
        if question == LAST_USED:
            return since / 1e6
        elif question == IDLE:
            return (self.cache.now - since) / 1e6
        elif question == LAST_SESSION:
            return record.arrival.session
        elif question == LAST_AGENT:
            return record.arrival.agent
        elif question == LAST_TURN:
            return record.turn
        elif question == LAST_STOP:
            return record.outcome.stop
        return request

    cdef inline double about_request(self, int question, int32_t request, double a) except? -1:
        """Answer a question about a request. Only an offline policy may ask how a running one will end."""
        if question == INDEX:
            return request
        if request < self.cache.first_request:
            raise ContractError(f"request {request} is past the horizon: the server's cache has forgotten it")
        cdef Request* record = &self.cache.requests[request]
        if question == ARRIVAL:
            return record.arrived_at / 1e6
        elif question == SESSION:
            return record.arrival.session
        elif question == AGENT:
            return record.arrival.agent
        elif question == TURN:
            return record.turn
        elif question == PREVIOUS:
            if record.previous < 0:
                raise ContractError("an agent's first request has no previous one: check request.turn first")
            return record.previous
        elif question == KIND:
            return record.arrival.kind
        elif question == INPUT_TOKENS:
            return record.arrival.input_tokens
        elif question == BLOCKS:
            return record.arrival.blocks
        elif question == KEPT_BLOCKS:
            return record.kept
        elif question == HIT_BLOCKS:
            return self.cache.pins[request].hit
        elif question == NODE:
            return self.cache.pins[request].node
        elif question == HINT:
            # A hint is about the time after the answer, which a preempted request has not reached.
            if isnan(record.arrival.hint) or (record.finished and record.outcome.preempted):
                return NOTHING
            return record.arrival.hint
        elif question == COLUMN:
            return self.column_value(record.arrival.row, a)
        elif question == FINISHED:
            return record.finished
        if not record.finished and not self.cache.offline:
            raise ContractError(
                f"request {request} is in flight: its {Question(question).name.lower()} is hidden until its release")
        if question == END:
            return record.ended_at / 1e6
        elif question == DURATION:
            return (record.ended_at - record.arrived_at) / 1e6
        elif question == OUTPUT_TOKENS:
            return record.outcome.output_tokens
        return record.outcome.stop if question == STOP else record.outcome.tool

    cdef inline double column_value(self, int32_t row, double key) except? -1:
        """Return a row's value in the user's column with this key, or NOTHING if the cell is empty."""
        cdef size_t column
        cdef double value
        for column in range(self.column_keys.size()):
            if self.column_keys[column] == key:
                value = self.column_values[column][row]
                return NOTHING if isnan(value) else value
        raise ContractError("the trace has no such column")


# A view is made for nearly every hook call, and is cheaper without the cycle collector. The one cycle that views are
# part of, from a cache through its policy and back, is broken by `Cache.forget_hooks`.
@cython.no_gc
cdef class View:
    """A live view of the cache, of a node or of a request."""

    def __init__(self):
        raise TypeError("a view cannot be created: a policy gets its views from the cache")

    def __eq__(self, other):
        return type(other) is type(self) and (<View>other).target == self.target

    def __hash__(self):
        return self.target


cdef View make_view(type view_class, Gateway gateway, int64_t target):
    """Return a view of this class that shows node or request number `target`."""
    cdef View view = <View>view_class.__new__(view_class)
    view.gateway = gateway
    view.target = target
    return view


def cache_view(type view_class, Gateway gateway):
    """Return a view of the whole cache."""
    return make_view(view_class, gateway, 0)


cdef class OptionalFloat:
    """The result type of a question whose answer is a float or None."""


cdef object answer(View view, int question, type result_type, double a, double b):
    """Ask a question about what the view shows, and return the answer as a Python object of `result_type`."""
    cdef double number = view.gateway.ask(question, view.target, a, b)
    if result_type is int:
        return <int64_t>number
    if result_type is float:
        return number
    if result_type is OptionalFloat:
        return None if number == NOTHING else number
    if result_type is bool:
        return number != 0
    return make_view(result_type, view.gateway, <int64_t>number)


@cython.final
cdef class ViewAttribute:
    """An attribute of a view: reading it asks `question`, and assigning to it asks `setter`.

    `result_type` is int, float, bool, OptionalFloat, or the class of another view.
    """

    cdef readonly int question, setter
    cdef readonly type result_type

    def __init__(self, int question, type result_type, int setter=-1):
        self.question = question
        self.result_type = result_type
        self.setter = setter

    def __get__(self, view, owner):
        return self if view is None else answer(view, self.question, self.result_type, 0, 0)

    def __set__(self, View view, double value):
        if self.setter < 0:
            raise AttributeError("a policy can write only to a leaf's tag, value and stamp")
        view.gateway.ask(self.setter, view.target, value, 0)


@cython.final
cdef class ViewMethod:
    """A method of a view: calling it with `arity` numbers asks `question`."""

    cdef readonly int question, arity
    cdef readonly type result_type

    def __init__(self, int question, type result_type, int arity=1):
        self.question = question
        self.result_type = result_type
        self.arity = arity

    def __get__(self, view, owner):
        return self if view is None else PyMethod_New(self, view)

    def __call__(self, View view not None, *numbers):
        if len(numbers) != self.arity:
            raise TypeError(f"this method takes {self.arity} arguments, not {len(numbers)}")
        if self.question == COLUMN:
            if numbers[0] not in view.gateway.columns:
                raise ContractError(no_such_column(numbers[0], view.gateway.columns))
            numbers = (column_key(numbers[0]),)
        cdef double a = numbers[0] if self.arity > 0 else 0
        cdef double b = numbers[1] if self.arity > 1 else 0
        return answer(view, self.question, self.result_type, a, b)
