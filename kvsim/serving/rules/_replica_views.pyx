"""The simulator's implementations of `ReplicaView`, `Replicas` and `PrefixRecord`.

Their members are documented in `kvsim.policy.rule_views`. `_listener.pyx` keeps their state up to date.
"""

cimport cython
from libc.math cimport INFINITY
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libcpp.vector cimport vector

from kvsim.cache._cache cimport Hooks
from kvsim.cache._lanes cimport LaneTable, prefix
from kvsim.cache._records cimport Arrival, Outcome
from kvsim.serving.engine._tiers cimport TierCache
from kvsim.serving.rules._per_replica cimport SimulatedPerReplica, zeros
from kvsim.serving.rules._request_views cimport raise_detached_view
from kvsim.serving.workload._traffic cimport Traffic

from kvsim.policy._gateway import ContractError
from kvsim.serving.tiers import TIERS

cdef dict TIER_NUMBERS = {kind.name: number for number, kind in enumerate(TIERS)}


@cython.final
cdef class Fleet:
    """Tables about all the replicas behind one router, so that a question about them all need not visit each one."""

    def __init__(self, Traffic traffic, size_t num_replicas):
        self.gauges.resize(<size_t>NUM_GAUGES, vector[double](num_replicas))
        self.active = ActivePrefixes(traffic.lanes)
        self.routed = SentPrefixes(traffic.lanes)
        self.queued = SentPrefixes(traffic.lanes)
        self.answers = SentPrefixes(traffic.lanes)


cdef SimulatedReplica new_replica_view(int32_t index, Scheduler scheduler, RequestViews views, Fleet fleet):
    """Return a view of the replica that `scheduler` serves, with an empty queue."""
    cdef SimulatedReplica replica = SimulatedReplica.__new__(SimulatedReplica)
    replica.index = index
    replica.scheduler = scheduler
    replica.gpu = scheduler.memory.cache
    replica.host = tier_cache(scheduler, "host")
    replica.disk = tier_cache(scheduler, "disk")
    replica.views = views
    replica.fleet = fleet
    replica.queue = WaitingQueue()
    return replica


cdef Cache tier_cache(Scheduler scheduler, str tier_name):
    """Return the cache of the scheduler's tier with that name, or None if it has no such tier."""
    cdef TierCache tier = scheduler.memory.tiers
    while tier is not None:
        if tier.number == TIER_NUMBERS[tier_name]:
            return tier.cache
        tier = tier.below
    return None


@cython.final
cdef class SimulatedReplica:
    """A live, read-only view of one replica."""

    def __init__(self):
        raise_detached_view()

    def __repr__(self):
        return f"<ReplicaView {self.index}>"

    # For the engine

    cdef void detach(self) noexcept:
        """Let go of the simulation, so that a rule that keeps this view does not keep the simulation alive."""
        self.scheduler = None
        self.gpu = None
        self.host = None
        self.disk = None
        self.views = None
        self.fleet = None
        self.queue = None

    cdef void publish_gauges(self) noexcept:
        """Copy the replica's gauges into the fleet's tables, where the router reads them."""
        cdef size_t gauge
        for gauge in range(<size_t>NUM_GAUGES):
            self.fleet.gauges[gauge][self.index] = self.gauge(<Gauge>gauge)

    # Helpers

    cdef inline int check_attached(self) except -1:
        if self.scheduler is None:
            raise_detached_view()
        return 0

    cdef Chain chain_of(self, SimulatedRequest request) except *:
        """Return the request's chain of prompt blocks. Raise unless both views belong to one live simulation."""
        self.check_attached()
        if request is None or request.views is not self.views:
            raise ContractError(f"expected a request of this simulation, not {request!r}")
        return request.job().chain

    cdef int32_t match_in(self, Cache cache, SimulatedRequest request) except -1:
        """Return how many of the prompt's blocks would hit in `cache`, which is None for a missing tier."""
        cdef Chain chain = self.chain_of(request)
        if cache is None:
            return 0
        return cache.match(self.views.traffic.now, chain, -1)

    cdef inline int64_t gauge(self, Gauge gauge) noexcept:
        """Return the current value of a gauge."""
        if gauge == AVAILABLE:
            return self.gpu.available()
        elif gauge == WAITING:
            return self.scheduler.waiting.size()
        elif gauge == RUNNING:
            return self.scheduler.num_running
        elif gauge == LOAD:
            return self.scheduler.waiting.size() + self.scheduler.num_running
        elif gauge == BLOCKS_TO_COMPUTE:
            return self.scheduler.blocks_to_compute
        return self.num_active_blocks

    cdef inline int64_t checked_gauge(self, Gauge gauge) except? -1:
        """Return the current value of a gauge. Raise if the simulation is over."""
        self.check_attached()
        return self.gauge(gauge)

    # For rules

    @property
    def now(self):
        self.check_attached()
        self.clock_was_read = True
        return self.views.traffic.now / 1e6

    @property
    def block_size(self):
        self.check_attached()
        return self.scheduler.memory.block_size

    @property
    def capacity(self):
        self.check_attached()
        return self.gpu.capacity

    @property
    def host_capacity(self):
        self.check_attached()
        return 0 if self.host is None else self.host.capacity

    @property
    def available(self):
        return self.checked_gauge(AVAILABLE)

    @property
    def waiting(self):
        return self.checked_gauge(WAITING)

    @property
    def running(self):
        return self.checked_gauge(RUNNING)

    @property
    def load(self):
        return self.checked_gauge(LOAD)

    @property
    def blocks_to_compute(self):
        return self.checked_gauge(BLOCKS_TO_COMPUTE)

    def matched(self, SimulatedRequest request):
        return self.match_in(self.gpu, request)

    def matched_in_host(self, SimulatedRequest request):
        return self.match_in(self.host, request)

    def matched_on_disk(self, SimulatedRequest request):
        return self.match_in(self.disk, request)

    def pinned(self, SimulatedRequest request):
        cdef Chain chain = self.chain_of(request)
        return self.gpu.pinned_prefix(chain)

    def ever_sent(self, SimulatedRequest request):
        cdef Chain chain = self.chain_of(request)
        return self.fleet.queued.longest_prefix(chain, self.index)

    def active_blocks_with(self, SimulatedRequest request):
        cdef Chain chain = self.chain_of(request)
        return self.num_active_blocks + chain.length - self.fleet.active.longest_prefix(chain, self.index)

    def best_matched(self):
        self.check_attached()
        return self.queue.best_matched(self.views.traffic.now, self.gpu)

    def cached_waiting(self, double share):
        self.check_attached()
        return self.queue.cached(self.views.traffic.now, share, self.gpu, self.host)

    def new_record(self, tokens=INFINITY):
        return SimulatedPrefixRecord(self, tokens)


