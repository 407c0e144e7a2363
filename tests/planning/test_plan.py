"""A plan keeps its target, is the cheapest, leaves pins alone, and says what it assumed."""

import json
from dataclasses import replace

import numpy as np
import pytest
from helpers import TIMING, trace_of

import kvsim
from kvsim.analysis.confirmation import confirm
from kvsim.analysis.levers import LEVERS
from kvsim.analysis.levers.changes import with_capacity
from kvsim.analysis.runner import Runner, Trial
from kvsim.billing.prices import load_prices
from kvsim.diagnosis.service.remedy import find_remedy
from kvsim.hardware.step_time_errors import step_time_errors
from kvsim.planning.api_costs import ApiCost
from kvsim.planning.teams import OtherTeams
from kvsim.serving.config import Setup
from kvsim.serving.run import Simulator
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOG = (
    "synthetic:sessions=30,requests=12,requests_spread=0.3,rewrite=0,away=0,subagent=0,system_prompt=640,"
    "first_prompt=30000,output=40,human_gap=20"
)
CASE = {
    "model": "llama-3.1-8b",
    "gpu": "h100",
    "agents": 40,
    "duration": 400,
    "max_num_seqs": 256,
    "ttft": 1.5,
    "tpot": 1,
    "jobs": 1,
}
LIGHT = CASE | {"agents": 3, "duration": 200, "ttft": 10, "tensor_parallel_size": 1}


@pytest.fixture(scope="module")
def trace():
    return kvsim.load(LOG)


@pytest.fixture(scope="module")
def found(trace):
    return kvsim.plan(trace, **CASE, prefill_replicas=0, api_model="claude-sonnet-5-5")


def test_each_plan_keeps_its_target_on_other_seeds_and_costs_what_it_says(cli, found):
    assert [plan.dollars_per_month for plan in found.plans] == sorted(plan.dollars_per_month for plan in found.plans)
    for plan in found.plans:
        assert plan.dollars_per_month == pytest.approx(730 * (3.25 * plan.gpus + 0.002 * plan.host_gib), abs=0.01)
        assert bool(plan.may_change_quality) == ("fp8" in plan.flags)
        for seed in (7, 8):
            (row,) = cli.json("simulate", LOG, *plan.flags, "--seed", seed)["results"]
            assert (row["gpus"], row["rejected"], row["agents"]) == (plan.gpus, 0, 40)
            assert max(row["mean_ttft_seconds"], row["p90_ttft_seconds"]) <= 1.5
    assert not all(plan.may_change_quality for plan in found.plans)


