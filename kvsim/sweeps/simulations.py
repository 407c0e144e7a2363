"""A grid of simulations, as `kvsim simulate` makes them: its cells, and the table that their results make."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from kvsim.analysis.digests import digest, factory_digest
from kvsim.errors import KvsimError
from kvsim.policy.loader import EVICTION, PolicyFactory
from kvsim.policy.rule_contracts import PART_SETTINGS, TIER_POLICY_SETTINGS
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.run import Simulator, setting_columns
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import provenance_of
from kvsim.serving.tiers import CACHE_NAMES, TIERS
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions
from kvsim.specs import check_settings, unknown_name_message
from kvsim.sweeps.cell import Cell, CellFailure, CellOutcome, SimulationCell
from kvsim.sweeps.grid import (
    LOAD_OPTIONS,
    SeededTrace,
    as_list,
    combinations,
    load_factories,
    parameter_columns,
    resolve_in,
    seeded_traces,
    seeds_of,
    trace_entries,
    traces_with_options,
)

_OPTIONS = [*(option.name for option in Setup.declared() + TargetOptions.declared()), *LOAD_OPTIONS, "tier"]
_LIST_SETTINGS = [option.name for option in Setup.declared() if option.lists]
_FILE_SETTINGS = ["model", "gpu", "timing"]


def _plural(name: str) -> str:
    return f"{name[:-1]}ies" if name.endswith("y") else f"{name}s"


# A grid may write these settings in the plural, as `routers` for `router`.
PLURALS = {_plural(name): name for name in _FILE_SETTINGS + _LIST_SETTINGS if not name.endswith("s")}


class _LoadedPart(NamedTuple):
    """An eviction policy, an admission rule or a router, as the grid names it and as it was loaded."""

    spec: str
    factory: PolicyFactory | CellFailure


# One eviction policy, one admission rule, one router and any policies of tiers, by the name of the setting.
_PartChoice = dict[str, _LoadedPart]


class _Row(NamedTuple):
    """A row of the table, before its cell has been played."""

    labels: dict[str, object]
    cell_key: str | CellFailure
    """A row whose policy or rule does not load has no cell, and has that failure here."""


@dataclass(frozen=True)
class _RowGroup:
    """Rows that share a trace and hardware, and so also their assumptions and warnings."""

    scenarios: list[Scenario]
    rows: list[_Row] = field(default_factory=list)


@dataclass
class SimulationGrid:
    """The rows of a sweep, and the distinct cells that they need. Rows share a cell wherever its key is the same."""

    cells: dict[str, Cell] = field(default_factory=dict)
    groups: list[_RowGroup] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Mapping[str, object], folder: Path) -> "SimulationGrid":
        """Return the grid that a TOML file's settings describe. Its paths are relative to `folder`."""
        check_settings("top level", settings, ("command", "traces", "seeds", *_OPTIONS, *PLURALS))
        settings = _in_singular(settings) | {"traces": [_in_singular(entry) for entry in trace_entries(settings)]}
        seeds = seeds_of(settings)
        grid = cls()
        simulator = Simulator(WorkOptions())
        workloads: dict[str, Workload] = {}
        for entry, table in traces_with_options(settings, _OPTIONS):
            _move_policies_to_tier(table)
            part_choices = _pop_part_choices(table, folder)
            # `Setup` expands these lists itself, as it does for `kvsim simulate`. Any other list starts a new group.
            lists = {name: table.pop(name, None) for name in _LIST_SETTINGS}
            for options in combinations(table):
                setups = [_normalized(setup, folder) for setup in Setup.combinations({**options, **lists})]
                target = TargetOptions.from_table(options)
                for seeded in seeded_traces(entry, options, seeds, folder):
                    workload = workloads.setdefault(seeded.content_digest, Workload(seeded.trace))
                    grid._add_group(simulator.scenarios(workload, setups), seeded, part_choices, target)
        return grid

    def _add_group(
        self, scenarios: list[Scenario], seeded: SeededTrace, part_choices: list[_PartChoice], target: TargetOptions
    ) -> None:
        """Add a row for each choice of parts, scenario and seed on one trace."""
        _check_tiers_exist(part_choices[0], scenarios)
        group = _RowGroup(scenarios)
        for parts, scenario, seed in itertools.product(part_choices, scenarios, seeded.labels_by_seed):
            labels = seeded.labels_by_seed[seed] | _setting_labels(scenario, parts)
            cell_key = self._add_cell(seeded.content_digest, replace(scenario, seed=seed), parts, target)
            group.rows.append(_Row(labels, cell_key))
        self.groups.append(group)

    def _add_cell(
        self, trace_digest: str, scenario: Scenario, parts: _PartChoice, target: TargetOptions
    ) -> str | CellFailure:
        """Add a cell unless the grid has it already, and return its key, or the failure of a part to load."""
        part_digests = []
        for setting, part in parts.items():
            if isinstance(part.factory, CellFailure):
                return part.factory
            scenario = scenario.with_part(setting, part.factory)
            part_digests.append(factory_digest(part.factory))
        content_digest = digest(trace_digest, _scenario_digest(scenario), part_digests, target)
        cell = SimulationCell(content_digest=content_digest, scenario=scenario, target=target)
        self.cells.setdefault(cell.key, cell)
        return cell.key

    def table(self, results: Mapping[str, CellOutcome]) -> tuple[list[dict[str, object]], list[str]]:
        """Return the table's rows and its warnings, given the outcome of every cell by key."""
        rows = []
        warnings = []
        for group in self.groups:
            notes = {"simulated": True, "assumed": "; ".join(group.scenarios[0].hardware.assumptions)}
            finished = []
            for labels, cell_key in group.rows:
                outcome = cell_key if isinstance(cell_key, CellFailure) else results[cell_key]
                if isinstance(outcome, CellFailure):
                    rows.append({**labels, **notes, "error": outcome.error})
                    continue
                finished.append(outcome)
                # The labels are merged twice: first to lead the columns, and again to win over the figures, since a
                # reused cell may have been stored under other names.
                rows.append({**labels, **outcome, **labels, **notes, "error": None})
            if finished:
                warnings += provenance_of(group.scenarios, finished, {}).warnings
        return rows, list(dict.fromkeys(warnings))


