"""Launch lines are complete, say what was simulated, and are refused where the engine would refuse them.

tests/vllm gives the same lines to the real programs.
"""

import json
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import pytest
from helpers import ROOT, TIMING, trace_of
from launching import commands_of, scenario_of, service_of

import kvsim
from kvsim.analysis.levers import LEVERS
from kvsim.launch.checkpoints import UNKNOWN_CHECKPOINT, UNKNOWN_PARSER, find_checkpoint
from kvsim.launch.lines import changed_flags, launch_lines
from kvsim.launch.routers import cache_aware_routers, find_real_router
from kvsim.launch.service import GIB, Api
from kvsim.launch.shell import comment, quote
from kvsim.models.config import find_model, presets
from kvsim.report.plan import simulate_command
from kvsim.serving.as_service import client_apis
from kvsim.trace.trace import Provider

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LOG = "synthetic:sessions=30,requests=8,requests_spread=0.3,rewrite=0,away=0,subagent=0"
LIGHT = {"agents": 3, "duration": 200, "ttft": 20, "tpot": 1, "jobs": 1}
LLAMA = {"model": "llama-3.1-8b", "gpu": "h100"}
EXPERTS = {"model": "qwen3-coder-30b-a3b", "gpu": "h200", "tensor_parallel_size": 2}
RANKS = {**EXPERTS, "data_parallel_size": 2, "enable_expert_parallel": True}


@pytest.mark.parametrize("name", presets())
def test_every_preset_has_a_checkpoint_and_parsers(name):
    checkpoint = find_checkpoint(find_model(name), None, None)
    assert checkpoint.name != UNKNOWN_CHECKPOINT
    assert UNKNOWN_PARSER not in (checkpoint.family.vllm_tool_parser, checkpoint.family.dynamo_tool_parser)


def test_a_line_names_the_checkpoint_that_was_simulated():
    (glm,) = commands_of(service_of(model="glm-5", gpu="b200"))
    assert glm.words[:3] == ["vllm", "serve", "zai-org/GLM-5-FP8"]
    assert (glm.value("--tool-call-parser"), glm.value("--reasoning-parser")) == ("glm47", "glm45")
    assert "--enable-auto-tool-choice" in glm.words

    (rounded,) = commands_of(service_of(**LLAMA, weight_dtype="fp8"))
    assert rounded.value("--quantization") == "fp8"
    assert "# MODEL is a checkpoint of this model with int4 weights" in launch_lines(
        service_of(**LLAMA, weight_dtype="int4")
    )


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model": "deepseek-v4-flash", "gpu": "a100"}, "Hopper"),
        ({"model": "deepseek-v4-flash", "gpu": "a100", "engine": "sglang"}, "Hopper"),
        ({"model": "deepseek-v3.2", "gpu": "l40s", "tensor_parallel_size": 32, "max_model_len": 8192}, "Hopper"),
        ({"model": "gpt-oss-120b", "gpu": "a100", "kv_dtype": "fp8"}, "Triton"),
        ({"model": "deepseek-r1", "gpu": "b200", "kv_dtype": "fp4"}, "latent attention"),
        ({**LLAMA, "kv_dtype": "fp4", "engine": "sglang"}, "Blackwell"),
        ({**LLAMA, "kv_dtype": "int8", "engine": "sglang"}, "int8"),
        ({**LLAMA, "max_num_batched_tokens": 512, "max_num_seqs": 600}, "cannot run 600 sequences"),
        ({**LLAMA, "max_num_batched_tokens": 1000, "engine": "sglang"}, "pages have 64 tokens"),
        ({"model": "gpt-oss-20b", "gpu": "h200", "kv_dtype": "fp4"}, "heads of size 64"),
        ({"model": "deepseek-v3.2", "gpu": "rtx-pro-6000", "kv_dtype": "bf16"}, "only an fp8 cache"),
        ({"model": "deepseek-v4-flash", "gpu": "h200", "prefix_cache_retention_interval": 64}, "256 tokens"),
        ({"model": "qwen3.5-27b", "gpu": "h200", "max_num_seqs": 4096}, "a cache block for each"),
        ({"model": "qwen3.5-27b", "gpu": "h200", "prefix_cache_retention_interval": 832}, "retention interval"),
    ],
)
@pytest.mark.parametrize("command", [kvsim.simulate, kvsim.fit, kvsim.diagnose, kvsim.plan])
def test_what_an_engine_would_not_start_is_refused(command, settings, reason):
    pins = {"tensor_parallel_size": 1, "data_parallel_size": 1} if settings["model"] == "qwen3.5-27b" else {}
    with pytest.raises(kvsim.KvsimError, match=f"will not start .*{reason}"):
        command(LOG, **LIGHT, **pins, **settings)


