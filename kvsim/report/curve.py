"""The output of `kvsim curve`."""

from kvsim import text
from kvsim.analysis.curve import CurvePoint, HitCurve
from kvsim.provenance import Provenance
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import provenance_line, say, say_belady_caveat


def print_curve(meta: Provenance, curve: HitCurve) -> None:
    """Print the cache size that a target needs, the best possible hit rate, and the hit rate at each size."""
    if curve.target:
        target = text.percent(curve.target)
        if curve.target_capacity_blocks:
            say(f"LRU hits {target} of blocks with {text.size(curve.target_capacity_blocks, meta)}.")
        else:
            say(f"No cache hits {target} of blocks.")
    ceiling = text.percent(curve.ceiling_block_hit_rate, 2)
    size_at_ceiling = text.size(curve.ceiling_capacity_blocks, meta)
    say(f"The ceiling is {ceiling} of blocks: an unlimited cache hits no more. LRU reaches it with {size_at_ceiling}.")
    say()
    columns: Columns[CurvePoint] = {
        "blocks": lambda point: text.capacity(point.capacity_blocks),
        "memory": lambda point: text.memory(point.capacity_blocks, meta),
        "LRU block hit rate": lambda point: text.percent(point.lru_block_hit_rate, 2),
        "Belady": lambda point: text.percent(point.belady_block_hit_rate, 2),
        "ceiling": lambda point: ceiling,
    }
    TextTable.of(curve.curve, columns).print()
    say_belady_caveat(meta)
    say()
    say(provenance_line(meta))
