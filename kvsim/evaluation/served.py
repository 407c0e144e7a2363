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
    TIME_BLOCKS,
    PairedRatio,
    draws_sessions,
    paired_ratio,
    seed_of,
)
from kvsim.evaluation.best_cap import best_cap
from kvsim.evaluation.candidates import Candidacy
from kvsim.evaluation.checks import Rerun, checks_of, on_other_traffic, side_files, unchecked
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
from kvsim.serving.sessions import on_an_idle_engine
from kvsim.serving.summary import SimulationSummary, summarise
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import IntervalOptions
from kvsim.trace.arrange import select, start_sessions
from kvsim.trace.trace import Starts, Trace

# A request starves if it waits for this share of the run, and this many times the baseline's longest wait.
_STARVED_SHARE, _STARVED_MULTIPLE = 0.25, 3
# What a winner may have given up.
_AT_STAKE = THROUGHPUT, GOODPUT, MEAN_TTFT, MEAN_TPOT, START_WAIT, P99_TURN_WAIT, SLOWDOWN


@dataclass(frozen=True)
class EvaluatedSetup:
    """An admission rule is also judged against `best_cap`. What it `gave_up` is against the baseline."""

    candidate: str
    row: SimulationRow = field(metadata=INLINE)
    judged: PairedRatio = field(metadata=INLINE)
    gave_up: list[Tradeoff]
    best_cap: str | None = field(metadata=IF_SET)
    against_best_cap: PairedRatio | None = field(metadata=IF_SET)


@dataclass(frozen=True)
class EngineEvaluationMeta:
    """`part` is the setting that the candidates fill: policy, router or admission."""

    simulation: SimulationSummary = field(metadata=INLINE)
    part: str
    candidates: list[str]
    baseline: str
    measure: str
    intervals: str


class EngineFindings(EvaluationFindings[EngineEvaluationMeta, EvaluatedSetup, SimulationRow]):
    """The rivals are the baseline's rows, one for each set-up."""


class EngineDraws(NamedTuple):
    """`measures[draw][setup]` has those of the whole simulation, and then of its halves if the draw has any."""

    measures: list[list[list[ServingMeasures]]]
    freedom: int
    method: str

    def values(self, criterion: Criterion, setup: int) -> np.ndarray:
        """Return one set-up's figures in the draws, as `paired_ratio` takes them."""
        figures = np.array([[criterion.of(part) for part in draw[setup]] for draw in self.measures])
        return figures[:, 0] if figures.shape[1] == 1 else figures


class _Tried(NamedTuple):
    row: SimulationRow
    same_as_baseline: bool
    reruns: list[Rerun]


def evaluate_in_engine(trace: Trace, candidacy: Candidacy, work: IntervalOptions) -> EngineFindings:
    workload, criterion, candidates = Workload(trace), candidacy.criterion, candidacy.candidates
    simulator, setups = FirstSightSimulator(work, candidacy.target, slowdowns=True), candidacy.setups
    given = simulator.scenarios(workload, setups)
    baselines = simulator.run(given, keep_requests=True)
    # A default duration grows where agents are kept waiting. For a paired figure, all get the baseline's, and
    # stop sooner only if they run out of sessions.
    cases = [
        replace(each.setup, duration=baseline.row.duration_seconds, warmup_seconds=baseline.row.warmup_seconds)
        for each, baseline in zip(given, baselines, strict=True)
    ]
    places = list(product(range(len(cases)), [*candidates, candidacy.baseline]))
    # A slowdown takes a second simulation, so it is left out wherever it cannot matter.
    sparing = replace(simulator, slowdowns=criterion == SLOWDOWN)
    judges_admission = candidacy.part == "admission"
    caps = {case: best_cap(sparing, workload, setup, criterion) for case, setup in enumerate(cases) if judges_admission}
    places += caps.items()
    scenarios = [simulator.scenario(workload, cases[case].changed({candidacy.part: own})) for case, own in places]
    simulator.compile(scenarios, runs=work.draws + 2)
    scenario_at = dict(zip(places, map(simulator.ready, scenarios), strict=True))

    def attempt(place: tuple[int, PolicyFactory]) -> _Tried:
        scenario = scenario_at[place]
        first = simulator.simulate(scenario, keep_requests=True)
        load = scenario.load
        if first.row.duration_seconds is not None:
            load = replace(load, duration=first.row.duration_seconds, warmup=first.row.warmup_seconds or 0.0)
        as_it_ran = replace(scenario, load=load)
        again = Rerun.watched(
            [place[1], *parts_of(scenario)], lambda: _difference(first.arrivals, per_request(serve_scenario(as_it_ran)))
        )
        same = not _difference(first.arrivals, baselines[place[0]].arrivals)
        return _Tried(first.row, same, [again, *_cut_reruns(scenario)])

    entries = list(product(range(len(cases)), candidates))
    tried = dict(zip(entries, parallel_map(attempt, entries, work.jobs, "checking"), strict=True))
    with on_other_traffic(side_files(rerun for each in tried.values() for rerun in each.reruns)):
        draws = draw_measures(simulator, workload, [each.setup for each in scenarios], work.draws)
    rows = {place: each.row for place, each in tried.items()}
    rows |= {(case, candidacy.baseline): each.row for case, each in enumerate(baselines)}
    rows |= {place: sparing.simulate(scenario_at[place]).row for place in caps.items()}

    def paired(case: int, own: PolicyFactory, other: PolicyFactory, by: Criterion) -> PairedRatio:
        value, baseline = (by.of(rows[case, each].measures) for each in (own, other))
        drawn, baseline_drawn = (draws.values(by, places.index((case, each))) for each in (own, other))
        return paired_ratio(by, value, baseline, drawn, baseline_drawn, draws.freedom)

    def ratio(case: int, own: PolicyFactory, other: PolicyFactory) -> PairedRatio:
        found = paired(case, own, other, criterion)
        starving = found.verdict == BETTER and _starves(rows[case, own], rows[case, other])
        return replace(found, verdict=MIXED) if starving else found

    def scorecard(own: PolicyFactory) -> Scorecard:
        attempts = [tried[case, own] for case in range(len(cases))]
        reruns = [rerun for each in attempts for rerun in each.reruns]
        return Scorecard(
            name=own.name,
            checks=checks_of(own, reruns, "simulation", "request's timing"),
            ratios=[ratio(case, own, candidacy.baseline) for case in range(len(cases))],
            twin=candidacy.baseline.name if all(each.same_as_baseline for each in attempts) else None,
            oracle_hints=bool(trace.origin.oracle_hints),
            side_files=side_files(reruns),
        )

    scorecards = {own: scorecard(own) for own in candidates}

    def result(case: int, own: PolicyFactory) -> EvaluatedSetup:
        card, cap, to_cap = scorecards[own], caps.get(case), None
        if cap:
            to_cap = ratio(case, own, cap)
            to_cap = replace(to_cap, verdict=card.worded(to_cap.verdict))
        at_stake = _AT_STAKE if card.won(case) else ()
        gave_up = tradeoffs({each: paired(case, own, candidacy.baseline, each) for each in at_stake})
        return EvaluatedSetup(own.name, rows[case, own], card.ratio(case), gave_up, cap.name if cap else None, to_cap)

    results = [result(*entry) for entry in entries]
    rivals = [baseline.row for baseline in baselines]
    simulation = summarise(
        given, [*rivals, *(each.row for each in results)], candidacy.flags | work.draws_given(), candidacy.target
    )
    if criterion == THROUGHPUT and not setups[0].agents:
        simulation.provenance.warnings.append("Without --agents, the trace's own times set most of the throughput.")
    names = [own.name for own in candidates]
    meta = EngineEvaluationMeta(
        simulation, candidacy.part, names, candidacy.baseline.name, criterion.name, draws.method
    )
    listed = list(scorecards.values())
    return EngineFindings(meta, Verdicts.of(listed, unchecked(trace)), results, rivals, listed, criterion)


