"""Builds a cluster from an `Engine`: its caches, schedulers and replicas, and the callers of its rules."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from kvsim.cache._cache import Cache
from kvsim.cache._checkpoints import Checkpoints
from kvsim.cache._writers import WriteBack, Writer, WriteThrough
from kvsim.policy._gateway import Needs
from kvsim.policy._rule_caller import AdmissionCaller, RuleCaller
from kvsim.policy.caches import CacheMaker
from kvsim.policy.contract import CacheTier
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.policy.rule_contracts import ADMISSION, ROUTING
from kvsim.serving.engine._cluster import Cluster
from kvsim.serving.engine._costs import StepCosts
from kvsim.serving.engine._replica import Replica, Timetable
from kvsim.serving.engine._scheduler import Scheduler
from kvsim.serving.engine._tiers import TierCache
from kvsim.serving.engine._workers import Workers
from kvsim.serving.engine.schedulers import HANDOVERS, SCHEDULERS, memory_class
from kvsim.serving.engine.spec import Engine
from kvsim.serving.rules._listener import ReplicaListener
from kvsim.serving.rules._needs import SchedulerNeeds
from kvsim.serving.rules._replica_views import Fleet
from kvsim.serving.rules._request_views import RequestViews
from kvsim.serving.rules._router_caller import RouterCaller
from kvsim.serving.tiers import TIERS, Tier
from kvsim.serving.workload._traffic import Traffic

# Each cache draws random numbers of its own. Their seeds are this far apart, so that no user's seed reaches the next.
_SEED_SPACING = 2**40


class Assembly:
    """Builds the objects of one simulation, and takes them apart when it is over."""

    def __init__(self, *, traffic: Traffic, cache_maker: CacheMaker, seed: int, columns: dict[str, np.ndarray]) -> None:
        """`columns` are the trace's extra columns, which rules may read."""
        self.replicas: list[Replica] = []
        self.rules: dict[RuleCaller, PolicyFactory] = {}
        self.writers: dict[Tier, list[Writer]] = defaultdict(list)
        self._traffic = traffic
        self._cache_maker = cache_maker
        self._seed = seed
        self._timetable = Timetable()
        self._request_views = RequestViews(traffic, columns)
        self._schedulers: list[Scheduler] = []
        self._listeners: list[ReplicaListener] = []
        # For each cache, in the order of their making: how its eviction policy gets a view of the waiting queue.
        self._queue_views: list[Callable[[Cache], Needs]] = []

    def build_cluster(self, engine: Engine, rejected: np.ndarray) -> Cluster:
        """Return a cluster that is ready to run. `rejected` says by request whether it is turned away."""
        entry = engine.entry
        shared_writers: dict[Tier, Writer] = {}
        for tier in entry.tiers:
            if tier.kind.shared:
                shared_writers[tier] = self._build_writer(entry, tier)
                self._queue_views.append(_no_queue)

        # Decode workers are built first, so that at one instant their steps end before they are handed a request.
        decode_workers = self._build_workers(_for_decode_workers(engine), {}) if engine.prefill else None
        entry_workers = self._build_workers(entry, shared_writers)
        if decode_workers:
            HANDOVERS[engine.setup.engine](entry_workers, decode_workers)
        self._cache_maker.show_queues(self._queue_views)
        return Cluster(
            replicas=self.replicas,
            timetable=self._timetable,
            entry_workers=entry_workers,
            decode_workers=decode_workers or entry_workers,
            rejected=rejected.view(np.uint8),
            engine=entry,
        )

    def close(self) -> None:
        """Break the cluster's reference cycles, so that its memory is freed without a garbage collection."""
        self._request_views.close()
        for listener in self._listeners:
            listener.close()
        for scheduler in self._schedulers:
            scheduler.close()
        # A policy may outlive the simulation, and would keep all of it alive through its view of the queue.
        self._cache_maker.show_queues([_no_queue] * len(self._cache_maker.made))

    def _build_workers(self, engine: Engine, shared_writers: dict[Tier, Writer]) -> Workers:
        """Return the engine's replicas, behind their router."""
        costs = StepCosts(engine.step_time)
        num_ranks = engine.setup.replicas * engine.ranks
        schedulers = [self._build_rank(engine, costs, shared_writers) for _ in range(num_ranks)]

        # Ranks that do not step together are each timed as a replica.
        group_size = engine.ranks if engine.ranks_step_together else 1
        replica_by_rank = []
        for first in range(0, num_ranks, group_size):
            replica = Replica(len(self.replicas), schedulers[first : first + group_size], self._timetable)
            self.replicas.append(replica)
            replica_by_rank += [replica] * group_size

        router = self._connect_rules(engine, schedulers) if engine.calls_rules else None
        return Workers(
            traffic=self._traffic, schedulers=schedulers, replica_by_rank=replica_by_rank, router=router, engine=engine
        )

    def _build_rank(self, engine: Engine, costs: StepCosts, shared_writers: dict[Tier, Writer]) -> Scheduler:
        """Return the scheduler of one rank, with its GPU cache and its tiers."""
        block_size = self._cache_maker.layout.block_size
        gpu_cache = self._build_cache(engine, engine.rank_capacity)
        private_writers = {
            tier: self._build_writer(engine, tier, gpu_cache) for tier in engine.tiers if tier not in shared_writers
        }
        writers = private_writers | shared_writers
        top_tier = None
        for tier in reversed(engine.tiers):
            top_tier = TierCache(
                tier=tier,
                number=TIERS.index(tier.kind),
                writer=writers[tier],
                below=top_tier,
                costs=costs,
                block_size=block_size,
                keeps_answers=engine.keeps_answers_in(tier),
            )

        memory = memory_class(engine)(self._traffic, gpu_cache, top_tier, block_size, engine)
        scheduler = SCHEDULERS[engine.setup.engine](memory, costs, engine)
        self._schedulers.append(scheduler)
        self._queue_views += [partial(SchedulerNeeds, scheduler)] * (1 + len(private_writers))
        return scheduler

    def _build_writer(self, engine: Engine, tier: Tier, gpu_cache: Cache | None = None) -> Writer:
        """Return the writer of a new cache for a tier: that of the rank with this GPU cache, or else the shared one."""
        cache = self._build_cache(engine, engine.blocks_per_cache(tier), tier)
        writer = WriteBack(cache, gpu_cache) if gpu_cache and tier.writes_back else WriteThrough(cache)
        self.writers[tier].append(writer)
        return writer

    def _build_cache(self, engine: Engine, capacity: int, tier: Tier | None = None) -> Cache:
        """Return a cache of `capacity` blocks for the next rank: that of a tier, or else the GPU's."""
        level = 0 if tier is None else 1 + TIERS.index(tier.kind)
        cache_number = len(self._schedulers) * (1 + len(TIERS)) + level
        seed = self._seed + cache_number * _SEED_SPACING
        cache = self._cache_maker.make(capacity, seed, lanes=self._traffic.lanes, tier=CacheTier(level))
        if engine.hybrid:
            # It attaches itself to the cache.
            Checkpoints(cache, self._traffic.lanes, engine.hybrid, engine.setup.prefix_cache_retention_interval)
        return cache

    def _connect_rules(self, engine: Engine, schedulers: list[Scheduler]) -> RouterCaller | None:
        """Give each rank a listener and its own admission rule. Return the router's caller, or None for round-robin."""
        fleet = Fleet(self._traffic, len(schedulers))
        listeners = []
        for rank, scheduler in enumerate(schedulers):
            admission = None
            if engine.admission.runs_python:
                admission = AdmissionCaller(engine.admission.make(), engine.admission.overridden)
                self.rules[admission] = engine.admission
            listeners.append(ReplicaListener(rank, scheduler, self._request_views, fleet, admission))
        self._listeners += listeners
        if not engine.router.runs_python:
            return None
        router = RouterCaller(engine.router.make(), engine.router.overridden, self._request_views, fleet, listeners)
        self.rules[router] = engine.router
        return router


def _for_decode_workers(engine: Engine) -> Engine:
    """Return the engine without what belongs to its prefill workers: the tiers, and holding requests back."""
    router = builtin("sticky", ROUTING) if engine.router_holds_requests else engine.router
    return replace(engine, tiers=(), router=router, admission=builtin("fcfs", ADMISSION))


def _no_queue(cache: Cache) -> Needs:
    """Return a view of an empty queue, for a cache that belongs to no rank."""
    return Needs()
