"""A cell is one replay or one simulation of a sweep.

A cell's key is a hash of everything that its result depends on, kvsim's own code included. A sweep reuses a stored
result only under the same key. The two kinds of cell have the same members, so that `worker.py` can play either.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

from kvsim.analysis.digests import REPLAY_CODE, SIMULATION_CODE, build_digest, digest
from kvsim.plain import to_dict
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.measures import ReplayScenario, measured_replay
from kvsim.replay.prepare import prepare
from kvsim.serving.run import prepared_policy, simulate
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions
from kvsim.stats import total

# The measures of a finished cell, as the journal keeps them.
Figures = Mapping[str, Any]


@dataclass(frozen=True)
class CellFailure:
    """Stands in for the figures of a cell that failed. It is not saved, so the next sweep tries the cell again."""

    error: str


CellOutcome = Figures | CellFailure


@dataclass(frozen=True, eq=False, kw_only=True)
class ReplayCell:
    """One replay: a policy on a trace, at one capacity and with one seed."""

    COMMAND: ClassVar[str] = "run"
    CODE: ClassVar[tuple[str, ...]] = REPLAY_CODE

    content_digest: str
    """A hash of the trace, the rules of the replay and the policy."""
    shared_input: ReplayScenario
    """The trace and its rules, which many cells share."""
    policy: PolicyFactory
    capacity: int
    seed: int

    @cached_property
    def key(self) -> str:
        return digest(build_digest(self.CODE), self.content_digest, self.capacity, self.seed)

    @property
    def num_requests(self) -> int:
        return len(self.shared_input.schedule.trace)

    def copy_of_input(self) -> ReplayScenario:
        """Return a copy of the shared input, so that what a replay precomputes on it is freed with the copy."""
        return self.shared_input.on(self.shared_input.schedule.trace.take(slice(None)))

    @property
    def policies(self) -> dict[str, PolicyFactory]:
        """The eviction policy, by the name of its setting."""
        return {"policy": self.policy}

    def prepare_policy(self, policy: PolicyFactory, total_requests: int, compile: bool | None) -> PolicyFactory:
        """Return the policy, compiled if `compile` says so or if that pays over `total_requests`."""
        return prepare(policy, self.shared_input.schedule, total_requests, compile)

    def play(self, scenario: ReplayScenario, policies: Mapping[str, PolicyFactory]) -> Figures:
        """Replay and return the measures. `all_hit_blocks` includes the warm-up, since Belady bounds only the total."""
        hit_blocks, measures = measured_replay(scenario, policies["policy"], self.capacity, self.seed)
        return to_dict(measures) | {"all_hit_blocks": total(hit_blocks)}


@dataclass(frozen=True, eq=False, kw_only=True)
class SimulationCell:
    """One simulation: a set-up of the engine on a trace, with one seed."""

    COMMAND: ClassVar[str] = "simulate"
    CODE: ClassVar[tuple[str, ...]] = SIMULATION_CODE

    content_digest: str
    """A hash of the trace and of everything else in the scenario."""
    scenario: Scenario
    target: TargetOptions

    @cached_property
    def key(self) -> str:
        return digest(build_digest(self.CODE), self.content_digest)

    @property
    def shared_input(self) -> Workload:
        """The workload, which many cells share."""
        return self.scenario.workload

    @property
    def policies(self) -> dict[str, PolicyFactory]:
        """The eviction policies of the GPU and of the tiers that have their own, by the name of the setting."""
        return self.scenario.engine.policies

    @property
    def num_requests(self) -> int:
        return self.scenario.expected_requests

    def copy_of_input(self) -> Workload:
        """Return a copy of the shared input, so that what a simulation precomputes on it is freed with the copy."""
        return replace(self.shared_input, trace=self.shared_input.trace.take(slice(None)))

    def prepare_policy(self, policy: PolicyFactory, total_requests: int, compile: bool | None) -> PolicyFactory:
        """Return one of the policies, compiled if `compile` says so or if that pays over `total_requests`."""
        return prepared_policy(policy, self.scenario, total_requests, compile)

    def play(self, workload: Workload, policies: Mapping[str, PolicyFactory]) -> Figures:
        """Simulate and return the measures."""
        scenario = replace(self.scenario, workload=workload)
        for setting, policy in policies.items():
            scenario = scenario.with_part(setting, policy)
        return to_dict(simulate(scenario, target=self.target, slowdowns=True).row)


Cell = ReplayCell | SimulationCell
