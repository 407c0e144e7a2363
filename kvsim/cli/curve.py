from dataclasses import replace

import click

from kvsim.cli import options
from kvsim.settings import LoadOptions, ReplayOptions


@click.command()
@click.option("--target", metavar="RATE", help="Find the least size with this block hit rate, like 90%.")
@click.option("--capacity", metavar="LIST", help="The sizes to list.  [default: a dozen across the range]")
@options.output("--plot", metavar="FILE", help="Draw the curve, as .png, .svg or .pdf.")
@options.as_json
@options.group("rules", ReplayOptions, without=["hold"])
@options.reading
def curve(
    target: str | None,
    capacity: str | None,
    plot: str | None,
    as_json: bool,
    rules: ReplayOptions,
    traces: tuple[str, ...],
    loading: LoadOptions,
) -> None:
    """Give LRU's hit rate at every size, from one pass.

    It equals a replay with --hold none. Belady and the ceiling of an unlimited cache stand beside it.
    """
    from kvsim.analysis.curve import hit_curve, parse_rate
    from kvsim.plain import to_dict
    from kvsim.report import terminal
    from kvsim.report.curve import print_curve

    rate = parse_rate(target) if target else None
    scenario = options.load_scenario(traces, loading, replace(rules, hold="none"))
    found, meta = hit_curve(scenario, scenario.capacities(capacity) if capacity else None, rate), scenario.provenance()
    if plot:
        from kvsim.report.diagnosis_plots import plot_curve

        plot_curve(found, meta, plot)
    if as_json:
        terminal.print_json({"meta": meta, **to_dict(found)})
    else:
        print_curve(meta, found)
    terminal.warn(meta.warnings)
