"""Reads files into one Trace: hands each file's rows to the reader of its format, and reports what was left out."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

from kvsim.errors import TraceError
from kvsim.ingest.detect import (
    BrokenTrace,
    NotATrace,
    check_may_be_trace,
    database_records,
    detect,
    format_of,
    text_records,
)
from kvsim.ingest.formats import FORMATS, reader_of
from kvsim.ingest.formats.reader import NoRequest, Reader
from kvsim.ingest.formats.table import TableReader
from kvsim.ingest.records.columnar import frame_records, open_parquet, parquet_records
from kvsim.ingest.records.columns import is_measurement
from kvsim.ingest.records.containers import unwrapped
from kvsim.ingest.records.dates import ORDERS, OtherDateOrder
from kvsim.ingest.records.json_text import CutOff, NotJson, Record
from kvsim.ingest.records.opencode_database import SQLITE_MAGIC
from kvsim.ingest.records.row import Row, RowError
from kvsim.ingest.sources import AGENTS_FOLDERS, Source, as_utf8, can_read_again, open_sources
from kvsim.progress import progress
from kvsim.settings import ReadOptions
from kvsim.specs import unknown_name_message
from kvsim.trace.block_size import MixedBlockSizes, coarsen
from kvsim.trace.builder import legible
from kvsim.trace.combine import combine
from kvsim.trace.store import METADATA_KEY, read_stored
from kvsim.trace.trace import Trace

if TYPE_CHECKING:
    from pandas import DataFrame

# A message names at most this many of the files that were passed over.
_FILES_TO_NAME = 5
# After a bad line, this many more are tried to see whether --skip-bad-lines would help.
_LINES_TO_TRY = 1000


# The parts of a folder's path, as a Source's `place` has them.
_Folder = tuple[int | str, ...]


@dataclass(frozen=True, kw_only=True)
class _Hindsight:
    """What an earlier attempt to read the inputs found out too late to use."""

    # The orders of day and month that are still possible.
    date_orders: tuple[str, ...] = ORDERS
    # The folders that belong to coding agents.
    agent_folders: frozenset[_Folder] = frozenset()
    # The size to cut logs without block ids at, if another source's blocks rule out the default.
    block_size: int | None = None


class _ReadAgain(Exception):
    """The inputs must be read again with `hindsight`. `problem` is the message for a pipe, which cannot be."""

    def __init__(self, hindsight: _Hindsight, problem: str) -> None:
        self.hindsight = hindsight
        self.problem = problem


def read_files(name: str, paths: Sequence[str | Path], options: ReadOptions) -> Trace:
    """Return the trace in these files, folders and archives. `name` is what outputs will call it."""

    def read_inputs(assembler: _TraceAssembler) -> None:
        for source in open_sources(paths):
            assembler.is_one_file = source.named_by_user and len(paths) == 1
            try:
                assembler.read_source(source)
            except NotATrace as error:
                # A pattern such as *.jsonl may name an empty file among the others, and that is no mistake.
                is_empty_among_others = len(paths) > 1 and not source.head.strip() and not source.is_workbook
                if source.named_by_user and not is_empty_among_others:
                    raise
                assembler.pass_over(error)

    try:
        return _read(name, options, read_inputs, can_repeat=can_read_again(paths))
    except MixedBlockSizes:
        if len(paths) == 1 or not can_read_again(paths):
            raise
    # Ids of different block sizes have nothing in common, so each path is a source of its own.
    return combine(name, [_from_file(read_files(name, [path], options), str(path)) for path in paths])


def _from_file(trace: Trace, file: str) -> Trace:
    """Return the trace with `file` noted on its sources, to tell them from others of their format."""
    sources = [replace(source, file=source.file or legible(file)) for source in trace.sources]
    return replace(trace, origin=replace(trace.origin, sources=sources))


def read_frame(frame: "DataFrame", options: ReadOptions) -> Trace:
    """Return the trace in a pandas DataFrame."""
    source = Source(name="DataFrame", path_parts=(), named_by_user=True)

    def read_inputs(assembler: _TraceAssembler) -> None:
        assembler.read_records(source, frame_records(frame), unit="row")

    return _read(source.name, options, read_inputs, can_repeat=True)


def _read(
    name: str, options: ReadOptions, read_inputs: Callable[["_TraceAssembler"], None], *, can_repeat: bool
) -> Trace:
    """Call `read_inputs` and return the trace. Start again if a later input shows how to read an earlier one."""
    hindsight = _Hindsight()
    while True:
        try:
            with progress(f"reading {name}", None) as advance:
                assembler = _TraceAssembler(name, options, hindsight, advance)
                read_inputs(assembler)
            return assembler.finish()
        except OtherDateOrder as correction:
            hindsight = replace(hindsight, date_orders=correction.orders)
            problem = "only a later date shows the order of day and month (YYYY-MM-DD leaves no doubt)"
        except _ReadAgain as correction:
            hindsight = correction.hindsight
            problem = correction.problem
        if not can_repeat:
            raise TraceError(f"{name}: {problem}, and a pipe cannot be read again. Pass it as a file")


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


def _mixed_formats(reader: Reader, other_format: type[Reader]) -> TraceError:
    """Return the error for a line that is in another format than the lines before it in its file."""
    return TraceError(
        f"{reader.location}: a mix of formats in one file, {other_format.name} here and {reader.name} before. "
        "Keep each format in a file of its own, and name them all"
    )


def _agent_folder(log: Source) -> _Folder:
    """Return the folder that an agent's log shows to be the agent's: one such as ~/.claude, or else the log's own."""
    parts = log.path_parts
    depth = next((index + 1 for index, part in enumerate(parts) if part in AGENTS_FOLDERS), len(parts) - 1)
    return parts[:depth]


