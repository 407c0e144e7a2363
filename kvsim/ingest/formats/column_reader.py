"""Defines ColumnReader, which reads what a table's columns say about each call, apart from its prompt."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest.formats.billing_terms import region_named, service_tier_named
from kvsim.ingest.formats.calls import (
    Call,
    CallColumns,
    LeftOut,
    call_at,
    generates_no_text,
    is_error,
    is_failure,
    provider_of,
    stop_named,
)
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.records import _batch
from kvsim.ingest.records.clock import durations_of
from kvsim.ingest.records.columns import TableLayout
from kvsim.ingest.records.row import Row, RowError, decoded, is_empty
from kvsim.settings import ReadOptions
from kvsim.trace.limits import MAX_TOKENS
from kvsim.trace.trace import SECOND, UNKNOWN, Provider, Trace

# If most durations would be longer than this when read as seconds, they are more likely in milliseconds.
_PLAUSIBLE_DURATION = 300 * SECOND
_PLAUSIBLE_TTFT = 30 * SECOND


def _first_tool_name(row: Row, name: str) -> str | None:
    """Return the tool's name in a cell that holds one name or a list of names, or None."""
    tools = decoded(row.value(name))
    tool = next(iter(tools), None) if isinstance(tools, list) else tools
    return None if is_empty(tool) or isinstance(tool, list | dict) else Row({"tool": tool}).label("tool")


# For each role whose cells are a few names that repeat, the function that reads one into the field of that name.
_LABEL_READERS: dict[str, Callable[[Row, str], object]] = {
    "agent": lambda row, name: None if row.is_nested(name) else row.label(name, None),
    "model": Row.label,
    "stop": lambda row, name: stop_named(row.keyword(name)),
    "tool": _first_tool_name,
}
# For each role whose cells are counts, the Call's field and its value for an empty cell.
_COUNT_FIELDS = {
    "output_tokens": ("output_tokens", 0),
    "cached_tokens": ("reported_hit_tokens", UNKNOWN),
    "cache_write_tokens": ("written_tokens", UNKNOWN),
}
# For each role that can show a row to be no request: the reason, and the test of a cell. The first that holds counts.
_REASONS_TO_LEAVE_OUT: dict[str, tuple[LeftOut, Callable[[Row, str], bool]]] = {
    "status": (LeftOut.FAILED, lambda row, name: is_failure(row.keyword(name))),
    "error": (LeftOut.FAILED, lambda row, name: is_error(row.value(name))),
    "call_type": (LeftOut.NO_GENERATION, lambda row, name: generates_no_text(row.keyword(name))),
    "model": (LeftOut.NO_GENERATION, lambda row, name: generates_no_text(row.keyword(name))),
}


