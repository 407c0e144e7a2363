"""Loads other people's measurements on real GPUs, each with kvsim's model of the server that it was made on.

NOTICE credits the sources, and docs/hardware.md lists the files. There are three kinds of measurement:

- A `Benchmark` has the TPOT and TTFT of a whole server under load. kvsim simulates it in full.
- A `Probe` has the time of a single prefill, decode step or kernel. kvsim evaluates its formula for it directly.
- A `RequestLog` has the times of every request in a benchmark. No fit uses these, so they serve as a check.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from kvsim.calibration.benchmarks.measured import Lengths, MeasuredBenchmark
from kvsim.calibration.benchmarks.reading import read_benchmarks
from kvsim.calibration.benchmarks.simulated import BLOCK_SIZE, Benchmark
from kvsim.calibration.fitting import Observation, formula_seconds
from kvsim.calibration.server import step_time_of
from kvsim.calibration.step_mix import StepMix, prefills_alone
from kvsim.hardware.constants import Constants
from kvsim.hardware.deployment import Deployment, deploy, find_gpu
from kvsim.hardware.placement import Placement
from kvsim.models.config import find_model
from kvsim.serving.config import Setup
from kvsim.serving.engine.serve import serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.scenario import Lookups, Scenario
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.builder import EMPTY_CHAIN, Builder, ChainBuilder
from kvsim.trace.trace import SECOND, Origin

# All scenarios share this cache of models and deployments.
LOOKUPS = Lookups()
# The cache's number type, by the bytes of one number.
KV_DTYPES = {1: "fp8", 2: "bf16"}

# The engines' defaults at the time of the older measurements.
OLD_MEMORY_SHARE = 0.9
OLD_TOKEN_BUDGET = 8192
OLD_MAX_NUM_SEQS = 256
OLD_TOKENIZER_THREADS = 1
# Context lengths are rounded up to a multiple of this, so that many benchmarks can share one deployment.
CONTEXT_STEP = 4096
# servers.csv does not record the number of drafts. InferenceX's launch scripts use this for DeepSeek R1 on SGLang.
SERVER_DRAFTS = 2
# servers.csv does not record the number of requests either.
REQUESTS_PER_CLIENT = 10
# Attention kernels count only from this context length. Below it their fixed cost dominates, which `layer_us` covers.
MIN_KERNEL_CONTEXT = 4096

# How much each kind of probe weighs in the fit.
PREFILL_WEIGHT = 2
DECODE_WEIGHT = 0.5
KERNEL_WEIGHT = 0.3
CACHED_PROMPT_WEIGHT = 0.5
# Splitwise's engine is older than chunked prefill, so its prefills weigh half as much as vLLM's.
SPLITWISE_PREFILL_WEIGHT = 1
# The long decodes are many samples of only a few benchmarks.
LONG_DECODE_WEIGHT = 0.04

# The servers behind vllm-requests.csv, by the names in its `run` column.
_LOGGED_SERVER = Setup(gpu="rtx-pro-6000", max_num_batched_tokens=2048, max_num_seqs=128, max_model_len=32_768)
REQUEST_LOG_SETUPS = {
    "RTX4090/Llama-3.1-8B": replace(
        _LOGGED_SERVER, model="llama-3.1-8b", gpu="rtx-4090", max_num_seqs=256, capacity=2588
    ),
    "RTXPRO6000/Llama-3.1-8B": replace(_LOGGED_SERVER, model="llama-3.1-8b"),
    "RTXPRO6000/Qwen3-32B": replace(_LOGGED_SERVER, model="qwen3-32b", tensor_parallel_size=2),
    "RTXPRO6000/Qwen3-30B-A3B-Instruct-2507": replace(
        _LOGGED_SERVER, model="qwen3-30b-a3b", data_parallel_size=2, enable_expert_parallel=True
    ),
}


@cache
def deployment_of(
    model_name: str, gpu: str, num_gpus: int, weight_dtype: str = "bf16", kv_bytes: int = 2
) -> Deployment:
    """Return the deployment of a server that was not started for the model's full context."""
    model = find_model(model_name, KV_DTYPES[kv_bytes])
    assert model
    return deploy(
        model,
        find_gpu(gpu),
        tensor_parallel_size=num_gpus,
        weight_dtype=weight_dtype,
        gpu_memory_utilization=OLD_MEMORY_SHARE,
        max_model_len=1,
    )