class SimulatedReplicas(tuple):
    """The views of all the replicas behind a router. Questions about them all are answered from the `Fleet`."""

    __slots__ = ()

    @property
    def available(self):
        return gauge_of_all(self, AVAILABLE)

    @property
    def waiting(self):
        return gauge_of_all(self, WAITING)

    @property
    def running(self):
        return gauge_of_all(self, RUNNING)

    @property
    def load(self):
        return gauge_of_all(self, LOAD)

    @property
    def blocks_to_compute(self):
        return gauge_of_all(self, BLOCKS_TO_COMPUTE)

    def ever_sent(self, request):
        cdef Fleet fleet = fleet_of(self)
        cdef Chain chain = (<SimulatedReplica>self[0]).chain_of(request)
        cdef SimulatedPerReplica num_sent = zeros(len(self))
        fleet.routed.fill_longest_prefixes(chain, &num_sent.values)
        return num_sent

    def ever_held(self, request):
        cdef Fleet fleet = fleet_of(self)
        cdef Chain chain = (<SimulatedReplica>self[0]).chain_of(request)
        cdef SimulatedPerReplica num_held = self.ever_sent(request)
        fleet.answers.fill_longest_prefixes(chain, &num_held.values)
        return num_held

    def active_blocks_with(self, request):
        cdef Fleet fleet = fleet_of(self)
        cdef Chain chain = (<SimulatedReplica>self[0]).chain_of(request)
        cdef SimulatedPerReplica result = zeros(len(self))
        # The result first holds the blocks that each replica shares with the prompt, and is then rewritten in place.
        fleet.active.fill_longest_prefixes(chain, &result.values)
        cdef double* values = result.values.data()
        cdef const double* num_active = fleet.gauges[<size_t>ACTIVE_BLOCKS].data()
        cdef size_t index
        for index in range(result.values.size()):
            values[index] = num_active[index] + chain.length - values[index]
        return result


cdef Fleet fleet_of(replicas):
    """Return the fleet of a `SimulatedReplicas`. Raise unless it is the one that a live simulation gave its router."""
    cdef SimulatedReplica first = <SimulatedReplica?>replicas[0]
    first.check_attached()
    if first.fleet.replicas is not replicas:
        raise_detached_view()
    return first.fleet


cdef SimulatedPerReplica gauge_of_all(replicas, Gauge gauge):
    """Return a copy of one gauge's value on every replica."""
    cdef Fleet fleet = fleet_of(replicas)
    cdef SimulatedPerReplica result = zeros(0)
    result.values = fleet.gauges[<size_t>gauge]
    return result


@cython.final
cdef class SimulatedPrefixRecord:
    """A router's own estimate of a replica's cache: an LRU cache of the same size, over each prompt's first tokens."""

    cdef SimulatedReplica replica
    cdef Cache cache
    cdef LaneTable lanes
    cdef int32_t max_blocks   # how much of each prompt is recorded

    def __init__(self, SimulatedReplica replica not None, double tokens):
        if not tokens >= 0:
            raise ContractError(f"a record covers 0 or more tokens of a prompt, not {tokens:g}")
        replica.check_attached()
        self.replica = replica
        self.lanes = replica.views.traffic.lanes
        self.cache = Cache(replica.capacity, Hooks(), 0, INFINITY, self.lanes)
        self.max_blocks = <int32_t>min(tokens / replica.block_size, replica.capacity, <double>INT32_MAX)

    cdef Chain recorded_prefix(self, SimulatedRequest request) except *:
        """Return the part of the request's prompt that the record covers."""
        return prefix(self.lanes, self.replica.chain_of(request), self.max_blocks)

    def matched(self, SimulatedRequest request):
        return self.cache.match(0, self.recorded_prefix(request), -1)

    def add(self, SimulatedRequest request):
        cdef Chain chain = self.recorded_prefix(request)
        cdef int32_t num_blocks = chain.length
        # LRU needs only the order of the requests, so their times and all their other details are left at zero.
        cdef int32_t id_in_cache = self.cache.admit(
            0, chain, -1, Arrival(0, 0, 0, 0, 0, 0, 0), num_blocks, num_blocks, num_blocks)
        self.cache.release(0, id_in_cache, Outcome(0, 0, 0, 0))
