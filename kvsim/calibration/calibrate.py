"""Leads from files of measurements to fitted step times, with their errors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from msgspec.structs import asdict

from kvsim.calibration import wording
from kvsim.calibration.benchmarks.phases import phase_measurements
from kvsim.calibration.benchmarks.reading import read_benchmarks
from kvsim.calibration.benchmarks.selection import select_deployment
from kvsim.calibration.benchmarks.simulated import Benchmark
from kvsim.calibration.held_out import CheckedBenchmark, Errors, check_benchmarks, fit_deployment
from kvsim.calibration.result import Calibration, CalibrationMeta
from kvsim.calibration.server import MeasuredServer
from kvsim.calibration.traffic.check import CheckedLog, check_log
from kvsim.calibration.traffic.log import TrafficLog
from kvsim.calibration.traffic.reading import read_logs
from kvsim.errors import KvsimError
from kvsim.hardware.constants import Constants
from kvsim.hardware.coverage import Coverage, MeasuredLayout, PhaseMeasurement
from kvsim.hardware.evidence import describe_coverage
from kvsim.hardware.placement import Placement
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.timing_file import Timing
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Lookups
from kvsim.settings import LoadOptions, SelectionOptions

_MAX_REASONS_IN_AN_ERROR = 3


@dataclass(frozen=True, kw_only=True)
class _Measurements:
    """All that was measured on one deployment."""

    benchmarks: list[Benchmark]
    logs: list[TrafficLog]
    setup: Setup
    assumptions: list[str]
    warnings: list[str]

    @property
    def server(self) -> MeasuredServer:
        """The server of any one measurement. They differ only in their requests."""
        return self.benchmarks[0].server if self.benchmarks else self.logs[0].server


def calibrate_files(
    paths: Iterable[str | Path], options: Setup, only: Mapping[str, str], loading: LoadOptions, out: str | Path | None
) -> tuple[Calibration, Timing]:
    """Fit step times to benchmarks and logs. Return the findings, and what to write to the timing file `out`."""
    measurements = _read(paths, options, only, loading)
    benchmarks = measurements.benchmarks
    logs = measurements.logs
    server = measurements.server

    constants = fit_deployment(benchmarks, logs)
    checked_benchmarks = check_benchmarks(benchmarks, logs)
    checked_logs = [check_log(log, constants) for log in logs]
    tpot_error = _errors("tpot_ms", "held_out", checked_benchmarks, checked_logs)

    phases = [phase for benchmark in benchmarks for phase in phase_measurements(benchmark, constants)]
    phases += [phase for log in logs for phase in log.phase_measurements(constants)]
    coverage = _coverage(measurements, server.placement, phases)
    coverage_sentences = describe_coverage(coverage, server.placement)
    source = " ".join([wording.describe_fit(server, benchmarks, logs, tpot_error), *coverage_sentences])
    calibration = Calibration(
        meta=CalibrationMeta(
            deployment=wording.describe_deployment(server),
            simulated=True,
            source=source,
            out=str(out) if out else None,
            flags=[*options.flags(), *SelectionOptions(only=dict(only)).flags(), *loading.flags()],
            deployment_flags=measurements.setup.flags(),
            assumptions=measurements.assumptions + server.scenario.hardware.assumptions,
            warnings=measurements.warnings + wording.doubts(checked_benchmarks, checked_logs),
        ),
        constants=asdict(constants),
        runs=checked_benchmarks,
        logs=checked_logs,
        tpot_error_before=_errors("tpot_ms", "before", checked_benchmarks, checked_logs),
        ttft_error_before=_errors("ttft_ms", "before", checked_benchmarks, checked_logs),
        held_out_tpot_error=tpot_error,
        held_out_ttft_error=_errors("ttft_ms", "held_out", checked_benchmarks, checked_logs),
        unmeasured_phases=list(coverage.unmeasured_phases),
        coverage=coverage_sentences,
    )
    return calibration, _timing(measurements, constants, source, phases)


def _read(paths: Iterable[str | Path], options: Setup, only: Mapping[str, str], loading: LoadOptions) -> _Measurements:
    """Return the benchmarks and the logs in the files, each with its simulated server. Raise if there are none."""
    files = read_benchmarks(paths, speculates=options.speculative_tokens > 0)
    # A benchmark's folder may also hold the records of the same requests, which must not count twice.
    candidates = [file for file in files.other_files if file.named_by_user or not files.benchmarks]
    log_files = read_logs(candidates, loading)
    passed_over = log_files.passed_over + [file.reason for file in files.other_files if file not in candidates]
    warnings = list(files.warnings)
    if passed_over:
        warnings.append(f"Files that hold no run were passed over: {len(passed_over):,}. For one, {passed_over[0]}.")
    if not files.benchmarks and not log_files.traces:
        raise KvsimError(" ".join(["There is no run to fit.", *warnings[:_MAX_REASONS_IN_AN_ERROR]]))
    if only and not files.benchmarks:
        raise KvsimError("--only picks among benchmarks. To use a part of a log, give --since or --until")

    selection = select_deployment(files.benchmarks, options, only)
    warnings += selection.warnings
    lookups = Lookups()
    benchmarks = [Benchmark.of(measured, selection.setup, lookups) for measured in selection.benchmarks]
    for benchmark in benchmarks:
        benchmark.server.check_requests_fit(benchmark.measured.where)
    logs = [TrafficLog.of(name, trace, selection.setup, lookups) for name, trace in log_files.traces.items()]
    for log in logs:
        log.server.check_requests_fit(log.where)
        warnings += log.trace.origin.warnings
    return _Measurements(
        benchmarks=benchmarks,
        logs=logs,
        setup=selection.setup,
        assumptions=selection.assumptions,
        warnings=list(dict.fromkeys(warnings)),
    )


def _errors(
    time: str, simulation: str, benchmarks: Sequence[CheckedBenchmark], logs: Sequence[CheckedLog]
) -> Errors | None:
    """Return the errors of "tpot_ms" or "ttft_ms" in the simulation "before" or "held_out", or None if it has none.

    Each benchmark gives one error, and so does each held-out request of a log.
    """
    ratios = []
    for benchmark in benchmarks:
        simulated = getattr(benchmark, simulation)
        if simulated and getattr(benchmark.run, time):
            ratios.append(getattr(simulated, time) / getattr(benchmark.run, time))
    for log in logs:
        ratios += (getattr(getattr(log, simulation), time) / getattr(log.measured, time)).tolist()
    return Errors.of(ratios) if ratios else None


def _coverage(measurements: _Measurements, placement: Placement, phases: Iterable[PhaseMeasurement]) -> Coverage:
    """Return the record of what was measured on the workers that have this placement."""
    setup = measurements.setup
    return Coverage(
        layout=MeasuredLayout.of(placement, prefill_workers=setup.prefill_replicas > 0),
        benchmarks=tuple(phases),
        model=setup.model or "",
        gpu=setup.gpu or "",
        stated_weight_dtype=setup.weight_dtype or "",
        stated_kv_dtype=setup.kv_dtype or "",
    )


def _timing(measurements: _Measurements, constants: Constants, source: str, phases: list[PhaseMeasurement]) -> Timing:
    """Return the contents of the timing file. Prefill workers of another layout get step times of their own."""

    def timing_of(placement: Placement, its_phases: Iterable[PhaseMeasurement]) -> Timing:
        step_time = Roofline(placement, constants).step_time(source)
        return Timing(step_time=step_time, coverage=_coverage(measurements, placement, its_phases))

    server = measurements.server
    if server.prefill_placement == server.placement:
        return timing_of(server.placement, phases)
    decode_workers = timing_of(server.placement, (measured for measured in phases if measured.phase == "decode"))
    prefills = (measured for measured in phases if measured.phase == "prefill")
    return replace(decode_workers, prefill_workers=timing_of(server.prefill_placement, prefills))
