"""Splits a stream into JSON records. They may be one to a line, the items of an array, or pretty-printed objects."""

import re
from collections.abc import Iterator
from functools import partial
from io import BufferedReader
from typing import cast

from kvsim.errors import TraceError
from kvsim.ingest._ids import ListScanner
from kvsim.ingest.records._nesting import Nesting, may_nest_past
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import CHUNK_BYTES, Source
from kvsim.trace import limits

# A line number, with the row on that line or the reason why there is none.
Record = tuple[int, Row | RowError]

# This many bytes are too few to nest past the limit, or to hold a prompt that is better left undecoded.
_MAX_BYTES_AROUND_IDS = limits.MAX_JSON_DEPTH * 2
_OPENING_BRACE = ord("{")
# The start of an array of objects or arrays. A log line that starts with "[2026-..." does not match.
ARRAY_START = re.compile(rb"\[\s*[{\]\[]")
_NOT_SPACE = re.compile(rb"[^ \t\r\n]")
# What a logger writes before a JSON message: a time, perhaps with a level and a name, or else the name of a
# container, pod or process.
LOG_PREFIX = re.compile(
    rb'^(?:[^{"\n]{0,160}?\d\d:\d\d:\d\d[^{"\n]{0,120}?|[^{"\n]{1,160}?[|\])])'
    rb'(?:\s|\x1b\[[\d;]*m){1,8}(?=\{\s*")',
    re.M,
)


class CutOff(RowError):
    """The file ends inside its last line, as a log does while it is being written."""


class NotJson(RowError):
    """The line is plain text, such as a server prints among its JSON lines."""


class Unreadable(TraceError):
    """The text is too long or too broken to find the next record in."""

    def __init__(self, source: Source, line: int, reason: str) -> None:
        self.place = f"{source.name}, line {line}"
        self.reason = reason
        super().__init__(f"{self.place}: {reason}")


def json_records(source: Source) -> Iterator[Record]:
    """Yield each record with its line number. A broken record is yielded as an error, so the caller can skip it."""
    if _is_one_record_per_line(source.head.lstrip()):
        return _line_records(source)
    return _multiline_records(source)


def _is_one_record_per_line(head: bytes) -> bool:
    """Return whether the start of a file looks like JSON lines, and not like an array or pretty-printed objects."""
    first_line, _, rest = head.partition(b"\n")
    if not first_line.startswith(b"{"):
        return not ARRAY_START.match(head)
    end = Nesting().find_end(first_line)
    if end >= 0:
        return not first_line[end:].lstrip().startswith(b"{")
    # The first object stays open. Either it is pretty-printed, or it is a broken line among JSON lines.
    if not rest.strip():
        return True
    return rest.startswith(b"{") and not first_line.rstrip().endswith((b"[", b"{"))


def too_long(source: Source, line: int) -> Unreadable:
    """Return the error for a line or record that is longer than kvsim will hold in memory."""
    return Unreadable(source, line, f"longer than the limit of {limits.MAX_LINE_BYTES >> 20} MiB")


def _parse(text: bytes | bytearray) -> Row | RowError:
    """Return the row that a JSON object holds, or the error that says what is wrong with the text."""
    if len(text) > limits.MAX_JSON_DEPTH and may_nest_past(text, limits.MAX_JSON_DEPTH):
        nesting = Nesting()
        nesting.find_end(text)
        if nesting.deepest > limits.MAX_JSON_DEPTH:
            return RowError(f"nested deeper than the limit of {limits.MAX_JSON_DEPTH} levels")
    try:
        return Row.parse(text)
    except RowError as error:
        return error


def numbered_lines(source: Source) -> Iterator[tuple[int, bytes]]:
    """Yield each line with its number. Raise Unreadable at a line that is too long to hold."""
    for number, line in enumerate(iter(partial(source.stream.readline, CHUNK_BYTES), b""), start=1):
        yield number, line if len(line) < CHUNK_BYTES else finish_long_line(source, line, number)


