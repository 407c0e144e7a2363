"""Which requests of a session wait for which, in a closed loop."""

from dataclasses import dataclass

import numpy as np

from kvsim.trace._chains import grouped
from kvsim.trace.trace import Trace


@dataclass(frozen=True)
class SessionOrder:
    """Who waits for whom. A request's *place* is its number within its session, in replay order.

    `place_of` goes by row of the trace, and the others by session and then place, from `offsets[session]` on.
    A request waits for its agent's `previous` one, and for the first `ended_before` of its session's requests
    in the order of their recorded ends, which is `by_end`. Then it waits `wait` microseconds more.
    """

    offsets: np.ndarray
    row_at: np.ndarray
    place_of: np.ndarray
    previous: np.ndarray
    follower: np.ndarray
    by_end: np.ndarray
    ended_before: np.ndarray
    wait: np.ndarray

    @classmethod
    def of(cls, trace: Trace) -> "SessionOrder":
        count, rows = len(trace), np.arange(len(trace))
        row_at, offsets = grouped(trace.session, trace.sessions)
        first = offsets[trace.session]
        place_of = np.empty(count, np.int32)
        place_of[row_at] = rows - first[row_at]
        previous = trace.turns[0]
        previous = np.where(trace.session[previous] == trace.session, previous, -1)
        follower = np.full(count, -1, np.int32)
        follower[previous[previous >= 0]] = place_of[previous >= 0]

        # Each session's arrivals and ends in one order. At one instant a request's end follows its own arrival.
        events = np.lexsort((np.tile(rows, 2), np.concatenate([trace.arrival, trace.end]), np.tile(trace.session, 2)))
        is_end = events >= count
        ends = events[is_end] - count
        ended = np.empty(count, np.int64)
        ended[events[~is_end]] = np.cumsum(is_end)[~is_end]
        latest = np.maximum(
            np.where(ended > first, trace.end[ends[ended - 1]], 0), np.where(previous >= 0, trace.end[previous], 0)
        )
        wait = np.where((ended > first) | (previous >= 0), np.maximum(trace.arrival - latest, 0), 0)
        return cls(
            offsets,
            row_at,
            place_of,
            np.where(previous >= 0, place_of[previous], -1).astype(np.int32)[row_at],
            follower[row_at],
            place_of[ends],
            (ended - first).astype(np.int32)[row_at],
            wait[row_at],
        )
