"""Runs one simulation: one set-up of the engine under one load."""

import time
from dataclasses import dataclass
from functools import partial

import numpy as np

from kvsim.cache._cache import Cache
from kvsim.cache._checkpoints import Checkpoints
from kvsim.errors import KvsimError
from kvsim.hardware.step_time import StepTime
from kvsim.models.layout import CacheLayout
from kvsim.policy.caches import CacheMaker
from kvsim.policy.failure import HookFailure
from kvsim.policy.loader import PolicyFactory
from kvsim.progress import progress
from kvsim.serving.config import Setup
from kvsim.serving.engine._cluster import Cluster
from kvsim.serving.engine._costs import StepCosts
from kvsim.serving.engine._hybrid import HybridMemory
from kvsim.serving.engine._memory import KvMemory
from kvsim.serving.engine._replica import Replica
from kvsim.serving.engine._scheduler import Scheduler
from kvsim.serving.engine._tiers import TierCache
from kvsim.serving.engine._vllm import VllmScheduler
from kvsim.serving.rules._needs import QueueNeeds
from kvsim.serving.rules._views import HELD, AdmissionCaller, ReplicaListener, RequestViews, RouterCaller, RuleCaller
from kvsim.serving.rules.contracts import stopping_endless_calls
from kvsim.serving.tiers import TIERS, Tier
from kvsim.serving.workload._traffic import Traffic
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import DEFAULT_ATTENTION_LENGTH

MOST_REQUESTS = 10_000_000
_FOR_EVER = 2**62


