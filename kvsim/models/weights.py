"""A model's matrices, and the bytes that they take."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple


class Use(Enum):
    DENSE = auto()
    """Every token passes through it."""
    EXPERT = auto()
    """A routed expert's."""
    ROUTER = auto()
    HEAD = auto()
    UNREAD = auto()
    """It takes memory and no time: a table of embeddings, or a vision tower."""


class WeightFormat(NamedTuple):
    dtype: str
    bits: float
    """For a weight, with its share of scales and zero points."""


BF16 = WeightFormat("bf16", 16)
FP8 = WeightFormat("fp8", 8)
MXFP4 = WeightFormat("fp4", 4 + 8 / 32)
NVFP4 = WeightFormat("fp4", 4 + 8 / 16)


class Matrix(NamedTuple):
    """One of a layer. A routed expert's stands for that of all its fellows."""

    name: str
    """As a checkpoint's quantization would name it, from the layer down."""
    numbers: int
    use: Use = Use.DENSE
    most_parts: int = 0
    """The GPUs that can share it, beyond which they hold copies. 0 for any number."""
    mxfp4_padding: float = 1
    """The memory that it takes in that format, over its size."""


@dataclass(frozen=True)
class Weights:
    """All that are used, kept and split alike."""

    numbers: int
    use: Use
    format: WeightFormat = BF16
    most_parts: int = 0
    padding: float = 1
    """The memory that they take, over `bytes_on_one_gpu`."""

    def numbers_on_one_gpu(self, gpus: int) -> float:
        return self.numbers / min(gpus, self.most_parts or gpus)

    def bytes_on_one_gpu(self, gpus: int) -> float:
        return self.numbers_on_one_gpu(gpus) * self.format.bits / 8
