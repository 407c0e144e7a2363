"""Describes a simulated set-up as the `Service` from which `kvsim/launch/` writes commands and finds refusals."""

import numpy as np

from kvsim.launch.checkpoints import SIXTEEN_BIT_DTYPES, find_checkpoint
from kvsim.launch.service import Api, Role, Service, WorkerGroup
from kvsim.models.config import Model, find_model
from kvsim.policy.rule_contracts import TIER_POLICY_SETTINGS
from kvsim.serving.config import Setup
from kvsim.serving.engine.spec import Engine
from kvsim.serving.provision import Hardware
from kvsim.serving.workload.workload import Workload
from kvsim.sizes import UNLIMITED
from kvsim.trace.trace import Provider, Trace

# The settings of a server that an engine may have no flag for. The lines say so if the user gave one.
_MAY_LACK_A_FLAG = (
    "capacity",
    "disk",
    "policy",
    *TIER_POLICY_SETTINGS.values(),
    "write_policy",
    "admission",
    "prefix_cache_retention_interval",
)
_USUAL_GPUS_PER_MACHINE = 8

# These agents speak one API, whoever makes the model that they are pointed at.
_API_OF_FORMAT = {"claude-code": Api.MESSAGES, "claude-stream": Api.MESSAGES, "codex": Api.RESPONSES}


def describe_service(
    setup: Setup, engine: Engine, hardware: Hardware, entry_hardware: Hardware, workload: Workload
) -> Service:
    """Return the service that was simulated. `setup` is as the user gave it, and `engine` has the defaults."""
    model = hardware.model
    placement = hardware.deployment.placement if hardware.deployment else None
    block_size = workload.usual_block_size
    if engine.prefill:
        groups: tuple[WorkerGroup, ...] = (
            _worker_group("prefill worker", setup, engine.entry, entry_hardware, block_size),
            _worker_group("decode worker", setup, engine, hardware, block_size),
        )
    else:
        groups = (_worker_group("replica", setup, engine, hardware, block_size),)

    weight_dtype = published_dtype = placement.weight_dtype if placement else None
    if setup.weight_dtype:
        published = find_model(setup.model, setup.kv_dtype, setup.kv_bytes_per_token)
        if published and published.shape:
            published_dtype = published.shape.weight_dtype
    context = engine.setup.max_model_len
    given = setup.given()
    return Service(
        engine=setup.engine,
        checkpoint=find_checkpoint(model, published_dtype, weight_dtype),
        shape=model.shape if model else None,
        gpu=placement.gpu if placement else None,
        groups=groups,
        router=engine.router.name,
        client_apis=client_apis(workload.trace),
        kv_dtype=_kv_dtype(model) if model else None,
        block_size=block_size,
        slots_per_hybrid_block=engine.hybrid.slots_per_hybrid_block if engine.hybrid else 0,
        max_model_len=None if model and context == model.context_length else context,
        expert_parallel=setup.enable_expert_parallel,
        speculative_tokens=setup.speculative_tokens,
        retention_interval=setup.prefix_cache_retention_interval,
        api_server_count=setup.api_server_count,
        renderer_num_workers=setup.renderer_num_workers,
        rust_frontend=setup.rust_frontend,
        limits_sequences=setup.max_num_seqs is not None,
        rules=_rules(engine),
        stated_settings={
            name: (value, given[name])
            for name in _MAY_LACK_A_FLAG
            if name in given and (value := getattr(engine.setup, name))
        },
    )


def _kv_dtype(model: Model) -> str | None:
    """Return the number type that a line must give the cache, or None if the engine's default is right."""
    if model.kv_dtype not in SIXTEEN_BIT_DTYPES:
        return model.kv_dtype
    if not model.kv_dtype_given:
        return None
    # vLLM refuses the 16-bit type that is not the model's own.
    return model.shape.unquantized_dtype if model.shape else model.kv_dtype


