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
    """Return the path of the journal that belongs to a sweep's table."""
    return out.with_name(f"{out.stem}.cells.jsonl")


def read_journal(out: Path) -> dict[str, Figures]:
    """Return the figures of the finished cells, by key.

    A line that a kill or a full disk cut short is skipped, so its cell is played again.
    """
    if not journal_path(out).exists():
        return {}
    finished: dict[str, Figures] = {}
    for line in journal_path(out).read_bytes().splitlines():
        with suppress(ValueError, KeyError, TypeError):
            record = json.loads(line)
            if record["version"] == VERSION:
                finished[record["cell"]] = dict(record["result"])
    return finished


def open_journal(out: Path) -> Callable[[Cell, Figures], None]:
    """Return a function that appends a finished cell to the journal."""
    out.parent.mkdir(parents=True, exist_ok=True)

    def append(line: str) -> None:
        with naming_a_full_disk(journal_path(out)), journal_path(out).open("ab") as file:
            file.write(line.encode() + b"\n")

    def save(cell: Cell, figures: Figures) -> None:
        append(json.dumps({"version": VERSION, "command": cell.COMMAND, "cell": cell.key, "result": figures}))

    # If the last line was cut short, the next record must not be joined to it.
    if journal_path(out).exists():
        append("")
    return save


def check_replaceable(out: Path) -> None:
    """Raise KvsimError unless `out` names a Parquet file that is new, or that an earlier sweep wrote."""
    if out.suffix != ".parquet":
        raise KvsimError(f"cannot write {out}: the name must end in .parquet")
    if out.exists():
        with suppress(pyarrow.ArrowException, OSError):
            if METADATA_KEY in (pyarrow.parquet.read_schema(out).metadata or {}):
                return
        raise KvsimError(f"{out} exists and is not a sweep's result; choose another name")


def write_result(out: Path, rows: Sequence[Mapping[str, object]], warnings: list[str]) -> None:
    """Write the rows as a Parquet table, with the format's version and the warnings in its metadata."""
    # Failed rows lack columns, so the order of the columns is taken from the fullest rows.
    fullest_first = sorted(rows, key=len, reverse=True)
    names = dict.fromkeys(name for row in fullest_first for name in row)
    columns = {name: _column(name, [row.get(name) for row in rows]) for name in names}
    metadata = {"version": VERSION, "kvsim": __version__, "warnings": warnings}
    with atomic_path(out) as scratch:
        pyarrow.parquet.write_table(pyarrow.table(columns, metadata={METADATA_KEY: json.dumps(metadata)}), scratch)


def _column(name: str, values: list[object]) -> pyarrow.Array:
    """Return a column in the type of its values. Mixed values become text, and a column with none is of floats."""
    try:
        column = pyarrow.array(values, pyarrow.string() if name == "error" else None)
    except (pyarrow.ArrowException, OverflowError):
        column = pyarrow.array([None if value is None else str(value) for value in values])
    return column.cast(pyarrow.float64()) if column.type == pyarrow.null() else column
