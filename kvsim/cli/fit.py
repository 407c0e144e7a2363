import click

from kvsim.cli import options
from kvsim.groups import FittedSetup, GpuPrice
from kvsim.settings import IntervalOptions, LoadOptions, ReplayOptions, TargetOptions


@click.command()
@click.option("--target", metavar="RATE", help="Without GPUs: the block hit rate to keep.  [default: 90%]")
@options.as_json
@options.traces
@options.groups
def fit(
    latency: TargetOptions,
    target: str | None,
    as_json: bool,
    price: GpuPrice,
    setup: FittedSetup,
    rules: ReplayOptions,
    traces: tuple[str, ...],
    loading: LoadOptions,
    work: IntervalOptions,
) -> None:
    """Say how many agents fit, or how many GPUs they need.

    With --gpu or --timing it simulates, to keep a latency. Without, it replays, to keep a hit rate. Each list
    takes one value here.

    \b
    kvsim fit claude-code --model llama-3.1-70b --gpu h200 --ttft 5
    kvsim fit claude-code --model llama-3.1-70b --gpu h200 --ttft 5 \\
        --agents 100 --router llm-d --gpu-price 3
    kvsim fit claude-code --model llama-3.1-70b --capacity 1TiB --target 90%
    """
    from kvsim.ingest.load import load_trace
    from kvsim.report import terminal
    from kvsim.report.fit import print_engine_fit, print_fit
    from kvsim.sizing.by_hit_rate import agents_that_fit, fit_simulates
    from kvsim.sizing.by_latency import size_engine

    if fit_simulates(setup, rules, target, latency, price):
        sized = size_engine(load_trace(traces, loading), setup, latency, price.gpu_price, work)
        terminal.print_json(sized) if as_json else print_engine_fit(sized, traces)
        terminal.warn(sized.meta.provenance.warnings)
    else:
        found = agents_that_fit(load_trace(traces, loading), setup, rules, target, work)
        terminal.print_json(found) if as_json else print_fit(found)
        terminal.warn(found.meta.warnings)
