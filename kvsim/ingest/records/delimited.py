"""Turns CSV and other delimited text into rows, including files that were saved from a spreadsheet."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from kvsim.errors import TraceError
from kvsim.ingest.records.columns import (
    COUNT_ROLES,
    ROWS_TO_SAMPLE,
    TIME_ROLES,
    TableLayout,
    UserColumns,
    layout_of,
    numeric_names,
)
from kvsim.ingest.records.json_text import CutOff, Record, Unreadable, numbered_lines
from kvsim.ingest.records.numbers import NumberStyle
from kvsim.ingest.records.row import Row, RowError, plain_key
from kvsim.ingest.sources import Source
from kvsim.trace import limits
from kvsim.trace.builder import legible

_DELIMITERS = ",;\t|"
# The header may stand under a title, so it is looked for in this many lines.
_LINES_TO_SEARCH = 30
_COLUMN_NAME = re.compile(r"\s*(\D.{0,59})?")
# The first cell of a row of totals.
_TOTALS = ("total", "totals", "sum", "grand total")
# How much of a file is read ahead to see how it writes numbers.
_MAX_SAMPLE_ROWS = 2000
_MAX_SAMPLE_CHARACTERS = 2**24
# A cell of this length is text, whatever it looks like.
_TOO_LONG_FOR_A_NUMBER = 32


class Header(NamedTuple):
    """The line that names a table's columns."""

    line: int
    delimiter: str
    layout: TableLayout


# A row's line number, its cells, and whether a line ending follows it.
_SplitRow = tuple[int, list[str], bool]


def find_header(source: Source, user_columns: UserColumns) -> Header | None:
    """Return the line and delimiter that give the most known column names, or None if no line has any."""
    best = None
    best_score = 0.0
    for number, line in enumerate(source.head.splitlines()[:_LINES_TO_SEARCH], start=1):
        text = line.decode(errors="surrogateescape")
        for delimiter in _DELIMITERS:
            try:
                names = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            except csv.Error:
                continue
            layout = layout_of(tuple(legible(name).strip() for name in names), user_columns)
            score: float = len(layout.columns)
            if layout.missing:
                # A line without the column that the user named still counts, so that the error can name that column.
                score += 0.5
            if len(names) > 1 and score > best_score:
                best = Header(number, delimiter, layout)
                best_score = score
    return best


def looks_delimited(head: bytes) -> bool:
    """Return whether most of a file's first lines split into the same number of cells, as a table's do."""
    lines = [line for line in head.decode(errors="replace").splitlines() if line.strip()][:_LINES_TO_SEARCH]
    if b"\0" in head or not lines:
        return False
    for delimiter in _DELIMITERS:
        with suppress(csv.Error):
            rows = list(csv.reader(lines, delimiter=delimiter))
            usual_width, num_rows = Counter(map(len, rows)).most_common(1)[0]
            # A log's lines may have commas too, but a table also has a header: a row whose cells are short names.
            has_header = any(len(row) == usual_width and all(map(_COLUMN_NAME.fullmatch, row)) for row in rows)
            if usual_width > 1 and num_rows > len(rows) / 2 and has_header:
                return True
    return False


def delimited_records(source: Source, header: Header, user_columns: UserColumns) -> Iterator[Record]:
    """Yield each row under the header with its line number. A bad row is yielded as an error."""
    rows = _split_rows(source, header)
    _, heading, _ = next(rows)
    sample = _read_ahead(rows)
    table = _Table(source, header, heading, sample, user_columns)
    for line, cells, has_line_ending in chain(sample, rows):
        # Joined files repeat their header, and a table pasted from a chat ends in a code fence.
        if [cell.strip() for cell in cells] == table.heading or cells == ["```"]:
            continue
        try:
            table.check_is_request(line, cells, has_line_ending)
            yield line, table.make_row(cells)
        except RowError as error:
            yield line, error


