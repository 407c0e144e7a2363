"""How many agents do these GPUs serve within a latency, or how many GPUs do these agents need?"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from kvsim.analysis import targets
from kvsim.analysis.evidence import check_evidence
from kvsim.analysis.levers.in_engine import CACHE_AWARE_ROUTERS, has_ranks_to_choose_from
from kvsim.analysis.planning.runs import Runs, with_more_load
from kvsim.analysis.planning.single_changes import SingleChange, single_changes
from kvsim.analysis.search import boundary
from kvsim.errors import KvsimError
from kvsim.progress import progress
from kvsim.provenance import repeating_flags
from kvsim.serving.config import DEFAULT_ROUTER, MOST_AGENTS, MOST_REPLICAS, Setup
from kvsim.serving.run import SimulationRow, Simulator
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import SimulationSummary, summarise
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions, flags_for
from kvsim.trace.trace import Trace

REAL_ROUTERS = (DEFAULT_ROUTER, "least-loaded", *CACHE_AWARE_ROUTERS)
# Runs this much shorter say where to look, and which routers are too far off to be worth a full one.
_SHORTER = 8
_FAR_OFF = 3
_MORE_AGENTS = 1.5
_MOST_REQUESTS_A_RUN = 3_000_000
# A router looks at each replica for each request.
_MOST_LOOKS_A_RUN = 100_000_000
# Once agents spend this share of their time in the queue, more of them only lengthen it. TPOT does not show that, so
# a search for it alone would never end.
_SWAMPED, _SWAMPED_WITH_NO_TTFT = 0.9, 0.5


@dataclass(frozen=True)
class RouterFit:
    router: str
    agents: int
    replicas: int
    gpus: int | None
    flags: list[str]


@dataclass(frozen=True)
class EngineFit:
    """`result` is the simulation that `flags` repeat, and `tried` has all of full length behind its router.

    If the targets cannot be met, `result` is the nearest miss, and `agents` is 0 or `replicas` None.
    `limit` names the targets that the nearest miss broke. `gpus` is None where only step times were given.
    `other_routers` has the run in which each failed to do better, and `cache_aware` the winner if it follows the cache.
    """

    meta: SimulationSummary = field(repr=False)
    sought: str
    agents: int
    replicas: int | None
    gpus: int | None
    router: str
    is_lower_bound: bool
    ttft_seconds: float | None
    tpot_seconds: float | None
    limit: list[str]
    dollars_per_hour: float | None
    dollars_per_agent_hour: float | None
    flags: list[str]
    result: SimulationRow = field(repr=False)
    tried: list[SimulationRow] = field(repr=False)
    other_routers: list[SimulationRow] = field(repr=False)
    cache_aware: RouterFit | None = field(repr=False)
    levers: list[SingleChange] = field(repr=False)

    @property
    def is_met(self) -> bool:
        return bool(self.agents and self.replicas)


class _Point(NamedTuple):
    """A router of None is the set-up's own."""

    agents: int
    replicas: int
    router: str | None = None
    short: bool = False


