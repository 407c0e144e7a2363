"""Reads files into one Trace: hands each file's rows to the reader of its format, and reports what was left out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.errors import TraceError
from kvsim.ingest.detect import BrokenTrace, NotATrace, check_may_be_trace, detect, format_of, text_records
from kvsim.ingest.formats import FORMATS, reader_of
from kvsim.ingest.formats.reader import NoRequest, Reader
from kvsim.ingest.formats.table import TableReader
from kvsim.ingest.records.columnar import frame_records, open_parquet, parquet_records
from kvsim.ingest.records.columns import is_measurement
from kvsim.ingest.records.containers import unwrapped
from kvsim.ingest.records.dates import ORDERS, OtherDateOrder
from kvsim.ingest.records.json_text import CutOff, NotJson, Record
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import Source, as_utf8, can_read_again, open_sources
from kvsim.progress import progress
from kvsim.settings import ReadOptions
from kvsim.specs import unknown_name_message
from kvsim.trace.block_size import coarsen
from kvsim.trace.store import METADATA_KEY, read_stored
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from pandas import DataFrame

# A message names at most this many of the files that were passed over.
_FILES_TO_NAME = 5
# After a bad line, this many more are tried to see whether --skip-bad-lines would help.
_LINES_TO_TRY = 1000


def read_files(name: str, paths: Sequence[str | Path], options: ReadOptions) -> Trace:
    """Return the trace in these files, folders and archives. `name` is what outputs will call it."""

    def read_inputs(assembler: _TraceAssembler) -> None:
        for source in open_sources(paths):
            assembler.is_one_file = source.named and len(paths) == 1
            try:
                assembler.read_source(source)
            except NotATrace as error:
                # A pattern such as *.jsonl may name an empty file among the others, and that is no mistake.
                is_empty_among_others = len(paths) > 1 and not source.head.strip() and not source.is_workbook
                if source.named and not is_empty_among_others:
                    raise
                assembler.pass_over(error)

    return _read(name, options, read_inputs, can_repeat=can_read_again(paths))


def read_frame(frame: "DataFrame", options: ReadOptions) -> Trace:
    """Return the trace in a pandas DataFrame."""
    source = Source(name="DataFrame", place=(), named=True)

    def read_inputs(assembler: _TraceAssembler) -> None:
        assembler.read_records(source, frame_records(frame), unit="row")

    return _read(source.name, options, read_inputs, can_repeat=True)


def _read(
    name: str, options: ReadOptions, read_inputs: Callable[["_TraceAssembler"], None], *, can_repeat: bool
) -> Trace:
    """Call `read_inputs` and return the trace. Start again if a date shows that day and month were swapped."""
    date_orders: tuple[str, ...] = ORDERS
    while True:
        try:
            with progress(f"reading {name}", None) as advance:
                assembler = _TraceAssembler(name, options, date_orders, advance)
                read_inputs(assembler)
            return assembler.finish()
        except OtherDateOrder as correction:
            if not can_repeat:
                raise TraceError(
                    f"{name}: only a later date shows the order of day and month, and a pipe cannot be read again. "
                    "Pass it as a file, or write its dates as YYYY-MM-DD"
                ) from None
            date_orders = correction.orders


def _has_good_lines(reader: Reader, rest: Iterable[Record]) -> bool:
    """Return whether skipping bad lines would leave any request. The reader is unusable afterwards."""
    try:
        for _, row in islice(rest, _LINES_TO_TRY):
            if isinstance(row, Row):
                with suppress(RowError):
                    reader.read(row)
        reader.finish()
    except TraceError as error:
        return not isinstance(error, NoRequest)
    return True


class _TraceAssembler:
    """One attempt to read a trace's inputs. They must all be in one format, so that one reader gets all their rows."""

    def __init__(
        self, name: str, options: ReadOptions, date_orders: tuple[str, ...], advance: Callable[[float], None]
    ) -> None:
        """`date_orders` are the orders of day and month still possible. `advance` counts rows for the progress bar."""
        if options.format and options.format not in FORMATS:
            raise TraceError(unknown_name_message("format", options.format, FORMATS))
        self.name = name
        self.options = options
        self.date_orders = date_orders
        self.advance = advance
        self.forced = reader_of(options.format) if options.format else None
        self.user_columns = tuple(options.columns.items())
        self.is_one_file = True
        self.has_read_named_file = False
        # The trace comes either from a reader, or whole from a file that `kvsim convert` wrote.
        self.reader: Reader | None = None
        self.converted: Trace | None = None
        self.converted_file = ""
        # What was left out: whole files, bad lines with their errors, and the places of cut-off last lines.
        self.passed_over: list[NotATrace] = []
        self.bad_lines: list[str] = []
        self.cut_off_lines: list[str] = []

    def pass_over(self, error: NotATrace) -> None:
        """Note a file that holds no trace. A broken trace is an error, unless bad lines may be skipped."""
        if isinstance(error, BrokenTrace):
            if not self.options.skip_bad_lines:
                raise error
            self.bad_lines += [f"{place}: {problem}" for place, problem in error.broken]
        self.passed_over.append(error)

    def read_source(self, source: Source) -> None:
        """Read one file, or raise NotATrace."""
        check_may_be_trace(source)
        if source.head.startswith(b"PAR1"):
            self._read_parquet(source)
        else:
            source = unwrapped(as_utf8(source))
            self.read_records(source, text_records(source, self.user_columns), unit="line")

    def _read_parquet(self, source: Source) -> None:
        """Read a Parquet file, which is either a table of requests or a trace that kvsim converted."""
        with open_parquet(source) as file:
            if METADATA_KEY not in (file.schema_arrow.metadata or {}):
                self.read_records(source, parquet_records(file, source), unit="row")
            elif self.forced and not source.named:
                raise NotATrace(source.name, f"it is a converted trace, not {self.forced.name}", like_data=True)
            elif self.reader or self.converted_file:
                raise self._mixed_formats(source.name, "kvsim")
            else:
                self.converted = read_stored(file, self.name, source.name)
                self.converted_file = source.name

    def read_records(self, source: Source, records: Iterator[Record], unit: str) -> None:
        """Detect the format of a file's records, and give them to its reader. `unit` is "line" or "row"."""
        reader_class, first_rows, records = detect(source, records, self.user_columns, self.forced)
        reader = self._reader_for(source, reader_class)
        reader.is_one_file = self.is_one_file
        reader.open(source, unit, first_rows)
        while batch := list(islice(records, reader.batch_size)):
            self.advance(len(batch))
            if len(batch) > 1 and reader.try_batch(batch):
                continue
            # One row at a time, so that an error names its own line.
            unread = iter(batch)
            for line, row in unread:
                reader.builder.line = line
                try:
                    if isinstance(row, Row):
                        reader.read(row)
                    elif not (reader.allows_text_lines and isinstance(row, NotJson)):
                        raise row
                except CutOff:
                    self.cut_off_lines.append(reader.location)
                except RowError as error:
                    self._skip_or_raise(reader, row, error, later_records=chain(unread, records))

    def _skip_or_raise(
        self, reader: Reader, row: Row | RowError, error: RowError, later_records: Iterable[Record]
    ) -> None:
        """Note a bad line if the user allows skipping it, and otherwise raise a TraceError that says where it is."""
        if isinstance(row, Row) and not self.forced and not self.user_columns:
            other_format = format_of(row)
            if other_format and other_format not in (type(reader), TableReader):
                raise self._mixed_formats(reader.location, other_format.name) from None
        problem = f"{reader.location}: {error}"
        if self.options.skip_bad_lines:
            self.bad_lines.append(problem)
        elif _has_good_lines(reader, later_records):
            raise TraceError(f"{problem}. (--skip-bad-lines passes over such lines.)") from None
        else:
            raise TraceError(f"{problem}.") from None

    def _reader_for(self, source: Source, reader_class: type[Reader]) -> Reader:
        """Return the trace's reader, making it for the first file. Raise if this file is in another format."""
        # A table that lies among an agent's logs is more likely the agent's work than its trace, whichever comes first.
        stray_table = "a table among an agent's logs"
        if self.reader and self.reader.is_agent_log and reader_class is TableReader and not source.named:
            raise NotATrace(source.name, stray_table, like_data=True)
        only_unnamed_tables = type(self.reader) is TableReader and not self.has_read_named_file
        if self.reader and only_unnamed_tables and reader_class.is_agent_log:
            self.passed_over += [NotATrace(file.name, stray_table, like_data=True) for file in self.reader.files]
            self.reader = None

        if self.converted_file or (self.reader and type(self.reader) is not reader_class):
            raise self._mixed_formats(source.name, reader_class.name)
        if self.reader is None:
            self.reader = reader_class(self.name, self.options)
            self.reader.clock.dates.orders = self.date_orders
        self.has_read_named_file |= source.named
        return self.reader

    def _mixed_formats(self, place: str, other_format: str) -> TraceError:
        """Return the error for a file or line that is in another format than what was read before it."""
        if self.reader:
            earlier = f"{self.reader.name} in {self.reader.files[0].name}"
        else:
            earlier = f"a converted trace in {self.converted_file}"
        return TraceError(
            f"{place}: a mix of formats, {other_format} here and {earlier}. "
            "Their clocks and blocks do not line up: read them apart, or pick one with --format"
        )

    def finish(self) -> Trace:
        """Return the trace, with a record in its origin of all that was left out."""
        # Files that look like data matter most to the user, so messages name them first.
        self.passed_over.sort(key=lambda error: not error.like_data)
        trace = self._build_trace()
        counts = {
            "bad lines skipped": len(self.bad_lines),
            "cut-off last lines skipped": len(self.cut_off_lines),
            "files passed over": len(self.passed_over),
        }
        notes = [f"Passed over {error}." for error in self.passed_over[:_FILES_TO_NAME] if not error.like_data]
        origin = replace(
            trace.origin,
            rows=trace.origin.rows | {what: count for what, count in counts.items() if count},
            skips=[*trace.origin.skips, *self._describe_skips()],
            notes=[*trace.origin.notes, *notes],
        )
        return replace(trace, origin=origin)

    def _build_trace(self) -> Trace:
        """Return the trace that was read, or raise a TraceError that says why there is none."""
        if self.converted is not None:
            # Up to version 2 of the format, a table's TTFTs were kept as a column of the user's own.
            columns = self.converted.extra_columns
            visible = {name: values for name, values in columns.items() if not is_measurement(name)}
            return coarsen(replace(self.converted, extra_columns=visible), self.options.block_size)
        if self.reader is None:
            reasons = "".join(f"\n  {error}" for error in self.passed_over[:_FILES_TO_NAME])
            raise TraceError(f"{self.name}: holds no trace" + (reasons or ", and no file at all"))
        try:
            return self.reader.finish()
        except NoRequest as error:
            raise TraceError(" ".join([str(error), *self._describe_skips()])) from None

    def _describe_skips(self) -> Iterator[str]:
        """Yield a sentence about each thing left out that may have held requests."""
        if self.bad_lines:
            yield f"Bad lines skipped: {len(self.bad_lines):,}. The first is {self.bad_lines[0]}."
        if self.cut_off_lines:
            yield f"Skipped a last line that is cut off: {'; '.join(self.cut_off_lines[:3])}."
        data_files = [error for error in self.passed_over if error.like_data]
        for error in data_files[:_FILES_TO_NAME]:
            yield f"Left out {error}."
        if len(data_files) > _FILES_TO_NAME:
            yield f"Left out {len(data_files) - _FILES_TO_NAME:,} more files that look like data."
