"""What routers and admission rules see, and the checks on what they answer. docs/rules.md is the reference.

Views are live and read-only. Times are seconds, and sizes are blocks unless the name says tokens.
"""

cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport _Py_REFCNT
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.math cimport INFINITY, ceil, isnan
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcmp
from libcpp.algorithm cimport find
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Cache, Hooks
from kvsim.cache._lanes cimport LaneTable, prefix
from kvsim.cache._records cimport Arrival, Chain, Outcome
from kvsim.serving.engine._scheduler cimport Listener, Scheduler
from kvsim.serving.engine._tiers cimport TierCache
from kvsim.serving.rules._matches cimport WaitingMatches
from kvsim.serving.rules._per_replica cimport PerReplica, zeros
from kvsim.serving.rules._prefixes cimport ActivePrefixes, SentPrefixes
from kvsim.serving.workload._traffic cimport NEVER, UNPLACED, Job, Traffic

import sys
from numbers import Integral, Real

from kvsim.policy._gateway import ContractError, no_such_column
from kvsim.serving.tiers import TIERS

# A job's `replica` while a router holds it. One that is rejected keeps -1.
HELD = UNPLACED

cdef dict TIER_NUMBERS = {kind.name: number for number, kind in enumerate(TIERS)}
cdef int MOST_IDLE_REFUSALS = 100_000
cdef double LONGEST_WAIT = 1e9
cdef str NO_SIMULATION = "views come from the engine, and last as long as their simulation"

# What can be asked of a replica. The later ones are about a request.
cdef enum Reading:
    AVAILABLE, WAITING, RUNNING, LOAD, BLOCKS_TO_COMPUTE, ACTIVE_BLOCKS
    MATCHED, MATCHED_IN_HOST, MATCHED_ON_DISK, PINNED, EVER_SENT, ACTIVE_BLOCKS_WITH


@cython.final
cdef class RequestViews:
    """What all the views of one simulation share."""

    cdef Traffic traffic
    cdef dict columns, requests

    def __init__(self, Traffic traffic, dict columns):
        self.traffic, self.columns, self.requests = traffic, columns, {}

    def close(self):
        """Cut the requests' views off from the simulation, so that a rule that keeps some does not keep it alive."""
        self.traffic = None
        self.requests.clear()

    cdef EngineRequest view(self, int32_t job):
        cdef EngineRequest request = self.requests.get(job)
        if request is None:
            request = self.requests[job] = EngineRequest.__new__(EngineRequest)
            request.views, request.index = self, job
        return request


@cython.final
cdef class Fleet:
    """What is known of all the replicas behind one router, laid out so that a question about them all visits none."""

    cdef vector[vector[double]] loads    # by each `Reading` that is not about a request, and then by replica
    cdef ActivePrefixes active
    # These differ only on SGLang's decode workers, which are picked some time before they take a request.
    cdef SentPrefixes routed, queued

    def __init__(self, Traffic traffic, size_t replicas):
        self.loads.resize(<size_t>ACTIVE_BLOCKS + 1, vector[double](replicas))
        self.active = ActivePrefixes(traffic.lanes)
        self.routed = SentPrefixes(traffic.lanes)
        self.queued = SentPrefixes(traffic.lanes)


@cython.final
cdef class EngineRequest:
    """A request that has arrived."""

    cdef RequestViews views
    cdef readonly int32_t index

    def __init__(self):
        raise TypeError("views come from the engine")

    def __repr__(self):
        return f"<EngineRequest {self.index}>"

    cdef Job* job(self) except NULL:
        if self.views is None or self.views.traffic is None:
            raise TypeError(NO_SIMULATION)
        return &self.views.traffic.jobs[self.index]

    cdef Job* finished_job(self, str secret) except NULL:
        if self.job().finish < 0:
            raise ContractError(f"request {self.index} has not finished: its {secret} is hidden until then")
        return self.job()

    @property
    def arrival(self):
        return self.job().arrival / 1e6

    @property
    def session(self):
        return self.job().session

    @property
    def agent(self):
        return self.job().agent

    @property
    def turn(self):
        return self.job().turn

    @property
    def kind(self):
        cdef int32_t row = self.job().row
        return self.views.traffic.facts.kind[row]

    @property
    def input_tokens(self):
        return self.job().prompt

    @property
    def blocks(self):
        return self.job().chain.length

    @property
    def hint(self):
        cdef int32_t row = self.job().row
        return or_none(self.views.traffic.facts.hint[row])

    def column(self, name):
        cdef int32_t row = self.job().row
        if name not in self.views.columns:
            raise ContractError(no_such_column(name, self.views.columns))
        return or_none(self.views.columns[name][row])

    @property
    def started(self):
        return self.job().scheduled >= 0

    @property
    def hit_tokens(self):
        return self.job().hit_tokens if self.job().scheduled >= 0 else None

    @property
    def finished(self):
        return self.job().finish >= 0

    @property
    def end(self):
        return self.finished_job("end").finish / 1e6

    @property
    def output_tokens(self):
        return self.finished_job("output_tokens").output

    @property
    def stop(self):
        cdef int32_t row = self.finished_job("stop").row
        return self.views.traffic.facts.stop[row]

    @property
    def tool(self):
        cdef int32_t row = self.finished_job("tool").row
        return self.views.traffic.facts.tool[row]


