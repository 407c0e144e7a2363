"""Block hit rate by cache size, for LRU and for Belady, beside the ceiling that an unlimited cache reaches."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.analysis.compare import PolicySet, check_belady
from kvsim.analysis.stack import LruCurve, ReplayedLruCurve, lru_curve
from kvsim.errors import KvsimError
from kvsim.plain import UNLISTED
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Schedule
from kvsim.settings import ReplayOptions, Sizes, flags_for
from kvsim.sizes import blocks_or_inf, blocks_or_none, rounded_up
from kvsim.stats import ratio, total
from kvsim.trace.trace import Trace

_NUM_DEFAULT_SIZES = 12
# The default sizes start where LRU hits this share of the reusable blocks, and span at least this factor.
_FIRST_HIT_SHARE = 0.02
_MIN_SIZE_RANGE = 8


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The hit rates at one cache size. A rate is None if the trace has no full block."""

    capacity_blocks: int | None
    """None for an unlimited cache."""
    lru_hit_blocks: int
    lru_block_hit_rate: float | None
    belady_block_hit_rate: float | None


@dataclass(frozen=True, kw_only=True)
class HitCurve:
    """What `kvsim curve --json` prints."""

    blocks: int
    ceiling_block_hit_rate: float | None
    """The hit rate of an unlimited cache."""
    ceiling_capacity_blocks: int
    """The size at which LRU reaches that ceiling."""
    target: float | None
    target_capacity_blocks: int | None
    """The size at which LRU reaches the `target` hit rate. None if there is no target, or no size reaches it."""
    curve: list[CurvePoint]
    lru: LruCurve | None = field(metadata=UNLISTED)
    """LRU's hits at every size, for plots. None for a hybrid model, where each size costs a replay."""


def parse_rate(rate: str | float) -> float:
    """Return a hit rate, given as 0.9 or as "90%", as a fraction. Raise KvsimError unless it is in (0, 1]."""
    given = str(rate)
    try:
        value = float(given.removesuffix("%"))
    except ValueError:
        value = math.nan
    if given.endswith("%"):
        value /= 100
    if not 0 < value <= 1:
        raise KvsimError(f"--target is a hit rate like 0.9 or 90%, not {rate!r}")
    return value


def spread_of_sizes(curve: LruCurve | ReplayedLruCurve, count: int) -> list[int]:
    """Return up to `count` round sizes on a logarithmic scale, from where LRU starts to hit to where it hits all."""
    first_hits = curve.size_for(_FIRST_HIT_SHARE * curve.reusable_blocks)
    smallest = min(first_hits, max(curve.full_size // _MIN_SIZE_RANGE, 1))
    return sorted({rounded_up(size) for size in np.geomspace(smallest, curve.full_size, count)})


def hit_curve(scenario: ReplayScenario, sizes: list[int] | None = None, target: float | None = None) -> HitCurve:
    """Return LRU's and Belady's block hit rates at each size. Requests pin no blocks, whatever the scenario says."""
    schedule = Schedule(scenario.schedule.trace, replace(scenario.schedule.rules, hold="none"))
    curve = lru_curve(schedule, scenario.skip)
    curve_with_warmup = lru_curve(schedule) if scenario.skip else curve
    sizes = sizes or spread_of_sizes(curve, _NUM_DEFAULT_SIZES)
    belady_hits = _belady_hits(schedule, sizes)

    points = []
    for size in sizes:
        if schedule.rules.belady_is_a_bound:
            check_belady({"lru": curve_with_warmup.hit_blocks(size)}, total(belady_hits[size]), size)
        lru_hit_blocks = curve.hit_blocks(size)
        points.append(
            CurvePoint(
                capacity_blocks=blocks_or_none(size),
                lru_hit_blocks=lru_hit_blocks,
                lru_block_hit_rate=ratio(lru_hit_blocks, scenario.blocks),
                belady_block_hit_rate=ratio(total(belady_hits[size][scenario.skip :]), scenario.blocks),
            )
        )

    target_capacity = None
    if target and 0 < target * scenario.blocks <= curve.reusable_blocks:
        target_capacity = curve.size_for(target * scenario.blocks)
    return HitCurve(
        blocks=scenario.blocks,
        ceiling_block_hit_rate=ratio(curve.reusable_blocks, scenario.blocks),
        ceiling_capacity_blocks=curve.full_size,
        target=target,
        target_capacity_blocks=target_capacity,
        curve=points,
        lru=curve if isinstance(curve, LruCurve) else None,
    )


def _belady_hits(schedule: Schedule, sizes: list[int]) -> dict[int, np.ndarray]:
    """Return, for each size, the number of blocks that each request hits under Belady's policy.

    Belady evicts what will never be used again before anything else. So once a size has lost nothing that was needed,
    no larger size loses anything either, and those are not replayed.
    """
    belady = PolicySet.of_builtins(["lru"], schedule, len(sizes)).belady
    hits_by_size = {}
    lost_nothing = False
    for size in sorted(sizes):
        if not lost_nothing:
            result = replay(schedule, belady, size)
            kept_every_prefix = np.array_equal(result.matched_blocks, schedule.with_answers.reuse.seen_blocks)
            lost_nothing = kept_every_prefix and np.array_equal(result.hit_blocks, schedule.ceiling_blocks)
        hits_by_size[size] = result.hit_blocks
    return hits_by_size


def run_curve(
    trace: Trace, rules: ReplayOptions, sizes: Sizes | None, target: float | str | None, seed: int
) -> tuple[HitCurve, Provenance]:
    """Do the work of `kvsim curve`, with `sizes` and `target` as the user gave them."""
    target_rate = None if target is None else parse_rate(target)
    scenario = ReplayScenario.of(trace, replace(rules, hold="none"))
    capacities = None if sizes is None else scenario.capacities(sizes)
    flags = flags_for(capacity=capacities and [blocks_or_inf(size) for size in capacities], target=target)
    curve = hit_curve(scenario, capacities, target_rate)
    # The flags that repeat the command must be the user's, without the `--hold none` that was added above.
    return curve, replace(scenario, options=rules).provenance(seed, flags=flags)
