"""Chooses the best value of each lever, and describes what it gains, with what certainty and at what cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from kvsim.analysis.levers import Lever
from kvsim.analysis.levers.changes import Change, host_blocks, host_gib
from kvsim.analysis.runner import Runner
from kvsim.diagnosis.service.trials import SLICES, TrialResult
from kvsim.launch import plugin
from kvsim.launch.lines import changed_flags
from kvsim.launch.service import Service
from kvsim.plain import UNLISTED
from kvsim.provenance import repeating_flags
from kvsim.serving.config import Setup

# Student's t at 97.5%, with SLICES - 1 degrees of freedom. Importing scipy.stats for it would take a second.
_STUDENTS_T = {8: 2.365}[SLICES]
# A relative change in throughput or latency that is smaller than this is not worth acting on.
WORTHWHILE = 0.03
# A cheaper candidate is preferred if it gives this share of what the best one gains.
_ENOUGH_SHARE = 0.9


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A value of a lever that was simulated, and not chosen."""

    setting: str | None
    requests_per_hour: float


@dataclass(frozen=True, kw_only=True)
class LeverGain:
    """The chosen value of one lever. Each `extra_` field is the increase over today, for all replicas together."""

    lever: str
    setting: str | None
    words: str = field(metadata=UNLISTED)
    meaning: str = field(metadata=UNLISTED)
    requests_per_hour: float
    gain: float
    """The share by which throughput rises. The next two fields are its 95% interval."""
    gain_low: float
    gain_high: float
    mean_ttft_seconds: float
    p90_ttft_seconds: float | None
    answer_seconds: float
    worsens: list[str]
    """The measures that are at all worse than today. A lever that has any is never recommended."""
    harms: bool = field(metadata=UNLISTED)
    """True if more requests are rejected, or a latency is worse by more than `WORTHWHILE`."""
    extra_replicas: int
    extra_gpus: int | None
    needs_host_memory: bool = field(metadata=UNLISTED)
    extra_host_gib: float | None
    extra_dollars_per_hour: float | None
    engine_flags: dict[str, str]
    kvsim_only: bool
    needs_plugin: bool
    """True if the flags for vLLM start kvsim's plug-in, which has not yet been run on a GPU."""
    note: str
    also_tried: list[Candidate]
    flags: list[str]
    """With these flags, `kvsim simulate TRACE` repeats the simulation."""


def paired_gain(baseline: TrialResult, candidate: TrialResult) -> tuple[float, float, float]:
    """Return the share by which throughput rises, and the two ends of its 95% interval.

    The interval comes from how the two simulations differ in each of their slices (the method of batch means).
    """
    ratio = candidate.requests_per_hour / baseline.requests_per_hour
    relative_error = 0.0
    if ratio:
        # Either the slices' lengths or their finishes are the same in both, so the ratio is one of two sums.
        numerators = candidate.finishes * baseline.seconds
        denominators = baseline.finishes * candidate.seconds
        residuals = numerators - ratio * denominators
        relative_error = float(residuals.std(ddof=1) / numerators.mean()) / math.sqrt(SLICES)
    margin = _STUDENTS_T * relative_error
    return ratio - 1, ratio * math.exp(-margin) - 1, ratio * math.exp(margin) - 1


def choose(baseline: TrialResult, results: Sequence[TrialResult]) -> int:
    """Return the index of the first candidate, and so the cheapest, that gains nearly as much as the best.

    The gain is in throughput or, if no candidate moves that, in mean TTFT. A candidate that makes anything worse is
    chosen only if they all do.
    """
    gains = [result.requests_per_hour - baseline.requests_per_hour for result in results]
    if all(abs(gain) < WORTHWHILE * baseline.requests_per_hour for gain in gains):
        seconds_saved = [baseline.ttft_seconds - result.ttft_seconds for result in results]
        gains = [saved if abs(saved) > WORTHWHILE * baseline.ttft_seconds else 0 for saved in seconds_saved]

    harmless = [index for index, result in enumerate(results) if not result.worse_than(baseline)]
    eligible = harmless or range(len(results))
    best_gain = max(gains[index] for index in eligible)
    # If even the best candidate loses, only its equals will do.
    min_gain = min(_ENOUGH_SHARE * best_gain, best_gain)
    return next(index for index in eligible if gains[index] >= min_gain)


def describe_lever(
    lever: Lever,
    changes: Sequence[Change],
    results: Sequence[TrialResult],
    baseline: TrialResult,
    runner: Runner,
    setup: Setup,
    gpu_price: float | None,
) -> LeverGain:
    """Choose among a lever's `changes` by their `results`, and describe the choice. `baseline` is `setup`'s result."""
    chosen = choose(baseline, results)
    change = changes[chosen]
    result = results[chosen]
    also_tried = [
        Candidate(setting=changes[index].value, requests_per_hour=results[index].requests_per_hour)
        for index in range(len(changes))
        if index != chosen
    ]

    today = runner.scenario(setup)
    changed = runner.scenario(setup.changed(change.settings))
    workers = setup.replicas + setup.prefill_replicas
    extra_gpus = today.gpus and changed.gpus and changed.gpus - today.gpus
    # An fp8 cache has more blocks, but in the same memory.
    needs_host_memory = lever.name != "fp8_kv" and host_blocks(changed) > host_blocks(today)
    extra_host_gib = (host_gib(changed) or 0) - (host_gib(today) or 0) if needs_host_memory else 0
    gain, gain_low, gain_high = paired_gain(baseline, result)
    return LeverGain(
        lever=lever.name,
        setting=change.value,
        words=change.words,
        meaning=lever.meaning,
        requests_per_hour=result.requests_per_hour,
        gain=gain,
        gain_low=gain_low,
        gain_high=gain_high,
        mean_ttft_seconds=result.ttft_seconds,
        p90_ttft_seconds=result.row.measures.p90_ttft_seconds,
        answer_seconds=result.answer_seconds,
        worsens=result.worse_than(baseline),
        harms=bool(result.worse_than(baseline, by=WORTHWHILE)),
        extra_replicas=changed.setup.replicas + changed.setup.prefill_replicas - workers,
        extra_gpus=extra_gpus,
        needs_host_memory=needs_host_memory,
        extra_host_gib=round(extra_host_gib, 1) if today.layout else None,
        extra_dollars_per_hour=extra_gpus * gpu_price if extra_gpus is not None and gpu_price else None,
        engine_flags=changed_flags(today.service, changed.service),
        kvsim_only=change.kvsim_only,
        needs_plugin=plugin.is_used(changed.service) and changed.service.rules != today.service.rules,
        note=" ".join(filter(None, [change.note, _plugin_note(today.service, changed.service)])),
        also_tried=also_tried,
        flags=repeating_flags(today.workload.trace, today.seed, changed.setup.given()),
    )


def _plugin_note(before: Service, after: Service) -> str:
    """Return that a change needs vLLM's plug-in, or that the plug-in could not run with it, or else ""."""
    if after.engine != "vllm" or not after.rules:
        return ""
    if after.rules != before.rules:
        return plugin.obstacle(after) or plugin.CAUTION
    return plugin.obstacle(after) if plugin.is_used(before) else ""