@dataclass(frozen=True)
class Engine:
    """What each replica is made from. `setup` has every default filled in, and sizes are blocks for one replica."""

    setup: Setup
    step_time: StepTime
    capacity: int
    tiers: tuple[Tier, ...]
    policy: PolicyFactory
    router: PolicyFactory
    admission: PolicyFactory
    attention_length: float = DEFAULT_ATTENTION_LENGTH
    hybrid: CacheLayout | None = None
    """None for a model with neither window nor recurrent layers."""

    @property
    def holds_requests(self) -> bool:
        return self.admission.runs_python or "route_held" in self.router.overridden

    @property
    def step_limits(self) -> tuple[int, int]:
        """The most tokens and requests in a step."""
        budget, sequences = self.setup.max_num_batched_tokens, self.setup.max_num_seqs
        assert budget and sequences
        return min(budget, 2**31 - 1), min(sequences, 2**31 - 1)

    def rejects(self, workload: Workload) -> np.ndarray:
        """By request: whether it is empty, is over the context limit, or could not run alone."""
        size, prompt, tokens = workload.trace.block_size, workload.trace.input_tokens, workload.tokens
        slots = -(-(tokens - 1) // size)
        if self.hybrid:
            side, width, blocks = self.hybrid.side_slots, self.hybrid.checkpoint_blocks, -(-prompt // size)
            chunk = -(-self.step_limits[0] // size) if self.hybrid.window else 1
            prefill = blocks + side * np.minimum(blocks, width + chunk)
            slots = np.maximum(prefill, slots + side * np.minimum(slots, width + 1))
        longest = min(self.setup.max_model_len or 2**31, 2**31 - 1 - size)
        rejected: np.ndarray = (prompt == 0) | (tokens > longest) | (slots > self.capacity)
        return rejected


@dataclass(frozen=True)
class Served:
    """`jobs` has a record for each arrival: the `Job` of `_traffic.pxd`. The rest covers the measured time."""

    jobs: np.ndarray
    load: Load
    steps: int
    busy_us: int
    prefill_us: int
    loading_us: int
    seconds: float
    compacts: np.ndarray | None

    @property
    def measured_us(self) -> tuple[int, int]:
        if self.load.agents:
            return self.load.measured_us
        return int(self.jobs["arrival"][0]), int(self.jobs["finish"].max())

    @property
    def taken(self) -> np.ndarray:
        """By arrival, whether it was not rejected. A router may still hold it."""
        return (self.jobs["replica"] >= 0) | (self.jobs["replica"] == HELD)


def serve(workload: Workload, engine: Engine, load: Load, seed: int = 0) -> Served:
    rejected = engine.rejects(workload)
    _refuse_the_impossible(workload, engine, rejected)

    def drive(maker: CacheMaker) -> Served:
        traffic = workload.traffic(load, rejected, seed)
        started = time.perf_counter()
        schedulers = [_scheduler(engine, number, traffic, maker, seed) for number in range(engine.setup.replicas)]
        maker.show_queues([partial(QueueNeeds, each) for each in schedulers for _ in range(1 + len(engine.tiers))])
        replicas = [Replica(number, each) for number, each in enumerate(schedulers)]
        router, rules = _rules(engine, schedulers, RequestViews(traffic, workload.trace.extra_columns))
        try:
            with stopping_endless_calls(list(rules)):
                measured, totals = _run(
                    Cluster(traffic, replicas, router, rejected.view(np.uint8)), load, len(workload.trace)
                )
        except (Exception, SystemExit) as error:
            for rule, factory in rules.items():
                if rule.running:
                    raise HookFailure(error, factory, rule.rule, rule.running, rule.request) from None
            raise
        seconds = time.perf_counter() - started
        _, steps, busy, prefill, loading = totals.tolist()
        return Served(traffic.records(), measured, steps, busy, prefill, loading, seconds, workload.compacts)

    maker = CacheMaker(engine.policy, workload.trace, engine.attention_length)
    return maker.drive(drive, seed, engine.router.runs_python or engine.admission.runs_python)


def check_length(workload: Workload, load: Load) -> None:
    if load.agents and (requests := workload.expected_requests(load)) > MOST_REQUESTS:
        raise _too_long(load, requests)


def _too_long(load: Load, requests: float) -> KvsimError:
    return KvsimError(
        f"--agents {load.agents} would make about {float(f'{requests:.2g}'):,.0f} requests in "
        f"{load.warmup + load.duration:,.0f} s, and the limit is {MOST_REQUESTS:,}; give a shorter --duration"
    )


def _refuse_the_impossible(workload: Workload, engine: Engine, rejected: np.ndarray) -> None:
    times, trace = engine.step_time, workload.trace
    if engine.policy.offline:
        raise KvsimError(
            f"policy {engine.policy.name} is offline, and cannot run in an engine: there the order of requests "
            "depends on the policy, so no future is known beforehand. `kvsim run` takes it"
        )
    if rejected.all():
        limits = f"{engine.capacity * trace.block_size:,} tokens of cache"
        limits += f" and --max-model-len {engine.setup.max_model_len:,}" if engine.setup.max_model_len else ""
        needs = workload.tokens[trace.input_tokens > 0]
        reason = f"the shortest has {needs.min():,} tokens, against {limits}" if len(needs) else "no prompt has a token"
        raise KvsimError(f"every request of {trace.label} would be rejected: {reason}")
    longest = int(workload.tokens[~rejected].max())
    budget, sequences = engine.step_limits
    held = min(sequences * longest, 2**34)
    per_token = (
        max((tier.token_ps for tier in engine.tiers), default=0)
        + times.kv_read_ps
        + times.prefix_read_ps
        + times.span_read_ps
    )
    if (times.attention_pair_ps + times.span_pair_ps) * longest * min(budget, held) + per_token * held > _FOR_EVER:
        raise KvsimError("a single step could take over 50 days; check the units of the step times")


def _scheduler(engine: Engine, number: int, traffic: Traffic, maker: CacheMaker, seed: int) -> Scheduler:
    costs, block_size = StepCosts(engine.step_time), maker.trace.block_size

    def make(capacity: int, place: int) -> Cache:
        # Each cache draws random numbers of its own.
        cache = maker.make(capacity, seed + ((1 + len(TIERS)) * number + place << 40), lanes=traffic.lanes)
        if engine.hybrid:
            Checkpoints(cache, traffic.lanes, engine.hybrid, engine.setup.prefix_cache_retention_interval)
        return cache

    cache, nearest = make(engine.capacity, 0), None
    caches = {tier: make(tier.blocks, 1 + TIERS.index(tier.kind)) for tier in engine.tiers}
    for tier in reversed(caches):
        nearest = TierCache(tier, TIERS.index(tier.kind), caches[tier], nearest, costs, block_size)
    if engine.hybrid:
        return VllmScheduler(
            engine.setup, HybridMemory(traffic, cache, nearest, block_size, engine.step_limits[0]), costs
        )
    return VllmScheduler(engine.setup, KvMemory(traffic, cache, nearest, block_size), costs)


def _rules(
    engine: Engine, schedulers: list[Scheduler], views: RequestViews
) -> tuple[RouterCaller | None, dict[RuleCaller, PolicyFactory]]:
    """Round-robin and first come, first served override nothing, so they are never called."""
    if not (engine.router.runs_python or engine.admission.runs_python):
        return None, {}
    admissions = [
        AdmissionCaller(*_made(engine.admission)) if engine.admission.runs_python else None for _ in schedulers
    ]
    listeners = [ReplicaListener(number, each, views, admissions[number]) for number, each in enumerate(schedulers)]
    rules: dict[RuleCaller, PolicyFactory] = {rule: engine.admission for rule in admissions if rule}
    if not engine.router.runs_python:
        return None, rules
    router = RouterCaller(*_made(engine.router), views, listeners)
    return router, rules | {router: engine.router}


def _made(factory: PolicyFactory) -> tuple[object, list[str]]:
    """A fresh rule, and the hooks that it overrides. Its `__init__` may have set some."""
    rule = factory.make()
    return rule, factory.contract.overridden(rule)


def _run(cluster: Cluster, load: Load, requests: int) -> tuple[Load, np.ndarray]:
    """The load as it was measured, and the cluster's totals over that time."""
    attempts = {attempt.measured_us[1]: attempt for attempt in load.attempts()}
    with progress("simulating", 1) as advance:
        done = 0.0

        def report(now: int, arrived: int) -> None:
            nonlocal done
            share = now / load.measured_us[1] if load.agents else arrived / requests
            # An engine that is quicker than expected shows it long before it gets to the limit.
            if load.agents and arrived > MOST_REQUESTS / 100 + 10 * load.agents and arrived > 2 * MOST_REQUESTS * share:
                raise _too_long(load, arrived / max(share, 1e-12))
            if load.least_requests:
                share = min(share, arrived / (2 * load.least_requests), 0.99)
            advance(share - done)
            done = share

        if not load.agents:
            cluster.run(_FOR_EVER, requests, report)
            return load, cluster.totals(0)
        totals = {}
        for moment in sorted({each for attempt in attempts.values() for each in attempt.measured_us}):
            if not cluster.run(moment - 1, MOST_REQUESTS, report):
                raise _too_long(load, cluster.totals(0)[0] / max(done, 1e-12))
            totals[moment] = cluster.totals(moment - 1)
            if moment in attempts:
                measured = attempts[moment], totals[moment] - totals[attempts[moment].measured_us[0]]
                if measured[1][0] >= load.least_requests:
                    break
        return measured
