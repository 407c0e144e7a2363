"""Reads one recurrent layer from a config: the size of its state as vLLM stores it, and its large weight matrices."""

from typing import NamedTuple

from kvsim.models.layers import RecurrentLayers
from kvsim.models.reading.fields import ConfigFields
from kvsim.models.weights import Matrix


class Recurrence(NamedTuple):
    """The recurrent part of one layer."""

    state: RecurrentLayers
    matrices: list[Matrix]


def read_recurrent(layer: ConfigFields) -> Recurrence:
    """Return a layer's recurrence. The fields that the config has tell which design it is."""
    if layer.get("linear_attn_config") or layer.get("linear_num_heads"):
        return _read_kimi_delta(layer)
    if any(key.startswith("linear_") for key in layer.values):
        return _read_gated_delta(layer)
    if any(key.startswith(("mamba", "ssm_")) for key in layer.values):
        return _read_mamba(layer)
    if layer.get("conv_L_cache"):
        return _read_short_convolution(layer)
    if layer.get("attn_type_list") or layer.get("layer_group_size") or layer.get("model_type") == "minimax":
        return _read_lightning(layer)
    layer.note_unknown(
        "nothing gives the size of its recurrent layers, such as linear_num_value_heads or mamba_d_state"
    )
    return Recurrence(RecurrentLayers(matrix_numbers=0), [])


def _state(layer: ConfigFields, *, matrix_numbers: int, convolution_width: int, kernel_size: int) -> RecurrentLayers:
    """Return a state that has matrices, and a convolution that remembers `kernel_size - 1` earlier tokens."""
    return RecurrentLayers(
        matrix_numbers=matrix_numbers,
        matrix_number_bytes=4 if layer.get("mamba_ssm_dtype") == "float32" else 2,
        convolution_numbers=convolution_width * (kernel_size - 1),
    )


def _read_gated_delta(layer: ConfigFields) -> Recurrence:
    """Return a Gated DeltaNet layer, as in Qwen3-Next and Qwen3.5."""
    hidden_size = layer.number("hidden_size")
    key_head_dim = layer.expected_number("linear_key_head_dim")
    key_width = layer.expected_number("linear_num_key_heads") * key_head_dim
    value_width = layer.expected_number("linear_num_value_heads") * layer.expected_number("linear_value_head_dim")
    state = _state(
        layer,
        matrix_numbers=value_width * key_head_dim,
        # Queries, which are as wide as keys, are convolved along with keys and values.
        convolution_width=2 * key_width + value_width,
        kernel_size=layer.expected_number("linear_conv_kernel_dim", 1),
    )
    matrices = [
        Matrix("linear_attn.in_proj_qkvz", 2 * hidden_size * (key_width + value_width)),
        Matrix("linear_attn.out_proj", value_width * hidden_size),
    ]
    return Recurrence(state, matrices)


def _read_kimi_delta(layer: ConfigFields) -> Recurrence:
    """Return a Kimi Delta Attention layer, whose state matrices are always in 32 bits."""
    hidden_size = layer.number("hidden_size")
    # GLM-5.3 gives these at the top level, and may give them in Kimi's section too.
    top_level = {
        "head_dim": layer.get("linear_head_dim"),
        "num_heads": layer.get("linear_num_heads"),
        "short_conv_kernel_size": layer.get("linear_conv_kernel_dim"),
    }
    section = layer.section("linear_attn_config")
    settings = section.overridden(**(top_level | section.values))
    head_dim = settings.expected_number("head_dim")
    width = settings.expected_number("num_heads") * head_dim
    state = _state(
        layer.overridden(mamba_ssm_dtype="float32"),
        matrix_numbers=width * head_dim,
        # Queries, keys and values are all convolved.
        convolution_width=3 * width,
        kernel_size=settings.expected_number("short_conv_kernel_size", 1),
    )
    names = ["q_proj", "k_proj", "v_proj", "o_proj"]
    if settings.get("use_full_rank_gate"):
        names.append("g_proj")
    settings.ignore("full_attn_layers", "kda_layers", "gate_lower_bound", "safe_gate")
    if unknown := settings.unread_keys():
        raise ValueError(f"linear_attn_config has {', '.join(unknown)}, which kvsim does not know")
    return Recurrence(state, [Matrix(f"self_attn.{name}", hidden_size * width) for name in names])


def _read_mamba(layer: ConfigFields) -> Recurrence:
    """Return a Mamba 2 layer if the config gives it heads, and otherwise a layer of the original Mamba."""
    hidden_size = layer.number("hidden_size")
    state_size = layer.expected_number("mamba_d_state")
    if heads := layer.number("mamba_num_heads", 0):
        inner_width = heads * layer.expected_number("mamba_head_dim")
        # The heads give the width, whatever this factor would.
        layer.ignore("mamba_expand", "mamba_d_ssm")
        # Mamba 2 also convolves the vectors B and C, which write to the state and read from it.
        bc_width = 2 * layer.expected_number("mamba_n_groups") * state_size
    else:
        inner_width = hidden_size * layer.expected_number("mamba_expand", 2)
        bc_width = 0
        if layer.get("mamba_head_dim"):
            layer.expect("mamba_num_heads")
    state = _state(
        layer,
        matrix_numbers=inner_width * state_size,
        convolution_width=inner_width + bc_width,
        kernel_size=layer.expected_number("mamba_d_conv", 1),
    )
    matrices = [
        Matrix("mamba.in_proj", hidden_size * (2 * inner_width + bc_width)),
        Matrix("mamba.out_proj", inner_width * hidden_size),
    ]
    return Recurrence(state, matrices)


def _read_short_convolution(layer: ConfigFields) -> Recurrence:
    """Return a layer that has only a short convolution and no state matrix, as in LFM2."""
    hidden_size = layer.number("hidden_size")
    state = _state(layer, matrix_numbers=0, convolution_width=hidden_size, kernel_size=layer.number("conv_L_cache"))
    matrices = [
        Matrix("conv.in_proj", 3 * hidden_size * hidden_size),
        Matrix("conv.out_proj", hidden_size * hidden_size),
    ]
    return Recurrence(state, matrices)


def _read_lightning(layer: ConfigFields) -> Recurrence:
    """Return a Lightning Attention layer, as in MiniMax-01. Its heads are like those of the model's attention."""
    hidden_size = layer.number("hidden_size")
    heads = layer.number("num_attention_heads")
    head_dim = layer.number("head_dim", hidden_size // heads)
    names = ("q_proj", "k_proj", "v_proj", "o_proj", "g_proj")
    matrices = [Matrix(f"self_attn.{name}", hidden_size * heads * head_dim) for name in names]
    return Recurrence(RecurrentLayers(matrix_numbers=heads * head_dim * head_dim), matrices)
