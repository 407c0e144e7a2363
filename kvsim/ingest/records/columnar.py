"""Turns Parquet files and pandas DataFrames into rows."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from itertools import pairwise
from typing import TYPE_CHECKING

from kvsim.errors import TraceError
from kvsim.ingest.records.json_text import Record
from kvsim.ingest.records.row import Row
from kvsim.ingest.sources import CHUNK_BYTES, Source

if TYPE_CHECKING:
    from pandas import DataFrame
    from pyarrow import Array
    from pyarrow.parquet import ParquetFile, RowGroupMetaData

# Parquet is decoded in batches of about this many values, and of at most this many rows, to bound the memory used.
_BATCH_VALUES = 2**19
_MAX_BATCH_ROWS = 256

# A column's name and its values.
Column = tuple[str, list[object]]


def _records(columns: Iterable[Column], first_number: int) -> Iterator[Record]:
    """Yield the rows of these columns. Row numbers, from `first_number` on, stand in for line numbers."""
    values_by_name = dict(map(_in_seconds, columns))
    for number, values in enumerate(zip(*values_by_name.values(), strict=True), start=first_number):
        yield number, Row(dict(zip(values_by_name, values, strict=True)))


def _in_seconds(column: Column) -> Column:
    """Convert a column of timedeltas to seconds, and put that unit in its name. Leave other columns."""
    name, values = column
    if any(isinstance(value, timedelta) for value in values):
        return f"{name}_s", [value.total_seconds() if isinstance(value, timedelta) else value for value in values]
    return column


def open_parquet(source: Source) -> "ParquetFile":
    """Open a source as a Parquet file, or raise TraceError if it is damaged."""
    import pyarrow.parquet

    try:
        # With these settings a column is read page by page, however large its row group.
        return pyarrow.parquet.ParquetFile(
            source.seekable(), page_checksum_verification=True, pre_buffer=False, buffer_size=CHUNK_BYTES
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise TraceError(f"{source.name}: a damaged or cut-off Parquet file ({error})") from None


def parquet_records(file: "ParquetFile", source: Source) -> Iterator[Record]:
    """Yield the rows of a Parquet file, numbered from 1."""
    import pyarrow

    rows_read = 0
    try:
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_batch_rows(file.metadata.row_group(group)), [group], use_threads=False):
                yield from _records(zip(batch.schema.names, map(_values, batch.columns), strict=True), rows_read + 1)
                rows_read += batch.num_rows
    except (pyarrow.ArrowException, OSError) as error:
        raise TraceError(f"{source.name}: a damaged Parquet file ({error})") from None


def _batch_rows(group: "RowGroupMetaData") -> int:
    """Return how many rows of this row group to decode at a time. Eight bytes of text count as one value."""
    chunks = map(group.column, range(group.num_columns))
    num_values = sum(max(chunk.num_values, chunk.total_uncompressed_size // 8) for chunk in chunks)
    num_rows = _BATCH_VALUES * group.num_rows // max(num_values, 1)
    return int(min(max(num_rows, 1), _MAX_BATCH_ROWS))


def _values(column: "Array") -> list[object]:
    """Return a column's values. Lists of integers stay arrays, which take a fifth of the memory."""
    from pyarrow import types

    is_list = types.is_list(column.type) or types.is_large_list(column.type)
    if not is_list or not types.is_integer(column.type.value_type) or column.null_count or column.values.null_count:
        return list(column.to_pylist())
    ids = column.values.to_numpy()
    return [ids[start:stop] for start, stop in pairwise(column.offsets.to_pylist())]


def frame_records(frame: "DataFrame") -> Iterator[Record]:
    """Return the rows of a DataFrame, numbered from 1. An index that has a name, or holds dates, is a column too."""
    if frame.index.name is not None or frame.index.dtype.kind == "M":
        frame = frame.reset_index(names=frame.index.name or "time", allow_duplicates=True)
    columns = []
    for name, series in frame.items():
        values = series.astype(object).where(series.notna(), None)
        columns.append((str(name), values.tolist()))
    return _records(columns, first_number=1)
