"""How many agents fit: in a cache at a hit rate, and on an engine within a latency."""

from itertools import islice

import numpy as np
import pytest
from helpers import ROOT, trace_of
from hypothesis import given
from hypothesis import strategies as st

import kvsim
from kvsim.analysis.boundary import boundary
from kvsim.policy.loader import find_policy
from kvsim.replay.measures import ReplayScenario
from kvsim.sizing.by_hit_rate import LiveSessions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = "synthetic:sessions=60,requests=20,requests_spread=0.5,away=0"
TIMING = ROOT / "tests" / "golden_timing.toml"
REAL_ROUTERS = ("round-robin", "least-loaded", "sglang", "sticky", "dynamo", "llm-d", "llm-d-affinity")
ENGINE = (SMALL, "--timing", TIMING, "--capacity", 8000, "--duration", 3000)


@given(st.integers(0, 400), st.integers(1, 300), st.integers(0, 400))
def test_the_search_ends_beside_the_boundary_from_any_guess(last, most, guess):
    tried = []
    low, high = boundary(lambda count: tried.append(count) or count <= last, most, guess)
    assert low <= min(last, most) < high <= low + 1 + low // 100
    assert {low, high} <= {0, most + 1, *tried} and 1 <= min(tried) <= max(tried) <= most
    assert len(tried) == len(set(tried)) < 20


