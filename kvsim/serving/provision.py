"""Works out the hardware that a `Setup` describes: a model on GPUs, its step times, cache sizes and engine limits."""

import math
from dataclasses import dataclass, replace
from typing import Self

from kvsim.errors import KvsimError
from kvsim.hardware.coverage import Coverage
from kvsim.hardware.deployment import Deployment, default_acceptance_length, deploy, find_gpu
from kvsim.hardware.evidence import step_time_source
from kvsim.hardware.step_time import StepTime
from kvsim.hardware.timing_file import Timing, read_timing
from kvsim.launch import sglang, vllm
from kvsim.launch.engines import ENGINES
from kvsim.models.config import Model, find_model
from kvsim.serving.config import Setup
from kvsim.serving.engine.spec import Side
from kvsim.serving.tiers import TIERS, Tier, TierKind
from kvsim.serving.timing import step_time_for
from kvsim.sizes import UNLIMITED, parse_capacity

DEFAULT_MODEL = "llama-3.1-70b"
DEFAULT_GPU = "h100"
DEFAULT_GPUS = 8
# The engine's limits where no GPU is known.
DEFAULT_TOKEN_BUDGET = 8192
DEFAULT_MAX_NUM_SEQS = 256
# What KV data can be loaded over: the link from each tier, and the link from prefill to decode workers.
_LINKS = (*(kind.name for kind in TIERS), "transfer")


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The model and GPUs of one rank, and their speeds. With `--timing`, the model and the GPUs may be unknown."""

    model: Model | None
    """Its bytes for each token include any copies that the rank's GPUs keep of the same KV data."""
    deployment: Deployment | None
    step_time: StepTime
    link_ps: dict[str, int | None]
    """The picoseconds to load one token over each link, or None where that is unknown."""
    acceptance_length: float | None
    assumptions: list[str]
    """The defaults that were assumed, in words for the user."""
    timing: Timing | None
    """The contents of the `--timing` file, if there is one."""
    coverage: Coverage | None
    """What the `--timing` file's benchmarks measured, if it says so and they were of this very layout."""
    usable_share: float = 1
    """The share of a cache's memory that the simulated blocks get. It is below 1 where the engine splits it."""

    @classmethod
    def of(cls, setup: Setup) -> Self:
        """Resolve a set-up's hardware. Raise `KvsimError` if it is impossible or lacks a speed that it needs."""
        _check_acceptance_length(setup)
        if needs_deployment(setup):
            deployment, assumptions = _deployment(setup)
            model: Model | None = deployment.model
            acceptance_length = deployment.acceptance_length
        else:
            deployment = None
            assumptions = []
            model = find_model(setup.model, setup.kv_dtype, setup.kv_bytes_per_token)
            acceptance_length = setup.acceptance_length
            if setup.speculative_tokens and acceptance_length is None:
                acceptance_length = default_acceptance_length(setup.model, setup.speculative_tokens)
                assumptions.append(f"--acceptance-length {acceptance_length:g}, as measured on coding prompts")
        timing = read_timing(setup.timing) if setup.timing else None
        step_time, coverage = _step_time(setup, deployment, timing)
        speed_sources = [step_time, deployment.step_time] if deployment else [step_time]
        link_ps, link_assumptions = _link_speeds(setup, model, speed_sources)
        usable_share, split_assumptions = _usable_share(setup, deployment)
        return cls(
            model=model,
            deployment=deployment,
            step_time=replace(step_time, transfer_token_ps=link_ps["transfer"]),
            link_ps=link_ps,
            acceptance_length=acceptance_length,
            assumptions=assumptions + link_assumptions + split_assumptions,
            timing=timing,
            coverage=coverage,
            usable_share=usable_share,
        )

    def with_sequences_that_start(self, setup: Setup, usual_block_size: int) -> Self:
        """Return this hardware with a lower default for `--max-num-seqs`, if vLLM would not start with its own.

        vLLM wants a cache block for each sequence of a recurrent model. A running request holds several blocks, so the
        lower limit is still more than the cache can run.
        """
        deployment = self.deployment
        if not (deployment and deployment.placement.shape.recurrent) or setup.engine != "vllm" or setup.max_num_seqs:
            return self
        limit = vllm.safe_recurrent_sequences(self._capacity(setup, usual_block_size) // setup.data_parallel_size)
        if limit >= deployment.max_num_seqs:
            return self
        lowered = f"--max-num-seqs {limit}, since vLLM needs a cache block for each sequence of this model"
        assumptions = [lowered if phrase.startswith("--max-num-seqs") else phrase for phrase in self.assumptions]
        return replace(self, deployment=replace(deployment, max_num_seqs=limit), assumptions=assumptions)

    def token_ps(self, kind: TierKind) -> int | None:
        """Return the picoseconds to load one token from a tier, or None if that is unknown."""
        return self.link_ps[kind.name]

    def workers(self, setup: Setup, usual_block_size: int) -> Side:
        """Return the description of workers on this hardware, with their cache size and engine limits filled in."""
        deployment = self.deployment
        num_ranks = setup.data_parallel_size
        layout = self.model.layout(usual_block_size) if self.model else None
        block_size = layout.block_size if layout else usual_block_size
        capacity = self._capacity(setup, usual_block_size)
        token_budget, max_num_seqs = self._default_limits(setup, capacity // num_ranks * block_size)
        resolved: dict[str, object] = {
            "capacity": capacity,
            "acceptance_length": self.acceptance_length,
            "max_num_batched_tokens": setup.max_num_batched_tokens or token_budget,
            "max_num_seqs": setup.max_num_seqs or max_num_seqs,
        }
        if deployment:
            resolved["gpu"] = deployment.placement.gpu.name
            resolved["tensor_parallel_size"] = deployment.placement.tensor_parallel_size
            resolved["weight_dtype"] = deployment.placement.weight_dtype
            resolved["gpu_memory_utilization"] = deployment.gpu_memory_utilization

        # The ranks of a mixture of experts step together. A model of unknown shape is taken to be one.
        shape = self.model.shape if self.model else None
        has_experts = shape is None or shape.expert_weights > 0
        return Side(
            setup=setup.changed(resolved),
            step_time=self.step_time,
            capacity=capacity,
            hybrid=layout if layout and layout.slots_per_hybrid_block else None,
            ranks_step_together=num_ranks > 1 and has_experts,
        )

    def _capacity(self, setup: Setup, usual_block_size: int) -> int:
        """Return the blocks in one replica's GPU cache: as the user stated them, or else all that its GPUs hold."""
        num_ranks = setup.data_parallel_size
        if self.deployment and setup.capacity is None:
            return num_ranks * int(self.usable_share * self.deployment.kv_slots(usual_block_size))
        if not self.model:
            return _size_in_blocks(setup.capacity, usual_block_size, None, num_ranks)
        layout = self.model.layout(usual_block_size)
        slot_bytes = layout.slot_bytes / self.usable_share
        return _size_in_blocks(setup.capacity, layout.block_size, slot_bytes, num_ranks, layout.slots_per_block)

    def _default_limits(self, setup: Setup, rank_cache_tokens: int) -> tuple[int, int]:
        """Return the engine's defaults for `max_num_batched_tokens` and `max_num_seqs`."""
        if not self.deployment:
            return DEFAULT_TOKEN_BUDGET, DEFAULT_MAX_NUM_SEQS
        max_num_seqs = self.deployment.max_num_seqs
        if setup.engine == "sglang":
            num_contexts = rank_cache_tokens / (setup.max_model_len or UNLIMITED)
            shape = self.deployment.placement.shape
            max_num_seqs = sglang.default_sequences(shape, setup.data_parallel_size, num_contexts)
        return self.deployment.max_num_batched_tokens, max_num_seqs

    def tiers(self, setup: Setup, usual_block_size: int) -> tuple[Tier, ...]:
        """Return the tiers that the set-up gives a size, nearest first. Raise if one has no known speed."""
        layout = self.model.layout(usual_block_size) if self.model else None
        block_size = layout.block_size if layout else usual_block_size
        slots_per_block = layout.slots_per_block if layout else 1
        num_ranks = setup.prefill_data_parallel_size or setup.data_parallel_size
        tiers = []
        for kind in TIERS:
            size = getattr(setup, kind.setting)
            if _is_zero(size):
                continue
            token_ps = self.token_ps(kind)
            if token_ps is None:
                raise _no_speed_error(f"the {kind.name} tier", kind.name)
            block_bytes = self.tier_block_bytes(kind.name, usual_block_size)
            num_parts = 1 if kind.shared else num_ranks
            num_blocks = _size_in_blocks(size, block_size, block_bytes, num_parts, slots_per_block)
            writes_back = kind.name == "host" and setup.write_policy == "write-back"
            tiers.append(Tier(kind, num_blocks, token_ps, writes_back))
        return tuple(tiers)

    def tier_block_bytes(self, tier: str, usual_block_size: int) -> float | None:
        """Return the memory that one block takes in the tier of this name, or None if no model is known."""
        if not self.model:
            return None
        layout = self.model.layout(usual_block_size)
        if tier != "host" or not self.deployment:
            return layout.host_slot_bytes
        # The GPUs of a rank can share one copy of a latent cache only if they are in the same machine.
        machines = math.ceil(self.model.kv.gpus / self.deployment.gpu.gpus_per_machine)
        return min(machines * layout.host_slot_bytes, layout.slot_bytes) / self.usable_share


def _usable_share(setup: Setup, deployment: Deployment | None) -> tuple[float, list[str]]:
    """Return the share of the cache's memory that is simulated, and a phrase that says why if it is not all of it.

    The simulator has one pool for all layers. Where SGLang must keep two, the pool gets the size of the one for full
    attention. That errs on the safe side, since checkpoints then take room in it too.
    """
    if not deployment or setup.engine != "sglang":
        return 1, []
    split = sglang.memory_split(
        deployment.placement.shape,
        deployment.layout(vllm.BLOCK_SIZE).slots_per_hybrid_block,
        speculates=setup.speculative_tokens > 0,
        has_tiers=not (_is_zero(setup.host_memory) and _is_zero(setup.shared_pool)),
        has_prefill_workers=setup.prefill_replicas > 0,
    )
    if not split:
        return 1, []
    share = split.full_attention_share
    return share, [f"only {share:.0%} of the cache's memory, which is what SGLang gives to full attention here"]


def needs_deployment(setup: Setup) -> bool:
    """Return whether the model must be placed on GPUs. It need not be if step times and a capacity are given."""
    gpu_settings = (setup.gpu, setup.tensor_parallel_size, setup.weight_dtype, setup.gpu_memory_utilization)
    return not setup.timing or setup.capacity is None or any(value is not None for value in gpu_settings)


def _size_in_blocks(
    size: object, block_size: int, slot_bytes: float | None, num_ranks: int, slots_per_block: int = 1
) -> int:
    """Return a cache's size in blocks. Raise if that is too small to give each rank a block."""
    num_blocks = parse_capacity(size, block_size, slot_bytes, slots_per_block)
    if num_blocks < num_ranks:
        raise KvsimError(f"a replica's {size} is {num_blocks} blocks, too few to divide between {num_ranks} ranks")
    return num_blocks


def _is_zero(size: object) -> bool:
    """Return whether a size means that there is no such cache, as 0, "0GiB" and "none" do."""
    text = str(size).strip().lower()
    return text == "none" or (text.startswith("0") and not any(digit in text for digit in "123456789"))


def _no_speed_error(description: str, link: str) -> KvsimError:
    """Return the error for a link that is used, but whose speed is unknown."""
    return KvsimError(
        f"{description} has no speed: add {link}_token_ps to the --timing file, "
        f"or give --model with --gpu or --{link}-bandwidth"
    )


def _check_acceptance_length(setup: Setup) -> None:
    """Raise if `--acceptance-length` is impossible with this number of draft tokens."""
    if setup.acceptance_length is None:
        return
    if not setup.speculative_tokens:
        raise KvsimError("--acceptance-length needs --speculative-tokens")
    longest = setup.speculative_tokens + 1
    if not 1 <= setup.acceptance_length <= longest:
        raise KvsimError(
            f"--acceptance-length must be from 1 to {longest}, one more than the drafts; not {setup.acceptance_length}"
        )


def _deployment(setup: Setup) -> tuple[Deployment, list[str]]:
    """Place the model on its GPUs. Return that deployment, and the defaults that were assumed for it."""
    assumptions = []
    model_name = setup.model
    gpu_name = setup.gpu
    tensor_parallel_size = setup.tensor_parallel_size
    if model_name is None:
        model_name = DEFAULT_MODEL
        assumptions.append(f"--model {model_name}")
        if gpu_name is None and tensor_parallel_size is None:
            tensor_parallel_size = DEFAULT_GPUS
            assumptions.append(f"--tensor-parallel-size {tensor_parallel_size}")
    if gpu_name is None:
        gpu_name = DEFAULT_GPU
        assumptions.append(f"--gpu {gpu_name}")

    model = find_model(model_name, setup.kv_dtype, setup.kv_bytes_per_token)
    assert model
    deployment = deploy(
        model,
        find_gpu(gpu_name),
        tensor_parallel_size,
        setup.weight_dtype,
        setup.gpu_memory_utilization,
        setup.max_model_len,
        setup.max_num_batched_tokens,
        setup.max_num_seqs,
        data_parallel_size=setup.data_parallel_size,
        expert_parallel=setup.enable_expert_parallel,
        engine=setup.engine,
        speculative_tokens=setup.speculative_tokens,
        acceptance_length=setup.acceptance_length,
    )
    if setup.tensor_parallel_size and not setup.max_model_len and setup.capacity is None:
        deployment = deployment.with_context_shortened_to_fit()

    origin = f"{ENGINES[setup.engine].NAME}'s on this GPU"
    if not setup.max_num_batched_tokens:
        assumptions.append(f"--max-num-batched-tokens {deployment.max_num_batched_tokens}, {origin}")
    if not setup.max_num_seqs and setup.engine == "vllm":
        assumptions.append(f"--max-num-seqs {deployment.max_num_seqs}, {origin}")
    return deployment, assumptions + deployment.assumptions


def _step_time(setup: Setup, deployment: Deployment | None, timing: Timing | None) -> tuple[StepTime, Coverage | None]:
    """Return the step times, whose `source` states their error for this set-up, and what was measured of it."""
    if timing:
        return step_time_for(timing, setup, deployment)
    assert deployment
    source = step_time_source(deployment.placement, prefill_workers=setup.prefill_replicas > 0)
    return replace(deployment.step_time, source=source), None


def _link_speeds(setup: Setup, model: Model | None, sources: list[StepTime]) -> tuple[dict[str, int | None], list[str]]:
    """Return the picoseconds to load one token over each link, and the assumptions that were made for that."""
    link_ps = {link: _link_token_ps(link, setup, model, sources) for link in _LINKS}
    assumptions = []
    network_link_is_used = {"pool": not _is_zero(setup.shared_pool), "transfer": setup.prefill_replicas > 0}
    for link, is_used in network_link_is_used.items():
        if is_used and link_ps[link] is None and link_ps["host"] is not None:
            link_ps[link] = link_ps["host"]
            assumptions.append(f"{link}_token_ps as host_token_ps, since the --timing file has none")
    if setup.prefill_replicas and link_ps["transfer"] is None:
        raise _no_speed_error("the link from the prefill workers", "transfer")
    return link_ps, assumptions


def _link_token_ps(link: str, setup: Setup, model: Model | None, sources: list[StepTime]) -> int | None:
    """Return one link's picoseconds for a token, from its bandwidth flag or else from the first source that has it."""
    gigabytes_per_second = getattr(setup, f"{link}_bandwidth")
    if gigabytes_per_second is None:
        stated_times = (getattr(source, f"{link}_token_ps", None) for source in sources)
        return next((token_ps for token_ps in stated_times if token_ps is not None), None)
    if not model:
        raise KvsimError(f"--{link}-bandwidth needs --model or --kv-bytes-per-token")
    layout = model.layout(1)
    # At 1 GB a second, a byte takes 1,000 picoseconds. A replica's ranks divide its bandwidth between them.
    return round(1000 * layout.host_slot_bytes / layout.block_size * setup.data_parallel_size / gigabytes_per_second)
