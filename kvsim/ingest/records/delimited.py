"""Turns CSV and other delimited text into rows, including files that were saved from a spreadsheet."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from kvsim.errors import TraceError
from kvsim.ingest.records import _cells
from kvsim.ingest.records.columns import (
    COUNT_ROLES,
    ROWS_TO_SAMPLE,
    TIME_ROLES,
    TableLayout,
    UserColumns,
    layout_of,
    numeric_names,
)
from kvsim.ingest.records.json_text import CutOff, Record, Unreadable, finish_long_line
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
# Rows are checked and rewritten in batches of about this size, which costs far less than one by one.
_BATCH_BYTES = 2**13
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


class _Lines(NamedTuple):
    """Some consecutive rows of a file."""

    # Each row's line number, and its cells.
    numbers: list[int]
    cells: list[list[str]]
    # The number of the file's last line if no line ending follows it, and else 0.
    unfinished_line: int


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
    batches = _split_rows(source, header)
    sample = _read_ahead(batches)
    heading, *sample_rows = [cells for batch in sample for cells in batch.cells]
    table = _Table(source, header, heading, sample_rows[:_MAX_SAMPLE_ROWS], user_columns)
    yield from chain.from_iterable(map(table.records_of, chain(sample, batches)))


def _split_rows(source: Source, header: Header) -> Iterator[_Lines]:
    """Yield the header and every later row that is not blank, about _BATCH_BYTES of them at a time."""
    csv.field_size_limit(limits.MAX_LINE_BYTES)
    num_lines_read = 0
    has_line_ending = True

    def chunks_of_lines() -> Iterator[list[str]]:
        """Yield the file's lines, with those above the header blanked so that line numbers stay right."""
        nonlocal num_lines_read, has_line_ending
        while chunk := source.stream.read(_BATCH_BYTES):
            chunk = finish_long_line(source, chunk, num_lines_read + chunk.count(b"\n") + 1)
            # Lines may also end in a carriage return alone.
            lines = io.StringIO(chunk.decode(errors="surrogateescape"), newline="").readlines()
            num_above_header = min(max(header.line - 1 - num_lines_read, 0), len(lines))
            lines[:num_above_header] = ["\n"] * num_above_header
            num_lines_read += len(lines)
            has_line_ending = chunk.endswith((b"\n", b"\r"))
            yield lines

    all_lines = chain.from_iterable(chunks_of_lines())
    reader = csv.reader(all_lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    has_more = True
    while has_more:
        numbers: list[int] = []
        rows: list[list[str]] = []
        try:
            # A batch ends with its chunk, or just after that if a quoted cell reaches into the next chunk.
            has_more = _cells.read_rows(reader, numbers, rows, num_lines_read)
        except _cells.BrokenRow as error:
            yield _Lines(numbers, rows, unfinished_line=0)
            if has_line_ending or error.line < num_lines_read:
                raise Unreadable(source, error.line, f"broken quotes ({error.__cause__})") from None
            # The file is cut off inside a quoted cell of its last line.
            yield _Lines([error.line], [[]], unfinished_line=error.line)
            return
        yield _Lines(numbers, rows, unfinished_line=0 if has_line_ending else num_lines_read)


def _read_ahead(batches: Iterator[_Lines]) -> list[_Lines]:
    """Take and return the first rows, as a sample of how the file is written."""
    sample = []
    num_rows = 0
    num_characters = 0
    for batch in batches:
        sample.append(batch)
        num_rows += len(batch.cells)
        num_characters += sum(len(cell) for cells in batch.cells for cell in cells)
        if num_rows > _MAX_SAMPLE_ROWS or num_characters >= _MAX_SAMPLE_CHARACTERS:
            break
    return sample


class _Table:
    """Knows one file's columns and how it writes numbers, and makes a Row of each line's cells."""

    def __init__(
        self, source: Source, header: Header, heading: list[str], sample: list[list[str]], user_columns: UserColumns
    ) -> None:
        self.header_line = header.line
        self.heading = [name.strip() for name in heading]
        # A row that starts with one of these may be the header again, or a row of totals.
        self.odd_starts = {self.heading[0].lower(), *_TOTALS}
        self.names = [legible(name).strip() for name in self.heading]
        first_rows = [Row(dict(zip(self.names, cells, strict=False))) for cells in sample[:ROWS_TO_SAMPLE]]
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

        numbers = (cells[index] for cells in sample for index in self.numeric_roles if index < len(cells))
        self.number_style = NumberStyle(header.delimiter, numbers)

    def records_of(self, batch: _Lines) -> list[Record]:
        """Return a record for each of the rows, except the header."""
        lines, rows, _ = batch
        to_check = set(_cells.odd_rows(rows, len(self.names), self.odd_starts))
        if self.header_line + 1 in lines[:2]:
            to_check.add(lines.index(self.header_line + 1))
        # By index, what stands in place of a row's record: an error, or None to leave the row out.
        replaced: dict[int, RowError | None] = {}
        for index in to_check:
            # Joined files repeat their header, and a table pasted from a chat ends in a code fence.
            if [cell.strip() for cell in rows[index]] == self.heading or rows[index] == ["```"]:
                replaced[index] = None
                continue
            try:
                self._check_is_request(lines[index], rows[index], has_line_ending=lines[index] != batch.unfinished_line)
            except RowError as error:
                replaced[index] = error
        for index in replaced:
            rows[index] = [""] * len(self.names)
        replaced |= self._rewrite_numbers(rows)
        records = _cells.records(self.names, lines, rows)
        if not replaced:
            return records
        outcomes = ((line, replaced.get(index, row)) for index, (line, row) in enumerate(records))
        return [(line, outcome) for line, outcome in outcomes if outcome is not None]

    def _check_is_request(self, line: int, cells: list[str], *, has_line_ending: bool) -> None:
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

    def _rewrite_numbers(self, rows: list[list[str]]) -> dict[int, RowError]:
        """Rewrite the numbers in the rows the way Python reads them. Return each bad row's error by its index."""
        normalise = self.number_style.normalise
        has_decimal_dots = self.number_style.decimal_mark == "."
        for column in self.indexes_without_role:
            for index in _cells.rows_with_marks(rows, column, allows_a_dot=has_decimal_dots):
                if len(rows[index][column]) < _TOO_LONG_FOR_A_NUMBER:
                    # The user's own columns may hold anything, so an ambiguous value stays as it is.
                    with suppress(RowError):
                        rows[index][column] = normalise(self.names[column], rows[index][column], is_count=False)
        errors: dict[int, RowError] = {}
        for column, role in self.numeric_roles.items():
            is_count = role in COUNT_ROLES
            for index in _cells.rows_with_marks(rows, column, allows_a_dot=has_decimal_dots and not is_count):
                try:
                    rows[index][column] = normalise(self.names[column], rows[index][column].strip(), is_count=is_count)
                except RowError as error:
                    errors.setdefault(index, error)
        return errors
