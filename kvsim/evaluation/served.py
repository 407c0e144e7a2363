"""Judges eviction policies, routers or admission rules inside an engine, in each set-up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from kvsim.analysis.criteria import (
    GOODPUT,
    MEAN_TPOT,
    MEAN_TTFT,
    P99_TURN_WAIT,
    SLOWDOWN,
    START_WAIT,
    THROUGHPUT,
    Criterion,
)
from kvsim.analysis.halves import reshuffled
from kvsim.analysis.intervals import (
    BETTER,
    NUM_PERIODS,
    PairedRatio,
    draws_sessions,
    paired_ratio,
    seed_of,
)
from kvsim.errors import KvsimError
from kvsim.evaluation.best_cap import best_cap
from kvsim.evaluation.candidates import Candidacy
from kvsim.evaluation.checks import Rerun, checks_of, on_other_traffic, side_files, unchecked
from kvsim.evaluation.deploying import WinnerLaunch, launch_after_simulation
from kvsim.evaluation.training import declared_training
from kvsim.evaluation.unseen import FirstSightSimulator, parts_of, playable_sessions, serve_isolated
from kvsim.evaluation.verdicts import MIXED, EvaluationFindings, Scorecard, Tradeoff, Verdicts, tradeoffs
from kvsim.parallel import parallel_map
from kvsim.plain import IF_SET, INLINE
from kvsim.policy.loader import PolicyFactory
from kvsim.serving.config import Setup
from kvsim.serving.engine.serve import Served
from kvsim.serving.measures import ServingMeasures, measure, per_request
from kvsim.serving.run import SimulationRow, serve_scenario
from kvsim.serving.scenario import Scenario
from kvsim.serving.sessions import idle_engine_times
from kvsim.serving.summary import SimulationSummary, summarise
from kvsim.serving.tiers import TIERS
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import IntervalOptions
from kvsim.trace.arrange import select, start_sessions
from kvsim.trace.trace import Starts, Trace

# A request starves if it waits for this share of the simulation, and this many times the baseline's longest wait.
_STARVED_SHARE = 0.25
_STARVED_MULTIPLE = 3
# The measures in which a winner may have paid for its win.
_AT_STAKE = THROUGHPUT, GOODPUT, MEAN_TTFT, MEAN_TPOT, START_WAIT, P99_TURN_WAIT, SLOWDOWN


@dataclass(frozen=True, kw_only=True)
class EvaluatedSetup:
    """One candidate's result in one set-up, against the baseline. An admission rule also meets `best_cap`."""

    candidate: str
    row: SimulationRow = field(metadata=INLINE)
    judged: PairedRatio = field(metadata=INLINE)
    gave_up: list[Tradeoff]
    best_cap: str | None = field(metadata=IF_SET)
    against_best_cap: PairedRatio | None = field(metadata=IF_SET)


@dataclass(frozen=True, kw_only=True)
class EngineEvaluationMeta:
    """What was judged against what, and in which engine. `part` is the setting that the candidates fill."""

    simulation: SimulationSummary = field(metadata=INLINE)
    part: str
    candidates: list[str]
    baseline: str
    measure: str
    intervals: str


class EngineFindings(EvaluationFindings[EngineEvaluationMeta, EvaluatedSetup, SimulationRow]):
    """An evaluation in an engine. The rivals are the baseline's rows, one for each set-up."""


class EngineDraws(NamedTuple):
    """The simulations behind the intervals.

    `measures[draw][setup]` lists the measures of the whole simulation, and then of its halves if the draw has any.
    `degrees_of_freedom` is for Student's t, and `method` describes the draws to the user.
    """

    measures: list[list[list[ServingMeasures]]]
    degrees_of_freedom: int
    method: str

    def values(self, criterion: Criterion, setup: int) -> np.ndarray:
        """Return one set-up's figures in the draws, as `paired_ratio` takes them."""
        figures = np.array([[criterion.of(part) for part in draw[setup]] for draw in self.measures])
        return figures[:, 0] if figures.shape[1] == 1 else figures


class _Checked(NamedTuple):
    """A candidate's simulation in one set-up, with the reruns that check it."""

    row: SimulationRow
    same_as_baseline: bool
    reruns: list[Rerun]


