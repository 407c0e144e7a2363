"""Judges eviction policies in a replay, at each of several cache sizes."""

from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np

from kvsim.analysis.capacity import pressure_capacities
from kvsim.analysis.compare import PolicyResult, PolicyRow, PolicySet, compare, overflow_warnings, requested_rows
from kvsim.analysis.criteria import REPLAY_CRITERIA
from kvsim.analysis.intervals import Bootstrap, PairedIntervals, PairedRatio, replay_count
from kvsim.analysis.stored_replays import delete_oldest_replays
from kvsim.evaluation.candidates import Candidacy
from kvsim.evaluation.checks import PolicyCheck, Rerun, checks_of, on_other_traffic, side_files, unchecked
from kvsim.evaluation.deploying import launch_after_replay
from kvsim.evaluation.training import declared_training
from kvsim.evaluation.verdicts import EvaluationFindings, Scorecard, Tradeoff, Verdicts, tradeoffs
from kvsim.parallel import parallel_map
from kvsim.plain import INLINE, UNLISTED
from kvsim.policies import FOR_CHECKPOINTS, ONLINE
from kvsim.policy.isolation import run_isolated
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.provenance import Provenance
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Schedule
from kvsim.settings import IntervalOptions
from kvsim.sizes import UNLIMITED, rounded_up
from kvsim.trace.trace import Trace

_CURVE_POINTS = 7


@dataclass(frozen=True, kw_only=True)
class ReplayExtras:
    """The work that an evaluation in a replay can do or spare without changing any verdict."""

    curves: bool
    """Also replay the sizes in between that the plot needs."""
    rivals: bool
    """Also replay the built-in policies, to rank the candidates among them."""
    reuse: bool
    """Save the replays of built-in policies on disk, and use those that are there."""


@dataclass(frozen=True, kw_only=True)
class EvaluatedSize:
    """One candidate's result at one cache size.

    `judged` is the ratio in the chosen measure. In the JSON, its verdict takes the place of the one in `intervals`.
    """

    pressure: str | None
    row: PolicyRow = field(metadata=INLINE)
    intervals: PairedIntervals = field(metadata=INLINE)
    judged: PairedRatio = field(metadata=INLINE)
    gave_up: list[Tradeoff]
    baseline_block_hit_rate: float | None
    baseline_p99_computed_tokens: int
    policy_microseconds_per_request: float
    rank: int | None
    """The candidate's place among the built-in policies. Like the next two, it is None if the rivals were skipped."""
    ranked: int | None
    best_builtin: str | None


@dataclass(frozen=True, kw_only=True)
class EvaluationMeta:
    """What was judged against what, on which trace, and how the intervals were made."""

    provenance: Provenance = field(metadata=INLINE)
    policy: str
    baseline: str
    measure: str
    intervals: str


@dataclass(frozen=True, kw_only=True)
class ReplayFindings(EvaluationFindings[EvaluationMeta, EvaluatedSize, PolicyRow]):
    """An evaluation in a replay. The rivals are the online built-in policies, and `curves` has the rows to plot."""

    curves: list[PolicyRow] = field(metadata=UNLISTED)


