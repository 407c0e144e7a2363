"""Assembles a model's `Shape` from its config, by reading each layer and then grouping what is identical."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvsim.models.layers import AttentionLayers, RecurrentLayers
from kvsim.models.reading.attention import read_attention
from kvsim.models.reading.feed_forward import dense_network, expert_network, expert_share, expert_width, has_experts
from kvsim.models.reading.fields import ConfigFields
from kvsim.models.reading.kinds import LayerKind, fields_of_layer, layer_kinds
from kvsim.models.reading.quantization import Quantization
from kvsim.models.reading.recurrent import read_recurrent
from kvsim.models.reading.unknown_fields import refuse_unknown_attention_fields
from kvsim.models.shape import Shape
from kvsim.models.weights import BF16, MXFP4, Matrix, Use, WeightFormat, Weights

_MAX_YARN_FACTOR = 10_000


@dataclass(kw_only=True)
class _Layer:
    """Everything that was read about one layer."""

    attention_parts: list[AttentionLayers] = field(default_factory=list)
    state: RecurrentLayers | None = None
    expert_width: int | None = None
    """The width of the layer's routed experts, or None if it has none."""
    weights: list[Weights] = field(default_factory=list)


def read_shape(config: ConfigFields, quantization: Quantization) -> Shape:
    """Return the model's shape. Raise ValueError if the config describes no KV cache that kvsim understands."""
    kinds = layer_kinds(config)
    has_single_part_layers = LayerKind.ONLY_DENSE in kinds or LayerKind.ONLY_EXPERTS in kinds
    layers = [
        _read_layer(fields_of_layer(config, index, kind), kind, len(kinds), has_single_part_layers, quantization)
        for index, kind in enumerate(kinds)
    ]

    attention_counts = Counter(part for layer in layers for part in layer.attention_parts)
    if all(part.shares_cache for part in attention_counts):
        raise ValueError("it has no attention layer, and so no KV cache")
    if any(0 in (part.heads, part.kv_heads, part.pair_width) for part in attention_counts):
        raise ValueError("a layer's num_attention_heads, num_key_value_heads or head_dim is 0")
    state_counts = Counter(layer.state for layer in layers if layer.state is not None)
    layer_weights = _merge_alike(weights for layer in layers for weights in layer.weights)
    expert_widths = [layer.expert_width for layer in layers if layer.expert_width is not None]
    last_expert_width = expert_widths[-1] if expert_widths else 0
    draft_layers = config.number("num_nextn_predict_layers", 0)
    unknown_quantization = tuple(quantization.unknown_weight_fields)

    shape = Shape(
        layers=len(layers),
        hidden_size=config.number("hidden_size"),
        attention=tuple(replace(part, count=count) for part, count in attention_counts.items()),
        recurrent=tuple(replace(state, count=count) for state, count in state_counts.items()),
        weights=(*layer_weights, *_weights_outside_the_layers(config, len(layers))),
        weight_dtype=_commonest_quantized_dtype(layer_weights) if not unknown_quantization else None,
        unknown_quantization=unknown_quantization,
        expert_share=expert_share(config),
        vocabulary=config.number("vocab_size", 0),
        residual_streams=config.number("hc_mult", 1),
        draft_layers=draft_layers,
        # Only MiniMax's configs use the name `num_mtp_modules`, and its checkpoints come without those layers.
        ships_drafts=draft_layers > 0 and not config.get("num_mtp_modules"),
        experts=config.number("num_experts", 1) if last_expert_width else 0,
        expert_width=last_expert_width,
        fp8_cache_on_blackwell=config.get("model_type") in ("glm_moe_dsa", "glm5_next", "glm5_next_text"),
        unquantized_dtype="fp16" if (config.get("dtype") or config.get("torch_dtype")) == "float16" else "bf16",
    )
    refuse_unknown_attention_fields(config)
    last_attention_layer = next(layer for layer in reversed(layers) if layer.attention_parts)
    return dataclasses.replace(shape, drafter=_drafter_shape(shape, last_attention_layer))


def _read_layer(
    fields: ConfigFields, kind: LayerKind, num_layers: int, has_single_part: bool, quantization: Quantization
) -> _Layer:
    """Return one layer. With `has_single_part`, it has a feed-forward network only if it has nothing else."""
    layer = _Layer()
    matrices: list[Matrix] = []
    if kind in (LayerKind.FULL, LayerKind.SLIDING):
        attention = read_attention(fields, is_sliding=kind is LayerKind.SLIDING, num_layers=num_layers)
        layer.attention_parts = attention.parts
        matrices += attention.matrices
    elif kind is LayerKind.RECURRENT:
        recurrence = read_recurrent(fields)
        layer.state = recurrence.state
        matrices += recurrence.matrices

    if kind is LayerKind.ONLY_EXPERTS or (not has_single_part and has_experts(fields)):
        matrices += expert_network(fields)
        layer.expert_width = expert_width(fields)
    elif kind is LayerKind.ONLY_DENSE or not has_single_part:
        matrices += dense_network(fields)

    for matrix in matrices:
        if has_single_part:
            # Nemotron's checkpoints call a layer's one part "mixer", whatever it is.
            name_within_part = matrix.name.partition(".")[2]
            matrix = dataclasses.replace(matrix, name=f"mixer.{name_within_part}")
        layer.weights.append(_stored_as(matrix, quantization.format_of(fields.layer_index, matrix)))
    return layer


