"""After how long an idle gap does LRU's recompute happen?"""

from dataclasses import dataclass
from itertools import zip_longest

from kvsim.analysis.compare import Lineup, compare, overflow_warnings
from kvsim.analysis.gaps import GAP_LABELS, by_gap
from kvsim.replay.measures import ReplayScenario
from kvsim.stats import ratio
from kvsim.study import published
from kvsim.study.experiment import STUDY_BLOCK_SIZE, ExperimentResult, StudyTrace


@dataclass(frozen=True)
class GapRow:
    scope: str
    idle_gap: str
    recomputed_tokens: int
    recomputed_share: float | None
    first_time_tokens: int
    first_time_share: float | None
    study_share: float | None


def gap(data: StudyTrace) -> ExperimentResult[GapRow]:
    capacity = published.GAP_CAPACITY * STUDY_BLOCK_SIZE // data.trace.block_size
    rows: list[GapRow] = []
    findings = []
    for scope, trace in data.scopes.items():
        scenario = ReplayScenario.of(trace)
        lru = compare(scenario, Lineup.of_builtins(["lru"], scenario.schedule, 1), [capacity])[0]
        recomputed = by_gap(trace, scenario.ceiling_tokens - scenario.hit_tokens(lru.hit_blocks))
        first_time = by_gap(trace, scenario.input_tokens - scenario.ceiling_tokens)
        all_recomputed, all_first_time = sum(recomputed.values()), sum(first_time.values())
        for label, study in zip_longest(GAP_LABELS, published.GAP_SHARES):
            again, new = recomputed[label], first_time[label]
            rows.append(
                GapRow(scope, label, again, ratio(again, all_recomputed), new, ratio(new, all_first_time), study)
            )
        if all_recomputed:
            shares = [tokens / all_recomputed for tokens in recomputed.values()]
            findings.append(
                f"{scope.capitalize()}: {shares[0]:.1%} of recomputed tokens follow a gap under 10 s, and "
                f"{sum(shares[3:6]):.1%} one over 5 min. First-time tokens are "
                f"{all_first_time / (all_first_time + all_recomputed):.1%} of all computed."
            )
        findings += overflow_warnings([lru.row])
    method = (
        f"LRU at {capacity:,} blocks, which hold as many tokens as the study's. First-time tokens are those "
        "that an unlimited cache would compute too. Each of our share columns sums to 100%; the study's to 78%."
    )
    return ExperimentResult(rows, method, findings)
