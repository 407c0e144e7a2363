"""Converts a log's times to microseconds, and works out which unit they are in."""

import math
import re
from datetime import date

from kvsim.errors import TraceError
from kvsim.ingest.records import _batch
from kvsim.ingest.records.dates import Dates
from kvsim.ingest.records.row import REQUIRED, Default, Row, RowError, is_empty, or_default
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND, UNKNOWN

MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3, "minutes": 6e7, "hours": 3.6e9, "days": 8.64e10}
# Epoch times are recognised from 2001 to 2096. The ranges for s, ms, us and ns are then a factor of 250 apart.
_MIN_EPOCH_SECONDS = 1e9
_MAX_EPOCH_SECONDS = 4e9
# A time is still an offset if it is at most this many times the largest offset so far.
_LARGEST_JUMP = 100
# A spreadsheet stores a date as a serial number of days since 1900. These are the years 2015 to 2040.
_MIN_SERIAL_DAY = 42_005
_MAX_SERIAL_DAY = 51_136
# Times that are further apart than this many days are not suspected of being serial dates.
_LONGEST_SERIAL_SPAN = 1000
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def epoch_unit(value: float) -> str | None:
    """Return the unit in which a number is a plausible time since 1970, or None if there is no such unit."""
    for unit in ("s", "ms", "us", "ns"):
        if _MIN_EPOCH_SECONDS <= value * MICROSECONDS_IN[unit] / SECOND < _MAX_EPOCH_SECONDS:
            return unit
    return None


def duration_of(row: Row, name: str, unit: str, default: Default = REQUIRED) -> int | Default:
    """Return a field that holds a duration in `unit`, converted to microseconds."""
    value = row.number(name, None, MAX_SECONDS * 1e6)
    if value is None:
        return or_default(name, default)
    if value * MICROSECONDS_IN[unit] > MAX_SECONDS * SECOND:
        raise RowError(f"{name} is past the limit of {MAX_SECONDS:,} seconds")
    return round(value * MICROSECONDS_IN[unit])


def durations_of(rows: list[Row], name: str, unit: str) -> list[int]:
    """Return what `duration_of` returns for each row, with UNKNOWN for an empty cell."""
    values = _batch.numbers(rows, name)
    if values and max(values) * MICROSECONDS_IN[unit] <= MAX_SECONDS * SECOND:
        return _in_microseconds(values, unit)
    return [duration_of(row, name, unit, UNKNOWN) for row in rows]


def _in_microseconds(values: list[float], unit: str) -> list[int]:
    scale = MICROSECONDS_IN[unit]
    return [round(value * scale) for value in values]


