"""Plans for teams of other sizes, as the search for a break-even asks for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kvsim.analysis.confirmation import confirm, rows_as_simulated
from kvsim.analysis.design_search.stages import Search
from kvsim.analysis.runner import with_fixed_duration
from kvsim.planning.break_even import TeamCost
from kvsim.planning.demand import WORKING_DAYS_A_MONTH, Demand
from kvsim.planning.description import speed_of
from kvsim.planning.layouts import list_layouts
from kvsim.planning.purchase import Purchaser
from kvsim.progress import progress
from kvsim.serving.config import MAX_AGENTS, Setup


def requests_served_per_month(demand: Demand, requests_per_hour: float) -> float:
    """Return what a deployment serves in a month, given its simulated throughput under the planned load.

    Agents wait for their answers, so they make fewer requests of a slow deployment than they did in the log.
    """
    if not demand.planned_agents:
        return demand.requests_per_month
    return requests_per_hour / (1 + demand.growth) * demand.working_hours * WORKING_DAYS_A_MONTH


@dataclass(eq=False, kw_only=True)
class OtherTeams:
    """Runs `plan`'s search for other teams, except that a large fleet is not confirmed whole.

    `setups` has the user's settings for one model, once for each kind of GPU.
    """

    purchaser: Purchaser
    demand: Demand
    setups: Sequence[Setup]
    planned: dict[int, TeamCost] = field(default_factory=dict)

    def plan_for(self, developers: int, max_dollars: float) -> TeamCost | None:
        """Return the cheapest deployment for a team, or None if none within `max_dollars` keeps the target."""
        agents = self.demand.agents_for(developers)
        if developers in self.planned or agents > MAX_AGENTS:
            return self.planned.get(developers)
        purchaser = self.purchaser
        runner = purchaser.space.runner
        setups = [with_fixed_duration(runner.workload, replace(setup, agents=agents)) for setup in self.setups]
        with progress(f"planning for {developers:,} developers, to find the break-even", None):
            starts = list_layouts(purchaser.space, setups).starts
            # A plan's cost is rounded to cents.
            design = Search(purchaser.judge).cheapest(starts, max_dollars + 0.01)
        if not design:
            return None
        # The API is priced on the same throughput as in a plan for this team.
        speed = speed_of(rows_as_simulated(runner, confirm(runner, purchaser.judge.cell(design))), agents)
        self.planned[developers] = TeamCost(
            developers=developers,
            gpus=purchaser.gpus(design),
            dollars_per_month=round(purchaser.dollars_per_month(design), 2),
            requests_per_month=requests_served_per_month(self.demand, speed.requests_per_hour),
        )
        return self.planned[developers]
