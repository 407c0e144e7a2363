"""The diagnosis as one self-contained page."""

import base64
from collections.abc import Callable
from pathlib import Path

import jinja2
from matplotlib.axes import Axes

from kvsim import text
from kvsim.analysis.curve import HitCurve
from kvsim.analysis.diagnosis.findings import DiagnosisFindings
from kvsim.files import write_text
from kvsim.report import bill, service, service_plots, wording
from kvsim.report import diagnosis_plots as plots
from kvsim.report import figure as style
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


def _image(draw: Callable[[Axes], None]) -> str:
    """As an image, an SVG can run no script and clash with no id on the page."""
    with style.figure(size=(4.8, 3.2)) as (made, (axes,)):
        draw(axes)
        return "data:image/svg+xml;base64," + base64.b64encode(style.as_svg(made)).decode()


def render(found: DiagnosisFindings, curve: HitCurve, whole_page: bool = True) -> str:
    meta = found.meta
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kvsim.report", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: text.one_line(value) if type(value) is str else value,
    )
    if serving := found.serving:
        environment.globals.update(largest_gain=max(0.5, *(lever.gain for lever in serving.levers)))
    return environment.get_template("page.html.jinja").render(
        serving=serving,
        service=service,
        text=text,
        whole_page=whole_page,
        found=found,
        meta=meta,
        words=wording,
        billing=bill,
        provenance=provenance_line(meta),
        **{name: _image(draw) for name, draw in drawings(found, curve).items()},
    )


def write_page(found: DiagnosisFindings, curve: HitCurve, path: str | Path) -> None:
    write_text(path, render(found, curve))
