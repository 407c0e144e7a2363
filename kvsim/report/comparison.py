"""The output of `kvsim run`."""

import math
from pathlib import Path

import numpy as np

from kvsim import text
from kvsim.analysis.compare import Comparison, PolicyResult, PolicyRow
from kvsim.report.export import RowBatch, write_table
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import provenance_line, say, say_belady_caveat


def print_comparison(comparison: Comparison) -> None:
    """Print a table with a row for each policy at each cache size."""
    say(provenance_line(comparison.meta.provenance))
    say()
    columns: Columns[PolicyRow] = {
        "blocks": lambda row: text.capacity(row.capacity_blocks),
        "policy": lambda row: row.policy,
        "block hit rate": lambda row: text.percent(row.measures.block_hit_rate, 2),
        "recomputed tokens": lambda row: text.number(row.measures.recomputed_tokens),
        "recompute cost vs LRU": lambda row: text.times(row.recompute_cost_vs_lru),
        "gap closed": lambda row: text.decimal(row.gap_closed),
    }
    TextTable.of(comparison.rows, columns, grouped=True).print()
    say_belady_caveat(comparison.meta.provenance)


def write_per_request(comparison: Comparison, path: str | Path) -> None:
    """Write a table with the blocks that each request hit, under each policy and cache size."""

    def batch(result: PolicyResult) -> RowBatch:
        columns: dict[str, np.ndarray | str | float] = {
            "policy": result.row.policy,
            "capacity_blocks": float(result.row.capacity_blocks or math.inf),
            "request": np.arange(len(result.hit_blocks)),
            "hit_blocks": result.hit_blocks,
        }
        if comparison.meta.provenance.synthetic:
            columns["synthetic"] = True
        return columns

    write_table(path, map(batch, comparison.results))
