"""Tables as files."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import chain
from pathlib import Path

import numpy as np

from kvsim.files import atomic_path
from kvsim.text import one_line

# Some rows of a table, by column. A single value stands for the same in each row; at least one column is an array.
RowBatch = Mapping[str, np.ndarray | str | float]


def write_table(path: str | Path, batches: Iterable[RowBatch]) -> None:
    """Parquet if the name ends in .parquet, and else CSV. There must be a batch, and all have the first's columns."""
    filled = (dict(zip(batch, np.broadcast_arrays(*batch.values()), strict=True)) for batch in batches)
    first = next(filled)
    if Path(path).suffix.lower() != ".parquet":
        rows = (zip(*map(_csv_column, batch.values()), strict=True) for batch in chain([first], filled))
        write_csv(path, list(first), chain.from_iterable(rows))
        return
    import pyarrow.parquet

    with (
        atomic_path(path) as scratch,
        scratch.open("wb") as file,
        pyarrow.parquet.ParquetWriter(file, pyarrow.table(first).schema) as writer,
    ):
        for batch in chain([first], filled):
            writer.write_table(pyarrow.table(batch))


def _csv_column(values: np.ndarray) -> Iterable[object]:
    if values.dtype.kind == "f":
        return map(cache(lambda value: repr(value).removesuffix(".0")), values.tolist())
    return map(cache(csv_cell), values.tolist()) if values.dtype.kind == "U" else values.tolist()


def csv_cell(value: object) -> object:
    """Six figures, so that files match across machines; and no text that a spreadsheet would run."""
    if isinstance(value, float):
        return f"{value:z.6g}"
    if isinstance(value, str):
        return "'" * value.startswith(("=", "+", "-", "@")) + one_line(value)
    return value


def write_csv(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Cells are written as they are: pass any text through `csv_cell`."""
    with atomic_path(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(header)
        writer.writerows(rows)
