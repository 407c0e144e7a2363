"""Parses dates, and works out from a whole trace whether 04/03 is in March or in April."""

import re
from datetime import UTC, date, datetime, time, timedelta

from kvsim.ingest.records.row import RowError

# The possible orders of day, month and year, the preferred one first.
ORDERS = ("dmy", "mdy", "ymd")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_WITHOUT_ZONE = _EPOCH.replace(tzinfo=None)
_MICROSECOND = timedelta(microseconds=1)
_ISO = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d([.,]\d+)?(Z|[+-]\d\d:?\d\d)?")
# A date that does not start with a four-digit year, as in 04/03/26. The second group is its separator.
_AMBIGUOUS_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([-/.])(\d\d?)\2(\d{4}|\d\d)(?![\d:])")
# Patterns and their replacements, for dates that dateutil would refuse or misread.
_RESPELLINGS = (
    # Log viewers put a mark between the date and the time, and web servers a colon.
    (re.compile(r"\s*[@|·•]\s*|\s+[-–—]\s+(?=\d\d?:)|(?<=/[A-Z]{3}/\d{4}):|\s+"), " "),
    # The parser gives "GMT+1" its POSIX meaning, which is the opposite of what a log means by it.
    (re.compile(r"\(?(?:GMT|UTC) ?([+-][\d:]+)\)?"), r"\1"),
    # Go, JavaScript and Java write a zone's name after its offset.
    (re.compile(r"([+-]\d\d:?\d\d|Z)( [A-Z]{3,5}| ?\([A-Z ]+\)|\[[\w/]+\])$"), r"\1"),
    (re.compile(r"^\[(.*)\]$|\((UTC|GMT)\)$"), r"\1\2"),
)
# dateutil fills in from this date whatever the text leaves out. No log has its year, so a missing year shows.
_DEFAULT_DATE = datetime(4, 1, 1)
_MIDNIGHT = time()


class OtherDateOrder(Exception):
    """A date rules out the order in which earlier ones were read. Read the trace again with `orders`."""

    def __init__(self, orders: tuple[str, ...]) -> None:
        self.orders = orders


class Dates:
    """Parses the dates of one trace, and keeps what they show about how the trace writes dates."""

    def __init__(self) -> None:
        # The orders that fit every date so far. The first is the one in use.
        self.orders: tuple[str, ...] = ORDERS
        # The ambiguous dates so far, as they were written and without their times.
        self.days_seen: set[str] = set()
        # Descriptions of the kinds of date seen, for `kvsim inspect`.
        self.spellings: set[str] = set()
        # Whether some date has no time of day, and whether some date has one. Both may be true.
        self.lacks_time_of_day = False
        self.has_time_of_day = False

    def microseconds(self, name: str, value: str | date) -> int:
        """Return the date in the field `name` as microseconds since 1970. A date without a zone is taken as UTC."""
        moment = value if isinstance(value, datetime) else self._parse(name, str(value).strip())
        self.has_time_of_day = self.has_time_of_day or moment.time() != _MIDNIGHT
        if moment.tzinfo:
            self.spellings.add("date")
            return (moment - _EPOCH) // _MICROSECOND
        self.spellings.add("date without a zone, taken as UTC")
        return (moment - _EPOCH_WITHOUT_ZONE) // _MICROSECOND

    def _parse(self, name: str, text: str) -> datetime:
        """Return the moment that the text spells, or raise RowError."""
        try:
            # Programs write millions of these, and the general parser takes a hundred times as long.
            if _ISO.fullmatch(text):
                return datetime.fromisoformat(text)
            from dateutil.parser import parse

            for pattern, replacement in _RESPELLINGS:
                text = pattern.sub(replacement, text.upper())
            ambiguous = _AMBIGUOUS_DATE.search(text)
            order = self._order(name, ambiguous) if ambiguous else ""
            moment = parse(
                text, default=_DEFAULT_DATE, dayfirst=order == "dmy", yearfirst=order == "ymd", tzinfos=_zone_offset
            )
        except (ValueError, OverflowError):
            raise RowError(f"{name} must be a number or a valid date") from None
        if moment.year == _DEFAULT_DATE.year:
            raise RowError(f"{name} is not a whole date; write it as YYYY-MM-DD HH:MM:SS")
        self.lacks_time_of_day |= ":" not in text and moment.time() == _MIDNIGHT
        return moment

    def _order(self, name: str, ambiguous: re.Match[str]) -> str:
        """Drop the orders that this date rules out, and return the order to read it in."""
        first, separator, second, third = ambiguous.groups()
        numbers = int(first), int(second), int(third)
        fitting = tuple(
            order for order in self.orders if numbers[order.index("m")] <= 12 and numbers[order.index("d")] <= 31
        )
        # No country writes 03.14.2026, so with dots the day comes first wherever it can.
        if separator == "." and "dmy" in fitting:
            fitting = ("dmy",)
        if not fitting:
            raise RowError(f"{name} is no valid date, or has its day and month in another order than earlier dates")
        if self.days_seen and fitting[0] != self.orders[0]:
            raise OtherDateOrder(fitting)
        self.orders = fitting
        self.days_seen.add(ambiguous[0])
        return fitting[0]

    @property
    def in_doubt(self) -> bool:
        """Return whether the dates so far fit more than one order of day, month and year."""
        return bool(self.days_seen) and len(self.orders) > 1


def _zone_offset(name: str | None, offset: int | None) -> int | None:
    """Return a time zone's offset for dateutil. Refuse a bare name such as CST, which several zones share."""
    if name and offset is None:
        raise RowError("a time zone is given by a name, which several zones may share; write its offset, as in -05:00")
    return offset
