"""The step time of a model on GPUs, from its shape and their data sheet. docs/hardware.md explains the formula."""

import math
from collections.abc import Mapping
from functools import cache
from importlib.resources import files

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvsim.hardware.placement import Placement
from kvsim.hardware.step_time import PICOSECONDS, StepTime
from kvsim.models.layout import cache_layout

Floats = NDArray[np.float64]

_ACTIVATION_BYTES = 2
# Not fitted: the measurements with host memory are kept to check against.
_HOST_LINK_EFFICIENCY = 0.5
# Assumed: a machine has eight cards of 400 Gb/s, which a ring uses together, and crossing them delays an all-reduce.
_NETWORK_GB_PER_SECOND, _NETWORK_ALL_REDUCE_US = 400, 20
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


class Roofline:
    """The terms of `StepTime`, in seconds and for any size."""

    def __init__(self, placement: Placement, constants: Constants) -> None:
        self.placement, self.constants = placement, constants
        shape, gpus = placement.shape, placement.tensor_parallel_size
        self._bandwidth = 1e9 * placement.gpu.memory_gb_per_second
        byte = 1 / self._bandwidth / constants.kv_read_efficiency
        self.request = 1e-6 * constants.request_us
        self.kv_read = self.attention_pair = self.prefix_read = self.span_read = self.span_pair = 0.0
        self._prompt_token = 0.0
        for layers in shape.attention:
            multiply_add = 2 / self._flops(layers.arithmetic_dtype, constants.attention_efficiency)
            read, work = layers.token_bytes(placement.kv) * byte, layers.work(gpus)
            decode = max(read, work.decode * multiply_add)
            # Tokens of a chunk share their reads, unless each has picked entries of its own.
            pair = decode if layers.top_k else work.pair * multiply_add
            if not layers.span:
                self.kv_read += decode
                self.attention_pair += pair
                self.prefix_read += read + constants.idle_queries * pair + work.expansion * multiply_add
            elif layers.span == shape.span:
                self.span_read += decode
                self.span_pair += pair
            else:
                self.request += layers.span * decode
                self._prompt_token += layers.span * pair
        for states in shape.recurrent:
            # A step reads each request's state and writes it back.
            self.request += 2 * states.state_bytes(gpus) * byte
            self._prompt_token += 2 * states.work(gpus) / self._flops("bf16", constants.attention_efficiency)

    def decode_step(self, tokens: Floats) -> Floats:
        placement, constants, shape = self.placement, self.constants, self.placement.shape
        gpus, reading = placement.tensor_parallel_size, self._bandwidth * constants.weight_read_efficiency
        # Reading weights and multiplying by them overlap, though not fully where they take about as long.
        multiplying = self._multiplying(placement.dense_work, constants.matmul_efficiency)
        seconds = np.hypot(placement.dense_bytes / reading, multiplying * tokens)
        layer_us = constants.layer_us + 2 * constants.all_reduce_us * math.log2(gpus)
        if placement.expert_bytes:
            reached = 1 - (1 - shape.expert_share) ** (tokens**constants.expert_exponent)
            efficiency = constants.matmul_efficiency * constants.expert_efficiency
            multiplying = self._multiplying(placement.expert_work, efficiency)
            seconds += np.hypot(placement.expert_bytes * reached / reading, multiplying * tokens)
            layer_us += constants.expert_layer_us
        link = placement.gpu.gpu_link_gb_per_second or placement.gpu.host_link_gb_per_second
        if placement.spans_machines:
            link, layer_us = min(link, _NETWORK_GB_PER_SECOND), layer_us + 2 * _NETWORK_ALL_REDUCE_US
        # In a ring, each of a layer's two all-reduces sends the hidden state out almost twice.
        sending = 4 * (gpus - 1) / gpus / (1e9 * link * constants.link_efficiency)
        state = shape.hidden_size * _ACTIVATION_BYTES * (constants.activation_passes / self._bandwidth + sending)
        return seconds + shape.layers * (1e-6 * layer_us + state * tokens)

    def prefill_step(self, tokens: Floats) -> Floats:
        launching = 1e-6 * self.constants.launch_us * self.placement.shape.layers
        return np.hypot(self.decode_step(tokens) + self._prompt_token * tokens, launching)

    def step_time(self, source: str) -> StepTime:
        def table(seconds: Floats) -> NDArray[np.int64]:
            return (PICOSECONDS * seconds).astype(np.int64)

        gpu, layout = self.placement.gpu, cache_layout(self.placement.shape, self.placement.kv, 1)
        # Each GPU loads its own share over its own link, but all read from one disk.
        link = 1e9 * gpu.host_link_gb_per_second * _HOST_LINK_EFFICIENCY
        host = layout.slot_bytes / layout.block_size / self.placement.tensor_parallel_size / link
        disk = layout.host_slot_bytes / layout.block_size / (1e9 * gpu.disk_gb_per_second)
        return StepTime(
            decode_step_ps=table(self.decode_step(np.arange(_MOST_REQUESTS + 1.0))),
            prefill_step_ps=table(self.prefill_step(np.arange(_MOST_TOKENS + 1.0))),
            request_ps=round(PICOSECONDS * self.request),
            kv_read_ps=round(PICOSECONDS * self.kv_read),
            attention_pair_ps=round(PICOSECONDS * self.attention_pair),
            prefix_read_ps=round(PICOSECONDS * self.prefix_read),
            span=self.placement.shape.span,
            span_read_ps=round(PICOSECONDS * self.span_read),
            span_pair_ps=round(PICOSECONDS * self.span_pair),
            host_token_ps=round(PICOSECONDS * host),
            disk_token_ps=round(PICOSECONDS * max(host, disk)),
            source=source,
        )

    def _multiplying(self, work: Mapping[str, float], efficiency: float) -> float:
        return sum(2 * multiply_adds / self._flops(dtype, efficiency) for dtype, multiply_adds in work.items())

    def _flops(self, dtype: str, efficiency: float) -> float:
        peak = self.placement.gpu.flops(dtype)
        return peak * efficiency * (peak / 1e15) ** -self.constants.peak_exponent
