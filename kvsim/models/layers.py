"""Describes each kind of attention or recurrent layer: what it stores for a token, and how much it computes.

One instance stands for `count` identical layers, and its bytes and multiply-adds are totals over them. An *entry* is
what one KV head of one layer stores for a token: usually a key and a value.
"""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import msgspec

from kvsim.models.dtypes import DTYPE_BYTES
from kvsim.models.rounding import divide_up

_BF16_BYTES = 2
# An fp8 entry of sparse attention has one 4-byte scale for every 128 numbers.
_NUMBERS_PER_SCALE = 128
_BYTES_PER_SCALE = 4
# An fp8 entry of compressed attention has one 1-byte scale for every 64 numbers.
_NUMBERS_PER_COMPRESSED_SCALE = 64


@dataclass(frozen=True)
class KvFormat:
    """The format in which a replica stores its KV cache."""

    dtype: str = "bf16"
    gpus: int = 1
    """The tensor-parallel size: how many GPUs the cache is split between, or copied to."""
    scaled_sparse_entries: bool = False
    """True if the kernels for sparse attention in fp8 store scales, and keep the rotary position part in 16 bits."""
    host_keeps_copies: bool = False
    """True if host memory stores a latent cache once for each GPU, and False if it stores one copy for all."""
    needs_full_layers_to_drop_tokens: bool = False
    """True if window layers keep every token, unless the model has full-attention layers too."""
    scale: float = 1
    """A factor on every size, which makes the shape's bytes a token equal the user's `--kv-bytes-per-token`."""


class AttentionWork(NamedTuple):
    """The multiply-adds on one GPU for each token of context that is attended to."""

    decode: float
    """What one decoded token spends."""
    pair: float
    """What each token of a prefill chunk spends."""
    expansion: float = 0
    """What a prefill chunk spends once, to expand a latent entry into keys and values."""


class AttentionLayers(msgspec.Struct, frozen=True, kw_only=True):
    """Ordinary attention, which stores a key and a value for each KV head. It is the base of the other kinds."""

    name: ClassVar[str] = "full"
    arithmetic_dtype: ClassVar[str] = "bf16"
    """The number type in which the kernel multiplies, whatever type the cache is stored in."""
    whole_on_every_gpu: ClassVar[bool] = False
    """True if tensor parallelism cannot split this cache, so that every GPU holds a full copy."""

    count: int = 1
    heads: int
    """The query heads of one layer."""
    kv_heads: int = 1
    cached_width: int
    """The numbers in one entry."""
    pair_width: int
    """The multiply-adds for one query head to attend to one entry: the key's width plus the value's."""
    window: int = 0
    """The tokens in a sliding window, or 0 if the layers attend to the whole context."""
    top_k: int = 0
    """In sparse attention, the number of entries that an index picks for each token to attend to. Otherwise 0."""
    tokens_per_entry: int = 1
    """How many tokens are compressed into one entry."""
    shares_cache: bool = False
    """True if the layers read an earlier layer's cache, and store nothing themselves."""

    @property
    def kind(self) -> str:
        """The name of this kind of layer, as `kvsim models` prints it."""
        return "window" if self.window else self.name

    @property
    def span(self) -> int:
        """The context length beyond which these layers cost no more, or 0 if their cost keeps growing."""
        return self.window or self.top_k * self.tokens_per_entry

    def token_bytes(self, kv: KvFormat) -> float:
        """Return one token's bytes on one GPU. A KV head is never split, so surplus GPUs hold copies of heads."""
        kv_heads_per_gpu = divide_up(self.kv_heads, kv.gpus)
        return self.count * kv_heads_per_gpu * self._entry_bytes(kv) * kv.scale / self.tokens_per_entry

    def work(self, gpus: int) -> AttentionWork:
        """Return the multiply-adds on each of this many GPUs, for one token of context."""
        multiply_adds = self._heads_on_one_gpu(gpus) * self.pair_width / self.tokens_per_entry
        return AttentionWork(decode=multiply_adds, pair=multiply_adds)

    def _heads_on_one_gpu(self, gpus: int) -> int:
        """Return the query heads that one GPU computes, summed over the layers."""
        return self.count * divide_up(self.heads, gpus)

    def _entry_bytes(self, kv: KvFormat) -> float:
        """Return the bytes of one entry."""
        return self.cached_width * DTYPE_BYTES[kv.dtype]