def finish_long_line(source: Source, start: bytes, number: int) -> bytes:
    """Read the rest of a line that begins with `start`, and return the whole. Raise Unreadable if it is too long."""
    # A single readline() up to the limit would need twice the limit in memory.
    line = bytearray(start)
    while not line.endswith(b"\n") and (more := source.stream.readline(CHUNK_BYTES)):
        line += more
        if len(line) > limits.MAX_LINE_BYTES:
            raise too_long(source, number)
    return bytes(line)


def _line_records(source: Source) -> Iterator[Record]:
    """Yield a record for each line that is not blank."""
    stream = cast(BufferedReader, source.stream)
    scanner = new_scanner()
    number = 0
    while line := stream.readline(CHUNK_BYTES):
        number += 1
        if len(line) == CHUNK_BYTES:
            line = finish_long_line(source, line, number)
        if line.isspace():
            # Skip all the buffered white space at once, so that a file of blank lines takes no time.
            buffered = stream.peek()
            number += stream.read(len(buffered) - len(buffered.lstrip())).count(b"\n")
        else:
            yield number, parse_line(line, scanner)


def new_scanner() -> ListScanner:
    """Return the scanner that `parse_line` needs. One scanner serves all the lines of a file."""
    return ListScanner(limits.MAX_CHAIN_BLOCKS, _MAX_BYTES_AROUND_IDS)


def parse_line(line: bytes, scanner: ListScanner) -> Row | RowError:
    """Return the row on one line of JSON, or the error that says what is wrong with the line."""
    if fields := scanner.parse_object(line):
        return Row(fields)
    if line[0] != _OPENING_BRACE and (prefix := LOG_PREFIX.match(line)):
        return parse_line(line[prefix.end() :], scanner)
    row = _parse(line)
    return row if isinstance(row, Row) else _classify_error(line, row)


def _classify_error(line: bytes, error: RowError) -> RowError:
    """Return a NotJson or a CutOff if that is why the line did not parse, and otherwise the error itself."""
    if line.startswith((b"```", b"//", b"#")):
        return NotJson("a comment or a code fence is not valid JSON; delete it")
    if not line.lstrip().startswith(b"{"):
        return NotJson(str(error))
    if not line.endswith(b"\n") and _is_unfinished(line):
        return CutOff(f"the file ends inside this line: {error}")
    return error


def _is_unfinished(line: bytes) -> bool:
    """Return whether the line opens an object and ends before closing it."""
    nesting = Nesting()
    return nesting.find_end(line) < 0 and nesting.deepest <= limits.MAX_JSON_DEPTH


def _multiline_records(source: Source) -> Iterator[Record]:
    """Yield each object of an array, or of a series of objects, with the line on which it starts."""
    line = 1
    in_array = False
    # The text so far of the object being read, or None between objects.
    record: bytearray | None = None
    nesting = Nesting()
    while chunk := source.stream.read(CHUNK_BYTES):
        position = 0
        while position < len(chunk):
            if record is None:
                next_token = _NOT_SPACE.search(chunk, position)
                stop = next_token.start() if next_token else len(chunk)
                line += chunk.count(b"\n", position, stop)
                character = chunk[stop : stop + 1]
                if character == b"{":
                    record = bytearray()
                    nesting = Nesting()
                    position = stop
                    continue
                if character and character not in (b",]" if in_array else b"["):
                    raise Unreadable(source, line, "expected a JSON object")
                if character in (b"[", b"]"):
                    in_array = not in_array
                position = stop + 1
                continue
            end = nesting.find_end(chunk, position)
            stop = len(chunk) if end < 0 else end
            record += chunk[position:stop]
            if len(record) > limits.MAX_LINE_BYTES:
                raise too_long(source, line)
            position = stop
            if end >= 0:
                yield line, _parse(record)
                line += record.count(b"\n")
                record = None
    if record is not None or in_array:
        # This cannot be skipped like a bad row: an open bracket may have swallowed any number of records.
        problem = _parse(record) if record else "the array never closes"
        raise Unreadable(source, line, str(problem))
