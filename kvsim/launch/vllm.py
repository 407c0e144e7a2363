"""vLLM: its defaults, what it refuses, and its flags. `RealEngine` says what each public function must return."""

import math

from kvsim.launch import plugin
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
    GIB,
    POOL_MASTER,
    WORKER_PORT,
    GpuFacts,
    Service,
    WorkerGroup,
)
from kvsim.launch.shell import THIS_HOST, FlagValues, ShellCommand, comment, write_json_file
from kvsim.models.shape import Shape

NAME = "vLLM"
VERSION = "0.36.0"

# Defaults

BLOCK_SIZE = 64
NEEDS_FULL_LAYERS_TO_DROP_TOKENS = False
# The batch limits follow the GPU's memory.
_SMALL_GPU_BELOW_GIB = 70
_LARGE_GPU_FROM_GIB = 160
# Left to itself, vLLM uses this share only with some cache connectors, and otherwise all memory that it finds free.
# The logs that kvsim's sizes are fitted to have this share, so the command pins it.
_MEMORY_SHARE = 0.92
_GRAPH_TOKENS = 512
_AMD_ARCHITECTURES = ("cdna", "cdna4")
_RENDERER_WORKERS = 4
# The Rust front end is one process with a pool of threads. The number of cores that it finds free is assumed.
RUST_FRONTEND_THREADS = 16
# Its processor time for a long cached prompt, as a share of the Python front end's. Both include the engine's hashing.
RUST_FRONTEND_TIME_SHARE = 0.18
# A real cache may be somewhat smaller than kvsim's estimate, so a limit that depends on its size leaves this margin.
_SAFE_SHARE_OF_BLOCKS = 0.8


def batch_limits(gpu: GpuFacts, stated_token_budget: int | None = None) -> tuple[int, int]:
    # vLLM treats the A100 as a small GPU, whatever its memory.
    if gpu.memory_gib < _SMALL_GPU_BELOW_GIB or "a100" in gpu.name.lower():
        token_budget = 2048
        sequences = 256
    else:
        token_budget = 16384 if gpu.memory_gib >= _LARGE_GPU_FROM_GIB else 8192
        sequences = 1024
    return token_budget, min(sequences, stated_token_budget or token_budget)


def default_memory_share(gpu: GpuFacts, token_budget: int, gpus_stepping_together: int) -> float:
    """Return the value of `--gpu-memory-utilization`, which includes the memory for running steps."""
    return _MEMORY_SHARE


def defaults_to_fp8_cache(shape: Shape, gpu: GpuFacts) -> bool:
    return (gpu.architecture == "blackwell" and shape.fp8_cache_on_blackwell) or sparse_cache_is_fp8(shape, gpu)


def graph_tokens(gpu: GpuFacts, num_gpus: int, drafts: int) -> int:
    return _GRAPH_TOKENS


def front_end_size(ranks: int) -> tuple[int, int]:
    return ranks, _RENDERER_WORKERS


def host_keeps_copies(gpu: GpuFacts) -> bool:
    return gpu.architecture in _AMD_ARCHITECTURES


def safe_recurrent_sequences(cache_blocks: int) -> int:
    """Return a round `--max-num-seqs` with which a recurrent model starts, given the blocks in a rank's cache."""
    return 1 << int(math.log2(max(_SAFE_SHARE_OF_BLOCKS * cache_blocks, 1)))


# Refusals

_CACHE_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": "fp8",
    "int8": "int8_per_token_head",
    "fp4": "nvfp4",
    "int4": "int4_per_token_head",
}
# The numbers in a head's key and value together, at the head size that FlashInfer's older kernel misreads in fp4.
_NARROW_HEAD_WIDTH = 2 * 64


def refusal(service: Service) -> str:
    if service.rust_frontend and ((service.api_server_count or 1) > 1 or service.renderer_num_workers):
        return (
            "its Rust front end is one process with its own threads. Drop --api-server-count and --renderer-num-workers"
        )
    return (
        common_refusal(service)
        or _cache_refusal(service)
        or _recurrent_refusal(service)
        or _retention_refusal(service)
        or _batch_refusal(service)
    )


