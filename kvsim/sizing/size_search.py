"""The search of `kvsim fit`: one set-up with more or fewer agents and replicas, behind each real router.

Short simulations say where to look, one full-length simulation of each size finds the boundary, and the search then
backs away from it until a size is confirmed on fresh seeds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from kvsim.analysis import targets
from kvsim.analysis.boundary import boundary
from kvsim.analysis.confirmation import Confirmation, confirm
from kvsim.analysis.levers.changes import has_ranks_to_choose_from
from kvsim.analysis.runner import SHORT, Runner, Trial, with_fixed_duration
from kvsim.errors import KvsimError
from kvsim.launch.routers import cache_aware_routers
from kvsim.serving.config import DEFAULT_ROUTER, MAX_AGENTS, MAX_REPLICAS, Setup
from kvsim.serving.run import SimulationRow
from kvsim.serving.scenario import Scenario

# Any load balancer has these rules. They are tried beside the cache-aware routers that work for the log's clients.
PLAIN_ROUTERS = (DEFAULT_ROUTER, "least-loaded")
MAX_REQUESTS_IN_A_SIMULATION = 3_000_000
# A router may look at each replica for each request.
_MAX_LOOKS_IN_A_SIMULATION = 100_000_000
# A router whose latency in a short simulation is over this multiple of the target gets no full-length one.
_FAR_OFF = 3
# Once agents spend this share of their time in the queue, more of them only lengthen it. TPOT does not show that, so
# a search for it alone would never end.
_SWAMPED = 0.9
_SWAMPED_WITH_NO_TTFT = 0.5


@dataclass(frozen=True, kw_only=True)
class Size:
    agents: int
    replicas: int
    router: str | None = None
    """None for the set-up's own."""


@dataclass(frozen=True, kw_only=True)
class SizeAnswer:
    best: Size | None
    router: str | None
    other_routers: list[SimulationRow] = field(default_factory=list)
    """For each other router, the simulation in which it failed to do better."""


