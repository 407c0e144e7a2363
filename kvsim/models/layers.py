"""The kinds of layers that mix tokens: what each keeps, and what it computes. An instance is `count` alike."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import msgspec

from kvsim.models.dtypes import DTYPE_BYTES


@dataclass(frozen=True)
class KvFormat:
    """How a replica keeps its cache."""

    dtype: str = "bf16"
    gpus: int = 1
    scaled_sparse_entries: bool = False
    """Whether its kernels for sparse attention in fp8 need scales, and a position in 16 bits."""
    host_keeps_copies: bool = False
    """Whether host memory holds a latent cache once for each GPU."""
    scale: float = 1
    """The bytes a token that the user stated, over those of the shape."""


class AttentionWork(NamedTuple):
    """Multiply-adds on one GPU for each token that is attended to."""

    decode: float
    pair: float
    """For each token of a chunk."""
    expansion: float = 0
    """Once for a chunk."""


class AttentionLayers(msgspec.Struct, frozen=True, kw_only=True):
    """A key and a value for each KV head, of every token or of those in a window."""

    name: ClassVar[str] = "full"
    arithmetic_dtype: ClassVar[str] = "bf16"
    whole_on_every_gpu: ClassVar[bool] = False

    count: int = 1
    heads: int
    kv_heads: int = 1
    cached_width: int
    """Numbers in an entry, which is what a KV head keeps of a token."""
    pair_width: int
    """Multiply-adds of a head for a token and an entry: the key's width and the value's."""
    window: int = 0
    top_k: int = 0
    """The entries that an index picks for each token to attend to."""
    tokens_per_entry: int = 1
    shares_cache: bool = False
    """Whether they read an earlier layer's cache, and keep none."""

    @property
    def kind(self) -> str:
        return "window" if self.window else self.name

    @property
    def span(self) -> int:
        """The context past which their cost grows no more, or 0."""
        return self.window or self.top_k * self.tokens_per_entry

    def token_bytes(self, kv: KvFormat) -> float:
        """On one GPU. A KV head is never split, so GPUs beyond the heads hold copies."""
        return self.count * -(-self.kv_heads // kv.gpus) * self._entry_bytes(kv) * kv.scale / self.tokens_per_entry

    def work(self, gpus: int) -> AttentionWork:
        pair = self._heads_on_one_gpu(gpus) * self.pair_width / self.tokens_per_entry
        return AttentionWork(pair, pair)

    def _heads_on_one_gpu(self, gpus: int) -> int:
        return self.count * -(-self.heads // gpus)

    def _entry_bytes(self, kv: KvFormat) -> float:
        return self.cached_width * DTYPE_BYTES[kv.dtype]


class LatentLayers(AttentionLayers, frozen=True, kw_only=True):
    """MLA: all heads share one compressed vector and one position."""

    name = "latent"
    whole_on_every_gpu = True

    rank: int

    def work(self, gpus: int) -> AttentionWork:
        """A decode attends to the entries as they are. A chunk first expands them to keys and values."""
        heads = self._heads_on_one_gpu(gpus)
        pair = heads * self.pair_width
        return AttentionWork(heads * (self.cached_width + self.rank), pair, self.rank * pair)


class SparseLayers(LatentLayers, frozen=True, kw_only=True):
    """DeepSeek V3.2's: a latent cache, of which each token reads its own `top_k` entries, and so expands none."""

    name = "sparse"

    def work(self, gpus: int) -> AttentionWork:
        decode = super().work(gpus).decode
        return AttentionWork(decode, decode)

    def _entry_bytes(self, kv: KvFormat) -> float:
        if kv.dtype == "fp8" and kv.scaled_sparse_entries:
            return _with_scales(self.rank) + 2 * (self.cached_width - self.rank)
        return super()._entry_bytes(kv)


class CompressedLayers(AttentionLayers, frozen=True, kw_only=True):
    """DeepSeek V4's: one vector is both key and value, for all heads and for several tokens."""

    name = "compressed"
    whole_on_every_gpu = True

    position_width: int

    def _entry_bytes(self, kv: KvFormat) -> float:
        if kv.dtype == "fp8":
            # The position stays in 16 bits, and there is a byte of scale for every 64 numbers.
            return self.cached_width + self.position_width + self.cached_width // 64
        return super()._entry_bytes(kv)


class IndexLayers(AttentionLayers, frozen=True, kw_only=True):
    """The small keys that sparse attention scans for its `top_k`. They are in fp8, whatever the cache's type."""

    name = "index"
    arithmetic_dtype = "fp8"
    whole_on_every_gpu = True

    def _heads_on_one_gpu(self, gpus: int) -> int:
        return self.count * self.heads

    def _entry_bytes(self, kv: KvFormat) -> float:
        return _with_scales(self.cached_width)


class RecurrentLayers(msgspec.Struct, frozen=True, kw_only=True):
    """Linear attention, Mamba and short convolutions: one state of a fixed size, which GPUs split by heads."""

    count: int = 1
    matrix_numbers: int
    matrix_number_bytes: int = 2
    convolution_numbers: int = 0
    """The last few tokens' inputs, in 16 bits."""

    def state_bytes(self, gpus: int) -> float:
        """On one GPU."""
        return self.count * (self.matrix_numbers * self.matrix_number_bytes + 2 * self.convolution_numbers) / gpus

    def work(self, gpus: int) -> float:
        """Multiply-adds on one GPU for a token, which decays the state, adds to it and reads it."""
        return 3 * self.count * self.matrix_numbers / gpus


def _with_scales(numbers: int) -> int:
    """Bytes in fp8, with four of scale for every 128."""
    return numbers + 4 * -(-numbers // 128)
