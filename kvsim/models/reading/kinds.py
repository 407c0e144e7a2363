"""Works out which kind each of a model's layers is, and which of the config's fields apply to that layer."""

import re
from enum import Enum, auto

from kvsim.models.reading.fields import ConfigFields

_MAX_LAYERS = 1000


class LayerKind(Enum):
    """How a layer mixes information between tokens."""

    FULL = auto()
    SLIDING = auto()
    RECURRENT = auto()
    NO_ATTENTION = auto()
    # In a model that has either of the next two, such as Nemotron, every layer has a single part. That is a
    # feed-forward network, attention or a recurrence, and never two of them.
    ONLY_DENSE = auto()
    ONLY_EXPERTS = auto()


_SPARSE_NAMES = r"deepseek_sparse_attention|indexed_attention"
# What configs call each kind, in `layer_types` or as single characters in `hybrid_override_pattern`.
_NAME_PATTERNS = {
    LayerKind.FULL: rf"(full_|global_)?attention|global|\*|{_SPARSE_NAMES}",
    LayerKind.SLIDING: r"(sliding|sliding_window|window|chunked|local)(_attention)?",
    LayerKind.RECURRENT: r"linear(_attention)?|mamba2?|conv|recurrent|M",
    LayerKind.ONLY_DENSE: r"mlp|-",
    LayerKind.ONLY_EXPERTS: r"moe|E",
}


def layer_kinds(config: ConfigFields) -> list[LayerKind]:
    """Return the kind of each layer, in order. Raise ValueError for a kind that kvsim does not know."""
    names = [str(name) for name in config.as_list("layer_types") or config.as_list("hybrid_override_pattern")]
    num_layers = _num_layers(config, names)
    # This is done even if the layers are named, so that the fields that imply the same kinds are marked as read.
    kinds = [_implied_kind(config.for_layer(index)) for index in range(num_layers)]
    if names:
        pattern = _named_kinds(config, names)
        kinds = [pattern[index % len(pattern)] for index in range(num_layers)]
    for index in range(num_layers):
        if _lacks_self_attention(config, index):
            kinds[index] = LayerKind.NO_ATTENTION
    _refuse_recurrence_without_a_place(config, kinds, are_named=bool(names))
    return kinds


