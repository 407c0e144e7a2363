"""Repeats a replay with several seeds: what a seed changes, and how the seeds' figures become means with intervals."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kvsim.replay.measures import ReplayMeasures, ReplayScenario
from kvsim.stats import margin
from kvsim.trace.arrange import select, start_sessions


def with_sessions_reordered(scenario: ReplayScenario, seed: int) -> ReplayScenario:
    """Return the scenario with its sessions in a random order, started by the same rule. Recorded times are kept."""
    trace = scenario.schedule.trace
    if trace.starts.rule == "recorded":
        return scenario
    order = np.random.default_rng(seed).permutation(np.unique(trace.session))
    return scenario.on(start_sessions(select(trace, order), replace(trace.starts, seed=seed)))


def mean(values: Sequence[float | None]) -> float | None:
    """Return the mean of the values that are not None, or None if all are."""
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else None


def mean_measures(measures_by_seed: Sequence[ReplayMeasures]) -> ReplayMeasures:
    """Return the mean of each measure over the seeds. The mean of a count is rounded to a whole number."""
    means = {}
    for name, first_value in vars(measures_by_seed[0]).items():
        if isinstance(first_value, bool):
            continue
        value = mean([getattr(measures, name) for measures in measures_by_seed])
        means[name] = round(value) if value is not None and isinstance(first_value, int) else value
    return replace(measures_by_seed[0], **means)  # type: ignore[arg-type]


def interval_of_mean(name: str, values: Sequence[float | None]) -> dict[str, float | None]:
    """Return `NAME_low` and `NAME_high`, the 95% interval of a measure's mean, cut off at what is possible."""
    present = np.array([value for value in values if value is not None])
    if len(present) < 2:
        return {f"{name}_low": None, f"{name}_high": None}
    half_width = margin(present, len(present) - 1) / len(present) ** 0.5
    # Only the gap closed can be negative, when a policy hits less than LRU.
    least = -np.inf if name == "gap_closed" else 0.0
    most = 1.0 if name.endswith("_rate") else np.inf
    return {
        f"{name}_low": max(float(present.mean() - half_width), least),
        f"{name}_high": min(float(present.mean() + half_width), most),
    }
