"""Writes an experiment's page, CSV files and plot, and compares them with the committed ones."""

import csv
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kvsim import text
from kvsim.analysis.intervals import UNDECIDED
from kvsim.files import write_text
from kvsim.plain import to_dict
from kvsim.report.export import csv_cell, write_csv
from kvsim.report.hints import hints_tables
from kvsim.report.levers import levers_tables
from kvsim.report.study_plots import PLOTS, groups
from kvsim.report.table import TextTable
from kvsim.study.ablation import AblationRow
from kvsim.study.experiment import ExperimentResult
from kvsim.study.leaderboard import Standing, mean_gap_closed
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from _typeshed import DataclassInstance


def write_experiment(
    folder: Path, experiment: str, trace: Trace, result: ExperimentResult[Any]
) -> dict[str, bool | None]:
    """For each table written, whether it equals the committed one; None where there is none."""
    tables, matches = {experiment: result.rows, **result.more_tables}, {}
    for name, rows in tables.items():
        path = folder / f"{name}.csv"
        committed = _committed(path)
        cells = ([trace.label, *map(csv_cell, to_dict(row).values())] for row in rows)
        write_csv(path, ["trace", *to_dict(rows[0])], cells)
        matches[path.name] = None if committed is None else committed.splitlines() == path.read_bytes().splitlines()
    PLOTS[experiment](result.rows, trace, folder / f"{experiment}.png")
    page = [
        f"# {trace.label}: {experiment}",
        " ".join(
            [*trace.origin.caveats, result.method, *[f"{str(trace.starts).capitalize()}."] * result.uses_start_times]
        ),
        "\n".join(f"- {finding}" for finding in result.findings),
        f"![{experiment}]({experiment}.png)",
        *(section for name, rows in tables.items() for section in _LAYOUTS.get(name, _plain)(rows)),
    ]
    write_text(folder / f"{experiment}.md", "\n\n".join(page) + "\n")
    return matches


def _committed(path: Path) -> bytes | None:
    """Git's copy, which an earlier run cannot have overwritten; outside a repository, the file itself."""
    folder = next(parent for parent in path.absolute().parents if parent.is_dir())
    try:
        if subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True).returncode == 0:
            target = f"HEAD:./{path.absolute().relative_to(folder).as_posix()}"
            shown = subprocess.run(["git", "show", target], cwd=folder, capture_output=True)
            return shown.stdout if shown.returncode == 0 else None
    except OSError:
        pass
    return path.read_bytes() if path.is_file() else None


def _plain(rows: Sequence["DataclassInstance"]) -> list[str]:
    def shown(column: str, value: float | str | None) -> str:
        if isinstance(value, str):
            return value
        if column == "capacity_blocks":
            return text.capacity(value)
        if column.endswith(("_vs_lru", "_vs_fixed")):
            return text.times(value)
        if column == "gap_closed":
            return text.decimal(value)
        return text.percent(value) if column.endswith(("share", "rate")) else text.number(value)

    lines = [[shown(*pair) for pair in to_dict(row).items()] for row in rows]
    return [TextTable([column.replace("_", " ") for column in to_dict(rows[0])], lines).markdown()]


def _pivot(rows: list[AblationRow], cell: Callable[[AblationRow], str]) -> str:
    """A row for each size, and a column for each policy."""
    lines = [
        [scope, text.capacity(size), *map(cell, same_size)]
        for (scope, size), same_size in groups(rows, lambda row: (row.scope, row.capacity_blocks)).items()
    ]
    return TextTable(["scope", "blocks", *groups(rows, lambda row: row.policy)], lines).markdown()


def _interval(row: AblationRow) -> str:
    found = row.intervals
    shown = text.NULL
    if found.cost_ratio is not None:
        shown = text.Numeral(
            f"{text.times(found.cost_ratio)} [{found.cost_ratio_low:.3f}, {found.cost_ratio_high:.3f}]"
        )
    return shown if found.verdict == UNDECIDED else f"**{shown}**"


def _ablation(rows: list[AblationRow]) -> list[str]:
    others = [row for row in rows if row.policy != "lru"]
    return [
        "## Block hit rate",
        _pivot(rows, lambda row: text.percent(row.block_hit_rate, 2)),
        "## Recompute cost against LRU\n\nBold where the interval excludes 1.",
        _pivot(others, _interval),
        "## Share of draws in which the policy cost more than LRU",
        _pivot(others, lambda row: text.percent(row.intervals.share_of_draws_worse, 0)),
    ]


def _by_size(rows: list[Standing], first: str) -> str:
    """A row for each policy, best first, and a column for each size."""
    sizes = [text.capacity(size) for size in groups(rows, lambda row: row.score.capacity_blocks)]
    lines = [
        [
            name,
            text.decimal(mean_gap_closed(own)),
            *(f"{text.decimal(row.score.gap_closed)} ({text.times(row.score.recompute_cost_vs_lru)})" for row in own),
        ]
        for name, own in sorted(
            groups(rows, lambda row: row.policy).items(), key=lambda item: -mean_gap_closed(item[1])
        )
    ]
    return TextTable([first, "mean", *sizes], lines).markdown()


def write_leaderboard(results: Path) -> None:
    """One table over every data set that has a leaderboard on disk, whether or not it was run just now."""
    columns: dict[str, dict[str, float]] = {}
    for path in sorted(results.glob("*/leaderboard.csv")):
        with path.open(encoding="utf-8") as file:
            by_policy = groups(csv.DictReader(file), lambda row: row["policy"])
        link = f"[{path.parent.name}]({path.parent.name}/leaderboard.md)"
        columns[link] = {
            name: float(np.mean([float(row["gap_closed"] or 0) for row in own])) for name, own in by_policy.items()
        }
    if columns:
        names = {name for column in columns.values() for name in column}
        order = sorted(names, key=lambda name: (-sum(column.get(name, 0) for column in columns.values()), name))
        lines = [[name, *(text.decimal(column.get(name)) for column in columns.values())] for name in order]
        about = "Mean gap closed over each data set's sizes: 0 is LRU and 1 is Belady. `make leaderboard` writes this."
        write_text(
            results / "README.md", f"# Leaderboard\n\n{about}\n\n{TextTable(['policy', *columns], lines).markdown()}\n"
        )


_LAYOUTS: dict[str, Callable[[Any], list[str]]] = {
    "ablation": _ablation,
    "hints": hints_tables,
    "hints-held-out": lambda rows: ["## On every third session alone, which the design did not use", *_plain(rows)],
    "levers": levers_tables,
    "leaderboard": lambda rows: ["## Gap closed (and recompute cost against LRU)", _by_size(rows, "policy")],
    "leaderboard-signals": lambda rows: ["## `adaptive` with signals switched off", _by_size(rows, "variant")],
    "leaderboard-held-out": lambda rows: ["## `adaptive` on data that its design did not use", *_plain(rows)],
    "leaderboard-sizes": lambda rows: ["## `adaptive` from 1,000 to 512,000 blocks", *_plain(rows)],
    "ablation-ttl": lambda rows: ["## How often the 300 s TTL fired", *_plain(rows)],
}
