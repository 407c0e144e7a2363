"""Turns the options of `simulate` into engines and loads, and notes what it had to assume."""

import itertools
import math
from dataclasses import dataclass, replace

from kvsim.analysis.capacity import parse_capacity
from kvsim.errors import KvsimError
from kvsim.hardware.deployment import Deployment, deploy, find_gpu
from kvsim.hardware.step_time import StepTime, read_timing
from kvsim.models.config import Model, find_model
from kvsim.policy.loader import find_policies
from kvsim.replay.measures import ReplaySetup
from kvsim.replay.plan import DEFAULT_ATTENTION_LENGTH, Rules, Schedule
from kvsim.serving.engine.serve import Engine
from kvsim.serving.rules.contracts import ADMISSION, ROUTING
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.settings import ServingOptions
from kvsim.trace.limits import MAX_SECONDS

DEFAULT_MODEL, DEFAULT_GPU, DEFAULT_GPUS = "llama-3.1-70b", "h100", 8
MOST_AGENTS, MOST_REPLICAS = 100_000, 4096


@dataclass(frozen=True)
class Scenario:
    engine: Engine
    load: Load


@dataclass(frozen=True)
class Scenarios:
    """`sizing` gives sizes their units: its model's bytes a token include the copies on a replica's GPUs."""

    workload: Workload
    each: list[Scenario]
    sizing: ReplaySetup
    deployment: Deployment | None
    assumptions: list[str]


def plan_scenarios(workload: Workload, options: ServingOptions) -> Scenarios:
    """Agents vary fastest, then the router, admission, policy, replicas, disk, host memory and capacity."""
    policies = find_policies(options.policy)
    admissions, routers = find_policies(options.admission, ADMISSION), find_policies(options.router, ROUTING)
    loads, (model, deployment, assumptions) = _loads(workload, options), _hardware(options)
    if model and deployment:
        model = replace(model, bytes_per_token=deployment.bytes_per_token)
    rules = Rules(attention_length=(model and model.attention_length) or DEFAULT_ATTENTION_LENGTH)
    sizing = ReplaySetup(Schedule(workload.trace, rules), 0, model)
    if max(options.replicas, default=MOST_REPLICAS + 1) > MOST_REPLICAS:
        raise KvsimError(f"--replicas must be from 1 to {MOST_REPLICAS:,}")

    capacities = [parse_capacity(size, sizing) for size in options.capacity]
    if deployment and not capacities:
        capacities = [parse_capacity(f"{deployment.kv_tokens}-tokens", sizing)]
    hosts, disks = (
        [0 if _is_zero(size) else parse_capacity(size, sizing) for size in sizes or [0]]
        for sizes in (options.host_memory, options.disk)
    )
    step_time = _step_time(options, model, deployment)
    limits = options.max_num_batched_tokens, options.max_num_seqs, options.max_model_len, rules.attention_length
    axes = itertools.product(capacities, hosts, disks, options.replicas, policies, admissions, routers, loads)
    each = [
        Scenario(Engine(step_time, capacity, policy, router, admission, replicas, host, disk, *limits), load)
        for capacity, host, disk, replicas, policy, admission, router, load in dict.fromkeys(axes)
    ]
    return Scenarios(workload, each, sizing, deployment, assumptions)


def _is_zero(size: object) -> bool:
    text = str(size).strip().lower()
    return text == "none" or (text[:1] == "0" and not any(digit in text for digit in "123456789"))


def _hardware(options: ServingOptions) -> tuple[Model | None, Deployment | None, list[str]]:
    name, gpu, gpus, assumed = options.model, options.gpu, options.tensor_parallel_size, []
    about_gpus = gpu, gpus, options.weight_dtype, options.gpu_memory_utilization
    if options.timing and options.capacity and all(each is None for each in about_gpus):
        return find_model(name, options.kv_dtype, options.kv_bytes_per_token), None, []
    if name is None:
        assumed.append(f"--model {(name := DEFAULT_MODEL)}")
        if gpu is None and gpus is None:
            assumed.append(f"--tensor-parallel-size {(gpus := DEFAULT_GPUS)}")
    if gpu is None:
        assumed.append(f"--gpu {(gpu := DEFAULT_GPU)}")
    model = find_model(name, options.kv_dtype, options.kv_bytes_per_token)
    assert model
    assumed += [] if options.kv_dtype else [f"--kv-dtype {model.kv_dtype}"]
    deployment = deploy(model, find_gpu(gpu), gpus, options.weight_dtype, options.gpu_memory_utilization)
    return model, deployment, assumed + deployment.assumptions


def _step_time(options: ServingOptions, model: Model | None, deployment: Deployment | None) -> StepTime:
    """A tier's speed is the first that is known of its flag, the `--timing` file and the GPU's links."""
    own = [read_timing(options.timing)] if options.timing else []
    sources = own + ([deployment.step_time] if deployment else [])

    def token_ps(tier: str, bandwidth: float | None, known: list[int | None]) -> int | None:
        if bandwidth is None:
            return next((each for each in known if each is not None), None)
        if not model:
            raise KvsimError(f"--{tier}-bandwidth needs --model or --kv-bytes-per-token")
        if not bandwidth >= 0.001:
            raise KvsimError(f"--{tier}-bandwidth is in GB a second, at least 0.001; not {bandwidth:g}")
        return round(1000 * model.bytes_per_token / bandwidth)

    return replace(
        sources[0],
        host_token_ps=token_ps("host", options.host_bandwidth, [each.host_token_ps for each in sources]),
        disk_token_ps=token_ps("disk", options.disk_bandwidth, [each.disk_token_ps for each in sources]),
    )


def _loads(workload: Workload, options: ServingOptions) -> list[Load]:
    closed, speedup = options.arrivals == "closed" or bool(options.agents), options.speedup
    for wrong, problem in (
        (
            options.agents and options.arrivals == "recorded",
            "--agents is a closed loop, so it has no recorded arrivals",
        ),
        (max(options.agents, default=1) > MOST_AGENTS, f"--agents must be from 1 to {MOST_AGENTS:,}"),
        (speedup is not None and not 0 < speedup < math.inf, f"--speedup must be above 0, not {speedup}"),
        (closed and speedup not in (None, 1), "--speedup is for recorded arrivals; in a closed loop, add --agents"),
        (options.max_gap is not None and not closed, "--max-gap needs --agents or --arrivals closed"),
        (options.duration is not None and not options.agents, "--duration needs --agents"),
        (options.warmup_seconds is not None and not options.agents, "--warmup-seconds needs --agents"),
        (
            options.duration is not None and not 1e-3 <= options.duration <= MAX_SECONDS,
            f"--duration must be from 0.001 to {MAX_SECONDS:,} seconds, not {options.duration}",
        ),
        ((options.warmup_seconds or 0) > MAX_SECONDS, f"--warmup-seconds must be at most {MAX_SECONDS:,}"),
    ):
        if wrong:
            raise KvsimError(problem)
    steady = options.max_gap, options.duration, options.warmup_seconds
    return [workload.steady(int(each), *steady) for each in options.agents] or [
        Load(closed, speedup or 1.0, options.max_gap)
    ]
