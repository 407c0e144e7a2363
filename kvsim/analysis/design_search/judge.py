"""Answers a search's questions about designs by simulating them.

A large fleet is searched as a *cell*: a few of its workers, under their share of the agents. A cell is as quick to
simulate as a small deployment. The design that the search ends with is then confirmed whole.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from kvsim.analysis import targets
from kvsim.analysis.boundary import boundary
from kvsim.analysis.confirmation import confirm
from kvsim.analysis.design_search.design import MEMORY_STEPS, Design
from kvsim.analysis.design_search.space import SETTING_LEVERS, DesignSpace
from kvsim.analysis.design_search.stages import Estimate
from kvsim.analysis.runner import SHORT, Trial
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow

# An engine that is busy for less of the time than this is idle: a request mostly has it to itself.
IDLE_BUSY_SHARE = 0.25
# A cell has about this many agents, and enough workers for a router to choose between.
_AGENTS_IN_A_CELL = 128
_FEWEST_WORKERS_IN_A_CELL = 4
# Twelve workers divide evenly by every share of prefill workers that is tried.
_WORKERS_IN_A_CELL_WITH_PREFILL = 12
# If the whole fleet needs more than this many times the workers that its cell did, the cell told us nothing.
_MAX_GROWTH_OVER_A_CELL = 2
# A whole fleet that serves more requests than this takes many seconds to simulate, so it is sized more coarsely.
_REQUESTS_IN_A_HUGE_FLEET = 200_000
# Its size changes in steps of this share of its workers.
_STEP_OF_A_HUGE_FLEET = 0.05
# A smaller size is tried on fresh seeds only if its latency is at most this share of the target.
_SAFE_SHARE_OF_TARGET = 0.9


@dataclass(frozen=True)
class SimulatingJudge:
    """The `Judge` of `plan` and `diagnose`. `price` gives the cost of a design that builds."""

    space: DesignSpace
    price: Callable[[Design], float]

    def cost(self, design: Design) -> float:
        return self.price(design) if self.space.build(design) else math.inf

    def alternatives(self, design: Design) -> dict[str, list[Design]]:
        return self.space.alternatives(design)

    def simplifications(self, design: Design) -> list[str]:
        changes = self.space.changes(design)
        # A router that follows the cache costs nothing, and any other would scatter sessions.
        levers = [lever for lever in SETTING_LEVERS if lever in changes and lever != "router"]
        return sorted(levers, key=lambda lever: not changes[lever].may_change_quality)

    def estimate(self, designs: Sequence[Design]) -> list[Estimate]:
        rows = self.space.runner.rows(Trial(self.cell(design), length=SHORT) for design in designs)
        return [self._estimate_from(row) for row in rows]

    def measure(self, design: Design) -> Estimate:
        return self._estimate_from(self.space.runner.row(Trial(self.cell(design))))

    def keeps_target(self, design: Design) -> bool:
        return confirm(self.space.runner, self.cell(design)).keeps_target

    def cell(self, design: Design) -> Setup:
        """Return the set-up that is simulated for a design: a cell of it if it is large, or else the whole."""
        whole = self.space.setup(design)
        # A stated pool or number of prefill workers serves the whole fleet, and would not shrink with the rest.
        has_fixed_parts = design.layout.setup.shared_pool or (whole.prefill_replicas and not design.prefill_share)
        if not whole.agents or has_fixed_parts:
            return whole
        fewest_workers = _WORKERS_IN_A_CELL_WITH_PREFILL if design.prefill_share else _FEWEST_WORKERS_IN_A_CELL
        workers = max(math.ceil(design.workers * _AGENTS_IN_A_CELL / whole.agents), fewest_workers)
        smaller = replace(design, workers=workers)
        # A cell differs a little from the whole, which is worth it only where it saves a good deal of time.
        if 2 * workers > design.workers or not self.space.build(smaller):
            return whole
        return replace(self.space.setup(smaller), agents=math.ceil(whole.agents * workers / design.workers))

    def confirmed_whole(self, design: Design) -> Design | None:
        """Return the design with the fewest workers that keep the target when the whole fleet is simulated, or None."""
        if self.cell(design) == self.space.setup(design):
            return design
        # A router that breaks ties by taking the first replica can suit a cell, and yet crowd the sessions of a large
        # fleet onto a few replicas. More workers do not mend that, but another router may.
        other_routers = [other for other in self.alternatives(design).get("router", []) if other.choice("router")]
        sized = next(filter(None, map(self._sized_whole, [design, *other_routers])), None)
        return sized and self._with_memory_for_workers(sized)

    def _with_memory_for_workers(self, design: Design) -> Design:
        """Return a confirmed design, or one with all the host memory and fewer workers if that costs less.

        A cell has too few workers to show that more memory would save one in ten of them.
        """
        if design.memory_steps in (0, MEMORY_STEPS):
            return design
        smaller = (
            replace(design, workers=workers, memory_steps=MEMORY_STEPS)
            for workers in range(design.workers - 1, design.layout.fewest_workers - 1, -1)
        )
        cheaper = next((other for other in smaller if self.cost(other) < self.cost(design)), None)
        if not cheaper or not self._is_worth_confirming(cheaper, design):
            return design
        return min(design, self._sized_whole(cheaper) or design, key=self.cost)

    def _sized_whole(self, design: Design) -> Design | None:
        """Return the design with the fewest workers that keep the target on fresh seeds, or None."""
        step = max(int(_STEP_OF_A_HUGE_FLEET * design.workers), 1) if self._is_huge(design) else 1
        most_workers = min(_MAX_GROWTH_OVER_A_CELL * design.workers, design.layout.most_workers)
        # These are the sizes that can be reached from the design's own in whole steps.
        sizes = range(design.workers % step or step, most_workers + 1, step)

        def is_too_small(number: int) -> bool:
            # `boundary` counts from 1.
            return not self._is_worth_confirming(replace(design, workers=sizes[number - 1]), design)

        num_too_small, _ = boundary(is_too_small, len(sizes), sizes.index(design.workers) + 1, exact=True)
        index = num_too_small
        while index < len(sizes):
            sized = replace(design, workers=sizes[index])
            if self.space.build(sized) and confirm(self.space.runner, self.space.setup(sized)).keeps_target:
                return sized
            # The longer that more workers have not helped, the larger the steps.
            index += 1 + max(index // 50, (index - num_too_small) // 2)
        return None

    def _is_worth_confirming(self, candidate: Design, fallback: Design) -> bool:
        """Return whether the whole fleet keeps the target on the command's own seed.

        A huge fleet with fewer workers than `fallback` must keep it with room to spare.
        """
        if candidate.workers < candidate.layout.fewest_workers or not self.space.build(candidate):
            return False
        needs_room = candidate.workers < fallback.workers and self._is_huge(candidate)
        latency_over_target = self.space.runner.latency_over_target(Trial(self.space.setup(candidate)))
        return latency_over_target <= (_SAFE_SHARE_OF_TARGET if needs_room else 1)

    def _is_huge(self, design: Design) -> bool:
        return self.space.scenario(design).expected_requests > _REQUESTS_IN_A_HUGE_FLEET

    def _estimate_from(self, row: SimulationRow) -> Estimate:
        return Estimate(
            latency_over_target=targets.latency_over_target(self.space.runner.target, row.measures),
            is_idle=row.measures.busy_share <= IDLE_BUSY_SHARE,
        )
