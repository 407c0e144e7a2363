"""`calibrate`: fits step times to a user's own benchmarks."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from kvsim.api.answer import Answer, deliver
from kvsim.api.arguments import CalibrateArguments
from kvsim.api.keywords import public_function
from kvsim.calibration.calibrate import calibrate_files
from kvsim.calibration.result import Calibration


def answer_calibrate(files: str | Path | Iterable[str | Path], arguments: CalibrateArguments) -> Answer[Calibration]:
    """Fit step times to the benchmark results in some files or folders."""
    paths = [files] if isinstance(files, str | Path) else files
    calibration, write_step_times = calibrate_files(paths, arguments.setup, arguments.selection.only, arguments.out)
    return Answer(
        result=calibration, document=calibration, warnings=calibration.meta.warnings, writers=[write_step_times]
    )


@public_function(CalibrateArguments)
def calibrate(files: str | Path | Iterable[str | Path], *, arguments: CalibrateArguments) -> Calibration:
    """Fit step times to benchmark results, and return an object with the fields of `kvsim calibrate --json`.

    The step times are written to `out`, which the other functions then take as `timing`.
    """
    return deliver(answer_calibrate(files, arguments))
