"""The arithmetic that the measures of a replay and of a simulation share."""

import math

import numpy as np


def ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None


def total(values: np.ndarray) -> int:
    return int(values.sum(dtype=np.int64))


def nearest_rank(ordered: np.ndarray, percent: int) -> float | None:
    return float(ordered[math.ceil(percent * len(ordered) / 100) - 1]) if len(ordered) else None


def margin(draws: np.ndarray, freedom: int) -> float:
    """Half the width of a 95% interval for one draw."""
    from scipy.special import stdtrit

    return float(stdtrit(max(freedom, 1), 0.975) * np.std(draws, ddof=1))