def context_for(record: MeasuredBenchmark) -> int:
    """Return a `--max-model-len` that is just long enough for a benchmark, as the real servers had."""
    longest_prompt = record.prompt.mean + record.prompt.spread
    longest_request = longest_prompt + record.output.mean + record.output.spread + 2
    return CONTEXT_STEP * math.ceil(longest_request / CONTEXT_STEP)


def closed_loop(record: MeasuredBenchmark) -> Benchmark:
    """Return the benchmark for one row of tpot.csv. TensorRT-LLM is simulated as if it were vLLM."""
    labels = record.labels
    setup = Setup(
        model=labels["model"],
        gpu=labels["gpu"],
        tensor_parallel_size=int(labels["tp"]),
        enable_expert_parallel=int(labels["ep"]) > 1,
        engine="sglang" if labels["engine"] == "sglang" else "vllm",
        weight_dtype=labels["weights"],
        kv_dtype=KV_DTYPES[int(labels["kv_bytes"])],
        gpu_memory_utilization=OLD_MEMORY_SHARE,
        max_num_batched_tokens=OLD_TOKEN_BUDGET,
        max_num_seqs=OLD_MAX_NUM_SEQS,
        max_model_len=context_for(record),
    )
    return Benchmark.of(record, setup, LOOKUPS)


def closed_loops(folder: Path, every: int = 1) -> list[Benchmark]:
    """Return the benchmarks of tpot.csv: single replicas whose clients never pause. `every` thins them out."""
    records = read_benchmarks([folder / "tpot.csv"]).benchmarks
    return [closed_loop(record) for record in records[::every]]


def with_waves_delayed(benchmark: Benchmark) -> Benchmark:
    """Return the benchmark as `kvsim simulate` would run it, with each arrival delayed outside the engine."""
    return replace(benchmark, delays_waves=True) if benchmark.measured.comes_in_waves else benchmark


class PollingBenchmark(Benchmark):
    """A benchmark of an SGLang server that looks for new requests only every few steps.

    InferenceX starts SGLang on B200s with a `--scheduler-recv-interval` of 10 steps, or 30 from 16 clients up, where
    the default is 1. The B300s are assumed to be started in the same way.
    """

    def engine_with(self, constants: Constants) -> Engine:
        """Return the engine with each arrival delayed by half of the time between polls."""
        engine = super().engine_with(constants)
        num_clients = self.measured.concurrency
        steps_between_polls = 30 if num_clients >= 16 else 10
        decode_table = engine.step_time.decode_step_ps
        tokens_per_step = min(num_clients * (1 + engine.drafts), len(decode_table) - 1)
        mean_wait_ps = steps_between_polls * int(decode_table[tokens_per_step]) // 2
        return replace(engine, step_time=replace(engine.step_time, front_ps=engine.step_time.front_ps + mean_wait_ps))


