"""The changes that an operator could make, as options of `simulate`, and what the real engines call them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

from kvsim.models.config import DTYPE_BYTES
from kvsim.serving.config import MOST_REPLICAS, Setup
from kvsim.serving.scenario import Scenario
from kvsim.serving.tiers import TIERS
from kvsim.sizes import UNLIMITED, rounded_up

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
    """`engine_flags` goes by engine. Where `setup` are today's, `note` says why there was nothing to try."""

    setup: Setup
    setting: str | None = None
    engine_flags: dict[str, str] | None = None
    note: str = ""


def changes(setup: Setup, today: Scenario) -> dict[ServingLeverKind, list[SetupChange]]:
    """Each lever's candidates, the cheapest or most widely available first."""
    engine = today.engine
    found: dict[ServingLeverKind, list[SetupChange]] = {
        "better_policy": [SetupChange(replace(setup, policy=BETTER_POLICY), BETTER_POLICY, {})],
        "admission": [SetupChange(replace(setup, admission=name), name, flags) for name, flags in _ADMISSIONS.items()],
        "host_memory": _host_memory(setup, today),
        "fp8_kv": [_fp8(setup, today)],
        "more_replicas": _more_replicas(setup, setup.replicas, engine.router.name),
    }
    if setup.replicas > 1:
        found["router"] = [
            SetupChange(replace(setup, router=name), name, flags, _ROUTER_NOTES.get(name, ""))
            for name, flags in _ROUTERS.items()
        ]
    in_use = {"better_policy": engine.policy.name, "admission": engine.admission.name, "router": engine.router.name}
    return {
        lever: [
            replace(each, setup=setup, note="Already in use.") if each.setting == in_use.get(lever, "") else each
            for each in candidates
        ]
        for lever, candidates in found.items()
    }


def with_capacity(setup: Setup, today: Scenario, capacity: int | str | None) -> Setup:
    """A larger cache that rejects what today's rejects, so that both are given the same work."""
    engine, workload = today.engine, today.workload
    if (
        workload.rejected(engine.capacity, setup.max_model_len) == workload.rejected(UNLIMITED, setup.max_model_len)
    ).all():
        return replace(setup, capacity=capacity)
    return replace(setup, capacity=capacity, max_model_len=engine.capacity * workload.trace.block_size + 1)


def _host_memory(setup: Setup, today: Scenario) -> list[SetupChange]:
    """From twice the largest tier, in doublings, up to what would hold every agent's context twice."""
    engine, trace, model = today.engine, today.workload.trace, today.hardware.model
    least = 2 * max(engine.capacity, int(engine.setup.host_memory))
    if least >= UNLIMITED:
        return [SetupChange(setup, note="The cache is already unlimited.")]
    if today.hardware.token_ps(TIERS[0]) is None:
        return [SetupChange(setup, note="Not simulated: the --timing file needs host_token_ps, the speed of loading.")]
    agents = setup.agents or trace.sessions
    most = max(4 * least, 2 * agents * today.workload.tokens.mean() / trace.block_size)
    if not model:
        sizes = dict.fromkeys(map(rounded_up, (least, math.sqrt(least * most), most)))
        return [_host_change(setup, size, f"{size:,} blocks", engine.capacity) for size in sizes]
    block_gib = trace.block_size * model.bytes_per_token / GIB
    low, high = (max(math.ceil(math.log2(blocks * block_gib)), 0) for blocks in (least, most))
    if today.hardware.deployment:
        fits = _MOST_HOST_GIB_A_GPU * today.hardware.deployment.placement.tensor_parallel_size
        high = max(low, min(high, int(math.log2(fits))))
    return [
        _host_change(setup, f"{gib}GiB", f"{gib:,} GiB", engine.capacity * block_gib, gib)
        for gib in dict.fromkeys(2**power for power in (low, (low + high + 1) // 2, high))
    ]


def _host_change(setup: Setup, size: int | str, words: str, cache: float, gib: int | None = None) -> SetupChange:
    """`cache` is the GPU's, in the unit of the size."""
    ratio = (gib or int(size)) / cache
    flags = {
        "vLLM": f"--kv-offloading-size {gib or 'GIB'}",
        "SGLang": f"--enable-hierarchical-cache --hicache-ratio {ratio:.1f}",
    }
    return SetupChange(replace(setup, host_memory=size), words, flags)


def _fp8(setup: Setup, today: Scenario) -> SetupChange:
    """The same bytes hold more tokens, also where a size was given in blocks."""
    engine, model = today.engine, today.hardware.model
    flags = {"vLLM": "--kv-cache-dtype fp8", "SGLang": "--kv-cache-dtype fp8_e4m3"}
    factor = int(DTYPE_BYTES[model.kv_dtype if model else "bf16"])
    if factor <= 1:
        return SetupChange(setup, "fp8", flags, "Already in use, or a type as small.")

    def grown(blocks: int) -> int | str:
        return factor * blocks if blocks < UNLIMITED else "inf"

    changed = replace(
        with_capacity(setup, today, grown(engine.capacity) if setup.capacity else None).changed(
            {tier.kind.setting: grown(tier.blocks) for tier in engine.tiers}
        ),
        kv_dtype="fp8" if model and model.name else None,
        kv_bytes_per_token=setup.kv_bytes_per_token and max(setup.kv_bytes_per_token / factor, 1),
    )
    timing = f" With --timing, it is {factor} times the tokens at the same step times." if setup.timing else ""
    return SetupChange(changed, "fp8", flags, f"It can change the model's answers, so check their quality.{timing}")


def _more_replicas(setup: Setup, replicas: int, router: str) -> list[SetupChange]:
    counts = [count for count in dict.fromkeys((math.ceil(1.5 * replicas), 2 * replicas)) if count <= MOST_REPLICAS]
    if replicas == 1 and router == "round-robin":
        # A second replica needs a first router, and nobody would choose one that scatters sessions.
        return [
            SetupChange(
                replace(setup, replicas=2, router=name),
                f"2 replicas and the {name} router",
                _ROUTERS[name],
                _ROUTER_NOTES.get(name, ""),
            )
            for name in ("sglang", "sticky")
        ]
    more = [SetupChange(replace(setup, replicas=count), f"{count:,} replicas") for count in counts]
    return more or [SetupChange(setup, note=f"Not simulated: the most is {MOST_REPLICAS:,} replicas.")]
