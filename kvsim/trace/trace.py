"""The `Trace`, and the names that go with its columns.

`table.py` has the data. `arrange.py` and `frame.py` work on that, and `Trace` adds them as methods for users.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvsim.trace.arrange import split
from kvsim.trace.table import (
    ASKS_FOR_SUMMARY,
    COLUMNS,
    OPTIONAL_COLUMNS,
    SECOND,
    SYNTHETIC,
    TIME_PER_OUTPUT_TOKEN,
    UNKNOWN,
    Follows,
    Origin,
    Provider,
    Region,
    RequestTable,
    ServiceTier,
    SourceLog,
    Starts,
    Stop,
    number_by_first_use,
)
from kvsim.trace.validity import check_trace

if TYPE_CHECKING:
    import pandas as pd
    from numpy.typing import ArrayLike

__all__ = [
    "ASKS_FOR_SUMMARY",
    "COLUMNS",
    "OPTIONAL_COLUMNS",
    "SECOND",
    "SYNTHETIC",
    "TIME_PER_OUTPUT_TOKEN",
    "UNKNOWN",
    "Follows",
    "Origin",
    "Provider",
    "Region",
    "ServiceTier",
    "SourceLog",
    "Starts",
    "Stop",
    "Trace",
    "number_by_first_use",
]


@dataclass(frozen=True, eq=False, repr=False)
class Trace(RequestTable):
    """A workload's requests, in the order in which they are replayed. Get one from `kvsim.load`.

    It has an array for each column, with an entry for each request. `RequestTable` explains them.
    """

    def __repr__(self) -> str:
        return f"<Trace {self.label}: {len(self):,} requests, {self.sessions:,} sessions, {self.starts}>"

    def to_frame(self) -> "pd.DataFrame":
        """Return a DataFrame with a row for each request, in replay order.

        It shows the future too: `wait_seconds` is the true value of what a hint estimates.
        """
        # Importing pandas is slow, and most commands do without it.
        from kvsim.trace.frame import to_frame

        check_trace(self)
        return to_frame(self)

    def with_columns(self, **columns: "ArrayLike | None") -> "Trace":
        """Return a copy with a new `hint` or `tool` column, or with numeric columns of your own.

        Each column has a value for every row of `to_frame()`, with NaN for none. Pass None to remove a column.
        """
        from kvsim.trace.frame import with_columns

        check_trace(self)
        return with_columns(self, columns)

    def split(self, share: float = 2 / 3, seed: int = 0) -> tuple["Trace", "Trace"]:
        """Return a random `share` of the sessions to tune on, and the others to test on.

        Each part's sessions are started by this trace's rule. Recorded times are kept, which makes a lighter load.
        """
        check_trace(self)
        return split(self, share, seed)
