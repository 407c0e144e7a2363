"""One recurrent layer of a config: its state, as vLLM shapes it, and its large matrices."""

from kvsim.models.layers import RecurrentLayers
from kvsim.models.reading.fields import ConfigFields
from kvsim.models.weights import Matrix

_Recurrent = tuple[RecurrentLayers, list[Matrix]]


def read_recurrent(layer: ConfigFields) -> _Recurrent:
    if layer.get("linear_attn_config"):
        return _kimi_delta(layer)
    if any(key.startswith("linear_") for key in layer.values):
        return _gated_delta(layer)
    if any(key.startswith(("mamba", "ssm_")) for key in layer.values):
        return _mamba(layer)
    if layer.get("conv_L_cache"):
        return _short_convolution(layer)
    if layer.get("attn_type_list") or layer.get("layer_group_size") or layer.get("model_type") == "minimax":
        return _lightning(layer)
    layer.note_gap("nothing gives the size of its recurrent layers, such as linear_num_value_heads or mamba_d_state")
    return RecurrentLayers(matrix_numbers=0), []


def _state(layer: ConfigFields, matrix: int, convolved: int, kernel: int) -> RecurrentLayers:
    return RecurrentLayers(
        matrix_numbers=matrix,
        matrix_number_bytes=4 if layer.get("mamba_ssm_dtype") == "float32" else 2,
        convolution_numbers=convolved * (kernel - 1),
    )


def _gated_delta(layer: ConfigFields) -> _Recurrent:
    """Qwen3-Next's and Qwen3.5's."""
    hidden, key = layer.number("hidden_size"), layer.needed("linear_key_head_dim")
    keys = layer.needed("linear_num_key_heads") * key
    values = layer.needed("linear_num_value_heads") * layer.needed("linear_value_head_dim")
    return _state(layer, values * key, 2 * keys + values, layer.needed("linear_conv_kernel_dim", 1)), [
        Matrix("linear_attn.in_proj_qkvz", 2 * hidden * (keys + values)),
        Matrix("linear_attn.out_proj", values * hidden),
    ]


def _kimi_delta(layer: ConfigFields) -> _Recurrent:
    hidden, own = layer.number("hidden_size"), layer.section("linear_attn_config")
    head = own.needed("head_dim")
    width = own.needed("num_heads") * head
    state = _state(
        layer.at(layer.layer, mamba_ssm_dtype="float32"),
        width * head,
        3 * width,
        own.needed("short_conv_kernel_size", 1),
    )
    names = "qkvog" if own.get("use_full_rank_gate") else "qkvo"
    return state, [Matrix(f"self_attn.{name}_proj", hidden * width) for name in names]


def _mamba(layer: ConfigFields) -> _Recurrent:
    hidden, size = layer.number("hidden_size"), layer.needed("mamba_d_state")
    if heads := layer.number("mamba_num_heads", 0):
        # Mamba 2 convolves its state's input and output vectors too.
        inner, vectors = heads * layer.needed("mamba_head_dim"), 2 * layer.needed("mamba_n_groups") * size
    else:
        inner, vectors = hidden * layer.needed("mamba_expand", 2), 0
        if layer.get("mamba_head_dim"):
            layer.needed("mamba_num_heads")
    return _state(layer, inner * size, inner + vectors, layer.needed("mamba_d_conv", 1)), [
        Matrix("mamba.in_proj", hidden * (2 * inner + vectors)),
        Matrix("mamba.out_proj", inner * hidden),
    ]


def _short_convolution(layer: ConfigFields) -> _Recurrent:
    """LFM2's."""
    hidden = layer.number("hidden_size")
    matrices = [Matrix("conv.in_proj", 3 * hidden * hidden), Matrix("conv.out_proj", hidden * hidden)]
    return _state(layer, 0, hidden, layer.number("conv_L_cache")), matrices


def _lightning(layer: ConfigFields) -> _Recurrent:
    """MiniMax-01's, which has the heads of the model's attention."""
    hidden, heads = layer.number("hidden_size"), layer.number("num_attention_heads")
    head = layer.number("head_dim", hidden // heads)
    matrices = [Matrix(f"self_attn.{name}_proj", hidden * heads * head) for name in "qkvog"]
    return RecurrentLayers(matrix_numbers=heads * head * head), matrices
