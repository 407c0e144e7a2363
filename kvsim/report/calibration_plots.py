"""The figure of `kvsim calibrate`: measured beside simulated, for the measurements that the fit did not see."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from kvsim.calibration.held_out import CheckedBenchmark
from kvsim.calibration.result import Calibration
from kvsim.calibration.traffic.check import CheckedLog
from kvsim.report import figure
from kvsim.text import one_line

# The name of each time's field, and its label.
_TIMES = {"ttft_ms": "TTFT", "tpot_ms": "TPOT"}
# The curves leave out the extremes, which would otherwise take up most of the axis.
_SHARES_OF_REQUESTS = np.linspace(0.01, 0.99, 99)


def plot_calibration(calibration: Calibration, path: str | Path) -> None:
    """Save a figure with a panel for TTFT and one for TPOT: of the logs if there are any, or else of the benchmarks."""
    title = f"Measured beside simulated, left out of the fit: {calibration.meta.deployment}"
    with figure.figure(title, panels=len(_TIMES), size=(5.6, 4.2)) as (canvas, panels):
        for axes, (time, label) in zip(panels, _TIMES.items(), strict=True):
            if calibration.logs:
                _draw_logs(axes, time, label, calibration.logs)
            else:
                _draw_benchmarks(axes, time, label, calibration.runs)
        canvas.legend(handles=_legend(calibration.logs), loc="outside lower center", ncols=5)
        figure.save(canvas, path)


def _draw_logs(axes: Axes, time: str, label: str, logs: Sequence[CheckedLog]) -> None:
    """Draw the distribution of one time over each log's held-out requests."""
    axes.set(xlabel=f"{label}, ms", ylabel="share of requests that took less", ylim=(0, 1))
    figure.percent_axis(axes.yaxis)
    for log, colour in zip(logs, cycle(figure.COLOURS)):
        for figures, style, width in ((log.measured, "-", 2), (log.held_out, "--", 1.6), (log.before, ":", 1)):
            if len(times := getattr(figures, time)):
                quantiles = np.quantile(times, _SHARES_OF_REQUESTS)
                axes.plot(quantiles, _SHARES_OF_REQUESTS, style, color=colour, linewidth=width)
    if axes.lines:
        figure.log_axis(axes.xaxis)
    else:
        axes.set_title(f"No {label} was measured")


def _draw_benchmarks(axes: Axes, time: str, label: str, benchmarks: Sequence[CheckedBenchmark]) -> None:
    """Draw each benchmark's simulated time against its measured one, with the line on which they would be equal."""
    axes.set(xlabel=f"measured {label}, ms", ylabel=f"simulated {label}, ms")
    timed = [benchmark for benchmark in benchmarks if getattr(benchmark.run, time)]
    if not timed:
        axes.set_title(f"No {label} was measured")
        return
    measured = [getattr(benchmark.run, time) for benchmark in timed]
    before = [getattr(benchmark.before, time) for benchmark in timed]
    held_out = figure.series(getattr(benchmark.held_out, time, None) for benchmark in timed)
    ends = [min(measured), max(measured)]
    axes.plot(ends, ends, color=figure.INK, linewidth=0.8)
    axes.plot(measured, before, "x", color=figure.GREY)
    axes.plot(measured, held_out, "o", color=figure.BLUE)
    figure.log_axis(axes.xaxis)
    figure.log_axis(axes.yaxis)


def _legend(logs: Sequence[CheckedLog]) -> list[Line2D]:
    """Return the legend's entries: the kinds of line or mark, and each log's colour while no colour is used twice."""
    if not logs:
        return [
            Line2D([], [], marker="o", linestyle="", color=figure.BLUE, label="calibrated"),
            Line2D([], [], marker="x", linestyle="", color=figure.GREY, label="uncalibrated"),
        ]
    styles: dict[str, LineStyleType] = {"measured": "-", "simulated, calibrated": "--", "simulated, uncalibrated": ":"}
    entries = [Line2D([], [], linestyle=style, color=figure.INK, label=label) for label, style in styles.items()]
    if len(logs) <= len(figure.COLOURS):
        for log, colour in zip(logs, figure.COLOURS, strict=False):
            entries.append(Line2D([], [], linewidth=6, color=colour, label=one_line(log.short_name)))
    return entries
