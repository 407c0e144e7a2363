"""The model that `adaptive` learns: how likely idle blocks are to be reused, at each age.

Idle time is divided into log-spaced age bins. The *hazard* of a bin is the probability that blocks are reused within
it, given that they were not reused earlier. It is predicted by logistic regression, trained online, with a separate
model for each state of a block. The logit is the sum of three terms:

- A base weight for the age bin.
- A weight for the level of each feature (see `_signals.py`). These weights are stored at every third bin, called a
  knot, and are interpolated linearly between knots.
- If the request had a hint, a weight for how far the hinted time lies from the age. These weights start at 0, so hints
  are trusted only as far as they have come true. A hint that is always ten times too long is as useful as a true one.
"""

import math
from typing import NamedTuple

import numpy as np

# The states of a request's blocks.
SEEN = 0  # earlier requests had used them too
NEW = 1  # the request was the first to use them
ABANDONED = 2  # the agent's next request has arrived without them
NUM_STATES = 3

# There are three age bins for each fourfold increase in age, from 4 s to three days. The edges are in seconds.
NUM_BINS = 25
BINS_PER_DOUBLING = 1.5
BINS_PER_KNOT = 3
BIN_EDGES = np.array([0.0, *(4 * 2 ** (age_bin / BINS_PER_DOUBLING) for age_bin in range(NUM_BINS))])

# Hints are measured in finer steps than ages. A hint further behind or ahead of the age than these limits is clipped.
HINT_STEPS_PER_BIN = 2
MAX_STEPS_BEHIND = 15
MAX_STEPS_AHEAD = 36
NO_HINT = -1

# Each weight is a Gaussian belief, stored as a mean and a variance along an array's last axis.
MEAN = 0
VARIANCE = 1
BASE_PRIOR = (-2.0, 0.03)
HINT_PRIOR = (0.0, 2.0)


class Case(NamedTuple):
    """All that the model is told about some blocks: their state, their features' levels, and their `hint_step`."""

    state: int
    levels: np.ndarray
    hint: int


def hint_step(seconds: float | None) -> int:
    """Return a hint's step on a logarithmic scale, or NO_HINT."""
    if seconds is None:
        return NO_HINT
    return int(HINT_STEPS_PER_BIN * BINS_PER_DOUBLING * math.log2(min(1 + seconds, 1e12)))


def hint_weight_index(hint: int, age_bin: int) -> int:
    """Return which of the hint weights applies, from how many steps the hint lies ahead of the age."""
    steps_ahead = hint - HINT_STEPS_PER_BIN * age_bin
    return min(max(steps_ahead, -MAX_STEPS_BEHIND), MAX_STEPS_AHEAD) + MAX_STEPS_BEHIND


def logistic(logit: float) -> float:
    """Return the probability for a logit. The exponent is capped so that it cannot overflow."""
    return 1 / (1 + math.exp(min(-logit, 30.0)))


def update_belief(belief: np.ndarray, coefficient: float, mean_step: float, variance_step: float) -> None:
    """Update one weight in place. `coefficient` is what the weight was multiplied by in the logit."""
    gain = coefficient * belief[VARIANCE]
    belief[MEAN] += gain * mean_step
    belief[VARIANCE] -= gain * gain * variance_step


class HazardModel:
    """`prior_variances` has an entry for each level. A small one keeps a rare level close to the base hazard."""

    def __init__(self, prior_variances: np.ndarray) -> None:
        num_knots = NUM_BINS // BINS_PER_KNOT + 2
        self.prior_variances = prior_variances
        self.base_weights = np.full((NUM_STATES, NUM_BINS, 2), BASE_PRIOR)
        self.level_weights = np.zeros((NUM_STATES, num_knots, len(prior_variances), 2))
        self.level_weights[..., VARIANCE] = prior_variances
        self.hint_weights = np.full((NUM_STATES, MAX_STEPS_BEHIND + 1 + MAX_STEPS_AHEAD, 2), HINT_PRIOR)

    def learn(self, case: Case, age_bin: int, share_reused: float) -> None:
        """Learn that this share of some blocks was reused within an age bin.

        This is one step of a diagonal extended Kalman filter, so each weight's variance sets its own learning rate.
        """
        knot = age_bin // BINS_PER_KNOT
        lower_knot = self.level_weights[case.state, knot]
        upper_knot = self.level_weights[case.state, knot + 1]
        upper_share = age_bin % BINS_PER_KNOT / BINS_PER_KNOT
        lower_share = 1 - upper_share
        base_weight = self.base_weights[case.state, age_bin]
        hint_weight = self.hint_weights[case.state, hint_weight_index(case.hint, age_bin)]
        hint_share = 0.0 if case.hint == NO_HINT else 1.0

        # Predict, and work out how uncertain the prediction is.
        logit = base_weight[MEAN] + hint_share * hint_weight[MEAN]
        logit_variance = base_weight[VARIANCE] + hint_share * hint_weight[VARIANCE]
        for level in case.levels:
            logit += lower_share * lower_knot[level, MEAN] + upper_share * upper_knot[level, MEAN]
            logit_variance += (
                lower_share * lower_share * lower_knot[level, VARIANCE]
                + upper_share * upper_share * upper_knot[level, VARIANCE]
            )
        hazard = logistic(logit)

        # Correct every weight that took part.
        curvature = hazard * (1 - hazard)
        mean_step = (share_reused - hazard) / (1 + curvature * logit_variance)
        variance_step = curvature / (1 + curvature * logit_variance)
        update_belief(base_weight, 1.0, mean_step, variance_step)
        update_belief(hint_weight, hint_share, mean_step, variance_step)
        for level in case.levels:
            update_belief(lower_knot[level], lower_share, mean_step, variance_step)
            update_belief(upper_knot[level], upper_share, mean_step, variance_step)

    def reset_level(self, level: int) -> None:
        """Return a level's weights to their prior, because the level is about to stand for something else."""
        for state in range(self.level_weights.shape[0]):
            for knot in range(self.level_weights.shape[1]):
                belief = self.level_weights[state, knot, level]
                belief[MEAN] = 0.0
                belief[VARIANCE] = self.prior_variances[level]

    def effect(self, case: Case, knot: int) -> float:
        """Return what the case's features add to the logit at a knot."""
        weights = self.level_weights[case.state, knot]
        total = 0.0
        for level in case.levels:
            total += weights[level, MEAN]
        return total

    def hazard(self, case: Case, age_bin: int, lower_effect: float, upper_effect: float) -> float:
        """Return the hazard of an age bin, given the `effect` at the knots below and above it.

        The caller passes the effects in because several bins share them.
        """
        upper_share = age_bin % BINS_PER_KNOT / BINS_PER_KNOT
        logit = (
            self.base_weights[case.state, age_bin, MEAN] + lower_effect + upper_share * (upper_effect - lower_effect)
        )
        if case.hint != NO_HINT:
            logit += self.hint_weights[case.state, hint_weight_index(case.hint, age_bin), MEAN]
        return logistic(logit)
