"""Cuts a trace down to the period that `--since` and `--until` name."""

import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np

from kvsim import text
from kvsim.errors import KvsimError
from kvsim.trace.measured import hit_gap_warnings, is_hit_gap_warning
from kvsim.trace.table import SECOND, AnyTrace, RequestTable, number_by_first_use

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_TIME_FROM_START = re.compile(r"(\d{1,9}(?:\.\d+)?) ?(s|m|min|h|d)?")
_SECONDS_IN = {None: 1, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400}


def in_period(trace: AnyTrace, since: str | None, until: str | None) -> AnyTrace:
    """Return a trace of the requests that arrived from `since` on, and before `until`. Its clock starts again at 0."""
    if since is None and until is None:
        return trace
    if trace.origin.own_clock and trace.starts.rule == "recorded":
        raise KvsimError(
            f"{trace.origin.name}: its sessions share no clock, so --since and --until cannot pick a period. "
            "--sessions takes a part of it"
        )
    first = 0 if since is None else int(np.searchsorted(trace.arrival, _moment(trace, "--since", since)))
    last = len(trace) if until is None else int(np.searchsorted(trace.arrival, _moment(trace, "--until", until)))
    if first >= last:
        raise KvsimError(f"{trace.origin.name}: no request arrived in that period. {_describe_span(trace)}")
    part = _rows_from_zero(trace, slice(first, last))

    # What was said of the whole log's hits need not hold for this part of it.
    caveats = [caveat for caveat in trace.origin.caveats if not is_hit_gap_warning(caveat)]
    caveats += hit_gap_warnings(part)
    previous, _ = trace.turns
    num_under_way = int(np.count_nonzero((previous[first:last] >= 0) & (previous[first:last] < first)))
    if num_under_way:
        caveats.append(
            f"The period begins in the middle of {text.count(num_under_way, 'conversation')}. A simulation starts "
            "with an empty cache, so it computes each one's next prompt anew."
        )
    return replace(part, origin=replace(part.origin, caveats=caveats))


def _rows_from_zero(trace: AnyTrace, rows: slice) -> AnyTrace:
    """Return these rows as a trace of their own, with its times, sessions and tools counted afresh."""
    start = int(trace.arrival[rows][0])
    arrival = trace.arrival[rows] - start
    session = number_by_first_use(trace.session[rows])
    first_rows = np.unique(session, return_index=True)[1]
    old_sessions = trace.session[rows][first_rows]
    epoch = trace.origin.epoch
    return trace.take(
        rows,
        chains=trace.chains.take(rows).balanced(),
        arrival=arrival,
        session=session,
        agent=number_by_first_use(trace.agent[rows]),
        session_names=[trace.session_name(number) for number in old_sessions],
        session_start=arrival[first_rows],
        origin=replace(trace.origin, epoch=None if epoch is None else epoch + start),
    ).in_replay_order()


def _moment(trace: RequestTable, flag: str, value: str) -> int:
    """Return a date, or a time from the trace's start, in microseconds on the trace's clock."""
    value = value.strip()
    # Eight digits are a date, as in 20261102.
    if (time_from_start := _TIME_FROM_START.fullmatch(value)) and not re.fullmatch(r"20\d{6}", value):
        amount, unit = time_from_start.groups()
        return round(float(amount) * _SECONDS_IN[unit] * SECOND)
    try:
        moment = datetime.fromisoformat(value)
    except ValueError:
        raise KvsimError(
            f"{flag} takes a date like 2026-11-02 or 2026-11-02T09:30, or a time from the trace's start like 90s, "
            f"15m, 2h or 4d, not {value!r}"
        ) from None
    if trace.origin.epoch is None or trace.starts.rule != "recorded":
        raise KvsimError(
            f"{trace.origin.name} has no calendar dates, so give {flag} as a time from its start, like 15m or 2h"
        )
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // _MICROSECOND - trace.origin.epoch


def _describe_span(trace: RequestTable) -> str:
    """Return a sentence that says when the trace's requests arrived."""
    if trace.origin.epoch is None:
        return f"Its requests span {text.duration(trace.span_seconds)}"
    first, last = (_EPOCH + (trace.origin.epoch + int(arrival)) * _MICROSECOND for arrival in trace.arrival[[0, -1]])
    return f"Its requests are from {first:%Y-%m-%d %H:%M:%S} to {last:%Y-%m-%d %H:%M:%S}, UTC"