def _cache_refusal(service: Service) -> str:
    """Return why no attention kernel can run this model with this cache on this GPU, or "" if one can."""
    is_latent = service.has_latent_attention
    architecture = service.architecture
    dtype = service.kv_dtype
    if dtype and dtype not in _CACHE_DTYPES:
        return f"it does not support a cache in {dtype}. Choose another --kv-dtype"
    if is_latent and dtype in ("int8", "int4", "fp4"):
        return f"its kernels for latent attention do not support a cache in {dtype}. Choose another --kv-dtype"
    is_amd = architecture in _AMD_ARCHITECTURES
    if dtype == "fp4" and is_amd:
        return "it supports a cache in fp4 only on NVIDIA's GPUs. Choose another --kv-dtype"
    head_widths = {layers.cached_width for layers in service.shape.attention} if service.shape else set()
    if dtype == "fp4" and _NARROW_HEAD_WIDTH in head_widths and architecture not in ("blackwell", None):
        return "its kernel on this GPU does not support a cache in fp4 for heads of size 64. Choose another --kv-dtype"
    if dtype != "fp8" and service.shape and service.gpu and sparse_cache_is_fp8(service.shape, service.gpu):
        return "its kernel for sparse attention on this GPU supports only an fp8 cache. Give --kv-dtype fp8"
    if "compressed" in service.layer_kinds and dtype != "fp8" and architecture and not is_amd:
        return "its default kernels for compressed attention support only an fp8 cache. Give --kv-dtype fp8"
    if architecture == "ampere" and dtype == "fp8" and (is_latent or service.checkpoint.family.needs_triton_on_ampere):
        return (
            "on Ampere only Triton's kernel runs this model's attention, and it does not support an fp8 cache there. "
            "Give --kv-dtype bf16, or choose another --gpu"
        )
    return ""


def _recurrent_refusal(service: Service) -> str:
    if "recurrent" not in service.layer_kinds:
        return ""
    if service.retention_interval:
        return "it does not support a retention interval for a recurrent model. Drop --prefix-cache-retention-interval"
    for group in service.groups:
        if group.max_num_seqs > group.cache_blocks:
            return (
                f"a recurrent model needs a cache block for each of its {group.max_num_seqs:,} sequences, and there "
                f"are {group.cache_blocks:,}. Give --max-num-seqs {safe_recurrent_sequences(group.cache_blocks)}"
            )
    return ""


def _retention_refusal(service: Service) -> str:
    """Return why compressed attention cannot have this interval, or "". Its blocks are larger than simulated ones."""
    if not (service.shape and "compressed" in service.layer_kinds):
        return ""
    block_size = COMPRESSED_BLOCK_SIZE
    if service.shape.shares_compressed_entries:
        block_size = 64 if service.architecture == "hopper" else 128
    if service.retention_interval % block_size:
        return f"its blocks for this model have {block_size} tokens. Make the retention interval a multiple of that"
    return ""


def _batch_refusal(service: Service) -> str:
    for group in service.groups:
        if group.max_num_seqs > group.max_num_batched_tokens:
            return (
                f"a step of {group.max_num_batched_tokens:,} tokens cannot run {group.max_num_seqs:,} sequences. "
                "Lower --max-num-seqs, or raise --max-num-batched-tokens"
            )
    return ""


# Flags

_POOL_FILE = "mooncake.json"
_NIXL_PORT = 5600
# Every attention kernel takes blocks that are a multiple of this.
_BLOCK_MULTIPLE = 16


def can_set(setting: str, value: object) -> bool:
    eviction_policies = ("policy", "host_policy", "disk_policy", "pool_policy")
    # The `lazy_offload` of SimpleCPUOffloadConnector is no write-back, since it keeps the copy of a loaded block.
    return setting not in (*eviction_policies, "write_policy", "admission", "disk")


def preparation(service: Service, group: WorkerGroup) -> list[str]:
    lines = context_caution(service)
    if plugin.is_used(service):
        lines.append(comment(plugin.CAUTION))
    if group.host_bytes:
        gib = math.ceil(group.host_bytes * group.ranks / group.machines / GIB)
        lines.append(comment(f"The cache in host memory needs {gib:,} GiB of /dev/shm"))
    if group.uses_pool:
        # Each GPU's process gives the pool a segment of its own.
        segment_bytes = int(group.pool_bytes / group.tensor_parallel_size) if group.pool_bytes else "BYTES"
        config = {
            "master_server_address": POOL_MASTER,
            "metadata_server": "P2PHANDSHAKE",
            "global_segment_size": segment_bytes,
        }
        lines.append(write_json_file(_POOL_FILE, config))
    return lines


