"""Describes a model's weight matrices: what each is used for, its number format, and how GPUs can split it."""

from dataclasses import KW_ONLY, dataclass
from enum import Enum, auto
from typing import NamedTuple


class Use(Enum):
    """What some weights are for, which decides when a step reads them and multiplies by them."""

    DENSE = auto()
    """Every token passes through these weights."""
    EXPERT = auto()
    """These belong to routed experts, so a token passes through only some of them."""
    ROUTER = auto()
    """These choose the experts for each token."""
    HEAD = auto()
    """These turn a hidden state into logits."""
    UNREAD = auto()
    """These take memory but no noticeable time: a table of embeddings, or a vision tower."""


class WeightFormat(NamedTuple):
    """The number type of some weights, and the memory that each takes."""

    dtype: str
    bits: float
    """The bits for one weight, including its share of any scales and zero points."""


BF16 = WeightFormat("bf16", 16)
FP8 = WeightFormat("fp8", 8)
# The MX formats have an 8-bit scale for every 32 weights, and NVFP4 has one for every 16.
MXFP8 = WeightFormat("fp8", 8 + 8 / 32)
MXFP4 = WeightFormat("fp4", 4 + 8 / 32)
NVFP4 = WeightFormat("fp4", 4 + 8 / 16)


@dataclass(frozen=True)
class Matrix:
    """One weight matrix of one layer. For routed experts, one `Matrix` stands for that matrix in all of them."""

    name: str
    """The module's name within its layer, such as "self_attn.q_proj". A quantization config picks matrices by it."""
    numbers: int
    """The number of weights."""
    _: KW_ONLY
    use: Use = Use.DENSE
    max_shards: int = 0
    """The most GPUs that can split the matrix. Any further GPUs hold copies. 0 means that there is no limit."""
    mxfp4_padding: float = 1
    """The factor by which padding enlarges the matrix if it is stored in MXFP4."""


@dataclass(frozen=True, kw_only=True)
class Weights:
    """A group of a model's weights that have the same use and format, and are split between GPUs in the same way."""

    numbers: int
    """The number of weights."""
    use: Use
    format: WeightFormat = BF16
    max_shards: int = 0
    """The most GPUs that can split these weights. Any further GPUs hold copies. 0 means that there is no limit."""
    padding: float = 1
    """The factor by which padding enlarges these weights in memory. `bytes_on_one_gpu` does not include it."""

    def numbers_on_one_gpu(self, gpus: int) -> float:
        """Return how many of these weights each of this many GPUs holds."""
        num_shards = min(gpus, self.max_shards) if self.max_shards else gpus
        return self.numbers / num_shards

    def bytes_on_one_gpu(self, gpus: int) -> float:
        """Return the bytes of these weights that each of this many GPUs holds."""
        return self.numbers_on_one_gpu(gpus) * self.format.bits / 8
