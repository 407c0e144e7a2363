import pytest
from small_model import DELTA, EXPERTS, INDEX, LATENT, model_of

import kvsim
from kvsim.errors import KvsimError
from kvsim.hardware.deployment import deploy, find_gpu

# Bytes of one KV head of one layer: a key and a value of 64 numbers, in bf16.
HEAD = 256


def block(group):
    return {"attention": {"n_heads_in_group": group, "no_op": group is None}, "ffn": {"ffn_mult": 6}}


@pytest.mark.parametrize(
    ("changes", "heads"),
    [
        ({}, 32),
        ({"num_key_value_heads": None, "block_configs": [block(8)] * 4 + [block(2)] + [block(None)] * 3}, 16),
        ({"num_key_value_heads_per_layer": [1, 1, 2, 2, 4, 4, 4, 4]}, 22),
        ({"num_key_value_heads": None, "num_kv_heads": [1, 1, 2, 2, 4, 4, 4, 4]}, 22),
        ({"per_layer_config": {"03": {"head_dim": 128}}}, 36),
        ({"sliding_window": 128, "swa_num_key_value_heads": 8, "hybrid_layer_pattern": [0, 1] * 4}, 48),
        ({"layer_types": ["sliding_attention", "full_attention"] * 4, "num_global_key_value_heads": 1}, 20),
        ({"num_hidden_layers": None, "layers_block_type": ["mamba", "moe", "attention", "attention"]}, 8),
        ({"hybrid_override_pattern": "M-M*M-M*"}, 8),
        ({"attn_type_list": [0, 0, 0, 1] * 2}, 8),
        ({"attn_layer_indices": [0, 5]}, 8),
        ({"attn_layer_period": 8, "attn_layer_offset": 4}, 4),
        ({"linear_attn_config": {"full_attn_layers": [4, 8]}}, 8),
        ({"num_kv_shared_layers": 3}, 20),
        ({"kv_source_layers": [0, 0, 2, 2, 2, 5, 6, 6]}, 16),
        ({"use_cla": True, "cla_share_factor": 2}, 16),
        ({"cross_attention_layers": [3]}, 28),
        ({"multi_query": True}, 8),
        ({"multi_query": True, "new_decoder_architecture": True}, 32),
        ({"num_key_value_heads": None, "attn_config": {"kv_n_heads": 2}}, 16),
    ],
)
def test_bytes_a_token(tmp_path, changes, heads):
    model = model_of(tmp_path, changes)
    assert model.written_bytes_per_token == heads * HEAD
    assert not [warning for warning in model.warnings if "understand" in warning]


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"kv_groups_of_layers": [2, 2]}, "kv_groups_of_layers"),
        ({"n_recurrent_loops": 2}, "n_recurrent_loops"),
        ({"layer_types": ["full_attention", "retention"] * 4}, "'retention'"),
        ({"block_configs": [{"width": 3}] * 8}, "block_configs"),
    ],
)
def test_what_is_not_understood_is_named(tmp_path, changes, named):
    assert [
        named in warning and "--kv-bytes-per-token" in warning for warning in model_of(tmp_path, changes).warnings
    ] == [True]
    assert not model_of(tmp_path, changes, kv_bytes_per_token=5000).warnings


