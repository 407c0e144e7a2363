"""Other people's measurements on real GPUs, as kvsim's types. NOTICE credits them, and docs/hardware.md lists them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from kvsim.calibration.benchmark import BLOCK_SIZE, Benchmark, step_time_of
from kvsim.calibration.fitting import Observation, predicted
from kvsim.calibration.runs import Lengths, MeasuredRun, read_runs
from kvsim.calibration.step_mix import StepMix, prompts_alone
from kvsim.files import write_text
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

LONG_PREFIX = 4096
ROOT = Path(__file__).parents[1]
LOOKUPS = Lookups()
_LOGGED = Setup(gpu="rtx-pro-6000", max_num_batched_tokens=2048, max_num_seqs=128, max_model_len=32_768)
REQUEST_LOG_SET_UPS = {
    "RTX4090/Llama-3.1-8B": replace(_LOGGED, model="llama-3.1-8b", gpu="rtx-4090", max_num_seqs=256, capacity=2588),
    "RTXPRO6000/Llama-3.1-8B": replace(_LOGGED, model="llama-3.1-8b"),
    "RTXPRO6000/Qwen3-32B": replace(_LOGGED, model="qwen3-32b", tensor_parallel_size=2),
    "RTXPRO6000/Qwen3-30B-A3B-Instruct-2507": replace(
        _LOGGED, model="qwen3-30b-a3b", data_parallel_size=2, enable_expert_parallel=True
    ),
}
KV_DTYPES = {1: "fp8", 2: "bf16"}
# servers.csv does not record it. This is the count in InferenceX's launch scripts for DeepSeek R1 on SGLang.
SERVER_DRAFTS = 2


@cache
def deployment_of(model: str, gpu: str, gpus: int, weights: str = "bf16", kv_bytes: int = 2) -> Deployment:
    found = find_model(model, KV_DTYPES[kv_bytes])
    assert found
    # The runs had the memory share of their day, and a context only as long as their prompts needed.
    return deploy(found, find_gpu(gpu), gpus, weights, 0.9, max_model_len=1)


def pair_of(placement: Placement) -> tuple[tuple[int, int], str]:
    """A model and a GPU. Llama 2 70B counts as Llama 3.1 70B, whose layers it has."""
    return (placement.shape.hidden_size, placement.shape.experts), placement.gpu.name


def context_for(run: MeasuredRun) -> int:
    """Servers were started with a context just long enough. Rounding lets runs share a deployment."""
    return 4096 * math.ceil((run.prompt.mean + run.prompt.spread + run.output.mean + run.output.spread + 2) / 4096)


def closed_loop(run: MeasuredRun) -> Benchmark:
    """TensorRT-LLM is simulated as vLLM, and all with the limits of their day."""
    labels = run.labels
    setup = Setup(
        model=labels["model"],
        gpu=labels["gpu"],
        tensor_parallel_size=int(labels["tp"]),
        enable_expert_parallel=int(labels["ep"]) > 1,
        engine="sglang" if labels["engine"] == "sglang" else "vllm",
        weight_dtype=labels["weights"],
        kv_dtype=KV_DTYPES[int(labels["kv_bytes"])],
        gpu_memory_utilization=0.9,
        max_num_batched_tokens=8192,
        max_num_seqs=256,
        max_model_len=context_for(run),
    )
    return Benchmark.of(run, setup, LOOKUPS)


def with_waves_delayed(benchmark: Benchmark) -> Benchmark:
    """Return the benchmark as `kvsim simulate` would run it, with each arrival delayed outside the engine."""
    return replace(benchmark, delays_waves=True) if benchmark.run.comes_in_waves else benchmark


def closed_loops(folder: Path, every: int = 1) -> list[Benchmark]:
    return [closed_loop(run) for run in read_runs([folder / "tpot.csv"])[0][::every]]


class PollingBenchmark(Benchmark):
    """InferenceX starts SGLang on B200s so that it looks for new requests every 10 steps, or 30 from 16 clients.

    That is `--scheduler-recv-interval`, which is 1 by default. The B300s are taken to be started alike.
    """

    def timed_engine(self, constants: Constants) -> Engine:
        engine, clients = super().timed_engine(constants), self.run.concurrency
        times, steps = engine.step_time, 30 if clients >= 16 else 10
        step_ps = times.decode_step_ps[min(clients * (1 + engine.drafts), len(times.decode_step_ps) - 1)]
        return replace(engine, step_time=replace(times, front_ps=times.front_ps + steps * int(step_ps) // 2))


def servers(folder: Path, every: int = 1) -> list[Benchmark]:
    """With each engine's defaults. Lengths are from 0.8 to 1 times the stated ones."""
    found = []
    for row in pd.read_csv(folder / "servers.csv").fillna(0)[::every].itertuples():
        lengths = (Lengths(0.9 * longest, 0.1 * longest) for longest in (row.isl, row.osl))
        load = 10 * row.concurrency, row.concurrency
        run = MeasuredRun("servers.csv", {"model": row.model}, *lengths, *load, row.tpot_ms, row.ttft_ms)
        setup = Setup(
            model=row.model + "-nvfp4" * (row.weights == "fp4"),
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
            speculative_tokens=SERVER_DRAFTS * row.mtp,
            max_model_len=context_for(run),
        )
        if not LOOKUPS.hardware(setup).deployment.holds_a_context(BLOCK_SIZE):
            # One run needs more than the usual share of memory, and does not say how much it had.
            setup = replace(setup, gpu_memory_utilization=0.95)
        polls = row.engine == "sglang" and row.gpu in ("b200", "b300") and not row.prefill_replicas
        found.append((PollingBenchmark if polls and row.concurrency > 1 else Benchmark).of(run, setup, LOOKUPS))
    return found


