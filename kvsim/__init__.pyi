# Written by scripts/write_stub.py. Do not edit it: run `make stub`.

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

from distributed import Client
from pandas import DataFrame

from kvsim.api.aliases import Output, Part, Parts, Scrapes, Sources
from kvsim.api.bill_frame import BillFrame
from kvsim.api.curve_frame import CurveFrame
from kvsim.api.diagnose import Diagnosis
from kvsim.api.evaluate import Evaluation
from kvsim.api.plan import PlanReport
from kvsim.api.run_frame import ReplayFrame
from kvsim.api.simulate_frame import SimulationFrame
from kvsim.calibration.result import Calibration
from kvsim.errors import KvsimError as KvsimError
from kvsim.ingest.load import TraceSource
from kvsim.planning.costs import GpuPrices
from kvsim.policy.contract import CacheTier as CacheTier
from kvsim.policy.contract import Policy as Policy
from kvsim.policy.rule_contracts import Admission as Admission
from kvsim.policy.rule_contracts import Router as Router
from kvsim.policy.rule_views import EngineRequest as EngineRequest
from kvsim.policy.rule_views import PerReplica as PerReplica
from kvsim.policy.rule_views import PrefixRecord as PrefixRecord
from kvsim.policy.rule_views import Replicas as Replicas
from kvsim.policy.rule_views import ReplicaView as ReplicaView
from kvsim.policy.views import Leaf as Leaf
from kvsim.policy.views import Request as Request
from kvsim.settings import Sizes
from kvsim.sizing.by_hit_rate import AgentFit
from kvsim.sizing.by_latency import EngineFit
from kvsim.sweeps.run import GridSpec
from kvsim.trace.trace import Stop as Stop
from kvsim.trace.trace import Trace as Trace
from kvsim.version import __version__ as __version__

def bill(
    trace: Sources = None,
    *,
    prices: str | Path | None = None,
    input_price: float | None = None,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    column: Mapping[str, str] = {},
) -> BillFrame:
    """Return a DataFrame with a row for each provider and cache option, beside what the log really spent.

    Costs are counted in input tokens at the base price, and also in dollars where the price is known. The table has
    `spending()`, `by_session()`, `by_model()`, `by_context()`, `by_source()` and `misses()`, and its `attrs` hold the
    `bills` of `kvsim bill --json`.
    """

def calibrate(
    files: str | Path | Iterable[str | Path],
    *,
    out: Output = None,
    plot: Output = None,
    only: Mapping[str, str] = {},
    model: str | Path | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    gpu: str | Path | None = None,
    tensor_parallel_size: int | None = None,
    data_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
    engine: Literal["vllm", "sglang"] = "vllm",
    speculative_tokens: int = 0,
    acceptance_length: float | None = None,
    max_num_batched_tokens: int | None = None,
    max_num_seqs: int | None = None,
    max_model_len: int | None = None,
    api_server_count: int | None = None,
    renderer_num_workers: int | None = None,
    rust_frontend: bool = False,
    capacity: float | str | None = None,
    host_memory: float | str = 0,
    host_bandwidth: float | None = None,
    prefill_replicas: int = 0,
    prefill_tensor_parallel_size: int | None = None,
    prefill_data_parallel_size: int | None = None,
    replicas: int = 1,
    router: Part | None = None,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    capacities: float | str | None = None,
    column: Mapping[str, str] = {},
) -> Calibration:
    """Fit step times to benchmarks or logs, and return an object with the fields of `kvsim calibrate --json`.

    The step times are written to `out`, which the other functions then take as `timing`.
    """

def curve(
    trace: Sources = None,
    capacity: Sizes | None = None,
    *,
    target: float | str | None = None,
    plot: Output = None,
    model: str | Path | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    partial_block: Literal["drop", "keep"] = "drop",
    warmup: float | str = 0,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    capacities: Sizes | None = None,
    column: Mapping[str, str] = {},
) -> CurveFrame:
    """Return a DataFrame of the block hit rates of LRU and Belady by cache size, with no block pinned.

    The table has `figure()`. Its `attrs` hold the settings, the hit rate of an unlimited cache, and
    `target_capacity_blocks`, the smallest size that reaches `target`.
    """