def test_a_recurrent_model_gets_a_limit_on_sequences_that_starts():
    service = service_of(model="qwen3.5-27b", weight_dtype="fp8", gpu="h100", tensor_parallel_size=1)
    (command,) = commands_of(service)
    assert (
        int(command.value("--max-num-seqs")) == service.groups[0].max_num_seqs < service.groups[0].cache_blocks < 1024
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"max_num_batched_tokens": 512}, "--max-num-seqs 512"),
        ({"capacity": 100}, "--max-model-len 6400"),
        ({"max_model_len": 200_000}, "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm"),
        ({"max_model_len": 200_000, "engine": "sglang"}, "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 python"),
        ({"kv_dtype": "fp16"}, "--kv-cache-dtype bfloat16"),
        ({"model": "llama-2-70b", "kv_dtype": "bf16"}, "--kv-cache-dtype float16"),
        ({"weight_dtype": "fp16"}, "serve meta-llama/Llama-3.1-8B-Instruct"),
        ({"model": "gemma-4-31b", "gpu": "a100"}, """--limit-mm-per-prompt '{"video":0}'"""),
        ({"model": "deepseek-v3.2", "gpu": "rtx-pro-6000"}, "--kv-cache-dtype fp8"),
        ({"model": "nvidia/DeepSeek-R1-FP4", "gpu": "b200"}, "--reasoning-parser deepseek_r1"),
        ({"model": "deepseek-v3.2-exp", "gpu": "h200"}, "serve deepseek-ai/DeepSeek-V3.2-Exp"),
        ({"model": "deepseek-v4-flash", "engine": "sglang", "kv_dtype": "bf16"}, "--kv-cache-dtype bfloat16"),
        ({"engine": "sglang", "data_parallel_size": 3}, "--chunked-prefill-size 2688"),
        ({**EXPERTS, "engine": "sglang", "data_parallel_size": 3}, "--chunked-prefill-size 8064"),
        ({**RANKS, "engine": "sglang", "data_parallel_size": 12}, "--ep-num-redundant-experts 16"),
    ],
)
def test_a_line_has_what_its_engine_needs_to_start(settings, words):
    assert words in "\n".join(launch_lines(service_of(**LLAMA | settings)))


def test_ranks_and_tiers_are_counted_as_each_engine_counts_them():
    settings = {**RANKS, "prefill_replicas": 1, "host_memory": "1024GiB", "shared_pool": "2048GiB", "max_num_seqs": 40}
    _, pool_file, prefill, decode, router = commands_of(service_of(**settings, router="sglang"))
    transfer, host, pool = json.loads(prefill.value("--kv-transfer-config"))["kv_connector_extra_config"]["connectors"]
    assert (transfer["kv_connector"], pool["kv_connector"]) == ("NixlConnector", "MooncakeStoreConnector")
    assert host["kv_connector_extra_config"]["cpu_bytes_to_use"] == pytest.approx(512 * GIB, rel=1e-4)
    assert json.loads(pool_file.words[1])["global_segment_size"] == pytest.approx(512 * GIB, rel=1e-4)
    assert prefill.environment["MOONCAKE_CONFIG_PATH"] == pool_file.words[-1]
    assert json.loads(decode.value("--kv-transfer-config"))["kv_connector"] == "NixlConnector"
    assert router.value("--intra-node-data-parallel-size") == "2"

    _, prefill, decode, _ = commands_of(service_of(**settings, engine="sglang"))
    assert "--tp-size 4 --attn-dp-size 2 --ep-size 4" in " ".join(decode.words)
    assert decode.value("--max-running-requests") == "80"
    assert int(prefill.environment["MOONCAKE_GLOBAL_SEGMENT_SIZE"]) == pytest.approx(1024 * GIB, rel=1e-4)
    assert prefill.value("--hicache-ratio") and not decode.value("--hicache-ratio")