def _stored_as(matrix: Matrix, weight_format: WeightFormat) -> Weights:
    """Return the weights of a matrix in a given format."""
    return Weights(
        numbers=matrix.numbers,
        use=matrix.use,
        format=weight_format,
        max_shards=matrix.max_shards,
        padding=matrix.mxfp4_padding if weight_format == MXFP4 else 1,
    )


def _merge_alike(all_weights: Iterable[Weights]) -> list[Weights]:
    """Return the same weights in as few groups as possible, by adding up those that differ only in number."""
    totals: Counter[tuple[Use, WeightFormat, int, float]] = Counter()
    for weights in all_weights:
        totals[weights.use, weights.format, weights.max_shards, weights.padding] += weights.numbers
    return [
        Weights(numbers=total, use=use, format=weight_format, max_shards=max_shards, padding=padding)
        for (use, weight_format, max_shards, padding), total in totals.items()
    ]


def _drafter_shape(shape: Shape, template: _Layer) -> Shape:
    """Return the shape of one drafting layer, which is modelled on the model's last attention layer.

    If the config declares no drafting layers, this stands for a separate draft model. That is taken to be dense, with
    as many weights as one token uses in the template.
    """
    layer_weights = template.weights
    if not shape.draft_layers:
        numbers_used = sum(
            weights.numbers * shape.expert_share if weights.use is Use.EXPERT else weights.numbers
            for weights in template.weights
        )
        layer_weights = [Weights(numbers=round(numbers_used), use=Use.DENSE)]
        shape = dataclasses.replace(shape, experts=0)
    # A drafting layer starts with a matrix that combines a hidden state with the next token's embedding.
    input_projection = Weights(numbers=2 * shape.hidden_size**2, use=Use.DENSE)
    return dataclasses.replace(
        shape,
        layers=1,
        attention=tuple(template.attention_parts),
        recurrent=(),
        weights=(*layer_weights, input_projection),
    )


def _commonest_quantized_dtype(all_weights: list[Weights]) -> str:
    """Return the number type that most of the quantized weights have, or "bf16" if none is quantized."""
    totals: Counter[str] = Counter()
    for weights in all_weights:
        if weights.format != BF16:
            totals[weights.format.dtype] += weights.numbers
    return totals.most_common(1)[0][0] if totals else BF16.dtype


def _weights_outside_the_layers(config: ConfigFields, num_layers: int) -> list[Weights]:
    """Return the weights of the output head, and those of the embeddings and any vision tower."""
    head_numbers = config.expected_number("vocab_size") * config.number("hidden_size")
    embedding_numbers = 0 if config.get("tie_word_embeddings") else head_numbers
    # The small Gemma models have a further table of embeddings for each layer.
    per_layer_table = config.number("vocab_size_per_layer_input", 0) * config.number("hidden_size_per_layer_input", 0)
    embedding_numbers += num_layers * per_layer_table
    vision_numbers = _vision_tower_numbers(config.section("vision_config"))
    return [
        Weights(numbers=head_numbers, use=Use.HEAD),
        Weights(numbers=embedding_numbers + vision_numbers, use=Use.UNREAD),
    ]


def _vision_tower_numbers(vision: ConfigFields) -> int:
    """Return the number of weights in the vision tower, which is 0 for a model without one."""

    def dimension(key: str) -> int:
        """Return a dimension of the tower. Some configs start its name with "vt_"."""
        return vision.number(f"vt_{key}", 0) or vision.number(key, 0)

    num_layers = dimension("num_hidden_layers") or vision.number("depth", 0)
    hidden_size = dimension("hidden_size")
    # Each layer has four square matrices for attention, and two for its feed-forward network.
    return num_layers * hidden_size * (4 * hidden_size + 2 * dimension("intermediate_size"))


def read_context_length(config: ConfigFields) -> int | None:
    """Return the longest context that the model supports, in tokens, or None if the config does not say.

    YaRN extends the context by a factor, and some configs still state the length from before that.
    """
    scaling = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    length = config.number("max_position_embeddings", 0)
    config.refuse_zero("max_position_embeddings")
    factor = scaling.get("factor")
    if "yarn" in (scaling.get("rope_type"), scaling.get("type")) and isinstance(factor, int | float):
        if not 0 < factor <= _MAX_YARN_FACTOR:
            raise ValueError(f"YaRN's factor must be above 0 and at most {_MAX_YARN_FACTOR:,}, not {factor}")
        original_length = scaling.number("original_max_position_embeddings", length)
        length = max(length, int(factor * original_length))
    return length or None
