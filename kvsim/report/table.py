"""A table of formatted text, which can be printed in a terminal or written as Markdown."""

import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeVar

from kvsim.text import Numeral, one_line

Row = TypeVar("Row")
# Maps each column's heading to a function that formats a row's cell in that column.
Columns = Mapping[str, Callable[[Row], str]]

_COLUMN_GAP = "  "
# In a narrow terminal, a word longer than this may be broken across lines.
_LONGEST_UNBROKEN_WORD = 20


@dataclass(frozen=True)
class TextTable:
    """Headings, and rows of cells that are already formatted.

    If `grouped`, consecutive rows with the same first cell are printed as a group: that cell is shown once, and an
    empty line separates the groups.
    """

    headings: list[str]
    rows: list[list[str]]
    grouped: bool = False

    @classmethod
    def of(cls, rows: Iterable[Row], columns: Columns[Row], grouped: bool = False) -> "TextTable":
        """Return the table made by formatting each row with each column's function."""
        cells = [[_escape(format_cell(row)) for format_cell in columns.values()] for row in rows]
        return cls(list(columns), cells, grouped)

    @property
    def numeric(self) -> list[bool]:
        """Return, for each column, whether it holds only numbers and so is aligned to the right."""
        return [
            all(isinstance(row[column], Numeral) for row in self.rows if row[column])
            for column in range(len(self.headings))
        ]

    def markdown(self) -> str:
        """Return the table in GitHub's Markdown."""
        alignments = ["--:" if numeric else "---" for numeric in self.numeric]
        return "\n".join(f"| {' | '.join(row)} |" for row in (self.headings, alignments, *self.rows))

    def print(self) -> None:
        """Print the table in aligned columns.

        Text wraps within its column if the terminal is too narrow. In a pipe or a file nothing wraps, so that each
        row stays on one line for the program that reads it.
        """
        widths = [max(map(len, column)) for column in zip(self.headings, *self.rows, strict=True)]
        if sys.stdout.isatty():
            widths = self._narrow(widths, shutil.get_terminal_size().columns)
        numeric = self.numeric
        is_unicode = (sys.stdout.encoding or "utf").lower().startswith("utf")
        rule = "─" if is_unicode else "-"

        lines = [*_lay_out(self.headings, widths, numeric), rule * _total_width(widths)]
        for row in self._rows_in_groups():
            lines.extend(_lay_out(row, widths, numeric))
        print("\n".join(lines))

    def _narrow(self, widths: list[int], terminal_width: int) -> list[int]:
        """Return column widths that fit the terminal if they can, taking space from the widest columns first."""
        minimums = [max(map(_minimum_width, column)) for column in zip(self.headings, *self.rows, strict=True)]
        widths = list(widths)
        while _total_width(widths) > terminal_width:
            shrinkable = [column for column, width in enumerate(widths) if width > minimums[column]]
            if not shrinkable:
                break
            widest = max(shrinkable, key=lambda column: widths[column])
            widths[widest] -= 1
        return widths

    def _rows_in_groups(self) -> Iterator[list[str]]:
        """Yield the rows to print, including the empty ones that separate groups."""
        if not self.grouped:
            yield from self.rows
            return
        previous_group = None
        for group, *cells in self.rows:
            if group == previous_group:
                yield ["", *cells]
                continue
            if previous_group is not None:
                yield [""] * len(self.headings)
            yield [group, *cells]
            previous_group = group


def _escape(cell: str) -> str:
    """Return the cell with its control characters escaped. A number stays marked as one."""
    return Numeral(one_line(cell)) if isinstance(cell, Numeral) else one_line(cell)


def _total_width(widths: list[int]) -> int:
    return sum(widths) + len(_COLUMN_GAP) * (len(widths) - 1)


def _minimum_width(cell: str) -> int:
    """Return the narrowest column that can hold the cell. A number is never split across lines."""
    if isinstance(cell, Numeral):
        return len(cell)
    longest_word = max(map(len, cell.split()), default=0)
    return min(longest_word, _LONGEST_UNBROKEN_WORD)


def _lay_out(cells: list[str], widths: list[int], numeric: list[bool]) -> Iterator[str]:
    """Yield the lines of one row. There are several only if a cell is wider than its column."""
    wrapped_cells = [
        [cell] if len(cell) <= width else textwrap.wrap(cell, max(width, 1))
        for cell, width in zip(cells, widths, strict=True)
    ]
    for pieces in zip_longest(*wrapped_cells, fillvalue=""):
        padded = [
            piece.rjust(width) if is_numeric else piece.ljust(width)
            for piece, width, is_numeric in zip(pieces, widths, numeric, strict=True)
        ]
        yield _COLUMN_GAP.join(padded).rstrip()
