"""Finds the constants of the step-time formula that best explain some measured times."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from kvsim.calibration.step_mix import StepMix
from kvsim.hardware.constants import Constants
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Floats, Roofline

# Constants whose names end so are at most 1: no kernel beats the data sheet, and no routing is more than even.
_AT_MOST_ONE = ("_efficiency", "_exponent")
# No constant moves further from its prior than this factor.
_MAX_FACTOR = 100
_FINITE_DIFFERENCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class Observation:
    """A measured time, and the mix of steps that took it."""

    placement: Placement
    mix: StepMix
    seconds: float
    weight: float = 1


def formula_seconds(mix: StepMix, placement: Placement, constants: Constants) -> float:
    """Return the time that the formula gives for one mix of steps."""
    return np.asarray(mix.seconds(Roofline(placement, constants))).item()


def fit_constants(
    observations: Sequence[Observation],
    *,
    prior: Constants,
    prior_widths: Mapping[str, float],
    noise: float,
    first_guess: Constants | None = None,
) -> Constants:
    """Return the constants that minimize the squared logarithmic errors. Errors far beyond `noise` count for less.

    Only the constants in `prior_widths` move. To move one by its width, as a natural logarithm, costs about as much as
    one error of `noise`, so whatever the observations do not settle stays near `prior`. A `first_guess` near the
    result only saves time.
    """
    # Importing scipy is slow, and most commands do without it.
    from scipy.optimize import least_squares

    by_placement = defaultdict(list)
    for observation in observations:
        by_placement[observation.placement].append(observation)
    # One `StepMix` of arrays for each placement, so that the formula is evaluated once for all its observations.
    mixes = {
        placement: StepMix(*np.array([observation.mix for observation in group]).T)
        for placement, group in by_placement.items()
    }
    ordered = [observation for group in by_placement.values() for observation in group]
    measured_seconds = np.array([observation.seconds for observation in ordered])
    weights = np.array([observation.weight for observation in ordered])

    # The search is over *moves*: the logarithm of each constant divided by its prior.
    names = list(prior_widths)
    prior_values = np.array([getattr(prior, name) for name in names])
    widths = np.array(list(prior_widths.values()))

    def residuals(trials: Floats) -> Floats:
        """Return a row of residuals for each row of moves. Each constant becomes a column, which broadcasts."""
        columns = (prior_values * np.exp(trials)).T[:, :, None]
        constants = msgspec.structs.replace(prior, **dict(zip(names, columns, strict=True)))
        seconds = np.hstack([mix.seconds(Roofline(placement, constants)) for placement, mix in mixes.items()])
        errors = np.log(seconds / measured_seconds) / noise
        # The square of this grows only linearly for large errors, so that one odd measurement cannot rule the fit.
        softened_errors = errors / (1 + errors**2) ** 0.25
        return np.hstack([np.sqrt(weights) * softened_errors, trials / widths])

    def jacobian(moves: Floats) -> Floats:
        """Return the slope of each residual for each constant, from one evaluation of the formula."""
        rows = residuals(np.vstack([moves, moves + _FINITE_DIFFERENCE * np.eye(len(moves))]))
        return np.transpose(rows[1:] - rows[0]) / _FINITE_DIFFERENCE

    min_move = -np.log(_MAX_FACTOR)
    max_moves = np.where([name.endswith(_AT_MOST_ONE) for name in names], -np.log(prior_values), np.log(_MAX_FACTOR))
    first_values = np.array([getattr(first_guess or prior, name) for name in names])
    first_moves = np.clip(np.log(first_values / prior_values), min_move, max_moves)
    solution = least_squares(
        lambda moves: residuals(moves[None])[0], first_moves, jacobian, bounds=(min_move, max_moves), ftol=1e-5
    )
    fitted_values = (prior_values * np.exp(solution.x)).tolist()
    return msgspec.structs.replace(prior, **dict(zip(names, fitted_values, strict=True)))
