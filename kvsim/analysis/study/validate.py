"""Does the replay agree with Mooncake's published hit rates, and with a second method?"""

from kvsim.analysis.compare import Field, compare, meter_for
from kvsim.analysis.stack import LruCurve
from kvsim.analysis.study import published
from kvsim.analysis.study.outcome import Outcome, Subject
from kvsim.engine.plan import UNLIMITED
from kvsim.errors import KvsimError


def validate(subject: Subject) -> Outcome:
    meter = meter_for(subject.trace, hold="none", partial_block="keep")
    three_million = published.FAST25_TOKENS // subject.trace.block_size
    sizes = [size or UNLIMITED for size in published.VALIDATION_SIZES]
    field = Field.of_builtins(["lru"], meter.schedule, len(sizes))
    cells = {(cell.recipe, cell.capacity): cell.row for cell in compare(meter, field, [*sizes, three_million])}
    curve, rows = LruCurve.of(meter.schedule), []
    for index, size in enumerate(sizes):
        lru = cells[field.lru, size]
        if lru["hit_blocks"] != curve.hit_blocks(size):
            raise KvsimError(f"{subject.name}: the replay and the stack distances disagree at {size:,} blocks")
        row = {
            "capacity_blocks": lru["capacity_blocks"],
            "lru_block_hit_rate": lru["block_hit_rate"],
            "belady_block_hit_rate": cells[field.belady, size]["block_hit_rate"],
        }
        if subject.name == "mooncake-arxiv":
            row |= {source: rates[index] for source, rates in published.ARXIV_HIT_RATES.items()}
        rows.append(row)

    tables = {"validate": rows}
    findings = [f"LRU's replay equals an independent stack-distance count at all {len(sizes)} sizes."]
    if subject.name == "mooncake-arxiv":
        for source in published.ARXIV_HIT_RATES:
            furthest = max(abs(row["lru_block_hit_rate"] - row[source]) for row in rows)
            findings.append(f"LRU's hit rate is within {100 * furthest:.1f} points of {source}.")
    if subject.name in published.FAST25_RATIOS:
        ceiling = cells[field.lru, UNLIMITED]["token_hit_rate"]
        ours = ceiling, cells[field.lru, three_million]["token_hit_rate"] / ceiling
        names = "maximum cache ratio", "share of the maximum that 3M tokens reach"
        pairs = list(zip(names, ours, published.FAST25_RATIOS[subject.name], strict=True))
        tables["validate-fast25"] = [{"figure": name, "our_share": a, "fast25_share": b} for name, a, b in pairs]
        findings += [f"The {name} is {a:.1%}; FAST'25 gives {b:.0%}." for name, a, b in pairs]
    method = "No pins, and part-filled blocks kept, as published hit-rate curves have it."
    return Outcome(tables, method, findings)
