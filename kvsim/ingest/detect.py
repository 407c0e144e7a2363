"""Works out what one file is: how it splits into records, and their format."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from kvsim.errors import TraceError
from kvsim.ingest.formats import FORMATS, reader_of
from kvsim.ingest.formats.mooncake import MooncakeReader
from kvsim.ingest.formats.reader import Reader
from kvsim.ingest.formats.table import TableReader
from kvsim.ingest.records.columns import CONTENTS, COUNTS, ROWS_TO_SAMPLE, Lack, Mapped, layout_of, numeric_names
from kvsim.ingest.records.delimited import delimited_records, find_header
from kvsim.ingest.records.json_text import LOG_PREFIX, CutOff, NotJson, Record, Unreadable, json_records
from kvsim.ingest.records.row import Row, RowError, plain_key
from kvsim.ingest.records.vllm_lines import is_vllm_log, vllm_records
from kvsim.ingest.sources import HEAD_BYTES, Source

_ROWS_TO_DETECT, _LINES_TO_DETECT = 200, 20_000
# A file that does not parse is a broken trace, and not a stranger, if it holds one of these keys.
_TRACE_KEYS = re.compile(
    rb'"(hash_?ids|hash_id_scope|parentUuid|session_meta|input_length|timing_events|request_received_ms)"\s*:', re.I
)
_USAGE_KEYS = re.compile(rb"(prompt|input)_?(tokens|ids)|gen_ai\.usage", re.I)
_PACKED = r"(\.(gz|zst|xz|bz2|lz4))*$"
_DATA_NAME = re.compile(
    r"\.(jsonl|ndjson|csv|tsv|parquet|xls[xmb]?|ods|feather|arrow|avro|orc|pb)(\.\d+)?" + _PACKED, re.I
)
_TRACE_NAME = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|gz|zst|xz|bz2|zip|tar|tgz)$", re.I)
_DOCUMENT_NAME = re.compile(r"\.(md|markdown|rst|html?|py|js|ts|sh|ipynb)" + _PACKED, re.I)
# Agents save what their tools read or printed beside their logs, and that can look like anything.
_SAVED_OUTPUT_FOLDERS = frozenset(["tool-results", "tool-outputs", "file-history", "paste-cache"])
_TELLING_ROLES = {"session", "agent", "model", "duration", "end", "stop", *COUNTS}
_DATED_LINE = re.compile(rb"^\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[^\]\n]*\] ", re.M)


class NotATrace(TraceError):
    """An error for a file that the user named, and a reason to pass over one that was only lying there.

    `like_data` means that the user may have meant it as a trace, and so must be told.
    """

    def __init__(self, place: str, reason: str, like_data: bool) -> None:
        super().__init__(f"{place}: {reason}")
        self.like_data = like_data


class BrokenTrace(NotATrace):
    """It has a trace's keys, and no row that parses."""

    def __init__(self, broken: list[tuple[str, RowError]]) -> None:
        super().__init__(broken[0][0], str(broken[0][1]), like_data=True)
        self.broken = broken


class Detected(NamedTuple):
    reader: type[Reader]
    first_rows: list[Row]
    records: Iterable[Record]


def _unrecognised(source: Source, place: str = "") -> NotATrace:
    reason = "not a trace in any format that kvsim reads. For a table, name its columns with --column"
    return NotATrace(place or source.name, reason, _looks_like_data(source))


def _looks_like_data(source: Source) -> bool:
    return any([_DATA_NAME.search(source.name), _USAGE_KEYS.search(source.head), _TRACE_KEYS.search(source.head)])


def _is_broken_trace(source: Source) -> bool:
    return bool(_TRACE_NAME.search(source.name) and _TRACE_KEYS.search(source.head))


def check_may_be_trace(source: Source) -> None:
    saved_output = not _SAVED_OUTPUT_FOLDERS.isdisjoint(source.place[-3:-1])
    if not source.named and (saved_output or _DOCUMENT_NAME.search(source.name)):
        raise NotATrace(source.name, "a document, or a tool's saved output", like_data=False)
    if source.is_workbook:
        raise NotATrace(source.name, "it is a spreadsheet's workbook. Save the sheet as CSV, and pass that", True)