def long_prompts(folder: Path) -> list[Benchmark]:
    """On eight H200s. GLM-5 drafted one token."""
    found = []
    for row in pd.read_csv(folder / "long-prompts.csv").itertuples():
        load = Lengths(row.isl), Lengths(row.osl), row.requests, row.concurrency
        run = MeasuredRun("long-prompts.csv", {"model": row.model}, *load, row.tpot_ms, row.ttft_ms, has_medians=True)
        ranks = 8 if row.layout == "dep8" else 1
        setup = Setup(
            model=row.model,
            gpu="h200",
            tensor_parallel_size=8 // ranks,
            data_parallel_size=ranks,
            enable_expert_parallel=row.layout != "tp8",
            speculative_tokens=int(row.model.startswith("glm")),
            gpu_memory_utilization=0.9,
        )
        found.append(Benchmark.of(run, setup, LOOKUPS))
    return found


@dataclass(frozen=True)
class Probe:
    """The time of one prefill, one decode step or one attention kernel."""

    kind: str
    observation: Observation

    def simulated_seconds(self, constants: Constants) -> float:
        return predicted(self.observation, constants)


def prefills_and_decodes(folder: Path) -> list[Probe]:
    found = []
    for row in pd.read_csv(folder / "prefill-decode.csv").itertuples():
        key = row.model, row.gpu, row.tp, row.weights, row.kv_bytes
        placement, seconds = deployment_of(*key).placement, row.ms / 1000
        if row.phase == "decode":
            mix = StepMix(1, row.batch, requests=row.batch, kv_reads=row.batch * row.tokens)
            found.append(Probe("decode step, vLLM", Observation(placement, mix, seconds, 0.5)))
            continue
        # Splitwise's engine is older than chunked prefill, so it says less about today's.
        older = row.source == "splitwise"
        budget = row.batch * row.tokens if older else 8192
        mix = prompts_alone(row.batch, row.tokens, budget, placement.shape.span)
        # It was timed inside the engine, too.
        mix = mix._replace(fronts=0, front_tokens=0) if older else mix
        observation = Observation(placement, mix, seconds, 0.5 if older else 2)
        found.append(Probe("prefill, Splitwise" if older else "prefill, vLLM", observation))
    return found


def long_decodes(folder: Path) -> list[Probe]:
    """DeepSeek R1 on B200s, replaying agents. These are samples of a few runs, so each weighs little."""
    found = []
    for row in pd.read_csv(folder / "long-decode.csv").itertuples():
        placement = deployment_of("deepseek-r1-nvfp4", "b200", row.tp, "fp4", 1).placement
        placement = replace(placement, expert_parallel=True)
        mix = StepMix(1, row.running, requests=row.running, kv_reads=row.kv_tokens_in_use)
        found.append(
            Probe(f"long decode, deepseek-r1 on {row.tp} B200s", Observation(placement, mix, row.step_ms / 1000, 0.04))
        )
    return found


