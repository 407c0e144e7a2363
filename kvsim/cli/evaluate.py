"""`kvsim evaluate`."""

import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import click

from kvsim.api.arguments import EvaluateArguments
from kvsim.api.groups import declare_output
from kvsim.cli.options import AS_JSON, TRACES, command
from kvsim.specs import parse_spec

# Leaves room for the ending within the 255 bytes that most file systems allow a name.
_LONGEST_PLOT_STEM = 200


@command(
    EvaluateArguments,
    click.Argument(["candidates"], metavar="POLICY"),
    TRACES,
    AS_JSON,
    main_options=("baseline", "measure", "capacity"),
)
def evaluate(candidates: str, traces: tuple[str, ...], arguments: EvaluateArguments, as_json: bool) -> None:
    """Check a policy, a router or an admission rule, and say whether it beats a baseline.

    POLICY is a name or a file, with any parameters, or several of them: mine.py:weight=2,lfu. Routers and admission
    rules are judged in a simulated engine. Eviction policies are judged in a replay, unless you give an option that
    only an engine has, such as --gpu. If a candidate fails a check, the exit status is 1.

    \b
    kvsim evaluate mine.py,adaptive claude-code --measure p99-computed-tokens
    kvsim evaluate sticky,dynamo claude-code --gpu h100 --replicas 4 --agents 48
    """
    from kvsim.api.evaluate import answer_evaluate, load_candidates
    from kvsim.cli.output import show
    from kvsim.evaluation.run import failures
    from kvsim.report.evaluation import print_evaluation

    candidacy = load_candidates(candidates, arguments)
    if not (arguments.plot or arguments.no_plot or as_json):
        plot_path = _default_plot_path(candidate.name for candidate in candidacy.candidates)
        declare_output("plot", plot_path)
        arguments = replace(arguments, plot=plot_path)

    answer = answer_evaluate(candidacy, traces, arguments, keep_curves=False)
    _, findings = answer.result
    show(answer, as_json, lambda: print_evaluation(findings))
    if arguments.plot and not arguments.no_plot:
        click.echo(f"Curves: {arguments.plot}", err=True)
    if failures(findings, arguments.fail_on_worse):
        sys.exit(1)


def _default_plot_path(candidate_names: Iterable[str]) -> str:
    """Return a file name made of the candidates' names, without their folders and parameters."""
    stems = dict.fromkeys(Path(parse_spec(name)[0]).stem for name in candidate_names)
    safe_stem = re.sub(r"[^\w.-]", "_", "-".join(stems))
    return f"{safe_stem[:_LONGEST_PLOT_STEM]}-evaluation.png"
