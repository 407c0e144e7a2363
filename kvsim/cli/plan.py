import sys

import click

from kvsim.cli import interrupt, options
from kvsim.cli.answer import then_writing
from kvsim.groups import PinnedSetup, PlannedTarget
from kvsim.settings import LoadOptions, PlanOptions, Shortlist, WorkOptions


@click.command()
@click.option("--gpu-price", metavar="DOLLARS|GPU=DOLLARS,...", help="For an hour.  [default: a dated list's]")
@click.option("--prices", metavar="FILE.toml", help="Override the prices of GPUs, host memory and APIs.")
@click.option("--scheduler", metavar="ADDRESS", help="Simulate on this Dask cluster.")
@options.output("--html", metavar="FILE", help="Also write a self-contained page.")
@options.as_json
@options.traces
@options.groups
def plan(
    gpu_price: str | None,
    prices: str | None,
    scheduler: str | None,
    html: str | None,
    as_json: bool,
    shortlist: list[Shortlist],
    target: PlannedTarget,
    wishes: PlanOptions,
    pinned: PinnedSetup,
    traces: tuple[str, ...],
    loading: LoadOptions,
    work: WorkOptions,
) -> None:
    """Find the cheapest deployment that keeps a latency.

    It searches GPUs, layouts, the cache's type, host memory, routers, speculation and replicas, and sets the cost
    beside an API's. Any flag of `simulate` pins its setting. Ctrl-C gives the best so far.

    \b
    kvsim plan claude-code --model minimax-m2.5 --gpu h200 \\
        --developers 200 --ttft 5 --tpot 0.04 --html plan.html
    """
    from kvsim.ingest.load import load_trace
    from kvsim.planning.planner import make_plan
    from kvsim.report import terminal
    from kvsim.report.plan import print_plan
    from kvsim.sweeps.run import player_on

    trace = load_trace(traces, loading)
    with player_on(scheduler) as player:
        interrupt.finish_after_ctrl_c()
        found = make_plan(trace, shortlist, pinned, target, wishes, gpu_price, prices, work, player)

    def write_html() -> None:
        if html:
            from kvsim.report.plan_page import write_page

            write_page(found, html)

    with then_writing(write_html):
        if as_json:
            terminal.print_json(found)
        else:
            print_plan(found, traces)
        terminal.warn(found.meta.warnings)
    if found.interrupted:
        sys.exit(interrupt.STATUS)
