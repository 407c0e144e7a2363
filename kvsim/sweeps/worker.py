"""Plays cells, in a process on this machine or on a cluster's worker."""

import threading
from dataclasses import dataclass, field
from typing import Any

from kvsim.errors import KvsimError
from kvsim.policy.loader import PolicyFactory
from kvsim.sweeps.cell import Cell, CellFailure, CellOutcome

# A replay seeds the global random generators, so a worker's threads must take turns.
one_at_a_time = threading.Lock()


@dataclass
class CellRunner:
    """Holds the cells to play, by key, with their traces and policies. It is sent to each worker once."""

    cells: dict[str, Cell]
    compile: bool | None
    _prepared_policies: dict[PolicyFactory, PolicyFactory | CellFailure] = field(default_factory=dict)
    _latest_input: object = None
    _copy_of_latest_input: Any = None

    def prepare_policies(self, key: str) -> dict[str, PolicyFactory] | CellFailure:
        """Return a cell's eviction policies by setting, each compiled if that pays over all the cells that use it."""
        cell = self.cells[key]
        policies = {}
        for setting, policy in cell.policies.items():
            if policy not in self._prepared_policies:
                self._prepared_policies[policy] = self._prepare(cell, policy)
            prepared = self._prepared_policies[policy]
            if isinstance(prepared, CellFailure):
                return prepared
            policies[setting] = prepared
        return policies

    def _prepare(self, cell: Cell, policy: PolicyFactory) -> PolicyFactory | CellFailure:
        total_requests = sum(other.num_requests for other in self.cells.values() if policy in other.policies.values())
        try:
            return cell.prepare_policy(policy, total_requests, self.compile)
        except KvsimError as error:
            return CellFailure(str(error))

    def play(self, key: str) -> CellOutcome:
        """Return a cell's figures, or a CellFailure if its policy or its settings are at fault."""
        cell = self.cells[key]
        with one_at_a_time:
            try:
                policies = self.prepare_policies(key)
                if isinstance(policies, CellFailure):
                    return policies
                return cell.play(self._working_copy(cell), policies)
            except (KvsimError, MemoryError) as error:
                return CellFailure(str(error) or "out of memory")

    def _working_copy(self, cell: Cell) -> Any:
        """Return a copy of the cell's trace to play on.

        Playing precomputes large schedules and trees, which stay with the trace. Consecutive cells on one trace share
        them through this copy, and they are freed when the cells move on to another trace.
        """
        if self._latest_input is not cell.shared_input:
            self._copy_of_latest_input = cell.copy_of_input()
            self._latest_input = cell.shared_input
        return self._copy_of_latest_input
