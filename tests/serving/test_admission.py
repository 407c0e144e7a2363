"""The built-in admission rules, on cases worked by hand and on real sessions."""

from dataclasses import replace
from functools import partial

import pytest
import slow_rules
from crowded import ROUND, Case, trace_of
from helpers import TIMING, mirrored

import kvsim
from kvsim.policies.admission.session_cap import SessionCap
from kvsim.policies.admission.thunderagent import ThunderAgent
from kvsim.policies.admission.working_set import DEADLINE
from kvsim.policy.loader import find_policy
from kvsim.policy.rule_contracts import PARTS

pytestmark = pytest.mark.filterwarnings("ignore")


def case_of(*requests, **changes):
    """From (arrival, agent, chain). Ten blocks of 100 tokens fit, a step takes a second, and an answer is a token."""
    rows = [(arrival, 0, agent, agent, chain, 1, 1) for arrival, agent, chain in sorted(requests)]
    return Case(trace_of(rows, 100), ROUND | {"host_token_ps": 0}, capacity=10, **changes)


def starts(case, rule):
    return [job[2] / 1e6 for job in case.fast(admission=rule)[1].values()]


@pytest.mark.parametrize(
    ("rule", "host", "start"),
    [
        ("thunderagent", 0, 305),  # the first check after the other has been idle for 300 s
        ("thunderagent:half_life=1", 0, 5),  # by the first check the other counts for a sixteenth
        ("thunderagent:timeout=20", 0, 25),
        ("thunderagent", 20, 2),
    ],
)
def test_thunderagent_holds_a_new_program_that_does_not_fit(rule, host, start):
    assert starts(case_of((0, 0, "abcde"), (2, 1, "vwxyz"), host=host), rule) == [0, start]


def test_thunderagent_pauses_the_shorter_program_when_another_grows():
    case = case_of((0, 0, "ab"), (0, 1, "vwx"), (2, 1, "vwxyzuv"), (6, 0, "abc"), (7, 1, "vwxyzuv"))
    assert starts(case, "thunderagent") == [0, 0, 2, 310, 7]


def test_thunderagent_passes_through_traffic_that_never_comes_back():
    lone = [(400 * agent, agent, "abcde") for agent in range(21)]
    assert starts(case_of(*lone, (8002, 21, "vwxyz")), "thunderagent")[-1] == 8002


# At 100 tokens a step the first prompt takes 6 s, and each later one a single step. The last ends at 15 s.
AT_WORK = (0, 0, "abcde"), (10, 0, "abcde"), (14, 0, "abcde")


def test_working_set_keeps_an_idle_context_for_a_while():
    # Half of the cache, which took 6 s: 12 s, of which an engine with nothing else to do keeps 0.4.
    assert starts(case_of(*AT_WORK, (16, 1, "vwxyz"), budget=100), "working-set")[3] == 16
    assert starts(case_of(*AT_WORK, (16, 1, "uvwxyz"), budget=100), "working-set")[3] == pytest.approx(15 + 4.8 * 6 / 7)


def test_working_set_lets_a_cached_request_overtake():
    found = starts(case_of(*AT_WORK, (16, 1, "uvwxyz"), (17, 0, "abcde"), budget=100), "working-set")
    assert found[4] == 17 < found[3]


