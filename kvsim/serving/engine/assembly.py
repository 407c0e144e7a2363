"""Builds a cluster from an `Engine`: caches, schedulers, replicas, and the callers of its rules."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from kvsim.cache._cache import Cache
from kvsim.cache._checkpoints import Checkpoints
from kvsim.policy._gateway import Needs
from kvsim.policy._rule_caller import AdmissionCaller, RuleCaller
from kvsim.policy.caches import CacheMaker
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.policy.rule_contracts import ADMISSION, ROUTING
from kvsim.serving.engine._cluster import Cluster
from kvsim.serving.engine._costs import StepCosts
from kvsim.serving.engine._memory import KvMemory
from kvsim.serving.engine._replica import Replica, Timetable
from kvsim.serving.engine._scheduler import Scheduler
from kvsim.serving.engine._tiers import TierCache
from kvsim.serving.engine._workers import Workers
from kvsim.serving.engine.schedulers import HANDOVERS, SCHEDULERS, memory_of
from kvsim.serving.engine.spec import Engine
from kvsim.serving.rules._listener import ReplicaListener
from kvsim.serving.rules._needs import QueueNeeds
from kvsim.serving.rules._replica_views import Fleet
from kvsim.serving.rules._request_views import RequestViews
from kvsim.serving.rules._router_caller import RouterCaller
from kvsim.serving.tiers import TIERS, Tier
from kvsim.serving.workload._traffic import Traffic


@dataclass
class Assembly:
    traffic: Traffic
    maker: CacheMaker
    seed: int
    columns: dict[str, np.ndarray]
    replicas: list[Replica] = field(default_factory=list)
    rules: dict[RuleCaller, PolicyFactory] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._timetable, self._views = Timetable(), RequestViews(self.traffic, self.columns)
        self._needs: list[Callable[[Cache], Needs]] = []
        self._schedulers: list[Scheduler] = []
        self._listeners: list[ReplicaListener] = []

    def cluster(self, engine: Engine, rejected: np.ndarray) -> Cluster:
        entry = engine.entry
        pools = {tier: self._cache(entry, tier.blocks, tier) for tier in entry.tiers if tier.kind.shared}
        # A pool is told of no replica's queue.
        self._needs += [lambda cache: Needs()] * len(pools)
        decode = None
        # Decode workers come first, so that at one instant their steps end before they are handed a request.
        if engine.prefill:
            # A router that holds sessions back has done so already.
            router = builtin("sticky", ROUTING) if "route_held" in engine.router.overridden else engine.router
            decode = self._workers(replace(engine, tiers=(), router=router, admission=builtin("fcfs", ADMISSION)), {})
        workers = self._workers(entry, pools)
        if decode:
            HANDOVERS[engine.setup.engine](workers, decode)
        self.maker.show_queues(self._needs)
        return Cluster(self.replicas, self._timetable, workers, rejected.view(np.uint8), entry.step_time)

    def close(self) -> None:
        """Break the cluster's reference cycles, so that its memory is freed without a garbage collection."""
        self._views.close()
        for listener in self._listeners:
            listener.close()
        for scheduler in self._schedulers:
            scheduler.close()
        # A policy may outlive the simulation, and would keep all of it alive through its view of the queue.
        self.maker.show_queues([lambda cache: Needs()] * len(self.maker.made))

    def _workers(self, engine: Engine, pools: dict[Tier, Cache]) -> Workers:
        costs = StepCosts(engine.step_time)
        ranks = [self._rank(engine, costs, pools) for _ in range(engine.setup.replicas * engine.ranks)]
        # Ranks that are independent are each timed as a replica.
        together, timed_by = engine.ranks if engine.ranks_step_together else 1, []
        for first in range(0, len(ranks), together):
            self.replicas.append(Replica(len(self.replicas), ranks[first : first + together], self._timetable))
            timed_by += [self.replicas[-1]] * together
        return Workers(self.traffic, ranks, timed_by, self._router(engine, ranks), engine)

    def _rank(self, engine: Engine, costs: StepCosts, pools: dict[Tier, Cache]) -> Scheduler:
        cache, nearest, block_size = self._cache(engine, engine.rank_capacity), None, self.maker.trace.block_size
        own = {
            tier: self._cache(engine, engine.per_rank(tier.blocks), tier) for tier in engine.tiers if tier not in pools
        }
        for tier in reversed(engine.tiers):
            nearest = TierCache(tier, TIERS.index(tier.kind), (own | pools)[tier], nearest, costs, block_size)
        memory: KvMemory = memory_of(engine)(self.traffic, cache, nearest, block_size, engine)
        scheduler = SCHEDULERS[engine.setup.engine](memory, costs, engine)
        self._needs += [partial(QueueNeeds, scheduler)] * (1 + len(own))
        self._schedulers.append(scheduler)
        return scheduler

    def _cache(self, engine: Engine, capacity: int, tier: Tier | None = None) -> Cache:
        # Each cache draws random numbers of its own.
        stream = (1 + len(TIERS)) * len(self._schedulers) + (1 + TIERS.index(tier.kind) if tier else 0)
        cache = self.maker.make(capacity, self.seed + (stream << 40), lanes=self.traffic.lanes)
        if engine.hybrid:
            Checkpoints(cache, self.traffic.lanes, engine.hybrid, engine.setup.prefix_cache_retention_interval)
        return cache

    def _router(self, engine: Engine, ranks: list[Scheduler]) -> RouterCaller | None:
        """Gives the ranks their listeners too. Round-robin and fcfs override nothing, so they are never called."""
        if not (engine.router.runs_python or engine.admission.runs_python):
            return None
        fleet = Fleet(self.traffic, len(ranks))
        listeners = []
        for number, rank in enumerate(ranks):
            admission = None
            if engine.admission.runs_python:
                admission = AdmissionCaller(engine.admission.make(), engine.admission.overridden)
                self.rules[admission] = engine.admission
            listeners.append(ReplicaListener(number, rank, self._views, fleet, admission))
        self._listeners += listeners
        if not engine.router.runs_python:
            return None
        router = RouterCaller(engine.router.make(), engine.router.overridden, self._views, fleet, listeners)
        self.rules[router] = engine.router
        return router