cdef inline object or_none(double value):
    return None if isnan(value) else value


@cython.final
cdef class ReplicaView:
    """One replica, as it is now."""

    cdef ReplicaListener listener

    def __init__(self):
        raise TypeError("views come from the engine")

    def __repr__(self):
        return f"<ReplicaView {self.index}>"

    cdef ReplicaListener seen(self):
        if self.listener is None:
            raise TypeError(NO_SIMULATION)
        return self.listener

    cdef Chain chain_of(self, EngineRequest request) except *:
        if request is None or request.views is not self.seen().views:
            raise ContractError(f"that is no request of this simulation: {request!r}")
        return request.job().chain

    cdef int64_t read(self, Reading what, EngineRequest request=None) except -1:
        cdef ReplicaListener it = self.seen()
        if what <= ACTIVE_BLOCKS:
            return it.load(what)
        cdef Chain chain = self.chain_of(request)
        if what == PINNED:
            return it.cache.pinned_prefix(chain)
        elif what == EVER_SENT:
            return it.fleet.queued.longest(chain, it.number)
        elif what == ACTIVE_BLOCKS_WITH:
            return it.active_blocks + chain.length - it.fleet.active.longest(chain, it.number)
        cdef Cache tier = it.cache if what == MATCHED else it.host if what == MATCHED_IN_HOST else it.disk
        return 0 if tier is None else tier.match(it.views.traffic.now, chain, -1)

    @property
    def index(self):
        return self.seen().number

    @property
    def now(self):
        self.seen().clock_was_read = True
        return self.listener.views.traffic.now / 1e6

    @property
    def block_size(self):
        return self.seen().scheduler.memory.block_size

    @property
    def capacity(self):
        return self.seen().cache.capacity

    @property
    def host_capacity(self):
        return 0 if self.seen().host is None else self.listener.host.capacity

    @property
    def available(self):
        return self.read(AVAILABLE)

    @property
    def waiting(self):
        return self.read(WAITING)

    @property
    def running(self):
        return self.read(RUNNING)

    @property
    def load(self):
        return self.read(LOAD)

    @property
    def blocks_to_compute(self):
        return self.read(BLOCKS_TO_COMPUTE)

    def matched(self, EngineRequest request):
        return self.read(MATCHED, request)

    def matched_in_host(self, EngineRequest request):
        return self.read(MATCHED_IN_HOST, request)

    def matched_on_disk(self, EngineRequest request):
        return self.read(MATCHED_ON_DISK, request)

    def pinned(self, EngineRequest request):
        return self.read(PINNED, request)

    def ever_sent(self, EngineRequest request):
        return self.read(EVER_SENT, request)

    def active_blocks_with(self, EngineRequest request):
        return self.read(ACTIVE_BLOCKS_WITH, request)

    def best_matched(self):
        cdef int32_t job = self.seen().matches(self.listener.cache).longest(self.listener.views.traffic.now)
        return self.listener.unstarted.get(job)

    def cached_waiting(self, double share):
        cdef ReplicaListener it = self.seen()
        cdef vector[int32_t] jobs
        it.matches(it.cache).collect(it.views.traffic.now, share, &jobs)
        if it.host is not None:
            it.matches(it.host).collect(it.views.traffic.now, share, &jobs)
            # A router that holds requests may send them in any order.
            either = set(jobs)
            return [request for number, request in it.unstarted.items() if number in either]
        return [it.unstarted[job] for job in jobs]

    def new_record(self, tokens=INFINITY):
        return PrefixRecord(self, tokens)


