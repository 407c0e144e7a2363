"""A model on the GPUs of one replica: what each of them holds."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from kvsim.hardware.gpus import Gpu
from kvsim.models.layers import KvFormat
from kvsim.models.shape import Shape
from kvsim.models.weights import Use


@dataclass(frozen=True)
class Placement:
    """Its sizes are those on one GPU."""

    shape: Shape
    gpu: Gpu
    kv: KvFormat

    @property
    def tensor_parallel_size(self) -> int:
        return self.kv.gpus

    @property
    def kv_dtype(self) -> str:
        return self.kv.dtype

    @property
    def weight_dtype(self) -> str:
        assert self.shape.weight_dtype
        return self.shape.weight_dtype

    @property
    def spans_machines(self) -> bool:
        return self.tensor_parallel_size > self.gpu.linked_gpus

    @cached_property
    def weight_bytes(self) -> float:
        return sum(each.bytes_on_one_gpu(self.kv.gpus) * each.padding for each in self.shape.weights)

    @cached_property
    def dense_bytes(self) -> float:
        """What every step reads."""
        return self._bytes(Use.DENSE, Use.ROUTER, Use.HEAD)

    @cached_property
    def expert_bytes(self) -> float:
        return self._bytes(Use.EXPERT)

    @cached_property
    def dense_work(self) -> dict[str, float]:
        """A token's multiply-adds, by their type. The head is left out, since few tokens of a prompt reach it."""
        return self._work(Use.DENSE, 1)

    @cached_property
    def expert_work(self) -> dict[str, float]:
        return self._work(Use.EXPERT, self.shape.expert_share)

    def _bytes(self, *uses: Use) -> float:
        return sum(each.bytes_on_one_gpu(self.kv.gpus) for each in self.shape.weights if each.use in uses)

    def _work(self, use: Use, share: float) -> dict[str, float]:
        work: defaultdict[str, float] = defaultdict(float)
        for each in self.shape.weights:
            if each.use is use:
                work[each.format.dtype] += share * each.numbers_on_one_gpu(self.kv.gpus)
        return work