def diagnose(
    trace: Sources = None,
    capacity: float | str | None = None,
    ttl: float | None = None,
    *,
    metrics: Scrapes = None,
    html: Output = None,
    prices: str | Path | None = None,
    gpu_price: float | None = None,
    input_price: float | None = None,
    ttft: float | None = None,
    tpot: float | None = None,
    model: str | Path | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    gpu: str | Path | None = None,
    tensor_parallel_size: int | None = None,
    data_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
    timing: str | Path | None = None,
    engine: Literal["vllm", "sglang"] = "vllm",
    withhold: str | None = None,
    speculative_tokens: int = 0,
    acceptance_length: float | None = None,
    max_num_batched_tokens: int | None = None,
    max_num_seqs: int | None = None,
    max_model_len: int | None = None,
    overlong: Literal["compact", "reject"] | None = None,
    api_server_count: int | None = None,
    renderer_num_workers: int | None = None,
    rust_frontend: bool = False,
    host_memory: float | str = 0,
    disk: float | str = 0,
    shared_pool: float | str = 0,
    host_bandwidth: float | None = None,
    disk_bandwidth: float | None = None,
    pool_bandwidth: float | None = None,
    prefill_replicas: int = 0,
    prefill_tensor_parallel_size: int | None = None,
    prefill_data_parallel_size: int | None = None,
    transfer_bandwidth: float | None = None,
    replicas: int = 1,
    policy: Part = "lru",
    host_policy: Part | None = None,
    disk_policy: Part | None = None,
    pool_policy: Part | None = None,
    write_policy: Literal["write-through", "write-back"] = "write-through",
    admission: Part = "fcfs",
    router: Part | None = None,
    output_tokens: int | None = None,
    max_output_tokens: int = 32000,
    arrivals: Literal["recorded", "closed"] | None = None,
    speedup: float | None = None,
    agents: int | None = None,
    max_gap: float | None = None,
    duration: float | None = None,
    warmup_seconds: float | None = None,
    hold: Literal["trace", "none"] = "trace",
    partial_block: Literal["drop", "keep"] = "drop",
    warmup: float | str = 0,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    compile: bool | None = None,
    jobs: int | None = None,
    eviction: Part = "lru",
    policies: Part = "lru",
    capacities: float | str | None = None,
    column: Mapping[str, str] = {},
) -> Diagnosis:
    """Find what limits a service or a cache, and what to change. A notebook shows the result as the report's page.

    The result has `regime`, `computed_tokens`, `plot()`, `to_html(path)`, and the DataFrames `causes`, `levers`,
    `ranges`, `gaps`, `sessions`, `ages`, `occupancy` and `curve`. With `gpu` or `timing` the service is simulated, with
    one value of each setting of `kvsim.simulate`. That adds `limit`, `serving_levers`, `loads` and `steps`.
    If the log has measurements, or `metrics` names scrapes of the server, see `measured` and `short_sessions`.

        kvsim.diagnose("claude-code", model="llama-3.1-70b", gpu="h100", tensor_parallel_size=8, agents=16)
    """

def evaluate(
    candidates: Parts = ...,
    trace: Sources = None,
    capacity: float | str | Iterable[float | str] | None = None,
    *,
    baseline: Part | None = None,
    measure: str | None = None,
    tier: str | None = None,
    plot: Output = None,
    no_plot: bool = False,
    no_rivals: bool = False,
    fail_on_worse: bool = False,
    model: str | Path | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    gpu: str | Path | None = None,
    tensor_parallel_size: int | None = None,
    data_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
    timing: str | Path | None = None,
    engine: Literal["vllm", "sglang"] = "vllm",
    withhold: str | None = None,
    speculative_tokens: int = 0,
    acceptance_length: float | None = None,
    max_num_batched_tokens: int | None = None,
    max_num_seqs: int | None = None,
    max_model_len: int | None = None,
    overlong: Literal["compact", "reject"] | None = None,
    api_server_count: int | None = None,
    renderer_num_workers: int | None = None,
    rust_frontend: bool = False,
    host_memory: float | str | Iterable[float | str] = 0,
    disk: float | str | Iterable[float | str] = 0,
    shared_pool: float | str | Iterable[float | str] = 0,
    host_bandwidth: float | None = None,
    disk_bandwidth: float | None = None,
    pool_bandwidth: float | None = None,
    prefill_replicas: int | str | Iterable[int] = 0,
    prefill_tensor_parallel_size: int | None = None,
    prefill_data_parallel_size: int | None = None,
    transfer_bandwidth: float | None = None,
    replicas: int | str | Iterable[int] = 1,
    policy: Parts = "lru",
    host_policy: Parts | None = None,
    disk_policy: Parts | None = None,
    pool_policy: Parts | None = None,
    write_policy: Literal["write-through", "write-back"]
    | Iterable[Literal["write-through", "write-back"]] = "write-through",
    admission: Parts = "fcfs",
    router: Parts | None = None,
    output_tokens: int | None = None,
    max_output_tokens: int = 32000,
    arrivals: Literal["recorded", "closed"] | None = None,
    speedup: float | None = None,
    agents: int | str | Iterable[int] | None = None,
    max_gap: float | None = None,
    duration: float | None = None,
    warmup_seconds: float | None = None,
    ttft: float | None = None,
    tpot: float | None = None,
    hold: Literal["trace", "none"] = "trace",
    partial_block: Literal["drop", "keep"] = "drop",
    warmup: float | str = 0,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    compile: bool | None = None,
    jobs: int | None = None,
    draws: int = 20,
    eviction: Parts = "lru",
    policies: Parts = "lru",
    capacities: float | str | Iterable[float | str] | None = None,
    column: Mapping[str, str] = {},
) -> Evaluation:
    """Check eviction policies, routers or admission rules, and say whether each beats a baseline.

    `candidates` is one of them, a list, or a dict that names them. The result has `verdict`, `verdicts`, `plot()`, and
    the DataFrames `results` and `rivals`.

    Routers and admission rules are judged in a simulated engine, whose eviction policy is then set by `eviction`.
    Policies are judged in a replay, unless a setting of `kvsim.simulate` or a measure such as "ttft" is given.
    There they serve every cache, unless `tier` names one, such as "host".
    With `fail_on_worse`, raise KvsimError where the command would fail.

        kvsim.evaluate(["sticky", "dynamo"], "claude-code", gpu="h100", replicas=4, agents=48)
    """

