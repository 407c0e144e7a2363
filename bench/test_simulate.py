"""`kvsim simulate`: beside the tests' step-by-step engine, beside AISimulate, and as its work grows."""

import json
import os
import statistics
import time
from functools import partial
from pathlib import Path

import pytest
import shapes
import slow_engine
from helpers import ROOT, TIMING
from processes import BIN, taking_turns

import kvsim
from kvsim.ingest.datasets import manifest
from kvsim.policy.loader import named_policies
from kvsim.policy.rule_contracts import ADMISSION, PARTS, ROUTING
from kvsim.serving.config import Setup
from kvsim.serving.run import serve_scenario
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload
from kvsim.trace.export import write_trace

pytestmark = pytest.mark.usefixtures("one_core")
AISIMULATE = Path(os.environ.get("KVSIM_AISIMULATE") or ROOT / ".venv" / "aisimulate") / "bin"
SIMULATE = BIN / "kvsim", "simulate"
GPU = {"model": "llama-3.1-70b", "gpu": "h100", "tensor_parallel_size": 8}


def data_set(name):
    if not manifest()[name].at_hand:
        pytest.skip(f"needs {name}: run `make data`")
    kvsim.load(name)
    return manifest()[name].path


def simulation(trace, **options):
    return partial(serve_scenario, Scenario.of(Workload(trace), Setup(**options)))


def timed(job):
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def microseconds_a_request(runs):
    costs = {name: [] for name in runs}
    for _ in range(5):
        for name, run in runs.items():
            served = run()
            costs[name].append(1e6 * served.seconds / len(served.jobs))
    return {name: statistics.median(each) for name, each in costs.items()}


def test_the_simulation_alone(in_turns, report):
    trace = kvsim.load(data_set("mooncake-conversation"))
    ours = simulation(trace, timing=TIMING, capacity=2600)

    def step_by_step():
        jobs = slow_engine.jobs_of(trace)
        replica = slow_engine.SlowReplica(slow_engine.PlainLru, trace.block_size, slow_engine.timing_of(TIMING), 2600)
        seconds = timed(partial(slow_engine.simulate, jobs, [replica]))
        assert [job.finish for job in jobs] == ours().jobs["finish"].tolist()
        return seconds

    fast, slow, _ = in_turns(ours, {"plain": step_by_step}, turns=5)
    report("simulating mooncake-conversation, beside the step-by-step engine", fast, slow, at_least=300)


def test_step_times_from_a_gpu(in_turns, report):
    trace = kvsim.load(data_set("mooncake-conversation"))
    fixed = partial(timed, simulation(trace, timing=TIMING, capacity=2600))
    with_gpu, without, _ = in_turns(simulation(trace, **GPU, capacity=2600), {"fixed": fixed}, 31, 1)
    report("the same with --gpu, beside --timing", with_gpu, without, at_most=2)


