"""Writes a trace for sharing: in kvsim's Parquet form, or as Mooncake JSON lines for other tools."""

import gzip
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvsim.errors import KvsimError
from kvsim.files import atomic_path
from kvsim.progress import progress
from kvsim.trace.store import write_stored
from kvsim.trace.trace import Trace

MOONCAKE_BLOCK_SIZE = 512


def write_trace(trace: Trace, path: str | Path, public_models: Sequence[str] = ()) -> None:
    """Write `trace` as .parquet, which keeps everything, or as Mooncake .jsonl or .jsonl.gz.

    A model's name may be private, so the file has `public_models` in place of `trace.model_names`.
    """
    if str(path).lower().endswith(".parquet"):
        write_stored(trace, path, public_models)
    elif str(path).lower().endswith((".jsonl", ".jsonl.gz")):
        _write_mooncake(trace, path)
    else:
        raise KvsimError(f"cannot write {path}: the name must end in .parquet, .jsonl or .jsonl.gz")


def _write_mooncake(trace: Trace, path: str | Path) -> None:
    constants: dict[str, object] = {} if trace.block_size == MOONCAKE_BLOCK_SIZE else {"block_size": trace.block_size}
    # Other dialects with a block size count in seconds, and a long trace's offsets could pass for epoch seconds.
    constants |= {"time_unit": "ms"} if constants or trace.span_seconds >= 1e6 else {}
    constants |= {"synthetic": True} if trace.origin.synthetic else {}
    fresh_id = int((trace.chains.length - trace.chains.reuse.seen_blocks).sum())
    rows = zip(trace.arrival.tolist(), trace.input_tokens.tolist(), trace.output_tokens.tolist(), strict=True)
    with (
        atomic_path(path) as scratch,
        gzip.open(scratch, "wb", 3) if str(path).lower().endswith(".gz") else scratch.open("wb") as file,
        progress(f"writing {path}", len(trace)) as advance,
    ):
        for (arrival, tokens, output), chain in zip(rows, trace.chains.balanced().block_ids(), strict=True):
            ids = chain.tolist()
            # Mooncake gives a part-filled block an id too.
            if 0 < tokens - len(ids) * trace.block_size < trace.block_size:
                ids.append(fresh_id)
                fresh_id += 1
            fields = {"timestamp": (arrival + 500) // 1000, "input_length": tokens, "output_length": output}
            file.write(msgspec.json.encode({**fields, "hash_ids": ids, **constants}) + b"\n")
            advance(1)
