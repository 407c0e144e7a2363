"""What `kvsim calibrate` finds, with the fields that its JSON has."""

from dataclasses import dataclass, field

from kvsim.calibration.held_out import CheckedBenchmark, Errors
from kvsim.calibration.traffic.check import CheckedLog


@dataclass(frozen=True, kw_only=True)
class CalibrationMeta:
    """What was calibrated, and under which assumptions."""

    deployment: str
    simulated: bool
    source: str
    """The statement of where the step times come from, which the timing file carries into every output."""
    out: str | None
    flags: list[str]
    deployment_flags: list[str]
    """The flags with which other commands simulate the deployment that was measured."""
    assumptions: list[str]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """The fitted constants and their errors. An error is None if nothing could be left out that has that time."""

    meta: CalibrationMeta
    constants: dict[str, float]
    runs: list[CheckedBenchmark] = field(repr=False)
    """The benchmarks."""
    logs: list[CheckedLog] = field(repr=False)
    tpot_error_before: Errors | None
    """The errors of the general fit, on the same measurements as the held-out errors."""
    ttft_error_before: Errors | None
    held_out_tpot_error: Errors | None
    held_out_ttft_error: Errors | None
    unmeasured_phases: list[str]
    """Of prefill and decode, those that nothing measured at any size."""
    coverage: list[str]
    """A sentence for each phase: at what sizes it was measured, or how far off it may still be."""
