"""Policies and rules that no engine has are offered through the plug-in for vLLM, but only where it runs them."""

import json

import pytest
from helpers import TIMING
from launching import Command, commands_of, scenario_of, service_of

import kvsim
from kvsim.analysis.design_search.design import Layout
from kvsim.analysis.design_search.space import DesignSpace
from kvsim.analysis.runner import Runner
from kvsim.launch import plugin
from kvsim.launch.lines import changed_flags, launch_lines
from kvsim.policy.loader import find_policies
from kvsim.serving.config import Setup
from kvsim.serving.run import Simulator
from kvsim.serving.workload.workload import Workload
from kvsim.settings import TargetOptions, WorkOptions
from kvsim.vllm import SCHEDULER_CLASS
from kvsim.vllm.config import PluginConfig

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOG = "synthetic:sessions=30,requests=8,requests_spread=0.3,rewrite=0,away=0,subagent=0"
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100", "tensor_parallel_size": 1}
LIGHT = {"agents": 3, "duration": 200, "jobs": 1, "compile": False}


def config_in(line):
    """Return the settings that the plug-in would read from a line."""
    command = Command.of(line)
    assert command.value("--scheduler-cls") == SCHEDULER_CLASS
    return PluginConfig.parse(json.loads(command.value("--additional-config")))


def test_a_line_carries_the_simulated_rules_and_says_that_it_needs_the_plugin():
    rules = {"policy": "adaptive", "host_policy": "lru", "admission": "session-cap:sessions=3"}
    scenario = scenario_of(**LLAMA, host_memory="200GiB", **rules)
    lines = launch_lines(scenario.service)
    assert config_in(lines[-1]) == PluginConfig(**rules, attention_length=scenario.engine.attention_length)
    assert f"# {plugin.CAUTION}" in lines


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"engine": "sglang"}, "SGLang"),
        ({"router": "dynamo", "replicas": 2}, "Dynamo"),
        ({"prefill_replicas": 1}, "prefill workers"),
        ({"shared_pool": "1TiB"}, "pool"),
        ({"model": "gpt-oss-20b"}, "windows"),
        ({"model": "deepseek-r1", "gpu": "b200", "tensor_parallel_size": 8, "speculative_tokens": 1}, "speculative"),
    ],
)
def test_where_the_plugin_would_refuse_a_line_gives_the_reason_instead(settings, reason):
    service = service_of(**LLAMA | settings, policy="adaptive")
    assert not any(command.value("--scheduler-cls") for command in commands_of(service))
    *_, unset, obstacle = launch_lines(service)
    assert unset.endswith("not set by these lines: --policy adaptive") and reason in obstacle
    assert changed_flags(service_of(**LLAMA | settings), service) == {}


def test_a_labelled_file_is_named_by_its_path_and_a_function_by_nothing(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text("def priority(leaf):\n    return leaf.depth\n")
    policies = find_policies({"lru": str(path), "short": "ttl:seconds=5", "inline": lambda leaf: 0})
    assert [policy.spec for policy in policies][::2] == [str(path), None]
    assert policies[1].spec.endswith("ttl.py:seconds=5")


def test_evaluate_ends_with_the_line_for_a_winner_only(cli, tmp_path):
    winner = tmp_path / "it's mine.py"
    winner.write_text("def priority(leaf):\n    return leaf.recency\n")
    loser = tmp_path / "newest.py"
    loser.write_text("def priority(leaf):\n    return -leaf.recency\n")
    flags = (LOG, "--capacity", 3000, "--stagger", 30, "--no-rivals", "--no-plot", "--jobs", 1)

    last_line = cli.output("evaluate", winner, *flags, "--baseline", loser).splitlines()[-1]
    assert config_in(last_line).policy == str(winner)
    assert cli.json("evaluate", loser, *flags, "--baseline", winner)["deploy"] == []


def test_a_winning_router_gets_its_own_line_and_needs_no_plugin():
    engine = {"timing": TIMING, "capacity": 3000, "replicas": 3, "agents": 6, "duration": 600, "jobs": 1}
    (winner,) = kvsim.evaluate("sticky", LOG.replace("=30", "=90"), **engine, measure="hit-rate").deploy
    assert "--policy sticky_least_loaded" in " ".join(winner["lines"]) and not winner["needs_plugin"]


def test_plan_offers_the_rules_beside_plans_that_do_without():
    findings = kvsim.plan(LOG, **LLAMA, **LIGHT, ttft=20).to_dict()
    assert not any(SCHEDULER_CLASS in line for plan in findings["plans"] for line in plan["launch"])
    assert config_in(f"vllm {findings['kvsim_only'][0]['plugin_flags']}").policy == "adaptive"


@pytest.mark.parametrize(("policy", "may_speculate"), [("lru", True), ("lfu", False)])
def test_a_search_adds_nothing_that_the_plugin_refuses(policy, may_speculate):
    setup = Setup(model="deepseek-r1", gpu="b200", tensor_parallel_size=8, agents=3, policy=policy)
    space = DesignSpace(Runner(Workload(kvsim.load(LOG)), Simulator(WorkOptions(jobs=1)), TargetOptions(ttft=20)))
    first_guess = space.first_guess(Layout(setup=setup, fewest_workers=1, most_workers=1))
    assert bool(space.setup(first_guess).speculative_tokens) == may_speculate


def test_diagnose_marks_the_levers_that_need_the_plugin():
    levers = kvsim.diagnose(LOG, **LLAMA, **LIGHT).findings["serving"]["levers"]
    (policy,) = (lever for lever in levers if lever["lever"] == "better_policy")
    assert policy["needs_plugin"] and policy["note"] == plugin.CAUTION
    assert config_in(f"vllm {policy['engine_flags']['vLLM']}").policy == "adaptive"
    assert not any(lever["needs_plugin"] for lever in levers if lever["lever"] in ("fp8_kv", "host_memory"))
