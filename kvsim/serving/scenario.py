"""Works a `Setup` out for a workload: its model, GPUs, step times, sizes and load, and what had to be assumed."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

from kvsim.errors import KvsimError
from kvsim.hardware.deployment import Deployment, deploy, find_gpu
from kvsim.hardware.step_time import StepTime, read_timing
from kvsim.models.config import Model, find_model
from kvsim.models.layout import CacheLayout, check_retention_interval
from kvsim.policy.loader import PolicyFactory, find_policy
from kvsim.serving.config import DEFAULT_ROUTER, Setup
from kvsim.serving.engine.serve import Engine, check_length
from kvsim.serving.rules.contracts import PARTS
from kvsim.serving.tiers import TIERS, Tier, TierKind
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import DEFAULT_ATTENTION_LENGTH
from kvsim.sizes import parse_capacity
from kvsim.trace.limits import MAX_SECONDS

DEFAULT_MODEL, DEFAULT_GPU, DEFAULT_GPUS = "llama-3.1-70b", "h100", 8
DEFAULT_BUDGET, DEFAULT_SEQUENCES = 8192, 256
_FEW_REQUESTS = 20


@dataclass(frozen=True)
class Hardware:
    """The model's bytes a token include the copies on a replica's GPUs. With `--timing`, neither need be known."""

    model: Model | None
    deployment: Deployment | None
    step_time: StepTime
    assumptions: list[str]

    @property
    def step_limits(self) -> tuple[int, int]:
        """The engine's own budget and most sequences, on this GPU."""
        if self.deployment:
            return self.deployment.max_num_batched_tokens, self.deployment.max_num_seqs
        return DEFAULT_BUDGET, DEFAULT_SEQUENCES

    def token_ps(self, kind: TierKind) -> int | None:
        """The time to load a token from that tier, if it is known."""
        return getattr(self.step_time, f"{kind.name}_token_ps")


@dataclass(eq=False)
class Lookups:
    """What names and files stand for. Scenarios that share this read each file once, and share each policy."""

    _parts: dict[tuple[str, object], PolicyFactory] = field(default_factory=dict)
    _hardware: dict[Setup, Hardware] = field(default_factory=dict)

    def part(self, setting: str, given: str | PolicyFactory) -> PolicyFactory:
        if (setting, given) not in self._parts:
            self._parts[setting, given] = find_policy(given, PARTS[setting])
        return self._parts[setting, given]

    def hardware(self, setup: Setup) -> Hardware:
        setup = replace(setup, policy="", admission="", router="", replicas=1, agents=None, speedup=None, duration=None)
        if setup not in self._hardware:
            self._hardware[setup] = _hardware(setup)
        return self._hardware[setup]


