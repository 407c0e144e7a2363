"""Lines for every kind of layout, tier and lever pass the real programs' parsers and start-up checks.

None of the programs is started. `mooncake_master` and llm-d are not installed here, so nothing checks their lines.
"""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import vllm_arguments
from helpers import sample
from launching import commands_of, service_of
from printed_service import environment_for
from real_server import MODEL
from virtual_clock import Engine
from workloads import conversations

from kvsim.launch.checkpoints import Checkpoint, families
from kvsim.launch.service import DRAFT_MODEL, Api

RANKS = {"data_parallel_size": 2, "enable_expert_parallel": True}
# Each of these is tried with both engines, on a mixture of experts with ordinary attention.
SETUPS = {
    "plain": {},
    "tensor parallel": {"tensor_parallel_size": 4},
    "ranks": {**RANKS, "router": "sticky"},
    "a rank on two machines": {"gpu": "gb200", "tensor_parallel_size": 8, "enable_expert_parallel": True},
    "ranks on two machines": {**RANKS, "data_parallel_size": 16},
    "replicas": {"replicas": 2, "router": "sglang"},
    "random router": {"replicas": 2, "router": "random"},
    "prefill workers": {"prefill_replicas": 2, "replicas": 2, "router": "sticky"},
    "host": {"host_memory": "500GiB"},
    "write-back": {"host_memory": "500GiB", "write_policy": "write-back"},
    "plug-in": {"policy": "adaptive", "host_policy": "lfu", "admission": "session-gate", "host_memory": "500GiB"},
    "pool": {"shared_pool": "2TiB", "replicas": 2},
    "all tiers": {"host_memory": "500GiB", "shared_pool": "2TiB", "prefill_replicas": 1},
    "limits": {"max_num_seqs": 48, "max_num_batched_tokens": 4096, "max_model_len": 32768, "capacity": 2000},
    "small steps": {"max_num_batched_tokens": 512},
    "a cache smaller than the context": {"capacity": 100},
    "a context longer than the model's": {"max_model_len": 300_032},
    "fp16": {"kv_dtype": "fp16"},
    "fp8": {"kv_dtype": "fp8", "gpu_memory_utilization": 0.85},
    "api servers": {"api_server_count": 4},
    "longest prefix": {"admission": "longest-prefix"},
    "dynamo": {"replicas": 2, "router": "dynamo", "host_memory": "500GiB", "api": Api.MESSAGES},
    "dynamo with prefill workers": {"prefill_replicas": 1, "router": "dynamo", "shared_pool": "2TiB"},
    "dynamo with ranks": {**RANKS, "data_parallel_size": 16, "router": "dynamo"},
}
# What depends on the kind of model, with the name of a model in the samples.
MODEL_SETUPS = {
    "dense ranks": ("qwen3-0.6b", {"data_parallel_size": 2}),
    "fp8 weights": ("qwen3-0.6b", {"weight_dtype": "fp8"}),
    "fp4 cache": ("qwen3-0.6b", {"kv_dtype": "fp4", "gpu": "b200"}),
    "latent in bf16": ("deepseek-r1", {"kv_dtype": "bf16", "gpu": "b200"}),
    "latent with speculation": ("deepseek-r1", {**RANKS, "speculative_tokens": 3, "tensor_parallel_size": 4}),
    "draft model": ("minimax-m2.5", {"speculative_tokens": 2}),
    "sparse": ("deepseek-v3.2", {"kv_dtype": "fp8", "host_memory": "2TiB"}),
    "compressed": ("deepseek-v4-flash", {**RANKS, "tensor_parallel_size": 2}),
    "redundant experts": ("deepseek-r1", {**RANKS, "data_parallel_size": 48, "max_num_batched_tokens": 48 * 128}),
    "windows": ("gpt-oss-120b", {"prefix_cache_retention_interval": 1024, "host_memory": "500GiB"}),
    "windows under dynamo": ("gpt-oss-120b", {"prefill_replicas": 1, "router": "dynamo"}),
    "recurrent": ("qwen3.5-35b-a3b", {"speculative_tokens": 3}),
    "recurrent with split memory": ("qwen3.5-35b-a3b", {"speculative_tokens": 3, "host_memory": "500GiB"}),
}
# vLLM inspects each new architecture in a process that takes ten seconds. So it builds configurations only for this
# model, which has the small model's architecture, and heads and experts that any layout can divide.
DIVISIBLE = {"num_attention_heads": 32, "num_key_value_heads": 8, "hidden_size": 4096, "intermediate_size": 2048}
DIVISIBLE |= {"num_local_experts": 32, "num_experts_per_tok": 2, "max_position_embeddings": 131072}


@pytest.fixture(scope="module")
def divisible_model(tmp_path_factory):
    folder = shutil.copytree(MODEL, tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | DIVISIBLE))
    return str(folder)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A function that returns the folder of a sample model, without its config's references to code that is absent."""
    models = tmp_path_factory.mktemp("models")

    def copy(name):
        config = json.loads((sample("models") / name / "config.json").read_text())
        config.pop("auto_map", None)
        (models / name).mkdir(exist_ok=True)
        (models / name / "config.json").write_text(json.dumps(config))
        return str(models / name)

    return copy


def services(engine, ordinary_model, checkpoint):
    """Return a service for each set-up, by its name."""
    setups = {name: {"model": ordinary_model, **settings} for name, settings in SETUPS.items()}
    setups |= {name: {"model": checkpoint(model), **settings} for name, (model, settings) in MODEL_SETUPS.items()}
    return {name: service_of(**{"engine": engine, "gpu": "h200", **settings}) for name, settings in setups.items()}


