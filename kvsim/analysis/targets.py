"""When one simulation keeps a target. `confirmation.py` says how many must, before a set-up is accepted.

No request may be rejected, those of sessions that no agent draws included. Both the mean and the p90 of TTFT are
held against `ttft`, since a rule that makes a few requests wait for hours has a fine p90. `tpot` is held against p90.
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
    return {name: seconds[name] / most for name, most in allowed.items() if most}


def latency_over_target(target: TargetOptions, measures: ServingMeasures) -> float:
    """Return the worst latency as a multiple of its target. One simulation keeps the target if that is at most 1."""
    return max(latencies_over_target(target, measures).values())


def broken_targets(target: TargetOptions, measures: ServingMeasures) -> list[str]:
    """Return the names of the latencies that are over their target or, if none is, of the one that is nearest."""
    latencies = latencies_over_target(target, measures)
    return [name for name in latencies if latencies[name] > 1] or [max(latencies, key=latencies.__getitem__)]


def check_can_keep_a_target(scenario: Scenario) -> None:
    if reason := rejections(scenario):
        raise KvsimError(f"no load keeps a target here, since {reason}")


def too_long_for_the_cache(scenario: Scenario) -> int:
    prefill = scenario.engine.prefill and scenario.engine.prefill._replace(capacity=UNLIMITED)
    return scenario.rejected - int(
        replace(scenario.engine, capacity=UNLIMITED, prefill=prefill).rejects(scenario.workload).sum()
    )


def rejections(scenario: Scenario) -> str:
    """How many of the trace's requests are rejected, why, and what would help; or nothing."""
    if not (rejected := scenario.rejected):
        return ""
    workload, limit = scenario.workload, scenario.engine.setup.max_model_len
    engine, trace = scenario.engine, workload.trace
    room = min(engine.rank_capacity, engine.entry.rank_capacity) * trace.block_size
    empty, for_cache = np.count_nonzero(trace.input_tokens == 0), too_long_for_the_cache(scenario)
    longest = (int(workload.tokens.max()) + trace.block_size) * max(engine.ranks, engine.entry.ranks)
    remedies = (
        (
            rejected - empty - for_cache,
            f"are longer than the {limit or 0:,}-token context: with --overlong compact, their agents compact instead",
        ),
        (
            for_cache,
            f"are longer than a {'rank' if engine.ranks > 1 else 'replica'}'s cache of {room:,} tokens: "
            f"give --capacity {longest}-tokens, or --max-model-len {room} --overlong compact",
        ),
        (empty, "have no prompt: take them out of the log"),
    )
    reasons = ". ".join(f"{count:,} {words}" for count, words in remedies if count)
    return f"{rejected:,} of the trace's {len(trace):,} requests are rejected. {reasons}"
