"""One plot for each experiment of the study."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from kvsim import text
from kvsim.report import figure as style
from kvsim.report.hints import plot_hints
from kvsim.report.levers import plot_levers
from kvsim.study.ablation import AblationRow
from kvsim.study.characterize import TrafficFigure
from kvsim.study.checkpoints import CheckpointRow
from kvsim.study.gap import GapRow
from kvsim.study.leaderboard import Standing, mean_gap_closed
from kvsim.study.lifetimes import FIXED, LifetimeRow
from kvsim.study.validate import ValidationRow
from kvsim.trace.trace import Trace

Row = TypeVar("Row")
Key = TypeVar("Key")


def groups(rows: Iterable[Row], key: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    found: dict[Key, list[Row]] = {}
    for row in rows:
        found.setdefault(key(row), []).append(row)
    return found


def _validate(rows: list[ValidationRow], trace: Trace, path: Path) -> None:
    *sized, unlimited = rows
    with style.figure(f"{trace.label}: hit rate by cache size") as (made, (axes,)):
        sizes = style.series(row.capacity_blocks for row in sized)
        axes.plot(sizes, [row.lru_block_hit_rate for row in sized], "o-", label="LRU")
        axes.plot(sizes, [row.belady_block_hit_rate for row in sized], "o-", label="Belady")
        for source in unlimited.published:
            axes.plot(sizes, [row.published[source] for row in sized], "x:", label=source)
        axes.axhline(unlimited.lru_block_hit_rate, color=style.GREY, linestyle="--", label="unlimited")
        axes.set(xlabel="cache size (blocks)", ylabel="block hit rate", ylim=(0, None))
        style.log_axis(axes.xaxis)
        style.percent_axis(axes.yaxis)
        axes.legend(loc="lower right")
        style.save(made, path)


def _characterize(rows: list[TrafficFigure], trace: Trace, path: Path) -> None:
    gaps, seconds = np.sort(trace.idle_gaps[~np.isnan(trace.idle_gaps)]), np.geomspace(0.1, 2e5, 200)
    study = {row.figure: row.study_agentx for row in rows}
    marks = [(study[f"idle gap p{rank} (s)"], rank / 100) for rank in (50, 90, 99)]
    marks += [(limit, 1 - study[f"gaps over {limit} s (%)"] / 100) for limit in (60, 300, 3600)]
    with style.figure(f"{trace.label}: idle gaps between an agent's requests") as (made, (axes,)):
        axes.plot(seconds, np.searchsorted(gaps, seconds, side="right") / len(gaps), label="this trace")
        axes.plot(*zip(*marks, strict=True), "x", color=style.RED, label="the study's AgentX")
        axes.set(xlabel="idle gap", ylabel="share of gaps no longer", ylim=(0, 1.02))
        style.seconds_axis(axes)
        style.percent_axis(axes.yaxis)
        axes.legend(loc="lower right")
        style.save(made, path)


def _gap(rows: list[GapRow], trace: Trace, path: Path) -> None:
    scopes = groups(rows, lambda row: row.scope)
    series = {scope: [row.recomputed_share or 0 for row in rows] for scope, rows in scopes.items()}
    rows = next(iter(scopes.values()))
    series["the study (sums to 78%)"] = [row.study_share or 0 for row in rows]
    with style.figure(f"{trace.label}: recomputed tokens by idle gap", size=(7.2, 3.8)) as (made, (axes,)):
        width = 0.8 / len(series)
        for index, (label, shares) in enumerate(series.items()):
            colour = style.COLOURS[index] if label in scopes else "#bbbbbb"
            axes.bar(np.arange(len(rows)) - 0.4 + (index + 0.5) * width, shares, width, label=label, color=colour)
        axes.set_xticks(range(len(rows)), [row.idle_gap for row in rows], fontsize=9)
        axes.set(ylabel="share of recomputed tokens")
        axes.grid(axis="x", visible=False)
        style.percent_axis(axes.yaxis)
        made.legend(loc="outside lower center", ncols=3)
        style.save(made, path)


def _ablation(rows: list[AblationRow], trace: Trace, path: Path) -> None:
    scopes = groups(rows, lambda row: row.scope)
    heading = f"{trace.label}: recompute cost against LRU, with 95% intervals"
    with style.figure(heading, len(scopes), (5.2 if len(scopes) > 1 else 7.2, 4.2)) as (made, panels):
        for axes, (scope, in_scope) in zip(panels, scopes.items(), strict=True):
            policies = {name: own for name, own in groups(in_scope, lambda row: row.policy).items() if name != "lru"}
            for index, (name, own) in enumerate(policies.items()):
                places = np.arange(len(own)) + (index - 2.5) * 0.12
                colour = style.INK if name == "belady" else style.COLOURS[index]
                middle = style.series(row.intervals.cost_ratio for row in own)
                low = style.series(row.intervals.cost_ratio_low for row in own)
                high = style.series(row.intervals.cost_ratio_high for row in own)
                axes.errorbar(places, middle, np.abs([middle - low, high - middle]), fmt="o", color=colour, label=name)
            axes.axhline(1, color=style.GREY)
            axes.set_yscale("symlog", linthresh=1, linscale=0.6)
            ticks = [0, 0.5, 1, 2, 5, 10, 20, 50]
            top = min(axes.get_ylim()[1], 60)
            axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
            axes.set_xticks(range(len(own)), [text.capacity(row.capacity_blocks) for row in own])
            axes.set(title=scope, xlabel="cache size (blocks)", ylim=(-0.05, top))
            axes.grid(axis="x", visible=False)
        panels[0].set_ylabel("multiple of LRU's cost (lower is better)")
        made.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
        style.save(made, path)


def _lifetimes(rows: list[LifetimeRow], trace: Trace, path: Path) -> None:
    with style.figure(f"{trace.label}: TTLs with unlimited room") as (made, (axes,)):
        for (rule, own), look in zip(groups(rows, lambda row: row.rule).items(), ("o-", "s-", "k--"), strict=True):
            held, recomputed = [row.block_seconds for row in own], [row.recomputed_tokens for row in own]
            axes.plot(held, recomputed, look, label=rule, markersize=4)
        for row in rows:
            if row.rule == FIXED and row.seconds in (60, 300, 1800) and row.recomputed_tokens:
                place = row.block_seconds, row.recomputed_tokens
                axes.annotate(f"{row.seconds:g} s", place, (5, 5), textcoords="offset points", color=style.BLUE)
        axes.set(xlabel="memory held (block-seconds)", ylabel="recomputed tokens", ylim=(0, None))
        style.log_axis(axes.xaxis)
        axes.yaxis.set_major_formatter(style.compact_tick)
        axes.legend()
        style.save(made, path)


def _checkpoints(rows: list[CheckpointRow], trace: Trace, path: Path) -> None:
    models = groups(rows, lambda row: row.model)
    title = f"{trace.label}: tokens computed, against the room that checkpoints take"
    with style.figure(title, len(models), (4.8, 3.8)) as (made, panels):
        for axes, (model, own) in zip(panels, models.items(), strict=True):
            for colour, (*lru, other) in zip(
                style.COLOURS, groups(own, lambda row: row.pressure).values(), strict=False
            ):
                shares, ratios = [row.checkpoints_share for row in lru], [row.computed_vs_lru for row in lru]
                axes.plot(shares, ratios, "o-", color=colour, markersize=4, label=f"LRU, {other.gib:,} GiB")
                axes.plot(other.checkpoints_share, other.computed_vs_lru, "*", color=colour, markersize=11)
            axes.plot([], [], "*", color=style.GREY, markersize=11, label=other.policy)
            intervals = " → ".join(f"{row.retention_interval:,}" for row in lru[1:])
            axes.axhline(1, color=style.INK, linewidth=0.8)
            axes.set(title=f"{model}, interval: none → {intervals}", xlabel="checkpoints' share of the cache")
            style.percent_axis(axes.xaxis)
            axes.legend()
        panels[0].set_ylabel("computed tokens vs LRU with no interval")
        style.save(made, path)


def _leaderboard(rows: list[Standing], trace: Trace, path: Path) -> None:
    means = {name: mean_gap_closed(own) for name, own in groups(rows, lambda row: row.policy).items()}
    names = sorted(means, key=means.__getitem__)
    with style.figure(f"{trace.label}: mean gap closed (LRU is 0, Belady 1)", size=(6.4, 4.6)) as (made, (axes,)):
        colours = [style.GREY if name == "belady" else style.BLUE if means[name] >= 0 else style.RED for name in names]
        bars = axes.barh(names, [max(means[name], -1) for name in names], color=colours)
        axes.bar_label(bars, [f"{means[name]:z.2f}" for name in names], padding=3, fontsize=9)
        axes.set(xlim=(-1.25, 1.2), xlabel="gap closed; bars stop at −1")
        axes.grid(axis="y", visible=False)
        style.save(made, path)


PLOTS: dict[str, Callable[[Any, Trace, Path], None]] = {
    "validate": _validate,
    "characterize": _characterize,
    "gap": _gap,
    "ablation": _ablation,
    "hints": plot_hints,
    "levers": plot_levers,
    "lifetimes": _lifetimes,
    "checkpoints": _checkpoints,
    "leaderboard": _leaderboard,
}
