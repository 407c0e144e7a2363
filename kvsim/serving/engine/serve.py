"""Runs one simulation: one set-up of the engine under one load."""

import time
from dataclasses import KW_ONLY, dataclass

import numpy as np

from kvsim.errors import KvsimError
from kvsim.policy.caches import CacheMaker
from kvsim.policy.failure import HookFailure
from kvsim.progress import progress
from kvsim.serving.engine._cluster import Cluster
from kvsim.serving.engine.assembly import Assembly
from kvsim.serving.engine.spec import Engine
from kvsim.serving.rules._router_caller import HELD
from kvsim.serving.rules.watchdog import stopping_endless_calls
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.trace import Trace

MOST_REQUESTS = 10_000_000
_FOR_EVER = 2**62


@dataclass(frozen=True)
class Served:
    """`jobs` has a `Job` of `_traffic.pxd` for each arrival. Times are a replica's mean, over the measured time."""

    jobs: np.ndarray
    engine: Engine
    load: Load
    steps: int
    busy_us: float
    prefill_us: float
    loading_us: float
    _: KW_ONLY
    seconds: float
    trace: Trace
    """The one whose rows the jobs name, with its summaries."""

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
        assembly = Assembly(traffic, maker, seed, workload.trace.extra_columns)
        cluster, rules = assembly.cluster(engine, rejected), assembly.rules
        if load.agents:
            # The estimate is rough, and a quick engine serves more.
            cluster.reserve_jobs(min(2 * workload.expected_requests(load), MOST_REQUESTS))
        try:
            with stopping_endless_calls(list(rules)):
                measured, totals = _run(cluster, load, len(workload.trace))
        except (Exception, SystemExit) as error:
            for rule, factory in rules.items():
                if rule.running:
                    raise HookFailure(error, factory, rule.rule, rule.running, rule.request) from None
            raise
        finally:
            assembly.close()
        seconds = time.perf_counter() - started
        steps, shares = int(totals[1]), (totals[2:] / len(assembly.replicas)).tolist()
        jobs = cluster.take_jobs()
        return Served(jobs, engine, measured, steps, *shares, seconds=seconds, trace=workload.trace)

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
        limits = f"{engine.rank_capacity * trace.block_size:,} tokens of cache"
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
