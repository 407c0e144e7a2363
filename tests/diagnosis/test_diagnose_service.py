"""The verdict on a simulated service, its levers, and the flags that repeat them."""

import re
import shlex
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import ROOT, TIMING, trace_of, write_lines

import kvsim
from kvsim.analysis.levers import LEVERS as LEVERS_BY_NAME
from kvsim.analysis.load import busy_agents
from kvsim.diagnosis.service.gains import choose
from kvsim.diagnosis.service.recommendation import recommend
from kvsim.diagnosis.service.trials import TrialResult
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SESSIONS = "synthetic:sessions=30,requests=12,requests_spread=0.3,rewrite=0,away=0,subagent=0,system_prompt=640"
LONG_CONTEXTS = f"{SESSIONS},first_prompt=30000,output=40,human_gap=20"
LONG_INPUTS = f"{SESSIONS},tool_result=6000,output=3,human_gap=2"
LONG_ANSWERS = f"{SESSIONS},first_prompt=300,tool_result=20,output=1500,human_gap=2"
LEVERS = {"host_memory", "fp8_kv", "admission", "better_policy", "more_replicas"}
# Only where tokenizing takes time, which it does not in a hand-written timing file.
FRONT_END_LEVERS = {"api_servers", "rust_frontend"}
# A workload and a set-up built to be limited by each, and the levers that must clearly help.
BUILT = {
    "cache": (LONG_CONTEXTS, {"capacity": 4_000, "agents": 16}, {"host_memory", "more_replicas"}),
    "prefill": (LONG_INPUTS, {"capacity": 100_000, "agents": 16}, {"more_replicas"}),
    "decode": (LONG_ANSWERS, {"capacity": 100_000, "agents": 64}, {"more_replicas"}),
    "routing": (LONG_CONTEXTS, {"capacity": 8_000, "agents": 24, "replicas": 4, "duration": 900}, {"router"}),
    "nothing": (LONG_CONTEXTS, {"capacity": 100_000, "agents": 2}, set()),
}


def served(spec, **settings):
    return kvsim.diagnose(spec, **{"timing": TIMING, "duration": 400, "jobs": 1} | settings).findings["serving"]


def by_name(found):
    return {lever["lever"]: lever for lever in found["levers"]}


def assert_flags_repeat(cli, source, found):
    for each in (found, *found["levers"]):
        row = cli.json("simulate", source, *each["flags"])["results"][0]
        assert row["requests_per_hour"] == each["requests_per_hour"], each["flags"]


@pytest.mark.parametrize("limit", BUILT)
def test_the_limit_is_found(limit):
    spec, settings, helpful = BUILT[limit]
    found = served(spec, **settings)
    assert found["limit"] == limit
    assert set(by_name(found)) == LEVERS | ({"router"} if "replicas" in settings else set())
    gains = [lever["gain"] for lever in found["levers"] if not lever["worsens"]]
    assert gains == sorted(gains, reverse=True)
    assert all(lever["gain_low"] <= lever["gain"] <= lever["gain_high"] for lever in found["levers"])
    clear = {name for name, lever in by_name(found).items() if lever["gain_low"] > 0.05}
    assert clear >= helpful if limit in ("cache", "routing") else clear == helpful
    assert found["mean_wait_seconds"] + found["mean_compute_seconds"] == pytest.approx(found["mean_ttft_seconds"])
    load = found["load"]
    if limit == "nothing":
        assert load["cliff"] > 2 * load["today"]
    elif limit == "cache":
        assert load["collapses"]
        assert load["cliff"] < load["today"]


@pytest.mark.parametrize("seed", [1, 2])
def test_the_luck_of_a_short_run_is_not_taken_for_a_limit(seed):
    spec, settings, _ = BUILT["nothing"]
    assert served(spec, **settings, duration=150, seed=seed)["limit"] == "nothing"


