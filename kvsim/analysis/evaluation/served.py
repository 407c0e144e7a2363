"""Judges eviction policies, routers or admission rules inside an engine, in each set-up."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from kvsim.analysis.criteria import THROUGHPUT, Criterion
from kvsim.analysis.evaluation.checks import Rerun, checks_of, on_other_traffic, side_files, unchecked
from kvsim.analysis.evaluation.contest import Contest
from kvsim.analysis.evaluation.verdicts import EvaluationFindings, Scorecard, Verdicts
from kvsim.analysis.intervals import FEWEST_SESSIONS, TIME_BLOCKS, PairedRatio, draws_sessions, paired_ratio, seed_of
from kvsim.analysis.simulation.run import (
    Simulated,
    SimulationRow,
    SimulationSummary,
    simulate_all,
    simulate_one,
    summarise,
)
from kvsim.analysis.simulation.scenarios import Scenario, Scenarios, plan_scenarios
from kvsim.parallel import parallel_map
from kvsim.plain import INLINE
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.prepare import prepare
from kvsim.serving.engine.serve import serve
from kvsim.serving.measures import measure
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import IntervalOptions, ServingOptions
from kvsim.trace.arrange import redraw, select, start_sessions
from kvsim.trace.trace import Starts, Trace


@dataclass(frozen=True)
class EvaluatedSetup:
    candidate: str
    row: SimulationRow = field(metadata=INLINE)
    judged: PairedRatio = field(metadata=INLINE)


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
    """`values` goes by draw, and then by scenario."""

    values: np.ndarray
    freedom: int
    method: str


class _Tried(NamedTuple):
    row: SimulationRow
    same_as_baseline: bool
    reruns: list[Rerun]


def evaluate_in_engine(
    trace: Trace, contest: Contest, serving: ServingOptions, work: IntervalOptions
) -> EngineFindings:
    workload, criterion, candidates = Workload(trace), contest.criterion, contest.candidates
    planned = plan_scenarios(workload, serving)
    baselines = simulate_all(planned, planned.each, work, keep_requests=True)
    cases = [_timed_like(case, baseline.row) for case, baseline in zip(planned.each, baselines, strict=True)]
    places = list(product(range(len(cases)), [*candidates, contest.baseline]))
    scenarios = _compiled(planned, [_filled(cases[case], contest.part, own) for case, own in places], work)
    scenario_at = dict(zip(places, scenarios, strict=True))

    def attempt(place: tuple[int, PolicyFactory]) -> _Tried:
        scenario = scenario_at[place]
        first = simulate_one(workload, scenario, work.seed, keep_requests=True)
        again = Rerun.watched(place[1], lambda: _difference(first, simulate_one(workload, scenario, work.seed, True)))
        same = not _difference(first, baselines[place[0]])
        return _Tried(first.row, same, [again, *_cut_reruns(workload, scenario, work.seed)])

    entries = list(product(range(len(cases)), candidates))
    tried = dict(zip(entries, parallel_map(attempt, entries, work.jobs, "checking"), strict=True))
    with on_other_traffic(side_files(rerun for each in tried.values() for rerun in each.reruns)):
        draws = draw_values(workload, scenarios, criterion, work)
    drawn_at = dict(zip(places, draws.values.T, strict=True))

    def ratio(case: int, own: PolicyFactory) -> PairedRatio:
        values = criterion.of(tried[case, own].row.measures), criterion.of(baselines[case].row.measures)
        return paired_ratio(criterion, *values, drawn_at[case, own], drawn_at[case, contest.baseline], draws.freedom)

    def scorecard(own: PolicyFactory) -> Scorecard:
        attempts = [tried[case, own] for case in range(len(cases))]
        reruns = [rerun for each in attempts for rerun in each.reruns]
        return Scorecard(
            own.name,
            checks_of(own, reruns, "simulation", "request's timing"),
            [ratio(case, own) for case in range(len(cases))],
            contest.baseline.name if all(each.same_as_baseline for each in attempts) else None,
            bool(trace.origin.oracle_hints),
            side_files(reruns),
        )

    scorecards = {own: scorecard(own) for own in candidates}
    results = [EvaluatedSetup(own.name, tried[case, own].row, scorecards[own].ratio(case)) for case, own in entries]
    rivals = [baseline.row for baseline in baselines]
    simulation = summarise(planned, serving, work.seed, [*rivals, *(each.row for each in results)])
    if criterion == THROUGHPUT and not serving.agents:
        simulation.setup.warnings.append("Without --agents, the trace's own times set most of the throughput.")
    names = [own.name for own in candidates]
    meta = EngineEvaluationMeta(simulation, contest.part, names, contest.baseline.name, criterion.name, draws.method)
    listed = list(scorecards.values())
    return EngineFindings(meta, Verdicts.of(listed, unchecked(trace)), results, rivals, listed, criterion)


def _filled(scenario: Scenario, part: str, factory: PolicyFactory) -> Scenario:
    setting: Any = {part: factory}
    return replace(scenario, engine=replace(scenario.engine, **setting))


def _timed_like(scenario: Scenario, row: SimulationRow) -> Scenario:
    """A default duration grows where agents are kept waiting. For a paired figure, all must get the same."""
    duration, warmup = row.duration_seconds or 0.0, row.warmup_seconds or 0.0
    return replace(scenario, load=replace(scenario.load, duration=duration, warmup=warmup, least_requests=0))


def _compiled(planned: Scenarios, scenarios: Sequence[Scenario], work: IntervalOptions) -> list[Scenario]:
    def ready(policy: PolicyFactory) -> PolicyFactory:
        loads = (each.load for each in scenarios if each.engine.policy is policy)
        requests = (work.draws + 2) * sum(map(planned.workload.expected_requests, loads))
        return policy if policy.offline else prepare(policy, planned.sizing.schedule, requests, work.compile)

    policies = {policy: ready(policy) for policy in dict.fromkeys(each.engine.policy for each in scenarios)}
    return [_filled(each, "policy", policies[each.engine.policy]) for each in scenarios]


def draw_values(
    workload: Workload, scenarios: Sequence[Scenario], criterion: Criterion, work: IntervalOptions
) -> EngineDraws:
    """In one draw, every scenario gets the same sessions and the same seed."""
    trace, seated = workload.trace, bool(scenarios[0].load.agents)
    by_session = trace.sessions >= FEWEST_SESSIONS if seated else draws_sessions(trace)
    blocks = 1 if seated or by_session else min(TIME_BLOCKS, len(trace))

    def play(draw: int) -> list[float]:
        seed, own = seed_of(work.seed, draw), workload
        random = np.random.default_rng(seed)
        if by_session and seated:
            own = Workload(select(trace, random.choice(np.unique(trace.session), trace.sessions)))
        elif by_session:
            own = Workload(redraw(trace, seed))
        weights = random.multinomial(blocks, np.full(blocks, 1 / blocks))

        def value(scenario: Scenario) -> float:
            served = serve(own, scenario.engine, scenario.load, seed)
            if blocks > 1:
                block = served.jobs["row"].astype(np.int64) * blocks // len(trace)
                served = replace(served, jobs=np.repeat(served.jobs, weights[block]))
            return criterion.of(measure(served, scenario.engine.replicas))

        return [value(scenario) for scenario in scenarios]

    values = np.array(parallel_map(play, range(work.draws), work.jobs, "drawing"))
    if by_session:
        method = f"{work.draws} draws of {trace.sessions:,} sessions and {'a seed' if seated else 'their start times'}"
        return EngineDraws(values, min(work.draws, trace.sessions) - 1, method)
    if seated:
        return EngineDraws(values, work.draws - 1, f"{work.draws} seeds on these few sessions")
    return EngineDraws(values, blocks - 1, f"{work.draws} draws of a seed and {blocks} blocks of time")


def _difference(first: Simulated, second: Simulated) -> str | None:
    same = all(map(np.array_equal, first.requests.values(), second.requests.values()))
    return None if same else "requests were served differently"


def _cut_reruns(workload: Workload, scenario: Scenario, seed: int) -> list[Rerun]:
    """Up to any moment, all must happen as it did if the requests that arrive later are taken out of the trace."""
    engine, load = scenario.engine, scenario.load
    if load.agents:
        # Agents play a session many times, so none of its requests lies wholly in the future. In their place,
        # sessions are played once and all at once: twice as many, since they start small and are not replaced.
        sessions = np.unique(workload.trace.session[~workload.rejected(engine.capacity, engine.max_model_len)])
        chosen = select(workload.trace, np.resize(sessions, 2 * load.agents))
        workload, load = Workload(start_sessions(chosen, Starts("stagger", 0))), Load(closed=True, max_gap=load.max_gap)
    trace, jobs = workload.trace, serve(workload, engine, load, seed).jobs
    taken = jobs["arrival"][jobs["replica"] >= 0]

    def rerun(moment: int) -> Rerun:
        early = jobs[jobs["arrival"] <= moment]
        rows = np.sort(early["row"])
        start = trace.take(rows, chains=trace.chains.take(rows).balanced())
        again = serve(Workload(start), engine, load, seed).jobs
        changed = (_known_by(early, moment) != _known_by(again, moment)).any(axis=0)
        return Rerun(False, f"arrival {np.argmax(changed)} was served differently" if changed.any() else None)

    return [rerun(taken[len(taken) * quarters // 4]) for quarters in (1, 2, 3)]


def _known_by(jobs: np.ndarray, moment: int) -> np.ndarray:
    times = [jobs[name] for name in ("arrival", "scheduled", "first_token", "finish")]
    return np.array([jobs["replica"], *(np.where(each <= moment, each, -1) for each in times)])
