"""Does the replay agree with Mooncake's published hit rates, and with a second method?"""

from dataclasses import dataclass, field

from kvsim.analysis.compare import Lineup, compare
from kvsim.analysis.stack import LruCurve
from kvsim.errors import KvsimError
from kvsim.plain import INLINE
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import ReplayOptions
from kvsim.sizes import UNLIMITED, blocks_or_none
from kvsim.study import published
from kvsim.study.experiment import ExperimentResult, StudyTrace


@dataclass(frozen=True)
class ValidationRow:
    capacity_blocks: int | None
    lru_block_hit_rate: float
    belady_block_hit_rate: float
    published: dict[str, float] = field(metadata=INLINE)


@dataclass(frozen=True)
class Fast25Figure:
    figure: str
    our_share: float
    fast25_share: float


def validate(data: StudyTrace) -> ExperimentResult[ValidationRow]:
    scenario = ReplayScenario.of(data.trace, ReplayOptions(hold="none", partial_block="keep"))
    three_million = published.FAST25_TOKENS // data.trace.block_size
    sizes = [size or UNLIMITED for size in published.VALIDATION_SIZES]
    lineup = Lineup.of_builtins(["lru"], scenario.schedule, len(sizes))
    measures = {
        (each.factory, each.capacity): each.row.measures for each in compare(scenario, lineup, [*sizes, three_million])
    }
    sources = published.ARXIV_HIT_RATES if data.name == "mooncake-arxiv" else {}
    curve, rows = LruCurve.of(scenario.schedule), []
    for index, size in enumerate(sizes):
        lru, belady = measures[lineup.lru, size], measures[lineup.belady, size]
        if lru.hit_blocks != curve.hit_blocks(size):
            raise KvsimError(f"{data.name}: the replay and the stack distances disagree at {size:,} blocks")
        theirs = {source: rates[index] for source, rates in sources.items()}
        rows.append(ValidationRow(blocks_or_none(size), lru.block_hit_rate or 0, belady.block_hit_rate or 0, theirs))

    tables = {}
    findings = [f"LRU's replay equals an independent stack-distance count at all {len(sizes)} sizes."]
    for source in sources:
        furthest = max(abs(row.lru_block_hit_rate - row.published[source]) for row in rows)
        findings.append(f"LRU's hit rate is within {100 * furthest:.1f} points of {source}.")
    if data.name in published.FAST25_RATIOS:
        ceiling, reached = (measures[lineup.lru, size].token_hit_rate or 0 for size in (UNLIMITED, three_million))
        names = "maximum cache ratio", "share of the maximum that 3M tokens reach"
        figures = list(map(Fast25Figure, names, (ceiling, reached / ceiling), published.FAST25_RATIOS[data.name]))
        tables["validate-fast25"] = figures
        findings += [
            f"The {each.figure} is {each.our_share:.1%}; FAST'25 gives {each.fast25_share:.0%}." for each in figures
        ]
    method = "No pins, and part-filled blocks kept, as published hit-rate curves have it."
    return ExperimentResult(rows, method, findings, tables)
