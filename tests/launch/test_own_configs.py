"""Models that have no preset get the right parsers, flags and refusals from their configs."""

import json

import pytest
from launching import commands_of, scenario_of, service_of

import kvsim

BASE = {
    "num_hidden_layers": 4,
    "hidden_size": 1024,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "intermediate_size": 4096,
    "vocab_size": 512,
    "max_position_embeddings": 32768,
}
INDEX = {"index_topk": 2048, "index_n_heads": 8, "index_head_dim": 128}
DEEPSEEK_V41 = INDEX | {
    "model_type": "deepseek_v41",
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_groups": 8,
    "o_lora_rank": 256,
    "sliding_window": 128,
    "compress_ratios": [0, 2, 2, 2],
    "kv_source_layer_ids": [1],
    "index_source_layer_ids": [1],
    "num_nextn_predict_layers": 1,
}
GLM_53 = INDEX | {
    "model_type": "glm5_next",
    "layer_types": ["linear_attention"] * 3 + ["indexed_attention"],
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 0,
    "v_head_dim": 128,
    "linear_attn_config": {"num_heads": 8, "head_dim": 64, "short_conv_kernel_size": 4},
    "index_kpool": 4,
}
ONLY_WINDOWS = {"model_type": "mistral", "sliding_window": 4096}


def saved(folder, config, name="config.json"):
    (folder / name).write_text(json.dumps(BASE | config))
    return str(folder / name)


def command_of(**settings):
    (command,) = commands_of(service_of(**settings))
    return command


@pytest.mark.parametrize(
    ("config", "parser"), [(DEEPSEEK_V41, "deepseek_v41"), (GLM_53, "glm47"), (ONLY_WINDOWS, "mistral")]
)
def test_the_parser_follows_the_model_type(tmp_path, config, parser):
    command = command_of(model=saved(tmp_path, config), gpu="h200")
    assert command.value("--tool-call-parser") == parser
    assert ("--no-swa-bounded-replay" in command.words) == (config is DEEPSEEK_V41)


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
@pytest.mark.parametrize(
    ("config", "settings", "reason"),
    [
        (DEEPSEEK_V41, {"gpu": "a100"}, "Hopper"),
        (GLM_53, {"gpu": "l40s"}, "Hopper"),
        (DEEPSEEK_V41, {"gpu": "h200", "speculative_tokens": 2}, "DSpark"),
    ],
)
def test_what_would_not_start_is_refused(tmp_path, engine, config, settings, reason):
    with pytest.raises(kvsim.KvsimError, match=f"will not start .*{reason}"):
        scenario_of(model=saved(tmp_path, config), engine=engine, **settings)


def test_glm_53_has_an_fp8_cache_on_blackwell_and_split_memory_under_sglang(tmp_path):
    model = saved(tmp_path, GLM_53)
    assert command_of(model=model, gpu="b200").value("--kv-cache-dtype") == "fp8"
    scenario = scenario_of(model=model, gpu="h200", engine="sglang")
    (command,) = commands_of(scenario.service)
    assert "--enable-unified-memory" not in command.words
    assert scenario.hardware.usable_share == 1 / (1 + float(command.value("--mamba-full-memory-ratio")))


def test_only_vllm_drops_the_tokens_of_a_model_with_only_windows(tmp_path):
    model = saved(tmp_path, ONLY_WINDOWS)
    vllm, sglang = (scenario_of(model=model, gpu="h200", engine=engine) for engine in ("vllm", "sglang"))
    assert vllm.engine.hybrid and not sglang.engine.hybrid
    assert sglang.layout.slot_bytes == 64 * vllm.hardware.model.bytes_per_token
    assert sglang.engine.step_time.span == 4096
    assert "--enable-unified-memory" not in commands_of(sglang.service)[0].words


def test_a_config_under_another_name_does_not_make_its_folder_a_checkpoint(tmp_path):
    assert command_of(model=saved(tmp_path, ONLY_WINDOWS), gpu="h200").words[2] == str(tmp_path)
    assert command_of(model=saved(tmp_path, ONLY_WINDOWS, "mistral.json"), gpu="h200").words[2] == "MODEL"