def test_write_back_is_a_flag_and_a_lever_of_sglang_alone():
    settings = {"model": "llama-3.1-70b", "gpu": "h200", "host_memory": "500GiB"}
    sglang, vllm = (service_of(**settings, engine=engine, write_policy="write-back") for engine in ("sglang", "vllm"))
    assert commands_of(sglang)[0].value("--hicache-write-policy") == "write_back"
    assert launch_lines(vllm)[-1].endswith("not set by these lines: --write-policy write-back")

    lever = LEVERS["write_back"]
    assert [change.value for change in lever.changes(scenario_of(**settings, engine="sglang"))] == ["on"]
    assert lever.changes(scenario_of(**settings, engine="vllm")) == []
    assert lever.changes(scenario_of(**settings | {"host_memory": 0}, engine="sglang")) == []


def test_a_replica_on_two_machines_has_two_lines_and_half_the_latent_host_cache():
    settings = {"model": "deepseek-r1", "tensor_parallel_size": 8, "host_memory": "1TiB"}
    on_one, on_two = (scenario_of(**settings, gpu=gpu) for gpu in ("b200", "gb200"))
    assert on_one.engine.tiers[0].blocks // 2 == on_two.engine.tiers[0].blocks
    first, second = commands_of(on_two.service)
    assert (first.value("--node-rank"), second.value("--node-rank")) == ("0", "1")
    assert "--headless" in second.words


def test_sglang_has_one_pool_for_a_hybrid_model_or_is_simulated_with_less():
    settings = {"model": "qwen3.5-35b-a3b", "gpu": "h200", "engine": "sglang", "speculative_tokens": 3}
    unified = scenario_of(**settings)
    split = scenario_of(**settings, host_memory="500GiB")
    assert "--enable-unified-memory" in commands_of(unified.service)[0].words
    assert "--enable-unified-memory" not in commands_of(split.service)[0].words
    assert split.engine.capacity == pytest.approx(unified.engine.capacity / 1.9, abs=1)


@pytest.mark.parametrize(
    ("settings", "routers"),
    [
        ({"api": Api.CHAT}, {"sglang": "vllm-router", "sticky": "vllm-router", "dynamo": "Dynamo"}),
        ({"api": Api.MESSAGES, "api_server_count": 4}, {"sticky": "vllm-router"}),
        ({"api": Api.MESSAGES}, {"sticky": "vllm-router", "dynamo": "Dynamo"}),
        ({"engine": "sglang"}, {"sglang": "sglang-router", "sticky": "sglang-router", "dynamo": "Dynamo"}),
        ({"engine": "sglang", "api": Api.RESPONSES}, {"sticky": "vllm-router", "dynamo": "Dynamo"}),
        ({"engine": "sglang", "prefill_replicas": 1}, {"sticky": "sglang-router", "dynamo": "Dynamo"}),
        ({"engine": "sglang", "prefill_replicas": 1, "api": Api.MESSAGES}, {"dynamo": "Dynamo"}),
        ({"engine": "sglang", **RANKS}, {"sticky": "vllm-router"}),
        ({"engine": "sglang", **RANKS, "prefill_replicas": 1}, {}),
    ],
)
def test_only_routers_that_work_for_the_clients_are_offered(settings, routers):
    service = service_of(**EXPERTS | settings, replicas=2)
    names = cache_aware_routers(service, with_a_command=True)
    assert {name: find_real_router(replace(service, router=name)).NAME for name in names} == routers


def test_a_logs_client_is_known_by_its_provider():
    assert client_apis(trace_of([(0, 1, "a")], provider=[Provider.ANTHROPIC])) == {Api.MESSAGES}
    assert client_apis(trace_of([(0, 1, "a")])) == {Api.CHAT}


def test_lines_say_what_clients_send_and_which_release_they_are_for():
    sticky = "\n".join(launch_lines(service_of(Api.MESSAGES, **LLAMA, replicas=2, router="sticky")))
    assert "X-Session-ID" in sticky and "ANTHROPIC_CUSTOM_HEADERS" in sticky and "vLLM 0.36.0" in sticky
    assert "vLLM 0.31.0" in "\n".join(launch_lines(service_of(**LLAMA, replicas=2, router="dynamo")))
    unroutable = launch_lines(service_of(Api.MESSAGES, **LLAMA, replicas=2, router="sglang"))
    assert unroutable[-2].startswith("# No router that kvsim knows routes /v1/messages")


