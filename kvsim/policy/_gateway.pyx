"""A policy's one way into the cache. `views.py` gives the questions their public names."""

cimport cython
from libc.float cimport DBL_MAX
from libc.math cimport INFINITY, isnan
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport MAX_QUEUES, Cache
from kvsim.cache._records cimport Details, Request, Run

from zlib import crc32

from kvsim.specs import unknown

# NaN tells compiled code that a question was refused, so another number must stand for None.
cdef double NOTHING = -DBL_MAX
NO_VALUE = NOTHING


cdef extern from "Python.h":
    object PyMethod_New(object function, object instance)


class ContractError(Exception):
    """The policy asked for, or answered with, something that the contract forbids."""


def column_key(str name):
    """Questions carry numbers only, so a column is asked for by the checksum of its name."""
    return crc32(name.encode(errors="replace"))


def no_such_column(name, columns):
    return unknown("column", str(name), columns) if columns else f"the trace has no column {name!r}, nor any of yours"


cdef int32_t checked_queue(double number) except -1:
    if not 0 <= number < <int>MAX_QUEUES or number != <int32_t>number:
        raise ContractError(f"a queue is a whole number from 0 to {MAX_QUEUES - 1}, not {number:g}")
    return <int32_t>number


cdef class Needs:
    cdef int64_t waiting(self) noexcept:
        return 0

    cdef double requests_ahead(self, int32_t run) noexcept:
        return INFINITY

    cdef int32_t blocks(self, int32_t run) noexcept:
        return 0


