"""Fits the step time to the runs of one deployment, and checks it on runs that it left out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvsim.calibration.benchmark import Benchmark, Latency
from kvsim.calibration.fitting import fit_constants
from kvsim.calibration.runs import MeasuredRun
from kvsim.hardware.constants import Constants, fitted_constants
from kvsim.progress import progress

_FOLDS = 8
_NOISE = 0.02
# Beside a TPOT's. With several clients TTFT depends on how requests bunch, but a lone client's is a prefill's time.
_TTFT_WEIGHT = 0.03
_LONE_CLIENT_TTFT_WEIGHT = 1
# Benchmarks are short beside an agent's context, so what rules long contexts is held close to the general fit.
_FREEDOM = {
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
}


@dataclass(frozen=True)
class CheckedRun:
    run: MeasuredRun
    before: Latency
    """Under the general constants."""
    held_out: Latency | None
    """Under a fit to other runs, if there are any."""


@dataclass(frozen=True)
class Errors:
    """Of sizes of relative errors."""

    median: float
    p90: float
    largest: float

    @classmethod
    def of(cls, ratios: Sequence[float]) -> "Errors":
        """From ratios of simulated to measured."""
        sizes = np.abs(np.subtract(ratios, 1))
        return cls(*np.quantile(sizes, [0.5, 0.9, 1]).tolist())


def _ttft_weight(benchmark: Benchmark) -> float:
    return _LONE_CLIENT_TTFT_WEIGHT if benchmark.run.concurrency == 1 else _TTFT_WEIGHT


def fit_deployment(benchmarks: Sequence[Benchmark]) -> Constants:
    constants = prior = fitted_constants()
    # Clients that never wait make the same steps however long each takes. Poisson arrivals do not.
    for _ in range(4 if any(each.run.request_rate for each in benchmarks) else 1):
        observations = [found for each in benchmarks for found in each.observations(constants, _ttft_weight(each))]
        constants = fit_constants(observations, prior, _FREEDOM, _NOISE)
    return constants


def check_fit(benchmarks: Sequence[Benchmark]) -> list[CheckedRun]:
    """Each run beside a fit that saw neither it nor a repeat of it."""
    loads = sorted({each.run.load for each in benchmarks})
    folds = [loads.index(each.run.load) % _FOLDS for each in benchmarks]
    fits = {}
    with progress("Leaving runs out", len(set(folds))) as advance:
        for fold in set(folds):
            if others := [each for each, its in zip(benchmarks, folds, strict=True) if its != fold]:
                fits[fold] = fit_deployment(others)
            advance(1)
    return [
        CheckedRun(each.run, each.simulate(fitted_constants()), each.simulate(fits[fold]) if fits else None)
        for each, fold in zip(benchmarks, folds, strict=True)
    ]
