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

    def prepare_policy(self, key: str) -> PolicyFactory | CellFailure:
        """Return a cell's eviction policy, compiled if that pays over all the cells that use it."""
        cell = self.cells[key]
        if cell.policy not in self._prepared_policies:
            total_requests = sum(other.num_requests for other in self.cells.values() if other.policy is cell.policy)
            try:
                self._prepared_policies[cell.policy] = cell.prepare_policy(total_requests, self.compile)
            except KvsimError as error:
                self._prepared_policies[cell.policy] = CellFailure(str(error))
        return self._prepared_policies[cell.policy]

    def play(self, key: str) -> CellOutcome:
        """Return a cell's figures, or a CellFailure if its policy or its settings are at fault."""
        cell = self.cells[key]
        with one_at_a_time:
            try:
                policy = self.prepare_policy(key)
                if isinstance(policy, CellFailure):
                    return policy
                return cell.play(self._working_copy(cell), policy)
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
