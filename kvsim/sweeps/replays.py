"""A grid of `run`: its cells, and the table that their results make."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from kvsim.analysis.compare import PolicyRow, check_belady, overflow_warnings
from kvsim.errors import KvsimError
from kvsim.plain import to_dict
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.replay.measures import ReplayMeasures, ReplayScenario
from kvsim.settings import ReplayOptions
from kvsim.sizes import blocks_or_none
from kvsim.specs import check_settings
from kvsim.sweeps.cell import Cell, CellFailure, CellOutcome, ReplayCell, digest
from kvsim.sweeps.grid import (
    LOAD_OPTIONS,
    beside,
    combinations,
    factories_of,
    factory_key,
    listed,
    parameter_columns,
    seeded_traces,
    seeds_of,
    trace_tables,
)

_OPTIONS = [*(each.name for each in ReplayOptions.declared()), *LOAD_OPTIONS]


@dataclass(frozen=True)
class _Row:
    """`labels` are the trace's name and the options that were set, as they were written."""

    labels: Mapping[str, object]
    policy: str
    capacity: int
    cells: list[str | CellFailure]
    """The keys of its own cell, of LRU's and of Belady's. A policy that does not load has no cell."""
    belady_is_a_bound: bool


@dataclass
class ReplayGrid:
    scenarios: dict[str, ReplayScenario] = field(default_factory=dict)
    cells: dict[str, Cell] = field(default_factory=dict)
    rows: list[_Row] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Mapping[str, object], folder: Path) -> "ReplayGrid":
        check_settings("top level", settings, ("command", "traces", "policies", "capacities", "seeds", *_OPTIONS))
        for axis in ("policies", "capacities"):
            if not settings.get(axis):
                raise KvsimError(f"it lists no {axis}")
        grid, seeds = cls(), seeds_of(settings)
        policies, yardsticks = factories_of(settings["policies"], folder), [builtin("lru"), builtin("belady")]
        sizes = ",".join(map(str, listed(settings["capacities"])))
        for names, table in trace_tables(settings, _OPTIONS):
            for options in combinations(table):
                rules = ReplayOptions.from_table(options)
                rules = replace(rules, model=rules.model and beside(folder, rules.model))
                for trace, content, labels in seeded_traces(names, options, seeds, folder):
                    scenario = ReplayScenario.of(trace, rules)
                    key = digest(content, scenario.schedule.rules, scenario.skip)
                    grid.scenarios.setdefault(key, scenario)
                    bounded = scenario.schedule.rules.belady_is_a_bound
                    for seed, capacity in itertools.product(labels, scenario.capacities(sizes)):
                        both = [grid._cell(key, each, capacity, seed) for each in yardsticks]
                        for spec, policy in policies.items():
                            cells = [grid._cell(key, policy, capacity, seed), *both]
                            grid.rows.append(_Row(labels[seed], spec, capacity, cells, bounded))
        return grid

    def _cell(self, scenario: str, policy: PolicyFactory | CellFailure, capacity: int, seed: int) -> str | CellFailure:
        if isinstance(policy, CellFailure):
            return policy
        cell = ReplayCell(digest(scenario, factory_key(policy)), self.scenarios[scenario], policy, capacity, seed)
        return self.cells.setdefault(cell.key, cell).key

    def table(self, results: Mapping[str, CellOutcome]) -> tuple[list[dict[str, object]], list[str]]:
        """The rows, and the warnings."""
        figures = [_figures(row, results) for row in self.rows]
        metas = [scenario.provenance() for scenario in self.scenarios.values()]
        caveats = [*dict.fromkeys(text for meta in metas for text in (*meta.warnings, meta.belady_caveat) if text)]
        caveats += overflow_warnings(each for each in figures if isinstance(each, PolicyRow))
        return list(map(_columns, self.rows, figures)), caveats


def _figures(row: _Row, results: Mapping[str, CellOutcome]) -> PolicyRow | CellFailure:
    outcomes = [cell if isinstance(cell, CellFailure) else results[cell] for cell in row.cells]
    if failures := [each for each in outcomes if isinstance(each, CellFailure)]:
        return failures[0]
    own, _, belady = finished = [each for each in outcomes if not isinstance(each, CellFailure)]
    if row.belady_is_a_bound:
        check_belady({row.policy: own["all_hit_blocks"]}, belady["all_hit_blocks"], row.capacity)
    return PolicyRow.of(row.policy, row.capacity, *(msgspec.convert(each, ReplayMeasures) for each in finished))


def _columns(row: _Row, figures: PolicyRow | CellFailure) -> dict[str, object]:
    """Which columns there are depends on the options and parameters that the grid sets."""
    labels = {**row.labels, "policy": row.policy, **parameter_columns(row.policy)}
    labels["capacity_blocks"] = blocks_or_none(row.capacity)
    return {**labels, **to_dict(figures), "error": figures.error if isinstance(figures, CellFailure) else None}
