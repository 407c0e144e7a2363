"""Leads from files of measurements to fitted step times, with their errors."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from msgspec.structs import asdict

from kvsim import text
from kvsim.calibration.benchmarks.phases import phase_measurements
from kvsim.calibration.benchmarks.reading import read_benchmarks
from kvsim.calibration.benchmarks.selection import select_deployment
from kvsim.calibration.benchmarks.simulated import Benchmark
from kvsim.calibration.held_out import Errors, check_benchmarks, fit_deployment
from kvsim.calibration.result import Calibration, CalibrationMeta
from kvsim.calibration.server import MeasuredServer
from kvsim.errors import KvsimError
from kvsim.hardware.coverage import Coverage, MeasuredLayout
from kvsim.hardware.evidence import describe_coverage
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.timing_file import write_timing
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Lookups
from kvsim.settings import SelectionOptions

# A median error in TPOT above this earns a warning, and so do fewer benchmarks than this.
_MAX_GOOD_TPOT_ERROR = 0.05
_MIN_GOOD_BENCHMARKS = 5


def calibrate_files(
    paths: Iterable[str | Path], options: Setup, only: Mapping[str, str], out: str | Path | None = None
) -> tuple[Calibration, Callable[[], None]]:
    """Fit step times to benchmark results. Return the findings, and a function that writes the times to any `out`."""
    files = read_benchmarks(paths, speculates=options.speculative_tokens > 0)
    warnings = list(files.warnings)
    for file in files.other_files:
        if file.named:
            raise KvsimError(file.reason)
    if others := files.other_files:
        warnings.append(f"Files that hold no run were passed over: {len(others):,}, such as {others[0].name}.")
    if not files.benchmarks:
        raise KvsimError(" ".join(["There is no run to fit.", *warnings[:3]]))
    selection = select_deployment(files.benchmarks, options, only)
    lookups = Lookups()
    benchmarks = [Benchmark.of(measured, selection.setup, lookups) for measured in selection.benchmarks]
    for benchmark in benchmarks:
        benchmark.server.check_requests_fit(benchmark.measured.where)
    server = benchmarks[0].server

    constants = fit_deployment(benchmarks)
    checks = check_benchmarks(benchmarks)
    tpot_ratios = [check.held_out.tpot_ms / check.run.tpot_ms for check in checks if check.held_out]
    ttft_ratios = [
        check.held_out.ttft_ms / check.run.ttft_ms for check in checks if check.held_out and check.run.ttft_ms
    ]
    tpot_error = Errors.of(tpot_ratios) if tpot_ratios else None

    coverage = Coverage(
        layout=MeasuredLayout.of(server.placement, prefill_workers=server.engine.prefill is not None),
        benchmarks=tuple(measured for benchmark in benchmarks for measured in phase_measurements(benchmark, constants)),
    )
    coverage_sentences = describe_coverage(coverage, server.placement)
    source = " ".join([_describe_fit(benchmarks, tpot_error), *coverage_sentences])
    warnings += selection.warnings + _doubts(len(benchmarks), tpot_error)
    if server.prefill_placement != server.placement:
        warnings.append(
            "A timing file is for one layout, and this one is the decode workers'. `simulate --timing` uses it for the "
            "prefill workers too, whose own layout differs."
        )
    calibration = Calibration(
        meta=CalibrationMeta(
            deployment=_describe_deployment(server),
            simulated=True,
            source=source,
            out=str(out) if out else None,
            flags=[*options.flags(), *SelectionOptions(only=dict(only)).flags()],
            assumptions=selection.assumptions + server.scenario.hardware.assumptions,
            warnings=warnings,
        ),
        constants=asdict(constants),
        runs=checks,
        tpot_error_before=Errors.of([check.before.tpot_ms / check.run.tpot_ms for check in checks]),
        held_out_tpot_error=tpot_error,
        held_out_ttft_error=Errors.of(ttft_ratios) if ttft_ratios else None,
        unmeasured_phases=list(coverage.unmeasured_phases),
        coverage=coverage_sentences,
    )

    def write_step_times() -> None:
        if out:
            write_timing(out, Roofline(server.placement, constants).step_time(source), coverage)

    return calibration, write_step_times


def _describe_deployment(server: MeasuredServer) -> str:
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


def _describe_fit(benchmarks: list[Benchmark], tpot_error: Errors | None) -> str:
    """Return the sentences that say what the step times were fitted to, and how far off they were."""
    longest_prompt = max(benchmark.measured.prompt.mean + benchmark.measured.prompt.spread for benchmark in benchmarks)
    origin = (
        f"Step times were fitted to {text.count(len(benchmarks), 'measured run')} of "
        f"{_describe_deployment(benchmarks[0].server)}, with prompts of up to {longest_prompt:,.0f} tokens."
    )
    if not tpot_error:
        return f"{origin} No run could be left out, so their error is unknown."
    return (
        f"{origin} On runs left out of the fit, TPOT was off by {tpot_error.median:.1%} at the median, and "
        f"{tpot_error.largest:.0%} at most."
    )


def _doubts(num_benchmarks: int, tpot_error: Errors | None) -> list[str]:
    """Return warnings if the measurements were too few, or the fit could not follow them."""
    doubts = []
    if num_benchmarks < _MIN_GOOD_BENCHMARKS:
        doubts.append("So few runs settle little. Measure short and long prompts, each at several concurrencies.")
    if tpot_error and tpot_error.median > _MAX_GOOD_TPOT_ERROR:
        doubts.append(
            "The fit carries poorly to runs that it left out. Check that all are of one deployment, that their prompts "
            "share no prefix, and that --max-num-batched-tokens, --max-num-seqs and --capacity are the engine's."
        )
    return doubts
