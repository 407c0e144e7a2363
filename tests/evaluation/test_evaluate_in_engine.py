"""`evaluate` inside an engine: routers, admission rules, and policies by time."""

import random
import sys
from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from helpers import TIMING

import kvsim
from kvsim.analysis.criteria import ENGINE_CRITERIA
from kvsim.analysis.intervals import UNDECIDED, paired_ratio, seed_of
from kvsim.evaluation.best_cap import best_cap
from kvsim.evaluation.served import draw_measures
from kvsim.evaluation.unseen import FirstSightSimulator
from kvsim.serving.config import Setup
from kvsim.serving.run import Simulator
from kvsim.serving.workload.workload import Workload
from kvsim.settings import WorkOptions
from kvsim.trace.trace import Starts

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = "synthetic:sessions=12,requests=12,requests_spread=0.3"
# Agents play each session only once, so they need more.
MANY = "synthetic:sessions=128,requests=12,requests_spread=0.3"
ENGINE = {"timing": TIMING, "capacity": 8000, "replicas": 2, "jobs": 1}
FLAGS = "--timing", TIMING, "--capacity", 8000, "--jobs", 1
LOADS = {"recorded": {}, "closed": {"arrivals": "closed"}, "agents": {"agents": 16, "duration": 300}}


def test_routers_are_judged_on_the_figures_of_simulate(tmp_path):
    settings = ENGINE | {"replicas": [2, 4], "arrivals": "closed"}
    evaluation = kvsim.evaluate(["sticky", "round-robin"], SMALL, measure="hit-rate", **settings)
    simulated = kvsim.simulate(SMALL, router="sticky,round-robin", **settings).set_index(["router", "replicas"])
    assert evaluation.verdicts == {"sticky": "better", "round-robin": UNDECIDED}
    assert all(check["passed"] for check in evaluation.checks)
    for row in evaluation.to_dict()["results"]:
        expected = (simulated["token_hit_rate"][name, row["replicas"]] for name in (row["candidate"], "round-robin"))
        assert (row["value"], row["baseline_value"]) == tuple(expected)
    assert "simulated" in evaluation.plot(tmp_path / "routers.png").get_suptitle()


def test_a_file_s_kind_is_told_from_what_it_defines(cli, tmp_path):
    (tmp_path / "first.py").write_text("def choose(waiting, replica):\n    return waiting[0]\n")
    (tmp_path / "one.py").write_text(
        "import kvsim\nclass One(kvsim.Router):\n    def route(self, request, replicas):\n        return 0\n"
    )
    printed = cli.output("evaluate", tmp_path / "first.py", SMALL, *FLAGS, "--no-plot")
    assert "fcfs in disguise" in printed and "simulated mean TTFT" in printed
    document = cli.json("evaluate", tmp_path / "one.py", SMALL, *FLAGS, "--replicas", 2, "--policy", "fifo")
    assert [document["meta"][key] for key in ("part", "baseline", "simulated")] == ["router", "round-robin", True]
    assert document["results"][0]["policy"] == document["rivals"][0]["policy"] == "fifo"


def test_all_are_measured_for_as_long_as_the_baseline(monkeypatch):
    monkeypatch.setattr("kvsim.serving.workload.workload._REQUESTS_MEASURED", (300, 300))
    monkeypatch.setattr("kvsim.serving.workload.workload._SESSIONS_A_SEAT", 0)
    settings = ENGINE | {"replicas": 1, "agents": 16, "capacity": 4000}

    def choose(waiting, replica):
        return waiting[0] if replica.now >= (due := waiting[0].arrival + 300) else due

    usual, slow = kvsim.simulate(MANY, admission=["fcfs", choose], **settings)["duration_seconds"]
    evaluation = kvsim.evaluate(choose, MANY, **settings)
    assert (evaluation.verdict, evaluation.meta["measure"]) == ("worse", "throughput")
    assert slow > usual == evaluation.to_dict()["results"][0]["duration_seconds"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("sticky", "add --replicas"),
        ("sticky,lfu", "sticky: router; lfu: policy"),
        ("sticky --replicas 2 --router dynamo", "the router is what is judged"),
        ("lfu --gpu h100 --measure recompute-cost", "is for a replay"),
        ("lfu --measure ttft --warmup 10", "--warmup is for a replay"),
        ("session-gate --measure goodput", "add --ttft or --tpot"),
        ("session-gate --measure slowdown", "add --agents"),
        ("belady --measure ttft", "offline"),
        ("stiky,dynamo --replicas 2", "Did you mean sticky"),
    ],
)
def test_a_comparison_that_makes_no_sense_is_refused(cli, words, message):
    assert message in cli.error("evaluate", *words.split(), SMALL, "--no-plot")


LONG = "synthetic:sessions=64,requests=40,requests_spread=0.3,first_prompt=60000,system_prompt=2000"
CROWDED = ENGINE | {"replicas": 1, "agents": 16, "duration": 3000}


