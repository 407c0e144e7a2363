"""Searches for the plans: the cheapest for each model, and two alternatives to the cheapest of all."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from kvsim.analysis.confirmation import confirm, rows_as_simulated
from kvsim.analysis.design_search.design import Design
from kvsim.analysis.design_search.stages import Estimate, Search
from kvsim.analysis.runner import SHORT, Trial
from kvsim.errors import KvsimError
from kvsim.planning.description import describe_plan
from kvsim.planning.layouts import list_layouts
from kvsim.planning.purchase import Purchaser
from kvsim.planning.result import Plan
from kvsim.progress import progress
from kvsim.serving.config import Setup
from kvsim.serving.run import SimulationRow

# A plan on another GPU is worth showing up to this multiple of the cheapest plan's cost.
_STILL_OF_INTEREST = 1.5


@dataclass(eq=False, kw_only=True)
class PlanShortlist:
    """Keeps what it has found as it goes, since Ctrl-C may end it at any time."""

    purchaser: Purchaser
    developers: int | None
    plans: dict[Design, Plan] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    _searches: list[Search] = field(default_factory=list)

    @property
    def designs(self) -> list[Design]:
        """Those of the plans, the cheapest first."""
        return sorted(self.plans, key=self.purchaser.dollars_per_month)

    @property
    def estimates(self) -> dict[Design, Estimate]:
        return {design: estimate for search in self._searches for design, estimate in search.estimates.items()}

    def search(self, setups_by_model: Mapping[str, Sequence[Setup]]) -> None:
        """Find the plans. Each model has the user's settings once for each kind of GPU."""
        space = self.purchaser.space
        starts_by_model = {}
        for model, setups in setups_by_model.items():
            with progress(f"laying out {model}", None):
                layouts = list_layouts(space, setups)
            self.left_out += layouts.left_out
            starts_by_model[model] = layouts.starts
            found = self._add_cheapest(self.purchaser, layouts.starts, f"searching {model}")
            if layouts.starts and not found and len(setups_by_model) > 1:
                self.left_out.append(f"Nothing that was tried keeps the target with {model}")
        if not self.plans:
            return

        best = self.plans[self.designs[0]]
        on_other_gpus = [start for start in starts_by_model[best.model] if start.layout.setup.gpu != best.gpu]
        max_dollars = _STILL_OF_INTEREST * best.dollars_per_month
        self._add_cheapest(self.purchaser, on_other_gpus, "searching other GPUs", max_dollars)

        if best.may_change_quality and space.is_free("fp8_kv"):
            exact = replace(self.purchaser, space=replace(space, pinned={*space.pinned, "kv_dtype"}))
            on_this_gpu = [setup for setup in setups_by_model[best.model] if setup.gpu == best.gpu]
            if not self._add_cheapest(exact, list_layouts(exact.space, on_this_gpu).starts, "searching without fp8"):
                self.left_out.append(f"Nothing that was tried on {best.gpu} keeps the target without an fp8 cache")

    def keep_the_best_so_far(self) -> None:
        """After Ctrl-C, add the interrupted search's best design, from simulations that are already done."""
        if not self._searches:
            return
        search = self._searches[-1]
        runner = self.purchaser.space.runner
        if search.best and search.best not in self.plans:
            cell = self.purchaser.judge.cell(search.best)
            confirmation = confirm(runner, cell)
            is_whole = cell == self.purchaser.bought(search.best).setup
            seeds = confirmation.fresh_seeds if is_whole else []
            self.plans[search.best] = self._describe(search.best, confirmation.fresh_rows, seeds)
        elif search.unconfirmed and not self.plans:
            row = runner.row(Trial(self.purchaser.judge.cell(search.unconfirmed), length=SHORT))
            self.plans[search.unconfirmed] = self._describe(search.unconfirmed, [row], [])

    def nearest_miss(self) -> tuple[Plan, SimulationRow]:
        """Return the design that came nearest to the target, and its worst simulation. Raise if none could start."""
        estimates = self.estimates
        misses = [design for search in self._searches if (design := search.nearest_miss())]
        if not misses:
            raise KvsimError(self.left_out[0] if self.left_out else "no layout can start with these settings")
        design = min(misses, key=lambda miss: estimates[miss].latency_over_target)
        worst = confirm(self.purchaser.space.runner, self.purchaser.judge.cell(design)).worst_row
        return self._describe(design, [worst], []), worst

    def _add_cheapest(
        self, purchaser: Purchaser, starts: Sequence[Design], label: str, max_dollars: float = math.inf
    ) -> bool:
        """Search these layouts, and add the cheapest design to the plans. Return whether there was one."""
        if self.plans:
            label += f" (best so far: ${self.plans[self.designs[0]].dollars_per_month:,.0f} a month)"
        search = Search(purchaser.judge)
        self._searches.append(search)
        with progress(label, None):
            design = search.cheapest(starts, max_dollars)
            design = design and purchaser.judge.confirmed_whole(design)
            # With a spare replica, what is bought is more than what was searched.
            runner = purchaser.space.runner
            confirmation = design and confirm(runner, purchaser.bought(design).setup)
            rows = rows_as_simulated(runner, confirmation) if confirmation and confirmation.keeps_target else []
        # The search is over, so a later Ctrl-C has nothing to take from it.
        search.best = search.unconfirmed = None
        if not (design and confirmation and confirmation.keeps_target):
            return False
        self.plans.setdefault(design, self._describe(design, rows, confirmation.fresh_seeds))
        return True

    def _describe(self, design: Design, rows: Sequence[SimulationRow], seeds: list[int]) -> Plan:
        scenario = self.purchaser.bought(design)
        return describe_plan(scenario, rows, seeds, self.purchaser.dollars_per_month(design), self.developers)
