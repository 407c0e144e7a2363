"""Throughput, latency and hits against load."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim import text
from kvsim.report import figure as style
from kvsim.report.simulation import latency, title_of, varied_settings
from kvsim.serving.measures import NO_TARGET
from kvsim.serving.run import SimulationRow
from kvsim.serving.summary import SimulationSummary

# Each measure with its heading.
_PANELS = {
    "requests_per_hour": "requests an hour",
    "goodput_per_hour": "goodput, requests an hour",
    "p90_ttft_seconds": "time to first token, p90",
    "p99_turn_wait_seconds": "wait of a turn, p99",
    "mean_tpot_seconds": "time per output token, mean",
    "token_hit_rate": "token hit rate",
}
_ENDS = "_low", "_high"
_LINES = ("o-", "s--", "^:", "D-.")


def plot_simulation(meta: SimulationSummary, rows: Sequence[SimulationRow], path: str | Path | None = None) -> Figure:
    """The last setting that varies runs along the x axis, and the others get a line for each combination."""
    *series, (across, place_of) = varied_settings(meta, rows).items() or [
        ("policy", lambda row: row.settings["policy"])
    ]
    lines: dict[str, list[SimulationRow]] = {}
    for row in sorted(rows, key=lambda row: row.agents or 0):
        lines.setdefault(", ".join(f"{name} {show(row)}" for name, show in series), []).append(row)

    title = title_of(meta, rows)
    if seeds := rows[0].intervals.get("seeds"):
        title += f"; means of {seeds} seeds, with 95% intervals"
    hidden = {"goodput_per_hour": meta.target == NO_TARGET, "p99_turn_wait_seconds": not meta.holds_requests}
    names = [name for name in _PANELS if not hidden.get(name)]
    with style.figure(title, len(names), (3.1, 3.5)) as (made, panels):
        for axes, name in zip(panels, names, strict=True):
            for index, (label, own) in enumerate(lines.items()):
                places = np.array([row.agents if across == "agents" else text.one_line(place_of(row)) for row in own])
                look = _LINES[index // len(style.COLOURS) % len(_LINES)]
                look = look if isinstance(place_of(own[0]), text.Numeral) else look[0]
                heights = style.series(row.figure(name)[0] for row in own)
                (line,) = axes.plot(places, heights, look, markersize=4, label=text.one_line(label))
                if seeds:
                    low, high = (style.series(row.intervals.get(name + end) for row in own) for end in _ENDS)
                    axes.vlines(places, low, high, color=line.get_color(), linewidth=1.2)
            axes.set(title=_PANELS[name], xlabel=across)
            if across != "agents":
                axes.tick_params(axis="x", labelrotation=45)
            _scale(axes, name, any(row.figure(name)[0] for row in rows))
        if series:
            made.legend(
                *panels[0].get_legend_handles_labels(),
                loc="outside lower center",
                ncols=min(len(lines), 4 // len(series) or 1),
            )
        if path:
            style.save(made, path)
    return made


def _scale(axes: Axes, name: str, has_values: bool) -> None:
    if name.endswith("_seconds"):
        if has_values:
            style.log_axis(axes.yaxis)
        axes.yaxis.set_major_formatter(lambda seconds, _: f"{seconds:,.0f} s" if seconds >= 100 else latency(seconds))
    elif name.endswith("_rate"):
        axes.set_ylim(0, 1.02)
        style.percent_axis(axes.yaxis)
    else:
        axes.set_ylim(0, None)
        axes.yaxis.set_major_formatter(style.short)
