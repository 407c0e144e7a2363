import click

from kvsim.cli import options
from kvsim.cli.answer import then_writing
from kvsim.groups import DiagnosedSetup
from kvsim.settings import LoadOptions, PriceOptions, ReplayOptions, TargetOptions, WorkOptions


@click.command()
@click.option(
    "--ttl", type=float, metavar="SECONDS", help="How long an idle block stays.  [default: the log's, or inf]"
)
@options.output("--html", metavar="FILE", help="Also write a self-contained page.")
@options.prices
@options.as_json
@options.traces
@options.groups
def diagnose(
    ttl: float | None,
    html: str | None,
    prices: str | None,
    as_json: bool,
    costs: PriceOptions,
    target: TargetOptions,
    setup: DiagnosedSetup,
    rules: ReplayOptions,
    traces: tuple[str, ...],
    loading: LoadOptions,
    work: WorkOptions,
) -> None:
    """Say what limits your service or cache, and what to change.

    With --gpu or --timing it simulates the service, with one value for each setting of `simulate`, and ranks what
    to buy or change. --ttft and --tpot add the cheapest combination of changes that keeps them. Without a GPU, it
    replays the cache alone.

    \b
    kvsim diagnose claude-code --model llama-3.1-70b --gpu h100 \\
        --tensor-parallel-size 8 --agents 16 --html report.html
    """
    from kvsim.diagnosis.findings import diagnose_all, diagnosed_scenario
    from kvsim.ingest.load import load_trace
    from kvsim.report import terminal
    from kvsim.report.diagnosis import print_diagnosis

    scenario = diagnosed_scenario(load_trace(traces, loading), rules, setup)
    found = diagnose_all(scenario, ttl, setup, work, costs, target, prices)

    def write_html() -> None:
        if html:
            from kvsim.analysis.curve import hit_curve
            from kvsim.report.page import write_page

            write_page(found, hit_curve(scenario), html)

    with then_writing(write_html):
        if as_json:
            terminal.print_json(found)
        else:
            print_diagnosis(found)
        terminal.warn(found.warnings)
