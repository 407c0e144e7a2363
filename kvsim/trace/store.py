"""kvsim's own Parquet form of a trace. docs/parquet.md has the schema.

It holds no text, path, tool name or original id. A user's own columns keep their names, since a policy asks for them
by name, and so do models on the price list. A released version must stay readable for ever, so a change of meaning
needs a new version and a file in tests/stored/.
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
    SECOND,
    UNKNOWN,
    Follows,
    Origin,
    Provider,
    Starts,
    Stop,
    Trace,
    number_by_first_use,
)

if TYPE_CHECKING:
    from pyarrow import Table
    from pyarrow.parquet import ParquetFile

VERSION = 2
METADATA_KEY = b"kvsim"
_STORED_NAMES = {"arrival": "arrival_us", "duration": "duration_us", "lifetime": "lifetime_s", "hint": "hint_s"}
_EXTRA = "extra_"
_ORIGIN_FIELDS = ("own_clock", "synthetic", "sessions_inferred", "caveats", "rows")


def write_stored(trace: Trace, path: str | Path, public_models: Sequence[str]) -> None:
    import pyarrow
    import pyarrow.parquet

    chains, count = trace.chains, len(trace)
    shared = chains.reuse.seen_blocks
    nodes = chains.followed_by(chains.cut(shared)).nodes()
    first_user = nodes.least(np.tile(np.arange(count), 2))[nodes.of_chain[count:]]
    columns = {_STORED_NAMES.get(name, name): getattr(trace, name) for name in COLUMNS} | {
        "session_start_us": trace.session_start[trace.session],
        "blocks": chains.length,
        "shared_blocks": shared,
        "shared_with": np.where(shared > 0, first_user, -1).astype(np.int32),
    }
    columns |= {_STORED_NAMES.get(name, name): values for name, values in trace.optional_columns.items()}
    columns |= {_EXTRA + name: values for name, values in trace.extra_columns.items()}
    about = {
        "version": VERSION,
        "block_size": trace.block_size,
        "source_format": trace.origin.format,
        "starts": asdict(trace.starts),
        "oracle_hints": trace.origin.oracle_hints,
        "stub_output_share": trace.origin.stub_output_share,
        "models": list(public_models) or [""] * len(trace.model_names),
        **{name: getattr(trace.origin, name) for name in _ORIGIN_FIELDS},
    }
    table = pyarrow.table(columns, metadata={METADATA_KEY: json.dumps(about)})
    with atomic_path(path) as scratch:
        pyarrow.parquet.write_table(table, scratch, compression="zstd", write_page_checksum=True)


def read_stored(file: "ParquetFile", name: str, place: str) -> Trace:
    """`file` is an open ParquetFile. It may come from anyone, so every index is checked before C code sees it."""
    import pyarrow

    try:
        about = json.loads(file.schema_arrow.metadata[METADATA_KEY])
        if about["version"] not in range(1, VERSION + 1):
            raise TraceError(f"{place}: it is in version {about['version']} of kvsim's format; update kvsim to read it")
        if not 0 < file.metadata.num_rows <= limits.MAX_REQUESTS:
            raise ValueError(f"it has {file.metadata.num_rows:,} rows")
        return _trace(file.read(), about, name)
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, TypeError) as error:
        raise TraceError(f"{place}: a damaged kvsim trace ({error})") from None


def _trace(table: "Table", about: dict[str, Any], name: str) -> Trace:
    count, block_size, longest = table.num_rows, int(about["block_size"]), 20 * limits.MAX_SECONDS * SECOND

    def column(stored: str, least: int | np.ndarray, most: int | np.ndarray) -> np.ndarray:
        values: np.ndarray = table[stored].to_numpy()
        if values.dtype.kind not in "iub":
            raise ValueError(f"{stored} does not hold whole numbers")
        wrong = (values < least) | (values > most)
        if wrong.any():
            raise ValueError(f"row {np.argmax(wrong) + 1}: {stored} is out of range")
        return values

    def numbers(stored: str, least: float) -> np.ndarray:
        values: np.ndarray = table[stored].to_numpy().astype(np.float64)
        if (values < least).any():
            raise ValueError(f"row {np.argmax(values < least) + 1}: {stored} is out of range")
        return values

    ranges: dict[str, tuple[int | np.ndarray, int]] = {
        "arrival": (np.maximum.accumulate(np.maximum(table["arrival_us"].to_numpy(), 0)), longest),
        "duration": (UNKNOWN, longest),
        "reported_hit_tokens": (UNKNOWN, 3 * limits.MAX_TOKENS),
        "input_tokens": (0, 3 * limits.MAX_TOKENS),
        "session": (0, count),
        "stop": (0, max(Stop)),
        "provider": (0, max(Provider)),
    }
    columns: dict[str, np.ndarray] = {
        each: column(_STORED_NAMES.get(each, each), *ranges.get(each, (0, 2**31 - 1))).astype(kind)
        for each, kind in COLUMNS.items()
    }
    held = table.column_names
    if "tool" in held:
        columns["tool"] = number_by_first_use(np.append(0, column("tool", 0, 2**31 - 1)))[1:]
    models = [str(each) for each in about.get("models", [""])]
    if "model" in held:
        columns["model"] = column("model", 0, len(models) - 1).astype(np.int32)
    if "follows" in held:
        columns["follows"] = column("follows", 0, max(Follows)).astype(np.int8)
    for each in {"written_tokens", "written_5m_tokens"} & {*held}:
        columns[each] = column(each, UNKNOWN, 2**31 - 1).astype(np.int32)
    if "hint_s" in held:
        columns["hint"] = numbers("hint_s", 0)
    extra = {each.removeprefix(_EXTRA): numbers(each, -np.inf) for each in held if each.startswith(_EXTRA)}
    if block_size < 1:
        raise ValueError("the block size is not positive")
    blocks = column("blocks", columns["partial"], limits.MAX_CHAIN_BLOCKS)
    shared_with = column("shared_with", -1, np.arange(count) - 1)
    shared = column("shared_blocks", 0, np.minimum(blocks, np.where(shared_with < 0, 0, blocks[shared_with])))
    shared_with, shared, blocks = (each.astype(np.int32) for each in (shared_with, shared, blocks))
    chains = Chains(*_chains.link(shared_with, shared, blocks), blocks).balanced()
    session_start = np.zeros(columns["session"].max() + 1, np.int64)
    session_start[columns["session"]] = column("session_start_us", 0, columns["arrival"])
    starts = Starts(**about["starts"])
    origin = Origin(
        name,
        "kvsim",
        files=1,
        oracle_hints=str(about.get("oracle_hints", "")),
        stub_output_share=float(about.get("stub_output_share", 0)),
        notes=[f"Converted from {about['source_format']}, in version {about['version']} of the format; {starts}."],
        **{field: about[field] for field in _ORIGIN_FIELDS},
    )
    return Trace(
        chains,
        **columns,
        block_size=block_size,
        session_names=[],
        session_start=session_start,
        origin=origin,
        starts=starts,
        extra_columns=extra,
        tool_names=[],
        model_names=models,
    )
