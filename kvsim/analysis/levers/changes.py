"""The changes that an operator could make to a service, as settings of `simulate`, and what real engines call them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from kvsim import text
from kvsim.analysis.targets import too_long_for_the_cache
from kvsim.errors import KvsimError
from kvsim.hardware.parallelism import check_parallelism
from kvsim.models.config import DTYPE_BYTES
from kvsim.models.layout import CacheLayout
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
    "sticky": {"vLLM": "vllm-router --policy sticky_least_loaded"},
    "dynamo": {"Dynamo": "dynamo.frontend --router-mode kv"},
    "llm-d": {"llm-d": "its prefix-cache, KV-use and queue scorers"},
    "llm-d-affinity": {"llm-d": "the set-up of its optimized-baseline guide"},
}
_ROUTER_NOTES = {"sticky": "Clients must name their session, in the header X-Session-ID."}
_DRAFTS = (1, 3)
SEQUENCE_LIMITS = (4, 8, 16, 32, 64, 128, 256, 512)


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
    may_change_quality: bool = False


def policies(today: Scenario) -> list[Change]:
    names = [FOR_CHECKPOINTS, BETTER_POLICY] if today.engine.hybrid else [BETTER_POLICY]
    return [Change({"policy": name}, name, f"the {name} eviction policy", kvsim_only=True) for name in names]


def admissions(today: Scenario) -> list[Change]:
    flags = {"longest-prefix": {"SGLang": "--schedule-policy lpm"}, "working-set": {}}
    return [
        Change({"admission": name}, name, f"{name} admission", own, kvsim_only=not own) for name, own in flags.items()
    ]


def has_ranks_to_choose_from(today: Scenario) -> bool:
    return any(side.setup.replicas * side.ranks > 1 for side in (today.engine, today.engine.entry))


def routers(today: Scenario) -> list[Change]:
    return [
        Change({"router": name}, name, f"the {name} router", flags, _ROUTER_NOTES.get(name, ""))
        for name, flags in CACHE_AWARE_ROUTERS.items()
        if has_ranks_to_choose_from(today)
    ]


def more_replicas(today: Scenario) -> list[Change]:
    replicas, prefill = today.setup.replicas, today.setup.prefill_replicas
    if not has_ranks_to_choose_from(today) and today.engine.router.name == DEFAULT_ROUTER:
        # A second replica needs a first router, and nobody would choose one that scatters sessions.
        candidates = [(2.0, name) for name in ("sglang", "sticky")]
    else:
        candidates = [(1.5, ""), (2.0, "")]
    found = {}
    for factor, router in candidates:
        sizes = {"replicas": math.ceil(factor * replicas), "prefill_replicas": math.ceil(factor * prefill)}
        words = f"{sizes['replicas']:,} replicas"
        words = f"{sizes['prefill_replicas']:,} prefill and {sizes['replicas']:,} decode workers" if prefill else words
        words += f" and the {router} router" * bool(router)
        if (
            sizes["replicas"] * today.engine.ranks + sizes["prefill_replicas"] * today.engine.entry.ranks
            <= MOST_REPLICAS
        ):
            flags, note = CACHE_AWARE_ROUTERS.get(router, {}), _ROUTER_NOTES.get(router, "")
            found[words] = Change({**sizes, **({"router": router} if router else {})}, words, words, flags, note)
    note = f"Not simulated: the most is {MOST_REPLICAS:,} replicas."
    return list(found.values()) or [Change({}, None, "more replicas", note=note)]


def entry_layout(today: Scenario) -> CacheLayout | None:
    """That of the workers which have the tiers. Their GPUs may keep another number of copies than a decode worker's."""
    model, gpus = today.hardware.model, today.engine.entry.setup.tensor_parallel_size
    if not (model and today.engine.prefill and gpus):
        return today.layout
    return model.kept_as(replace(model.kv, gpus=gpus)).layout(today.workload.usual_block_size)


def host_blocks(today: Scenario) -> int:
    """Of all replicas or prefill workers, and of the pool."""
    setup = today.engine.setup
    return int(setup.host_memory) * today.engine.entry.setup.replicas + int(setup.shared_pool)


def host_gib(today: Scenario) -> float | None:
    layout = entry_layout(today)
    return host_blocks(today) * layout.host_slot_bytes / GIB if layout else None