def _scenario_digest(scenario: Scenario) -> str:
    """Return a hash of a scenario's engine, load and seed.

    The names of the model, the GPU and the timing file are left out. They reach a result only through the step times
    and the sizes, which are hashed in their place. So an edit to one of those files counts, and a new name does not.
    """
    engine = scenario.engine
    # The workers that decode, and those that a request enters at. They differ only with prefill workers.
    worker_roles = (engine, engine.entry)
    step_times = [value for role in worker_roles for value in vars(replace(role.step_time, source="")).values()]
    caches = [(role.capacity, role.hybrid, role.ranks_step_together) for role in worker_roles]
    settings = list(vars(replace(engine.setup, model=None, gpu=None, timing=None)).values())
    return digest(
        *step_times,
        settings,
        scenario.layout,
        engine.tiers,
        caches,
        engine.attention_length,
        scenario.load,
        scenario.seed,
    )


def _move_policies_to_tier(table: dict[str, object]) -> None:
    """Take `tier` out of the table, and let its policies serve that cache alone. The others keep the default."""
    tier = table.pop("tier", None)
    if tier is None:
        return
    if tier not in CACHE_NAMES:
        raise KvsimError(unknown_name_message("tier", str(tier), CACHE_NAMES))
    for kind in TIERS:
        if tier == "gpu" and table.get(kind.setting):
            table.setdefault(kind.policy_setting, Setup.policy)
        elif tier == kind.name and kind.policy_setting in table:
            raise KvsimError(f'tier = "{tier}" gives that tier the policies, so leave out {kind.policy_setting}')
        elif tier == kind.name:
            table[kind.policy_setting] = table.pop("policy", Setup.policy)


def _check_tiers_exist(parts: _PartChoice, scenarios: list[Scenario]) -> None:
    """Raise if a policy is given for a tier that no scenario has."""
    present = {tier.kind for scenario in scenarios for tier in scenario.engine.tiers}
    for kind in TIERS:
        if kind.policy_setting in parts and kind not in present:
            raise KvsimError(f"a policy for the {kind.name} tier needs {kind.setting}, with a size above 0")


def _pop_part_choices(table: dict[str, object], folder: Path) -> list[_PartChoice]:
    """Take the policies, admission rules and routers out of `table`, load them, and return their combinations.

    They are expanded here and not by `Setup`, since in a grid their parameters may be lists too.
    """
    loaded = {}
    for option in Setup.declared():
        follows_the_gpu = option.name in TIER_POLICY_SETTINGS.values() and option.name not in table
        if option.name not in PART_SETTINGS or follows_the_gpu:
            continue
        # Of the others, only the router has no default in `Setup`.
        entries = option.listed(as_list(table.pop(option.name, option.default or DEFAULT_ROUTER)))
        contract = PART_SETTINGS[option.name]
        factories = load_factories(entries, folder, contract, "policy" if contract == EVICTION else option.name)
        loaded[option.name] = [_LoadedPart(spec, factory) for spec, factory in factories.items()]
    return [dict(zip(loaded, parts, strict=True)) for parts in itertools.product(*loaded.values())]


def _setting_labels(scenario: Scenario, parts: _PartChoice) -> dict[str, object]:
    """Return the columns that say which settings a row was simulated with."""
    labels: dict[str, object] = {}
    if tensor_parallel_size := scenario.engine.setup.tensor_parallel_size:
        labels["tensor_parallel_size"] = tensor_parallel_size
    labels |= setting_columns(scenario)
    for setting, part in parts.items():
        prefix = "param_" if setting == "policy" else f"{setting}_param_"
        labels |= {setting: part.spec, **parameter_columns(part.spec, prefix)}
    return labels


def _normalized(setup: Setup, folder: Path) -> Setup:
    """Return the set-up with its files looked for in the grid's folder, and its times as floats."""
    changes: dict[str, object] = {}
    for name in _FILE_SETTINGS:
        if value := getattr(setup, name):
            changes[name] = resolve_in(folder, value)
    # Whether it is written as 600 or as 600.0, a time must give the same key and the same type of column.
    for name in ("duration", "warmup_seconds"):
        if (seconds := getattr(setup, name)) is not None:
            changes[name] = float(seconds)
    return setup.changed(changes)


def _in_singular(table: Mapping[str, object]) -> dict[str, object]:
    """Return the table with each plural key renamed to its setting."""
    for plural, name in PLURALS.items():
        if plural in table and name in table:
            raise KvsimError(f"{plural} and {name} are one option; keep one of them")
    return {PLURALS.get(key, key): value for key, value in table.items()}
