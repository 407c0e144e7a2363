"""Fits the formula's constants to measured times."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from kvsim.calibration.step_mix import StepMix, seconds
from kvsim.hardware.constants import Constants
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Floats, Roofline

# No fit may beat the data sheet, or spread tokens over experts more than evenly.
_AT_MOST_ONE = ("_efficiency", "_exponent")
_NUDGE = 1e-6


@dataclass(frozen=True)
class Observation:
    placement: Placement
    mix: StepMix
    seconds: float
    weight: float = 1


def predicted(observation: Observation, constants: Constants) -> float:
    return float(seconds(np.array([observation.mix]), Roofline(observation.placement, constants))[0])


def fit_constants(
    observations: Sequence[Observation],
    prior: Constants,
    freedom: Mapping[str, float],
    noise: float,
    near: Constants | None = None,
) -> Constants:
    """Least squares in logarithms, in which errors well past `noise` count for less.

    Only the constants in `freedom` move, each by about that much in its logarithm: what the measurements do not
    settle stays near `prior`. Starting the search `near` its end only saves time.
    """
    from scipy.optimize import least_squares

    groups = defaultdict(list)
    for each in observations:
        groups[each.placement].append(each)
    mixes = {placement: np.array([each.mix for each in group]) for placement, group in groups.items()}
    measured, weight = np.array([(each.seconds, each.weight) for group in groups.values() for each in group]).T
    start, spread = np.array([getattr(prior, name) for name in freedom]), np.array(list(freedom.values()))

    def moved(steps: Floats) -> Constants:
        return msgspec.structs.replace(prior, **dict(zip(freedom, (start * np.exp(steps)).tolist(), strict=True)))

    def residuals(steps: Floats) -> Floats:
        """A row for each row of `steps`. The formula broadcasts, so with columns for constants one pass does all."""
        columns = (start * np.exp(steps)).T[:, :, None]
        constants = msgspec.structs.replace(prior, **dict(zip(freedom, columns, strict=True)))
        times = np.hstack([seconds(mix, Roofline(placement, constants)) for placement, mix in mixes.items()])
        errors = np.log(times / measured) / noise
        return np.hstack([np.sqrt(weight) * errors / (1 + errors**2) ** 0.25, steps / spread])

    def slopes(steps: Floats) -> Floats:
        found = residuals(steps + _NUDGE * np.eye(len(steps) + 1, len(steps), -1))
        return np.transpose(found[1:] - found[0]) / _NUDGE

    widest = np.log(100)
    most = np.where([name.endswith(_AT_MOST_ONE) for name in freedom], -np.log(start), widest)
    first = np.clip(np.log([getattr(near or prior, name) for name in freedom] / start), -widest, most)
    found = least_squares(lambda steps: residuals(steps[None])[0], first, slopes, (-widest, most), ftol=1e-5)
    return moved(found.x)
