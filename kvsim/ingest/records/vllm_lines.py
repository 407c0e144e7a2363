"""Turns the lines of vLLM's text log into rows, with the fields that its JSON log formatter would write."""

import re
from collections.abc import Iterator

from kvsim.ingest.records.json_text import LOG_PREFIX, CutOff, Record, new_scanner, numbered_lines, parse_line
from kvsim.ingest.records.row import Row
from kvsim.ingest.sources import Source

_COLOUR_CODE = re.compile(rb"\x1b\[[\d;]*m")
# What stands before a message, as in "INFO 03-14 09:26:53 [logger.py:43] ". The group is the time.
_LINE_START = re.compile(rb"^[^{\n]{0,160}?\b(?:DEBUG|INFO|WARNING) (\d\d-\d\d \d\d:\d\d:\d\d)\S* \S+:\d+\] ", re.M)
_REQUEST_MESSAGES = (b"Received request ", b"Request ", b"Generated response ")
_SETTINGS_MESSAGES = (b"non-default args", b"args: ")


def is_vllm_log(head: bytes) -> bool:
    """Return whether the start of a file has a line in the format of vLLM's text log."""
    return _LINE_START.search(_COLOUR_CODE.sub(b"", head)) is not None


def vllm_records(source: Source) -> Iterator[Record]:
    """Yield the text lines about requests and server settings, and every JSON line.

    One log can have both kinds, because a server writes text until its JSON formatter is set up.
    """
    scanner = new_scanner()
    for number, coloured_line in numbered_lines(source):
        line = _COLOUR_CODE.sub(b"", coloured_line)
        start = _LINE_START.match(line)
        if not start:
            if line.startswith(b'{"') or LOG_PREFIX.match(line):
                yield number, parse_line(line, scanner)
        elif line.startswith(_REQUEST_MESSAGES + _SETTINGS_MESSAGES, start.end()):
            message = line[start.end() :].decode(errors="backslashreplace").rstrip()
            is_complete = line.endswith(b"\n") or message.endswith(".") or "finish_reason: " in message[-40:]
            if is_complete:
                yield number, Row({"asctime": start[1].decode(), "name": "vllm", "message": message})
            else:
                yield number, CutOff("the file ends inside this line")
