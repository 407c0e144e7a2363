"""The step time of a model on GPUs, from its shape and their data sheet. docs/hardware.md explains the formula."""

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from kvsim.hardware.constants import Constants
from kvsim.hardware.engines import graph_tokens
from kvsim.hardware.links import CARD_GB_PER_SECOND, load_seconds
from kvsim.hardware.placement import Placement
from kvsim.hardware.step_time import PICOSECONDS, StepTime
from kvsim.models.layers import AttentionLayers

Floats = NDArray[np.float64]

_ACTIVATION_BYTES = 2
# For a token of code and prose: Hugging Face's tokenizers 0.22, with GPT-2's vocabulary, on one core. It is not
# fitted, since runs with short prompts and no hits cannot tell it from the prefill.
_TOKENIZING_US = 2
# Assumed: a machine has eight cards of 400 Gb/s, which a ring uses together.
_NETWORK_GB_PER_SECOND = 400
# Past these sizes a step is bound by arithmetic, and its time is a straight line.
_MOST_REQUESTS, _MOST_TOKENS = 2048, 16384


class Roofline:
    """The terms of `StepTime`, in seconds and for any size.

    It must broadcast, since a fit gives it a column of trial values for each constant.
    """

    def __init__(self, placement: Placement, constants: Constants) -> None:
        self.placement, self.constants = placement, constants
        shape, gpus = placement.shape, placement.tensor_parallel_size
        self._slowdown = constants.cdna_slowdown if placement.gpu.architecture == "cdna" else 1
        self._overhead = constants.blackwell_overhead if placement.gpu.architecture == "blackwell" else self._slowdown
        self._bandwidth = 1e9 * placement.gpu.memory_gb_per_second / self._slowdown
        self._cached_byte = 1 / self._bandwidth / constants.kv_read_efficiency
        self.request = 1e-6 * constants.request_us
        self.kv_read = self.attention_pair = self.prefix_read = self.span_read = self.span_pair = 0.0
        self._prompt_token = 0.0
        self.front = 1e-6 * (constants.sglang_front_us if placement.engine == "sglang" else constants.front_us)
        self.front_token = 1e-6 * _TOKENIZING_US
        for layers in shape.attention:
            self._add_attention(layers)
        for states in shape.recurrent:
            # A step reads each request's state, and writes one back for each token that might be the last accepted.
            self.request += (2 + placement.drafts) * states.state_bytes(gpus) * self._cached_byte
            self._prompt_token += 2 * states.work(gpus) / self._flops("bf16", constants.attention_efficiency)
        self._drafter = Roofline(placement.drafter, constants) if placement.drafts else None
        if self._drafter:
            # The first draft's pass is among the model's layers.
            further = placement.drafts - 1
            self.request += placement.drafts * self._drafter.request
            self.kv_read += further * self._drafter.kv_read
            self.span_read += further * self._drafter.span_read

    def decode_step(self, tokens: Floats) -> Floats:
        return self._forward(tokens) + self._drafting(tokens / (1 + self.placement.drafts))

    def prefill_step(self, tokens: Floats) -> Floats:
        launching = 1e-6 * self.constants.launch_us * self._slowdown * self.placement.shape.layers
        working = self._forward(tokens) + self._prompt_token * tokens
        return np.hypot(working, launching) + self._drafting(np.ones(1))

    def expert_step(self, tokens: Floats) -> Floats:
        """By the tokens of all ranks, where they step together, and else nothing."""
        placement, constants, shape = self.placement, self.constants, self.placement.shape
        if not placement.ranks_step_together:
            return np.zeros_like(tokens)
        link, exchange_us = self._link_gb_per_second, constants.exchange_us
        if placement.spans_machines:
            link, exchange_us = min(link, CARD_GB_PER_SECOND), exchange_us + 2 * constants.network_us
        # A token's hidden state goes out to the experts, and comes back.
        sent = 2 * shape.hidden_size * _ACTIVATION_BYTES * placement.ranks_served / placement.ranks
        exchange = 1e-6 * exchange_us + sent * tokens / (1e9 * link * constants.link_efficiency)
        return self._experts(tokens) + shape.layers * exchange

    def step_time(self, source: str) -> StepTime:
        def table(seconds: Callable[[Floats], Floats], most: int) -> NDArray[np.int64]:
            return (PICOSECONDS * seconds(np.arange(most + 1.0))).astype(np.int64)

        placement, loads = self.placement, load_seconds(self.placement)
        together = placement.ranks_step_together
        return StepTime(
            decode_step_ps=table(self.decode_step, min(_MOST_REQUESTS * (1 + placement.drafts), _MOST_TOKENS)),
            prefill_step_ps=table(self.prefill_step, _MOST_TOKENS),
            expert_step_ps=table(self.expert_step, _MOST_TOKENS) if together else None,
            graph_tokens=graph_tokens(placement) if together else 0,
            request_ps=round(PICOSECONDS * self.request),
            kv_read_ps=round(PICOSECONDS * self.kv_read),
            attention_pair_ps=round(PICOSECONDS * self.attention_pair),
            prefix_read_ps=round(PICOSECONDS * self.prefix_read),
            span=placement.shape.span,
            span_read_ps=round(PICOSECONDS * self.span_read),
            span_pair_ps=round(PICOSECONDS * self.span_pair),
            front_ps=round(PICOSECONDS * self.front),
            front_token_ps=round(PICOSECONDS * self.front_token),
            host_token_ps=round(PICOSECONDS * loads.host),
            disk_token_ps=round(PICOSECONDS * loads.disk),
            transfer_token_ps=round(PICOSECONDS * loads.transfer),
            pool_token_ps=round(PICOSECONDS * loads.pool),
            source=source,
        )

    @property
    def _link_gb_per_second(self) -> float:
        return self.placement.gpu.gpu_link_gb_per_second or self.placement.gpu.host_link_gb_per_second

    def _add_attention(self, layers: AttentionLayers) -> None:
        placement, constants = self.placement, self.constants
        gpus, checked = placement.tensor_parallel_size, 1 + placement.drafts
        multiply_add = 2 / self._flops(layers.arithmetic_dtype, constants.attention_efficiency)
        read, work, least_queries = layers.token_bytes(placement.kv) * self._cached_byte, layers.work(gpus), 0.0
        # An index's keys are multiplied as they are, in a kernel of their own.
        if layers.kind != "index" and placement.kv_dtype == "fp8" and placement.gpu.architecture == "hopper":
            read *= constants.hopper_fp8_slowdown
        if layers.kind != "index" and layers.whole_on_every_gpu:
            tile = constants.latent_heads / (1 if placement.gpu.architecture == "blackwell" else 2)
            least_queries = tile * gpus / layers.heads

        def decoding(queries: int) -> float:
            return np.maximum(read, np.maximum(queries, least_queries) * work.decode * multiply_add)

        # The tokens of a chunk, or a decode's drafts, share their reads, unless each has picked entries of its own.
        pair = decoding(1) if layers.top_k else work.pair * multiply_add
        decode = checked * pair if layers.top_k else decoding(checked)
        if not layers.span:
            self.kv_read += decode
            self.attention_pair += pair
            self.prefix_read += read + constants.idle_queries * pair + work.expansion * multiply_add
        elif layers.span == placement.shape.span:
            self.span_read += decode
            self.span_pair += pair
        else:
            self.request += layers.span * decode
            self._prompt_token += layers.span * pair

    def _forward(self, tokens: Floats) -> Floats:
        """A pass through the layers on one rank, without attention."""
        placement, constants, shape = self.placement, self.constants, self.placement.shape
        gpus, reading = placement.tensor_parallel_size, self._bandwidth * constants.weight_read_efficiency
        # Reading weights and multiplying by them overlap, though not fully where they take about as long.
        multiplying = self._multiplying(placement.dense_work, constants.matmul_efficiency)
        seconds = np.hypot(placement.dense_bytes / reading, multiplying * tokens)
        if placement.expert_bytes and not placement.ranks_step_together:
            seconds += self._experts(tokens)
        quantizes = any(dtype != "bf16" for dtype in placement.dense_work)
        fixed_us = self._overhead * (constants.layer_us + quantizes * constants.quantizing_us)
        link, layer_us = self._link_gb_per_second, fixed_us + 2 * constants.all_reduce_us * math.log2(gpus)
        if gpus > placement.gpu.linked_gpus:
            link, layer_us = min(link, _NETWORK_GB_PER_SECOND), layer_us + 2 * constants.network_us
        # In a ring, each of a layer's two all-reduces sends the hidden state out almost twice.
        sending = 4 * (gpus - 1) / gpus / (1e9 * link * constants.link_efficiency)
        state = shape.hidden_size * _ACTIVATION_BYTES * (constants.activation_passes / self._bandwidth + sending)
        return seconds + shape.layers * (1e-6 * layer_us + state * tokens)

    def _experts(self, tokens: Floats) -> Floats:
        placement, constants, shape = self.placement, self.constants, self.placement.shape
        reached = 1 - (1 - shape.expert_share) ** (tokens**constants.expert_exponent)
        reading = placement.expert_bytes * reached / (self._bandwidth * constants.weight_read_efficiency)
        width = shape.expert_width / (1 if placement.expert_parallel else placement.expert_gpus)
        efficiency = (
            constants.matmul_efficiency * constants.expert_efficiency / (1 + constants.expert_idle_width / width)
        )
        padded = tokens + constants.expert_idle_tokens * reached / shape.expert_share
        routing = 1e-6 * constants.routing_us * self._overhead * shape.experts * shape.layers
        return np.hypot(reading, self._multiplying(placement.expert_work, efficiency) * padded) + routing

    def _drafting(self, requests: Floats) -> Floats:
        """The passes after the first, one for each further draft. Ranks are taken to draft for equally many."""
        if not self._drafter:
            return np.zeros_like(requests)
        each = self._drafter.decode_step(requests) + self._drafter.expert_step(self.placement.ranks * requests)
        return (self.placement.drafts - 1) * each

    def _multiplying(self, work: Mapping[str, float], efficiency: float) -> float:
        return sum(2 * multiply_adds / self._flops(dtype, efficiency) for dtype, multiply_adds in work.items())

    def _flops(self, dtype: str, efficiency: float) -> float:
        peak = self.placement.gpu.flops(dtype)
        return peak * efficiency * (peak / 1e15) ** -self.constants.peak_exponent / self._slowdown
