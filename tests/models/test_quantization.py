import json

import pytest
from small_model import EXPERTS, model_of

from kvsim.errors import KvsimError
from kvsim.hardware.deployment import deploy, find_gpu
from kvsim.models.config import find_model

# Weights of a layer, and of both tables of embeddings.
ATTENTION, MATRIX, EMBEDDINGS = 1024 * 20 * 128, 1024 * 4096, 2 * 512 * 1024
LAYER = ATTENTION + 3 * MATRIX
FP8 = {"quant_method": "fp8"}


def weight_bytes(model):
    return sum(each.bytes_on_one_gpu(1) for each in model.shape.weights)


def group(targets=("Linear",), **weights):
    return {"targets": targets, "weights": weights}


@pytest.mark.parametrize(
    ("quantization", "dtype", "bits"),
    [
        (FP8, "fp8", 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "fp4", 4.5),
        ({"quant_method": "mxfp4"}, "fp4", 4.25),
        ({"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp4"}}}, "fp4", 4.25),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, "int4", 4 + 20 / 128),
        ({"quant_method": "gptq", "bits": 3, "group_size": 64, "sym": True}, "int3", 3.25),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8", 8),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "bnb_4bit_quant_type": "fp4"}, "int8", 8),
        ({"config_groups": {"0": group(num_bits=4, type="int", group_size=32, symmetric=True)}}, "int4", 4.5),
        ({"config_groups": {"0": group(num_bits=4, type="int", group_size=32, symmetric=False)}}, "int4", 4.625),
        ({"config_groups": {"0": group(num_bits=4, type="float", group_size=16)}}, "fp4", 4.5),
        ({"config_groups": {"0": group(num_bits=4, type="float")}, "format": "mxfp4-pack-quantized"}, "fp4", 4.25),
        ({"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"}, "bf16", 16),
    ],
)
def test_bits_with_their_scales(tmp_path, quantization, dtype, bits):
    model = model_of(tmp_path, {"quantization_config": quantization})
    assert (model.shape.weight_dtype, weight_bytes(model)) == (dtype, 8 * LAYER * bits / 8 + 2 * EMBEDDINGS)


@pytest.mark.parametrize(
    ("names", "spared"),
    [
        (["lm_head", "gate", "model.layers.3.mlp.gate", "model.layers.80*", "mtp.layers.0*", "model.visual*"], 0),
        (["self_attn"], 8 * ATTENTION),
        (["model.layers.*.self_attn"], 8 * ATTENTION),
        (["model.layers.1", "model.layers.2.*"], 2 * LAYER),
        (["model.language_model.layers.0.self_attn*", "language_model.model.layers.1.self_attn*"], 2 * ATTENTION),
        (["model.layers.7.mlp.down_proj"], MATRIX),
        (["*.feed_forward.w2"], 8 * MATRIX),
        (["gate_up_proj"], 16 * MATRIX),
        ([r"re:model\.layers\.[0-2]\.mlp\.(gate|up)_proj$", "re:.*mlp.gate$"], 6 * MATRIX),
    ],
)
@pytest.mark.parametrize("key", ["ignore", "exclude_modules", "modules_to_not_convert"])
def test_what_is_left_out_keeps_two_bytes(tmp_path, key, names, spared):
    model = model_of(tmp_path, {"quantization_config": FP8 | {key: names}})
    assert weight_bytes(model) == 8 * LAYER + spared + 2 * EMBEDDINGS


def test_layer_1_is_not_layer_10(tmp_path):
    model = model_of(tmp_path, {"num_hidden_layers": 12, "quantization_config": FP8 | {"ignore": ["layers.1"]}})
    assert weight_bytes(model) == 13 * LAYER + 2 * EMBEDDINGS


@pytest.mark.parametrize(
    "changes",
    [
        {"expert_dtype": "fp4", "quantization_config": FP8},
        {"quantization_config": FP8 | {"expert_dtype": "fp4"}},
        {
            "quantization_config": {
                "config_groups": {
                    "0": group(num_bits=8, type="float"),
                    "1": group([r"re:.*\.experts\..*"], num_bits=4, type="float", group_size=32),
                }
            }
        },
        {
            "quantization_config": {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    f"model.layers.{layer}.{module}": {"quant_algo": algo}
                    for layer in range(8)
                    for module, algo in (("self_attn", "FP8"), ("block_sparse_moe.experts", "MXFP4"))
                },
            }
        },
    ],
)
def test_experts_in_a_format_of_their_own(tmp_path, changes):
    model = model_of(tmp_path, EXPERTS | changes)
    experts, router = 16 * 3 * 1024 * 256, 16 * 1024
    assert model.shape.weight_dtype == "fp4"
    assert weight_bytes(model) == 8 * (ATTENTION + experts * 4.25 / 8 + 2 * router) + 2 * EMBEDDINGS


