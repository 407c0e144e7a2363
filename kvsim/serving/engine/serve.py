"""Simulates one set-up of the engine under one load."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import sub
from typing import NamedTuple

import numpy as np

from kvsim.errors import KvsimError
from kvsim.policy.caches import CacheMaker, RequestLayout, WithoutColumns
from kvsim.policy.failure import HookFailure
from kvsim.policy.rule_contracts import TIER_POLICY_SETTINGS
from kvsim.progress import progress
from kvsim.serving.engine._cluster import Cluster
from kvsim.serving.engine.assembly import Assembly
from kvsim.serving.engine.spec import Engine
from kvsim.serving.rules._router_caller import HELD
from kvsim.serving.rules.watchdog import stopping_endless_calls
from kvsim.serving.signals import withheld_signals
from kvsim.serving.tiers import Tier
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.chains import Chains
from kvsim.trace.trace import Trace

MAX_SIMULATED_REQUESTS = 10_000_000
# A step's time is summed in 64-bit picoseconds. This is about 53 days.
_MAX_STEP_PS = 2**62
# No real cache holds more tokens than this.
_MAX_TOKENS_IN_A_BATCH = 2**34


class WrittenPrompts(NamedTuple):
    """The prompts that were written to one cache of a tier, in order."""

    chains: Chains
    held_blocks: np.ndarray
    """By prompt: how many of its blocks the cache had already. Under write-back, those on the GPU count too."""


@dataclass(frozen=True, kw_only=True)
class Served:
    """The raw result of a simulation. The steps and the three times cover the measured period alone."""

    jobs: np.ndarray
    """A record for each arrival, in order. `Job`, in `workload/_traffic.pxd`, explains the fields."""
    trace: Trace
    """The trace whose rows the jobs name. It includes the requests for summaries that compaction adds."""
    engine: Engine
    load: Load
    """The load as it was measured: its warm-up and duration may have been doubled."""
    steps: int
    """Summed over the replicas."""
    busy_us: float
    """How long the mean replica spent in steps."""
    prefill_us: float
    """The part of `busy_us` that prefills added."""
    loading_us: float
    """The part of `busy_us` that loads from the tiers added."""
    seconds: float
    """The real time that simulating took."""
    written_prompts: dict[Tier, list[WrittenPrompts]]
    """For each cache of each tier. It is empty unless `keep_written` was asked for."""

    @property
    def measured_us(self) -> tuple[int, int]:
        """Return the start and the end of the measured period."""
        if self.load.agents:
            return self.load.measured_us
        return int(self.jobs["arrival"][0]), int(self.jobs["finish"].max())

    @property
    def taken(self) -> np.ndarray:
        """Return, by arrival, whether the engine accepted it. A router may still be holding it."""
        return (self.jobs["replica"] >= 0) | (self.jobs["replica"] == HELD)


class _Totals(NamedTuple):
    """What all the replicas together have done."""

    arrivals: int
    steps: int
    busy_us: int
    prefill_us: int
    loading_us: int

    def since(self, earlier: "_Totals") -> "_Totals":
        return _Totals(*map(sub, self, earlier))


def serve(workload: Workload, engine: Engine, load: Load, seed: int = 0, keep_written: bool = False) -> Served:
    """Simulate the engine serving the workload, and return what became of each request."""
    rejected = engine.rejects(workload)
    _check_policies_are_online(engine)
    _check_some_request_fits(workload, engine, rejected)
    _check_step_times(engine, longest_request=int(workload.tokens[~rejected].max()))
    withheld = withheld_signals(engine.setup.withhold)
    layout: RequestLayout = WithoutColumns(workload.trace.block_size) if "columns" in withheld else workload.trace

    def simulate(cache_maker: CacheMaker) -> Served:
        traffic = workload.traffic(load, rejected, seed, engine.setup.reuses_outputs)
        traffic.withhold(withheld)
        started = time.perf_counter()
        assembly = Assembly(traffic=traffic, cache_maker=cache_maker, seed=seed, columns=layout.extra_columns)
        cluster = assembly.build_cluster(engine, rejected)
        try:
            with stopping_endless_calls(list(assembly.rules)):
                measured_load, totals = _run(cluster, workload, load)
        except (Exception, SystemExit) as error:
            _blame_running_rule(assembly, error)
            raise
        finally:
            assembly.close()
        num_replicas = len(assembly.replicas)
        return Served(
            jobs=cluster.take_jobs(),
            trace=workload.trace,
            engine=engine,
            load=measured_load,
            steps=totals.steps,
            busy_us=totals.busy_us / num_replicas,
            prefill_us=totals.prefill_us / num_replicas,
            loading_us=totals.loading_us / num_replicas,
            seconds=time.perf_counter() - started,
            written_prompts=_written_prompts(assembly) if keep_written else {},
        )

    policies = engine.policies
    tier_policies = {tier: policies[setting] for tier, setting in TIER_POLICY_SETTINGS.items() if setting in policies}
    maker = CacheMaker(engine.policy, layout, engine.attention_length, tier_policies)
    return maker.drive(simulate, seed, engine.calls_rules)


def _written_prompts(assembly: Assembly) -> dict[Tier, list[WrittenPrompts]]:
    return {
        tier: [WrittenPrompts(*writer.written_prompts()) for writer in writers]
        for tier, writers in assembly.writers.items()
    }


def check_length(workload: Workload, load: Load) -> None:
    """Raise if the agents are expected to send more requests than one simulation may hold."""
    if load.agents and (requests := workload.expected_requests(load)) > MAX_SIMULATED_REQUESTS:
        raise _too_many_requests(load, requests)


def _run(cluster: Cluster, workload: Workload, load: Load) -> tuple[Load, _Totals]:
    """Run the cluster. Return the load as it was measured, and the totals over the measured period."""
    with progress("simulating", 1) as advance:
        tracker = _ProgressTracker(load, len(workload.trace), advance)
        if not load.agents:
            cluster.run(Load.NEVER, len(workload.trace), tracker.report)
            return load, _Totals(**cluster.totals(0))
        # The estimate is rough, and a quick engine serves more.
        cluster.reserve_jobs(min(2 * workload.expected_requests(load), MAX_SIMULATED_REQUESTS))
        return _run_agents(cluster, load, tracker)


def _run_agents(cluster: Cluster, load: Load, tracker: "_ProgressTracker") -> tuple[Load, _Totals]:
    """Run to the end of the first of the load's attempts whose measured period has enough arrivals, or of the last.

    One simulation serves all the attempts. It pauses to take totals wherever one of their periods starts or ends.
    """
    attempt_ending_at = {attempt.measured_us[1]: attempt for attempt in load.attempts()}
    boundaries = {boundary for attempt in attempt_ending_at.values() for boundary in attempt.measured_us}
    totals_before: dict[int, _Totals] = {}
    for boundary in sorted(boundaries):
        if not cluster.run(boundary - 1, MAX_SIMULATED_REQUESTS, tracker.report):
            raise _too_many_requests(load, _extrapolate(cluster.num_jobs, tracker.share_done))
        totals_before[boundary] = _Totals(**cluster.totals(boundary - 1))
        if boundary in attempt_ending_at:
            attempt = attempt_ending_at[boundary]
            measured = totals_before[boundary].since(totals_before[attempt.measured_us[0]])
            if measured.arrivals >= load.least_requests:
                break
    return attempt, measured


@dataclass
class _ProgressTracker:
    """Moves the progress bar, and stops a simulation that is bound to exceed `MAX_SIMULATED_REQUESTS`."""

    load: Load
    trace_length: int
    advance: Callable[[float], None]
    share_done: float = 0.0

    def report(self, now: int, num_arrived: int) -> None:
        load = self.load
        if load.agents:
            share = now / load.measured_us[1]
            # An engine that is quicker than expected shows it long before it gets to the limit.
            rate_is_known = num_arrived > MAX_SIMULATED_REQUESTS / 100 + 10 * load.agents
            if rate_is_known and num_arrived > 2 * MAX_SIMULATED_REQUESTS * share:
                raise _too_many_requests(load, _extrapolate(num_arrived, share))
        else:
            share = num_arrived / self.trace_length
        if load.least_requests:
            # The duration may yet be doubled.
            share = min(share, num_arrived / (2 * load.least_requests), 0.99)
        self.advance(share - self.share_done)
        self.share_done = share


def _extrapolate(num_arrived: int, share_done: float) -> float:
    """Return how many requests would arrive in the whole simulation, at the rate so far."""
    return num_arrived / max(share_done, 1e-12)


def _too_many_requests(load: Load, requests: float) -> KvsimError:
    rounded = float(f"{requests:.2g}")
    return KvsimError(
        f"--agents {load.agents} would make about {rounded:,.0f} requests in "
        f"{load.warmup + load.duration:,.0f} s, and the limit is {MAX_SIMULATED_REQUESTS:,}; give a shorter --duration"
    )


def _blame_running_rule(assembly: Assembly, error: BaseException) -> None:
    """If the error came from a router or an admission rule, raise one that names the rule and its hook."""
    for caller, factory in assembly.rules.items():
        if caller.running:
            raise HookFailure(error, factory, caller.rule, caller.running, caller.request) from None


def _check_policies_are_online(engine: Engine) -> None:
    for policy in engine.policies.values():
        if policy.offline:
            raise KvsimError(
                f"policy {policy.name} is offline, and cannot run in an engine: there the order of requests "
                "depends on the policy, so no future is known beforehand. `kvsim run` takes it"
            )


def _check_some_request_fits(workload: Workload, engine: Engine, rejected: np.ndarray) -> None:
    if not rejected.all():
        return
    trace = workload.trace
    limits = f"{engine.rank_capacity * trace.block_size:,} tokens of cache"
    if engine.setup.max_model_len:
        limits += f" and --max-model-len {engine.setup.max_model_len:,}"
    lengths = workload.tokens[trace.input_tokens > 0]
    reason = f"the shortest has {lengths.min():,} tokens, against {limits}" if len(lengths) else "no prompt has a token"
    raise KvsimError(f"every request of {trace.label} would be rejected: {reason}")


def _check_step_times(engine: Engine, longest_request: int) -> None:
    """Raise if the longest possible step would overflow the engine's sums."""
    times = engine.step_time
    token_budget, max_num_seqs = engine.step_limits
    context_tokens = min(max_num_seqs * longest_request, _MAX_TOKENS_IN_A_BATCH)
    load_token_ps = max((tier.token_ps for tier in engine.tiers), default=0)
    reading_ps = context_tokens * (load_token_ps + times.kv_read_ps + times.prefix_read_ps + times.span_read_ps)
    attention_pairs = longest_request * min(token_budget, context_tokens)
    attention_ps = attention_pairs * (times.attention_pair_ps + times.span_pair_ps)
    if reading_ps + attention_ps > _MAX_STEP_PS:
        raise KvsimError("a single step could take over 50 days; check the units of the step times")
