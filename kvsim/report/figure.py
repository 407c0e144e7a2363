"""The look that all plots share."""

import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis, YAxis
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter
from numpy.typing import ArrayLike

from kvsim.analysis.intervals import PairedIntervals
from kvsim.errors import KvsimError
from kvsim.files import atomic_path
from kvsim.text import compact, one_line

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
BLUE, ORANGE, GREEN, RED, PINK, SKY = "#0072B2", "#E69F00", "#009E73", "#D55E00", "#CC79A7", "#56B4E9"
INK, GREY = "#222222", "#8a8a8a"
COLOURS = (BLUE, ORANGE, GREEN, RED, PINK, SKY)
_STYLE: Any = {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.prop_cycle": cycler(color=COLOURS),
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.parse_math": False,
    "svg.hashsalt": "kvsim",
}


@contextmanager
def figure(
    title: str = "", panels: int = 1, size: tuple[float, float] = (6.4, 3.8)
) -> Iterator[tuple[Figure, list[Axes]]]:
    """A figure and its row of axes. Draw and save it inside the block, where the style holds."""
    with matplotlib.rc_context(_STYLE):
        made = Figure((size[0] * panels, size[1]), layout="constrained")
        if title:
            made.suptitle(one_line(title), x=0.01, ha="left", fontweight="bold", fontsize=11)
        yield made, made.subplots(1, panels, squeeze=False)[0]


def series(values: Iterable[float | None]) -> np.ndarray:
    """What is unknown leaves a gap in the line."""
    return np.array(list(values), float)


def short(value: float, _position: float | None = None) -> str:
    return compact(value)


def log_axis(axis: XAxis | YAxis) -> None:
    """Call after plotting: the ticks depend on the range."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log")
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5) if high > 4 * low else "all"))
    axis.set_major_formatter(FuncFormatter(short))
    axis.set_minor_formatter(NullFormatter())


def percent_axis(axis: Axis) -> None:
    axis.set_major_formatter(PercentFormatter(1))


def seconds_axis(axes: Axes) -> None:
    ticks = {0.1: "0.1 s", 1: "1 s", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 86400: "1 day"}
    axes.set_xscale("log")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlim(0.1, 2 * 86400)


def cost_ratios(axes: Axes, places: ArrayLike, intervals: list[PairedIntervals], **look: Any) -> None:
    ends = [(each.cost_ratio, each.cost_ratio_low, each.cost_ratio_high) for each in intervals]
    middle, low, high = np.array(ends, float).reshape(-1, 3).T
    axes.errorbar(places, middle, np.abs([middle - low, high - middle]), fmt="o", **look)


def plot_format(path: str | Path) -> str:
    kind = Path(path).suffix.lstrip(".").lower()
    if kind not in ("png", "svg", "pdf"):
        raise KvsimError(f"cannot write {path}: a plot's name must end in .png, .svg or .pdf")
    return kind


def save(made: Figure, path: str | Path) -> None:
    kind = plot_format(path)
    with atomic_path(path) as scratch:
        made.savefig(scratch, format=kind, dpi=120, metadata={"Software": None} if kind == "png" else None)


def as_svg(made: Figure) -> bytes:
    buffer = io.BytesIO()
    made.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return buffer.getvalue()
