"""Fits the formula's constants to measured times."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from kvsim.analysis.calibration.step_mix import StepMix, seconds
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Constants, Floats, Roofline

# No fit may beat the data sheet, or spread tokens over experts more than evenly.
_AT_MOST_ONE = ("_efficiency", "_exponent")


@dataclass(frozen=True)
class Observation:
    placement: Placement
    mix: StepMix
    seconds: float
    weight: float = 1


def predicted(observation: Observation, constants: Constants) -> float:
    return float(seconds(np.array([observation.mix]), Roofline(observation.placement, constants))[0])


def fit_constants(
    observations: Sequence[Observation], prior: Constants, freedom: Mapping[str, float], noise: float
) -> Constants:
    """Least squares in logarithms, in which errors well past `noise` count for less.

    Only the constants in `freedom` move, each by about that much in its logarithm: what the measurements do not
    settle stays near `prior`.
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
        constants = moved(steps)
        times = np.concatenate([seconds(mix, Roofline(placement, constants)) for placement, mix in mixes.items()])
        errors = np.log(times / measured) / noise
        return np.concatenate([np.sqrt(weight) * errors / (1 + errors**2) ** 0.25, steps / spread])

    widest = np.log(100)
    most = np.where([name.endswith(_AT_MOST_ONE) for name in freedom], -np.log(start), widest)
    return moved(least_squares(residuals, np.zeros(len(start)), bounds=(-widest, most), ftol=1e-5).x)
