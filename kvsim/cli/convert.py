"""`kvsim convert`."""

import os
from dataclasses import dataclass

from kvsim.api.groups import output_option
from kvsim.cli.options import TRACES, command
from kvsim.settings import LoadOptions


@dataclass(frozen=True, kw_only=True)
class ConvertArguments:
    """The options of `convert`."""

    out: "str" = output_option(
        "The file to write: .parquet for kvsim's own format, or .jsonl or .jsonl.gz for Mooncake's.", required=True
    )
    loading: LoadOptions


@command(ConvertArguments, TRACES, main_options=("out",))
def convert(traces: tuple[str, ...], arguments: ConvertArguments) -> None:
    """Write a trace in a compact form that can be shared.

    The file holds no prompt text, paths, tool names or original ids. Parquet gives the same results as its source.
    Mooncake's format loses durations, sessions, stop reasons, tools and hints.
    """
    from kvsim.api.load import as_trace
    from kvsim.billing.prices import load_prices
    from kvsim.report import terminal
    from kvsim.trace.export import write_trace

    out = arguments.out
    trace = as_trace(traces, arguments.loading)
    prices = load_prices()
    write_trace(trace, out, [prices.listed_name(name) for name in trace.model_names])
    terminal.say(
        f"Wrote {out}: {len(trace):,} requests of {trace.label}, {os.path.getsize(out):,} bytes; {trace.starts}."
    )
    if trace.extra_columns and out.lower().endswith(".parquet"):
        terminal.say(f"It holds your own columns, with their names: {', '.join(trace.extra_columns)}.")
    terminal.warn(trace.origin.warnings)