def servers(folder: Path, every: int = 1) -> list[Benchmark]:
    """Return the benchmarks of servers.csv: recent servers of every layout, with their engines' defaults."""
    benchmarks = []
    for row in pd.read_csv(folder / "servers.csv").fillna(0)[::every].itertuples():
        record = MeasuredBenchmark(
            where="servers.csv",
            labels={"model": row.model},
            # Lengths are uniform from 0.8 to 1 times the stated ones.
            prompt=Lengths(mean=0.9 * row.isl, spread=0.1 * row.isl),
            output=Lengths(mean=0.9 * row.osl, spread=0.1 * row.osl),
            requests=REQUESTS_PER_CLIENT * row.concurrency,
            concurrency=row.concurrency,
            tpot_ms=row.tpot_ms,
            ttft_ms=row.ttft_ms,
        )
        setup = Setup(
            model=f"{row.model}-nvfp4" if row.weights == "fp4" else row.model,
            gpu=row.gpu,
            engine=row.engine,
            weight_dtype=row.weights,
            kv_dtype="bf16" if row.weights == "bf16" else "fp8",
            replicas=row.replicas,
            tensor_parallel_size=row.tp,
            data_parallel_size=row.dp,
            enable_expert_parallel=row.ep > 1,
            prefill_replicas=row.prefill_replicas,
            prefill_tensor_parallel_size=int(row.prefill_tp) or None,
            prefill_data_parallel_size=int(row.prefill_dp) or None,
            speculative_tokens=SERVER_DRAFTS if row.mtp else 0,
            max_model_len=context_for(record),
        )
        if not LOOKUPS.hardware(setup).deployment.holds_a_context(BLOCK_SIZE):
            # One server needs more than the default share of memory, and the source does not say how much it had.
            setup = replace(setup, gpu_memory_utilization=0.95)
        polls = row.engine == "sglang" and row.gpu in ("b200", "b300") and not row.prefill_replicas
        benchmark_class = PollingBenchmark if polls and row.concurrency > 1 else Benchmark
        benchmarks.append(benchmark_class.of(record, setup, LOOKUPS))
    return benchmarks


def long_prompts(folder: Path) -> list[Benchmark]:
    """Return the benchmarks of long-prompts.csv, which all ran on eight H200s."""
    num_gpus = 8
    benchmarks = []
    for row in pd.read_csv(folder / "long-prompts.csv").itertuples():
        record = MeasuredBenchmark(
            where="long-prompts.csv",
            labels={"model": row.model},
            prompt=Lengths(mean=row.isl),
            output=Lengths(mean=row.osl),
            requests=row.requests,
            concurrency=row.concurrency,
            tpot_ms=row.tpot_ms,
            ttft_ms=row.ttft_ms,
            has_medians=True,
        )
        # The layouts are tp8 (tensor parallel), tep8 (tensor and expert parallel) and dep8 (data and expert parallel).
        num_ranks = num_gpus if row.layout == "dep8" else 1
        setup = Setup(
            model=row.model,
            gpu="h200",
            tensor_parallel_size=num_gpus // num_ranks,
            data_parallel_size=num_ranks,
            enable_expert_parallel=row.layout != "tp8",
            # Only GLM-5's launch script turns on speculative decoding.
            speculative_tokens=1 if row.model.startswith("glm") else 0,
            gpu_memory_utilization=OLD_MEMORY_SHARE,
            renderer_num_workers=OLD_TOKENIZER_THREADS,
        )
        benchmarks.append(Benchmark.of(record, setup, LOOKUPS))
    return benchmarks


@dataclass(frozen=True)
class Probe:
    """The measured time of one prefill, one decode step or one attention kernel."""

    kind: str
    """The row of the error tables that this probe counts towards."""
    observation: Observation

    def simulated_seconds(self, constants: Constants) -> float:
        """Return the time that the formula gives with these constants."""
        return formula_seconds(self.observation.mix, self.observation.placement, constants)

    def simulated_over_measured(self, constants: Constants) -> float:
        """Return the formula's time as a multiple of the measured time."""
        return self.simulated_seconds(constants) / self.observation.seconds