def explain(
    trace: Sources = None,
    policy: Part = "lru",
    capacity: float | str | None = None,
    *,
    request: int,
    model: str | Path | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    hold: Literal["trace", "none"] = "trace",
    partial_block: Literal["drop", "keep"] = "drop",
    warmup: float | str = 0,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    compile: bool | None = None,
    eviction: Part = "lru",
    policies: Part = "lru",
    capacities: float | str | None = None,
    column: Mapping[str, str] = {},
) -> DataFrame:
    """Return a DataFrame with a row for each span of blocks that one request missed, and the cause of that miss.

    Its `attrs` hold the settings, and the request's own figures, such as `blocks`, `hit_blocks` and `idle_gap_seconds`.
    """

def fit(
    trace: Sources = None,
    *,
    target: float | str | None = None,
    ttft: float | None = None,
    tpot: float | None = None,
    gpu_price: float | None = None,
    model: str | Path | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    gpu: str | Path | None = None,
    tensor_parallel_size: int | None = None,
    data_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
    timing: str | Path | None = None,
    engine: Literal["vllm", "sglang"] = "vllm",
    withhold: str | None = None,
    speculative_tokens: int = 0,
    acceptance_length: float | None = None,
    max_num_batched_tokens: int | None = None,
    max_num_seqs: int | None = None,
    max_model_len: int | None = None,
    overlong: Literal["compact", "reject"] | None = None,
    api_server_count: int | None = None,
    renderer_num_workers: int | None = None,
    rust_frontend: bool = False,
    capacity: float | str | None = None,
    host_memory: float | str = 0,
    disk: float | str = 0,
    shared_pool: float | str = 0,
    host_bandwidth: float | None = None,
    disk_bandwidth: float | None = None,
    pool_bandwidth: float | None = None,
    prefill_replicas: int = 0,
    prefill_tensor_parallel_size: int | None = None,
    prefill_data_parallel_size: int | None = None,
    transfer_bandwidth: float | None = None,
    replicas: int = 1,
    policy: Part = "lru",
    host_policy: Part | None = None,
    disk_policy: Part | None = None,
    pool_policy: Part | None = None,
    write_policy: Literal["write-through", "write-back"] = "write-through",
    admission: Part = "fcfs",
    router: Part | None = None,
    output_tokens: int | None = None,
    max_output_tokens: int = 32000,
    agents: int | None = None,
    max_gap: float | None = None,
    duration: float | None = None,
    warmup_seconds: float | None = None,
    hold: Literal["trace", "none"] = "trace",
    partial_block: Literal["drop", "keep"] = "drop",
    warmup: float | str = 0,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    compile: bool | None = None,
    jobs: int | None = None,
    draws: int = 20,
    eviction: Part = "lru",
    policies: Part = "lru",
    capacities: float | str | None = None,
    column: Mapping[str, str] = {},
) -> AgentFit | EngineFit:
    """Find how many agents fit, or how many GPUs they need. Return an object with the fields of `kvsim fit --json`.

    With `gpu` or `timing` the target is a latency, and otherwise it is a hit rate:

        kvsim.fit("claude-code", model="llama-3.1-70b", gpu="h200", ttft=5).agents
        kvsim.fit("claude-code", model="llama-3.1-70b", gpu="h200", ttft=5, agents=100, router="llm-d").gpus
        kvsim.fit("claude-code", model="llama-3.1-70b", capacity="1TiB", target=0.9).agents
    """