class Replicas(tuple):
    """All the replicas. It answers some of a replica's questions for all of them at once."""

    __slots__ = ()

    available = property(lambda self: read_all(self, AVAILABLE))
    waiting = property(lambda self: read_all(self, WAITING))
    running = property(lambda self: read_all(self, RUNNING))
    load = property(lambda self: read_all(self, LOAD))
    blocks_to_compute = property(lambda self: read_all(self, BLOCKS_TO_COMPUTE))

    def active_blocks_with(self, request):
        cdef Fleet fleet = fleet_of(self)
        cdef Chain chain = (<ReplicaView>self[0]).chain_of(request)
        cdef PerReplica blocks = zeros(len(self))
        fleet.active.fill(chain, &blocks.values)
        cdef double* values = blocks.values.data()
        cdef const double* active = fleet.loads[<size_t>ACTIVE_BLOCKS].data()
        cdef size_t at
        for at in range(blocks.values.size()):
            values[at] = active[at] + chain.length - values[at]
        return blocks

    def ever_sent(self, request):
        cdef Fleet fleet = fleet_of(self)
        cdef PerReplica blocks = zeros(len(self))
        fleet.routed.fill((<ReplicaView>self[0]).chain_of(request), &blocks.values)
        return blocks


cdef Fleet fleet_of(replicas):
    cdef ReplicaListener first = (<ReplicaView?>replicas[0]).seen()
    if first.router is None or first.router.replicas is not replicas:
        raise TypeError("views come from the engine")
    return first.fleet


cdef PerReplica read_all(replicas, Reading what):
    cdef Fleet fleet = fleet_of(replicas)
    cdef PerReplica found = zeros(0)
    found.values = fleet.loads[<size_t>what]
    return found


@cython.final
cdef class PrefixRecord:
    """A router's own guess at a replica's cache: an LRU of the same size, over the first tokens of each prompt."""

    cdef ReplicaView replica
    cdef Cache cache
    cdef LaneTable lanes
    cdef int32_t depth

    def __init__(self, ReplicaView replica not None, double tokens):
        if not tokens >= 0:
            raise ContractError(f"a record covers 0 or more tokens of a prompt, not {tokens:g}")
        self.replica, self.lanes = replica, replica.seen().views.traffic.lanes
        self.cache = Cache(replica.capacity, Hooks(), 0, INFINITY, self.lanes)
        self.depth = <int32_t>min(tokens / replica.block_size, replica.capacity, 2.0 ** 31 - 1)

    def matched(self, EngineRequest request):
        return self.cache.match(0, prefix(self.lanes, self.replica.chain_of(request), self.depth), -1)

    def add(self, EngineRequest request):
        cdef Chain chain = prefix(self.lanes, self.replica.chain_of(request), self.depth)
        cdef int32_t blocks = chain.length
        cdef int32_t number = self.cache.admit(0, chain, -1, Arrival(0, 0, 0, 0, 0, 0, 0), blocks, blocks, blocks)
        self.cache.release(0, number, Outcome(0, 0, 0, 0))


cdef class RuleCaller:
    """Calls a user's rule. `running` names the hook until its answer has been checked, and `calls` is then odd."""

    def __init__(self, rule, hooks):
        self.rule, self.hooks = rule, {sys.intern(hook): getattr(rule, hook) for hook in hooks}

    cdef object call(self, str hook, int32_t request, first, second):
        if (method := self.hooks.get(hook)) is None:
            return None
        self.running, self.request = hook, request
        self.calls += 1
        answer = method(first, second)
        self.calls += 1
        self.running = None
        return answer

    cdef int64_t time_named(self, str hook, answer, int64_t now, bint idle, str wanted) except -1:
        """When to ask again, after an answer that lets nobody go."""
        cdef int64_t time = NEVER
        cdef double seconds = 0
        self.running = hook
        if answer is not None:
            if not (type(answer) is float or is_number(answer, Real)) or isnan(seconds := answer):
                raise ContractError(f"it must return {wanted}, a time to be asked again, or None; not {answer!r:.60}")
            if seconds < now / 1e6 + LONGEST_WAIT:
                time = max(<int64_t>ceil(max(seconds, 0) * 1e6), now + 1)
        self.idle_refusals += idle
        if idle and time == NEVER:
            raise ContractError("it admitted nobody to an idle engine, and named no time to be asked again")
        if self.idle_refusals > MOST_IDLE_REFUSALS:
            raise ContractError(f"it has admitted nobody to an idle engine {MOST_IDLE_REFUSALS:,} times in a row")
        self.running = None
        return time


cdef inline bint is_number(answer, kind):
    return isinstance(answer, kind) and not isinstance(answer, bool)