def attention_kernels(folder: Path) -> list[Probe]:
    """After long contexts only: before that, a kernel's fixed cost rules, which is part of a layer's."""
    found = []
    for row in pd.read_csv(folder / "attention-with-prefix.csv").itertuples():
        if max(row.kv_prefill, row.kv_decode) >= LONG_PREFIX:
            placement, chunk = deployment_of(row.model, row.gpu, row.tp).placement, row.prefill_chunk
            mix = StepMix(
                kv_reads=row.n_decode * (row.kv_decode + 1),
                attention_pairs=chunk * (row.kv_prefill + (chunk + 1) / 2),
                prefix_reads=row.kv_prefill,
            )
            kind = "decodes" if not chunk else "a chunk under 512" if chunk < 512 else "a chunk of 512 or more"
            seconds = row.time_us * placement.shape.layers / 1e6
            found.append(Probe(f"attention kernel, {kind}", Observation(placement, mix, seconds, 0.3)))
    return found


@dataclass(frozen=True)
class RequestLog:
    """A run of vLLM with each request's own times."""

    name: str
    rows: pd.DataFrame
    setup: Setup

    @property
    def placement(self) -> Placement:
        return LOOKUPS.hardware(self.setup).deployment.placement

    def simulated(self, constants: Constants) -> pd.DataFrame:
        builder, chains = Builder(), ChainBuilder()
        # The log says how much a prompt shares, and not with which.
        common = chains.extend(EMPTY_CHAIN, 0, self.rows.shared_prefix_tokens.max() // BLOCK_SIZE)
        for builder.line, row in enumerate(self.rows.itertuples()):
            chain = chains.extend(common, row.shared_prefix_tokens // BLOCK_SIZE, row.input_tokens // BLOCK_SIZE)
            builder.add(round(row.queued_s * SECOND), chain, row.input_tokens, row.output_tokens, session=builder.line)
        workload = Workload(builder.finish(chains, BLOCK_SIZE, Origin(self.name, "benchmark")))
        # The log's times start inside the engine.
        step_time = replace(step_time_of(self.placement, constants), front_ps=0, front_token_ps=0)
        engine = Scenario.of(workload, self.setup, lookups=LOOKUPS).engine
        jobs = serve(workload, replace(engine, step_time=step_time), Load()).jobs
        times = {"queued_s": "arrival", "first_token_s": "first_token", "last_token_s": "finish"}
        return pd.DataFrame(
            {name: jobs[job] / SECOND for name, job in times.items()} | {"output_tokens": jobs["output"]}
        )


def request_logs(folder: Path) -> list[RequestLog]:
    runs = pd.read_csv(folder / "vllm-requests.csv").groupby("run", sort=False)
    return [RequestLog(name, rows, REQUEST_LOG_SET_UPS[name]) for name, rows in runs]


def summary(requests: pd.DataFrame) -> np.ndarray:
    """Mean TPOT in milliseconds, mean TTFT in seconds, and output tokens a second."""
    tpot = (requests.last_token_s - requests.first_token_s) / (requests.output_tokens - 1)
    span = requests.last_token_s.max() - requests.queued_s.min()
    return np.array(
        [1000 * tpot.mean(), (requests.first_token_s - requests.queued_s).mean(), requests.output_tokens.sum() / span]
    )


def write_constants(name: str, constants: msgspec.Struct, credit: str) -> None:
    lines = [f"{key} = {value:g}" for key, value in msgspec.structs.asdict(constants).items()]
    write_text(
        ROOT / "kvsim/hardware" / name, "\n".join([f"# Written by scripts/{credit} explains the keys.", *lines, ""])
    )


def report(name: str, title: str, target: str, paragraphs: Sequence[str], write: bool) -> None:
    """Prints a page of results/hardware/."""
    credit = f"`make {target} MEASURED=FOLDER` writes this. [The manual](../../docs/hardware.md) names the sources."
    print(page := "\n\n".join([f"# {title}", credit, *paragraphs]))
    if write:
        (folder := ROOT / "results/hardware").mkdir(exist_ok=True)
        write_text(folder / f"{name}.md", page + "\n")
