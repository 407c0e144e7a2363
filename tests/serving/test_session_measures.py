"""Goodput, the waits of starts and of turns, slowdowns, and rows of several seeds."""

import numpy as np
import pytest
from crowded import trace_of
from helpers import TIMING
from scipy import stats

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"sessions": 8, "timing": TIMING, "capacity": 3000, "agents": 6, "duration": 3000, "jobs": 1}


@pytest.fixture
def one_at_a_time(tmp_path):
    """A step takes a second. Each of two sessions has two requests of four steps, with a pause of 1 s between."""
    (tmp_path / "t.toml").write_text(
        "step_ps = 1_000_000_000_000\ntoken_ps = 0\nattention_pair_ps = 0\nkv_read_ps = 0\n"
    )
    trace = trace_of([(second, 1, each, each, "ab"[each], 1, 4) for second in (0, 2) for each in (0, 1)], 2)
    settings = {"timing": str(tmp_path / "t.toml"), "capacity": 20, "max_num_seqs": 1, "jobs": 1}
    return lambda **more: kvsim.simulate(trace, **settings | more)


def test_a_case_worked_by_hand(one_at_a_time):
    # They run from 0, 4, 8 and 12 s. Alone, a session takes 9 s; here they take 12 and 16.
    row = one_at_a_time(arrivals="closed", ttft=4).iloc[0]
    assert (row.mean_start_wait_seconds, row.p90_start_wait_seconds) == (2, 4)
    assert (row.mean_turn_wait_seconds, row.max_turn_wait_seconds, row.stalled_session_share) == (3, 3, 0)
    assert (row.mean_session_slowdown, row.p90_session_slowdown) == pytest.approx((14 / 9, 16 / 9))
    assert (row.requests_per_hour, row.goodput_per_hour) == (3600 * 4 / 16, 3600 * 3 / 16)
    assert [one_at_a_time(arrivals="closed", tpot=tpot).goodput_per_hour[0] for tpot in (0.9, 1)] == [0, 900]
    assert one_at_a_time()[["goodput_per_hour", "mean_session_slowdown"]].isna().all(axis=None)


def test_a_session_that_has_the_engine_to_itself_is_not_slowed():
    alone, crowded = kvsim.simulate(**SMALL | {"agents": [1, 12], "duration": 20_000}).mean_session_slowdown
    assert alone == pytest.approx(1, abs=0.02) and crowded > 1.2


def test_a_request_that_a_router_holds_counts_at_its_wait_so_far(one_at_a_time):
    class Forgetful(kvsim.Router):
        def route(self, request, replicas):
            return None if request.turn else 0

        def route_held(self, held, replicas):
            return 1e6

    table = one_at_a_time(agents=3, duration=1000, warmup_seconds=0, router=Forgetful)
    row, listed = table.iloc[0], table.per_request(unfinished=True)
    held = listed[~listed.finished]
    assert (row.rejected, row.unfinished, len(held), row.stalled_session_share) == (0, 3, 3, 1)
    assert row.max_turn_wait_seconds == row.max_ttft_seconds == 1000 - held.arrival_us.min() / 1e6
    assert row.p90_session_slowdown > 100
    assert held[["replica", "scheduled_us", "finish_us", "hit_tokens"]].isna().all(axis=None)
    assert len(table.per_request()) == len(listed) - 3


def test_seeds_give_the_mean_of_their_own_rows_and_its_interval():
    each = [
        kvsim.simulate(kvsim.load(sessions=8), **SMALL | {"sessions": None}, seed=seed).iloc[0] for seed in range(3)
    ]
    row, rates = kvsim.simulate(**SMALL, seeds=3).iloc[0], [row.requests_per_hour for row in each]
    interval = stats.t.interval(0.95, 2, np.mean(rates), stats.sem(rates))
    assert (row.seeds, row.requests_per_hour) == (3, pytest.approx(np.mean(rates)))
    assert (row.requests_per_hour_low, row.requests_per_hour_high) == pytest.approx(interval)
    assert row.requests == sum(one.requests for one in each)
    assert row.max_turn_wait_seconds == max(one.max_turn_wait_seconds for one in each)


def test_the_command_shows_them(cli, tmp_path):
    flags = "simulate", "--sessions", 8, "--timing", TIMING, "--capacity", 3000, "--agents", 6, "--duration", 3000
    output = cli.output(
        *flags, "--ttft", 2, "--seeds", 2, "--admission", "fcfs,session-gate", "--plot", tmp_path / "a.png"
    )
    words = " ".join(output.split())
    assert all(each in words for each in ("goodput", "±", "turn wait", "slowdown", "of the trace's idle time"))
    assert "one seed" in cli.error(*flags, "--seeds", 2, "--per-request", tmp_path / "a.csv")
    assert "--per-request" in cli.error(*flags, "--unfinished")
    cli.output(*flags, "--unfinished", "--per-request", tmp_path / "a.csv")
    assert "False" in (tmp_path / "a.csv").read_text()
