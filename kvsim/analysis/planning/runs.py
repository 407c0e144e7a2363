"""The simulations of a search: each is played once, at full length or shortened, here or on a cluster."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvsim.analysis import targets
from kvsim.serving.config import MOST_AGENTS, Setup
from kvsim.serving.run import SimulationRow, Simulator, simulate
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import FEWEST_FINISHES_AN_AGENT
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions

Player = Callable[[Sequence[Scenario]], list[SimulationRow]]
SHORT, MEDIUM = 1 / 10, 1 / 4
_FEWEST_REQUESTS = 1000


class Run(NamedTuple):
    """`length` is a share of the set-up's time, and `seed` is added to the command's. The rest scale step times."""

    setup: Setup
    length: float = 1
    seed: int = 0
    prefill_time: float = 1
    decode_time: float = 1


@dataclass(eq=False)
class Runs:
    workload: Workload
    simulator: Simulator
    target: TargetOptions
    player: Player | None = None
    played: dict[Run, SimulationRow] = field(default_factory=dict)
    _scenarios: dict[Setup, Scenario] = field(default_factory=dict)

    def scenario(self, setup: Setup) -> Scenario:
        if setup not in self._scenarios:
            self._scenarios[setup] = self.simulator.scenario(self.workload, setup)
        return self._scenarios[setup]

    def rows(self, runs: Iterable[Run]) -> list[SimulationRow]:
        # Without agents, the log fixes a run's length.
        wanted = [run if run.setup.agents else run._replace(length=1) for run in runs]
        if new := [run for run in dict.fromkeys(wanted) if run not in self.played]:
            self.played |= zip(new, (self.player or self._play)(list(map(self._prepared, new))), strict=True)
        return [self.played[run] for run in wanted]

    def strains(self, runs: Iterable[Run]) -> list[float]:
        return [targets.strain(self.target, row.measures) for row in self.rows(runs)]

    def strain(self, run: Run) -> float:
        return self.strains([run])[0]

    def _play(self, scenarios: Sequence[Scenario]) -> list[SimulationRow]:
        for each in scenarios:
            # Worked out here, it is worked out once for all workers.
            _ = each.workload.order, each.workload.owned_lanes
        return self.simulator.map(lambda scenario: simulate(scenario).row, scenarios, "simulating")

    def _prepared(self, run: Run) -> Scenario:
        scenario = self.scenario(run.setup)
        load, engine = scenario.load, scenario.engine
        if load.agents and run.length < 1:
            fewest = max(_FEWEST_REQUESTS, FEWEST_FINISHES_AN_AGENT * load.agents)
            share = min(max(run.length, fewest / max(scenario.expected_requests, 1)), 1)
            # Seats start on short sessions more often than they later sit in them, so the lead-in shrinks less.
            load = replace(load, duration=share * load.duration, warmup=min(2 * share, 1) * load.warmup)
        if (factors := (run.prefill_time, run.decode_time)) != (1, 1):
            prefill = engine.prefill and engine.prefill._replace(step_time=engine.prefill.step_time.scaled(*factors))
            engine = replace(engine, step_time=engine.step_time.scaled(*factors), prefill=prefill)
        return replace(scenario, load=load, engine=engine, seed=scenario.seed + run.seed)


def with_more_load(setup: Setup, factor: float) -> Setup:
    """More agents for less time, so that a run costs as much; or faster arrivals."""
    if not setup.agents:
        return replace(setup, speedup=float(f"{(setup.speedup or 1) * factor:.3g}"))
    agents = min(max(round(setup.agents * factor), 1), MOST_AGENTS)
    return replace(setup, agents=agents, duration=setup.duration and setup.duration / max(factor, 1))
