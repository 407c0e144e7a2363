"""The cache sizes that kvsim picks when the user names none."""

import numpy as np

from kvsim.analysis.stack import lru_curve
from kvsim.replay.plan import Schedule
from kvsim.sizes import rounded_up

# The share of the reusable blocks that the cache misses under LRU at each level of pressure.
PRESSURES = {"heavy": 0.5, "medium": 0.2, "light": 0.05}


def pressure_capacities(schedule: Schedule) -> dict[str, int]:
    """Sizes at which LRU misses set shares of what it could hit, kept clear of heavy overflow."""
    curve = lru_curve(schedule)
    floor = float(np.quantile(schedule.pinned_blocks(), 0.99))
    sizes: dict[str, int] = {}
    for pressure, missed in PRESSURES.items():
        sizes[pressure] = rounded_up(max(curve.size_for((1 - missed) * curve.reusable_blocks), floor))
        floor = 1.25 * sizes[pressure]
    return sizes
