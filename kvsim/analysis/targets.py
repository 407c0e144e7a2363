"""Decides whether one simulation keeps a latency target. `confirmation.py` decides how many simulations must.

No request of the trace may be rejected, even in a session that no agent happens to draw. Both the mean and the p90 of
TTFT must be within `ttft`, since a rule that makes a few requests wait for hours still has a good p90. The p90 of TPOT
must be within `tpot`.
"""

import math
from dataclasses import replace

import numpy as np

from kvsim.errors import KvsimError
from kvsim.serving.measures import ServingMeasures
from kvsim.serving.scenario import Scenario
from kvsim.settings import TargetOptions
from kvsim.sizes import UNLIMITED


def latencies_over_target(target: TargetOptions, measures: ServingMeasures) -> dict[str, float]:
    """Return "ttft" and "tpot", where they have a target, as multiples of it.

    Both are infinite if a request was rejected, or if none finished.
    """
    seconds = {
        "ttft": max(measures.mean_ttft_seconds or 0, measures.p90_ttft_seconds or 0),
        "tpot": measures.p90_tpot_seconds or 0,
    }
    if measures.rejected or not measures.requests_per_hour:
        seconds = dict.fromkeys(seconds, math.inf)
    allowed = {"ttft": target.ttft, "tpot": target.tpot}
    return {name: seconds[name] / limit for name, limit in allowed.items() if limit}


def latency_over_target(target: TargetOptions, measures: ServingMeasures) -> float:
    """Return the worst latency as a multiple of its target. One simulation keeps the target if that is at most 1."""
    return max(latencies_over_target(target, measures).values())


def broken_targets(target: TargetOptions, measures: ServingMeasures) -> list[str]:
    """Return the names of the latencies that are over their target or, if none is, of the one that is nearest."""
    latencies = latencies_over_target(target, measures)
    return [name for name in latencies if latencies[name] > 1] or [max(latencies, key=latencies.__getitem__)]


def check_can_keep_a_target(scenario: Scenario) -> None:
    """Raise KvsimError if the engine rejects any of the trace's requests, since no load then keeps a target."""
    if reason := rejections(scenario):
        raise KvsimError(f"no load keeps a target here, since {reason}")


def too_long_for_the_cache(scenario: Scenario) -> int:
    """Return how many of the trace's requests are rejected only because they do not fit in the cache."""
    prefill = scenario.engine.prefill and scenario.engine.prefill._replace(capacity=UNLIMITED)
    unlimited_engine = replace(scenario.engine, capacity=UNLIMITED, prefill=prefill)
    return scenario.rejected - int(unlimited_engine.rejects(scenario.workload).sum())


def rejections(scenario: Scenario) -> str:
    """Return a message that says how many requests are rejected, why, and what would help. It is empty if none is."""
    if not scenario.rejected:
        return ""
    engine = scenario.engine
    trace = scenario.workload.trace
    num_empty = np.count_nonzero(trace.input_tokens == 0)
    num_over_cache = too_long_for_the_cache(scenario)
    num_over_context = scenario.rejected - num_empty - num_over_cache

    reasons = []
    if num_over_context:
        reasons.append(
            f"{num_over_context:,} are longer than the {engine.setup.max_model_len or 0:,}-token context: "
            "with --overlong compact, their agents compact instead"
        )
    if num_over_cache:
        cache_owner = "rank" if engine.ranks > 1 else "replica"
        cache_tokens = min(engine.rank_capacity, engine.entry.rank_capacity) * trace.block_size
        needed_tokens_per_rank = int(scenario.workload.tokens.max()) + trace.block_size
        needed_tokens = needed_tokens_per_rank * max(engine.ranks, engine.entry.ranks)
        reasons.append(
            f"{num_over_cache:,} are longer than a {cache_owner}'s cache of {cache_tokens:,} tokens: "
            f"give --capacity {needed_tokens}-tokens, or --max-model-len {cache_tokens} --overlong compact"
        )
    if num_empty:
        reasons.append(f"{num_empty:,} have no prompt: take them out of the log")
    return f"{scenario.rejected:,} of the trace's {len(trace):,} requests are rejected. {'. '.join(reasons)}"
