"""`kvsim convert`."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvsim.api.groups import command_option, output_option
from kvsim.cli.options import TRACES, command
from kvsim.settings import LoadOptions

if TYPE_CHECKING:
    from kvsim.trace.trace import Trace


@dataclass(frozen=True, kw_only=True)
class ConvertArguments:
    """The options of `convert`."""

    out: "str" = output_option(
        "The file to write: .parquet for kvsim's own format, or .jsonl or .jsonl.gz for Mooncake's.", required=True
    )
    aiperf: "bool" = command_option(
        False, "Write a .jsonl file that AIPerf replays against a server, with its sessions and pauses.", parsed_as=bool
    )
    loading: LoadOptions


@command(ConvertArguments, TRACES, main_options=("out", "aiperf"))
def convert(traces: tuple[str, ...], arguments: ConvertArguments) -> None:
    """Write a trace in a compact form that can be shared.

    The file holds no prompt text, paths, tool names or original ids. Parquet gives the same results as its source.
    Mooncake's format loses durations, sessions, stop reasons, tools and hints. With --aiperf it keeps the sessions
    and their pauses.
    """
    from kvsim.api.load import as_trace
    from kvsim.billing.prices import load_prices
    from kvsim.report import terminal
    from kvsim.trace.export import write_trace

    out = arguments.out
    trace = as_trace(traces, arguments.loading)
    if arguments.aiperf:
        _convert_for_aiperf(trace, out)
        return
    prices = load_prices()
    write_trace(trace, out, [prices.listed_name(name) for name in trace.model_names])
    terminal.say(
        f"Wrote {out}: {len(trace):,} requests of {trace.label}, {os.path.getsize(out):,} bytes; {trace.starts}."
    )
    if trace.extra_columns and out.lower().endswith(".parquet"):
        terminal.say(f"It holds your own columns, with their names: {', '.join(trace.extra_columns)}.")
    terminal.warn(trace.origin.warnings)


def _convert_for_aiperf(trace: "Trace", out: str) -> None:
    """Write AIPerf's input, say how near its replay comes to the trace, and print the command that replays it."""
    from kvsim import text
    from kvsim.launch.shell import quote
    from kvsim.report import terminal
    from kvsim.trace.aiperf import write_for_aiperf

    written = write_for_aiperf(trace, out)
    terminal.say(
        f"Wrote {out}: {len(trace):,} requests of {trace.label} in {text.count(written.conversations, 'conversation')}"
        f"; {trace.starts}. AIPerf will send {written.input_tokens:,} prompt tokens, for the trace's "
        f"{int(trace.input_tokens.sum()):,}, over about {text.duration(trace.span_seconds)}. To replay it:"
    )
    # The command is not wrapped, so that it can be copied.
    print(
        "  aiperf profile --url http://127.0.0.1:8000 --model MODEL --endpoint-type chat --streaming \\\n"
        f"    --input-file {quote(out)} --custom-dataset-type mooncake_trace --fixed-schedule \\\n"
        f"    --isl-block-size {trace.block_size} --extra-inputs ignore_eos:true --use-server-token-count \\\n"
        "    --session-header X-Session-ID --no-gpu-telemetry --no-server-metrics"
    )
    warnings = trace.origin.warnings
    if written.rewrites:
        warnings.append(
            f"AIPerf can only append to a history, so each rewritten prompt ({written.rewrites:,} in all) starts a new "
            "conversation at its recorded time. It then misses what the earlier turns had added."
        )
    terminal.warn(warnings)
