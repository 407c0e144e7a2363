"""What routers and admission rules see, and the checks on what they answer. docs/rules.md is the reference.

Views are live and read-only. Times are seconds, and sizes are blocks unless the name says tokens.
"""

cimport cython
from libc.math cimport INFINITY, ceil, isnan
from libc.stdint cimport int32_t, int64_t

from kvsim.cache._cache cimport Cache, Hooks
from kvsim.cache._lanes cimport LaneTable, PinnedBlocks, RunIndex, above, prefix
from kvsim.cache._records cimport Arrival, Chain, Outcome
from kvsim.serving.engine._scheduler cimport Listener, Scheduler
from kvsim.serving.engine._tiers cimport TierCache
from kvsim.serving.workload._traffic cimport NEVER, Job, Traffic

from numbers import Integral, Real

from kvsim.policy._gateway import ContractError, no_such_column
from kvsim.serving.tiers import TIERS

cdef dict TIER_NUMBERS = {kind.name: number for number, kind in enumerate(TIERS)}
cdef int MOST_IDLE_REFUSALS = 100_000
cdef double LONGEST_WAIT = 1e9
cdef enum:
    LANE_CLASSES = 256


@cython.final
cdef class RequestViews:
    """What all the views of one simulation share."""

    cdef Traffic traffic
    cdef dict columns, requests

    def __init__(self, Traffic traffic, dict columns):
        self.traffic, self.columns, self.requests = traffic, columns, {}

    cdef EngineRequest view(self, int32_t job):
        cdef EngineRequest request = self.requests.get(job)
        if request is None:
            request = self.requests[job] = EngineRequest.__new__(EngineRequest)
            request.views, request.index = self, job
        return request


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
        if self.views is None:
            raise TypeError("views come from the engine")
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
            raise TypeError("views come from the engine")
        return self.listener

    cdef Chain chain_of(self, EngineRequest request) except *:
        if request is None or request.views is not self.seen().views:
            raise ContractError(f"that is no request of this simulation: {request!r}")
        return request.job().chain

    cdef Cache tier(self, str name):
        cdef TierCache tier = self.seen().scheduler.memory.tiers
        while tier is not None and tier.number != TIER_NUMBERS[name]:
            tier = tier.below
        return None if tier is None else tier.cache

    cdef int32_t match(self, Cache tier, EngineRequest request) except -1:
        cdef Chain chain = self.chain_of(request)
        return 0 if tier is None else tier.match(self.listener.views.traffic.now, chain, -1)

    @property
    def index(self):
        return self.seen().number

    @property
    def now(self):
        return self.seen().views.traffic.now / 1e6

    @property
    def block_size(self):
        return self.seen().scheduler.memory.block_size

    @property
    def capacity(self):
        return self.seen().cache.capacity

    @property
    def host_capacity(self):
        cdef Cache host = self.tier("host")
        return 0 if host is None else host.capacity

    @property
    def available(self):
        return self.seen().cache.available()

    @property
    def waiting(self):
        return self.seen().scheduler.waiting.size()

    @property
    def running(self):
        return self.seen().scheduler.running

    @property
    def load(self):
        return self.seen().scheduler.waiting.size() + self.listener.scheduler.running

    @property
    def blocks_to_compute(self):
        return self.seen().scheduler.to_compute

    def matched(self, EngineRequest request):
        return self.match(self.seen().cache, request)

    def matched_in_host(self, EngineRequest request):
        return self.match(self.tier("host"), request)

    def matched_on_disk(self, EngineRequest request):
        return self.match(self.tier("disk"), request)

    def pinned(self, EngineRequest request):
        return self.seen().cache.pinned_prefix(self.chain_of(request))

    def ever_sent(self, EngineRequest request):
        return self.seen().sent.known(self.chain_of(request)).length

    def active_blocks_with(self, EngineRequest request):
        cdef Chain chain = self.chain_of(request)
        return self.listener.active.blocks + chain.length - self.listener.active_prefix(chain)

    def new_record(self, tokens=INFINITY):
        return PrefixRecord(self, tokens)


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

    cdef object call(self, str hook, int32_t request, tuple arguments):
        self.running, self.request = hook, request
        self.calls += 1
        answer = getattr(self.rule, hook)(*arguments)
        self.calls += 1
        self.running = None
        return answer


cdef class RouterCaller(RuleCaller):
    def __init__(self, rule, RequestViews views, list listeners, bint hears_first_tokens):
        cdef ReplicaListener listener
        self.rule, self.views, self.hears_first_tokens = rule, views, hears_first_tokens
        self.replicas = tuple([listener.view for listener in listeners])
        for listener in listeners:
            listener.router = self

    cdef int32_t route(self, int32_t job) except -1:
        answer = self.call("route", job, ((<RequestViews>self.views).view(job), self.replicas))
        if type(answer) is ReplicaView and (<ReplicaView>answer).seen().views is self.views:
            return (<ReplicaView>answer).listener.number
        if isinstance(answer, Integral) and not isinstance(answer, bool) and 0 <= answer < len(self.replicas):
            return answer
        self.running = "route"
        raise ContractError(f"it must return one of the {len(self.replicas)} replicas or its index, not {answer!r:.60}")


