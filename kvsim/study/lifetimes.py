"""The TTL-bound regime: room is unlimited, and the price is memory held over time. Does prediction pay?"""

from dataclasses import dataclass

import numpy as np

from kvsim.parallel import parallel_map
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.sizes import UNLIMITED
from kvsim.stats import ratio
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.trace.trace import SECOND

TTLS = (10, 30, 60, 120, 300, 600, 1800, 3600, 14_400)
PATIENCES = (100, 200, 300, 500, 1000, 3000, 10_000, 30_000)
FIXED, PREDICTED, OFFLINE = "fixed TTL", "hazard-chosen TTL", "offline best"


@dataclass(frozen=True)
class LifetimeRow:
    rule: str
    seconds: int
    block_seconds: int
    recomputed_tokens: int
    recomputed_vs_fixed: float | None = None


def holding(scenario: ReplayScenario, factory: PolicyFactory) -> tuple[int, float, float]:
    """Recomputed tokens, block-seconds held until the trace ends, and the part of those that led to no hit."""
    schedule = scenario.schedule
    result = replay(schedule, factory, UNLIMITED, record=True)
    gone = result.departures
    blocks, left_at = gone["stop"] - gone["start"], gone["time"] / SECOND
    entered = (schedule.chains.length - result.hit_blocks) * (schedule.trace.arrival / SECOND)
    wasted = blocks * (left_at - schedule.end[gone["last_user"]] / SECOND)
    recomputed = scenario.measure(result.hit_blocks).recomputed_tokens
    return recomputed, float((blocks * left_at).sum() - entered.sum()), float(wasted.sum())


def _fixed_ttl_with(scenario: ReplayScenario, block_seconds: float) -> int:
    """The recomputed tokens of the longest fixed TTL that holds no more memory."""
    low, high, recomputed = 0.01, 1e6, holding(scenario, builtin("ttl:seconds=0"))[0]
    while high > 1.005 * low:
        middle = (low * high) ** 0.5
        tokens, held, _ = holding(scenario, builtin(f"ttl:seconds={middle}"))
        low, high, recomputed = (middle, high, tokens) if held <= block_seconds else (low, middle, recomputed)
    return recomputed


def lifetimes(data: StudyTrace) -> ExperimentResult[LifetimeRow]:
    scenario = ReplayScenario.of(data.trace)

    def predicted(patience: int) -> LifetimeRow:
        requests = len(PATIENCES) * len(data.trace)
        tokens, held, _ = holding(
            scenario, prepare(builtin(f"hazard-ttl:patience={patience}"), scenario.schedule, requests)
        )
        return LifetimeRow(PREDICTED, patience, round(held), tokens, ratio(tokens, _fixed_ttl_with(scenario, held)))

    fixed = {seconds: holding(scenario, builtin(f"ttl:seconds={seconds}")) for seconds in TTLS}
    chosen = parallel_map(predicted, PATIENCES, data.jobs, "lifetimes")
    rows = [LifetimeRow(FIXED, seconds, round(held), tokens) for seconds, (tokens, held, _) in fixed.items()] + chosen
    # Keeping exactly the blocks that return within a limit is the best trade. It hits what that TTL hits.
    rows += [
        LifetimeRow(OFFLINE, seconds, round(held - wasted), tokens) for seconds, (tokens, held, wasted) in fixed.items()
    ]

    ratios = [each.recomputed_vs_fixed for each in chosen if each.recomputed_vs_fixed is not None]
    median = float(np.median(ratios))
    answer = "pays" if median < 0.95 else "does not pay" if median > 0.99 else "pays little"
    _, held, wasted = fixed[300]
    findings = [
        f"Prediction {answer}: for the same memory, a hazard-chosen TTL recomputes {min(ratios):.2f} to "
        f"{max(ratios):.2f} times what a fixed one does (median {median:.2f}).",
        f"The offline best hits what a 300 s TTL hits with {1 - wasted / held:.0%} of its memory.",
    ]
    method = (
        "Memory is block-seconds, pinned or idle, until the trace ends. `seconds` is the TTL; for `hazard-ttl`, the "
        "holding time that a hit is worth; and for the offline best, the longest gap that it keeps a block through. "
        "Prediction is said to pay if the median ratio is under 0.95."
    )
    return ExperimentResult(rows, method, findings)