@pytest.mark.parametrize("live", [1, 5, 13])
def test_a_steady_load_keeps_that_many_live_and_measures_every_request_alike(agents, live):
    load = LiveSessions.of(ReplayScenario.of(agents), 30)
    trace, lead_in = load.steady(np.arange(agents.sessions), live, 0)
    copies = -(-4 * live // agents.sessions)
    assert sorted(trace.input_tokens[lead_in:]) == sorted(np.tile(agents.input_tokens, copies))
    measured = (trace.arrival[-1] - trace.arrival[lead_in]) * live
    assert measured == pytest.approx(copies * load.spans.sum(), rel=0.02)
    assert np.nanmax(agents.idle_gaps) > 60
    one = load.scenario.schedule.trace.take(load.scenario.schedule.trace.session == 0)
    assert (one.arrival[1:] - np.maximum.accumulate(one.end)[:-1]).max() <= 30e6


def test_how_many_agents_fit(cli):
    small, large = (cli.json("fit", SMALL, "--capacity", size, "--target", "88%") for size in (4000, 12_000))
    assert 0 < small["agents_low"] <= small["agents"] <= small["agents_high"] < large["agents"]
    load = LiveSessions.of(ReplayScenario.of(kvsim.load(SMALL)), 300)
    rates = [load.hit_rate(np.arange(60), small["agents"] + more, find_policy("lru"), 4000, 0) for more in (0, 1)]
    assert rates[0] >= 0.88 > rates[1]
    assert kvsim.fit(SMALL, capacity=12_000, target=0.88, warmup="30%", jobs=1).agents == large["agents"]


def test_memory_is_blamed_only_where_more_would_help(cli):
    assert "Not even one" in cli.output("fit", SMALL, "--capacity", 50, "--target", "80%")
    assert "even unlimited room" in cli.output("fit", SMALL, "--capacity", "9M", "--target", "99%")


@pytest.mark.parametrize(("latency", "most"), [("ttft", 3), ("tpot", 0.02)])
def test_simulate_bears_out_the_most_agents(cli, latency, most):
    found = cli.json("fit", *ENGINE, f"--{latency}", most, "--seed", 3, "--sessions", 40)
    (at,) = cli.json("simulate", SMALL, *found["flags"])["results"]
    measure = f"p90_{latency}_seconds"
    assert (at["agents"], at[measure], found["limit"]) == (found["agents"], found["result"][measure], [latency])
    assert at[measure] <= most
    past = cli.json("simulate", SMALL, *found["flags"], "--agents", found["agents"] + 1, "-j", 1)["results"][1]
    tested = {each["agents"]: each["keeps_target"] for each in found["fresh_seeds"]}
    assert tested[at["agents"]] and (past[measure] > most or not tested[past["agents"]])


def test_simulate_bears_out_the_fewest_replicas_and_their_price():
    engine = {"model": "llama-3.1-8b", "gpu": "h100", "tensor_parallel_size": 2, "capacity": 8000, "duration": 2000}
    engine |= {"agents": 60, "router": "sticky"}
    trace = kvsim.load(SMALL)
    found = kvsim.fit(trace, ttft=0.5, gpu_price=3, **engine)
    rows = [
        kvsim.simulate(trace, replicas=[found.replicas - 1, found.replicas], **engine, seed=seed, jobs=1)
        for seed in range(10)
    ]
    fewer, enough = np.transpose([row["p90_ttft_seconds"] for row in rows])
    assert enough.max() <= 0.5 < fewer.max()
    assert (found.gpus, found.dollars_per_agent_hour) == (2 * found.replicas, pytest.approx(found.replicas / 10))


def test_with_no_router_named_no_real_one_needs_fewer_replicas(cli):
    asked = *ENGINE[:-1], 1000, "--agents", 40, "--ttft", 1
    best = cli.json("fit", *asked)
    assert best["router"] in best["flags"] and best["cache_aware"]["replicas"] == best["replicas"] > 2
    assert {best["router"], *(row["router"] for row in best["other_routers"])} == set(REAL_ROUTERS)

    def misses_with_fewer(router, seed):
        fewer = "--replicas", best["replicas"] - 1, "--router", router, "--seed", seed
        (row,) = cli.json("simulate", *asked[:-2], *fewer)["results"]
        return max(row["mean_ttft_seconds"], row["p90_ttft_seconds"]) > 1

    # A target counts as kept only on nine seeds in ten, so two misses rule a router out.
    for router in REAL_ROUTERS:
        missed_seeds = (seed for seed in range(10) if misses_with_fewer(router, seed))
        assert len(list(islice(missed_seeds, 2))) == 2, router
    assert "No number of replicas" in cli.output("fit", *asked, "--router", "round-robin")


def test_the_mean_must_keep_the_target_too():
    def unfair(waiting, replica):
        served = [each for each in waiting if each.index % 50]
        return served[0] if served else waiting[0] if replica.now > waiting[0].arrival + 900 else replica.now + 100

    found = kvsim.fit(SMALL, timing=TIMING, capacity=8000, duration=20_000, admission=unfair, ttft=3)
    assert found.result.measures.p90_ttft_seconds < 3 < found.result.measures.mean_ttft_seconds
    assert not found.is_met


def test_a_search_ends_though_a_queue_keeps_tpot_low_for_ever(cli):
    asked = *ENGINE, "--max-num-seqs", 1, "--tpot", 1
    found = cli.json("fit", *asked)
    assert found["is_lower_bound"] and 1 < found["agents"] < 50
    assert "add --ttft" in " ".join(cli.output("fit", *asked).split())


def test_sessions_that_share_their_blocks_are_not_repeated_to_hit_themselves():
    chains = [(second, 0, chr(0x100 + second // 2) * 4) for second in range(200)]
    found = kvsim.fit(trace_of(chains, session=range(200)), capacity="inf", target=0.001, jobs=1)
    assert found.is_lower_bound and found.block_hit_rate <= 0.6


@pytest.mark.parametrize("more", [(), ("--agents", 500)])
def test_a_target_that_no_agent_meets(cli, more):
    assert "Not even one agent" in cli.output("fit", *ENGINE, "--ttft", 0.001, *more)
    found = cli.json("fit", *ENGINE, "--ttft", 0.001, "--max-gap", "inf", *more)
    assert (found["agents"], found["replicas"]) == ((500, None) if more else (0, 1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((*ENGINE, "--ttft", 1, "--max-model-len", 30_000), "with --overlong compact"),
        ((*ENGINE[:4], 500, "--ttft", 1), "longer than a replica's cache of 32,000 tokens: give --capacity"),
        ((*ENGINE, "--ttft", 1, "--sessions", 2), "at least 100 requests in 3 sessions"),
        ((SMALL, "--capacity", 900, "--sessions", 1), "at least 100 requests"),
        ((*ENGINE, "--ttft", 1, "--agents", 30_000), "too long to search"),
        ((SMALL, "--capacity", 900, "--draws", 10**9), "--draws must be at most"),
        ((SMALL,), "give --capacity"),
        (ENGINE, "--ttft 5"),
        ((SMALL, "--capacity", 9, "--ttft", 1), "--ttft is for a simulated service"),
        ((*ENGINE, "--ttft", 1, "--target", 0.5), "--target is for a replay"),
        ((*ENGINE, "--ttft", "nan"), "above 0"),
        ((*ENGINE, "--ttft", 1, "--policy", "lru,lfu"), "one value of --policy"),
        ((*ENGINE, "--ttft", 1, "--agents", 4, "--replicas", 2), "not both"),
        ((*ENGINE, "--ttft", 1, "--gpu-price", 2), "--tensor-parallel-size"),
        ((*ENGINE[:-2], "--ttft", 1, "--agents", 100_000, "--duration", 1e6), "shorter --duration"),
    ],
)
def test_questions_that_cannot_be_answered(cli, arguments, message):
    assert message in cli.error("fit", *arguments)
