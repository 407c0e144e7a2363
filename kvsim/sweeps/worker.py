"""Plays cells, in this process or on a cluster's worker."""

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
    """Holds cells by key, with their traces and policies. It travels to each worker once."""

    cells: dict[str, Cell]
    compile: bool | None
    _policies: dict[PolicyFactory, PolicyFactory | CellFailure] = field(default_factory=dict)
    _latest: tuple[object, Any] = None, None

    def prepare(self, key: str) -> PolicyFactory | CellFailure:
        """The cell's eviction policy, compiled once if that pays."""
        if (policy := self.cells[key].policy) not in self._policies:
            requests = sum(each.requests for each in self.cells.values() if each.policy is policy)
            try:
                self._policies[policy] = self.cells[key].prepared(requests, self.compile)
            except KvsimError as error:
                self._policies[policy] = CellFailure(str(error))
        return self._policies[policy]

    def play(self, key: str) -> CellOutcome:
        cell = self.cells[key]
        with one_at_a_time:
            try:
                if isinstance(policy := self.prepare(key), CellFailure):
                    return policy
                # Plans and trees are built on a copy, which lasts only until the cells move on to another trace.
                if self._latest[0] is not cell.shared:
                    self._latest = cell.shared, cell.copy_of_shared()
                return cell.play(self._latest[1], policy)
            except (KvsimError, MemoryError) as error:
                return CellFailure(str(error) or "out of memory")
