"""How far simulated step times were from measurements that the fit had not seen. `make fit-step-time` writes them."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Self

import msgspec
import numpy as np

FILE_NAME = "step_time_errors.toml"


class TimeErrors(msgspec.Struct, frozen=True, kw_only=True):
    """Measured times as multiples of simulated ones. Nine in ten lie between `least` and `most`."""

    measurements: int
    least: float
    median: float
    most: float
    median_error: float
    """The size of the simulated time's error, as a share of the measured time."""
    p90_error: float

    @classmethod
    def of(cls, measured_over_simulated: Sequence[float]) -> Self:
        least, median, most = np.quantile(measured_over_simulated, [0.05, 0.5, 0.95]).tolist()
        sizes = np.abs(1 / np.array(measured_over_simulated) - 1)
        median_error, p90_error = np.quantile(sizes, [0.5, 0.9]).tolist()
        return cls(
            measurements=len(sizes),
            least=least,
            median=median,
            most=most,
            median_error=median_error,
            p90_error=p90_error,
        )


class GroupErrors(msgspec.Struct, frozen=True, kw_only=True):
    """The errors on the measurements that share a layout, a kind of layer or a GPU. None where there are none."""

    decode: TimeErrors
    """Of TPOT, or of single decode steps."""
    prefill: TimeErrors | None = None
    """Of single prefills, and of TTFT where prompts are long and seldom queue."""
    ttft: TimeErrors | None = None
    """Of every run's TTFT, which also depends on queues and on the time outside the engine."""


class StepTimeErrors(msgspec.Struct, frozen=True, kw_only=True):
    checked_gpus: list[str]
    """The names of the GPUs on which anything was measured."""
    formula: dict[str, GroupErrors]
    """By layout and by kind of layer."""
    gpus_with_only_deepseek: dict[str, GroupErrors]
    calibrated: GroupErrors
    """After `kvsim calibrate`, on the deployment's runs that it left out."""


@cache
def step_time_errors() -> StepTimeErrors:
    return msgspec.toml.decode((files("kvsim.hardware") / FILE_NAME).read_bytes(), type=StepTimeErrors)
