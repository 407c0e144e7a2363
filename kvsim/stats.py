"""The arithmetic that the measures of a replay and of a simulation share."""

import math

import numpy as np


def ratio(numerator: float, denominator: float) -> float | None:
    """Return the quotient, or None if the denominator is 0."""
    return numerator / denominator if denominator else None


def total(values: np.ndarray) -> int:
    """Return the sum of an array of counts, added up in 64 bits so that narrow integers cannot overflow."""
    return int(values.sum(dtype=np.int64))


def nearest_rank(ordered: np.ndarray, percent: int) -> float | None:
    """Return a percentile of sorted values by the nearest-rank method, or None if there are no values."""
    if not len(ordered):
        return None
    rank = math.ceil(percent * len(ordered) / 100)
    return float(ordered[rank - 1])


def margin(draws: np.ndarray, degrees_of_freedom: int) -> float:
    """Return half the width of a 95% interval for a single draw: Student's t times the draws' standard deviation."""
    from scipy.special import stdtrit

    t_quantile = stdtrit(max(degrees_of_freedom, 1), 0.975)
    return float(t_quantile * np.std(draws, ddof=1))
