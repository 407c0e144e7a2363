"""`kvsim plan` beside an exhaustive grid, and for large teams beside small ones."""

import itertools
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from processes import BIN, cost_of, taking_turns

import kvsim
from kvsim.analysis.confirmation import confirm
from kvsim.analysis.runner import Runner, Trial
from kvsim.billing.prices import load_prices
from kvsim.launch.routers import cache_aware_routers
from kvsim.planning.costs import Rent
from kvsim.serving.config import Setup
from kvsim.serving.run import Simulator
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TARGET = {"ttft": 5, "tpot": 0.04}
HOST_GIB_A_GPU = 192
GIB_IN_MB = 2**30 / 1e6
# The settings that both are given, and the most GPUs in the grid: twice the answer. A run has about 10,000 requests.
CASES = {
    "small": ({"model": "qwen3-coder-30b-a3b-fp8", "gpu": "h100", "agents": 16, "duration": 28_800}, 4),
    "medium": ({"model": "llama-3.1-70b-fp8", "gpu": "h200", "agents": 24, "duration": 21_600}, 8),
    "large": (
        {"model": "minimax-m2.5", "gpu": "h200", "agents": 160, "duration": 5400}
        | {"data_parallel_size": 1, "prefill_replicas": 0, "speculative_tokens": 0, "enable_expert_parallel": False},
        32,
    ),
    "pooled": (
        {"model": "llama-3.1-8b", "gpu": "h100", "agents": 300, "duration": 400, "ttft": 1.5, "tpot": 1}
        | {"tensor_parallel_size": 1, "data_parallel_size": 1, "prefill_replicas": 0, "kv_dtype": "fp8"},
        20,
    ),
}
# Short sessions with long first prompts, for which a shared pool behind a load-balancing router is far the cheapest.
SHORT_SESSIONS = (
    "synthetic:sessions=30,requests=12,requests_spread=0.3,rewrite=0,away=0,subagent=0,system_prompt=640,"
    "first_prompt=30000,output=40,human_gap=20"
)


def layouts(pinned, most_gpus):
    base = Setup(**pinned)
    parallel_sizes = (
        [1] if name in pinned else [1, 2, 4, 8] for name in ("tensor_parallel_size", "data_parallel_size")
    )
    for gpus, ranks in itertools.product(*parallel_sizes):
        workers = most_gpus // (gpus * ranks)
        for prefill in [0] if "prefill_replicas" in pinned else range(workers):
            sizes = {"tensor_parallel_size": gpus, "data_parallel_size": ranks, "prefill_replicas": prefill}
            for replicas in range(1, workers - prefill + 1):
                yield replace(base, **sizes, replicas=replicas, enable_expert_parallel=ranks > 1)


def grid(runner, pinned, most_gpus):
    """Every layout and size that an engine allows, with each type of cache, amount of memory and router."""
    for layout in layouts(pinned, most_gpus):
        gib = HOST_GIB_A_GPU * layout.tensor_parallel_size * layout.data_parallel_size
        pool = gib * (layout.prefill_replicas or layout.replicas)
        memories = [{}, *({"host_memory": f"{gib * quarters // 4}GiB"} for quarters in (1, 2, 3, 4))]
        routers = [None]
        if layout.replicas * layout.data_parallel_size > 1 or layout.prefill_replicas > 1:
            memories += [{"shared_pool": f"{pool * halves // 2}GiB"} for halves in (1, 2)]
            try:
                service = runner.scenario(replace(layout, capacity=10**6)).service
            except kvsim.KvsimError:
                continue
            routers = cache_aware_routers(service, with_a_command=True)
        cache_types = [pinned["kv_dtype"]] if "kv_dtype" in pinned else [None, "fp8"]
        for dtype, memory, router in itertools.product(cache_types, memories, routers):
            with suppress(kvsim.KvsimError):
                setup = replace(layout, kv_dtype=dtype, router=router, **memory)
                default_dtype = runner.scenario(replace(layout, capacity=10**6)).hardware.model.kv_dtype
                is_new = dtype == layout.kv_dtype or dtype != default_dtype
                if is_new and not runner.scenario(setup).rejected:
                    yield setup


@pytest.mark.parametrize("case", CASES)
def test_plan_beside_a_grid(peers, report, case):
    pinned, most_gpus = CASES[case]
    trace = kvsim.load(SHORT_SESSIONS) if case == "pooled" else peers("claude-code").trace
    # Each limit on sequences would be a whole further grid.
    pinned = pinned | {"max_num_seqs": 1024}
    target = {name: pinned.pop(name, default) for name, default in TARGET.items()}
    # A plan tries `adaptive`, which is compiled once on each machine.
    kvsim.simulate(trace.head(100), policy="adaptive", compile=True)
    started = time.process_time()
    found = kvsim.plan(trace, **pinned, **target, jobs=1)
    planning, started = time.process_time() - started, time.process_time()

    runner = Runner(Workload(trace), Simulator(WorkOptions(jobs=1)), TargetOptions(**target))
    rent, cells = Rent.of(load_prices(), [pinned["gpu"]], None), list(grid(runner, pinned, most_gpus))
    kept = [
        setup
        for setup, latency in zip(cells, runner.latencies_over_target(map(Trial, cells)), strict=True)
        if latency <= 1
    ]
    costs = {setup: rent.monthly(runner.scenario(setup)) for setup in kept}
    best = next(setup for setup in sorted(costs, key=costs.get) if confirm(runner, setup).keeps_target)
    searching = time.process_time() - started

    cost = found.plans[0].dollars_per_month
    report(f"plan, {case}: cost, beside the best of {len(cells):,} cells", cost, costs[best], at_most=1.05, unit="$")
    report(f"plan, {case}: cost, beside the best that one seed lets pass", cost, min(costs.values()), unit="$")
    report(f"plan, {case}: processor time, beside the grid", planning, searching, at_least=10)
    assert cost <= 1.05 * costs[best]


def for_a_team(command, *flags):
    return [
        BIN / "kvsim",
        command,
        "claude-code",
        "--model",
        "minimax-m2.5",
        "--gpu",
        "h200",
        "--ttft",
        5,
        "-j",
        1,
        *flags,
    ]


@pytest.fixture
def warmed_up(peers, one_core):
    """The trace is parsed, and `adaptive` compiled, once on each machine."""
    kvsim.simulate(peers("claude-code").trace.head(100), policy="adaptive", compile=True)


def test_ten_times_the_team(warmed_up, report):
    small, large = taking_turns(*(for_a_team("plan", "--developers", team) for team in (150, 1500)), turns=1)
    report("plan: 1,500 developers, beside 150", large.seconds, small.seconds, at_most=3)
    report("plan: 1,500 developers' memory, beside 1 GiB", large.megabytes, GIB_IN_MB, at_most=1, unit="MB")


def test_twenty_thousand_developers(warmed_up, report):
    cost = cost_of(*for_a_team("plan", "--developers", 20_000))
    report("plan: 20,000 developers on one core, beside ten minutes", cost.seconds, 600, at_most=1)
    report("plan: 20,000 developers' memory, beside 1 GiB", cost.megabytes, GIB_IN_MB, at_most=1, unit="MB")


def test_ten_times_the_service_in_diagnose(warmed_up, report):
    services = (for_a_team("diagnose", "--agents", 64 * size, "--replicas", 2 * size) for size in (1, 10))
    small, large = taking_turns(*services, turns=1)
    report("diagnose --ttft: 640 agents, beside 64", large.seconds, small.seconds, at_most=3)
