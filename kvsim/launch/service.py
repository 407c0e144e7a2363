"""Describes a service that is to be started, in terms that are the same for every engine and router.

To give a new setting a flag: add a field here, fill it in `serving/as_service.py`, write the flag in each engine's
`worker_command`, and name the setting in that engine's `can_set`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Protocol

from kvsim.launch.checkpoints import Checkpoint
from kvsim.models.shape import Shape

GIB = 1 << 30
# Workers and routers have different ports, so that a router can share a machine with a worker.
WORKER_PORT = 8000
ROUTER_PORT = 30000
# The address of the first machine of a worker that has several.
FIRST_HOST = "FIRST_HOST"
# A separate draft model, which the reader has to choose.
DRAFT_MODEL = "DRAFT"
POOL_MASTER_PORT = 50051
POOL_MASTER = f"POOL_HOST:{POOL_MASTER_PORT}"

Role = Literal["replica", "prefill worker", "decode worker"]


class Api(StrEnum):
    """The paths to which clients send their requests."""

    CHAT = "/v1/chat/completions"
    RESPONSES = "/v1/responses"
    MESSAGES = "/v1/messages"


class GpuFacts(Protocol):
    """The parts of a GPU's data sheet on which an engine's choices depend."""

    @property
    def name(self) -> str: ...
    @property
    def architecture(self) -> str | None: ...
    @property
    def memory_gib(self) -> float: ...
    @property
    def gpus_per_machine(self) -> int: ...


@dataclass(frozen=True, kw_only=True)
class WorkerGroup:
    """The workers of one role. They are all started with the same command. Sizes of caches are for one rank."""

    role: Role
    count: int
    tensor_parallel_size: int
    ranks: int
    """The data-parallel size."""
    ranks_share_experts: bool
    gpus_per_machine: int
    memory_share: float | None
    """The share of each GPU's memory that the engine may use, or None if the GPU is unknown."""
    max_num_batched_tokens: int
    max_num_seqs: int
    cache_blocks: int
    pins_cache_size: bool
    """True if the user stated a size that these GPUs can hold, so that the engine must not use all their memory."""
    host_blocks: int
    """The size of the cache in host memory, or 0 if there is none."""
    host_bytes: float | None
    """The RAM that those blocks take, or None if the bytes in a block are unknown or the size is unlimited."""
    writes_back: bool
    """True if a block is copied to host memory only when the GPU evicts it."""
    pool_bytes: float | None
    """The RAM that each rank gives to the shared pool. It is 0 without a pool, and None if it is unknown."""
    admission: str

    @property
    def gpus(self) -> int:
        """The number of GPUs in one worker."""
        return self.tensor_parallel_size * self.ranks

    @property
    def uses_pool(self) -> bool:
        return self.pool_bytes != 0

    @property
    def machines(self) -> int:
        """The fewest machines that hold equal parts of a worker, each being whole ranks or a part of one rank."""
        fewest = math.ceil(self.gpus / self.gpus_per_machine)
        return next(
            machines
            for machines in range(fewest, self.gpus + 1)
            if self.gpus % machines == 0 and (self.ranks % machines == 0 or machines % self.ranks == 0)
        )

    @property
    def urls(self) -> list[str]:
        """The workers' URLs, with a word in capitals for each one's address: REPLICA_1, PREFILL_1, DECODE_1."""
        name = self.role.split()[0].upper()
        return [f"http://{name}_{number}:{WORKER_PORT}" for number in range(1, self.count + 1)]


@dataclass(frozen=True, kw_only=True)
class Service:
    """A model, the workers that serve it, and the router in front of them."""

    engine: str
    """The value of `--engine`."""
    checkpoint: Checkpoint
    shape: Shape | None
    """None if only step times were given. So is `gpu`."""
    gpu: GpuFacts | None
    groups: tuple[WorkerGroup, ...]
    """The replicas, or else the prefill workers and then the decode workers."""
    router: str
    """The name of the router that was simulated."""
    client_apis: frozenset[Api]

    kv_dtype: str | None
    """The number type of the cache, or None if it is the model's own 16-bit type."""
    block_size: int
    """The tokens in a block, before a recurrent model enlarges it."""
    slots_per_hybrid_block: int
    """The slots that a window or state block takes, or 0 for a model that has neither."""
    max_model_len: int | None
    """None for the model's own limit."""
    expert_parallel: bool
    speculative_tokens: int
    retention_interval: int
    api_server_count: int | None
    """None for the engine's default. So is `renderer_num_workers`."""
    renderer_num_workers: int | None
    rust_frontend: bool
    limits_sequences: bool
    """True if the user chose `max_num_seqs`."""
    rules: Mapping[str, str | None]
    """The eviction policies and the admission rule that go beyond LRU and arrival order, by their settings' names.
    Each is the text that loads it, or None if it is not in a file."""
    stated_settings: Mapping[str, tuple[object, list[str]]]
    """The value and kvsim's flag of each setting of the servers that the user gave, and that may have no real flag."""

    @property
    def has_prefill_workers(self) -> bool:
        return len(self.groups) > 1

    @property
    def most_ranks(self) -> int:
        """The largest data-parallel size of any worker."""
        return max(group.ranks for group in self.groups)

    @property
    def layer_kinds(self) -> set[str]:
        """The kinds of layer that the model has, such as "latent", "sparse" and "recurrent"."""
        return set(self.shape.layer_kinds) if self.shape else set()

    @property
    def architecture(self) -> str | None:
        """The GPU's architecture, such as "hopper", or None if it is unknown."""
        return self.gpu.architecture if self.gpu else None

    @property
    def has_latent_attention(self) -> bool:
        """True if the model's heads share one compressed entry for each token, as DeepSeek's do."""
        return bool(self.layer_kinds & {"latent", "sparse", "compressed"})

    @property
    def drafts_itself(self) -> bool:
        """True if the checkpoint has its own drafting layers, so that speculation needs no second model."""
        return bool(self.shape and self.shape.ships_drafts)

    @property
    def router_follows_prefixes(self) -> bool:
        """False for the routers that need not tell one rank of a worker from another."""
        return self.router not in ("round-robin", "random")
