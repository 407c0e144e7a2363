"""Cache sizes: as users write them, and as kvsim picks them when they do not."""

import math
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvsim.analysis.stack import LruCurve
from kvsim.engine.plan import UNLIMITED, Schedule
from kvsim.errors import KvsimError

# The share of the reusable blocks that the cache misses under LRU at each level of pressure.
PRESSURES = {"heavy": 0.5, "medium": 0.2, "light": 0.05}


def parse_capacities(capacities: Any, block_size: int) -> list[int]:
    if isinstance(capacities, str):
        capacities = [part for part in capacities.split(",") if part.strip()]
    each = capacities if isinstance(capacities, Iterable) else [capacities]
    blocks = list(dict.fromkeys(parse_capacity(capacity, block_size) for capacity in each))
    if not blocks:
        raise KvsimError("no capacity was given")
    return blocks


def parse_capacity(capacity: Any, block_size: int) -> int:
    text = str(capacity).strip().lower()
    if text in ("inf", "none", "unlimited"):
        return UNLIMITED
    if not re.fullmatch(r"\d[\d_]*(\.0*)?", text) or not int(float(text)):
        raise KvsimError(f"a capacity is a whole number of blocks above 0, or inf, not {capacity!r}")
    return min(int(float(text)), UNLIMITED)


def blocks_or_none(capacity: int) -> int | None:
    return None if capacity >= UNLIMITED else capacity


def rounded_up(blocks: float) -> int:
    """To two significant figures."""
    step = 10 ** max(math.floor(math.log10(max(blocks, 1))) - 1, 0)
    return max(math.ceil(blocks / step) * step, 1)


def pressure_capacities(schedule: Schedule) -> dict[str, int]:
    """Sizes at which LRU misses set shares of what it could hit, kept clear of heavy overflow."""
    curve = LruCurve.of(schedule)
    floor = float(np.quantile(schedule.pinned_blocks(), 0.99))
    sizes: dict[str, int] = {}
    for pressure, missed in PRESSURES.items():
        sizes[pressure] = rounded_up(max(curve.size_for((1 - missed) * curve.reusable_blocks), floor))
        floor = 1.25 * sizes[pressure]
    return sizes
