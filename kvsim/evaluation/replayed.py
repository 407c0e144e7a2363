"""Judges eviction policies in a replay, at each size."""

from dataclasses import dataclass, field, replace

import numpy as np

from kvsim.analysis.capacity import pressure_capacities
from kvsim.analysis.compare import Lineup, PolicyResult, PolicyRow, compare, entrants_rows, overflow_warnings
from kvsim.analysis.criteria import OF_A_REPLAY
from kvsim.analysis.intervals import Bootstrap, PairedIntervals, PairedRatio, replay_count
from kvsim.evaluation.candidates import Candidacy
from kvsim.evaluation.checks import PolicyCheck, Rerun, checks_of, on_other_traffic, side_files, unchecked
from kvsim.evaluation.verdicts import EvaluationFindings, Scorecard, Tradeoff, Verdicts, tradeoffs
from kvsim.parallel import parallel_map
from kvsim.plain import INLINE, UNLISTED
from kvsim.policies import FOR_CHECKPOINTS, ONLINE
from kvsim.policy.isolation import run_isolated
from kvsim.policy.loader import PolicyFactory
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.plan import Schedule
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.settings import IntervalOptions
from kvsim.sizes import UNLIMITED, rounded_up
from kvsim.trace.trace import Trace

_CURVE_POINTS = 7


@dataclass(frozen=True)
class EvaluatedSize:
    """`judged` goes by the chosen measure. Its verdict and shares of draws take the place of those of `intervals`."""

    pressure: str | None
    row: PolicyRow = field(metadata=INLINE)
    intervals: PairedIntervals = field(metadata=INLINE)
    judged: PairedRatio = field(metadata=INLINE)
    gave_up: list[Tradeoff]
    baseline_block_hit_rate: float | None
    baseline_p99_computed_tokens: int
    policy_microseconds_per_request: float
    rank: int
    ranked: int
    best_builtin: str


@dataclass(frozen=True)
class EvaluationMeta:
    provenance: Provenance = field(metadata=INLINE)
    policy: str
    baseline: str
    measure: str
    intervals: str


@dataclass(frozen=True)
class ReplayFindings(EvaluationFindings[EvaluationMeta, EvaluatedSize, PolicyRow]):
    """The rivals are the online built-ins."""

    curves: list[PolicyRow] = field(metadata=UNLISTED)


