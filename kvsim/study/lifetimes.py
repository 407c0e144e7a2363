"""Tests whether predicting each request's TTL beats a fixed one, when room is unlimited but memory costs by time."""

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

TTL_SECONDS = (10, 30, 60, 120, 300, 600, 1800, 3600, 14_400)
# Values of `hazard-ttl`'s patience, which is how long it is worth holding a block for one hit.
PATIENCE_SECONDS = (100, 200, 300, 500, 1000, 3000, 10_000, 30_000)
FIXED = "fixed TTL"
PREDICTED = "hazard-chosen TTL"
OFFLINE = "offline best"
# Limits on the median ratio of recomputed tokens, predicted over fixed. Between the two, prediction "pays little".
_PAYS_BELOW = 0.95
_DOES_NOT_PAY_ABOVE = 0.99
# The search for a fixed TTL ends when its upper bound is within this factor of its lower one.
_SEARCH_PRECISION = 1.005


@dataclass(frozen=True, kw_only=True)
class LifetimeRow:
    """The memory held and the tokens recomputed under one rule.

    `seconds` is the rule's parameter. `recomputed_vs_fixed` compares with a fixed TTL that holds as much memory.
    """

    rule: str
    seconds: int
    block_seconds: int
    recomputed_tokens: int
    recomputed_vs_fixed: float | None = None


@dataclass(frozen=True, kw_only=True)
class _HoldingCost:
    """What a policy costs in an unlimited cache. Block-seconds are wasted if they lead to no later hit."""

    recomputed_tokens: int
    block_seconds: float
    wasted_block_seconds: float


def lifetimes(data: StudyTrace) -> ExperimentResult[LifetimeRow]:
    """Compare fixed TTLs, predicted TTLs, and the best that could be done with knowledge of the future."""
    scenario = ReplayScenario.of(data.trace)

    def predicted_row(patience: int) -> LifetimeRow:
        num_requests = len(PATIENCE_SECONDS) * len(data.trace)
        policy = prepare(builtin(f"hazard-ttl:patience={patience}"), scenario.schedule, num_requests)
        cost = _holding_cost(scenario, policy)
        return LifetimeRow(
            rule=PREDICTED,
            seconds=patience,
            block_seconds=round(cost.block_seconds),
            recomputed_tokens=cost.recomputed_tokens,
            recomputed_vs_fixed=ratio(cost.recomputed_tokens, _recomputed_by_fixed_ttl(scenario, cost.block_seconds)),
        )

    cost_by_ttl = {ttl: _holding_cost(scenario, builtin(f"ttl:seconds={ttl}")) for ttl in TTL_SECONDS}
    fixed_rows = [
        LifetimeRow(
            rule=FIXED, seconds=ttl, block_seconds=round(cost.block_seconds), recomputed_tokens=cost.recomputed_tokens
        )
        for ttl, cost in cost_by_ttl.items()
    ]
    predicted_rows = parallel_map(predicted_row, PATIENCE_SECONDS, data.jobs, "lifetimes")
    # The best trade is to keep exactly the blocks that return within some time. That hits what a TTL of that length
    # hits, and wastes no memory.
    offline_rows = [
        LifetimeRow(
            rule=OFFLINE,
            seconds=ttl,
            block_seconds=round(cost.block_seconds - cost.wasted_block_seconds),
            recomputed_tokens=cost.recomputed_tokens,
        )
        for ttl, cost in cost_by_ttl.items()
    ]

    useful_share = 1 - cost_by_ttl[300].wasted_block_seconds / cost_by_ttl[300].block_seconds
    return ExperimentResult(
        question="An API provider's cache has no fixed size: it keeps each prompt for a time to live (TTL), and the "
        "cost is the memory held over that time. Does it pay to predict a TTL for each request, instead of giving "
        "all the same one?",
        findings=[
            _prediction_finding(predicted_rows),
            f"A rule that knew the future would get all the hits of a 300 s TTL with {useful_share:.0%} of its memory.",
        ],
        method=[
            "The cache is unlimited. Memory counts every block, pinned or idle, until it expires or the trace ends. "
            f"The predictions are those of `hazard-ttl`, with {len(PATIENCE_SECONDS)} settings. Prediction is said to "
            f"pay if the median of their ratios to a fixed TTL is under {_PAYS_BELOW}."
        ],
        rows=[*fixed_rows, *predicted_rows, *offline_rows],
    )


def _prediction_finding(predicted_rows: list[LifetimeRow]) -> str:
    ratios = [row.recomputed_vs_fixed for row in predicted_rows if row.recomputed_vs_fixed is not None]
    median = float(np.median(ratios))
    if median < _PAYS_BELOW:
        verdict = "pays"
    elif median > _DOES_NOT_PAY_ABOVE:
        verdict = "does not pay"
    else:
        verdict = "pays little"
    return (
        f"Prediction {verdict}. For the same memory, predicted TTLs recompute {median:.2f} times as many tokens as a "
        f"fixed one. That is the median over their settings, which range from {min(ratios):.2f} to {max(ratios):.2f}."
    )


def _holding_cost(scenario: ReplayScenario, policy: PolicyFactory) -> _HoldingCost:
    """Replay a policy in an unlimited cache, and return the memory that it holds until the trace ends."""
    schedule = scenario.schedule
    result = replay(schedule, policy, UNLIMITED, record=True)
    departures = result.departures
    departed_blocks = departures["stop"] - departures["start"]
    departure_seconds = departures["time"] / SECOND
    inserted_blocks = schedule.chains.length - result.hit_blocks
    arrival_seconds = schedule.trace.arrival / SECOND
    # Every block that enters the cache also leaves it, so the total time held is the sum of the times at which
    # blocks leave, less the sum of the times at which they enter.
    block_seconds = (departed_blocks * departure_seconds).sum() - (inserted_blocks * arrival_seconds).sum()
    seconds_since_last_use = departure_seconds - schedule.end[departures["last_user"]] / SECOND
    return _HoldingCost(
        recomputed_tokens=scenario.measure(result.hit_blocks).recomputed_tokens,
        block_seconds=float(block_seconds),
        wasted_block_seconds=float((departed_blocks * seconds_since_last_use).sum()),
    )


def _recomputed_by_fixed_ttl(scenario: ReplayScenario, block_seconds: float) -> int:
    """Return the recomputed tokens of the longest fixed TTL that holds at most this much memory, by bisection."""
    low_seconds = 0.01
    high_seconds = 1e6
    recomputed_tokens = _holding_cost(scenario, builtin("ttl:seconds=0")).recomputed_tokens
    while high_seconds > _SEARCH_PRECISION * low_seconds:
        ttl = (low_seconds * high_seconds) ** 0.5
        cost = _holding_cost(scenario, builtin(f"ttl:seconds={ttl}"))
        if cost.block_seconds <= block_seconds:
            low_seconds = ttl
            recomputed_tokens = cost.recomputed_tokens
        else:
            high_seconds = ttl
    return recomputed_tokens
