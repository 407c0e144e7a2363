"""Rows from delimited text."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from kvsim.errors import TraceError
from kvsim.ingest.records.columns import COUNTS, ROWS_TO_SAMPLE, TIMES, Mapped, TableLayout, layout_of, numeric_names
from kvsim.ingest.records.json_text import CutOff, Record, Unreadable, bounded_line
from kvsim.ingest.records.row import Row, RowError, plain_key
from kvsim.ingest.sources import Source
from kvsim.trace import limits
from kvsim.trace.builder import legible

_DELIMITERS = ",;\t|"
_TITLE_LINES = 30
_TOTALS = ("total", "totals", "sum", "grand total")
_ROWS_FOR_EVIDENCE, _BYTES_FOR_EVIDENCE = 2000, 2**24
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,' \u00a0\udca0\u202f])\d{3}(?:\1\d{3})*(?:(?!\1)([.,])\d+)?")
_AMBIGUOUS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_SHORTENED = re.compile(r"\d[.,]\d{1,8}E\+(09|1\d)")


class Header(NamedTuple):
    line: int
    delimiter: str
    layout: TableLayout


def find_header(source: Source, mapped: Mapped) -> Header | None:
    """The line that names the most known columns, which may stand under a title, with its delimiter."""
    best = None
    for number, line in enumerate(source.head.splitlines()[:_TITLE_LINES], start=1):
        for delimiter in _DELIMITERS:
            try:
                names = next(
                    csv.reader([line.decode(errors="surrogateescape")], delimiter=delimiter, skipinitialspace=True), []
                )
            except csv.Error:
                continue
            layout = layout_of(tuple(legible(name).strip() for name in names), mapped)
            score = len(layout.columns) + (len(names) > 1 and bool(layout.missing)) / 2
            if len(names) > 1 and score and (best is None or score > best[0]):
                best = score, Header(number, delimiter, layout)
    return best[1] if best else None


def delimited_records(source: Source, header: Header, mapped: Mapped) -> Iterator[Record]:
    header_line, delimiter = header.line, header.delimiter
    csv.field_size_limit(limits.MAX_LINE_BYTES)
    ended = True

    def lines() -> Iterator[str]:
        nonlocal ended
        number = 0
        while block := bounded_line(source, number + 1):
            for line in block.splitlines(keepends=True):
                number, ended = number + 1, line.endswith((b"\n", b"\r"))
                yield line.decode(errors="surrogateescape") if number >= header_line else "\n"

    reader = csv.reader(lines(), delimiter=delimiter, skipinitialspace=True, strict=True)

    def numbered() -> Iterator[tuple[int, list[str], bool]]:
        line = 1
        try:
            for cells in reader:
                if any(cell.strip() for cell in cells):
                    yield line, cells, ended
                line = reader.line_num + 1
        except csv.Error as error:
            if ended or reader.line_num > line:
                raise Unreadable(source, line, f"broken quotes ({error})") from None
            yield line, [], False

    rows = numbered()
    heading = [name.strip() for name in next(rows)[1]]
    names = [legible(name).strip() for name in heading]
    keys = [plain_key(name) for name in names]
    start: list[tuple[int, list[str], bool]] = []
    size = 0
    while len(start) < _ROWS_FOR_EVIDENCE and size < _BYTES_FOR_EVIDENCE and (ahead := next(rows, None)):
        start.append(ahead)
        size += sum(map(len, ahead[1]))
    first_rows = [Row(dict(zip(names, cells, strict=False))) for _, cells, _ in start[:ROWS_TO_SAMPLE]]
    layout = layout_of(tuple(names), mapped, numeric_names(first_rows))
    for name in layout.columns.values():
        if keys.count(plain_key(name)) > 1:
            raise TraceError(f"{source.name}, line {header_line}: two columns are named {name!r}")
    numeric = {names.index(name): role for role, name in layout.columns.items() if role in (*COUNTS, *TIMES)}
    others = [names.index(name) for name in layout.others]
    numbers = _Numbers(delimiter, (cells[at] for _, cells, _ in start for at in numeric if at < len(cells)))
    needed = 1 + max(at for at, name in enumerate(names) if name)
    for line, cells, whole in chain(start, rows):
        if [cell.strip() for cell in cells] == heading or cells == ["```"]:
            continue
        try:
            if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
                problem = f"it has {len(cells)} fields, and the header has {len(names)}"
                raise CutOff(problem) if not whole and len(cells) < needed else RowError(problem)
            if cells[0].strip().lower() in _TOTALS and (0 in numeric or not all(map(str.strip, cells[:needed]))):
                raise RowError("it is a row of totals, not a request; delete it")
            if line == header_line + 1 and not re.search(r"\d", "".join(cells[at] for at in numeric) or "0"):
                raise RowError("it has no number, like a row of units; put a unit in its column's name, as in time_ms")
            for at in others:
                # The user's own columns may hold anything, so what is unclear stays as it is.
                with suppress(RowError):
                    cells[at] = numbers.plain(names[at], cells[at], whole=False) if len(cells[at]) < 32 else cells[at]
            for at, role in numeric.items():
                cells[at] = numbers.plain(names[at], cells[at].strip(), role in COUNTS)
            yield line, Row(dict(zip(names, cells, strict=False)))
        except RowError as error:
            yield line, error


class _Numbers:
    """Settles whether a file writes 1,234.5 or 1.234,5, from the values that can be read only one way."""

    def __init__(self, delimiter: str, values: Iterable[str]) -> None:
        self.usual = "," if delimiter == ";" else "."
        marks = {self._decimal_mark(value.strip()) for value in values} - {None}
        self.decimal = marks.pop() if len(marks) == 1 else None

    @staticmethod
    def _decimal_mark(value: str) -> str | None:
        if _AMBIGUOUS.fullmatch(value):
            return None
        if grouped := _GROUPED.fullmatch(value):
            return grouped[2] or {",": ".", ".": ","}.get(grouped[1])
        return plain[1] if (plain := re.fullmatch(r"\d*([.,])\d+", value)) else None

    def plain(self, name: str, value: str, whole: bool) -> str:
        if value.isdigit():
            return value
        value = value.replace("−", "-")
        if not whole and _SHORTENED.fullmatch(value):
            raise RowError(f"{name} was rounded to {value} by a spreadsheet; export it again with all its digits")
        if _AMBIGUOUS.fullmatch(value):
            mark = value[-4]
            if not self.decimal and not whole and mark != self.usual:
                raise RowError(f"{name} is {value}, where '{mark}' could mark decimals or thousands; write 1234.5")
            is_decimal = mark == (self.decimal or self.usual) and (not whole or value.endswith("000"))
            return value.replace(mark, "." if is_decimal else "")
        if grouped := _GROUPED.fullmatch(value):
            value = value.replace(grouped[1], "")
        return value.replace(",", ".") if re.fullmatch(r"-?\d*,\d+", value) else value
