"""A model's dimensions: all that its memory and its arithmetic follow from."""

from collections import Counter
from dataclasses import dataclass, replace

import msgspec

from kvsim.models.dtypes import DTYPE_BYTES, find_dtype
from kvsim.models.layers import AttentionLayers, RecurrentLayers
from kvsim.models.weights import BF16, MXFP4, NVFP4, Use, WeightFormat, Weights


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden_size: int
    attention: tuple[AttentionLayers, ...]
    recurrent: tuple[RecurrentLayers, ...]
    weights: tuple[Weights, ...]
    """Without the drafting layers', which an engine loads only to speculate."""
    weight_dtype: str | None
    """That of most quantized weights. None for a quantization that is not understood."""
    expert_share: float
    """Of the routed experts, those that one token passes through."""
    vocabulary: int
    residual_streams: int = 1
    """Hidden states that a token carries from layer to layer."""
    draft_layers: int = 0
    """For multi-token prediction."""
    ships_drafts: bool = False
    """Whether the published checkpoint has those layers' weights."""
    drafter: "Shape | None" = None
    """One drafting layer. Where the checkpoint has none, that of a separate draft model, which is dense."""
    experts: int = 0
    """The routed ones of a layer."""
    expert_width: int = 0
    fp8_cache_on_blackwell: bool = False
    """Whether vLLM makes that the default."""

    @property
    def dense_weights(self) -> int:
        """Those that every token passes through, without embeddings and routers."""
        return sum(each.numbers for each in self.weights if each.use is Use.DENSE)

    @property
    def expert_weights(self) -> int:
        """Those of the routed experts that one token passes through."""
        return round(self.expert_share * sum(each.numbers for each in self.weights if each.use is Use.EXPERT))

    @property
    def span(self) -> int:
        """The longest of any layer, or 0."""
        return max(layers.span for layers in self.attention)

    @property
    def layer_kinds(self) -> dict[str, int]:
        """A layer that attends in several ways counts for each."""
        kinds: Counter[str] = Counter()
        for layers in self.attention:
            kinds[layers.kind] += layers.count
        return dict(kinds + Counter(recurrent=sum(layers.count for layers in self.recurrent)))

    @property
    def attention_length(self) -> int:
        """A token costs some multiply-adds anywhere, and some for each earlier token: where the two meet."""
        growing = [layers for layers in self.attention if not layers.span] or self.attention
        bounded = sum(layers.span * layers.work(1).pair for layers in self.attention if layers not in growing)
        fixed = self.dense_weights + self.expert_weights + bounded + sum(layers.work(1) for layers in self.recurrent)
        return max(round(fixed / sum(layers.work(1).pair for layers in growing)), 1)

    def with_drafters(self, drafts: int) -> "Shape":
        """With the layers that an engine loads to draft so many tokens, which every token passes through."""
        assert self.drafter
        added = min(drafts, self.draft_layers or 1)
        attention: Counter[AttentionLayers] = Counter()
        for layers in self.attention + added * self.drafter.attention:
            attention[msgspec.structs.replace(layers, count=1)] += layers.count
        return replace(
            self,
            layers=self.layers + added,
            attention=tuple(msgspec.structs.replace(layers, count=count) for layers, count in attention.items()),
            weights=self.weights + added * self.drafter.weights,
        )

    def with_weights_in(self, name: str) -> "Shape":
        """For `--weight-dtype`. Mixtures of experts are published in 4 bits with all but their experts in bf16."""
        dtype = find_dtype("--weight-dtype", name)
        if dtype == self.weight_dtype:
            return self
        bits = 8 * DTYPE_BYTES[dtype]
        stated = WeightFormat(dtype, NVFP4.bits if name.lower() == "nvfp4" else MXFP4.bits if bits == 4 else bits)
        if bits > BF16.bits:
            changed = set(Use)
        else:
            changed = {Use.EXPERT} if bits == 4 and self.expert_weights else {Use.EXPERT, Use.DENSE}
        weights = (replace(each, format=stated if each.use in changed else BF16, padding=1) for each in self.weights)
        drafter = self.drafter.with_weights_in(name) if self.drafter and self.draft_layers else self.drafter
        return replace(self, weights=tuple(weights), weight_dtype=dtype, drafter=drafter)
