"""Fits the step times of one deployment, and checks them on benchmarks that were left out of the fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from kvsim.calibration.benchmarks.measured import MeasuredBenchmark
from kvsim.calibration.benchmarks.simulated import Benchmark, Latency
from kvsim.calibration.fitting import fit_constants
from kvsim.calibration.traffic.log import TrafficLog
from kvsim.errors import KvsimError
from kvsim.hardware.constants import Constants, fitted_constants
from kvsim.progress import progress

_NUM_FOLDS = 8
# The relative error that is expected of a measurement.
_NOISE = 0.02
# How much a TTFT weighs, where a TPOT weighs 1. With several clients, TTFT depends on how their requests bunch up. A
# lone client's TTFT is simply the time of a prefill.
_TTFT_WEIGHT = 0.03
_LONE_CLIENT_TTFT_WEIGHT = 1
# How often to simulate and fit again, if the steps that a server takes depend on how long they are.
_NUM_ROUNDS = 4
# The constants that a calibration may move, and how far from the general fit, as a natural logarithm. Benchmarks are
# short beside an agent's context, so those that rule long contexts are held close.
_PRIOR_WIDTHS = {
    "weight_read_efficiency": 0.3,
    "kv_read_efficiency": 0.2,
    "matmul_efficiency": 0.3,
    "attention_efficiency": 0.1,
    "latent_heads": 0.3,
    "expert_efficiency": 0.5,
    "expert_exponent": 0.15,
    "link_efficiency": 0.3,
    "activation_passes": 0.3,
    "layer_us": 0.5,
    "launch_us": 0.5,
    "request_us": 1.5,
    "exchange_us": 0.7,
    "network_us": 0.7,
    "front_us": 1.0,
    "sglang_front_us": 1.5,
    "handover_us": 1.0,
    "verifying_us": 1.0,
}
# A log has the very contexts and cached prefixes that the server gets, so it may settle their costs too.
_WIDER_FOR_LOGS = {
    "kv_read_efficiency": 1.0,
    "attention_efficiency": 0.5,
    "latent_heads": 0.7,
    "idle_queries": 0.5,
    "expansion_passes": 0.7,
    "tokenizing_us": 0.7,
}


@dataclass(frozen=True, kw_only=True)
class CheckedBenchmark:
    """A benchmark, with the times that simulations of it gave."""

    run: MeasuredBenchmark
    before: Latency
    """The times under the general fit."""
    held_out: Latency | None
    """The times under a fit to the other benchmarks, or None if there are no others."""


@dataclass(frozen=True, kw_only=True)
class Errors:
    """A summary of some simulated times' errors, each as a share of its measured time."""

    median: float
    p90: float
    largest: float
    bias: float
    """The median with the signs kept, unlike the other three. It is negative if the simulation is too fast."""

    @classmethod
    def of(cls, simulated_over_measured: Sequence[float]) -> Self:
        """Return the summary of some ratios, each a simulated time divided by the measured one."""
        errors = np.subtract(simulated_over_measured, 1)
        median, p90, largest = np.quantile(np.abs(errors), [0.5, 0.9, 1]).tolist()
        return cls(median=median, p90=p90, largest=largest, bias=float(np.median(errors)))


def fit_deployment(benchmarks: Sequence[Benchmark], logs: Sequence[TrafficLog] = ()) -> Constants:
    """Return the constants that best explain one deployment's measurements, starting from the general fit."""
    # Clients that never wait make the same steps however long those take, so for them one round is enough.
    needs_rounds = logs or any(benchmark.measured.request_rate for benchmark in benchmarks)
    widths = _PRIOR_WIDTHS | _WIDER_FOR_LOGS if logs else _PRIOR_WIDTHS
    constants = fitted_constants()
    for _ in range(_NUM_ROUNDS if needs_rounds else 1):
        observations = [observation for log in logs for observation in log.observations(constants)]
        for benchmark in benchmarks:
            ttft_weight = _LONE_CLIENT_TTFT_WEIGHT if benchmark.measured.concurrency == 1 else _TTFT_WEIGHT
            observations += benchmark.observations(constants, ttft_weight)
        if not observations:
            raise KvsimError("no request has a usable time: their answers are all very short, and all of them queued")
        constants = fit_constants(observations, prior=fitted_constants(), prior_widths=widths, noise=_NOISE)
    return constants


def check_benchmarks(benchmarks: Sequence[Benchmark], logs: Sequence[TrafficLog] = ()) -> list[CheckedBenchmark]:
    """Simulate each benchmark with a fit that saw neither it nor any repeat of it."""
    loads = sorted({benchmark.measured.load for benchmark in benchmarks})
    folds = [loads.index(benchmark.measured.load) % _NUM_FOLDS for benchmark in benchmarks]
    fit_without_fold = {}
    with progress("Leaving benchmarks out", len(set(folds))) as advance:
        for left_out in set(folds):
            others = [benchmark for benchmark, fold in zip(benchmarks, folds, strict=True) if fold != left_out]
            if others or logs:
                fit_without_fold[left_out] = fit_deployment(others, logs)
            advance(1)
    return [
        CheckedBenchmark(
            run=benchmark.measured,
            before=benchmark.simulate(fitted_constants()),
            held_out=benchmark.simulate(fit_without_fold[fold]) if fold in fit_without_fold else None,
        )
        for benchmark, fold in zip(benchmarks, folds, strict=True)
    ]
