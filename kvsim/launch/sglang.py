"""SGLang: its defaults, what it refuses, and its flags. `RealEngine` says what each public function must return."""

from typing import NamedTuple

from kvsim.launch.models import (
    COMPRESSED_BLOCK_SIZE,
    common_refusal,
    context_caution,
    exceeds_own_context,
    sparse_cache_is_fp8,
)
from kvsim.launch.service import (
    DRAFT_MODEL,
    FIRST_HOST,
    POOL_MASTER,
    WORKER_PORT,
    GpuFacts,
    Service,
    WorkerGroup,
)
from kvsim.launch.shell import THIS_HOST, FlagValues, ShellCommand, comment
from kvsim.models.shape import Shape
from kvsim.sizes import UNLIMITED

NAME = "SGLang"
VERSION = "1.0.1"

# Defaults

# SGLang has a separate pool for window layers only where there are full-attention layers too.
NEEDS_FULL_LAYERS_TO_DROP_TOKENS = True
# The batch limits follow the GPU's memory.
_SMALL_GPU_BELOW_GIB = 70
_LARGE_GPU_FROM_GIB = 160
# SGLang allows this many running requests for each full context that fits in its cache, within these bounds.
_SEQS_PER_CONTEXT = 512
_MIN_SEQS = 2048
_MAX_SEQS = 4096
# For a model with compressed attention it allows only this many, over all ranks.
_COMPRESSED_SEQS = 256
# The parts of the memory that SGLang keeps free for running steps. Its CUDA graphs really take 1 to 3 GiB.
_FIXED_MIB = 512
_MIB_PER_BATCHED_TOKEN = 1.5
_MIB_PER_GPU = 128
_GRAPHS_MIB = 2048
# On a GPU with more memory than the first figure, SGLang keeps at least the second free.
_MIN_FREE_APPLIES_ABOVE_GIB = 60
_MIN_FREE_GIB = 10
# Where a hybrid model's memory is split: the memory for recurrent states over that for full attention, and the tokens
# that window layers hold over those that full layers hold.
_STATE_MEMORY_RATIO = 0.9
_SPARSE_STATE_MEMORY_RATIO = 0.25
_WINDOW_TOKENS_RATIO = 0.8
_COMPRESSED_WINDOW_TOKENS_RATIO = 0.1


def batch_limits(gpu: GpuFacts, stated_token_budget: int | None = None) -> tuple[int, int]:
    """Return the chunk size and the least limit on running requests. `default_sequences` may raise the second."""
    if gpu.memory_gib < _SMALL_GPU_BELOW_GIB:
        return 4096, _MIN_SEQS
    return (16384 if gpu.memory_gib >= _LARGE_GPU_FROM_GIB else 8192), _MIN_SEQS


