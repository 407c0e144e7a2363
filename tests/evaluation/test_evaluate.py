"""`kvsim evaluate`, `kvsim explain`, and the tutorial."""

import numpy as np
import pytest
from helpers import one_by_one, small_traces, trace_of
from hypothesis import given
from hypothesis import strategies as st

import kvsim
from kvsim import Policy
from kvsim.analysis.compare import PolicySet, compare
from kvsim.analysis.intervals import UNDECIDED, Bootstrap
from kvsim.diagnosis.explain import explain_request
from kvsim.plain import to_dict
from kvsim.policy.loader import find_policy
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Schedule

SMALL = "synthetic:sessions=24,requests=30,requests_spread=0.6"


def test_a_worse_policy_can_fail_a_build(cli, tmp_path):
    document = cli.json("evaluate", "lfu", SMALL, "--stagger", 20, "--no-compile", "--plot", tmp_path / "curves.png")
    assert document["verdict"] == "worse"
    assert [row["pressure"] for row in document["results"]] == ["heavy", "medium", "light"]
    assert all(row["rank"] > 5 for row in document["results"])
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    quickly = "--capacity", 6000, "--no-plot", "--no-rivals"
    assert cli("evaluate", "lfu", SMALL, "--stagger", 20, *quickly, "--fail-on-worse").exit_code == 1


def test_lru_in_disguise(agents):
    evaluation = kvsim.evaluate(lambda leaf: 2 * leaf.last_used, agents, 6000, no_rivals=True)
    assert evaluation.verdict == UNDECIDED
    assert evaluation.results["gap_closed"].item() == 0


def test_a_policy_that_does_not_repeat_gets_no_verdict(agents):
    unseeded = np.random.default_rng(0)
    evaluation = kvsim.evaluate(lambda leaf: unseeded.random(), agents, 6000, jobs=1, no_rivals=True)
    assert (evaluation.verdict, evaluation.checks[0]["passed"]) == ("invalid", False)


def test_a_policy_that_peeks_gets_no_verdict(agents):
    class Cheats(Policy):
        def priority(self, leaf):
            import sys

            frame = sys._getframe()
            while "schedule" not in frame.f_locals:
                frame = frame.f_back
            return leaf.recency * (1 if len(frame.f_locals["schedule"].trace) == len(agents) else -1)

    evaluation = kvsim.evaluate(Cheats, agents, 6000, no_rivals=True)
    assert [check["passed"] for check in evaluation.checks] == [True, False, True]
    assert evaluation.verdict == "invalid"


class Salted(Policy):
    """Random eviction. Another salt gives other draws from the same law."""

    def __init__(self, salt=0):
        self.salt = salt

    def choose(self):
        for _ in range(self.salt):
            self.cache.random()
        return self.cache.sample(0)


@pytest.mark.parametrize(("draws_of", "trials"), [("time", 600), ("sessions", 200)])
def test_two_equivalent_random_policies_are_called_different_about_one_time_in_twenty(draws_of, trials):
    from dataclasses import replace

    from kvsim.trace.trace import Starts

    called, policy_set = 0, None
    for seed in range(trials):
        trace = kvsim.load(f"synthetic:sessions=30,requests=12,requests_spread=0.3,seed={seed}", stagger=10)
        setup = ReplayScenario.of(replace(trace, starts=Starts()) if draws_of == "time" else trace)
        policy_set = policy_set or PolicySet.of([Salted(0), Salted(1)], setup.schedule, 1, compile=True)
        results = compare(setup, policy_set, [3000], seed)
        assert results[0].row.measures.hit_blocks != results[2].row.measures.hit_blocks
        called += (
            Bootstrap.of(setup, policy_set, results, seed=seed).against(results[0], results[1]).verdict != UNDECIDED
        )
    print(f"called different in {called} of {trials}")
    # Two standard errors above 5% at the most, and not so rarely that the interval is merely wide.
    assert 0.015 <= called / trials <= 0.05 + 2 * (0.05 * 0.95 / trials) ** 0.5


def test_explain_names_the_evictor_the_time_and_the_rank():
    schedule = Schedule(trace_of(one_by_one("ab ab cd ef cdx")))
    found = to_dict(explain_request(schedule, find_policy("lfu"), 4, 4))
    evicted, new = found["misses"]
    assert (evicted["cause"], evicted["start"], evicted["stop"], new["cause"]) == ("evicted", 0, 2, "new")
    assert (evicted["by_request"], evicted["at_seconds"], evicted["last_used_by"]) == (3, 3, 2)
    assert (evicted["lru_rank"], evicted["leaves"], evicted["priority"]) == (2, 2, 0)


@given(small_traces(), st.integers(1, 12), st.sampled_from(["lru", "lfu", "ttl:seconds=2", "belady"]))
def test_explain_accounts_for_every_missed_block(requests, capacity, policy):
    schedule, factory = Schedule(trace_of(requests)), find_policy(policy)
    found = to_dict(explain_request(schedule, factory, capacity, len(requests) - 1))
    covered = [block for miss in found["misses"] for block in range(miss["start"], miss["stop"])]
    assert covered == list(range(replay(schedule, factory, capacity).hit_blocks[-1], len(requests[-1][2])))
    never_kept = schedule.script(capacity).kept.reuse.seen_blocks[-1]
    assert all(miss["start"] >= never_kept for miss in found["misses"] if miss["cause"] in ("overflow", "new"))


def test_explain_refuses_a_request_that_is_not_there(cli):
    assert "--request must be from 0" in cli.error("explain", SMALL, "--request", 10**6)