cdef class RouterCaller(RuleCaller):
    def __init__(self, rule, hooks, RequestViews views, Fleet fleet, list listeners):
        cdef ReplicaListener listener
        super().__init__(rule, {"route", *hooks})
        self.views = views
        self.fleet = fleet
        self.held = {}
        self.ask_again = NEVER
        self.replicas = Replicas([listener.view for listener in listeners])
        for listener in listeners:
            listener.router = self
            listener.publish_load()

    cdef int32_t route(self, int32_t job) except -2:
        """The replica for an arrival, or -1 where it is held."""
        cdef RequestViews views = <RequestViews>self.views
        request = views.view(job)
        answer = self.call("route", job, request, self.replicas)
        if answer is not None or "route_held" not in self.hooks:
            return self.place("route", job, answer)
        self.held[job], self.ask_again = request, views.traffic.now
        views.traffic.jobs[job].replica = HELD
        return -1

    cdef int32_t route_held(self) except -2:
        """A held job that now has its `replica`, or -1 for none."""
        cdef Traffic traffic = (<RequestViews>self.views).traffic
        cdef int32_t job
        answer = self.call("route_held", self.request, self.held.values(), self.replicas)
        if type(answer) is tuple and len(answer) == 2 and type(answer[0]) is EngineRequest:
            job = (<EngineRequest>answer[0]).index
            if self.held.get(job) is answer[0]:
                self.place("route_held", job, answer[1])
                del self.held[job]
                self.ask_again = traffic.now if self.held else NEVER
                return job
        self.ask_again = self.time_named(
            "route_held", answer, traffic.now, not self.placed, "a held request and its replica")
        return -1

    cdef int32_t place(self, str hook, int32_t job, replica) except -1:
        cdef int32_t number
        if type(replica) is ReplicaView and (<ReplicaView>replica).seen().views is self.views:
            number = (<ReplicaView>replica).listener.number
        elif (type(replica) is int or is_number(replica, Integral)) and 0 <= replica < len(self.replicas):
            number = replica
        else:
            self.running = hook
            raise ContractError(
                f"it must return one of the {len(self.replicas)} replicas or its index, not {replica!r:.60}"
                + (". A router that holds requests needs route_held()" if replica is None and hook == "route" else ""))
        cdef Job* it = &(<RequestViews>self.views).traffic.jobs[job]
        it.replica = number
        (<Fleet>self.fleet).routed.add(it.chain, number)
        self.placed, self.idle_refusals = self.placed + 1, 0
        return number

    cdef int tell(self, str hook, int32_t job, request, replica) except -1:
        """News that may let a held request go."""
        self.call(hook, job, request, replica)
        if self.held:
            self.ask_again = (<RequestViews>self.views).traffic.now
        return 0


@cython.final
cdef class AdmissionCaller(RuleCaller):
    cdef bint watches_slots
    cdef int32_t chosen          # its last answer: a job, or -1 for none until `ask_again`
    cdef int64_t ask_again
    cdef bint stands

    def __init__(self, rule, hooks):
        super().__init__(rule, {"choose", *hooks})
        self.watches_slots = rule.watches_slots

    cdef int tell(self, str hook, EngineRequest request, ReplicaView replica) except -1:
        self.stands = False
        self.call(hook, request.index, request, replica)
        return 0