def jobs(services_by_name, program):
    """Return what the checking programs need to know of each of the services' commands for one program."""
    listed = []
    for name, service in services_by_name.items():
        for command in commands_of(service):
            if command.program == program:
                words = [word.replace(DRAFT_MODEL, service.checkpoint.name) for word in command.words]
                gpu = {"architecture": service.architecture, "memory_gib": service.gpu.memory_gib}
                job = {"name": name, "words": words, "environment": command.environment, "gpu": gpu}
                listed.append(job | {"has_config": name in SETUPS})
    assert listed
    return listed


def outcomes_from(script, program, listed, folder):
    """Run a checking program in the environment of the real program, and return its outcome for each job."""
    path = folder / "commands.json"
    path.write_text(json.dumps(listed))
    command = [sys.executable, Path(__file__).with_name(script), path]
    result = subprocess.run(command, env=environment_for(program), capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr[-4000:]
    return json.loads(path.read_text())


def accepted(listed, outcomes):
    """Return each job with its settings. Fail if any was refused."""
    pairs = list(zip(listed, outcomes, strict=True))
    refusals = [f"{job['name']}: {outcome['refusal']}" for job, outcome in pairs if "refusal" in outcome]
    assert not refusals, "\n".join(refusals)
    return [(job, outcome["settings"]) for job, outcome in pairs]


def assert_vllm_is_as_simulated(services_by_name, jobs_and_settings):
    for job, settings in jobs_and_settings:
        if job["has_config"] and "dynamo.frontend" not in job["words"]:
            service = services_by_name[job["name"]]
            group = service.groups[0]
            assert settings == {
                "gpus": group.gpus,
                "ranks": group.ranks,
                "block_size": service.block_size,
                "token_budget": group.max_num_batched_tokens,
                "sequences": group.max_num_seqs,
                "caches_prefixes": True,
            }, job["name"]


def with_every_family(**settings):
    """Return a service for each family of models, which differ in the names of their parsers."""
    service = service_of(model="llama-3.1-8b", gpu="h200", **settings)
    return {
        min(family.checkpoints or family.model_types): replace(
            service, checkpoint=Checkpoint(name=MODEL, family=family)
        )
        for family in families()
    }


def test_vllm_takes_its_lines(divisible_model, checkpoint):
    by_name = services("vllm", divisible_model, checkpoint) | with_every_family()
    listed = jobs(by_name, "vllm")
    assert_vllm_is_as_simulated(by_name, accepted(listed, map(vllm_arguments.outcome_of, listed)))

    mistyped = listed[0] | {"words": [*listed[0]["words"], "--tool-call-parser", "nonesuch"]}
    assert "refusal" in vllm_arguments.outcome_of(mistyped)


def test_the_plugin_starts_with_the_flags_of_a_line():
    settings = {"model": "llama-3.1-8b", "gpu": "h100", "policy": "lfu", "admission": "session-cap:sessions=3"}
    (command,) = commands_of(service_of(**settings))
    additional_config = json.loads(command.value("--additional-config"))
    engine = Engine(100, scheduler_cls=command.value("--scheduler-cls"), additional_config=additional_config)
    outcomes = engine.play(conversations(sessions=3, turns=4, longest_answer=1, mean_gap_seconds=1))
    assert type(engine.scheduler).__module__.startswith("kvsim.")
    assert all(outcome.finish_us for outcome in outcomes)


def test_dynamo_takes_its_lines_for_vllm(divisible_model, checkpoint, tmp_path):
    by_name = services("vllm", divisible_model, checkpoint) | with_every_family(replicas=2, router="dynamo")
    listed = jobs(by_name, "dynamo.vllm") + jobs(by_name, "dynamo.frontend")
    outcomes = outcomes_from("vllm_arguments.py", "dynamo", listed, tmp_path)
    assert_vllm_is_as_simulated(by_name, accepted(listed, outcomes))


@pytest.mark.parametrize("program", ["sglang.launch_server", "dynamo.sglang"])
def test_sglang_takes_its_lines(program, checkpoint, tmp_path):
    by_name = services("sglang", checkpoint("qwen3-30b-a3b-fp8"), checkpoint)
    listed = jobs(by_name, program)
    mistyped = listed[0] | {"words": [*listed[0]["words"], "--kv-cache-dtype", "nonesuch"]}
    *outcomes, outcome_of_mistyped = outcomes_from("sglang_arguments.py", program, [*listed, mistyped], tmp_path)
    assert "refusal" in outcome_of_mistyped
    for job, settings in accepted(listed, outcomes):
        group = by_name[job["name"]].groups[0]
        assert settings["tp_size"] * settings["dp_size"] == group.gpus, job["name"]
        assert settings["chunked_prefill_size"] == group.max_num_batched_tokens // group.ranks, job["name"]
        # With no limit, SGLang works one out later from the size of its cache.
        limit = group.max_num_seqs * (group.ranks if group.ranks_share_experts else 1)
        assert settings["max_running_requests"] in (None, limit), job["name"]


@pytest.mark.parametrize("program", ["vllm-router", "sglang_router.launch_router"])
def test_a_router_takes_its_lines(program, checkpoint, monkeypatch):
    monkeypatch.syspath_prepend(Path(sys.prefix, "programs"))
    if program == "vllm-router":
        from vllm_router.launch_router import parse_router_args
    else:
        from sglang_router.launch_router import parse_router_args

    num_checked = 0
    for engine in ("vllm", "sglang"):
        for service in services(engine, checkpoint("qwen3-30b-a3b-fp8"), checkpoint).values():
            router = commands_of(service)[-1]
            if router.program == program:
                parsed = parse_router_args(router.arguments)
                parsed._validate_router_args()
                urls = [*parsed.worker_urls, *parsed.prefill_urls, *parsed.decode_urls]
                assert len(urls) == sum(group.count for group in service.groups)
                num_checked += 1
    assert num_checked > 3
