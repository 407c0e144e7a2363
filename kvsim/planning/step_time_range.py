"""How far real step times may be from a scenario's, and the benchmarks that would settle that."""

import math
import statistics
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from kvsim.hardware.coverage import PHASES, Phase
from kvsim.hardware.evidence import calibrated_range, formula_range
from kvsim.hardware.placement import Placement
from kvsim.launch.shell import THIS_HOST, join, quote
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Scenario

_PREFILL_BENCHMARK_OUTPUT = 16
_PREFILL_BENCHMARK_PROMPTS = 10
_SHORTEST_DECODE_OUTPUT = 128
_DECODE_PROMPTS_PER_CLIENT = 3
# The decode benchmark's outputs are long enough that it spends this many times as long decoding as prefilling.
_DECODE_OVER_PREFILL_TIME = 3
# The settings that `kvsim calibrate` needs in order to simulate the server that was measured.
_SERVER_SETTINGS = (
    *("model", "kv_dtype", "kv_bytes_per_token", "weight_dtype", "gpu", "gpu_memory_utilization", "capacity"),
    *("engine", "max_num_batched_tokens", "max_num_seqs", "max_model_len", "speculative_tokens", "acceptance_length"),
    *("tensor_parallel_size", "data_parallel_size", "enable_expert_parallel"),
    *("prefill_tensor_parallel_size", "prefill_data_parallel_size"),
    *("api_server_count", "renderer_num_workers", "rust_frontend"),
)


@dataclass(frozen=True, kw_only=True)
class StepTimeRange:
    """The least and the most that real steps take, as multiples of the simulated ones, for `StepTime.scaled`."""

    prefill: tuple[float, float]
    decode: tuple[float, float]
    unmeasured_phases: list[str]
    """Those that no benchmark measured on this layout, near this traffic's contexts and batch."""


@dataclass(frozen=True, kw_only=True)
class _BenchmarkLoad:
    prompt_tokens: int
    output_tokens: int
    clients: int
    prompts: int


def step_time_range(scenario: Scenario, running_requests: float) -> StepTimeRange:
    """Return each phase's range: narrow if the timing file measured it, and otherwise as wide as the formula's.

    `running_requests` is the mean decode batch of one replica.
    """
    batches: dict[Phase, float] = {"prefill": 1, "decode": max(running_requests, 1)}
    ranges = {}
    unmeasured_phases: list[str] = []
    for phase in PHASES:
        coverage = scenario.hardware_of(phase).coverage
        benchmarks = coverage.near(phase, _typical_context(scenario, phase), batches[phase]) if coverage else []
        if benchmarks:
            least, most = calibrated_range(phase)
            # What the fit could not follow of these benchmarks is an error that is known to be there.
            misfit = statistics.median(benchmark.measured_over_fitted for benchmark in benchmarks)
            ranges[phase] = (min(least * misfit, 1.0), max(most * misfit, 1.0))
        else:
            ranges[phase] = formula_range(phase, _placement(scenario, phase), scenario.engine.prefill is not None)
            unmeasured_phases.append(phase)
    return StepTimeRange(prefill=ranges["prefill"], decode=ranges["decode"], unmeasured_phases=unmeasured_phases)


def benchmark_lines(scenario: Scenario, phases: Sequence[str], running_requests: float) -> list[str]:
    """Return a `vllm bench serve` line for each of `phases`, and then the `kvsim calibrate` line that fits them.

    They are to be run against one replica, or one prefill worker and one decode worker. A new timing file keeps
    nothing of an old one, so a scenario that has one gets the lines of both phases.
    """
    if not phases:
        return []
    loads = []
    if "prefill" in phases or scenario.setup.timing:
        loads.append(_prefill_load(scenario))
    if "decode" in phases or scenario.setup.timing:
        loads.append(_decode_load(scenario, running_requests))
    return [*(_bench_line(scenario, load) for load in loads), _calibrate_line(scenario)]


def _placement(scenario: Scenario, phase: Phase) -> Placement | None:
    """Return the placement of the workers that run this phase, if it is known."""
    deployment = scenario.hardware_of(phase).deployment
    return deployment.placement if deployment else None


def _typical_context(scenario: Scenario, phase: Phase) -> float:
    """Return the median prompt for a prefill, and the median context halfway through the output for a decode."""
    trace = scenario.workload.trace
    contexts = trace.input_tokens if phase == "prefill" else trace.input_tokens + trace.output_tokens / 2
    served = ~scenario.engine.rejects(scenario.workload)
    return max(float(np.median(contexts[served] if served.any() else contexts)), 1)


