"""Do the study's three policies beat LRU?"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from kvsim.analysis.compare import Lineup, PolicyResult, compare, overflow_warnings
from kvsim.analysis.intervals import BETTER, UNDECIDED, WORSE, Bootstrap, PairedIntervals, replay_count
from kvsim.cache._cache import Departure
from kvsim.plain import INLINE
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay
from kvsim.stats import total
from kvsim.study.experiment import ExperimentResult, StudyTrace

POLICIES = ["lru", "ttl", "lfu", "hazard", "cost", "session", "belady"]
SIZES = {
    "40 sessions": (8_000, 20_000, 50_000),
    "all sessions": (75_000, 100_000, 200_000),
    "whole trace": (2_000, 8_000, 20_000, 50_000),
}


@dataclass(frozen=True)
class AblationRow:
    scope: str
    capacity_blocks: int
    policy: str
    block_hit_rate: float | None
    gap_closed: float | None
    overflow_blocks: int
    intervals: PairedIntervals = field(metadata=INLINE)


@dataclass(frozen=True)
class ExpiryRow:
    scope: str
    capacity_blocks: int
    times_fired: int
    expired_blocks: int
    expired_share: float
    requests_that_lost_hits: int


def ablation(data: StudyTrace) -> ExperimentResult[AblationRow]:
    rows: list[AblationRow] = []
    expiries: list[ExpiryRow] = []
    methods, warnings = [], []
    for scope, trace in data.scopes.items():
        scenario, sizes = ReplayScenario.of(trace), SIZES[scope]
        lineup = Lineup.of_builtins(POLICIES, scenario.schedule, len(sizes) * replay_count(trace))
        results = compare(scenario, lineup, sizes, jobs=data.jobs)
        bootstrap = Bootstrap.of(scenario, lineup, results, jobs=data.jobs, pool=data.trace)
        lru = {result.capacity: result for result in results if result.factory is lineup.lru}
        for result in results:
            row, intervals = result.row, bootstrap.against(result, lru[result.capacity])
            figures = row.measures.block_hit_rate, row.gap_closed, row.measures.overflow_blocks
            rows.append(AblationRow(scope, result.capacity, row.policy, *figures, intervals))
            if row.policy == "ttl":
                expiries.append(_expiries(scope, scenario, result, lru[result.capacity]))
        methods.append(f"{scope.capitalize()}: {len(trace):,} requests; intervals from {bootstrap.method}.")
        warnings += overflow_warnings([result.row for result in results])

    findings = [_tally(policy, rows) for policy in POLICIES[1:-1]]
    fired = sum(row.expired_blocks > 0 for row in expiries)
    most = max(row.expired_share for row in expiries)
    findings.append(
        f"The TTL fired at {fired} of {len(expiries)} sizes, taking up to {most:.0%} of the blocks that left."
    )
    method = "Recompute cost is a multiple of LRU's, so lower is better, with a paired 95% interval. " + " ".join(
        methods
    )
    return ExperimentResult(rows, method, findings + warnings, {"ablation-ttl": expiries})


def _expiries(scope: str, scenario: ReplayScenario, ttl: PolicyResult, lru: PolicyResult) -> ExpiryRow:
    gone = replay(scenario.schedule, ttl.factory, ttl.capacity, record=True).departures
    blocks, expired = gone["stop"] - gone["start"], gone["departure"] == Departure.EXPIRED
    left = total(blocks[gone["departure"] != Departure.TRACE_ENDED])
    fired, lost = len(np.unique(gone["last_user"][expired])), int(np.count_nonzero(ttl.hit_blocks < lru.hit_blocks))
    return ExpiryRow(scope, ttl.capacity, fired, total(blocks[expired]), total(blocks[expired]) / max(left, 1), lost)


def _tally(policy: str, rows: list[AblationRow]) -> str:
    own = [row.intervals for row in rows if row.policy == policy]
    verdicts, ratios = (Counter(row.verdict for row in own), [row.cost_ratio for row in own if row.cost_ratio])
    counts = ", ".join(
        f"{verdict} at {verdicts[verdict]}" for verdict in (BETTER, WORSE, UNDECIDED) if verdicts[verdict]
    )
    return f"{policy} costs {min(ratios):.2f} to {max(ratios):.2f} times LRU: {counts} of {len(own)} sizes."
