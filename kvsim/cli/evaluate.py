import re
import sys
from pathlib import Path

import click

from kvsim.analysis.criteria import MEASURE_NAMES
from kvsim.cli import options
from kvsim.groups import EvaluatedSetups, GoodputTarget, declare_output
from kvsim.settings import IntervalOptions, LoadOptions, ReplayOptions
from kvsim.specs import parse_spec


@click.command()
@click.argument("candidates", metavar="POLICY")
@click.option("--baseline", metavar="POLICY", help="What to compare it with.  [default: lru, round-robin or fcfs]")
@click.option(
    "--measure",
    type=click.Choice(MEASURE_NAMES),
    metavar="NAME",
    help=f"{', '.join(MEASURE_NAMES)}.  [default: recompute-cost; in an engine ttft, or throughput with --agents]",
)
@options.output(
    "--plot", metavar="FILE", help="Where the curves go.  [default: POLICY-evaluation.png; none with --json]"
)
@click.option("--no-plot", is_flag=True, help="Draw no curves.")
@click.option("--fail-on-worse", is_flag=True, help="Exit with 1 if any is worse at any size.")
@options.as_json
@options.traces
@options.groups
def evaluate(
    candidates: str,
    plot: str | None,
    no_plot: bool,
    fail_on_worse: bool,
    baseline: str | None,
    measure: str | None,
    as_json: bool,
    setups: EvaluatedSetups,
    target: GoodputTarget,
    rules: ReplayOptions,
    traces: tuple[str, ...],
    loading: LoadOptions,
    work: IntervalOptions,
) -> None:
    """Check a policy, and say whether it beats LRU.

    POLICY is a name or a file, with any parameters, or several: mine.py:weight=2,lfu. Routers and admission rules
    are judged in an engine, as policies are with any flag of `simulate`. A failed check exits with 1.

    \b
    kvsim evaluate mine.py,adaptive claude-code --measure p99-computed-tokens
    kvsim evaluate sticky,dynamo claude-code --gpu h100 --replicas 4 --agents 48
    """
    from kvsim.evaluation.candidates import find_candidates
    from kvsim.evaluation.run import failures, run_evaluation
    from kvsim.ingest.load import load_trace
    from kvsim.report import terminal
    from kvsim.report.evaluation import print_evaluation, provenance_of

    candidacy = find_candidates(candidates, baseline, measure, rules, setups, target)
    if not (plot or as_json):
        stems = dict.fromkeys(Path(parse_spec(each.name)[0]).stem for each in candidacy.candidates)
        plot = re.sub(r"[^\w.-]", "_", "-".join(stems))[:200] + "-evaluation.png"
    plot = None if no_plot else plot
    declare_output("plot", plot)
    found = run_evaluation(load_trace(traces, loading), candidacy, work, bool(plot))
    if as_json:
        terminal.print_json(found)
    else:
        print_evaluation(found)
    terminal.warn(provenance_of(found).warnings)
    if plot:
        from kvsim.report.evaluation_plots import plot_evaluation

        plot_evaluation(found, plot)
        click.echo(f"Curves: {plot}", err=True)
    if failures(found, fail_on_worse):
        sys.exit(1)
