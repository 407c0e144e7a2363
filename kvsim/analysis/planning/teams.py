"""What own GPUs cost for teams of other sizes, and where that meets an API."""

import math
from collections.abc import Sequence

from kvsim.analysis.planning.costs import ApiCost
from kvsim.analysis.planning.demand import Demand
from kvsim.analysis.planning.designs import Design
from kvsim.analysis.planning.result import Plan, TeamCost

_MOST_TEAM_GROWTH = 100


def team_costs(design: Design, plan: Plan, demand: Demand) -> list[TeamCost]:
    """The least team that needs each further worker, if a worker carries as many agents as in this plan."""
    if not (demand.developers and demand.planned_agents):
        return []
    spares = (2 if design.sized.prefill_replicas else 1) * demand.spare_replica
    each, least = plan.dollars_per_month / (design.workers + spares), 2 if design.prefill_share else 1
    found: list[TeamCost] = []
    most, team = _MOST_TEAM_GROWTH * demand.developers, 1
    while team <= most:
        load = demand.agents_for(team) / demand.planned_agents
        # Only a larger team is given the plan's room, since the search has refused fewer workers for this one.
        load = load if load <= 1 else max(load / (plan.most_load or 1), 1)
        dollars = each * (max(math.ceil(round(design.workers * load, 6)), least) + spares)
        found += [] if found and found[-1].dollars_per_month == dollars else [TeamCost(team, dollars)]
        team += 1 + team // 200
    return found


def break_even(own: Sequence[TeamCost], api: ApiCost) -> int | None:
    """Workers come in whole numbers, so the two may meet several times. This is the last."""
    if not (own and api.dollars_per_developer):
        return None
    teams = [(math.ceil(step.dollars_per_month / api.dollars_per_developer), step) for step in own]
    last = max((place for place, (team, step) in enumerate(teams) if team > step.developers), default=0)
    return min(teams[last][0], own[last + 1].developers) if own[last + 1 :] else None
