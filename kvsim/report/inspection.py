"""The output of `kvsim inspect`."""

from typing import Any

import numpy as np

from kvsim.report import text
from kvsim.report.terminal import say
from kvsim.trace.trace import UNKNOWN, Trace


def inspection(trace: Trace) -> dict[str, Any]:
    origin, chains, reports = trace.origin, trace.whole_chains, trace.reported_hit_tokens != UNKNOWN
    lifetimes, counts = np.unique(trace.lifetime[trace.lifetime > 0], return_counts=True)
    return {
        "trace": trace.label,
        "format": origin.format,
        "synthetic": origin.synthetic,
        "files": origin.files,
        "time_unit": origin.time_unit,
        "block_size": trace.block_size,
        "sessions": trace.sessions,
        "sessions_inferred": origin.sessions_inferred,
        "agents": len(np.unique(trace.agent)),
        "session_starts": str(trace.starts),
        "span_seconds": trace.span_seconds,
        "requests": len(trace),
        "requests_with_duration": int(np.count_nonzero(trace.duration != UNKNOWN)),
        "input_tokens": int(trace.input_tokens.sum()),
        "output_tokens": int(trace.output_tokens.sum()),
        "blocks": int(chains.length.sum()),
        "reusable_tokens": int(chains.reuse.seen_blocks.sum()) * trace.block_size,
        **({"reported_hit_tokens": int(trace.reported_hit_tokens[reports].sum())} if reports.any() else {}),
        "requests_by_lifetime_seconds": dict(zip(map(str, lifetimes), counts.tolist(), strict=True)),
        "rows": origin.rows,
        "notes": origin.notes,
        "warnings": origin.warnings,
    }


def print_inspection(found: dict[str, Any]) -> None:
    def share(tokens: int) -> str:
        return f"{tokens:,} ({text.percent(tokens / max(found['input_tokens'], 1))} of input tokens)"

    estimated = found["requests"] - found["requests_with_duration"]
    lifetimes = found["requests_by_lifetime_seconds"].items()
    lines = {
        "trace": found["trace"],
        "format": found["format"] + (f", {found['files']:,} files" if found["files"] > 1 else ""),
        "time unit": found["time_unit"],
        "span": f"{text.duration(found['span_seconds'])}, {found['session_starts']}",
        "block size": f"{found['block_size']} tokens",
        "sessions": f"{found['sessions']:,}{' (inferred from prefixes)' * found['sessions_inferred']}"
        + f", with {found['agents']:,} agents",
        "requests": f"{found['requests']:,}",
        "durations": f"{estimated:,} estimated at 25 ms an output token" if estimated else "as recorded",
        "input tokens": f"{found['input_tokens']:,}",
        "output tokens": f"{found['output_tokens']:,}",
        "reusable tokens": share(found["reusable_tokens"]),
        "reported hits": share(found["reported_hit_tokens"]) if "reported_hit_tokens" in found else "",
        "cache lifetimes": ", ".join(
            f"{text.duration(int(seconds))} on {count:,} requests" for seconds, count in lifetimes
        ),
    }
    rows = [("rows", f"{count:,} {what}") for what, count in found["rows"].items()]
    previous = ""
    for name, value in [*lines.items(), *rows, *(("notes", note) for note in found["notes"])]:
        if value:
            say(value, f"{'' if name == previous else name:<17}")
            previous = name
