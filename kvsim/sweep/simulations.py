"""A grid of `simulate`: its cells, and the table that their results make."""

import itertools
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from kvsim.analysis.capacity import blocks_or_none
from kvsim.analysis.simulation.run import SimulationRow, summarise
from kvsim.analysis.simulation.scenarios import Scenario, Scenarios, plan_scenarios
from kvsim.errors import KvsimError
from kvsim.plain import to_dict
from kvsim.policy.loader import EVICTION, PolicyFactory
from kvsim.serving.rules.contracts import ADMISSION, ROUTING
from kvsim.serving.workload.workload import Workload
from kvsim.settings import ServingOptions
from kvsim.specs import check_settings, split_list
from kvsim.sweep.cell import CellFailure, CellOutcome, SimulationCell, digest
from kvsim.sweep.grid import (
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
from kvsim.sweep.worker import SimulationRunner

_DECLARED = {each.name: each for each in ServingOptions.declared()}
_OPTIONS = [*_DECLARED, *LOAD_OPTIONS]
_PLURALS = {
    "policies": "policy",
    "admissions": "admission",
    "routers": "router",
    "capacities": "capacity",
    "host_memories": "host_memory",
    "disks": "disk",
    "models": "model",
    "gpus": "gpu",
    "timings": "timing",
}
_CONTRACTS = {"policy": EVICTION, "admission": ADMISSION, "router": ROUTING}
_Factories = dict[str, PolicyFactory | CellFailure]


@dataclass(frozen=True)
class _Group:
    """Rows that share a trace and hardware, and so their warnings."""

    scenarios: Scenarios
    options: ServingOptions
    rows: list[tuple[dict[str, object], SimulationCell]] = field(default_factory=list)


@dataclass
class SimulationGrid:
    workloads: dict[str, Workload] = field(default_factory=dict)
    scenarios: dict[str, Scenario | CellFailure] = field(default_factory=dict)
    groups: list[_Group] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Mapping[str, object], folder: Path) -> "SimulationGrid":
        check_settings("top level", settings, ("command", "traces", "seeds", *_OPTIONS, *_PLURALS))
        settings = _singular(settings) | {"traces": list(map(_singular, own_tables(settings)))}
        grid, seeds = cls(), seeds_of(settings)
        for names, table in trace_tables(settings, _OPTIONS):
            # One plan covers all values of the options that `simulate` itself takes lists of.
            lists = {
                name: _values(name, table.pop(name, each.default)) for name, each in _DECLARED.items() if each.container
            }
            parts = [factories_of(lists.pop(name), folder, contract, name) for name, contract in _CONTRACTS.items()]
            for options in combinations(table):
                serving = _serving_options({**options, **lists}, folder)
                for trace, key, labels in seeded_traces(names, options, seeds, folder):
                    plan = plan_scenarios(grid.workloads.setdefault(key, Workload(trace)), serving)
                    grid._add_rows(_Group(plan, serving), key, labels, parts)
        return grid

    def _add_rows(
        self, group: _Group, trace: str, labels: dict[int, dict[str, object]], parts: list[_Factories]
    ) -> None:
        self.groups.append(group)
        # A model, a GPU or a timing file reaches a result only through these numbers and the sizes in blocks.
        times = digest(*vars(replace(group.scenarios.each[0].engine.step_time, source="")).values())
        placement = group.scenarios.deployment and group.scenarios.deployment.placement
        choices = itertools.product(*(each.items() for each in parts))
        for chosen, planned in itertools.product(choices, group.scenarios.each):
            engine, (specs, factories) = planned.engine, zip(*chosen, strict=True)
            numbers = [value for name, value in vars(engine).items() if name not in ("step_time", *_CONTRACTS)]
            key = digest(times, numbers, planned.load, *map(factory_key, factories))
            scenario = replace(planned, engine=replace(engine, **dict(zip(_CONTRACTS, factories, strict=True))))
            self.scenarios.setdefault(
                key, next((each for each in factories if isinstance(each, CellFailure)), scenario)
            )
            columns: dict[str, object] = {"tensor_parallel_size": placement.tensor_parallel_size} if placement else {}
            for name, spec in zip(_CONTRACTS, specs, strict=True):
                columns |= {name: spec, **parameter_columns(spec, "param_" if name == "policy" else f"{name}_param_")}
            sizes = {"capacity": engine.capacity, "host": engine.host_blocks, "disk": engine.disk_blocks}
            columns |= {"replicas": engine.replicas, "agents": planned.load.agents}
            columns |= {f"{name}_blocks": blocks_or_none(blocks) for name, blocks in sizes.items()}
            group.rows.extend((labels[seed] | columns, SimulationCell(trace, key, seed)) for seed in labels)

    @property
    def cells(self) -> list[SimulationCell]:
        return list(dict.fromkeys(cell for group in self.groups for _, cell in group.rows))

    def runner(self, cells: list[SimulationCell], compile: bool | None) -> SimulationRunner:
        requests: Counter[PolicyFactory] = Counter()
        for cell in cells:
            if isinstance(scenario := self.scenarios[cell.scenario], Scenario):
                requests[scenario.engine.policy] += self.workloads[cell.trace].expected_requests(scenario.load)
        traces = {cell.trace: self.workloads[cell.trace].trace for cell in cells}
        return SimulationRunner(
            traces, {cell.scenario: self.scenarios[cell.scenario] for cell in cells}, requests, compile
        )

    def table(self, results: Mapping[str, CellOutcome]) -> tuple[list[dict[str, object]], list[str]]:
        """The rows, and the warnings."""
        rows, caveats = [], []
        for group in self.groups:
            outcomes = [results[cell.key] for _, cell in group.rows]
            about = {"simulated": True, "assumed": "; ".join(group.scenarios.assumptions)}
            for (labels, _), outcome in zip(group.rows, outcomes, strict=True):
                figures = to_dict(outcome)
                error = figures.pop("error", None)
                # The labels come twice: to stand first, and since a reused cell may have had other names.
                rows.append(labels | figures | labels | about | {"error": error})
            if done := [each for each in outcomes if isinstance(each, SimulationRow)]:
                caveats += summarise(group.scenarios, group.options, 0, done).setup.warnings
        return rows, list(dict.fromkeys(caveats))


def _serving_options(table: Mapping[str, object], folder: Path) -> ServingOptions:
    options = ServingOptions.from_table(table)
    model, gpu, timing = (name and beside(folder, name) for name in (options.model, options.gpu, options.timing))
    # Written as 600 or 600.0, a time gives one key, and one type of column.
    times = options.duration, options.warmup_seconds
    duration, warmup = (each if each is None else float(each) for each in times)
    return replace(options, model=model, gpu=gpu, timing=timing, duration=duration, warmup_seconds=warmup)


def _singular(table: Mapping[str, object]) -> dict[str, object]:
    for plural, name in _PLURALS.items():
        if plural in table and name in table:
            raise KvsimError(f"{plural} and {name} are one option; keep one of them")
    return {_PLURALS.get(key, key): value for key, value in table.items()}


def _values(name: str, setting: object) -> list[object]:
    """Text may list several, with commas, as on the command line."""
    if setting == []:
        raise KvsimError(f"{name} is an empty list")
    values = [each for entry in listed(setting) for each in (split_list(entry) if isinstance(entry, str) else [entry])]
    return [int(each) if str(each).isdecimal() else each for each in values]