def evaluate_in_replay(
    trace: Trace, candidacy: Candidacy, work: IntervalOptions, extras: ReplayExtras
) -> ReplayFindings:
    """Replay the candidates and their baseline at each size, check the candidates, and give each a verdict."""
    scenario = ReplayScenario.of(trace, candidacy.rules)
    schedule = scenario.schedule
    criterion = candidacy.criterion
    seed = work.seed
    jobs = work.jobs

    trainings = [declared_training(candidate, trace) for candidate in candidacy.candidates]
    pressure_of_size = _sizes_to_judge(scenario, candidacy)
    sizes = list(pressure_of_size)
    num_replays = len(sizes) * replay_count(trace, work.draws)
    candidates = [prepare(policy, schedule, num_replays * len(trace), work.compile) for policy in candidacy.candidates]
    training_of = dict(zip(candidates, trainings, strict=True))
    baseline = candidacy.baseline
    # `--compile` forces only the candidates to be compiled.
    compile_others = False if work.compile is False else None
    baseline_policy_set = PolicySet.reusing([baseline], schedule, num_replays, compile_others, extras.reuse)
    policy_set = replace(
        baseline_policy_set,
        requested=[*candidates, baseline],
        isolated=True,
        prepare_late=lambda policy: policy if policy in candidates else baseline_policy_set.prepare_late(policy),
    )

    # LRU is replayed afresh here, since a candidate's own time is what it takes beyond LRU's at the same moment.
    results = compare(scenario, replace(policy_set, reusable=policy_set.reusable - {policy_set.lru}), sizes, seed, jobs)
    results_of = {
        policy: [result for result in results if result.factory is policy] for policy in policy_set.all_policies
    }
    reruns = {candidate: _reruns(schedule, results_of[candidate], seed, jobs) for candidate in candidates}
    with on_other_traffic(side_files(rerun for candidate in candidates for rerun in reruns[candidate])):
        bootstrap = Bootstrap.of(scenario, policy_set, results, work.draws, seed, jobs)
    rival_names = (*ONLINE, FOR_CHECKPOINTS) if schedule.rules.layout else ONLINE
    rivals = []
    if extras.rivals:
        rival_policy_set = PolicySet.reusing(
            list(map(builtin, rival_names)), schedule, len(sizes), compile_others, extras.reuse
        )
        rivals = requested_rows(scenario, rival_policy_set, sizes, seed, jobs)

    def scorecard(candidate: PolicyFactory) -> Scorecard:
        beside_baseline = zip(results_of[candidate], results_of[baseline], strict=True)
        beside_lru = zip(results_of[candidate], results_of[policy_set.lru], strict=True)
        is_lru = all(np.array_equal(result.hit_blocks, lru.hit_blocks) for result, lru in beside_lru)
        return Scorecard(
            name=candidate.name,
            checks=[
                *checks_of(candidate, reruns[candidate], training_of[candidate], "replay", "hit"),
                _belady_check(candidate, schedule),
            ],
            ratios=[bootstrap.paired_ratio(criterion, *pair) for pair in beside_baseline],
            twin="lru" if is_lru else None,
            oracle_hints=bool(trace.origin.oracle_hints),
            side_files=[] if training_of[candidate] else side_files(reruns[candidate]),
            offline=candidate.offline,
        )

    def lower_is_better(row: PolicyRow) -> float:
        value = criterion.of(row.measures)
        return -value if criterion.higher_is_better else value

    def result_at(size_index: int, candidate: PolicyFactory) -> EvaluatedSize:
        result = results_of[candidate][size_index]
        baseline_result = results_of[baseline][size_index]
        lru_seconds = results_of[policy_set.lru][size_index].row.measures.replay_seconds
        policy_seconds = max(result.row.measures.replay_seconds - lru_seconds, 0)
        rivals_here = [rival for rival in rivals if rival.capacity_blocks == result.row.capacity_blocks]
        num_ahead = sum(lower_is_better(rival) < lower_is_better(result.row) for rival in rivals_here)
        num_ranked = len(rivals_here) if candidate.name in rival_names else len(rivals_here) + 1
        at_stake = REPLAY_CRITERIA.values() if scorecards[candidate].won(size_index) else ()
        return EvaluatedSize(
            pressure=pressure_of_size[result.capacity],
            row=result.row,
            intervals=bootstrap.against(result, baseline_result),
            judged=scorecards[candidate].ratio(size_index),
            gave_up=tradeoffs(
                {measure: bootstrap.paired_ratio(measure, result, baseline_result) for measure in at_stake}
            ),
            baseline_block_hit_rate=baseline_result.row.measures.block_hit_rate,
            baseline_p99_computed_tokens=baseline_result.row.measures.p99_computed_tokens,
            policy_microseconds_per_request=1e6 * policy_seconds / len(trace),
            rank=1 + num_ahead if rivals else None,
            ranked=num_ranked if rivals else None,
            best_builtin=min(rivals_here, key=lower_is_better).policy if rivals else None,
        )

    scorecards = {candidate: scorecard(candidate) for candidate in candidates}
    evaluated = [result_at(size_index, candidate) for size_index in range(len(sizes)) for candidate in candidates]
    warnings = overflow_warnings(size.row for size in evaluated)
    if not any(result.row.measures.recomputed_tokens for result in results_of[policy_set.lru]):
        warnings.append("LRU recomputes nothing at these sizes, so no policy can beat it on this trace.")
    if extras.curves:
        results += compare(scenario, policy_set, _sizes_for_the_plot(sizes), seed, jobs)
    delete_oldest_replays()
    flags = candidacy.flags | work.draws_given()
    if not extras.rivals:
        flags["no_rivals"] = ["--no-rivals"]
    winners = [candidate for candidate in candidates if scorecards[candidate].is_winner]
    return ReplayFindings(
        meta=EvaluationMeta(
            provenance=scenario.provenance(seed, warnings, flags),
            policy=", ".join(candidate.name for candidate in candidates),
            baseline=baseline.name,
            measure=criterion.name,
            intervals=bootstrap.method,
        ),
        summary=Verdicts.of(list(scorecards.values()), unchecked(trace)),
        results=evaluated,
        rivals=rivals,
        deploy=[launch_after_replay(winner, scenario.model) for winner in winners],
        scorecards=list(scorecards.values()),
        criterion=criterion,
        curves=[result.row for result in results],
    )


