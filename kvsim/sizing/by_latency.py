"""Finds how many agents some GPUs can serve within a latency target, or how many GPUs some agents need."""

from dataclasses import dataclass, field

from kvsim.analysis import targets
from kvsim.analysis.allowance import Allowance, allowance_for
from kvsim.analysis.evidence import check_evidence
from kvsim.analysis.runner import AS_SIMULATED, Runner, Trial, with_scaled_load
from kvsim.errors import KvsimError
from kvsim.plain import INLINE
from kvsim.progress import progress
from kvsim.provenance import repeating_flags
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow, Simulator
from kvsim.serving.summary import SimulationSummary, summarise
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions, flags_for
from kvsim.sizing.single_changes import SingleChange, single_changes
from kvsim.sizing.size_search import MAX_REQUESTS_IN_A_SIMULATION, PLAIN_ROUTERS, Size, SizeSearch
from kvsim.trace.trace import Trace

# Levers are tried under this many times the agents that fit without them.
_LOAD_FOR_LEVERS = 1.5


@dataclass(frozen=True, kw_only=True)
class RouterFit:
    """A copy of the answer, given when the best router was a cache-aware one."""

    router: str
    agents: int
    replicas: int
    gpus: int | None
    flags: list[str]


@dataclass(frozen=True, kw_only=True)
class FreshSeeds:
    """The outcome on fresh seeds of one size that kept the target on the command's own seed."""

    agents: int
    replicas: int
    seeds: int
    missed_seeds: int
    keeps_target: bool


@dataclass(frozen=True, kw_only=True)
class EngineFit:
    """What `kvsim fit --json` prints for a simulated service.

    If nothing keeps the target, `agents` is 0 or `replicas` is None, and `flags` and `result` are the nearest miss.
    """

    meta: SimulationSummary = field(repr=False)
    sought: str
    """Which of "agents" and "replicas" was searched for."""
    agents: int
    replicas: int | None
    gpus: int | None
    """None where only step times were given."""
    router: str
    is_lower_bound: bool
    """True if even the most agents that could be tried kept the target."""
    ttft_seconds: float | None
    tpot_seconds: float | None
    allowance: Allowance = field(metadata=INLINE)
    """The target was tested with steps that much slower. Every row but `result` has them so."""
    limit: list[str]
    """The targets that the nearest miss broke."""
    dollars_per_hour: float | None
    dollars_per_agent_hour: float | None
    flags: list[str]
    result: SimulationRow = field(repr=False)
    """The simulation that `flags` repeat."""
    tried: list[SimulationRow] = field(repr=False)
    """Every full-length simulation behind this router, on the command's own seed."""
    fresh_seeds: list[FreshSeeds] = field(repr=False)
    other_routers: list[SimulationRow] = field(repr=False)
    """For each other router, the simulation in which it failed to do better."""
    cache_aware: RouterFit | None = field(repr=False)
    levers: list[SingleChange] = field(repr=False)
    """The changes that would each, without more GPUs, clearly cut latency under a heavier load."""

    @property
    def is_met(self) -> bool:
        return bool(self.agents and self.replicas)


def size_engine(
    trace: Trace, setup: Setup, target: TargetOptions, gpu_price: float | None, work: WorkOptions
) -> EngineFit:
    """Find the fewest replicas for the set-up's agents or, if it has none, the most agents for its replicas."""
    check_evidence(trace, "fit")
    runner = Runner(Workload(trace), Simulator(work), target)
    search = SizeSearch(runner, setup)
    smallest = search.scenario(Size(agents=setup.agents or 1, replicas=1))
    if gpu_price and not smallest.gpus:
        raise KvsimError(
            "--gpu-price needs the GPUs in a replica, which --timing does not say: add --tensor-parallel-size"
        )
    targets.check_can_keep_a_target(smallest)
    runner.simulator.compile([smallest], runs=MAX_REQUESTS_IN_A_SIMULATION / max(smallest.expected_requests, 1))
    with progress("searching", None):
        answer = search.answer()

    best = answer.best
    miss = search.nearest_miss(answer.router)
    shown = best or miss
    assert shown
    scenario = search.scenario(shown)
    result = runner.row(Trial(scenario.setup, time_factors=AS_SIMULATED))
    if setup.agents:
        agents = setup.agents
        replicas = best.replicas if best else None
    else:
        agents = best.agents if best else 0
        replicas = setup.replicas
    gpus = search.scenario(Size(agents=1, replicas=replicas)).gpus if replicas else None
    dollars = gpus * gpu_price if gpus and gpu_price else None
    flags = repeating_flags(trace, work.seed, scenario.setup.given())
    router = scenario.engine.router.name
    cache_aware = None
    if best and answer.other_routers and router not in PLAIN_ROUTERS:
        cache_aware = RouterFit(router=router, agents=agents, replicas=result.replicas, gpus=gpus, flags=flags)
    # If no size missed the target, more agents would only queue or take too long to simulate, so no lever is tried.
    levers = []
    if miss:
        levers = single_changes(runner, with_scaled_load(scenario.setup, _LOAD_FOR_LEVERS) if best else scenario.setup)

    tried = search.tried(answer.router)
    return EngineFit(
        meta=summarise([scenario], [result], setup.given() | target.given() | flags_for(gpu_price=gpu_price)),
        sought="replicas" if setup.agents else "agents",
        agents=agents,
        replicas=replicas,
        gpus=gpus,
        router=router,
        is_lower_bound=not (setup.agents or miss),
        ttft_seconds=target.ttft,
        tpot_seconds=target.tpot,
        allowance=allowance_for(scenario),
        limit=targets.broken_targets(target, search.confirmation(miss).worst_row.measures) if miss else [],
        dollars_per_hour=dollars,
        dollars_per_agent_hour=dollars / agents if dollars and agents else None,
        flags=flags,
        result=result,
        tried=[search.row(size) for size in tried],
        fresh_seeds=[
            FreshSeeds(
                agents=size.agents,
                replicas=size.replicas,
                seeds=len(confirmation.fresh_seeds),
                missed_seeds=confirmation.missed_seeds,
                keeps_target=confirmation.keeps_target,
            )
            for size in tried
            if (confirmation := search.confirmations.get(size)) and confirmation.fresh_seeds
        ],
        other_routers=answer.other_routers,
        cache_aware=cache_aware,
        levers=levers,
    )
