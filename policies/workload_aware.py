"""Workload-aware eviction: learn how soon each class of request is reused, and evict the least likely to be soon.

Source: Alibaba's study of its KV-cache traces, ATC 2025 (arXiv 2506.02634), from a second-hand description.

Requests are classed by their type and turn. Each class's time to reuse is fitted with an exponential distribution F.
The leaf with the lowest F(age + life) - F(age) is evicted, and the deeper one on a tie. `life` is in seconds, and 0
stands for the mean time to reuse over all classes. The fit is made online from completed gaps, and starts at that mean.

In a prefix tree, a leaf has the class of the last request that used it. The score falls with age, so only the oldest
leaf of each class is considered.
"""

import math

import numpy as np

from kvsim import Leaf, Policy, Request

# Later types and turns are classed with the last of these.
NUM_KINDS = 4
NUM_TURNS = 6
PRIOR_GAP_SECONDS = 60.0


def class_of(request: Request) -> int:
    """Return the number of the request's class, which is also the queue of its leaves."""
    return min(request.kind, NUM_KINDS - 1) * NUM_TURNS + min(request.turn, NUM_TURNS - 1)


class WorkloadAware(Policy):
    compile_above = 20_000

    def __init__(self, life: float = 0.0) -> None:
        self.life = float(life)
        self.num_classes = 0  # one more than the highest class seen so far
        # The number of completed gaps and their total length, by class and then over all classes.
        self.num_gaps = np.zeros(NUM_KINDS * NUM_TURNS)
        self.gap_seconds = np.zeros(NUM_KINDS * NUM_TURNS)
        self.total_gaps = 1.0
        self.total_gap_seconds = PRIOR_GAP_SECONDS

    def on_arrival(self, request: Request) -> None:
        self.num_classes = max(self.num_classes, class_of(request) + 1)
        if request.turn > 0 and request.previous.finished:
            gap = request.arrival - request.previous.end
            previous_class = class_of(request.previous)
            self.num_gaps[previous_class] += 1
            self.gap_seconds[previous_class] += gap
            self.total_gaps += 1
            self.total_gap_seconds += gap

    def queue(self, leaf: Leaf) -> int:
        return class_of(leaf.last)

    def choose(self) -> Leaf:
        overall_mean_gap = self.total_gap_seconds / self.total_gaps
        life = self.life or overall_mean_gap
        best_queue = 0
        best_depth = 0
        lowest_score = math.inf
        for queue in range(self.num_classes):
            if self.cache.count(queue):
                leaf = self.cache.first(queue)
                mean_gap = (self.gap_seconds[queue] + overall_mean_gap) / (self.num_gaps[queue] + 1)
                # This is the logarithm of the score, since the score itself would round to 0 for every old leaf.
                score = math.log(-math.expm1(-life / mean_gap)) - leaf.idle / mean_gap
                if score < lowest_score or (score == lowest_score and leaf.depth > best_depth):
                    best_queue = queue
                    best_depth = leaf.depth
                    lowest_score = score
        return self.cache.first(best_queue)
