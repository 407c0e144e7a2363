"""Turns designs into set-ups that an engine could start, and lists the designs that are one lever away."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from kvsim.analysis.design_search.design import MEMORY_STEPS, Design, Layout
from kvsim.analysis.levers import LEVERS
from kvsim.analysis.levers.changes import Change, memory_step
from kvsim.analysis.runner import Runner
from kvsim.errors import KvsimError
from kvsim.launch import plugin
from kvsim.launch.engines import ENGINES
from kvsim.launch.routers import cache_aware_routers
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Scenario

# In the order in which they are applied: the cache's type changes the block, which a retention interval must divide by.
_LEVERS_BEFORE_MEMORY = (
    "expert_parallel",
    "fp8_kv",
    "speculation",
    "retention_interval",
    "router",
    "admission",
    "max_num_seqs",
    "api_servers",
)
SETTING_LEVERS = (*_LEVERS_BEFORE_MEMORY, "write_back")
# What usually helps, and so is tried first.
_USUAL_CHOICES = {"fp8_kv": "fp8", "speculation": "3"}
_BUSY_TOKENIZERS = 0.3
_PREFILL_SHARES = (1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4)


@dataclass(frozen=True, kw_only=True)
class Deployable:
    """A design, worked out for the simulator."""

    scenario: Scenario
    changes: Mapping[str, Change]
    """By lever, those of the design's choices that change anything at its size."""


