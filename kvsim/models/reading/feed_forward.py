"""The matrices of one layer's feed-forward network, dense or of experts."""

import re

from kvsim.models.reading.fields import ConfigFields
from kvsim.models.weights import Matrix, Use

_UNGATED = ("falcon", "gpt_bigcode", "gpt_neox", "phi", "starcoder2")
# Their classes make the network four times as wide as the model, where no field says otherwise.
_FOUR_WIDE = ("bloom", "falcon", "gpt2", "gpt_bigcode", "gptj", "mpt")
# vLLM's kernels for MXFP4 experts pad the hidden size and the width to multiples of these.
_MXFP4_TILE = 256, 128


def has_experts(layer: ConfigFields) -> bool:
    index = layer.layer
    if layer.values.get("enable_moe_block") is False:
        return False
    counted = layer.number("num_experts", 0)
    if counted == 1 or not (counted or layer.get("num_experts_per_tok") or layer.get("moe_intermediate_size")):
        return False
    if kinds := layer.listed("mlp_layer_types"):
        return kinds[index % len(kinds)] != "dense"
    every = layer.number("moe_layer_freq", 1)  # As a list, it has 0 for a dense layer.
    late_enough = index >= layer.number("first_k_dense_replace", 0)
    every = 2 if layer.get("model_type") == "longcat_flash" else every
    return late_enough and every > 0 and (index + 1) % every == 0 and index not in layer.listed("mlp_only_layers")


def dense_network(layer: ConfigFields) -> list[Matrix]:
    hidden = layer.number("hidden_size")
    if width := layer.number("dense_intermediate_size", 0) or layer.number("intermediate_size", 0):
        return [Matrix(f"mlp.{name}", hidden * width) for name in _matrix_names(layer)]
    if layer.get("model_type") not in _FOUR_WIDE:
        layer.needed("intermediate_size")
    return [Matrix(f"mlp.{name}", 4 * hidden * hidden) for name in ("up_proj", "down_proj")]


def expert_network(layer: ConfigFields) -> list[Matrix]:
    hidden, width, names = layer.number("hidden_size"), expert_width(layer), _matrix_names(layer)
    experts = layer.needed("num_experts", layer.needed("num_experts_per_tok", 1))
    layer.refuse_zero("num_experts_per_tok")
    if (chosen := layer.number("num_experts_per_tok", 1)) > experts:
        raise ValueError(
            f"{layer.name_of('num_experts_per_tok')} is {chosen}, "
            f"which is more than {layer.name_of('num_experts')}, {experts}"
        )
    inner = layer.number("moe_latent_size", hidden)
    shared = layer.number("shared_expert_intermediate_size", layer.number("n_shared_experts", 0) * width)
    rows, columns = (-(-size // tile) * tile for size, tile in zip((inner, width), _MXFP4_TILE, strict=True))
    padding = rows * columns / (inner * width)
    return [
        Matrix("mlp.gate", hidden * experts, Use.ROUTER, most_parts=1),
        *(Matrix(f"mlp.experts.0.{name}", experts * inner * width, Use.EXPERT, 0, padding) for name in names),
        *(Matrix(f"mlp.shared_experts.{name}", hidden * shared) for name in names if shared),
        *(Matrix(f"mlp.{name}_proj", hidden * inner) for name in ("down", "up") if inner != hidden),
        # Gemma 4 keeps its dense network beside the experts.
        *(dense_network(layer) if layer.get("enable_moe_block") else []),
    ]


def expert_share(config: ConfigFields) -> float:
    chosen = config.number("num_experts_per_tok", 1)
    return min(chosen / config.number("num_experts", chosen), 1)


def expert_width(layer: ConfigFields) -> int:
    """Mixtral's heirs give it as intermediate_size. For the others that is a dense layer's, and many times as much."""
    family = str(layer.get("model_type"))
    heir = "num_local_experts" in layer.values and not re.match("qwen|deepseek|glm|kimi", family)
    stand_in = layer.number("intermediate_size", layer.number("hidden_size"))
    if not layer.get("moe_intermediate_size") and (heir or family in ("dbrx", "jamba", "olmoe")):
        return layer.needed("intermediate_size", stand_in)
    return layer.needed("moe_intermediate_size", stand_in)


def _matrix_names(layer: ConfigFields) -> tuple[str, ...]:
    activation = layer.get("mlp_hidden_act") or layer.get("hidden_act") or layer.get("activation_function")
    ungated = activation in ("relu", "relu2", "xielu") or layer.get("model_type") in _UNGATED + _FOUR_WIDE
    return ("up_proj", "down_proj") if ungated else ("gate_proj", "up_proj", "down_proj")