def _longest_prompt(scenario: Scenario, output_tokens: int) -> float:
    """Return the longest that the server accepts, with room for the tokens that its tokenizer adds."""
    return 0.98 * ((scenario.engine.setup.max_model_len or math.inf) - output_tokens)


def _rounded_down(tokens: float) -> int:
    """Return the count to two significant digits."""
    whole = max(int(tokens), 1)
    return whole - whole % 10 ** max(len(str(whole)) - 2, 0)


def _prefill_load(scenario: Scenario) -> _BenchmarkLoad:
    """Return one client's prompts, which never queue, so that TTFT is the time of a prefill."""
    prompt = min(_typical_context(scenario, "prefill"), _longest_prompt(scenario, _PREFILL_BENCHMARK_OUTPUT))
    return _BenchmarkLoad(
        prompt_tokens=_rounded_down(prompt),
        output_tokens=_PREFILL_BENCHMARK_OUTPUT,
        clients=1,
        prompts=_PREFILL_BENCHMARK_PROMPTS,
    )


def _decode_load(scenario: Scenario, running_requests: float) -> _BenchmarkLoad:
    """Return the planned batch at the planned context, with outputs so long that TPOT is the time of decode steps."""
    engine = scenario.engine
    context = _typical_context(scenario, "decode")
    # A benchmark's prompts share no prefix, so fewer of them may fit in the cache than of the traffic's.
    fit_in_cache = engine.capacity * scenario.workload.trace.block_size / context
    clients = max(min(round(running_requests), int(fit_in_cache)), 1)
    output = _DECODE_OVER_PREFILL_TIME * _output_as_long_as_prefills(scenario, context, clients / engine.ranks)
    output_tokens = _rounded_down(max(min(output, context), _SHORTEST_DECODE_OUTPUT))
    prompt = min(context - output_tokens / 2, _longest_prompt(scenario, output_tokens))
    return _BenchmarkLoad(
        prompt_tokens=_rounded_down(prompt),
        output_tokens=output_tokens,
        clients=clients,
        prompts=_DECODE_PROMPTS_PER_CLIENT * clients,
    )


def _output_as_long_as_prefills(scenario: Scenario, context: float, batch: float) -> float:
    """Return roughly how many tokens a rank's batch could each decode in the time that all their prefills take."""
    engine = scenario.engine
    times = engine.step_time
    batch = max(batch, 1)
    token_budget = min(engine.entry.step_limits[0], len(times.prefill_step_ps) - 1)
    chunk_ps = float(times.prefill_step_ps[token_budget])
    if times.expert_step_ps is not None:
        chunk_ps += times.expert_step_ps[min(engine.ranks * token_budget, len(times.expert_step_ps) - 1)]
    prefill_ps = context / token_budget * chunk_ps + times.attention_pair_ps * context**2 / 2
    prefill_ps += times.span_pair_ps * context * min(context, times.span)
    decode_ps = times.decode_step_ps[1] + batch * (times.request_ps + times.kv_read_ps * context)
    return float(batch * prefill_ps / decode_ps * (engine.setup.acceptance_length or 1))


def _bench_line(scenario: Scenario, load: _BenchmarkLoad) -> str:
    # With vLLM's fixed default seed, a run would hit the prefixes that an earlier one left in the server's cache.
    # The source of the step times changes with each calibration, so a later plan's lines get new seeds too.
    seed = zlib.crc32(f"{load} {scenario.engine.step_time.source}".encode()) % 100_000
    return (
        f"vllm bench serve --model {quote(scenario.service.checkpoint.name)} --host {THIS_HOST} "
        f"{'--trust-remote-code ' if scenario.service.checkpoint.family.has_own_code else ''}"
        f"--dataset-name random --seed {seed} --ignore-eos "
        f"--random-input-len {load.prompt_tokens} --random-output-len {load.output_tokens} "
        f"--max-concurrency {load.clients} --num-prompts {load.prompts} --save-result --result-dir results/"
    )


def _calibrate_line(scenario: Scenario) -> str:
    setup = scenario.setup
    server = Setup().changed({name: getattr(setup, name) for name in _SERVER_SETTINGS})
    server = replace(server, prefill_replicas=min(setup.prefill_replicas, 1))
    would_overwrite = setup.timing and Path(setup.timing).name == "timing.toml"
    out = "timing-2.toml" if would_overwrite else "timing.toml"
    return join(["kvsim", "calibrate", "results/", *server.flags(), "--out", out])