def prefills_and_decodes(folder: Path) -> list[Probe]:
    """Return the probes of prefill-decode.csv, which times single prefills and single decode steps."""
    probes = []
    for row in pd.read_csv(folder / "prefill-decode.csv").itertuples():
        placement = deployment_of(row.model, row.gpu, row.tp, row.weights, row.kv_bytes).placement
        seconds = row.ms / 1000
        prefills = partial(prefills_alone, num_prompts=row.batch, prompt_tokens=row.tokens, span=placement.shape.span)
        if row.phase == "decode":
            mix = StepMix(decode_steps=1, decode_tokens=row.batch, requests=row.batch, kv_reads=row.batch * row.tokens)
            probes.append(
                Probe(
                    "decode step, vLLM",
                    Observation(placement=placement, mix=mix, seconds=seconds, weight=DECODE_WEIGHT),
                )
            )
        elif row.source == "splitwise":
            # Splitwise computes a whole batch in one step, and times it inside the engine.
            mix = prefills(token_budget=row.batch * row.tokens)
            mix = mix._replace(fronts=0, front_tokens=0)
            probes.append(
                Probe(
                    "prefill, Splitwise",
                    Observation(placement=placement, mix=mix, seconds=seconds, weight=SPLITWISE_PREFILL_WEIGHT),
                )
            )
        else:
            mix = prefills(token_budget=OLD_TOKEN_BUDGET)
            probes.append(
                Probe(
                    "prefill, vLLM", Observation(placement=placement, mix=mix, seconds=seconds, weight=PREFILL_WEIGHT)
                )
            )
    return probes


def long_decodes(folder: Path) -> list[Probe]:
    """Return the probes of long-decode.csv: decode steps of DeepSeek R1 on B200s, while it replayed agents' traces."""
    probes = []
    for row in pd.read_csv(folder / "long-decode.csv").itertuples():
        deployment = deployment_of("deepseek-r1-nvfp4", "b200", row.tp, weight_dtype="fp4", kv_bytes=1)
        placement = replace(deployment.placement, expert_parallel=True)
        mix = StepMix(decode_steps=1, decode_tokens=row.running, requests=row.running, kv_reads=row.kv_tokens_in_use)
        observation = Observation(placement=placement, mix=mix, seconds=row.step_ms / 1000, weight=LONG_DECODE_WEIGHT)
        probes.append(Probe(f"long decode, deepseek-r1 on {row.tp} B200s", observation))
    return probes


class CachedPrompts(NamedTuple):
    """The TTFTs of cached-prompts.csv. Each server's later half is kept out of every fit."""

    earlier: list[Probe]
    later: list[Probe]


def cached_prompts(folder: Path) -> CachedPrompts:
    """Return the probes of cached-prompts.csv: agents' requests that ran alone, after a long cached prefix."""
    probes = CachedPrompts(earlier=[], later=[])
    for (model, gpu, num_gpus), rows in pd.read_csv(folder / "cached-prompts.csv").groupby(["model", "gpu", "tp"]):
        # DeepSeek ran with expert parallelism and an fp8 cache, and Kimi with neither.
        is_deepseek = model.startswith("deepseek")
        deployment = deployment_of(model, gpu, num_gpus, weight_dtype="fp4", kv_bytes=1 if is_deepseek else 2)
        placement = replace(deployment.placement, expert_parallel=is_deepseek)
        for index, row in enumerate(rows.itertuples()):
            mix = prefills_alone(
                prompt_tokens=row.prompt_tokens,
                cached_tokens=row.cached_tokens,
                token_budget=OLD_TOKEN_BUDGET,
                span=placement.shape.span,
            )
            observation = Observation(
                placement=placement, mix=mix, seconds=row.ttft_ms / 1000, weight=CACHED_PROMPT_WEIGHT
            )
            half = probes.earlier if index < len(rows) / 2 else probes.later
            half.append(Probe(f"TTFT after a cached prefix, {placement.gpu.name}", observation))
    return probes


