"""Works out what one file is: how it splits into records, and which format those are in.

A folder may hold all kinds of files. So this module also decides which files to pass over, and whether the user
should be told about them.
"""

import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import NamedTuple

from kvsim.errors import TraceError
from kvsim.ingest.formats import FORMATS, reader_of
from kvsim.ingest.formats.mooncake import MooncakeReader
from kvsim.ingest.formats.reader import Reader
from kvsim.ingest.formats.table import TableReader
from kvsim.ingest.records.columns import (
    CONTENT_ROLES,
    COUNT_ROLES,
    ROWS_TO_SAMPLE,
    Lack,
    UserColumns,
    layout_of,
    numeric_names,
)
from kvsim.ingest.records.delimited import delimited_records, find_header, looks_delimited
from kvsim.ingest.records.json_text import ARRAY_START, LOG_PREFIX, CutOff, NotJson, Record, Unreadable, json_records
from kvsim.ingest.records.opencode_database import opencode_records
from kvsim.ingest.records.row import Row, RowError, plain_key
from kvsim.ingest.records.vllm_lines import is_vllm_log, vllm_records
from kvsim.ingest.sources import HEAD_BYTES, Source

# Detection gives up after this many rows, or after this many lines if most are plain text and not rows.
_ROWS_TO_DETECT = 200
_LINES_TO_DETECT = 20_000
# If a file with one of these keys does not parse, it is a broken trace and not some unrelated file.
_TRACE_KEYS = re.compile(
    rb'"(hash_?ids|hash_id_scope|parentUuid|session_meta|input_length|timing_events|request_received_ms)"\s*:', re.I
)
_USAGE_KEYS = re.compile(rb"(prompt|input)_?(tokens|ids)|gen_ai\.usage", re.I)
_COMPRESSED = r"(\.(gz|zst|xz|bz2|lz4))*$"
_DATA_NAME = re.compile(
    r"\.(jsonl|ndjson|csv|tsv|parquet|xls[xmb]?|ods|feather|arrow|avro|orc|pb)(\.\d+)?" + _COMPRESSED, re.I
)
_TRACE_NAME = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|gz|zst|xz|bz2|zip|tar|tgz)$", re.I)
_DOCUMENT_NAME = re.compile(r"\.(md|markdown|rst|html?|py|js|ts|sh|ipynb)" + _COMPRESSED, re.I)
# Agents save what their tools read or printed beside their logs, and that can look like anything.
_SAVED_OUTPUT_FOLDERS = frozenset(["tool-results", "tool-outputs", "tool-output", "file-history", "paste-cache"])
# Files that only repeat or sum what a log beside them holds: Cline's, and the working files of a SQLite database.
_SIDE_FILE_NAME = re.compile(
    r"(api_conversation_history|taskHistory|context_history)\.json$|\.(db|sqlite3?)-(wal|shm)$"
)
# Formats that users may well try, each with a pattern in its first bytes and what to pass in its place.
_UNREADABLE_FORMATS = {
    rb'"resource_?(Logs|Metrics)"': (
        "OpenTelemetry's logs or metrics, a format that kvsim does not read. Export the spans. Claude Code writes "
        "them with CLAUDE_CODE_ENHANCED_TELEMETRY_BETA=1 and OTEL_TRACES_EXPORTER=otlp"
    ),
    rb'"type": ?"thread\.started"': (
        "the output of `codex exec --json`, a format that kvsim does not read: it has only each turn's sums. "
        "Pass ~/.codex/sessions, which has the calls"
    ),
    rb"(^|\n)(# TYPE )?(vllm|sglang):\w+[{ ]": (
        "a scrape of a server's /metrics, which lists no requests. Give it to `kvsim diagnose` with --metrics, and "
        "two as --metrics EARLIER,LATER"
    ),
}
# Columns which suggest that a table's rows are requests to a model.
_REQUEST_ROLES = {"session", "agent", "model", "duration", "end", "stop", *COUNT_ROLES}
_DATED_LINE = re.compile(rb"^\[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d[^\]\n]*\] ", re.M)