def load(
    *sources: TraceSource,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    column: Mapping[str, str] = {},
) -> Trace:
    """Read files, folders, archives, data sets, Traces or DataFrames as one trace, in any mix of formats.

    With no source, return the built-in synthetic workload.
    """

def plan(
    trace: Sources = None,
    *,
    gpu_price: GpuPrices = None,
    prices: str | Path | None = None,
    scheduler: Client | str | None = None,
    html: Output = None,
    model: str | Path | Iterable[str | Path] | None = None,
    gpu: str | Path | Iterable[str | Path] | None = None,
    ttft: float | None = None,
    tpot: float | None = None,
    developers: int | None = None,
    working_hours: float | None = None,
    headroom: float | str | None = None,
    host_memory_per_gpu: float | str | None = None,
    api_model: str | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    tensor_parallel_size: int | None = None,
    data_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
    timing: str | Path | None = None,
    engine: Literal["vllm", "sglang"] = "vllm",
    withhold: str | None = None,
    speculative_tokens: int = 0,
    acceptance_length: float | None = None,
    max_num_batched_tokens: int | None = None,
    max_num_seqs: int | None = None,
    max_model_len: int | None = None,
    overlong: Literal["compact", "reject"] | None = None,
    api_server_count: int | None = None,
    renderer_num_workers: int | None = None,
    rust_frontend: bool = False,
    capacity: float | str | None = None,
    host_memory: float | str = 0,
    disk: float | str = 0,
    shared_pool: float | str = 0,
    host_bandwidth: float | None = None,
    disk_bandwidth: float | None = None,
    pool_bandwidth: float | None = None,
    prefill_replicas: int = 0,
    prefill_tensor_parallel_size: int | None = None,
    prefill_data_parallel_size: int | None = None,
    transfer_bandwidth: float | None = None,
    replicas: int = 1,
    policy: Part = "lru",
    host_policy: Part | None = None,
    disk_policy: Part | None = None,
    pool_policy: Part | None = None,
    write_policy: Literal["write-through", "write-back"] = "write-through",
    admission: Part = "fcfs",
    router: Part | None = None,
    output_tokens: int | None = None,
    max_output_tokens: int = 32000,
    arrivals: Literal["recorded", "closed"] | None = None,
    speedup: float | None = None,
    agents: int | None = None,
    max_gap: float | None = None,
    duration: float | None = None,
    warmup_seconds: float | None = None,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    compile: bool | None = None,
    jobs: int | None = None,
    eviction: Part = "lru",
    policies: Part = "lru",
    capacities: float | str | None = None,
    column: Mapping[str, str] = {},
    client: Client | str | None = None,
) -> PlanReport:
    """Find the cheapest deployments that keep a latency target.

    The result has `plans`, `to_frame()`, `to_dict()` and `to_html(path)`. Any setting of `kvsim.simulate` that is given
    here is fixed, and not searched. `gpu_price` may be a dict by GPU, and `scheduler` a Dask Client.

        kvsim.plan("claude-code", model="minimax-m2.5", gpu=["h200", "b200"], developers=200, ttft=5).plans[0].flags
    """

def run(
    trace: Sources = None,
    policy: Parts = "lru,ttl,lfu,belady",
    capacity: Sizes | None = None,
    *,
    per_request: Output = None,
    seeds: int = 1,
    model: str | Path | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    hold: Literal["trace", "none"] = "trace",
    partial_block: Literal["drop", "keep"] = "drop",
    warmup: float | str = 0,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    compile: bool | None = None,
    jobs: int | None = None,
    eviction: Parts = "lru,ttl,lfu,belady",
    policies: Parts = "lru,ttl,lfu,belady",
    capacities: Sizes | None = None,
    column: Mapping[str, str] = {},
) -> ReplayFrame:
    """Replay each eviction policy at each capacity, and return a DataFrame with a row for each pair.

    `trace` is a Trace, or anything that `load` takes. A policy is a name, a path, a Policy or a priority function, and
    a dict gives names to several. The table has `figure()`, `per_request(row)` and `learned(row)`, and its `attrs`
    hold the `meta` of `kvsim run --json`.
    """

