"""How many agents do these GPUs serve within a latency, or how many GPUs do these agents need?"""

import math
from dataclasses import dataclass, field, replace
from functools import cache, partial

from kvsim.analysis.search import boundary
from kvsim.errors import KvsimError
from kvsim.progress import progress
from kvsim.serving.config import MOST_AGENTS, MOST_REPLICAS, Setup
from kvsim.serving.engine.serve import MOST_REQUESTS
from kvsim.serving.measures import ServingMeasures
from kvsim.serving.run import SimulationRow, Simulator
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import SimulationSummary, summarise
from kvsim.serving.workload.workload import Workload
from kvsim.settings import LoadOptions, TargetOptions, WorkOptions
from kvsim.trace.trace import Trace

# A first search on runs this much shorter says where to start the one that counts.
_SHORTER = 8
_MOST_REQUESTS_A_RUN = 3_000_000
CACHE_AWARE_ROUTER = "llm-d"


@dataclass(frozen=True)
class RouterFit:
    """The answer behind another router."""

    router: str
    agents: int
    replicas: int
    gpus: int | None
    flags: list[str]


@dataclass(frozen=True)
class EngineFit:
    """`result` is the simulation that `flags` repeat, and `tried` has all that were run at full length.

    If the targets cannot be met, `result` is the nearest miss, and `agents` is 0 or `replicas` None.
    `limit` names the targets that the nearest miss broke. `gpus` is None where only step times were given.
    """

    meta: SimulationSummary = field(repr=False)
    sought: str
    agents: int
    replicas: int | None
    gpus: int | None
    is_lower_bound: bool
    ttft_seconds: float | None
    tpot_seconds: float | None
    limit: list[str]
    dollars_per_hour: float | None
    dollars_per_agent_hour: float | None
    flags: list[str]
    result: SimulationRow = field(repr=False)
    tried: list[SimulationRow] = field(repr=False)
    cache_aware: RouterFit | None = None

    @property
    def is_met(self) -> bool:
        return bool(self.agents and self.replicas)


