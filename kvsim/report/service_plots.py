"""Throughput and TTFT against load. Each `draw_` function uses the axes that it is given."""

from matplotlib.axes import Axes

from kvsim.diagnosis.service.findings import ServiceFindings
from kvsim.report import figure as style
from kvsim.report import service


def draw_throughput(axes: Axes, found: ServiceFindings) -> None:
    points, best = found.load.points, service.recommended(found)
    axes.plot([each.load for each in points], [each.requests_per_hour for each in points], "o-", markersize=4)
    _mark(axes, found, best.requests_per_hour if best else None)
    axes.set(ylabel="requests an hour", ylim=(0, None))
    axes.yaxis.set_major_formatter(style.short)


def draw_ttft(axes: Axes, found: ServiceFindings) -> None:
    points, best = found.load.points, service.recommended(found)
    axes.plot(
        [each.load for each in points], style.series(each.p90_ttft_seconds for each in points), "o-", markersize=4
    )
    _mark(axes, found, best.p90_ttft_seconds if best else None)
    axes.set_ylabel("seconds to first token, p90")
    if all(each.p90_ttft_seconds for each in points):
        style.log_axis(axes.yaxis)


def _mark(axes: Axes, found: ServiceFindings, with_best: float | None) -> None:
    curve = found.load
    if curve.cliff:
        axes.axvline(curve.cliff, color=style.RED, linestyle="--", label=f"the cliff ({curve.cliff:,g})")
    axes.axvline(curve.today, color=style.INK, linewidth=1, label=f"today ({curve.today:,g})")
    if best := service.recommended(found):
        axes.plot(curve.today, style.series([with_best]), "D", color=style.GREEN, label=best.words)
    axes.set_xlabel("agents at work" if curve.unit == "agents" else "times the recorded rate")
    style.log_axis(axes.xaxis)
    axes.figure.legend(loc="outside upper left", ncols=2, columnspacing=1.2, handlelength=1.6)
