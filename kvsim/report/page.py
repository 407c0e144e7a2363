"""The diagnosis as one self-contained page."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes

from kvsim.analysis.curve import HitCurve
from kvsim.diagnosis.findings import DiagnosisFindings
from kvsim.files import write_text
from kvsim.report import bill, service, service_plots, wording
from kvsim.report import diagnosis_plots as plots
from kvsim.report.html import filled, image
from kvsim.report.terminal import provenance_line


def drawings(found: DiagnosisFindings, curve: HitCurve) -> dict[str, Callable[[Axes], None]]:
    """The page's plots by name. Each draws on the axes that it is given."""
    marked = (
        ("your cache", found.capacity_blocks, found.measures.block_hit_rate or 0) if found.capacity_blocks else None
    )
    named: dict[str, Callable[[Axes], None]] = {
        "curve": lambda axes: plots.draw_curve(axes, curve, found.meta, marked),
        "ages": lambda axes: plots.draw_ages(axes, found),
        "occupancy": lambda axes: plots.draw_occupancy(axes, found),
    }
    if serving := found.serving:
        named["throughput"] = lambda axes: service_plots.draw_throughput(axes, serving)
        named["ttft"] = lambda axes: service_plots.draw_ttft(axes, serving)
    return named


def render(found: DiagnosisFindings, curve: HitCurve, whole_page: bool = True) -> str:
    meta = found.meta
    serving = found.serving
    return filled(
        "page.html.jinja",
        largest_gain=max(0.5, *(lever.gain for lever in serving.levers)) if serving else None,
        serving=serving,
        service=service,
        whole_page=whole_page,
        found=found,
        meta=meta,
        words=wording,
        billing=bill,
        provenance=provenance_line(meta),
        **{name: image(draw) for name, draw in drawings(found, curve).items()},
    )


def write_page(found: DiagnosisFindings, curve: HitCurve, path: str | Path) -> None:
    write_text(path, render(found, curve))