def _rules(engine: Engine) -> dict[str, str | None]:
    """Return the GPU's policy, the host's and the admission rule, except for those that change nothing."""
    rules = {}
    if engine.policy.overridden:
        rules["policy"] = engine.policy.spec
    # Unless it is told otherwise, the host follows the GPU's policy.
    has_host = any(tier.kind.name == "host" for tier in engine.tiers)
    if has_host and engine.host_policy and (engine.host_policy.overridden or engine.policy.overridden):
        rules["host_policy"] = engine.host_policy.spec
    if engine.admission.overridden:
        rules["admission"] = engine.admission.spec
    return rules


def client_apis(trace: Trace) -> frozenset[Api]:
    """Return the APIs that the log's clients may speak, judged by the log's format or by whose models they called.

    Claude Code speaks Anthropic's Messages API, and Codex OpenAI's Responses API. Most other clients speak chat.
    """
    api_of_source = [_API_OF_FORMAT.get(source.format) for source in trace.sources]
    # `np.unique` would import numpy.ma, which slows the start of the command.
    sources_with_requests = np.bincount(trace.source).nonzero()[0]
    apis = set(filter(None, (api_of_source[source] for source in sources_with_requests)))
    has_no_api_yet = np.array([api is None for api in api_of_source])[trace.source]
    calls_by_provider = np.bincount(trace.provider[has_no_api_yet], minlength=len(Provider))
    if calls_by_provider[Provider.ANTHROPIC]:
        apis.add(Api.MESSAGES)
    if calls_by_provider[Provider.OPENAI] or calls_by_provider[Provider.OPENAI_EARLIER]:
        apis.add(Api.RESPONSES)
    return frozenset(apis or {Api.CHAT})


def _worker_group(role: Role, setup: Setup, engine: Engine, hardware: Hardware, block_size: int) -> WorkerGroup:
    resolved = engine.setup
    deployment = hardware.deployment
    assert resolved.max_num_batched_tokens and resolved.max_num_seqs
    # The tiers and the admission rule belong to the workers that compute prompts.
    computes_prompts = role != "decode worker"
    tier_blocks = {tier.kind.name: tier.blocks for tier in engine.tiers if computes_prompts}

    def bytes_for_each_rank(tier: str, num_ranks: int) -> float | None:
        if tier not in tier_blocks:
            return 0
        block_bytes = hardware.tier_block_bytes(tier, block_size)
        if not block_bytes or tier_blocks[tier] >= UNLIMITED:
            # The line then leaves the size for the reader to fill in.
            return None
        return tier_blocks[tier] * block_bytes / num_ranks

    # A hybrid model's blocks are counted otherwise by each engine, so a size in blocks cannot be passed on.
    pins_cache_size = False
    if setup.capacity is not None and deployment and not engine.hybrid and deployment.holds_a_context(block_size):
        pins_cache_size = engine.rank_capacity <= deployment.kv_slots(block_size)
    return WorkerGroup(
        role=role,
        count=resolved.replicas,
        tensor_parallel_size=resolved.tensor_parallel_size or 1,
        ranks=engine.ranks,
        ranks_share_experts=engine.ranks_step_together,
        gpus_per_machine=deployment.gpu.gpus_per_machine if deployment else _USUAL_GPUS_PER_MACHINE,
        memory_share=resolved.gpu_memory_utilization,
        max_num_batched_tokens=resolved.max_num_batched_tokens,
        max_num_seqs=resolved.max_num_seqs,
        cache_blocks=engine.rank_capacity,
        pins_cache_size=pins_cache_size,
        host_blocks=engine.per_rank(tier_blocks.get("host", 0)),
        host_bytes=bytes_for_each_rank("host", engine.ranks),
        writes_back=computes_prompts and any(tier.writes_back for tier in engine.tiers),
        pool_bytes=bytes_for_each_rank("pool", resolved.replicas * engine.ranks),
        admission=engine.admission.name if computes_prompts else "fcfs",
    )
