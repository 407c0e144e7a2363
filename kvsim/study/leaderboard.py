"""Every built-in policy on one data set, and a closer look at `adaptive`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from kvsim.analysis.capacity import pressure_capacities
from kvsim.analysis.compare import Lineup, PolicyRow, entrants_rows
from kvsim.parallel import parallel_map
from kvsim.plain import INLINE
from kvsim.policies import BUILT_IN
from kvsim.replay.measures import ReplayScenario
from kvsim.settings import ReplayOptions
from kvsim.study.experiment import ExperimentResult, StudyTrace
from kvsim.trace.arrange import arrange, select
from kvsim.trace.trace import Trace

SIZES = {
    "claude-code": [50_000, 75_000, 100_000],
    "mooncake-conversation": [2_000, 5_000, 10_000, 20_000],
}
DOUBLING_SIZES = [1_000 * 2**step for step in range(10)]
SIGNALS = ("stop", "gaps", "output", "abandoned", "seen", "size")


@dataclass(frozen=True)
class PolicyScore:
    capacity_blocks: int | None
    block_hit_rate: float | None
    recompute_cost_vs_lru: float | None
    gap_closed: float | None


@dataclass(frozen=True)
class Standing:
    policy: str
    score: PolicyScore = field(metadata=INLINE)


@dataclass(frozen=True)
class HeldOutRow:
    part: str
    score: PolicyScore = field(metadata=INLINE)


@dataclass(frozen=True)
class SizeRow:
    capacity_blocks: int | None
    computed_tokens: int
    gap_closed: float | None
    computed_vs_lru: float


def _score(row: PolicyRow) -> PolicyScore:
    return PolicyScore(row.capacity_blocks, row.measures.block_hit_rate, row.recompute_cost_vs_lru, row.gap_closed)


def mean_gap_closed(rows: Iterable[Standing]) -> float:
    return float(np.mean([row.score.gap_closed or 0 for row in rows]))


def leaderboard_sizes(name: str, scenario: ReplayScenario) -> list[int]:
    return SIZES.get(name) or list(pressure_capacities(scenario.schedule).values())


def held_out_third(trace: Trace) -> Trace:
    return arrange(select(trace, np.arange(2, trace.sessions, 3)), stagger=trace.starts.value)


def leaderboard(data: StudyTrace) -> ExperimentResult[Standing]:
    trace, scenario = data.trace, ReplayScenario.of(data.trace)
    sizes = leaderboard_sizes(data.name, scenario)

    def play(scenario: ReplayScenario, specs: list[str], sizes: list[int]) -> list[PolicyRow]:
        return entrants_rows(scenario, Lineup.of_builtins(specs, scenario.schedule, len(sizes)), sizes, jobs=data.jobs)

    def standings(scenario: ReplayScenario, specs: list[str]) -> list[Standing]:
        return [Standing(row.policy, _score(row)) for row in play(scenario, specs, sizes)]

    everyone = standings(scenario, list(BUILT_IN))
    variants = ["adaptive", *(f"adaptive:without={each}" for each in (*SIGNALS, "+".join(SIGNALS)))]
    # A task for each variant, so that checking its compiled code against Python is shared out too.
    signals = parallel_map(lambda variant: standings(scenario, [variant]), variants, data.jobs, "signals")

    # `adaptive` was designed on the other two thirds of the sessions, and on the first half of a fixed clock.
    if trace.origin.own_clock:
        held_out = {"every third session, alone": ReplayScenario.of(held_out_third(trace))}
    else:
        half = int(np.searchsorted(trace.arrival, trace.arrival[-1] / 2))
        held_out = {
            "second half, after the first": ReplayScenario.of(trace, ReplayOptions(warmup=half)),
            "second half, alone": ReplayScenario.of(trace.take(slice(half, None))),
        }
    apart = {part: standings(own, ["adaptive"]) for part, own in held_out.items()}

    pairs = play(scenario, ["lru", "adaptive"], DOUBLING_SIZES)
    doubling = []
    for lru, own in zip(pairs[::2], pairs[1::2], strict=True):
        computed = own.measures.computed_tokens
        doubling.append(SizeRow(own.capacity_blocks, computed, own.gap_closed, computed / lru.measures.computed_tokens))

    means = {name: mean_gap_closed([row for row in everyone if row.policy == name]) for name in BUILT_IN}
    best = sorted((name for name in means if name != "belady"), key=lambda name: -means[name])[:3]
    worst = max(doubling, key=lambda row: row.computed_vs_lru)
    findings = [
        f"Best mean gap closed: {', '.join(f'{name} {means[name]:.3f}' for name in best)}.",
        *(f"adaptive, {part}: {mean_gap_closed(rows):.3f}." for part, rows in apart.items()),
        f"At its worst size, {worst.capacity_blocks:,} blocks, adaptive computes "
        f"{worst.computed_vs_lru - 1:+z.2%} tokens against LRU.",
    ]
    tables: dict[str, Sequence[object]] = {
        "leaderboard-signals": [row for at_one_size in zip(*signals, strict=True) for row in at_one_size],
        "leaderboard-held-out": [HeldOutRow(part, row.score) for part, rows in apart.items() for row in rows],
        "leaderboard-sizes": doubling,
    }
    method = "Every policy has its default parameters, and the replay its default rules."
    return ExperimentResult(everyone, method, findings, tables)