def _split_rows(source: Source, header: Header) -> Iterator[_SplitRow]:
    """Yield the cells of the header and of every later row that is not blank."""
    csv.field_size_limit(limits.MAX_LINE_BYTES)
    has_line_ending = True

    def text_lines() -> Iterator[str]:
        """Yield the file's lines, with those above the header blanked so that line numbers stay right."""
        nonlocal has_line_ending
        number = 0
        for _, text in numbered_lines(source):
            # Lines may also end in a carriage return alone.
            for line in text.splitlines(keepends=True):
                number += 1
                has_line_ending = line.endswith((b"\n", b"\r"))
                yield line.decode(errors="surrogateescape") if number >= header.line else "\n"

    reader = csv.reader(text_lines(), delimiter=header.delimiter, skipinitialspace=True, strict=True)
    first_line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield first_line, cells, has_line_ending
            first_line = reader.line_num + 1
    except csv.Error as error:
        if has_line_ending or reader.line_num > first_line:
            raise Unreadable(source, first_line, f"broken quotes ({error})") from None
        # The file is cut off inside a quoted cell of its last line.
        yield first_line, [], False


def _read_ahead(rows: Iterator[_SplitRow]) -> list[_SplitRow]:
    """Take and return the first rows, as a sample of how the file is written."""
    sample = []
    num_characters = 0
    for row in rows:
        sample.append(row)
        num_characters += sum(map(len, row[1]))
        if len(sample) >= _MAX_SAMPLE_ROWS or num_characters >= _MAX_SAMPLE_CHARACTERS:
            break
    return sample


class _Table:
    """Knows one file's columns and how it writes numbers, and makes a Row of each line's cells."""

    def __init__(
        self, source: Source, header: Header, heading: list[str], sample: list[_SplitRow], user_columns: UserColumns
    ) -> None:
        self.header_line = header.line
        self.heading = [name.strip() for name in heading]
        self.names = [legible(name).strip() for name in self.heading]
        first_rows = [Row(dict(zip(self.names, cells, strict=False))) for _, cells, _ in sample[:ROWS_TO_SAMPLE]]
        layout = layout_of(tuple(self.names), user_columns, numeric_names(first_rows))

        keys = [plain_key(name) for name in self.names]
        # The role of each column that must hold a number, by the column's index.
        self.numeric_roles: dict[int, str] = {}
        for role, name in layout.columns.items():
            if keys.count(plain_key(name)) > 1:
                raise TraceError(f"{source.name}, line {header.line}: two columns are named {name!r}")
            if role in COUNT_ROLES or role in TIME_ROLES:
                self.numeric_roles[self.names.index(name)] = role
        self.indexes_without_role = [self.names.index(name) for name in layout.others]
        # A row may leave out trailing columns that have no name.
        self.min_cells = 1 + max(index for index, name in enumerate(self.names) if name)

        numbers = (cells[index] for _, cells, _ in sample for index in self.numeric_roles if index < len(cells))
        self.number_style = NumberStyle(header.delimiter, numbers)

    def check_is_request(self, line: int, cells: list[str], has_line_ending: bool) -> None:
        """Raise RowError if a row has the wrong number of cells, or is a row of totals or of units."""
        is_short = len(cells) < self.min_cells
        if is_short or any(cell.strip() for cell in cells[len(self.names) :]):
            problem = f"it has {len(cells)} fields, and the header has {len(self.names)}"
            raise CutOff(problem) if is_short and not has_line_ending else RowError(problem)
        if cells[0].strip().lower() in _TOTALS:
            # A session may be called "total", but then its row is filled in like any other.
            has_gaps = not all(cell.strip() for cell in cells[: self.min_cells])
            if 0 in self.numeric_roles or has_gaps:
                raise RowError("it is a row of totals, not a request; delete it")
        if line == self.header_line + 1:
            numeric_cells = "".join(cells[index] for index in self.numeric_roles)
            if numeric_cells and not re.search(r"\d", numeric_cells):
                raise RowError("it has no number, like a row of units; put a unit in its column's name, as in time_ms")

    def make_row(self, cells: list[str]) -> Row:
        """Return the cells as a Row, with their numbers rewritten the way Python reads them."""
        normalise = self.number_style.normalise
        for index in self.indexes_without_role:
            if len(cells[index]) < _TOO_LONG_FOR_A_NUMBER:
                # The user's own columns may hold anything, so an ambiguous value stays as it is.
                with suppress(RowError):
                    cells[index] = normalise(self.names[index], cells[index], is_count=False)
        for index, role in self.numeric_roles.items():
            cells[index] = normalise(self.names[index], cells[index].strip(), is_count=role in COUNT_ROLES)
        return Row(dict(zip(self.names, cells, strict=False)))
