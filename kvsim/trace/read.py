"""Reads files into a Trace: detects each one's format, and reports what cannot be read."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path

from kvsim.errors import TraceError
from kvsim.progress import progress
from kvsim.specs import unknown
from kvsim.trace.formats import READERS
from kvsim.trace.formats.reader import Reader, ReadOptions
from kvsim.trace.json_records import CutOff, Record, Unreadable, json_records
from kvsim.trace.rows import Row, RowError
from kvsim.trace.sources import HEAD_BYTES, Source, as_utf8, open_sources
from kvsim.trace.trace import Trace

_ROWS_TO_DETECT = 200
# A file that does not parse is a broken trace, not a stranger, if it holds one of these keys.
_TRACE_KEYS = re.compile(rb'"(hash_?ids|hash_id_scope|sessionId|session_meta|input_length|messages)"\s*:', re.I)


class NotATrace(TraceError):
    """An error for a file that the user named, and a reason to pass over one that was only lying there."""


def read_files(name: str, paths: Sequence[str | Path], options: ReadOptions) -> Trace:
    reading = Reading(name, options)
    with progress(f"reading {name}", None) as reading.advance:
        for source in open_sources(paths):
            try:
                reading.read_source(source)
            except NotATrace as error:
                if source.named and (source.head.strip() or len(paths) == 1):
                    raise
                reading.passed_over.append(error)
    return reading.finish()


def _format_of(row: Row) -> type[Reader] | None:
    for reader in READERS.values():
        try:
            if reader.recognises(row):
                return reader
        except RowError:
            continue
    return None


class Reading:
    def __init__(self, name: str, options: ReadOptions) -> None:
        if options.format and options.format not in READERS:
            raise TraceError(unknown("format", options.format, READERS))
        self.name, self.options = name, options
        self.reader: Reader | None = None
        self.passed_over: list[NotATrace] = []
        self.skipped: list[str] = []
        self.cut_off: list[str] = []
        self.advance = lambda amount: None

    def read_source(self, source: Source) -> None:
        source = as_utf8(source)
        if not source.head.strip() and len(source.head) < HEAD_BYTES:
            raise NotATrace(f"{source.name}: the file is empty")
        if source.head.lstrip()[:1] not in b"{[" and not _TRACE_KEYS.search(source.head):
            raise NotATrace(f"{source.name}: not a trace in any format that kvsim reads")
        self.read_records(source, *self.detect(source, json_records(source)))

    def detect(self, source: Source, records: Iterator[Record]) -> tuple[type[Reader], Iterable[Record]]:
        """The format of the first row that has one, and all the records again."""
        forced = READERS.get(self.options.format or "")
        if forced and source.named:
            return forced, records
        seen: list[Record] = []
        try:
            for line, row in islice(records, _ROWS_TO_DETECT):
                seen.append((line, row))
                if isinstance(row, Row) and (found := _format_of(row)):
                    if forced and found is not forced:
                        raise NotATrace(f"{source.name}: it is {found.name}, not {forced.name}")
                    return found, chain(seen, records)
        except Unreadable as error:
            raise (error if _TRACE_KEYS.search(source.head) else NotATrace(str(error))) from None
        broken = [f"{source.name}, line {line}: {row}" for line, row in seen if isinstance(row, RowError)]
        if broken and _TRACE_KEYS.search(source.head) and not source.named:
            if isinstance(seen[-1][1], CutOff) and source.name.endswith(".jsonl") and len(broken) == 1:
                self.cut_off.append(f"{source.name}, line {seen[-1][0]}")
            elif self.options.skip_bad_lines:
                self.skipped += broken
            else:
                raise TraceError(broken[0])
        if broken:
            raise NotATrace(broken[0])
        if not seen:
            raise NotATrace(f"{source.name}: the file is empty")
        raise NotATrace(f"{source.name}, line {seen[0][0]}: not a trace in any format that kvsim reads")

    def read_records(self, source: Source, kind: type[Reader], records: Iterable[Record]) -> None:
        if self.reader is None:
            self.reader = kind(self.name, self.options)
        reader = self.reader
        if type(reader) is not kind:
            raise self.mixed(source.name, kind)
        reader.open(source)
        for line, row in records:
            reader.builder.line = line
            self.advance(1)
            try:
                if isinstance(row, RowError):
                    raise row
                reader.read(row)
            except CutOff:
                self.cut_off.append(f"{source.name}, line {line}")
            except RowError as error:
                place = f"{source.name}, line {line}"
                other = _format_of(row) if isinstance(row, Row) and not reader.recognises(row) else None
                if other and not self.options.format:
                    raise self.mixed(place, other) from None
                if not self.options.skip_bad_lines:
                    raise TraceError(f"{place}: {error}. (--skip-bad-lines passes over such lines.)") from None
                self.skipped.append(f"{place}: {error}")

    def mixed(self, place: str, other: type[Reader]) -> TraceError:
        assert self.reader
        return TraceError(
            f"{place}: a mix of formats, {other.name} here and {self.reader.name} in {self.reader.files[0][0]}. "
            "Their clocks and blocks do not line up: read them apart, or pick one with --format"
        )

    def finish(self) -> Trace:
        if self.reader is None:
            reasons = "".join(f"\n  {error}" for error in self.passed_over[:5])
            raise TraceError(f"{self.name}: holds no trace" + (reasons or ", and no file at all"))
        reader = self.reader
        if self.skipped:
            reader.rows["bad lines skipped"] = len(self.skipped)
            reader.caveats.append(f"Bad lines skipped: {len(self.skipped):,}. The first is {self.skipped[0]}.")
        if self.cut_off:
            reader.rows["cut-off last lines skipped"] = len(self.cut_off)
            reader.caveats.append(f"Skipped a last line that is cut off: {'; '.join(self.cut_off[:3])}.")
        if self.passed_over:
            reader.rows["files passed over"] = len(self.passed_over)
            reader.notes += [f"Passed over {error}." for error in self.passed_over[:5]]
        return reader.finish()
