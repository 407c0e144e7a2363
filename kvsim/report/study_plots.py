"""The plot of each experiment. Every `_plot_` function takes the experiment's rows and writes an image to a path."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from kvsim import text
from kvsim.report import figure as style
from kvsim.report.study_tables import group_by
from kvsim.study.ablation import AblationRow
from kvsim.study.characterize import TrafficFigure
from kvsim.study.checkpoints import CheckpointRow
from kvsim.study.gap import GapRow
from kvsim.study.hints import USUAL_SIGMA, HintRow
from kvsim.study.leaderboard import Standing, mean_gap_closed
from kvsim.study.levers import COMPONENT, CONTROL, INTERFACE, NOTHING, LeverRow
from kvsim.study.lifetimes import FIXED, LifetimeRow
from kvsim.study.tiers import TierRow
from kvsim.study.validate import ValidationRow
from kvsim.trace.trace import Trace

_ARM_COLOURS = {COMPONENT: style.ORANGE, INTERFACE: style.BLUE, CONTROL: style.GREY}
# Values beyond these limits are cut off, so that one very bad result does not flatten all the others.
_HIGHEST_COST_RATIO_SHOWN = 60
_LOWEST_GAP_CLOSED_WITH_HINTS_SHOWN = -0.5


def _plot_validate(rows: list[ValidationRow], trace: Trace, path: Path) -> None:
    *limited, unlimited = rows
    sizes = style.series(row.capacity_blocks for row in limited)
    with style.figure(f"{trace.label}: hit rate by cache size") as (fig, (axes,)):
        axes.plot(sizes, [row.lru_block_hit_rate for row in limited], "o-", label="LRU")
        axes.plot(sizes, [row.belady_block_hit_rate for row in limited], "o-", label="Belady")
        for source in unlimited.published:
            axes.plot(sizes, [row.published[source] for row in limited], "x:", label=source)
        axes.axhline(unlimited.lru_block_hit_rate, color=style.GREY, linestyle="--", label="unlimited")
        axes.set(xlabel="cache size (blocks)", ylabel="block hit rate", ylim=(0, None))
        style.log_axis(axes.xaxis)
        style.percent_axis(axes.yaxis)
        axes.legend(loc="lower right")
        style.save(fig, path)


def _plot_characterize(rows: list[TrafficFigure], trace: Trace, path: Path) -> None:
    idle_gaps = np.sort(trace.idle_gaps[~np.isnan(trace.idle_gaps)])
    seconds = np.geomspace(0.1, 2e5, 200)
    cumulative_shares = np.searchsorted(idle_gaps, seconds, side="right") / len(idle_gaps)
    # The published study gives three percentiles and three tail shares, which are six points of its distribution.
    published = {row.figure: row.study_agentx for row in rows}
    published_points = [(published[f"idle gap p{rank} (s)"], rank / 100) for rank in (50, 90, 99)]
    published_points += [(limit, 1 - published[f"gaps over {limit} s (%)"] / 100) for limit in (60, 300, 3600)]
    with style.figure(f"{trace.label}: idle gaps between an agent's requests") as (fig, (axes,)):
        axes.plot(seconds, cumulative_shares, label="this trace")
        axes.plot(*zip(*published_points, strict=True), "x", color=style.RED, label="the study's AgentX")
        axes.set(xlabel="idle gap", ylabel="share of gaps no longer", ylim=(0, 1.02))
        style.seconds_axis(axes)
        style.percent_axis(axes.yaxis)
        axes.legend(loc="lower right")
        style.save(fig, path)


def _plot_gap(rows: list[GapRow], trace: Trace, path: Path) -> None:
    rows_by_scope = group_by(rows, lambda row: row.scope)
    shares_by_label = {
        scope: [row.recomputed_share or 0 for row in scope_rows] for scope, scope_rows in rows_by_scope.items()
    }
    # Every scope has the same ranges of gaps, and the same published shares.
    gap_rows = rows_by_scope[rows[0].scope]
    shares_by_label["the study (sums to 78%)"] = [row.study_share or 0 for row in gap_rows]
    group_width = 0.8
    bar_width = group_width / len(shares_by_label)
    with style.figure(f"{trace.label}: recomputed tokens by idle gap", size=(7.2, 3.8)) as (fig, (axes,)):
        for index, (label, shares) in enumerate(shares_by_label.items()):
            colour = style.COLOURS[index] if label in rows_by_scope else "#bbbbbb"
            x = np.arange(len(gap_rows)) - group_width / 2 + (index + 0.5) * bar_width
            axes.bar(x, shares, bar_width, label=label, color=colour)
        axes.set_xticks(range(len(gap_rows)), [row.idle_gap for row in gap_rows], fontsize=9)
        axes.set(ylabel="share of recomputed tokens")
        axes.grid(axis="x", visible=False)
        style.percent_axis(axes.yaxis)
        fig.legend(loc="outside lower center", ncols=3)
        style.save(fig, path)


def _plot_ablation(rows: list[AblationRow], trace: Trace, path: Path) -> None:
    rows_by_scope = group_by(rows, lambda row: row.scope)
    title = f"{trace.label}: recompute cost against LRU, with 95% intervals"
    panel_width = 5.2 if len(rows_by_scope) > 1 else 7.2
    with style.figure(title, len(rows_by_scope), (panel_width, 4.2)) as (fig, panels):
        for axes, (scope, scope_rows) in zip(panels, rows_by_scope.items(), strict=True):
            _draw_cost_ratios(axes, scope_rows)
            axes.set_title(scope)
        panels[0].set_ylabel("multiple of LRU's cost (lower is better)")
        fig.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6)
        style.save(fig, path)


def _draw_cost_ratios(axes: Axes, rows: list[AblationRow]) -> None:
    """Draw each policy's cost as a multiple of LRU's, side by side at each cache size."""
    rows_by_policy = group_by(rows, lambda row: row.policy)
    sizes = [text.capacity(row.capacity_blocks) for row in rows_by_policy.pop("lru")]
    middle_index = (len(rows_by_policy) - 1) / 2
    for index, (policy, policy_rows) in enumerate(rows_by_policy.items()):
        x = np.arange(len(sizes)) + (index - middle_index) * 0.12
        ratios = style.series(row.intervals.cost_ratio for row in policy_rows)
        lows = style.series(row.intervals.cost_ratio_low for row in policy_rows)
        highs = style.series(row.intervals.cost_ratio_high for row in policy_rows)
        colour = style.INK if policy == "belady" else style.COLOURS[index]
        axes.errorbar(x, ratios, np.abs([ratios - lows, highs - ratios]), fmt="o", color=colour, label=policy)
    axes.axhline(1, color=style.GREY)
    axes.set_yscale("symlog", linthresh=1, linscale=0.6)
    top = min(axes.get_ylim()[1], _HIGHEST_COST_RATIO_SHOWN)
    ticks = [0, 0.5, 1, 2, 5, 10, 20, 50]
    axes.set_yticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xticks(range(len(sizes)), sizes)
    axes.set(xlabel="cache size (blocks)", ylim=(-0.05, top))
    axes.grid(axis="x", visible=False)


def _plot_hints(rows: list[HintRow], trace: Trace, path: Path) -> None:
    rows_by_policy = group_by(rows, lambda row: row.policy)
    first_policy = rows[0].policy
    gap_closed_by_hints = {row.hints: row.gap_closed for row in rows_by_policy[first_policy]}
    title = f"{trace.label}: gap closed with oracle hints, made from the future, with 95% intervals"
    with style.figure(title, 2, (5.2, 4.0)) as (fig, panels):
        error_axes, share_axes = panels
        for (policy, policy_rows), colour in zip(rows_by_policy.items(), style.COLOURS, strict=False):
            unshuffled = [row for row in policy_rows if row.hints != "shuffled"]
            by_sigma = {row.sigma or 0: row for row in unshuffled if row.share == 1}
            by_share = {row.share: row for row in unshuffled if row.sigma in (None, USUAL_SIGMA)}
            _draw_gap_closed(error_axes, by_sigma, policy, colour)
            _draw_gap_closed(share_axes, by_share, policy, colour)
        bottom = min(error_axes.get_ylim()[0], share_axes.get_ylim()[0], -0.05)
        for axes in panels:
            for hints, label, colour, line_style in (
                ("none", "no hints", style.GREY, "--"),
                ("shuffled", "shuffled hints", style.RED, ":"),
            ):
                height = gap_closed_by_hints[hints]
                axes.axhline(height, color=colour, linestyle=line_style, label=f"{first_policy}, {label}")
            axes.set_ylim(max(bottom, _LOWEST_GAP_CLOSED_WITH_HINTS_SHOWN), 1.05)
        error_axes.set(title="a hint on every request", xlabel="lognormal error (sigma)")
        error_axes.set_ylabel("gap closed (LRU is 0, Belady 1)")
        share_axes.set(title=f"an error of sigma {USUAL_SIGMA}", xlabel="share of requests with a hint")
        style.percent_axis(share_axes.xaxis)
        fig.legend(*error_axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
        style.save(fig, path)


def _draw_gap_closed(axes: Axes, rows_by_x: dict[float, HintRow], label: str, colour: str) -> None:
    x = sorted(rows_by_x)
    gaps_closed = [rows_by_x[value].gap_closed for value in x]
    margins = [rows_by_x[value].gap_closed_margin for value in x]
    axes.errorbar(x, gaps_closed, margins, fmt="o-", color=colour, capsize=3, markersize=4, label=label)


def _plot_levers(rows: list[LeverRow], trace: Trace, path: Path) -> None:
    rows_by_load = group_by(rows, lambda row: row.load)
    highest_ratio = max(row.throughput_ratio_high for row in rows)
    title = f"{trace.label}: simulated requests an hour with one change, as a multiple, with 95% intervals"
    with style.figure(title, len(rows_by_load), (3.9, 5.6)) as (fig, panels):
        for axes, (load, load_rows) in zip(panels, rows_by_load.items(), strict=True):
            # Bars are stacked from the bottom up, so the last row is drawn first.
            for row in reversed(load_rows):
                if row.arm != NOTHING:
                    _draw_lever_bar(axes, row)
            axes.axvline(1, color=style.INK, linewidth=0.8)
            axes.set(title=f"{load}: {load_rows[0].agents} agents a replica", xlim=(0, 1.25 * highest_ratio))
            axes.grid(axis="y", visible=False)
            axes.tick_params(labelleft=axes is panels[0])
        bars, arms = panels[0].get_legend_handles_labels()
        bar_by_arm = dict(zip(arms, bars, strict=True))
        fig.legend([bar_by_arm[arm] for arm in _ARM_COLOURS], list(_ARM_COLOURS), loc="outside lower center", ncols=3)
        style.save(fig, path)


def _draw_lever_bar(axes: Axes, row: LeverRow) -> None:
    """Draw one change's gain in throughput. Its label names the baseline, unless that is obvious."""
    ratio = row.throughput
    label = row.change
    if row.against != "none" and row.against not in row.change:
        label += f"\n(against {row.against})"
    errors = [[ratio.middle - ratio.low], [ratio.high - ratio.middle]]
    bar = axes.barh(label, ratio.middle, xerr=errors, color=_ARM_COLOURS[row.arm], label=row.arm)
    axes.bar_label(bar, [f"{ratio.middle:.2f}×"], padding=4)


