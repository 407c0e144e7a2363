"""Workload-aware eviction.

Source: Alibaba's study of its KV-cache traces, ATC 2025 (arXiv 2506.02634), from a second-hand description.
Rule: fit an exponential reuse time F for each class of request, by type and turn. Evict the lowest
F(age + life) - F(age), deeper first. `life` is in seconds; 0 takes the mean reuse time of all classes.
Leaf-only: a leaf has the class of the last request that used it. The score falls with age, so the oldest leaf
of each class competes. The fit is online, from completed gaps, and starts at the pooled mean.
"""

import math

import numpy as np

from kvsim import Leaf, Policy, Request

KINDS, TURNS = 4, 6


def class_of(request: Request) -> int:
    return min(request.kind, KINDS - 1) * TURNS + min(request.turn, TURNS - 1)


class WorkloadAware(Policy):
    compile_above = 20_000

    def __init__(self, life: float = 0.0) -> None:
        self.life = float(life)
        self.gaps = np.zeros(KINDS * TURNS)
        self.seconds = np.zeros(KINDS * TURNS)
        self.all_gaps, self.all_seconds = 1.0, 60.0
        self.classes = 0

    def on_arrival(self, request: Request) -> None:
        self.classes = max(self.classes, class_of(request) + 1)
        if request.turn > 0 and request.previous.finished:
            gap = request.arrival - request.previous.end
            self.gaps[class_of(request.previous)] += 1
            self.seconds[class_of(request.previous)] += gap
            self.all_gaps += 1
            self.all_seconds += gap

    def queue(self, leaf: Leaf) -> int:
        return class_of(leaf.last)

    def choose(self) -> Leaf:
        pooled = self.all_seconds / self.all_gaps
        best, lowest, deepest = 0, math.inf, 0
        for queue in range(self.classes):
            if self.cache.count(queue):
                leaf, mean = self.cache.first(queue), (self.seconds[queue] + pooled) / (self.gaps[queue] + 1)
                # The logarithm of the score, which would itself round to 0 for every old leaf.
                score = math.log(-math.expm1(-(self.life or pooled) / mean)) - leaf.idle / mean
                if score < lowest or (score == lowest and leaf.depth > deepest):
                    best, lowest, deepest = queue, score, leaf.depth
        return self.cache.first(best)
