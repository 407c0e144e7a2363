"""The candidate values of each lever: the settings that simulate one, and words that describe it.

Each function takes `today`, the service as it is before the change. A change has no flags of its own:
`launch.lines.changed_flags` finds them, by comparing the commands before and after it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kvsim import text
from kvsim.analysis.targets import too_long_for_the_cache
from kvsim.errors import KvsimError
from kvsim.hardware.parallelism import check_parallelism
from kvsim.launch.engines import ENGINES
from kvsim.launch.routers import cache_aware_routers, replaces_api_servers, router_notes
from kvsim.launch.service import GIB
from kvsim.models.config import DTYPE_BYTES
from kvsim.policies import FOR_CHECKPOINTS
from kvsim.serving.config import DEFAULT_ROUTER, MAX_API_SERVERS, MAX_REPLICAS
from kvsim.serving.scenario import Lookups, Scenario
from kvsim.serving.tiers import TIERS
from kvsim.sizes import UNLIMITED, blocks_or_inf, rounded_up

BETTER_POLICY = "adaptive"
# A server with eight large GPUs usually has 2 TB of RAM, and needs a quarter of it for other things.
_GPUS_PER_SERVER = 8
_MAX_HOST_GIB_PER_GPU = 192
# Machines with small GPUs have less: the RAM for a cache is taken to be at most this many times the GPUs' memory.
_MAX_HOST_TO_GPU_MEMORY = 3
_DRAFT_TOKEN_COUNTS = (1, 3)
SEQUENCE_LIMITS = (4, 8, 16, 32, 64, 128, 256, 512)


@dataclass(frozen=True, kw_only=True)
class Change:
    """One candidate value of a lever."""

    settings: Mapping[str, object]
    """The fields of `Setup` to change. If there are none, `note` says why there was nothing to try."""
    value: str | None
    """A short name that tells this candidate from the lever's others, such as "64 GiB"."""
    words: str
    """A phrase that describes the change inside a sentence, such as "an fp8 cache"."""
    note: str = ""
    kvsim_only: bool = False
    """True if no real engine offers this."""
    may_change_quality: bool = False


def _nothing_to_try(words: str, reason: str) -> list[Change]:
    """Return a placeholder, so that a report can say why a lever was not simulated."""
    return [Change(settings={}, value=None, words=words, note=reason)]


def policies(today: Scenario) -> list[Change]:
    """Return the eviction policies that most often beat LRU."""
    names = [FOR_CHECKPOINTS, BETTER_POLICY] if today.engine.hybrid else [BETTER_POLICY]
    return [
        Change(settings={"policy": name}, value=name, words=f"the {name} eviction policy", kvsim_only=True)
        for name in names
    ]


def admissions(today: Scenario) -> list[Change]:
    """Return the admission rules that take the cache into account."""
    return [
        Change(
            settings={"admission": name},
            value=name,
            words=f"{name} admission",
            kvsim_only=not any(engine.can_set("admission", name) for engine in ENGINES.values()),
        )
        for name in ("longest-prefix", "working-set")
    ]


def has_ranks_to_choose_from(today: Scenario) -> bool:
    """Return whether a router has any choice: more than one replica or data-parallel rank, in either worker role."""
    return any(role.setup.replicas * role.ranks > 1 for role in (today.engine, today.engine.entry))


def routers(today: Scenario) -> list[Change]:
    """Return the cache-aware routers that would work for the log's clients, if there is anything to route between."""
    if not has_ranks_to_choose_from(today):
        return []
    return [
        Change(
            settings={"router": name},
            value=name,
            words=f"the {name} router",
            note=router_notes(today.service, name),
        )
        for name in cache_aware_routers(today.service)
    ]


