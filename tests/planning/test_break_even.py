"""A break-even agrees with the plans at that size. A price list stands in for the planner."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvsim.planning.break_even import TeamCost, break_even_team

REQUESTS_PER_DEVELOPER = 1000
# The most developers that each deployment serves, and its dollars a month. Larger ones repeat the last.
DEPLOYMENTS = [(12, 2600), (40, 5200), (110, 10_400), (260, 20_800)]


def plan_for(developers, budget=math.inf):
    largest, its_dollars = DEPLOYMENTS[-1]
    dollars = next((cost for most, cost in DEPLOYMENTS if developers <= most), None)
    dollars = dollars or its_dollars * math.ceil(developers / largest)
    requests = developers * REQUESTS_PER_DEVELOPER
    team = TeamCost(developers=developers, gpus=1, dollars_per_month=dollars, requests_per_month=requests)
    return team if dollars <= budget else None


@given(st.integers(1, 3000), st.floats(20, 2000))
def test_own_gpus_become_cheaper_at_the_break_even(yours, dollars_per_developer):
    def own_is_cheaper(developers):
        return plan_for(developers).dollars_per_month <= developers * dollars_per_developer * (1 + 1e-9)

    team = break_even_team(plan_for(yours), dollars_per_developer / REQUESTS_PER_DEVELOPER, plan_for)
    if team is None:
        # Only an API that costs about as much as a full deployment, or less, may leave the question open.
        assert dollars_per_developer < 2 * DEPLOYMENTS[-1][1] / DEPLOYMENTS[-1][0]
        return
    assert own_is_cheaper(team)
    assert (team <= yours) == own_is_cheaper(yours)
    a_little_smaller = range(max(math.floor(0.93 * team) - 1, 1), team)
    assert team == 1 or not all(map(own_is_cheaper, a_little_smaller))


@pytest.mark.parametrize(("yours", "team"), [(35, 15), (10, 8), (5, 8), (13, 15)])
def test_it_is_the_one_nearest_to_your_team(yours, team):
    # At $365 a developer, own GPUs are cheaper from 8 to 12 developers, and again from 15.
    assert break_even_team(plan_for(yours), 0.365, plan_for) == team


def test_it_is_never_a_team_whose_own_plan_is_dearer_than_the_api():
    def unlucky_plan_for(developers, budget):
        return None if developers == 15 else plan_for(developers, budget)

    assert break_even_team(plan_for(35), 0.365, unlucky_plan_for) == 16