def _without_measurements(converted: Trace) -> Trace:
    """Return a converted trace without the TTFTs that versions 1 and 2 kept as a column of the user's own."""
    visible = {name: values for name, values in converted.extra_columns.items() if not is_measurement(name)}
    return replace(converted, extra_columns=visible)


def _stray_table(table: Source) -> NotATrace:
    return NotATrace(table.name, "a table among an agent's logs. Name the file to have it read", like_data=True)


class _TraceAssembler:
    """One attempt to read a trace's inputs. Each format has one reader, which gets all the rows in that format."""

    def __init__(
        self, name: str, options: ReadOptions, hindsight: _Hindsight, advance: Callable[[float], None]
    ) -> None:
        """`advance` counts rows for the progress bar."""
        if options.format and options.format not in FORMATS:
            raise TraceError(unknown_name_message("format", options.format, FORMATS))
        self.name = name
        self.options = options
        self.hindsight = hindsight
        self.advance = advance
        self.forced = reader_of(options.format) if options.format else None
        self.user_columns = tuple(options.columns.items())
        self.is_one_file = True
        self.readers: dict[type[Reader], Reader] = {}
        # The traces that `kvsim convert` wrote, which need no reader.
        self.converted: list[Trace] = []
        self.tables: list[Source] = []
        self.agent_folders = set(hindsight.agent_folders)
        # For `_check_is_same_agent`: each reader's name with the field names of a row that it was given.
        self.checked_shapes: set[tuple[str, ...]] = set()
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
        elif source.head.startswith(SQLITE_MAGIC):
            self.read_records(source, database_records(source), unit="row")
        else:
            source = unwrapped(as_utf8(source))
            self.read_records(source, text_records(source, self.user_columns), unit="line")

    def _read_parquet(self, source: Source) -> None:
        """Read a Parquet file, which is either a table of requests or a trace that kvsim converted."""
        with open_parquet(source) as file:
            if METADATA_KEY not in (file.schema_arrow.metadata or {}):
                self.read_records(source, parquet_records(file, source), unit="row")
            elif self.forced and not source.named_by_user:
                raise NotATrace(source.name, f"it is a converted trace, not {self.forced.name}", like_data=True)
            else:
                self.converted.append(_from_file(read_stored(file, self.name, source.name), source.name))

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
                        if reader.is_agent_log:
                            self._check_is_same_agent(reader, row)
                        reader.read(row)
                    elif not (reader.allows_text_lines and isinstance(row, NotJson)):
                        raise row
                except CutOff:
                    self.cut_off_lines.append(reader.location)
                except RowError as error:
                    self._skip_or_raise(reader, row, error, later_records=chain(unread, records))

    def _check_is_same_agent(self, reader: Reader, row: Row) -> None:
        """Raise if a row is from another agent's log, which this reader would skip as a line that is no call."""
        shape = reader.name, *row.fields
        if shape in self.checked_shapes or self.forced:
            return
        self.checked_shapes.add(shape)
        other_format = format_of(row)
        is_other_agent = other_format and other_format.is_agent_log and other_format.name not in reader.resembles
        if other_format and is_other_agent and not reader.recognises(row):
            raise _mixed_formats(reader, other_format)

    def _skip_or_raise(
        self, reader: Reader, row: Row | RowError, error: RowError, later_records: Iterable[Record]
    ) -> None:
        """Note a bad line if the user allows skipping it, and otherwise raise a TraceError that says where it is."""
        if isinstance(row, Row) and not self.forced and not self.user_columns:
            other_format = format_of(row)
            if other_format and other_format.name not in (reader.name, TableReader.name, *reader.resembles):
                raise _mixed_formats(reader, other_format) from None
        problem = f"{reader.location}: {error}"
        if self.options.skip_bad_lines:
            self.bad_lines.append(problem)
        elif _has_good_lines(reader, later_records):
            raise TraceError(f"{problem}. (--skip-bad-lines passes over such lines.)") from None
        else:
            raise TraceError(f"{problem}.") from None

    def _reader_for(self, source: Source, reader_class: type[Reader]) -> Reader:
        """Return the reader of a format, making it for the first file. Raise NotATrace for a stray table."""
        if reader_class is TableReader:
            if self._is_stray(source):
                raise _stray_table(source)
            self.tables.append(
                Source(name=source.name, path_parts=source.path_parts, named_by_user=source.named_by_user)
            )
        elif reader_class.is_agent_log and not source.named_by_user:
            self.agent_folders.add(_agent_folder(source))
        if reader_class not in self.readers:
            options = replace(self.options, block_size=self.options.block_size or self.hindsight.block_size)
            self.readers[reader_class] = reader_class(self.name, options)
            self.readers[reader_class].clock.dates.orders = self.hindsight.date_orders
        return self.readers[reader_class]

    def _is_stray(self, table: Source) -> bool:
        """Return whether a table lies among an agent's logs, where it is more likely the agent's work than a trace."""
        folders = (table.path_parts[:depth] for depth in range(len(table.path_parts)))
        return not table.named_by_user and any(folder in self.agent_folders for folder in folders)

    def _drop_stray_tables(self) -> None:
        """Leave out the tables that were read before the agent's logs that they lie among."""
        strays = [table for table in self.tables if self._is_stray(table)]
        if strays and len(strays) < len(self.tables):
            hindsight = replace(self.hindsight, agent_folders=frozenset(self.agent_folders))
            raise _ReadAgain(hindsight, f"{strays[0].name} turns out to be a table among an agent's logs")
        if strays:
            self.passed_over += map(_stray_table, strays)
            del self.readers[TableReader]

    def finish(self) -> Trace:
        """Return the trace, with a record in its origin of all that was left out."""
        self._drop_stray_tables()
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
        if not self.readers and not self.converted:
            reasons = "".join(f"\n  {error}" for error in self.passed_over[:_FILES_TO_NAME])
            raise TraceError(f"{self.name}: holds no trace" + (reasons or ", and no file at all"))
        if self.user_columns and self.readers and not any(reader.takes_columns for reader in self.readers):
            formats = " and ".join(reader.name for reader in self.readers)
            raise TraceError(f"{self.name}: it is {formats}, whose fields are fixed; leave out --column")

        parts = [coarsen(_without_measurements(trace), self.options.block_size) for trace in self.converted]
        sizes_of_ids = [part.block_size for part in parts]
        without_requests = []
        for reader in self.readers.values():
            if len(self.readers) + len(self.converted) > 1:
                reader.trace_name = reader.files[0].name
            try:
                parts.append(reader.finish())
            except NoRequest as error:
                without_requests.append(str(error))
                continue
            if not reader.chosen_block_size:
                sizes_of_ids.append(parts[-1].block_size)
        if not parts:
            raise TraceError(" ".join([*without_requests, *self._describe_skips()]))
        self._check_default_block_size(parts, sizes_of_ids)
        trace = combine(self.name, parts)
        origin = replace(trace.origin, name=self.name, skips=[*trace.origin.skips, *without_requests])
        return replace(trace, origin=origin)

    def _check_default_block_size(self, parts: list[Trace], sizes_of_ids: list[int]) -> None:
        """Raise _ReadAgain if the parts fit together only if logs without block ids are cut at another size."""
        sizes = [part.block_size for part in parts]
        if math.lcm(*sizes) != max(sizes) and math.lcm(*sizes_of_ids) == max(sizes_of_ids):
            size = max(sizes_of_ids)
            problem = f"one source has blocks of {size} tokens, which --block-size {size} would have told beforehand"
            raise _ReadAgain(replace(self.hindsight, block_size=size), problem)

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
