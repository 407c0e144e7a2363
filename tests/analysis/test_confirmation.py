"""`fit`, `diagnose` and `plan` give one answer to "does it keep the target?", and fresh seeds bear it out."""

import numpy as np
import pytest

import kvsim
from kvsim.analysis.confirmation import SeedOutcome, passes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOG = (
    "synthetic:sessions=30,requests=12,requests_spread=0.3,rewrite=0,away=0,subagent=0,system_prompt=640,"
    "first_prompt=30000,output=40,human_gap=20"
)
ENGINE = {"model": "llama-3.1-8b", "gpu": "h100", "tensor_parallel_size": 1, "jobs": 1}
NO_LEVERS = {
    "kv_dtype": "bf16",
    "host_memory": 0,
    "shared_pool": 0,
    "max_num_seqs": 1024,
    "prefill_replicas": 0,
}


def share_accepted(draw, requests, repeats=300):
    """How often the test accepts a set-up whose latencies over target `draw` gives, for a generator and a count."""
    accepted = 0
    for repeat in range(repeats):
        latencies = draw(np.random.default_rng(repeat), 60)
        outcomes = [SeedOutcome(requests=requests, latencies_over_target=each) for each in latencies]
        accepted += passes(lambda count, outcomes=outcomes: outcomes[:count])
    return accepted / repeats


def log_normal(deviations_of_room, spread=0.1):
    def draw(random, count):
        return [{"ttft": each} for each in np.exp(spread * (random.normal(size=count) - deviations_of_room))]

    return draw


@pytest.mark.parametrize("requests", [300, 5000, 50_000])
def test_a_set_up_that_misses_one_seed_in_eight_is_seldom_accepted(requests):
    assert share_accepted(log_normal(1.15), requests) < 0.03
    assert share_accepted(log_normal(5), requests) > 0.99


def test_short_simulations_that_now_and_then_collapse_are_not_taken_at_their_usual_latency():
    def draw(random, count):
        usual = 0.3 * np.exp(0.05 * random.normal(size=count))
        return [{"ttft": each} for each in np.where(random.random(count) < 0.125, 5, usual)]

    assert share_accepted(draw, requests=400) < 0.03


@pytest.mark.parametrize(("missed_seeds", "is_kept"), [({0}, True), ({12}, True), ({59}, True), ({0, 59}, False)])
def test_short_simulations_are_judged_by_how_many_seeds_miss_and_not_by_which(missed_seeds, is_kept):
    latencies = [1.1 if seed in missed_seeds else 0.5 + seed / 1000 for seed in range(60)]
    outcomes = [SeedOutcome(requests=300, latencies_over_target={"ttft": latency}) for latency in latencies]
    assert passes(lambda count: outcomes[:count]) == is_kept


def test_a_steady_tpot_does_not_hide_an_unsteady_ttft():
    def draw(random, count):
        return [each | {"tpot": 0.95} for each in log_normal(1.15, spread=1)(random, count)]

    assert share_accepted(draw, requests=50_000) < 0.03


@pytest.fixture(scope="module")
def trace():
    return kvsim.load(LOG)


@pytest.mark.parametrize("length", [{"duration": 400}, {}], ids=["short", "default"])
def test_the_three_commands_agree_on_both_sides_of_the_boundary(cli, trace, length):
    asked = ENGINE | length | {"ttft": 3, "tpot": 1}
    fitted = kvsim.fit(trace, **asked)
    for agents, is_kept in ((fitted.agents, True), (fitted.agents + 1, False)):
        remedy = kvsim.diagnose(trace, **asked, agents=agents, compile=False).findings["serving"]["remedy"]
        assert remedy["is_met_today"] == is_kept
        assert (kvsim.plan(trace, **asked, **NO_LEVERS, agents=agents).plans[0].gpus == 1) == is_kept
        assert (kvsim.fit(trace, **asked, agents=agents).replicas == 1) == is_kept

    seeds = range(1000, 1020)
    rows = [cli.json("simulate", LOG, *fitted.flags, "--seed", seed, "-j", 1)["results"][0] for seed in seeds]
    misses = sum(max(row["mean_ttft_seconds"], row["p90_ttft_seconds"]) > 3 for row in rows)
    assert misses <= len(seeds) / 10


def test_each_command_states_the_same_allowance_for_bias(cli):
    flags = ["--model", "llama-3.1-8b", "--gpu", "h100", "--tensor-parallel-size", 1, "--prefill-replicas", 0]
    flags += ["--agents", 2, "--duration", 200, "--ttft", 10, "-j", 1]
    answers = [
        cli.json("fit", LOG, *flags),
        cli.json("diagnose", LOG, *flags)["serving"]["remedy"],
        cli.json("plan", LOG, *flags)["plans"][0],
    ]
    ((prefill_bias, decode_bias),) = {(answer["prefill_bias"], answer["decode_bias"]) for answer in answers}
    assert min(prefill_bias, decode_bias) > 1
    for command in ("fit", "diagnose", "plan"):
        printed = " ".join(cli.output(command, LOG, *flags).split())
        assert f"steps that take {decode_bias - 1:.0%} longer than simulated" in printed
