"""A grid of `simulate`: its cells, and the table that their results make."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvsim.errors import KvsimError
from kvsim.policy.loader import PolicyFactory
from kvsim.policy.rule_contracts import PARTS
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.run import Simulator, setting_columns
from kvsim.serving.scenario import Scenario
from kvsim.serving.summary import provenance_of
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions
from kvsim.specs import check_settings
from kvsim.sweeps.cell import Cell, CellFailure, CellOutcome, SimulationCell, digest
from kvsim.sweeps.grid import (
    LOAD_OPTIONS,
    beside,
    combinations,
    factories_of,
    factory_key,
    listed,
    own_tables,
    parameter_columns,
    seeded_traces,
    seeds_of,
    trace_tables,
)

_OPTIONS = [*(each.name for each in (*Setup.declared(), *TargetOptions.declared())), *LOAD_OPTIONS]
PLURALS = {
    (name[:-1] + "ies" if name.endswith("y") else name + "s"): name
    for name in ("model", "gpu", "timing", *(each.name for each in Setup.declared() if each.lists))
    if not name.endswith("s")
}
_Choice = dict[str, tuple[str, PolicyFactory | CellFailure]]


@dataclass(frozen=True)
class _Group:
    """Rows that share a trace and hardware, and so their warnings. Each has its labels, and its cell's key."""

    scenarios: list[Scenario]
    rows: list[tuple[dict[str, object], str | CellFailure]] = field(default_factory=list)


@dataclass
class SimulationGrid:
    cells: dict[str, Cell] = field(default_factory=dict)
    groups: list[_Group] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Mapping[str, object], folder: Path) -> "SimulationGrid":
        check_settings("top level", settings, ("command", "traces", "seeds", *_OPTIONS, *PLURALS))
        settings = _singular(settings) | {"traces": list(map(_singular, own_tables(settings)))}
        grid, seeds, simulator = cls(), seeds_of(settings), Simulator(WorkOptions())
        workloads: dict[str, Workload] = {}
        for names, table in trace_tables(settings, _OPTIONS):
            choices = _choices(table, folder)
            lists = {each.name: table.pop(each.name, None) for each in Setup.declared() if each.lists}
            for options in combinations(table):
                setups = [_located(each, folder) for each in Setup.combinations({**options, **lists})]
                target = TargetOptions.from_table(options)
                for trace, content, labels in seeded_traces(names, options, seeds, folder):
                    group = _Group(simulator.scenarios(workloads.setdefault(content, Workload(trace)), setups))
                    grid.groups.append(group)
                    for choice, scenario, seed in itertools.product(choices, group.scenarios, labels):
                        cell = grid._cell(content, replace(scenario, seed=seed), choice, target)
                        group.rows.append((labels[seed] | _columns(scenario, choice), cell))
        return grid

    def _cell(self, trace: str, scenario: Scenario, choice: _Choice, target: TargetOptions) -> str | CellFailure:
        keys = []
        for part, (_, factory) in choice.items():
            if isinstance(factory, CellFailure):
                return factory
            scenario = scenario.with_part(part, factory)
            keys.append(factory_key(factory))
        # A model, a GPU or a timing file reaches a result only through the step times and the other settings.
        engine = scenario.engine
        sides = engine, engine.entry
        times = [value for side in sides for value in vars(replace(side.step_time, source="")).values()]
        settings = *vars(replace(engine.setup, model=None, gpu=None, timing=None)).values(), scenario.layout
        settings += engine.tiers, [(side.capacity, side.hybrid, side.ranks_step_together) for side in sides]
        content = digest(trace, *times, settings, engine.attention_length, scenario.load, scenario.seed, keys, target)
        cell = SimulationCell(content, scenario, target)
        return self.cells.setdefault(cell.key, cell).key

    def table(self, results: Mapping[str, CellOutcome]) -> tuple[list[dict[str, object]], list[str]]:
        """The rows, and the warnings."""
        rows, caveats = [], []
        for group in self.groups:
            outcomes = [cell if isinstance(cell, CellFailure) else results[cell] for _, cell in group.rows]
            about = {"simulated": True, "assumed": "; ".join(group.scenarios[0].hardware.assumptions)}
            for (labels, _), outcome in zip(group.rows, outcomes, strict=True):
                figures, error = ({}, outcome.error) if isinstance(outcome, CellFailure) else (outcome, None)
                # The labels come twice: to stand first, and since a reused cell may have had other names.
                rows.append({**labels, **figures, **labels, **about, "error": error})
            if done := [each for each in outcomes if not isinstance(each, CellFailure)]:
                caveats += provenance_of(group.scenarios, done, {}).warnings
        return rows, list(dict.fromkeys(caveats))


def _choices(table: dict[str, object], folder: Path) -> list[_Choice]:
    """Takes the policies, admission rules and routers out of `table`, since their parameters may be lists too."""
    parts = {}
    for each in (each for each in Setup.declared() if each.name in PARTS):
        entries = each.listed(listed(table.pop(each.name, each.default or DEFAULT_ROUTER)))
        parts[each.name] = factories_of(entries, folder, PARTS[each.name], each.name).items()
    return [dict(zip(parts, chosen, strict=True)) for chosen in itertools.product(*parts.values())]


def _columns(scenario: Scenario, choice: _Choice) -> dict[str, object]:
    gpus = scenario.engine.setup.tensor_parallel_size
    columns = ({"tensor_parallel_size": gpus} if gpus else {}) | setting_columns(scenario)
    for part, (spec, _) in choice.items():
        columns |= {part: spec, **parameter_columns(spec, "param_" if part == "policy" else f"{part}_param_")}
    return columns


def _located(setup: Setup, folder: Path) -> Setup:
    files = {name: beside(folder, given) for name in ("model", "gpu", "timing") if (given := getattr(setup, name))}
    # Written as 600 or 600.0, a time gives one key, and one type of column.
    times = {name: float(time) for name in ("duration", "warmup_seconds") if (time := getattr(setup, name)) is not None}
    return setup.changed(files | times)


def _singular(table: Mapping[str, object]) -> dict[str, object]:
    for plural, name in PLURALS.items():
        if plural in table and name in table:
            raise KvsimError(f"{plural} and {name} are one option; keep one of them")
    return {PLURALS.get(key, key): value for key, value in table.items()}
