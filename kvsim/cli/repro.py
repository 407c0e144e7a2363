"""`kvsim repro`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import click

from kvsim.api.groups import Taking, command_option
from kvsim.cli.options import command
from kvsim.errors import KvsimError
from kvsim.files import check_writable
from kvsim.settings import WorkOptions
from kvsim.specs import unknown_name_message

# Experiments' names are printed in a column of this width, with their findings beside them.
_NAME_WIDTH = 14


@dataclass(frozen=True, kw_only=True)
class ReproArguments:
    """The options of `repro`."""

    data: "str | None" = command_option(
        None, "The data sets to use, like synthetic,claude-code.  [default: all that are at hand]", "LIST"
    )
    out: "Path" = command_option(
        Path("results"), "The folder to write to. Each data set gets a folder inside it.", "FOLDER", parsed_as=Path
    )
    check: "bool" = command_option(False, "Fail unless every table matches the committed one.", parsed_as=bool)
    work: Annotated[WorkOptions, Taking(only=["jobs"])]


@command(
    ReproArguments,
    click.Argument(["experiments"], nargs=-1, metavar="[EXPERIMENT]..."),
    main_options=("data", "out", "check"),
)
def repro(experiments: tuple[str, ...], arguments: ReproArguments) -> None:
    """Reproduce the eviction study on every data set that is at hand.

    The experiments are validate, characterize, gap, ablation, hints, levers, tiers, lifetimes, checkpoints and
    leaderboard.
    If you name none, all of them are run.
    """
    from kvsim.ingest.datasets import manifest
    from kvsim.report.study import write_leaderboard
    from kvsim.report.terminal import say
    from kvsim.study import EXPERIMENTS

    is_at_hand = {"synthetic": True} | {name: dataset.at_hand for name, dataset in manifest().items() if dataset.study}
    dataset_names = arguments.data.split(",") if arguments.data else list(is_at_hand)
    experiments = experiments or tuple(EXPERIMENTS)
    _check_names("experiment", experiments, EXPERIMENTS)
    _check_names("data set", dataset_names, is_at_hand)

    available_names = [name for name in dataset_names if is_at_hand[name]]
    for name in available_names:
        check_writable(arguments.out / name / f"{experiments[0]}.md")

    matches: dict[str, bool | None] = {}
    for name in available_names:
        matches |= _run_experiments(name, experiments, arguments)
    write_leaderboard(arguments.out)

    if skipped_names := [name for name in dataset_names if not is_at_hand[name]]:
        say(f"Skipped, as they are not at hand (`make data` gets them): {', '.join(skipped_names)}.")
    _print_matches(matches, arguments.out)
    if arguments.check and not all(matches.values()):
        raise KvsimError("the results do not all match the committed ones")


def _check_names(kind: str, names: Iterable[str], valid_names: Collection[str]) -> None:
    for name in names:
        if name not in valid_names:
            raise KvsimError(unknown_name_message(kind, name, valid_names))


def _run_experiments(
    dataset_name: str, experiments: Iterable[str], arguments: ReproArguments
) -> dict[str, bool | None]:
    """Run the experiments on one data set, write their tables, and print their findings.

    Return whether each table matches the committed one, by file name. None means that none is committed.
    """
    from kvsim.ingest.load import load_dataset
    from kvsim.report.study import write_experiment
    from kvsim.report.terminal import say
    from kvsim.study import EXPERIMENTS, StudyTrace

    trace = load_dataset(dataset_name)
    study_trace = StudyTrace(dataset_name, trace, arguments.work.jobs)
    say(f"{trace.label}: {len(trace):,} requests, {trace.starts}")
    matches = {}
    for experiment in experiments:
        label = f"  {experiment:<{_NAME_WIDTH}}"
        result = EXPERIMENTS[experiment](study_trace)
        if result is None:
            say("Left out: it needs agents' sessions.", label)
            continue
        for file, match in write_experiment(arguments.out / dataset_name, experiment, trace, result).items():
            matches[f"{dataset_name}/{file}"] = match
        for finding in result.findings:
            say(finding, label)
            label = " " * len(label)
    say()
    return matches


def _print_matches(matches: Mapping[str, bool | None], out: Path) -> None:
    from kvsim.report.terminal import say

    # Two separate lines, so that a long path cannot wrap the count away from what it counts.
    say(f"Wrote {len(matches)} tables to {out}/.")
    say(f"{list(matches.values()).count(True)} match the committed results.")
    if different := [file for file, match in matches.items() if match is False]:
        say(f"DIFFERENT from the committed results: {', '.join(different)}.")
    if uncommitted := [file for file, match in matches.items() if match is None]:
        say(f"Nothing committed to compare with: {', '.join(uncommitted)}.")
