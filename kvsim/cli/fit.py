import click

from kvsim.cli import options
from kvsim.serving.config import Setup, only_setup
from kvsim.settings import IntervalOptions, LoadOptions, PriceOptions, ReplayOptions, TargetOptions


@click.command()
@options.group("latency", TargetOptions)
@click.option("--target", metavar="RATE", help="Without GPUs: the block hit rate to keep.  [default: 90%]")
@options.as_json
@options.group("price", PriceOptions, without=["input_price"])
@options.group(
    "setups",
    Setup,
    without=["arrivals", "speedup"],
    agents="Find the replicas that this many agents need.",
    router="A name or a file.  [default: round-robin, and a cache-aware one]",
    max_gap="Cap an agent's pauses.  [default: 300]",
)
@options.rules
@options.reading
@options.group("work", IntervalOptions)
def fit(
    latency: TargetOptions,
    target: str | None,
    as_json: bool,
    price: PriceOptions,
    setups: list[Setup],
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
    from kvsim.analysis.fit import agents_that_fit, uses_engine
    from kvsim.analysis.sizing import size_engine
    from kvsim.ingest.load import load_trace
    from kvsim.report import terminal
    from kvsim.report.fit import print_engine_fit, print_fit

    setup = only_setup(setups, "fit")
    if uses_engine(setup, rules, target, latency, price):
        sized = size_engine(load_trace(traces, loading), setup, latency, price.gpu_price, loading, work)
        terminal.print_json(sized) if as_json else print_engine_fit(sized, traces)
        terminal.warn(sized.meta.provenance.warnings)
    else:
        found = agents_that_fit(load_trace(traces, loading), setup, rules, target, work)
        terminal.print_json(found) if as_json else print_fit(found)
        terminal.warn(found.meta.warnings)
