"""The plots of `kvsim curve` and of a cache diagnosis. Each `draw_` function draws on the axes that it is given."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim.analysis.curve import HitCurve
from kvsim.diagnosis.findings import DiagnosisFindings
from kvsim.provenance import Provenance
from kvsim.report import figure as style
from kvsim.report.cache_wording import MAX_LIFETIMES_SHOWN
from kvsim.text import one_line

_POINTS_ON_A_SMOOTH_CURVE = 200


@dataclass(frozen=True, kw_only=True)
class CurveMarker:
    """A labelled point to highlight on the plot of hit rate against cache size."""

    label: str
    capacity_blocks: int
    block_hit_rate: float


def _size_unit(meta: Provenance) -> tuple[float, str]:
    """Return the size of one block in the unit to plot in, and the unit's name: GiB if the model is known."""
    if meta.slot_bytes_per_token:
        return meta.block_size * meta.slot_bytes_per_token / 2**30, "GiB"
    return 1, "blocks"


def _time_unit(span_seconds: float) -> tuple[int, str]:
    """Return the seconds in, and the name of, the largest unit of time that fits three times into the span."""
    for unit_seconds, name in ((86400, "days"), (3600, "hours"), (60, "minutes")):
        if span_seconds >= 3 * unit_seconds:
            return unit_seconds, name
    return 1, "seconds"


def draw_curve(axes: Axes, curve: HitCurve, meta: Provenance, marker: CurveMarker | None) -> None:
    """Draw the block hit rate against the cache's size, for LRU and for Belady."""
    points = [point for point in curve.curve if point.capacity_blocks]
    points.sort(key=lambda point: point.capacity_blocks or 0)
    replayed_sizes = [point.capacity_blocks or 0 for point in points]
    belady_rates = [point.belady_block_hit_rate or 0 for point in points]
    block_size, unit_name = _size_unit(meta)

    if curve.lru:
        # LRU's hit rate is known at every size, so its line can be smooth and can reach the marker.
        covered = [*replayed_sizes, marker.capacity_blocks] if marker else replayed_sizes
        spaced = np.geomspace(min(covered, default=1), max(covered, default=1), _POINTS_ON_A_SMOOTH_CURVE)
        sizes = np.unique(spaced.round()).astype(np.int64)
        lru_rates = [curve.lru.hit_blocks(size) / max(curve.blocks, 1) for size in sizes.tolist()]
    else:
        sizes = np.array(replayed_sizes)
        lru_rates = [point.lru_block_hit_rate or 0 for point in points]
    x = sizes * block_size
    axes.plot(x, lru_rates, color=style.BLUE, linewidth=2, marker=None if curve.lru else ".", label="LRU")

    if meta.belady_caveat:
        axes.plot(x, belady_rates, ".--", color=style.INK, label="Belady (no bound)")
    elif points:
        # Belady is known at a few sizes only, and a straight line between them could dip under LRU.
        interpolated = np.interp(np.log(sizes), np.log(replayed_sizes), belady_rates, left=np.nan)
        axes.plot(x, np.maximum(interpolated, lru_rates), "--", color=style.INK, label="Belady")

    axes.axhline(curve.ceiling_block_hit_rate or 0, color=style.GREY, linestyle=":", label="ceiling")
    if marker:
        marker_x = marker.capacity_blocks * block_size
        axes.axvline(marker_x, color=style.RED, linewidth=0.8)
        axes.plot(marker_x, marker.block_hit_rate, "o", color=style.RED, label=marker.label)
    axes.set(xlabel=f"cache size ({unit_name})", ylabel="block hit rate")
    axes.set_ylim(0, None if curve.ceiling_block_hit_rate else 1)
    style.log_axis(axes.xaxis)
    style.percent_axis(axes.yaxis)
    style.legend_above(axes, columns=4)


def plot_curve(curve: HitCurve, meta: Provenance, path: str | Path | None = None) -> Figure:
    """Return the figure of `kvsim curve`, and save it if a path is given."""
    marker = None
    if curve.target and curve.target_capacity_blocks:
        marker = CurveMarker(label="target", capacity_blocks=curve.target_capacity_blocks, block_hit_rate=curve.target)
    with style.figure() as (fig, (axes,)):
        draw_curve(axes, curve, meta, marker)
        axes.set_title(one_line(meta.trace))
        if path:
            style.save(fig, path)
    return fig


def draw_ages(axes: Axes, findings: DiagnosisFindings) -> None:
    """Draw the cumulative distributions of agents' idle gaps, and of how long blocks were idle when evicted."""
    seconds = [row.seconds for row in findings.ages]
    distributions = [
        ("idle gaps", style.BLUE, [row.gaps_share for row in findings.ages]),
        ("age at eviction", style.ORANGE, [row.evicted_blocks_share for row in findings.ages]),
    ]
    for label, colour, shares in distributions:
        if shares[0] is not None:
            axes.plot(seconds, style.series(shares), color=colour, linewidth=2, label=label)
    ttls = [findings.ttl_seconds] if findings.ttl_seconds else findings.logged_lifetimes_seconds[:MAX_LIFETIMES_SHOWN]
    for index, ttl in enumerate(ttls):
        axes.axvline(ttl, color=style.RED, linestyle="--", label="TTL" if index == 0 else None)
    axes.set(xlabel="idle time", ylabel="share no longer than this", ylim=(0, 1.02))
    style.seconds_axis(axes)
    style.percent_axis(axes.yaxis)
    if axes.lines:
        style.legend_above(axes, columns=3)


def draw_occupancy(axes: Axes, findings: DiagnosisFindings) -> None:
    """Draw how much of the cache is filled over time, and how much of that is pinned by running requests."""
    rows = findings.occupancy
    unit_seconds, time_unit_name = _time_unit(rows[-1].seconds)
    block_size, size_unit_name = _size_unit(findings.meta)
    times = [row.seconds / unit_seconds for row in rows]
    cached = [row.cached_blocks * block_size for row in rows]
    pinned = [row.pinned_blocks * block_size for row in rows]
    axes.fill_between(times, cached, step="post", color=style.SKY, linewidth=0, label="cached")
    axes.fill_between(times, pinned, step="post", color=style.BLUE, linewidth=0, label="pinned, in flight")
    if findings.capacity_blocks:
        axes.axhline(findings.capacity_blocks * block_size, color=style.RED, linestyle="--", label="capacity")
    axes.set(xlabel=time_unit_name, ylabel=f"{size_unit_name}, at peak", ylim=(0, None))
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(style.compact_tick)
    style.legend_above(axes, columns=3)