@pytest.mark.parametrize(("budget", "longer_goes_first"), [(100, False), (2, True)])
def test_working_set_gives_way_to_a_longer_context_only_where_turns_are_dear(budget, longer_goes_first):
    # At 2 tokens a step, a turn for both takes 600 s, which is most of a deadline. At 100 it takes 14 s.
    first_end = -(-301 // budget)
    short = [(second, 0, "abc") for second in (0, *range(first_end + 1, first_end + 30, 2))]
    arrival = first_end + 10
    served = case_of(*short, (arrival, 1, "rstuvwxyz"), budget=budget).fast(admission="working-set")[1].values()
    start = {job[1] / 1e6: job[2] / 1e6 for job in served}
    assert (start[arrival] < start[arrival + 1]) == longer_goes_first


def test_working_set_holds_nobody_where_nothing_is_lost():
    with_host = case_of(*AT_WORK, (16, 1, "uvwxyz"), budget=100, host=20)
    nobody_returns = case_of((0, 0, "abcde"), (7, 1, "uvwxyz"), budget=100)
    for case in (with_host, nobody_returns):
        assert starts(case, "working-set") == starts(case, "fcfs")


@pytest.mark.parametrize(("rule", "bound"), [("working-set", DEADLINE), ("thunderagent", 1805)])
def test_an_agent_that_never_rests_starves_nobody(rule, bound):
    busy = [(second, 0, "abcde") for second in (0, *range(10, 3000, 2))]
    served = case_of(*busy, (21, 1, "uvwxyz"), budget=100).fast(admission=rule)[1].values()
    (first_token,) = (job[3] / 1e6 for job in served if job[1] == 21e6)
    assert bound / 2 < first_token - 21 <= bound + 7


@pytest.mark.parametrize(("sessions", "silence"), [(1, 0), (2, 6)])
def test_session_cap(sessions, silence):
    for seed in range(40):
        case = replace(Case.drawn(seed, replicas=seed % 2), timing=ROUND)
        expected = case.slow(choose=partial(slow_rules.session_cap, sessions=sessions, silence=silence))
        assert case.fast(admission=f"session-cap:sessions={sessions},silence={silence}") == expected, seed


GATES = [pytest.param({part: "session-gate"}, id=part) for part in ("admission", "router")]


def gated(case, gate):
    return [job[2] / 1e6 for job in case.fast(**gate)[1].values()]


def about(seconds, gate):
    """The router looks at silent agents only every 5 s."""
    return pytest.approx(seconds, abs=5 if "router" in gate else 0.001)


def dear(case):
    """A token takes 0.1 s, so a refill takes 100 s."""
    return replace(case, timing=case.timing | {"step_ps": 10**6, "token_ps": 10**11})


@pytest.mark.parametrize("gate", GATES)
def test_session_gate_starts_sessions_in_order_once_there_is_room(gate):
    # The third would fit at once. The first is silent from 70.1 s, and is taken to have left 310 s later.
    newcomers = (0, 0, "abcdefg"), (1, 1, "uvwxyz"), (2, 2, "m")
    assert gated(dear(case_of(*newcomers)), gate) == about([0, 380.1, 380.1], gate)
    assert gated(case_of(*newcomers, host=13), gate) == [0, 1, 2]


@pytest.mark.parametrize("gate", GATES)
def test_session_gate_keeps_room_only_briefly_where_a_miss_is_cheap(gate):
    # 701 tokens took a second, and the cache holds 1,000.
    assert gated(case_of((0, 0, "abcdefg"), (1, 1, "uvwxyz")), gate) == about([0, 1 + 6 * 1000 / 701], gate)


def test_session_gate_finds_the_room_that_shared_prefixes_leave(monkeypatch):
    def rate():
        settings = {"timing": TIMING, "capacity": 4000, "agents": 16, "duration": 4 * 3600, "jobs": 1}
        trace = "synthetic:sessions=12,requests=12,requests_spread=0.3"
        return kvsim.simulate(trace, admission="session-gate", **settings).requests_per_hour[0]

    found = rate()
    monkeypatch.setattr("kvsim.policies._gate.FINISHES_PER_MEASUREMENT", 10**9)
    assert found > 1.1 * rate()


@pytest.mark.parametrize("gate", GATES)
def test_session_gate_holds_a_turn_that_would_push_out_a_busy_agent_but_not_for_long(gate):
    # Both fit in 1.15 caches, but the second pushes out part of the first, whose next prompt is also new.
    both = (0, 0, "abcdef"), (70, 1, "uvwxy"), (150, 0, "ghijkl")
    assert gated(dear(case_of(*both)), gate)[2] == about(70 + 50.1 + 120, gate)
    busy = [(second, 1, "uvwxy") for second in range(165, 300, 20)]
    assert gated(dear(case_of(*both, *busy)), gate)[2:5] == about([250, 165, 185], gate)


@pytest.mark.parametrize("gate", GATES)
def test_session_gate_learns_that_nobody_comes_back(gate):
    lone = [(400 * agent, agent, "abcdefg") for agent in range(202)]
    assert gated(case_of(*lone, (80_405, 202, "tuvwxyz")), gate)[-1] == 80_405


def test_session_gate_as_a_router_keeps_a_session_where_there_was_most_room():
    case = case_of((0, 0, "abcde"), (1, 1, "vw"), (2, 2, "mn"), (9, 0, "q"), (9, 1, "r"), replicas=2)
    assert [job[0] for job in case.fast(router="session-gate")[1].values()] == [0, 1, 1, 0, 1]


@pytest.mark.parametrize("rules", [{"admission": "working-set"}, {"admission": "thunderagent"}, *GATES], ids=str)
def test_every_request_of_a_crowded_engine_is_served(rules):
    rules = {part: find_policy(name, PARTS[part]) for part, name in rules.items()}
    for seed in range(40):
        case = replace(Case.drawn(seed, tiers=True), closed=True)
        served = case.fast(**rules)[1]
        assert served.keys() == case.fast()[1].keys() and all(job[4] >= 0 for job in served.values())


@pytest.fixture(scope="module")
def sessions():
    return kvsim.load(mirrored("claude-code.tar.xz"))


def simulated(trace, rule, agents, hours, seeds=(11, 12, 13)):
    settings = {"timing": TIMING, "capacity": 20_800, "duration": hours * 3600, "jobs": 1}
    return [kvsim.simulate(trace, admission=rule, agents=agents, seed=seed, **settings).iloc[0] for seed in seeds]


@pytest.mark.parametrize("rule", [SessionCap, ThunderAgent])
def test_the_answers_do_not_depend_on_how_often_a_rule_is_asked(sessions, rule):
    class Pestered(rule):
        watches_slots = True

        def choose(self, waiting, replica):
            answer = super().choose(waiting, replica)
            return min(answer, replica.now + 0.5) if isinstance(answer, float) else answer

    (plain,), (pestered,) = (simulated(sessions, each, 24, 1, [0]) for each in (rule, Pestered))
    assert (plain.steps, plain.mean_ttft_seconds) == (pestered.steps, pestered.mean_ttft_seconds)


def test_working_set_removes_the_cliff(sessions):
    def rate(rows):
        return sum(row.requests_per_hour for row in rows)

    ours = {agents: simulated(sessions, "working-set", agents, 12) for agents in (6, 24, 32, 48)}
    assert rate(ours[6]) >= 0.97 * rate(simulated(sessions, "fcfs", 6, 12))
    fcfs = simulated(sessions, "fcfs", 24, 12)
    assert rate(ours[24]) >= 2.5 * rate(fcfs)
    assert rate(ours[24]) > rate(simulated(sessions, "thunderagent", 24, 12))
    assert min(rate(ours[32]), rate(ours[48])) >= 0.85 * rate(ours[24])
    # Several of the longest sessions at once take over 15 minutes just to prefill, in whatever order.
    for row, plain in zip(ours[24], fcfs, strict=True):
        assert row.max_ttft_seconds <= max(900, 1.15 * plain.max_ttft_seconds)


def test_session_gate_keeps_the_hits_and_bounds_the_waits(sessions):
    (gate,), (fcfs,) = (simulated(sessions, rule, 24, 24, [0]) for rule in ("session-gate", "fcfs"))
    assert gate.requests_per_hour > 2.5 * fcfs.requests_per_hour
    assert gate.p99_turn_wait_seconds <= 120 < fcfs.p99_turn_wait_seconds
