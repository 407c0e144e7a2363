"""The cheapest combination of changes that brings today's service to a target, by the search of `plan`."""

from dataclasses import dataclass, replace

from kvsim.analysis.levers.in_engine import Change, host_gib
from kvsim.analysis.planning.designs import MEMORY_STEPS, Design, Family, Space
from kvsim.analysis.planning.runs import SHORT, Run, Runs
from kvsim.analysis.planning.search import Search, holds
from kvsim.progress import progress
from kvsim.provenance import repeating_flags
from kvsim.serving.config import MOST_REPLICAS, Setup
from kvsim.serving.scenario import Scenario

_MOST_GROWTH = 16


@dataclass(frozen=True)
class RemedyStep:
    """Its figures and `flags` are with all the steps before it. What is `extra_` is over today's."""

    lever: str
    words: str
    engine_flags: dict[str, str]
    may_change_quality: bool
    mean_ttft_seconds: float | None
    p90_ttft_seconds: float | None
    p90_tpot_seconds: float | None
    requests_per_hour: float
    extra_replicas: int
    extra_gpus: int | None
    extra_host_gib: float | None
    flags: list[str]


@dataclass(frozen=True)
class Remedy:
    """Unless `is_met`, the steps lead to the nearest miss. `flags` are those of the last."""

    ttft_seconds: float | None
    tpot_seconds: float | None
    is_met_today: bool
    is_met: bool
    steps: list[RemedyStep]
    flags: list[str]


def find_remedy(runs: Runs, setup: Setup) -> Remedy:
    """GPUs come last, and only if nothing else will do. Host memory is spared next."""
    today, target = runs.scenario(setup), runs.target
    is_met_today = not today.rejected and runs.strain(Run(setup)) <= 1 and holds(runs, setup)
    steps, best = [], None
    if not (is_met_today or today.rejected):
        workers, ranks = _workers(setup), max(today.engine.ranks, today.engine.entry.ranks)
        most = max(min(_MOST_GROWTH * workers, MOST_REPLICAS // ranks), workers)
        family = Family(setup, workers, most, setup.prefill_replicas / workers)
        # A limit on sequences keeps any TPOT by making requests queue, so it needs a TTFT to answer to.
        space = Space(runs, {"prefill_replicas", *["max_num_seqs"] * (not target.ttft)})
        search = Search(space, lambda design: design.workers + design.memory / (MEMORY_STEPS + 1))
        with progress("combining the levers", None):
            best = search.cheapest([family], workers + MEMORY_STEPS / (MEMORY_STEPS + 1))
            goal = _without_a_needless_router(space, best) if best else search.nearest_miss()
            steps = _steps(space, goal, today) if goal else []
    flags = steps[-1].flags if steps else repeating_flags(runs.workload.trace, today.seed, setup.given())
    # With no step, the search has come back to today's set-up.
    return Remedy(
        target.ttft, target.tpot, is_met_today or bool(best and not steps), is_met_today or bool(best), steps, flags
    )


def _workers(setup: Setup) -> int:
    return setup.replicas + setup.prefill_replicas


def _without_a_needless_router(space: Space, design: Design) -> Design:
    setup = space.setup(without := design.choosing("router", None))
    return without if space.runs.strain(Run(setup)) <= 1 and holds(space.runs, setup) else design


def _steps(space: Space, goal: Design, today: Scenario) -> list[RemedyStep]:
    """Each is the one that gains most, given those before it."""
    built, runs = space.build(goal), space.runs
    assert built
    design, left = Design(goal.family, goal.family.fewest, goal.prefill_share), dict(built.changes)

    def taking(lever: str) -> Design:
        if lever == goal.memory_lever:
            return replace(design, memory=goal.memory, memory_lever=lever)
        return design.choosing(lever, dict(goal.choices)[lever])

    steps = []
    # A router or a pool may change nothing until there is a second replica, and then it comes with that.
    while possible := {name: each for name in left if name in _changes(space, each := taking(name))}:
        strains = runs.strains(Run(space.setup(each), SHORT) for each in possible.values())
        lever = min(zip(strains, possible, strict=True))[1]
        design = possible[lever]
        del left[lever]
        steps.append(_step(space, design, today, lever, _changes(space, design)[lever]))
    if goal.workers > design.workers:
        sized = goal.sized
        words = f"{sized.replicas:,} replicas"
        words = (
            f"{sized.prefill_replicas:,} prefill and {sized.replicas:,} decode workers" if goal.prefill_share else words
        )
        words = " and ".join([words, *(change.words for change in left.values())])
        flags = {engine: flag for change in left.values() for engine, flag in change.engine_flags.items()}
        steps.append(_step(space, goal, today, "more_replicas", Change({}, None, words, flags)))
    return steps


def _changes(space: Space, design: Design) -> dict[str, Change]:
    return dict(built.changes) if (built := space.build(design)) else {}


def _step(space: Space, design: Design, today: Scenario, lever: str, change: Change) -> RemedyStep:
    scenario = space.scenario(design)
    (row,) = space.runs.rows([Run(scenario.setup)])
    memory = (host_gib(scenario) or 0) - (host_gib(today) or 0)
    return RemedyStep(
        lever,
        change.words,
        change.engine_flags,
        change.may_change_quality,
        row.measures.mean_ttft_seconds,
        row.measures.p90_ttft_seconds,
        row.measures.p90_tpot_seconds,
        row.measures.requests_per_hour,
        _workers(scenario.setup) - _workers(today.setup),
        scenario.gpus and today.gpus and scenario.gpus - today.gpus,
        max(round(memory), 0) if today.layout else None,
        repeating_flags(space.runs.workload.trace, scenario.seed, scenario.setup.given()),
    )
