"""Writes and reads kvsim's own Parquet form of a trace. docs/parquet.md has the schema.

A file holds no text, path, tool name or original id. A user's own columns keep their names, since a policy asks for
them by name, and so do models on the price list. A released version must stay readable for ever, so a change of
meaning needs a new version and a file in tests/stored/.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from kvsim.errors import TraceError
from kvsim.files import atomic_path
from kvsim.trace import _chains, limits
from kvsim.trace.chains import Chains
from kvsim.trace.trace import (
    COLUMNS,
    OPTIONAL_COLUMNS,
    Origin,
    SourceLog,
    Starts,
    Trace,
    number_by_first_use,
)
from kvsim.trace.validity import column_ranges

if TYPE_CHECKING:
    from pyarrow import Table
    from pyarrow.parquet import ParquetFile

VERSION = 3
METADATA_KEY = b"kvsim"
_STORED_NAMES = {
    "arrival": "arrival_us",
    "duration": "duration_us",
    "ttft": "ttft_us",
    "lifetime": "lifetime_s",
    "hint": "hint_s",
}
_EXTRA_PREFIX = "extra_"
_ORIGIN_FIELDS = ("own_clock", "synthetic", "sessions_inferred", "caveats", "rows")


def write_stored(trace: Trace, path: str | Path, public_models: Sequence[str]) -> None:
    """Write a trace as Parquet, with `public_models` in place of its models' names."""
    import pyarrow
    import pyarrow.parquet

    columns = {_stored_name(name): getattr(trace, name) for name in COLUMNS}
    columns["session_start_us"] = trace.session_start[trace.session]
    columns |= _chain_columns(trace.chains)
    columns |= {_stored_name(name): values for name, values in trace.optional_columns.items()}
    columns |= {_EXTRA_PREFIX + name: values for name, values in trace.extra_columns.items()}
    metadata = {
        "version": VERSION,
        "block_size": trace.block_size,
        "source_format": trace.origin.format,
        "starts": asdict(trace.starts),
        "oracle_hints": trace.origin.oracle_hints,
        "sources": [
            {"format": source.format, "stub_output_share": source.stub_output_share} for source in trace.sources
        ],
        "models": list(public_models) or [""] * len(trace.model_names),
        **{name: getattr(trace.origin, name) for name in _ORIGIN_FIELDS},
    }
    table = pyarrow.table(columns, metadata={METADATA_KEY: json.dumps(metadata)})
    with atomic_path(path) as scratch:
        pyarrow.parquet.write_table(table, scratch, compression="zstd", write_page_checksum=True)


def _stored_name(column: str) -> str:
    return _STORED_NAMES.get(column, column)


def _chain_columns(chains: Chains) -> dict[str, np.ndarray]:
    """Return each chain as its length, the length of its known prefix, and the first request that sent that prefix."""
    count = len(chains.length)
    shared_blocks = chains.reuse.seen_blocks
    nodes = chains.followed_by(chains.cut(shared_blocks)).nodes()
    first_sender = nodes.least(np.tile(np.arange(count), 2))[nodes.of_chain[count:]]
    return {
        "blocks": chains.length,
        "shared_blocks": shared_blocks,
        "shared_with": np.where(shared_blocks > 0, first_sender, -1).astype(np.int32),
    }


def read_stored(file: "ParquetFile", name: str, place: str) -> Trace:
    """Return the trace in an open Parquet file. It gets the `name`, and errors refer to the file as `place`.

    The file may come from anyone, so every index is checked before compiled code sees it.
    """
    import pyarrow

    try:
        metadata = json.loads(file.schema_arrow.metadata[METADATA_KEY])
        version = metadata["version"]
        if version not in range(1, VERSION + 1):
            raise TraceError(f"{place}: it is in version {version} of kvsim's format; update kvsim to read it")
        if not 0 < file.metadata.num_rows <= limits.MAX_REQUESTS:
            raise ValueError(f"it has {file.metadata.num_rows:,} rows")
        return _read_trace(file.read(), metadata, name)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise TraceError(f"{place}: a damaged kvsim trace ({error})") from None