def evaluate_in_engine(trace: Trace, candidacy: Candidacy, work: IntervalOptions) -> EngineFindings:
    """Simulate the candidates and their baseline in each set-up, check the candidates, and give each a verdict."""
    workload = Workload(trace)
    criterion = candidacy.criterion
    candidates = candidacy.candidates
    training_of = {candidate: declared_training(candidate, trace) for candidate in candidates}
    simulator = FirstSightSimulator(work, candidacy.target, slowdowns=True)
    baseline_scenarios = simulator.scenarios(workload, candidacy.setups)
    _check_tier_exists(candidacy.part, baseline_scenarios)
    baselines = simulator.run(baseline_scenarios, keep_requests=True)
    # A default duration grows where agents are kept waiting. For a paired figure, all get the baseline's, and
    # stop sooner only if they run out of sessions.
    setups = [
        replace(scenario.setup, duration=baseline.row.duration_seconds, warmup_seconds=baseline.row.warmup_seconds)
        for scenario, baseline in zip(baseline_scenarios, baselines, strict=True)
    ]
    # A case is the index of a set-up, and an entry is a case with the policy or rule that is tried in it.
    cases = range(len(setups))
    entries = list(product(cases, [*candidates, candidacy.baseline]))
    # A slowdown takes a second simulation, so it is left out wherever it cannot matter.
    cap_simulator = replace(simulator, slowdowns=criterion == SLOWDOWN)
    caps = {}
    if candidacy.part == "admission":
        caps = {case: best_cap(cap_simulator, workload, setups[case], criterion) for case in cases}
    entries += caps.items()
    scenarios = [simulator.scenario(workload, setups[case].changed({candidacy.part: rule})) for case, rule in entries]
    simulator.compile(scenarios, runs=work.draws + 2)
    scenario_of = dict(zip(entries, map(simulator.ready, scenarios), strict=True))

    def simulate_and_check(entry: tuple[int, PolicyFactory]) -> _Checked:
        case, candidate = entry
        scenario = scenario_of[entry]
        first = simulator.simulate(scenario, keep_requests=True)
        load = scenario.load
        if first.row.duration_seconds is not None:
            load = replace(load, duration=first.row.duration_seconds, warmup=first.row.warmup_seconds or 0.0)
        as_it_ran = replace(scenario, load=load)
        repeat = Rerun.watched(
            [candidate, *parts_of(scenario)],
            lambda: _difference(first.arrivals, per_request(serve_scenario(as_it_ran))),
        )
        return _Checked(
            row=first.row,
            same_as_baseline=not _difference(first.arrivals, baselines[case].arrivals),
            reruns=[repeat, *_cut_reruns(scenario)],
        )

    candidate_entries = list(product(cases, candidates))
    outcomes = parallel_map(simulate_and_check, candidate_entries, work.jobs, "checking")
    checked = dict(zip(candidate_entries, outcomes, strict=True))
    with on_other_traffic(side_files(rerun for outcome in outcomes for rerun in outcome.reruns)):
        draws = draw_measures(simulator, workload, [scenario.setup for scenario in scenarios], work.draws)
    rows = {entry: outcome.row for entry, outcome in checked.items()}
    rows |= {(case, candidacy.baseline): baselines[case].row for case in cases}
    rows |= {entry: cap_simulator.simulate(scenario_of[entry]).row for entry in caps.items()}

    def ratio_in(measure: Criterion, case: int, candidate: PolicyFactory, rival: PolicyFactory) -> PairedRatio:
        return paired_ratio(
            measure,
            measure.of(rows[case, candidate].measures),
            measure.of(rows[case, rival].measures),
            draws.values(measure, entries.index((case, candidate))),
            draws.values(measure, entries.index((case, rival))),
            draws.degrees_of_freedom,
        )

    def judge(case: int, candidate: PolicyFactory, rival: PolicyFactory) -> PairedRatio:
        ratio = ratio_in(criterion, case, candidate, rival)
        if ratio.verdict == BETTER and _starves(rows[case, candidate], rows[case, rival]):
            return replace(ratio, verdict=MIXED)
        return ratio

    def scorecard(candidate: PolicyFactory) -> Scorecard:
        reruns = [rerun for case in cases for rerun in checked[case, candidate].reruns]
        is_the_baseline = all(checked[case, candidate].same_as_baseline for case in cases)
        return Scorecard(
            name=candidate.name,
            checks=checks_of(candidate, reruns, training_of[candidate], "simulation", "request's timing"),
            ratios=[judge(case, candidate, candidacy.baseline) for case in cases],
            twin=candidacy.baseline.name if is_the_baseline else None,
            oracle_hints=bool(trace.origin.oracle_hints),
            side_files=[] if training_of[candidate] else side_files(reruns),
        )

    scorecards = {candidate: scorecard(candidate) for candidate in candidates}

    def result(case: int, candidate: PolicyFactory) -> EvaluatedSetup:
        card = scorecards[candidate]
        cap = caps.get(case)
        against_cap = None
        if cap:
            against_cap = judge(case, candidate, cap)
            against_cap = replace(against_cap, verdict=card.worded(against_cap.verdict))
        at_stake = _AT_STAKE if card.won(case) else ()
        return EvaluatedSetup(
            candidate=candidate.name,
            row=rows[case, candidate],
            judged=card.ratio(case),
            gave_up=tradeoffs(
                {measure: ratio_in(measure, case, candidate, candidacy.baseline) for measure in at_stake}
            ),
            best_cap=cap.name if cap else None,
            against_best_cap=against_cap,
        )

    def launch(winner: PolicyFactory) -> WinnerLaunch:
        first_won = next(filter(scorecards[winner].won, cases))
        return launch_after_simulation(winner, candidacy.part, scenario_of[first_won, winner])

    results = [result(case, candidate) for case, candidate in candidate_entries]
    rivals = [baseline.row for baseline in baselines]
    all_rows = [*rivals, *(evaluated.row for evaluated in results)]
    simulation = summarise(baseline_scenarios, all_rows, candidacy.flags | work.draws_given(), candidacy.target)
    if criterion == THROUGHPUT and not setups[0].agents:
        simulation.provenance.warnings.append("Without --agents, the trace's own times set most of the throughput.")
    return EngineFindings(
        meta=EngineEvaluationMeta(
            simulation=simulation,
            part=candidacy.part,
            candidates=[candidate.name for candidate in candidates],
            baseline=candidacy.baseline.name,
            measure=criterion.name,
            intervals=draws.method,
        ),
        summary=Verdicts.of(list(scorecards.values()), unchecked(trace)),
        results=results,
        rivals=rivals,
        deploy=[launch(candidate) for candidate in candidates if scorecards[candidate].is_winner],
        scorecards=list(scorecards.values()),
        criterion=criterion,
    )