@dataclass
class _Trials:
    """Simulates one engine with more or fewer agents and replicas."""

    workload: Workload
    setup: Setup
    target: TargetOptions
    simulator: Simulator
    rows: dict[tuple[int, int], SimulationRow] = field(default_factory=dict)

    def __post_init__(self) -> None:
        first = self.scenario(1, 1)
        self.simulator.compile([first], runs=_MOST_REQUESTS_A_RUN / first.expected_requests)

    def scenario(self, agents: int, replicas: int) -> Scenario:
        return self.simulator.scenario(self.workload, replace(self.setup, agents=agents, replicas=replicas))

    def row(self, agents: int, replicas: int) -> SimulationRow:
        if (agents, replicas) not in self.rows:
            self.rows[agents, replicas] = self._simulate(self.scenario(agents, replicas))
        return self.rows[agents, replicas]

    def rough_row(self, agents: int, replicas: int) -> SimulationRow:
        scenario = self.scenario(agents, replicas)
        load = scenario.load
        short = replace(load, duration=load.duration / _SHORTER, warmup=load.warmup / _SHORTER, least_requests=0)
        return self._simulate(replace(scenario, load=short))

    def _simulate(self, scenario: Scenario) -> SimulationRow:
        return self.simulator.run([scenario])[0].row

    def against_targets(self, measures: ServingMeasures) -> dict[str, float]:
        """Each latency as a multiple of its target. A run that measured no request meets none."""
        ttft = math.inf if measures.p90_ttft_seconds is None else measures.p90_ttft_seconds
        tpot = measures.p90_tpot_seconds or (0 if measures.requests_per_hour else math.inf)
        pairs = {"ttft": (ttft, self.target.ttft), "tpot": (tpot, self.target.tpot)}
        return {name: found / target for name, (found, target) in pairs.items() if target}

    def strain(self, row: SimulationRow) -> float:
        return max(self.against_targets(row.measures).values())

    def most_agents(self, replicas: int) -> tuple[int, bool]:
        """And whether the search stopped there only because more would take too long."""

        def affordable(agents: int) -> bool:
            return self.workload.expected_requests(self.scenario(agents, replicas).load) <= _MOST_REQUESTS_A_RUN

        most = max(boundary(affordable, MOST_AGENTS)[0], 1)
        guess, _ = boundary(lambda agents: self.strain(self.rough_row(agents, replicas)) <= 1, most)
        agents, _ = boundary(lambda agents: self.strain(self.row(agents, replicas)) <= 1, most, guess)
        return agents, agents == most

    def fewest_replicas(self, agents: int) -> int | None:
        """More replicas can be worse, where the router scatters an agent's requests. So the search may give up."""
        if self.workload.expected_requests(self.scenario(agents, 1).load) > MOST_REQUESTS:
            raise KvsimError(f"{agents:,} agents would make over {MOST_REQUESTS:,} requests; give a shorter --duration")
        if self.strain(self.rough_row(1, 1)) > 1 and self.strain(self.row(1, 1)) > 1:
            return None
        rough, most, tried = cache(partial(self.rough_row, agents)), min(agents, MOST_REPLICAS), [1]
        while self.strain(row := rough(tried[-1])) > 1 and tried[-1] < most:
            # Once requests hardly queue and doubling no longer helps, the time is in their own work.
            queueing = (row.measures.mean_wait_seconds or 0) >= (row.measures.mean_ttft_seconds or 0) / 2
            if len(tried) > 1 and self.strain(row) >= 0.98 * self.strain(rough(tried[-2])) and not queueing:
                break
            tried.append(min(2 * tried[-1], most))
        guess = min(tried, key=lambda count: self.strain(rough(count)))
        if self.strain(rough(guess)) <= 1:
            _, guess = boundary(lambda count: self.strain(rough(count)) > 1, guess, guess * 3 // 4)
            most = min(most, 4 * guess)
        else:
            most = guess
        _, enough = boundary(lambda count: self.strain(self.row(agents, count)) > 1, most, guess)
        return enough if enough <= most else None


def size_engine(
    trace: Trace, setup: Setup, target: TargetOptions, gpu_price: float | None, loading: LoadOptions, work: WorkOptions
) -> EngineFit:
    """`loading` is how the trace was read, for the flags.

    With no router named, the answer is for round-robin, as in `simulate`, unless only the cache-aware one has any.
    """
    workload, simulator = Workload(trace), Simulator(work)
    with progress("searching", None):
        plain = _size(_Trials(workload, setup, target, simulator), gpu_price, loading)
        if setup.router or (plain.replicas or plain.result.agents) == 1:
            return plain
        routed = replace(setup, router=CACHE_AWARE_ROUTER)
        aware = _size(_Trials(workload, routed, target, simulator), gpu_price, loading)
    if not aware.is_met:
        return plain
    if not plain.is_met:
        aware.meta.assumptions.append(f"--router {CACHE_AWARE_ROUTER}, since round-robin cannot keep the target")
        return aware
    return replace(
        plain, cache_aware=RouterFit(CACHE_AWARE_ROUTER, aware.agents, aware.result.replicas, aware.gpus, aware.flags)
    )


def _size(trials: _Trials, gpu_price: float | None, loading: LoadOptions) -> EngineFit:
    setup, target = trials.setup, trials.target
    if gpu_price and not trials.scenario(1, 1).gpus:
        raise KvsimError(
            "--gpu-price needs the GPUs in a replica, which --timing does not say: add --tensor-parallel-size"
        )
    replicas: int | None
    if setup.agents:
        agents, is_lower_bound = setup.agents, False
        replicas = trials.fewest_replicas(agents)
    else:
        replicas = setup.replicas
        agents, is_lower_bound = trials.most_agents(replicas)
    tried = [row for _, row in sorted(trials.rows.items())]
    miss = min((row for row in tried if trials.strain(row) > 1), key=trials.strain, default=None)
    result = trials.row(agents, replicas) if agents and replicas else miss
    assert result and result.agents
    scenario = trials.scenario(result.agents, result.replicas)
    meta = summarise([scenario], [result])
    mean = result.measures.mean_ttft_seconds or 0
    if agents and replicas and target.ttft and mean > 2 * target.ttft:
        meta.provenance.warnings.append(
            f"The slowest tenth of the requests, which p90 does not see, wait so long that mean TTFT is {mean:,.1f} s."
        )
    gpus = scenario.gpus if replicas else None
    dollars = gpus * gpu_price if gpus and gpu_price else None
    return EngineFit(
        meta,
        "replicas" if setup.agents else "agents",
        agents,
        replicas,
        gpus,
        is_lower_bound,
        target.ttft,
        target.tpot,
        limit=[name for name, each in trials.against_targets(miss.measures).items() if each > 1] if miss else [],
        dollars_per_hour=dollars,
        dollars_per_agent_hour=dollars / agents if dollars and agents else None,
        flags=[*meta.flags, *loading.flags()],
        result=result,
        tried=tried,
    )
