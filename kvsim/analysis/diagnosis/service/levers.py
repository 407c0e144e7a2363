"""What each lever gains, how surely, and what it takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kvsim.analysis.diagnosis.service.changes import GIB, ServingLeverKind, SetupChange
from kvsim.analysis.diagnosis.service.trials import SLICES, TrialResult
from kvsim.serving.summary import SimulationSummary

# Student's t at 97.5%, with SLICES - 1 degrees of freedom. Importing scipy.stats for it would take a second.
_T = {8: 2.365}[SLICES]
WORTHWHILE = 0.03
_ENOUGH = 0.9


@dataclass(frozen=True)
class Candidate:
    setting: str | None
    requests_per_hour: float


@dataclass(frozen=True)
class ServingLever:
    """`gain` is the share by which throughput rises. What is `extra_` is over today's, for all replicas together."""

    lever: ServingLeverKind
    setting: str | None
    requests_per_hour: float
    gain: float
    gain_low: float
    gain_high: float
    p90_ttft_seconds: float | None
    extra_replicas: int
    extra_gpus: int | None
    extra_host_gib: float | None
    extra_dollars_per_hour: float | None
    engine_flags: dict[str, str]
    kvsim_only: bool
    note: str
    also_tried: list[Candidate]
    flags: list[str]


def paired_gain(base: TrialResult, other: TrialResult) -> tuple[float, float, float]:
    """With its 95% interval, from how the two differ in each part of the run (batch means of a ratio)."""
    ratio = other.requests_per_hour / base.requests_per_hour
    # Either the parts' lengths or their finishes are the same in both, so this is a ratio of two sums.
    ours, theirs = other.finishes * base.seconds, base.finishes * other.seconds
    error = float((ours - ratio * theirs).std(ddof=1) / ours.mean()) / math.sqrt(SLICES) if ratio else 0
    return ratio - 1, ratio * math.exp(-_T * error) - 1, ratio * math.exp(_T * error) - 1


def choose(base: TrialResult, results: Sequence[TrialResult]) -> int:
    """The first that gives most of what the best gives: in throughput or, where that hardly moves, in TTFT."""
    gains = [each.requests_per_hour - base.requests_per_hour for each in results]
    if max(map(abs, gains)) < WORTHWHILE * base.requests_per_hour:
        gains = [base.ttft_seconds - each.ttft_seconds for each in results]
        gains = [gain if abs(gain) > WORTHWHILE * base.ttft_seconds else 0 for gain in gains]
    return next(index for index, gain in enumerate(gains) if gain >= min(_ENOUGH * max(gains), max(gains)))


def describe_lever(
    lever: ServingLeverKind,
    change: SetupChange,
    result: TrialResult,
    base: TrialResult,
    meta: SimulationSummary,
    gpu_price: float | None,
    also_tried: list[Candidate],
    flags: list[str],
) -> ServingLever:
    now, then, provenance = base.row, result.row, meta.provenance
    replicas = then.replicas - now.replicas
    gpus = replicas * meta.setup.tensor_parallel_size if meta.setup.tensor_parallel_size else None
    host_blocks = (then.settings["host_blocks"] or 0) * then.replicas - (
        now.settings["host_blocks"] or 0
    ) * now.replicas
    host_tokens = 0 if lever == "fp8_kv" else host_blocks * provenance.block_size
    return ServingLever(
        lever,
        change.setting,
        result.requests_per_hour,
        *paired_gain(base, result),
        p90_ttft_seconds=then.measures.p90_ttft_seconds,
        extra_replicas=replicas,
        extra_gpus=gpus,
        extra_host_gib=round(host_tokens * provenance.bytes_per_token / GIB, 1) if provenance.bytes_per_token else None,
        extra_dollars_per_hour=gpus * gpu_price if gpus is not None and gpu_price else None,
        engine_flags=change.engine_flags or {},
        kvsim_only=change.engine_flags == {},
        note=change.note,
        also_tried=also_tried,
        flags=flags,
    )
