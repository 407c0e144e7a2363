import click

from kvsim.cli import options
from kvsim.cli.answer import then_writing
from kvsim.groups import GoodputTarget
from kvsim.serving.config import Setup
from kvsim.settings import LoadOptions, RowOptions, WorkOptions

_AGENTS_TO_SHOW = (4, 8, 16, 32)


@click.command()
@options.output("--per-request", metavar="FILE", help="Also write each request's times, as .csv or .parquet.")
@options.output("--plot", metavar="FILE", help="Also draw the rows, as .png, .svg or .pdf.")
@options.as_json
@options.traces
@options.groups
def simulate(
    per_request: str | None,
    plot: str | None,
    as_json: bool,
    setups: list[Setup],
    target: GoodputTarget,
    rows: RowOptions,
    traces: tuple[str, ...],
    loading: LoadOptions,
    work: WorkOptions,
) -> None:
    """Serve a trace on GPUs: latency, throughput and hits.

    The cache sits inside vLLM's scheduler, so a miss costs time, and time makes queues. Each combination of the
    lists is a row.

    \b
    kvsim simulate claude-code --model llama-3.1-70b --gpu h100 \\
        --tensor-parallel-size 8 --agents 4,8,16,32
    """
    from kvsim.ingest.load import load_trace
    from kvsim.report import terminal
    from kvsim.report.simulation import print_simulation, write_outputs
    from kvsim.serving.summary import run_simulation

    if not (traces or per_request or Setup.flags(*setups) or loading.flags()):
        setups = [Setup(agents=agents) for agents in _AGENTS_TO_SHOW]
    listing = bool(per_request)
    simulation = run_simulation(load_trace(traces, loading), setups, work, target, rows, listing, listing)
    with then_writing(
        lambda: write_outputs(simulation, per_request, None, rows.unfinished),
        lambda: write_outputs(simulation, None, plot, rows.unfinished),
    ):
        if as_json:
            terminal.print_json({"meta": simulation.meta, "results": simulation.rows})
        else:
            print_simulation(simulation)
        terminal.warn(simulation.meta.provenance.warnings)
