"""Recovers a program's own output from the log files of Docker, Kubernetes and journald, which wrap each line."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvsim.ingest.records.json_text import numbered_lines, too_long
from kvsim.ingest.sources import Source, with_content
from kvsim.trace import limits

# Kubernetes' container runtime writes a time, the stream, and P for a partial line or F for a full one.
_CRI_PREFIX = re.compile(rb"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) ([PF])(?::\S*)?(?: |(?=\r?$))")
# Docker and journald write a JSON object that has the program's line under "log" or "MESSAGE".
_JSON_WRAPPER = re.compile(
    rb'\{(?=.*"(log|MESSAGE)": ?["[])(?=.*"(stream": ?"std(out|err)|__CURSOR|__REALTIME_TIMESTAMP)")'
)
_DOCKER_KEYS = {"log", "stream", "time", "attrs"}


class _Piece(NamedTuple):
    """All or part of a line. A runtime cuts long lines up, and may write other streams' pieces in between."""

    stream: object
    text: bytes
    ends_line: bool


def unwrapped(source: Source) -> Source:
    """Return a source with only the program's own lines. A source that is not wrapped is returned as it is."""
    first_line = source.head.lstrip().partition(b"\n")[0]
    if _CRI_PREFIX.match(first_line):
        return with_content(source, _join_pieces(source, _cri_piece))
    if _JSON_WRAPPER.match(first_line):
        return with_content(source, _join_pieces(source, _json_piece))
    return source


def _cri_piece(line: bytes) -> _Piece | None:
    """Return the piece in a line of a Kubernetes log, or None if the line is not wrapped."""
    prefix = _CRI_PREFIX.match(line)
    if prefix is None:
        return None
    stream, tag = prefix.groups()
    return _Piece(stream, line[prefix.end() :].rstrip(b"\r\n"), ends_line=tag == b"F" and line.endswith(b"\n"))


def _json_piece(line: bytes) -> _Piece | None:
    """Return the piece in a line of a Docker or journald log, or None if the line is not wrapped."""
    try:
        entry = json.loads(line.decode(errors="surrogateescape"))
        message = entry["log"] if "log" in entry else entry["MESSAGE"]
        # journald writes a message that has colour codes as a list of bytes.
        text = bytes(message) if isinstance(message, list) else message.encode(errors="surrogateescape")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if entry.keys() <= _DOCKER_KEYS:
        ends_line = text.endswith(b"\n")
    else:
        # Fluent Bit and Fluentd pass on the runtime's P tag. journald has a key of its own for partial lines.
        ends_line = "P" not in (entry.get("_p"), entry.get("logtag")) and "CONTAINER_PARTIAL_MESSAGE" not in entry
    stream = [entry.get(key) for key in ("stream", "CONTAINER_ID", "PRIORITY")]
    return _Piece(str(stream), text.rstrip(b"\r\n") if ends_line else text, ends_line)


def _join_pieces(source: Source, piece_of: Callable[[bytes], _Piece | None]) -> Iterator[bytes]:
    """Yield the program's lines, with each stream's pieces joined.

    A line is yielded at its last piece, and a blank line at each earlier one, so that line numbers in error
    messages are still those of the file.
    """
    unfinished: defaultdict[object, bytearray] = defaultdict(bytearray)
    for number, line in numbered_lines(source):
        piece = piece_of(line)
        if piece is None:
            yield line
            continue
        unfinished[piece.stream] += piece.text
        if len(unfinished[piece.stream]) > limits.MAX_LINE_BYTES:
            raise too_long(source, number)
        if piece.ends_line:
            yield bytes(unfinished.pop(piece.stream)) + b"\n"
        else:
            yield b"\n"
    yield b"\n".join(unfinished.values())
