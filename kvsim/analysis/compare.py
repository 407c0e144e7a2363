"""Replays several eviction policies on one trace, and compares each with LRU and Belady.

Belady's policy is optimal, so a policy that beats it reveals a bug in the replay. That is checked before anything is
reported, except for hybrid models, where Belady is not optimal.
"""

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
from kvsim.replay.prepare import prepare
from kvsim.replay.schedule import Schedule
from kvsim.settings import Sizes, WorkOptions, flags_for
from kvsim.sizes import UNLIMITED, blocks_or_inf, blocks_or_none
from kvsim.stats import ratio, total

# Below this many replayed requests, starting worker processes takes longer than the work.
_MIN_REQUESTS_TO_FORK = 100_000
# A smaller share would be printed as 0.00%.
_MIN_PRINTED_SHARE = 1e-4


def check_belady(hit_blocks: Mapping[str, int], belady_hit_blocks: int, capacity: int) -> None:
    """Raise BeladyViolation if any policy hit more blocks than Belady. `hit_blocks` is keyed by policy name."""
    for policy, hits in hit_blocks.items():
        if hits > belady_hit_blocks:
            raise BeladyViolation(
                f"{policy} hit {hits:,} blocks at a capacity of {capacity:,}, and Belady only "
                f"{belady_hit_blocks:,}. That is impossible, so the replay is broken and nothing is reported"
            )


@dataclass(frozen=True, kw_only=True)
class Lineup:
    """The policies to compare, compiled where that pays, together with the two references: LRU and Belady."""

    entrants: list[PolicyFactory]
    """The policies that the caller asked for."""
    lru: PolicyFactory
    belady: PolicyFactory
    isolated: bool = False
    """Give each replay a process of its own, so that a policy cannot carry anything over, even in a global."""

    @classmethod
    def of(cls, policies: object, schedule: Schedule, replays: int, compile: bool | None = None) -> "Lineup":
        """Load the policies and prepare them for replays.

        `replays` is how many times each policy will replay the trace. Where `compile` is None, that decides whether
        compiling a policy saves time.
        """
        num_requests = replays * len(schedule.trace)
        entrants = [prepare(factory, schedule, num_requests, compile) for factory in find_policies(policies)]

        def reference(name: str) -> PolicyFactory:
            factory = builtin(name)
            for entrant in entrants:
                if entrant.source == factory.source and not entrant.settings:
                    return entrant
            # `--compile` forces only the user's policies to be compiled.
            return prepare(factory, schedule, num_requests, False if compile is False else None)

        return cls(entrants=entrants, lru=reference("lru"), belady=reference("belady"))

    @classmethod
    def of_builtins(cls, specs: Sequence[str], schedule: Schedule, replays: int) -> "Lineup":
        """Prepare built-in policies. Unlike `of`, this never takes a name for the path of a user's file."""
        return cls.of([builtin(spec) for spec in specs], schedule, replays)

    @property
    def all_policies(self) -> list[PolicyFactory]:
        """The requested policies and then the references, each once."""
        return list(dict.fromkeys([*self.entrants, self.lru, self.belady]))


@dataclass(frozen=True, kw_only=True)
class PolicyRow:
    """One policy's measures at one capacity, and how they compare with LRU's and Belady's."""

    policy: str
    capacity_blocks: int | None
    """None for an unlimited cache."""
    measures: ReplayMeasures = field(metadata=INLINE)
    recompute_cost_vs_lru: float | None
    gap_closed: float | None
    """Where the policy's hits lie between LRU's (0) and Belady's (1). None if those two are equal."""

    @classmethod
    def of(cls, policy: str, capacity: int, measures: ReplayMeasures, lru: Measures, belady: Measures) -> "PolicyRow":
        return cls(
            policy=policy,
            capacity_blocks=blocks_or_none(capacity),
            measures=measures,
            recompute_cost_vs_lru=ratio(measures.recompute_cost, lru.recompute_cost),
            gap_closed=ratio(measures.hit_blocks - lru.hit_blocks, belady.hit_blocks - lru.hit_blocks),
        )


@dataclass(frozen=True, kw_only=True)
class PolicyResult:
    """The outcome of replaying one policy at one capacity."""

    factory: PolicyFactory
    capacity: int
    hit_blocks: np.ndarray
    """The number of blocks that each request hit, including the requests of the warm-up."""
    row: PolicyRow


