"""Reads one layer's feed-forward network from a config. It is either dense or a mixture of experts."""

import re

from kvsim.models.reading.fields import ConfigFields
from kvsim.models.rounding import round_up
from kvsim.models.weights import Matrix, Use

# These model types have no gate matrix in their network.
_UNGATED_TYPES = ("falcon", "gpt_bigcode", "gpt_neox", "phi", "starcoder2")
# These have no gate either, and their network is four times the hidden size unless a field says otherwise.
_FOUR_TIMES_WIDER_TYPES = ("bloom", "falcon", "gpt2", "gpt_bigcode", "gptj", "mpt")
# vLLM's kernels for MXFP4 experts pad an expert's input size and its width to multiples of these.
_MXFP4_INPUT_TILE = 256
_MXFP4_WIDTH_TILE = 128


def has_experts(layer: ConfigFields) -> bool:
    """Return True if this layer's network is a mixture of experts. Many such models also have some dense layers."""
    if not _model_has_experts(layer):
        return False
    index = layer.layer_index
    if network_types := layer.as_list("mlp_layer_types"):
        return network_types[index % len(network_types)] != "dense"

    # One layer in every `period` has experts. A config may also give a list, with 1 for experts and 0 for dense.
    period = layer.number("moe_layer_freq", 1)
    if layer.get("model_type") == "longcat_flash":
        period = 2
    if index < layer.number("first_k_dense_replace", 0) or period == 0:
        return False
    return (index + 1) % period == 0 and index not in layer.as_list("mlp_only_layers")


def _model_has_experts(config: ConfigFields) -> bool:
    """Return True if the config describes experts, even if it fails to say how many there are."""
    if config.values.get("enable_moe_block") is False:
        return False
    if num_experts := config.number("num_experts", 0):
        return num_experts > 1
    return bool(config.get("num_experts_per_tok") or config.get("moe_intermediate_size"))


def dense_network(layer: ConfigFields) -> list[Matrix]:
    """Return the matrices of a dense network."""
    hidden_size = layer.number("hidden_size")
    if width := layer.number("dense_intermediate_size", 0) or layer.number("intermediate_size", 0):
        return [Matrix(f"mlp.{name}", hidden_size * width) for name in _matrix_names(layer)]
    if layer.get("model_type") not in _FOUR_TIMES_WIDER_TYPES:
        layer.expect("intermediate_size")
    return [Matrix(f"mlp.{name}", 4 * hidden_size * hidden_size) for name in ("up_proj", "down_proj")]


def expert_network(layer: ConfigFields) -> list[Matrix]:
    """Return the matrices of a mixture of experts: its router, its routed experts, and what all tokens pass through."""
    hidden_size = layer.number("hidden_size")
    width = expert_width(layer)
    names = _matrix_names(layer)
    num_experts = _num_routed_experts(layer)
    # Some models project the hidden state down to a smaller size before the routed experts, and back up afterwards.
    input_size = layer.number("moe_latent_size", hidden_size)
    shared_width = layer.number("shared_expert_intermediate_size", layer.number("n_shared_experts", 0) * width)
    padding = round_up(input_size, _MXFP4_INPUT_TILE) * round_up(width, _MXFP4_WIDTH_TILE) / (input_size * width)

    matrices = [Matrix("mlp.gate", hidden_size * num_experts, use=Use.ROUTER, max_shards=1)]
    matrices += [
        Matrix(f"mlp.experts.0.{name}", num_experts * input_size * width, use=Use.EXPERT, mxfp4_padding=padding)
        for name in names
    ]
    if shared_width:
        matrices += [Matrix(f"mlp.shared_experts.{name}", hidden_size * shared_width) for name in names]
    if input_size != hidden_size:
        matrices += [Matrix(f"mlp.{name}", hidden_size * input_size) for name in ("down_proj", "up_proj")]
    # Gemma 4 keeps its dense network beside the experts.
    if layer.get("enable_moe_block"):
        matrices += dense_network(layer)
    return matrices


def _num_routed_experts(layer: ConfigFields) -> int:
    """Return the number of routed experts. Raise if each token is to use none of them, or more than there are."""
    experts_per_token = layer.expected_number("num_experts_per_tok", 1)
    num_experts = layer.expected_number("num_experts", experts_per_token)
    layer.refuse_zero("num_experts_per_tok")
    if experts_per_token > num_experts:
        raise ValueError(
            f"{layer.name_of('num_experts_per_tok')} is {experts_per_token}, "
            f"which is more than {layer.name_of('num_experts')}, {num_experts}"
        )
    return num_experts


def expert_share(config: ConfigFields) -> float:
    """Return the share of the routed experts that one token passes through, which is 1 for a dense model."""
    experts_per_token = config.number("num_experts_per_tok", 1)
    return min(experts_per_token / config.number("num_experts", experts_per_token), 1)


def expert_width(layer: ConfigFields) -> int:
    """Return the intermediate size of one routed expert.

    Configs in Mixtral's style give it as `intermediate_size`. In all others that field is for the dense layers and is
    many times larger, so without `moe_intermediate_size` the width is recorded as unknown.
    """
    model_type = str(layer.get("model_type"))
    placeholder = layer.number("intermediate_size", layer.number("hidden_size"))
    uses_mixtrals_names = "num_local_experts" in layer.values and not re.match("qwen|deepseek|glm|kimi", model_type)
    is_mixtral_style = uses_mixtrals_names or model_type in ("dbrx", "jamba", "olmoe")
    if not layer.get("moe_intermediate_size") and is_mixtral_style:
        return layer.expected_number("intermediate_size", placeholder)
    return layer.expected_number("moe_intermediate_size", placeholder)


def _matrix_names(layer: ConfigFields) -> tuple[str, ...]:
    """Return the names of a network's matrices: three if its activation has a gate, and otherwise two."""
    activation = layer.get("mlp_hidden_act") or layer.get("hidden_act") or layer.get("activation_function")
    if activation in ("relu", "relu2", "xielu") or layer.get("model_type") in _UNGATED_TYPES + _FOUR_TIMES_WIDER_TYPES:
        return ("up_proj", "down_proj")
    return ("gate_proj", "up_proj", "down_proj")
