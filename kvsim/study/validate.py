"""Checks the replay's hit rates against a second method of computing them, and against Mooncake's papers."""

from dataclasses import dataclass, field

from kvsim.analysis.compare import PolicySet, compare
from kvsim.analysis.stack import LruCurve
from kvsim.errors import KvsimError
from kvsim.plain import INLINE
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import ReplayOptions
from kvsim.sizes import UNLIMITED, blocks_or_none
from kvsim.study import published
from kvsim.study.experiment import ExperimentResult, StudyTrace


@dataclass(frozen=True, kw_only=True)
class ValidationRow:
    """The hit rates at one cache size, where None is unlimited. `published` has each source's rate for LRU."""

    capacity_blocks: int | None
    lru_block_hit_rate: float
    belady_block_hit_rate: float
    published: dict[str, float] = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class Fast25Figure:
    """One figure by name, as kvsim finds it and as Mooncake's FAST'25 paper gives it."""

    figure: str
    our_share: float
    fast25_share: float


def validate(data: StudyTrace) -> ExperimentResult[ValidationRow]:
    """Replay LRU and Belady at the published sizes. Raise if LRU's hits differ from the stack distances' count."""
    scenario = ReplayScenario.of(data.trace, ReplayOptions(hold="none", partial_block="keep"))
    fast25_size = published.FAST25_TOKENS // data.trace.block_size
    sizes = [size or UNLIMITED for size in published.VALIDATION_SIZES]
    policy_set = PolicySet.of_builtins(["lru"], scenario.schedule, len(sizes))
    results = compare(scenario, policy_set, [*sizes, fast25_size])
    lru = {result.capacity: result.row.measures for result in results if result.factory is policy_set.lru}
    belady = {result.capacity: result.row.measures for result in results if result.factory is policy_set.belady}
    published_rates = published.ARXIV_HIT_RATES if data.name == "mooncake-arxiv" else {}
    stack_distance_curve = LruCurve.of(scenario.schedule)

    rows = []
    for index, size in enumerate(sizes):
        if lru[size].hit_blocks != stack_distance_curve.hit_blocks(size):
            raise KvsimError(f"{data.name}: the replay and the stack distances disagree at {size:,} blocks")
        rows.append(
            ValidationRow(
                capacity_blocks=blocks_or_none(size),
                lru_block_hit_rate=lru[size].block_hit_rate or 0,
                belady_block_hit_rate=belady[size].block_hit_rate or 0,
                published={source: rates[index] for source, rates in published_rates.items()},
            )
        )

    findings = [
        f"At all {len(sizes)} cache sizes, LRU's replay hits exactly as many blocks as an independent method counts "
        "from stack distances."
    ]
    for source in published_rates:
        largest_difference = max(abs(row.lru_block_hit_rate - row.published[source]) for row in rows)
        findings.append(f"LRU's hit rate is within {100 * largest_difference:.1f} points of {source}.")

    more_tables = {}
    if data.name in published.FAST25_RATIOS:
        paper_ceiling, paper_share = published.FAST25_RATIOS[data.name]
        ceiling = lru[UNLIMITED].token_hit_rate or 0
        share = (lru[fast25_size].token_hit_rate or 0) / ceiling
        more_tables["validate-fast25"] = [
            Fast25Figure(figure="maximum cache ratio", our_share=ceiling, fast25_share=paper_ceiling),
            Fast25Figure(figure="share of the maximum that 3M tokens reach", our_share=share, fast25_share=paper_share),
        ]
        findings += [
            f"An unlimited cache hits {ceiling:.1%} of tokens; Mooncake's FAST'25 paper gives {paper_ceiling:.0%}.",
            f"A cache of 3M tokens gets {share:.1%} of those hits; the paper gives {paper_share:.0%}.",
        ]
    return ExperimentResult(
        question="Are the replay's hit rates right? They should agree with a second way of computing them, and with "
        "published figures where there are any.",
        findings=findings,
        method=[
            "As in published hit-rate curves, running requests do not pin their blocks, and part-filled blocks are "
            "cached."
        ],
        rows=rows,
        more_tables=more_tables,
    )