def test_a_winner_is_told_what_it_gave_up_and_is_set_against_the_best_cap(cli):
    flags = [word for name, value in CROWDED.items() for word in (f"--{name}", value)]
    printed = cli.output("evaluate", "session-gate", LONG, *flags, "--ttft", 5, "--no-plot")
    words = " ".join(printed.split())
    assert "It gave up" in words
    assert "mean start wait" in words and "p99 turn wait" not in words
    assert "Against session-cap:sessions=" in words


def test_the_best_cap_is_the_best_of_all_on_seeds_that_judge_nothing(monkeypatch):
    simulator, workload, seeds = Simulator(WorkOptions(jobs=1)), Workload(kvsim.load(LONG)), set()
    setup, run = Setup.from_table(CROWDED), simulator.run
    monkeypatch.setattr(simulator, "run", lambda many: seeds.update(each.seed for each in many) or run(many))
    found = best_cap(simulator, workload, setup, ENGINE_CRITERIA["throughput"])

    def rate(cap):
        scenarios = [simulator.scenario(workload, replace(setup, admission=cap), seed) for seed in seeds]
        return sum(each.row.measures.requests_per_hour for each in run(scenarios))

    assert rate(found) >= 0.98 * max(rate(f"session-cap:sessions={cap}") for cap in range(1, 13))
    assert rate(found) > 1.2 * rate("fcfs")
    assert len(seeds) == 3 and not seeds & {0, *(seed_of(0, draw) for draw in range(1000))}


def test_a_router_that_holds_requests_passes_the_checks():
    evaluation = kvsim.evaluate(
        "session-gate", MANY, baseline="sticky", measure="slowdown", **CROWDED | {"replicas": 2, "duration": 200}
    )
    assert evaluation.meta["part"] == "router" and all(check["passed"] for check in evaluation.checks)
    assert evaluation.results["value"][0] > 1


def test_a_rule_that_does_not_repeat_gets_no_verdict():
    unseeded = np.random.default_rng(0)
    evaluation = kvsim.evaluate(lambda request, replicas: int(unseeded.integers(2)), SMALL, baseline="random", **ENGINE)
    assert (evaluation.verdict, evaluation.checks[0]["passed"]) == ("invalid", False)


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_a_rule_that_peeks_gets_no_verdict(load):
    def route(request, replicas):
        frame = sys._getframe()
        while "workload" not in frame.f_locals:
            frame = frame.f_back
        still_to_come = np.count_nonzero(frame.f_locals["workload"].trace.session == request.session) - request.turn
        return int(still_to_come > 3)

    evaluation = kvsim.evaluate(route, MANY if "agents" in load else SMALL, **ENGINE | load)
    assert (evaluation.verdict, [check["passed"] for check in evaluation.checks]) == ("invalid", [True, False])


class Salted(kvsim.Router):
    """One of two replicas at random. Another salt gives other draws from the same law."""

    def __init__(self, salt):
        self.salt = salt

    def route(self, request, replicas):
        return replicas[random.getrandbits(64) >> self.salt & 1]


def called_different(load, measure, traces, rules):
    """For each pair of `rules` equivalent routers, on each of so many generated traces."""
    routers = [Salted(salt) for salt in range(rules)]
    setups = Setup.combinations({"timing": TIMING, "capacity": 3000, "replicas": 2, "router": routers, **LOADS[load]})
    criterion = ENGINE_CRITERIA[measure]
    for seed in range(traces):
        trace = kvsim.load(f"{MANY if load == 'agents' else SMALL},seed={seed}", stagger=20)
        workload = Workload(replace(trace, starts=Starts()) if load == "recorded" else trace)
        simulator = FirstSightSimulator(WorkOptions(seed=seed, jobs=1))
        results = simulator.run(simulator.scenarios(workload, setups))
        values = [criterion.of(each.row.measures) for each in results]
        assert len(set(values)) > 1
        draws = draw_measures(simulator, workload, setups, 20)
        drawn = [draws.values(criterion, each) for each in range(rules)]
        for a, b in combinations(range(rules), 2):
            yield (
                paired_ratio(criterion, values[a], values[b], drawn[a], drawn[b], draws.degrees_of_freedom).verdict
                != UNDECIDED
            )


@pytest.mark.parametrize(("load", "measure"), [("recorded", "ttft"), ("closed", "p90-ttft"), ("agents", "throughput")])
def test_equivalent_random_routers_are_seldom_called_different(load, measure):
    called = list(called_different(load, measure, traces=4, rules=6))
    print(f"called different in {sum(called)} of {len(called)}")
    assert np.mean(called) <= 0.1


def test_a_rule_that_starves_requests_is_not_called_better(cli, tmp_path):
    (rule := tmp_path / "newest.py").write_text("def choose(waiting, replica):\n    return waiting[-1]\n")
    crowd = "--agents", 32, "--max-num-seqs", 1, "--duration", 3000, "--measure", "p50-ttft"
    (row,) = cli.json("evaluate", rule, MANY, *FLAGS, *crowd)["results"]
    assert row["ratio_high"] < 1 and row["verdict"] == "mixed"
    assert "starves" in cli.output("evaluate", rule, MANY, *FLAGS, *crowd, "--no-plot")
