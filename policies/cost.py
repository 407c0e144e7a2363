"""`hazard`, weighted by what a block costs to recompute. The second of the study's three policies.

Rule: evict the leaf with the lowest P(return) × cost, where cost is that of a token in its deepest block,
1 + position / L. Leaves wait in bands of cost, each 26% wide, and the oldest of each band competes.
"""

import math

from kvsim import Leaf
from kvsim.policies.hazard import STAGES, Hazard, stage_of

BANDS = 9
BANDS_PER_DOUBLING = 3


class Cost(Hazard):
    def __init__(self) -> None:
        super().__init__()
        self.queues = STAGES * BANDS

    def worth(self, leaf: Leaf) -> float:
        return self.chance_of_return(leaf) * leaf.cost

    def queue(self, leaf: Leaf) -> int:
        band = min(int(BANDS_PER_DOUBLING * math.log(leaf.cost) / math.log(2)), BANDS - 1)
        return band * STAGES + stage_of(leaf.turn)
