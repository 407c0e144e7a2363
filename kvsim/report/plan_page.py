"""A plan as one self-contained page, with its plots."""

from functools import partial
from pathlib import Path

from matplotlib.axes import Axes

from kvsim.analysis.planning.result import PlanFindings, Speed
from kvsim.files import write_text
from kvsim.report import figure as style
from kvsim.report import plan as words
from kvsim.report.html import filled, image
from kvsim.text import one_line

_TEAMS_SHOWN = 4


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
    team = found.load.developers or 1
    most = max(_TEAMS_SHOWN * team, *(2 * (api.break_even_developers or 0) for api in found.api))
    steps = [each for each in found.own_by_team if each.developers < most]
    sizes, costs = [each.developers for each in steps], [each.dollars_per_month for each in steps]
    axes.step([*sizes, most], [*costs, costs[-1]], where="post", label="own GPUs, as in plan 1")
    for api in found.api:
        each = api.dollars_per_developer or 0
        (line,) = axes.plot([0, most], [0, most * each], label=one_line(f"{api.model[:24]} API"))
        if even := api.break_even_developers:
            axes.plot(even, even * each, "o", color=line.get_color())
    axes.axvline(team, color=style.INK, linestyle=":", label=f"your team ({team:,})")
    axes.set(xlabel="developers", ylabel="dollars a month", xlim=(0, most), ylim=(0, 2 * costs[-1]))
    axes.yaxis.set_major_formatter(style.short)
    _legend(axes)


def render(found: PlanFindings, whole_page: bool = True) -> str:
    speeds = {name: image(partial(draw_speed, found=found, latency=name)) for name in ("ttft", "tpot") if found.curve}
    teams = image(partial(draw_teams, found=found)) if found.api and found.own_by_team else None
    return filled("plan.html.jinja", whole_page=whole_page, found=found, words=words, speeds=speeds, teams=teams)


def write_page(found: PlanFindings, path: str | Path) -> None:
    write_text(path, render(found))
