"""Works out how much of a model's weights and arithmetic falls to each GPU under a given parallelism."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from kvsim.hardware.gpus import Gpu
from kvsim.hardware.parallelism import num_redundant_experts
from kvsim.models.layers import KvFormat
from kvsim.models.shape import Shape
from kvsim.models.weights import Use, Weights


@dataclass(frozen=True, kw_only=True)
class Placement:
    """A model spread over the GPUs of one data-parallel rank. All bytes and multiply-adds are for one GPU."""

    shape: Shape
    """The model's dimensions. Under speculative decoding they include the drafting layers."""
    gpu: Gpu
    kv: KvFormat
    """The format of the KV cache, which also carries the tensor-parallel size."""
    ranks: int = 1
    """The data-parallel size."""
    expert_parallel: bool = False
    """True if each GPU holds some of the experts whole, and False if it holds a slice of every expert."""
    engine: str = "vllm"
    drafts: int = 0
    """The speculative tokens that each request drafts in a step."""

    @property
    def tensor_parallel_size(self) -> int:
        """The number of GPUs in this rank."""
        return self.kv.gpus

    @property
    def kv_dtype(self) -> str:
        """The number type of the KV cache."""
        return self.kv.dtype

    @property
    def weight_dtype(self) -> str:
        """The number type of most quantized weights, or of all weights if none is quantized."""
        assert self.shape.weight_dtype
        return self.shape.weight_dtype

    @property
    def ranks_step_together(self) -> bool:
        """True if the ranks share experts, and so run each step in lockstep. A dense model's ranks are independent."""
        return self.ranks > 1 and self.shape.experts > 0

    @property
    def expert_gpus(self) -> int:
        """The number of GPUs in all ranks together. The routed experts are spread over all of them."""
        return self.ranks * self.tensor_parallel_size

    @property
    def gpus_stepping_together(self) -> int:
        """The number of GPUs that communicate with each other during a step."""
        return self.expert_gpus if self.ranks_step_together else self.tensor_parallel_size

    @property
    def spans_machines(self) -> bool:
        """True if a step needs more GPUs than the direct link connects, so that it waits for the network."""
        return self.gpus_stepping_together > self.gpu.linked_gpus

    @property
    def ranks_served(self) -> float:
        """The tokens that one GPU's experts receive in a step, as a multiple of one rank's batch."""
        if not self.ranks_step_together:
            return 1
        if not self.expert_parallel:
            return self.ranks
        # A token is sent only to the GPUs that hold the experts chosen for it.
        experts_per_token = self.shape.experts * self.shape.expert_share
        return min(self.ranks, max(experts_per_token / self.tensor_parallel_size, 1))

    def resized(self, tensor_parallel_size: int, ranks: int) -> "Placement":
        """Return the same model on other numbers of GPUs, as prefill workers may have."""
        return replace(self, kv=replace(self.kv, gpus=tensor_parallel_size), ranks=ranks)

    @cached_property
    def drafter(self) -> "Placement":
        """The part of the model that runs to produce one draft token: a drafting layer and the output head."""
        drafting_layer = self.shape.drafter
        assert drafting_layer
        head = tuple(weights for weights in self.shape.weights if weights.use is Use.HEAD)
        return replace(self, shape=replace(drafting_layer, weights=drafting_layer.weights + head), drafts=0)

    @cached_property
    def weight_bytes(self) -> float:
        """The memory that all weights take, including padding and duplicated experts."""
        total = sum(self._bytes_per_gpu(weights) * weights.padding for weights in self.shape.weights)
        if self.expert_parallel:
            total += self.expert_bytes * num_redundant_experts(self.shape, self.expert_gpus) / self.shape.experts
        return total

    @cached_property
    def dense_bytes(self) -> float:
        """The bytes of the weights that every step reads: dense layers, routers and the output head."""
        return self._bytes_used_as(Use.DENSE, Use.ROUTER, Use.HEAD)

    @cached_property
    def expert_bytes(self) -> float:
        """The bytes of the routed experts. A step reads only those that its tokens are routed to."""
        return self._bytes_used_as(Use.EXPERT)

    @cached_property
    def dense_work(self) -> dict[str, float]:
        """One token's multiply-adds in the dense layers, by the weights' number type.

        The output head is left out, since few tokens of a prompt reach it.
        """
        return self._multiply_adds(Use.DENSE, share_used=1)

    @cached_property
    def expert_work(self) -> dict[str, float]:
        """One token's multiply-adds in the routed experts, by the weights' number type."""
        return self._multiply_adds(Use.EXPERT, share_used=self.shape.expert_share)

    def _gpus_sharing(self, weights: Weights) -> int:
        """Return the number of GPUs over which these weights are spread."""
        return self.expert_gpus if weights.use is Use.EXPERT else self.tensor_parallel_size

    def _bytes_per_gpu(self, weights: Weights) -> float:
        """Return the bytes of these weights on one GPU, without padding."""
        return weights.bytes_on_one_gpu(self._gpus_sharing(weights))

    def _bytes_used_as(self, *uses: Use) -> float:
        """Return the bytes on one GPU of all weights that have one of these uses."""
        return sum(self._bytes_per_gpu(weights) for weights in self.shape.weights if weights.use in uses)

    def _multiply_adds(self, use: Use, share_used: float) -> dict[str, float]:
        """Return the multiply-adds, by number type, of a token that passes through a share of the weights of a use."""
        by_dtype: defaultdict[str, float] = defaultdict(float)
        for weights in self.shape.weights:
            if weights.use is use:
                by_dtype[weights.format.dtype] += share_used * weights.numbers_on_one_gpu(self._gpus_sharing(weights))
        return by_dtype