@dataclass(eq=False)
class DesignSpace:
    """Offers only what the engine has, and leaves the `pinned` settings as the user gave them."""

    runner: Runner
    pinned: Collection[str] = ()
    host_gib_per_gpu: float | None = None
    _deployables: dict[Design, Deployable | None] = field(default_factory=dict, init=False)
    _offers: dict[tuple[str, Scenario], dict[str, Change]] = field(default_factory=dict, init=False)

    def is_free(self, lever: str) -> bool:
        return LEVERS[lever].setting not in self.pinned

    def first_guess(self, layout: Layout) -> Design:
        """Return the layout at its smallest, with the levers that usually help."""
        design = Design(layout=layout, workers=layout.fewest_workers, prefill_share=layout.prefill_share)
        choices = dict(_USUAL_CHOICES)
        # A router that was chosen on purpose is the one to beat.
        plain = None if layout.setup.router else self.build(design)
        if plain and (routers := cache_aware_routers(plain.scenario.service, with_a_command=True)):
            choices["router"] = routers[0]
        for lever, value in choices.items():
            if not self.is_free(lever):
                continue
            # Drafting layers take memory, which a tight layout may not have.
            if self.build(design.choosing(lever, value)):
                design = design.choosing(lever, value)
        return design

    def build(self, design: Design) -> Deployable | None:
        """Return the design worked out, or None if it could not start, would reject requests or has no such memory."""
        if design not in self._deployables:
            try:
                deployable = self._build(design)
            except KvsimError:
                deployable = None
            self._deployables[design] = None if deployable and deployable.scenario.rejected else deployable
        return self._deployables[design]

    def scenario(self, design: Design) -> Scenario:
        """Return the scenario of a design that is known to build."""
        deployable = self.build(design)
        assert deployable
        return deployable.scenario

    def setup(self, design: Design) -> Setup:
        return self.scenario(design).setup

    def changes(self, design: Design) -> Mapping[str, Change]:
        deployable = self.build(design)
        return deployable.changes if deployable else {}

    def alternatives(self, design: Design) -> dict[str, list[Design]]:
        """Return the designs that differ from this one in a single lever that takes no GPU, by that lever's name."""
        by_lever: dict[str, list[Design]] = {}
        if design.prefill_share and "prefill_replicas" not in self.pinned:
            by_lever["prefill_share"] = [replace(design, prefill_share=share) for share in _PREFILL_SHARES]
        if design.memory_steps:
            by_lever["memory"] = [replace(design, pools_memory=not design.pools_memory)]

        scenario = self.runner.scenario(design.sized_setup())
        for lever in filter(self.is_free, _LEVERS_BEFORE_MEMORY):
            by_lever[lever] = [design.choosing(lever, value) for value in self._values_to_try(lever, scenario)]
            scenario, _ = self._with_choice(design, lever, scenario)
        # A pool makes it cheap to move a session, so a router that balances load may win with one and lose without.
        if "router" in by_lever:
            steps = design.memory_steps or 1
            by_lever["router"] += [replace(each, pools_memory=True, memory_steps=steps) for each in by_lever["router"]]
        if self.is_free("write_back"):
            by_lever["write_back"] = [design.choosing("write_back", value) for value in (None, "on")]
        # Doing without fp8 is never quicker, except for a recurrent model, whose blocks are then shorter.
        if design.choice("fp8_kv") and not scenario.engine.hybrid:
            by_lever.pop("fp8_kv", None)
        return {lever: self._distinct_from(design, designs) for lever, designs in by_lever.items()}

    def _values_to_try(self, lever: str, scenario: Scenario) -> list[str | None]:
        values = list(self._offered(lever, scenario))
        if lever == "api_servers" and scenario.tokenizer_load < _BUSY_TOKENIZERS:
            # Prompts hardly queue for the tokenizer, so any gain in a short simulation would be chance.
            values = []
        if lever == "max_num_seqs" and scenario.setup.agents:
            # The two highest limits that make some of a rank's agents wait, and the lowest that need not.
            agents_per_rank = scenario.setup.agents / (scenario.setup.replicas * scenario.engine.ranks)
            binding = sum(int(value) < agents_per_rank for value in values)
            values = values[max(binding - 2, 0) : binding + 1]
        return [None, *values]

    def _distinct_from(self, design: Design, others: list[Design]) -> list[Design]:
        by_setup = {self.setup(other): other for other in others if self.build(other)}
        by_setup.pop(self.setup(design), None)
        return list(by_setup.values())

    def _build(self, design: Design) -> Deployable | None:
        scenario = self.runner.scenario(design.sized_setup())
        changes = {}
        for lever in _LEVERS_BEFORE_MEMORY:
            scenario, change = self._with_choice(design, lever, scenario)
            if change:
                changes[lever] = change
        if design.memory_steps:
            memory = self._memory(design, scenario)
            if not memory:
                return None
            lever, change = memory
            changes[lever] = change
            scenario = self.runner.scenario(scenario.setup.changed(change.settings))
        scenario, change = self._with_choice(design, "write_back", scenario)
        if change:
            changes["write_back"] = change
        # A rule that the user chose must stay possible, so nothing is added that the plug-in would refuse.
        is_refused = scenario.service.rules and plugin.obstacle(scenario.service)
        if is_refused and plugin.is_used(self.runner.scenario(design.layout.setup).service):
            return None
        return Deployable(scenario=scenario, changes=changes)

    def _memory(self, design: Design, scenario: Scenario) -> tuple[str, Change] | None:
        """Return the lever and the change that add the design's host memory, or None if none would add anything."""
        levers = ("shared_pool", "host_memory") if design.pools_memory else ("host_memory", "shared_pool")
        for lever in filter(self.is_free, levers):
            is_pool = lever == "shared_pool"
            # The other kind stands in where even the most of the design's own would add nothing. The kind must not
            # change with the amount, since the search takes less memory never to be quicker.
            if memory_step(scenario, is_pool, 1, self.host_gib_per_gpu):
                change = memory_step(scenario, is_pool, design.memory_steps / MEMORY_STEPS, self.host_gib_per_gpu)
                return (lever, change) if change else None
        return None

    def _with_choice(self, design: Design, lever: str, scenario: Scenario) -> tuple[Scenario, Change | None]:
        """Apply the design's value of one lever to a scenario. The change is None if there was nothing to apply."""
        value = design.choice(lever)
        change = self._offered(lever, scenario).get(value) if value else None
        if not change:
            return scenario, None
        return self.runner.scenario(scenario.setup.changed(change.settings)), change

    def _offered(self, lever: str, scenario: Scenario) -> dict[str, Change]:
        """Return the changes of a lever that the scenario's engine has, by their values."""
        if (lever, scenario) not in self._offers:
            changes = LEVERS[lever].changes(scenario)
            self._offers[lever, scenario] = {
                str(change.value): change for change in changes if _can_be_launched(lever, change, scenario)
            }
        return self._offers[lever, scenario]


def _can_be_launched(lever: str, change: Change, scenario: Scenario) -> bool:
    """Return whether a change alters anything, and a launch line can carry it."""
    if not change.settings:
        return False
    if lever == "router":
        return change.value in cache_aware_routers(scenario.service, with_a_command=True)
    setting = LEVERS[lever].setting
    return ENGINES[scenario.setup.engine].can_set(setting, change.settings.get(setting))
