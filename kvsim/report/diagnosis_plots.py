"""The plots of a diagnosis. Each `draw_` function uses the axes that it is given."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from kvsim.analysis.curve import HitCurve
from kvsim.diagnosis.findings import DiagnosisFindings
from kvsim.provenance import Provenance
from kvsim.report import figure as style
from kvsim.text import one_line


def _legend(axes: Axes, columns: int = 3) -> None:
    axes.figure.legend(loc="outside upper left", ncols=columns, columnspacing=1.2, handlelength=1.6)


def _size_unit(meta: Provenance) -> tuple[float, str]:
    """A block's size in the unit to plot in, and its name."""
    return (meta.block_size * meta.slot_bytes_per_token / 2**30, "GiB") if meta.slot_bytes_per_token else (1, "blocks")


def draw_curve(axes: Axes, curve: HitCurve, meta: Provenance, marked: tuple[str, int, float] | None) -> None:
    """`marked` is a label, a size in blocks and the hit rate there."""
    known = sorted((row.capacity_blocks, row.belady_block_hit_rate or 0) for row in curve.curve if row.capacity_blocks)
    sizes = [size for size, _ in known] + ([marked[1]] if marked else []) or [1]
    unit, size_unit = _size_unit(meta)
    if curve.lru:
        fine = np.unique(np.geomspace(min(sizes), max(sizes), 200).round()).astype(np.int64)
        rates = [curve.lru.hit_blocks(size) / max(curve.blocks, 1) for size in fine.tolist()]
    else:
        replayed = {row.capacity_blocks: row.lru_block_hit_rate or 0 for row in curve.curve}
        fine, rates = np.array([size for size, _ in known]), [replayed[size] for size, _ in known]
    axes.plot(fine * unit, rates, color=style.BLUE, linewidth=2, marker=None if curve.lru else ".", label="LRU")
    if meta.belady_caveat:
        axes.plot(fine * unit, [rate for _, rate in known], ".--", color=style.INK, label="Belady (no bound)")
    elif known:
        # Belady is known at a few sizes only, and a straight line between them could dip under LRU.
        belady = np.interp(np.log(fine), np.log([size for size, _ in known]), [rate for _, rate in known], left=np.nan)
        axes.plot(fine * unit, np.maximum(belady, rates), "--", color=style.INK, label="Belady")
    axes.axhline(curve.ceiling_block_hit_rate or 0, color=style.GREY, linestyle=":", label="ceiling")
    if marked:
        axes.axvline(marked[1] * unit, color=style.RED, linewidth=0.8)
        axes.plot(marked[1] * unit, marked[2], "o", color=style.RED, label=marked[0])
    axes.set(xlabel=f"cache size ({size_unit})", ylabel="block hit rate")
    axes.set_ylim(0, None if curve.ceiling_block_hit_rate else 1)
    style.log_axis(axes.xaxis)
    style.percent_axis(axes.yaxis)
    _legend(axes, 4)


def plot_curve(curve: HitCurve, meta: Provenance, path: str | Path | None = None) -> Figure:
    size, rate = curve.target_capacity_blocks, curve.target
    with style.figure() as (made, (axes,)):
        draw_curve(axes, curve, meta, ("target", size, rate) if size and rate else None)
        axes.set_title(one_line(meta.trace))
        if path:
            style.save(made, path)
    return made


def draw_ages(axes: Axes, found: DiagnosisFindings) -> None:
    seconds = [row.seconds for row in found.ages]
    gaps, evicted = [row.gaps_share for row in found.ages], [row.evicted_blocks_share for row in found.ages]
    for shares, label, colour in ((gaps, "idle gaps", style.BLUE), (evicted, "age at eviction", style.ORANGE)):
        if shares[0] is not None:
            axes.plot(seconds, style.series(shares), color=colour, linewidth=2, label=label)
    for index, ttl in enumerate([found.ttl_seconds] if found.ttl_seconds else found.logged_lifetimes_seconds[:4]):
        axes.axvline(ttl, color=style.RED, linestyle="--", label=None if index else "TTL")
    axes.set(xlabel="idle time", ylabel="share no longer than this", ylim=(0, 1.02))
    style.seconds_axis(axes)
    style.percent_axis(axes.yaxis)
    if axes.lines:
        _legend(axes)


def draw_occupancy(axes: Axes, found: DiagnosisFindings) -> None:
    rows = found.occupancy
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next(((unit, size) for unit, size in units if rows[-1].seconds >= 3 * size), ("seconds", 1))
    times = [row.seconds / size for row in rows]
    scale, size_unit = _size_unit(found.meta)
    cached, pinned = [row.cached_blocks * scale for row in rows], [row.pinned_blocks * scale for row in rows]
    for blocks, label, colour in ((cached, "cached", style.SKY), (pinned, "pinned, in flight", style.BLUE)):
        axes.fill_between(times, blocks, step="post", color=colour, linewidth=0, label=label)
    if found.capacity_blocks:
        axes.axhline(found.capacity_blocks * scale, color=style.RED, linestyle="--", label="capacity")
    axes.set(xlabel=unit, ylabel=f"{size_unit}, at peak", ylim=(0, None))
    axes.margins(x=0)
    axes.yaxis.set_major_formatter(style.short)
    _legend(axes)
