"""Writes a trace for sharing: in kvsim's Parquet form, or as Mooncake JSON lines for other tools."""

import gzip
import itertools
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvsim.errors import KvsimError
from kvsim.files import atomic_path
from kvsim.progress import progress
from kvsim.trace.store import write_stored
from kvsim.trace.trace import Trace

MOONCAKE_BLOCK_SIZE = 512
# From this length on, a reader could take a trace's milliseconds for seconds since 1970.
_AMBIGUOUS_SPAN_SECONDS = 1e6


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
    """Write a JSON line for each request, with an id for each of its blocks."""
    common_fields = _common_fields(trace)
    num_distinct_blocks = int((trace.chains.length - trace.chains.reuse.seen_blocks).sum())
    unused_ids = itertools.count(num_distinct_blocks)
    columns = trace.arrival.tolist(), trace.input_tokens.tolist(), trace.output_tokens.tolist()
    requests = zip(*columns, trace.chains.balanced().block_ids(), strict=True)
    with (
        atomic_path(path) as scratch,
        gzip.open(scratch, "wb", 3) if str(path).lower().endswith(".gz") else scratch.open("wb") as file,
        progress(f"writing {path}", len(trace)) as advance,
    ):
        for arrival_us, input_tokens, output_tokens, block_ids in requests:
            hash_ids = block_ids.tolist()
            # Mooncake gives a partly filled block an id too.
            if 0 < input_tokens - len(hash_ids) * trace.block_size < trace.block_size:
                hash_ids.append(next(unused_ids))
            line = {
                "timestamp": (arrival_us + 500) // 1000,
                "input_length": input_tokens,
                "output_length": output_tokens,
                "hash_ids": hash_ids,
                **common_fields,
            }
            file.write(msgspec.json.encode(line) + b"\n")
            advance(1)


def _common_fields(trace: Trace) -> dict[str, object]:
    """Return the fields that every line needs beyond Mooncake's own, so that it is read back rightly."""
    fields: dict[str, object] = {}
    if trace.block_size != MOONCAKE_BLOCK_SIZE:
        fields["block_size"] = trace.block_size
    # Other dialects that state a block size count in seconds.
    if "block_size" in fields or trace.span_seconds >= _AMBIGUOUS_SPAN_SECONDS:
        fields["time_unit"] = "ms"
    if trace.origin.synthetic:
        fields["synthetic"] = True
    return fields