class NotATrace(TraceError):
    """A file holds no trace. That is an error if the user named it, and else a reason to pass over it.

    `like_data` is True if the user may have meant the file as a trace, and so must be told that it was left out.
    """

    def __init__(self, place: str, reason: str, *, like_data: bool) -> None:
        super().__init__(f"{place}: {reason}")
        self.like_data = like_data


class BrokenTrace(NotATrace):
    """A file has the keys of a trace, but none of its lines parses. `broken` has each line's place and error."""

    def __init__(self, broken: list[tuple[str, RowError]]) -> None:
        first_place, first_error = broken[0]
        super().__init__(first_place, str(first_error), like_data=True)
        self.broken = broken


class Detected(NamedTuple):
    """The format of a file, with its records."""

    reader: type[Reader]
    # The row that showed the format and, for a format with columns, a few rows after it.
    first_rows: list[Row]
    # All the records, including those that detection looked at.
    records: Iterator[Record]


def _unrecognised(source: Source) -> NotATrace:
    """Return the error for a file that is in no known format."""
    for pattern, description in _UNREADABLE_FORMATS.items():
        if re.search(pattern, source.head, re.I):
            return NotATrace(source.name, f"it is {description}", like_data=True)
    reason = "it is in a format that kvsim does not read (docs/traces.md lists those that it does)"
    return NotATrace(source.name, reason, like_data=_looks_like_data(source))


def _unknown_columns(source: Source, place: str = "") -> NotATrace:
    """Return the error for a table whose columns have no names that kvsim knows."""
    reason = "a table whose columns kvsim does not recognise. Name them, as in --column time=NAME,session=NAME"
    return NotATrace(place or source.name, reason, like_data=_looks_like_data(source))


def _looks_like_data(source: Source) -> bool:
    """Return whether a file's name or first bytes suggest that it was meant as a trace."""
    return any([_DATA_NAME.search(source.name), _USAGE_KEYS.search(source.head), _TRACE_KEYS.search(source.head)])


def _is_broken_trace(source: Source) -> bool:
    """Return whether a file that does not parse has both the name and the keys of a trace."""
    return bool(_TRACE_NAME.search(source.name) and _TRACE_KEYS.search(source.head))


def check_may_be_trace(source: Source) -> None:
    """Raise NotATrace for a workbook, and for a document or tool output that the user did not name."""
    saved_output = not _SAVED_OUTPUT_FOLDERS.isdisjoint(source.path_parts[-3:-1])
    if not source.named_by_user and (saved_output or _DOCUMENT_NAME.search(source.name)):
        raise NotATrace(source.name, "a document, or a tool's saved output", like_data=False)
    if not source.named_by_user and _SIDE_FILE_NAME.search(source.name):
        raise NotATrace(source.name, "it holds no call that the log beside it lacks", like_data=False)
    if source.is_workbook:
        raise NotATrace(
            source.name, "it is a spreadsheet's workbook. Save the sheet as CSV, and pass that", like_data=True
        )


def database_records(source: Source) -> Iterator[Record]:
    """Return the records of a SQLite database, or raise NotATrace unless it is OpenCode's."""
    if source.path is None:
        reason = "a SQLite database, which cannot be read from an archive or a pipe. Unpack it first"
        raise NotATrace(source.name, reason, like_data="opencode" in source.name)
    records = opencode_records(source, source.path)
    first = next(records, None)
    if first is None:
        reason = "a SQLite database with none of OpenCode's sessions, a format that kvsim does not read"
        raise NotATrace(source.name, reason, like_data=False)
    return chain([first], records)


