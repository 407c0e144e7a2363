import os

import click

from kvsim.cli import options
from kvsim.settings import LoadOptions


@click.command()
@options.output("--out", "-o", required=True, metavar="FILE", help="A .parquet file, or Mooncake .jsonl or .jsonl.gz.")
@options.traces
@options.groups
def convert(out: str, traces: tuple[str, ...], loading: LoadOptions) -> None:
    """Write a trace in a compact form that can be shared.

    It holds no prompt text, paths, tool names or original ids. Parquet gives the same results as its source. Mooncake's
    format loses durations, sessions, stop reasons, tools and hints.
    """
    from kvsim.billing.prices import load_prices
    from kvsim.ingest.load import load_trace
    from kvsim.report import terminal
    from kvsim.trace.export import write_trace

    trace = load_trace(traces, loading)
    write_trace(trace, out, list(map(load_prices().listed_name, trace.model_names)))
    terminal.say(
        f"Wrote {out}: {len(trace):,} requests of {trace.label}, {os.path.getsize(out):,} bytes; {trace.starts}."
    )
    if trace.extra_columns and out.lower().endswith(".parquet"):
        terminal.say(f"It holds your own columns, with their names: {', '.join(trace.extra_columns)}.")
    terminal.warn(trace.origin.warnings)
