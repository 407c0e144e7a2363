"""The output of `kvsim calibrate`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from kvsim.launch import shell
from kvsim.report.table import TextTable
from kvsim.report.terminal import say
from kvsim.text import NULL, Numeral, number, one_line, percent

if TYPE_CHECKING:
    from kvsim.calibration.held_out import CheckedBenchmark, Errors
    from kvsim.calibration.result import Calibration
    from kvsim.calibration.traffic.check import CheckedLog

# With more benchmarks than _MAX_ROWS, the table shows only those with the largest errors.
_MAX_ROWS = 40
_NUM_WORST_ROWS = 10
_HOW_TO_MEASURE = {
    "prefill": "To measure prefill, add a benchmark with one client and prompts as long as yours.",
    "decode": "To measure decode, add a benchmark at your batch size and context lengths, with outputs so long that "
    "most of its time is spent on them.",
}


def print_calibration(calibration: "Calibration") -> None:
    """Print how well the fitted step times predict measurements that they were not fitted on, and how to use them."""
    meta = calibration.meta
    say(f"{meta.deployment}: measurements are compared with a simulation that was fitted without them")
    if meta.assumptions:
        say(f"Assumed: {'; '.join(meta.assumptions)}")
    if calibration.logs:
        say()
        _print_logs(calibration.logs)
    if calibration.runs:
        say()
        _print_benchmarks(calibration)
    say()
    _print_errors(calibration)
    say(" ".join(calibration.coverage))
    for phase in calibration.unmeasured_phases:
        say(_HOW_TO_MEASURE[phase])
    if meta.out:
        say("Use it with:")
        # Logs were compared with a closed loop, and the line should repeat that.
        load_flags = ["--arrivals", "closed"] if calibration.logs else []
        command = shell.join(["kvsim", "simulate", "TRACE", "--timing", meta.out, *meta.deployment_flags, *load_flags])
        print(f"  {one_line(command)}")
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


def _print_logs(logs: Sequence["CheckedLog"]) -> None:
    """Print each log's held-out requests: as measured, and as simulated with and without the calibration."""
    rows = []
    for log in logs:
        for name, figures in (("measured", log.measured), ("calibrated", log.held_out), ("uncalibrated", log.before)):
            times = (figures.p50_ttft_ms, figures.p90_ttft_ms, figures.p50_tpot_ms, figures.p90_tpot_ms)
            cells = [Numeral(f"{number(ms)} ms") if ms else NULL for ms in times]
            file_name = log.short_name if figures is log.measured else ""
            rows.append([file_name, name, *cells, percent(figures.token_hit_rate)])
    TextTable(["log", "", "TTFT p50", "p90", "TPOT p50", "p90", "hits"], rows).print()
    num_held_out = sum(log.held_out_requests for log in logs)
    say(f"These are the {num_held_out:,} of {sum(log.requests for log in logs):,} requests that the fit did not use.")


def _print_errors(calibration: "Calibration") -> None:
    unit = "request" if calibration.logs else "benchmark"
    errors: dict[str, tuple[Errors | None, Errors | None]] = {
        "TPOT": (calibration.held_out_tpot_error, calibration.tpot_error_before),
        "TTFT": (calibration.held_out_ttft_error, calibration.ttft_error_before),
    }
    for name, (held_out, before) in errors.items():
        if not before:
            continue
        uncalibrated = f"Uncalibrated, it is off by {before.median:.1%}, with a bias of {before.bias:+z.1%}."
        if held_out:
            say(
                f"The median {unit}'s {name} is off by {held_out.median:.1%}, with a bias of {held_out.bias:+z.1%}. "
                f"{uncalibrated}"
            )
        else:
            say(f"No {unit} could be left out of the fit, so the {name} error is unknown. {uncalibrated}")
    say("A negative bias means that the simulation is too fast.")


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
