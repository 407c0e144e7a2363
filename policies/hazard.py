"""Evicts the leaf whose session is least likely to come back. The first of the study's three policies.

Source: "LRU is harder to beat than the KV-cache papers suggest", which gives no formula. This is ours.

Rule: after a request, its agent continues with probability c, and then does so after a gap with survival
function S. Given a leaf that has been idle for a, Bayes' rule gives

    P(return) = c S(a) / (1 - c + c S(a)).

c has a uniform prior, and is learned apart for first turns, early turns and later ones. S is learned from
completed gaps, in log-spaced bins with a weak prior. The lowest P goes first. Age is the leaf's own, so a
branch that a live session has left behind ages out too.
"""

import math

import numpy as np

from kvsim import Leaf, Policy, Request

STAGES = 3
BINS = 48
BINS_PER_DOUBLING = 2


def stage_of(turn: int) -> int:
    return 0 if turn == 0 else 1 if turn < 4 else 2


def position_of(seconds: float) -> float:
    return min(BINS_PER_DOUBLING * math.log(1 + seconds) / math.log(2), BINS - 1.0)


class Hazard(Policy):
    compile_above = 20_000

    def __init__(self) -> None:
        self.queues = STAGES
        self.finished = np.zeros(STAGES)
        self.continued = np.zeros(STAGES)
        # Completed gaps that reached each bin. The prior is one gap, spread evenly over the bins.
        self.outlasting = np.linspace(1.0, 0.0, BINS + 1)

    def on_release(self, request: Request) -> None:
        self.count_finished(request)

    def count_finished(self, request: Request) -> None:
        self.finished[stage_of(request.turn)] += 1

    def on_arrival(self, request: Request) -> None:
        if request.turn > 0:
            previous = request.previous
            gap = request.arrival - previous.end if previous.finished else 0.0
            self.continued[stage_of(previous.turn)] += 1
            for reached in range(int(position_of(gap)) + 1):
                self.outlasting[reached] += 1

    def chance_of_return(self, leaf: Leaf) -> float:
        stage = stage_of(leaf.turn)
        continues = (min(self.continued[stage], self.finished[stage]) + 1) / (self.finished[stage] + 2)
        position = position_of(leaf.idle)
        below = int(position)
        outlasting = self.outlasting[below] + (position - below) * (self.outlasting[below + 1] - self.outlasting[below])
        later = continues * outlasting / self.outlasting[0]
        return later / (1 - continues + later)

    def worth(self, leaf: Leaf) -> float:
        return self.chance_of_return(leaf)

    def queue(self, leaf: Leaf) -> int:
        return stage_of(leaf.turn)

    def choose(self) -> Leaf:
        return self.least_worth()

    def least_worth(self) -> Leaf:
        """Worth falls with age, so only the oldest leaf of each queue can be the least."""
        best, lowest = 0, math.inf
        for queue in range(self.queues):
            if self.cache.count(queue):
                worth = self.worth(self.cache.first(queue))
                if worth < lowest:
                    best, lowest = queue, worth
        return self.cache.first(best)
