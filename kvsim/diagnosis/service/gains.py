"""What each lever gains, how surely, and what it takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvsim.analysis.levers import Lever
from kvsim.analysis.levers.changes import Change, host_blocks, host_gib
from kvsim.analysis.runner import Runner
from kvsim.diagnosis.service.trials import SLICES, TrialResult
from kvsim.plain import UNLISTED
from kvsim.provenance import repeating_flags
from kvsim.serving.config import Setup

# Student's t at 97.5%, with SLICES - 1 degrees of freedom. Importing scipy.stats for it would take a second.
_T = {8: 2.365}[SLICES]
WORTHWHILE = 0.03
_ENOUGH = 0.9


@dataclass(frozen=True)
class Candidate:
    setting: str | None
    requests_per_hour: float


@dataclass(frozen=True)
class LeverGain:
    """`gain` is the share by which throughput rises. What is `extra_` is over today's, for all replicas together.

    One that `worsens` anything is never recommended, and one that `harms` does so clearly.
    """

    lever: str
    setting: str | None
    words: str = field(metadata=UNLISTED)
    meaning: str = field(metadata=UNLISTED)
    requests_per_hour: float
    gain: float
    gain_low: float
    gain_high: float
    mean_ttft_seconds: float
    p90_ttft_seconds: float | None
    answer_seconds: float
    worsens: list[str]
    harms: bool = field(metadata=UNLISTED)
    extra_replicas: int
    extra_gpus: int | None
    needs_host_memory: bool = field(metadata=UNLISTED)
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
    """The first that gives most of what the best gives: in throughput or, where that hardly moves, in TTFT.

    Those that make latency worse come into it only if all do.
    """
    gains = [each.requests_per_hour - base.requests_per_hour for each in results]
    if max(map(abs, gains)) < WORTHWHILE * base.requests_per_hour:
        gains = [base.ttft_seconds - each.ttft_seconds for each in results]
        gains = [gain if abs(gain) > WORTHWHILE * base.ttft_seconds else 0 for gain in gains]
    harmless = {index: gain for index, gain in enumerate(gains) if not results[index].worse_than(base)}
    best = max((eligible := harmless or dict(enumerate(gains))).values())
    return next(index for index, gain in eligible.items() if gain >= min(_ENOUGH * best, best))


def describe_lever(
    lever: Lever,
    changes: Sequence[Change],
    results: Sequence[TrialResult],
    base: TrialResult,
    runner: Runner,
    setup: Setup,
    gpu_price: float | None,
) -> LeverGain:
    """By the candidate that it chooses. Each has its result."""
    tried = [Candidate(each.value, result.requests_per_hour) for each, result in zip(changes, results, strict=True)]
    del tried[index := choose(base, results)]
    change, result = changes[index], results[index]
    today, changed = runner.scenario(setup), runner.scenario(setup.changed(change.settings))
    replicas = sum(getattr(changed.setup, name) - getattr(setup, name) for name in ("replicas", "prefill_replicas"))
    gpus = today.gpus and changed.gpus and changed.gpus - today.gpus
    # A smaller type of cache has more blocks in the same memory.
    adds_memory = lever.name != "fp8_kv" and host_blocks(changed) > host_blocks(today)
    memory = (host_gib(changed) or 0) - (host_gib(today) or 0) if adds_memory else 0
    return LeverGain(
        lever.name,
        change.value,
        change.words,
        lever.meaning,
        result.requests_per_hour,
        *paired_gain(base, result),
        mean_ttft_seconds=result.ttft_seconds,
        p90_ttft_seconds=result.row.measures.p90_ttft_seconds,
        answer_seconds=result.answer_seconds,
        worsens=result.worse_than(base),
        harms=bool(result.worse_than(base, WORTHWHILE)),
        extra_replicas=replicas,
        extra_gpus=gpus,
        needs_host_memory=adds_memory,
        extra_host_gib=round(memory, 1) if today.layout else None,
        extra_dollars_per_hour=gpus * gpu_price if gpus is not None and gpu_price else None,
        engine_flags=change.engine_flags,
        kvsim_only=change.kvsim_only,
        note=change.note,
        also_tried=tried,
        flags=repeating_flags(today.workload.trace, today.seed, changed.setup.given()),
    )
