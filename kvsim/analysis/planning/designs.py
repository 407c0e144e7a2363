"""What a search chooses between: a layout, a number of workers, host memory, and a candidate of each lever."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvsim.analysis.levers import LEVERS
from kvsim.analysis.levers.in_engine import Change, memory_step
from kvsim.analysis.planning.runs import Runs
from kvsim.errors import KvsimError
from kvsim.hardware.engines import ENGINES
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Scenario

MEMORY_STEPS = 4
MEMORY_LEVERS = ("host_memory", "shared_pool")
# In the order of their use: the cache's type changes the block, which a retention interval is a multiple of.
SETTING_LEVERS = (
    *("expert_parallel", "fp8_kv", "speculation", "retention_interval"),
    *("admission", "max_num_seqs", "router"),
)
# What usually helps, and so is tried first.
_USUAL = {"fp8_kv": "fp8", "speculation": "3", "router": "sglang"}
_PREFILL_SHARES = (1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4)


class Family(NamedTuple):
    """One layout at any size. With a `prefill_share` its workers are of both kinds; without, they are `replicas`."""

    layout: Setup
    fewest: int
    most: int
    prefill_share: float = 0


@dataclass(frozen=True)
class Design:
    """`memory` counts steps up to what the machines hold. `choices` pair a lever with the value of a candidate."""

    family: Family
    workers: int
    prefill_share: float = 0
    memory: int = 0
    memory_lever: str = MEMORY_LEVERS[0]
    choices: frozenset[tuple[str, str]] = frozenset()

    def choosing(self, lever: str, value: str | None) -> "Design":
        others = {choice for choice in self.choices if choice[0] != lever}
        return replace(self, choices=frozenset(others | ({(lever, value)} if value else set())))

    @property
    def sized(self) -> Setup:
        if not self.prefill_share:
            return replace(self.family.layout, replicas=self.workers)
        prefill = min(max(round(self.workers * self.prefill_share), 1), self.workers - 1)
        return replace(self.family.layout, replicas=self.workers - prefill, prefill_replicas=prefill)


class Built(NamedTuple):
    """`changes` are those of a design's choices that change anything at its size, by lever."""

    scenario: Scenario
    changes: Mapping[str, Change]


@dataclass(eq=False)
class Space:
    """Makes set-ups of designs. It offers only what the engine has, and leaves the `pinned` settings alone."""

    runs: Runs
    pinned: Collection[str] = ()
    host_gib_a_gpu: float | None = None
    _built: dict[Design, Built | None] = field(default_factory=dict)
    _offers: dict[tuple[str, Scenario], dict[str, Change]] = field(default_factory=dict)

    def is_free(self, lever: str) -> bool:
        return LEVERS[lever].setting not in self.pinned

    def usual(self, family: Family) -> Design:
        choices = frozenset(choice for choice in _USUAL.items() if self.is_free(choice[0]))
        # A router that was chosen on purpose is the one to beat.
        design = Design(family, family.fewest, family.prefill_share, choices=choices)
        return design.choosing("router", None) if family.layout.router else design

    def with_memory(self, design: Design, steps: int) -> Design:
        """As it is where there is no such memory to add."""
        free = [lever for lever in (design.memory_lever, *MEMORY_LEVERS) if self.is_free(lever)]
        if not (steps and free):
            return replace(design, memory=0)
        for lever in free:
            built = self.build(roomy := replace(design, memory=steps, memory_lever=lever))
            if built and lever in built.changes:
                return roomy
        return replace(design, memory=0)

    def build(self, design: Design) -> Built | None:
        """None if no engine would start so, or if it would reject requests."""
        if design not in self._built:
            try:
                built = self._build(design)
                self._built[design] = None if built.scenario.rejected else built
            except KvsimError:
                self._built[design] = None
        return self._built[design]

    def scenario(self, design: Design) -> Scenario:
        built = self.build(design)
        assert built
        return built.scenario

    def setup(self, design: Design) -> Setup:
        return self.scenario(design).setup

    def neighbours(self, design: Design) -> dict[str, list[Design]]:
        """The designs that differ in one thing that costs little or nothing, by that thing."""
        found, scenario = {}, self.runs.scenario(design.sized)
        for lever in filter(self.is_free, SETTING_LEVERS):
            found[lever] = [design.choosing(lever, value) for value in (None, *self._offered(lever, scenario))]
            scenario = self._applying(design, lever, scenario)[0]
        if design.memory:
            found["memory"] = [replace(design, memory_lever=each) for each in MEMORY_LEVERS if self.is_free(each)]
        if design.prefill_share and "prefill_replicas" not in self.pinned:
            found["prefill_share"] = [replace(design, prefill_share=share) for share in _PREFILL_SHARES]
        own = self.setup(design)
        # Doing without fp8 is never quicker, but for a recurrent model, whose blocks are then shorter.
        if "fp8_kv" in dict(design.choices) and not scenario.engine.hybrid:
            found.pop("fp8_kv", None)
        found["memory"] = [each for each in found.get("memory", ()) if self.with_memory(each, each.memory) == each]
        return {
            name: list(
                {self.setup(each): each for each in group if self.build(each) and self.setup(each) != own}.values()
            )
            for name, group in found.items()
        }

    def _build(self, design: Design) -> Built:
        scenario, changes = self.runs.scenario(design.sized), dict[str, Change]()
        for lever in SETTING_LEVERS:
            scenario, change = self._applying(design, lever, scenario)
            changes |= {lever: change} if change else {}
        if design.memory:
            share, lever = design.memory / MEMORY_STEPS, design.memory_lever
            if change := memory_step(scenario, lever == "shared_pool", share, self.host_gib_a_gpu):
                scenario, changes[lever] = self.runs.scenario(scenario.setup.changed(change.settings)), change
        return Built(scenario, changes)

    def _applying(self, design: Design, lever: str, scenario: Scenario) -> tuple[Scenario, Change | None]:
        value = dict(design.choices).get(lever)
        change = self._offered(lever, scenario).get(value) if value else None
        return (self.runs.scenario(scenario.setup.changed(change.settings)) if change else scenario), change

    def _offered(self, lever: str, scenario: Scenario) -> dict[str, Change]:
        if (lever, scenario) not in self._offers:
            engine = ENGINES[scenario.setup.engine]
            # A router stands in front of either engine.
            changes = LEVERS[lever].changes(scenario)
            real = (each for each in changes if each.settings and (lever == "router" or engine in each.engine_flags))
            self._offers[lever, scenario] = {str(each.value): each for each in real}
        return self._offers[lever, scenario]