def _starves(row: SimulationRow, baseline: SimulationRow) -> bool:
    """A percentile or a rate does not see a few requests that are left waiting, and even a mean may not.

    What is rejected is the same for both, since no policy or rule has a say in that.
    """
    own, longest = row.measures, row.measures.max_ttft_seconds or 0
    seconds = row.duration_seconds or 3600 * (own.requests - own.rejected) / own.requests_per_hour
    return longest > max(_STARVED_SHARE * seconds, _STARVED_MULTIPLE * (baseline.measures.max_ttft_seconds or 0))


def draw_measures(
    simulator: FirstSightSimulator, workload: Workload, setups: Sequence[Setup], draws: int
) -> EngineDraws:
    """In one draw, every set-up gets the same sessions in the same order, and the same seed."""
    trace = workload.trace
    seated = bool(setups[0].agents)
    by_session = seated or draws_sessions(trace)
    blocks = min(TIME_BLOCKS, len(trace))

    def play(draw: int) -> list[list[ServingMeasures]]:
        seed = seed_of(simulator.work.seed, draw)
        # Agents take their order of sessions from the seed, and their halves come from the one simulation.
        workloads = [workload]
        if by_session and not seated:
            workloads = [Workload(each) for each in (*reshuffled(trace, seed), *reshuffled(trace, seed, parts=2))]
        weights = np.random.default_rng(seed).multinomial(blocks, np.full(blocks, 1 / blocks))

        def measured(setup: Setup, own: Workload) -> list[ServingMeasures]:
            scenario = simulator.ready(simulator.scenario(own, setup, seed))
            served = simulator.serve(scenario)
            idle = on_an_idle_engine(scenario, served) if simulator.slowdowns else None
            if not by_session:
                block = served.jobs["row"].astype(np.int64) * blocks // len(trace)
                served = replace(served, jobs=np.repeat(served.jobs, weights[block]))
            parts = [served, *_halves_in_time(served)] if seated else [served]
            return [measure(part, simulator.target, idle) for part in parts]

        return [[part for own in workloads for part in measured(setup, own)] for setup in setups]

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
    """Up to any moment, all must happen as it did if the requests that arrive later are taken out of the trace."""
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
        return Rerun(False, f"arrival {np.argmax(changed)} was served differently" if changed.any() else None)

    return [rerun(taken[len(taken) * quarters // 4]) for quarters in (1, 2, 3)]


def _known_by(jobs: np.ndarray, moment: int, holds: bool) -> np.ndarray:
    times = [jobs[name] for name in ("arrival", "scheduled", "first_token", "finish")]
    # A router may have held a request past the moment, so its replica is known only once it has been admitted.
    replica = np.where(jobs["scheduled"] <= moment, jobs["replica"], -1) if holds else jobs["replica"]
    return np.array([replica, *(np.where(each <= moment, each, -1) for each in times)])