def _check_tier_exists(part: str, scenarios: Sequence[Scenario]) -> None:
    """Raise if the candidates are policies for a tier that some scenario lacks."""
    for kind in TIERS:
        if kind.policy_setting == part and not all(part in scenario.engine.policies for scenario in scenarios):
            raise KvsimError(f"--tier {kind.name} needs {kind.size_flag}, with a size above 0")


def _starves(row: SimulationRow, baseline: SimulationRow) -> bool:
    """Return whether some request waited far too long, which a percentile, a rate or even a mean may not show.

    Rejections need no check: no policy or rule has a say in them, so they are the same as the baseline's.
    """
    measures = row.measures
    longest_wait = measures.max_ttft_seconds or 0
    baseline_longest_wait = baseline.measures.max_ttft_seconds or 0
    duration = row.duration_seconds or 3600 * (measures.requests - measures.rejected) / measures.requests_per_hour
    return longest_wait > max(_STARVED_SHARE * duration, _STARVED_MULTIPLE * baseline_longest_wait)


def draw_measures(
    simulator: FirstSightSimulator, workload: Workload, setups: Sequence[Setup], draws: int
) -> EngineDraws:
    """Simulate each set-up on redrawn traffic. Within a draw, all get the same sessions in order, and the same seed."""
    trace = workload.trace
    seated = bool(setups[0].agents)
    by_session = seated or draws_sessions(trace)
    blocks = min(NUM_PERIODS, len(trace))

    def play(draw: int) -> list[list[ServingMeasures]]:
        seed = seed_of(simulator.work.seed, draw)
        # Agents take their order of sessions from the seed, and their halves come from the one simulation.
        workloads = [workload]
        if by_session and not seated:
            workloads = [Workload(drawn) for drawn in (*reshuffled(trace, seed), *reshuffled(trace, seed, parts=2))]
        weights = np.random.default_rng(seed).multinomial(blocks, np.full(blocks, 1 / blocks))

        def measured(setup: Setup, drawn: Workload) -> list[ServingMeasures]:
            scenario = simulator.ready(simulator.scenario(drawn, setup, seed))
            served = simulator.serve(scenario)
            idle = idle_engine_times(scenario, served) if simulator.slowdowns else None
            if not by_session:
                block = served.jobs["row"].astype(np.int64) * blocks // len(trace)
                served = replace(served, jobs=np.repeat(served.jobs, weights[block]))
            parts = [served, *_halves_in_time(served)] if seated else [served]
            return [measure(part, simulator.target, idle) for part in parts]

        return [[part for drawn in workloads for part in measured(setup, drawn)] for setup in setups]

    values = parallel_map(play, range(draws), simulator.work.jobs, "drawing")
    if by_session:
        method = f"{draws} draws of {trace.sessions:,} sessions and {'a seed' if seated else 'their start times'}"
        return EngineDraws(values, min(draws, trace.sessions) - 1, method)
    return EngineDraws(values, blocks - 1, f"{draws} draws of a seed and {blocks} blocks of time")