def attention_kernels(folder: Path) -> list[Probe]:
    """Return the probes of attention-with-prefix.csv, which times one layer's attention kernel after a long context."""
    probes = []
    for row in pd.read_csv(folder / "attention-with-prefix.csv").itertuples():
        if max(row.kv_prefill, row.kv_decode) < MIN_KERNEL_CONTEXT:
            continue
        placement = deployment_of(row.model, row.gpu, row.tp).placement
        chunk_tokens = row.prefill_chunk
        mix = StepMix(
            kv_reads=row.n_decode * (row.kv_decode + 1),
            attention_pairs=chunk_tokens * (row.kv_prefill + (chunk_tokens + 1) / 2),
            prefix_reads=row.kv_prefill,
        )
        if not chunk_tokens:
            kind = "attention kernel, decodes"
        elif chunk_tokens < 512:
            kind = "attention kernel, a chunk under 512"
        else:
            kind = "attention kernel, a chunk of 512 or more"
        seconds_in_all_layers = row.time_us * placement.shape.layers / 1e6
        probes.append(
            Probe(kind, Observation(placement=placement, mix=mix, seconds=seconds_in_all_layers, weight=KERNEL_WEIGHT))
        )
    return probes


@dataclass(frozen=True, kw_only=True)
class RequestLog:
    """A benchmark of vLLM for which the times of every request were logged."""

    name: str
    requests: pd.DataFrame
    """The benchmark's rows of vllm-requests.csv."""
    setup: Setup

    @property
    def placement(self) -> Placement:
        """How the server's model was spread over its GPUs."""
        return LOOKUPS.hardware(self.setup).deployment.placement

    def simulated(self, constants: Constants) -> pd.DataFrame:
        """Return the simulated times of the same requests, under the same column names as in `requests`."""
        workload = self._workload()
        # The log's clock starts inside the engine, so nothing is added for the time outside it.
        step_time = step_time_of(self.placement, constants).without_front_end()
        engine = Scenario.of(workload, self.setup, lookups=LOOKUPS).engine
        jobs = serve(workload, replace(engine, step_time=step_time), Load()).jobs
        return pd.DataFrame(
            {
                "queued_s": jobs["arrival"] / SECOND,
                "first_token_s": jobs["first_token"] / SECOND,
                "last_token_s": jobs["finish"] / SECOND,
                "output_tokens": jobs["output"],
            }
        )

    def _workload(self) -> Workload:
        """Return the logged requests as a workload, with each in a session of its own."""
        builder = Builder()
        chains = ChainBuilder()
        # The log says how many tokens a prompt shares but not with which other prompt, so all share one prefix.
        common_prefix = chains.extend(EMPTY_CHAIN, 0, self.requests.shared_prefix_tokens.max() // BLOCK_SIZE)
        for index, row in enumerate(self.requests.itertuples()):
            builder.line = index
            chain = chains.extend(common_prefix, row.shared_prefix_tokens // BLOCK_SIZE, row.input_tokens // BLOCK_SIZE)
            builder.add(round(row.queued_s * SECOND), chain, row.input_tokens, row.output_tokens, session=index)
        return Workload(builder.finish(chains, BLOCK_SIZE, Origin(self.name, "benchmark")))


def request_logs(folder: Path) -> list[RequestLog]:
    """Return the benchmarks of vllm-requests.csv."""
    by_name = pd.read_csv(folder / "vllm-requests.csv").groupby("run", sort=False)
    return [RequestLog(name=name, requests=requests, setup=REQUEST_LOG_SETUPS[name]) for name, requests in by_name]


class LogSummary(NamedTuple):
    """The three figures by which a request log is compared with its simulation."""

    mean_tpot_ms: float
    mean_ttft_seconds: float
    output_tokens_per_second: float


def summarize(requests: pd.DataFrame) -> LogSummary:
    """Return the summary of a request log, whether measured or simulated."""
    tpot_seconds = (requests.last_token_s - requests.first_token_s) / (requests.output_tokens - 1)
    duration_seconds = requests.last_token_s.max() - requests.queued_s.min()
    return LogSummary(
        mean_tpot_ms=1000 * tpot_seconds.mean(),
        mean_ttft_seconds=(requests.first_token_s - requests.queued_s).mean(),
        output_tokens_per_second=requests.output_tokens.sum() / duration_seconds,
    )
