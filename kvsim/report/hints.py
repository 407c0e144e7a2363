"""The table and the plot of the experiment on hints."""

from pathlib import Path

import numpy as np

from kvsim import text
from kvsim.report import figure as style
from kvsim.report.table import TextTable
from kvsim.study.hints import POLICIES, USUAL_SIGMA, HintRow
from kvsim.trace.trace import Trace

_LOWEST_SHOWN = -0.5


def hints_tables(rows: list[HintRow]) -> list[str]:
    def interval(value: float, margin: float) -> str:
        return text.Numeral(f"{text.decimal(value)} ± {margin:.3f}")

    lines = [
        [
            row.policy,
            row.hints,
            text.number(row.sigma),
            text.percent(row.share, 0),
            interval(row.gap_closed, row.gap_closed_margin),
            interval(row.gain, row.gain_margin) if row.share else text.NULL,
        ]
        for row in rows
    ]
    return [TextTable(["policy", "hints", "sigma", "share", "gap closed", "gain over no hints"], lines).markdown()]


def plot_hints(rows: list[HintRow], trace: Trace, path: Path) -> None:
    heading = f"{trace.label}: gap closed with oracle hints, made from the future, with 95% intervals"
    with style.figure(heading, 2, (5.2, 4.0)) as (made, (errors, shares)):
        for policy, colour in zip(POLICIES, style.COLOURS, strict=False):
            own = [row for row in rows if row.policy == policy and row.hints != "shuffled"]
            by_error = {row.sigma: row for row in own if row.share == 1}
            by_share = {row.share: row for row in own if row.sigma in (None, USUAL_SIGMA)}
            for axes, points in ((errors, by_error), (shares, by_share)):
                figures = sorted((place, row.gap_closed, row.gap_closed_margin) for place, row in points.items())
                x, y, error = np.array(figures).T
                axes.errorbar(x, y, error, fmt="o-", color=colour, capsize=3, markersize=4, label=policy)
        controls = {row.hints: row.gap_closed for row in rows if row.policy == POLICIES[0]}
        lowest = max(min(errors.get_ylim()[0], shares.get_ylim()[0], -0.05), _LOWEST_SHOWN)
        for axes in (errors, shares):
            axes.axhline(controls["none"], color=style.GREY, linestyle="--", label=f"{POLICIES[0]}, no hints")
            axes.axhline(controls["shuffled"], color=style.RED, linestyle=":", label=f"{POLICIES[0]}, shuffled hints")
            axes.set_ylim(lowest, 1.05)
        errors.set(title="a hint on every request", xlabel="lognormal error (sigma)")
        errors.set_ylabel("gap closed (LRU is 0, Belady 1)")
        shares.set(title=f"an error of sigma {USUAL_SIGMA}", xlabel="share of requests with a hint")
        style.percent_axis(shares.xaxis)
        made.legend(*errors.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        style.save(made, path)
