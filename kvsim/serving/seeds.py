"""One row from the simulations of several seeds."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass, replace
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from kvsim.plain import to_dict
from kvsim.serving.run import SimulationRow
from kvsim.stats import margin

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Measures = TypeVar("Measures", bound="DataclassInstance")


def over_seeds(rows: Sequence[SimulationRow]) -> SimulationRow:
    """Counts are summed, a longest time is the longest of all, and any other figure is a mean with its 95% interval."""
    if len(rows) == 1:
        return rows[0]
    intervals: dict[str, float | None] = {"seeds": len(rows)}
    plain = [to_dict(row.measures) for row in rows]
    for name in plain[0]:
        values = np.array([each[name] for each in plain if each[name] is not None])
        if not (name.startswith("max_") or name == "simulate_seconds" or values.dtype.kind == "i"):
            low = high = None
            if len(values) > 1:
                reach = margin(values, len(values) - 1) / len(values) ** 0.5
                low, high = max(float(values.mean() - reach), 0.0), float(values.mean() + reach)
                high = min(high, 1.0) if name.endswith(("_share", "_rate")) else high
            intervals |= {f"{name}_low": low, f"{name}_high": high}
    of_the_row = ("duration_seconds", "warmup_seconds", "mean_plays_per_session", "max_plays_per_session")
    pooled = {name: _pooled(name, [getattr(row, name) for row in rows]) for name in of_the_row}
    return replace(rows[0], measures=_merged([row.measures for row in rows]), intervals=intervals, **pooled)  # type: ignore[arg-type]


def _merged(measures: Sequence[Measures]) -> Measures:
    columns = {field.name: [getattr(each, field.name) for each in measures] for field in fields(measures[0])}
    tiers = columns.pop("tier_hit_tokens", None)
    merged: dict[str, object] = {
        name: _merged(each) if is_dataclass(each[0]) else _pooled(name, each) for name, each in columns.items()
    }
    if tiers:
        merged["tier_hit_tokens"] = {name: sum(each[name] for each in tiers) for name in tiers[0]}
    return replace(measures[0], **merged)


def _pooled(name: str, values: list[float | None]) -> float | None:
    if not (known := [value for value in values if value is not None]):
        return None
    if name.startswith("max_"):
        return max(known)
    return sum(known) if isinstance(known[0], int) else sum(known) / len(known)
