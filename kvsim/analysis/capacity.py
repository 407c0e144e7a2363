"""Chooses cache sizes for a trace when the user names none."""

import numpy as np

from kvsim.analysis.stack import lru_curve
from kvsim.replay.schedule import Schedule
from kvsim.sizes import rounded_up

# For each level of pressure, the share of the trace's reusable blocks that LRU misses.
PRESSURES = {"heavy": 0.5, "medium": 0.2, "light": 0.05}
# Each size is at least this many times the one before, so that the three levels differ on any trace.
_MIN_GROWTH = 1.25


def pressure_capacities(schedule: Schedule) -> dict[str, int]:
    """Return a capacity in blocks for each level of pressure, from the smallest to the largest.

    Even the smallest holds the blocks of the requests in flight at 99% of arrivals. Below that, misses would come
    from overflow, which no policy can change.
    """
    curve = lru_curve(schedule)
    min_capacity = float(np.quantile(schedule.pinned_blocks(), 0.99))
    capacities: dict[str, int] = {}
    for pressure, missed_share in PRESSURES.items():
        capacity = curve.size_for((1 - missed_share) * curve.reusable_blocks)
        capacities[pressure] = rounded_up(max(capacity, min_capacity))
        min_capacity = _MIN_GROWTH * capacities[pressure]
    return capacities
