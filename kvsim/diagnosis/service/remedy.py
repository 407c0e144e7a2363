"""The cheapest combination of changes that brings today's service to a target, found by the search of `plan`."""

from dataclasses import dataclass, field, replace

from kvsim.analysis.allowance import Allowance, allowance_for
from kvsim.analysis.confirmation import confirm
from kvsim.analysis.design_search.design import MEMORY_STEPS, Design, Layout
from kvsim.analysis.design_search.judge import SimulatingJudge
from kvsim.analysis.design_search.space import SETTING_LEVERS, DesignSpace
from kvsim.analysis.design_search.stages import Search
from kvsim.analysis.levers.changes import Change, describe_workers, host_gib
from kvsim.analysis.runner import AS_SIMULATED, Runner, Trial, with_fixed_duration
from kvsim.launch.lines import changed_flags
from kvsim.plain import INLINE
from kvsim.progress import progress
from kvsim.provenance import repeating_flags
from kvsim.serving.config import MAX_REPLICAS, Setup
from kvsim.serving.scenario import Scenario

# The search tries up to this many times today's workers.
_MAX_GROWTH = 16


@dataclass(frozen=True, kw_only=True)
class RemedyStep:
    """One change. Its figures and `flags` include all the steps before it, and `extra_` means over today's."""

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


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """The steps that lead to the target or, if `is_met` is False, to the nearest miss. `flags` include them all."""

    ttft_seconds: float | None
    tpot_seconds: float | None
    is_met_today: bool
    is_met: bool
    allowance: Allowance = field(metadata=INLINE)
    """That of the set-up that `flags` give. The figures of the steps are without it."""
    steps: list[RemedyStep]
    flags: list[str]
    is_missed_as_measured: bool = False
    """Whether the simulated service keeps the target, and the real one was measured to miss it."""


def find_remedy(runner: Runner, setup: Setup) -> Remedy:
    """Return the changes that keep the runner's target. Settings come first, then host memory, and GPUs last."""
    setup = with_fixed_duration(runner.workload, setup)
    today = runner.scenario(setup)
    is_met_today = is_met = not today.rejected and confirm(runner, setup).keeps_target
    steps: list[RemedyStep] = []
    reached = today
    if not (is_met_today or today.rejected):
        with progress("combining the levers", None):
            is_met, reached, steps = _search(runner, today)
    return Remedy(
        ttft_seconds=runner.target.ttft,
        tpot_seconds=runner.target.tpot,
        is_met_today=is_met_today,
        is_met=is_met,
        allowance=allowance_for(reached),
        steps=steps,
        flags=steps[-1].flags if steps else repeating_flags(runner.workload.trace, today.seed, setup.given()),
    )


def _search(runner: Runner, today: Scenario) -> tuple[bool, Scenario, list[RemedyStep]]:
    """Return whether any design keeps the target, that design or else the nearest miss, and the steps to it."""
    workers = _workers(today.setup)
    ranks = max(today.engine.ranks, today.engine.entry.ranks)
    layout = Layout(
        setup=today.setup,
        fewest_workers=workers,
        most_workers=max(min(_MAX_GROWTH * workers, MAX_REPLICAS // ranks), workers),
        prefill_share=today.setup.prefill_replicas / workers,
    )
    pinned = {"prefill_replicas"}
    if not runner.target.ttft:
        # A limit on sequences keeps any TPOT by making requests queue, so it is tried only if TTFT has a target too.
        pinned.add("max_num_seqs")
    space = DesignSpace(runner, pinned)

    def price(design: Design) -> float:
        """Return a cost in workers, in which all the steps of host memory together cost less than one worker."""
        return 1 + design.workers - workers + design.memory_steps / (MEMORY_STEPS + 1)

    judge = SimulatingJudge(space, price)
    search = Search(judge)
    best = search.cheapest([space.first_guess(layout)])
    best = best and judge.confirmed_whole(best)
    if not best:
        nearest = search.nearest_miss()
        if not nearest:
            return False, today, []
        return False, space.scenario(nearest), _steps_to(nearest, judge, today)

    with_todays_router = best.choosing("router", None)
    if space.build(with_todays_router) and confirm(runner, space.setup(with_todays_router)).keeps_target:
        best = with_todays_router
    return True, space.scenario(best), _steps_to(best, judge, today)


def _workers(setup: Setup) -> int:
    return setup.replicas + setup.prefill_replicas


def _steps_to(goal: Design, judge: SimulatingJudge, today: Scenario) -> list[RemedyStep]:
    """Order the changes that lead from today to the goal. Each is the one that gains most, given those before it."""
    space = judge.space
    design = Design(layout=goal.layout, workers=goal.layout.fewest_workers, prefill_share=goal.prefill_share)
    remaining = dict(space.changes(goal))

    def taking(lever: str) -> Design:
        """Return the design so far, with one more lever set as the goal has it."""
        if lever in SETTING_LEVERS:
            return design.choosing(lever, goal.choice(lever))
        return replace(design, memory_steps=goal.memory_steps, pools_memory=goal.pools_memory)

    steps = []
    # A router or a pool may change nothing until there is a second replica, and then it comes with that.
    while possible := [lever for lever in remaining if lever in space.changes(taking(lever))]:
        estimates = judge.estimate([taking(lever) for lever in possible])
        latencies = [estimate.latency_over_target for estimate in estimates]
        _, lever = min(zip(latencies, possible, strict=True))
        before = space.scenario(design)
        design = taking(lever)
        del remaining[lever]
        steps.append(_step(space, design, today, before, lever, space.changes(design)[lever]))

    if goal.workers > design.workers:
        sized = goal.sized_setup()
        workers = describe_workers(sized.replicas, sized.prefill_replicas)
        words = " and ".join([workers, *(change.words for change in remaining.values())])
        changes_quality = any(change.may_change_quality for change in remaining.values())
        change = Change(settings={}, value=None, words=words, may_change_quality=changes_quality)
        steps.append(_step(space, goal, today, space.scenario(design), "more_replicas", change))
    return steps


def _step(
    space: DesignSpace, design: Design, today: Scenario, before: Scenario, lever: str, change: Change
) -> RemedyStep:
    """Simulate the design that a change leads to, and describe it as a step from the scenario `before`."""
    scenario = space.scenario(design)
    measures = space.runner.row(Trial(scenario.setup, time_factors=AS_SIMULATED)).measures
    extra_host_gib = (host_gib(scenario) or 0) - (host_gib(today) or 0)
    return RemedyStep(
        lever=lever,
        words=change.words,
        engine_flags=changed_flags(before.service, scenario.service),
        may_change_quality=change.may_change_quality,
        mean_ttft_seconds=measures.mean_ttft_seconds,
        p90_ttft_seconds=measures.p90_ttft_seconds,
        p90_tpot_seconds=measures.p90_tpot_seconds,
        requests_per_hour=measures.requests_per_hour,
        extra_replicas=_workers(scenario.setup) - _workers(today.setup),
        extra_gpus=scenario.gpus and today.gpus and scenario.gpus - today.gpus,
        extra_host_gib=max(round(extra_host_gib), 0) if today.layout else None,
        flags=repeating_flags(space.runner.workload.trace, scenario.seed, scenario.setup.given()),
    )
