"""`kvsim calibrate`: from files of measured runs to a step time, with its errors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from msgspec.structs import asdict

from kvsim.analysis.calibration.benchmark import BLOCK_SIZE, Benchmark, workload_of
from kvsim.analysis.calibration.held_out import CheckedRun, Errors, check_fit, fit_deployment
from kvsim.analysis.calibration.runs import MeasuredRun, read_runs
from kvsim.analysis.calibration.selection import KV_DTYPES, select_runs
from kvsim.errors import KvsimError
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.step_time import write_timing
from kvsim.models.config import DTYPE_BYTES, find_dtype
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Scenario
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


def calibrate_files(
    files: Iterable[str | Path], options: Setup, only: Mapping[str, str], out: str | Path | None = None
) -> Calibration:
    """The step times are written to `out`."""
    runs, warnings = read_runs(files)
    runs, labels, about_selection = select_runs(runs, _labels(options), only)
    scenario = Scenario.of(workload_of(runs[0]), _options(labels, options))
    deployment, engine = scenario.hardware.deployment, scenario.engine
    assert deployment
    placement, room = deployment.placement, engine.capacity * BLOCK_SIZE
    for run in runs:
        if (longest := run.prompt.mean + run.prompt.spread + run.output.mean + run.output.spread) > room:
            raise KvsimError(
                f"{run.where}: its requests reach {longest:,.0f} tokens, and the cache would hold {room:,}. "
                "Give the engine's own --capacity or --gpu-memory-utilization"
            )
    benchmarks = [Benchmark(run, placement, engine) for run in runs]
    constants, checked = fit_deployment(benchmarks), check_fit(benchmarks)
    held_out = [(each.held_out, each.run) for each in checked if each.held_out]
    before = Errors.of([each.before.tpot_ms / each.run.tpot_ms for each in checked])
    tpot = Errors.of([ours.tpot_ms / run.tpot_ms for ours, run in held_out]) if held_out else None
    ttft_ratios = [ours.ttft_ms / run.ttft_ms for ours, run in held_out if run.ttft_ms]

    name = (
        f"{deployment.model_name} ({placement.weight_dtype} weights, {placement.kv_dtype} cache) on "
        f"{placement.tensor_parallel_size} × {placement.gpu.name}"
    )
    longest_prompt = max(run.prompt.mean + run.prompt.spread for run in runs)
    source = (
        f"Step times were fitted to {len(runs):,} measured run{'s' * (len(runs) > 1)} of {name}, with prompts of up "
        f"to {longest_prompt:,.0f} tokens. "
    ) + (
        f"On runs left out of the fit, TPOT was off by {tpot.median:.1%} at the median, and {tpot.largest:.0%} at most."
        if tpot
        else "No run could be left out, so their error is unknown."
    )
    if out:
        write_timing(out, Roofline(placement, constants).step_time(source))
    warnings += about_selection + _doubts(runs, tpot)
    flags = [*options.flags(), *SelectionOptions(only=dict(only)).flags()]
    meta = CalibrationMeta(
        name, True, source, str(out) if out else None, flags, scenario.hardware.assumptions, warnings
    )
    return Calibration(meta, asdict(constants), checked, before, tpot, Errors.of(ttft_ratios) if ttft_ratios else None)


def _labels(options: Setup) -> dict[str, str]:
    kv_bytes = options.kv_dtype and DTYPE_BYTES[find_dtype("--kv-dtype", options.kv_dtype)]
    stated = {"model": options.model, "gpu": options.gpu, "tp": options.tensor_parallel_size}
    stated |= {"weights": options.weight_dtype}
    return {label: str(value) for label, value in (*stated.items(), ("kv_bytes", kv_bytes)) if value is not None}


def _options(labels: Mapping[str, str], options: Setup) -> Setup:
    if missing := [f"--{label}" for label in ("model", "gpu") if label not in labels]:
        raise KvsimError(f"the runs do not say what they measured: give {' and '.join(missing)}")
    gpus, kv_bytes = labels.get("tp"), labels.get("kv_bytes")
    if gpus and not gpus.isdecimal():
        raise KvsimError(f"tp is a number of GPUs, not {gpus!r}")
    if kv_bytes and kv_bytes not in KV_DTYPES:
        raise KvsimError(f"kv_bytes is the size of one cached number, {' or '.join(KV_DTYPES)}; not {kv_bytes!r}")
    return replace(
        options,
        model=labels["model"],
        gpu=labels["gpu"],
        tensor_parallel_size=int(gpus) if gpus else None,
        weight_dtype=labels.get("weights"),
        kv_dtype=options.kv_dtype or KV_DTYPES.get(kv_bytes or ""),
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