def compare(
    scenario: ReplayScenario, lineup: Lineup, capacities: Sequence[int], seed: int = 0, jobs: int | None = 1
) -> list[PolicyResult]:
    """Replay every policy at every capacity. Return the results by capacity, and then in `lineup.all_policies`'s order."""
    tasks = [(factory, capacity) for capacity in capacities for factory in lineup.all_policies]

    def replay_task(task: tuple[PolicyFactory, int]) -> tuple[np.ndarray, ReplayMeasures]:
        factory, capacity = task
        if not lineup.isolated:
            return measured_replay(scenario, factory, capacity, seed)
        # Importing multiprocessing takes longer than a small replay.
        from kvsim.policy.isolation import run_isolated

        # What is precomputed before the fork is cached for the other policies. The child's cache would be lost.
        scenario.schedule.script(capacity)
        return run_isolated([factory], lambda: measured_replay(scenario, factory, capacity, seed))

    if jobs is None and len(tasks) * len(scenario.schedule.trace) < _MIN_REQUESTS_TO_FORK:
        jobs = 1
    outcomes = dict(zip(tasks, parallel_map(replay_task, tasks, jobs, "replaying"), strict=True))

    results = []
    for capacity in capacities:
        hit_blocks = {}
        measures = {}
        for factory in lineup.all_policies:
            hit_blocks[factory], measures[factory] = outcomes[factory, capacity]
        if scenario.schedule.rules.belady_is_a_bound:
            # The warm-up is included, since Belady is optimal only over the whole trace.
            totals = {factory.name: total(hits) for factory, hits in hit_blocks.items()}
            check_belady(totals, total(hit_blocks[lineup.belady]), capacity)
        for factory in lineup.all_policies:
            row = PolicyRow.of(factory.name, capacity, measures[factory], measures[lineup.lru], measures[lineup.belady])
            results.append(PolicyResult(factory=factory, capacity=capacity, hit_blocks=hit_blocks[factory], row=row))
    return results


def requested_rows(
    scenario: ReplayScenario, lineup: Lineup, capacities: Sequence[int], seed: int = 0, jobs: int | None = 1
) -> list[PolicyRow]:
    """Compare the policies, and return the rows of only those that the caller asked for."""
    results = compare(scenario, lineup, capacities, seed, jobs)
    return [result.row for result in results if result.factory in lineup.entrants]


def overflow_warnings(rows: Iterable[PolicyRow]) -> list[str]:
    """Return one warning that lists the capacities at which these rows overflowed, or an empty list if none did."""
    share_by_size = {
        row.capacity_blocks: row.measures.overflow_blocks / row.measures.blocks
        for row in rows
        if row.measures.overflow_blocks
    }
    return overflow_warning(share_by_size)


def overflow_warning(share_by_size: Mapping[int | None, float]) -> list[str]:
    """Return one warning that gives the share of blocks which overflowed at each capacity, or an empty list."""
    overflows = []
    for size, share in share_by_size.items():
        if share >= _MIN_PRINTED_SHARE:
            overflows.append(f"{share:.2%} at {size:,}")
        elif share:
            overflows.append(f"a few at {size:,}")
    if not overflows:
        return []
    return [
        f"Overflow: some blocks did not fit beside the requests in flight ({', '.join(overflows)}). "
        "They are computed and not cached; a real engine would queue those requests."
    ]


@dataclass(frozen=True, kw_only=True)
class ComparisonMeta:
    """What a comparison was given, so that it can be repeated."""

    provenance: Provenance = field(metadata=INLINE)
    policies: list[str]
    capacities: list[int | None]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """The result of `kvsim run`: each requested policy at each capacity."""

    meta: ComparisonMeta
    results: list[PolicyResult]

    @property
    def rows(self) -> list[PolicyRow]:
        return [result.row for result in self.results]


def run_comparison(
    scenario: ReplayScenario, policies: object, capacities: Sizes | None, work: WorkOptions
) -> Comparison:
    """Do the work of `kvsim run`. With no `capacities`, use the three levels of pressure and an unlimited cache."""
    schedule = scenario.schedule
    if capacities is None:
        sizes = [*pressure_capacities(schedule).values(), UNLIMITED]
        capacity_flag = None
    else:
        sizes = scenario.capacities(capacities)
        capacity_flag = [blocks_or_inf(size) for size in sizes]

    lineup = Lineup.of(policies, schedule, len(sizes), work.compile)
    all_results = compare(scenario, lineup, sizes, work.seed, work.jobs)
    results = [result for result in all_results if result.factory in lineup.entrants]

    names = [factory.name for factory in lineup.entrants]
    warnings = overflow_warnings(result.row for result in results)
    meta = ComparisonMeta(
        provenance=scenario.provenance(work.seed, warnings, flags_for(policy=names, capacity=capacity_flag)),
        policies=names,
        capacities=[blocks_or_none(size) for size in sizes],
    )
    return Comparison(meta=meta, results=results)