@cython.final
cdef class Gateway:
    def __init__(self, Cache cache, double block_size, double attention_length, dict columns):
        """`columns` are the user's own. A request's record has its row of them."""
        cdef const double[::1] values
        self.cache, self.block_size, self.attention_length, self.columns = cache, block_size, attention_length, columns
        self.needs = Needs()
        for name, values in columns.items():
            self.column_keys.push_back(column_key(name))
            self.column_values.push_back(&values[0])

    cdef double ask(self, int what, int64_t target, double a, double b) except? -1:
        if what >= INDEX:
            return self.about_request(what, target, a)
        if what >= LAST_REQUEST:
            return self.about_last_request(what, target)
        if what >= ID:
            return self.about_run(what, target, a, b)
        return self.about_queue(what, a) if what >= COUNT else self.about_cache(what, a)

    cdef inline double about_cache(self, int what, double a) except? -1:
        cdef size_t queue = 0
        if what == NOW:
            return self.cache.now / 1e6
        elif what == CAPACITY:
            return self.cache.capacity if self.cache.capacity < 2 ** 62 else INFINITY
        elif what == USED:
            return self.cache.used
        elif what == BLOCK_SIZE:
            return self.block_size
        elif what == CHECKPOINT_BLOCKS:
            return self.cache.side_blocks.width if self.cache.sides else 0
        elif what == LEAVES:
            return self.cache.leaves
        elif what == WAITING:
            return self.needs.waiting()
        elif what == RANDOM:
            return self.cache.random()
        elif what == NTH_LEAF:
            if not 0 <= a < self.cache.leaves:
                raise ContractError(f"there are {self.cache.leaves} evictable leaves, so none is number {a:g}")
            while a >= self.cache.queues[queue].size():
                a -= self.cache.queues[queue].size()
                queue += 1
            return self.cache.queues[queue][<size_t>a].run
        elif what == FIND_LEAF and not 0 <= a < self.cache.run_count:
            raise ContractError(f"no run has the id {a:g}")
        elif what == FIND_REQUEST and not 0 <= a < self.cache.arrived:
            raise ContractError(f"request {a:g} has not arrived")
        return a

    cdef inline double about_queue(self, int what, double number) except? -1:
        cdef int32_t queue = checked_queue(number)
        cdef size_t count = self.cache.queues[queue].size() if self.cache.ranked else 0
        if what == COUNT:
            return count
        if not count:
            raise ContractError(f"queue {queue} is empty: check cache.count({queue}) first")
        if what == LAST:
            return self.cache.last_in(queue)
        return self.cache.queues[queue][<size_t>(self.cache.random() * count) if what == SAMPLE else 0].run

    cdef inline double about_run(self, int what, int32_t run, double a, double b) except? -1:
        cdef Run* it = &self.cache.runs[run]
        cdef Details* details = &self.cache.details[run]
        cdef int64_t stretch
        cdef int32_t position = self.cache.position(run), user
        if what == ID:
            return run
        elif what == PARENT:
            return it.parent
        elif what == START:
            return position - 1 if position else it.top - self.cache.leaf_size(run)
        elif what == DEPTH:
            return position or it.top
        elif what == SIZE:
            return self.cache.leaf_size(run)
        elif what == COST:
            return 1 + ((position or it.top) * self.block_size - (self.block_size + 1) / 2) / self.attention_length
        elif what == EVICTABLE:
            return details.queue >= 0
        elif what == HITS:
            return max(details.uses - details.uses_before_admission - 1, 0)
        elif what == USES:
            return details.uses
        elif what == ADMITTED:
            return details.admitted_by
        elif what == RECENCY:
            return it.recency
        elif what == IN_QUEUE:
            return details.queue
        elif what == IS_CHECKPOINT:
            return position > 0
        elif what == TAG:
            return details.tag
        elif what == VALUE:
            return details.value
        elif what == STAMP:
            return details.stamp
        elif what == NEEDED_AFTER:
            return self.needs.requests_ahead(run)
        elif what == NEEDED_BLOCKS:
            return self.needs.blocks(run)
        elif what == NEXT_USE or what == NEXT_USE_TIME:
            if not self.cache.offline:
                raise ContractError("only a policy with `offline = True` may read the next use")
            if it.top == it.start:
                raise ContractError(f"run {run} is not in the cache, so it has no next use")
            if position:
                user = self.cache.side_blocks.next_use(run)
            else:
                stretch = self.cache.next_stretch(run)
                user = -1
                if stretch < self.cache.future_offsets[details.newest_user + 1]:
                    user = self.cache.future_request[stretch]
            return INFINITY if user < 0 else user if what == NEXT_USE else self.cache.future_arrival[user] / 1e6
        elif isnan(a) or isnan(b):
            raise ContractError("NaN cannot be stored or ranked")
        elif what == SET_TAG:
            if not -2.0 ** 53 <= a <= 2.0 ** 53 or a != <int64_t>a:
                raise ContractError(f"a tag is a whole number of at most 53 bits, not {a:g}")
            details.tag = <int64_t>a
        elif what == SET_VALUE:
            details.value = a
        elif what == SET_STAMP:
            details.stamp = a
        elif details.queue < 0:
            raise ContractError(f"run {run} is not an evictable leaf, so it cannot be placed in a queue")
        else:
            self.cache.place(run, checked_queue(a), b)
        return 0

    cdef inline double about_last_request(self, int what, int32_t run) except? -1:
        if not self.cache.runs[run].recency:
            raise ContractError(f"run {run} has no finished request on record yet")
        cdef int32_t request = self.cache.released[self.cache.runs[run].recency]
        cdef Request* it = &self.cache.requests[request]
        cdef int64_t since = self.cache.sides[run].idle_since if self.cache.position(run) else it.ended_at
        if what == LAST_USED:
            return since / 1e6
        elif what == IDLE:
            return (self.cache.now - since) / 1e6
        elif what == LAST_SESSION:
            return it.arrival.session
        elif what == LAST_AGENT:
            return it.arrival.agent
        elif what == LAST_TURN:
            return it.turn
        elif what == LAST_STOP:
            return it.outcome.stop
        return request

    cdef inline double about_request(self, int what, int32_t request, double a) except? -1:
        cdef Request* it = &self.cache.requests[request]
        cdef size_t column
        if what == INDEX:
            return request
        elif what == ARRIVAL:
            return it.arrived_at / 1e6
        elif what == SESSION:
            return it.arrival.session
        elif what == AGENT:
            return it.arrival.agent
        elif what == TURN:
            return it.turn
        elif what == PREVIOUS:
            if it.previous < 0:
                raise ContractError("an agent's first request has no previous one: check request.turn first")
            return it.previous
        elif what == KIND:
            return it.arrival.kind
        elif what == INPUT_TOKENS:
            return it.arrival.input_tokens
        elif what == BLOCKS:
            return it.arrival.blocks
        elif what == KEPT_BLOCKS:
            return it.kept
        elif what == HIT_BLOCKS:
            return self.cache.pins[request].hit
        elif what == RUN:
            return self.cache.pins[request].run
        elif what == HINT:
            # A hint is about the time after the answer, which a preempted request has not reached.
            return NOTHING if isnan(it.arrival.hint) or (it.finished and it.outcome.preempted) else it.arrival.hint
        elif what == COLUMN:
            for column in range(self.column_keys.size()):
                if self.column_keys[column] == a:
                    a = self.column_values[column][it.arrival.row]
                    return NOTHING if isnan(a) else a
            raise ContractError("the trace has no such column")
        elif what == FINISHED:
            return it.finished
        if not it.finished and not self.cache.offline:
            raise ContractError(
                f"request {request} is in flight: its {Question(what).name.lower()} is hidden until its release")
        if what == END:
            return it.ended_at / 1e6
        elif what == DURATION:
            return (it.ended_at - it.arrived_at) / 1e6
        elif what == OUTPUT_TOKENS:
            return it.outcome.output_tokens
        return it.outcome.stop if what == STOP else it.outcome.tool