def _plot_tiers(rows: list[TierRow], trace: Trace, path: Path) -> None:
    rows_by_agents = group_by(rows, lambda row: row.agents)
    highest = max(row.simulated_requests_per_hour for row in rows)
    colours = {"write-through": _ARM_COLOURS[COMPONENT], "write-back": _ARM_COLOURS[INTERFACE]}
    title = f"{trace.label}: simulated requests an hour by the policy of host memory, and the multiple of LRU's"
    with style.figure(title, len(rows_by_agents), (3.9, 3.2)) as (fig, panels):
        for axes, (agents, load_rows) in zip(panels, rows_by_agents.items(), strict=True):
            # Bars are stacked from the bottom up, so the last row is drawn first.
            for row in reversed(load_rows):
                label = f"{row.host_policy}, write-back" if row.write_policy == "write-back" else row.host_policy
                bar = axes.barh(label, row.simulated_requests_per_hour, color=colours[row.write_policy])
                axes.bar_label(bar, [f"{row.throughput_ratio:.2f}×"], padding=4)
            axes.set(title=f"{agents} agents", xlim=(0, 1.25 * highest))
            axes.grid(axis="y", visible=False)
            axes.tick_params(labelleft=axes is panels[0])
        style.save(fig, path)


def _plot_lifetimes(rows: list[LifetimeRow], trace: Trace, path: Path) -> None:
    rows_by_rule = group_by(rows, lambda row: row.rule)
    with style.figure(f"{trace.label}: TTLs with unlimited room") as (fig, (axes,)):
        for (rule, rule_rows), line_format in zip(rows_by_rule.items(), ("o-", "s-", "k--"), strict=True):
            block_seconds = [row.block_seconds for row in rule_rows]
            recomputed_tokens = [row.recomputed_tokens for row in rule_rows]
            axes.plot(block_seconds, recomputed_tokens, line_format, label=rule, markersize=4)
        for row in rows_by_rule[FIXED]:
            if row.seconds in (60, 300, 1800) and row.recomputed_tokens:
                point = (row.block_seconds, row.recomputed_tokens)
                axes.annotate(f"{row.seconds:g} s", point, (5, 5), textcoords="offset points", color=style.BLUE)
        axes.set(xlabel="memory held (block-seconds)", ylabel="recomputed tokens", ylim=(0, None))
        style.log_axis(axes.xaxis)
        axes.yaxis.set_major_formatter(style.compact_tick)
        axes.legend()
        style.save(fig, path)


