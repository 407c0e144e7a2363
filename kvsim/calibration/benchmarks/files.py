"""Splits a file into one record for each benchmark. It may hold a tool's results as JSON, or a table."""

import csv
import io
import json
import re
from collections.abc import Iterator

from kvsim.calibration.benchmarks.record import COUNT_COLUMNS, LABELS, BenchmarkRecord
from kvsim.calibration.benchmarks.tools import benchmarks_in
from kvsim.errors import KvsimError
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import Source, as_utf8

_REQUIRED_COLUMNS = (*COUNT_COLUMNS, "tpot_ms")
_TOOLS = "`vllm bench serve`, SGLang's benchmark, GuideLLM or AIPerf"
# Each tool's result has one of these keys.
_RESULT_KEY = re.compile(r'"(total_?input_?tokens|prompt_token_count|input_config)"', re.IGNORECASE)
_TPOT_HEADING = re.compile("tpot.{0,2}ms", re.IGNORECASE)
# Code fences and comments, which come along when text is pasted from a chat or a wiki.
_PASTED_MARKUP = re.compile(r"^(```|//).*", re.MULTILINE)
_NOT_WHITESPACE = re.compile(r"\S")


class NoBenchmarks(KvsimError):
    """A file is not one of benchmarks at all, as opposed to one with a mistake in it."""


def records_in(source: Source) -> Iterator[BenchmarkRecord]:
    """Yield the record of each benchmark in a file. Raise `NoBenchmarks` if it is another kind of file."""
    if source.is_workbook:
        raise NoBenchmarks(f"{source.name} is a spreadsheet's workbook: save the sheet as CSV")
    text = as_utf8(source).stream.read().decode(errors="backslashreplace")
    text = _PASTED_MARKUP.sub("", text)
    if text.lstrip().startswith(("{", "[")):
        return _json_records(source.name, text)
    return _table_records(source.name, text)


def _json_records(file_name: str, text: str) -> Iterator[BenchmarkRecord]:
    """Yield the record of each benchmark in the results that a tool wrote."""
    if not _RESULT_KEY.search(text):
        raise NoBenchmarks(f"{file_name} is no result of {_TOOLS}")
    results = _json_values(file_name, text)
    for result_number, result in enumerate(results, start=1):
        where = f"{file_name}, result {result_number}" if len(results) > 1 else file_name
        try:
            benchmarks = list(benchmarks_in(Row(result))) if isinstance(result, dict) else []
        except RowError as error:
            raise KvsimError(f"{where}: {error}") from None
        if not benchmarks:
            error_class = NoBenchmarks if result_number == 1 else KvsimError
            raise error_class(f"{where} is no result of {_TOOLS}")
        for number, fields in enumerate(benchmarks, start=1):
            yield BenchmarkRecord(f"{where}, benchmark {number}" if len(benchmarks) > 1 else where, fields)


def _json_values(file_name: str, text: str) -> list[object]:
    """Return the values in JSON text: a single one, a list, or one after another as `--append-result` writes them."""
    values: list[object] = []
    decoder = json.JSONDecoder()
    end = 0
    while start := _NOT_WHITESPACE.search(text, end):
        try:
            value, end = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError) as error:
            raise KvsimError(f"{file_name}: broken JSON ({error})") from None
        values += value if isinstance(value, list) else [value]
    return values


def _table_records(file_name: str, text: str) -> Iterator[BenchmarkRecord]:
    """Yield the record of each row of a table. Any lines above its header are ignored."""
    not_a_table = NoBenchmarks(
        f"{file_name} is neither a result of {_TOOLS} nor a table with {', '.join(_REQUIRED_COLUMNS)}"
    )
    lines = io.StringIO(text, newline=None).readlines()
    header_index = next((index for index, line in enumerate(lines) if _TPOT_HEADING.search(line)), None)
    if header_index is None:
        raise not_a_table

    delimiter = max(",;\t|", key=lines[header_index].count)
    reader = csv.reader(lines[header_index:], delimiter=delimiter, skipinitialspace=True)
    try:
        header = _column_names(next(reader))
        # A log with a row for each request may have a column of TPOTs too.
        if "concurrency" not in header:
            raise not_a_table
        cells_by_line = {}
        for cells in reader:
            if "".join(cells).strip():
                cells_by_line[header_index + reader.line_num] = cells
    except csv.Error as error:
        raise KvsimError(f"{file_name}, line {header_index + reader.line_num}: {error}") from None
    for column in (*_REQUIRED_COLUMNS, *LABELS):
        if header.count(column) > 1 or (column in _REQUIRED_COLUMNS and column not in header):
            raise KvsimError(f"{file_name}, line {header_index + 1}: it needs one column named {column}")

    tpot_index = header.index("tpot_ms")
    tpots = [cells[tpot_index] for cells in cells_by_line.values() if tpot_index < len(cells)]
    decimal_mark = _decimal_mark(file_name, tpots, delimiter)
    for line, cells in cells_by_line.items():
        where = f"{file_name}, line {line}"
        # Tables that were joined into one file repeat their header.
        if _column_names(cells) == header:
            continue
        if len(cells) < len(header) or "".join(cells[len(header) :]).strip():
            raise KvsimError(f"{where}: it has {len(cells)} fields, and the header has {len(header)}")
        yield BenchmarkRecord(where, dict(zip(header, cells, strict=False)), decimal_mark)


def _column_names(cells: list[str]) -> list[str]:
    """Return headings in lower case and with underscores, so that "TPOT (ms)" becomes "tpot_ms"."""
    return [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in cells]


def _decimal_mark(file_name: str, tpots: list[str], delimiter: str) -> str | None:
    """Return the table's decimal mark, or None if nothing shows it."""
    # No TPOT is thousands of milliseconds, so any mark in one sets off decimals.
    marks = set(re.findall("[.,]", "".join(tpots)))
    if len(marks) > 1:
        raise KvsimError(f"{file_name}: tpot_ms has both points and commas; write plain numbers, like 12.5")
    if marks:
        return marks.pop()
    return "." if delimiter == "," else None
