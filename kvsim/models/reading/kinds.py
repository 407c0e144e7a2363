"""Which kind each layer of a config is, and the fields as that layer sees them."""

import re
from enum import Enum, auto

from kvsim.models.reading.fields import ConfigFields

_MOST_LAYERS = 1000


class LayerKind(Enum):
    FULL = auto()
    SLIDING = auto()
    RECURRENT = auto()
    NO_ATTENTION = auto()
    # In models that have these two, a layer holds a feed-forward network or a mixer of tokens, never both.
    ONLY_DENSE = auto()
    ONLY_EXPERTS = auto()


_SPARSE = r"deepseek_sparse_attention|indexed_attention"
_NAMES = {
    LayerKind.FULL: rf"(full_|global_)?attention|global|\*|{_SPARSE}",
    LayerKind.SLIDING: r"(sliding|sliding_window|window|chunked|local)(_attention)?",
    LayerKind.RECURRENT: r"linear(_attention)?|mamba2?|conv|recurrent|M",
    LayerKind.ONLY_DENSE: r"mlp|-",
    LayerKind.ONLY_EXPERTS: r"moe|E",
}


def layer_kinds(config: ConfigFields) -> list[LayerKind]:
    """One that is unknown is noted as a gap, and stands as full attention for what needs no GPU."""
    names = [str(each) for each in config.listed("layer_types") or config.listed("hybrid_override_pattern")]
    blocks = config.listed("block_configs")
    count = config.number("num_hidden_layers", len(names or blocks) or None)
    if config.get("model_type") == "longcat_flash":
        count = 2 * config.number("num_layers", count // 2)  # Each of its layers attends twice.
    if count > _MOST_LAYERS:
        raise ValueError(f"{config.name_of('num_hidden_layers')} says that it has over {_MOST_LAYERS:,} layers")
    # Worked out even where the kinds are named, since the fields that imply them are then no news.
    kinds = [_implied_kind(config.at(index)) for index in range(count)]
    known = {name: kind for name in set(names) for kind, form in _NAMES.items() if re.fullmatch(form, name)}
    if names:
        kinds = [known.get(names[index % len(names)], LayerKind.FULL) for index in range(count)]
    for index in range(count):
        block = ConfigFields.of(blocks[index] if index < len(blocks) else {}).section("attention")
        if block.get("no_op") or block.get("replace_with_linear") or index in config.listed("cross_attention_layers"):
            kinds[index] = LayerKind.NO_ATTENTION
    field = "layer_types" if config.get("layer_types") else "hybrid_override_pattern"
    for name in sorted(set(names) - set(known)):
        config.note_gap(f"{field} has {name!r}, a kind of layer that kvsim does not know")
    if any(re.fullmatch(_SPARSE, name) for name in names):
        config.needed("index_topk")
    _note_unplaced_layers(config, kinds, bool(names))
    return kinds


def _implied_kind(layer: ConfigFields) -> LayerKind:
    index = layer.layer
    from_zero = layer.listed("attn_layer_indices")
    from_one = layer.section("linear_attn_config").listed("full_attn_layers")
    interval = layer.number("full_attention_interval", 1)
    recurrent = [
        from_zero and index not in from_zero,
        from_one and index + 1 not in from_one,
        index % interval != layer.number("attn_layer_offset", interval - 1),
        not layer.number("attn_type_list", 1),
        re.fullmatch(r"mamba2?|rwkv.*|xlstm", str(layer.get("model_type"))),
    ]
    pattern = layer.get("sliding_window_pattern")
    if layer.get("hybrid_layer_pattern"):
        slides = bool(layer.number("hybrid_layer_pattern"))
    elif isinstance(pattern, str):
        slides = pattern[index % len(pattern)] == "L"
    elif isinstance(pattern, int | float):
        slides = (index + 1) % layer.number("sliding_window_pattern") > 0
    else:
        slides = bool(layer.get("sliding_window")) and index >= layer.number("max_window_layers", 0)
    slides = slides and layer.values.get("use_sliding_window") is not False
    # A window of null turns the pattern off. Where the field is absent, the layer will ask for it.
    slides = slides and bool(layer.get("sliding_window") or "sliding_window" not in layer.values)
    return LayerKind.RECURRENT if any(recurrent) else LayerKind.SLIDING if slides else LayerKind.FULL


def _note_unplaced_layers(config: ConfigFields, kinds: list[LayerKind], named: bool) -> None:
    """Fields that describe layers of which the config places none."""
    for key in (key for key, value in config.values.items() if value):
        if re.fullmatch(r"sparse_(attention_|attn_)?config|compress_rates|(nsa|moba)_\w+", key):
            config.note_gap(f"{key} describes sparse attention of a kind that kvsim does not know")
        recurrent = re.fullmatch(r"mamba_d_state|ssm_state_size|linear_(num_value_heads|attn_config)", key)
        if recurrent and not named and LayerKind.RECURRENT not in kinds:
            config.note_gap(f"it has {key}, and no layer_types to say which layers are recurrent")


def _own_figure(config: ConfigFields, key: str) -> object:
    """Return a figure of one kind of layer, or None. It is checked here, while it still has its own name."""
    config.refuse_zero(key)
    config.number(key, 0)
    return config.get(key)


def fields_of_layer(config: ConfigFields, index: int, kind: LayerKind) -> ConfigFields:
    """With the figures that differ for this layer or its kind."""
    if kind is LayerKind.SLIDING:
        keys = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
        own = {key: _own_figure(config, f"swa_{key}") for key in keys}
        if config.get("model_type") == "mimo_v2_flash" and not own["num_key_value_heads"]:
            own["num_key_value_heads"] = 2 * config.number("num_key_value_heads")  # Fixed in that model's code.
    else:
        own = {
            key.replace("global_", ""): _own_figure(config, key)
            for key in ("global_head_dim", "num_global_key_value_heads")
        }
    layer = config.at(index, **{key: value for key, value in own.items() if value})
    for place, changes in config.section("per_layer_config").values.items():
        if int(place) == index:
            layer = layer.at(index, **changes)
    if index < len(blocks := config.listed("block_configs")):
        block = ConfigFields.of(blocks[index])
        if group := block.section("attention").number("n_heads_in_group", 0):
            layer = layer.at(index, num_key_value_heads=layer.number("num_attention_heads") // group)
        elif heads := block.section("attention").get("num_key_value_heads"):
            layer = layer.at(index, num_key_value_heads=heads)
        elif kind is not LayerKind.NO_ATTENTION:
            config.asked.discard("block_configs")
        network = block.section("ffn")
        if isinstance(times := network.get("ffn_mult"), int | float):
            layer = layer.at(index, intermediate_size=int(2 * times * layer.number("hidden_size") / 3))
        elif network.get("no_op") or network.get("replace_with_linear"):
            layer = layer.at(index, intermediate_size=1)
    return layer
