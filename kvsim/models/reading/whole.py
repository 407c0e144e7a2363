"""A model's shape from its config, layer by layer."""

import dataclasses
from collections import Counter

from msgspec.structs import replace

from kvsim.models.layers import AttentionLayers, RecurrentLayers
from kvsim.models.reading.attention import read_attention
from kvsim.models.reading.feed_forward import dense_network, expert_network, expert_share, expert_width, has_experts
from kvsim.models.reading.fields import ConfigFields
from kvsim.models.reading.kinds import LayerKind, fields_of_layer, layer_kinds
from kvsim.models.reading.quantization import Quantization
from kvsim.models.reading.recurrent import read_recurrent
from kvsim.models.shape import Shape
from kvsim.models.weights import BF16, MXFP4, Matrix, Use, WeightFormat, Weights

_MOST_YARN_FACTOR = 10_000
_ONLY_NETWORK = (LayerKind.ONLY_DENSE, LayerKind.ONLY_EXPERTS)


def read_shape(config: ConfigFields, quantization: Quantization) -> Shape:
    kinds = layer_kinds(config)
    one_part_a_layer = any(kind in _ONLY_NETWORK for kind in kinds)
    attention: Counter[AttentionLayers] = Counter()
    recurrent: Counter[RecurrentLayers] = Counter()
    numbers: Counter[tuple[Use, WeightFormat, int, float]] = Counter()
    width = 0
    last_ways: list[AttentionLayers] = []
    last_weights: list[Weights] = []
    for index, kind in enumerate(kinds):
        layer = fields_of_layer(config, index, kind)
        matrices: list[Matrix] = []
        if kind in (LayerKind.FULL, LayerKind.SLIDING):
            ways, matrices = read_attention(layer, kind is LayerKind.SLIDING, len(kinds))
            attention.update(ways)
            last_ways, last_weights = list(ways), []
        elif kind is LayerKind.RECURRENT:
            state, matrices = read_recurrent(layer)
            recurrent[state] += 1
        if kind in _ONLY_NETWORK or not one_part_a_layer:
            routes = kind is LayerKind.ONLY_EXPERTS if one_part_a_layer else has_experts(layer)
            matrices += expert_network(layer) if routes else dense_network(layer)
            width = expert_width(layer) if routes else width
        for matrix in matrices:
            # Nemotron calls a layer's one part its mixer, whatever that is.
            named = matrix._replace(name=f"mixer.{matrix.name.partition('.')[2]}") if one_part_a_layer else matrix
            kept_in = quantization.format_of(index, named)
            padding = matrix.mxfp4_padding if kept_in == MXFP4 else 1
            numbers[matrix.use, kept_in, matrix.most_parts, padding] += matrix.numbers
            if kind in (LayerKind.FULL, LayerKind.SLIDING):
                last_weights.append(Weights(matrix.numbers, matrix.use, kept_in, matrix.most_parts, padding))
    if all(layers.shares_cache for layers in attention):
        raise ValueError("it has no attention layer, and so no KV cache")
    if not all(layers.heads * layers.kv_heads * layers.pair_width for layers in attention):
        raise ValueError("a layer's num_attention_heads, num_key_value_heads or head_dim is 0")
    weights = [Weights(count, *alike) for alike, count in numbers.items()]
    shape = Shape(
        layers=len(kinds),
        hidden_size=config.number("hidden_size"),
        attention=tuple(replace(layers, count=count) for layers, count in attention.items()),
        recurrent=tuple(replace(layers, count=count) for layers, count in recurrent.items()),
        weights=(*weights, *_outside_the_layers(config, len(kinds))),
        weight_dtype=_commonest_quantized(weights) if quantization.understood else None,
        expert_share=expert_share(config),
        vocabulary=config.number("vocab_size", 0),
        residual_streams=config.number("hc_mult", 1),
        draft_layers=(draft_layers := config.number("num_nextn_predict_layers", 0)),
        # Only MiniMax's configs use this name, and its checkpoints come without those layers.
        ships_drafts=draft_layers > 0 and not config.get("num_mtp_modules"),
        experts=config.number("num_experts", 1) if width else 0,
        expert_width=width,
        fp8_cache_on_blackwell=config.get("model_type") == "glm_moe_dsa",
    )
    return dataclasses.replace(shape, drafter=_drafter(shape, last_ways, last_weights))


def _drafter(shape: Shape, ways: list[AttentionLayers], weights: list[Weights]) -> Shape:
    """A layer like the last that attends, after a matrix that joins a hidden state to the next token's embedding."""
    if not shape.draft_layers:
        used = sum(each.numbers * (shape.expert_share if each.use is Use.EXPERT else 1) for each in weights)
        shape, weights = dataclasses.replace(shape, experts=0), [Weights(round(used), Use.DENSE)]
    joining = Weights(2 * shape.hidden_size**2, Use.DENSE)
    return dataclasses.replace(shape, layers=1, attention=tuple(ways), recurrent=(), weights=(*weights, joining))


def _commonest_quantized(weights: list[Weights]) -> str:
    numbers: Counter[str] = Counter()
    for each in weights:
        if each.format != BF16:
            numbers[each.format.dtype] += each.numbers
    return max(numbers, key=numbers.__getitem__, default=BF16.dtype)


def _outside_the_layers(config: ConfigFields, layers: int) -> list[Weights]:
    table = config.needed("vocab_size") * config.number("hidden_size")
    embeddings = 0 if config.get("tie_word_embeddings") else table
    # The small Gemmas have a further table for each layer.
    embeddings += (
        layers * config.number("vocab_size_per_layer_input", 0) * config.number("hidden_size_per_layer_input", 0)
    )
    vision = config.section("vision_config")
    depth, hidden, width = (
        vision.number(f"vt_{key}", 0) or vision.number(key, 0)
        for key in ("num_hidden_layers", "hidden_size", "intermediate_size")
    )
    tower = (depth or vision.number("depth", 0)) * hidden * (4 * hidden + 2 * width)
    return [Weights(table, Use.HEAD), Weights(embeddings + tower, Use.UNREAD)]


def read_context_length(config: ConfigFields) -> int | None:
    """YaRN stretches the context, and some configs leave the stated length as it was before."""
    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    stated, factor = config.number("max_position_embeddings", 0), scaling.get("factor")
    config.refuse_zero("max_position_embeddings")
    if "yarn" in (scaling.get("rope_type"), scaling.get("type")) and isinstance(factor, int | float):
        if not 0 < factor <= _MOST_YARN_FACTOR:
            raise ValueError(f"YaRN's factor must be above 0 and at most {_MOST_YARN_FACTOR:,}, not {factor}")
        return max(stated, int(factor * scaling.number("original_max_position_embeddings", stated))) or None
    return stated or None
