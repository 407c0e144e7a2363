"""The output of `kvsim diagnose --html`: one HTML page that needs no other file."""

from collections.abc import Callable
from pathlib import Path

from matplotlib.axes import Axes

from kvsim.analysis.curve import HitCurve
from kvsim.diagnosis.findings import DiagnosisFindings
from kvsim.files import write_text
from kvsim.report import bill, cache_wording, diagnosis_plots, measured, service, service_plots
from kvsim.report.html import plot_as_data_url, render_template
from kvsim.report.terminal import provenance_line

# A bar of full width stands for at least this gain in throughput, so that small gains look small.
_MIN_GAIN_OF_A_FULL_BAR = 0.5


def drawings(findings: DiagnosisFindings, curve: HitCurve) -> dict[str, Callable[[Axes], None]]:
    """Return the page's plots by name, each as a function that draws it on the axes that it is given."""
    marker = None
    if findings.capacity_blocks:
        marker = diagnosis_plots.CurveMarker(
            label="your cache",
            capacity_blocks=findings.capacity_blocks,
            block_hit_rate=findings.measures.block_hit_rate or 0,
        )
    plots: dict[str, Callable[[Axes], None]] = {
        "curve": lambda axes: diagnosis_plots.draw_curve(axes, curve, findings.meta, marker),
        "ages": lambda axes: diagnosis_plots.draw_ages(axes, findings),
        "occupancy": lambda axes: diagnosis_plots.draw_occupancy(axes, findings),
    }
    if serving := findings.serving:
        plots["throughput"] = lambda axes: service_plots.draw_throughput(axes, serving)
        plots["ttft"] = lambda axes: service_plots.draw_ttft(axes, serving)
    return plots


def render(findings: DiagnosisFindings, curve: HitCurve, whole_page: bool = True) -> str:
    """Return the diagnosis as HTML. Without `whole_page`, it is a fragment to show in a notebook."""
    largest_gain = None
    if findings.serving:
        largest_gain = max(_MIN_GAIN_OF_A_FULL_BAR, *(lever.gain for lever in findings.serving.levers))
    plots = {name: plot_as_data_url(draw) for name, draw in drawings(findings, curve).items()}
    return render_template(
        "page.html.jinja",
        whole_page=whole_page,
        findings=findings,
        serving=findings.serving,
        comparison=findings.measured,
        meta=findings.meta,
        provenance=provenance_line(findings.meta),
        largest_gain=largest_gain,
        # The template takes its sentences and tables from these modules.
        measured=measured,
        cache=cache_wording,
        service=service,
        billing=bill,
        **plots,
    )


def write_page(findings: DiagnosisFindings, curve: HitCurve, path: str | Path) -> None:
    """Write the diagnosis to an HTML file."""
    write_text(path, render(findings, curve))
