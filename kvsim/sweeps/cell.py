"""A cell is one replay or one simulation of a sweep. Its key changes whenever its result could."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, ClassVar

from kvsim.files import code_files
from kvsim.plain import to_dict
from kvsim.policy.loader import PolicyFactory
from kvsim.replay.measures import ReplayScenario, measured_replay
from kvsim.replay.prepare import prepare
from kvsim.serving.run import prepared_policy, simulate
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions
from kvsim.stats import total
from kvsim.version import __version__

# The folders and files whose code stands between a trace's arrays and a result, besides the driver's own.
_SHARED_CODE = ("trace", "cache", "policy", "stats.py")
# A finished cell, as the journal keeps it.
Figures = Mapping[str, Any]


@dataclass(frozen=True)
class CellFailure:
    error: str


CellOutcome = Figures | CellFailure


def digest(*parts: object) -> str:
    found = hashlib.sha256()
    for part in parts:
        found.update(part.tobytes() if hasattr(part, "tobytes") else repr(part).encode())
    return found.hexdigest()[:24]


@cache
def source_digest(folders: tuple[str, ...]) -> str:
    """The same wherever the same kvsim was built, which its compiled code is not."""
    files = code_files(*folders, suffixes=(".py", ".pyx", ".pxd"))
    return digest(__version__, *(file.read_text("utf-8") for file in files))


@cache
def build_digest(folders: tuple[str, ...]) -> str:
    return digest(source_digest(folders), *(memoryview(file.read_bytes()) for file in code_files(*folders)))


@dataclass(frozen=True, eq=False)
class ReplayCell:
    """`content` is a digest of the trace, its rules and the policy."""

    COMMAND: ClassVar[str] = "run"
    CODE: ClassVar[tuple[str, ...]] = (*_SHARED_CODE, "replay")

    content: str
    shared: ReplayScenario
    policy: PolicyFactory
    capacity: int
    seed: int

    @cached_property
    def key(self) -> str:
        return digest(build_digest(self.CODE), self.content, self.capacity, self.seed)

    @property
    def requests(self) -> int:
        return len(self.shared.schedule.trace)

    def copy_of_shared(self) -> ReplayScenario:
        return self.shared.on(self.shared.schedule.trace.take(slice(None)))

    def prepared(self, requests: int, compile: bool | None) -> PolicyFactory:
        return prepare(self.policy, self.shared.schedule, requests, compile)

    def play(self, shared: ReplayScenario, policy: PolicyFactory) -> Figures:
        """`all_hit_blocks` includes the warm-up, since Belady bounds only the whole."""
        hit_blocks, measures = measured_replay(shared, policy, self.capacity, self.seed)
        return to_dict(measures) | {"all_hit_blocks": total(hit_blocks)}


@dataclass(frozen=True, eq=False)
class SimulationCell:
    """`content` is a digest of the trace and of all else in the scenario."""

    COMMAND: ClassVar[str] = "simulate"
    CODE: ClassVar[tuple[str, ...]] = (*_SHARED_CODE, "serving")

    content: str
    scenario: Scenario
    target: TargetOptions

    @cached_property
    def key(self) -> str:
        return digest(build_digest(self.CODE), self.content)

    @property
    def shared(self) -> Workload:
        return self.scenario.workload

    @property
    def policy(self) -> PolicyFactory:
        return self.scenario.engine.policy

    @property
    def requests(self) -> int:
        return self.scenario.expected_requests

    def copy_of_shared(self) -> Workload:
        return replace(self.shared, trace=self.shared.trace.take(slice(None)))

    def prepared(self, requests: int, compile: bool | None) -> PolicyFactory:
        return prepared_policy(self.scenario, requests, compile)

    def play(self, shared: Workload, policy: PolicyFactory) -> Figures:
        scenario = replace(self.scenario, workload=shared).with_part("policy", policy)
        return to_dict(simulate(scenario, target=self.target, slowdowns=True).row)


Cell = ReplayCell | SimulationCell
