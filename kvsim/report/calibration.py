"""The output of `kvsim calibrate`."""

from typing import TYPE_CHECKING

from kvsim.report.table import TextTable
from kvsim.report.terminal import say
from kvsim.text import NULL, Numeral

if TYPE_CHECKING:
    from kvsim.calibration.held_out import CheckedBenchmark
    from kvsim.calibration.result import Calibration

# With more benchmarks than _MAX_ROWS, the table shows only those with the largest errors.
_MAX_ROWS = 40
_NUM_WORST_ROWS = 10
_HOW_TO_MEASURE = {
    "prefill": "To measure prefill, add a benchmark with one client and prompts as long as yours.",
    "decode": "To measure decode, add a benchmark at your batch size and context lengths, with outputs so long that "
    "most of its time is spent on them.",
}


def print_calibration(calibration: "Calibration") -> None:
    """Print how well the fitted step times predict benchmarks that they were not fitted on, and how to use them."""
    meta = calibration.meta
    say(f"{meta.deployment}: each benchmark is compared with a simulation that was fitted without it")
    if meta.assumptions:
        say(f"Assumed: {'; '.join(meta.assumptions)}")
    say()
    _print_benchmarks(calibration)
    say()
    _print_errors(calibration)
    say(" ".join(calibration.coverage))
    for phase in calibration.unmeasured_phases:
        say(_HOW_TO_MEASURE[phase])
    if meta.out:
        say(f"Use it with: kvsim simulate --timing {meta.out}")
    else:
        say("Give --out FILE.toml to keep these times for --timing.")


def _print_benchmarks(calibration: "Calibration") -> None:
    shown = calibration.runs
    if len(shown) > _MAX_ROWS:
        shown = sorted(shown, key=lambda checked: -abs(_tpot_error(checked)))[:_NUM_WORST_ROWS]
    rows = [_cells(checked) for checked in sorted(shown, key=lambda checked: checked.run.load)]
    TextTable(["prompt", "output", "load", "measured TPOT", "simulated", "error"], rows).print()
    if len(shown) < len(calibration.runs):
        say(f"These are the {len(shown)} worst of {len(calibration.runs):,}; --json lists them all.")


def _print_errors(calibration: "Calibration") -> None:
    if tpot_error := calibration.held_out_tpot_error:
        after = (
            f"On benchmarks left out of the fit, TPOT is off by {tpot_error.median:.1%} at the median, "
            f"{tpot_error.largest:.1%} at most."
        )
    else:
        after = "No benchmark could be left out of the fit, so the TPOT error is unknown."
    say(f"{after} Without calibration, the median error is {calibration.tpot_error_before.median:.1%}.")
    if ttft_error := calibration.held_out_ttft_error:
        say(f"TTFT is off by {ttft_error.median:.0%}: it also depends on how many requests arrive together.")


def _tpot_error(checked: "CheckedBenchmark") -> float:
    """Return the relative error of the simulated TPOT, or 0 if the benchmark could not be left out of the fit."""
    if not checked.held_out:
        return 0
    return checked.held_out.tpot_ms / checked.run.tpot_ms - 1


def _cells(checked: "CheckedBenchmark") -> list[str]:
    """Return one benchmark's row of the table."""
    benchmark = checked.run
    load = f"{benchmark.request_rate:g} a second" if benchmark.request_rate else f"{benchmark.concurrency} at once"
    cells = [f"{benchmark.prompt.mean:,.0f}", f"{benchmark.output.mean:,.0f}", load, f"{benchmark.tpot_ms:.1f} ms"]
    if checked.held_out:
        cells += [f"{checked.held_out.tpot_ms:.1f} ms", f"{_tpot_error(checked):+.1%}"]
    else:
        cells += [NULL, NULL]
    return [Numeral(cell) for cell in cells]
