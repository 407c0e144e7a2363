"""Takes a program's own lines out of the wrapping in which Docker, Kubernetes or journald keeps them."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from kvsim.ingest.records.json_text import bounded_line, too_long
from kvsim.ingest.sources import Source, with_content
from kvsim.trace import limits

_CRI = re.compile(rb"\d{4}-\d\d-\d\dT\S+ (stdout|stderr) ([PF])(?::\S*)?(?: |(?=\r?$))")
_JSON = re.compile(rb'\{(?=.*"(log|MESSAGE)": ?["[])(?=.*"(stream": ?"std(out|err)|__CURSOR|__REALTIME_TIMESTAMP)")')
_DOCKER_KEYS = {"log", "stream", "time", "attrs"}


class _Piece(NamedTuple):
    """A runtime cuts a long line into pieces, between which another stream's may stand."""

    stream: object
    text: bytes
    ends_line: bool


def unwrapped(source: Source) -> Source:
    """The source itself, if it has no such wrapping."""
    first_line = source.head.lstrip().partition(b"\n")[0]
    piece_of = _cri_piece if _CRI.match(first_line) else _json_piece if _JSON.match(first_line) else None
    return with_content(source, _joined(source, piece_of)) if piece_of else source


def _cri_piece(line: bytes) -> _Piece | None:
    found = _CRI.match(line)
    if found is None:
        return None
    return _Piece(found[1], line[found.end() :].rstrip(b"\r\n"), found[2] == b"F" and line.endswith(b"\n"))


def _json_piece(line: bytes) -> _Piece | None:
    try:
        entry = json.loads(line.decode(errors="surrogateescape"))
        given = entry["log"] if "log" in entry else entry["MESSAGE"]
        # journald lists the bytes of a message that has colours.
        text = bytes(given) if isinstance(given, list) else given.encode(errors="surrogateescape")
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None
    if entry.keys() <= _DOCKER_KEYS:
        ends_line = text.endswith(b"\n")
    else:
        # Fluent Bit and Fluentd keep the runtime's tag.
        ends_line = "P" not in (entry.get("_p"), entry.get("logtag")) and "CONTAINER_PARTIAL_MESSAGE" not in entry
    stream = [entry.get(key) for key in ("stream", "CONTAINER_ID", "PRIORITY")]
    return _Piece(str(stream), text.rstrip(b"\r\n") if ends_line else text, ends_line)


def _joined(source: Source, piece_of: Callable[[bytes], _Piece | None]) -> Iterator[bytes]:
    """A line stands where its last piece stood, so that errors name the file's own line numbers."""
    begun: defaultdict[object, bytearray] = defaultdict(bytearray)
    number = 0
    while line := bounded_line(source, number + 1):
        number += 1
        piece = piece_of(line)
        if piece is None:
            yield line
            continue
        begun[piece.stream] += piece.text
        if len(begun[piece.stream]) > limits.MAX_LINE_BYTES:
            raise too_long(source, number)
        yield bytes(begun.pop(piece.stream)) + b"\n" if piece.ends_line else b"\n"
    yield b"\n".join(begun.values())
