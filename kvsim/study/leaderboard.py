"""Ranks every built-in eviction policy on one data set, and looks more closely at `adaptive`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvsim.analysis.capacity import pressure_capacities
from kvsim.analysis.compare import PolicyRow, PolicySet, requested_rows
from kvsim.parallel import parallel_map
from kvsim.plain import INLINE
from kvsim.policies import BUILT_IN
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import ReplayOptions
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.trace.arrange import arrange, select
from kvsim.trace.trace import Trace

# Cache sizes in blocks, for the data sets that have fixed ones.
SIZES = {
    "claude-code": [50_000, 75_000, 100_000],
    "mooncake-conversation": [2_000, 5_000, 10_000, 20_000],
}
DOUBLING_SIZES = [1_000 * 2**step for step in range(10)]
# The inputs of `adaptive` that its `without` parameter can switch off.
SIGNALS = ("stop", "gaps", "output", "abandoned", "seen", "size")


@dataclass(frozen=True, kw_only=True)
class PolicyScore:
    """How a policy did at one cache size."""

    capacity_blocks: int | None
    block_hit_rate: float | None
    recompute_cost_vs_lru: float | None
    gap_closed: float | None


@dataclass(frozen=True, kw_only=True)
class Standing:
    """A policy's name with its score at one cache size."""

    policy: str
    score: PolicyScore = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class HeldOutRow:
    """The score of `adaptive` on a part of the trace that was not used to design it."""

    part: str
    score: PolicyScore = field(metadata=INLINE)


@dataclass(frozen=True, kw_only=True)
class SizeRow:
    """All tokens that `adaptive` computes at one cache size, new content included, and their ratio to LRU's."""

    capacity_blocks: int | None
    computed_tokens: int
    gap_closed: float | None
    computed_vs_lru: float


def mean_gap_closed(rows: Iterable[Standing]) -> float:
    """Return the mean share of the gap from LRU to Belady that is closed. A size with no gap counts as 0."""
    return float(np.mean([row.score.gap_closed or 0 for row in rows]))


def leaderboard_sizes(name: str, scenario: ReplayScenario) -> list[int]:
    """Return the data set's fixed cache sizes, or else sizes that put the trace under heavy to light pressure."""
    return SIZES.get(name) or list(pressure_capacities(scenario.schedule).values())


def held_out_third(trace: Trace) -> Trace:
    """Return every third session. These were not used to design kvsim's own policies."""
    return arrange(select(trace, np.arange(2, trace.sessions, 3)), stagger=trace.starts.value)


def leaderboard(data: StudyTrace) -> ExperimentResult[Standing]:
    """Score every built-in policy. Score `adaptive` also without each signal, on held-out data, and at many sizes."""
    scenario = ReplayScenario.of(data.trace)
    sizes = leaderboard_sizes(data.name, scenario)
    standings = _standings(scenario, list(BUILT_IN), sizes, data.jobs)
    signal_standings = _standings_without_signals(scenario, sizes, data.jobs)
    held_out = {
        part: _standings(part_scenario, ["adaptive"], sizes, data.jobs)
        for part, part_scenario in _held_out_scenarios(data.trace).items()
    }
    size_rows = _adaptive_at_doubling_sizes(scenario, data.jobs)

    more_tables: dict[str, Sequence[object]] = {
        "leaderboard-signals": signal_standings,
        "leaderboard-held-out": [
            HeldOutRow(part=part, score=row.score) for part, rows in held_out.items() for row in rows
        ],
        "leaderboard-sizes": size_rows,
    }
    return ExperimentResult(
        question="Which built-in eviction policy does best? The measure is how much of the gap it closes between "
        "LRU and Belady, the ideal policy that knows the future.",
        findings=[_ranking_finding(standings), _held_out_finding(held_out), _worst_size_finding(size_rows)],
        method=["Every policy has its default parameters, and the replay has its default settings."],
        rows=standings,
        more_tables=more_tables,
    )


