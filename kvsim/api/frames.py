"""Helpers for the DataFrames that the public functions return."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, TypeVar

from kvsim.errors import KvsimError

if TYPE_CHECKING:
    import pandas

Result = TypeVar("Result")


def frame_of(rows: Iterable[Mapping[str, object]], attrs: Mapping[str, object]) -> "pandas.DataFrame":
    """Return the rows as a DataFrame with these `attrs`. Nulls become NaN, and an unlimited capacity becomes inf."""
    import pandas

    frame = pandas.DataFrame(list(rows))
    for name in frame.columns[frame.isna().all()]:
        frame[name] = frame[name].astype(float)
    if "capacity_blocks" in frame:
        frame["capacity_blocks"] = frame["capacity_blocks"].fillna(float("inf"))
    frame.attrs.update(attrs)
    return frame


def result_at(results: Sequence[Result], row: int) -> Result:
    """Return the result behind a table's row. Raise KvsimError if the table has no row of that number."""
    if not (isinstance(row, Integral) and -len(results) <= row < len(results)):
        raise KvsimError(f"a row is given by its number in the table, from 0 to {len(results) - 1}; not {row!r}")
    return results[row]
