"""Policies side by side, checked against Belady, wherever that is a bound, before anything is reported."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvsim.analysis.capacity import pressure_capacities
from kvsim.errors import BeladyViolation
from kvsim.parallel import parallel_map
from kvsim.plain import INLINE
from kvsim.policy.loader import PolicyFactory, builtin, find_policies
from kvsim.provenance import Provenance
from kvsim.replay.measures import Measures, ReplayMeasures, ReplayScenario, measured_replay
from kvsim.replay.plan import Schedule
from kvsim.replay.prepare import prepare
from kvsim.settings import Sizes, WorkOptions, flags_for
from kvsim.sizes import UNLIMITED, blocks_or_inf, blocks_or_none
from kvsim.stats import ratio, total

# Below this many replayed requests, starting worker processes takes longer than the work.
_WORTH_FORKING = 100_000


def check_belady(hit_blocks: Mapping[str, int], belady_hit_blocks: int, capacity: int) -> None:
    for policy, hits in hit_blocks.items():
        if hits > belady_hit_blocks:
            raise BeladyViolation(
                f"{policy} hit {hits:,} blocks at a capacity of {capacity:,}, and Belady only "
                f"{belady_hit_blocks:,}. That is impossible, so the replay is broken and nothing is reported"
            )


@dataclass(frozen=True)
class Lineup:
    """The policies of one job, ready to run. LRU and Belady are always in it, as yardsticks.

    With `isolated`, no policy can carry anything from one replay to another, even outside its instance.
    """

    entrants: list[PolicyFactory]
    lru: PolicyFactory
    belady: PolicyFactory
    isolated: bool = False

    @classmethod
    def of(cls, policies: object, schedule: Schedule, replays: int, compile: bool | None = None) -> "Lineup":
        """`replays` is how often each policy will replay a trace of this size."""
        entrants, requests = find_policies(policies), replays * len(schedule.trace)
        ready = [prepare(factory, schedule, requests, compile) for factory in entrants]

        def yardstick(name: str) -> PolicyFactory:
            factory = builtin(name)
            same = (entrant for entrant in ready if entrant.source == factory.source and not entrant.settings)
            return next(same, None) or prepare(factory, schedule, requests, None if compile else compile)

        return cls(ready, yardstick("lru"), yardstick("belady"))

    @classmethod
    def of_builtins(cls, specs: Sequence[str], schedule: Schedule, replays: int) -> "Lineup":
        return cls.of([builtin(spec) for spec in specs], schedule, replays)

    @property
    def everyone(self) -> list[PolicyFactory]:
        return list(dict.fromkeys([*self.entrants, self.lru, self.belady]))


@dataclass(frozen=True)
class PolicyRow:
    """One policy's figures at one capacity, beside those of LRU and Belady."""

    policy: str
    capacity_blocks: int | None
    measures: ReplayMeasures = field(metadata=INLINE)
    recompute_cost_vs_lru: float | None
    gap_closed: float | None

    @classmethod
    def of(cls, policy: str, capacity: int, own: ReplayMeasures, lru: Measures, belady: Measures) -> "PolicyRow":
        gap_closed = ratio(own.hit_blocks - lru.hit_blocks, belady.hit_blocks - lru.hit_blocks)
        return cls(policy, blocks_or_none(capacity), own, ratio(own.recompute_cost, lru.recompute_cost), gap_closed)


@dataclass(frozen=True)
class PolicyResult:
    """A row, and the replay behind it. `hit_blocks` is by request."""

    factory: PolicyFactory
    capacity: int
    hit_blocks: np.ndarray
    row: PolicyRow


