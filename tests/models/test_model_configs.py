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


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"kv_groups_of_layers": [2, 2]}, "kv_groups_of_layers"),
        ({"n_recurrent_loops": 2}, "n_recurrent_loops"),
        ({"layer_types": ["full_attention", "retention"] * 4}, "'retention'"),
        ({"block_configs": [{"width": 3}] * 8}, "block_configs"),
        ({"layer_types": ["full_attention", "block_sparse_attention"]}, "'block_sparse_attention'"),
        (INDEX, "no kv_lora_rank"),
        ({"sparse_attention_config": {"topk": 16}}, "sparse_attention_config"),
        ({"mamba_d_state": 128}, "mamba_d_state"),
        ({"attention_pool_stride": 4}, "attention_pool_stride"),
        ({"kv_compression_ratio": 8}, "kv_compression_ratio"),
        ({"kv_cache_dtype": "int4"}, "kv_cache_dtype"),
        ({"num_sink_tokens": 128}, "num_sink_tokens"),
        ({"local_window_schedule": [128, 256]}, "local_window_schedule"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ({"text_config": {"q_group_merge": 2}}, "q_group_merge"),
        (LATENT | INDEX | {"index_vpool": 4}, "index_vpool"),
        (LATENT | INDEX | {"indexer_types": ["full", "borrowed"]}, "'borrowed'"),
        ({"linear_attn_config": {"full_attn_layers": [4, 8], "num_memories": 4}}, "num_memories"),
    ],
)
def test_what_is_not_known_about_attention_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(KvsimError, match=rf"config\.json.*{named}.*--kv-bytes-per-token"):
        model_of(tmp_path, changes)
    stated = model_of(tmp_path, changes, kv_bytes_per_token=5000)
    assert stated.bytes_per_token == 5000
    with pytest.raises(KvsimError, match=named):
        deploy(stated, find_gpu("h100"))


def test_fields_that_change_no_size_are_accepted(tmp_path):
    harmless = {
        "attention_dropout": 0.1,
        "attention_bias": True,
        "use_cache": True,
        "use_qk_norm": True,
        "query_pre_attn_scalar": 144,
        "rope_local_base_freq": 10_000,
        "image_token_index": 7,
        "use_sliding_window": False,
        "sliding_window": 4096,
        "max_window_layers": 4,
        "a_new_attention_field_that_is_off": False,
    }
    assert model_of(tmp_path, harmless).shape == model_of(tmp_path, {}).shape


SHARED_ENTRIES = {
    "model_type": "deepseek_v41_text",
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_groups": 8,
    "o_lora_rank": 256,
    "sliding_window": 128,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1],
    "kv_source_layer_ids": [1, 4],
    "index_source_layer_ids": [1, 4, 6],
} | INDEX


def test_only_source_layers_store_compressed_entries_and_index_keys(tmp_path):
    model = model_of(tmp_path, SHARED_ENTRIES, kv_dtype="bf16")
    # One source has an entry for two tokens and the other for one. Layer 6 scans the keys of layer 4.
    assert model.bytes_per_token == 1.5 * (1024 + 132)
    assert model.shape.layer_kinds == {"window": 8, "compressed": 7, "index": 3}
    assert {layers.top_k for layers in model.shape.attention if layers.kind == "compressed"} == {2048}
    with pytest.raises(KvsimError, match="index_source_layer_ids is missing"):
        model_of(tmp_path, SHARED_ENTRIES | {"index_source_layer_ids": None})


@pytest.mark.parametrize(
    "recurrence",
    [
        {"linear_attn_config": {"num_heads": 8, "head_dim": 64, "short_conv_kernel_size": 4}},
        {"linear_num_heads": 8, "linear_head_dim": 64, "linear_conv_kernel_dim": 4},
    ],
)
def test_several_tokens_share_a_pooled_index_key(tmp_path, recurrence):
    layers = {"layer_types": ["linear_attention"] * 3 + ["indexed_attention"], "qk_rope_head_dim": 0}
    model = model_of(tmp_path, LATENT | INDEX | layers | recurrence | {"index_kpool": 4, "index_kpool_compress": True})
    assert model.bytes_per_token == 2 * (512 * 2 + 132 / 4)
    assert [layers.state_bytes(1) for layers in model.shape.recurrent] == [6 * (131_072 + 6 * 1536)]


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
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_num_value_heads"),
        (LATENT | {"layer_types": ["deepseek_sparse_attention"]}, "index_topk"),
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
