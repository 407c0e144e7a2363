"""The output of `kvsim inspect`."""

from kvsim import text
from kvsim.analysis.inspection import Inspection, SourceInspection
from kvsim.report.table import Columns, TextTable
from kvsim.report.terminal import say
from kvsim.stats import ratio

_LABEL_WIDTH = 17
_SOURCE_COLUMNS: Columns[SourceInspection] = {
    "source": lambda source: source.source,
    "from": lambda source: text.duration(source.first_arrival_seconds),
    "to": lambda source: text.duration(source.last_arrival_seconds),
    "sessions": lambda source: text.number(source.sessions),
    "requests": lambda source: text.number(source.requests),
    "input tokens": lambda source: text.number(source.input_tokens),
    "output tokens": lambda source: text.number(source.output_tokens),
    "reusable": lambda source: _share_of_input(source.reusable_tokens, source),
    "reported hits": lambda source: _share_of_input(source.reported_hit_tokens, source),
}


def print_inspection(inspection: Inspection) -> None:
    """Print what kvsim read from a trace, one labelled fact a line."""
    for label, fact in _facts(inspection).items():
        _print_under_label(label, [fact] if fact else [])
    _print_under_label("rows", [f"{count:,} {kind}" for kind, count in inspection.rows.items()])
    _print_under_label("notes", list(inspection.notes))
    if inspection.by_source:
        say()
        TextTable.of(inspection.by_source, _SOURCE_COLUMNS).print()


def _share_of_input(tokens: int | None, source: SourceInspection) -> str:
    return text.percent(None if tokens is None else ratio(tokens, source.input_tokens))


def _print_under_label(label: str, lines: list[str]) -> None:
    """Print the lines in one column, with the label beside the first."""
    for line in lines:
        say(line, label.ljust(_LABEL_WIDTH))
        label = ""


def _facts(inspection: Inspection) -> dict[str, str]:
    """Return each fact by its label. A fact that the trace does not record is an empty string."""

    def with_share(tokens: int | None) -> str:
        if tokens is None:
            return ""
        return f"{tokens:,} ({text.percent(tokens / max(inspection.input_tokens, 1))} of input tokens)"

    file_format = inspection.format
    if inspection.files > 1:
        file_format += f", {inspection.files:,} files"
    sessions = f"{inspection.sessions:,}"
    if inspection.sessions_inferred:
        sessions += " (inferred from prefixes)"
    num_estimated = inspection.requests - inspection.requests_with_duration
    lifetimes = [
        f"{text.duration(int(seconds))} on {num_requests:,} requests"
        for seconds, num_requests in inspection.requests_by_lifetime_seconds.items()
    ]
    return {
        "trace": inspection.trace,
        "format": file_format,
        "time unit": inspection.time_unit,
        "span": f"{text.duration(inspection.span_seconds)}, {inspection.session_starts}",
        "block size": f"{inspection.block_size} tokens",
        "sessions": f"{sessions}, with {inspection.agents:,} agents",
        "requests": f"{inspection.requests:,}",
        "durations": f"{num_estimated:,} estimated at 25 ms an output token" if num_estimated else "as recorded",
        "input tokens": f"{inspection.input_tokens:,}",
        "output tokens": f"{inspection.output_tokens:,}",
        "reusable tokens": with_share(inspection.reusable_tokens),
        "reported hits": with_share(inspection.reported_hit_tokens),
        "cache lifetimes": ", ".join(lifetimes),
    }
