"""Saves parsed traces on disk, so that a second command on the same files need not parse them again.

The cache only ever saves time. If an entry is out of date, damaged or cannot be written, the files are simply read.
"""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kvsim.errors import KvsimError
from kvsim.files import atomic_path, cache_folder, code_files, switched_on
from kvsim.ingest.read import read_files
from kvsim.ingest.sources import can_read_again, files_under, write_ahead_log
from kvsim.settings import ReadOptions
from kvsim.trace.chains import Chains
from kvsim.trace.trace import COLUMNS, OPTIONAL_COLUMNS, Origin, SourceLog, Starts, Trace

# Once the entries take more space than this, the oldest are deleted.
MAX_BYTES = 2 * 2**30
# File times advance in ticks. A file that changed within the last tick could change again and keep the same time.
_TICK_NANOSECONDS = 20_000_000


class _FileState(NamedTuple):
    """What shows that a file has changed. `changed_ns` moves even if an edit restores the size and `modified_ns`."""

    path: str
    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def read_cached(name: str, paths: Sequence[str | Path], options: ReadOptions) -> Trace:
    """Return what `read_files` would: from the cache if the files are unchanged, and else by reading and saving it."""
    started_ns = time.time_ns()
    states = None if switched_on("KVSIM_NO_CACHE") else _file_states(paths, options)
    if states is None:
        return read_files(name, paths, options)
    # The key leaves out the files' states, so a growing log replaces its entry and does not fill the cache.
    key = _digest([name, [(str(path), os.path.abspath(path)) for path in paths], asdict(options)])
    entry = cache_folder() / "kvsim-traces" / f"{key}.npz"
    # Damage can surface as nearly any error, from the zip's checksums or from numpy's headers.
    with suppress(Exception):
        return _load_entry(entry, _digest(states))

    trace = read_files(name, paths, options)
    just_changed = any(abs(started_ns - state.changed_ns) <= _TICK_NANOSECONDS for state in states)
    if not just_changed and states == _file_states(paths, options):
        with suppress(OSError, KvsimError):
            _save_entry(entry, _digest(states), trace)
            _delete_oldest(keep=entry)
    return trace


def _digest(value: object) -> str:
    """Return a short hash of a value's repr."""
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:32]


def _file_states(paths: Sequence[str | Path], options: ReadOptions) -> list[_FileState] | None:
    """Return the state of every file that the trace depends on: the inputs, the tokenizer and kvsim's own readers.

    Return None if the trace cannot be cached, because an input is a pipe or cannot be examined.
    """
    if not can_read_again(paths):
        return None
    local_tokenizer = [options.tokenizer] if options.tokenizer and os.path.exists(options.tokenizer) else []
    database_logs = [log for path in paths if (log := write_ahead_log(Path(path))).exists()]
    states = []
    try:
        for path in (*paths, *database_logs, *local_tokenizer, *code_files("trace", "ingest")):
            for file in files_under(Path(path)):
                stat = file.stat()
                states.append(_FileState(str(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    except OSError:
        return None
    return states


def arrays_of(trace: Trace) -> dict[str, Any]:
    """Return all the arrays that a trace consists of, by name."""
    chains = {field.name: getattr(trace.chains, field.name) for field in fields(Chains)}
    arrays = {name: getattr(trace, name) for name in (*COLUMNS, "session_start")} | chains | trace.optional_columns
    if trace.extra_columns:
        arrays["extra_names"] = np.array(list(trace.extra_columns))
        arrays["extra_values"] = np.array(list(trace.extra_columns.values()))
    return arrays


def _save_entry(entry: Path, stamp: str, trace: Trace) -> None:
    """Write a trace to the cache. `stamp` is the digest of the states of the files that it was read from."""
    metadata = {
        "stamp": stamp,
        "block_size": trace.block_size,
        "session_names": trace.session_names,
        "tool_names": trace.tool_names,
        "model_names": trace.model_names,
        "origin": asdict(trace.origin),
        "starts": asdict(trace.starts),
    }
    # The folder is private. An entry holds no prompt, but it does name the user's files and sessions.
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_path(entry) as scratch, scratch.open("wb") as file:
        np.savez(file, about=np.frombuffer(json.dumps(metadata).encode(), np.uint8), **arrays_of(trace))


def _delete_oldest(keep: Path) -> None:
    """Delete the oldest entries until the rest fit in MAX_BYTES, but never the entry `keep`."""
    total_bytes = 0
    for entry in sorted(keep.parent.glob("*.npz"), key=lambda path: -path.stat().st_mtime):
        total_bytes += entry.stat().st_size
        if total_bytes > MAX_BYTES and entry != keep:
            entry.unlink(missing_ok=True)


def _load_entry(entry: Path, stamp: str) -> Trace:
    """Return the trace in a cache entry. Raise LookupError if it was saved with another `stamp`."""
    with entry.open("rb") as file, np.load(file) as arrays:
        metadata = json.loads(arrays["about"].tobytes())
        if metadata.pop("stamp") != stamp:
            raise LookupError("the files have changed")
        sources = [SourceLog(**source) for source in metadata["origin"].pop("sources")]
        metadata["origin"] = Origin(**metadata["origin"], sources=sources)
        metadata["starts"] = Starts(**metadata["starts"])
        extra_names = arrays.get("extra_names", np.empty(0)).tolist()
        extra_values = arrays.get("extra_values", ())
        return Trace(
            chains=Chains(**{field.name: arrays[field.name] for field in fields(Chains)}),
            **{name: arrays[name] for name in (*COLUMNS, "session_start")},
            **{name: arrays[name] for name in OPTIONAL_COLUMNS if name in arrays},
            extra_columns=dict(zip(extra_names, extra_values, strict=True)),
            **metadata,
        )
