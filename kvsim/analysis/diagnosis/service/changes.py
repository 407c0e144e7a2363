"""The changes that an operator could make, as options of `simulate`, and what the real engines call them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from kvsim.analysis.capacity import rounded_up
from kvsim.analysis.simulation.scenarios import MOST_REPLICAS, Scenarios
from kvsim.models.config import DTYPE_BYTES
from kvsim.replay.plan import UNLIMITED
from kvsim.settings import ServingOptions

ServingLeverKind = Literal["host_memory", "fp8_kv", "admission", "better_policy", "more_replicas", "router"]
BETTER_POLICY = "adaptive"
GIB = 1 << 30
_MOST_HOST_GIB_A_GPU = 512
# SGLang's are from its server_args.py and HiCache guide; vLLM's from its config/cache.py and its router's guide.
_ROUTERS = {
    "sglang": {"SGLang": "sglang_router.launch_router --policy cache_aware"},
    "sticky": {"vLLM": "vllm-router --policy consistent_hash"},
    "dynamo": {"Dynamo": "dynamo.frontend --router-mode kv"},
    "llm-d": {"llm-d": "its prefix-cache, KV-use and queue scorers"},
}
_ROUTER_NOTES = {"sticky": "vLLM's router keeps a session on one replica too, but picks it by a hash and not by load."}
_ADMISSIONS = {"longest-prefix": {"SGLang": "--schedule-policy lpm"}, "working-set": {}}


@dataclass(frozen=True)
class SetupChange:
    """`engine_flags` goes by engine. Where `options` are today's, `note` says why there was nothing to try."""

    options: ServingOptions
    setting: str | None = None
    engine_flags: dict[str, str] | None = None
    note: str = ""


def changes(options: ServingOptions, planned: Scenarios) -> dict[ServingLeverKind, list[SetupChange]]:
    """Each lever's candidates, the cheapest or most widely available first."""
    engine = planned.each[0].engine
    found: dict[ServingLeverKind, list[SetupChange]] = {
        "better_policy": [SetupChange(replace(options, policy=(BETTER_POLICY,)), BETTER_POLICY, {})],
        "admission": [
            SetupChange(replace(options, admission=(name,)), name, flags) for name, flags in _ADMISSIONS.items()
        ],
        "host_memory": _host_memory(options, planned),
        "fp8_kv": [_fp8(options, planned)],
        "more_replicas": _more_replicas(options, engine.replicas, engine.router.name),
    }
    if engine.replicas > 1:
        found["router"] = [
            SetupChange(replace(options, router=(name,)), name, flags, _ROUTER_NOTES.get(name, ""))
            for name, flags in _ROUTERS.items()
        ]
    in_use = {"better_policy": engine.policy.name, "admission": engine.admission.name, "router": engine.router.name}
    return {
        lever: [
            replace(each, options=options, note="Already in use.") if each.setting == in_use.get(lever, "") else each
            for each in candidates
        ]
        for lever, candidates in found.items()
    }


def with_capacity(options: ServingOptions, planned: Scenarios, capacity: tuple[int | str, ...]) -> ServingOptions:
    """A larger cache that rejects what today's rejects, so that both are given the same work."""
    engine, workload = planned.each[0].engine, planned.workload
    if (
        workload.rejected(engine.capacity, engine.max_model_len) == workload.rejected(UNLIMITED, engine.max_model_len)
    ).all():
        return replace(options, capacity=capacity)
    return replace(options, capacity=capacity, max_model_len=engine.capacity * workload.trace.block_size + 1)


def _host_memory(options: ServingOptions, planned: Scenarios) -> list[SetupChange]:
    """From twice the largest tier, in doublings, up to what would hold every agent's context twice."""
    engine, trace, model = planned.each[0].engine, planned.workload.trace, planned.sizing.model
    least = 2 * max(engine.capacity, engine.host_blocks)
    if least >= UNLIMITED:
        return [SetupChange(options, note="The cache is already unlimited.")]
    if engine.step_time.host_token_ps is None:
        return [
            SetupChange(options, note="Not simulated: the --timing file needs host_token_ps, the speed of loading.")
        ]
    agents = options.agents[0] if options.agents else trace.sessions
    most = max(4 * least, 2 * agents * planned.workload.tokens.mean() / trace.block_size)
    if not model:
        sizes = dict.fromkeys(map(rounded_up, (least, math.sqrt(least * most), most)))
        return [_host_change(options, size, f"{size:,} blocks", engine.capacity) for size in sizes]
    block_gib = trace.block_size * model.bytes_per_token / GIB
    low, high = (max(math.ceil(math.log2(blocks * block_gib)), 0) for blocks in (least, most))
    if planned.deployment:
        fits = _MOST_HOST_GIB_A_GPU * planned.deployment.placement.tensor_parallel_size
        high = max(low, min(high, int(math.log2(fits))))
    return [
        _host_change(options, f"{gib}GiB", f"{gib:,} GiB", engine.capacity * block_gib, gib)
        for gib in dict.fromkeys(2**power for power in (low, (low + high + 1) // 2, high))
    ]


def _host_change(
    options: ServingOptions, size: int | str, words: str, cache: float, gib: int | None = None
) -> SetupChange:
    """`cache` is the GPU's, in the unit of the size."""
    ratio = (gib or int(size)) / cache
    flags = {
        "vLLM": f"--kv-offloading-size {gib or 'GIB'}",
        "SGLang": f"--enable-hierarchical-cache --hicache-ratio {ratio:.1f}",
    }
    return SetupChange(replace(options, host_memory=(size,)), words, flags)


def _fp8(options: ServingOptions, planned: Scenarios) -> SetupChange:
    """The same bytes hold more tokens, also where a size was given in blocks."""
    engine, model = planned.each[0].engine, planned.sizing.model
    flags = {"vLLM": "--kv-cache-dtype fp8", "SGLang": "--kv-cache-dtype fp8_e4m3"}
    factor = int(DTYPE_BYTES[model.kv_dtype if model else "bf16"])
    if factor <= 1:
        return SetupChange(options, "fp8", flags, "Already in use, or a type as small.")

    def grown(blocks: int) -> tuple[int | str, ...]:
        return (factor * blocks if blocks < UNLIMITED else "inf",)

    changed = replace(
        with_capacity(options, planned, grown(engine.capacity) if options.capacity else ()),
        host_memory=grown(engine.host_blocks),
        disk=grown(engine.disk_blocks),
        kv_dtype="fp8" if model and model.name else None,
        kv_bytes_per_token=options.kv_bytes_per_token and max(options.kv_bytes_per_token / factor, 1),
    )
    timing = f" With --timing, it is {factor} times the tokens at the same step times." if options.timing else ""
    return SetupChange(changed, "fp8", flags, f"It can change the model's answers, so check their quality.{timing}")


def _more_replicas(options: ServingOptions, replicas: int, router: str) -> list[SetupChange]:
    counts = [count for count in dict.fromkeys((math.ceil(1.5 * replicas), 2 * replicas)) if count <= MOST_REPLICAS]
    if replicas == 1 and router == "round-robin":
        # A second replica needs a first router, and nobody would choose one that scatters sessions.
        return [
            SetupChange(
                replace(options, replicas=(2,), router=(name,)),
                f"2 replicas and the {name} router",
                _ROUTERS[name],
                _ROUTER_NOTES.get(name, ""),
            )
            for name in ("sglang", "sticky")
        ]
    more = [SetupChange(replace(options, replicas=(count,)), f"{count:,} replicas") for count in counts]
    return more or [SetupChange(options, note=f"Not simulated: the most is {MOST_REPLICAS:,} replicas.")]