def _plot_checkpoints(rows: list[CheckpointRow], trace: Trace, path: Path) -> None:
    rows_by_model = group_by(rows, lambda row: row.model)
    title = f"{trace.label}: tokens computed, against the room that checkpoints take"
    with style.figure(title, len(rows_by_model), (4.8, 3.8)) as (fig, panels):
        for axes, (model, model_rows) in zip(panels, rows_by_model.items(), strict=True):
            _draw_checkpoints(axes, model, model_rows)
        panels[0].set_ylabel("computed tokens vs LRU with no interval")
        style.save(fig, path)


def _draw_checkpoints(axes: Axes, model: str, rows: list[CheckpointRow]) -> None:
    """Draw, for each cache size, a line through LRU's retention intervals and a star for the other policy."""
    rows_by_pressure = group_by(rows, lambda row: row.pressure)
    for colour, (*lru_rows, other_row) in zip(style.COLOURS, rows_by_pressure.values(), strict=False):
        shares = [row.checkpoints_share for row in lru_rows]
        ratios = [row.computed_vs_lru for row in lru_rows]
        axes.plot(shares, ratios, "o-", color=colour, markersize=4, label=f"LRU, {other_row.gib:,} GiB")
        axes.plot(other_row.checkpoints_share, other_row.computed_vs_lru, "*", color=colour, markersize=11)
    # An empty series gives the stars of all colours one entry in the legend.
    axes.plot([], [], "*", color=style.GREY, markersize=11, label=rows[-1].policy)
    axes.axhline(1, color=style.INK, linewidth=0.8)
    intervals = dict.fromkeys(f"{row.retention_interval:,}" for row in rows if row.retention_interval)
    axes.set(title=f"{model}, interval: none → {' → '.join(intervals)}", xlabel="checkpoints' share of the cache")
    style.percent_axis(axes.xaxis)
    axes.legend()


