"""Describes a replay over time: how long blocks were idle before their eviction, and how full the cache was."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim.cache._cache import Departure
from kvsim.replay.replay import Replay
from kvsim.replay.schedule import Schedule
from kvsim.trace.trace import SECOND

# The ages, in seconds, at which the two distributions are plotted.
AGES = np.geomspace(0.1, 2e5, 64)
_NUM_OCCUPANCY_PERIODS = 300


@dataclass(frozen=True, kw_only=True)
class Percentiles:
    p10: float
    p50: float
    p90: float


@dataclass(frozen=True, kw_only=True)
class AgeSummary:
    """How long blocks had been idle when they were evicted, beside how long agents pause between requests."""

    eviction_age_seconds: Percentiles | None
    idle_gap_seconds: Percentiles | None
    share_of_gaps_over_eviction_age: float | None
    """The share of the pauses that last longer than the median eviction age."""
    first_eviction_request: int | None


@dataclass(frozen=True, kw_only=True)
class AgeShares:
    """The shares of the evicted blocks, and of the agents' pauses, that were idle for at most `seconds`."""

    seconds: float
    evicted_blocks_share: float | None
    gaps_share: float | None


@dataclass(frozen=True, kw_only=True)
class Occupancy:
    """The most blocks that were cached, and pinned, in the period that starts at `seconds`."""

    seconds: float
    cached_blocks: int
    pinned_blocks: int


def _running_total(values: np.ndarray) -> np.ndarray:
    """Return an array whose entry n is the sum of the first n values."""
    return np.concatenate([[0], np.cumsum(values)])


def _distribution(seconds: np.ndarray, weights: np.ndarray) -> tuple[Percentiles | None, Sequence[float | None]]:
    """Return the weighted percentiles of these durations, and the share that is at most each of `AGES`."""
    if not weights.sum():
        return None, [None] * len(AGES)
    order = np.argsort(seconds)
    sorted_seconds = seconds[order]
    shares = _running_total(weights[order]) / weights.sum()
    p10, p50, p90 = sorted_seconds[np.searchsorted(shares[1:], [0.1, 0.5, 0.9])].tolist()
    shares_at_ages = shares[np.searchsorted(sorted_seconds, AGES, side="right")]
    return Percentiles(p10=p10, p50=p50, p90=p90), shares_at_ages.tolist()


def ages(schedule: Schedule, actual: Replay) -> tuple[AgeSummary, list[AgeShares]]:
    """Compare how long evicted blocks had been idle with how long agents pause. The replay must have kept records."""
    evictions = actual.departures[actual.departures["departure"] == Departure.EVICTED]
    idle_seconds = (evictions["time"] - schedule.end[evictions["last_user"]]) / SECOND
    eviction_age, evicted_shares = _distribution(idle_seconds, weights=evictions["stop"] - evictions["start"])

    gaps = schedule.trace.idle_gaps[~np.isnan(schedule.trace.idle_gaps)]
    idle_gap, gap_shares = _distribution(gaps, weights=np.ones(len(gaps)))

    summary = AgeSummary(
        eviction_age_seconds=eviction_age,
        idle_gap_seconds=idle_gap,
        share_of_gaps_over_eviction_age=float(np.mean(gaps > eviction_age.p50)) if eviction_age and idle_gap else None,
        first_eviction_request=int(evictions["request"][0]) if len(evictions) else None,
    )
    shares = [
        AgeShares(seconds=seconds, evicted_blocks_share=evicted_share, gaps_share=gap_share)
        for seconds, evicted_share, gap_share in zip(AGES.tolist(), evicted_shares, gap_shares, strict=True)
    ]
    return summary, shares


def occupancy(schedule: Schedule, capacity: int, actual: Replay) -> list[Occupancy]:
    """Return the peak occupancy in equal periods of time. The replay must have kept records.

    The periods end once 99% of the requests have arrived, since a few sessions can idle for days.
    """
    arrival = schedule.trace.arrival
    departures = actual.departures[actual.departures["departure"] != Departure.TRACE_ENDED]
    departed_blocks = departures["stop"] - departures["start"]

    # What the cache holds just after each arrival is all that has been added, less all that has departed.
    new_blocks = schedule.script(capacity).kept.length - actual.matched_blocks
    added = np.cumsum(new_blocks, dtype=np.int64) + actual.checkpoint_slots
    departed = np.cumsum(np.bincount(departures["request"], departed_blocks, len(arrival) + 1)[:-1])
    cached_after_arrival = (added - departed).astype(np.int64)

    # A period with no arrival shows what was cached at its start, after the blocks that had expired by then.
    starts = np.linspace(arrival[0], np.quantile(arrival, 0.99, method="higher"), _NUM_OCCUPANCY_PERIODS + 1)
    by_time = np.argsort(departures["time"], kind="stable")
    departed_by_start = _running_total(departed_blocks[by_time])[np.searchsorted(departures["time"][by_time], starts)]
    added_by_start = np.concatenate([[0], added])[np.searchsorted(arrival, starts)]
    peak_cached = added_by_start - departed_by_start
    peak_pinned = np.zeros_like(peak_cached)

    is_shown = arrival <= starts[-1]
    period_of_arrival = np.searchsorted(starts, arrival[is_shown], side="right") - 1
    np.maximum.at(peak_cached, period_of_arrival, cached_after_arrival[is_shown])
    np.maximum.at(peak_pinned, period_of_arrival, schedule.pinned_blocks(capacity)[is_shown].astype(np.int64))
    return [
        Occupancy(seconds=start / SECOND, cached_blocks=cached, pinned_blocks=pinned)
        for start, cached, pinned in zip(starts.tolist(), peak_cached.tolist(), peak_pinned.tolist(), strict=True)
    ]