def test_the_file_beside_the_config_counts_only_where_the_config_is_silent(tmp_path):
    beside = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16, "exclude_modules": ["self_attn"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"producer": {}, "quantization": beside}))
    model = model_of(tmp_path, {})
    assert weight_bytes(model) == 8 * (2 * ATTENTION + 3 * MATRIX * 4.5 / 8) + 2 * EMBEDDINGS
    assert (model.kv_dtype, find_model(tmp_path).shape) == ("fp8", model.shape)
    assert model_of(tmp_path, {"quantization_config": FP8}).kv_dtype == "bf16"
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(KvsimError, match=r"hf_quant_config\.json: not .* line 1"):
        model_of(tmp_path, {})


def test_a_declared_cache_yields_to_a_stated_one(tmp_path):
    declaring = {"quantization_config": FP8 | {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}}
    assert model_of(tmp_path, declaring).bytes_per_token == 4096
    assert model_of(tmp_path, declaring, kv_dtype="bf16").bytes_per_token == 8192


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
ATTENTION_MATRICES = [["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], ["self_attn.o_proj"]]


@pytest.mark.parametrize(
    ("quantization", "attention_bits", "network_bits"),
    [
        (GPTQ | {"dynamic": {"-:.*attn.*": {}}}, 16, 4.125),
        (GPTQ | {"dynamic": {r"+:.*\.mlp\..*": {"bits": 8, "group_size": 64}}}, 4.125, 8.25),
        # The first pattern that matches wins, and it must match from the start of the module's path.
        (GPTQ | {"dynamic": {".*attn.*": {"bits": 8}, "-:.*": {}}}, 8.125, 16),
        (GPTQ | {"dynamic": {"-:self_attn": {}}}, 4.125, 4.125),
        (GPTQ | {"modules_in_block_to_quantize": ATTENTION_MATRICES}, 4.125, 16),
        (
            GPTQ | {"quant_method": "auto-round", "extra_config": {".*mlp.*": {"bits": 16, "data_type": "fp"}}},
            4.125,
            16,
        ),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": {"dtype": "fp4", "group_size": 32}},
                "layer_quant_config": {"*self_attn*": {"weight": {"dtype": "fp8_e4m3"}}},
            },
            8,
            4.25,
        ),
    ],
)
def test_some_modules_in_another_format_than_the_rest(tmp_path, quantization, attention_bits, network_bits):
    model = model_of(tmp_path, {"quantization_config": quantization})
    assert not model.shape.unknown_quantization
    assert weight_bytes(model) == ATTENTION * attention_bits + 3 * MATRIX * network_bits + 2 * EMBEDDINGS


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"quantization_config": GPTQ | {"outlier_fraction": 0.05}}, "outlier_fraction"),
        ({"quantization_config": GPTQ | {"lm_head": True}}, "lm_head"),
        ({"quantization_config": GPTQ | {"dynamic": {".*": {"adapter": {"rank": 64}}}}}, "adapter"),
        ({"quantization_config": GPTQ | {"quant_method": "higgs"}}, "quant_method 'higgs'"),
        ({"quantization_config": {"quant_method": "w4afp8"}}, "quant_method 'w4afp8'"),
        ({"quantization_config": FP8 | {"expert_dtype": "fp6"}}, "expert_dtype"),
        ({"quantization_config": {"config_groups": {"0": group(num_bits=4, codebook=256)}}}, "codebook"),
        ({"quantization": {"bits": 4, "group_size": 64}}, "quantization"),
    ],
)
def test_what_is_not_known_about_the_weights_is_refused_by_name(tmp_path, changes, named):
    model = model_of(tmp_path, changes)
    with pytest.raises(KvsimError, match=rf"config\.json.*{named}.*--weight-dtype"):
        deploy(model, find_gpu("h100"))
    assert deploy(model, find_gpu("h100"), weight_dtype="fp8").placement.weight_dtype == "fp8"


@pytest.mark.parametrize(
    "declared",
    [{"kv_cache_quant_algo": "NVFP4"}, {"kv_cache_scheme": {"num_bits": 8, "type": "int"}}, {"kv_cache_bits": 2}],
)
def test_what_is_not_known_about_the_cache_type_is_refused_by_name(tmp_path, declared):
    with pytest.raises(KvsimError, match=rf"config\.json.*{next(iter(declared))}.*--kv-dtype"):
        model_of(tmp_path, {"quantization_config": FP8 | declared})
    assert model_of(tmp_path, {"quantization_config": FP8 | declared}, kv_dtype="fp8").bytes_per_token == 4096


def test_a_quantization_that_cannot_be_read(tmp_path):
    assert model_of(tmp_path, {"quantization_config": {"quant_method": "aqlm"}}).shape.weight_dtype is None
    with pytest.raises(KvsimError, match=r"config\.json.*'re:\(', which is not a regular expression"):
        model_of(tmp_path, {"quantization_config": FP8 | {"ignore": ["re:("]}})
