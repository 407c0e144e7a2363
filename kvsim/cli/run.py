import click

from kvsim.cli import options
from kvsim.cli.answer import then_writing
from kvsim.settings import DEFAULT_POLICIES, LoadOptions, ReplayOptions, WorkOptions


@click.command()
@click.option(
    "--policy",
    multiple=True,
    metavar="LIST",
    help=f"Names or files, like lru,ttl:seconds=3600,./mine.py.  [default: {DEFAULT_POLICIES}]",
)
@click.option(
    "--capacity",
    multiple=True,
    metavar="LIST",
    help="Sizes, like 8000,2M-tokens,80GiB,inf.  [default: picked for the trace]",
)
@options.output("--per-request", metavar="FILE", help="Also write each request's hit blocks, as .csv or .parquet.")
@options.as_json
@options.traces
@options.groups
def run(
    policy: tuple[str, ...],
    capacity: tuple[str, ...],
    per_request: str | None,
    as_json: bool,
    rules: ReplayOptions,
    traces: tuple[str, ...],
    loading: LoadOptions,
    work: WorkOptions,
) -> None:
    """Compare policies at several cache sizes.

    Recompute cost is a multiple of LRU's, so lower is better. Gap closed is 0 for LRU and 1 for Belady.
    """
    from kvsim.analysis.compare import run_comparison
    from kvsim.ingest.load import load_trace
    from kvsim.policy.loader import find_policies
    from kvsim.replay.measures import ReplayScenario
    from kvsim.report import terminal
    from kvsim.report.comparison import print_comparison, write_per_request

    policies = find_policies(",".join(policy) if policy else DEFAULT_POLICIES)
    sizes = ",".join(capacity) if capacity else None
    comparison = run_comparison(ReplayScenario.of(load_trace(traces, loading), rules), policies, sizes, work)

    def write_requests() -> None:
        if per_request:
            write_per_request(comparison, per_request)

    with then_writing(write_requests):
        if as_json:
            terminal.print_json({"meta": comparison.meta, "results": comparison.rows})
        else:
            print_comparison(comparison)
        terminal.warn(comparison.meta.provenance.warnings)
