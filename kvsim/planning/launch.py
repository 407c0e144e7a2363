"""The shell lines that start a set-up with vLLM or SGLang. Words in capitals are the reader's to fill in."""

import json
import shlex
from collections.abc import Iterator
from typing import Literal

from kvsim.analysis.levers.changes import GIB, entry_layout
from kvsim.serving.config import DEFAULT_ROUTER
from kvsim.serving.engine.spec import Engine
from kvsim.serving.scenario import Scenario

Role = Literal["replica", "prefill worker", "decode worker"]
_GPUS_IN_A_MACHINE = 8
# vLLM's router and SGLang's name their policies alike. Only the first has a sticky one.
_POLICIES = {
    DEFAULT_ROUTER: "round_robin",
    "random": "random",
    "sglang": "cache_aware",
    "sticky": "sticky_least_loaded",
}
_LLM_D = {"llm-d": "its Helm chart's default scorers", "llm-d-affinity": "the set-up of its optimized-baseline guide"}
_VLLM_FLAGS = ("gpu_memory_utilization", "max_num_batched_tokens", "max_num_seqs", "prefix_cache_retention_interval")


def launch_lines(scenario: Scenario) -> list[str]:
    engine, lines = scenario.engine, []
    sides: dict[Role, Engine] = (
        {"prefill worker": engine.entry, "decode worker": engine} if engine.prefill else {"replica": engine}
    )
    if scenario.setup.weight_dtype:
        lines.append(f"# MODEL is a checkpoint with {scenario.setup.weight_dtype} weights")
    if scenario.setup.speculative_tokens and not _drafts_itself(scenario):
        lines.append("# DRAFT is a draft model for it")
    if pool := _tier_gib(scenario, "pool"):
        lines += [f"# A Mooncake store, to which the workers give {pool:,} GiB in all (global_segment_size)"]
        lines += ["mooncake_master --port 50051"]
    for role, side in sides.items():
        gpus, count = (side.setup.tensor_parallel_size or 1) * side.ranks, side.setup.replicas
        machines = f", over {-(-gpus // _GPUS_IN_A_MACHINE)} machines: add the flags that join them"
        lines.append(f"# {count} × {role} of {gpus} GPU{'s' * (gpus > 1)}{machines * (gpus > _GPUS_IN_A_MACHINE)}")
        words = (_vllm if scenario.setup.engine == "vllm" else _sglang)(scenario, side, role)
        lines.append(shlex.join(map(str, words)))
    return [*lines, *_router(scenario), *_without_a_flag(scenario)]


def _tier_gib(scenario: Scenario, name: str) -> int:
    layout = entry_layout(scenario)
    blocks = sum(tier.blocks for tier in scenario.engine.tiers if tier.kind.name == name)
    return round(blocks * layout.host_slot_bytes / GIB) if layout else 0


def _context(scenario: Scenario) -> int | None:
    """The limit, where it is not the model's own."""
    limit, model = scenario.engine.setup.max_model_len, scenario.hardware.model
    return None if model and limit == model.context_length else limit


def _drafts_itself(scenario: Scenario) -> bool:
    model = scenario.hardware.model
    return bool(model and model.shape and model.shape.ships_drafts)


def _vllm(scenario: Scenario, side: Engine, role: Role) -> Iterator[object]:
    given = scenario.setup
    yield from ("python", "-m", "dynamo.vllm", "--model") if side.router.name == "dynamo" else ("vllm", "serve")
    yield from ("MODEL", "--tensor-parallel-size", side.setup.tensor_parallel_size)
    yield from ("--data-parallel-size", side.ranks) if side.ranks > 1 else ()
    yield from ["--enable-expert-parallel"] * given.enable_expert_parallel
    yield from ("--kv-cache-dtype", _dtype(given.kv_dtype, "fp8")) if given.kv_dtype else ()
    yield from ("--max-model-len", limit) if (limit := _context(scenario)) else ()
    yield from (word for name, words in given.given().items() if name in _VLLM_FLAGS for word in words)
    if given.speculative_tokens:
        method = {"method": "mtp"} if _drafts_itself(scenario) else {"method": "eagle3", "model": "DRAFT"}
        yield from ("--speculative-config", _json(method | {"num_speculative_tokens": given.speculative_tokens}))
    if side.router.name == "dynamo" and role != "replica":
        yield from ("--disaggregation-mode", role.split()[0])
    connectors: list[dict[str, object]] = [] if role == "replica" else [{"kv_connector": "NixlConnector"}]
    # Each data-parallel rank is an engine, with a buffer of its own.
    host = 0 if role == "decode worker" else _tier_gib(scenario, "host") / side.ranks
    if role != "decode worker" and _tier_gib(scenario, "pool"):
        connectors.append({"kv_connector": "MooncakeStoreConnector"})
    if host and not connectors:
        yield from ("--kv-offloading-size", f"{host:g}")
    elif host:
        size = {"cpu_bytes_to_use": int(host * GIB)}
        connectors.append({"kv_connector": "OffloadingConnector", "kv_connector_extra_config": size})
    if connectors := [each | {"kv_role": "kv_both"} for each in connectors]:
        several = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        config = (
            several | {"kv_connector_extra_config": {"connectors": connectors}} if connectors[1:] else connectors[0]
        )
        yield from ("--kv-transfer-config", _json(config))


