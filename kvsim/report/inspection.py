"""The output of `kvsim inspect`."""

from kvsim import text
from kvsim.analysis.inspection import Inspection
from kvsim.report.terminal import say


def print_inspection(found: Inspection) -> None:
    def share(tokens: int) -> str:
        return f"{tokens:,} ({text.percent(tokens / max(found.input_tokens, 1))} of input tokens)"

    estimated = found.requests - found.requests_with_duration
    lifetimes = found.requests_by_lifetime_seconds.items()
    lines = {
        "trace": found.trace,
        "format": found.format + (f", {found.files:,} files" if found.files > 1 else ""),
        "time unit": found.time_unit,
        "span": f"{text.duration(found.span_seconds)}, {found.session_starts}",
        "block size": f"{found.block_size} tokens",
        "sessions": f"{found.sessions:,}{' (inferred from prefixes)' * found.sessions_inferred}"
        + f", with {found.agents:,} agents",
        "requests": f"{found.requests:,}",
        "durations": f"{estimated:,} estimated at 25 ms an output token" if estimated else "as recorded",
        "input tokens": f"{found.input_tokens:,}",
        "output tokens": f"{found.output_tokens:,}",
        "reusable tokens": share(found.reusable_tokens),
        "reported hits": "" if found.reported_hit_tokens is None else share(found.reported_hit_tokens),
        "cache lifetimes": ", ".join(
            f"{text.duration(int(seconds))} on {count:,} requests" for seconds, count in lifetimes
        ),
    }
    rows = [("rows", f"{count:,} {what}") for what, count in found.rows.items()]
    previous = ""
    for name, value in [*lines.items(), *rows, *(("notes", note) for note in found.notes)]:
        if value:
            say(value, f"{'' if name == previous else name:<17}")
            previous = name
