"""Tests whether the published study's three policies (`hazard`, `cost` and `session`) beat LRU."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from kvsim.analysis.compare import PolicyResult, PolicySet, compare, overflow_warnings
from kvsim.analysis.intervals import BETTER, UNDECIDED, WORSE, Bootstrap, PairedIntervals, replay_count
from kvsim.cache._cache import Departure
from kvsim.plain import INLINE
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay
from kvsim.stats import total
from kvsim.study.experiment import ExperimentResult, StudyTrace

CANDIDATES = ["ttl", "lfu", "hazard", "cost", "session"]
POLICIES = ["lru", *CANDIDATES, "belady"]
# The cache sizes, in blocks, for each of `StudyTrace.scopes`.
SIZES = {
    "40 sessions": (8_000, 20_000, 50_000),
    "all sessions": (75_000, 100_000, 200_000),
    "whole trace": (2_000, 8_000, 20_000, 50_000),
}
_VERDICT_PHRASES = {BETTER: "better", WORSE: "worse", UNDECIDED: "not distinguishable"}


@dataclass(frozen=True, kw_only=True)
class AblationRow:
    """One policy at one cache size. `intervals` compares its recompute cost with LRU's."""

    scope: str
    capacity_blocks: int
    policy: str
    block_hit_rate: float | None
    gap_closed: float | None
    overflow_blocks: int
    intervals: PairedIntervals = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class ExpiryRow:
    """What the `ttl` policy's timer did at one cache size.

    `times_fired` counts the requests that had blocks expire. `expired_share` is of all blocks that left the cache.
    """

    scope: str
    capacity_blocks: int
    times_fired: int
    expired_blocks: int
    expired_share: float
    requests_that_lost_hits: int


def ablation(data: StudyTrace) -> ExperimentResult[AblationRow]:
    """Compare each policy's recompute cost with LRU's, at each cache size of each scope."""
    rows: list[AblationRow] = []
    expiries: list[ExpiryRow] = []
    method = []
    warnings = []
    for scope, trace in data.scopes.items():
        scenario = ReplayScenario.of(trace)
        sizes = SIZES[scope]
        policy_set = PolicySet.of_builtins(POLICIES, scenario.schedule, len(sizes) * replay_count(trace))
        results = compare(scenario, policy_set, sizes, jobs=data.jobs)
        bootstrap = Bootstrap.of(scenario, policy_set, results, jobs=data.jobs, pool=data.trace)
        lru_by_size = {result.capacity: result for result in results if result.factory is policy_set.lru}
        for result in results:
            lru = lru_by_size[result.capacity]
            rows.append(
                AblationRow(
                    scope=scope,
                    capacity_blocks=result.capacity,
                    policy=result.row.policy,
                    block_hit_rate=result.row.measures.block_hit_rate,
                    gap_closed=result.row.gap_closed,
                    overflow_blocks=result.row.measures.overflow_blocks,
                    intervals=bootstrap.against(result, lru),
                )
            )
            if result.row.policy == "ttl":
                expiries.append(_count_expiries(scope, scenario, result, lru))
        method.append(
            f'The rows marked "{scope}" replay {len(trace):,} requests. Their intervals are paired, and come from '
            f"{bootstrap.method}."
        )
        warnings += overflow_warnings([result.row for result in results])

    num_sizes_with_expiry = sum(1 for row in expiries if row.expired_blocks)
    findings = [_policy_finding(policy, rows) for policy in CANDIDATES]
    findings.append(f"The 300 s TTL made blocks expire at {num_sizes_with_expiry} of {len(expiries)} sizes.")
    return ExperimentResult(
        question="Do the published study's three eviction policies beat LRU? `hazard` evicts the blocks whose session "
        "is least likely to return, `cost` also weighs what they cost to recompute, and `session` does that a whole "
        "session at a time. A 300 s TTL and LFU are there for comparison.",
        findings=findings + warnings,
        method=method,
        rows=rows,
        more_tables={"ablation-ttl": expiries},
    )


def _count_expiries(scope: str, scenario: ReplayScenario, ttl: PolicyResult, lru: PolicyResult) -> ExpiryRow:
    """Replay the `ttl` policy again, recording why each block left the cache."""
    departures = replay(scenario.schedule, ttl.factory, ttl.capacity, record=True).departures
    num_blocks = departures["stop"] - departures["start"]
    has_expired = departures["departure"] == Departure.EXPIRED
    expired_blocks = total(num_blocks[has_expired])
    removed_blocks = total(num_blocks[departures["departure"] != Departure.TRACE_ENDED])
    return ExpiryRow(
        scope=scope,
        capacity_blocks=ttl.capacity,
        times_fired=len(np.unique(departures["last_user"][has_expired])),
        expired_blocks=expired_blocks,
        expired_share=expired_blocks / max(removed_blocks, 1),
        requests_that_lost_hits=int(np.count_nonzero(ttl.hit_blocks < lru.hit_blocks)),
    )


def _policy_finding(policy: str, rows: list[AblationRow]) -> str:
    """Return at how many sizes the policy is better or worse than LRU, and the range of its cost."""
    comparisons = [row.intervals for row in rows if row.policy == policy]
    num_sizes = Counter(comparison.verdict for comparison in comparisons)
    verdicts = [
        f"{phrase} at {num_sizes[verdict]}" for verdict, phrase in _VERDICT_PHRASES.items() if num_sizes[verdict]
    ]
    if len(verdicts) == 1:
        tally = f"{_VERDICT_PHRASES[comparisons[0].verdict]} at all {len(comparisons)} sizes"
    else:
        tally = f"{' and '.join(verdicts)} of the {len(comparisons)} sizes"
    finding = f"Against LRU, `{policy}` is {tally}."
    if ratios := [comparison.cost_ratio for comparison in comparisons if comparison.cost_ratio]:
        finding += f" Its recompute cost is {min(ratios):.2f} to {max(ratios):.2f} times LRU's."
    return finding
