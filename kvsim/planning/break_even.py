"""Finds the size of team at which own GPUs and an API cost the same.

GPUs come in steps, so no formula gives that size. It is found by planning for other teams, and two facts keep those
plans few: a deployment also serves any smaller team, and a larger team never needs a cheaper deployment. Near
a deployment's limit, chance can upset both. So the size that is returned has always been planned for itself.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

# The answer is "about" this many developers: teams within this share of each other are not told apart.
_RESOLUTION = 0.03
_MAX_SMALLER_TEAMS = 12
_MAX_LARGER_TEAMS = 4
# A larger team whose GPUs would cost over this many times the API's price is not planned to the end.
_MAX_OVER_THE_API = 2


@dataclass(frozen=True, kw_only=True)
class TeamCost:
    """The cheapest deployment that was found for one size of team."""

    developers: int
    gpus: int
    dollars_per_month: float
    requests_per_month: float
    """What that deployment serves. An API is priced on the same requests."""


# Given a team and the most that its deployment may cost, returns the cheapest, or None if there is none.
TeamPlanner = Callable[[int, float], TeamCost | None]


def break_even_team(yours: TeamCost, api_dollars_per_request: float, plan_for: TeamPlanner) -> int | None:
    """Return the break-even that is nearest to your team, or None if none was found.

    If own GPUs are cheaper for your team, it is the smallest team from which they stay so up to yours. Otherwise it is
    the first larger team for which they are.
    """
    if not api_dollars_per_request or not yours.requests_per_month:
        return None

    def api_dollars(team: TeamCost) -> float:
        return api_dollars_per_request * team.requests_per_month

    def developers_to_pay_for(team: TeamCost) -> float:
        """Return how many developers would spend as much on the API as this team's GPUs cost."""
        return team.developers * team.dollars_per_month / api_dollars(team)

    def first_cheaper_team(developers: int, known: TeamCost) -> int:
        """Return the first team from that size up whose own plan beats the API. `known` is one for which it does."""
        while developers < known.developers:
            team = plan_for(developers, known.dollars_per_month)
            if team and team.dollars_per_month <= api_dollars(team):
                return developers
            developers = math.ceil((1 + _RESOLUTION) * developers)
        return known.developers

    latest = yours
    if yours.dollars_per_month <= api_dollars(yours):
        for _ in range(_MAX_SMALLER_TEAMS):
            smallest = math.ceil(developers_to_pay_for(latest))
            fewer = min(smallest - 1, math.floor((1 - _RESOLUTION) * smallest))
            smaller = plan_for(fewer, latest.dollars_per_month) if fewer else None
            if not smaller or smaller.dollars_per_month > api_dollars(smaller):
                return first_cheaper_team(smallest, latest)
            latest = smaller
        return None

    for _ in range(_MAX_LARGER_TEAMS):
        developers = math.ceil((1 + _RESOLUTION) * developers_to_pay_for(latest))
        larger = plan_for(developers, _MAX_OVER_THE_API * latest.dollars_per_month)
        if not larger:
            return None
        if larger.dollars_per_month <= api_dollars(larger):
            return developers
        latest = larger
    return None