@dataclass(eq=False)
class SizeSearch:
    """Searches for replicas if `setup` has agents, and otherwise for agents."""

    runner: Runner
    setup: Setup
    confirmations: dict[Size, Confirmation] = field(default_factory=dict)
    _simulated_in_full: set[Size] = field(default_factory=set)

    def answer(self) -> SizeAnswer:
        """Search from what one replica serves, so that no simulation is far past the cliff, where they are slow."""
        agents = self.setup.agents
        # Round-robin would scatter even one agent over a replica's ranks.
        router = "sticky" if self._fewest_routed_replicas == 1 and not self.setup.router else None
        alone = Size(agents=1, replicas=1, router=router)
        agents_per_replica = self._most_agents(alone, SHORT)
        if not agents_per_replica and not self._passes_own_seed(alone):
            return SizeAnswer(best=None, router=router)
        if agents and agents <= 2 * agents_per_replica and self._keeps_target(replace(alone, agents=agents)):
            return SizeAnswer(best=replace(alone, agents=agents), router=router)

        agents_per_replica = max(agents_per_replica, 1)
        if agents:
            replicas = max(math.ceil(agents / agents_per_replica), self._fewest_routed_replicas)
            start = Size(agents=agents, replicas=min(replicas, agents, self._most_replicas))
        else:
            start = Size(agents=min(agents_per_replica * self.setup.replicas, MAX_AGENTS), replicas=self.setup.replicas)
        if start.replicas > 1 and not self._is_quick_to_simulate(start):
            raise KvsimError(
                f"about {start.agents:,} agents on {start.replicas:,} replicas would take too long to search. Size a "
                "part of the service and multiply, or give a shorter --duration"
            )
        if self.setup.router or start.replicas < self._fewest_routed_replicas:
            return SizeAnswer(best=self._best_size(start), router=None)
        return self._best_router(start)

    def scenario(self, size: Size) -> Scenario:
        return self.runner.scenario(self._setup_at(size))

    def row(self, size: Size, length: float = 1) -> SimulationRow:
        """Return the simulation of a size on the command's own seed."""
        if length == 1:
            self._simulated_in_full.add(size)
        return self.runner.row(Trial(self._setup_at(size), length=length))

    def confirmation(self, size: Size) -> Confirmation:
        self._simulated_in_full.add(size)
        self.confirmations[size] = confirm(self.runner, self._setup_at(size))
        return self.confirmations[size]

    def tried(self, router: str | None) -> list[Size]:
        """Return the sizes that were simulated at full length behind a router, the smallest first."""
        sizes = (size for size in self._simulated_in_full if size.router == router)
        return sorted(sizes, key=lambda size: (size.agents, size.replicas))

    def nearest_miss(self, router: str | None) -> Size | None:
        refused = {size for size, confirmation in self.confirmations.items() if not confirmation.keeps_target}
        misses = [size for size in self.tried(router) if size in refused or not self._passes_own_seed(size)]
        return min(misses, key=self._latency, default=None)

    def _best_router(self, start: Size) -> SizeAnswer:
        """Search behind the router that looks best, and then behind each that does better than that answer."""
        routers = [*PLAIN_ROUTERS, *cache_aware_routers(self.scenario(start).service)]
        starts = [replace(start, router=router) for router in routers]
        last_rows = {size.router: row for size, row in zip(starts, self._rows(starts, SHORT), strict=True)}
        leader = min(starts, key=lambda size: self._latency(size, SHORT)).router
        best = self._best_size(replace(start, router=leader))
        rivals = [router for router in routers if router != leader]
        while rivals and (challenge := self._one_better(best) if best else self.nearest_miss(leader)):
            sizes = [replace(challenge, router=router) for router in rivals]
            last_rows.update(zip(rivals, self._rows(sizes, SHORT), strict=True))
            sizes = [size for size in sizes if self._latency(size, SHORT) <= _FAR_OFF]
            last_rows.update(zip([size.router for size in sizes], self._rows(sizes), strict=True))
            sizes = sorted(filter(self._passes_own_seed, sizes), key=self._latency)
            while sizes and not self._keeps_target(sizes[0]):
                refused = sizes.pop(0)
                last_rows[refused.router] = self.confirmations[refused].worst_row
            if not sizes:
                break

            if leaders_miss := self.nearest_miss(leader):
                last_rows[leader] = self.row(leaders_miss)
            winner = sizes[0]
            leader = winner.router
            rivals = [str(size.router) for size in sizes[1:]]
            # Latency is not quite monotonic, so a search may end short of where it began.
            best = max(self._best_size(winner) or winner, winner, key=lambda size: size.agents / size.replicas)
        del last_rows[leader]
        return SizeAnswer(best=best, router=leader, other_routers=list(last_rows.values()))

    def _best_size(self, start: Size) -> Size | None:
        """Return the answer behind the router of `start`, searching from there."""
        if self.setup.agents:
            replicas = self._fewest_replicas(start)
            return replace(start, replicas=replicas) if replicas else None
        guess = replace(start, agents=max(self._most_agents(start, SHORT), 1))
        one_more = self._one_better(guess)
        # Where the queue and not the target ended that search, there is no boundary to look for.
        ended_by_the_queue = one_more and self._latency(one_more, SHORT) <= 1 and self._is_swamped(one_more, SHORT)
        if ended_by_the_queue and self._keeps_target(guess):
            return guess
        at_the_boundary = self._most_agents(guess)
        if not at_the_boundary:
            return None
        agents, _ = boundary(
            lambda count: self._keeps_target(replace(start, agents=count)), at_the_boundary, at_the_boundary
        )
        return replace(start, agents=agents) if agents else None

    def _most_agents(self, start: Size, length: float = 1) -> int:
        """Return the most agents that keep the target on one seed, or 0. A swamped service counts as a miss."""

        def serves(agents: int) -> bool:
            size = replace(start, agents=agents)
            return self._latency(size, length) <= 1 and (agents == 1 or not self._is_swamped(size, length))

        most, _ = boundary(lambda agents: self._is_quick_to_simulate(replace(start, agents=agents)), MAX_AGENTS)
        return boundary(serves, max(most, 1), start.agents)[0]

    def _fewest_replicas(self, start: Size) -> int | None:
        """Return the fewest replicas that keep the target, or None.

        More replicas can be worse, where the router scatters an agent's requests. So the search may give up.
        """

        def sized(replicas: int) -> Size:
            return replace(start, replicas=replicas)

        def short_latency(replicas: int) -> float:
            return self._latency(sized(replicas), SHORT)

        useful = min(start.agents, self._most_replicas)
        most = max(boundary(lambda replicas: self._is_quick_to_simulate(sized(replicas)), useful)[0], 1)
        doublings = [start.replicas]
        while short_latency(doublings[-1]) > 1 and doublings[-1] < most:
            # Once requests hardly queue and doubling no longer helps, the time is in their own work.
            measures = self.row(sized(doublings[-1]), SHORT).measures
            mostly_queues = (measures.mean_wait_seconds or 0) >= (measures.mean_ttft_seconds or 0) / 2
            stalled = len(doublings) > 1 and short_latency(doublings[-1]) >= 0.98 * short_latency(doublings[-2])
            if stalled and not mostly_queues:
                break
            doublings.append(min(2 * doublings[-1], most))

        guess = min(doublings, key=short_latency)
        if short_latency(guess) <= 1:
            _, guess = boundary(lambda replicas: short_latency(replicas) > 1, guess, guess)
            most = min(most, 4 * guess)
        else:
            most = guess
        _, at_the_boundary = boundary(lambda replicas: not self._passes_own_seed(sized(replicas)), most, guess)
        if at_the_boundary > most:
            return None

        def is_too_few(replicas: int) -> bool:
            return replicas < at_the_boundary or not self._keeps_target(sized(replicas))

        _, enough = boundary(is_too_few, most, at_the_boundary)
        return enough if enough <= most else None

    def _one_better(self, size: Size) -> Size | None:
        """Return the nearest size that would be a better answer, if there is one to try."""
        if self.setup.agents:
            return replace(size, replicas=size.replicas - 1) if size.replicas > self._fewest_routed_replicas else None
        better = replace(size, agents=size.agents + 1 + size.agents // 100)
        return better if self._is_quick_to_simulate(better) else None

    @cached_property
    def _fewest_routed_replicas(self) -> int:
        """The fewest replicas that leave a router a choice: one, if it has several ranks or prefill workers."""
        alone = self.runner.scenario(replace(self.setup, agents=1, replicas=1))
        return 1 if has_ranks_to_choose_from(alone) else 2

    @cached_property
    def _most_replicas(self) -> int:
        setup = self.setup
        prefill_ranks = setup.prefill_replicas * (setup.prefill_data_parallel_size or setup.data_parallel_size)
        return (MAX_REPLICAS - prefill_ranks) // setup.data_parallel_size

    def _setup_at(self, size: Size) -> Setup:
        router = size.router if size.router and size.replicas >= self._fewest_routed_replicas else self.setup.router
        setup = replace(self.setup, agents=size.agents, replicas=size.replicas, router=router)
        return with_fixed_duration(self.runner.workload, setup)

    def _rows(self, sizes: Sequence[Size], length: float = 1) -> list[SimulationRow]:
        """Simulate several sizes side by side."""
        self.runner.rows(Trial(self._setup_at(size), length=length) for size in sizes)
        return [self.row(size, length) for size in sizes]

    def _latency(self, size: Size, length: float = 1) -> float:
        return targets.latency_over_target(self.runner.target, self.row(size, length).measures)

    def _passes_own_seed(self, size: Size) -> bool:
        return self._latency(size) <= 1

    def _keeps_target(self, size: Size) -> bool:
        return self.confirmation(size).keeps_target

    def _is_swamped(self, size: Size, length: float) -> bool:
        measures = self.row(size, length).measures
        agents_in_the_queue = (measures.mean_wait_seconds or 0) * measures.requests_per_hour / 3600
        return agents_in_the_queue > (_SWAMPED if self.runner.target.ttft else _SWAMPED_WITH_NO_TTFT) * size.agents

    def _is_quick_to_simulate(self, size: Size) -> bool:
        setup = self.setup
        workload = self.runner.workload
        load = workload.agents_load(size.agents, setup.max_gap, setup.duration, setup.warmup_seconds)
        requests = workload.expected_requests(load)
        looks = 0 if str(setup.router) == DEFAULT_ROUTER else requests * size.replicas * setup.data_parallel_size
        return requests <= MAX_REQUESTS_IN_A_SIMULATION and looks <= _MAX_LOOKS_IN_A_SIMULATION