def text_records(source: Source, user_columns: UserColumns) -> Iterator[Record]:
    """Return the records of a text file, split as JSON, as a table or as vLLM's log, whichever it is."""
    start = source.head.lstrip()
    if start.startswith(b"version https://git-lfs"):
        problem = "this is a Git LFS pointer, not the data. Run `git lfs pull` to get the data"
        if _TRACE_NAME.search(source.name):
            raise TraceError(f"{source.name}: {problem}")
        raise NotATrace(source.name, problem, like_data=False)
    if not start and len(source.head) < HEAD_BYTES:
        raise NotATrace(source.name, "the file is empty", like_data=False)
    if not start or start.startswith(b"{") or ARRAY_START.match(start):
        return json_records(source)
    header = find_header(source, user_columns)
    # A Langfuse export has no column of token counts: they are all in one cell of JSON.
    if header and (not header.layout.lack or "usagedetails" in map(plain_key, header.layout.others)):
        return delimited_records(source, header, user_columns)
    if is_vllm_log(source.head):
        return vllm_records(source)
    if LOG_PREFIX.search(source.head) or _DATED_LINE.search(source.head) or re.search(rb'^\{"', source.head, re.M):
        return json_records(source)
    if header and header.layout.lack is Lack.TIME and {"block_ids", "session"} <= set(header.layout.columns):
        # AIPerf's sessions may have delays in place of times.
        return delimited_records(source, header, user_columns)
    is_table = looks_delimited(source.head)
    if header and (len(header.layout.columns) > 1 or header.layout.missing or is_table):
        like_data = len(header.layout.columns) > 1 or _looks_like_data(source)
        raise NotATrace(f"{source.name}, line {header.line}", header.layout.problem, like_data=like_data)
    if re.search(rb"^\{", source.head, re.M):
        return json_records(source)
    raise _unknown_columns(source) if is_table else _unrecognised(source)


def format_of(row: Row) -> type[Reader] | None:
    """Return the reader of the first format that recognises a row, or None."""
    for reader in map(reader_of, FORMATS):
        try:
            if reader.recognises(row):
                return reader
        except RowError:
            continue
    return None


def detect(
    source: Source, records: Iterator[Record], user_columns: UserColumns, forced: type[Reader] | None
) -> Detected:
    """Return the format of the first row that has one, or raise NotATrace.

    `forced` is the reader that --format asks for. A file that the user named is taken to be in that format. Any
    other file must be detected as that format.
    """
    reader: type[Reader]
    if forced and source.named_by_user:
        reader = forced
        seen: list[Record] = []
    else:
        reader, seen = _read_until_recognised(source, records, user_columns)
    first_recognised = max(len(seen) - 1, 0)
    if reader.takes_columns:
        seen += islice(records, ROWS_TO_SAMPLE - 1)
    first_rows = [row for _, row in seen[first_recognised:] if isinstance(row, Row)]

    if forced:
        is_dialect = issubclass(forced, reader) and reader is not TableReader
        if reader is not forced and not is_dialect:
            raise NotATrace(source.name, f"it is {reader.name}, not {forced.name}", like_data=True)
        reader = forced
    elif reader is TableReader and not user_columns and any(map(MooncakeReader.is_later_turn, first_rows)):
        # An AIPerf session's first row can look like a plain table's.
        reader = MooncakeReader
    elif reader is TableReader and not user_columns and _is_log_of_events(seen):
        raise _unrecognised(source)
    return Detected(reader, first_rows, chain(seen, records))


def _is_log_of_events(records: list[Record]) -> bool:
    """Return whether rows that would pass for a table of prompts are rather the events of some agent's log.

    Such rows are of several types, and have a "text" that is a message and no prompt, with no count to confirm it.
    """
    rows = [row for _, row in records if isinstance(row, Row)]
    numeric = numeric_names(rows)
    layouts = [layout_of(tuple(row.fields), (), numeric) for row in rows]
    are_vague = all(
        layout.lack or (layout.columns.get("text", "").lower() == "text" and "input_tokens" not in layout.columns)
        for layout in layouts
    )
    has_answers = any("assistant" in (row.keyword("role"), row.keyword("type")) for row in rows)
    return are_vague and (has_answers or _have_several_types(rows))


def _have_several_types(rows: list[Row]) -> bool:
    """Return whether rows are of several types with unlike fields, as the lines of an agent's log are."""
    types = {tuple(map(row.keyword, ("type", "event", "role", "kind", "say"))) for row in rows}
    return len(types) > 1 and len({frozenset(row.fields) for row in rows}) > 1


def _read_until_recognised(
    source: Source, records: Iterator[Record], user_columns: UserColumns
) -> tuple[type[Reader], list[Record]]:
    """Take records until one has a known format. Return its reader and all the records taken, or raise NotATrace."""
    seen: list[Record] = []
    num_rows = 0
    try:
        for line, row in islice(records, _LINES_TO_DETECT):
            seen.append((line, row))
            if isinstance(row, Row) and (reader := _reader_for_row(source, row, user_columns)):
                return reader, seen
            if not isinstance(row, NotJson):
                num_rows += 1
            if num_rows == _ROWS_TO_DETECT:
                break
    except Unreadable as error:
        if _is_broken_trace(source):
            raise
        raise NotATrace(error.place, error.reason, like_data=_looks_like_data(source)) from None
    raise _explain_no_format(source, seen, user_columns)


