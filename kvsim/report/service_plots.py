"""The plots of a service's diagnosis. Each `draw_` function draws on the axes that it is given."""

from matplotlib.axes import Axes

from kvsim.diagnosis.service.findings import ServiceFindings
from kvsim.report import figure as style


def draw_throughput(axes: Axes, findings: ServiceFindings) -> None:
    """Draw the requests served in an hour against the load."""
    lever = findings.recommended
    throughputs = [point.requests_per_hour for point in findings.load.points]
    axes.plot([point.load for point in findings.load.points], throughputs, "o-", markersize=4)
    _mark_loads(axes, findings, lever.requests_per_hour if lever else None)
    axes.set(ylabel="requests an hour", ylim=(0, None))
    axes.yaxis.set_major_formatter(style.compact_tick)


def draw_ttft(axes: Axes, findings: ServiceFindings) -> None:
    """Draw the p90 time to first token against the load."""
    lever = findings.recommended
    ttfts = [point.p90_ttft_seconds for point in findings.load.points]
    axes.plot([point.load for point in findings.load.points], style.series(ttfts), "o-", markersize=4)
    _mark_loads(axes, findings, lever.p90_ttft_seconds if lever else None)
    axes.set_ylabel("seconds to first token, p90")
    if all(ttfts):
        style.log_axis(axes.yaxis)


def _mark_loads(axes: Axes, findings: ServiceFindings, value_with_lever: float | None) -> None:
    """Mark the cliff, today's load, and the value that the recommended lever gives at today's load."""
    curve = findings.load
    if curve.cliff:
        axes.axvline(curve.cliff, color=style.RED, linestyle="--", label=f"the cliff ({curve.cliff:,g})")
    axes.axvline(curve.today, color=style.INK, linewidth=1, label=f"today ({curve.today:,g})")
    if lever := findings.recommended:
        axes.plot(curve.today, style.series([value_with_lever]), "D", color=style.GREEN, label=lever.words)
    axes.set_xlabel("agents at work" if curve.unit == "agents" else "times the recorded rate")
    style.log_axis(axes.xaxis)
    style.legend_above(axes, columns=2)
