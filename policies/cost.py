"""Evict the leaf with the lowest chance of being reused times the cost of computing it again.

Source: "LRU is harder to beat than the KV-cache papers suggest". This is the second of that study's three policies,
and `hazard.py`, which supplies the chance of reuse, is the first.

A leaf's cost is that of a token in its deepest block: 1 + position / L, where L is the context length at which
attention costs as much as the rest of the model. To avoid a scan, leaves are queued by band of cost, each band 26%
wide, and only the oldest leaf of each queue is considered.
"""

import math

from kvsim import Leaf
from kvsim.policies.hazard import STAGES, Hazard, stage_of

BANDS = 9
BANDS_PER_DOUBLING = 3


class Cost(Hazard):
    def __init__(self) -> None:
        super().__init__()
        self.num_queues = STAGES * BANDS

    def worth(self, leaf: Leaf) -> float:
        """Return the expected cost of evicting one of the leaf's blocks."""
        return self.chance_of_return(leaf) * leaf.cost

    def queue(self, leaf: Leaf) -> int:
        band = min(int(BANDS_PER_DOUBLING * math.log(leaf.cost) / math.log(2)), BANDS - 1)
        return band * STAGES + stage_of(leaf.turn)
