"""Other people's measurements on real GPUs, as kvsim's types. NOTICE credits them, and docs/hardware.md lists them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd

from kvsim.analysis.calibration.benchmark import BLOCK_SIZE, Benchmark, step_time_of
from kvsim.analysis.calibration.fitting import Observation, predicted
from kvsim.analysis.calibration.runs import Lengths, MeasuredRun, read_runs
from kvsim.analysis.calibration.step_mix import StepMix, prompts_alone
from kvsim.files import write_text
from kvsim.hardware.deployment import Deployment, deploy, find_gpu
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Constants
from kvsim.models.config import find_model
from kvsim.policy.loader import builtin
from kvsim.serving.config import Setup
from kvsim.serving.engine.serve import serve
from kvsim.serving.engine.spec import Engine
from kvsim.serving.rules.contracts import ADMISSION, ROUTING
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload
from kvsim.trace.builder import EMPTY_CHAIN, Builder, ChainBuilder
from kvsim.trace.trace import SECOND, Origin

LONG_PREFIX = 4096
ROOT = Path(__file__).parents[1]
# Model, GPU, GPUs, sequences, budget and blocks. Two data-parallel engines that split the experts between them
# step together, so they are taken as one of twice the size.
REQUEST_LOG_SET_UPS = {
    "RTX4090/Llama-3.1-8B": ("llama-3.1-8b", "rtx-4090", 1, 256, 2048, 2588),
    "RTXPRO6000/Llama-3.1-8B": ("llama-3.1-8b", "rtx-pro-6000", 1, 128, 2048, None),
    "RTXPRO6000/Qwen3-32B": ("qwen3-32b", "rtx-pro-6000", 2, 128, 2048, None),
    "RTXPRO6000/Qwen3-30B-A3B-Instruct-2507": ("qwen3-30b-a3b", "rtx-pro-6000", 2, 256, 4096, None),
}


@cache
def deployment_of(model: str, gpu: str, gpus: int, weights: str = "bf16", kv_bytes: int = 2) -> Deployment:
    found = find_model(model, {1: "fp8", 2: "bf16"}[kv_bytes])
    assert found
    # The runs had the memory share of their day, and a context only as long as their prompts needed.
    return deploy(found, find_gpu(gpu), gpus, weights, 0.9, max_model_len=1)


@cache
def engine_of(deployment_key: tuple[str, str, int, str, int], budget: int = 8192, sequences: int = 256) -> Engine:
    deployment = deployment_of(*deployment_key)
    rules = builtin("lru"), builtin("round-robin", ROUTING), builtin("fcfs", ADMISSION)
    setup = Setup(max_num_batched_tokens=budget, max_num_seqs=sequences)
    blocks = deployment.kv_slots(BLOCK_SIZE) * deployment.layout(BLOCK_SIZE).block_size // BLOCK_SIZE
    return Engine(setup, deployment.step_time, blocks, (), *rules)


def pair_of(placement: Placement) -> tuple[int, str]:
    """A model and a GPU. Llama 2 70B counts as Llama 3.1 70B, whose layers it has."""
    return placement.shape.dense_weights + placement.shape.expert_weights, placement.gpu.name


def closed_loops(folder: Path) -> list[Benchmark]:
    found = []
    for run in read_runs([folder / "tpot.csv"])[0]:
        labels = run.labels
        key = labels["model"], labels["gpu"], int(labels["tp"]), labels["weights"], int(labels["kv_bytes"])
        found.append(Benchmark(run, deployment_of(*key).placement, engine_of(key)))
    return found


def plain_servers(folder: Path) -> list[Benchmark]:
    """Those with no drafts, data parallelism or prefill workers. Lengths are from 0.8 to 1 times the stated ones."""
    table = pd.read_csv(folder / "servers.csv").fillna({"prefill_replicas": 0})
    found = []
    for row in table.query("mtp == 0 and dp == 1 and replicas == 1 and prefill_replicas == 0").itertuples():
        model = row.model + "-nvfp4" * (row.weights == "fp4")
        key = model, row.gpu, row.tp, row.weights, 2 if row.weights == "bf16" else 1
        if not deployment_of(*key).holds_a_context(BLOCK_SIZE):
            continue  # One run needs more than the usual share of memory, and does not say how much it had.
        lengths = (Lengths(0.9 * longest, 0.1 * longest) for longest in (row.isl, row.osl))
        load = 10 * row.concurrency, row.concurrency
        run = MeasuredRun("servers.csv", {"model": row.model}, *lengths, *load, row.tpot_ms, row.ttft_ms)
        found.append(Benchmark(run, deployment_of(*key).placement, engine_of(key)))
    return found


def long_prompts(folder: Path) -> list[Benchmark]:
    """On eight H200s. Expert parallelism is taken as tensor parallelism, and data-parallel runs are left out."""
    found = []
    for row in pd.read_csv(folder / "long-prompts.csv").query("layout != 'dep8'").itertuples():
        key = row.model, "h200", 8, "bf16" if row.model.startswith("qwen") else "fp8", 2
        lengths, load = (Lengths(row.isl), Lengths(row.osl)), (row.requests, row.concurrency)
        run = MeasuredRun("long-prompts.csv", {"model": row.model}, *lengths, *load, row.tpot_ms, row.ttft_ms)
        found.append(Benchmark(run, deployment_of(*key).placement, engine_of(key)))
    return found


@dataclass(frozen=True)
class Probe:
    """The time of one prefill, one decode step or one attention kernel."""

    kind: str
    observation: Observation
    prompts: Benchmark | None = None

    def simulated_seconds(self, constants: Constants) -> float:
        if self.prompts:
            return self.prompts.simulate(constants).ttft_ms / 1000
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
        observation = Observation(placement, mix, seconds, 0.5 if older else 2)
        run = MeasuredRun(row.source, {}, Lengths(row.tokens), Lengths(2), row.batch, row.batch, 0, row.ms)
        prompts = Benchmark(run, placement, engine_of(("llama-3.1-8b", "h200", 1, "bf16", 2), budget))
        found.append(Probe("prefill, Splitwise" if older else "prefill, vLLM", observation, prompts))
    return found


def long_decodes(folder: Path) -> list[Probe]:
    """DeepSeek R1 on B200s, replaying agents."""
    found = []
    for row in pd.read_csv(folder / "long-decode.csv").itertuples():
        placement = deployment_of("deepseek-r1-nvfp4", "b200", row.tp, "fp4", 1).placement
        mix = StepMix(1, row.running, requests=row.running, kv_reads=row.kv_tokens_in_use)
        found.append(
            Probe(f"long decode, deepseek-r1 on {row.tp} B200s", Observation(placement, mix, row.step_ms / 1000))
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
    placement: Placement
    engine: Engine

    def simulated(self, constants: Constants) -> pd.DataFrame:
        builder, chains = Builder(), ChainBuilder()
        # The log says how much a prompt shares, and not with which.
        common = chains.extend(EMPTY_CHAIN, 0, self.rows.shared_prefix_tokens.max() // BLOCK_SIZE)
        for builder.line, row in enumerate(self.rows.itertuples()):
            chain = chains.extend(common, row.shared_prefix_tokens // BLOCK_SIZE, row.input_tokens // BLOCK_SIZE)
            builder.add(round(row.queued_s * SECOND), chain, row.input_tokens, row.output_tokens, session=builder.line)
        workload = Workload(builder.finish(chains, BLOCK_SIZE, Origin(self.name, "benchmark")))
        jobs = serve(workload, replace(self.engine, step_time=step_time_of(self.placement, constants)), Load()).jobs
        times = {"queued_s": "arrival", "first_token_s": "first_token", "last_token_s": "finish"}
        return pd.DataFrame(
            {name: jobs[job] / SECOND for name, job in times.items()} | {"output_tokens": jobs["output"]}
        )


def request_logs(folder: Path) -> list[RequestLog]:
    found = []
    for name, rows in pd.read_csv(folder / "vllm-requests.csv").groupby("run", sort=False):
        model, gpu, gpus, sequences, budget, blocks = REQUEST_LOG_SET_UPS[name]
        engine = engine_of((model, gpu, gpus, "bf16", 2), budget, sequences)
        engine = replace(engine, capacity=blocks or engine.capacity)
        found.append(RequestLog(f"{model}, {gpus} × {gpu}", rows, deployment_of(model, gpu, gpus).placement, engine))
    return found


def summary(requests: pd.DataFrame) -> np.ndarray:
    """Mean TPOT in milliseconds, mean TTFT in seconds, and output tokens a second."""
    tpot = (requests.last_token_s - requests.first_token_s) / (requests.output_tokens - 1)
    span = requests.last_token_s.max() - requests.queued_s.min()
    return np.array(
        [1000 * tpot.mean(), (requests.first_token_s - requests.queued_s).mean(), requests.output_tokens.sum() / span]
    )


def write_constants(name: str, constants: msgspec.Struct, credit: str) -> None:
    lines = [f"{key} = {value:g}" for key, value in msgspec.structs.asdict(constants).items()]
    write_text(ROOT / "kvsim/hardware" / name, "\n".join([f"# Written by scripts/{credit} explains each.", *lines, ""]))


def report(name: str, title: str, target: str, paragraphs: Sequence[str], write: bool) -> None:
    """Prints a page of results/hardware/."""
    credit = f"`make {target} MEASURED=FOLDER` writes this. [The manual](../../docs/hardware.md) names the sources."
    print(page := "\n\n".join([f"# {title}", credit, *paragraphs]))
    if write:
        (folder := ROOT / "results/hardware").mkdir(exist_ok=True)
        write_text(folder / f"{name}.md", page + "\n")
