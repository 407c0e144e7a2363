"""What vLLM and SGLang choose for a GPU, where the user does not."""

from kvsim.hardware.gpus import Gpu
from kvsim.hardware.placement import Placement
from kvsim.models.config import Model

ENGINES = {"vllm": "vLLM", "sglang": "SGLang"}
_VLLM_MEMORY_SHARE = 0.92
# It allows more where the cache holds many contexts.
_SGLANG_LEAST_SEQUENCES = 2048
# It takes 1 to 3 GiB.
_SGLANG_GRAPHS_MIB = 2048


def batch_limits(engine: str, gpu: Gpu) -> tuple[int, int]:
    """The tokens and the sequences of a step. Both engines go by memory, and vLLM singles out the A100."""
    budget = 8192 if gpu.memory_gib < 160 else 16384
    if engine == "sglang":
        return 4096 if gpu.memory_gib < 70 else budget, _SGLANG_LEAST_SEQUENCES
    return (2048, 256) if gpu.memory_gib < 70 or "a100" in gpu.name.lower() else (budget, 1024)


def memory_share(placement: Placement, budget: int) -> float:
    """Under SGLang, that of weights and cache alone."""
    if placement.engine != "sglang":
        return _VLLM_MEMORY_SHARE
    memory_gib = placement.gpu.memory_gib
    gpus = placement.expert_gpus if placement.ranks_step_together else placement.tensor_parallel_size
    kept_gib = (512 + 1.5 * budget + 128 * gpus + _SGLANG_GRAPHS_MIB) / 1024
    return max(round(1 - max(kept_gib, 10 if memory_gib > 60 else 0) / memory_gib, 3), 0)


def takes_fp8_cache(engine: str, model: Model, gpu: Gpu) -> bool:
    if not model.shape or model.kv_dtype_given or gpu.architecture != "blackwell":
        return False
    return model.shape.fp8_cache_on_blackwell or (engine == "sglang" and "sparse" in model.shape.layer_kinds)


def graph_tokens(placement: Placement) -> int:
    """The largest batch of decodes that is recorded as a graph. SGLang counts requests, and vLLM tokens."""
    if placement.engine != "sglang":
        return 512
    roomy = placement.expert_gpus >= 4 or placement.gpu.memory_gib >= 160
    return (1 + placement.drafts) * (128 if placement.gpu.memory_gib < 70 else 512 if roomy else 256)