def simulate(
    trace: Sources = None,
    *,
    per_request: Output = None,
    plot: Output = None,
    model: str | Path | None = None,
    kv_dtype: str | None = None,
    kv_bytes_per_token: float | None = None,
    prefix_cache_retention_interval: int = 0,
    output_reuse: bool | None = None,
    gpu: str | Path | None = None,
    tensor_parallel_size: int | None = None,
    data_parallel_size: int = 1,
    enable_expert_parallel: bool = False,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
    timing: str | Path | None = None,
    engine: Literal["vllm", "sglang"] = "vllm",
    withhold: str | None = None,
    speculative_tokens: int = 0,
    acceptance_length: float | None = None,
    max_num_batched_tokens: int | None = None,
    max_num_seqs: int | None = None,
    max_model_len: int | None = None,
    overlong: Literal["compact", "reject"] | None = None,
    api_server_count: int | None = None,
    renderer_num_workers: int | None = None,
    rust_frontend: bool = False,
    capacity: float | str | Iterable[float | str] | None = None,
    host_memory: float | str | Iterable[float | str] = 0,
    disk: float | str | Iterable[float | str] = 0,
    shared_pool: float | str | Iterable[float | str] = 0,
    host_bandwidth: float | None = None,
    disk_bandwidth: float | None = None,
    pool_bandwidth: float | None = None,
    prefill_replicas: int | str | Iterable[int] = 0,
    prefill_tensor_parallel_size: int | None = None,
    prefill_data_parallel_size: int | None = None,
    transfer_bandwidth: float | None = None,
    replicas: int | str | Iterable[int] = 1,
    policy: Parts = "lru",
    host_policy: Parts | None = None,
    disk_policy: Parts | None = None,
    pool_policy: Parts | None = None,
    write_policy: Literal["write-through", "write-back"]
    | Iterable[Literal["write-through", "write-back"]] = "write-through",
    admission: Parts = "fcfs",
    router: Parts | None = None,
    output_tokens: int | None = None,
    max_output_tokens: int = 32000,
    arrivals: Literal["recorded", "closed"] | None = None,
    speedup: float | None = None,
    agents: int | str | Iterable[int] | None = None,
    max_gap: float | None = None,
    duration: float | None = None,
    warmup_seconds: float | None = None,
    ttft: float | None = None,
    tpot: float | None = None,
    seeds: int = 1,
    unfinished: bool = False,
    tier_bounds: bool = False,
    format: str | None = None,
    block_size: int | None = None,
    time_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    duration_unit: Literal["s", "ms", "us", "ns", "days"] | None = None,
    tokenizer: str | Path | None = None,
    columns: Mapping[str, str] = {},
    skip_bad_lines: bool = False,
    seed: int = 0,
    cache: bool = True,
    since: str | None = None,
    until: str | None = None,
    sessions: int | None = None,
    stagger: float | None = None,
    window: float | None = None,
    concurrency: int | None = None,
    hints: str | None = None,
    compile: bool | None = None,
    jobs: int | None = None,
    eviction: Parts = "lru",
    policies: Parts = "lru",
    capacities: float | str | Iterable[float | str] | None = None,
    column: Mapping[str, str] = {},
) -> SimulationFrame:
    """Serve a trace on simulated GPUs, and return a DataFrame with a row for each combination of the settings.

    `trace` is a Trace, or anything that `load` takes. A setting that takes a list also takes one value, or text with
    commas. A policy, a router or an admission rule is a name, a path, a class, an instance or a function. The table has
    `per_request(row)`, `learned(row)` and `figure()`, and its `attrs` hold the `meta` of `kvsim simulate --json`.

        kvsim.simulate("claude-code", model="llama-3.1-70b", gpu="h100", tensor_parallel_size=8, agents=[8, 16])
    """

def sweep(
    grid: GridSpec,
    out: Output = None,
    *,
    scheduler: Client | str | None = None,
    compile: bool | None = None,
    jobs: int | None = None,
    client: Client | str | None = None,
) -> DataFrame:
    """Run a grid from a TOML file or a dict like one, write its rows to the Parquet file `out`, and return them.

    In a dict, `traces` may hold Traces as well as names and paths.
    `scheduler`, or `client`, is a Dask Client or its address. A cell that fails has an `error`, and gives a warning.
    """
