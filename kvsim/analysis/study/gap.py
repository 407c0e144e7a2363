"""After how long an idle gap does LRU's recompute happen?"""

from itertools import zip_longest
from typing import Any

from kvsim.analysis.compare import Field, compare, meter_for, overflow_warnings
from kvsim.analysis.gaps import GAP_LABELS, by_gap
from kvsim.analysis.measures import ratio
from kvsim.analysis.study import published
from kvsim.analysis.study.outcome import STUDY_BLOCK_SIZE, Outcome, Subject


def gap(subject: Subject) -> Outcome:
    capacity = published.GAP_CAPACITY * STUDY_BLOCK_SIZE // subject.trace.block_size
    rows: list[dict[str, Any]] = []
    findings = []
    for scope, trace in subject.scopes.items():
        meter = meter_for(trace)
        lru = compare(meter, Field.of_builtins(["lru"], meter.schedule, 1), [capacity])[0]
        recomputed = by_gap(trace, meter.ceiling_tokens - meter.hit_tokens(lru.hit_blocks))
        first_time = by_gap(trace, meter.input_tokens - meter.ceiling_tokens)
        all_recomputed, all_first_time = sum(recomputed.values()), sum(first_time.values())
        rows += [
            {
                "scope": scope,
                "idle_gap": label,
                "recomputed_tokens": recomputed[label],
                "recomputed_share": ratio(recomputed[label], all_recomputed),
                "first_time_tokens": first_time[label],
                "first_time_share": ratio(first_time[label], all_first_time),
                "study_share": study,
            }
            for label, study in zip_longest(GAP_LABELS, published.GAP_SHARES)
        ]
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
    return Outcome({"gap": rows}, method, findings)
