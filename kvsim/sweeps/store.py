"""A sweep's two files: the journal that lets it resume, and the Parquet table. docs/sweeps.md describes both.

A released version must stay readable for ever: tests/stored/ has files of each.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow
import pyarrow.parquet

from kvsim.errors import KvsimError
from kvsim.files import atomic_path, naming_a_full_disk
from kvsim.sweeps.cell import Cell, Figures
from kvsim.version import __version__

VERSION = 1
METADATA_KEY = b"kvsim_sweep"


def journal_path(out: Path) -> Path:
    return out.with_name(f"{out.stem}.cells.jsonl")


def read_journal(out: Path) -> dict[str, Figures]:
    """A line that a kill or a full disk cut short is passed over, and its cell is played again."""
    finished: dict[str, Figures] = {}
    for line in journal_path(out).read_bytes().splitlines() if journal_path(out).exists() else []:
        with suppress(ValueError, KeyError, TypeError):
            if (record := json.loads(line))["version"] == VERSION:
                finished[record["cell"]] = dict(record["result"])
    return finished


def open_journal(out: Path) -> Callable[[Cell, Figures], None]:
    """A function that appends a finished cell."""
    out.parent.mkdir(parents=True, exist_ok=True)

    def append(line: str) -> None:
        with naming_a_full_disk(journal_path(out)), journal_path(out).open("ab") as file:
            file.write(line.encode() + b"\n")

    def save(cell: Cell, figures: Figures) -> None:
        append(json.dumps({"version": VERSION, "command": cell.COMMAND, "cell": cell.key, "result": figures}))

    # Ends any line that was cut short.
    if journal_path(out).exists():
        append("")
    return save


def check_replaceable(out: Path) -> None:
    if out.suffix != ".parquet":
        raise KvsimError(f"cannot write {out}: the name must end in .parquet")
    if out.exists():
        with suppress(pyarrow.ArrowException, OSError):
            if METADATA_KEY in (pyarrow.parquet.read_schema(out).metadata or {}):
                return
        raise KvsimError(f"{out} exists and is not a sweep's result; choose another name")


def write_result(out: Path, rows: Sequence[Mapping[str, object]], warnings: list[str]) -> None:
    columns = {}
    for name in dict.fromkeys(name for row in sorted(rows, key=len, reverse=True) for name in row):
        values = [row.get(name) for row in rows]
        try:
            columns[name] = pyarrow.array(values, pyarrow.string() if name == "error" else None)
        except (pyarrow.ArrowException, OverflowError):
            columns[name] = pyarrow.array([None if value is None else str(value) for value in values])
        if columns[name].type == pyarrow.null():
            columns[name] = columns[name].cast(pyarrow.float64())
    about = {"version": VERSION, "kvsim": __version__, "warnings": warnings}
    with atomic_path(out) as scratch:
        pyarrow.parquet.write_table(pyarrow.table(columns, metadata={METADATA_KEY: json.dumps(about)}), scratch)
