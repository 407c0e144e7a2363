"""Decides what limits a cache (its capacity, its TTL or broken prefixes) from what lifting each would save."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise

from kvsim.analysis.curve import spread_of_sizes
from kvsim.analysis.stack import lru_curve
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import Ttl
from kvsim.sizes import UNLIMITED, rounded_up

# A cache is overloaded if this share of all blocks does not fit beside the requests in flight.
OVERLOADED_SHARE = 0.05
# A limit is part of the verdict if lifting it saves this share of the computed tokens...
LIMITING_SHARE = 0.10
# ...and at least this share of what lifting the worst limit saves.
SHARE_OF_LARGEST = 0.5
# Ranges of sizes are found on a grid of this many sizes, and each boundary is then bisected this many times.
_SIZES_TRIED = 12
_REFINEMENTS = 3


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What limits a cache of one size and TTL."""

    regime: str
    """The name of its one limit, or else "mixed", "overloaded" or "unconstrained"."""
    parts: list[str]
    """The limits that matter, the worst first."""
    shares: dict[str, float]
    """For each limit, the share of the computed tokens that lifting it would save."""
    overflow_share: float

    def __str__(self) -> str:
        return f"mixed ({' and '.join(self.parts)})" if self.regime == "mixed" else self.regime


@dataclass(frozen=True, kw_only=True)
class RegimeRange:
    """A range of cache sizes that all get the same verdict."""

    from_blocks: int
    to_blocks: int | None
    """Where the next range starts, or None for the last."""
    regime: str
    parts: list[str]


def limits_hide_each_other(replays: Counterfactuals, capacity: int, ttl: Ttl) -> bool:
    """Return whether lifting the capacity or the TTL alone saves much less than lifting both.

    That happens when blocks are evicted at about the age at which they would have expired.
    """
    computed = replays.computed_tokens(capacity, ttl)
    with_one_lifted = min(replays.computed_tokens(UNLIMITED, ttl), replays.computed_tokens(capacity, math.inf))
    with_both_lifted = replays.computed_tokens(UNLIMITED, math.inf)
    return computed - with_one_lifted < SHARE_OF_LARGEST * (computed - with_both_lifted)


def judge(replays: Counterfactuals, capacity: int, ttl: Ttl) -> Verdict:
    """Return what limits a cache with this capacity and TTL."""
    scenario = replays.scenario
    computed = replays.computed_tokens(capacity, ttl)

    def saved_share(computed_after_change: int) -> float:
        return (computed - computed_after_change) / max(computed, 1)

    shares = {
        "capacity-bound": saved_share(replays.computed_tokens(UNLIMITED, ttl)),
        "ttl-bound": saved_share(replays.computed_tokens(capacity, math.inf)),
        "prefix-bound": saved_share(replays.with_stable_prefixes.computed_tokens(capacity, ttl)),
    }
    overflow_share = scenario.overflow_blocks(capacity) / max(scenario.blocks, 1)
    if overflow_share >= OVERLOADED_SHARE:
        return Verdict(regime="overloaded", parts=["overloaded"], shares=shares, overflow_share=overflow_share)

    min_share = max(LIMITING_SHARE, SHARE_OF_LARGEST * max(shares.values()))
    limits = {name for name, share in shares.items() if share >= min_share}
    saved_by_both = saved_share(replays.computed_tokens(UNLIMITED, math.inf))
    both_matter = saved_by_both >= max(LIMITING_SHARE, SHARE_OF_LARGEST * shares["prefix-bound"])
    if both_matter and limits_hide_each_other(replays, capacity, ttl):
        limits |= {"capacity-bound", "ttl-bound"}

    parts = sorted(limits, key=lambda name: (-shares[name], name))
    if not parts:
        regime = "unconstrained"
    elif len(parts) == 1:
        regime = parts[0]
    else:
        regime = "mixed"
    return Verdict(regime=regime, parts=parts, shares=shares, overflow_share=overflow_share)


def regime_ranges(replays: Counterfactuals, ttl: Ttl) -> list[RegimeRange]:
    """Divide all cache sizes into ranges by their verdict. The boundaries are found to within about 10%."""
    schedule = replays.scenario.schedule
    sizes = spread_of_sizes(lru_curve(schedule), _SIZES_TRIED)
    sizes.append(max(schedule.distinct_blocks, *sizes))
    verdicts = {size: judge(replays, size, ttl) for size in sizes}

    def limits_at(size: int) -> set[str]:
        return set(verdicts[size].parts)

    for _ in range(_REFINEMENTS):
        for low, high in pairwise(sorted(verdicts)):
            middle = rounded_up(math.sqrt(low * high))
            if limits_at(low) != limits_at(high) and middle < high:
                verdicts[middle] = judge(replays, middle, ttl)

    first_sizes = [next(group) for _, group in groupby(sorted(verdicts), key=limits_at)]
    boundaries = first_sizes[1:]
    return [
        RegimeRange(from_blocks=start, to_blocks=stop, regime=verdicts[size].regime, parts=verdicts[size].parts)
        for size, start, stop in zip(first_sizes, [0, *boundaries], [*boundaries, None], strict=True)
    ]