@cython.final
cdef class AdmissionCaller(RuleCaller):
    def __init__(self, rule):
        self.rule = rule


@cython.final
cdef class ReplicaListener(Listener):
    """Keeps what rules may ask about one replica, and passes its news on to them."""

    cdef Scheduler scheduler
    cdef Cache cache
    cdef int32_t number
    cdef RequestViews views
    cdef ReplicaView view
    cdef RouterCaller router
    cdef AdmissionCaller admission
    cdef RunIndex sent           # every chain that was ever routed here
    cdef PinnedBlocks active     # those of the waiting and running requests
    # How many of those cross the lanes of each class. A router asks every replica about a lane that few are
    # serving, and this table, unlike the two above, stays in the processor's cache.
    cdef int32_t crossing[LANE_CLASSES]
    cdef dict unstarted
    cdef int idle_refusals

    def __init__(self, int32_t number, Scheduler scheduler, RequestViews views, AdmissionCaller admission):
        self.number, self.scheduler, self.cache, self.views = number, scheduler, scheduler.memory.cache, views
        self.admission, self.chooses = admission, admission is not None
        self.sent, self.unstarted, self.ask_again = RunIndex(views.traffic.lanes), {}, NEVER
        self.active = PinnedBlocks(self.sent.table)
        self.view = ReplicaView.__new__(ReplicaView)
        self.view.listener, scheduler.listener = self, self

    cdef void count_crossings(self, Chain chain, int32_t change) noexcept:
        while chain.lane >= 0:
            self.crossing[chain.lane % LANE_CLASSES] += change
            chain = above(self.sent.named, chain)

    cdef int32_t active_prefix(self, Chain chain) noexcept:
        while chain.lane >= 0 and not self.crossing[chain.lane % LANE_CLASSES]:
            chain = above(self.sent.named, chain)
        return self.active.overlap(self.sent.known(chain)) if chain.lane >= 0 else 0

    cdef int queued(self, int32_t number) except -1:
        cdef Job* job = &self.views.traffic.jobs[number]
        cdef int32_t known = self.sent.known(job.chain).length
        if known < job.chain.length:
            self.sent.add(job.chain, known, 0)
        self.active.add(self.sent.known(job.chain))
        self.count_crossings(job.chain, 1)
        job.to_compute = job.chain.length - self.cache.match(self.views.traffic.now, job.chain, -1)
        self.scheduler.to_compute += job.to_compute
        if self.chooses:
            self.unstarted[number] = self.views.view(number)
            self.admission.call("on_arrival", number, (self.unstarted[number], self.view))
        return 0

    cdef int started(self, int32_t job) except -1:
        self.idle_refusals = 0
        if self.chooses:
            self.admission.call("on_start", job, (self.unstarted.pop(job), self.view))
        return 0

    cdef int answering(self, int32_t job) except -1:
        if self.router is not None and self.router.hears_first_tokens:
            self.router.call("on_first_token", job, (self.views.view(job), self.view))
        return 0

    cdef int finished(self, int32_t job) except -1:
        self.active.remove(self.sent.known(self.views.traffic.jobs[job].chain))
        self.count_crossings(self.views.traffic.jobs[job].chain, -1)
        arguments = self.views.requests.pop(job, None), self.view
        if self.chooses:
            self.admission.call("on_finish", job, arguments)
        if self.router is not None:
            self.router.call("on_finish", job, arguments)
        return 0

    cdef int32_t choose(self, bint idle) except -2:
        cdef int64_t now = self.views.traffic.now
        arguments = list(self.unstarted.values()), self.view
        answer = self.admission.call("choose", self.scheduler.waiting.front(), arguments)
        if type(answer) is EngineRequest and self.unstarted.get((<EngineRequest>answer).index) is answer:
            return (<EngineRequest>answer).index
        self.admission.running = "choose"
        if answer is not None:
            if not isinstance(answer, Real) or isinstance(answer, bool) or isnan(answer):
                raise ContractError(
                    f"it must return a waiting request, a time to be asked again, or None; not {answer!r:.60}")
            if answer < now / 1e6 + LONGEST_WAIT:
                self.ask_again = max(<int64_t>ceil(max(answer, 0) * 1e6), now + 1)
        self.idle_refusals += idle
        if idle and self.ask_again == NEVER:
            raise ContractError("it admitted nobody to an idle engine, and named no time to be asked again")
        if self.idle_refusals > MOST_IDLE_REFUSALS:
            raise ContractError(f"it has admitted nobody to an idle engine {MOST_IDLE_REFUSALS:,} times in a row")
        self.admission.running = None
        return -1
