"""Keeps the signed error of every family of measurements in results/hardware/, as summary.csv and as README.md.

Each script that checks kvsim against measurements replaces its own rows, and the page is then written from all rows.
"""

from collections.abc import Mapping, Sequence

import fit_outputs
import pandas as pd

from kvsim.calibration.held_out import Errors
from kvsim.files import write_text
from kvsim.report.table import TextTable
from kvsim.text import Numeral

# Simulated figures divided by measured ones, by the family of measurements and the name of the figure.
RatiosByFamily = Mapping[tuple[str, str], Sequence[float]]

# The pages that have the details, in the order in which the summary shows them, each with its heading and a sentence.
SECTIONS = {
    "step-time": ("Benchmarks", "The brackets say what the fit that predicted each benchmark had not seen."),
    "agents": ("Real agents", "No fit uses these. The sessions are other recordings, matched to the real ones."),
    "clusters": ("Clusters of eight replicas", "No fit uses these."),
    "chat": ("A chat server", "It was calibrated on two logs, and these are its benchmarks at three other loads."),
    "calibration": ("After calibrating", "Each figure is of measurements that the calibration had not seen."),
}
# What follows a section's table.
REMARKS = {
    "step-time": """\
The long prompts are simulated at their own concurrency, with the engine's queue and the tokenizer's. But on two of
those three servers, most of the TTFT is a wait that kvsim does not model, and whose cause was not recorded:

- **MiniMax's** server got through one prompt token in about 37 µs under load, whatever the number of clients. TPOT
  hardly rose meanwhile, though it would have if the GPUs had spent that time on prefills. That points to a slow stage
  in front of the engine.
- **Qwen3.5's** took 4.6 s to the first token with four clients and prompts of 1,024 tokens, and 2.8 s with sixteen.
  No cost of a prefill falls as the load rises.

So those two TTFTs set neither the range of step times nor the allowance for bias. They do show that a real server can
be ten times slower to its first token than the formula, which only a measurement of your own will reveal.""",
}
OPENING = """# How far are the simulated times from real GPUs?

This page has the error of each family of measurements. **Bias** is the median of simulated over measured, less one. A
negative bias in a time, or a positive one in throughput, means that kvsim is too fast, which is the dangerous side
for a purchase. *Error* is the median size of the errors, whatever their sign.

No figure here was predicted by a fit that had seen it, but the shape of
[the formula](../../docs/hardware.md#the-formula) was chosen with these measurements in view. Compressed attention and
the L40S were not measured at all."""
FOOTER = """`make fit-step-time clusters agents chat MEASURED=FOLDER` writes this page from
[other people's measurements](../../docs/hardware.md#credits). [Cache sizes](capacities.md) and
[acceptance lengths](acceptance.md) have pages of their own."""


def update(page: str, ratios: RatiosByFamily) -> None:
    """Replace the rows that belong to one page, and write the summary again."""
    new_rows = []
    for (family, figure), values in ratios.items():
        errors = Errors.of(values)
        new_rows.append([page, family, figure, len(values), round(errors.bias, 3), round(errors.median, 3)])
    table = pd.DataFrame(new_rows, columns=["page", "family", "figure", "measurements", "bias", "median_error"])
    path = fit_outputs.PAGES_FOLDER / "summary.csv"
    if path.exists():
        old_table = pd.read_csv(path)
        table = pd.concat([old_table[old_table.page != page], table]).sort_values("page", kind="stable")
    write_text(path, table.to_csv(index=False))

    paragraphs = [OPENING]
    for name, (heading, sentence) in SECTIONS.items():
        rows = [_cells(row) for _, row in table[table.page == name].iterrows()]
        paragraphs.append(f"## {heading}")
        paragraphs.append(f"{sentence} [The details]({name}.md) are on a page of their own.")
        paragraphs.append(TextTable(["family", "figure", "measurements", "bias", "error"], rows).markdown())
        if name in REMARKS:
            paragraphs.append(REMARKS[name])
    write_text(fit_outputs.PAGES_FOLDER / "README.md", "\n\n".join([*paragraphs, "---", FOOTER]) + "\n")


def _cells(row: pd.Series) -> list[str]:
    """Return one row of summary.csv as the page shows it."""
    figures = [f"{row.measurements:,}", f"{row.bias:+z.0%}", f"{row.median_error:.0%}"]
    return [row.family, row.figure, *map(Numeral, figures)]
