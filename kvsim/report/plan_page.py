"""A plan as one self-contained page, with its plots."""

from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from kvsim.files import write_text
from kvsim.planning.result import PlanFindings, Speed
from kvsim.report import figure as style
from kvsim.report import plan as words
from kvsim.report.html import filled, image
from kvsim.text import one_line


def _legend(axes: Axes) -> None:
    axes.figure.legend(loc="outside upper left", ncols=2, columnspacing=1.2, handlelength=1.6)


def draw_speed(axes: Axes, found: PlanFindings, latency: str) -> None:
    """`latency` is ttft or tpot. Each is drawn as the target holds it."""

    def height(speed: Speed) -> float | None:
        if latency == "ttft":
            return max(speed.mean_ttft_seconds, speed.p90_ttft_seconds)
        return 1 / speed.p90_tpot_seconds if speed.p90_tpot_seconds else None

    for place, plan in enumerate(found.plans):
        points, colour = [each for each in found.curve if each.plan == place], style.COLOURS[place % len(style.COLOURS)]
        costs, heights = [each.dollars_per_month for each in points], style.series(height(p.speed) for p in points)
        axes.plot(costs, heights, "o-", color=colour, markersize=3, linewidth=1.2)
        label = one_line(f"plan {place + 1}: {plan.gpus:,} × {Path(plan.gpu).name[:16]}")
        axes.plot(plan.dollars_per_month, style.series([height(plan.speed)]), "D", color=colour, label=label)
    if target := getattr(found, f"{latency}_seconds"):
        axes.axhline(target if latency == "ttft" else 1 / target, color=style.INK, linestyle="--", label="the target")
    axes.set(xlabel="dollars a month", xlim=(0, None))
    axes.xaxis.set_major_formatter(style.short)
    if latency == "ttft":
        axes.set_ylabel("seconds to first token")
        style.log_axis(axes.yaxis)
    else:
        axes.set(ylabel="a user's tokens a second", ylim=(0, None))
    _legend(axes)


def draw_teams(axes: Axes, found: PlanFindings) -> None:
    """Draw a month's cost on own GPUs and on each API, for each team that was planned for."""
    teams = found.own_by_team
    sizes = [team.developers for team in teams]
    # Own GPUs come in steps, so a line between two teams' costs would show prices that cannot be had.
    axes.plot(sizes, [team.dollars_per_month for team in teams], "D", label="own GPUs")
    for api in found.api:
        costs = [words.api_dollars_for(team, api) for team in teams]
        axes.plot(sizes, costs, "o-", markersize=3, label=one_line(f"{api.model[:24]} API"))
    yours = found.load.developers or 1
    axes.axvline(yours, color=style.INK, linestyle=":", label=f"your team ({yours:,})")
    axes.set(xlabel="developers", ylabel="dollars a month", xlim=(0, None), ylim=(0, None))
    axes.yaxis.set_major_formatter(style.short)
    _legend(axes)


def render(found: PlanFindings, whole_page: bool = True) -> str:
    speeds = {name: image(partial(draw_speed, found=found, latency=name)) for name in ("ttft", "tpot") if found.curve}
    teams = image(partial(draw_teams, found=found)) if len(found.own_by_team) > 1 else None
    return filled("plan.html.jinja", whole_page=whole_page, found=found, words=words, speeds=speeds, teams=teams)


def write_page(found: PlanFindings, path: str | Path) -> None:
    write_text(path, render(found))
