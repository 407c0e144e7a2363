"""Splits a stream into JSON records: one a line, the items of an array, or pretty-printed objects."""

import re
from collections.abc import Iterator
from io import BufferedReader
from typing import cast

import msgspec
import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import ListScanner
from kvsim.ingest.records._nesting import Nesting, may_nest_past
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import CHUNK_BYTES, Source
from kvsim.trace import limits

Record = tuple[int, Row | RowError]
# Too few bytes to nest past the limit, or to hold a prompt that is better left undecoded.
_SHORT_REST = limits.MAX_JSON_DEPTH * 2
_decode = msgspec.json.Decoder().decode
_ID_LISTS = (b"hash_ids", b"block_ids", b"input_ids", b"token_ids")
_BEFORE_IDS = tuple(b'"%b":%b' % (name, space) for name in _ID_LISTS for space in (b"", b" "))
_BRACE = ord("{")
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
# What stands before a message: a time, and perhaps a level and a name; or the name of a container, pod or process.
LOG_PREFIX = re.compile(
    rb'^(?:[^{"\n]{0,160}?\d\d:\d\d:\d\d[^{"\n]{0,120}?|[^{"\n]{1,160}?[|\])])'
    rb'(?:\s|\x1b\[[\d;]*m){1,8}(?=\{\s*")',
    re.M,
)


class CutOff(RowError):
    """The file ends inside its last line, as a log does while it is being written."""


class NotJson(RowError):
    """A line of plain text, as a server writes among its JSON lines."""


class Unreadable(TraceError):
    """The text is too long or too broken to find the next record in."""

    def __init__(self, source: Source, line: int, reason: str) -> None:
        self.place, self.reason = f"{source.name}, line {line}", reason
        super().__init__(f"{self.place}: {reason}")


def json_records(source: Source) -> Iterator[Record]:
    """Each record with its line number. A broken one comes as its error, so that the caller may skip it."""
    return _documents(source) if _spans_lines(source.head.lstrip()) else _lines(source)


def _spans_lines(head: bytes) -> bool:
    first, _, rest = head.partition(b"\n")
    if not first.startswith(b"{"):
        return re.match(rb"\[\s*[{\]\[]", head) is not None
    closed_at = Nesting().close(first)
    if closed_at >= 0:
        return first[closed_at:].lstrip().startswith(b"{")
    return bool(rest.strip()) and (first.rstrip().endswith((b"[", b"{")) or not rest.startswith(b"{"))


def too_long(source: Source, line: int) -> Unreadable:
    return Unreadable(source, line, f"longer than the limit of {limits.MAX_LINE_BYTES >> 20} MiB")


def _parse(text: bytes | bytearray) -> Row | RowError:
    if len(text) > limits.MAX_JSON_DEPTH and may_nest_past(text, limits.MAX_JSON_DEPTH):
        nesting = Nesting()
        nesting.close(text)
        if nesting.deepest > limits.MAX_JSON_DEPTH:
            return RowError(f"nested deeper than the limit of {limits.MAX_JSON_DEPTH} levels")
    try:
        return Row.parse(text)
    except RowError as error:
        return error


def _parse_around_ids(line: bytes, scanner: ListScanner) -> Row | None:
    """Ids are nearly all of a line that has them, so they are read once, and the JSON parser gets only the rest."""
    start = line.find(b"[", 0, _SHORT_REST)
    if start < 0 or not line.endswith(_BEFORE_IDS, 0, start):
        return None
    stop = line.find(b"]", start) + 1
    if len(line) - stop > _SHORT_REST or (ids := scanner.scan(line[start:stop], limits.MAX_CHAIN_BLOCKS)) is None:
        return None
    try:
        fields = _decode(line[:start] + b"[]" + line[stop:])
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    name = line[:start].rsplit(b'"', 2)[1].decode()
    if line.count(b"{", 0, start) != 1 or fields.get(name) != []:
        return None
    fields[name] = np.frombuffer(ids, np.uint64)
    return Row(fields)


def bounded_line(source: Source, number: int) -> bytes:
    """The next line; empty at the end."""
    line = source.stream.readline(CHUNK_BYTES)
    if len(line) < CHUNK_BYTES:
        return line
    # One readline with the limit would hold twice that much.
    long = bytearray(line)
    while not long.endswith(b"\n") and (more := source.stream.readline(CHUNK_BYTES)):
        long += more
        if len(long) > limits.MAX_LINE_BYTES:
            raise too_long(source, number)
    return bytes(long)


def _lines(source: Source) -> Iterator[Record]:
    stream, number, next_offer, scanner = cast(BufferedReader, source.stream), 0, 0, ListScanner()
    while line := bounded_line(source, number + 1):
        number += 1
        if line.isspace():
            ahead = stream.peek()
            number += stream.read(len(ahead) - len(ahead.lstrip())).count(b"\n")
            continue
        yield number, line_record(line, scanner)
        if source.take_lines and number >= next_offer:
            lines, size = source.take_lines(ahead := stream.peek(), number + 1)
            stream.read(size)
            number += lines
            next_offer = 0 if lines else number + ahead.count(b"\n")


def line_record(line: bytes, scanner: ListScanner) -> Row | RowError:
    if line[0] != _BRACE and (prefix := LOG_PREFIX.match(line)):
        line = line[prefix.end() :]
    row = _parse_around_ids(line, scanner) or _parse(line)
    if isinstance(row, RowError) and not line.lstrip().startswith(b"{"):
        is_remark = line.startswith((b"```", b"//", b"#"))
        return NotJson("a comment or a code fence is not valid JSON; delete it" if is_remark else str(row))
    if isinstance(row, RowError) and not line.endswith(b"\n") and _is_unfinished(line):
        return CutOff(f"the file ends inside this line: {row}")
    return row


def _is_unfinished(line: bytes) -> bool:
    nesting = Nesting()
    return nesting.close(line) < 0 and nesting.deepest <= limits.MAX_JSON_DEPTH


def _documents(source: Source) -> Iterator[Record]:
    line, in_array = 1, False
    record: bytearray | None = None
    nesting = Nesting()
    while chunk := source.stream.read(CHUNK_BYTES):
        at = 0
        while at < len(chunk):
            if record is None:
                found = _NOT_SPACE.search(chunk, at)
                stop = found.start() if found else len(chunk)
                line += chunk.count(b"\n", at, stop)
                mark, at = chunk[stop : stop + 1], stop
                if mark == b"{":
                    record, nesting = bytearray(), Nesting()
                    continue
                if mark and mark not in (b",]" if in_array else b"["):
                    raise Unreadable(source, line, "expected a JSON object")
                in_array, at = in_array ^ (mark in (b"[", b"]")), at + 1
                continue
            closed_at = nesting.close(chunk, at)
            stop = len(chunk) if closed_at < 0 else closed_at
            record += chunk[at:stop]
            if len(record) > limits.MAX_LINE_BYTES:
                raise too_long(source, line)
            at = stop
            if closed_at >= 0:
                yield line, _parse(record)
                line, record = line + record.count(b"\n"), None
    if record is not None or in_array:
        # Not a row to skip: an open bracket may have swallowed any number of records.
        problem = _parse(record) if record else "the array never closes"
        raise Unreadable(source, line, str(problem))