@pytest.mark.parametrize(
    "changes",
    [
        {"num_attention_heads": "many"},
        {"num_hidden_layers": 10**8},
        {"layer_types": 5},
        {"num_key_value_heads": [4, 0]},
        {"layer_types": ["mamba"]},
        {"model_type": "mamba2"},
        {"per_layer_config": {"x": 1}},
        {"block_configs": [1]},
    ],
)
def test_a_config_that_cannot_be_read_has_a_way_out(tmp_path, changes):
    with pytest.raises(KvsimError, match=r"config\.json.*--kv-bytes-per-token"):
        model_of(tmp_path, changes)
    assert model_of(tmp_path, changes, kv_bytes_per_token=5000).bytes_per_token == 5000


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"intermediate_size": None}, "intermediate_size"),
        ({"vocab_size": None}, "vocab_size"),
        *((EXPERTS | {key: None}, key) for key in EXPERTS),
        *((LATENT | {key: None}, key) for key in ("kv_lora_rank", "qk_rope_head_dim", "v_head_dim")),
        *((LATENT | INDEX | {key: None}, key) for key in INDEX),
        *((DELTA | {"full_attention_interval": 4, key: None}, key) for key in DELTA),
        ({"layer_types": ["sliding_attention", "full_attention"]}, "sliding_window"),
        ({"layer_types": ["full_attention", "retention"]}, "layer_types has 'retention'"),
        ({"layer_types": ["full_attention", "block_sparse_attention"]}, "'block_sparse_attention'"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_num_value_heads"),
        (LATENT | {"layer_types": ["deepseek_sparse_attention"]}, "index_topk"),
        (INDEX, "no kv_lora_rank"),
        ({"sparse_attention_config": {"topk": 16}}, "sparse_attention_config"),
        ({"mamba_d_state": 128}, "mamba_d_state"),
        ({"model_type": "deepseek_v4", "head_dim": 512}, "compress_ratios"),
    ],
)
def test_a_gpu_needs_the_whole_shape_and_a_replay_does_not(tmp_path, changes, named):
    model = model_of(tmp_path, changes)
    assert model.layout(64).slot_bytes > 0 and model.attention_length > 0
    with pytest.raises(KvsimError, match=rf"config\.json: .*{named}"):
        deploy(model, find_gpu("h100"))


@pytest.mark.parametrize(
    ("changes", "state_bytes"),
    [
        (DELTA, 2 * 8 * 64 * 64 + 2 * 3 * 1024),
        (DELTA | {"mamba_ssm_dtype": "float32"}, 4 * 8 * 64 * 64 + 2 * 3 * 1024),
        ({"linear_attn_config": {"num_heads": 8, "head_dim": 64, "short_conv_kernel_size": 4}}, 131_072 + 6 * 1536),
        ({"mamba_d_state": 16, "mamba_expand": 2, "mamba_d_conv": 4}, 2 * 2048 * (16 + 3)),
        (
            {"mamba_n_heads": 32, "mamba_d_head": 64, "mamba_d_state": 128, "mamba_n_groups": 1, "mamba_d_conv": 4},
            2 * 2048 * 128 + 2 * 3 * (2048 + 256),
        ),
        ({"conv_L_cache": 3}, 2 * 2 * 1024),
    ],
)
def test_the_state_of_a_recurrent_layer(tmp_path, changes, state_bytes):
    model = model_of(tmp_path, changes | {"full_attention_interval": 4})
    assert [layers.state_bytes(1) for layers in model.shape.recurrent] == [6 * state_bytes]
    assert not model.unknowns and not model.warnings


def test_a_window_adds_to_a_tokens_fixed_cost(tmp_path):
    layer, pair = 1024 * 20 * 128 + 3 * 1024 * 4096, 16 * 128
    model = model_of(tmp_path, {"sliding_window": 128, "sliding_window_pattern": 2})
    assert model.attention_length == (8 * layer + 4 * 128 * pair) / (4 * pair)


def test_only_attention_layers_cost_attention(tmp_path):
    projections, network, pair = 1024 * 20 * 128, 3 * 1024 * 4096, 16 * 128
    assert model_of(tmp_path, {}).attention_length == (projections + network) / pair
    spared = model_of(tmp_path, {"block_configs": [block(4)] * 2 + [block(None)] * 6})
    assert spared.attention_length == (2 * projections + 8 * network) / (2 * pair)


def test_yarn_stretches_the_context(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    assert model_of(tmp_path, {"max_position_embeddings": 40960, "rope_scaling": scaling}).context_length == 131_072


@pytest.mark.parametrize("model", [None, "llama-3.1-8b"])
def test_stated_bytes_a_token(cli, agents, model):
    blocks = 2**30 // 4096 // agents.block_size
    frame = kvsim.run(agents, "lru", "1GiB", model=model, kv_bytes_per_token=4096)
    assert frame["capacity_blocks"].item() == blocks
    command = ["run", "--sessions", 2, "--policy", "lru", "--capacity", "1GiB", *["--model", model] * bool(model)]
    assert cli.json(*command, "--kv-bytes-per-token", 4096)["results"][0]["capacity_blocks"] == blocks
    for wrong in ("0", "-1", "nan", "inf"):
        assert "--kv-bytes-per-token must be" in cli.error(*command, "--kv-bytes-per-token", wrong)
