"""Writes an experiment's page, CSV files and plot, and compares them with the committed ones."""

import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvsim.analysis.intervals import BETTER, WORSE
from kvsim.analysis.study.outcome import Outcome, Subject
from kvsim.files import write_text
from kvsim.report import text
from kvsim.report.study_plots import PLOTS, groups
from kvsim.report.table import Table

Rows = list[dict[str, Any]]


def write_outcome(folder: Path, experiment: str, subject: Subject, outcome: Outcome) -> dict[str, bool | None]:
    """For each table written, whether it equals the committed one; None where there is none."""
    trace, matches = subject.trace, {}
    for name, rows in outcome.tables.items():
        path = folder / f"{name}.csv"
        committed = _committed(path)
        cells = ([trace.label, *map(text.csv_cell, row.values())] for row in rows)
        text.write_csv(path, ["trace", *rows[0]], cells)
        matches[path.name] = None if committed is None else committed.splitlines() == path.read_bytes().splitlines()
    PLOTS[experiment](outcome, trace.label, folder / f"{experiment}.png")
    page = [
        f"# {trace.label}: {experiment}",
        " ".join([*trace.origin.caveats, outcome.method, f"{str(trace.starts).capitalize()}."]),
        "\n".join(f"- {finding}" for finding in outcome.findings),
        f"![{experiment}]({experiment}.png)",
        *(section for name, rows in outcome.tables.items() for section in _LAYOUTS.get(name, _plain)(rows)),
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


def _plain(rows: Rows) -> list[str]:
    def shown(key: str) -> Callable[[Any], str]:
        if key == "capacity_blocks":
            return text.capacity
        if isinstance(rows[0][key], str):
            return str
        return text.percent if key.endswith(("share", "rate")) else text.number

    return [Table.of(rows, {key.replace("_", " "): (key, shown(key)) for key in rows[0]}).markdown()]


def _pivot(rows: Rows, cell: Callable[[dict[str, Any]], str]) -> str:
    """A row for each size, and a column for each policy."""
    lines = [
        [scope, text.capacity(size), *map(cell, same_size)]
        for scope, same_scope in groups(rows, "scope").items()
        for size, same_size in groups(same_scope, "capacity_blocks").items()
    ]
    return Table(["scope", "blocks", *groups(rows, "policy")], lines).markdown()


def _ablation(rows: Rows) -> list[str]:
    def cost(row: dict[str, Any]) -> str:
        return f"**{text.interval(row)}**" if row["verdict"] in (BETTER, WORSE) else text.interval(row)

    return [
        "## Block hit rate",
        _pivot(rows, lambda row: text.percent(row["block_hit_rate"], 2)),
        "## Recompute cost against LRU\n\nBold where the interval excludes 1.",
        _pivot([row for row in rows if row["policy"] != "lru"], cost),
        "## Share of draws in which the policy cost more than LRU",
        _pivot(
            [row for row in rows if row["policy"] != "lru"], lambda row: text.percent(row["share_of_draws_worse"], 0)
        ),
    ]


_LAYOUTS: dict[str, Callable[[Rows], list[str]]] = {
    "ablation": _ablation,
    "ablation-ttl": lambda rows: ["## How often the 300 s TTL fired", *_plain(rows)],
}
