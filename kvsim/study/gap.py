"""Splits the tokens that LRU recomputes by how long the agent had been idle before the request."""

from dataclasses import dataclass
from itertools import zip_longest

from kvsim.analysis.compare import PolicySet, compare, overflow_warnings
from kvsim.analysis.gaps import GAP_LABELS, by_gap
from kvsim.replay.measures import ReplayScenario
from kvsim.stats import ratio
from kvsim.study import published
from kvsim.study.experiment import STUDY_BLOCK_SIZE, ExperimentResult, StudyTrace

# Which of GAP_LABELS are the gaps under 10 seconds, and which those over 5 minutes.
_SHORT_GAPS = GAP_LABELS[:1]
_LONG_GAPS = GAP_LABELS[3:6]


@dataclass(frozen=True, kw_only=True)
class GapRow:
    """The tokens computed after one range of idle gaps.

    Recomputed tokens had been cached before. First-time tokens are those that an unlimited cache would compute too.
    `study_share` is the published study's share of recomputed tokens.
    """

    scope: str
    idle_gap: str
    recomputed_tokens: int
    recomputed_share: float | None
    first_time_tokens: int
    first_time_share: float | None
    study_share: float | None


def gap(data: StudyTrace) -> ExperimentResult[GapRow]:
    """Replay LRU with a cache as large as the published study's, and attribute its work to idle gaps."""
    capacity = published.GAP_CAPACITY * STUDY_BLOCK_SIZE // data.trace.block_size
    rows: list[GapRow] = []
    findings = []
    for scope, trace in data.scopes.items():
        scenario = ReplayScenario.of(trace)
        lru = compare(scenario, PolicySet.of_builtins(["lru"], scenario.schedule, 1), [capacity])[0]
        recomputed = by_gap(trace, scenario.ceiling_tokens - scenario.hit_tokens(lru.hit_blocks))
        first_time = by_gap(trace, scenario.input_tokens - scenario.ceiling_tokens)
        total_recomputed = sum(recomputed.values())
        total_first_time = sum(first_time.values())
        for label, study_share in zip_longest(GAP_LABELS, published.GAP_SHARES):
            rows.append(
                GapRow(
                    scope=scope,
                    idle_gap=label,
                    recomputed_tokens=recomputed[label],
                    recomputed_share=ratio(recomputed[label], total_recomputed),
                    first_time_tokens=first_time[label],
                    first_time_share=ratio(first_time[label], total_first_time),
                    study_share=study_share,
                )
            )
        if total_recomputed:
            after_short_gaps = sum(recomputed[label] for label in _SHORT_GAPS) / total_recomputed
            after_long_gaps = sum(recomputed[label] for label in _LONG_GAPS) / total_recomputed
            recomputed_share = total_recomputed / (total_first_time + total_recomputed)
            findings.append(
                f"{scope.capitalize()}: {after_short_gaps:.1%} of the recomputed tokens follow a pause of under ten "
                f"seconds, and {after_long_gaps:.1%} follow one of over five minutes. Recomputed tokens are "
                f"{recomputed_share:.1%} of all that LRU computes."
            )
        else:
            findings.append(f"{scope.capitalize()}: LRU recomputes nothing.")
        findings += overflow_warnings([lru.row])
    return ExperimentResult(
        question="When LRU has to compute a token again, how long had the agent been idle? Does the work come from "
        "long pauses, or from short ones in a crowded cache?",
        findings=findings,
        method=[f"LRU is replayed with {capacity:,} blocks, which hold as many tokens as the published study's cache."],
        rows=rows,
    )
