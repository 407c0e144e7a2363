"""Computes the time of an engine step from a model's shape and a GPU's data sheet.

This is a roofline model: each part of a step is limited by reading memory or by arithmetic, whichever is slower. Where
the two overlap, their times are combined with `np.hypot`. That gives about the larger of the two, and somewhat more
when they are close, since the overlap is never perfect. docs/hardware.md explains the formula and gives its errors.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import NDArray

from kvsim.hardware.constants import Constants
from kvsim.hardware.links import CARD_GB_PER_SECOND, load_seconds
from kvsim.hardware.placement import Placement
from kvsim.hardware.step_time import PICOSECONDS, StepTime
from kvsim.launch.engines import ENGINES
from kvsim.models.layers import AttentionLayers, RecurrentLayers

Floats = NDArray[np.float64]

_MICROSECOND = 1e-6
_BYTES_PER_ACTIVATION = 2
_FLOPS_PER_MULTIPLY_ADD = 2
# The peak at which the fitted efficiencies hold as they stand: 1,000 TFLOPS.
_REFERENCE_PEAK_FLOPS = 1e15
# With tensor parallelism, one follows a layer's attention and one follows its feed-forward part.
_ALL_REDUCES_PER_LAYER = 2
# This is assumed: a machine has eight network cards of 400 Gb/s, and a ring all-reduce uses them all at once.
_NETWORK_GB_PER_SECOND = 400
# The tables of step times end at these sizes. A larger step is limited by arithmetic, so its time grows linearly.
_MAX_TABLE_REQUESTS = 2048
_MAX_TABLE_TOKENS = 16384


class Roofline:
    """The step-time formula for one placement, in seconds.

    The methods `decode_step`, `prefill_step` and `expert_step` give the part of a step's time that depends only on how
    many tokens it has. The public attributes give the rest. Each is the coefficient that `StepTime` documents under
    the same name, such as `kv_read` for `kv_read_ps`.

    A fit passes a column of trial values for each constant, so all arithmetic on constants must broadcast. That is why
    this class uses `np.maximum` and never branches on a constant.
    """

    def __init__(self, placement: Placement, constants: Constants) -> None:
        self.placement = placement
        self.constants = constants

        architecture = placement.gpu.architecture
        self._kernel_slowdown = constants.cdna_slowdown if architecture == "cdna" else 1
        self._fixed_cost_factor = constants.blackwell_overhead if architecture == "blackwell" else self._kernel_slowdown
        self._memory_bytes_per_second = 1e9 * placement.gpu.memory_gb_per_second / self._kernel_slowdown
        self._weight_bytes_per_second = self._memory_bytes_per_second * constants.weight_read_efficiency
        self._seconds_per_cache_byte = 1 / self._memory_bytes_per_second / constants.kv_read_efficiency

        front_us = constants.sglang_front_us if placement.engine == "sglang" else constants.front_us
        self.front = _MICROSECOND * front_us
        self.handover = _MICROSECOND * constants.handover_us
        self.front_token = _MICROSECOND * constants.tokenizing_us

        # Each group of layers adds its costs to these.
        self.request = _MICROSECOND * constants.request_us
        self.kv_read = 0.0
        self.attention_pair = 0.0
        self.prefix_read = 0.0
        self.span_read = 0.0
        self.span_pair = 0.0
        self._seconds_per_prefill_token = 0.0
        for attention_layers in placement.shape.attention:
            self._add_attention_costs(attention_layers)
        for recurrent_layers in placement.shape.recurrent:
            self._add_recurrent_costs(recurrent_layers)

        self._drafter = Roofline(placement.drafter, constants) if placement.drafts else None
        if self._drafter:
            self._add_drafting_costs(self._drafter)

    def decode_step(self, tokens: Floats) -> Floats:
        """Return the time of a step that only decodes, without attention, for each number of tokens."""
        num_requests = tokens / (1 + self.placement.drafts)
        return self._forward_pass(tokens) + self._speculation(num_requests)

    def prefill_step(self, tokens: Floats) -> Floats:
        """Return the time of a step that includes a prefill, without attention, for each number of tokens."""
        # Such a step has no CUDA graph, so the CPU launches each kernel while the GPU works on earlier ones.
        cpu_seconds = _MICROSECOND * self.constants.launch_us * self._kernel_slowdown * self.placement.shape.layers
        gpu_seconds = self._forward_pass(tokens) + self._seconds_per_prefill_token * tokens
        return np.hypot(gpu_seconds, cpu_seconds) + self._speculation(np.ones(1))

    def expert_step(self, tokens: Floats) -> Floats:
        """Return the time of the experts that data-parallel ranks share, for each total of all ranks' tokens.

        If the ranks do not step together this is 0, and `decode_step` and `prefill_step` include the experts.
        """
        if not self.placement.ranks_step_together:
            return np.zeros_like(tokens)
        return self._routed_experts(tokens) + self.placement.shape.layers * self._exchange_per_layer(tokens)

    def step_time(self, source: str) -> StepTime:
        """Return the formula as the tables and whole picoseconds that the simulated engine uses.

        `source` is the statement of where the times come from, which outputs print.
        """
        placement = self.placement
        loads = load_seconds(placement)
        max_decode_tokens = min(_MAX_TABLE_REQUESTS * (1 + placement.drafts), _MAX_TABLE_TOKENS)
        graph_tokens = ENGINES[placement.engine].graph_tokens(placement.gpu, placement.expert_gpus, placement.drafts)
        return StepTime(
            decode_step_ps=_tabulate(self.decode_step, max_decode_tokens),
            prefill_step_ps=_tabulate(self.prefill_step, _MAX_TABLE_TOKENS),
            expert_step_ps=_tabulate(self.expert_step, _MAX_TABLE_TOKENS) if placement.ranks_step_together else None,
            graph_tokens=graph_tokens if placement.ranks_step_together else 0,
            request_ps=round(PICOSECONDS * self.request),
            kv_read_ps=round(PICOSECONDS * self.kv_read),
            attention_pair_ps=round(PICOSECONDS * self.attention_pair),
            prefix_read_ps=round(PICOSECONDS * self.prefix_read),
            span=placement.shape.span,
            span_read_ps=round(PICOSECONDS * self.span_read),
            span_pair_ps=round(PICOSECONDS * self.span_pair),
            front_ps=round(PICOSECONDS * self.front),
            front_token_ps=round(PICOSECONDS * self.front_token),
            handover_ps=round(PICOSECONDS * self.handover),
            schedules_ahead=True,
            host_token_ps=round(PICOSECONDS * loads.host),
            disk_token_ps=round(PICOSECONDS * loads.disk),
            transfer_token_ps=round(PICOSECONDS * loads.transfer),
            pool_token_ps=round(PICOSECONDS * loads.pool),
            source=source,
        )

    # The costs that depend on each request and its context.

    def _add_attention_costs(self, layers: AttentionLayers) -> None:
        """Add what a group of attention layers costs for each token of context."""
        placement = self.placement
        work = layers.work(placement.tensor_parallel_size)
        flops = self._achieved_flops(layers.arithmetic_dtype, self.constants.attention_efficiency)
        multiply_add_seconds = _FLOPS_PER_MULTIPLY_ADD / flops
        read_seconds = self._cached_token_read_seconds(layers)
        min_queries = self._min_decode_queries(layers)

        def decode_kernel_seconds(num_queries: int) -> float:
            """Return the time for this many query tokens to attend to one cached token, which is read once."""
            return np.maximum(read_seconds, np.maximum(num_queries, min_queries) * work.decode * multiply_add_seconds)

        queries_per_decode = 1 + placement.drafts
        if layers.top_k:
            # In sparse attention each query picks its own entries, so queries cannot share their reads.
            pair_seconds = decode_kernel_seconds(1)
            decode_seconds = queries_per_decode * pair_seconds
        else:
            pair_seconds = work.pair * multiply_add_seconds
            decode_seconds = decode_kernel_seconds(queries_per_decode)

        if not layers.span:
            self.kv_read += decode_seconds
            expansion_seconds = 0.0
            if work.expansion:
                slowdown = self._latent_prefill_slowdown
                pair_seconds = slowdown * pair_seconds
                expansion_seconds = slowdown * (
                    work.expansion * multiply_add_seconds + self._copying_seconds(work.pair)
                )
            self.attention_pair += pair_seconds
            self.prefix_read += read_seconds + self.constants.idle_queries * pair_seconds + expansion_seconds
        elif layers.span == placement.shape.span:
            self.span_read += decode_seconds
            self.span_pair += pair_seconds
        else:
            # `StepTime` has terms for the longest span only. A shorter span is taken to be always full.
            self.request += layers.span * decode_seconds
            self._seconds_per_prefill_token += layers.span * pair_seconds

    def _copying_seconds(self, expanded_numbers: float) -> float:
        """Return the time to write, join and read again the keys and values that one latent entry expands into."""
        expanded_bytes = expanded_numbers * _BYTES_PER_ACTIVATION
        return self.constants.expansion_passes * expanded_bytes / self._memory_bytes_per_second

    @property
    def _latent_prefill_slowdown(self) -> float:
        """How many times longer a prefill's latent attention takes on this GPU, beyond the slowdown of all kernels."""
        if self.placement.gpu.architecture not in ("cdna", "cdna4"):
            return 1
        return self.constants.amd_latent_slowdown / self._kernel_slowdown

    def _cached_token_read_seconds(self, layers: AttentionLayers) -> float:
        """Return the time to read what these layers have cached of one token."""
        placement = self.placement
        seconds = layers.token_bytes(placement.kv) * self._seconds_per_cache_byte
        # An index has a kernel of its own, which multiplies fp8 keys without converting them.
        if layers.kind != "index" and placement.kv_dtype == "fp8" and placement.gpu.architecture == "hopper":
            seconds *= self.constants.hopper_fp8_slowdown
        return seconds

    def _min_decode_queries(self, layers: AttentionLayers) -> float:
        """Return how many query tokens fill one tile of a latent decode kernel, or 0 for other kernels.

        A decode with fewer queries takes just as long, since the kernel computes the whole tile.
        """
        if layers.kind == "index" or not layers.whole_on_every_gpu:
            return 0.0
        heads_per_tile = self.constants.latent_heads
        if self.placement.gpu.architecture != "blackwell":
            heads_per_tile = heads_per_tile / 2
        return heads_per_tile * self.placement.tensor_parallel_size / layers.heads

    def _add_recurrent_costs(self, layers: RecurrentLayers) -> None:
        """Add what a group of recurrent layers costs for each request, and for each token of a prefill."""
        num_gpus = self.placement.tensor_parallel_size
        # A step reads a request's state once. It then writes one state for the next token and one for each draft,
        # since any of them may be the last that is accepted.
        num_state_transfers = 2 + self.placement.drafts
        self.request += num_state_transfers * layers.state_bytes(num_gpus) * self._seconds_per_cache_byte
        flops = self._achieved_flops("bf16", self.constants.attention_efficiency)
        self._seconds_per_prefill_token += _FLOPS_PER_MULTIPLY_ADD * layers.work(num_gpus) / flops

    def _add_drafting_costs(self, drafter: "Roofline") -> None:
        """Add what the passes that produce drafts cost for each request, and for each token of its context."""
        self.request += self.placement.drafts * drafter.request
        # The shape includes the drafting layer, so the first draft's attention has been counted already.
        num_later_passes = self.placement.drafts - 1
        self.kv_read += num_later_passes * drafter.kv_read
        self.span_read += num_later_passes * drafter.span_read

    # The costs that depend only on the number of tokens in the step.

    def _forward_pass(self, tokens: Floats) -> Floats:
        """Return the time of one rank's pass through all layers, without attention or experts that ranks share."""
        placement = self.placement
        read_seconds = placement.dense_bytes / self._weight_bytes_per_second
        matmul_seconds = self._matmul_seconds_per_token(placement.dense_work, self.constants.matmul_efficiency) * tokens
        seconds = np.hypot(read_seconds, matmul_seconds)
        if placement.expert_bytes and not placement.ranks_step_together:
            seconds += self._routed_experts(tokens)
        return seconds + placement.shape.layers * self._overhead_per_layer(tokens)

    def _overhead_per_layer(self, tokens: Floats) -> Floats:
        """Return a layer's time outside its matrix products: fixed costs, moving hidden states, and all-reduces."""
        placement = self.placement
        constants = self.constants
        num_gpus = placement.tensor_parallel_size

        kernels_us = constants.layer_us
        if any(dtype != "bf16" for dtype in placement.dense_work):
            kernels_us = kernels_us + constants.quantizing_us
        all_reduces_us = _ALL_REDUCES_PER_LAYER * constants.all_reduce_us * math.log2(num_gpus)
        fixed_us = self._fixed_cost_factor * kernels_us + all_reduces_us
        link_gb_per_second = self._link_gb_per_second
        if num_gpus > placement.gpu.linked_gpus:
            link_gb_per_second = min(link_gb_per_second, _NETWORK_GB_PER_SECOND)
            fixed_us = fixed_us + _ALL_REDUCES_PER_LAYER * constants.network_us

        # In a ring all-reduce over n GPUs, each GPU sends every byte 2 (n - 1) / n times.
        num_sends = _ALL_REDUCES_PER_LAYER * 2 * (num_gpus - 1) / num_gpus
        link_seconds_per_byte = num_sends / (1e9 * link_gb_per_second * constants.link_efficiency)
        memory_seconds_per_byte = constants.activation_passes / self._memory_bytes_per_second
        hidden_state_bytes = placement.shape.hidden_size * _BYTES_PER_ACTIVATION
        seconds_per_token = hidden_state_bytes * (memory_seconds_per_byte + link_seconds_per_byte)
        return _MICROSECOND * fixed_us + seconds_per_token * tokens

    def _routed_experts(self, tokens: Floats) -> Floats:
        """Return the time, over all layers, to route tokens, read the experts that they reach, and multiply."""
        placement = self.placement
        constants = self.constants
        shape = placement.shape

        share_reached = 1 - (1 - shape.expert_share) ** (tokens**constants.expert_exponent)
        read_seconds = placement.expert_bytes * share_reached / self._weight_bytes_per_second

        width_per_gpu = shape.expert_width if placement.expert_parallel else shape.expert_width / placement.expert_gpus
        thin_slice_slowdown = 1 + constants.expert_idle_width / width_per_gpu
        efficiency = constants.matmul_efficiency * constants.expert_efficiency / thin_slice_slowdown
        padded_tokens = tokens + constants.expert_idle_tokens * share_reached / shape.expert_share
        matmul_seconds = self._matmul_seconds_per_token(placement.expert_work, efficiency) * padded_tokens

        routing_seconds = _MICROSECOND * constants.routing_us * self._fixed_cost_factor * shape.experts * shape.layers
        return np.hypot(read_seconds, matmul_seconds) + routing_seconds

    def _exchange_per_layer(self, tokens: Floats) -> Floats:
        """Return the time for ranks to send their tokens' hidden states to each other's experts, and get them back."""
        placement = self.placement
        link_gb_per_second = self._link_gb_per_second
        fixed_us = self.constants.exchange_us
        if placement.spans_machines:
            link_gb_per_second = min(link_gb_per_second, CARD_GB_PER_SECOND)
            fixed_us = fixed_us + 2 * self.constants.network_us
        round_trip_bytes = 2 * placement.shape.hidden_size * _BYTES_PER_ACTIVATION
        bytes_per_token = round_trip_bytes * placement.ranks_served / placement.ranks
        bytes_per_second = 1e9 * link_gb_per_second * self.constants.link_efficiency
        return _MICROSECOND * fixed_us + bytes_per_token * tokens / bytes_per_second

    def _speculation(self, num_requests: Floats) -> Floats:
        """Return the time to accept or reject the last step's drafts, and to produce every new one but the first.

        The first is part of the model's own forward pass. All data-parallel ranks are taken to draft for the same
        number of requests.
        """
        if not self._drafter:
            return np.zeros_like(num_requests)
        requests_of_all_ranks = self.placement.ranks * num_requests
        pass_seconds = self._drafter.decode_step(num_requests) + self._drafter.expert_step(requests_of_all_ranks)
        return (self.placement.drafts - 1) * pass_seconds + _MICROSECOND * self.constants.verifying_us

    # The speeds that the GPU reaches.

    @property
    def _link_gb_per_second(self) -> float:
        """The speed at which the GPUs of one machine talk to each other."""
        return self.placement.gpu.gpu_link_gb_per_second or self.placement.gpu.host_link_gb_per_second

    def _matmul_seconds_per_token(self, multiply_adds_by_dtype: Mapping[str, float], efficiency: float) -> float:
        """Return the time that one token's multiply-adds take."""
        return sum(
            _FLOPS_PER_MULTIPLY_ADD * multiply_adds / self._achieved_flops(dtype, efficiency)
            for dtype, multiply_adds in multiply_adds_by_dtype.items()
        )

    def _achieved_flops(self, dtype: str, efficiency: float) -> float:
        """Return the operations a second that a kernel of this efficiency reaches with numbers of this type."""
        peak = self.placement.gpu.flops(dtype)
        peak_factor = (peak / _REFERENCE_PEAK_FLOPS) ** -self.constants.peak_exponent
        return peak * efficiency * peak_factor / self._kernel_slowdown


def _tabulate(step_seconds: Callable[[Floats], Floats], max_tokens: int) -> NDArray[np.int64]:
    """Return a step's time in whole picoseconds, for every number of tokens from 0 to `max_tokens`."""
    return (PICOSECONDS * step_seconds(np.arange(max_tokens + 1.0))).astype(np.int64)
