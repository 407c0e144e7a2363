"""Writes tables to CSV and Parquet files."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from kvsim.files import atomic_path
from kvsim.text import one_line

# Consecutive rows of a table, given column by column. A column may be a single value, which is repeated in every
# row, but at least one column must be an array.
RowBatch = Mapping[str, np.ndarray | str | float]

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@")


def write_table(path: str | Path, batches: Iterable[RowBatch]) -> None:
    """Write the batches as one table: Parquet if the file's name ends in .parquet, and otherwise CSV.

    There must be at least one batch, and all must have the same columns.
    """
    expanded = map(_expand, batches)
    first_batch = next(expanded)
    all_batches = chain([first_batch], expanded)
    if Path(path).suffix.lower() != ".parquet":
        write_csv(path, list(first_batch), chain.from_iterable(map(_csv_rows, all_batches)))
        return

    import pyarrow.parquet

    with (
        atomic_path(path) as scratch,
        scratch.open("wb") as file,
        pyarrow.parquet.ParquetWriter(file, pyarrow.table(first_batch).schema) as writer,
    ):
        for batch in all_batches:
            writer.write_table(pyarrow.table(batch))


def _expand(batch: RowBatch) -> dict[str, np.ndarray]:
    """Return the batch with each single value repeated to make a full column."""
    return dict(zip(batch, np.broadcast_arrays(*batch.values()), strict=True))


def _csv_rows(batch: dict[str, np.ndarray]) -> Iterable[Sequence[object]]:
    return zip(*map(_csv_column, batch.values()), strict=True)


def _csv_column(values: np.ndarray) -> Iterable[object]:
    """Return a column's cells, with floats at full precision. Values often repeat, so each is formatted only once."""
    if values.dtype.kind == "f":
        return map(cache(lambda value: repr(value).removesuffix(".0")), values.tolist())
    if values.dtype.kind == "U":
        return map(cache(csv_cell), values.tolist())
    return values.tolist()


def csv_cell(value: object) -> object:
    """Return a value as it should be written in a CSV file.

    A float is rounded to six figures, so that files from different machines match. Text is escaped, so that a
    spreadsheet does not run it as a formula.
    """
    if isinstance(value, float):
        return f"{value:z.6g}"
    if isinstance(value, str):
        escaped = one_line(value)
        return f"'{escaped}" if value.startswith(_FORMULA_PREFIXES) else escaped
    return value


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Write a CSV file atomically. Cells are written as they are, so pass any text through `csv_cell` first."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
