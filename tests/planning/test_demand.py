"""How a log and a team become the load to plan for."""

import numpy as np
import pandas
import pytest

import kvsim
from kvsim.planning.demand import find_demand
from kvsim.serving.config import Setup
from kvsim.serving.workload.workload import Workload
from kvsim.settings import PlanOptions

HOUR = 3600
DAY = 24 * HOUR


def demand_of(sessions, setup=None, **options):
    """Each session is a list of the times of its requests, which are answered at once."""
    rows = [
        {"time_s": float(time), "session": f"s{number}", "prompt_tokens": 999, "output_tokens": 5, "latency": 0}
        for number, times in enumerate(sessions)
        for time in times
    ]
    workload = Workload(kvsim.load(pandas.DataFrame(rows).sort_values("time_s")))
    return find_demand(workload, setup or Setup(), PlanOptions(**options))[0]


def shift(start, hours, every=1000):
    return list(np.arange(start, start + hours * HOUR, every))


def test_a_night_is_not_idle_time_but_lunch_is():
    one_day = demand_of([shift(0, 8)] * 4, developers=200)
    two_days = demand_of([shift(0, 8) + shift(DAY, 8)] * 4, developers=200)
    with_lunch = demand_of([shift(0, 4) + shift(6 * HOUR, 4)] * 4, developers=200)
    assert (one_day.agents, two_days.agents, two_days.break_hours) == (60, 60, 8)
    assert with_lunch.agents < 55


@pytest.mark.parametrize(
    "strays",
    [
        [shift(26 * DAY, 1 / 60, 10)],
        [shift(day * DAY, 1 / 60, 0.5) for day in (5, 9, 26)],
        [shift(day * DAY, 3, 1500) for day in range(1, 9)],
    ],
)
def test_stray_requests_are_not_days_of_traffic(strays):
    demand = demand_of([shift(0, 1, 20)] * 5 + strays, developers=10)
    assert (demand.hours_from_the_log, demand.working_hours) == (False, 8)


def test_work_across_midnight_is_one_day():
    sessions = [[0]] + [shift(day * DAY + 23 * HOUR, 2, 60) for day in (0, 10)]
    assert not demand_of(sessions, developers=10).hours_from_the_log


@pytest.mark.parametrize(
    ("sessions", "hours"),
    [([shift(day * DAY, 6, 60) for day in (0, 1, 20)], 6), ([shift(0, 80, 60)], 24)],
)
def test_working_hours_come_from_the_days_with_traffic(sessions, hours):
    demand = demand_of(sessions, developers=10)
    assert demand.hours_from_the_log
    assert demand.working_hours == pytest.approx(hours, rel=0.02)


def chat(*shifts):
    return demand_of([[time] for times in shifts for time in times])


def test_chat_is_not_spread_over_days_without_traffic():
    hour = shift(0, 1, 10)
    alone = chat(hour)
    assert alone.requests_per_month == pytest.approx(360 * 730, rel=0.01)
    assert (alone.planned_agents, alone.planned_agents_low, alone.planned_agents_high) == (None, None, None)
    for later in (shift(26 * DAY, 1 / 60, 10), shift(DAY / 2 + DAY, 1 / 60, 10), shift(26 * DAY, 1, 10)):
        assert chat(hour, later).requests_per_month == pytest.approx(alone.requests_per_month, rel=0.02)


def test_chat_keeps_its_nights_and_weekends():
    weekdays = [shift(day * DAY, 8, 1200) for day in range(57) if day % 7 < 5]
    assert chat(*weekdays).requests_per_month == pytest.approx(24 * 5 / 7 * 730 / 24, rel=0.03)


def random_sessions(count, seed):
    """Each has 20 pauses of one length, from 400 to 2,000 s. So the true share at work is 300 / 1,200."""
    pauses = np.random.default_rng(seed).uniform(400, 2000, count)
    return [pause * np.arange(21) for pause in pauses]


def test_a_smaller_log_gives_a_wider_range():
    demands = [demand_of(random_sessions(count, 0), developers=1000) for count in (1, 5, 30, 300)]
    widths = [demand.planned_agents_high / demand.planned_agents_low for demand in demands]
    assert widths == sorted(widths, reverse=True)
    assert widths[0] > 4 and 1 < widths[-1] < 1.15


@pytest.mark.parametrize("count", [4, 25])
def test_the_range_holds_the_true_share(count):
    demands = [demand_of(random_sessions(count, seed), developers=100) for seed in range(30)]
    assert sum(demand.at_work_share_low <= 0.25 <= demand.at_work_share_high for demand in demands) >= 27


def test_the_range_covers_pauses_that_may_or_may_not_be_breaks():
    six_hours_off = demand_of([shift(0, 2) + shift(8 * HOUR, 2)] * 100, developers=100)
    assert six_hours_off.at_work_share < 0.15 and six_hours_off.at_work_share_high >= 0.3
    ten_hours_off = demand_of([shift(0, 2) + shift(12 * HOUR, 2)] * 100, developers=100)
    assert ten_hours_off.at_work_share == pytest.approx(0.3) and ten_hours_off.at_work_share_low < 0.1


def test_only_agents_that_follow_from_developers_have_a_range():
    sessions = random_sessions(10, 0)
    plain = demand_of(sessions, developers=100)
    grown = demand_of(sessions, developers=100, headroom="100%")
    assert plain.planned_agents_low < plain.planned_agents < plain.planned_agents_high
    assert grown.planned_agents_low == 2 * plain.planned_agents_low
    assert grown.planned_agents_high == 2 * plain.planned_agents_high
    for demand in (demand_of(sessions, Setup(agents=8), developers=100, headroom="50%"), demand_of(sessions)):
        assert demand.planned_agents_low == demand.planned_agents == demand.planned_agents_high
