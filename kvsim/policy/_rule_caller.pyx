"""Calls the hooks of a router or an admission rule, and checks what they return."""

cimport cython
from libc.math cimport ceil, isnan
from libc.stdint cimport INT64_MAX, int32_t, int64_t

import sys
from numbers import Real

from kvsim.policy._gateway import ContractError

# A rule that refuses this many times in a row while the engine is idle would probably refuse for ever.
cdef int MAX_IDLE_REFUSALS = 100_000
# A time that is further off than this means "never", and might overflow in microseconds.
cdef double MAX_WAIT_SECONDS = 1e9


cdef class RuleCaller:
    """Calls one instance of a rule. `hooks` names the hooks to call, and any other is skipped."""

    def __init__(self, rule, hooks):
        self.rule = rule
        # Interned names are found by identity, which makes each call's look-up quicker.
        self.hooks = {sys.intern(hook): getattr(rule, hook) for hook in hooks}

    cdef object call(self, str hook, int32_t request_id, object first_argument, object second_argument):
        """Call a hook and return its answer, or None if the rule lacks it. If it raises, `running` still names it."""
        method = self.hooks.get(hook)
        if method is None:
            return None
        self.running = hook
        self.request = request_id
        self.num_calls += 1
        answer = method(first_argument, second_argument)
        self.running = None
        return answer

    cdef int reject_answer(self, str hook, str reason) except -1:
        """Raise a `ContractError` for what `hook` has just returned, leaving `running` to name the hook."""
        self.running = hook
        raise ContractError(reason)

    cdef int64_t retry_time(self, str hook, object answer, int64_t now, bint engine_is_idle, str expected) except -1:
        """Check an answer that chose no request. Return when to ask again, or INT64_MAX if it named no time.

        `expected` describes the answer that would have chosen one, for the error message.
        """
        cdef int64_t retry_at = INT64_MAX
        cdef double seconds
        if answer is not None:
            if not (type(answer) is float or is_number(answer, Real)) or isnan(answer):
                self.reject_answer(
                    hook, f"it must return {expected}, a time to be asked again, or None; not {answer!r:.60}")
            seconds = answer
            if seconds < now / 1e6 + MAX_WAIT_SECONDS:
                retry_at = max(<int64_t>ceil(max(seconds, 0) * 1e6), now + 1)
        if engine_is_idle:
            self.num_idle_refusals += 1
            if retry_at == INT64_MAX:
                self.reject_answer(hook, "it admitted nobody to an idle engine, and named no time to be asked again")
            if self.num_idle_refusals > MAX_IDLE_REFUSALS:
                self.reject_answer(
                    hook, f"it has admitted nobody to an idle engine {MAX_IDLE_REFUSALS:,} times in a row")
        return retry_at


@cython.final
cdef class AdmissionCaller(RuleCaller):
    """Calls one replica's admission rule, and reuses its answers where the rule allows that."""

    def __init__(self, rule, hooks):
        super().__init__(rule, {"choose", *hooks})
        self.watches_slots = rule.watches_slots
        self.shares_queue = rule.shares_queue

    cpdef int notify(self, str hook, int32_t request_id, object request, object replica) except -1:
        """Tell the rule that a request has arrived, started or finished. `hook` is the name of the event's hook."""
        self.answer_is_reusable = False
        if hook == "on_start":
            self.num_idle_refusals = 0
        self.call(hook, request_id, request, replica)
        return 0

    cpdef int32_t choose(self, int64_t now, WaitingQueue queue, object replica, bint engine_is_idle) except -2:
        """Return the id of the waiting request to try next, or -1 if none should start before `ask_again`."""
        if queue.request_ids.empty():
            raise ValueError("no request is waiting")
        if self.answer_is_reusable and now < self.ask_again:
            return self.chosen_id

        cdef list waiting = queue.requests if self.shares_queue else queue.requests[:]
        answer = self.call("choose", queue.request_ids.front(), waiting, replica)
        if <size_t>len(queue.requests) != queue.request_ids.size():
            self.reject_answer("choose", "it changed the list of waiting requests, which needs shares_queue = False")

        self.chosen_id = queue.id_of(answer)
        if self.chosen_id >= 0:
            self.ask_again = INT64_MAX
        else:
            self.ask_again = self.retry_time("choose", answer, now, engine_is_idle, "a waiting request")
        self.answer_is_reusable = not self.watches_slots
        return self.chosen_id