def _halves_in_time(served: Served) -> list[Served]:
    """Return a simulation under agents as if only the first half of its time was measured, and only the second."""
    jobs = served.jobs
    load = served.load
    early_load = replace(load, duration=load.duration / 2)
    late_load = replace(early_load, warmup=load.warmup + early_load.duration)
    middle = early_load.measured_us[1]
    early_jobs = jobs[jobs["arrival"] < middle]
    for moment in ("scheduled", "first_token", "finish"):
        early_jobs[moment][early_jobs[moment] >= middle] = -1
    return [replace(served, jobs=early_jobs, load=early_load), replace(served, load=late_load)]


def _difference(first: dict[str, np.ndarray], second: dict[str, np.ndarray]) -> str | None:
    """Compare two results of `per_request`, and return None if they are the same."""
    same = all(map(np.array_equal, first.values(), second.values()))
    return None if same else "requests were served differently"


def _cut_reruns(scenario: Scenario) -> list[Rerun]:
    """Simulate the trace with its end cut off at three moments. Up to each, everything must happen as it did before."""
    if agents := scenario.load.agents:
        # What agents play depends on which sessions the trace has, so it cannot be cut. In their place, sessions
        # are played all at once: twice as many, since they start small and are not replaced.
        chosen = select(scenario.workload.trace, playable_sessions(scenario)[: 2 * agents])
        all_at_once = Workload(start_sessions(chosen, Starts("stagger", 0)))
        scenario = replace(scenario, workload=all_at_once, load=Load(closed=True, max_gap=scenario.load.max_gap))
    trace = scenario.workload.trace
    jobs = serve_isolated(scenario).jobs
    taken = jobs["arrival"][jobs["replica"] >= 0]

    holds = "route_held" in scenario.engine.router.overridden

    def rerun(moment: int) -> Rerun:
        early = jobs[jobs["arrival"] <= moment]
        rows = np.sort(early["row"])
        start = trace.take(rows, chains=trace.chains.take(rows).balanced())
        again = serve_isolated(replace(scenario, workload=Workload(start))).jobs
        changed = (_known_by(early, moment, holds) != _known_by(again, moment, holds)).any(axis=0)
        change = f"arrival {np.argmax(changed)} was served differently" if changed.any() else None
        return Rerun(whole=False, change=change)

    return [rerun(taken[len(taken) * quarters // 4]) for quarters in (1, 2, 3)]


def _known_by(jobs: np.ndarray, moment: int, holds: bool) -> np.ndarray:
    """Return each request's replica and times as far as they were known at `moment`, with -1 for the rest."""
    times = [jobs[name] for name in ("arrival", "scheduled", "first_token", "finish")]
    # A router may have held a request past the moment, so its replica is known only once it has been admitted.
    replica = np.where(jobs["scheduled"] <= moment, jobs["replica"], -1) if holds else jobs["replica"]
    return np.array([replica, *(np.where(time <= moment, time, -1) for time in times)])
