"""The sentences that say what was calibrated, and what to doubt about it."""

from collections.abc import Sequence

from kvsim import text
from kvsim.calibration.benchmarks.simulated import Benchmark
from kvsim.calibration.held_out import CheckedBenchmark, Errors
from kvsim.calibration.server import MeasuredServer
from kvsim.calibration.traffic.check import CheckedLog
from kvsim.calibration.traffic.log import TrafficLog
from kvsim.trace.measured import MAX_COMPUTED_RATIO

# A calibration earns a warning if it falls short of any of these.
_MIN_BENCHMARKS = 5
_MAX_BENCHMARK_TPOT_ERROR = 0.05
_MAX_LOG_TPOT_ERROR = 0.15
_MAX_LOG_TTFT_ERROR = 0.35
# The share of prompt tokens by which hit rates may differ only because blocks end in different places.
_HIT_RATE_ROUNDING = 0.01


def describe_deployment(server: MeasuredServer) -> str:
    """Return a phrase that names the model, its GPUs and their layout."""
    placement = server.placement
    features = []
    if placement.ranks > 1:
        features.append(f"{placement.ranks} data-parallel ranks")
    if placement.expert_parallel:
        features.append("expert parallelism")
    if placement.drafts:
        features.append(f"--speculative-tokens {placement.drafts}")
    if server.engine.prefill:
        features.append("prefill workers")
    description = (
        f"{server.engine.setup.model} ({placement.weight_dtype} weights, {placement.kv_dtype} cache) on "
        f"{placement.expert_gpus} × {placement.gpu.name}"
    )
    return f"{description}, with {', '.join(features)}" if features else description


def describe_fit(
    server: MeasuredServer, benchmarks: Sequence[Benchmark], logs: Sequence[TrafficLog], tpot_error: Errors | None
) -> str:
    """Return the sentences that say what the step times were fitted to, and how far off they were."""
    longest_prompts = [benchmark.measured.prompt.mean + benchmark.measured.prompt.spread for benchmark in benchmarks]
    longest_prompts += [float(log.trace.input_tokens.max()) for log in logs]
    origin = (
        f"Step times were fitted to {text.count(len(longest_prompts), 'measured run')} of "
        f"{describe_deployment(server)}, with prompts of up to {max(longest_prompts):,.0f} tokens."
    )
    if any(log.trace.origin.synthetic for log in logs):
        origin += " The data was synthetic."
    if not tpot_error:
        return f"{origin} No TPOT could be left out of the fit, so its error is unknown."
    return (
        f"{origin} On {'requests' if logs else 'runs'} left out of the fit, TPOT was off by {tpot_error.median:.1%} at "
        f"the median, with a bias of {tpot_error.bias:+z.1%}."
    )


def doubts(benchmarks: Sequence[CheckedBenchmark], logs: Sequence[CheckedLog]) -> list[str]:
    """Return warnings if the measurements were too few, or the simulation could not follow them."""
    warnings = [doubt for log in logs if (doubt := _doubt_about_log(log))]
    if not logs and len(benchmarks) < _MIN_BENCHMARKS:
        warnings.append("So few runs settle little. Measure short and long prompts, each at several concurrencies.")
    tpot_ratios = [check.held_out.tpot_ms / check.run.tpot_ms for check in benchmarks if check.held_out]
    if tpot_ratios and Errors.of(tpot_ratios).median > _MAX_BENCHMARK_TPOT_ERROR:
        warnings.append(
            "The fit carries poorly to runs that it left out. Check that all are of one deployment, that their prompts "
            "share no prefix, and that --max-num-batched-tokens, --max-num-seqs and --capacity are the engine's."
        )
    return warnings


def _doubt_about_log(log: CheckedLog) -> str | None:
    """Return a warning if the calibrated simulation is far from a log's hits or times, and otherwise None."""
    measured = log.measured
    simulated = log.held_out
    if measured.token_hit_rate is not None and simulated.token_hit_rate is not None:
        fewer, more = sorted([1 - measured.token_hit_rate, 1 - simulated.token_hit_rate])
        if more > MAX_COMPUTED_RATIO * fewer + _HIT_RATE_ROUNDING:
            return (
                f"In {log.where} the server hit {measured.token_hit_rate:.0%} of prompt tokens, and the simulation "
                f"{simulated.token_hit_rate:.0%}. The step times go by the server's own hits, but simulated latencies "
                "will differ from the real ones for this reason. `kvsim diagnose` looks for its cause."
            )
    medians = (
        ("TPOT", measured.p50_tpot_ms, simulated.p50_tpot_ms, _MAX_LOG_TPOT_ERROR),
        ("TTFT", measured.p50_ttft_ms, simulated.p50_ttft_ms, _MAX_LOG_TTFT_ERROR),
    )
    for name, measured_ms, simulated_ms, max_error in medians:
        if measured_ms and simulated_ms and abs(simulated_ms / measured_ms - 1) > max_error:
            return (
                f"The calibrated simulation does not follow {log.where}: its median {name} is "
                f"{simulated_ms / measured_ms:.2f} times the measured one. Check that the log has all of the server's "
                "requests, and that --replicas, --router, --capacity and the engine's limits are the server's."
            )
    return None
