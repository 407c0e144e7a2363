"""A model on the GPUs of one data-parallel rank: what each of them holds."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from kvsim.hardware.gpus import Gpu
from kvsim.models.layers import KvFormat
from kvsim.models.shape import Shape
from kvsim.models.weights import Use, Weights


@dataclass(frozen=True)
class Placement:
    """Its sizes are those on one GPU."""

    shape: Shape
    """With its drafting layers, if it drafts."""
    gpu: Gpu
    kv: KvFormat
    ranks: int = 1
    expert_parallel: bool = False
    """Whether a GPU holds some of the experts whole, or a slice of each."""
    engine: str = "vllm"
    drafts: int = 0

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
    def ranks_step_together(self) -> bool:
        return self.ranks > 1 and self.shape.experts > 0

    @property
    def expert_gpus(self) -> int:
        """Those of all ranks, which share the routed experts."""
        return self.ranks * self.tensor_parallel_size

    @property
    def ranks_served(self) -> float:
        """How many ranks' worth of tokens a GPU's experts are sent. A token goes only where its experts are."""
        if not self.ranks_step_together:
            return 1
        chosen = self.shape.experts * self.shape.expert_share
        return min(self.ranks, max(chosen / self.tensor_parallel_size, 1)) if self.expert_parallel else self.ranks

    @property
    def spans_machines(self) -> bool:
        return (self.expert_gpus if self.ranks_step_together else self.tensor_parallel_size) > self.gpu.linked_gpus

    def resized(self, tensor_parallel_size: int, ranks: int) -> "Placement":
        """Return the same model on other numbers of GPUs, as prefill workers may have."""
        return replace(self, kv=replace(self.kv, gpus=tensor_parallel_size), ranks=ranks)

    @cached_property
    def drafter(self) -> "Placement":
        """One pass of a drafting layer and the head."""
        assert self.shape.drafter
        head = tuple(each for each in self.shape.weights if each.use is Use.HEAD)
        return replace(self, shape=replace(self.shape.drafter, weights=self.shape.drafter.weights + head), drafts=0)

    @cached_property
    def weight_bytes(self) -> float:
        held = sum(each.bytes_on_one_gpu(self._sharers(each)) * each.padding for each in self.shape.weights)
        if self.expert_parallel:
            held += self.expert_bytes * (-self.shape.experts % self.expert_gpus) / self.shape.experts
        return held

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

    def _sharers(self, weights: Weights) -> int:
        return self.expert_gpus if weights.use is Use.EXPERT else self.tensor_parallel_size

    def _bytes(self, *uses: Use) -> float:
        return sum(each.bytes_on_one_gpu(self._sharers(each)) for each in self.shape.weights if each.use in uses)

    def _work(self, use: Use, share: float) -> dict[str, float]:
        work: defaultdict[str, float] = defaultdict(float)
        for each in self.shape.weights:
            if each.use is use:
                work[each.format.dtype] += share * each.numbers_on_one_gpu(self._sharers(each))
        return work