def test_nothing_on_fewer_gpus_keeps_it(trace, found):
    runner, best = Runner(Workload(trace), Simulator(WorkOptions(jobs=1)), TargetOptions(ttft=1.5)), found.plans[0]
    base = Setup(model="llama-3.1-8b", gpu="h100", agents=40, duration=400, kv_dtype="fp8")
    fewer = [
        replace(base, tensor_parallel_size=gpus, replicas=replicas, router=router, host_memory=f"{192 * gpus}GiB")
        for gpus in (1, 2, 4)
        for replicas in range(1, (best.gpus - 1) // gpus + 1)
        for router in ("sticky", "llm-d")
    ]
    assert fewer and not any(confirm(runner, setup).keeps_target for setup in fewer)


def test_the_first_plan_keeps_its_target_with_the_bias_that_remains(trace, found):
    best = found.plans[0]
    factors = (best.allowance.prefill_bias, best.allowance.decode_bias)
    assert min(factors) >= step_time_errors().real_agents.decode.median - 0.001 > 1
    runner = Runner(Workload(trace), Simulator(WorkOptions(jobs=1)), TargetOptions(ttft=1.5))
    slowed = Trial(best.setup, time_factors=factors)
    assert max(runner.latencies_over_target(replace(slowed, seed_offset=seed) for seed in (7, 8))) <= 1


def test_the_range_of_gpus_is_what_plans_at_its_two_ends_would_buy(trace, monkeypatch):
    pins = {"tensor_parallel_size": 1, "kv_dtype": "bf16", "host_memory": 0, "shared_pool": 0, "prefill_replicas": 0}
    asked = (
        CASE | pins | {"router": "sticky", "agents": None, "developers": 60, "duration": 1000, "ttft": 4, "tpot": 0.03}
    )
    plan = kvsim.plan(trace, **asked).plans[0]
    span = plan.gpu_range
    assert span.gpus_low < plan.gpus < span.gpus_high

    scenario_of = Runner._scenario_of
    for end, (agents, gpus) in enumerate([(span.agents_low, span.gpus_low), (span.agents_high, span.gpus_high)]):
        factors = (span.prefill_time_factors[end], span.decode_time_factors[end])
        monkeypatch.setattr(
            Runner,
            "_scenario_of",
            lambda runner, trial, factors=factors: scenario_of(runner, replace(trial, time_factors=factors)),
        )
        # The range comes from simulations of one seed.
        assert kvsim.plan(trace, **asked | {"agents": agents}).plans[0].gpus == pytest.approx(gpus, abs=1)


def test_a_break_even_agrees_with_the_plans_at_that_size(trace):
    asked = CASE | {"agents": None, "tensor_parallel_size": 1, "prefill_replicas": 0, "api_model": "MiniMax-M2.5"}
    asked |= {"gpu_price": 1}

    answers = {developers: kvsim.plan(trace, **asked, developers=developers) for developers in range(4, 13)}
    is_cheaper = {
        developers: answer.plans[0].dollars_per_month <= answer.api[0].dollars_per_month
        for developers, answer in answers.items()
    }
    # GPUs come in steps, so the costs cross more than once. Each team must be told the crossing that is next to it.
    crossings = [developers for developers in range(5, 13) if is_cheaper[developers] and not is_cheaper[developers - 1]]
    assert len(crossings) > 1
    for developers, answer in answers.items():
        if is_cheaper[developers]:
            expected = max(crossing for crossing in crossings if crossing <= developers)
        else:
            expected = min(crossing for crossing in crossings if crossing > developers)
        assert answer.api[0].break_even_developers == pytest.approx(expected, rel=0.1), developers
        assert is_cheaper[answer.api[0].break_even_developers]


def test_an_api_is_priced_on_what_the_plan_serves(found):
    (api,) = found.api
    assert api.requests_per_month == pytest.approx(found.plans[0].speed.requests_per_hour * 8 * 22)


def test_a_plan_keeps_answers_flowing_by_default_and_says_when_the_model_s_own_api_has_no_price(trace):
    found = kvsim.plan(trace, model="llama-3.1-8b", gpu="h100", agents=30, duration=300, ttft=30, jobs=1)
    assert found.tpot_seconds == 0.05 and "--tpot 0.05" in found.assumptions
    assert all(plan.speed.p90_tpot_seconds <= 0.05 for plan in found.plans)
    assert "No price is listed for the API of llama-3.1-8b" in found._repr_html_()


def test_fewer_sequences_are_tried_before_more_gpus(trace):
    plan = kvsim.plan(trace, model="gpt-oss-120b", gpu="h100", agents=2, duration=600, jobs=1).plans[0]
    assert plan.gpus == 1 and "--max-num-seqs" in plan.flags


@pytest.mark.parametrize("agents", [140, 300])
def test_a_pool_and_a_router_that_pay_only_together_are_found(trace, agents):
    case = CASE | {"tensor_parallel_size": 1, "prefill_replicas": 0, "kv_dtype": "fp8", "agents": agents}
    with_both = kvsim.plan(trace, **case, router="dynamo", host_memory=0).plans[0]
    assert "--shared-pool" in with_both.flags
    assert kvsim.plan(trace, **case).plans[0].dollars_per_month <= 1.05 * with_both.dollars_per_month


def test_a_large_fleet_is_searched_as_a_cell_and_confirmed_whole(cli, trace, monkeypatch):
    agents_simulated = []
    scenario_of = Runner._scenario_of

    def recording(runner, trial):
        agents_simulated.append(trial.setup.agents)
        return scenario_of(runner, trial)

    monkeypatch.setattr(Runner, "_scenario_of", recording)
    pins = {"tensor_parallel_size": 1, "prefill_replicas": 0, "kv_dtype": "fp8"}
    plan = kvsim.plan(trace, **CASE | pins | {"agents": 1000}).plans[0]
    assert len(plan.confirmed_seeds) < agents_simulated.count(1000) < len(agents_simulated) / 3
    (row,) = cli.json("simulate", LOG, *plan.flags, "--seed", 7)["results"]
    assert row["agents"] == 1000 and row["p90_ttft_seconds"] <= 1.5
    assert row["requests_per_hour"] == pytest.approx(plan.speed.requests_per_hour, rel=0.05)


def test_an_api_s_cost_has_writes_reads_and_output():
    columns = {"input_tokens": [2000, 3000], "output_tokens": [100, 300]}
    two = trace_of([(0, 1, "ab"), (10, 1, "abc")], block_size=1000)
    two = two.take(slice(None), **{name: np.array(values) for name, values in columns.items()})
    cost = ApiCost.of(Workload(two), load_prices(), "claude-sonnet-4-6", requests_per_month=2e6, developers=10)
    assert cost.input_dollars_per_month == pytest.approx(3 * (3000 * 1.25 + 2000 * 0.1))
    assert cost.output_dollars_per_month == pytest.approx(15 * 400)


def test_a_flag_pins_its_setting_even_at_its_default(cli):
    pins = (
        "--host-memory 0 --shared-pool 0 --kv-dtype bf16 --tensor-parallel-size 1 --router sticky --prefill-replicas 0"
    )
    flags = f"--model llama-3.1-8b --gpu h100 --agents 24 --duration 300 --ttft 3 --gpu-price 2 -j 1 {pins}"
    (plan,) = cli.json("plan", LOG, *flags.split())["plans"]
    assert (plan["host_gib"], plan["may_change_quality"], plan["replicas"]) == (0, [], plan["gpus"])
    assert plan["replicas"] > 1 and "sticky" in plan["flags"] and plan["dollars_per_month"] == 1460 * plan["gpus"]


def test_a_spare_replica_is_bought_and_prices_come_from_a_file(trace, tmp_path):
    (prices := tmp_path / "prices.toml").write_text("[gpus]\nH100 = 1\n")
    plan = kvsim.plan(trace, **LIGHT, headroom="replica", prices=prices).plans[0]
    assert (plan.replicas, plan.dollars_per_month) == (2, 1460) and "--router" in plan.flags
    for line in ("h100 = -1", "h1000 = 2"):
        prices.write_text(f"[gpus]\n{line}\n")
        with pytest.raises(kvsim.KvsimError, match=f"prices.toml: .* gpus.{line.split()[0]}: "):
            kvsim.plan(trace, **LIGHT, prices=prices)


@pytest.mark.parametrize(("target", "limit"), [({"tpot": 0.001}, "decode"), ({"ttft": 0.02}, "prefill")])
def test_an_impossible_target_gives_the_nearest_and_its_limit(trace, target, limit):
    found = kvsim.plan(trace, **LIGHT | target)
    assert (found.plans, found.limit, found.limited_by) == ([], list(target), limit)
    assert "Nothing that was tried" in repr(found) and found.nearest.title in found._repr_html_()


def test_ctrl_c_gives_the_best_so_far(cli, monkeypatch):
    play = Runner.map

    def interrupted(runner, job, trials, label):
        if trials[0].seed_offset:
            raise KeyboardInterrupt
        return play(runner, job, trials, label)

    monkeypatch.setattr(Runner, "map", interrupted)
    result = cli("plan", LOG, "--model", "llama-3.1-8b", "--gpu", "h100", "--agents", 3, "--duration", 200, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["interrupted"], found["plans"][0]["confirmed_seeds"]) == (130, True, [])


def test_an_interrupted_search_claims_no_break_even(trace, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(OtherTeams, "plan_for", interrupted)
    found = kvsim.plan(trace, **LIGHT, api_model="MiniMax-M2.5")
    assert found.interrupted and found.plans[0].confirmed_seeds and found.api[0].dollars_per_month
    assert found.api[0].break_even_developers is None and "cheaper" not in repr(found)


def test_a_cluster_gives_the_same_plans(trace):
    distributed = pytest.importorskip("distributed")
    with distributed.Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None) as client:
        assert kvsim.plan(trace, **LIGHT, scheduler=client).to_dict() == kvsim.plan(trace, **LIGHT).to_dict()


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--gpu h100", "give the --model"),
        ("--model llama-3.1-8b --gpu mi300x", "--gpu-price mi300x=N"),
        ("--model llama-3.1-8b --gpu h100,h200 --gpu-price 2", "a price for each"),
        ("--model llama-3.1-8b --gpu h100 --gpu-price nan", "above 0"),
        ("--model llama-3.1-8b --headroom 20", "like 25%"),
        ("--model llama-3.1-8b --host-memory-per-gpu 64", "like 128GiB"),
        ("--model llama-3.1-8b --api-model mine", "--api-model"),
        (f"--model llama-3.1-8b --timing {TIMING}", "one layout"),
        ("--model llama-3.1-8b --gpu h100 --router nowhere", "nowhere"),
        ("--model glm-5 --gpu h100 --tensor-parallel-size 2 --data-parallel-size 1", "does not fit"),
    ],
)
def test_what_cannot_be_planned_is_refused(cli, flags, says):
    message = cli.error("plan", LOG, *flags.split())
    assert says in message and "no layout" not in message