def default_sequences(shape: Shape, num_ranks: int, contexts_in_cache: float) -> int:
    """Return the default limit on a rank's running requests, given how many full contexts its cache holds."""
    if "compressed" in shape.layer_kinds:
        return max(_COMPRESSED_SEQS // num_ranks, 1)
    return min(max(int(_SEQS_PER_CONTEXT * contexts_in_cache), _MIN_SEQS), _MAX_SEQS)


def default_memory_share(gpu: GpuFacts, token_budget: int, gpus_stepping_together: int) -> float:
    """Return the value of `--mem-fraction-static`. It covers only weights and cache, so larger steps lower it."""
    free_mib = _FIXED_MIB + _MIB_PER_BATCHED_TOKEN * token_budget + _MIB_PER_GPU * gpus_stepping_together + _GRAPHS_MIB
    free_gib = free_mib / 1024
    if gpu.memory_gib > _MIN_FREE_APPLIES_ABOVE_GIB:
        free_gib = max(free_gib, _MIN_FREE_GIB)
    return max(round(1 - free_gib / gpu.memory_gib, 3), 0)


def defaults_to_fp8_cache(shape: Shape, gpu: GpuFacts) -> bool:
    if sparse_cache_is_fp8(shape, gpu):
        return True
    return gpu.architecture == "blackwell" and (shape.fp8_cache_on_blackwell or "sparse" in shape.layer_kinds)


def graph_tokens(gpu: GpuFacts, num_gpus: int, drafts: int) -> int:
    # SGLang's limit counts requests, each of which decodes one token and its drafts.
    if gpu.memory_gib < _SMALL_GPU_BELOW_GIB:
        num_requests = 128
    elif num_gpus >= 4 or gpu.memory_gib >= _LARGE_GPU_FROM_GIB:
        num_requests = 512
    else:
        num_requests = 256
    return (1 + drafts) * num_requests


def front_end_size(ranks: int) -> tuple[int, int]:
    # Chat requests are tokenized in asyncio's default pool, which has this many threads on a large machine.
    return 1, 32


def host_keeps_copies(gpu: GpuFacts) -> bool:
    return True


class MemorySplit(NamedTuple):
    """How SGLang divides a hybrid model's cache at start-up."""

    full_attention_share: float
    """The share of the memory that the full-attention layers get."""
    flags: FlagValues


def memory_split(
    shape: Shape, slots_per_hybrid_block: int, *, speculates: bool, has_tiers: bool, has_prefill_workers: bool
) -> MemorySplit | None:
    """Return how a model's cache is split, or None if all its layers can share one pool, as they do in the simulator.

    SGLang has one pool with `--enable-unified-memory`. It refuses that for compressed attention, for GLM-5.3's sparse
    attention, and for speculation together with either host memory or prefill workers.
    """
    is_compressed = "compressed" in shape.layer_kinds
    is_sparse = "sparse" in shape.layer_kinds
    can_unify = not (is_compressed or is_sparse) and not (speculates and (has_tiers or has_prefill_workers))
    if can_unify or not slots_per_hybrid_block:
        return None
    if shape.recurrent:
        ratio = _SPARSE_STATE_MEMORY_RATIO if is_sparse else _STATE_MEMORY_RATIO
        return MemorySplit(1 / (1 + ratio), {"--mamba-full-memory-ratio": ratio})
    # The default would give Gemma's windows nine tenths of the memory, so the windows are held to half.
    default_ratio = _COMPRESSED_WINDOW_TOKENS_RATIO if is_compressed else _WINDOW_TOKENS_RATIO
    ratio = min(default_ratio, round(1 / slots_per_hybrid_block, 3))
    return MemorySplit(1 / (1 + ratio * slots_per_hybrid_block), {"--swa-full-tokens-ratio": ratio})


def _memory_split_of(service: Service) -> MemorySplit | None:
    if not service.shape:
        return None
    entry = service.groups[0]
    return memory_split(
        service.shape,
        service.slots_per_hybrid_block,
        speculates=service.speculative_tokens > 0,
        has_tiers=entry.host_blocks > 0 or entry.uses_pool,
        has_prefill_workers=service.has_prefill_workers,
    )


def unifies_memory(service: Service) -> bool:
    """Return whether the service has a hybrid model whose layers all share one pool."""
    return service.slots_per_hybrid_block > 0 and not _memory_split_of(service)


# Refusals

# A checkpoint in fp16 keeps its cache in that type too, for which there is no word but "auto". The kernels
# for latent attention on Blackwell refuse the spelling "bfloat16".
_CACHE_DTYPES = {"bf16": "bf16", "fp16": "auto", "fp8": "fp8_e4m3", "fp4": "nvfp4"}


def refusal(service: Service) -> str:
    if service.rust_frontend or service.renderer_num_workers:
        return "--rust-frontend and --renderer-num-workers are vLLM's settings. Drop them"
    if service.kv_dtype and service.kv_dtype not in _CACHE_DTYPES:
        return f"it does not support a cache in {service.kv_dtype} on a GPU. Choose another --kv-dtype"
    if service.kv_dtype == "fp4":
        is_ordinary = not (service.has_latent_attention or service.slots_per_hybrid_block)
        if not (is_ordinary and service.architecture in ("blackwell", "blackwell-rtx")):
            return "it supports a cache in fp4 only for ordinary attention on Blackwell. Choose another --kv-dtype"
    if any(group.ranks > 1 and not group.ranks_share_experts and group.machines > 1 for group in service.groups):
        return "it does not support a dense model's data-parallel ranks on several machines. Use more --replicas"
    page_size = _page_size(service) or 1
    if service.groups[0].max_num_batched_tokens % page_size:
        return f"its pages have {page_size} tokens. Make --max-num-batched-tokens a multiple of that"
    return common_refusal(service)


# Flags

BOOTSTRAP_PORT = 8998
_MACHINES_PORT = 5000
# The page sizes that every attention kernel either takes, or replaces with its own.
_PAGE_SIZES = (16, 32, 64)
# With a pool but no cache in host memory, transfers pass through a buffer of this many times the GPU's cache.
_BUFFER_RATIO = 1.2


def can_set(setting: str, value: object) -> bool:
    if setting == "admission":
        return value == "longest-prefix"
    eviction_policies = ("policy", "host_policy", "disk_policy", "pool_policy")
    return setting not in (*eviction_policies, "disk", "prefix_cache_retention_interval")


def preparation(service: Service, group: WorkerGroup) -> list[str]:
    lines = context_caution(service)
    if group.uses_pool and not group.host_blocks:
        lines.append(comment(f"Beside the pool, it takes {_BUFFER_RATIO} times its GPUs' cache of RAM, as a buffer"))
    return lines


def worker_command(service: Service, group: WorkerGroup, machine: int) -> ShellCommand:
    environment = {}
    if exceeds_own_context(service):
        environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if group.uses_pool:
        environment["MOONCAKE_MASTER"] = POOL_MASTER
        environment["MOONCAKE_LOCAL_HOSTNAME"] = THIS_HOST
        # SGLang divides this among the GPUs of a rank.
        environment["MOONCAKE_GLOBAL_SEGMENT_SIZE"] = str(int(group.pool_bytes)) if group.pool_bytes else "BYTES"
    flags = {
        "--model-path": service.checkpoint.name,
        "--host": THIS_HOST,
        "--port": WORKER_PORT,
        "--tokenizer-worker-num": service.api_server_count,
        "--tool-call-parser": "auto",
        "--reasoning-parser": "auto",
        # Answers then say how many tokens were cached, which is what a simulation can be checked against.
        "--enable-cache-report": True,
        "--trust-remote-code": service.checkpoint.family.has_own_code,
        "--quantization": service.checkpoint.quantization,
        **_layout_flags(service, group, machine),
        **_cache_flags(service, group),
        **_scheduler_flags(service, group),
        **_speculation_flags(service),
        **_tier_flags(group),
    }
    return ShellCommand(program=("python", "-m", "sglang.launch_server"), flags=flags, environment=environment)


def _layout_flags(service: Service, group: WorkerGroup, machine: int) -> FlagValues:
    flags: FlagValues
    if group.ranks_share_experts:
        # With data-parallel attention, the tensor-parallel size counts the GPUs of all ranks.
        flags = {"--tp-size": group.gpus, "--attn-dp-size": group.ranks}
    else:
        flags = {"--tp-size": group.tensor_parallel_size, "--dp-size": group.ranks if group.ranks > 1 else None}
    if service.expert_parallel:
        flags["--ep-size"] = group.gpus
        # Every GPU must hold the same number of experts, so some are duplicated.
        num_experts = service.shape.experts if service.shape else 0
        flags["--ep-num-redundant-experts"] = -num_experts % group.gpus or None
    if group.machines > 1:
        flags["--nnodes"] = group.machines
        flags["--node-rank"] = machine
        flags["--dist-init-addr"] = f"{FIRST_HOST}:{_MACHINES_PORT}"
    if group.role == "prefill worker":
        flags |= {"--disaggregation-mode": "prefill", "--disaggregation-bootstrap-port": BOOTSTRAP_PORT}
    elif group.role == "decode worker":
        flags["--disaggregation-mode"] = "decode"
    return flags


def _cache_flags(service: Service, group: WorkerGroup) -> FlagValues:
    flags: FlagValues = {
        "--mem-fraction-static": group.memory_share,
        "--kv-cache-dtype": _cache_dtype(service),
        "--max-total-tokens": group.cache_blocks * service.block_size if group.pins_cache_size else None,
    }
    if not service.slots_per_hybrid_block:
        return flags | {"--page-size": _page_size(service)}
    split = _memory_split_of(service)
    return flags | (split.flags if split else {"--enable-unified-memory": True})


def _cache_dtype(service: Service) -> str | None:
    if service.kv_dtype == "bf16" and "compressed" in service.layer_kinds:
        # SGLang's check for these models knows only this spelling.
        return "bfloat16"
    return _CACHE_DTYPES[service.kv_dtype] if service.kv_dtype else None


def _page_size(service: Service) -> int | None:
    """Return the tokens in a page, or None if that depends on the kernel which SGLang picks."""
    if "compressed" in service.layer_kinds:
        return COMPRESSED_BLOCK_SIZE
    if service.slots_per_hybrid_block or service.block_size not in _PAGE_SIZES:
        return None
    return service.block_size


def _scheduler_flags(service: Service, group: WorkerGroup) -> FlagValues:
    flags: FlagValues = {
        "--context-length": service.max_model_len,
        "--chunked-prefill-size": _chunk_size(service, group),
        "--schedule-policy": "lpm" if group.admission == "longest-prefix" else None,
    }
    # With speculation, SGLang would otherwise run at most 48 requests. Ranks that share experts divide the limit.
    if service.limits_sequences or service.speculative_tokens:
        flags["--max-running-requests"] = group.max_num_seqs * (group.ranks if group.ranks_share_experts else 1)
    return flags


def _chunk_size(service: Service, group: WorkerGroup) -> int:
    """Return the chunk size that gives each rank its simulated share, in the whole pages that SGLang demands."""
    page_size = _page_size(service) or max(_PAGE_SIZES)
    rank_tokens = max(group.max_num_batched_tokens // group.ranks // page_size, 1) * page_size
    # SGLang divides the size between the ranks only if they share experts.
    return rank_tokens * group.ranks if group.ranks_share_experts else rank_tokens


def _speculation_flags(service: Service) -> FlagValues:
    if not service.speculative_tokens:
        return {}
    return {
        "--speculative-algorithm": "EAGLE" if service.drafts_itself else "EAGLE3",
        "--speculative-draft-model-path": None if service.drafts_itself else DRAFT_MODEL,
        "--speculative-num-steps": service.speculative_tokens,
        "--speculative-eagle-topk": 1,
        "--speculative-num-draft-tokens": service.speculative_tokens + 1,
    }


def _tier_flags(group: WorkerGroup) -> FlagValues:
    if not (group.host_blocks or group.uses_pool):
        return {}
    ratio = group.host_blocks / group.cache_blocks if group.host_blocks else _BUFFER_RATIO
    return {
        "--enable-hierarchical-cache": True,
        "--hicache-ratio": "RATIO" if group.host_blocks >= UNLIMITED else f"{ratio:.3g}",
        "--hicache-write-policy": "write_back" if group.writes_back else None,
        "--hicache-host-memory-mode": None if group.host_blocks else "buffer_only",
        "--hicache-storage-backend": "mooncake" if group.uses_pool else None,
    }
