"""Loads how far simulated step times were from measurements that the fit had not seen.

`make fit-step-time agents` writes them to step_time_errors.toml. evidence.py turns them into ranges and sentences.
"""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Self

import msgspec
import numpy as np

FILE_NAME = "step_time_errors.toml"


class TimeErrors(msgspec.Struct, frozen=True, kw_only=True):
    """A summary of how some measured times compare with the simulated ones.

    `least`, `median` and `most` are the 5th, 50th and 95th percentiles of the measured time over the simulated time.
    """

    measurements: int
    """How many times were compared."""
    least: float
    median: float
    most: float
    median_error: float
    """The median absolute error of the simulated time, as a share of the measured time."""
    p90_error: float
    """The 90th percentile of the same error."""

    @classmethod
    def of(cls, measured_over_simulated: Sequence[float]) -> Self:
        """Return the summary of a list of ratios, each a measured time over its simulated time."""
        least, median, most = np.quantile(measured_over_simulated, [0.05, 0.5, 0.95]).tolist()
        errors = np.abs(1 / np.array(measured_over_simulated) - 1)
        median_error, p90_error = np.quantile(errors, [0.5, 0.9]).tolist()
        return cls(
            measurements=len(errors),
            least=least,
            median=median,
            most=most,
            median_error=median_error,
            p90_error=p90_error,
        )


class GroupErrors(msgspec.Struct, frozen=True, kw_only=True):
    """The errors on the measurements that share a layout, a kind of layer or a GPU. None means not measured."""

    decode: TimeErrors
    """The errors of TPOT, or of single decode steps."""
    prefill: TimeErrors | None = None
    """The errors of single prefills, and of TTFT where prompts are long and seldom queue."""
    ttft: TimeErrors | None = None
    """The errors of every benchmark's TTFT, which also depends on queues and on the time outside the engine."""


class StepTimeErrors(msgspec.Struct, frozen=True, kw_only=True):
    """The contents of step_time_errors.toml."""

    checked_gpus: list[str]
    """The names of the GPUs on which anything was measured."""
    formula: dict[str, GroupErrors]
    """The errors of the uncalibrated formula, for each layout and each kind of layer."""
    gpus_with_only_deepseek: dict[str, GroupErrors]
    """The errors on each GPU on which only DeepSeek R1 was measured, by the GPU's name."""
    calibrated: GroupErrors
    """The errors after `kvsim calibrate`, on benchmarks of the same deployment that it was not fitted to."""
    real_agents: GroupErrors
    """The errors of TPOT before the cliff, in the replays of coding agents on which kvsim is furthest too fast."""


@cache
def step_time_errors() -> StepTimeErrors:
    """Return the errors that kvsim ships."""
    return msgspec.toml.decode((files("kvsim.hardware") / FILE_NAME).read_bytes(), type=StepTimeErrors)