def _sizes_to_judge(scenario: ReplayScenario, candidacy: Candidacy) -> dict[int, str | None]:
    """Return the user's cache sizes, or else the default ones, each with the name of its pressure on the cache."""
    capacities = [setup.capacity for setup in candidacy.setups if setup.capacity is not None]
    if capacities:
        return dict.fromkeys(scenario.capacities(capacities))
    return {size: pressure for pressure, size in pressure_capacities(scenario.schedule).items()}


def _belady_check(candidate: PolicyFactory, schedule: Schedule) -> PolicyCheck:
    """Return the check against Belady. It has passed if it applies, since `compare` raises where a policy fails it."""
    if schedule.rules.belady_is_a_bound:
        passed = True
        detail = "at no size does it hit more blocks"
    else:
        passed = None
        detail = "Belady is no bound for a model that resumes at checkpoints"
    return PolicyCheck(check="does not beat Belady", passed=passed, detail=detail, candidate=candidate.name)


def _sizes_for_the_plot(sizes: list[int]) -> list[int]:
    """Return further sizes, around and between those that were judged."""
    finite = [size for size in sizes if size < UNLIMITED]
    if not finite:
        return []
    spread = np.geomspace(min(finite) / 1.5, max(finite) * 2, _CURVE_POINTS).tolist()
    return sorted({rounded_up(size) for size in spread} - set(sizes))


def _reruns(schedule: Schedule, results: list[PolicyResult], seed: int, jobs: int | None) -> list[Rerun]:
    """Replay a candidate again at each size: once on the whole trace, and twice with the trace's end cut off."""
    factory = results[0].factory

    def rerun(task: tuple[PolicyResult, int | None]) -> Rerun:
        result, num_requests = task
        again = schedule if num_requests is None else Schedule(schedule.trace.head(num_requests), schedule.rules)

        def first_change() -> str | None:
            hit_blocks = replay(again, factory, result.capacity, seed=seed).hit_blocks
            changed = hit_blocks != result.hit_blocks[:num_requests]
            if not changed.any():
                return None
            return f"request {np.argmax(changed)} hit differently at {result.capacity:,} blocks"

        if num_requests is None:
            return Rerun.watched([factory], first_change)
        return Rerun(whole=False, change=run_isolated([factory], first_change))

    tasks: list[tuple[PolicyResult, int | None]] = [(result, None) for result in results]
    for result, quarters in zip([*results, *results], cycle((1, 2, 3)), strict=False):
        tasks.append((result, max(len(schedule.trace) * quarters // 4, 1)))
    return parallel_map(rerun, tasks, jobs, "checking")