def text_records(source: Source, mapped: Mapped) -> Iterator[Record]:
    start = source.head.lstrip()
    if start.startswith(b"version https://git-lfs"):
        problem = "this is a Git LFS pointer, not the data. Run `git lfs pull` to get the data"
        if _TRACE_NAME.search(source.name):
            raise TraceError(f"{source.name}: {problem}")
        raise NotATrace(source.name, problem, like_data=False)
    if not start and len(source.head) < HEAD_BYTES:
        raise NotATrace(source.name, "the file is empty", like_data=False)
    if not start or start.startswith(b"{") or re.match(rb"\[\s*[{\]\[]", start):
        return json_records(source)
    header = find_header(source, mapped)
    # Langfuse's exports keep their counts in one cell.
    if header and (not header.layout.lack or "usagedetails" in map(plain_key, header.layout.others)):
        return delimited_records(source, header, mapped)
    if is_vllm_log(source.head):
        return vllm_records(source)
    if LOG_PREFIX.search(source.head) or _DATED_LINE.search(source.head) or re.search(rb'^\{"', source.head, re.M):
        return json_records(source)
    if header and header.layout.lack is Lack.TIME and {"block_ids", "session"} <= set(header.layout.columns):
        # AIPerf's sessions need no time.
        return delimited_records(source, header, mapped)
    if header and (len(header.layout.columns) > 1 or header.layout.missing or not _TRACE_KEYS.search(source.head)):
        like_data = len(header.layout.columns) > 1 or _looks_like_data(source)
        raise NotATrace(f"{source.name}, line {header.line}", header.layout.problem, like_data)
    if re.search(rb"^\{", source.head, re.M):
        return json_records(source)
    raise _unrecognised(source)


def format_of(row: Row) -> type[Reader] | None:
    for reader in map(reader_of, FORMATS):
        try:
            if reader.recognises(row):
                return reader
        except RowError:
            continue
    return None


def detect(source: Source, records: Iterator[Record], mapped: Mapped, forced: type[Reader] | None) -> Detected:
    """The format of the first row that has one."""
    seen: list[Record] = []
    found, tried = forced if source.named else None, 0
    try:
        while (
            not found and tried < _ROWS_TO_DETECT and len(seen) < _LINES_TO_DETECT and (record := next(records, None))
        ):
            seen.append(record)
            tried += not isinstance(row := record[1], NotJson)
            found = _format_in(source, row, mapped) if isinstance(row, Row) else None
    except Unreadable as error:
        if _is_broken_trace(source):
            raise
        raise NotATrace(error.place, error.reason, _looks_like_data(source)) from None
    if not found:
        raise _why_not(source, seen, mapped)
    first = max(len(seen) - 1, 0)
    seen += islice(records, ROWS_TO_SAMPLE - 1 if found.takes_columns else 0)
    first_rows = [row for _, row in seen[first:] if isinstance(row, Row)]
    if found is TableReader and not forced and not mapped and any(map(MooncakeReader.is_later_turn, first_rows)):
        found = MooncakeReader
    if forced and found is not forced and not (issubclass(forced, found) and found is not TableReader):
        raise NotATrace(source.name, f"it is {found.name}, not {forced.name}", like_data=True)
    return Detected(forced or found, first_rows, chain(seen, records))


def _format_in(source: Source, row: Row, mapped: Mapped) -> type[Reader] | None:
    found, roles = format_of(row), {role for role, _ in mapped}
    if mapped:
        # Naming a column changes nothing else about a format that has columns.
        if roles.isdisjoint(CONTENTS):
            if found and found.takes_columns and found is not TableReader:
                return found
            if "time" in roles and reader_of("request-log").recognises(Row({**row.fields, "timestamp": 0})):
                return reader_of("request-log")
        if not layout_of(tuple(row.fields), mapped).lack:
            return TableReader
        if found and not found.takes_columns:
            raise NotATrace(source.name, f"it is {found.name}, whose fields are fixed; leave out --column", True)
        return None
    if found is TableReader and not source.named:
        # Many a log that is no trace has a time and a "text".
        columns = layout_of(tuple(row.fields), (), numeric_names([row])).columns
        if columns.get("text", "").lower() in ("text", "input") and len(_TELLING_ROLES & set(columns)) < 2:
            return None
    return found


def _why_not(source: Source, seen: list[Record], mapped: Mapped) -> TraceError:
    if rows := [(line, row) for line, row in seen if isinstance(row, Row)]:
        place, layout = f"{source.name}, line {rows[0][0]}", layout_of(tuple(rows[0][1].fields), mapped)
        if layout.lack in (Lack.PREFIXES, Lack.TIME) or mapped:
            like_data = layout.lack is Lack.PREFIXES or _looks_like_data(source)
            return NotATrace(place, layout.problem, like_data)
        return _unrecognised(source, place)
    if is_vllm_log(source.head):
        reason = "a log of vLLM's, with no request. Start vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG"
        return NotATrace(source.name, reason, like_data=False)
    if _DATED_LINE.search(source.head) and b"Receive: obj=" in source.head:
        reason = "a log of SGLang's, as text. Start SGLang with --log-requests-format json --log-requests-level 3"
        return NotATrace(source.name, reason, like_data=True)
    broken = [(f"{source.name}, line {line}", row) for line, row in seen if isinstance(row, RowError)]
    if not broken:
        return NotATrace(source.name, "the file is empty, or has a header and no rows", like_data=False)
    if _is_broken_trace(source) and not source.named:
        if isinstance(broken[0][1], CutOff) and not source.name.endswith(".json"):
            return NotATrace(broken[0][0], "its only line is cut off", like_data=True)
        return BrokenTrace(broken)
    return NotATrace(broken[0][0], str(broken[0][1]), _looks_like_data(source))