@dataclass(frozen=True, eq=False)
class Scenario:
    """All that one simulation needs. `setup` is as it was given, and `engine.setup` has every default filled in."""

    setup: Setup
    workload: Workload
    hardware: Hardware
    layout: CacheLayout | None
    engine: Engine
    load: Load
    seed: int

    @classmethod
    def of(cls, workload: Workload, setup: Setup, seed: int = 0, lookups: Lookups | None = None) -> Self:
        lookups = lookups or Lookups()
        policy, admission = lookups.part("policy", setup.policy), lookups.part("admission", setup.admission)
        router = lookups.part("router", setup.router or DEFAULT_ROUTER)
        hardware = lookups.hardware(setup)
        model, deployment = hardware.model, hardware.deployment
        own_limit = model.context_length if model else None
        limit = setup.max_model_len or (deployment.context_length if deployment else own_limit)
        overlong = setup.overlong or ("reject" if setup.max_model_len or limit != own_limit else "compact")
        usual = workload.usual_block_size
        layout = model.layout(usual) if model else None
        check_retention_interval(setup.prefix_cache_retention_interval, layout)
        workload = _with_outputs(workload, setup).in_blocks_of(layout.block_size if layout else usual)
        workload = workload.within(limit) if limit and overlong == "compact" else workload
        load = _load(workload, setup)
        check_length(workload, load)

        def blocks(size: object, slot_bytes: float | None) -> int:
            return parse_capacity(size, workload.trace.block_size, slot_bytes)

        if deployment and setup.capacity is None:
            capacity = deployment.kv_slots(usual)
        else:
            capacity = blocks(setup.capacity, layout.slot_bytes if layout else None)
        given = {kind: size for kind in TIERS if not _is_zero(size := getattr(setup, kind.setting))}
        host_slot_bytes = layout.host_slot_bytes if layout else None
        sizes = {kind: blocks(given[kind], host_slot_bytes) if kind in given else 0 for kind in TIERS}
        tiers = tuple(_tier(kind, size, hardware) for kind, size in sizes.items() if size)
        filled = {
            "max_num_batched_tokens": setup.max_num_batched_tokens or hardware.step_limits[0],
            "max_num_seqs": setup.max_num_seqs or hardware.step_limits[1],
            "max_model_len": limit,
            "overlong": overlong,
            "capacity": capacity,
            **{kind.setting: size for kind, size in sizes.items()},
            "policy": policy.name,
            "admission": admission.name,
            "router": router.name,
            "arrivals": "closed" if load.closed else "recorded",
            "speedup": load.speedup,
            # JSON has no infinity, and no pause is longer than this.
            "max_gap": load.max_gap and min(load.max_gap, MAX_SECONDS),
        }
        if deployment:
            filled |= {
                "gpu": deployment.placement.gpu.name,
                "tensor_parallel_size": deployment.placement.tensor_parallel_size,
                "weight_dtype": deployment.placement.weight_dtype,
                "gpu_memory_utilization": deployment.gpu_memory_utilization,
            }
        attention_length = (model and model.attention_length) or DEFAULT_ATTENTION_LENGTH
        hybrid, parts = layout if layout and layout.side_slots else None, (policy, router, admission)
        engine = Engine(setup.changed(filled), hardware.step_time, capacity, tiers, *parts, attention_length, hybrid)
        return cls(setup, workload, hardware, layout, engine, load, seed)

    @property
    def gpus(self) -> int | None:
        """Of all replicas. None where only step times were given."""
        each = self.engine.setup.tensor_parallel_size
        return each and each * self.setup.replicas

    @property
    def expected_requests(self) -> int:
        return self.workload.expected_requests(self.load)

    @property
    def rejected(self) -> int:
        """How many of the trace's requests, also of sessions that no agent would draw."""
        return int(self.engine.rejects(self.workload).sum())

    def with_part(self, setting: str, factory: PolicyFactory) -> Self:
        """With another form of its policy, router or admission rule, such as the compiled one."""
        return replace(self, engine=replace(self.engine, **{setting: factory}))  # type: ignore[arg-type]


def _with_outputs(workload: Workload, setup: Setup) -> Workload:
    trace = workload.trace
    if setup.output_tokens:
        return workload.with_outputs(setup.output_tokens)
    # A few lines against stated step times are an exercise of the rules, in which a recorded 0 counts as 1.
    if trace.lacks_output_lengths and not (setup.timing and len(trace) < _FEW_REQUESTS):
        raise KvsimError(
            f"{trace.label} lacks the output lengths of most requests, and an engine's time and memory depend on "
            "them. Give a typical length with --output-tokens N, or name their column with --column output_tokens=NAME"
        )
    return workload


def _is_zero(size: object) -> bool:
    text = str(size).strip().lower()
    return text == "none" or (text[:1] == "0" and not any(digit in text for digit in "123456789"))


def _tier(kind: TierKind, blocks: int, hardware: Hardware) -> Tier:
    if (token_ps := hardware.token_ps(kind)) is None:
        raise KvsimError(
            f"the {kind.name} tier has no speed: add {kind.name}_token_ps to the --timing file, "
            f"or give --model with --gpu or --{kind.name}-bandwidth"
        )
    return Tier(kind, blocks, token_ps)