@cython.final
cdef class ReplicaListener(Listener):
    """Keeps what rules may ask about one replica, and passes its news on to them."""

    cdef Scheduler scheduler
    cdef Cache cache, host, disk
    cdef int32_t number
    cdef RequestViews views
    cdef ReplicaView view
    cdef RouterCaller router
    cdef AdmissionCaller admission
    cdef Fleet fleet
    cdef int64_t active_blocks   # the distinct prompt blocks of its waiting and running requests
    cdef dict unstarted          # by job
    cdef vector[PyObject*] queue  # the same, in order
    cdef list shown              # and as `choose` gets them
    cdef dict waiting_matches    # by cache, from the first question about it
    cdef bint clock_was_read

    def __init__(self, int32_t number, Scheduler scheduler, RequestViews views, Fleet fleet, AdmissionCaller admission):
        self.number, self.scheduler, self.cache, self.views = number, scheduler, scheduler.memory.cache, views
        self.admission, self.chooses, self.forgets = admission, admission is not None, True
        self.host, self.disk = self.tier("host"), self.tier("disk")
        self.fleet = fleet
        self.ask_again = NEVER
        self.unstarted, self.shown, self.waiting_matches = {}, [], {}
        self.view = ReplicaView.__new__(ReplicaView)
        self.view.listener, scheduler.listener = self, self

    def close(self):
        """Cut the replica's view off from the simulation, so that a rule that keeps it does not keep that alive."""
        self.view.listener = None

    cdef Cache tier(self, str name):
        cdef TierCache tier = self.scheduler.memory.tiers
        while tier is not None and tier.number != TIER_NUMBERS[name]:
            tier = tier.below
        return None if tier is None else tier.cache

    cdef WaitingMatches matches(self, Cache cache):
        cdef WaitingMatches matches = self.waiting_matches.get(cache)
        cdef EngineRequest request
        if matches is None:
            matches = self.waiting_matches[cache] = WaitingMatches(cache)
            for request in self.unstarted.values():
                matches.add(request.index, request.job().chain)
        return matches

    cdef inline int64_t load(self, Reading what) noexcept:
        """Return one of the readings that are not about a request."""
        if what == AVAILABLE:
            return self.cache.available()
        elif what == WAITING:
            return self.scheduler.waiting.size()
        elif what == RUNNING:
            return self.scheduler.running
        elif what == LOAD:
            return self.scheduler.waiting.size() + self.scheduler.running
        elif what == BLOCKS_TO_COMPUTE:
            return self.scheduler.to_compute
        return self.active_blocks

    cdef void publish_load(self) noexcept:
        cdef size_t what
        if self.router is not None:
            for what in range(<size_t>ACTIVE_BLOCKS + 1):
                self.fleet.loads[what][self.number] = self.load(<Reading>what)

    cdef int queued(self, int32_t number) except -1:
        cdef Job* job = &self.views.traffic.jobs[number]
        self.fleet.queued.add(job.chain, self.number)
        self.active_blocks += self.fleet.active.add(job.chain, self.number)
        job.to_compute = job.chain.length - self.cache.match(self.views.traffic.now, job.chain, -1)
        self.scheduler.to_compute += job.to_compute
        cdef EngineRequest request = self.views.view(number)
        self.unstarted[number] = request
        self.queue.push_back(<PyObject*>request)
        self.shown.append(request)
        for matches in self.waiting_matches.values():
            (<WaitingMatches>matches).add(number, job.chain)
        return self.admission.tell("on_arrival", request, self.view) if self.chooses else 0

    cdef int started(self, int32_t job) except -1:
        cdef EngineRequest request = self.unstarted.pop(job)
        cdef size_t at = find(self.queue.begin(), self.queue.end(), <PyObject*>request) - self.queue.begin()
        self.queue.erase(self.queue.begin() + at)
        del self.shown[at]
        for matches in self.waiting_matches.values():
            (<WaitingMatches>matches).remove(job)
        if self.chooses:
            self.admission.idle_refusals = 0
            self.admission.tell("on_start", request, self.view)
        return 0

    cdef int answering(self, int32_t job) except -1:
        if self.router is not None and "on_first_token" in self.router.hooks:
            self.publish_load()
            self.router.tell("on_first_token", job, self.views.view(job), self.view)
        return 0

    cdef int finished(self, int32_t job) except -1:
        self.active_blocks -= self.fleet.active.remove(self.views.traffic.jobs[job].chain, self.number)
        self.publish_load()
        request = self.views.requests.pop(job) if self.forgets else self.views.view(job)
        if self.chooses:
            self.admission.tell("on_finish", request, self.view)
        if self.router is not None:
            self.router.placed -= 1
            self.router.tell("on_finish", job, request, self.view)
        return 0

    cdef bint shown_is_intact(self) noexcept:
        """Copying a long list is most of a short call, so it serves again unless the rule changed or kept it."""
        cdef size_t count = len(self.shown)
        return (count == self.queue.size() and _Py_REFCNT(<PyObject*>self.shown) == 1
                and not memcmp(PySequence_Fast_ITEMS(self.shown), self.queue.data(), count * sizeof(PyObject*)))

    cdef int32_t choose(self, bint idle) except -2:
        cdef AdmissionCaller rule = self.admission
        cdef int64_t now = self.views.traffic.now
        if not rule.stands or now >= rule.ask_again:
            self.clock_was_read = False
            answer = rule.call("choose", self.scheduler.waiting.front(), self.shown, self.view)
            if not self.shown_is_intact():
                self.shown = list(self.unstarted.values())
            if type(answer) is EngineRequest and self.unstarted.get((<EngineRequest>answer).index) is answer:
                rule.chosen, rule.ask_again = (<EngineRequest>answer).index, NEVER
                # If that one does not fit, a rule that goes by the clock may want another at the next step.
                if self.clock_was_read and rule.watches_slots and self.scheduler.decoders.size:
                    rule.ask_again = now + 1
            else:
                rule.chosen, rule.ask_again = -1, rule.time_named("choose", answer, now, idle, "a waiting request")
            rule.stands = not rule.watches_slots
        self.ask_again = rule.ask_again
        return rule.chosen