def evaluate_in_replay(
    trace: Trace, candidacy: Candidacy, work: IntervalOptions, curves: bool = True
) -> ReplayFindings:
    scenario, criterion, seed, jobs = (
        ReplayScenario.of(trace, candidacy.rules),
        candidacy.criterion,
        work.seed,
        work.jobs,
    )
    schedule = scenario.schedule
    if not (capacities := [each.capacity for each in candidacy.setups if each.capacity is not None]):
        pressures = {size: name for name, size in pressure_capacities(schedule).items()}
    else:
        pressures = dict.fromkeys(scenario.capacities(capacities), "")
    sizes = list(pressures)
    replays = len(sizes) * replay_count(trace, work.draws)
    candidates = [prepare(each, schedule, replays * len(trace), work.compile) for each in candidacy.candidates]
    against_lineup = Lineup.of([candidacy.baseline], schedule, replays, False if work.compile is False else None)
    other = against_lineup.entrants[0]
    lineup = replace(against_lineup, entrants=[*candidates, other], isolated=True)

    results = compare(scenario, lineup, sizes, seed, jobs)
    by_size = {factory: [each for each in results if each.factory is factory] for factory in lineup.everyone}
    reruns = {own: _reruns(schedule, by_size[own], seed, jobs) for own in candidates}
    with on_other_traffic(side_files(rerun for own in candidates for rerun in reruns[own])):
        bootstrap = Bootstrap.of(scenario, lineup, results, work.draws, seed, jobs)
    online = (*ONLINE, FOR_CHECKPOINTS) if schedule.rules.layout else ONLINE
    rivals = entrants_rows(scenario, Lineup.of_builtins(online, schedule, len(sizes)), sizes, seed, jobs)

    def scorecard(own: PolicyFactory) -> Scorecard:
        # `compare` has already refused to go on otherwise.
        bounded = PolicyCheck("does not beat Belady", True, "at no size does it hit more blocks", own.name)
        if not schedule.rules.belady_is_a_bound:
            bounded = replace(bounded, passed=None, detail="Belady is no bound for a model that resumes at checkpoints")
        beside_lru = zip(by_size[own], by_size[lineup.lru], strict=True)
        return Scorecard(
            name=own.name,
            checks=[*checks_of(own, reruns[own], "replay", "hit"), bounded],
            ratios=[bootstrap.judged(criterion, *pair) for pair in zip(by_size[own], by_size[other], strict=True)],
            twin="lru" if all(np.array_equal(one.hit_blocks, lru.hit_blocks) for one, lru in beside_lru) else None,
            oracle_hints=bool(trace.origin.oracle_hints),
            side_files=side_files(reruns[own]),
            offline=own.offline,
        )

    def badness(row: PolicyRow) -> float:
        return criterion.of(row.measures) * (-1 if criterion.higher_is_better else 1)

    def at(index: int, own: PolicyFactory) -> EvaluatedSize:
        result, against, lru = (by_size[factory][index] for factory in (own, other, lineup.lru))
        peers = [rival for rival in rivals if rival.capacity_blocks == result.row.capacity_blocks]
        own_seconds = max(result.row.measures.replay_seconds - lru.row.measures.replay_seconds, 0)
        at_stake = OF_A_REPLAY.values() if scorecards[own].won(index) else ()
        return EvaluatedSize(
            pressure=pressures[result.capacity] or None,
            row=result.row,
            intervals=bootstrap.against(result, against),
            judged=scorecards[own].ratio(index),
            gave_up=tradeoffs({each: bootstrap.judged(each, result, against) for each in at_stake}),
            baseline_block_hit_rate=against.row.measures.block_hit_rate,
            baseline_p99_computed_tokens=against.row.measures.p99_computed_tokens,
            policy_microseconds_per_request=1e6 * own_seconds / len(trace),
            rank=1 + sum(badness(peer) < badness(result.row) for peer in peers),
            ranked=len(peers) + (own.name not in online),
            best_builtin=min(peers, key=badness).policy,
        )

    scorecards = {own: scorecard(own) for own in candidates}
    evaluated = [at(index, own) for index in range(len(sizes)) for own in candidates]
    warnings = overflow_warnings(each.row for each in evaluated)
    if not any(each.row.measures.recomputed_tokens for each in by_size[lineup.lru]):
        warnings.append("LRU recomputes nothing at these sizes, so no policy can beat it on this trace.")
    names = ", ".join(own.name for own in candidates)
    meta = EvaluationMeta(
        scenario.provenance(seed, warnings, candidacy.flags | work.draws_given()),
        names,
        other.name,
        criterion.name,
        bootstrap.method,
    )
    results += compare(scenario, lineup, _between(sizes), seed, jobs) if curves else []
    listed = list(scorecards.values())
    summary = Verdicts.of(listed, unchecked(trace))
    return ReplayFindings(meta, summary, evaluated, rivals, listed, criterion, [each.row for each in results])


def _between(sizes: list[int]) -> list[int]:
    finite = [size for size in sizes if size < UNLIMITED]
    spread = np.geomspace(min(finite) / 1.5, max(finite) * 2, _CURVE_POINTS).tolist() if finite else []
    return sorted({rounded_up(size) for size in spread} - set(sizes))


def _reruns(schedule: Schedule, results: list[PolicyResult], seed: int, jobs: int | None) -> list[Rerun]:
    """At each size, the whole trace again, and two of its first quarter, half and three quarters."""
    factory, count = results[0].factory, len(schedule.trace)

    def rerun(task: tuple[PolicyResult, int | None]) -> Rerun:
        result, cut = task
        again = schedule if cut is None else Schedule(schedule.trace.head(cut), schedule.rules)

        def first_change() -> str | None:
            changed = replay(again, factory, result.capacity, seed=seed).hit_blocks != result.hit_blocks[:cut]
            where = f"request {np.argmax(changed)} hit differently at {result.capacity:,} blocks"
            return where if changed.any() else None

        if cut is None:
            return Rerun.watched([factory], first_change)
        return Rerun(False, run_isolated([factory], first_change))

    wholes: list[tuple[PolicyResult, int | None]] = [(result, None) for result in results]
    cuts = [(result, max(count * (index % 3 + 1) // 4, 1)) for index, result in enumerate(results * 2)]
    return parallel_map(rerun, [*wholes, *cuts], jobs, "checking")
