"""Rows from Parquet and DataFrames."""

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

_BATCH_VALUES, _BATCH_ROWS = 2**19, 256

Column = tuple[str, list[object]]


def _records(columns: Iterable[Column], first: int) -> Iterator[Record]:
    """Rows are numbered from 1, and stand in for lines."""
    named = dict(map(_in_seconds, columns))
    for number, values in enumerate(zip(*named.values(), strict=True), start=first):
        yield number, Row(dict(zip(named, values, strict=True)))


def _in_seconds(column: Column) -> Column:
    name, values = column
    if any(isinstance(value, timedelta) for value in values):
        return f"{name}_s", [value.total_seconds() if isinstance(value, timedelta) else value for value in values]
    return column


def open_parquet(source: Source) -> "ParquetFile":
    import pyarrow.parquet

    try:
        # With these settings a column is read page by page, however large its row group.
        return pyarrow.parquet.ParquetFile(
            source.seekable(), page_checksum_verification=True, pre_buffer=False, buffer_size=CHUNK_BYTES
        )
    except (pyarrow.ArrowException, OSError) as error:
        raise TraceError(f"{source.name}: a damaged or cut-off Parquet file ({error})") from None


def parquet_records(file: "ParquetFile", source: Source) -> Iterator[Record]:
    import pyarrow

    done = 0
    try:
        for group in range(file.num_row_groups):
            for batch in file.iter_batches(_batch_rows(file.metadata.row_group(group)), [group], use_threads=False):
                yield from _records(zip(batch.schema.names, map(_values, batch.columns), strict=True), done + 1)
                done += batch.num_rows
    except (pyarrow.ArrowException, OSError) as error:
        raise TraceError(f"{source.name}: a damaged Parquet file ({error})") from None


def _batch_rows(group: "RowGroupMetaData") -> int:
    chunks = map(group.column, range(group.num_columns))
    values = sum(max(chunk.num_values, chunk.total_uncompressed_size // 8) for chunk in chunks)
    return int(min(max(_BATCH_VALUES * group.num_rows // max(values, 1), 1), _BATCH_ROWS))


def _values(column: "Array") -> list[object]:
    """Lists of integers stay arrays: as Python objects, ids would take five times the room."""
    from pyarrow import types

    is_list = types.is_list(column.type) or types.is_large_list(column.type)
    if not is_list or not types.is_integer(column.type.value_type) or column.null_count or column.values.null_count:
        return list(column.to_pylist())
    ids = column.values.to_numpy()
    return [ids[start:stop] for start, stop in pairwise(column.offsets.to_pylist())]


def frame_records(frame: "DataFrame") -> Iterator[Record]:
    if frame.index.name is not None or frame.index.dtype.kind == "M":
        frame = frame.reset_index(names=frame.index.name or "time", allow_duplicates=True)
    columns = frame.items()
    return _records(((str(name), each.astype(object).where(each.notna(), None).tolist()) for name, each in columns), 1)