class ColumnReader(PromptReader):
    """The base of readers whose rows may have any column of a table, under its usual name or the user's.

    Its methods take any number of rows that have the same layout, and read them column by column.
    """

    takes_columns = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.user_columns = tuple(options.columns.items())
        # Whether a duration or a TTFT was taken to be in seconds because nothing named its unit.
        self.assumed_duration_unit = False
        self.assumed_ttft_unit = False
        self.has_end_times = False

    def times_in(self, rows: list[Row], layout: TableLayout, role: str) -> list[int]:
        """Return the times in the column with this role, in microseconds."""
        name = layout.columns[role]
        if "date" in layout.columns:
            rows = [_with_date(row, layout.columns["date"], name) for row in rows]
        return self.clock.read_all(rows, name, layout.units.get(role))

    @staticmethod
    def why_left_out(rows: list[Row], layout: TableLayout) -> dict[int, LeftOut]:
        """Return why some of the rows are not requests to replay, by their index."""
        reasons: dict[int, LeftOut] = {}
        for role, (reason, applies_to) in _REASONS_TO_LEAVE_OUT.items():
            if role in layout.columns and any(applies := _batch.per_cell(rows, layout.columns[role], applies_to)):
                reasons = {index: reason for index in range(len(rows)) if applies[index]} | reasons
        return reasons

    def calls_in(self, rows: list[Row], layout: TableLayout, arrivals: list[int] | None) -> CallColumns:
        """Return everything that the rows say except their prompts. `arrivals` is None if they have no time."""
        calls: CallColumns = {"arrival": arrivals or [0] * len(rows)}
        for role, heading in layout.columns.items():
            if role in _LABEL_READERS:
                calls[role] = _batch.per_cell(rows, heading, _LABEL_READERS[role])
            elif role in _COUNT_FIELDS:
                field, default = _COUNT_FIELDS[role]
                calls[field] = _batch.counts(rows, heading, default, MAX_TOKENS)
        if "model" in calls:
            calls["provider"] = list(map(provider_of, calls["model"]))

        column = layout.columns.get
        if name := column("session"):
            calls["session"] = _batch.labels(rows, name)
        if name := column("service_tier"):
            providers = calls.get("provider", [Provider.UNKNOWN] * len(rows))
            calls["service_tier"] = list(map(service_tier_named, _batch.per_cell(rows, name, Row.keyword), providers))
        if name := column("inference_geo"):
            calls["region"] = list(map(region_named, _batch.per_cell(rows, name, Row.keyword)))
        if name := column("hint"):
            hints = durations_of(rows, name, layout.units.get("hint", "s"))
            calls["hint"] = [None if hint == UNKNOWN else hint / SECOND for hint in hints]
        if name := column("duration"):
            unit = self.options.duration_unit or layout.units.get("duration")
            calls["duration"] = durations_of(rows, name, unit or "s")
            self.assumed_duration_unit = self.assumed_duration_unit or not unit
        if column("end") and arrivals:
            self._use_end_times(calls, rows, layout)
        if name := column("ttft"):
            unit = layout.units.get("ttft") or self.options.duration_unit
            calls["ttft"] = durations_of(rows, name, unit or "s")
            self.assumed_ttft_unit = self.assumed_ttft_unit or not unit
        elif (name := column("first_token")) and arrivals:
            calls["ttft"] = [UNKNOWN] * len(rows)
            timed = [index for index, row in enumerate(rows) if not is_empty(row.value(name) or None)]
            times = self.times_in([rows[index] for index in timed], layout, "first_token")
            for index, time in zip(timed, times, strict=True):
                calls["ttft"][index] = time - arrivals[index]
        return calls

    def call_in(self, row: Row, layout: TableLayout, arrival: int | None) -> Call:
        """Return what `calls_in` does for the one row that is being read, as a Call."""
        return call_at(self.calls_in([row], layout, None if arrival is None else [arrival]), 0, self.place)

    def _use_end_times(self, calls: CallColumns, rows: list[Row], layout: TableLayout) -> None:
        """Set the calls' durations from the rows' end times, which are exact where a duration's unit may be a guess."""
        name = layout.columns["end"]
        trusts_duration = "duration" in layout.units or "duration" in self.options.columns
        durations = calls.setdefault("duration", [UNKNOWN] * len(rows))
        ended = [
            index
            for index, row in enumerate(rows)
            if not (trusts_duration and durations[index] != UNKNOWN) and not is_empty(row.value(name))
        ]
        for index, end in zip(ended, self.times_in([rows[index] for index in ended], layout, "end"), strict=True):
            durations[index] = end - calls["arrival"][index]
            self.has_end_times = True
            if durations[index] < 0:
                raise RowError(f"{name} is before the request's start")

    def complete(self) -> None:
        """Build the chains of the calls that have none yet, and refuse durations whose unit is in doubt."""
        if self.calls or self.key_of_request:
            super().complete()
        num_long = np.count_nonzero(self.builder.column("duration") > _PLAUSIBLE_DURATION)
        if self.assumed_duration_unit and not self.has_end_times and num_long > len(self.builder) / 2:
            raise TraceError(
                f"{self.trace_name}: its durations have no unit, and as seconds most would exceed 5 minutes. "
                "Give --duration-unit ms, or --duration-unit s"
            )

    def finish(self) -> Trace:
        """Return the trace, with its TTFTs in the unit that its latencies allow, or without them if none does."""
        trace = super().finish()
        if self.assumed_ttft_unit and _ttfts_are_too_long(trace, _PLAUSIBLE_TTFT):
            trace = replace(trace, ttft=np.where(trace.ttft == UNKNOWN, UNKNOWN, trace.ttft // 1000))
            trace.origin.caveats.append("The TTFTs have no unit, and are taken as ms: as seconds they are too long.")
        if _ttfts_are_too_long(trace, np.inf):
            trace = replace(trace, ttft=np.full(len(trace), UNKNOWN))
            trace.origin.caveats.append(
                "The TTFTs are left out, because most are longer than a whole request. Check their unit."
            )
        return trace


def _ttfts_are_too_long(trace: Trace, limit: float) -> bool:
    """Return whether most TTFTs exceed their request's latency, or `limit` microseconds where the log has none."""
    has_ttft = trace.ttft != UNKNOWN
    # The factor allows for a latency that was rounded, or measured at another place.
    longest = np.where(trace.duration > 0, 2 * trace.duration, limit)
    return bool(has_ttft.any() and (trace.ttft > longest)[has_ttft].mean() > 0.5)


def _with_date(row: Row, date_name: str, time_name: str) -> Row:
    """Return a row whose time has its date too, for a table that has the two in separate columns."""
    time = str(row.value(time_name)).strip()
    is_time_of_day = ":" in time[:3]
    if not is_time_of_day:
        return row
    # A date may have been saved as that day's midnight.
    day = str(row.value(date_name, "")).split("T00:00")[0].removesuffix("00:00:00")
    return Row({time_name: f"{day} {time}"})
