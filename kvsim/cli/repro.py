from pathlib import Path
from typing import Annotated

import click

from kvsim.cli import options
from kvsim.groups import Taking
from kvsim.settings import WorkOptions


@click.command()
@click.argument("experiments", nargs=-1, metavar="[EXPERIMENT]...")
@click.option("--data", "only", metavar="LIST", help="Only these data sets, like synthetic,claude-code.")
@click.option("--out", type=Path, default="results", show_default=True, help="Where each data set gets a folder.")
@click.option("--check", is_flag=True, help="Exit non-zero unless every table matches the committed one.")
@options.groups
def repro(
    experiments: tuple[str, ...],
    only: str | None,
    out: Path,
    check: bool,
    work: Annotated[WorkOptions, Taking(only=["jobs"])],
) -> None:
    """Re-run the eviction study on every data set at hand.

    The experiments are validate, characterize, gap, ablation, hints, levers, lifetimes, checkpoints and leaderboard;
    all by default.
    """
    from kvsim.errors import KvsimError
    from kvsim.files import check_writable
    from kvsim.ingest.datasets import manifest
    from kvsim.ingest.load import load_dataset
    from kvsim.report.study import write_experiment, write_leaderboard
    from kvsim.report.terminal import say
    from kvsim.specs import unknown
    from kvsim.study import EXPERIMENTS, StudyTrace

    at_hand = {"synthetic": True} | {name: each.at_hand for name, each in manifest().items() if each.study}
    names = only.split(",") if only else list(at_hand)
    for kind, asked, known in (("experiment", experiments, EXPERIMENTS), ("data set", names, at_hand)):
        for name in asked:
            if name not in known:
                raise KvsimError(unknown(kind, name, known))

    for name in filter(at_hand.get, names):
        check_writable(out / name / f"{(experiments or list(EXPERIMENTS))[0]}.md")

    matches: dict[str, bool | None] = {}
    for name in filter(at_hand.get, names):
        data = StudyTrace(name, load_dataset(name), work.jobs)
        say(f"{data.trace.label}: {len(data.trace):,} requests, {data.trace.starts}")
        for experiment in experiments or EXPERIMENTS:
            if (result := EXPERIMENTS[experiment](data)) is None:
                say("Left out: it needs agents' sessions.", f"  {experiment:<14}")
                continue
            written = write_experiment(out / name, experiment, data.trace, result)
            matches |= {f"{name}/{file}": match for file, match in written.items()}
            for index, finding in enumerate(result.findings):
                say(finding, f"  {'' if index else experiment:<14}")
        say()

    write_leaderboard(out)
    if skipped := [name for name in names if not at_hand[name]]:
        say(f"Skipped, as they are not at hand (`make data` gets them): {', '.join(skipped)}.")
    # A line each, so that a long path cannot wrap the count apart from what it counts.
    say(f"Wrote {len(matches)} tables to {out}/.")
    say(f"{list(matches.values()).count(True)} match the committed results.")
    for state, label in ((False, "DIFFERENT from the committed results"), (None, "Nothing committed to compare with")):
        if files := [file for file, match in matches.items() if match is state]:
            say(f"{label}: {', '.join(files)}.")
    if check and not all(matches.values()):
        raise KvsimError("the results do not all match the committed ones")