def compare(
    scenario: ReplayScenario, lineup: Lineup, capacities: Sequence[int], seed: int = 0, jobs: int | None = 1
) -> list[PolicyResult]:
    """A result for each of `lineup.everyone` at each capacity."""
    tasks = [(factory, capacity) for capacity in capacities for factory in lineup.everyone]

    def play(task: tuple[PolicyFactory, int]) -> tuple[np.ndarray, ReplayMeasures]:
        factory, capacity = task
        if not lineup.isolated:
            return measured_replay(scenario, factory, capacity, seed)
        # Importing multiprocessing takes longer than many a replay.
        from kvsim.policy.isolation import run_isolated

        # The plan is kept for the other policies only if it is made before the fork.
        scenario.schedule.plan(capacity)
        return run_isolated([factory], lambda: measured_replay(scenario, factory, capacity, seed))

    if jobs is None and len(tasks) * len(scenario.schedule.trace) < _WORTH_FORKING:
        jobs = 1
    replays = parallel_map(play, tasks, jobs, "replaying")
    played, results = dict(zip(tasks, replays, strict=True)), []
    for capacity in capacities:
        # Over the whole trace: Belady bounds the total, and not the part after a warm-up.
        totals = {factory: total(played[factory, capacity][0]) for factory in lineup.everyone}
        if scenario.schedule.rules.belady_is_a_bound:
            check_belady({factory.name: hits for factory, hits in totals.items()}, totals[lineup.belady], capacity)
        lru, belady = played[lineup.lru, capacity][1], played[lineup.belady, capacity][1]
        for factory in lineup.everyone:
            hit_blocks, measures = played[factory, capacity]
            row = PolicyRow.of(factory.name, capacity, measures, lru, belady)
            results.append(PolicyResult(factory, capacity, hit_blocks, row))
    return results


def entrants_rows(
    scenario: ReplayScenario, lineup: Lineup, capacities: Sequence[int], seed: int = 0, jobs: int | None = 1
) -> list[PolicyRow]:
    return [each.row for each in compare(scenario, lineup, capacities, seed, jobs) if each.factory in lineup.entrants]


def overflow_warnings(rows: Iterable[PolicyRow]) -> list[str]:
    overflowed = (row for row in rows if row.measures.overflow_blocks)
    return overflow_warning(
        {row.capacity_blocks: row.measures.overflow_blocks / row.measures.blocks for row in overflowed}
    )


def overflow_warning(share_by_size: Mapping[int | None, float]) -> list[str]:
    listed = ", ".join(
        f"{share:.2%} at {size:,}" if share >= 1e-4 else f"a few at {size:,}"
        for size, share in share_by_size.items()
        if share
    )
    advice = "They are computed and not cached; a real engine would queue those requests."
    return [f"Overflow: some blocks did not fit beside the requests in flight ({listed}). {advice}"] if listed else []


@dataclass(frozen=True)
class ComparisonMeta:
    provenance: Provenance = field(metadata=INLINE)
    policies: list[str]
    capacities: list[int | None]


@dataclass(frozen=True)
class Comparison:
    meta: ComparisonMeta
    results: list[PolicyResult]

    @property
    def rows(self) -> list[PolicyRow]:
        return [each.row for each in self.results]


def run_comparison(
    scenario: ReplayScenario, policies: object, capacities: Sizes | None, work: WorkOptions
) -> Comparison:
    schedule = scenario.schedule
    if capacities is None:
        sizes = [*pressure_capacities(schedule).values(), UNLIMITED]
    else:
        sizes = scenario.capacities(capacities)
    lineup = Lineup.of(policies, schedule, len(sizes), work.compile)
    results = [
        each for each in compare(scenario, lineup, sizes, work.seed, work.jobs) if each.factory in lineup.entrants
    ]
    names = [factory.name for factory in lineup.entrants]
    flags = flags_for(policy=names, capacity=None if capacities is None else list(map(blocks_or_inf, sizes)))
    summary = scenario.provenance(work.seed, overflow_warnings(each.row for each in results), flags)
    return Comparison(ComparisonMeta(summary, names, [blocks_or_none(size) for size in sizes]), results)
