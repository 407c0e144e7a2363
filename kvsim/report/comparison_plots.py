"""The figure of `kvsim.run`: each policy's hit rate and recompute cost against the size of the cache."""

from itertools import cycle, product
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim import text
from kvsim.analysis.compare import Comparison, PolicyRow
from kvsim.plain import to_dict
from kvsim.report import figure as style

_LINE_STYLES = list(product("osD^", style.COLOURS))
# An unlimited cache is drawn at this multiple of the largest other size.
_UNLIMITED_POSITION = 2
_MAX_LABELLED_SIZES = 8


def plot_comparison(comparison: Comparison, path: str | Path | None = None) -> Figure:
    """Return the figure of a comparison, and save it if a path is given."""
    rows = comparison.rows
    title = f"Replay of {comparison.meta.provenance.trace}"
    if num_seeds := rows[0].intervals.get("seeds"):
        title += f"; means of {num_seeds} seeds, with 95% intervals"
    sizes = comparison.meta.capacities
    largest = max((size for size in sizes if size), default=1)
    x_of_size = {size: size or _UNLIMITED_POSITION * largest for size in sizes}
    offline = {result.row.policy for result in comparison.results if result.factory.offline}

    with style.figure(title, 2, (5.2, 4.1)) as (fig, (hit_axes, cost_axes)):
        labels = []
        for policy, (marker, colour) in zip(comparison.meta.policies, cycle(_LINE_STYLES)):
            own_rows = sorted(
                (row for row in rows if row.policy == policy), key=lambda row: x_of_size[row.capacity_blocks]
            )
            x = [x_of_size[row.capacity_blocks] for row in own_rows]
            line_format = f"{marker}--" if policy in offline else f"{marker}-"
            _draw_measure(hit_axes, "block_hit_rate", x, own_rows, line_format, colour)
            _draw_measure(cost_axes, "recompute_cost_vs_lru", x, own_rows, line_format, colour)
            labels.append(text.one_line(f"{policy} (offline)" if policy in offline else policy))

        for axes in (hit_axes, cost_axes):
            style.log_axis(axes.xaxis)
            axes.set_xlabel("cache size (blocks)")
        _label_sizes(hit_axes, x_of_size)
        # LRU recomputes nothing in an unlimited cache, so there is no ratio to draw there.
        _label_sizes(cost_axes, {size: x for size, x in x_of_size.items() if size})
        hit_axes.set_title("block hit rate")
        style.percent_axis(hit_axes.yaxis)
        cost_axes.set_title("recompute cost against LRU (lower is better)")
        cost_axes.yaxis.set_major_formatter("{x:g}×")
        fig.legend(hit_axes.lines, labels, loc="outside lower center", ncols=min(len(labels), 5))
        if path:
            style.save(fig, path)
    return fig


def _draw_measure(axes: Axes, measure: str, x: list[int], rows: list[PolicyRow], line_format: str, colour: str) -> None:
    """Draw one policy's line, with error bars if its rows are means over several seeds."""
    axes.plot(x, style.series(to_dict(row)[measure] for row in rows), line_format, color=colour)
    if rows[0].intervals:
        lows = style.series(row.intervals[f"{measure}_low"] for row in rows)
        highs = style.series(row.intervals[f"{measure}_high"] for row in rows)
        axes.vlines(x, lows, highs, color=colour)


def _label_sizes(axes: Axes, x_of_size: dict[int | None, int]) -> None:
    """Put a tick at each size that was replayed, or at some of them if there are many, starting from the largest."""
    largest_first = sorted(x_of_size, key=x_of_size.__getitem__, reverse=True)
    shown = largest_first[:: 1 + len(largest_first) // (_MAX_LABELLED_SIZES + 1)]
    labels = [text.compact(size) if size else "unlimited" for size in shown]
    axes.set_xticks([x_of_size[size] for size in shown], labels)
