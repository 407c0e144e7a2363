"""Hit rate by cache size: LRU, with Belady and the ceiling beside it."""

from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.analysis.compare import Lineup, check_belady
from kvsim.analysis.stack import LruCurve, ReplayedLruCurve, lru_curve
from kvsim.errors import KvsimError
from kvsim.plain import UNLISTED
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.plan import Schedule
from kvsim.replay.replay import replay
from kvsim.settings import ReplayOptions, Sizes, flags_for
from kvsim.sizes import blocks_or_inf, blocks_or_none, rounded_up
from kvsim.stats import ratio, total
from kvsim.trace.trace import Trace


@dataclass(frozen=True)
class CurvePoint:
    capacity_blocks: int | None
    lru_hit_blocks: int
    lru_block_hit_rate: float | None
    belady_block_hit_rate: float | None


@dataclass(frozen=True)
class HitCurve:
    blocks: int
    ceiling_block_hit_rate: float | None
    ceiling_capacity_blocks: int
    target: float | None
    target_capacity_blocks: int | None
    curve: list[CurvePoint]
    lru: LruCurve | None = field(metadata=UNLISTED)
    """None where a size costs a replay."""


def parse_rate(rate: str | float) -> float:
    try:
        value = float(str(rate).removesuffix("%")) / (100 if str(rate).endswith("%") else 1)
    except ValueError:
        value = -1
    if not 0 < value <= 1:
        raise KvsimError(f"--target is a hit rate like 0.9 or 90%, not {rate!r}")
    return value


def spread_of_sizes(curve: LruCurve | ReplayedLruCurve, count: int) -> list[int]:
    """From where LRU starts to hit to where it hits everything, evenly in the logarithm."""
    least = min(curve.size_for(0.02 * curve.reusable_blocks), max(curve.full_size // 8, 1))
    return sorted({rounded_up(size) for size in np.geomspace(least, curve.full_size, count)})


def hit_curve(scenario: ReplayScenario, sizes: list[int] | None = None, target: float | None = None) -> HitCurve:
    """Block hit rates, with no pins whatever the scenario's rules say."""
    schedule = Schedule(scenario.schedule.trace, replace(scenario.schedule.rules, hold="none"))
    curve, blocks = lru_curve(schedule, scenario.skip), scenario.blocks
    whole = lru_curve(schedule) if scenario.skip else curve
    sizes = sizes or spread_of_sizes(curve, 12)
    belady, points = Lineup.of_builtins(["lru"], schedule, len(sizes)).belady, []
    for size in sizes:
        hits = replay(schedule, belady, size).hit_blocks
        if schedule.rules.belady_is_a_bound:
            check_belady({"lru": whole.hit_blocks(size)}, total(hits), size)
        lru, bound = curve.hit_blocks(size), total(hits[scenario.skip :])
        points.append(CurvePoint(blocks_or_none(size), lru, ratio(lru, blocks), ratio(bound, blocks)))
    enough = curve.size_for(target * blocks) if target and 0 < target * blocks <= curve.reusable_blocks else None
    exact = curve if isinstance(curve, LruCurve) else None
    return HitCurve(blocks, ratio(curve.reusable_blocks, blocks), curve.full_size, target, enough, points, exact)


def run_curve(
    trace: Trace, rules: ReplayOptions, sizes: Sizes | None, target: float | str | None, seed: int
) -> tuple[HitCurve, Provenance]:
    rate, scenario = (
        None if target is None else parse_rate(target),
        ReplayScenario.of(trace, replace(rules, hold="none")),
    )
    blocks = None if sizes is None else scenario.capacities(sizes)
    flags = flags_for(capacity=blocks and list(map(blocks_or_inf, blocks)), target=target)
    return hit_curve(scenario, blocks, rate), replace(scenario, options=rules).provenance(seed, flags=flags)
