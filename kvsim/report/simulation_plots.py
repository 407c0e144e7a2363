"""The figure of `kvsim simulate`: throughput, latency and hit rate against the setting that was varied."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim import text
from kvsim.report import figure as style
from kvsim.report.simulation_wording import SimulationColumns, simulation_title, varied_settings
from kvsim.report.units import latency
from kvsim.serving.measures import NO_TARGET
from kvsim.serving.run import SimulationRow
from kvsim.serving.summary import SimulationSummary

_PANEL_TITLES = {
    "requests_per_hour": "requests an hour",
    "goodput_per_hour": "goodput, requests an hour",
    "p90_ttft_seconds": "time to first token, p90",
    "p99_turn_wait_seconds": "wait of a turn, p99",
    "mean_tpot_seconds": "time per output token, mean",
    "token_hit_rate": "token hit rate",
}
# A marker and a line style. Each pair is used with every colour before the next is taken.
_MARKERS_AND_LINES = (("o", "-"), ("s", "--"), ("^", ":"), ("D", "-."))


def plot_simulation(meta: SimulationSummary, rows: Sequence[SimulationRow], path: str | Path | None = None) -> Figure:
    """Return a figure with a panel for each measure, and save it if a path is given.

    The last setting that varies is on the x axis. Each combination of the other varied settings gets a line.
    """
    line_settings = varied_settings(meta, rows) or {"policy": lambda row: row.settings["policy"]}
    x_setting, format_x = line_settings.popitem()
    rows_by_line = _group_into_lines(rows, line_settings)
    measures = _measures_to_plot(meta)
    title = simulation_title(meta, rows)
    if num_seeds := rows[0].intervals.get("seeds"):
        title += f"; means of {num_seeds} seeds, with 95% intervals"

    with style.figure(title, len(measures), (3.1, 3.5)) as (fig, panels):
        for axes, measure in zip(panels, measures, strict=True):
            _draw_lines(axes, measure, rows_by_line, x_setting, format_x)
            _format_y_axis(axes, measure, has_values=any(row.figure(measure)[0] for row in rows))
        if line_settings:
            # A label that names more settings is longer, so fewer fit on a line of the legend.
            num_columns = min(len(rows_by_line), max(4 // len(line_settings), 1))
            fig.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=num_columns)
        if path:
            style.save(fig, path)
    return fig


def _group_into_lines(rows: Sequence[SimulationRow], settings: SimulationColumns) -> dict[str, list[SimulationRow]]:
    """Return the rows that share each combination of the settings, by the label of their line."""
    rows_by_line: dict[str, list[SimulationRow]] = {}
    for row in sorted(rows, key=lambda row: row.agents or 0):
        label = ", ".join(f"{heading} {format_cell(row)}" for heading, format_cell in settings.items())
        rows_by_line.setdefault(label, []).append(row)
    return rows_by_line


def _measures_to_plot(meta: SimulationSummary) -> list[str]:
    measures = list(_PANEL_TITLES)
    if meta.target == NO_TARGET:
        measures.remove("goodput_per_hour")
    if not meta.holds_requests:
        measures.remove("p99_turn_wait_seconds")
    return measures


def _draw_lines(
    axes: Axes,
    measure: str,
    rows_by_line: dict[str, list[SimulationRow]],
    x_setting: str,
    format_x: Callable[[SimulationRow], str],
) -> None:
    """Draw one measure's panel. Points are joined only if the setting on the x axis is a number."""
    for index, (label, rows) in enumerate(rows_by_line.items()):
        x = np.array([row.agents if x_setting == "agents" else text.one_line(format_x(row)) for row in rows])
        y = style.series(row.figure(measure)[0] for row in rows)
        marker, line_style = _MARKERS_AND_LINES[index // len(style.COLOURS) % len(_MARKERS_AND_LINES)]
        if not isinstance(format_x(rows[0]), text.Numeral):
            line_style = ""
        (line,) = axes.plot(x, y, marker + line_style, markersize=4, label=text.one_line(label))
        if rows[0].intervals.get("seeds"):
            low = style.series(row.intervals.get(f"{measure}_low") for row in rows)
            high = style.series(row.intervals.get(f"{measure}_high") for row in rows)
            axes.vlines(x, low, high, color=line.get_color(), linewidth=1.2)
    axes.set(title=_PANEL_TITLES[measure], xlabel=x_setting)
    if x_setting != "agents":
        axes.tick_params(axis="x", labelrotation=45)


def _format_y_axis(axes: Axes, measure: str, has_values: bool) -> None:
    """Choose the scale and the tick labels by the measure's unit, which the end of its name gives."""
    if measure.endswith("_seconds"):
        if has_values:
            style.log_axis(axes.yaxis)
        axes.yaxis.set_major_formatter(lambda seconds, _: f"{seconds:,.0f} s" if seconds >= 100 else latency(seconds))
    elif measure.endswith("_rate"):
        axes.set_ylim(0, 1.02)
        style.percent_axis(axes.yaxis)
    else:
        axes.set_ylim(0, None)
        axes.yaxis.set_major_formatter(style.compact_tick)
