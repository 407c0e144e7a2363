"""`calibrate`: fits step times to a user's own benchmarks, or to logs of ordinary traffic."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import CalibrateArguments
from kvsim.api.keywords import public_function
from kvsim.calibration.calibrate import calibrate_files
from kvsim.calibration.result import Calibration
from kvsim.hardware.timing_file import write_timing


def answer_calibrate(files: str | Path | Iterable[str | Path], arguments: CalibrateArguments) -> Answer[Calibration]:
    """Fit step times to the benchmarks and logs in some files or folders."""
    paths = [files] if isinstance(files, str | Path) else files
    calibration, timing = calibrate_files(
        paths, arguments.setup, arguments.selection.only, arguments.loading, arguments.out
    )

    def write_step_times() -> None:
        if arguments.out:
            write_timing(arguments.out, timing)

    def write_plot() -> None:
        if arguments.plot:
            from kvsim.report.calibration_plots import plot_calibration

            plot_calibration(calibration, arguments.plot)

    return Answer(
        result=calibration,
        document=calibration,
        warnings=calibration.meta.warnings,
        writers=[write_step_times, write_plot],
    )


@public_function(CalibrateArguments)
def calibrate(files: str | Path | Iterable[str | Path], *, arguments: CalibrateArguments) -> Calibration:
    """Fit step times to benchmarks or logs, and return an object with the fields of `kvsim calibrate --json`.

    The step times are written to `out`, which the other functions then take as `timing`.
    """
    return deliver(answer_calibrate(files, arguments))