class Clock:
    """Converts the times of one trace to microseconds, and notices when their unit is in doubt.

    A time is a date, an epoch time, or an *offset* from some start that the log does not give. Dates and epoch times
    show their unit. An offset is in `forced_unit` (--time-unit) if the user gave one, else in the unit that its
    column's name gives, else in the format's `usual_unit`.
    """

    def __init__(self, usual_unit: str, forced_unit: str | None) -> None:
        self.usual_unit = usual_unit
        self.forced_unit = forced_unit
        self.dates = Dates()
        # The units of the times read so far.
        self.epoch_units: set[str] = set()
        self.offset_units: set[str] = set()
        # Whether any offset was taken to be in `usual_unit` because nothing named its unit.
        self.assumed_unit = False
        self.has_fractions = False
        # The range of the offsets, as the log writes them.
        self.earliest_offset = math.inf
        self.latest_offset = 0.0

    def read(self, row: Row, name: str, named_unit: str | None = None) -> int:
        """Return the time in a field, in microseconds. `named_unit` is the unit that the field's name gives."""
        value = row.value(name)
        if type(value) is not int and _is_date(value):
            return self.dates.microseconds(name, value)
        if type(value) is not int or not 0 <= value < 1e19:
            value = row.number(name)
            self.has_fractions = self.has_fractions or value % 1 != 0

        unit, is_epoch = self._unit_of(value, named_unit)
        if is_epoch:
            self.epoch_units.add(unit)
        else:
            self.offset_units.add(unit)
            self.assumed_unit = self.assumed_unit or not (self.forced_unit or named_unit)
            if value < self.earliest_offset:
                self.earliest_offset = value
            if value > self.latest_offset:
                self.latest_offset = value

        microseconds = value * MICROSECONDS_IN[unit]
        if microseconds > MAX_SECONDS * SECOND:
            raise RowError(f"{name} is too large to be in {unit}; set --time-unit")
        if unit == "days":
            # A spreadsheet's dates are precise only to the millisecond.
            return round(microseconds / 1000) * 1000
        if unit == "ns" and type(value) is not float:
            # Epoch nanoseconds have more digits than a float holds.
            return (value + 500) // 1000
        return round(microseconds)

    def _unit_of(self, value: float, named_unit: str | None) -> tuple[str, bool]:
        """Return the unit of a numeric time, and whether it is an epoch time."""
        if self.forced_unit:
            return self.forced_unit, False
        # Offsets in ms reach the range of epoch seconds after twelve days, but they get there gradually.
        is_offset = value < _MIN_EPOCH_SECONDS or value <= _LARGEST_JUMP * self.latest_offset
        unit_as_epoch = None if is_offset else epoch_unit(value)
        unit = named_unit or unit_as_epoch or self.usual_unit
        return unit, unit == unit_as_epoch

    def read_all(self, rows: list[Row], name: str, named_unit: str | None = None) -> list[int]:
        """Return what `read` returns for each row.

        Numbers that share a unit are converted together: the earliest and the latest tell the clock all that it
        needs to know about the others.
        """
        if len(rows) > 2 and (values := _batch.numbers(rows, name)):
            earliest = min(values)
            latest = max(values)
            unit, is_epoch = self._unit_of(earliest, named_unit)
            share_unit = epoch_unit(latest) == unit if is_epoch else self.forced_unit or latest < _MIN_EPOCH_SECONDS
            if share_unit and unit in ("s", "ms", "us"):
                self.read(Row({name: earliest}), name, named_unit)
                self.read(Row({name: latest}), name, named_unit)
                self.has_fractions = self.has_fractions or any(value % 1 for value in values)
                return _in_microseconds(values, unit)
        # No number has a colon, and nor has any spelling of an empty cell.
        elif len(rows) > 2 and (texts := _batch.texts(rows, name)) and all(":" in text for text in texts):
            return [self.dates.microseconds(name, text) for text in texts]
        return [self.read(row, name, named_unit) for row in rows]

    @property
    def has_read(self) -> bool:
        """Return whether any time has been read yet."""
        return bool(self.offset_units or self.epoch_units or self.dates.spellings)

    def unit(self, trace_name: str) -> str:
        """Return the unit as `kvsim inspect` shows it. Raise TraceError if the times could be read in two ways."""
        absolute = sorted([*self.dates.spellings, *(f"epoch {unit}" for unit in self.epoch_units)])
        if absolute and self.offset_units - {"days"} and not self.forced_unit:
            raise TraceError(
                f"{trace_name}: its times mix small offsets with {absolute[0]} values. "
                "If all are in one unit, name it with --time-unit"
            )
        if self._may_be_serial and self.has_fractions:
            raise TraceError(
                f"{trace_name}: times such as {self.earliest_offset} look like a spreadsheet's serial dates, which "
                f"count days. If they are, give --time-unit days; if not, --time-unit {self.usual_unit}"
            )
        if self.dates.in_doubt and (len(self.dates.days_seen) > 1 or self.dates.lacks_time_of_day):
            raise TraceError(
                f"{trace_name}: no date settles which of day and month (or year) comes first, as in "
                f"{min(self.dates.days_seen)}; write them as YYYY-MM-DD"
            )
        if self.dates.lacks_time_of_day and not self.dates.has_time_of_day:
            raise TraceError(
                f"{trace_name}: its dates have no time of day, so a day's requests would all arrive at once. "
                "Export them with their times, or name the column that has them with --column time=NAME"
            )
        return ", ".join([*absolute, *sorted(self.offset_units)]) or self.usual_unit

    @property
    def _may_be_serial(self) -> bool:
        """Return whether the offsets could be a spreadsheet's serial dates."""
        in_range = _MIN_SERIAL_DAY <= self.earliest_offset <= self.latest_offset < _MAX_SERIAL_DAY
        return self.assumed_unit and in_range and self.latest_offset - self.earliest_offset < _LONGEST_SERIAL_SPAN

    @property
    def caveats(self) -> list[str]:
        """Return the doubts about the times that are too small to refuse the trace for."""
        doubts = {
            "The date's day and month could be swapped. All are of one day, so no gap changes.": self.dates.in_doubt,
            "Some dates have no time of day, so their requests arrive at midnight.": self.dates.lacks_time_of_day,
            "The times could be a spreadsheet's serial dates. If so, give --time-unit days.": self._may_be_serial,
        }
        return [caveat for caveat, holds in doubts.items() if holds]


def _is_date(value: object) -> bool:
    """Return whether a value is a date object, or is text that is neither a number nor empty."""
    if isinstance(value, str):
        return not _NUMBER.fullmatch(value) and not is_empty(value)
    return isinstance(value, date)
