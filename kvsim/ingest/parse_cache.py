"""Keeps parsed traces, so that a second run on the same files skips parsing.

An entry is only ever a short cut: if it is stale, damaged or unwritable, the files are read again.
"""

import hashlib
import json
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np

from kvsim.errors import KvsimError
from kvsim.files import atomic_path, cache_folder, code_files, switched_on
from kvsim.ingest.read import read_files
from kvsim.ingest.sources import can_read_again, files_under
from kvsim.settings import ReadOptions
from kvsim.trace.chains import Chains
from kvsim.trace.trace import COLUMNS, OPTIONAL_COLUMNS, Origin, Starts, Trace

MAX_BYTES = 2 * 2**30
# File times advance in ticks, so a file changed within the last one could change again unseen.
_TICK_NANOSECONDS = 20_000_000


def read_cached(name: str, paths: Sequence[str | Path], options: ReadOptions) -> Trace:
    started = time.time_ns()
    stamp = None if switched_on("KVSIM_NO_CACHE") else _stamp(paths, options)
    if stamp is None:
        return read_files(name, paths, options)
    # A changed file keeps its entry's name, so a growing log does not fill the cache with its past.
    key = _digest([name, [(str(path), os.path.abspath(path)) for path in paths], asdict(options)])
    entry = cache_folder() / "kvsim-traces" / f"{key}.npz"
    # Damage can surface as nearly any error, from the zip's checksums or from numpy's headers.
    with suppress(Exception):
        return _open(entry, _digest(stamp))
    trace = read_files(name, paths, options)
    if stamp == _stamp(paths, options) and all(abs(started - changed) > _TICK_NANOSECONDS for *_, changed in stamp):
        with suppress(OSError, KvsimError):
            _save(entry, _digest(stamp), trace)
    return trace


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode(errors="backslashreplace")).hexdigest()[:32]


def _stamp(paths: Sequence[str | Path], options: ReadOptions) -> list[tuple[str, int, int, int, int]] | None:
    """What identifies the files, and the code that reads them; None for a pipe, which has no second read.

    The change time moves even when an edit keeps the size and restores the modification time.
    """
    if not can_read_again(paths):
        return None
    local_tokenizer = [options.tokenizer] if options.tokenizer and os.path.exists(options.tokenizer) else []
    code = code_files("trace", "ingest")
    try:
        stats = [(file, file.stat()) for path in (*paths, *local_tokenizer, *code) for file in files_under(Path(path))]
    except OSError:
        return None
    return [(str(file), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for file, stat in stats]


def arrays_of(trace: Trace) -> dict[str, Any]:
    chains = {field.name: getattr(trace.chains, field.name) for field in fields(Chains)}
    arrays = {name: getattr(trace, name) for name in (*COLUMNS, "session_start")} | chains | trace.optional_columns
    if trace.extra_columns:
        arrays["extra_names"] = np.array(list(trace.extra_columns))
        arrays["extra_values"] = np.array(list(trace.extra_columns.values()))
    return arrays


def _save(entry: Path, stamp: str, trace: Trace) -> None:
    about = {"stamp": stamp, "block_size": trace.block_size, "session_names": trace.session_names}
    about |= {"origin": asdict(trace.origin), "starts": asdict(trace.starts), "tool_names": trace.tool_names}
    about["model_names"] = trace.model_names
    # It holds no prompt, but it does name the user's files and sessions.
    entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with atomic_path(entry) as scratch, scratch.open("wb") as file:
        np.savez(file, about=np.frombuffer(json.dumps(about).encode(), np.uint8), **arrays_of(trace))
    held = 0
    for other in sorted(entry.parent.glob("*.npz"), key=lambda each: -each.stat().st_mtime):
        held += other.stat().st_size
        if held > MAX_BYTES and other != entry:
            other.unlink(missing_ok=True)


def _open(entry: Path, stamp: str) -> Trace:
    with entry.open("rb") as file, np.load(file) as arrays:
        about = json.loads(arrays["about"].tobytes())
        if about.pop("stamp") != stamp:
            raise LookupError("the files have changed")
        names, values = arrays.get("extra_names", np.empty(0)), arrays.get("extra_values", ())
        return Trace(
            Chains(*(arrays[field.name] for field in fields(Chains))),
            **{name: arrays[name] for name in (*COLUMNS, "session_start")},
            **{name: arrays[name] for name in OPTIONAL_COLUMNS if name in arrays},
            extra_columns=dict(zip(names.tolist(), values, strict=True)),
            **about | {"origin": Origin(**about["origin"]), "starts": Starts(**about["starts"])},
        )
