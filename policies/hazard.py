"""Evict the leaf whose session is least likely to come back.

Source: "LRU is harder to beat than the KV-cache papers suggest". This is the first of that study's three policies.
The study gives no formula, so the one below is kvsim's.

After a request, its agent sends another with probability c. If it does, S(a) is the probability that the gap is longer
than a. By Bayes' rule, a leaf that has been idle for a seconds comes back with probability

    c S(a) / (1 - c + c S(a)).

c starts from a uniform prior, and is learned separately for first turns, early turns and later turns. S is learned
from completed gaps, in log-spaced bins with a weak prior. The idle time is the leaf's own and not its session's, so a
branch that a live session has left behind ages out too.
"""

import math

import numpy as np

from kvsim import Leaf, Policy, Request

STAGES = 3
FIRST_LATE_TURN = 4
BINS = 48
BINS_PER_DOUBLING = 2


def stage_of(turn: int) -> int:
    """Return 0 for an agent's first turn, 1 for an early turn and 2 for a later one."""
    if turn == 0:
        return 0
    return 1 if turn < FIRST_LATE_TURN else 2


def bin_position(seconds: float) -> float:
    """Return the bin of a gap, with a fraction that says how far into the bin the gap lies."""
    return min(BINS_PER_DOUBLING * math.log(1 + seconds) / math.log(2), BINS - 1.0)


class Hazard(Policy):
    compile_above = 20_000

    def __init__(self) -> None:
        self.num_queues = STAGES
        # By stage: the requests that finished, and those that were followed by another.
        self.num_finished = np.zeros(STAGES)
        self.num_continued = np.zeros(STAGES)
        # By bin: the completed gaps that lasted at least that long. The prior is one gap, spread over all the bins.
        self.gaps_reaching = np.linspace(1.0, 0.0, BINS + 1)

    def on_release(self, request: Request) -> None:
        self.count_finished(request)

    def count_finished(self, request: Request) -> None:
        """Count a finished request. Subclasses call this, since compiled code cannot use `super()`."""
        self.num_finished[stage_of(request.turn)] += 1

    def on_arrival(self, request: Request) -> None:
        if request.turn > 0:
            previous = request.previous
            gap = request.arrival - previous.end if previous.finished else 0.0
            self.num_continued[stage_of(previous.turn)] += 1
            for reached_bin in range(int(bin_position(gap)) + 1):
                self.gaps_reaching[reached_bin] += 1

    def chance_of_return(self, leaf: Leaf) -> float:
        """Return the probability that the leaf's agent comes back, given how long the leaf has been idle."""
        stage = stage_of(leaf.turn)
        num_finished = self.num_finished[stage]
        continues = (min(self.num_continued[stage], num_finished) + 1) / (num_finished + 2)

        position = bin_position(leaf.idle)
        idle_bin = int(position)
        at_bin_start = self.gaps_reaching[idle_bin]
        num_longer_gaps = at_bin_start + (position - idle_bin) * (self.gaps_reaching[idle_bin + 1] - at_bin_start)
        continues_later = continues * num_longer_gaps / self.gaps_reaching[0]
        return continues_later / (1 - continues + continues_later)

    def worth(self, leaf: Leaf) -> float:
        """Return the value of keeping the leaf. Subclasses override this."""
        return self.chance_of_return(leaf)

    def queue(self, leaf: Leaf) -> int:
        return stage_of(leaf.turn)

    def choose(self) -> Leaf:
        return self.least_worth()

    def least_worth(self) -> Leaf:
        """Return the leaf that is worth least. Worth falls with age, so it is the oldest leaf of one of the queues."""
        best_queue = 0
        lowest_worth = math.inf
        for queue in range(self.num_queues):
            if self.cache.count(queue):
                worth = self.worth(self.cache.first(queue))
                if worth < lowest_worth:
                    best_queue = queue
                    lowest_worth = worth
        return self.cache.first(best_queue)
