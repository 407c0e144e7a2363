"""The step time of a model on GPUs, from its shape and their data sheet. docs/hardware.md explains the formula."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvsim.hardware.gpus import Gpu
from kvsim.hardware.step_time import PICOSECONDS, StepTime
from kvsim.models.config import DTYPE_BYTES
from kvsim.models.shape import Shape

Floats = NDArray[np.float64]

# A group of 4-bit weights shares a scale: 8 bits for 32 of them in MXFP4.
_WEIGHT_BYTES = DTYPE_BYTES | {"fp4": 4.25 / 8, "int4": 4.25 / 8}
_ACTIVATION_BYTES = 2
# Not fitted: the measurements with host memory are kept to check against.
_HOST_LINK_EFFICIENCY = 0.5
# Past these sizes a step is bound by arithmetic, and its time is a straight line.
_MOST_REQUESTS, _MOST_TOKENS = 2048, 16384


class Constants(msgspec.Struct, frozen=True):
    """All that is fitted. Efficiencies are shares of the data sheet's figure."""

    weight_read_efficiency: float
    kv_read_efficiency: float
    matmul_efficiency: float
    """At a peak of 1,000 TFLOPS, as is the next."""
    attention_efficiency: float
    peak_exponent: float
    """Faster arithmetic is harder to feed and to power: efficiency goes as the peak to minus this power."""
    idle_queries: float
    """A chunk attends to its prefix as if it had this many more tokens, since a short one cannot fill the GPU."""
    expert_efficiency: float
    """Of the experts' arithmetic, beside that of dense layers."""
    expert_exponent: float
    """Some experts are popular, so n tokens reach as many as n to this power would under uniform routing."""
    link_efficiency: float
    activation_passes: float
    """How often a layer reads or writes a token's hidden state, outside its matrix products."""
    layer_us: float
    expert_layer_us: float
    all_reduce_us: float
    """For each doubling of the GPUs."""
    launch_us: float
    """A layer's least time in a step with a prompt, where the CPU launches kernels one by one."""
    request_us: float


@cache
def fitted_constants() -> Constants:
    return msgspec.toml.decode((files("kvsim.hardware") / "constants.toml").read_bytes(), type=Constants)


@dataclass(frozen=True)
class Placement:
    """A model on the GPUs of one replica."""

    shape: Shape
    gpu: Gpu
    tensor_parallel_size: int
    weight_dtype: str
    kv_dtype: str
    kv_scale: float = 1
    """The bytes a token that the user stated, over those of the shape."""

    @cached_property
    def dense_dtype(self) -> str:
        """Mixtures of experts are published in 4 bits with all but their experts in bf16."""
        shape = self.shape
        if self.weight_dtype == shape.weight_dtype:
            spared = shape.only_experts_quantized
        else:
            spared = shape.expert_weights > 0 and DTYPE_BYTES[self.weight_dtype] < 1
        return "bf16" if spared else self.weight_dtype

    @cached_property
    def dense_bytes(self) -> float:
        """What every step reads, with the output head."""
        return self.shape.dense_weights * _WEIGHT_BYTES[self.dense_dtype] + self._embedding_bytes

    @cached_property
    def expert_bytes(self) -> float:
        return self.shape.expert_weights / (self.shape.expert_share or 1) * _WEIGHT_BYTES[self.weight_dtype]

    @property
    def weight_bytes(self) -> float:
        return self.dense_bytes + self.expert_bytes + (0 if self.shape.tied_embeddings else self._embedding_bytes)

    @property
    def kv_bytes_on_one_gpu(self) -> float:
        return self.shape.cached_on_one_gpu(self.tensor_parallel_size) * DTYPE_BYTES[self.kv_dtype] * self.kv_scale

    @property
    def _embedding_bytes(self) -> float:
        return self.shape.vocabulary * self.shape.hidden_size * max(2, DTYPE_BYTES[self.weight_dtype])


