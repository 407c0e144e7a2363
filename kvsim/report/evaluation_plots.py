"""The figure of `kvsim evaluate`: the judged measure on the left, and its ratio to the baseline's on the right."""

import textwrap
from itertools import cycle, product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim import text
from kvsim.analysis.criteria import BLOCK_HIT_RATE, RECOMPUTE_COST, Criterion
from kvsim.evaluation.replayed import ReplayFindings
from kvsim.evaluation.run import Findings
from kvsim.evaluation.served import EngineFindings
from kvsim.report import figure as style
from kvsim.report.evaluation import criterion_of, provenance_of
from kvsim.report.simulation_wording import describe_hardware, varied_settings

# Maps each candidate's name to its marker and its colour.
CandidateStyles = dict[str, tuple[str, str]]

_BASELINE_COLOUR = style.ORANGE
_CANDIDATE_STYLES = list(product("osD^", (style.BLUE, style.GREEN, style.PINK, style.SKY, style.RED)))
# An axis is logarithmic if its largest value is over this many times its smallest.
_WIDEST_LINEAR_RANGE = 20


def plot_evaluation(findings: Findings, path: str | Path | None = None) -> Figure:
    """Return the figure of an evaluation, and save it if a path is given."""
    names = [scorecard.name for scorecard in findings.scorecards]
    subject = names[0] if len(names) == 1 else f"{len(names)} candidates"
    title = f"{subject} on {provenance_of(findings).trace}"
    if isinstance(findings, EngineFindings):
        title += f", simulated with {describe_hardware(findings.meta.simulation)}"
    styles = dict(zip(names, cycle(_CANDIDATE_STYLES)))

    with style.figure(title, 2, (5.2, 4.1)) as (fig, (value_axes, ratio_axes)):
        # A case is a cache size in a replay, and a set-up in an engine.
        cases: list[str]
        if isinstance(findings, ReplayFindings):
            x_label = "cache size (blocks)"
            cases = [text.capacity(size.row.capacity_blocks) for size in findings.results[:: len(styles)]]
            _draw_curves(value_axes, findings, styles)
        else:
            varied = varied_settings(findings.meta.simulation, findings.rivals)
            x_label = ", ".join(varied)
            settings = [[format_cell(row) for format_cell in varied.values()] for row in findings.rivals]
            cases = [text.one_line(", ".join(values)) for values in settings]
            is_numeric = len(varied) == 1 and isinstance(settings[0][0], text.Numeral)
            _draw_setups(value_axes, findings, styles, cases, join_points=is_numeric)
        _draw_ratios(ratio_axes, findings, styles, cases)
        value_axes.set_xlabel(x_label)
        ratio_axes.set_xlabel("\n".join([x_label, *_tradeoff_notes(findings)]))
        # Names are kept in each line's gid, since matplotlib hides a label that starts with an underscore.
        labels = [text.one_line(line.get_gid() or "") for line in value_axes.lines]
        fig.legend(value_axes.lines, labels, loc="outside lower center", ncols=min(len(labels), 5))
        if path:
            style.save(fig, path)
    return fig


def _tradeoff_notes(findings: Findings) -> list[str]:
    """Return a sentence for each candidate that gave something up for a win, at any size or set-up."""
    notes = []
    for index, scorecard in enumerate(findings.scorecards):
        results = findings.results[index :: len(findings.scorecards)]
        tradeoffs = [tradeoff for result in results for tradeoff in result.gave_up]
        measures = dict.fromkeys(criterion_of(findings, tradeoff).words for tradeoff in tradeoffs)
        if measures:
            notes.append(textwrap.fill(text.one_line(f"{scorecard.name} gave up {', '.join(measures)}"), 60))
    return notes


def _draw_curves(axes: Axes, findings: ReplayFindings, styles: CandidateStyles) -> None:
    """Draw the measure against the cache's size, for Belady, LRU, the baseline and each candidate."""
    criterion = BLOCK_HIT_RATE if findings.criterion == RECOMPUTE_COST else findings.criterion
    offline_policies = {"belady", *(scorecard.name for scorecard in findings.scorecards if scorecard.offline)}
    colours = {"belady": style.INK, "lru": style.GREY, findings.meta.baseline: _BASELINE_COLOUR}
    colours |= {name: colour for name, (_marker, colour) in styles.items()}
    for name, colour in colours.items():
        measures_by_size = {point.capacity_blocks: point.measures for point in findings.curves if point.policy == name}
        sizes = sorted(size for size in measures_by_size if size)
        values = [criterion.of(measures_by_size[size]) for size in sizes]
        label = name
        if name == "belady" and findings.meta.provenance.belady_caveat:
            label += " (no bound)"
        elif name != "belady" and name in offline_policies:
            label += " (offline bound)"
        axes.plot(sizes, values, "--" if name in offline_policies else "-", color=colour, gid=label)
    if any(point.capacity_blocks for point in findings.curves):
        style.log_axis(axes.xaxis)
    _format_measure_axis(axes, criterion)