def _host_memory(today: Scenario, size: int | str, value: str, blocks: float, gib: int | None = None) -> Change:
    entry = today.engine.entry
    flags = {
        "vLLM": f"--kv-offloading-size {f'{gib / entry.ranks:g}' if gib else 'GIB'}",
        "SGLang": f"--enable-hierarchical-cache --hicache-ratio {blocks / entry.capacity:.1f}",
    }
    whose = "a prefill worker" if today.engine.prefill else "a replica"
    return Change({"host_memory": size}, value, f"{value} of host memory {whose}", flags)


def host_memories(today: Scenario) -> list[Change]:
    """From twice the largest tier, in doublings, up to what would hold every agent's context twice.

    None is more than such a machine has.
    """
    trace, layout = today.workload.trace, entry_layout(today)
    least = 2 * max(today.engine.entry.capacity, int(today.engine.setup.host_memory))
    if least >= UNLIMITED:
        return [Change({}, None, "host memory", note="The cache is already unlimited.")]
    if today.hardware.token_ps(TIERS[0]) is None:
        note = "Not simulated: the --timing file needs host_token_ps, the speed of loading."
        return [Change({}, None, "host memory", note=note)]

    most = max(4 * least, 2 * (today.setup.agents or trace.sessions) * today.workload.tokens.mean() / trace.block_size)
    if not layout:
        sizes = dict.fromkeys(map(rounded_up, (least, math.sqrt(least * most), most)))
        return [_host_memory(today, size, f"{size:,} blocks", size) for size in sizes]
    block_gib = layout.host_slot_bytes / GIB
    low, high = (max(math.ceil(math.log2(blocks * block_gib)), 0) for blocks in (least, most))
    fits = most_host_gib(today)
    gibs = dict.fromkeys(min(2**power, fits) for power in (low, (low + high + 1) // 2, high))
    if fits <= least / 2 * block_gib:
        note = (
            f"Not simulated: such a machine can spare about {fits:,} GiB, which is no more than a replica caches now."
        )
        return [Change({}, None, "host memory", note=note)]
    return [_host_memory(today, f"{gib}GiB", f"{gib:,} GiB", gib / block_gib, gib) for gib in gibs]


def most_host_gib(today: Scenario, gib_a_gpu: float | None = None) -> int:
    """For one replica or prefill worker. Where only step times are known, it is taken to have a whole server."""
    if not today.hardware.deployment:
        return _MOST_HOST_GIB_A_GPU * _GPUS_IN_A_SERVER
    entry, gpu = today.engine.entry, today.hardware.deployment.placement.gpu
    usual = min(_MOST_HOST_GIB_A_GPU, int(_MOST_HOST_TO_GPU_MEMORY * gpu.memory_gib))
    return int((usual if gib_a_gpu is None else gib_a_gpu) * (entry.setup.tensor_parallel_size or 1) * entry.ranks)


def memory_step(today: Scenario, pooled: bool, share: float, gib_a_gpu: float | None = None) -> Change | None:
    """That share of the host memory which the machines can still spare, for each replica or in one pool.

    None where that would add nothing to what a replica caches now.
    """
    setup, entry, layout = today.engine.setup, today.engine.entry, entry_layout(today)
    if today.hardware.token_ps(TIERS[0]) is None or max(entry.capacity, host_blocks(today)) >= UNLIMITED:
        return None
    if not layout:
        blocks = rounded_up(share * int(str(host_memories(today)[-1].settings["host_memory"])))
        is_more = not pooled and blocks > max(entry.capacity, int(setup.host_memory))
        return _host_memory(today, blocks, f"{blocks:,} blocks", blocks) if is_more else None
    block_gib, workers = layout.host_slot_bytes / GIB, entry.setup.replicas
    added = share * (most_host_gib(today, gib_a_gpu) - host_blocks(today) * block_gib / workers)
    if not pooled:
        gib = int(int(setup.host_memory) * block_gib + added)
        is_more = added >= 1 and gib > entry.capacity * block_gib
        return _host_memory(today, f"{gib}GiB", f"{gib:,} GiB", gib / block_gib, gib) if is_more else None
    gib = int(int(setup.shared_pool) * block_gib + int(added) * workers)
    # SGLang reaches a pool only through a replica's own host memory.
    if added < 1 or workers * entry.ranks == 1 or (setup.engine == "sglang" and not setup.host_memory):
        return None
    flags = {
        "vLLM": """--kv-transfer-config '{"kv_connector":"MooncakeStoreConnector","kv_role":"kv_both"}'""",
        "SGLang": "--hicache-storage-backend mooncake",
    }
    return Change({"shared_pool": f"{gib}GiB"}, f"{gib:,} GiB", f"a shared pool of {gib:,} GiB", flags)


def shared_pools(today: Scenario) -> list[Change]:
    return list(filter(None, (memory_step(today, True, share) for share in (1 / 2, 1))))


def speculation(today: Scenario) -> list[Change]:
    """With the model's own drafting layers. A file of step times does not say what they would cost."""
    deployment, note = today.hardware.deployment, "It assumes that drafts are accepted as often as on coding prompts."
    if (
        today.setup.timing
        or today.setup.speculative_tokens
        or not (deployment and deployment.placement.shape.ships_drafts)
    ):
        return []

    def flags(drafts: int) -> dict[str, str]:
        return {
            "vLLM": f"--speculative-config.method mtp --speculative-config.num_speculative_tokens {drafts}",
            "SGLang": f"--speculative-algorithm EAGLE --speculative-num-steps {drafts} --speculative-eagle-topk 1 "
            f"--speculative-num-draft-tokens {drafts + 1}",
        }

    size = {"tensor_parallel_size": today.engine.setup.tensor_parallel_size}
    return [
        Change({"speculative_tokens": k, **size}, str(k), f"speculation with {text.count(k, 'draft')}", flags(k), note)
        for k in _DRAFTS
    ]


def expert_parallel(today: Scenario) -> list[Change]:
    setup, deployment = today.engine.setup, today.hardware.deployment
    gpus = (setup.tensor_parallel_size or 1) * setup.data_parallel_size
    if setup.timing or setup.enable_expert_parallel or gpus == 1 or not deployment:
        return []
    try:
        check_parallelism("", deployment.placement.shape, setup.tensor_parallel_size, setup.data_parallel_size, True)
    except KvsimError:
        return []
    settings = {"enable_expert_parallel": True, "tensor_parallel_size": setup.tensor_parallel_size}
    return [
        Change(
            settings, "on", "expert parallelism", {"vLLM": "--enable-expert-parallel", "SGLang": f"--ep-size {gpus}"}
        )
    ]


def sequence_limits(today: Scenario) -> list[Change]:
    """A lower limit shortens a step by making requests wait, and frees memory that vLLM keeps for sampling."""
    engine = today.engine
    return [
        Change(
            {"max_num_seqs": limit},
            str(limit),
            f"at most {limit} sequences at once",
            {"vLLM": f"--max-num-seqs {limit}", "SGLang": f"--max-running-requests {limit * engine.ranks}"},
        )
        for limit in SEQUENCE_LIMITS
        if limit < engine.step_limits[1]
    ]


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

    def grown(name: str, blocks: int, by: float) -> int | str:
        if str(size := getattr(setup, name)).lower().endswith("b"):
            return str(size)
        return blocks_or_inf(blocks if blocks >= UNLIMITED else max(int(round(by * blocks, 6)), 1))

    settings |= with_capacity(today, grown("capacity", engine.capacity, on_gpu) if setup.capacity else None)
    settings |= {tier.kind.setting: grown(tier.kind.setting, tier.blocks, in_host) for tier in engine.tiers}
    timing = f" With --timing, it is {tokens:.2g} times the tokens at the same step times." if setup.timing else ""
    note = f"It can change the model's answers, so check their quality.{timing}"
    return [Change(settings, "fp8", words, flags, note, may_change_quality=True)]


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
    setup, workload, model = today.engine.setup, today.workload, today.hardware.model
    # A shorter context would also undo today's compactions, and so reject more.
    if workload.compacts is None and too_long_for_the_cache(today):
        served = workload.tokens[~today.engine.rejects(workload)]
        return {"capacity": capacity, "max_model_len": int(served.max(initial=1)), "overlong": "reject"}
    if model and not today.setup.max_model_len and setup.max_model_len != model.context_length:
        # The context was cut to what these GPUs hold, and a larger cache would lift that.
        return {"capacity": capacity, "max_model_len": setup.max_model_len, "overlong": setup.overlong}
    return {"capacity": capacity}
