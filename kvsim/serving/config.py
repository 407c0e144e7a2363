"""The settings of a simulation.

Each setting is declared once, as a field of `Setup`. Its flag and help, its Python keyword, its key in a sweep, and its
entries in `meta` and `meta.flags` all follow from that. A field with `lists=True` takes several values, and is also a
column of each row of results. `--help` imports this module, so it must import nothing heavy.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Union

from kvsim.serving.tiers import TIERS
from kvsim.settings import DEFAULT_POLICY, MAX_SECONDS, MAX_TOKENS, CacheOptions, option
from kvsim.sizes import check_size

if TYPE_CHECKING:
    from kvsim.policy.loader import PolicyFactory

MAX_AGENTS = 100_000
MAX_REPLICAS = 4096
MAX_API_SERVERS = 1024
_MAX_GPUS_PER_RANK = 1024
_MAX_RANKS_PER_REPLICA = 1024
# In GB a second. There is no maximum, since infinity stands for a link that takes no time.
_MIN_BANDWIDTH = 0.001
DEFAULT_ROUTER = "round-robin"
# Maps each setting that is a cache's size to the column that reports that size in blocks.
SIZES = {"capacity": "capacity_blocks", **{kind.setting: f"{kind.name}_blocks" for kind in TIERS}}


@dataclass(frozen=True, kw_only=True)
class Setup(CacheOptions):
    """The settings of a service and of its load. `Scenario` works out any that is None from the others."""

    gpu: str | None = option(
        None, "The GPU to simulate, such as h100, h200 or b200. `kvsim models` lists them all.", "NAME|FILE.toml"
    )
    tensor_parallel_size: int | None = option(
        None,
        "Number of GPUs in each rank.  [default: the fewest that hold the model and one full context]",
        "N",
        least=1,
        most=_MAX_GPUS_PER_RANK,
    )
    data_parallel_size: int = option(
        1,
        "Number of ranks in each replica. Each rank has its own cache and queue.",
        "N",
        least=1,
        most=_MAX_RANKS_PER_REPLICA,
    )
    enable_expert_parallel: bool = option(
        False, "Give each GPU whole experts of a mixture-of-experts model, instead of a slice of every expert."
    )
    weight_dtype: str | None = option(
        None, "Data type of the model's weights, such as bf16, fp8, fp4 or int4.  [default: the model's own]", "TYPE"
    )
    gpu_memory_utilization: float | None = option(
        None,
        "Share of each GPU's memory that the engine may use for weights and cache.  [default: 0.92]",
        "SHARE",
        least=0.001,
        most=1,
    )
    timing: str | None = option(
        None,
        "A file of step times, as `kvsim calibrate` writes it.  [default: estimated from the model and the GPU]",
        "FILE.toml",
    )

    engine: Literal["vllm", "sglang"] = option("vllm", "The engine whose scheduler and default settings are simulated.")
    withhold: str | None = option(
        None,
        "Hide from policies and rules what a server would not know: any of stop, tool, kind, columns, agent and hint, "
        "joined by +. `vllm` is all six.",
        "SIGNALS",
    )
    speculative_tokens: int = option(
        0,
        "Number of draft tokens that speculative decoding checks in each step; 0 turns it off.",
        "K",
        least=0,
        most=64,
    )
    acceptance_length: float | None = option(
        None,
        "Mean number of tokens that a request gains in one step of speculative decoding.  [default: from published "
        "measurements]",
        "A",
        least=1,
        most=65,
    )
    max_num_batched_tokens: int | None = option(
        None,
        "The most tokens that one engine step may schedule.  [default: the engine's own on this GPU]",
        "N",
        least=1,
        most=MAX_TOKENS,
    )
    max_num_seqs: int | None = option(
        None,
        "The most requests that run at once on each rank.  [default: the engine's own on this GPU]",
        "N",
        least=1,
        most=10**9,
    )
    max_model_len: int | None = option(
        None,
        "The longest context, in tokens of prompt and answer together.  [default: the model's own]",
        "TOKENS",
        least=1,
        most=MAX_TOKENS,
    )
    overlong: Literal["compact", "reject"] | None = option(
        None,
        "What happens to a request that exceeds the context limit: its agent compacts its history, or the request is "
        "rejected.  [default: compact, or reject with --max-model-len]",
    )
    api_server_count: int | None = option(
        None,
        "Number of API server processes, which tokenize prompts, in each replica.  [default: one for each "
        "data-parallel rank under vLLM, and one under SGLang]",
        "N",
        least=1,
        most=MAX_API_SERVERS,
    )
    renderer_num_workers: int | None = option(
        None,
        "Number of prompts that each of vLLM's API servers tokenizes at once. Older releases take one.  [default: 4]",
        "N",
        least=1,
        most=1024,
    )
    rust_frontend: bool = option(
        False, "Use vLLM's Rust front end (VLLM_USE_RUST_FRONTEND=1), which tokenizes several times as fast."
    )

    capacity: float | str | None = option(
        None,
        "Size of each replica's GPU cache, in blocks (20000) or bytes (400GiB).  [default: the GPU memory left free]",
        lists=True,
    )
    host_memory: float | str = option(
        0, "Size of each replica's cache in host memory, such as 1TiB; 0 for none.", lists=True
    )
    disk: float | str = option(0, "Size of each replica's cache on disk, such as 8TiB; 0 for none.", lists=True)
    shared_pool: float | str = option(
        0, "Size of one cache that all replicas share over the network, such as 4TiB; 0 for none.", lists=True
    )
    host_bandwidth: float | None = option(
        None,
        "Speed at which each replica loads cached tokens from host memory.  [default: from the GPU]",
        "GB/S",
        least=_MIN_BANDWIDTH,
        most=math.inf,
    )
    disk_bandwidth: float | None = option(
        None, "Speed at which each replica loads cached tokens from disk.", "GB/S", least=_MIN_BANDWIDTH, most=math.inf
    )
    pool_bandwidth: float | None = option(
        None,
        "Speed at which each replica loads cached tokens from the shared pool.",
        "GB/S",
        least=_MIN_BANDWIDTH,
        most=math.inf,
    )

    prefill_replicas: int = option(
        0,
        "Number of separate prefill workers. With any, --replicas is the number of decode workers.",
        least=0,
        most=MAX_REPLICAS,
        lists=True,
    )
    prefill_tensor_parallel_size: int | None = option(
        None,
        "Tensor-parallel size of each prefill worker.  [default: the same as the decode workers']",
        "N",
        least=1,
        most=_MAX_GPUS_PER_RANK,
    )
    prefill_data_parallel_size: int | None = option(
        None,
        "Data-parallel size of each prefill worker.  [default: the same as the decode workers']",
        "N",
        least=1,
        most=_MAX_RANKS_PER_REPLICA,
    )
    transfer_bandwidth: float | None = option(
        None,
        "Speed at which each decode worker receives KV data from the prefill workers.",
        "GB/S",
        least=_MIN_BANDWIDTH,
        most=math.inf,
    )

    replicas: int = option(1, "Number of engine replicas behind the router.", least=1, most=MAX_REPLICAS, lists=True)
    policy: Union[str, "PolicyFactory"] = option(
        DEFAULT_POLICY, "The eviction policy: the name of a built-in one, or a Python file.", lists=True
    )
    host_policy: Union[str, "PolicyFactory", None] = option(
        None, "The eviction policy of host memory.  [default: the same as --policy]", lists=True
    )
    disk_policy: Union[str, "PolicyFactory", None] = option(
        None, "The eviction policy of the disk.  [default: the same as --policy]", lists=True
    )
    pool_policy: Union[str, "PolicyFactory", None] = option(
        None, "The eviction policy of the shared pool.  [default: the same as --policy]", lists=True
    )
    write_policy: Literal["write-through", "write-back"] = option(
        "write-through",
        "When a block is copied to host memory: as soon as it is computed (write-through), or when the GPU evicts it "
        "(write-back).",
        lists=True,
    )
    admission: Union[str, "PolicyFactory"] = option(
        "fcfs",
        "The rule that picks which waiting request starts next: fcfs, longest-prefix, thunderagent, working-set, "
        "session-cap, session-gate, or a Python file.",
        lists=True,
    )
    router: Union[str, "PolicyFactory", None] = option(
        None,
        "The router that picks a replica for each request: round-robin, random, least-loaded, sticky, sglang, dynamo,"
        " llm-d, llm-d-affinity, session-gate, or a Python file.  [default: round-robin]",
        lists=True,
    )

    output_tokens: int | None = option(
        None,
        "Length in tokens to assume for each answer whose length the trace does not record.",
        "N",
        least=1,
        most=10**6,
    )
    max_output_tokens: int = option(
        32_000,
        "The limit on answer length that clients send, by which SGLang reserves room; 0 uses each answer's true "
        "length.",
        "N",
        least=0,
        most=MAX_TOKENS,
    )
    arrivals: Literal["recorded", "closed"] | None = option(
        None,
        "When requests arrive: at their recorded times, or in a closed loop in which each agent waits for its "
        "previous answer.  [default: recorded]",
    )
    speedup: float | None = option(
        None, "Make requests arrive this many times faster than they were recorded.", "X", least=1e-6, most=10**9
    )
    agents: int | None = option(
        None,
        "Keep this many agents working in a closed loop, each playing one session of the trace after another.",
        least=1,
        most=MAX_AGENTS,
        lists=True,
    )
    max_gap: float | None = option(
        None,
        "In a closed loop, shorten any longer pause of an agent to this many seconds.  [default: 300 with --agents]",
        "S",
        least=0,
        most=math.inf,
    )
    duration: float | None = option(
        None,
        "With --agents, the simulated seconds to measure.  [default: long enough for about 1,500 sessions]",
        "S",
        least=0.001,
        most=MAX_SECONDS,
    )
    warmup_seconds: float | None = option(
        None,
        "With --agents, the simulated seconds before measuring begins.  [default: a quarter of --duration]",
        "S",
        least=0,
        most=MAX_SECONDS,
    )

    @property
    def reuses_outputs(self) -> bool:
        """Whether a prompt can hit the answer before it. Every engine allows that, unless told otherwise."""
        return self.output_reuse is not False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in SIZES:
            size = getattr(self, name)
            if size is not None:
                check_size(f"--{name.replace('_', '-')}", size, may_be_zero=name != "capacity")
