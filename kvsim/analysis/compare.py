"""Replays several eviction policies on one trace, and compares each with LRU and Belady.

Belady's policy is optimal, so a policy that beats it reveals a bug in the replay. That is checked before anything is
reported, except for hybrid models, where Belady is not optimal.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np

from kvsim.analysis.capacity import pressure_capacities
from kvsim.analysis.comparison_seeds import interval_of_mean, mean, mean_measures, with_sessions_reordered
from kvsim.analysis.stored_replays import Outcome, StoredReplays, can_be_stored, code_is_as_imported
from kvsim.errors import BeladyViolation
from kvsim.parallel import parallel_map
from kvsim.plain import INLINE, to_dict
from kvsim.policy.loader import PolicyFactory, builtin, find_policies
from kvsim.provenance import Provenance
from kvsim.replay.measures import Measures, ReplayMeasures, ReplayScenario, measured_replay
from kvsim.replay.prepare import prepare
from kvsim.replay.schedule import Schedule
from kvsim.settings import RowOptions, Sizes, WorkOptions, flags_for
from kvsim.sizes import UNLIMITED, blocks_or_inf, blocks_or_none
from kvsim.stats import ratio, total

# Below this many replayed requests, starting worker processes takes longer than the work.
_MIN_REQUESTS_TO_FORK = 100_000
# A smaller share would be printed as 0.00%.
_MIN_PRINTED_SHARE = 1e-4
# The figures that get a 95% interval when there are several seeds.
_FIGURES_WITH_INTERVALS = (
    "block_hit_rate",
    "token_hit_rate",
    "computed_tokens",
    "recomputed_tokens",
    "prefill_cost",
    "recompute_cost",
    "p99_computed_tokens",
    "recompute_cost_vs_lru",
    "gap_closed",
)


def check_belady(hit_blocks: Mapping[str, int], belady_hit_blocks: int, capacity: int) -> None:
    """Raise BeladyViolation if any policy hit more blocks than Belady. `hit_blocks` is keyed by policy name."""
    for policy, hits in hit_blocks.items():
        if hits > belady_hit_blocks:
            raise BeladyViolation(
                f"{policy} hit {hits:,} blocks at a capacity of {capacity:,}, and Belady only "
                f"{belady_hit_blocks:,}. That is impossible, so the replay is broken and nothing is reported"
            )


def _builtin_among(policies: Iterable[PolicyFactory], name: str) -> PolicyFactory:
    """Return the built-in policy of that name: the one among `policies` if it is there, so that it is replayed once."""
    factory = builtin(name)
    return next((policy for policy in policies if policy.source == factory.source and not policy.settings), factory)


@dataclass(frozen=True, kw_only=True)
class PolicySet:
    """The policies to compare, compiled where that pays, together with the two references: LRU and Belady."""

    requested: list[PolicyFactory]
    """The policies that the caller asked for."""
    lru: PolicyFactory
    belady: PolicyFactory
    isolated: bool = False
    """Give each replay a process of its own, so that a policy cannot carry anything over, even in a global."""
    reusable: frozenset[PolicyFactory] = frozenset()
    """The policies whose replays are saved on disk, and looked for there first."""
    prepare_late: Callable[[PolicyFactory], PolicyFactory] = lambda factory: factory
    """Returns a policy ready to replay. It is called only for those that do have to be replayed."""

    @classmethod
    def of(cls, policies: object, schedule: Schedule, replays: int, compile: bool | None = None) -> "PolicySet":
        """Load the policies and prepare them for replays.

        `replays` is how many times each policy will replay the trace. Where `compile` is None, that decides whether
        compiling a policy saves time.
        """
        num_requests = replays * len(schedule.trace)
        requested = [prepare(factory, schedule, num_requests, compile) for factory in find_policies(policies)]

        def reference(name: str) -> PolicyFactory:
            factory = _builtin_among(requested, name)
            if factory in requested:
                return factory
            # `--compile` forces only the user's policies to be compiled.
            return prepare(factory, schedule, num_requests, False if compile is False else None)

        return cls(requested=requested, lru=reference("lru"), belady=reference("belady"))

    @classmethod
    def of_builtins(cls, specs: Sequence[str], schedule: Schedule, replays: int) -> "PolicySet":
        """Prepare built-in policies. Unlike `of`, this never takes a name for the path of a user's file."""
        return cls.of([builtin(spec) for spec in specs], schedule, replays)

    @classmethod
    def reusing(
        cls, policies: list[PolicyFactory], schedule: Schedule, replays: int, compile: bool | None, reuse: bool
    ) -> "PolicySet":
        """Return a set whose built-in policies reuse their saved replays, if `reuse` allows it.

        Loading numba takes longer than reading every saved replay, so a policy is compiled only once it is needed.
        """

        @cache
        def prepare_late(factory: PolicyFactory) -> PolicyFactory:
            return prepare(factory, schedule, replays * len(schedule.trace), compile)

        policy_set = cls(
            requested=policies,
            lru=_builtin_among(policies, "lru"),
            belady=_builtin_among(policies, "belady"),
            prepare_late=prepare_late,
        )
        if reuse and code_is_as_imported():
            return replace(policy_set, reusable=frozenset(filter(can_be_stored, policy_set.all_policies)))
        return policy_set

    @property
    def all_policies(self) -> list[PolicyFactory]:
        """The requested policies and then the references, each once."""
        return list(dict.fromkeys([*self.requested, self.lru, self.belady]))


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
    intervals: dict[str, float | None] = field(default_factory=dict, metadata=INLINE)
    """If the row is a mean over several seeds: their number, and `NAME_low` and `NAME_high` for the main figures."""

    @classmethod
    def of(cls, policy: str, capacity: int, measures: ReplayMeasures, lru: Measures, belady: Measures) -> "PolicyRow":
        return cls(
            policy=policy,
            capacity_blocks=blocks_or_none(capacity),
            measures=measures,
            recompute_cost_vs_lru=ratio(measures.recompute_cost, lru.recompute_cost),
            gap_closed=ratio(measures.hit_blocks - lru.hit_blocks, belady.hit_blocks - lru.hit_blocks),
        )

    @classmethod
    def combine_seeds(cls, rows: Sequence["PolicyRow"]) -> "PolicyRow":
        """Return the mean of one policy's rows at one capacity, with 95% intervals. Ratios are taken seed by seed."""
        if len(rows) == 1:
            return rows[0]
        figures_by_seed = [to_dict(row) for row in rows]
        intervals: dict[str, float | None] = {"seeds": len(rows)}
        for name in _FIGURES_WITH_INTERVALS:
            intervals |= interval_of_mean(name, [figures[name] for figures in figures_by_seed])
        return replace(
            rows[0],
            measures=mean_measures([row.measures for row in rows]),
            recompute_cost_vs_lru=mean([row.recompute_cost_vs_lru for row in rows]),
            gap_closed=mean([row.gap_closed for row in rows]),
            intervals=intervals,
        )