def _replay_policies(scenario: ReplayScenario, specs: list[str], sizes: list[int], jobs: int | None) -> list[PolicyRow]:
    """Return a row for each policy at each size, ordered by size and then by policy."""
    policy_set = PolicySet.of_builtins(specs, scenario.schedule, len(sizes))
    return requested_rows(scenario, policy_set, sizes, jobs=jobs)


def _standings(scenario: ReplayScenario, specs: list[str], sizes: list[int], jobs: int | None) -> list[Standing]:
    standings = []
    for row in _replay_policies(scenario, specs, sizes, jobs):
        score = PolicyScore(
            capacity_blocks=row.capacity_blocks,
            block_hit_rate=row.measures.block_hit_rate,
            recompute_cost_vs_lru=row.recompute_cost_vs_lru,
            gap_closed=row.gap_closed,
        )
        standings.append(Standing(policy=row.policy, score=score))
    return standings


def _standings_without_signals(scenario: ReplayScenario, sizes: list[int], jobs: int | None) -> list[Standing]:
    """Return the standings of `adaptive` as it is, without each signal, and without all, ordered by size."""
    switched_off = [*SIGNALS, "+".join(SIGNALS)]
    variants = ["adaptive", *(f"adaptive:without={signals}" for signals in switched_off)]
    # Each variant is a task of its own, so that checking its compiled code against Python is done in parallel too.
    by_variant = parallel_map(lambda variant: _standings(scenario, [variant], sizes, jobs), variants, jobs, "signals")
    return [standing for at_one_size in zip(*by_variant, strict=True) for standing in at_one_size]


def _held_out_scenarios(trace: Trace) -> dict[str, ReplayScenario]:
    """Return the parts of the trace that were not used to design `adaptive`, by name.

    It was designed on two thirds of the sessions or, where sessions share one clock, on the first half of the trace.
    """
    if trace.origin.own_clock:
        return {"every third session, alone": ReplayScenario.of(held_out_third(trace))}
    halfway = int(np.searchsorted(trace.arrival, trace.arrival[-1] / 2))
    return {
        "second half, after the first": ReplayScenario.of(trace, ReplayOptions(warmup=halfway)),
        "second half, alone": ReplayScenario.of(trace.take(slice(halfway, None))),
    }


def _adaptive_at_doubling_sizes(scenario: ReplayScenario, jobs: int | None) -> list[SizeRow]:
    rows = _replay_policies(scenario, ["lru", "adaptive"], DOUBLING_SIZES, jobs)
    return [
        SizeRow(
            capacity_blocks=adaptive.capacity_blocks,
            computed_tokens=adaptive.measures.computed_tokens,
            gap_closed=adaptive.gap_closed,
            computed_vs_lru=adaptive.measures.computed_tokens / lru.measures.computed_tokens,
        )
        for lru, adaptive in zip(rows[::2], rows[1::2], strict=True)
    ]


def _ranking_finding(standings: list[Standing]) -> str:
    means = {
        policy: mean_gap_closed(row for row in standings if row.policy == policy)
        for policy in BUILT_IN
        if policy != "belady"
    }
    first, second, third, *_ = sorted(means, key=lambda policy: -means[policy])
    return (
        f"`{first}` does best: it closes {means[first]:z.0%} of the gap from LRU to Belady, on average over the cache "
        f"sizes. Next come `{second}` with {means[second]:z.0%} and `{third}` with {means[third]:z.0%}."
    )


def _held_out_finding(held_out: dict[str, list[Standing]]) -> str:
    scores = " and ".join(f"{mean_gap_closed(rows):z.0%} of the gap ({part})" for part, rows in held_out.items())
    return f"On data that was not used to design it, `adaptive` closes {scores}."


def _worst_size_finding(size_rows: list[SizeRow]) -> str:
    worst = max(size_rows, key=lambda row: row.computed_vs_lru)
    if worst.computed_vs_lru <= 1:
        return "At no size that was tried does `adaptive` compute more tokens than LRU."
    return (
        f"At its worst size, {worst.capacity_blocks:,} blocks, `adaptive` computes {worst.computed_vs_lru - 1:.2%} "
        "more tokens than LRU."
    )