cdef class View:
    """A live view of the cache, of a run or of a request."""

    def __init__(self):
        raise TypeError("views come from the engine")

    def __eq__(self, other):
        return type(other) is type(self) and (<View>other).target == self.target

    def __hash__(self):
        return self.target


cdef View make_view(type kind, Gateway gateway, int64_t target):
    cdef View view = kind.__new__(kind)
    view.gateway, view.target = gateway, target
    return view


def cache_view(type kind, Gateway gateway):
    return make_view(kind, gateway, 0)


cdef class OptionalFloat:
    """The kind of an answer that is a float or None."""


cdef object answer(View view, int what, type kind, double a, double b):
    cdef double number = view.gateway.ask(what, view.target, a, b)
    if kind is int:
        return <int64_t>number
    if kind is float:
        return number
    if kind is OptionalFloat:
        return None if number == NOTHING else number
    return number != 0 if kind is bool else make_view(kind, view.gateway, <int64_t>number)


@cython.final
cdef class ViewAttribute:
    """An attribute of a view. `kind` is int, float, bool, OptionalFloat, or the class of another view."""

    cdef readonly int what, setter
    cdef readonly type kind

    def __init__(self, int what, type kind, int setter=-1):
        self.what, self.kind, self.setter = what, kind, setter

    def __get__(self, view, owner):
        return self if view is None else answer(view, self.what, self.kind, 0, 0)

    def __set__(self, View view, double value):
        if self.setter < 0:
            raise AttributeError("a policy can write only to a leaf's tag, value and stamp")
        view.gateway.ask(self.setter, view.target, value, 0)


@cython.final
cdef class ViewMethod:
    """A method of a view, which takes `arity` numbers."""

    cdef readonly int what, arity
    cdef readonly type kind

    def __init__(self, int what, type kind, int arity=1):
        self.what, self.kind, self.arity = what, kind, arity

    def __get__(self, view, owner):
        return self if view is None else PyMethod_New(self, view)

    def __call__(self, View view not None, *numbers):
        if len(numbers) != self.arity:
            raise TypeError(f"this method takes {self.arity} arguments, not {len(numbers)}")
        if self.what == COLUMN:
            if numbers[0] not in view.gateway.columns:
                raise ContractError(no_such_column(numbers[0], view.gateway.columns))
            numbers = (column_key(numbers[0]),)
        return answer(view, self.what, self.kind, numbers[0] if self.arity > 0 else 0,
                      numbers[1] if self.arity > 1 else 0)