@pytest.mark.parametrize(
    "options",
    [
        f"--timing {TIMING} --capacity 900 --host-memory 2000 --replicas 2 --router random --agents 6 --duration 100",
        "--model llama-3.1-8b --gpu l40s --block-size 128 --hints oracle --agents 5 --duration 100 --max-gap 9",
        "--model llama-3.1-8b --gpu h100 --capacity 20GiB --policy lfu --window 200 --speedup 1.5",
        f"--timing {TIMING} --capacity 9GiB --kv-bytes-per-token 65536 --concurrency 3 --arrivals closed",
        f"--timing {TIMING} --capacity inf --stagger 20",
    ],
)
def test_flags_give_the_very_figure(cli, options):
    found = cli.json("diagnose", LONG_CONTEXTS, "--sessions", 10, "--seed", 3, "-j", 2, *options.split())["serving"]
    assert_flags_repeat(cli, LONG_CONTEXTS, found)


def test_from_python_the_flags_say_how_the_trace_was_loaded(cli, tmp_path):
    (rule := tmp_path / "newest.py").write_text("def choose(waiting, replica):\n    return waiting[-1]\n")
    trace = kvsim.load(LONG_CONTEXTS, sessions=10, window=100, seed=2, block_size=128)
    diagnosis = kvsim.diagnose(trace, model="llama-3.1-8b", gpu="l40s", admission=rule, arrivals="recorded", jobs=1)
    assert_flags_repeat(cli, LONG_CONTEXTS, diagnosis.findings["serving"])
    assert set(diagnosis.serving_levers["lever"]) == LEVERS | FRONT_END_LEVERS
    assert 1 in diagnosis.loads["load"].tolist()
    assert diagnosis.limit in BUILT


def test_levers_that_are_in_use_or_cannot_be_tried_are_kept(tmp_path):
    (timing := tmp_path / "t.toml").write_text(re.sub("host_token_ps.*", "", (ROOT / TIMING).read_text()))
    in_use = {"model": "llama-3.1-8b", "kv_dtype": "fp8", "policy": "adaptive", "timing": str(timing)}
    found = served(LONG_CONTEXTS, capacity=50_000, agents=2, duration=200, **in_use)
    for name in ("fp8_kv", "better_policy", "host_memory"):
        lever = by_name(found)[name]
        assert (lever["flags"], lever["gain"], lever["gain_high"]) == (found["flags"], 0, 0)
        assert lever["note"]


def test_a_larger_cache_is_not_given_the_requests_that_today_s_rejects(cli):
    found = served(LONG_CONTEXTS, capacity=600, arrivals="closed", duration=None)
    larger = cli.json("simulate", LONG_CONTEXTS, *by_name(found)["fp8_kv"]["flags"])["results"][0]
    assert (larger["capacity_blocks"], larger["rejected"]) == (1200, found["rejected"])
    assert found["rejected"] and found["limit"] == "cache" and "give --capacity" in found["rejections"]


def test_what_is_slower_is_not_recommended_however_much_it_serves():
    spec, settings, _ = BUILT["cache"]
    found = kvsim.diagnose(spec, timing=TIMING, duration=400, jobs=1, **settings)._result.serving
    best = found.recommended
    assert best.mean_ttft_seconds < found.today.measures.mean_ttft_seconds and not best.worsens
    slower = replace(best, worsens=["p90 TTFT"])
    assert recommend([slower], found.today.measures.p90_ttft_seconds) is None


def test_a_candidate_that_is_slower_loses_to_one_that_is_not():
    def result(per_hour, p90, rejected=0):
        measures = SimpleNamespace(requests_per_hour=per_hour, mean_ttft_seconds=1, p90_ttft_seconds=p90)
        row = SimpleNamespace(measures=measures)
        return TrialResult(row=row, rejected=rejected, answer_seconds=5, finishes=None, seconds=None)

    assert choose(result(100, 10), [result(200, 11), result(300, 1, rejected=1), result(120, 9)]) == 2


@pytest.mark.parametrize(("gpu", "gpus", "most_gib"), [("h200", 4, 768), ("rtx-4090", 2, 144)])
def test_levers_stay_on_the_machine_that_is_there(agents, gpu, gpus, most_gib):
    today = Scenario.of(Workload(agents), Setup(model="llama-3.1-8b", gpu=gpu, tensor_parallel_size=gpus, agents=500))
    sizes = [
        int(each.settings["host_memory"].removesuffix("GiB")) for each in LEVERS_BY_NAME["host_memory"].changes(today)
    ]
    assert max(sizes) == most_gib


