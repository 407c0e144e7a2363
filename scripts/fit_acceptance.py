"""Fits each model's chances of accepting a speculative draft, from which its default acceptance length follows.

FOLDER holds the measurements that docs/hardware.md lists.
"""

from pathlib import Path

import click
import fit_outputs
import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from kvsim.hardware.acceptance import Acceptance, family_of
from kvsim.report.table import TextTable
from kvsim.text import Numeral

FIRST_GUESS = Acceptance(first=0.8, decay=0.9)
# The page shows each model's acceptance length for this many drafts.
DRAFTS_SHOWN = 3


def lengths_by_model(folder: Path) -> dict[str, pd.Series]:
    """Return each model family's measured acceptance lengths, indexed by the number of drafts.

    Each is a mean over the model's draft methods, with thinking on and off.
    """
    table = pd.read_csv(folder / "acceptance-lengths.csv")
    by_family = table.groupby(table.model.map(family_of))
    return {family: rows.groupby("draft_tokens").acceptance_length.mean() for family, rows in by_family}


def relative_errors(acceptance: Acceptance, lengths: pd.Series) -> np.ndarray:
    """Return the relative error of the predicted acceptance length at each measured number of drafts."""
    return np.array([acceptance.length(drafts) / length - 1 for drafts, length in lengths.items()])


def fit(lengths: pd.Series) -> Acceptance:
    """Return the two chances that best reproduce one model's measured lengths."""
    solution = least_squares(
        lambda chances: relative_errors(Acceptance(*chances), lengths),
        x0=[FIRST_GUESS.first, FIRST_GUESS.decay],
        bounds=(0, 1),
    )
    first, decay = solution.x.round(3).tolist()
    return Acceptance(first=first, decay=decay)


def worst_held_out_error(lengths: pd.Series) -> float:
    """Return the largest error in predicting one measured length from a fit to the model's other lengths."""
    errors = []
    for drafts in lengths.index:
        acceptance = fit(lengths.drop(drafts))
        errors.append(abs(acceptance.length(drafts) / lengths[drafts] - 1))
    return max(errors)


def page(measured: dict[str, pd.Series], fitted: dict[str, Acceptance]) -> list[str]:
    """Return the paragraphs of results/hardware/acceptance.md."""
    rows = []
    held_out_errors = []
    borrowed_errors = []
    for model, lengths in measured.items():
        held_out_error = worst_held_out_error(lengths)
        other_lengths = [acceptance.length(DRAFTS_SHOWN) for name, acceptance in fitted.items() if name != model]
        borrowed_error = np.median(other_lengths) / lengths[DRAFTS_SHOWN] - 1
        figures = [f"{fitted[model].length(DRAFTS_SHOWN):.2f}", f"{held_out_error:.1%}", f"{borrowed_error:+z.0%}"]
        rows.append([model, *map(Numeral, figures)])
        held_out_errors.append(held_out_error)
        borrowed_errors.append(abs(borrowed_error))
    headings = ["model", f"default for {DRAFTS_SHOWN} drafts", "worst held-out error", "error if never measured"]
    return [
        "# How good is the default acceptance length?",
        "With speculative decoding, the acceptance length is the mean number of tokens that a request gains in a step. "
        "kvsim predicts it from two numbers for each model, which are fitted to measurements with 1 to 8 drafts. "
        f"For the {len(measured)} measured models, the prediction is off by at most {max(held_out_errors):.0%}. Any "
        f"other model gets their median, which would have been off by up to {max(borrowed_errors):.0%}. All the "
        "measurements used coding prompts, and other text will differ.",
        "In the table, the *held-out error* comes from leaving one number of drafts out of the fit and predicting it. "
        f"The last column is the error at {DRAFTS_SHOWN} drafts if the model had been given the median of the others.",
        TextTable(headings, rows).markdown(),
    ]


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace kvsim/hardware/acceptance.toml, and its page in results/.")
def main(folder: Path, write: bool) -> None:
    measured = lengths_by_model(folder)
    fitted = {model: fit(lengths) for model, lengths in measured.items()}
    if write:
        lines = [
            f'"{model}" = {{ first = {acceptance.first}, decay = {acceptance.decay} }}'
            for model, acceptance in fitted.items()
        ]
        fit_outputs.write_toml("acceptance.toml", lines, script="fit_acceptance.py", class_name="Acceptance")
    fit_outputs.publish_page("acceptance", page(measured, fitted), make_target="fit-acceptance", write=write)


if __name__ == "__main__":
    main()
