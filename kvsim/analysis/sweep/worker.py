"""Plays cells, in this process or on a cluster's worker."""

import threading
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from kvsim.analysis.compare import measured
from kvsim.analysis.measures import Meter, total
from kvsim.analysis.sweep.grid import Cell, Grid
from kvsim.engine.loader import Recipe
from kvsim.engine.prepare import prepare
from kvsim.errors import KvsimError, PolicyError

# A replay seeds the global random generators, so a worker's threads must take turns.
_one_at_a_time = threading.Lock()


@dataclass
class Player:
    """Holds the traces and policies that some cells need. It travels to each worker once."""

    meters: dict[str, Meter]
    recipes: dict[str, Recipe | str]
    requests: Counter[str]
    compile: bool | None
    ready: dict[str, Recipe | str] = field(default_factory=dict)
    latest: tuple[str, Meter] | None = None

    @classmethod
    def of(cls, grid: Grid, cells: list[Cell], compile: bool | None) -> "Player":
        requests: Counter[str] = Counter()
        for cell in cells:
            requests[cell.policy] += len(grid.meters[cell.trace].schedule.trace)
        return cls({cell.trace: grid.meters[cell.trace] for cell in cells}, grid.recipes, requests, compile)

    def meter(self, trace: str) -> Meter:
        """Plans and trees are built on a copy, which lasts only until the cells move on to another trace."""
        if not self.latest or self.latest[0] != trace:
            self.latest = trace, self.meters[trace].on(self.meters[trace].schedule.trace.take(slice(None)))
        return self.latest[1]

    def prepared(self, cell: Cell) -> Recipe | str:
        if cell.policy not in self.ready:
            recipe = self.recipes[cell.policy]
            try:
                if isinstance(recipe, Recipe):
                    recipe = prepare(recipe, self.meter(cell.trace).schedule, self.requests[cell.policy], self.compile)
            except PolicyError as error:
                recipe = str(error)
            self.ready[cell.policy] = recipe
        return self.ready[cell.policy]

    def play(self, cell: Cell) -> dict[str, Any]:
        """The cell's measures, or its `error`."""
        with _one_at_a_time:
            try:
                if isinstance(recipe := self.prepared(cell), str):
                    return {"error": recipe}
                hit_blocks, measures = measured(self.meter(cell.trace), recipe, cell.capacity, cell.seed)
            except (KvsimError, MemoryError) as error:
                return {"error": str(error) or "out of memory"}
        return {**measures, "all_hit_blocks": total(hit_blocks)}
