"""Reads files into one Trace, and reports what cannot be read or was left out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.errors import TraceError
from kvsim.ingest.detect import BrokenTrace, NotATrace, check_may_be_trace, detect, format_of, text_records
from kvsim.ingest.formats import FORMATS, reader_of
from kvsim.ingest.formats.reader import NoRequest, Reader
from kvsim.ingest.formats.table import TableReader
from kvsim.ingest.records.columnar import frame_records, open_parquet, parquet_records
from kvsim.ingest.records.containers import unwrapped
from kvsim.ingest.records.dates import ORDERS, OtherDateOrder
from kvsim.ingest.records.json_text import CutOff, NotJson, Record
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import Source, as_utf8, can_read_again, open_sources
from kvsim.progress import progress
from kvsim.settings import ReadOptions
from kvsim.specs import unknown
from kvsim.trace.block_size import coarsen
from kvsim.trace.store import METADATA_KEY, read_stored
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from pandas import DataFrame

_FILES_TO_NAME = 5
_LINES_TO_TRY = 1000


def read_files(name: str, paths: Sequence[str | Path], options: ReadOptions) -> Trace:
    def read(reading: _Reading) -> None:
        for source in open_sources(paths):
            reading.is_one_file = source.named and len(paths) == 1
            try:
                reading.read_source(source)
            except NotATrace as error:
                if source.named and (source.head.strip() or source.is_workbook or len(paths) == 1):
                    raise
                reading.pass_over(error)

    return _read(name, options, read, can_read_again(paths))


def read_frame(frame: "DataFrame", options: ReadOptions) -> Trace:
    source = Source("DataFrame", (), True)
    return _read(source.name, options, lambda reading: reading.read_records(source, frame_records(frame), "row"), True)


def _read(name: str, options: ReadOptions, read: Callable[["_Reading"], None], can_repeat: bool) -> Trace:
    date_orders: tuple[str, ...] = ORDERS
    while True:
        try:
            with progress(f"reading {name}", None) as advance:
                reading = _Reading(name, options, date_orders, advance)
                read(reading)
            return reading.finish()
        except OtherDateOrder as found:
            if not can_repeat:
                raise TraceError(
                    f"{name}: only a later date shows the order of day and month, and a pipe cannot be read again. "
                    "Pass it as a file, or write its dates as YYYY-MM-DD"
                ) from None
            date_orders = found.orders


def _has_good_lines(reader: Reader, rest: Iterable[Record]) -> bool:
    """Whether skipping bad lines would leave a trace. It uses the reader up."""
    try:
        for _, row in islice(rest, _LINES_TO_TRY):
            if isinstance(row, Row):
                with suppress(RowError):
                    reader.read(row)
        reader.finish()
    except TraceError as error:
        return not isinstance(error, NoRequest)
    return True


class _Reading:
    def __init__(
        self, name: str, options: ReadOptions, date_orders: tuple[str, ...], advance: Callable[[float], None]
    ) -> None:
        asked = options.format
        if asked and asked not in FORMATS:
            raise TraceError(unknown("format", asked, FORMATS))
        self.name, self.options, self.date_orders, self.advance = name, options, date_orders, advance
        self.forced = reader_of(asked) if asked else None
        self.mapped = tuple(options.columns.items())
        self.is_one_file, self.any_named = True, False
        self.reader: Reader | None = None
        self.stored: tuple[str, Trace] | None = None
        self.passed_over: list[NotATrace] = []
        self.skipped: list[str] = []
        self.cut_off: list[str] = []

    def pass_over(self, error: NotATrace) -> None:
        if isinstance(error, BrokenTrace):
            if not self.options.skip_bad_lines:
                raise error
            self.skipped += [f"{place}: {problem}" for place, problem in error.broken]
        self.passed_over.append(error)

    def read_source(self, source: Source) -> None:
        check_may_be_trace(source)
        if source.head.startswith(b"PAR1"):
            self.read_parquet(source)
        else:
            source = unwrapped(as_utf8(source))
            self.read_records(source, text_records(source, self.mapped))

    def read_parquet(self, source: Source) -> None:
        with open_parquet(source) as file:
            if METADATA_KEY not in (file.schema_arrow.metadata or {}):
                self.read_records(source, parquet_records(file, source), "row")
            elif self.forced and not source.named:
                raise NotATrace(source.name, f"it is a converted trace, not {self.forced.name}", like_data=True)
            elif self.reader or self.stored:
                raise self.mixed(source.name, "kvsim")
            else:
                self.stored = source.name, read_stored(file, self.name, source.name)

    def read_records(self, source: Source, records: Iterator[Record], unit: str = "line") -> None:
        kind, first_rows, every_record = detect(source, records, self.mapped, self.forced)
        reader = self.reader_for(source, kind)
        reader.is_one_file = self.is_one_file
        reader.open(source, unit, first_rows)
        for line, row in every_record:
            reader.builder.line = line
            self.advance(1)
            try:
                if isinstance(row, Row):
                    reader.read(row)
                elif not (reader.among_other_lines and isinstance(row, NotJson)):
                    raise row
            except CutOff:
                self.cut_off.append(reader.here)
            except RowError as error:
                other = format_of(row) if isinstance(row, Row) and not self.forced and not self.mapped else None
                if other and other not in (kind, TableReader):
                    raise self.mixed(reader.here, other.name) from None
                if not self.options.skip_bad_lines:
                    problem = f"{reader.here}: {error}."
                    advice = " (--skip-bad-lines passes over such lines.)" * _has_good_lines(reader, every_record)
                    raise TraceError(problem + advice) from None
                self.skipped.append(f"{reader.here}: {error}")

    def reader_for(self, source: Source, kind: type[Reader]) -> Reader:
        """A table that lies among an agent's logs is more likely the agent's work than its trace."""
        stray = "a table among an agent's logs"
        if self.reader and self.reader.is_agent_log and kind is TableReader and not source.named:
            raise NotATrace(source.name, stray, like_data=True)
        if self.reader and type(self.reader) is TableReader and kind.is_agent_log and not self.any_named:
            self.passed_over += [NotATrace(file.name, stray, like_data=True) for file in self.reader.files]
            self.reader = None
        if self.stored or (self.reader and type(self.reader) is not kind):
            raise self.mixed(source.name, kind.name)
        if self.reader is None:
            self.reader = kind(self.name, self.options)
            self.reader.clock.dates.orders = self.date_orders
        self.any_named |= source.named
        return self.reader

    def mixed(self, place: str, other: str) -> TraceError:
        first = f"{self.reader.name} in {self.reader.files[0].name}" if self.reader else ""
        first = first or f"a converted trace in {self.stored[0] if self.stored else ''}"
        return TraceError(
            f"{place}: a mix of formats, {other} here and {first}. "
            "Their clocks and blocks do not line up: read them apart, or pick one with --format"
        )

    def finish(self) -> Trace:
        self.passed_over.sort(key=lambda error: not error.like_data)
        if self.stored:
            trace = coarsen(self.stored[1], self.options.block_size)
        elif self.reader:
            try:
                trace = self.reader.finish()
            except NoRequest as error:
                raise TraceError(" ".join([str(error), *self.skips()])) from None
        else:
            reasons = "".join(f"\n  {error}" for error in self.passed_over[:_FILES_TO_NAME])
            raise TraceError(f"{self.name}: holds no trace" + (reasons or ", and no file at all"))
        origin = trace.origin
        counts = {
            "bad lines skipped": len(self.skipped),
            "cut-off last lines skipped": len(self.cut_off),
            "files passed over": len(self.passed_over),
        }
        rows = origin.rows | {what: count for what, count in counts.items() if count}
        notes = [f"Passed over {error}." for error in self.passed_over[:_FILES_TO_NAME] if not error.like_data]
        origin = replace(origin, rows=rows, skips=[*origin.skips, *self.skips()], notes=[*origin.notes, *notes])
        return replace(trace, origin=origin)

    def skips(self) -> Iterator[str]:
        if self.skipped:
            yield f"Bad lines skipped: {len(self.skipped):,}. The first is {self.skipped[0]}."
        if self.cut_off:
            yield f"Skipped a last line that is cut off: {'; '.join(self.cut_off[:3])}."
        data = [error for error in self.passed_over if error.like_data]
        yield from (f"Left out {error}." for error in data[:_FILES_TO_NAME])
        if len(data) > _FILES_TO_NAME:
            yield f"Left out {len(data) - _FILES_TO_NAME:,} more files that look like data."