def _num_layers(config: ConfigFields, names: list[str]) -> int:
    """Return the number of layers, from its own field or else from a list with an entry for each layer."""
    block_configs = config.as_list("block_configs")
    num_layers = config.number("num_hidden_layers", len(names or block_configs) or None)
    if config.get("model_type") == "longcat_flash":
        # Each of this model's layers has two attention blocks, so kvsim counts it as two.
        num_layers = 2 * config.number("num_layers", num_layers // 2)
    if num_layers > _MAX_LAYERS:
        raise ValueError(f"{config.name_of('num_hidden_layers')} says that it has over {_MAX_LAYERS:,} layers")
    return num_layers


def _named_kinds(config: ConfigFields, names: list[str]) -> list[LayerKind]:
    """Return the kind that each name stands for. Raise ValueError for a name that kvsim does not know."""
    field = "layer_types" if config.get("layer_types") else "hybrid_override_pattern"
    kind_by_name = {}
    for name in sorted(set(names)):
        matches = [kind for kind, pattern in _NAME_PATTERNS.items() if re.fullmatch(pattern, name)]
        if not matches:
            raise ValueError(f"{field} has {name!r:.40}, a kind of layer that kvsim does not know")
        kind_by_name[name] = matches[0]
    if any(re.fullmatch(_SPARSE_NAMES, name) for name in kind_by_name):
        config.expected_number("index_topk")
    return [kind_by_name[name] for name in names]


def _implied_kind(layer: ConfigFields) -> LayerKind:
    """Return a layer's kind from the fields that give a period or a list of indices."""
    # Every test always runs, so that the fields of all are marked as read.
    is_recurrent = _is_implied_recurrent(layer)
    is_sliding = all([_is_in_sliding_pattern(layer), not _windows_are_turned_off(layer)])
    if is_recurrent:
        return LayerKind.RECURRENT
    return LayerKind.SLIDING if is_sliding else LayerKind.FULL


def _is_implied_recurrent(layer: ConfigFields) -> bool:
    """Return True if any field that places the attention layers leaves this one out, or if the model has none."""
    index = layer.layer_index
    attention_indices = layer.as_list("attn_layer_indices")
    # This list counts layers from 1.
    attention_numbers = layer.section("linear_attn_config").as_list("full_attn_layers")
    period = layer.number("full_attention_interval", 1)
    signs_of_recurrence = [
        attention_indices and index not in attention_indices,
        attention_numbers and index + 1 not in attention_numbers,
        index % period != layer.number("attn_layer_offset", period - 1),
        layer.number("attn_type_list", 1) == 0,
        re.fullmatch(r"mamba2?|rwkv.*|xlstm", str(layer.get("model_type"))),
    ]
    return any(signs_of_recurrence)


def _is_in_sliding_pattern(layer: ConfigFields) -> bool:
    """Return True if the config's pattern of sliding and full layers makes this a sliding one."""
    index = layer.layer_index
    pattern = layer.get("sliding_window_pattern")
    first_sliding_layer = layer.number("max_window_layers", 0)
    if layer.get("hybrid_layer_pattern"):
        # This is a list with 1 for each sliding layer.
        return bool(layer.number("hybrid_layer_pattern"))
    if isinstance(pattern, str):
        # In a pattern such as "LLLG", L is a local layer and G a global one.
        return pattern[index % len(pattern)] == "L"
    if isinstance(pattern, int | float):
        # The last layer of each period has full attention.
        return (index + 1) % layer.number("sliding_window_pattern") > 0
    return bool(layer.get("sliding_window")) and index >= first_sliding_layer


def _windows_are_turned_off(config: ConfigFields) -> bool:
    """Return True if the config says to use no window, or sets its length to null.

    A length that is simply absent does not count. The layer then records that it is missing.
    """
    config.ignore("use_sliding_window")
    has_length = bool(config.get("sliding_window"))
    if config.values.get("use_sliding_window") is False:
        return True
    return not has_length and "sliding_window" in config.values


def _lacks_self_attention(config: ConfigFields, index: int) -> bool:
    """Return True if a layer's attention was pruned away, or if it attends only to an image."""
    if block := _block_config(config, index):
        attention = block.section("attention")
        if attention.get("no_op") or attention.get("replace_with_linear"):
            return True
    return index in config.as_list("cross_attention_layers")


def _block_config(config: ConfigFields, index: int) -> ConfigFields | None:
    """Return a layer's entry in `block_configs`, where pruned models describe each layer, or else None."""
    block_configs = config.as_list("block_configs")
    return ConfigFields.of(block_configs[index]) if index < len(block_configs) else None


def _refuse_recurrence_without_a_place(config: ConfigFields, kinds: list[LayerKind], are_named: bool) -> None:
    """Raise ValueError if a field describes a recurrent layer, and kvsim cannot tell which layers it is for."""
    if are_named or LayerKind.RECURRENT in kinds:
        return
    for key in ("mamba_d_state", "linear_num_value_heads", "linear_attn_config"):
        if config.get(key):
            raise ValueError(f"it has {config.name_of(key)}, and no layer_types to say which layers are recurrent")


def fields_of_layer(config: ConfigFields, index: int, kind: LayerKind) -> ConfigFields:
    """Return the config as one layer sees it, with the values that are special to that layer or to its kind."""
    layer = config.for_layer(index).overridden(**_overrides_for_kind(config, kind))
    for layer_key, overrides in config.section("per_layer_config").values.items():
        if int(layer_key) == index:
            layer = layer.overridden(**overrides)
    if block := _block_config(config, index):
        layer = _with_block_config(layer, block, kind)
    return layer


def _overrides_for_kind(config: ConfigFields, kind: LayerKind) -> dict[str, object]:
    """Return the head counts and widths that the config gives specially for sliding layers, or for the others."""
    if kind is LayerKind.SLIDING:
        keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
        special_keys = {key: f"swa_{key}" for key in keys}
    else:
        special_keys = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}

    overrides = {}
    for key, special_key in special_keys.items():
        # The value is checked now, so that an error names the field as the config does.
        config.refuse_zero(special_key)
        config.number(special_key, 0)
        if value := config.get(special_key):
            overrides[key] = value
    is_mimo_sliding_layer = kind is LayerKind.SLIDING and config.get("model_type") == "mimo_v2_flash"
    if is_mimo_sliding_layer and "num_key_value_heads" not in overrides:
        # That model's code doubles the KV heads of its sliding layers.
        overrides["num_key_value_heads"] = 2 * config.number("num_key_value_heads")
    return overrides


def _with_block_config(layer: ConfigFields, block: ConfigFields, kind: LayerKind) -> ConfigFields:
    """Return a layer's fields with the KV heads and the network width from its entry in `block_configs`."""
    attention = block.section("attention")
    if heads_per_kv_head := attention.number("n_heads_in_group", 0):
        layer = layer.overridden(num_key_value_heads=layer.number("num_attention_heads") // heads_per_kv_head)
    elif kv_heads := attention.get("num_key_value_heads"):
        layer = layer.overridden(num_key_value_heads=kv_heads)
    elif kind is not LayerKind.NO_ATTENTION:
        raise ValueError("block_configs describes a layer's attention in a form that kvsim does not know")

    network = block.section("ffn")
    multiplier = network.get("ffn_mult")
    if isinstance(multiplier, int | float):
        return layer.overridden(intermediate_size=int(2 * multiplier * layer.number("hidden_size") / 3))
    if network.get("no_op") or network.get("replace_with_linear"):
        # The network was pruned away. A width of 0 would count as a missing field.
        return layer.overridden(intermediate_size=1)
    return layer
