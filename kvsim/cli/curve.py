import click

from kvsim.cli import options
from kvsim.cli.answer import then_writing
from kvsim.groups import CurveRules
from kvsim.settings import LoadOptions


@click.command()
@click.option("--target", metavar="RATE", help="Find the least size with this block hit rate, like 90%.")
@click.option("--capacity", metavar="LIST", help="The sizes to list.  [default: a dozen across the range]")
@options.output("--plot", metavar="FILE", help="Draw the curve, as .png, .svg or .pdf.")
@options.as_json
@options.traces
@options.groups
def curve(
    target: str | None,
    capacity: str | None,
    plot: str | None,
    as_json: bool,
    rules: CurveRules,
    traces: tuple[str, ...],
    loading: LoadOptions,
) -> None:
    """Give LRU's hit rate at every size, from one pass.

    It equals a replay with --hold none. Belady and the ceiling of an unlimited cache stand beside it.
    A --model with window or recurrent layers is replayed at each size.
    """
    from kvsim.analysis.curve import run_curve
    from kvsim.ingest.load import load_trace
    from kvsim.plain import to_dict
    from kvsim.report import terminal
    from kvsim.report.curve import print_curve

    found, meta = run_curve(load_trace(traces, loading), rules, capacity or None, target or None, loading.seed)

    def write_plot() -> None:
        if plot:
            from kvsim.report.diagnosis_plots import plot_curve

            plot_curve(found, meta, plot)

    with then_writing(write_plot):
        if as_json:
            terminal.print_json({"meta": meta, **to_dict(found)})
        else:
            print_curve(meta, found)
        terminal.warn(meta.warnings)
