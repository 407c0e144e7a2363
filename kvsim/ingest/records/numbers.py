"""Rewrites the numbers of a CSV file, in whatever locale a spreadsheet saved them, the way Python reads numbers."""

import re
from collections.abc import Iterable

from kvsim.ingest.records.row import RowError

# A number with thousands separators. The groups are that separator and the decimal mark, if there is one.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \u00a0\udca0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
# 1,234 and 1.234 are each about a thousand in one locale, and about one in another.
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# An epoch time that a spreadsheet has rounded, as in 1.76723E+12.
_ROUNDED_TIME = re.compile(r"\d[.,]\d{1,8}E\+(09|1\d)")


class NumberStyle:
    """Whether a file writes 1,234.5 or 1.234,5, judged from the sample values that can be read only one way."""

    def __init__(self, delimiter: str, samples: Iterable[str]) -> None:
        # Spreadsheets separate cells with semicolons in the locales whose decimal mark is a comma.
        self.usual_mark = "," if delimiter == ";" else "."
        marks = {_decimal_mark(value.strip()) for value in samples} - {None}
        self.proven_mark = marks.pop() if len(marks) == 1 else None
        self.decimal_mark = self.proven_mark or self.usual_mark

    def normalise(self, name: str, value: str, *, is_count: bool) -> str:
        """Return a cell of the column `name` with no thousands separators, and with a dot as its decimal mark.

        A count is a whole number, which settles most ambiguous values. Raise RowError for one that stays ambiguous.
        """
        if value.isdigit():
            return value
        value = value.replace("−", "-")
        if not is_count and _ROUNDED_TIME.fullmatch(value):
            raise RowError(f"{name} was rounded to {value} by a spreadsheet; export it again with all its digits")
        if _AMBIGUOUS.fullmatch(value):
            mark = value[-4]
            if not self.proven_mark and not is_count and mark != self.usual_mark:
                raise RowError(f"{name} is {value}, where '{mark}' could mark decimals or thousands; write 1234.5")
            may_have_decimals = not is_count or value.endswith("000")
            is_decimal_mark = may_have_decimals and mark == self.decimal_mark
            return value.replace(mark, "." if is_decimal_mark else "")
        if grouped := _GROUPED.fullmatch(value):
            value = value.replace(grouped[1], "")
        return value.replace(",", ".") if re.fullmatch(r"-?\d*,\d+", value) else value


def _decimal_mark(value: str) -> str | None:
    """Return the decimal mark that a value proves its file to use, or None if it proves nothing."""
    if _AMBIGUOUS.fullmatch(value):
        return None
    if grouped := _GROUPED.fullmatch(value):
        separator, mark = grouped.groups()
        return mark or {",": ".", ".": ","}.get(separator)
    decimal = re.fullmatch(r"\d*([.,])\d+", value)
    return decimal[1] if decimal else None