class LatentLayers(AttentionLayers, frozen=True, kw_only=True):
    """Multi-head latent attention (MLA). All heads share one entry: a compressed vector and a rotary position part."""

    name = "latent"
    whole_on_every_gpu = True

    rank: int
    """The numbers in the compressed vector, which a config calls `kv_lora_rank`."""

    def work(self, gpus: int) -> AttentionWork:
        """Return the multiply-adds. A decode attends to entries as they are stored, but a chunk first expands them."""
        heads = self._heads_on_one_gpu(gpus)
        pair = heads * self.pair_width
        return AttentionWork(decode=heads * (self.cached_width + self.rank), pair=pair, expansion=self.rank * pair)


class SparseLayers(LatentLayers, frozen=True, kw_only=True):
    """DeepSeek V3.2's sparse attention: a latent cache, of which each token reads only its own `top_k` entries."""

    name = "sparse"

    def work(self, gpus: int) -> AttentionWork:
        """Return the multiply-adds. A chunk's tokens read different entries, so they work as decodes do."""
        decode = super().work(gpus).decode
        return AttentionWork(decode=decode, pair=decode)

    def _entry_bytes(self, kv: KvFormat) -> float:
        if kv.dtype == "fp8" and kv.scaled_sparse_entries:
            position_width = self.cached_width - self.rank
            return _fp8_bytes_with_scales(self.rank) + _BF16_BYTES * position_width
        return super()._entry_bytes(kv)


class CompressedLayers(AttentionLayers, frozen=True, kw_only=True):
    """DeepSeek V4's compressed attention. One vector is both key and value, for all heads and for several tokens."""

    name = "compressed"
    whole_on_every_gpu = True

    position_width: int
    """How many of an entry's numbers hold the rotary position."""

    def _entry_bytes(self, kv: KvFormat) -> float:
        if kv.dtype == "fp8":
            # The position part stays in 16 bits, so each of its numbers takes a second byte.
            return self.cached_width + self.position_width + self.cached_width // _NUMBERS_PER_COMPRESSED_SCALE
        return super()._entry_bytes(kv)


class IndexLayers(AttentionLayers, frozen=True, kw_only=True):
    """The index of sparse attention: small keys, which each token scans to pick its `top_k` entries.

    The keys are in fp8 whatever the cache's type, and every GPU computes all of the index's heads.
    """

    name = "index"
    arithmetic_dtype = "fp8"
    whole_on_every_gpu = True

    def _heads_on_one_gpu(self, gpus: int) -> int:
        return self.count * self.heads

    def _entry_bytes(self, kv: KvFormat) -> float:
        return _fp8_bytes_with_scales(self.cached_width)


class RecurrentLayers(msgspec.Struct, frozen=True, kw_only=True):
    """Linear attention, Mamba or short convolutions. A request has one state of a fixed size, split between GPUs."""

    count: int = 1
    matrix_numbers: int
    """The numbers in one layer's state matrices, over all heads."""
    matrix_number_bytes: int = _BF16_BYTES
    convolution_numbers: int = 0
    """The numbers that one layer's convolution keeps of the last few tokens. They are always in 16 bits."""

    def state_bytes(self, gpus: int) -> float:
        """Return the bytes of one request's state on each of this many GPUs."""
        bytes_per_layer = self.matrix_numbers * self.matrix_number_bytes + _BF16_BYTES * self.convolution_numbers
        return self.count * bytes_per_layer / gpus

    def work(self, gpus: int) -> float:
        """Return one token's multiply-adds on each of this many GPUs."""
        # A token passes over the state three times: to decay it, to add to it, and to read it.
        return 3 * self.count * self.matrix_numbers / gpus


def _fp8_bytes_with_scales(numbers: int) -> int:
    """Return the bytes that this many numbers take in fp8, together with their scales."""
    return numbers + _BYTES_PER_SCALE * divide_up(numbers, _NUMBERS_PER_SCALE)
