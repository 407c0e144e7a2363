"""Asks a router where each simulated request goes, checks its answers, and keeps the requests that it holds back."""

cimport cython
from libc.stdint cimport int32_t, int64_t

from kvsim.policy._rule_caller cimport is_number
from kvsim.serving.rules._replica_views cimport SimulatedReplica
from kvsim.serving.rules._request_views cimport SimulatedRequest
from kvsim.serving.workload._agenda cimport NEVER
from kvsim.serving.workload._traffic cimport UNPLACED, Job

from numbers import Integral

from kvsim.serving.rules._replica_views import SimulatedReplicas

# The value of a job's `replica` while a router holds it. A rejected job has -1 there instead.
HELD = UNPLACED


@cython.final
cdef class RouterCaller(RuleCaller):
    """Calls the router in front of a group of replicas. `listeners` has each replica's `ReplicaListener`."""

    def __init__(self, rule, hooks, RequestViews views, Fleet fleet, list listeners):
        super().__init__(rule, {"route", *hooks})
        self.views = views
        self.fleet = fleet
        self.held = {}
        self.ask_again = NEVER
        fleet.replicas = SimulatedReplicas([listener.replica for listener in listeners])
        for listener in listeners:
            listener.report_to(self)

    cdef int32_t route(self, int32_t request_id) except -2:
        """Return the index of the replica for a request that has just arrived, or -1 if the router holds it."""
        request = self.views.view(request_id)
        answer = self.call("route", request_id, request, self.fleet.replicas)
        if answer is not None or "route_held" not in self.hooks:
            return self.place("route", request_id, answer)
        self.held[request_id] = request
        self.ask_again = self.views.traffic.now
        self.views.traffic.jobs[request_id].replica = HELD
        return -1

    cdef int32_t route_held(self) except -2:
        """Let the router send one held request. Return its id, with its job's `replica` set, or -1 if it sends none."""
        cdef int64_t now = self.views.traffic.now
        answer = self.call("route_held", self.request, self.held.values(), self.fleet.replicas)
        cdef int32_t request_id = self.held_request_in(answer)
        cdef int64_t retry_at
        if request_id < 0:
            retry_at = self.retry_time(
                "route_held", answer, now, self.num_placed == 0, "a held request and its replica")
            self.ask_again = min(retry_at, NEVER)
            return -1
        self.place("route_held", request_id, answer[1])
        del self.held[request_id]
        self.ask_again = now if self.held else NEVER
        return request_id

    cdef int notify(self, str hook, int32_t request_id, object request, object replica) except -1:
        """Tell the router of a first token or a finish. Either may let it send a held request, so it is asked again."""
        self.call(hook, request_id, request, replica)
        if self.held:
            self.ask_again = self.views.traffic.now
        return 0

    cdef int32_t held_request_in(self, object answer) except -2:
        """Return the request's id if `answer` is a pair that begins with a held request, and otherwise -1."""
        if type(answer) is not tuple or len(answer) != 2 or type(answer[0]) is not SimulatedRequest:
            return -1
        cdef SimulatedRequest request = answer[0]
        return request.index if self.held.get(request.index) is request else -1

    cdef int32_t replica_index(self, str hook, object answer) except -1:
        """Return the index of the replica that `answer` names, by its view or its index. Raise if it names none."""
        cdef Py_ssize_t num_replicas = len(self.fleet.replicas)
        if type(answer) is SimulatedReplica and (<SimulatedReplica>answer).views is self.views:
            return (<SimulatedReplica>answer).index
        if (type(answer) is int or is_number(answer, Integral)) and 0 <= answer < num_replicas:
            return answer
        reason = f"it must return one of the {num_replicas} replicas or its index, not {answer!r:.60}"
        if answer is None and hook == "route":
            reason += ". A router that holds requests needs route_held()"
        return self.reject_answer(hook, reason)

    cdef int32_t place(self, str hook, int32_t request_id, object replica) except -1:
        """Record that the request goes to the replica that `hook` returned, and return that replica's index."""
        cdef int32_t index = self.replica_index(hook, replica)
        cdef Job* job = &self.views.traffic.jobs[request_id]
        job.replica = index
        self.fleet.routed.add(job.chain, index)
        self.num_placed += 1
        self.num_idle_refusals = 0
        return index
