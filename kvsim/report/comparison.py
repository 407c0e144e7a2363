"""The output of `kvsim run`."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from kvsim import text
from kvsim.analysis.compare import Comparison, PolicyResult, PolicyRow
from kvsim.plain import to_dict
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
        "block hit rate": _figure_column("block_hit_rate", lambda rate: text.percent(rate, 2)),
        "recomputed tokens": lambda row: text.number(row.measures.recomputed_tokens),
        "recompute cost vs LRU": _figure_column("recompute_cost_vs_lru", text.times),
        "gap closed": _figure_column("gap_closed", text.decimal),
    }
    TextTable.of(comparison.rows, columns, grouped=True).print()
    if num_seeds := comparison.rows[0].intervals.get("seeds"):
        say()
        say(f"Figures are means over {num_seeds} seeds, ± their 95% interval.")
    say_belady_caveat(comparison.meta.provenance)


def _figure_column(name: str, format_value: Callable[[float | None], str]) -> Callable[[PolicyRow], str]:
    """Return a function that formats one of a row's figures, with its margin if it is a mean over several seeds."""

    def format_cell(row: PolicyRow) -> str:
        figures = to_dict(row)
        value = figures[name]
        if figures.get(f"{name}_low") is None:
            return format_value(value)
        # One end of the interval may have been cut off at what is possible.
        margin = max(value - figures[f"{name}_low"], figures[f"{name}_high"] - value)
        return text.Numeral(f"{format_value(value)} ± {format_value(margin)}")

    return format_cell


def write_per_request(comparison: Comparison, path: str | Path) -> None:
    """Write a table with the blocks that each request hit, under each policy and cache size."""

    def batch(result: PolicyResult) -> RowBatch:
        columns: dict[str, np.ndarray | str | float] = {
            "policy": result.row.policy,
            "capacity_blocks": float(result.row.capacity_blocks or math.inf),
            "request": np.arange(len(result.hit_blocks)),
            "hit_blocks": result.hit_blocks,
            "output_reuse": comparison.meta.provenance.output_reuse,
        }
        if comparison.meta.provenance.synthetic:
            columns["synthetic"] = True
        return columns

    write_table(path, map(batch, comparison.results))