@dataclass(frozen=True, kw_only=True)
class PolicyResult:
    """The outcome of replaying one policy at one capacity."""

    factory: PolicyFactory
    capacity: int
    hit_blocks: np.ndarray
    """The number of blocks that each request hit, including the requests of the warm-up."""
    row: PolicyRow


def _outcomes(
    scenario: ReplayScenario, policy_set: PolicySet, capacities: Sequence[int], seed: int, jobs: int | None
) -> dict[tuple[PolicyFactory, int], Outcome]:
    """Return each policy's outcome at each capacity, from a saved replay if there is one, and else from a new one."""
    tasks = [(factory, capacity) for capacity in capacities for factory in policy_set.all_policies]
    store = StoredReplays(scenario, seed) if policy_set.reusable else None
    outcomes = {}
    for factory, capacity in tasks:
        if store and factory in policy_set.reusable and (saved := store.load(factory, capacity)):
            outcomes[factory, capacity] = saved
    missing = [task for task in tasks if task not in outcomes]
    # Policies are compiled before the workers fork, so that each is compiled only once.
    prepared = {factory: policy_set.prepare_late(factory) for factory, _ in missing}

    def replay_task(task: tuple[PolicyFactory, int]) -> Outcome:
        factory, capacity = task
        if not policy_set.isolated:
            return measured_replay(scenario, prepared[factory], capacity, seed)
        # Importing multiprocessing takes longer than a small replay.
        from kvsim.policy.isolation import run_isolated

        # What is precomputed before the fork is cached for the other policies. The child's cache would be lost.
        scenario.precompute(capacity)
        return run_isolated([factory], lambda: measured_replay(scenario, prepared[factory], capacity, seed))

    if jobs is None and len(missing) * len(scenario.schedule.trace) < _MIN_REQUESTS_TO_FORK:
        jobs = 1
    for (factory, capacity), outcome in zip(
        missing, parallel_map(replay_task, missing, jobs, "replaying"), strict=True
    ):
        outcomes[factory, capacity] = outcome
        if store and factory in policy_set.reusable:
            store.save(factory, capacity, outcome)
    return outcomes


