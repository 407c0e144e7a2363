"""A grid of replays, as `kvsim run` makes them: its cells, and the table that their results make."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec

from kvsim.analysis.compare import PolicyRow, check_belady, overflow_warnings
from kvsim.analysis.digests import digest, factory_digest, scenario_digest
from kvsim.errors import KvsimError
from kvsim.plain import to_dict
from kvsim.policy.loader import PolicyFactory, builtin
from kvsim.replay.measures import ReplayMeasures, ReplayScenario
from kvsim.settings import ReplayOptions
from kvsim.sizes import blocks_or_none
from kvsim.specs import check_settings
from kvsim.sweeps.cell import Cell, CellFailure, CellOutcome, ReplayCell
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
    traces_with_options,
)

_OPTIONS = [*(option.name for option in ReplayOptions.declared()), *LOAD_OPTIONS]


@dataclass(frozen=True, kw_only=True)
class _Row:
    """A row of the table, before its cells have been played."""

    labels: Mapping[str, object]
    """The trace's name, the options as they were written, and the seed."""
    policy: str
    capacity: int
    cell_keys: list[str | CellFailure]
    """The keys of the policy's cell, of LRU's and of Belady's. A policy that does not load has its failure here."""
    belady_is_a_bound: bool


@dataclass(kw_only=True)
class ReplayGrid:
    """The rows of a sweep, and the distinct cells that they need. Rows share a cell wherever its key is the same."""

    policies: dict[str, PolicyFactory | CellFailure]
    lru: PolicyFactory
    belady: PolicyFactory
    capacities: str
    """As on the command line. How many blocks a size comes to depends on the trace and the model."""
    scenarios: dict[str, ReplayScenario] = field(default_factory=dict)
    cells: dict[str, Cell] = field(default_factory=dict)
    rows: list[_Row] = field(default_factory=list)

    @classmethod
    def of(cls, settings: Mapping[str, object], folder: Path) -> "ReplayGrid":
        """Return the grid that a TOML file's settings describe. Its paths are relative to `folder`."""
        check_settings("top level", settings, ("command", "traces", "policies", "capacities", "seeds", *_OPTIONS))
        for axis in ("policies", "capacities"):
            if not settings.get(axis):
                raise KvsimError(f"it lists no {axis}")
        seeds = seeds_of(settings)
        grid = cls(
            policies=load_factories(settings["policies"], folder),
            lru=builtin("lru"),
            belady=builtin("belady"),
            capacities=",".join(map(str, as_list(settings["capacities"]))),
        )
        for entry, table in traces_with_options(settings, _OPTIONS):
            for options in combinations(table):
                rules = ReplayOptions.from_table(options)
                if rules.model:
                    rules = replace(rules, model=resolve_in(folder, rules.model))
                for seeded in seeded_traces(entry, options, seeds, folder):
                    grid._add_rows(seeded, rules)
        return grid

    def _add_rows(self, seeded: SeededTrace, rules: ReplayOptions) -> None:
        """Add a row for each seed, capacity and policy on one trace."""
        scenario = ReplayScenario.of(seeded.trace, rules)
        scenario_key = scenario_digest(scenario)
        self.scenarios.setdefault(scenario_key, scenario)
        for seed, capacity in itertools.product(seeded.labels_by_seed, scenario.capacities(self.capacities)):
            lru_key = self._add_cell(scenario_key, self.lru, capacity, seed)
            belady_key = self._add_cell(scenario_key, self.belady, capacity, seed)
            for spec, policy in self.policies.items():
                row = _Row(
                    labels=seeded.labels_by_seed[seed],
                    policy=spec,
                    capacity=capacity,
                    cell_keys=[self._add_cell(scenario_key, policy, capacity, seed), lru_key, belady_key],
                    belady_is_a_bound=scenario.schedule.rules.belady_is_a_bound,
                )
                self.rows.append(row)

    def _add_cell(
        self, scenario_key: str, policy: PolicyFactory | CellFailure, capacity: int, seed: int
    ) -> str | CellFailure:
        """Add a cell unless the grid has it already, and return its key, or the failure of its policy to load."""
        if isinstance(policy, CellFailure):
            return policy
        cell = ReplayCell(
            content_digest=digest(scenario_key, factory_digest(policy)),
            shared_input=self.scenarios[scenario_key],
            policy=policy,
            capacity=capacity,
            seed=seed,
        )
        self.cells.setdefault(cell.key, cell)
        return cell.key

    def table(self, results: Mapping[str, CellOutcome]) -> tuple[list[dict[str, object]], list[str]]:
        """Return the table's rows and its warnings, given the outcome of every cell by key."""
        row_results = [_row_result(row, results) for row in self.rows]
        warnings = []
        for scenario in self.scenarios.values():
            meta = scenario.provenance()
            warnings += meta.warnings
            if meta.belady_caveat:
                warnings.append(meta.belady_caveat)
        warnings = list(dict.fromkeys(warnings))
        warnings += overflow_warnings(result for result in row_results if isinstance(result, PolicyRow))
        return list(map(_columns, self.rows, row_results)), warnings


def _row_result(row: _Row, results: Mapping[str, CellOutcome]) -> PolicyRow | CellFailure:
    """Return a policy's measures beside LRU's and Belady's, or the first failure among those three cells."""
    finished = []
    for key in row.cell_keys:
        outcome = key if isinstance(key, CellFailure) else results[key]
        if isinstance(outcome, CellFailure):
            return outcome
        finished.append(outcome)
    policy_figures, _, belady_figures = finished
    if row.belady_is_a_bound:
        check_belady({row.policy: policy_figures["all_hit_blocks"]}, belady_figures["all_hit_blocks"], row.capacity)
    measures = [msgspec.convert(figures, ReplayMeasures) for figures in finished]
    return PolicyRow.of(row.policy, row.capacity, *measures)


def _columns(row: _Row, result: PolicyRow | CellFailure) -> dict[str, object]:
    """Return a row's columns. Which there are depends on the options and the parameters that the grid sets."""
    return {
        **row.labels,
        "policy": row.policy,
        **parameter_columns(row.policy),
        "capacity_blocks": blocks_or_none(row.capacity),
        **to_dict(result),
        "error": result.error if isinstance(result, CellFailure) else None,
    }
