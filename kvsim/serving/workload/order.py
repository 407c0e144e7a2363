"""Works out which requests of a session wait for which, in a closed loop."""

from dataclasses import dataclass

import numpy as np

from kvsim.trace._chains import grouped
from kvsim.trace.trace import Trace


@dataclass(frozen=True, kw_only=True)
class SessionOrder:
    """What each request waits for: its agent's previous request, and all of its session that had ended on record.

    A request's *place* is its index within its session, in the order of the trace. Except for `offsets` and
    `place_of`, the arrays are indexed by `offsets[session] + place`.
    """

    offsets: np.ndarray
    """By session: where its part of the other arrays starts. One more entry marks the end."""
    place_of: np.ndarray
    """By row of the trace: the request's place."""
    row_at: np.ndarray
    """The request's row in the trace."""
    previous: np.ndarray
    """The place of its agent's previous request, or -1."""
    follower: np.ndarray
    """The place of its agent's next request, or -1."""
    by_end: np.ndarray
    """The places of a session's requests, in the order of their recorded ends."""
    ended_before: np.ndarray
    """How many of the session's requests had ended when this one arrived. They are the first of `by_end`."""
    wait: np.ndarray
    """The microseconds from the last recorded end of those that it waits for, to its own arrival."""

    @classmethod
    def of(cls, trace: Trace) -> "SessionOrder":
        """Return the order of a trace's requests."""
        # Until the result is put together, arrays are indexed by row.
        count = len(trace)
        row_at, offsets = grouped(trace.session, trace.sessions)
        session_offset = offsets[trace.session]
        place_of = np.empty(count, np.int32)
        place_of[row_at] = np.arange(count) - session_offset[row_at]

        previous_row = trace.turns[0]
        has_previous = (previous_row >= 0) & (trace.session[previous_row] == trace.session)
        previous = np.where(has_previous, place_of[previous_row], -1).astype(np.int32)
        follower = np.full(count, -1, np.int32)
        follower[previous_row[has_previous]] = place_of[has_previous]

        rows_by_end, num_earlier_ends = _order_ends(trace)
        ended_before = num_earlier_ends - session_offset
        last_end_in_session = np.where(ended_before > 0, trace.end[rows_by_end[num_earlier_ends - 1]], 0)
        previous_end = np.where(has_previous, trace.end[previous_row], 0)
        pause = np.maximum(trace.arrival - np.maximum(last_end_in_session, previous_end), 0)
        wait = np.where((ended_before > 0) | has_previous, pause, 0)
        return cls(
            offsets=offsets,
            place_of=place_of,
            row_at=row_at,
            previous=previous[row_at],
            follower=follower[row_at],
            by_end=place_of[rows_by_end],
            ended_before=ended_before.astype(np.int32)[row_at],
            wait=wait[row_at],
        )


def _order_ends(trace: Trace) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows sorted by session and then by end; and, by row, how many of those precede its arrival."""
    count = len(trace)
    # Arrivals are events 0 to count - 1, and ends follow. Events at one instant go by row, an arrival before its end.
    times = np.concatenate([trace.arrival, trace.end])
    events = np.lexsort((np.tile(np.arange(count), 2), times, np.tile(trace.session, 2)))
    is_end = events >= count
    num_earlier_ends = np.empty(count, np.int64)
    num_earlier_ends[events[~is_end]] = np.cumsum(is_end)[~is_end]
    return events[is_end] - count, num_earlier_ends
