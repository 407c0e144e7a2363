"""What `kvsim calibrate` prints."""

from typing import TYPE_CHECKING

from kvsim.report.table import TextTable
from kvsim.report.terminal import say
from kvsim.text import NULL, Numeral

if TYPE_CHECKING:
    from kvsim.calibration.held_out import CheckedRun
    from kvsim.calibration.result import Calibration

_MOST_ROWS, _WORST_ROWS = 40, 10
_HOW_TO_MEASURE = {
    "prefill": "To measure prefill, add a run with one client and prompts as long as yours.",
    "decode": "To measure decode, add a run at your batch size and contexts, with outputs so long that most of its "
    "time is not spent on prompts.",
}


def _error(checked: "CheckedRun") -> float:
    return checked.held_out.tpot_ms / checked.run.tpot_ms - 1 if checked.held_out else 0


def _cells(checked: "CheckedRun") -> list[str]:
    run, simulated = checked.run, checked.held_out
    load = f"{run.request_rate:g} a second" if run.request_rate else f"{run.concurrency} at once"
    cells = [f"{run.prompt.mean:,.0f}", f"{run.output.mean:,.0f}", load, f"{run.tpot_ms:.1f} ms"]
    cells += [f"{simulated.tpot_ms:.1f} ms", f"{_error(checked):+.1%}"] if simulated else [NULL, NULL]
    return list(map(Numeral, cells))


def print_calibration(calibration: "Calibration") -> None:
    out = calibration.meta.out
    say(f"{calibration.meta.deployment}: measured runs, each beside a simulation whose fit left it out")
    if calibration.meta.assumptions:
        say(f"Assumed: {'; '.join(calibration.meta.assumptions)}")
    say()
    shown = calibration.runs
    if len(shown) > _MOST_ROWS:
        shown = sorted(shown, key=lambda each: -abs(_error(each)))[:_WORST_ROWS]
    headings = ["prompt", "output", "load", "measured TPOT", "simulated", "error"]
    TextTable(headings, [_cells(each) for each in sorted(shown, key=lambda each: each.run.load)]).print()
    if len(shown) < len(calibration.runs):
        say(f"These are the {len(shown)} worst of {len(calibration.runs):,}; --json has all.")
    say()
    before = f"Without calibration it is {calibration.tpot_error_before.median:.1%}."
    if tpot := calibration.held_out_tpot_error:
        say(f"On runs left out, TPOT is off by {tpot.median:.1%} at the median, {tpot.largest:.1%} at most. {before}")
    else:
        say(f"No run could be left out, so the TPOT error is unknown. {before}")
    if ttft := calibration.held_out_ttft_error:
        say(f"TTFT is off by {ttft.median:.0%}: it also depends on how requests bunch.")
    say(" ".join(calibration.coverage))
    for phase in calibration.unmeasured_phases:
        say(_HOW_TO_MEASURE[phase])
    say(
        f"Use it with: kvsim simulate --timing {out}"
        if out
        else "Give --out FILE.toml to keep these times for --timing."
    )
