"""`kvsim calibrate`: from files of measured runs to a step time, with its errors."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

from msgspec.structs import asdict

from kvsim.calibration.benchmark import Benchmark
from kvsim.calibration.held_out import CheckedRun, Errors, check_fit, fit_deployment
from kvsim.calibration.phases import phase_measurements
from kvsim.calibration.record import LAYOUT_LABELS
from kvsim.calibration.runs import MeasuredRun, read_runs
from kvsim.calibration.selection import KV_DTYPES, SETTINGS, has_expert_parallelism, select_runs
from kvsim.errors import KvsimError
from kvsim.hardware.coverage import Coverage, MeasuredLayout
from kvsim.hardware.evidence import describe_coverage
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.timing_file import write_timing
from kvsim.launch.engines import ENGINES
from kvsim.models.config import DTYPE_BYTES, find_dtype
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Lookups
from kvsim.settings import SelectionOptions

_POOR_FIT = 0.05
_FEW_RUNS = 5


@dataclass(frozen=True)
class CalibrationMeta:
    deployment: str
    simulated: bool
    source: str
    out: str | None
    flags: list[str]
    assumptions: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Calibration:
    """An error is None where no run could be left out, or none gives that time."""

    meta: CalibrationMeta
    constants: dict[str, float]
    runs: list[CheckedRun] = field(repr=False)
    tpot_error_before: Errors
    held_out_tpot_error: Errors | None
    held_out_ttft_error: Errors | None
    unmeasured_phases: list[str]
    """Of prefill and decode, those that no run measured at any size."""
    coverage: list[str]
    """A sentence for each phase: at what sizes it was measured, or how far off it may still be."""


def calibrate_files(
    files: Iterable[str | Path], options: Setup, only: Mapping[str, str], out: str | Path | None = None
) -> tuple[Calibration, Callable[[], None]]:
    """Fit step times to benchmark results. Return the findings, and a function that writes the times to any `out`."""
    runs, warnings = read_runs(files, options.speculative_tokens > 0)
    runs, labels, about_selection = select_runs(runs, _labels(options), only)
    setup, assumptions, lookups = _options(labels, options), [], Lookups()
    accepted = [run.acceptance_length for run in runs if run.acceptance_length]
    if accepted and setup.acceptance_length is None:
        setup = replace(setup, acceptance_length=round(fmean(accepted), 2))
        assumptions.append(f"--acceptance-length {setup.acceptance_length:g}, the mean that the runs report")
    if setup.engine != Setup.engine:
        assumptions.append(f"--engine {setup.engine}, since the runs are {ENGINES[setup.engine].NAME}'s")
    benchmarks = [_checked(Benchmark.of(run, setup, lookups)) for run in runs]
    first = benchmarks[0]
    constants, checked = fit_deployment(benchmarks), check_fit(benchmarks)
    held_out = [(each.held_out, each.run) for each in checked if each.held_out]
    before = Errors.of([each.before.tpot_ms / each.run.tpot_ms for each in checked])
    tpot = Errors.of([ours.tpot_ms / run.tpot_ms for ours, run in held_out]) if held_out else None
    ttft_ratios = [ours.ttft_ms / run.ttft_ms for ours, run in held_out if run.ttft_ms]

    coverage = Coverage(
        layout=MeasuredLayout.of(first.placement, prefill_workers=setup.prefill_replicas > 0),
        benchmarks=tuple(measured for benchmark in benchmarks for measured in phase_measurements(benchmark, constants)),
    )
    about_phases = describe_coverage(coverage, first.placement)
    name = _name(first)
    longest_prompt = max(run.prompt.mean + run.prompt.spread for run in runs)
    source = (
        f"Step times were fitted to {len(runs):,} measured run{'s' * (len(runs) > 1)} of {name}, with prompts of up "
        f"to {longest_prompt:,.0f} tokens. "
    ) + (
        f"On runs left out of the fit, TPOT was off by {tpot.median:.1%} at the median, and {tpot.largest:.0%} at most."
        if tpot
        else "No run could be left out, so their error is unknown."
    )
    source = " ".join([source, *about_phases])
    warnings += about_selection + _doubts(runs, tpot)
    if first.entry_placement != first.placement:
        warnings.append(
            "A timing file is for one layout, and this one is the decode workers'. `simulate --timing` uses it for the "
            "prefill workers too, whose own layout differs."
        )
    assumptions += first.scenario.hardware.assumptions
    flags = [*options.flags(), *SelectionOptions(only=dict(only)).flags()]
    meta = CalibrationMeta(name, True, source, str(out) if out else None, flags, assumptions, warnings)
    calibration = Calibration(
        meta=meta,
        constants=asdict(constants),
        runs=checked,
        tpot_error_before=before,
        held_out_tpot_error=tpot,
        held_out_ttft_error=Errors.of(ttft_ratios) if ttft_ratios else None,
        unmeasured_phases=list(coverage.unmeasured_phases),
        coverage=about_phases,
    )

    def write_step_times() -> None:
        if out:
            write_timing(out, Roofline(first.placement, constants).step_time(source), coverage)

    return calibration, write_step_times


def _checked(benchmark: Benchmark) -> Benchmark:
    run, engine, workload = benchmark.run, benchmark.engine, benchmark.scenario.workload
    if not engine.rejects(workload).any():
        return benchmark
    reach, limit = f"{run.where}: its requests reach {workload.tokens.max():,} tokens", engine.setup.max_model_len
    if limit and workload.tokens.max() > limit:
        raise KvsimError(f"{reach}, past the context of {limit:,}. Give the engine's own --max-model-len")
    room = min(engine.rank_capacity, engine.entry.rank_capacity) * workload.trace.block_size
    raise KvsimError(
        f"{reach}, and the cache would hold {room:,}. Give the engine's own --capacity or --gpu-memory-utilization"
    )


def _name(benchmark: Benchmark) -> str:
    placement, setup = benchmark.placement, benchmark.engine.setup
    layout = {
        f"{placement.ranks} data-parallel ranks": placement.ranks > 1,
        "expert parallelism": placement.expert_parallel,
        f"--speculative-tokens {placement.drafts}": placement.drafts,
        "prefill workers": setup.prefill_replicas,
    }
    listed = ", ".join(part for part, has in layout.items() if has)
    return (
        f"{setup.model} ({placement.weight_dtype} weights, {placement.kv_dtype} cache) on "
        f"{placement.expert_gpus} × {placement.gpu.name}{f', with {listed}' if listed else ''}"
    )


def _labels(options: Setup) -> dict[str, str]:
    """Of the settings that are not at their defaults."""
    given = {label: getattr(options, setting) for label, setting in SETTINGS.items()}
    labels = {label: str(value) for label, value in given.items() if value != getattr(Setup, SETTINGS[label])}
    if options.kv_dtype:
        labels["kv_bytes"] = str(DTYPE_BYTES[find_dtype("--kv-dtype", options.kv_dtype)])
    return labels | ({"ep": "on"} if options.enable_expert_parallel else {})


def _options(labels: Mapping[str, str], options: Setup) -> Setup:
    if missing := [f"--{label}" for label in ("model", "gpu") if label not in labels]:
        raise KvsimError(f"the runs do not say what they measured: give {' and '.join(missing)}")
    sizes, kv_bytes = {label: labels[label] for label in LAYOUT_LABELS if label in labels}, labels.get("kv_bytes")
    for label, size in sizes.items():
        if not size.isdecimal():
            raise KvsimError(f"{label} is a number of {'GPUs' if 'tp' in label else 'engines'}, not {size!r}")
    if kv_bytes and kv_bytes not in KV_DTYPES:
        raise KvsimError(f"kv_bytes is the size of one cached number, {' or '.join(KV_DTYPES)}; not {kv_bytes!r}")
    return replace(
        options.changed({SETTINGS[label]: int(size) for label, size in sizes.items()}),
        model=labels["model"],
        gpu=labels["gpu"],
        weight_dtype=labels.get("weights"),
        kv_dtype=options.kv_dtype or KV_DTYPES.get(kv_bytes or ""),
        # Other engines schedule much as vLLM does.
        engine="sglang" if labels.get("engine", "").lower() == "sglang" else "vllm",
        enable_expert_parallel=has_expert_parallelism(labels),
    )


def _doubts(runs: list[MeasuredRun], tpot: Errors | None) -> list[str]:
    doubts = []
    if len(runs) < _FEW_RUNS:
        doubts.append("So few runs settle little. Measure short and long prompts, each at several concurrencies.")
    if tpot and tpot.median > _POOR_FIT:
        doubts.append(
            "The fit carries poorly to runs that it left out. Check that all are of one deployment, that their prompts "
            "share no prefix, and that --max-num-batched-tokens, --max-num-seqs and --capacity are the engine's."
        )
    return doubts