def more_replicas(today: Scenario) -> list[Change]:
    """Return larger fleets, with up to twice today's workers."""
    if not has_ranks_to_choose_from(today) and today.engine.router.name == DEFAULT_ROUTER:
        # A second replica needs a router for the first time, and nobody would choose one that scatters sessions.
        factors_and_routers = [
            (2.0, name) for name in cache_aware_routers(today.service) if name in ("sglang", "sticky")
        ]
        factors_and_routers = factors_and_routers or [(2.0, "dynamo")]
    else:
        factors_and_routers = [(1.5, ""), (2.0, "")]

    # Two factors can round to the same fleet, which is then tried once.
    changes_by_words = {}
    for factor, router in factors_and_routers:
        replicas = math.ceil(factor * today.setup.replicas)
        prefill_replicas = math.ceil(factor * today.setup.prefill_replicas)
        if replicas * today.engine.ranks + prefill_replicas * today.engine.entry.ranks > MAX_REPLICAS:
            continue
        settings: dict[str, object] = {"replicas": replicas, "prefill_replicas": prefill_replicas}
        words = describe_workers(replicas, prefill_replicas)
        if router:
            settings["router"] = router
            words += f" and the {router} router"
        changes_by_words[words] = Change(
            settings=settings,
            value=words,
            words=words,
            note=router_notes(today.service, router),
        )
    if not changes_by_words:
        return _nothing_to_try("more replicas", f"Not simulated: the most is {MAX_REPLICAS:,} replicas.")
    return list(changes_by_words.values())


def describe_workers(replicas: int, prefill_replicas: int) -> str:
    """Return the size of a fleet in words, such as "4 replicas" or "2 prefill and 4 decode workers"."""
    if prefill_replicas:
        return f"{prefill_replicas:,} prefill and {replicas:,} decode workers"
    return f"{replicas:,} replicas"


def _gib_per_block(today: Scenario, tier: str) -> float | None:
    """Return the RAM that a block takes in the tier "host" or "pool", or None if no model is known."""
    block_bytes = today.entry_hardware.tier_block_bytes(tier, today.workload.usual_block_size)
    return block_bytes / GIB if block_bytes else None


def host_blocks(today: Scenario) -> int:
    """Return the blocks of host memory in the whole service: every worker's own, and the shared pool."""
    setup = today.engine.setup
    return int(setup.host_memory) * today.engine.entry.setup.replicas + int(setup.shared_pool)


def host_gib(today: Scenario) -> float | None:
    """Return the GiB of host memory in the whole service, or None if the bytes in a block are unknown."""
    if not today.layout:
        return None
    return _tier_gib(today, "host") * today.engine.entry.setup.replicas + _tier_gib(today, "pool")


def _tier_gib(today: Scenario, name: str) -> float:
    """Return the GiB in one worker's host memory, or in the whole pool. The model must be known."""
    blocks = sum(tier.blocks for tier in today.engine.tiers if tier.kind.name == name)
    return blocks * (_gib_per_block(today, name) or 0)


def _host_memory(today: Scenario, blocks: float, gib: int | None = None) -> Change:
    """Return the change that gives each worker this much host memory. It is stated in GiB if `gib` is given."""
    value = f"{blocks:,} blocks" if gib is None else f"{gib:,} GiB"
    worker = "a prefill worker" if today.engine.prefill else "a replica"
    return Change(
        settings={"host_memory": blocks if gib is None else f"{gib}GiB"},
        value=value,
        words=f"{value} of host memory {worker}",
    )


