"""Mirrors the defaults that vLLM and SGLang choose for a GPU when the user sets nothing."""

from typing import NamedTuple

from kvsim.hardware.gpus import Gpu
from kvsim.hardware.placement import Placement
from kvsim.models.config import Model

# Each value of `--engine`, with the engine's name as it is printed.
ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}

# Both engines choose their batch limits by the GPU's memory.
_SMALL_GPU_BELOW_GIB = 70
_LARGE_GPU_FROM_GIB = 160

_VLLM_MEMORY_SHARE = 0.92
_VLLM_GRAPH_TOKENS = 512

# This is SGLang's floor. It allows more sequences when the cache holds many full-length requests.
_SGLANG_MAX_NUM_SEQS = 2048
# The parts of the memory that SGLang keeps free for running steps. Its CUDA graphs really take 1 to 3 GiB.
_SGLANG_FIXED_MIB = 512
_SGLANG_MIB_PER_BATCHED_TOKEN = 1.5
_SGLANG_MIB_PER_GPU = 128
_SGLANG_GRAPHS_MIB = 2048
# On a GPU with more memory than the first figure, SGLang keeps at least the second free.
_SGLANG_MIN_FREE_APPLIES_ABOVE_GIB = 60
_SGLANG_MIN_FREE_GIB = 10


class BatchLimits(NamedTuple):
    """The most tokens and the most requests that one engine step may schedule."""

    max_num_batched_tokens: int
    max_num_seqs: int


def batch_limits(engine: str, gpu: Gpu) -> BatchLimits:
    """Return the engine's default batch limits on this GPU."""
    is_small = gpu.memory_gib < _SMALL_GPU_BELOW_GIB
    token_budget = 16384 if gpu.memory_gib >= _LARGE_GPU_FROM_GIB else 8192
    if engine == "sglang":
        return BatchLimits(max_num_batched_tokens=4096 if is_small else token_budget, max_num_seqs=_SGLANG_MAX_NUM_SEQS)
    # vLLM treats the A100 as a small GPU, whatever its memory.
    if is_small or "a100" in gpu.name.lower():
        return BatchLimits(max_num_batched_tokens=2048, max_num_seqs=256)
    return BatchLimits(max_num_batched_tokens=token_budget, max_num_seqs=1024)


def default_memory_share(placement: Placement, token_budget: int) -> float:
    """Return the share of each GPU's memory that the engine uses by default.

    vLLM's share (`--gpu-memory-utilization`) includes the memory for running steps. SGLang's (`--mem-fraction-static`)
    covers only the weights and the cache, so it shrinks as the token budget grows.
    """
    if placement.engine != "sglang":
        return _VLLM_MEMORY_SHARE
    memory_gib = placement.gpu.memory_gib
    free_mib = (
        _SGLANG_FIXED_MIB
        + _SGLANG_MIB_PER_BATCHED_TOKEN * token_budget
        + _SGLANG_MIB_PER_GPU * placement.gpus_stepping_together
        + _SGLANG_GRAPHS_MIB
    )
    free_gib = free_mib / 1024
    if memory_gib > _SGLANG_MIN_FREE_APPLIES_ABOVE_GIB:
        free_gib = max(free_gib, _SGLANG_MIN_FREE_GIB)
    return max(round(1 - free_gib / memory_gib, 3), 0)


def defaults_to_fp8_cache(engine: str, model: Model, gpu: Gpu) -> bool:
    """Return True if the user gave no `--kv-dtype`, and the engine then picks fp8 for this model on this GPU."""
    if not model.shape or model.kv_dtype_given or gpu.architecture != "blackwell":
        return False
    return model.shape.fp8_cache_on_blackwell or (engine == "sglang" and "sparse" in model.shape.layer_kinds)


def graph_tokens(placement: Placement) -> int:
    """Return the tokens in the largest batch of decodes for which the engine captures a CUDA graph."""
    if placement.engine != "sglang":
        return _VLLM_GRAPH_TOKENS
    # SGLang's limit counts requests, each of which decodes one token and its drafts.
    if placement.gpu.memory_gib < _SMALL_GPU_BELOW_GIB:
        num_requests = 128
    elif placement.expert_gpus >= 4 or placement.gpu.memory_gib >= _LARGE_GPU_FROM_GIB:
        num_requests = 512
    else:
        num_requests = 256
    return (1 + placement.drafts) * num_requests
