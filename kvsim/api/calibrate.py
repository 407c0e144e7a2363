"""`kvsim.calibrate`."""

from collections.abc import Iterable
from pathlib import Path

from kvsim.api.command import Output, command
from kvsim.api.frames import keeping_the_result, warn
from kvsim.calibration.result import Calibration, calibrate_files
from kvsim.groups import CalibratedSetup
from kvsim.settings import SelectionOptions


@command
def calibrate(
    files: str | Path | Iterable[str | Path], *, out: Output = None, choice: SelectionOptions, setup: CalibratedSetup
) -> Calibration:
    """`kvsim calibrate`, as an object whose attributes are the JSON's fields. `out` gets the times, for `timing`."""
    found, write_step_times = calibrate_files(
        [files] if isinstance(files, str | Path) else files, setup, choice.only, out
    )
    warn(found.meta.warnings)
    with keeping_the_result():
        write_step_times()
    return found
