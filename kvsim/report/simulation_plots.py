"""Throughput, latency and hits against load."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from kvsim import text
from kvsim.report import figure as style
from kvsim.report.simulation import hardware_words, latency, varied_settings
from kvsim.serving.measures import ServingMeasures
from kvsim.serving.run import SimulationRow
from kvsim.serving.summary import SimulationSummary

_PANELS: dict[str, Callable[[ServingMeasures], float | None]] = {
    "requests an hour": lambda measures: measures.requests_per_hour,
    "time to first token, p90": lambda measures: measures.p90_ttft_seconds,
    "time per output token, mean": lambda measures: measures.mean_tpot_seconds,
    "token hit rate": lambda measures: measures.token_hit_rate,
}
_LINES = ("o-", "s--", "^:", "D-.")


def plot_simulation(meta: SimulationSummary, rows: Sequence[SimulationRow], path: str | Path | None = None) -> Figure:
    """The last setting that varies runs along the x axis, and the others get a line for each combination."""
    *series, (across, place_of) = varied_settings(meta, rows).items() or [
        ("policy", lambda row: row.settings["policy"])
    ]
    lines: dict[str, list[SimulationRow]] = {}
    for row in sorted(rows, key=lambda row: row.agents or 0):
        lines.setdefault(", ".join(f"{name} {show(row)}" for name, show in series), []).append(row)

    title = f"{meta.provenance.trace}, simulated with {hardware_words(meta)}"
    with style.figure(title, len(_PANELS), (3.1, 3.5)) as (made, panels):
        for axes, (heading, value_of) in zip(panels, _PANELS.items(), strict=True):
            for index, (label, own) in enumerate(lines.items()):
                places = np.array([row.agents if across == "agents" else text.one_line(place_of(row)) for row in own])
                look = _LINES[index // len(style.COLOURS) % len(_LINES)]
                look = look if isinstance(place_of(own[0]), text.Numeral) else look[0]
                axes.plot(
                    places,
                    style.series(value_of(row.measures) for row in own),
                    look,
                    markersize=4,
                    label=text.one_line(label),
                )
            axes.set(title=heading, xlabel=across)
            if across != "agents":
                axes.tick_params(axis="x", labelrotation=45)
        throughput, ttft, tpot, hits = panels
        throughput.set_ylim(0, None)
        throughput.yaxis.set_major_formatter(style.short)
        for axes in (ttft, tpot):
            if any(row.measures.mean_tpot_seconds for row in rows):
                style.log_axis(axes.yaxis)
            axes.yaxis.set_major_formatter(
                lambda seconds, _: f"{seconds:,.0f} s" if seconds >= 100 else latency(seconds)
            )
        hits.set_ylim(0, 1.02)
        style.percent_axis(hits.yaxis)
        if series:
            made.legend(
                *hits.get_legend_handles_labels(),
                loc="outside lower center",
                ncols=min(len(lines), 4 // len(series) or 1),
            )
        if path:
            style.save(made, path)
    return made