def test_a_diagnosis_says_which_releases_its_flags_are_for(cli):
    result = cli(
        "diagnose", LOG, "--model", "llama-3.1-8b", "--gpu", "h100", "--agents", 3, "--duration", 200, "--jobs", 1
    )
    assert "Flags are for vLLM 0.36.0 and SGLang 1.0.1." in " ".join(result.stdout.split())


def test_a_levers_flags_are_the_difference_between_two_lines():
    before = service_of(**LLAMA)
    assert changed_flags(before, before) == {}
    assert changed_flags(before, service_of(**LLAMA, kv_dtype="fp8")) == {
        "vLLM": "--kv-cache-dtype fp8",
        "SGLang": "--kv-cache-dtype fp8_e4m3",
    }
    routed = changed_flags(before, service_of(**LLAMA, replicas=2, router="sglang"))
    assert routed["vLLM"] == "--enable-scale-out"
    assert "--policy cache_aware" in routed["vllm-router"]


@pytest.mark.parametrize(
    ("today", "change", "default", "for_vllm"),
    [
        ({}, {"kv_dtype": "fp8"}, "max_num_seqs", "--kv-cache-dtype fp8"),
        ({"gpu": "l40s"}, {"tensor_parallel_size": 2}, "memory_share", "--tensor-parallel-size 2"),
        ({}, {"max_num_seqs": 64}, "max_num_seqs", "--max-num-seqs 64"),
    ],
)
def test_one_engines_defaults_stay_out_of_the_others_flags(today, change, default, for_vllm):
    settings = LLAMA | {"engine": "sglang", "tensor_parallel_size": 1, "max_model_len": 100_000} | today
    before = service_of(**settings)
    after = service_of(**settings | change)
    assert getattr(before.groups[0], default) != getattr(after.groups[0], default)
    assert changed_flags(before, after)["vLLM"] == for_vllm


@pytest.mark.parametrize("name", ["a b", "$(touch x)", "it's", "a\ntouch x", "a\rb\x1b[2J", "é ", "a\\"])
def test_a_name_stays_one_word_in_a_shell(name, tmp_path):
    script = f"{comment(name)}\nprintf %s {quote(name)}"
    assert len(script.splitlines()) == 2
    assert subprocess.run(["bash", "-c", script], capture_output=True, cwd=tmp_path).stdout.decode() == name
    assert not list(tmp_path.iterdir())


def test_a_users_names_stay_on_their_lines_in_json(cli, tmp_path):
    folder = tmp_path / "my\nmodel"
    folder.mkdir()
    shape = {"hidden_size": 1024, "num_attention_heads": 8, "num_hidden_layers": 4, "intermediate_size": 2048}
    config = {"model_type": "llama", "vocab_size": 1000, "max_position_embeddings": 200_000, **shape}
    (folder / "config.json").write_text(json.dumps(config))
    router = shutil.copy(ROOT / "policies" / "routers" / "least_loaded.py", tmp_path / "my\nrouter.py")
    flags = ("--model", folder, "--router", router, "--gpu", "h100", "--replicas", 2, "--tensor-parallel-size", 1)
    (plan, *_) = cli.json("plan", LOG, *flags, "--agents", 3, "--duration", 200, "--ttft", 20, "--jobs", 1)["plans"]
    assert any("my\\x0amodel" in line for line in plan["launch"])
    assert all(line.isprintable() for line in plan["launch"])
    # The line that repeats the simulation must name the same folder.
    command = simulate_command(SimpleNamespace(flags=plan["flags"])).replace("kvsim", "printf '%s\\0'", 1)
    assert str(folder) in subprocess.run(["bash", "-c", command], capture_output=True, text=True).stdout.split("\0")


def test_step_times_alone_describe_a_server_that_is_not_refused():
    settings = {"model": "qwen3.5-27b", "prefix_cache_retention_interval": 832}
    assert scenario_of(**settings, timing=TIMING, capacity=500).engine.capacity == 500


@pytest.mark.parametrize(("engine", "placeholder"), [("vllm", "GIB"), ("sglang", "RATIO")])
def test_an_unlimited_host_leaves_its_size_to_the_reader(engine, placeholder):
    (command,) = commands_of(service_of(**LLAMA, engine=engine, host_memory="inf"))
    assert placeholder in command.words
