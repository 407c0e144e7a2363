"""Reads times, and settles their unit."""

import math
import re
from datetime import date

from kvsim.errors import TraceError
from kvsim.ingest.records.dates import Dates
from kvsim.ingest.records.row import REQUIRED, Default, Row, RowError, is_empty, or_default
from kvsim.trace.limits import MAX_SECONDS
from kvsim.trace.trace import SECOND

MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3, "minutes": 6e7, "hours": 3.6e9, "days": 8.64e10}
# From 2001 to 2096, which keeps the four units a factor of 250 apart.
_EPOCH_SECONDS = (1e9, 4e9)
_LARGEST_JUMP = 100
# A spreadsheet counts days from 1900. These are the years 2015 to 2040.
_SERIAL_DAYS = (42_005, 51_136)
_LONGEST_SERIAL_SPAN = 1000
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?\s*")


def epoch_unit(value: float) -> str | None:
    for unit in ("s", "ms", "us", "ns"):
        if _EPOCH_SECONDS[0] <= value * MICROSECONDS_IN[unit] / SECOND < _EPOCH_SECONDS[1]:
            return unit
    return None


def duration_of(row: Row, name: str, unit: str, default: Default = REQUIRED) -> int | Default:
    value = row.number(name, None, MAX_SECONDS * 1e6)
    if value is None:
        return or_default(name, default)
    if value * MICROSECONDS_IN[unit] > MAX_SECONDS * SECOND:
        raise RowError(f"{name} is past the limit of {MAX_SECONDS:,} seconds")
    return round(value * MICROSECONDS_IN[unit])


class Clock:
    """Turns one trace's times into microseconds, and notices when their unit is in doubt.

    A date or an epoch time shows its unit. Any other number has the unit that the user `forced`, or that its
    column's name gives, or else the `usual` one of its format.
    """

    def __init__(self, usual: str, forced: str | None) -> None:
        self.usual, self.forced = usual, forced
        self.dates = Dates()
        self.epoch_units: set[str] = set()
        self.offset_units: set[str] = set()
        self.assumed_unit = self.fractions = False
        self.earliest_offset, self.latest_offset = math.inf, 0.0

    def read(self, row: Row, name: str, named_unit: str | None = None) -> int:
        value = row.value(name)
        if type(value) is not int and _is_date(value):
            return self.dates.microseconds(name, value)
        if type(value) is not int or not 0 <= value < 1e19:
            value = row.number(name)
            self.fractions = self.fractions or value % 1 != 0
        # Offsets in ms reach the range of epoch seconds after twelve days. They get there gradually.
        grew = value <= _LARGEST_JUMP * self.latest_offset
        epoch = None if self.forced or grew or value < _EPOCH_SECONDS[0] else epoch_unit(value)
        unit = self.forced or named_unit or epoch or self.usual
        if epoch and epoch == unit:
            self.epoch_units.add(unit)
        else:
            self.offset_units.add(unit)
            self.assumed_unit = self.assumed_unit or not (self.forced or named_unit)
            if value < self.earliest_offset:
                self.earliest_offset = value
            if value > self.latest_offset:
                self.latest_offset = value
        scale = MICROSECONDS_IN[unit]
        if value * scale > MAX_SECONDS * SECOND:
            raise RowError(f"{name} is too large to be in {unit}; set --time-unit")
        if unit == "days":
            # A spreadsheet keeps milliseconds.
            return round(value * scale / 1000) * 1000
        return round(value * scale) if unit != "ns" or type(value) is float else (value + 500) // 1000

    def read_all(self, values: list[int]) -> list[int] | None:
        """As `read` on each. None unless all are plainly in the one unit that was read so far."""
        extremes, units = (min(values), max(values)), self.offset_units | self.epoch_units
        fits = extremes[1] < _EPOCH_SECONDS[0] if self.offset_units else set(map(epoch_unit, extremes)) == units
        if not fits or len(units) != 1 or not units <= {"s", "ms", "us"}:
            return None
        for extreme in extremes:
            self.read(Row({"time": extreme}), "time")
        scale = int(MICROSECONDS_IN[units.pop()])
        return [value * scale for value in values]

    @property
    def has_read(self) -> bool:
        return bool(self.offset_units or self.epoch_units or self.dates.spellings)

    def unit(self, trace_name: str) -> str:
        """What `inspect` calls the unit. It refuses times that could be read in two ways."""
        absolute = sorted([*self.dates.spellings, *(f"epoch {unit}" for unit in self.epoch_units)])
        if absolute and self.offset_units - {"days"} and not self.forced:
            raise TraceError(
                f"{trace_name}: its times mix small offsets with {absolute[0]} values. "
                "If all are in one unit, name it with --time-unit"
            )
        if self._may_be_serial and self.fractions:
            raise TraceError(
                f"{trace_name}: times such as {self.earliest_offset} look like a spreadsheet's serial dates, which "
                f"count days. If they are, give --time-unit days; if not, --time-unit {self.usual}"
            )
        if self.dates.in_doubt and (len(self.dates.days) > 1 or self.dates.lacks_time_of_day):
            raise TraceError(
                f"{trace_name}: no date settles which of day and month (or year) comes first, as in "
                f"{min(self.dates.days)}; write them as YYYY-MM-DD"
            )
        if self.dates.lacks_time_of_day and not self.dates.has_time_of_day:
            raise TraceError(
                f"{trace_name}: its dates have no time of day, so a day's requests would all arrive at once. "
                "Export them with their times, or name the column that has them with --column time=NAME"
            )
        return ", ".join([*absolute, *sorted(self.offset_units)]) or self.usual

    @property
    def _may_be_serial(self) -> bool:
        in_range = _SERIAL_DAYS[0] <= self.earliest_offset <= self.latest_offset < _SERIAL_DAYS[1]
        return self.assumed_unit and in_range and self.latest_offset - self.earliest_offset < _LONGEST_SERIAL_SPAN

    @property
    def caveats(self) -> list[str]:
        doubts = {
            "The date's day and month could be swapped. All are of one day, so no gap changes.": self.dates.in_doubt,
            "Some dates have no time of day, so their requests arrive at midnight.": self.dates.lacks_time_of_day,
            "The times could be a spreadsheet's serial dates. If so, give --time-unit days.": self._may_be_serial,
        }
        return [caveat for caveat, holds in doubts.items() if holds]


def _is_date(value: object) -> bool:
    if isinstance(value, str):
        return not _NUMBER.fullmatch(value) and not is_empty(value)
    return isinstance(value, date)
