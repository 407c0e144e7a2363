"""The output of `kvsim curve`."""

from kvsim import text
from kvsim.analysis.curve import CurvePoint, HitCurve
from kvsim.provenance import Provenance
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import provenance_line, say, say_belady_caveat


def print_curve(meta: Provenance, found: HitCurve) -> None:
    ceiling = text.percent(found.ceiling_block_hit_rate, 2)
    if found.target:
        size, target = found.target_capacity_blocks, text.percent(found.target)
        say(
            f"LRU hits {target} of blocks with {text.size(size, meta)}."
            if size
            else f"No cache hits {target} of blocks."
        )
    enough = text.size(found.ceiling_capacity_blocks, meta)
    say(f"The ceiling is {ceiling} of blocks, which LRU reaches with {enough}.")
    say()
    columns: Columns[CurvePoint] = {
        "blocks": lambda row: text.capacity(row.capacity_blocks),
        "memory": lambda row: text.memory(row.capacity_blocks, meta),
        "LRU block hit rate": lambda row: text.percent(row.lru_block_hit_rate, 2),
        "Belady": lambda row: text.percent(row.belady_block_hit_rate, 2),
        "ceiling": lambda row: ceiling,
    }
    TextTable.of(found.curve, columns).print()
    say_belady_caveat(meta)
    say()
    say(provenance_line(meta))
