"""Combines the rows of one set-up, simulated with several seeds, into a single row with confidence intervals."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from kvsim.plain import to_dict
from kvsim.serving.run import SimulationRow
from kvsim.stats import margin

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Measures = TypeVar("Measures", bound="DataclassInstance")
# The fields of a row, besides its measures, that can differ between seeds.
_VARYING_FIELDS = ("duration_seconds", "warmup_seconds", "mean_plays_per_session", "max_plays_per_session")


def combine_seeds(rows: Sequence[SimulationRow]) -> SimulationRow:
    """Return one row for several seeds' rows.

    Counts are summed, and a maximum is the largest of all. Any other measure is a mean, with its 95% interval.
    """
    if len(rows) == 1:
        return rows[0]
    pooled = {name: _pooled(name, [getattr(row, name) for row in rows]) for name in _VARYING_FIELDS}
    measures = _pooled_measures([row.measures for row in rows])
    by_source = [_pooled_measures(seeds) for seeds in zip(*(row.by_source or () for row in rows), strict=True)]
    pooled["tier_bounds"] = {
        name: _pooled(name, [row.tier_bounds[name] for row in rows]) for name in rows[0].tier_bounds
    }
    return replace(rows[0], measures=measures, intervals=_intervals(rows), by_source=by_source or None, **pooled)


def _intervals(rows: Sequence[SimulationRow]) -> dict[str, float | None]:
    """Return the number of seeds, and `NAME_low` and `NAME_high` for each measure that is averaged."""
    intervals: dict[str, float | None] = {"seeds": len(rows)}
    measures_by_seed = [to_dict(row.measures) for row in rows]
    for name in measures_by_seed[0]:
        values = np.array([measures[name] for measures in measures_by_seed if measures[name] is not None])
        is_count = values.dtype.kind == "i"
        if is_count or name.startswith("max_") or name == "simulate_seconds":
            continue
        intervals[f"{name}_low"], intervals[f"{name}_high"] = _interval_of_mean(name, values)
    return intervals


def _interval_of_mean(name: str, values: np.ndarray) -> tuple[float | None, float | None]:
    """Return the 95% interval of a measure's mean, cut off at what is possible. It takes at least two values."""
    if len(values) < 2:
        return None, None
    half_width = margin(values, len(values) - 1) / len(values) ** 0.5
    low = max(float(values.mean() - half_width), 0.0)
    high = float(values.mean() + half_width)
    if name.endswith(("_share", "_rate")):
        high = min(high, 1.0)
    return low, high


def _pooled_measures(measures_by_seed: Sequence[Measures]) -> Measures:
    """Return a dataclass of measures in which each field is pooled over the seeds."""
    pooled = {
        field.name: _pooled(field.name, [getattr(measures, field.name) for measures in measures_by_seed])
        for field in fields(measures_by_seed[0])
    }
    return replace(measures_by_seed[0], **pooled)


def _pooled(name: str, values: list[Any]) -> Any:
    """Return one value for a field's values over the seeds, leaving out those that are None."""
    present = [value for value in values if value is not None]
    if not present:
        return None
    if is_dataclass(present[0]):
        return _pooled_measures(present)
    if isinstance(present[0], str):
        return present[0]
    if isinstance(present[0], dict):
        return {key: sum(counts[key] for counts in present) for key in present[0]}
    if name.startswith("max_"):
        return max(present)
    if isinstance(present[0], int):
        return sum(present)
    return sum(present) / len(present)
