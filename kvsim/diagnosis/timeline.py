"""When blocks left the cache, and how full it was."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim.cache._cache import Departure
from kvsim.replay.plan import Schedule
from kvsim.replay.replay import Replay
from kvsim.trace.trace import SECOND

AGES = np.geomspace(0.1, 2e5, 64)
_MOMENTS = 300


@dataclass(frozen=True)
class Percentiles:
    p10: float
    p50: float
    p90: float


@dataclass(frozen=True)
class AgeSummary:
    eviction_age_seconds: Percentiles | None
    idle_gap_seconds: Percentiles | None
    share_of_gaps_over_eviction_age: float | None
    first_eviction_request: int | None


@dataclass(frozen=True)
class AgeShares:
    """How much is no older than `seconds`."""

    seconds: float
    evicted_blocks_share: float | None
    gaps_share: float | None


@dataclass(frozen=True)
class Occupancy:
    seconds: float
    cached_blocks: int
    pinned_blocks: int


def _distribution(seconds: np.ndarray, weights: np.ndarray) -> tuple[Percentiles | None, Sequence[float | None]]:
    """Percentiles, and the share at or under each of AGES."""
    if not weights.sum():
        return None, [None] * len(AGES)
    order = np.argsort(seconds)
    seconds, shares = seconds[order], np.cumsum(weights[order]) / weights.sum()
    percentiles = Percentiles(*seconds[np.searchsorted(shares, [0.1, 0.5, 0.9])].tolist())
    return percentiles, np.concatenate([[0], shares])[np.searchsorted(seconds, AGES, side="right")].tolist()


def ages(schedule: Schedule, actual: Replay) -> tuple[AgeSummary, list[AgeShares]]:
    """The idle age at which blocks were evicted, against the agents' idle gaps."""
    evicted = actual.departures[actual.departures["departure"] == Departure.EVICTED]
    idle = (evicted["time"] - schedule.end[evicted["last_user"]]) / SECOND
    gaps = schedule.trace.idle_gaps[~np.isnan(schedule.trace.idle_gaps)]
    age, age_shares = _distribution(idle, evicted["stop"] - evicted["start"])
    gap, gap_shares = _distribution(gaps, np.ones(len(gaps)))
    longer = float(np.mean(gaps > age.p50)) if age and gap else None
    summary = AgeSummary(age, gap, longer, int(evicted["request"][0]) if len(evicted) else None)
    return summary, list(map(AgeShares, AGES.tolist(), age_shares, gap_shares))


def occupancy(schedule: Schedule, capacity: int, actual: Replay) -> list[Occupancy]:
    """The peaks in equal slices of time, up to the arrival of 99% of requests: a few sessions can idle for days."""
    arrival, gone = schedule.trace.arrival, actual.departures[actual.departures["departure"] != Departure.TRACE_ENDED]
    entered = np.cumsum(schedule.plan(capacity).kept.length - actual.matched_blocks, dtype=np.int64)
    blocks = gone["stop"] - gone["start"]
    cached = entered - np.cumsum(np.bincount(gone["request"], blocks, len(arrival) + 1)[:-1])
    cached += actual.checkpoint_slots

    edges = np.linspace(arrival[0], np.quantile(arrival, 0.99, method="higher"), _MOMENTS + 1)
    by_time = np.argsort(gone["time"], kind="stable")
    left = np.concatenate([[0], np.cumsum(blocks[by_time])])[np.searchsorted(gone["time"][by_time], edges)]
    most_cached = np.concatenate([[0], entered + actual.checkpoint_slots])[np.searchsorted(arrival, edges)] - left
    most_pinned = np.zeros_like(most_cached)
    shown = arrival <= edges[-1]
    slices = np.searchsorted(edges, arrival[shown], side="right") - 1
    for peaks, values in ((most_cached, cached), (most_pinned, schedule.pinned_blocks(capacity))):
        np.maximum.at(peaks, slices, values[shown].astype(np.int64))
    return list(map(Occupancy, (edges / SECOND).tolist(), most_cached.tolist(), most_pinned.tolist()))
