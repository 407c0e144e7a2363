"""Ways to get a verdict that is not deserved: by heart, from the future, or at a hidden price."""

import json
import os
from typing import ClassVar

import numpy as np
import pandas
import pytest
from helpers import ROOT, TIMING

import kvsim
from kvsim.errors import PolicyError
from kvsim.policy.isolation import run_isolated
from kvsim.policy.loader import find_policy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRACE = "synthetic:sessions=48,requests=12,requests_spread=0.3"
ENGINE = {"timing": TIMING, "capacity": 4000}
LOADS = {
    "replay": {"capacity": [3000, 4000]},
    "closed": ENGINE | {"arrivals": "closed"},
    "agents": ENGINE | {"agents": 8},
}


@pytest.fixture(scope="module")
def numbered():
    """A column that gives each request away, which is the surest way to recognise a session."""
    trace = kvsim.load(TRACE, stagger=10)
    return trace.with_columns(number=np.arange(len(trace)))


class Notices:
    def __init__(self):
        self.seen = {}

    def notice(self, request):
        assert self.seen.setdefault(request.column("number"), request.session) == request.session, "met twice"


class NoticingPolicy(Notices, kvsim.Policy):
    def on_arrival(self, request):
        self.notice(request)


class NoticingRouter(Notices, kvsim.Router):
    def route(self, request, replicas):
        self.notice(request)
        return replicas[request.session % 2]


class NoticingRule(Notices, kvsim.Admission):
    def choose(self, waiting, replica):
        self.notice(waiting[0])
        return waiting[0]


@pytest.mark.parametrize(
    ("candidate", "settings"),
    [
        *((NoticingPolicy, load) for load in LOADS.values()),
        (NoticingRouter, LOADS["agents"] | {"replicas": 2}),
        (NoticingRule, LOADS["agents"] | {"duration": 1e5}),
    ],
    ids=[*LOADS, "router", "admission"],
)
def test_no_candidate_meets_a_session_twice(numbered, candidate, settings):
    evaluation = kvsim.evaluate(candidate, numbered, jobs=1, no_rivals=True, **settings)
    assert all(check["passed"] for check in evaluation.checks)


def test_simulate_does_repeat_sessions_and_says_how_often(cli, numbered, tmp_path):
    with pytest.raises(PolicyError, match="met twice"):
        kvsim.simulate(numbered, policy=NoticingPolicy, **LOADS["agents"])
    flags = "--timing", TIMING, "--capacity", 4000, "--agents", 8, "--duration", 9000
    listing = tmp_path / "requests.csv"
    (row,) = cli.json("simulate", TRACE, *flags, "--per-request", listing, "--unfinished")["results"]
    requests = pandas.read_csv(listing)
    plays = requests.groupby(kvsim.load(TRACE).session[requests["request"]])["play"].nunique()
    assert row["mean_plays_per_session"] == pytest.approx(plays.mean())
    assert row["max_plays_per_session"] == plays.max() > 1
    assert f"played {plays.mean():.1f} times on average" in " ".join(cli.output("simulate", TRACE, *flags).split())


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_state_outside_the_instance_gains_nothing_and_is_found_out(numbered, load):
    class KnowsItAll(kvsim.Policy):
        """LRU on first sight. It evicts the newest first once it has met a request in an earlier run."""

        first_met_by: ClassVar = {}
        repeats = False

        def on_arrival(self, request):
            self.repeats |= self.first_met_by.setdefault(request.column("number"), self) is not self

        def priority(self, leaf):
            return -leaf.last_used if self.repeats else 0.0

    evaluation = kvsim.evaluate(KnowsItAll, numbered, jobs=1, no_rivals=True, **load)
    for row in evaluation.to_dict()["results"]:
        assert row["ratio"] == 1 and row["share_of_draws_better"] == row["share_of_draws_worse"] == 0
    assert evaluation.verdict == "invalid"
    assert not KnowsItAll.first_met_by


def test_the_check_of_compiled_code_teaches_a_policy_nothing(numbered):
    class Counts(kvsim.Policy):
        arrivals = np.zeros(1)

        def on_arrival(self, request):
            self.arrivals[0] += 1

    kvsim.run(numbered, Counts, 4000, compile=True)
    assert Counts.arrivals[0] == 0


def test_a_process_that_dies_is_reported_by_name():
    def priority(leaf):
        return 0

    with pytest.raises(PolicyError, match="the process that ran priority died"):
        run_isolated([find_policy(priority)], lambda: os._exit(1))


def test_seats_are_full_for_all_of_the_measured_time(numbered):
    rates = []
    for duration in (1e4, 1e6):
        (row,) = kvsim.evaluate("lfu", numbered, duration=duration, jobs=1, **LOADS["agents"]).to_dict()["rivals"]
        assert row["max_plays_per_session"] == 1 and row["duration_seconds"] < 1e4
        rates.append(row["requests_per_hour"])
    assert rates[0] == pytest.approx(rates[1])


def test_too_few_sessions_for_the_agents_are_refused(cli):
    message = " ".join(cli.error("evaluate", "lfu", TRACE, "--agents", "4,13", "--no-plot").split())
    assert "--agents 13 needs at least 52 sessions" in message and "--agents 12 at most" in message


def test_an_offline_policy_is_called_a_bound(cli, tmp_path):
    (copy := tmp_path / "mine.py").write_text((ROOT / "policies" / "belady.py").read_text())
    words = "evaluate", copy, TRACE, "--stagger", 10, "--capacity", 4000, "--no-compile", "--no-rivals", "-j", 1
    document = cli.json(*words)
    assert document["verdict"] == document["results"][0]["verdict"] == "bound"
    printed = " ".join(cli.output(*words, "--no-plot").split())
    assert "so it is a bound" in printed and "is better than" not in printed


def test_a_winner_of_a_replay_is_told_what_it_gave_up(cli, tmp_path):
    # Keeping the one long prompt trims the worst misses, and leaves no room for the short ones that come between.
    long_prompt = list(range(1000, 1100))
    short_prompts = [list(range(8 * number, 8 * number + 8)) for number in range(13)]
    records = [
        {"timestamp": 10_000 * number, "input_length": 512 * len(blocks), "output_length": 1, "hash_ids": blocks}
        for number, blocks in enumerate([long_prompt, *short_prompts * 4] * 60)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, records)))
    (policy := tmp_path / "longest.py").write_text("def priority(leaf):\n    return leaf.last.input_tokens\n")
    evaluation = kvsim.evaluate(policy, trace, 120, measure="p99-computed-tokens", jobs=1, no_rivals=True)
    (row,) = evaluation.to_dict()["results"]
    losses = {loss["measure"]: loss for loss in row["gave_up"]}
    assert row["verdict"] == "better"
    assert losses["recompute-cost"]["ratio"] == row["recompute_cost_vs_lru"] > 1.05
    assert "gave up recompute cost" in " ".join(evaluation.plot().axes[1].get_xlabel().split())
    assert "It gave up recompute cost" in cli.output("evaluate", policy, trace, *evaluation.meta["flags"], "--no-plot")
