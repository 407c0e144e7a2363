"""The output of `kvsim plan --html`: one HTML page that needs no other file, and its plots."""

from functools import partial
from pathlib import Path
from typing import Literal

from matplotlib.axes import Axes

from kvsim.files import write_text
from kvsim.planning.result import PlanFindings, Speed
from kvsim.report import figure as style
from kvsim.report import plan as plan_wording
from kvsim.report.html import plot_as_data_url, render_template
from kvsim.text import one_line

# Longer names are cut, so that the legend fits above the plot.
_MAX_GPU_NAME_LENGTH = 16
_MAX_MODEL_NAME_LENGTH = 24


def draw_speed(axes: Axes, findings: PlanFindings, measure: Literal["ttft", "tpot"]) -> None:
    """Draw speed against monthly cost, with a line for each plan as it is given fewer or more GPUs.

    The figure drawn is the one that the target limits. For "ttft", it is the greater of the mean and the p90. For
    "tpot", it is a user's tokens a second at the p90 TPOT.
    """

    def height(speed: Speed) -> float | None:
        if measure == "ttft":
            return max(speed.mean_ttft_seconds, speed.p90_ttft_seconds)
        return 1 / speed.p90_tpot_seconds if speed.p90_tpot_seconds else None

    for index, plan in enumerate(findings.plans):
        colour = style.COLOURS[index % len(style.COLOURS)]
        points = [point for point in findings.curve if point.plan == index]
        costs = [point.dollars_per_month for point in points]
        heights = style.series(height(point.speed) for point in points)
        axes.plot(costs, heights, "o-", color=colour, markersize=3, linewidth=1.2)
        label = one_line(f"plan {index + 1}: {plan.gpus:,} × {Path(plan.gpu).name[:_MAX_GPU_NAME_LENGTH]}")
        axes.plot(plan.dollars_per_month, style.series([height(plan.speed)]), "D", color=colour, label=label)
    target_seconds = findings.ttft_seconds if measure == "ttft" else findings.tpot_seconds
    if target_seconds:
        target_height = target_seconds if measure == "ttft" else 1 / target_seconds
        axes.axhline(target_height, color=style.INK, linestyle="--", label="the target")
    axes.set(xlabel="dollars a month", xlim=(0, None))
    axes.xaxis.set_major_formatter(style.compact_tick)
    if measure == "ttft":
        axes.set_ylabel("seconds to first token")
        style.log_axis(axes.yaxis)
    else:
        axes.set(ylabel="a user's tokens a second", ylim=(0, None))
    style.legend_above(axes, columns=2)


def draw_teams(axes: Axes, findings: PlanFindings) -> None:
    """Draw a month's cost on own GPUs and on each API, for each team that was planned for."""
    teams = findings.own_by_team
    team_sizes = [team.developers for team in teams]
    # Own GPUs come in steps, so a line between two teams' costs would show prices that cannot be had.
    axes.plot(team_sizes, [team.dollars_per_month for team in teams], "D", label="own GPUs")
    for api in findings.api:
        costs = [plan_wording.api_dollars_for(team, api) for team in teams]
        axes.plot(team_sizes, costs, "o-", markersize=3, label=one_line(f"{api.model[:_MAX_MODEL_NAME_LENGTH]} API"))
    num_developers = findings.load.developers or 1
    axes.axvline(num_developers, color=style.INK, linestyle=":", label=f"your team ({num_developers:,})")
    axes.set(xlabel="developers", ylabel="dollars a month", xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_formatter(style.compact_tick)
    style.legend_above(axes, columns=2)


def render(findings: PlanFindings, whole_page: bool = True) -> str:
    """Return the plans as HTML. Without `whole_page`, it is a fragment to show in a notebook."""
    speed_plots = {}
    if findings.curve:
        speed_plots["ttft"] = plot_as_data_url(partial(draw_speed, findings=findings, measure="ttft"))
        speed_plots["tpot"] = plot_as_data_url(partial(draw_speed, findings=findings, measure="tpot"))
    teams_plot = None
    if len(findings.own_by_team) > 1:
        teams_plot = plot_as_data_url(partial(draw_teams, findings=findings))
    return render_template(
        "plan.html.jinja",
        whole_page=whole_page,
        findings=findings,
        words=plan_wording,
        speed_plots=speed_plots,
        teams_plot=teams_plot,
    )


def write_page(findings: PlanFindings, path: str | Path) -> None:
    """Write the plans to an HTML file."""
    write_text(path, render(findings))
