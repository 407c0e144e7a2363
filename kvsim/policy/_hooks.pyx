"""Calls a policy's hooks, in Python or compiled, and checks every answer before the cache acts on it."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from libc.math cimport NAN, isnan
from libc.stdint cimport int32_t, int64_t, uintptr_t

from kvsim.cache._cache cimport Hook, Hooks
from kvsim.cache._records cimport Node
from kvsim.policy._gateway cimport Gateway, View, checked_queue, make_view

from kvsim.policy._gateway import ContractError


cdef extern from "Python.h":
    # It takes a pointer, since Cython adds a reference of its own to an object that it passes.
    Py_ssize_t Py_REFCNT(PyObject* object)

cdef enum:
    # Compiled code never checks for Ctrl-C, so it is checked once in this many of its questions.
    QUESTIONS_PER_SIGNAL_CHECK = 1 << 20


cdef class PolicyHooks(Hooks):
    """The checks that Python and compiled policies share."""

    cdef public Gateway gateway
    cdef readonly int running  # The hook that has been called and has not given a valid answer, or -1

    def __cinit__(self):
        self.running = -1

    cdef double checked(self, Hook hook, double answer) except? -1:
        """Return the hook's answer, or raise ContractError if the cache cannot act on it."""
        if isnan(answer):
            raise ContractError("it returned NaN")
        if hook == Hook.QUEUE:
            checked_queue(answer)
        elif hook == Hook.LIFETIME and answer < 0:
            raise ContractError(f"a lifetime cannot be negative, but it returned {answer:g}")
        elif hook == Hook.CHOOSE and self.gateway.cache.details[<int32_t>answer].queue < 0:
            raise ContractError(f"it chose node {<int32_t>answer}, which {self.why_not_evictable(<int32_t>answer)}")
        self.running = -1
        return answer

    cdef str why_not_evictable(self, int32_t node):
        """Return the end of a sentence that says why the node cannot be evicted."""
        cdef Node* record = &self.gateway.cache.nodes[node]
        if record.cached_end == record.start:
            return "is not in the cache"
        if record.pins:
            return "is pinned by a request in flight"
        return "has cached blocks below it"


@cython.final
cdef class PythonHooks(PolicyHooks):
    """Calls a policy in the interpreter. `methods` has its bound method for each Hook, in order."""

    cdef list methods
    cdef type leaf_class, request_class
    cdef View last_leaf

    def __init__(self, int overridden, list methods, type leaf_class, type request_class):
        self.overridden = overridden
        self.methods = methods
        self.leaf_class = leaf_class
        self.request_class = request_class

    cdef inline View leaf(self, int32_t node):
        """Return a view of the node.

        Making a view takes about as long as a short hook, so the last one serves again unless the policy has kept it.
        """
        if self.last_leaf is not None and Py_REFCNT(<PyObject*>self.last_leaf) == 1:
            self.last_leaf.target = node
        else:
            self.last_leaf = make_view(self.leaf_class, self.gateway, node)
        return self.last_leaf

    cdef inline View request(self, int32_t request):
        """Return a view of the request."""
        return make_view(self.request_class, self.gateway, request)

    cdef double call(self, Hook hook, int32_t a, int32_t b, int32_t c, int32_t d) except? -1:
        """Call the hook with views in place of node and request numbers, and return its answer as a number."""
        method = self.methods[<int>hook]
        self.running = hook
        if hook == Hook.PRIORITY or hook == Hook.QUEUE:
            return self.checked(hook, as_number(method(self.leaf(a))))
        if hook == Hook.LIFETIME:
            return self.checked(hook, as_number(method(self.request(a))))
        if hook == Hook.KEEP_EVICTING:
            return self.checked(hook, 1 if method() else 0)
        if hook == Hook.CHOOSE:
            chosen = method()
            if type(chosen) is not self.leaf_class or (<View>chosen).gateway is not self.gateway:
                raise ContractError(f"it must return a leaf of this cache, not {chosen!r:.60}")
            return self.checked(hook, (<View>chosen).target)

        # The other hooks only inform the policy, and what they return is ignored.
        if hook == Hook.ON_EVICT or hook == Hook.ON_RESIZE:
            method(self.leaf(a), b)
        elif hook == Hook.ON_REUSE:
            method(self.request(a), self.request(b), c, d)
        else:
            method(self.request(a))
        self.running = -1
        return 0


cdef inline double as_number(object answer) except? -1:
    """Return a hook's answer as a float, or raise ContractError if it is not a number."""
    if type(answer) is float:
        return answer
    try:
        return answer
    except (TypeError, OverflowError):
        raise ContractError(f"it must return one number, not {answer!r:.60}") from None


# Compiled code's way back into the cache. `numba_views.py` relies on `ask` being the first field.
#
# An exception cannot travel through compiled code. When a question raises one, it stays set and `ask` returns NaN.
# The compiled code then returns at once, and Cython raises the exception after the call to the entry point.
cdef struct Bridge:
    double (*ask)(Bridge*, int64_t, int64_t, double, double) except? NAN
    void* hooks

# A compiled policy: (bridge, address of its state, hook, the hook's four arguments) -> its answer.
ctypedef double (*EntryPoint)(Bridge*, int64_t, int64_t, int64_t, int64_t, int64_t, int64_t) except *


@cython.final
cdef class NativeHooks(PolicyHooks):
    """Calls a compiled policy. `entry` and `state` are addresses, and `owner` keeps what they point to alive."""

    cdef Bridge bridge
    cdef EntryPoint entry
    cdef int64_t state
    cdef object owner
    cdef unsigned int num_questions

    def __init__(self, int overridden, uintptr_t entry, uintptr_t state, owner):
        self.overridden = overridden
        self.entry = <EntryPoint>entry
        self.state = state
        self.owner = owner
        self.bridge.ask = answer_compiled_code
        self.bridge.hooks = <void*>self

    cdef double call(self, Hook hook, int32_t a, int32_t b, int32_t c, int32_t d) except? -1:
        """Call the compiled hook, and return its answer."""
        self.running = hook
        return self.checked(hook, self.entry(&self.bridge, self.state, hook, a, b, c, d))


cdef double answer_compiled_code(Bridge* bridge, int64_t question, int64_t target, double a, double b) except? NAN:
    """Pass a question from compiled code to the gateway, and return the answer."""
    (<NativeHooks>bridge.hooks).num_questions += 1
    if (<NativeHooks>bridge.hooks).num_questions % QUESTIONS_PER_SIGNAL_CHECK == 0:
        PyErr_CheckSignals()
    return (<NativeHooks>bridge.hooks).gateway.ask(question, target, a, b)
