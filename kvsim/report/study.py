"""Writes what `kvsim repro` puts under results/, and compares the CSV files with the committed ones."""

import csv
import subprocess
from pathlib import Path
from typing import Any

import numpy as np

from kvsim import text
from kvsim.files import write_text
from kvsim.plain import to_dict
from kvsim.report.export import csv_cell, write_csv
from kvsim.report.study_plots import PLOTS
from kvsim.report.study_tables import GAP_CLOSED_NOTE, SECTIONS, group_by
from kvsim.report.table import TextTable
from kvsim.study.experiment import ExperimentResult
from kvsim.trace.trace import Trace

# For the index: the question that each experiment's page answers.
_QUESTIONS = {
    "levers": "What helps an engine most: eviction, admission, host memory or routing?",
    "tiers": "What do a policy and write-back gain in host memory?",
    "leaderboard": "Which eviction policy does best?",
    "hints": "What are hints of an agent's next request worth?",
    "lifetimes": "Does a predicted TTL beat a fixed one?",
    "checkpoints": "Which checkpoints should a hybrid model keep?",
    "ablation": "Do the published study's policies beat LRU?",
    "gap": "After how long a pause does LRU recompute?",
    "characterize": "What does the traffic look like?",
    "validate": "Are the replay's hit rates right?",
}
# For the index: the pages under results/ that `kvsim repro` does not write.
_OTHER_PAGES = {
    "claims.md": "which of the published study's claims hold.",
    "admission/README.md": "how the admission rules compare.",
    "hardware/README.md": "how close the simulated times are to measured ones.",
    "real-vllm.md": "the real vLLM, with kvsim's plug-in, beside the simulation.",
    "performance.md": "how fast kvsim itself is.",
    "supersede.md": "the trials of `supersede`, the eviction policy for models with checkpoints.",
}


def write_experiment(
    folder: Path, experiment: str, trace: Trace, result: ExperimentResult[Any]
) -> dict[str, bool | None]:
    """Write an experiment's CSV files, its plot and its page.

    Return, by the name of each CSV file, whether it equals the committed one, or None if none is committed.
    """
    tables = {experiment: result.rows, **result.more_tables}
    matches: dict[str, bool | None] = {}
    for name, rows in tables.items():
        path = folder / f"{name}.csv"
        committed = _committed_contents(path)
        cells = ([trace.label, *map(csv_cell, to_dict(row).values())] for row in rows)
        write_csv(path, ["trace", *to_dict(rows[0])], cells)
        matches[path.name] = None if committed is None else committed.splitlines() == path.read_bytes().splitlines()
    PLOTS[experiment](result.rows, trace, folder / f"{experiment}.png")

    page = [f"# {trace.label}: {experiment}", result.question, *trace.origin.caveats]
    page += ["## Findings", *result.findings, f"![{experiment}]({experiment}.png)"]
    for name, rows in tables.items():
        page += SECTIONS[name](rows)
    page += ["## Method", *result.method]
    if result.uses_start_times:
        page.append(f"{str(trace.starts).capitalize()}.")
    _write_markdown(folder / f"{experiment}.md", page)
    return matches


def _write_markdown(path: Path, paragraphs: list[str]) -> None:
    write_text(path, "\n\n".join(paragraphs) + "\n")


def _committed_contents(path: Path) -> bytes | None:
    """Return the file as Git has it, which an earlier `kvsim repro` cannot have overwritten.

    Outside a repository, return the file as it is on disk. Return None if there is no such file.
    """
    folder = next(parent for parent in path.absolute().parents if parent.is_dir())
    try:
        is_in_repository = subprocess.run(["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True).returncode == 0
    except OSError:  # Git is not installed.
        is_in_repository = False
    if not is_in_repository:
        return path.read_bytes() if path.is_file() else None
    relative_path = path.absolute().relative_to(folder).as_posix()
    git_show = subprocess.run(["git", "show", f"HEAD:./{relative_path}"], cwd=folder, capture_output=True)
    return git_show.stdout if git_show.returncode == 0 else None


def write_leaderboard(results: Path) -> None:
    """Write README.md, which ranks the policies over all data sets and links to every experiment's page.

    It covers whatever is in the folder, whether or not it was written just now.
    """
    scores_by_data_set = {path.parent.name: _read_scores(path) for path in sorted(results.glob("*/leaderboard.csv"))}
    if not scores_by_data_set:
        return

    def total_score(policy: str) -> float:
        return sum(scores.get(policy, 0) for scores in scores_by_data_set.values())

    policies = {policy for scores in scores_by_data_set.values() for policy in scores}
    ranking = sorted(policies, key=lambda policy: (-total_score(policy), policy))
    best = next(policy for policy in ranking if policy != "belady")
    best_scores = [scores[best] for scores in scores_by_data_set.values() if best in scores]
    headings = ["policy", *(f"[{name}]({name}/leaderboard.md)" for name in scores_by_data_set)]
    rows = [
        [policy, *(text.decimal(scores.get(policy)) for scores in scores_by_data_set.values())] for policy in ranking
    ]
    page = [
        "# Results",
        "Can an eviction policy beat LRU on the prefix caches of LLM serving, and what else helps?",
        f"Over all data sets, the best policy that does not know the future is `{best}`. Depending on the data set, it "
        f"closes {min(best_scores):z.0%} to {max(best_scores):z.0%} of the gap between LRU and Belady, the ideal "
        "policy that does know the future.",
        "## Leaderboard",
        f"Each figure is the gap closed, averaged over that data set's cache sizes. {GAP_CLOSED_NOTE}",
        TextTable(headings, rows).markdown(),
        "## The experiments",
        "Each experiment has a page for every data set that it applies to, with its figures beside it as CSV files.",
        _index_table(results).markdown(),
    ]
    other_pages = [f"- [{name}]({name}): {topic}" for name, topic in _OTHER_PAGES.items() if (results / name).is_file()]
    if other_pages:
        page += ["## Other results", "\n".join(other_pages)]
    page.append("`kvsim repro` writes this page and the experiments' pages.")
    _write_markdown(results / "README.md", page)


def _read_scores(path: Path) -> dict[str, float]:
    """Return each policy's mean gap closed, from a leaderboard's CSV file."""
    with path.open(encoding="utf-8") as file:
        rows_by_policy = group_by(csv.DictReader(file), lambda row: row["policy"])
    return {
        policy: float(np.mean([float(row["gap_closed"] or 0) for row in rows]))
        for policy, rows in rows_by_policy.items()
    }


def _index_table(results: Path) -> TextTable:
    """Return a table of the experiments, with links to the pages that exist."""
    rows = []
    for experiment, question in _QUESTIONS.items():
        data_sets = sorted(path.parent.name for path in results.glob(f"*/{experiment}.md"))
        if data_sets:
            rows.append([experiment, question, ", ".join(f"[{name}]({name}/{experiment}.md)" for name in data_sets)])
    return TextTable(["experiment", "question", "pages"], rows)