def _draw_setups(
    axes: Axes, findings: EngineFindings, styles: CandidateStyles, cases: list[str], join_points: bool
) -> None:
    """Draw the measure at each set-up, for the baseline and each candidate."""
    series = [(findings.meta.baseline, "o", _BASELINE_COLOUR, list(findings.rivals))]
    for index, (name, (marker, colour)) in enumerate(styles.items()):
        series.append((name, marker, colour, [result.row for result in findings.results[index :: len(styles)]]))
    x = np.arange(len(cases))
    for (name, marker, colour, rows), offset in zip(series, _x_offsets(len(series)), strict=True):
        values = [findings.criterion.of(row.measures) for row in rows]
        if join_points:
            axes.plot(x, values, f"{marker}-", color=colour, gid=name)
        else:
            axes.plot(x + offset, values, marker, color=colour, gid=name)
    _label_cases(axes, cases)
    _format_measure_axis(axes, findings.criterion)


def _draw_ratios(axes: Axes, findings: Findings, styles: CandidateStyles, cases: list[str]) -> None:
    """Draw each candidate's ratio to the baseline in each case, with its 95% interval."""
    drawn_values = [1.0]
    offsets = _x_offsets(len(styles))
    for scorecard, (marker, colour), offset in zip(findings.scorecards, styles.values(), offsets, strict=True):
        ratios = style.series(ratio.ratio for ratio in scorecard.ratios)
        lows = style.series(ratio.ratio_low for ratio in scorecard.ratios)
        highs = style.series(ratio.ratio_high for ratio in scorecard.ratios)
        errors = np.abs([ratios - lows, highs - ratios])
        axes.errorbar(np.arange(len(cases)) + offset, ratios, errors, fmt=marker, color=colour, capsize=4)
        drawn_values += [*ratios, *lows, *highs]
    axes.axhline(1, color=_BASELINE_COLOUR)
    if _needs_log_scale(np.nanmin(drawn_values), np.nanmax(drawn_values)):
        style.log_axis(axes.yaxis)
    axes.yaxis.set_major_formatter("{x:g}×")
    if len(styles) == 1:
        verdicts = [textwrap.fill(result.judged.verdict, 16) for result in findings.results]
        cases = [f"{case}\n{verdict}".strip() for case, verdict in zip(cases, verdicts, strict=True)]
    _label_cases(axes, cases)
    axes.set_ylabel("higher is better" if findings.criterion.higher_is_better else "lower is better")
    axes.set_title(text.one_line(f"{findings.criterion.words} against {findings.meta.baseline}, with 95% intervals"))


def _needs_log_scale(smallest: float, largest: float) -> bool:
    return smallest > 0 and largest > _WIDEST_LINEAR_RANGE * smallest


def _x_offsets(num_series: int) -> np.ndarray:
    """Return how far to move each series sideways, so that the points of one case do not hide each other."""
    spacing = min(0.15, 0.7 / num_series)
    return (np.arange(num_series) - (num_series - 1) / 2) * spacing


def _label_cases(axes: Axes, cases: list[str]) -> None:
    axes.set_xticks(range(len(cases)), cases, rotation=45 if len(cases) > 5 else 0)
    axes.set_xlim(-0.6, len(cases) - 0.4)


def _format_measure_axis(axes: Axes, criterion: Criterion) -> None:
    """Title the panel with the measure, and give the y axis a scale and labels that suit its unit."""
    axes.set_title(criterion.words)
    if criterion.unit == "share":
        style.percent_axis(axes.yaxis)
        return
    if _needs_log_scale(axes.dataLim.ymin, axes.dataLim.ymax):
        style.log_axis(axes.yaxis)
    else:
        axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter("{x:,g} s" if criterion.unit == "seconds" else style.compact_tick)
