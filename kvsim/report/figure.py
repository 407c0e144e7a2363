"""The style that all plots share, and helpers to format their axes and save them."""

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

from kvsim.errors import KvsimError
from kvsim.files import atomic_path
from kvsim.text import compact, one_line

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
BLUE = "#0072B2"
ORANGE = "#E69F00"
GREEN = "#009E73"
RED = "#D55E00"
PINK = "#CC79A7"
SKY = "#56B4E9"
COLOURS = (BLUE, ORANGE, GREEN, RED, PINK, SKY)
INK = "#222222"
GREY = "#8a8a8a"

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
    # A dollar sign in the name of a trace must not start a formula.
    "text.parse_math": False,
    # A fixed salt makes the same plot give the same file.
    "svg.hashsalt": "kvsim",
}


@contextmanager
def figure(
    title: str = "", panels: int = 1, size: tuple[float, float] = (6.4, 3.8)
) -> Iterator[tuple[Figure, list[Axes]]]:
    """Yield a new figure and its row of `panels` axes, each `size` inches wide and high.

    Draw and save the figure inside the `with` block, because kvsim's style applies only there.
    """
    panel_width, height = size
    with matplotlib.rc_context(_STYLE):
        fig = Figure((panel_width * panels, height), layout="constrained")
        if title:
            fig.suptitle(one_line(title), x=0.01, ha="left", fontweight="bold", fontsize=11)
        yield fig, fig.subplots(1, panels, squeeze=False)[0]


def series(values: Iterable[float | None]) -> np.ndarray:
    """Return the values as an array to plot. None becomes NaN, which leaves a gap in a line."""
    return np.array(list(values), float)


def compact_tick(value: float, _position: float | None = None) -> str:
    """Return a short label for a tick, such as "20k". The arguments are those that matplotlib gives a formatter."""
    return compact(value)


def log_axis(axis: XAxis | YAxis) -> None:
    """Make an axis logarithmic. Call this after plotting, since a wider range of data gets fewer ticks."""
    if isinstance(axis, XAxis):
        axis.axes.set_xscale("log")
    else:
        axis.axes.set_yscale("log")
    low, high = axis.get_view_interval()
    if high > 300 * low:
        locator = LogLocator(subs=(1,))
    elif high > 4 * low:
        locator = LogLocator(subs=(1, 2, 5))
    else:
        locator = LogLocator(subs="all")
    axis.set_major_locator(locator)
    axis.set_major_formatter(FuncFormatter(compact_tick))
    axis.set_minor_formatter(NullFormatter())


def percent_axis(axis: Axis) -> None:
    """Label an axis of shares from 0 to 1 in percent."""
    axis.set_major_formatter(PercentFormatter(1))


def seconds_axis(axes: Axes) -> None:
    """Make the x axis a logarithmic one of time, from a tenth of a second to two days."""
    ticks = {0.1: "0.1 s", 1: "1 s", 10: "10 s", 60: "1 min", 600: "10 min", 3600: "1 h", 86400: "1 day"}
    axes.set_xscale("log")
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_xlim(0.1, 2 * 86400)


def legend_above(axes: Axes, columns: int) -> None:
    """Put the figure's legend above the plot, where it hides no data."""
    axes.figure.legend(loc="outside upper left", ncols=columns, columnspacing=1.2, handlelength=1.6)


def plot_format(path: str | Path) -> str:
    """Return the image format that a file's name asks for. Raise if kvsim cannot write that format."""
    image_format = Path(path).suffix.lstrip(".").lower()
    if image_format not in ("png", "svg", "pdf"):
        raise KvsimError(f"cannot write {path}: a plot's name must end in .png, .svg or .pdf")
    return image_format


def save(fig: Figure, path: str | Path) -> None:
    """Write the figure to a file, atomically, in the format that the file's name asks for."""
    image_format = plot_format(path)
    # Without matplotlib's version in it, a committed PNG changes only when the picture does.
    metadata = {"Software": None} if image_format == "png" else None
    with atomic_path(path) as scratch:
        fig.savefig(scratch, format=image_format, dpi=120, metadata=metadata)


def as_svg(fig: Figure) -> bytes:
    """Return the figure as an SVG file with no date or other metadata in it."""
    buffer = io.BytesIO()
    fig.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    return buffer.getvalue()