def worker_command(service: Service, group: WorkerGroup, machine: int) -> ShellCommand:
    environment = {}
    if exceeds_own_context(service):
        environment["VLLM_ALLOW_LONG_MAX_MODEL_LEN"] = "1"
    if service.rust_frontend and machine == 0:
        environment["VLLM_USE_RUST_FRONTEND"] = "1"
    if group.uses_pool:
        environment["MOONCAKE_CONFIG_PATH"] = _POOL_FILE
    if service.has_prefill_workers:
        # By default NIXL listens on localhost, where the other workers cannot reach it.
        environment["VLLM_NIXL_SIDE_CHANNEL_HOST"] = THIS_HOST
        environment["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(_NIXL_PORT)
    family = service.checkpoint.family
    flags = {
        # Only a worker's first machine takes requests.
        **(_api_flags(service) if machine == 0 else {"--headless": True}),
        "--trust-remote-code": family.has_own_code,
        "--quantization": service.checkpoint.quantization,
        **_layout_flags(service, group, machine),
        **_cache_flags(service, group),
        "--max-model-len": _context_limit(service, group),
        "--max-num-batched-tokens": group.max_num_batched_tokens,
        "--max-num-seqs": group.max_num_seqs,
        # vLLM would raise a default token budget that cannot hold a video, and refuses a stated one.
        "--limit-mm-per-prompt": {"video": 0} if group.max_num_batched_tokens < family.video_tokens else None,
        "--speculative-config": _speculation(service),
        **_connector_flags(group),
    }
    if plugin.is_used(service):
        flags |= plugin.flags(service.rules, service.shape)
    return ShellCommand(program=("vllm", "serve", service.checkpoint.name), flags=flags, environment=environment)


def _api_flags(service: Service) -> FlagValues:
    """Return the flags of the API server. Without the parser of tool calls, it refuses every request that has tools."""
    family = service.checkpoint.family
    return {
        "--host": THIS_HOST,
        "--port": WORKER_PORT,
        "--api-server-count": service.api_server_count,
        "--renderer-num-workers": service.renderer_num_workers,
        "--enable-auto-tool-choice": True,
        "--tool-call-parser": family.vllm_tool_parser,
        "--reasoning-parser": family.vllm_reasoning_parser,
        # Answers then say how many tokens were cached, which is what a simulation can be checked against.
        "--enable-prompt-tokens-details": True,
    }


def _layout_flags(service: Service, group: WorkerGroup, machine: int) -> FlagValues:
    flags: FlagValues = {
        "--tensor-parallel-size": group.tensor_parallel_size,
        "--data-parallel-size": group.ranks if group.ranks > 1 else None,
        "--enable-expert-parallel": service.expert_parallel,
    }
    if group.machines > 1:
        flags |= {"--nnodes": group.machines, "--node-rank": machine, "--master-addr": FIRST_HOST}
    return flags


def _cache_flags(service: Service, group: WorkerGroup) -> FlagValues:
    # The kernels for latent attention have block sizes of their own.
    can_choose_block = service.block_size % _BLOCK_MULTIPLE == 0 and not service.has_latent_attention
    return {
        "--gpu-memory-utilization": group.memory_share,
        "--kv-cache-dtype": _CACHE_DTYPES[service.kv_dtype] if service.kv_dtype else None,
        "--block-size": service.block_size if can_choose_block and service.block_size != BLOCK_SIZE else None,
        # vLLM keeps one block for itself.
        "--num-gpu-blocks-override": group.cache_blocks + 1 if group.pins_cache_size else None,
        "--prefix-cache-retention-interval": service.retention_interval if service.slots_per_hybrid_block else None,
        # By default vLLM keeps DeepSeek V4.1's windows out of the prefix cache, and computes them again after a hit.
        "--no-swa-bounded-replay": bool(service.shape and service.shape.shares_compressed_entries),
    }


def _context_limit(service: Service, group: WorkerGroup) -> int | None:
    """Return the value of `--max-model-len`, or None for the model's own.

    vLLM will not start with a cache that cannot hold the longest request. The simulation rejects such requests too.
    """
    context = service.max_model_len or service.checkpoint.context_length
    cache_tokens = group.cache_blocks * service.block_size
    if group.pins_cache_size and context and cache_tokens < context:
        return cache_tokens
    return service.max_model_len


def _speculation(service: Service) -> dict[str, object] | None:
    if not service.speculative_tokens:
        return None
    method = {"method": "mtp"} if service.drafts_itself else {"method": "eagle3", "model": DRAFT_MODEL}
    return {**method, "num_speculative_tokens": service.speculative_tokens}


def _connector_flags(group: WorkerGroup) -> FlagValues:
    """Return the flags for host memory, the shared pool, and the transfer from prefill to decode workers."""
    connectors: list[dict[str, object]] = []
    if group.role != "replica":
        role = "kv_producer" if group.role == "prefill worker" else "kv_consumer"
        connectors.append({"kv_connector": "NixlConnector", "kv_role": role})
    # A prompt is loaded through the first connector that has any of it, so host memory must come before the pool.
    if group.host_blocks:
        if not connectors and not group.uses_pool:
            return {"--kv-offloading-size": f"{group.host_bytes / GIB:.4g}" if group.host_bytes else "GIB"}
        config = {"cpu_bytes_to_use": int(group.host_bytes) if group.host_bytes else "BYTES"}
        connectors.append(
            {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": config}
        )
    if group.uses_pool:
        connectors.append({"kv_connector": "MooncakeStoreConnector", "kv_role": "kv_both"})

    if len(connectors) > 1:
        several = {"connectors": connectors}
        connectors = [{"kv_connector": "MultiConnector", "kv_role": "kv_both", "kv_connector_extra_config": several}]
    return {"--kv-transfer-config": connectors[0] if connectors else None}