def _read_trace(table: "Table", metadata: dict[str, Any], name: str) -> Trace:
    block_size = int(metadata["block_size"])
    if block_size < 1:
        raise ValueError("the block size is not positive")
    model_names = [str(model) for model in metadata.get("models", [""])]
    sources = _read_sources(metadata)
    columns = _read_columns(table, len(model_names), len(sources))
    extra_columns = {
        stored_name.removeprefix(_EXTRA_PREFIX): _floats(table, stored_name, -np.inf)
        for stored_name in table.column_names
        if stored_name.startswith(_EXTRA_PREFIX)
    }
    chains = _read_chains(table, columns["partial"])
    session_start = np.zeros(columns["session"].max() + 1, np.int64)
    session_start[columns["session"]] = _integers(table, "session_start_us", 0, columns["arrival"])
    starts = Starts(**metadata["starts"])
    note = f"Converted from {metadata['source_format']}, in version {metadata['version']} of the format; {starts}."
    origin = Origin(
        name,
        "kvsim",
        files=1,
        oracle_hints=str(metadata.get("oracle_hints", "")),
        sources=sources,
        notes=[note],
        **{field: metadata[field] for field in _ORIGIN_FIELDS},
    )
    return Trace(
        chains,
        **columns,
        block_size=block_size,
        session_names=[],
        session_start=session_start,
        origin=origin,
        starts=starts,
        extra_columns=extra_columns,
        tool_names=[],
        model_names=model_names,
    )


def _read_sources(metadata: dict[str, Any]) -> list[SourceLog]:
    """Return the trace's sources. Up to version 2 a trace had only one, which the metadata itself describes."""
    only_source = {"format": metadata["source_format"], "stub_output_share": metadata.get("stub_output_share", 0)}
    return [
        SourceLog(format=str(source["format"]), stub_output_share=float(source["stub_output_share"]))
        for source in metadata.get("sources") or [only_source]
    ]


def _read_columns(table: "Table", num_models: int, num_sources: int) -> dict[str, np.ndarray]:
    """Return the columns that every trace has, and those of the optional ones that the file has."""
    dtypes = COLUMNS | {
        name: type(missing_value)
        for name, missing_value in OPTIONAL_COLUMNS.items()
        if _stored_name(name) in table.column_names
    }
    ranges = column_ranges(num_sessions=table.num_rows + 1, num_models=num_models, num_sources=num_sources)
    columns: dict[str, np.ndarray] = {
        name: _integers(table, _stored_name(name), least, most).astype(dtypes[name])
        for name, (least, most) in ranges.items()
        if name in dtypes
    }
    _check_range("arrival_us", columns["arrival"] < np.maximum.accumulate(columns["arrival"]))
    if "tool" in columns:
        # The leading 0 keeps that number for "no tool".
        columns["tool"] = number_by_first_use(np.append(0, columns["tool"]))[1:]
    if "hint_s" in table.column_names:
        columns["hint"] = _floats(table, "hint_s", 0)
    return columns


def _read_chains(table: "Table", partial: np.ndarray) -> Chains:
    """Return the chains that `_chain_columns` stored."""
    blocks = _integers(table, "blocks", np.where(partial, 1, 0), limits.MAX_CHAIN_BLOCKS).astype(np.int32)
    shared_with = _integers(table, "shared_with", -1, np.arange(table.num_rows) - 1).astype(np.int32)
    max_shared_blocks = np.minimum(blocks, np.where(shared_with < 0, 0, blocks[shared_with]))
    shared_blocks = _integers(table, "shared_blocks", 0, max_shared_blocks).astype(np.int32)
    return Chains(*_chains.lanes_from_sharing(shared_with, shared_blocks, blocks), blocks).balanced()


def _integers(table: "Table", name: str, least: int | np.ndarray, most: int | np.ndarray) -> np.ndarray:
    """Return a column of whole numbers. Raise if one is outside its bounds, which may differ by row."""
    values: np.ndarray = table[name].to_numpy()
    if values.dtype.kind not in "iub":
        raise ValueError(f"{name} does not hold whole numbers")
    _check_range(name, (values < least) | (values > most))
    return values


def _floats(table: "Table", name: str, least: float) -> np.ndarray:
    """Return a column of numbers, which may be NaN. Raise if one is below `least`."""
    values: np.ndarray = table[name].to_numpy().astype(np.float64)
    _check_range(name, values < least)
    return values


def _check_range(name: str, is_out_of_range: np.ndarray) -> None:
    if is_out_of_range.any():
        raise ValueError(f"row {np.argmax(is_out_of_range) + 1}: {name} is out of range")