def _sglang(scenario: Scenario, side: Engine, role: Role) -> Iterator[object]:
    given, gpus = scenario.setup, (side.setup.tensor_parallel_size or 1) * side.ranks
    yield from ("python", "-m", "dynamo.sglang" if side.router.name == "dynamo" else "sglang.launch_server")
    # With data-parallel attention, its tensor-parallel size counts the GPUs of all ranks.
    together = side.ranks > 1 and side.ranks_step_together
    yield from ("--model-path", "MODEL", "--tp-size", gpus if together else side.setup.tensor_parallel_size)
    yield from ("--dp-size", side.ranks, *["--enable-dp-attention"] * together) if side.ranks > 1 else ()
    flags = {
        "--ep-size": given.enable_expert_parallel and gpus,
        "--kv-cache-dtype": given.kv_dtype and _dtype(given.kv_dtype, "fp8_e4m3"),
        "--context-length": _context(scenario),
        "--mem-fraction-static": given.gpu_memory_utilization,
        "--chunked-prefill-size": given.max_num_batched_tokens,
        "--max-running-requests": given.max_num_seqs and given.max_num_seqs * (side.ranks if together else 1),
        "--schedule-policy": side.admission.name == "longest-prefix" and role != "decode worker" and "lpm",
        "--disaggregation-mode": role != "replica" and role.split()[0],
    }
    yield from (word for flag, value in flags.items() if value for word in (flag, value))
    if drafts := given.speculative_tokens:
        method = ["EAGLE"] if _drafts_itself(scenario) else ["EAGLE3", "--speculative-draft-model-path", "DRAFT"]
        yield from ("--speculative-algorithm", *method, "--speculative-num-steps", drafts)
        yield from ("--speculative-eagle-topk", 1, "--speculative-num-draft-tokens", drafts + 1)
    tiers = {} if role == "decode worker" else {tier.kind.name: tier.blocks for tier in side.tiers}
    if tiers.keys() & {"host", "pool"}:
        yield "--enable-hierarchical-cache"
        yield from ("--hicache-ratio", f"{tiers['host'] / side.capacity:.2f}") if "host" in tiers else ()
        yield from ("--hicache-storage-backend", "mooncake") if "pool" in tiers else ()


def _dtype(name: str, fp8: str) -> str:
    return {"fp8": fp8, "bf16": "bfloat16", "fp16": "float16"}.get(name, name)


def _json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _router(scenario: Scenario) -> list[str]:
    engine, name = scenario.engine, scenario.engine.router.name
    ranks = max(engine.ranks, engine.entry.ranks)
    if engine.setup.replicas == 1 and not engine.prefill and (ranks == 1 or name == DEFAULT_ROUTER):
        return []
    if name == "dynamo":
        return ["python -m dynamo.frontend --router-mode kv"]
    if name in _LLM_D:
        return [f"# In front of them: llm-d, with {_LLM_D[name]}"]
    if name not in _POLICIES:
        return [f"# In front of them: a router that follows kvsim's {name}"]
    of_vllm = scenario.setup.engine == "vllm" or name == "sticky"
    words = ["vllm-router" if of_vllm else "python -m sglang_router.launch_router", "--policy", _POLICIES[name]]
    if ranks > 1 and name != DEFAULT_ROUTER:
        words.append(f"--intra-node-data-parallel-size {ranks}" if of_vllm else "--dp-aware")
    if engine.prefill:
        words.append(f"--{'vllm-' * of_vllm}pd-disaggregation --prefill URL --decode URL")
    else:
        words.append("--worker-urls URLS")
    notes = ["# Repeat --prefill and --decode for each worker"] * bool(engine.prefill)
    return [*notes, *["# Clients name their session in X-Session-ID"] * (name == "sticky"), " ".join(words)]


def _without_a_flag(scenario: Scenario) -> list[str]:
    given, names = scenario.setup.given(), ["capacity", "disk", "policy"]
    is_lpm = scenario.setup.engine == "sglang" and scenario.engine.admission.name == "longest-prefix"
    words = [word for name in names + ["admission"] * (not is_lpm) for word in given.get(name, ())]
    return [f"# Simulated, but not set by these lines: {' '.join(words)}"] if words else []
