"""When a service keeps its target. Every command that is given one goes by this.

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


def multiples(target: TargetOptions, measures: ServingMeasures) -> dict[str, float]:
    """Each latency as a multiple of its target. A run in which no request finished keeps none."""
    ttft = max(measures.mean_ttft_seconds or 0, measures.p90_ttft_seconds or 0)
    pairs = {"ttft": (ttft, target.ttft), "tpot": (measures.p90_tpot_seconds or 0, target.tpot)}
    served = measures.requests_per_hour and not measures.rejected
    return {name: found / most if served else math.inf for name, (found, most) in pairs.items() if most}


def strain(target: TargetOptions, measures: ServingMeasures) -> float:
    """The target is kept up to 1, by a scenario that has passed `check_can_keep_a_target`."""
    return max(multiples(target, measures).values())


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
