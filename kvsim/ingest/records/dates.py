"""Reads dates, and settles from a whole trace whether 04/03 is in March or in April."""

import re
from datetime import UTC, date, datetime, timedelta

from kvsim.ingest.records.row import RowError

ORDERS = ("dmy", "mdy", "ymd")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d([.,]\d+)?(Z|[+-]\d\d:?\d\d)?")
_SHORT_FIELD_FIRST = re.compile(r"(?<![\d:./-])(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?![\d:])")
_RESPELLINGS = (
    # Log viewers put a mark between the date and the time, and web servers a colon.
    (re.compile(r"\s*[@|·•]\s*|\s+[-–—]\s+(?=\d\d?:)|(?<=/[A-Z]{3}/\d{4}):|\s+"), " "),
    # The parser gives "GMT+1" its POSIX meaning, which is the opposite of what a log means by it.
    (re.compile(r"\(?(?:GMT|UTC) ?([+-][\d:]+)\)?"), r"\1"),
    # Go, JavaScript and Java write a zone's name after its offset.
    (re.compile(r"([+-]\d\d:?\d\d|Z)( [A-Z]{3,5}| ?\([A-Z ]+\)|\[[\w/]+\])$"), r"\1"),
    (re.compile(r"^\[(.*)\]$|\((UTC|GMT)\)$"), r"\1\2"),
)
_YEAR_LEFT_OUT = datetime(4, 1, 1)


class OtherDateOrder(Exception):
    """Earlier dates were read in an order that this one rules out, so the trace must be read again."""

    def __init__(self, orders: tuple[str, ...]) -> None:
        self.orders = orders


class Dates:
    """`orders` are those of day, month and year that fit every date so far. The first is the one in use."""

    def __init__(self) -> None:
        self.orders: tuple[str, ...] = ORDERS
        self.days: set[str] = set()
        self.spellings: set[str] = set()
        self.lacks_time_of_day = self.has_time_of_day = False

    def microseconds(self, name: str, value: str | date) -> int:
        """Since 1970. A date without a zone is taken as UTC."""
        moment = value if isinstance(value, datetime) else self._parse(name, str(value).strip())
        self.has_time_of_day = self.has_time_of_day or moment.time() != _YEAR_LEFT_OUT.time()
        self.spellings.add("date" if moment.tzinfo else "date without a zone, taken as UTC")
        return ((moment if moment.tzinfo else moment.replace(tzinfo=UTC)) - _EPOCH) // _MICROSECOND

    def _parse(self, name: str, text: str) -> datetime:
        try:
            # Programs write millions of these, and the general parser takes a hundred times as long.
            if _ISO.fullmatch(text):
                return datetime.fromisoformat(text)
            from dateutil.parser import parse

            for pattern, plain in _RESPELLINGS:
                text = pattern.sub(plain, text.upper())
            fields = _SHORT_FIELD_FIRST.search(text)
            order = self._order(name, fields) if fields else ""
            moment = parse(
                text, default=_YEAR_LEFT_OUT, dayfirst=order == "dmy", yearfirst=order == "ymd", tzinfos=_zone
            )
        except (ValueError, OverflowError):
            raise RowError(f"{name} must be a number or a valid date") from None
        if moment.year == _YEAR_LEFT_OUT.year:
            raise RowError(f"{name} is not a whole date; write it as YYYY-MM-DD HH:MM:SS")
        self.lacks_time_of_day |= ":" not in text and moment.time() == _YEAR_LEFT_OUT.time()
        return moment

    def _order(self, name: str, fields: re.Match[str]) -> str:
        first, mark, second, third = fields.groups()
        numbers = int(first), int(second), int(third)
        fitting = tuple(
            order for order in self.orders if numbers[order.index("m")] <= 12 and numbers[order.index("d")] <= 31
        )
        # No country writes 03.14.2026, so with dots the day comes first wherever it can.
        fitting = ("dmy",) if mark == "." and "dmy" in fitting else fitting
        if not fitting:
            raise RowError(f"{name} is no valid date, or has its day and month in another order than earlier dates")
        if self.days and fitting[0] != self.orders[0]:
            raise OtherDateOrder(fitting)
        self.orders = fitting
        self.days.add(fields[0])
        return fitting[0]

    @property
    def in_doubt(self) -> bool:
        return bool(self.days) and len(self.orders) > 1


def _zone(name: str | None, offset: int | None) -> int | None:
    if name and offset is None:
        raise RowError("a time zone is given by a name, which several zones may share; write its offset, as in -05:00")
    return offset
