import click

from kvsim.cli import options
from kvsim.settings import LoadOptions


@click.command()
@options.as_json
@options.traces
@options.groups
def inspect(as_json: bool, traces: tuple[str, ...], loading: LoadOptions) -> None:
    """Say what was read, and what was assumed."""
    from kvsim.analysis.inspection import inspect_trace
    from kvsim.ingest.load import load_trace
    from kvsim.report import terminal
    from kvsim.report.inspection import print_inspection

    found = inspect_trace(load_trace(traces, loading))
    if as_json:
        terminal.print_json(found)
    else:
        print_inspection(found)
    terminal.warn(found.warnings)