def test_an_fp8_cache_stays_on_today_s_gpus(agents):
    today = Scenario.of(Workload(agents), Setup(model="llama-3.1-8b", gpu="rtx-4090", max_model_len=64_000))
    (change,) = LEVERS_BY_NAME["fp8_kv"].changes(today)
    assert Scenario.of(today.workload, today.setup.changed(change.settings)).gpus == today.gpus
    assert Scenario.of(today.workload, replace(today.setup, kv_dtype="fp8")).gpus < today.gpus


def test_what_each_lever_takes_and_costs(cli, tmp_path):
    options = LONG_CONTEXTS, "--model", "llama-3.1-70b", "--gpu", "h100", "--agents", 16, "--duration", 200, "-j", 1
    found = cli.json("diagnose", *options, "--gpu-price", 2.5)["serving"]
    levers = by_name(found)
    assert found["dollars_per_hour"] == 2.5 * found["gpus"] == levers["more_replicas"]["extra_dollars_per_hour"]
    gib = round(levers["host_memory"]["extra_host_gib"])
    assert levers["host_memory"]["engine_flags"]["vLLM"] == f"--kv-offloading-size {gib}"
    assert f"{gib}GiB" in levers["host_memory"]["flags"]
    assert levers["better_policy"]["kvsim_only"]
    assert not levers["fp8_kv"]["kvsim_only"]
    screen = cli.output("diagnose", *options, "--html", tmp_path / "page.html")
    assert "(kvsim only)" in screen
    assert "$" not in screen + (tmp_path / "page.html").read_text()


def test_with_no_load_given_the_log_s_own_is_taken_and_named(cli):
    # Three sessions overlap. The fourth is away all that time, so it is not at work.
    requests = [(0, 1, "d"), *((1000 + 10 * step, 1, "abc"[step % 3]) for step in range(120)), (9000, 1, "d")]
    trace = trace_of(requests, session=[chain for *_, chain in requests])
    assert (busy_agents(trace, None), busy_agents(trace, 10_000)) == (3, 4)
    found = served(trace, capacity=100, output_tokens=1)
    assert found["agents"] == 3
    assert found["meta"]["assumptions"] == ["--agents 3, as in the log's busiest tenth"]
    chat = served(trace_of(requests, session=range(len(requests))), capacity=100, duration=None, output_tokens=1)
    assert (chat["agents"], chat["load"]["unit"]) == (None, "speedup")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--agents 4", "--agents is for a simulated service"),
        ("--gpu h100 --sessions 2", "diagnose needs at least 100 requests"),
        ("--gpu-price 2", "--gpu-price is for a simulated service"),
        ("--gpu h100 --agents 4,8", "one value of --agents"),
        ("--gpu h100 --gpu-price 0", "must be above 0"),
        (f"--timing {TIMING} --capacity 9000 --gpu-price 2", "needs to know the GPUs"),
        ("--gpu h100 --agents 2 --duration 0.001", "longer --duration"),
        ("--gpu h100 --agents 2 --duration 60 --policy belady", "offline"),
    ],
)
def test_mistakes(cli, options, message):
    assert message in cli.error("diagnose", LONG_CONTEXTS, *options.split())


def test_the_guide_s_commands_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gaps = np.random.default_rng(0).exponential(30, (6, 20)).cumsum(axis=1)
    rows = [
        {"time_s": time, "session": f"s{session}", "prompt_tokens": 40_000 + 2000 * turn, "output_tokens": 100}
        for (session, turn), time in np.ndenumerate(gaps)
    ]
    write_lines(tmp_path / "logs" / "requests.jsonl", rows)
    guide = (ROOT / "docs" / "guide.md").read_text().replace("\\\n", "")
    guide = guide.replace("--developers 200", "--developers 8 --duration 600")
    commands = [shlex.split(line) for line in re.findall(r"^    kvsim (.*)", guide, re.MULTILINE)]
    assert {"inspect", "diagnose", "plan", "simulate"} <= {command[0] for command in commands}
    for command in commands:
        assert cli.output(*command)
    assert "an hour)" in (tmp_path / "report.html").read_text()
