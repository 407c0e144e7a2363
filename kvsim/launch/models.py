"""What holds for a model under either engine: the GPUs and the settings that it cannot have, and its context."""

from kvsim.launch.service import GpuFacts, Service
from kvsim.launch.shell import comment
from kvsim.models.shape import Shape

# The tokens in a block of DeepSeek V4's cache, whatever the engine's usual block size.
COMPRESSED_BLOCK_SIZE = 256


def common_refusal(service: Service) -> str:
    """Return why neither engine would start this model as it was simulated, or "" if both might."""
    kinds = service.layer_kinds & {"sparse", "compressed"}
    # Both engines use FlashMLA for these.
    if kinds and service.architecture in ("ampere", "ada"):
        return f"its kernels for {min(kinds)} attention need a Hopper or Blackwell GPU. Choose another --gpu"
    if service.speculative_tokens and service.shape and service.shape.shares_compressed_entries:
        return "it supports only DSpark's drafts for this model, which kvsim cannot simulate. Drop --speculative-tokens"
    return ""


def sparse_cache_is_fp8(shape: Shape, gpu: GpuFacts) -> bool:
    """Return whether the model has sparse attention on a GPU whose only kernel for that reads an fp8 cache."""
    return gpu.architecture == "blackwell-rtx" and "sparse" in shape.layer_kinds


def exceeds_own_context(service: Service) -> bool:
    """Return whether the context limit is above the checkpoint's, which an engine allows only if it is told to."""
    own_limit = service.checkpoint.context_length
    return bool(own_limit and service.max_model_len and service.max_model_len > own_limit)


def context_caution(service: Service) -> list[str]:
    """Return a comment if the checkpoint must be extended to serve the context that was simulated."""
    if not exceeds_own_context(service):
        return []
    return [
        comment(
            f"The model's config allows only {service.checkpoint.context_length:,} tokens. Add the RoPE scaling that "
            "its model card gives for a longer context, or longer requests will fail"
        )
    ]
