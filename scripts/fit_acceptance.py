"""Fits each model's chance that a draft is accepted, from which the default acceptance length follows."""

from pathlib import Path

import click
import measurements
import numpy as np
import pandas as pd
from scipy.optimize import least_squares

from kvsim.files import write_text
from kvsim.hardware.acceptance import Acceptance, family_of
from kvsim.report.table import TextTable
from kvsim.text import Numeral


def lengths_by_model(folder: Path) -> dict[str, pd.Series]:
    """By the number of drafts: means over thinking on and off, and over a model's drafters."""
    table = pd.read_csv(folder / "acceptance-lengths.csv")
    groups = table.groupby(table.model.map(family_of))
    return {model: rows.groupby("draft_tokens").acceptance_length.mean() for model, rows in groups}


def errors(acceptance: Acceptance, lengths: pd.Series) -> np.ndarray:
    return np.array([acceptance.length(drafts) / length - 1 for drafts, length in lengths.items()])


def fit(lengths: pd.Series) -> Acceptance:
    found = least_squares(lambda chances: errors(Acceptance(*chances), lengths), [0.8, 0.9], bounds=(0, 1)).x
    return Acceptance(*found.round(3).tolist())


def comparison(measured: dict[str, pd.Series]) -> str:
    fitted, rows = {model: fit(lengths) for model, lengths in measured.items()}, []
    for model, lengths in measured.items():
        unseen = max(abs(errors(fit(lengths.drop(drafts)), lengths[[drafts]])[0]) for drafts in lengths.index)
        others = np.median([each.length(3) for name, each in fitted.items() if name != model])
        figures = f"{fitted[model].length(3):.2f}", f"{unseen:.1%}", f"{others / lengths[3] - 1:+z.0%}"
        rows.append([model, *map(Numeral, figures)])
    headings = ["model", "default for 3 drafts", "worst error, that count left out", "error of the others' median"]
    return TextTable(headings, rows).markdown()


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--write", is_flag=True, help="Replace kvsim/hardware/acceptance.toml, and its page in results/.")
def main(folder: Path, write: bool) -> None:
    measured = lengths_by_model(folder)
    if write:
        lines = ["# Written by scripts/fit_acceptance.py. `Acceptance` in acceptance.py explains the keys."]
        for model, lengths in measured.items():
            found = fit(lengths)
            lines.append(f'"{model}" = {{ first = {found.first}, decay = {found.decay} }}')
        write_text(measurements.ROOT / "kvsim/hardware/acceptance.toml", "\n".join(lines) + "\n")
    about = "Two chances for each model, fitted to 1 to 8 drafts on coding prompts. Other text will differ."
    measurements.report("acceptance", "Acceptance lengths", "fit-acceptance", [about, comparison(measured)], write)


if __name__ == "__main__":
    main()