def test_a_plan_has_nothing_that_an_engine_could_not_load(trace):
    pins = {"model": "minimax-m2.5", "gpu": "h200", "data_parallel_size": 1, "prefill_replicas": 0, "replicas": 1}
    for gpus in (4, 8):
        plan = kvsim.plan(trace, **LIGHT | pins | {"tensor_parallel_size": gpus}).plans[0]
        launch = " ".join(plan.launch)
        assert "speculative" not in launch and ("--enable-expert-parallel" in launch or gpus == 4)
    drafting = kvsim.plan(trace, **LIGHT | pins | {"tensor_parallel_size": 4, "speculative_tokens": 2}).plans[0]
    assert '"model":"DRAFT"' in " ".join(drafting.launch)


def test_levers_count_both_sides_and_see_ranks(trace):
    settings = {"model": "qwen3-coder-30b-a3b-fp8", "gpu": "h100", "tensor_parallel_size": 1, "duration": 100}
    found = kvsim.diagnose(trace, **settings, prefill_replicas=2, agents=4, jobs=1).serving_levers.set_index("lever")
    assert found.loc["more_replicas", "extra_gpus"] in (2, 3)
    assert found.loc["host_memory", "extra_host_gib"] == pytest.approx(
        2 * int(found.loc["host_memory", "setting"][:-4]), 0.01
    )
    ranks = Scenario.of(Workload(trace), Setup(**settings, data_parallel_size=2, agents=4))
    assert LEVERS["router"].changes(ranks)
    fit = kvsim.fit(trace, **settings, data_parallel_size=2, prefill_replicas=1, agents=3, ttft=9, jobs=1)
    assert (fit.replicas, fit.gpus) == (1, 4) and fit.router != "round-robin"


