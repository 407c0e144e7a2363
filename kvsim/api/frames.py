"""How the public functions answer: in DataFrames, and with Python's warnings."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import TYPE_CHECKING, TypeVar

from kvsim.errors import KvsimError
from kvsim.trace.trace import SYNTHETIC

if TYPE_CHECKING:
    import pandas

Result = TypeVar("Result")


def frame_of(rows: Iterable[Mapping[str, object]], attrs: Mapping[str, object]) -> "pandas.DataFrame":
    """Nulls become NaN, and an unlimited capacity becomes inf."""
    import pandas

    frame = pandas.DataFrame(list(rows))
    for name in frame.columns[frame.isna().all()]:
        frame[name] = frame[name].astype(float)
    if "capacity_blocks" in frame:
        frame["capacity_blocks"] = frame["capacity_blocks"].fillna(float("inf"))
    frame.attrs.update(attrs)
    return frame


def row_of(results: Sequence[Result], row: int) -> Result:
    if not (isinstance(row, Integral) and -len(results) <= row < len(results)):
        raise KvsimError(f"a row is given by its number in the table, from 0 to {len(results) - 1}; not {row!r}")
    return results[row]


def warn(caveats: Iterable[str]) -> None:
    """At the line that called the public function. Synthetic data is labelled in the result, and is no fault."""
    for caveat in caveats:
        if caveat != SYNTHETIC:
            warnings.warn(caveat, stacklevel=4)


@contextmanager
def keeping_the_result() -> Iterator[None]:
    """Turn a failed write into a warning, since an exception would take the finished result with it."""
    try:
        yield
    except (KvsimError, OSError) as error:
        warnings.warn(f"A file was not written, but the result is returned: {error}", stacklevel=5)