@pytest.mark.parametrize(
    ("name", "replicas", "prefill_replicas"),
    [
        ("mooncake-conversation", 1, 0),
        ("claude-code", 1, 0),
        ("mooncake-conversation", 4, 0),
        ("mooncake-conversation", 2, 2),
    ],
)
def test_beside_aisimulate(report, tmp_path, monkeypatch, name, replicas, prefill_replicas):
    """Both route round-robin: AISimulate's cache-aware router needs Dynamo, which does not install beside it."""
    if not AISIMULATE.exists():
        pytest.skip("needs AISimulate: run `make bench`, or set KVSIM_AISIMULATE")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    file, capacity = data_set(name), 2600
    if name == "claude-code":
        write_trace(kvsim.load(file, sessions=100), file := tmp_path / "requests.jsonl")
        capacity = 20_800
    trace = kvsim.load(file)
    worker = {
        "parallelism": {"replicas": replicas, "tensor": 8},
        "kv_cache": {"block_size": trace.block_size, "capacity": {"type": "fixed", "blocks": capacity}},
    }
    workers = {"aggregated": worker}
    if prefill_replicas:
        workers = {"decode": worker, "prefill": worker | {"parallelism": {"replicas": prefill_replicas, "tensor": 8}}}
    longest = int((trace.input_tokens + trace.output_tokens).max()) + 1
    config = {
        "traffic": {
            "source": {"type": "trace", "paths": [str(file)], "block_size": trace.block_size},
            "load": {"type": "trace_timestamps"},
        },
        "engine": {
            "mode": "disaggregated" if prefill_replicas else "aggregated",
            "model": "meta-llama/Meta-Llama-3.1-70B",
            "context_length": longest,
            "hardware": "h100_sxm",
            "backend": "vllm",
            "workers": workers,
        },
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    peer = AISIMULATE / "aisimulate", "predict", "--config", tmp_path / "config.yaml", "--overwrite"
    peer += "--output-dir", tmp_path / "out", "--stack", "engine"
    sizes = {"capacity": capacity, "max_model_len": longest, "prefill_replicas": prefill_replicas}
    flags = Setup(**GPU, **sizes, replicas=replicas).flags()
    ours, theirs = taking_turns((*SIMULATE, file, "--no-cache", *flags), peer, turns=5, rounds=(3, 1))
    work = f"simulate, whole process, cold: {name}, {replicas} replicas (AISimulate)"
    if prefill_replicas:
        work += f", {prefill_replicas} prefill workers"
    report(work, ours.seconds, theirs.seconds, at_least=20)
    report("its peak memory", ours.megabytes, theirs.megabytes, unit="MB")


def test_routers_and_admission_rules(report):
    plain = *SIMULATE, data_set("mooncake-conversation"), "--timing", TIMING, "--capacity", 2600, "--replicas", 4
    rules = [("--router", name) for name in named_policies(contract=ROUTING) if name != "round-robin"]
    rules += [("--admission", name) for name in named_policies(contract=ADMISSION) if name != "fcfs"]
    usual, *others = taking_turns(plain, *((*plain, *rule) for rule in rules), turns=5)
    for rule, cost in zip(rules, others, strict=True):
        report(f"{' '.join(rule)}, whole process, beside round-robin and fcfs", cost.seconds, usual.seconds, at_most=3)


@pytest.mark.parametrize(
    ("part", "plain", "options", "at_most"),
    [
        ("router", "round-robin", {"replicas": 64, "agents": 640, "duration": 3600}, 3),
        ("admission", "fcfs", {"agents": 200, "duration": 48 * 3600}, 5),
    ],
)
def test_a_rule_s_cost_for_each_request(report, part, plain, options, at_most):
    """A better rule serves more requests in the same simulated time, so times are divided by the requests."""
    trace, names = kvsim.load(data_set("claude-code")), named_policies(contract=PARTS[part])
    runs = {name: simulation(trace, timing=TIMING, capacity=20_800, **options, **{part: name}) for name in names}
    costs = microseconds_a_request(runs)
    usual = costs.pop(plain)
    for name, cost in costs.items():
        work = f"--{part} {name}, a request, beside {plain}: {options['agents']} agents"
        report(work, cost, usual, at_most=at_most, unit="µs")


RANKS = {"tensor_parallel_size": 1, "data_parallel_size": 8, "enable_expert_parallel": True}
LAYOUTS = {
    "plain": {},
    "eight ranks": RANKS,
    "prefill workers": {"replicas": 2, "prefill_replicas": 1},
    "three drafts": {"speculative_tokens": 3},
    "SGLang": {"engine": "sglang"},
    "a shared pool": {"shared_pool": "4TiB"},
}
LAYOUTS["all of them"] = {name: value for layout in LAYOUTS.values() for name, value in layout.items()}


def test_a_layout_s_cost_for_each_request(report):
    trace = kvsim.load(data_set("claude-code"))
    plain = {"model": "deepseek-v3.2", "gpu": "b200", "tensor_parallel_size": 8, "replicas": 3, "agents": 64}
    runs = {name: simulation(trace, **plain | layout, duration=4 * 3600) for name, layout in LAYOUTS.items()}
    costs = microseconds_a_request(runs)
    usual = costs.pop("plain")
    for name, cost in costs.items():
        report(f"{name}, a request, beside plain replicas on the same 24 GPUs", cost, usual, at_most=3, unit="µs")


def grows(in_turns, report, tmp_path, work, small, large, at_most=12):
    """Each is a trace and its options. Time is the simulation's alone, and memory the whole process's."""
    few, many = (simulation(trace, timing=TIMING, **options) for trace, options in (small, large))
    longer, shorter, _ = in_turns(many, {"small": lambda: sum(timed(few) for _ in range(5)) / 5}, 5, 1)
    report(f"{work}: the simulation", longer, shorter, at_most=at_most)
    commands = []
    for number, (trace, options) in enumerate((small, large)):
        write_trace(trace, file := tmp_path / f"{number}.parquet")
        commands.append((*SIMULATE, file, *Setup(timing=TIMING, **options).flags()))
    less, more = taking_turns(*commands, turns=1)
    report("its whole process", more.seconds, less.seconds, at_most=at_most)
    report("its peak memory", more.megabytes, less.megabytes, at_most=at_most, unit="MB")
    return more


def test_ten_times_the_requests(in_turns, report, tmp_path):
    options = {"capacity": 5000, "speedup": 0.2}
    pair = ((shapes.build(shapes.chat, count), options) for count in (30_000, 300_000))
    grows(in_turns, report, tmp_path, "ten times the requests, to 300,000", *pair)


def test_ten_times_the_queue(in_turns, report, tmp_path):
    options = {"capacity": 500, "speedup": 1e9}
    pair = ((shapes.build(shapes.chat, count), options) for count in (1000, 10_000))
    grows(in_turns, report, tmp_path, "ten times the waiting queue, to 10,000", *pair)


@pytest.mark.parametrize("policy", ["adaptive", "queue-aware"])
def test_a_policy_that_reads_ten_times_the_queue(report, policy):
    options = {"timing": TIMING, "capacity": 500, "speedup": 1e9, "policy": policy}
    runs = {count: simulation(shapes.build(shapes.chat, count), **options) for count in (1000, 10_000)}
    costs = microseconds_a_request(runs)
    report(f"{policy}, a request with 10,000 waiting, beside 1,000", costs[10_000], costs[1000], at_most=2, unit="µs")


def test_ten_times_the_agents(in_turns, report, tmp_path):
    trace = kvsim.load(data_set("claude-code"))
    pair = ((trace, {"capacity": 20_800, "agents": agents, "duration": 86_400}) for agents in (100, 1000))
    grows(in_turns, report, tmp_path, "ten times the agents, to 1,000", *pair)


@pytest.mark.parametrize("router", ["round-robin", "sticky", "dynamo"])
def test_sixteen_times_the_cluster(in_turns, report, tmp_path, router):
    trace, options = (
        kvsim.load(data_set("claude-code")),
        {"capacity": 20_800, "duration": 4 * 3600, "router": router},
    )
    pair = ((trace, options | {"replicas": replicas, "agents": 16 * replicas}) for replicas in (4, 64))
    work = f"64 replicas with 1,024 agents, beside 4 with 64, {router}"
    cost = grows(in_turns, report, tmp_path, work, *pair, at_most=40)
    report("that, beside 2 GB", cost.megabytes, 2000, at_most=1, unit="MB")


FLEET = {"model": "minimax-m2.5", "gpu": "h200"}


@pytest.mark.parametrize("tiers", [{}, {"host_memory": "1TiB", "shared_pool": "100TiB"}], ids=["GPU alone", "tiers"])
def test_a_request_s_cost_from_4_replicas_to_1000(report, tiers):
    """Round-robin asks nothing of any replica. What it gains is the processor's cache misses, which all routers pay."""
    trace = kvsim.load(data_set("claude-code"))
    for router in ("round-robin", "least-loaded", "sticky", "sglang", "dynamo", "llm-d", "llm-d-affinity"):
        options = FLEET | tiers | {"router": router}
        runs = {
            4: simulation(trace, **options, replicas=4, agents=32, duration=25_000),
            1000: simulation(trace, **options, replicas=1000, agents=8000, duration=300),
        }
        costs = microseconds_a_request(runs)
        work = f"--router {router}, a request on 1,000 replicas, beside one on 4"
        if tiers:
            work += ", with host memory and a pool"
        report(work, costs[1000], costs[4], at_most=7, unit="µs")
