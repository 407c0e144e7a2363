"""Rows from vLLM's text log, with the fields that its JSON formatter would write."""

import re
from collections.abc import Iterator

from kvsim.ingest._ids import ListScanner
from kvsim.ingest.records.json_text import LOG_PREFIX, CutOff, Record, bounded_line, line_record
from kvsim.ingest.records.row import Row
from kvsim.ingest.sources import Source

_COLOUR = re.compile(rb"\x1b\[[\d;]*m")
_LINE = re.compile(rb"^[^{\n]{0,160}?\b(?:DEBUG|INFO|WARNING) (\d\d-\d\d \d\d:\d\d:\d\d)\S* \S+:\d+\] ", re.M)
_OF_REQUESTS = (b"Received request ", b"Request ", b"Generated response ")
_OF_SETTINGS = (b"non-default args", b"args: ")


def is_vllm_log(head: bytes) -> bool:
    return _LINE.search(_COLOUR.sub(b"", head)) is not None


def vllm_records(source: Source) -> Iterator[Record]:
    """The lines that bear on requests, and all JSON lines: a server writes text until its formatter is set up."""
    number, scanner = 0, ListScanner()
    while line := bounded_line(source, number + 1):
        number += 1
        line = _COLOUR.sub(b"", line)
        if not (found := _LINE.match(line)):
            if line.startswith(b'{"') or LOG_PREFIX.match(line):
                yield number, line_record(line, scanner)
        elif line.startswith(_OF_REQUESTS + _OF_SETTINGS, found.end()):
            message = line[found.end() :].decode(errors="backslashreplace").rstrip()
            if line.endswith(b"\n") or message.endswith(".") or "finish_reason: " in message[-40:]:
                yield number, Row({"asctime": found[1].decode(), "name": "vllm", "message": message})
            else:
                yield number, CutOff("the file ends inside this line")