def host_memories(today: Scenario) -> list[Change]:
    """Return up to three sizes of host memory for each worker.

    The smallest is twice what a worker caches now, and the largest would hold every agent's context twice. None is
    more than such a machine usually has.
    """
    trace = today.workload.trace
    cached_blocks = max(today.engine.entry.capacity, int(today.engine.setup.host_memory))
    min_blocks = 2 * cached_blocks
    if min_blocks >= UNLIMITED:
        return _nothing_to_try("host memory", "The cache is already unlimited.")
    if today.hardware.token_ps(TIERS[0]) is None:
        reason = "Not simulated: the --timing file needs host_token_ps, the speed of loading."
        return _nothing_to_try("host memory", reason)

    agents = today.setup.agents or trace.sessions
    max_blocks = max(4 * min_blocks, 2 * agents * today.workload.tokens.mean() / trace.block_size)
    gib_per_block = _gib_per_block(today, "host")
    if not gib_per_block:
        sizes = [rounded_up(blocks) for blocks in (min_blocks, math.sqrt(min_blocks * max_blocks), max_blocks)]
        return [_host_memory(today, blocks) for blocks in dict.fromkeys(sizes)]

    available_gib = most_host_gib(today)
    if available_gib <= cached_blocks * gib_per_block:
        return _nothing_to_try(
            "host memory",
            f"Not simulated: such a machine can spare about {available_gib:,} GiB, "
            "which is no more than a replica caches now.",
        )
    # Sizes in GiB are powers of two.
    min_power = max(math.ceil(math.log2(min_blocks * gib_per_block)), 0)
    max_power = max(math.ceil(math.log2(max_blocks * gib_per_block)), 0)
    powers = (min_power, (min_power + max_power + 1) // 2, max_power)
    sizes_in_gib = dict.fromkeys(min(2**power, available_gib) for power in powers)
    return [_host_memory(today, gib / gib_per_block, gib) for gib in sizes_in_gib]


def write_back(today: Scenario) -> list[Change]:
    """Return write-back, if there is host memory and the engine has such a setting."""
    has_setting = ENGINES[today.setup.engine].can_set("write_policy", "write-back")
    if not (has_setting and today.engine.setup.host_memory):
        return []
    return [
        Change(
            settings={"write_policy": "write-back"},
            value="on",
            words="write-back to host memory",
            note="It assumes that copying a block out of the GPUs delays no step.",
        )
    ]


def most_host_gib(today: Scenario, gib_per_gpu: float | None = None) -> int:
    """Return the GiB of host memory that one replica or prefill worker could use as a cache.

    `gib_per_gpu` overrides the usual amount for each GPU. If only step times are known, a worker has a whole server.
    """
    if not today.hardware.deployment:
        return _MAX_HOST_GIB_PER_GPU * _GPUS_PER_SERVER
    if gib_per_gpu is None:
        gpu = today.hardware.deployment.placement.gpu
        gib_per_gpu = min(_MAX_HOST_GIB_PER_GPU, int(_MAX_HOST_TO_GPU_MEMORY * gpu.memory_gib))
    entry = today.engine.entry
    return int(gib_per_gpu * (entry.setup.tensor_parallel_size or 1) * entry.ranks)


def memory_step(today: Scenario, pooled: bool, share: float, gib_per_gpu: float | None = None) -> Change | None:
    """Return the change that adds `share` of the host memory which the machines can still spare.

    The memory goes to each worker or, if `pooled`, into one shared pool. Return None if it would not help: for
    example, if it is no more than a worker already caches on its GPUs.
    """
    setup = today.engine.setup
    entry = today.engine.entry
    if today.hardware.token_ps(TIERS[0]) is None or max(entry.capacity, host_blocks(today)) >= UNLIMITED:
        return None

    gib_per_block = _gib_per_block(today, "host")
    if not gib_per_block:
        # The bytes in a block are unknown, so the share is of the largest size that `host_memories` would try.
        max_blocks = int(str(host_memories(today)[-1].settings["host_memory"]))
        blocks = rounded_up(share * max_blocks)
        if pooled or blocks <= max(entry.capacity, int(setup.host_memory)):
            return None
        return _host_memory(today, blocks)

    workers = entry.setup.replicas
    used_gib_per_worker = (host_gib(today) or 0) / workers
    added_gib_per_worker = share * (most_host_gib(today, gib_per_gpu) - used_gib_per_worker)
    if added_gib_per_worker < 1:
        return None
    if not pooled:
        gib = int(_tier_gib(today, "host") + added_gib_per_worker)
        return _host_memory(today, gib / gib_per_block, gib) if gib > entry.capacity * gib_per_block else None

    # SGLang reaches a pool only through a replica's own host memory.
    if workers * entry.ranks == 1 or (setup.engine == "sglang" and not setup.host_memory):
        return None
    gib = int(_tier_gib(today, "pool") + int(added_gib_per_worker) * workers)
    return Change(
        settings={"shared_pool": f"{gib}GiB"},
        value=f"{gib:,} GiB",
        words=f"a shared pool of {gib:,} GiB",
    )


def shared_pools(today: Scenario) -> list[Change]:
    """Return pools of half and of all the host memory that the machines can spare."""
    pools = [memory_step(today, pooled=True, share=share) for share in (1 / 2, 1)]
    return [pool for pool in pools if pool]


def speculation(today: Scenario) -> list[Change]:
    """Return speculative decoding with the model's own drafting layers, if it has any.

    There is nothing to try with a file of step times, which does not say what drafting would cost.
    """
    deployment = today.hardware.deployment
    has_drafting_layers = deployment and deployment.placement.shape.ships_drafts
    if today.setup.timing or today.setup.speculative_tokens or not has_drafting_layers:
        return []

    return [
        Change(
            settings={"speculative_tokens": drafts, "tensor_parallel_size": today.engine.setup.tensor_parallel_size},
            value=str(drafts),
            words=f"speculation with {text.count(drafts, 'draft')}",
            note="It assumes that drafts are accepted as often as on coding prompts.",
        )
        for drafts in _DRAFT_TOKEN_COUNTS
    ]


def api_servers(today: Scenario) -> list[Change]:
    """Return four times as many API servers, if tokenizing takes any time. The Rust front end has only one."""
    entry = today.engine.entry
    count = 4 * entry.api_servers
    if not entry.tokenizing_ps or entry.setup.rust_frontend or count > MAX_API_SERVERS:
        return []
    if replaces_api_servers(today.service):
        return []
    return [Change(settings={"api_server_count": count}, value=str(count), words=f"{count} API servers a replica")]


def rust_frontend(today: Scenario) -> list[Change]:
    """Return vLLM's Rust front end, if tokenizing takes any time. It replaces the Python front end's settings."""
    if not today.engine.entry.tokenizing_ps or today.setup.engine != "vllm" or today.setup.rust_frontend:
        return []
    if replaces_api_servers(today.service):
        return []
    return [
        Change(
            settings={"rust_frontend": True, "api_server_count": None, "renderer_num_workers": None},
            value="on",
            words="the Rust front end",
            note="It lacks some of the Python front end's features, so check that it serves your model's tool calls.",
        )
    ]


def expert_parallel(today: Scenario) -> list[Change]:
    """Return expert parallelism, if it is off and the model's experts can be spread over these GPUs."""
    setup = today.engine.setup
    deployment = today.hardware.deployment
    gpus = (setup.tensor_parallel_size or 1) * setup.data_parallel_size
    if setup.timing or setup.enable_expert_parallel or gpus == 1 or not deployment:
        return []
    try:
        check_parallelism("", deployment.placement.shape, setup.tensor_parallel_size, setup.data_parallel_size, True)
    except KvsimError:
        return []
    return [
        Change(
            settings={"enable_expert_parallel": True, "tensor_parallel_size": setup.tensor_parallel_size},
            value="on",
            words="expert parallelism",
        )
    ]


def sequence_limits(today: Scenario) -> list[Change]:
    """Return the limits on running sequences that are lower than today's.

    A lower limit shortens a step by making requests wait, and frees memory that vLLM reserves for sampling.
    """
    current_limit = today.engine.step_limits.max_num_seqs
    return [
        Change(
            settings={"max_num_seqs": limit},
            value=str(limit),
            words=f"at most {limit} sequences at once",
        )
        for limit in SEQUENCE_LIMITS
        if limit < current_limit
    ]


def fp8_cache(today: Scenario) -> list[Change]:
    """Return an fp8 KV cache in the same memory. Sizes that were given in blocks or tokens grow to match."""
    setup = today.setup
    engine = today.engine
    model = today.hardware.model
    change = Change(settings={}, value="fp8", words="an fp8 cache")
    bytes_per_value = int(DTYPE_BYTES[model.kv_dtype if model else "bf16"])
    if bytes_per_value <= 1:
        return [replace(change, note="Already in use, or a type as small.")]

    settings: dict[str, object] = {
        # Left to choose, kvsim might put a smaller cache on fewer GPUs.
        "tensor_parallel_size": engine.setup.tensor_parallel_size,
        "kv_dtype": "fp8" if model and model.name else None,
        "kv_bytes_per_token": setup.kv_bytes_per_token and max(setup.kv_bytes_per_token / bytes_per_value, 1),
    }
    gpu_blocks_factor = host_blocks_factor = tokens_factor = float(bytes_per_value)
    layout = today.layout
    if layout and (fp8_model := Lookups().hardware(setup.changed(settings)).model):
        # Quantisation scales, a sparse-attention index and a recurrent state do not shrink. A model with a recurrent
        # state puts more tokens in a block instead.
        fp8_layout = fp8_model.layout(today.workload.usual_block_size)
        gpu_blocks_factor = layout.slot_bytes / fp8_layout.slot_bytes
        host_blocks_factor = layout.host_slot_bytes / fp8_layout.host_slot_bytes
        tokens_factor = gpu_blocks_factor * fp8_layout.block_size / layout.block_size
        if interval := setup.prefix_cache_retention_interval:
            blocks_per_interval = math.ceil(interval / fp8_layout.block_size)
            settings["prefix_cache_retention_interval"] = blocks_per_interval * fp8_layout.block_size

    capacity = _size_in_same_bytes(setup.capacity, engine.capacity, gpu_blocks_factor) if setup.capacity else None
    settings |= with_capacity(today, capacity)
    for tier in engine.tiers:
        name = tier.kind.setting
        settings[name] = _size_in_same_bytes(getattr(setup, name), tier.blocks, host_blocks_factor)

    note = "It can change the model's answers, so check their quality."
    if setup.timing:
        note += f" With --timing, it is {tokens_factor:.2g} times the tokens at the same step times."
    return [replace(change, settings=settings, note=note, may_change_quality=True)]


def _size_in_same_bytes(given_size: object, blocks: int, factor: float) -> int | str:
    """Return the setting that takes the same memory as `given_size`, once `factor` times as many blocks fit in it."""
    is_in_bytes = str(given_size).lower().endswith("b")
    if is_in_bytes:
        return str(given_size)
    if blocks >= UNLIMITED:
        return blocks_or_inf(blocks)
    # Rounding first keeps a product such as 1999.9999999 from losing a block.
    return blocks_or_inf(max(int(round(factor * blocks, 6)), 1))


def retention_intervals(today: Scenario) -> list[Change]:
    """Return the other intervals at which a hybrid model could keep its checkpoints.

    There are none for a recurrent model, since no engine takes an interval for its states.
    """
    layout = today.engine.hybrid
    if not (layout and layout.window):
        return []
    return [
        Change(
            settings={"prefix_cache_retention_interval": interval},
            value=str(interval),
            words=text.retention(interval),
        )
        for interval in (0, *layout.retention_intervals)
        if interval != today.setup.prefix_cache_retention_interval
    ]


def with_capacity(today: Scenario, capacity: int | str | None) -> dict[str, object]:
    """Return the settings for a larger cache that still rejects the requests which today's cache rejects.

    Otherwise the larger cache would be given the longest requests as extra work, and the two could not be compared.
    """
    setup = today.engine.setup
    workload = today.workload
    model = today.hardware.model
    # Where agents compact, a shorter context would undo today's compactions, and so reject more requests.
    if workload.compacts is None and too_long_for_the_cache(today):
        served_tokens = workload.tokens[~today.engine.rejects(workload)]
        return {"capacity": capacity, "max_model_len": int(served_tokens.max(initial=1)), "overlong": "reject"}
    if model and not today.setup.max_model_len and setup.max_model_len != model.context_length:
        # The context was cut to what these GPUs hold, and with a larger cache it would not be.
        return {"capacity": capacity, "max_model_len": setup.max_model_len, "overlong": setup.overlong}
    return {"capacity": capacity}