def compare(
    scenario: ReplayScenario, policy_set: PolicySet, capacities: Sequence[int], seed: int = 0, jobs: int | None = 1
) -> list[PolicyResult]:
    """Replay every policy at every capacity. The results are by capacity, and then as in `policy_set.all_policies`."""
    outcomes = _outcomes(scenario, policy_set, capacities, seed, jobs)
    results = []
    for capacity in capacities:
        hit_blocks = {}
        measures = {}
        for factory in policy_set.all_policies:
            hit_blocks[factory], measures[factory] = outcomes[factory, capacity]
        if scenario.schedule.rules.belady_is_a_bound:
            # The warm-up is included, since Belady is optimal only over the whole trace.
            totals = {factory.name: total(hits) for factory, hits in hit_blocks.items()}
            check_belady(totals, total(hit_blocks[policy_set.belady]), capacity)
        for factory in policy_set.all_policies:
            row = PolicyRow.of(
                factory.name, capacity, measures[factory], measures[policy_set.lru], measures[policy_set.belady]
            )
            results.append(PolicyResult(factory=factory, capacity=capacity, hit_blocks=hit_blocks[factory], row=row))
    return results


def requested_rows(
    scenario: ReplayScenario, policy_set: PolicySet, capacities: Sequence[int], seed: int = 0, jobs: int | None = 1
) -> list[PolicyRow]:
    """Compare the policies, and return the rows of only those that the caller asked for."""
    results = compare(scenario, policy_set, capacities, seed, jobs)
    return [result.row for result in results if result.factory in policy_set.requested]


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
    scenario: ReplayScenario, policies: object, capacities: Sizes | None, work: WorkOptions, num_seeds: int = 1
) -> Comparison:
    """Do the work of `kvsim run`. With no `capacities`, use the three levels of pressure and an unlimited cache.

    With several seeds, each row is their mean. The first seed replays the trace as it is, and gives `hit_blocks`.
    """
    schedule = scenario.schedule
    if capacities is None:
        sizes = [*pressure_capacities(schedule).values(), UNLIMITED]
        capacity_flag = None
    else:
        sizes = scenario.capacities(capacities)
        capacity_flag = [blocks_or_inf(size) for size in sizes]

    policy_set = PolicySet.of(policies, schedule, len(sizes) * num_seeds, work.compile)
    first_results = compare(scenario, policy_set, sizes, work.seed, work.jobs)
    results = [result for result in first_results if result.factory in policy_set.requested]
    rows_by_seed = [[result.row for result in results]]
    for seed in range(work.seed + 1, work.seed + num_seeds):
        rows_by_seed.append(requested_rows(with_sessions_reordered(scenario, seed), policy_set, sizes, seed, work.jobs))
    results = [
        replace(result, row=PolicyRow.combine_seeds([rows[index] for rows in rows_by_seed]))
        for index, result in enumerate(results)
    ]

    names = [factory.name for factory in policy_set.requested]
    flags = flags_for(policy=names, capacity=capacity_flag) | RowOptions(seeds=num_seeds).given()
    warnings = overflow_warnings(result.row for result in results)
    if num_seeds > 1 and schedule.trace.starts.rule == "recorded":
        warnings.append(
            "At recorded times every seed gets the same requests, so the intervals cover only the random choices of "
            "policies. `kvsim evaluate` also resamples the trace."
        )
    meta = ComparisonMeta(
        provenance=scenario.provenance(work.seed, warnings, flags),
        policies=names,
        capacities=[blocks_or_none(size) for size in sizes],
    )
    return Comparison(meta=meta, results=results)
