"""Plays cells, in this process or on a cluster's worker."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Generic

from kvsim.analysis.simulation.run import CALLS_A_REQUEST, simulate_one
from kvsim.analysis.simulation.scenarios import Scenario
from kvsim.errors import KvsimError, PolicyError
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.measures import ReplaySetup, measured_replay, total
from kvsim.replay.plan import Schedule
from kvsim.replay.prepare import prepare
from kvsim.serving.workload.workload import Workload
from kvsim.sweep.cell import AnyCell, CellFailure, CellOutcome, CellResult, SimulationCell, SweepCell
from kvsim.trace.trace import Trace

# A replay seeds the global random generators, so a worker's threads must take turns.
_one_at_a_time = threading.Lock()


class CellRunner(ABC, Generic[AnyCell]):
    """Holds the traces and policies that some cells need. It travels to each worker once."""

    @abstractmethod
    def prepare(self, cell: AnyCell) -> PolicyFactory | CellFailure:
        """The cell's eviction policy, compiled once if that pays."""

    @abstractmethod
    def _play(self, cell: AnyCell, policy: PolicyFactory) -> CellOutcome: ...

    def play(self, cell: AnyCell) -> CellOutcome:
        with _one_at_a_time:
            try:
                return policy if isinstance(policy := self.prepare(cell), CellFailure) else self._play(cell, policy)
            except (KvsimError, MemoryError) as error:
                return CellFailure(str(error) or "out of memory")


def _prepared(
    factory: PolicyFactory, schedule: Schedule, requests: int, compile: bool | None
) -> PolicyFactory | CellFailure:
    try:
        return prepare(factory, schedule, requests, compile)
    except PolicyError as error:
        return CellFailure(str(error))


@dataclass
class ReplayRunner(CellRunner[SweepCell]):
    setups: dict[str, ReplaySetup]
    factories: dict[str, PolicyFactory | CellFailure]
    requests: Counter[str]
    compile: bool | None
    ready: dict[str, PolicyFactory | CellFailure] = field(default_factory=dict)
    latest: tuple[str, ReplaySetup] | None = None

    def setup(self, trace: str) -> ReplaySetup:
        """Plans and trees are built on a copy, which lasts only until the cells move on to another trace."""
        if not self.latest or self.latest[0] != trace:
            self.latest = trace, self.setups[trace].on(self.setups[trace].schedule.trace.take(slice(None)))
        return self.latest[1]

    def prepare(self, cell: SweepCell) -> PolicyFactory | CellFailure:
        if cell.policy not in self.ready:
            factory = self.factories[cell.policy]
            if isinstance(factory, PolicyFactory):
                factory = _prepared(factory, self.setup(cell.trace).schedule, self.requests[cell.policy], self.compile)
            self.ready[cell.policy] = factory
        return self.ready[cell.policy]

    def _play(self, cell: SweepCell, policy: PolicyFactory) -> CellOutcome:
        hit_blocks, measures = measured_replay(self.setup(cell.trace), policy, cell.capacity, cell.seed)
        return CellResult(measures, total(hit_blocks))


@dataclass
class SimulationRunner(CellRunner[SimulationCell]):
    traces: dict[str, Trace]
    scenarios: dict[str, Scenario | CellFailure]
    requests: Counter[PolicyFactory]
    compile: bool | None
    ready: dict[PolicyFactory, PolicyFactory | CellFailure] = field(default_factory=dict)
    latest: tuple[str, Workload] | None = None

    def workload(self, trace: str) -> Workload:
        """On a copy, as a replay's setup is."""
        if not self.latest or self.latest[0] != trace:
            self.latest = trace, Workload(self.traces[trace].take(slice(None)))
        return self.latest[1]

    def prepare(self, cell: SimulationCell) -> PolicyFactory | CellFailure:
        if isinstance(scenario := self.scenarios[cell.scenario], CellFailure):
            return scenario
        if (policy := scenario.engine.policy) not in self.ready:
            schedule, calls = Schedule(self.workload(cell.trace).trace), CALLS_A_REQUEST * self.requests[policy]
            self.ready[policy] = policy if policy.offline else _prepared(policy, schedule, calls, self.compile)
        return self.ready[policy]

    def _play(self, cell: SimulationCell, policy: PolicyFactory) -> CellOutcome:
        scenario = self.scenarios[cell.scenario]
        assert isinstance(scenario, Scenario)
        ready = replace(scenario, engine=replace(scenario.engine, policy=policy))
        return simulate_one(self.workload(cell.trace), ready, cell.seed).row