def _plot_leaderboard(rows: list[Standing], trace: Trace, path: Path) -> None:
    rows_by_policy = group_by(rows, lambda row: row.policy)
    means = {policy: mean_gap_closed(policy_rows) for policy, policy_rows in rows_by_policy.items()}
    policies = sorted(means, key=lambda policy: means[policy])

    def colour(policy: str) -> str:
        if policy == "belady":
            return style.GREY
        return style.BLUE if means[policy] >= 0 else style.RED

    with style.figure(f"{trace.label}: mean gap closed (LRU is 0, Belady 1)", size=(6.4, 4.6)) as (fig, (axes,)):
        lengths = [max(means[policy], -1) for policy in policies]
        bars = axes.barh(policies, lengths, color=[colour(policy) for policy in policies])
        axes.bar_label(bars, [f"{means[policy]:z.2f}" for policy in policies], padding=3, fontsize=9)
        axes.set(xlim=(-1.25, 1.2), xlabel="gap closed; bars stop at −1")
        axes.grid(axis="y", visible=False)
        style.save(fig, path)


PLOTS: dict[str, Callable[[Any, Trace, Path], None]] = {
    "validate": _plot_validate,
    "characterize": _plot_characterize,
    "gap": _plot_gap,
    "ablation": _plot_ablation,
    "hints": _plot_hints,
    "levers": _plot_levers,
    "tiers": _plot_tiers,
    "lifetimes": _plot_lifetimes,
    "checkpoints": _plot_checkpoints,
    "leaderboard": _plot_leaderboard,
}
