"""The settings of a simulation. `--help` imports this module, so it must import nothing heavy.

Flags, Python's keywords, a sweep's keys, `meta` and `meta.flags` all follow from the fields of `Setup`. A field that
`lists` is also a column of each row.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Union

from kvsim.serving.tiers import TIERS
from kvsim.settings import DEFAULT_POLICY, MOST_SECONDS, MOST_TOKENS, ModelOptions, option
from kvsim.sizes import check_size

if TYPE_CHECKING:
    from kvsim.policy.loader import PolicyFactory

MOST_AGENTS, MOST_REPLICAS = 100_000, 4096
_MOST_GPUS_A_RANK = 1024
# In GB a second. Infinity stands for a link that takes no time.
_LEAST_BANDWIDTH = 0.001
DEFAULT_ROUTER = "round-robin"
# The settings that are sizes, with what they are called once they are in blocks.
SIZES = {"capacity": "capacity_blocks", **{kind.setting: f"{kind.name}_blocks" for kind in TIERS}}


@dataclass(frozen=True, kw_only=True)
class Setup(ModelOptions):
    """A service and its load. None leaves a setting to `Scenario`, which works it out from the others."""

    gpu: str | None = option(None, "h100, h200, b200 and others, which `kvsim models` lists.", "NAME|FILE.toml")
    tensor_parallel_size: int | None = option(
        None, "GPUs in a rank.  [default: the fewest for one context]", "N", least=1, most=_MOST_GPUS_A_RANK
    )
    data_parallel_size: int = option(1, "Ranks in a replica, each with a cache and a queue.", "N", least=1, most=1024)
    enable_expert_parallel: bool = option(False, "Give each GPU whole experts.")
    weight_dtype: str | None = option(None, "bf16, fp8, fp4, int4 and so on.  [default: the model's own]", "TYPE")
    gpu_memory_utilization: float | None = option(
        None, "The share for weights and cache.  [default: 0.92]", "SHARE", least=0.001, most=1
    )
    timing: str | None = option(None, "Step times, as `calibrate` writes them.  [default: from the GPU]", "FILE.toml")

    engine: Literal["vllm", "sglang"] = option("vllm", "Whose scheduler and defaults.")
    speculative_tokens: int = option(0, "Drafts to check in each step.", "K", least=0, most=64)
    acceptance_length: float | None = option(
        None, "The mean tokens that a step gains.  [default: as measured]", "A", least=1, most=65
    )
    max_num_batched_tokens: int | None = option(
        None, "A step's budget of tokens.  [default: the engine's on the GPU]", "N", least=1, most=MOST_TOKENS
    )
    max_num_seqs: int | None = option(
        None, "The most requests that run at once.  [default: likewise]", "N", least=1, most=10**9
    )
    max_model_len: int | None = option(
        None, "The context limit.  [default: the model's]", "TOKENS", least=1, most=MOST_TOKENS
    )
    overlong: Literal["compact", "reject"] | None = option(
        None, "What becomes of a longer request.  [default: compact, or reject with --max-model-len]"
    )

    capacity: float | str | None = option(
        None, "A replica's cache, like 20000 or 400GiB.  [default: from the GPU]", lists=True
    )
    host_memory: float | str = option(0, "A second cache for each replica, like 1TiB; 0 for none.", lists=True)
    disk: float | str = option(0, "A third, likewise.", lists=True)
    shared_pool: float | str = option(0, "A cache that all replicas write and hit, like 4TiB.", lists=True)
    host_bandwidth: float | None = option(
        None,
        "A replica's loading from host memory.  [default: from the GPU]",
        "GB/S",
        least=_LEAST_BANDWIDTH,
        most=math.inf,
    )
    disk_bandwidth: float | None = option(None, "Likewise, from disk.", "GB/S", least=_LEAST_BANDWIDTH, most=math.inf)
    pool_bandwidth: float | None = option(
        None, "Likewise, from the shared pool.", "GB/S", least=_LEAST_BANDWIDTH, most=math.inf
    )

    prefill_replicas: int = option(
        0, "Separate prefill workers. --replicas then only decode.", least=0, most=MOST_REPLICAS, lists=True
    )
    prefill_tensor_parallel_size: int | None = option(
        None, "Theirs.  [default: as the decode workers']", "N", least=1, most=_MOST_GPUS_A_RANK
    )
    prefill_data_parallel_size: int | None = option(None, "Likewise.", "N", least=1, most=1024)
    transfer_bandwidth: float | None = option(
        None, "A decode worker's loading from them.", "GB/S", least=_LEAST_BANDWIDTH, most=math.inf
    )

    replicas: int = option(1, "Engines behind the router.", least=1, most=MOST_REPLICAS, lists=True)
    policy: Union[str, "PolicyFactory"] = option(DEFAULT_POLICY, "Eviction policies: names or files.", lists=True)
    admission: Union[str, "PolicyFactory"] = option(
        "fcfs", "fcfs, longest-prefix, thunderagent, working-set, session-cap, session-gate or files.", lists=True
    )
    router: Union[str, "PolicyFactory", None] = option(
        None,
        "round-robin (default), random, least-loaded, sticky, sglang, dynamo, llm-d, llm-d-affinity, "
        "session-gate or files.",
        lists=True,
    )

    output_tokens: int | None = option(None, "An answer's length, where the log has none.", "N", least=1, most=10**6)
    max_output_tokens: int = option(
        32_000, "The clients' limit, which SGLang keeps room for; 0 for exact.", "N", least=0, most=MOST_TOKENS
    )
    arrivals: Literal["recorded", "closed"] | None = option(
        None, "Closed: an agent waits for each answer.  [default: recorded]"
    )
    speedup: float | None = option(None, "Divide recorded times by this.", "X", least=1e-6, most=10**9)
    agents: int | None = option(
        None,
        "Keep this many agents at work, each playing session after session.",
        least=1,
        most=MOST_AGENTS,
        lists=True,
    )
    max_gap: float | None = option(
        None, "Cap an agent's pauses.  [default: 300 with --agents]", "S", least=0, most=math.inf
    )
    duration: float | None = option(
        None, "Simulated time to measure, with --agents.  [default: enough]", "S", least=0.001, most=MOST_SECONDS
    )
    warmup_seconds: float | None = option(
        None, "Time before that.  [default: a quarter of it]", "S", least=0, most=MOST_SECONDS
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in SIZES:
            size = getattr(self, name)
            if size is not None:
                check_size(f"--{name.replace('_', '-')}", size, may_be_zero=name != "capacity")