def _reader_for_row(source: Source, row: Row, user_columns: UserColumns) -> type[Reader] | None:
    """Return the reader for a row, given the columns that the user named and whether the user named the file."""
    reader = format_of(row)
    if user_columns:
        return _reader_with_user_columns(row, user_columns, reader)
    if reader is TableReader and not source.named_by_user:
        # Many logs that are not traces have a time and a "text". Ask for more signs of a request.
        columns = layout_of(tuple(row.fields), (), numeric_names([row])).columns
        has_vague_name = columns.get("text", "").lower() in ("text", "input")
        if has_vague_name and len(_REQUEST_ROLES & set(columns)) < 2:
            return None
    return reader


def _reader_with_user_columns(
    row: Row, user_columns: UserColumns, recognised: type[Reader] | None
) -> type[Reader] | None:
    """Return the reader for a row when --column is given. `recognised` is the row's reader without that option."""
    roles = {role for role, _ in user_columns}
    # A format that has columns keeps its own reader, unless the user names another column for the prompt.
    if roles.isdisjoint(CONTENT_ROLES):
        if recognised and recognised.takes_columns and recognised is not TableReader:
            return recognised
        if "time" in roles and reader_of("request-log").recognises(Row({**row.fields, "timestamp": 0})):
            return reader_of("request-log")
    if not layout_of(tuple(row.fields), user_columns).lack:
        return TableReader
    # A format with fixed fields is read as it is, since the columns may be meant for another file.
    return recognised if recognised and not recognised.takes_columns else None


def _explain_no_format(source: Source, seen: list[Record], user_columns: UserColumns) -> TraceError:
    """Return the most helpful error for a file in which none of the records `seen` has a format."""
    if rows := [(line, row) for line, row in seen if isinstance(row, Row)]:
        first_line, first_row = rows[0]
        place = f"{source.name}, line {first_line}"
        layout = layout_of(tuple(first_row.fields), user_columns)
        all_rows = [row for _, row in rows]
        if _have_several_types(all_rows) and not user_columns:
            return _unrecognised(source)
        # A whole conversation in one object has "messages" too, and no column could give each call its time.
        is_one_document = len(rows) == 1 and any(map(first_row.is_nested, first_row.fields))
        has_ids = layout.content in ("block_ids", "token_ids")
        if user_columns or (layout.lack in (Lack.PREFIXES, Lack.TIME) and (has_ids or not is_one_document)):
            like_data = layout.lack is Lack.PREFIXES or _looks_like_data(source)
            return NotATrace(place, layout.problem, like_data=like_data)
        is_flat = not any(isinstance(row.value(name), dict | list) for row in all_rows for name in row.fields)
        is_table = is_flat and len({frozenset(row.fields) for row in all_rows}) == 1 and not first_row.has("role")
        return _unknown_columns(source, place) if is_table else _unrecognised(source)
    if is_vllm_log(source.head):
        reason = "a log of vLLM's, with no request. Start vLLM with --enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG"
        return NotATrace(source.name, reason, like_data=False)
    if _DATED_LINE.search(source.head) and b"Receive: obj=" in source.head:
        reason = "a log of SGLang's, as text. Start SGLang with --log-requests-format json --log-requests-level 3"
        return NotATrace(source.name, reason, like_data=True)
    broken = [(f"{source.name}, line {line}", row) for line, row in seen if isinstance(row, RowError)]
    if not broken:
        return NotATrace(source.name, "the file is empty, or has a header and no rows", like_data=False)
    place, error = broken[0]
    if _is_broken_trace(source) and not source.named_by_user:
        if isinstance(error, CutOff) and not source.name.endswith(".json"):
            return NotATrace(place, "its only line is cut off", like_data=True)
        return BrokenTrace(broken)
    return NotATrace(place, str(error), like_data=_looks_like_data(source))
