"""The table and the plot of the `levers` experiment."""

from pathlib import Path

from kvsim import text
from kvsim.report import figure as style
from kvsim.report.table import Columns, TextTable
from kvsim.report.units import latency
from kvsim.study.levers import COMPONENT, CONTROL, INTERFACE, NOTHING, LeverRow, Ratio
from kvsim.trace.trace import Trace

_COLOURS = {COMPONENT: style.ORANGE, INTERFACE: style.BLUE, CONTROL: style.GREY}


def _by_load(rows: list[LeverRow]) -> dict[str, list[LeverRow]]:
    return {row.load: [each for each in rows if each.load == row.load] for row in rows}


def levers_tables(rows: list[LeverRow]) -> list[str]:
    def compared(row: LeverRow, ratio: Ratio) -> str:
        return text.Numeral("" if row.arm == NOTHING else ratio)

    columns: Columns[LeverRow] = {
        "arm": lambda row: row.arm,
        "change": lambda row: row.change,
        "agents": lambda row: text.number(row.agents),
        "token hits": lambda row: text.percent(row.token_hit_rate),
        "requests an hour": lambda row: text.number(row.simulated_requests_per_hour),
        "goodput": lambda row: text.number(row.simulated_goodput_per_hour),
        "p90 TTFT": lambda row: latency(row.simulated_p90_ttft_seconds),
        "mean start wait": lambda row: latency(row.simulated_mean_start_wait_seconds),
        "p99 turn wait": lambda row: latency(row.simulated_p99_turn_wait_seconds),
        "against": lambda row: "" if row.arm == NOTHING else row.against,
        "throughput": lambda row: compared(row, row.throughput),
        "TTFT": lambda row: compared(row, row.ttft),
    }
    tables = ((load, TextTable.of(own, columns)) for load, own in _by_load(rows).items())
    return [f"## {load.capitalize()}\n\n{table.markdown()}" for load, table in tables]


def plot_levers(rows: list[LeverRow], trace: Trace, path: Path) -> None:
    loads = _by_load(rows)
    title = f"{trace.label}: simulated requests an hour with one change, as a multiple, with 95% intervals"
    with style.figure(title, len(loads), (3.9, 5.6)) as (made, panels):
        for axes, (load, own) in zip(panels, loads.items(), strict=True):
            changed = [row for row in own if row.arm != NOTHING][::-1]
            for row in changed:
                ratio = row.throughput
                reach = [[ratio.middle - ratio.low], [ratio.high - ratio.middle]]
                said = row.against == "none" or row.against in row.change
                label = row.change + ("" if said else f"\n(against {row.against})")
                axes.barh(label, ratio.middle, xerr=reach, color=_COLOURS[row.arm], label=row.arm)
                axes.annotate(f"{ratio.middle:.2f}×", (ratio.high, label), (4, -3), textcoords="offset points")
            axes.axvline(1, color=style.INK, linewidth=0.8)
            axes.set(title=f"{load}: {own[0].agents} agents a replica")
            axes.set_xlim(0, 1.25 * max(row.throughput_ratio_high for row in rows))
            axes.grid(axis="y", visible=False)
            axes.tick_params(labelleft=axes is panels[0])
        handles = dict(zip(*panels[0].get_legend_handles_labels()[::-1], strict=True))
        made.legend([handles[arm] for arm in _COLOURS], list(_COLOURS), loc="outside lower center", ncols=3)
        style.save(made, path)
