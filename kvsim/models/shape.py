"""Defines `Shape`: the dimensions of a model, from which its memory and its arithmetic are worked out."""

from collections import Counter
from dataclasses import dataclass, replace

import msgspec

from kvsim.models.dtypes import DTYPE_BYTES, find_dtype
from kvsim.models.layers import AttentionLayers, RecurrentLayers
from kvsim.models.weights import BF16, MXFP4, NVFP4, Use, WeightFormat, Weights


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A model's layers and weights, with identical layers grouped together."""

    layers: int
    """The number of layers."""
    hidden_size: int
    attention: tuple[AttentionLayers, ...]
    recurrent: tuple[RecurrentLayers, ...]
    weights: tuple[Weights, ...]
    """All weights but those of the drafting layers, which an engine loads only for speculative decoding."""
    weight_dtype: str | None
    """The number type of most quantized weights. It is None if the quantization is not understood."""
    unknown_quantization: tuple[str, ...] = ()
    """The fields about the weights' quantization that kvsim does not understand."""
    expert_share: float
    """The share of a layer's routed experts that one token passes through."""
    vocabulary: int
    """The number of tokens in the vocabulary."""
    residual_streams: int = 1
    """The number of hidden states that a token carries from layer to layer."""
    draft_layers: int = 0
    """The number of layers for multi-token prediction (MTP) that the config declares."""
    ships_drafts: bool = False
    """True if the published checkpoint includes the weights of those layers."""
    drafter: "Shape | None" = None
    """The shape of one drafting layer. If the config declares none, this is a separate draft model's dense layer."""
    experts: int = 0
    """The number of routed experts in a layer, or 0 for a dense model."""
    expert_width: int = 0
    """The intermediate size of one routed expert."""
    fp8_cache_on_blackwell: bool = False
    """True if vLLM stores this model's cache in fp8 by default on Blackwell GPUs."""
    unquantized_dtype: str = "bf16"
    """The 16-bit type in which the model computes: "bf16" or "fp16". An unquantized cache must have it too."""

    @property
    def dense_weights(self) -> int:
        """The number of weights that every token passes through, without embeddings, routers and the output head."""
        return sum(weights.numbers for weights in self.weights if weights.use is Use.DENSE)

    @property
    def expert_weights(self) -> int:
        """The number of routed experts' weights that one token passes through."""
        return round(self.expert_share * sum(weights.numbers for weights in self.weights if weights.use is Use.EXPERT))

    @property
    def span(self) -> int:
        """The longest window or top-k span of any layer, in tokens. It is 0 if no layer has one."""
        return max(layers.span for layers in self.attention)

    @property
    def layer_kinds(self) -> dict[str, int]:
        """The number of layers of each kind. A layer that attends in several ways is counted under each."""
        counts: Counter[str] = Counter()
        for layers in self.attention:
            counts[layers.kind] += layers.count
        if self.recurrent:
            counts["recurrent"] = sum(layers.count for layers in self.recurrent)
        return dict(counts)

    @property
    def shares_compressed_entries(self) -> bool:
        """True if layers read the compressed entries that other layers store, as in DeepSeek V4.1."""
        return any(layers.kind == "compressed" and layers.shares_cache for layers in self.attention)

    @property
    def attention_length(self) -> int:
        """The context length at which attention costs a prompt token as much arithmetic as everything else does.

        Computing the token at position p therefore costs in proportion to `1 + p / attention_length`.
        """
        # Layers with a span count as a fixed cost, unless the model has no other attention.
        growing_layers = [layers for layers in self.attention if not layers.span] or self.attention
        bounded_layers = [layers for layers in self.attention if layers not in growing_layers]
        fixed_work = (
            self.dense_weights
            + self.expert_weights
            + sum(layers.span * layers.work(gpus=1).pair for layers in bounded_layers)
            + sum(layers.work(gpus=1) for layers in self.recurrent)
        )
        work_per_context_token = sum(layers.work(gpus=1).pair for layers in growing_layers)
        return max(round(fixed_work / work_per_context_token), 1)

    def with_drafters(self, drafts: int) -> "Shape":
        """Return this shape with the layers added that an engine loads to draft this many tokens.

        They count as ordinary layers, since every token passes through them and leaves entries in their cache.
        """
        assert self.drafter
        num_added = min(drafts, self.draft_layers or 1)
        counts: Counter[AttentionLayers] = Counter()
        for layers in self.attention + num_added * self.drafter.attention:
            one_layer = msgspec.structs.replace(layers, count=1)
            counts[one_layer] += layers.count
        return replace(
            self,
            layers=self.layers + num_added,
            attention=tuple(msgspec.structs.replace(layer, count=count) for layer, count in counts.items()),
            weights=self.weights + num_added * self.drafter.weights,
        )

    def with_weights_in(self, name: str) -> "Shape":
        """Return this shape with its weights in the number type that `--weight-dtype` names.

        This follows what published checkpoints do. Embeddings, routers and the output head are not quantized, and a
        mixture of experts in 4 bits has only its experts quantized.
        """
        dtype = find_dtype("--weight-dtype", name)
        if dtype == self.weight_dtype:
            return self
        bits = 8 * DTYPE_BYTES[dtype]
        if bits == 4:
            # 4-bit weights always come with scales, of which NVFP4 has more than the other formats.
            new_format = WeightFormat(dtype, NVFP4.bits if name.lower() == "nvfp4" else MXFP4.bits)
        else:
            new_format = WeightFormat(dtype, bits)

        if bits > BF16.bits:
            converted_uses = set(Use)
        elif bits == 4 and self.expert_weights:
            converted_uses = {Use.EXPERT}
        else:
            converted_uses = {Use.EXPERT, Use.DENSE}
        converted = tuple(
            replace(weights, format=new_format if weights.use in converted_uses else BF16, padding=1)
            for weights in self.weights
        )

        # A separate draft model is another checkpoint, and keeps its own number type.
        drafter = self.drafter.with_weights_in(name) if self.drafter and self.draft_layers else self.drafter
        return replace(self, weights=converted, weight_dtype=dtype, drafter=drafter)