class Roofline:
    """The terms of `StepTime`, in seconds and for any size."""

    def __init__(self, placement: Placement, constants: Constants) -> None:
        self.placement, self.constants = placement, constants
        gpus = placement.tensor_parallel_size
        self._bandwidth = 1e9 * placement.gpu.memory_gb_per_second
        attention_flops = self._flops("bf16", constants.attention_efficiency)
        byte = placement.kv_scale * DTYPE_BYTES[placement.kv_dtype] / self._bandwidth / constants.kv_read_efficiency
        self.request = 1e-6 * constants.request_us
        self.kv_read = self.attention_pair = self.prefix_read = self._windows = 0.0
        for layers in placement.shape.attention:
            multiply_add = 2 * layers.count * math.ceil(layers.heads / gpus) / attention_flops
            read, pair = layers.read_on_one_gpu(gpus) * byte, layers.pair_width * multiply_add
            # A latent cache is used as it is for one token, and expanded to keys and values for a chunk.
            decode = max(read, (layers.cached_width + layers.latent_rank) * multiply_add)
            if layers.window:
                self.request += layers.window * decode
                self._windows += layers.window * pair
            else:
                self.kv_read += decode
                self.attention_pair += pair
                self.prefix_read += read + (constants.idle_queries + layers.latent_rank) * pair

    def decode_step(self, tokens: Floats) -> Floats:
        placement, constants, shape = self.placement, self.constants, self.placement.shape
        gpus, reading = placement.tensor_parallel_size, self._bandwidth * constants.weight_read_efficiency
        # Reading weights and multiplying by them overlap, though not fully where they take about as long.
        seconds = np.hypot(
            placement.dense_bytes / reading,
            2 * shape.dense_weights * tokens / self._flops(placement.dense_dtype, constants.matmul_efficiency),
        )
        layer_us = constants.layer_us + 2 * constants.all_reduce_us * math.log2(gpus)
        if shape.expert_weights:
            reached = 1 - (1 - (shape.expert_share or 1)) ** (tokens**constants.expert_exponent)
            flops = self._flops(placement.weight_dtype, constants.matmul_efficiency * constants.expert_efficiency)
            seconds += np.hypot(placement.expert_bytes * reached / reading, 2 * shape.expert_weights * tokens / flops)
            layer_us += constants.expert_layer_us
        link = placement.gpu.gpu_link_gb_per_second or placement.gpu.host_link_gb_per_second
        # In a ring, each of a layer's two all-reduces sends the hidden state out almost twice.
        sending = 4 * (gpus - 1) / gpus / (1e9 * link * constants.link_efficiency)
        state = shape.hidden_size * _ACTIVATION_BYTES * (constants.activation_passes / self._bandwidth + sending)
        return seconds / gpus + shape.layers * (1e-6 * layer_us + state * tokens)

    def prefill_step(self, tokens: Floats) -> Floats:
        launching = 1e-6 * self.constants.launch_us * self.placement.shape.layers
        return np.hypot(self.decode_step(tokens) + self._windows * tokens, launching)

    def step_time(self, source: str) -> StepTime:
        def table(seconds: Floats) -> NDArray[np.int64]:
            return (PICOSECONDS * seconds).astype(np.int64)

        gpu, kv_bytes = self.placement.gpu, self.placement.kv_bytes_on_one_gpu
        # Each GPU loads its own share over its own link, but all read from one disk.
        host = kv_bytes / (1e9 * gpu.host_link_gb_per_second * _HOST_LINK_EFFICIENCY)
        disk = kv_bytes * self.placement.tensor_parallel_size / (1e9 * gpu.disk_gb_per_second)
        return StepTime(
            decode_step_ps=table(self.decode_step(np.arange(_MOST_REQUESTS + 1.0))),
            prefill_step_ps=table(self.prefill_step(np.arange(_MOST_TOKENS + 1.0))),
            request_ps=round(PICOSECONDS * self.request),
            kv_read_ps=round(PICOSECONDS * self.kv_read),
            attention_pair_ps=round(PICOSECONDS * self.attention_pair),
            prefix_read_ps=round(PICOSECONDS * self.prefix_read),
            host_token_ps=round(PICOSECONDS * host),
            disk_token_ps=round(PICOSECONDS * max(host, disk)),
            source=source,
        )

    def _flops(self, dtype: str, efficiency: float) -> float:
        peak = self.placement.gpu.flops(dtype)
        return peak * efficiency * (peak / 1e15) ** -self.constants.peak_exponent