@pytest.mark.parametrize(
    "settings",
    [{"capacity": 600, "overlong": "compact"}, {"capacity": 700, "max_model_len": 20_000, "overlong": "compact"}],
)
def test_a_larger_cache_serves_and_compacts_the_same_requests(trace, settings):
    today = Scenario.of(workload := Workload(trace), Setup(timing=TIMING, **settings))
    larger = Scenario.of(workload, today.setup.changed(with_capacity(today, "inf")))
    assert (larger.workload, larger.rejected) == (today.workload, today.rejected)


def test_diagnose_combines_changes_before_it_buys_gpus(cli, trace):
    today = {"timing": TIMING, "capacity": 1500, "replicas": 3, "agents": 16, "duration": 300, "ttft": 2.5}
    serving = kvsim.diagnose(trace, **today, jobs=1, compile=False).findings["serving"]
    remedy = serving["remedy"]
    assert remedy["is_met"] and len(remedy["steps"]) > 1
    assert all(lever["p90_ttft_seconds"] > 2.5 for lever in serving["levers"])
    assert not any(step["extra_replicas"] for step in remedy["steps"])
    (row,) = cli.json("simulate", LOG, *remedy["flags"])["results"]
    assert row["p90_ttft_seconds"] == remedy["steps"][-1]["p90_ttft_seconds"] <= 2.5

    runner = Runner(Workload(trace), Simulator(WorkOptions(jobs=1)), TargetOptions(ttft=4))
    *free, last = find_remedy(runner, Setup(timing=TIMING, capacity=1500, agents=16, duration=300)).steps
    assert last.extra_replicas and not any(step.extra_replicas for step in free)


def test_fit_names_the_levers_that_would_serve_more(cli, trace):
    found = kvsim.fit(trace, timing=TIMING, capacity=3000, duration=300, ttft=3, jobs=1)
    memory = next(each for each in found.levers if each.lever == "host_memory")
    (row,) = cli.json("simulate", LOG, *memory.flags)["results"]
    assert row["agents"] > found.agents and row["host_blocks"] and row["p90_ttft_seconds"] <= 3


def test_chat_is_planned_at_its_recorded_rate():
    chat = kvsim.load("synthetic:sessions=120,requests=1,requests_spread=0,subagent=0", stagger=1)
    found = kvsim.plan(chat, model="llama-3.1-8b", gpu="h100", arrivals="recorded", headroom=0.5, jobs=1)
    assert (found.load.agents, found.plans[0].dollars_per_developer) == (None, None)
    assert found.plans[0].flags[-4:-2] == ["--speedup", "1.5"] and "own arrivals" in found._repr_html_()
