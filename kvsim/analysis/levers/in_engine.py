"""The changes that an operator could make to a service, as settings of `simulate`, and what real engines call them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from kvsim import text
from kvsim.analysis.targets import too_long_for_the_cache
from kvsim.models.config import DTYPE_BYTES
from kvsim.policies import FOR_CHECKPOINTS
from kvsim.serving.config import DEFAULT_ROUTER, MOST_REPLICAS
from kvsim.serving.scenario import Lookups, Scenario
from kvsim.serving.tiers import TIERS
from kvsim.sizes import UNLIMITED, blocks_or_inf, rounded_up

BETTER_POLICY = "adaptive"
GIB = 1 << 30
# A server with eight large GPUs usually has 2 TB, and keeps a quarter for itself. Small cards come with less.
_MOST_HOST_GIB_A_GPU, _MOST_HOST_TO_GPU_MEMORY, _GPUS_IN_A_SERVER = 192, 3, 8
# SGLang's are from its server_args.py and HiCache guide; vLLM's from its config/cache.py and its router's guide.
CACHE_AWARE_ROUTERS = {
    "sglang": {"SGLang": "sglang_router.launch_router --policy cache_aware"},
    "sticky": {"vLLM": "vllm-router --policy consistent_hash"},
    "dynamo": {"Dynamo": "dynamo.frontend --router-mode kv"},
    "llm-d": {"llm-d": "its prefix-cache, KV-use and queue scorers"},
    "llm-d-affinity": {"llm-d": "the set-up of its optimized-baseline guide"},
}
_ROUTER_NOTES = {"sticky": "vLLM's router keeps a session on one replica too, but picks it by a hash and not by load."}


@dataclass(frozen=True)
class Change:
    """`settings` are fields of `Setup`; where there are none, `note` says why there was nothing to try.

    `value` names the candidate among its lever's, and `words` stand in a sentence. `engine_flags` goes by engine.
    """

    settings: Mapping[str, object]
    value: str | None
    words: str
    engine_flags: dict[str, str] = field(default_factory=dict)
    note: str = ""
    kvsim_only: bool = False
    extra_host_blocks: int = 0


def policies(today: Scenario) -> list[Change]:
    names = [FOR_CHECKPOINTS, BETTER_POLICY] if today.engine.hybrid else [BETTER_POLICY]
    return [Change({"policy": name}, name, f"the {name} eviction policy", kvsim_only=True) for name in names]


def admissions(today: Scenario) -> list[Change]:
    flags = {"longest-prefix": {"SGLang": "--schedule-policy lpm"}, "working-set": {}}
    return [
        Change({"admission": name}, name, f"{name} admission", own, kvsim_only=not own) for name, own in flags.items()
    ]


def routers(today: Scenario) -> list[Change]:
    return [
        Change({"router": name}, name, f"the {name} router", flags, _ROUTER_NOTES.get(name, ""))
        for name, flags in CACHE_AWARE_ROUTERS.items()
        if today.setup.replicas > 1
    ]


def more_replicas(today: Scenario) -> list[Change]:
    replicas = today.setup.replicas
    if replicas == 1 and today.engine.router.name == DEFAULT_ROUTER:
        # A second replica needs a first router, and nobody would choose one that scatters sessions.
        named = {name: f"2 replicas and the {name} router" for name in ("sglang", "sticky")}
        return [
            Change(
                {"replicas": 2, "router": name}, words, words, CACHE_AWARE_ROUTERS[name], _ROUTER_NOTES.get(name, "")
            )
            for name, words in named.items()
        ]
    counts = {count: f"{count:,} replicas" for count in (math.ceil(1.5 * replicas), 2 * replicas)}
    more = [Change({"replicas": count}, words, words) for count, words in counts.items() if count <= MOST_REPLICAS]
    return more or [Change({}, None, "more replicas", note=f"Not simulated: the most is {MOST_REPLICAS:,} replicas.")]


def host_memories(today: Scenario) -> list[Change]:
    """From twice the largest tier, in doublings, up to what would hold every agent's context twice.

    None is more than such a machine has.
    """
    engine, trace = today.engine, today.workload.trace
    least = 2 * max(engine.capacity, host := int(engine.setup.host_memory))
    if least >= UNLIMITED:
        return [Change({}, None, "host memory", note="The cache is already unlimited.")]
    if today.hardware.token_ps(TIERS[0]) is None:
        note = "Not simulated: the --timing file needs host_token_ps, the speed of loading."
        return [Change({}, None, "host memory", note=note)]

    def change(size: int | str, value: str, blocks: float, gib: int | None = None) -> Change:
        flags = {
            "vLLM": f"--kv-offloading-size {gib or 'GIB'}",
            "SGLang": f"--enable-hierarchical-cache --hicache-ratio {blocks / engine.capacity:.1f}",
        }
        words = f"{value} of host memory a replica"
        return Change({"host_memory": size}, value, words, flags, extra_host_blocks=int(blocks) - host)

    most = max(4 * least, 2 * (today.setup.agents or trace.sessions) * today.workload.tokens.mean() / trace.block_size)
    if not today.layout:
        sizes = dict.fromkeys(map(rounded_up, (least, math.sqrt(least * most), most)))
        return [change(size, f"{size:,} blocks", size) for size in sizes]
    block_gib = today.layout.host_slot_bytes / GIB
    low, high = (max(math.ceil(math.log2(blocks * block_gib)), 0) for blocks in (least, most))
    fits = most_host_gib(today)
    gibs = dict.fromkeys(min(2**power, fits) for power in (low, (low + high + 1) // 2, high))
    if fits <= least / 2 * block_gib:
        note = (
            f"Not simulated: such a machine can spare about {fits:,} GiB, which is no more than a replica caches now."
        )
        return [Change({}, None, "host memory", note=note)]
    return [change(f"{gib}GiB", f"{gib:,} GiB", gib / block_gib, gib) for gib in gibs]


def most_host_gib(today: Scenario) -> int:
    """For one replica. Where only step times are known, it is taken to have a whole server."""
    if not today.hardware.deployment:
        return _MOST_HOST_GIB_A_GPU * _GPUS_IN_A_SERVER
    placement = today.hardware.deployment.placement
    each = min(_MOST_HOST_GIB_A_GPU, int(_MOST_HOST_TO_GPU_MEMORY * placement.gpu.memory_gib))
    return each * placement.tensor_parallel_size


def fp8_cache(today: Scenario) -> list[Change]:
    """The same bytes hold more tokens, also where a size was given in blocks."""
    setup, engine, model = today.setup, today.engine, today.hardware.model
    words, flags = "an fp8 cache", {"vLLM": "--kv-cache-dtype fp8", "SGLang": "--kv-cache-dtype fp8_e4m3"}
    if (factor := int(DTYPE_BYTES[model.kv_dtype if model else "bf16"])) <= 1:
        return [Change({}, "fp8", words, flags, "Already in use, or a type as small.")]

    settings: dict[str, object] = {
        # A smaller cache might otherwise be put on fewer GPUs.
        "tensor_parallel_size": engine.setup.tensor_parallel_size,
        "kv_dtype": "fp8" if model and model.name else None,
        "kv_bytes_per_token": setup.kv_bytes_per_token and max(setup.kv_bytes_per_token / factor, 1),
    }
    on_gpu = in_host = tokens = float(factor)
    if (layout := today.layout) and (smaller := Lookups().hardware(setup.changed(settings)).model):
        # Scales, an index and a recurrent state do not shrink, and a state's block grows instead.
        fp8 = smaller.layout(today.workload.usual_block_size)
        on_gpu, in_host = layout.slot_bytes / fp8.slot_bytes, layout.host_slot_bytes / fp8.host_slot_bytes
        tokens = on_gpu * fp8.block_size / layout.block_size
        if interval := setup.prefix_cache_retention_interval:
            settings["prefix_cache_retention_interval"] = -(-interval // fp8.block_size) * fp8.block_size

    def grown(blocks: int, by: float) -> int | str:
        return blocks_or_inf(blocks if blocks >= UNLIMITED else max(int(round(by * blocks, 6)), 1))

    settings |= with_capacity(today, grown(engine.capacity, on_gpu) if setup.capacity else None)
    settings |= {tier.kind.setting: grown(tier.blocks, in_host) for tier in engine.tiers}
    timing = f" With --timing, it is {tokens:.2g} times the tokens at the same step times." if setup.timing else ""
    return [
        Change(settings, "fp8", words, flags, f"It can change the model's answers, so check their quality.{timing}")
    ]


def retention_intervals(today: Scenario) -> list[Change]:
    if not (layout := today.engine.hybrid):
        return []
    in_use, flag = today.setup.prefix_cache_retention_interval, "--prefix-cache-retention-interval"
    return [
        Change({"prefix_cache_retention_interval": each}, str(each), text.retention(each), {"vLLM": f"{flag} {each}"})
        for each in (0, *layout.retention_intervals)
        if each != in_use
    ]


def with_capacity(today: Scenario, capacity: int | str | None) -> dict[str, object]:
    """The settings of a larger cache that rejects what today's rejects, so that both are given the same work."""
    engine, workload = today.engine, today.workload
    # A shorter context would also undo today's compactions, and so reject more.
    if workload.compacts is not None or not too_long_for_the_cache(today):
        return {"capacity": capacity}
    return {"capacity": capacity, "max_model_len": engine.capacity * workload.trace.block_size + 1}
