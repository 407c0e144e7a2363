"""The figure of `kvsim evaluate`: the measure itself, and its ratio to the baseline's."""

import textwrap
from itertools import cycle, product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim import text
from kvsim.analysis.criteria import BLOCK_HIT_RATE, RECOMPUTE_COST, Criterion
from kvsim.analysis.intervals import PairedRatio
from kvsim.evaluation.replayed import ReplayFindings
from kvsim.evaluation.run import Findings
from kvsim.evaluation.served import EngineFindings
from kvsim.report import figure as style
from kvsim.report.evaluation import criterion_of, provenance_of
from kvsim.report.simulation import hardware_words, varied_settings

# Orange is the baseline's.
_MARKS = list(product("osD^", (style.BLUE, style.GREEN, style.PINK, style.SKY, style.RED)))
_WIDEST_LINEAR_RANGE = 20


def plot_evaluation(found: Findings, path: str | Path | None = None) -> Figure:
    names = [each.name for each in found.scorecards]
    title = f"{names[0] if len(names) == 1 else f'{len(names)} candidates'} on {provenance_of(found).trace}"
    if isinstance(found, EngineFindings):
        title += f", simulated with {hardware_words(found.meta.simulation)}"
    marks = dict(zip(names, cycle(_MARKS)))
    with style.figure(title, 2, (5.2, 4.1)) as (made, (values, ratios)):
        if isinstance(found, ReplayFindings):
            across, cases = "cache size (blocks)", _draw_curves(values, found, marks)
        else:
            across, cases = _draw_setups(values, found, marks)
        _draw_ratios(ratios, found, marks, cases)
        values.set_xlabel(across)
        ratios.set_xlabel("\n".join([across, *_tradeoff_notes(found)]))
        labels = [text.one_line(line.get_gid() or "") for line in values.lines]
        made.legend(values.lines, labels, loc="outside lower center", ncols=min(len(labels), 5))
        if path:
            style.save(made, path)
    return made


def _tradeoff_notes(found: Findings) -> list[str]:
    """Return a sentence for each candidate that gave something up for a win, at any size or set-up."""
    notes = []
    for place, scorecard in enumerate(found.scorecards):
        results = found.results[place :: len(found.scorecards)]
        lost = dict.fromkeys(criterion_of(found, loss).words for result in results for loss in result.gave_up)
        if lost:
            notes.append(textwrap.fill(text.one_line(f"{scorecard.name} gave up {', '.join(lost)}"), 60))
    return notes


def _draw_curves(axes: Axes, found: ReplayFindings, marks: dict[str, tuple[str, str]]) -> list[str]:
    criterion = BLOCK_HIT_RATE if found.criterion == RECOMPUTE_COST else found.criterion
    offline = {"belady", *(each.name for each in found.scorecards if each.offline)}
    colours = {"belady": style.INK, "lru": style.GREY, found.meta.baseline: style.ORANGE}
    for name, colour in (colours | {name: colour for name, (_, colour) in marks.items()}).items():
        own = {point.capacity_blocks: point.measures for point in found.curves if point.policy == name}
        capacities = sorted(filter(None, own))
        heights = [criterion.of(own[blocks]) for blocks in capacities]
        label = f"{name} (no bound)" if name == "belady" and found.meta.provenance.belady_caveat else name
        if name in offline and name != "belady":
            label = f"{name} (offline bound)"
        axes.plot(capacities, heights, "--" if name in offline else "-", color=colour, gid=label)
    if any(point.capacity_blocks for point in found.curves):
        style.log_axis(axes.xaxis)
    _name_the_measure(axes, criterion)
    return [text.capacity(size.row.capacity_blocks) for size in found.results[:: len(marks)]]


def _draw_setups(axes: Axes, found: EngineFindings, marks: dict[str, tuple[str, str]]) -> tuple[str, list[str]]:
    varied = varied_settings(found.meta.simulation, found.rivals)
    cases = [text.one_line(", ".join(show(row) for show in varied.values())) for row in found.rivals]
    rows = [found.rivals, *([each.row for each in found.results[place :: len(marks)]] for place in range(len(marks)))]
    looks = [(found.meta.baseline, ("o", style.ORANGE)), *marks.items()]
    line = "-" if len(varied) == 1 and isinstance(next(iter(varied.values()))(found.rivals[0]), text.Numeral) else ""
    for own, (name, (marker, colour)), shift in zip(rows, looks, _shifts(len(looks)), strict=True):
        heights = [found.criterion.of(row.measures) for row in own]
        axes.plot(np.arange(len(cases)) + (0 if line else shift), heights, marker + line, color=colour, gid=name)
    _name_the_cases(axes, cases)
    _name_the_measure(axes, found.criterion)
    return ", ".join(varied), cases


def _draw_ratios(axes: Axes, found: Findings, marks: dict[str, tuple[str, str]], cases: list[str]) -> None:
    def ends(ratio: PairedRatio) -> tuple[float | None, ...]:
        return ratio.ratio, ratio.ratio_low, ratio.ratio_high

    figures = np.array([[ends(ratio) for ratio in each.ratios] for each in found.scorecards], float)
    for own, (marker, colour), shift in zip(figures, marks.values(), _shifts(len(marks)), strict=True):
        middle, low, high = own.T
        errors = np.abs([middle - low, high - middle])
        axes.errorbar(np.arange(len(cases)) + shift, middle, errors, fmt=marker, color=colour, capsize=4)
    axes.axhline(1, color=style.ORANGE)
    known = np.append(figures[~np.isnan(figures)], 1)
    if known.max() > _WIDEST_LINEAR_RANGE * known.min() > 0:
        style.log_axis(axes.yaxis)
    axes.yaxis.set_major_formatter("{x:g}×")
    if len(marks) == 1:
        verdicts = (textwrap.fill(each.judged.verdict, 16) for each in found.results)
        cases = [f"{case}\n{verdict}".strip() for case, verdict in zip(cases, verdicts, strict=True)]
    _name_the_cases(axes, cases)
    axes.set_ylabel(f"{'higher' if found.criterion.higher_is_better else 'lower'} is better")
    axes.set_title(text.one_line(f"{found.criterion.words} against {found.meta.baseline}, with 95% intervals"))


def _shifts(count: int) -> np.ndarray:
    return (np.arange(count) - (count - 1) / 2) * min(0.15, 0.7 / count)


def _name_the_cases(axes: Axes, cases: list[str]) -> None:
    axes.set_xticks(range(len(cases)), cases, rotation=45 if len(cases) > 5 else 0)
    axes.set_xlim(-0.6, len(cases) - 0.4)


def _name_the_measure(axes: Axes, criterion: Criterion) -> None:
    axes.set_title(criterion.words)
    if criterion.unit == "share":
        style.percent_axis(axes.yaxis)
        return
    if axes.dataLim.ymax > _WIDEST_LINEAR_RANGE * axes.dataLim.ymin > 0:
        style.log_axis(axes.yaxis)
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter("{x:,g} s" if criterion.unit == "seconds" else style.short)