@dataclass
class _Search:
    """Simulates one set-up with more or fewer agents and replicas, behind several routers."""

    workload: Workload
    setup: Setup
    target: TargetOptions
    simulator: Simulator
    rows: dict[_Point, SimulationRow] = field(default_factory=dict)

    @cached_property
    def fewest_routed(self) -> int:
        """The fewest replicas that leave a router a choice: one, if it has several ranks or prefill workers."""
        alone = replace(self.setup, agents=1, replicas=1)
        return 1 if has_ranks_to_choose_from(self.simulator.scenario(self.workload, alone)) else 2

    @cached_property
    def most_replicas(self) -> int:
        setup = self.setup
        prefill = setup.prefill_replicas * (setup.prefill_data_parallel_size or setup.data_parallel_size)
        return (MOST_REPLICAS - prefill) // setup.data_parallel_size

    def scenario(self, point: _Point) -> Scenario:
        router = point.router if point.router and point.replicas >= self.fewest_routed else self.setup.router
        setup = replace(self.setup, agents=point.agents, replicas=point.replicas, router=router)
        scenario = self.simulator.scenario(self.workload, setup)
        if not point.short:
            return scenario
        load = scenario.load
        short = replace(load, duration=load.duration / _SHORTER, warmup=load.warmup / _SHORTER, least_requests=0)
        return replace(scenario, load=short)

    def strains(self, points: Iterable[_Point]) -> dict[_Point, float]:
        points = list(points)
        new = [point for point in points if point not in self.rows]
        self.rows |= zip(new, (each.row for each in self.simulator.run(list(map(self.scenario, new)))), strict=True)
        return {point: targets.strain(self.target, self.rows[point].measures) for point in points}

    def strain(self, point: _Point) -> float:
        return self.strains([point])[point]

    def is_swamped(self, point: _Point) -> bool:
        measures, most = self.rows[point].measures, _SWAMPED if self.target.ttft else _SWAMPED_WITH_NO_TTFT
        return (measures.mean_wait_seconds or 0) * measures.requests_per_hour / 3600 > most * point.agents

    def affordable(self, agents: int, replicas: int) -> bool:
        requests = self.workload.expected_requests(
            self.workload.steady(agents, self.setup.max_gap, self.setup.duration, self.setup.warmup_seconds)
        )
        looks = 0 if str(self.setup.router) == DEFAULT_ROUTER else requests * replicas * self.setup.data_parallel_size
        return requests <= _MOST_REQUESTS_A_RUN and looks <= _MOST_LOOKS_A_RUN

    def most_agents(self, start: _Point) -> int:
        """0 if there are none. A swamped service ends the search, as one that misses the target does."""

        def serves(agents: int) -> bool:
            point = start._replace(agents=agents)
            return self.strain(point) <= 1 and (agents == 1 or not self.is_swamped(point))

        most = max(boundary(lambda agents: self.affordable(agents, start.replicas), MOST_AGENTS)[0], 1)
        return boundary(serves, most, start.agents)[0]

    def fewest_replicas(self, start: _Point) -> int | None:
        """More replicas can be worse, where the router scatters an agent's requests. So the search may give up."""

        def strain(replicas: int, short: bool) -> float:
            return self.strain(start._replace(replicas=replicas, short=short))

        most = max(
            boundary(lambda count: self.affordable(start.agents, count), min(start.agents, self.most_replicas))[0], 1
        )
        tried = [start.replicas]
        while strain(tried[-1], True) > 1 and tried[-1] < most:
            # Once requests hardly queue and doubling no longer helps, the time is in their own work.
            measures = self.rows[start._replace(replicas=tried[-1], short=True)].measures
            queueing = (measures.mean_wait_seconds or 0) >= (measures.mean_ttft_seconds or 0) / 2
            if len(tried) > 1 and strain(tried[-1], True) >= 0.98 * strain(tried[-2], True) and not queueing:
                break
            tried.append(min(2 * tried[-1], most))
        guess = min(tried, key=lambda count: strain(count, True))
        if strain(guess, True) <= 1:
            _, guess = boundary(lambda count: strain(count, True) > 1, guess, guess)
            most = min(most, 4 * guess)
        else:
            most = guess
        _, enough = boundary(lambda count: strain(count, False) > 1, most, guess)
        return enough if enough <= most else None

    def best(self, start: _Point) -> _Point | None:
        """The answer behind the router of `start`, searched for from there."""
        if self.setup.agents:
            replicas = self.fewest_replicas(start)
            return start._replace(replicas=replicas) if replicas else None
        guess = max(self.most_agents(start._replace(short=True)), 1)
        beyond = [each for each in self.rows if each[1:] == start._replace(short=True)[1:] and each.agents > guess]
        # Where the queue and not the target ended that search, there is no boundary to look for.
        if beyond and self.strain(min(beyond)) <= 1 and self.strain(start._replace(agents=guess)) <= 1:
            return start._replace(agents=guess)
        agents = self.most_agents(start._replace(agents=guess))
        return start._replace(agents=agents) if agents else None

    def next_better(self, point: _Point) -> _Point | None:
        if self.setup.agents:
            return point._replace(replicas=point.replicas - 1) if point.replicas > self.fewest_routed else None
        better = point._replace(agents=point.agents + 1 + point.agents // 100)
        return better if self.affordable(better.agents, better.replicas) else None

    def best_router(self, start: _Point) -> tuple[_Point | None, str | None, list[SimulationRow]]:
        """The best answer, its router, and the last run of each other router.

        Only a router that beats the best answer so far gets a search, so none is searched twice.
        """
        last = {router: start._replace(router=router, short=True) for router in REAL_ROUTERS}
        strains = self.strains(last.values())
        leader = min(strains, key=lambda point: strains[point]).router
        best, rivals = self.best(start._replace(router=leader)), [each for each in REAL_ROUTERS if each != leader]
        while rivals and (bar := self.next_better(best) if best else self.nearest_miss(leader)):
            screened = self.strains(bar._replace(router=router, short=True) for router in rivals)
            full = self.strains(point._replace(short=False) for point, each in screened.items() if each <= _FAR_OFF)
            last |= {point.router: point for point in (*screened, *full) if point.router}
            if not (better := sorted((point for point in full if full[point] <= 1), key=lambda point: full[point])):
                break
            last[str(leader)] = self.nearest_miss(leader) or last[str(leader)]
            leader, rivals = better[0].router, [str(point.router) for point in better[1:]]
            # Latency is not quite monotonic, so a search may end short of where it began.
            best = max(self.best(better[0]) or better[0], better[0], key=lambda point: point.agents / point.replicas)
        return best, leader, [self.rows[point] for router, point in last.items() if router != leader]

    def tried(self, router: str | None) -> list[_Point]:
        return sorted((point for point in self.rows if point.router == router and not point.short), key=lambda p: p[:2])

    def nearest_miss(self, router: str | None) -> _Point | None:
        return min((point for point in self.tried(router) if self.strain(point) > 1), key=self.strain, default=None)

    def answer(self) -> tuple[_Point | None, str | None, list[SimulationRow]]:
        """What one replica serves says where to start, so that no run is far past the cliff, where runs are slow."""
        agents, replicas = self.setup.agents, self.setup.replicas
        # Round-robin would scatter even one agent over a replica's ranks.
        router = "sticky" if self.fewest_routed == 1 and not self.setup.router else None
        each = self.most_agents(_Point(1, 1, router, short=True))
        if not each and self.strain(_Point(1, 1, router)) > 1:
            return None, router, []
        if agents and agents <= 2 * each and self.strain(_Point(agents, 1, router)) <= 1:
            return _Point(agents, 1, router), router, []
        each = max(each, 1)
        if agents:
            start = _Point(agents, min(max(math.ceil(agents / each), self.fewest_routed), agents, self.most_replicas))
        else:
            start = _Point(min(each * replicas, MOST_AGENTS), replicas)
        if start.replicas > 1 and not self.affordable(start.agents, start.replicas):
            raise KvsimError(
                f"about {start.agents:,} agents on {start.replicas:,} replicas would take too long to search. Size a "
                "part of the service and multiply, or give a shorter --duration"
            )
        has_choice = not self.setup.router and start.replicas >= self.fewest_routed
        return self.best_router(start) if has_choice else (self.best(start), None, [])


def size_engine(
    trace: Trace, setup: Setup, target: TargetOptions, gpu_price: float | None, work: WorkOptions
) -> EngineFit:
    check_evidence(trace, "fit")
    search = _Search(Workload(trace), setup, target, Simulator(work))
    first = search.scenario(_Point(setup.agents or 1, 1))
    if gpu_price and not first.gpus:
        raise KvsimError(
            "--gpu-price needs the GPUs in a replica, which --timing does not say: add --tensor-parallel-size"
        )
    targets.check_can_keep_a_target(first)
    search.simulator.compile([first], runs=_MOST_REQUESTS_A_RUN / max(first.expected_requests, 1))
    with progress("searching", None):
        best, router, others = search.answer()

    miss = search.nearest_miss(router)
    shown = best or miss
    assert shown
    scenario, result = search.scenario(shown), search.rows[shown]
    meta = summarise([scenario], [result], setup.given() | target.given() | flags_for(gpu_price=gpu_price))
    agents = setup.agents or (best.agents if best else 0)
    replicas = best.replicas if best else None if setup.agents else setup.replicas
    gpus = search.scenario(_Point(1, replicas)).gpus if replicas else None
    dollars = gpus * gpu_price if gpus and gpu_price else None
    flags, name = repeating_flags(trace, work.seed, scenario.setup.given()), scenario.engine.router.name
    follows_cache = best and others and name in CACHE_AWARE_ROUTERS
    broken = targets.multiples(target, search.rows[miss].measures) if miss else {}
    timed = replace(scenario.setup, duration=scenario.load.duration)
    harder = with_more_load(timed, _MORE_AGENTS) if best else timed
    # Without a miss, more agents would only queue or take too long.
    levers = single_changes(Runs(search.workload, search.simulator, target), harder) if miss else []
    return EngineFit(
        meta,
        "replicas" if setup.agents else "agents",
        agents,
        replicas,
        gpus,
        name,
        not (setup.agents or miss),
        target.ttft,
        target.tpot,
        limit=[latency for latency, multiple in broken.items() if multiple > 1],
        dollars_per_hour=dollars,
        dollars_per_agent_hour=dollars / agents if dollars and agents else None,
        flags=flags,
        result=result,
        tried=[search.rows[point] for point in search.tried(router)],
        other_routers=others,
        cache_aware=RouterFit(name, agents, result.replicas, gpus, flags) if follows_cache else None,
        levers=levers,
    )