def _hardware(setup: Setup) -> Hardware:
    name, gpu, gpus, assumed = setup.model, setup.gpu, setup.tensor_parallel_size, []
    about_gpus = gpu, gpus, setup.weight_dtype, setup.gpu_memory_utilization
    if setup.timing and setup.capacity is not None and all(each is None for each in about_gpus):
        model = find_model(name, setup.kv_dtype, setup.kv_bytes_per_token)
        return Hardware(model, None, _step_time(setup, model, None), [])
    if name is None:
        assumed.append(f"--model {(name := DEFAULT_MODEL)}")
        if gpu is None and gpus is None:
            assumed.append(f"--tensor-parallel-size {(gpus := DEFAULT_GPUS)}")
    if gpu is None:
        assumed.append(f"--gpu {(gpu := DEFAULT_GPU)}")
    model = find_model(name, setup.kv_dtype, setup.kv_bytes_per_token)
    assert model
    limits = setup.max_model_len, setup.max_num_batched_tokens, setup.max_num_seqs
    deployment = deploy(model, find_gpu(gpu), gpus, setup.weight_dtype, setup.gpu_memory_utilization, *limits)
    if setup.tensor_parallel_size and not setup.max_model_len and setup.capacity is None:
        deployment = deployment.with_vast_context_cut()
    model = deployment.model
    for flag, given, default in (
        ("--max-num-batched-tokens", setup.max_num_batched_tokens, deployment.max_num_batched_tokens),
        ("--max-num-seqs", setup.max_num_seqs, deployment.max_num_seqs),
    ):
        assumed += [] if given else [f"{flag} {default}, vLLM's on this GPU"]
    return Hardware(model, deployment, _step_time(setup, model, deployment), assumed + deployment.assumptions)


def _step_time(setup: Setup, model: Model | None, deployment: Deployment | None) -> StepTime:
    """A tier's speed is the first that is known of its flag, the `--timing` file and the GPU's links."""
    sources = ([read_timing(setup.timing)] if setup.timing else []) + ([deployment.step_time] if deployment else [])

    def token_ps(tier: str) -> int | None:
        if (bandwidth := getattr(setup, f"{tier}_bandwidth")) is None:
            return next((ps for each in sources if (ps := getattr(each, f"{tier}_token_ps")) is not None), None)
        if not model:
            raise KvsimError(f"--{tier}-bandwidth needs --model or --kv-bytes-per-token")
        if not bandwidth >= 0.001:
            raise KvsimError(f"--{tier}-bandwidth is in GB a second, at least 0.001; not {bandwidth:g}")
        layout = model.layout(1)
        return round(1000 * layout.host_slot_bytes / layout.block_size / bandwidth)

    return replace(sources[0], **{f"{kind.name}_token_ps": token_ps(kind.name) for kind in TIERS})  # type: ignore[arg-type]


def _load(workload: Workload, setup: Setup) -> Load:
    closed, speedup = setup.arrivals == "closed" or bool(setup.agents), setup.speedup
    for wrong, problem in (
        (setup.agents and setup.arrivals == "recorded", "--agents is a closed loop, so it has no recorded arrivals"),
        (speedup is not None and not 0 < speedup < math.inf, f"--speedup must be above 0, not {speedup}"),
        (closed and speedup not in (None, 1), "--speedup is for recorded arrivals; in a closed loop, add --agents"),
        (setup.max_gap is not None and not closed, "--max-gap needs --agents or --arrivals closed"),
        (setup.duration is not None and not setup.agents, "--duration needs --agents"),
        (setup.warmup_seconds is not None and not setup.agents, "--warmup-seconds needs --agents"),
        (
            setup.duration is not None and not 1e-3 <= setup.duration <= MAX_SECONDS,
            f"--duration must be from 0.001 to {MAX_SECONDS:,} seconds, not {setup.duration}",
        ),
        ((setup.warmup_seconds or 0) > MAX_SECONDS, f"--warmup-seconds must be at most {MAX_SECONDS:,}"),
    ):
        if wrong:
            raise KvsimError(problem)
    if setup.agents:
        return workload.steady(setup.agents, setup.max_gap, setup.duration, setup.warmup_seconds)
    return Load(closed, speedup or 1.0, setup.max_gap)
