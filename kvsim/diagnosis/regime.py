"""The verdict, from what counterfactual replays would save."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise

from kvsim.analysis.curve import spread_of_sizes
from kvsim.analysis.stack import lru_curve
from kvsim.diagnosis.counterfactuals import Counterfactuals
from kvsim.diagnosis.lifetimes import Ttl
from kvsim.sizes import UNLIMITED, rounded_up

OVERLOADED_SHARE = 0.05
LIMITING_SHARE = 0.10
SHARE_OF_LARGEST = 0.5
_SIZES_TRIED = 12
_REFINEMENTS = 3


@dataclass(frozen=True)
class Verdict:
    """`shares` has, for each limit, the share of computed tokens that lifting it would save."""

    regime: str
    parts: list[str]
    shares: dict[str, float]
    overflow_share: float

    def __str__(self) -> str:
        return f"mixed ({' and '.join(self.parts)})" if self.regime == "mixed" else self.regime


@dataclass(frozen=True)
class RegimeRange:
    from_blocks: int
    to_blocks: int | None
    regime: str
    parts: list[str]


def hide_each_other(replays: Counterfactuals, capacity: int, ttl: Ttl) -> bool:
    """Whether blocks are evicted at about the age at which they would expire, so that lifting one limit is futile."""
    now = replays.computed(capacity, ttl)
    alone = min(replays.computed(UNLIMITED, ttl), replays.computed(capacity, math.inf))
    return now - alone < SHARE_OF_LARGEST * (now - replays.computed(UNLIMITED, math.inf))


def judge(replays: Counterfactuals, capacity: int, ttl: Ttl) -> Verdict:
    scenario, computed = replays.scenario, replays.computed(capacity, ttl)

    def saved(tokens: int) -> float:
        return (computed - tokens) / max(computed, 1)

    shares = {
        "capacity-bound": saved(replays.computed(UNLIMITED, ttl)),
        "ttl-bound": saved(replays.computed(capacity, math.inf)),
        "prefix-bound": saved(replays.with_stable_prefixes.computed(capacity, ttl)),
    }
    overflow = scenario.overflow_blocks(capacity) / max(scenario.blocks, 1)
    if overflow >= OVERLOADED_SHARE:
        return Verdict("overloaded", ["overloaded"], shares, overflow)
    parts = {
        name for name, share in shares.items() if share >= max(LIMITING_SHARE, SHARE_OF_LARGEST * max(shares.values()))
    }
    both = saved(replays.computed(UNLIMITED, math.inf))
    if both >= max(LIMITING_SHARE, SHARE_OF_LARGEST * shares["prefix-bound"]) and hide_each_other(
        replays, capacity, ttl
    ):
        parts |= {"capacity-bound", "ttl-bound"}
    ordered = sorted(parts, key=lambda name: (-shares[name], name))
    return Verdict("mixed" if len(parts) > 1 else ordered[0] if parts else "unconstrained", ordered, shares, overflow)


def regime_ranges(replays: Counterfactuals, ttl: Ttl) -> list[RegimeRange]:
    """Each range runs up to the next, and the last has no end. Boundaries are found to within about 10%."""
    sizes = spread_of_sizes(lru_curve(replays.scenario.schedule), _SIZES_TRIED)
    verdicts = {
        size: judge(replays, size, ttl) for size in (*sizes, max(replays.scenario.schedule.distinct_blocks, *sizes))
    }
    for _ in range(_REFINEMENTS):
        for low, high in pairwise(sorted(verdicts)):
            middle = rounded_up(math.sqrt(low * high))
            if set(verdicts[low].parts) != set(verdicts[high].parts) and middle < high:
                verdicts[middle] = judge(replays, middle, ttl)
    starts = [next(group) for _, group in groupby(sorted(verdicts), key=lambda size: set(verdicts[size].parts))]
    return [
        RegimeRange(start if index else 0, stop, verdicts[start].regime, verdicts[start].parts)
        for index, (start, stop) in enumerate(zip(starts, [*starts[1:], None], strict=True))
    ]
