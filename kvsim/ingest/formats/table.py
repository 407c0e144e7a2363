"""Reads plain tables, in which each row has a time and one of: block ids, token ids, text, or a session and a
length.
"""

import math
from array import array
from collections import Counter
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress, takewhile
from typing import Any, cast

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import hash_blocks
from kvsim.ingest.formats.calls import CallColumns, LeftOut, LoggedAnswer, LoggedPrompt, call_at
from kvsim.ingest.formats.chat import media_key, render_chat
from kvsim.ingest.formats.column_reader import ColumnReader
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE
from kvsim.ingest.records import _batch
from kvsim.ingest.records.columns import TableLayout, is_number, layout_of, numeric_names
from kvsim.ingest.records.json_text import Record
from kvsim.ingest.records.row import REQUIRED, Row, RowError, decoded, is_empty
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.limits import MAX_TOKENS
from kvsim.trace.trace import UNKNOWN, Trace

# How many rows are read at once. A larger batch is slower, because it no longer fits the processor's cache.
_BATCH_ROWS_OF_COUNTS = 256
_BATCH_ROWS_OF_PROMPTS = 32
# Requests that differ in one of these columns share no block.
_KEY_ROLES = ("salt", "adapter", "image")
# A row's token ids look cut if its prompt count exceeds them by this factor, and by a block more.
_MAX_COUNT_PER_ID = 1.1


@dataclass(kw_only=True)
class _ParsedRows:
    """Rows of one layout that have been read without an error, and are not yet part of the trace."""

    layout: TableLayout
    lines: list[int]
    rows: list[Row]
    calls: CallColumns = field(default_factory=dict)
    left_out: Counter[LeftOut] = field(default_factory=Counter)
    # How many of the rows have far fewer token ids than their prompt count.
    num_short_id_lists: int = 0

    def keep(self, is_kept: list[bool]) -> None:
        """Drop the rows for which `is_kept` is False."""
        self.lines = list(compress(self.lines, is_kept))
        self.rows = list(compress(self.rows, is_kept))
        self.calls = {name: list(compress(values, is_kept)) for name, values in self.calls.items()}

    def column(self, name: str, default: object) -> list[Any]:
        """Return one of the calls' columns, or `default` for every row if the table lacks it."""
        return self.calls.get(name) or [default] * len(self.rows)

    def cached_tokens(self) -> list[int]:
        """Return what each call says that the provider's cache read and wrote, in all."""
        if "reported_hit_tokens" not in self.calls and "written_tokens" not in self.calls:
            return [0] * len(self.rows)
        counts = np.array([self.column("reported_hit_tokens", 0), self.column("written_tokens", 0)])
        cached_tokens: list[int] = np.maximum(counts, 0).sum(axis=0).tolist()
        return cached_tokens


class TableReader(ColumnReader):
    """Reads a table with one request in each row, from CSV, JSON, Parquet or a DataFrame."""

    name = "table"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.layout: TableLayout | None = None
        # The columns of the current file that hold numbers, although their names could also mean text.
        self.numeric: frozenset[str] = frozenset()
        # The columns without a role that policies will not see: any that holds text, and the index that pandas saves.
        self.dropped_columns = {"Unnamed: 0"}
        # The dropped columns in which a number came before the first text.
        self.mixed_columns: set[str] = set()
        # For each request of a table without ids: what it reports that the cache read and wrote, in all.
        self.cached_tokens = array("q")
        # How many rows have far fewer token ids than their prompt count.
        self.num_short_id_lists = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        return not layout_of(tuple(row.fields)).lack

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self.numeric = numeric_names(first_rows)

    def read(self, row: Row) -> None:
        self._add(self._parse([self.builder.line], [row]))

    def try_batch(self, records: list[Record]) -> bool:
        groups = _batch.group_records(records)
        if groups is None:
            return False
        try:
            parsed = [self._parse(lines, rows) for lines, rows in groups]
        except (RowError, TraceError):
            return False
        for rows in parsed:
            self._add(rows)
        return True

    def _parse(self, lines: list[int], rows: list[Row]) -> _ParsedRows:
        """Read rows that have the same field names, or raise if any is bad. Nothing is added to the trace yet."""
        layout = layout_of(tuple(rows[0].fields), self.user_columns, self.numeric)
        parsed = _ParsedRows(layout=layout, lines=lines, rows=rows)
        if reasons := self.why_left_out(rows, layout):
            parsed.left_out.update(reasons.values())
            parsed.keep([index not in reasons for index in range(len(rows))])
        if not parsed.rows:
            return parsed
        if layout is not self.layout:
            self.check_layout(layout)
        parsed.calls = self.calls_in(parsed.rows, layout, self.times_in(parsed.rows, layout, "time"))
        if layout.content == "block_ids":
            self._read_block_ids(parsed)
        elif layout.content == "token_ids":
            self._read_token_ids(parsed)
        else:
            self._read_text_or_counts(parsed)
        return parsed

    def _add(self, parsed: _ParsedRows) -> None:
        """Add parsed rows to the trace, except those that were read before."""
        self.left_out.update(parsed.left_out)
        self.num_short_id_lists += parsed.num_short_id_lists
        self._drop_repeats(parsed)
        if not parsed.rows:
            return
        content = parsed.layout.content
        self.batch_size = _BATCH_ROWS_OF_COUNTS if content == "input_tokens" else _BATCH_ROWS_OF_PROMPTS
        extra_columns = self.extra_columns_in(parsed.rows, parsed.layout)
        if content in ("block_ids", "token_ids"):
            self.add_all(parsed.calls | {"line": parsed.lines}, extra_columns)
            return
        # A chain can be built from text or a count only once the calls are in order of arrival.
        self.cached_tokens.extend(parsed.cached_tokens())
        if content == "input_tokens":
            self.add_counted(parsed.calls | {"line": parsed.lines}, extra_columns)
            return
        for index, line in enumerate(parsed.lines):
            call = call_at(parsed.calls, index, (self.builder.file, line))
            call.extra_columns = {name: values[index] for name, values in extra_columns.items()} or None
            if call.prompt:
                call.answers = self.answers_in(parsed.rows[index], call.prompt)
            self.calls.append(call)

    def answers_in(self, row: Row, prompt: LoggedPrompt) -> tuple[LoggedAnswer, ...]:
        """Return the `answers` of a row's call. A plain table has none."""
        return ()

    def _drop_repeats(self, parsed: _ParsedRows) -> None:
        """Drop the rows that `is_repeat` finds to have been read before."""
        if not parsed.rows or (self.is_one_file and "request_id" not in parsed.layout.columns):
            return
        fields = {"session": None, "model": "", "prompt": None, "lane": 0, "length": 0, "output_tokens": 0}
        columns = [parsed.column(name, default) for name, default in fields.items()]
        contents = zip(parsed.calls["arrival"], parsed.calls["input_tokens"], *columns, strict=True)
        is_new = [
            not self.is_repeat(content, self.request_id(row, parsed.layout))
            for content, row in zip(contents, parsed.rows, strict=True)
        ]
        if not all(is_new):
            parsed.keep(is_new)

    @staticmethod
    def request_id(row: Row, layout: TableLayout) -> str | None:
        """Return the row's request id, or None if the table has no such column."""
        return row.keyword(layout.columns["request_id"]) if "request_id" in layout.columns else None

    def check_layout(self, layout: TableLayout) -> None:
        """Raise if a row lacks a column that it needs, or describes its prompt in another way than the first row."""
        if layout.lack:
            if self.layout is None:
                raise TraceError(f"{self.location}: {layout.problem}")
            raise RowError(layout.problem)
        self.layout = self.layout or layout
        if layout.content != self.layout.content:
            raise TraceError(
                f"{self.location}: a mix of tables, with {layout.content} here and {self.layout.content} before"
            )

    def calls_in(self, rows: list[Row], layout: TableLayout, arrivals: list[int] | None) -> CallColumns:
        """Return the rows' calls, with any salt, adapter and image added to each one's cache key."""
        calls = super().calls_in(rows, layout, arrivals)
        for role in _KEY_ROLES:
            if role in layout.columns:
                parts = _batch.per_cell(rows, layout.columns[role], _part_of_key)
                keys = zip(calls.get("model", [""] * len(rows)), parts, strict=True)
                calls["model"] = [key if part is None else (key, role, part) for key, part in keys]
        return calls

    def extra_columns_in(self, rows: list[Row], layout: TableLayout) -> dict[str, list[float]]:
        """Return the rows' numbers that have no role, by column. A column that holds any text is dropped for good."""
        columns = {}
        for name in layout.others:
            if name in self.dropped_columns:
                continue
            values: Sequence[float | None] = _batch.numbers(rows, name) or _batch.per_cell(rows, name, _number_in)
            numbers = list(takewhile(lambda value: value is not None, values))
            has_numbers = not all(math.isnan(number or 0) for number in numbers)
            if len(numbers) < len(values):
                self.dropped_columns.add(name)
                if has_numbers:
                    self.mixed_columns.add(name)
            elif has_numbers:
                columns[name] = cast(list[float], numbers)
        return columns

    def _read_block_ids(self, parsed: _ParsedRows) -> None:
        """Set the calls' chains from their block ids, and their input tokens."""
        column = parsed.layout.columns.get
        id_lists = [row.ids(parsed.layout.columns["block_ids"]) for row in parsed.rows]
        if name := column("block_size"):
            for row in parsed.rows:
                self.declare_block_size(row.count(name, None))
        if name := column("input_tokens"):
            parsed.calls["input_tokens"] = _batch.counts(parsed.rows, name, REQUIRED, MAX_TOKENS)
        else:
            self.declare_block_size(self.declared_block_size or self.options.block_size)
            if not self.declared_block_size:
                raise TraceError(
                    f"{self.location}: with ids and no prompt length, the block size is unknown. Give --block-size"
                )
            parsed.calls["input_tokens"] = [len(ids) * self.declared_block_size for ids in id_lists]
        self._set_chains(parsed, id_lists)

    def _read_token_ids(self, parsed: _ParsedRows) -> None:
        """Set the calls' chains from their token ids cut into blocks, and their input tokens."""
        block_size = self.options.block_size or DEFAULT_BLOCK_SIZE
        self.chosen_block_size = block_size
        id_lists = [row.ids(parsed.layout.columns["token_ids"]) for row in parsed.rows]
        lengths = list(map(len, id_lists))
        if name := parsed.layout.columns.get("input_tokens"):
            counts = zip(_batch.counts(parsed.rows, name, 0, MAX_TOKENS), lengths, strict=True)
            parsed.num_short_id_lists = sum(count > _MAX_COUNT_PER_ID * length + block_size for count, length in counts)
        parsed.calls["input_tokens"] = lengths
        self._set_chains(parsed, [hash_blocks(ids, block_size) for ids in id_lists])

    def _set_chains(self, parsed: _ParsedRows, id_lists: list[np.ndarray]) -> None:
        chains = list(map(self.chain_of, parsed.column("model", ""), id_lists))
        parsed.calls["lane"] = [lane for lane, _ in chains]
        parsed.calls["length"] = [length for _, length in chains]

    def _read_text_or_counts(self, parsed: _ParsedRows) -> None:
        """Set the calls' input tokens and, if the rows have text, their prompts. Drop the rows with no prompt."""
        layout = parsed.layout
        name = layout.columns.get("input_tokens")
        if layout.content == "input_tokens":
            counts = _batch.counts(parsed.rows, layout.columns["input_tokens"], REQUIRED, MAX_TOKENS)
            parsed.calls["input_tokens"] = counts
            if not all(counts):
                has_prompt = [
                    bool(count or cached) for count, cached in zip(counts, parsed.cached_tokens(), strict=True)
                ]
                parsed.left_out.update([LeftOut.NO_PROMPT] * has_prompt.count(False))
                parsed.keep(has_prompt)
            return
        parsed.calls["input_tokens"] = []
        parsed.calls["prompt"] = []
        for row, key, cached in zip(parsed.rows, parsed.column("model", ""), parsed.cached_tokens(), strict=True):
            count = row.count(name, UNKNOWN) if name else UNKNOWN
            # Loggers write 0 for a count that they never got.
            count = count if count or cached else UNKNOWN
            has_text = count == UNKNOWN or row.value(layout.columns["text"]) is not None
            parsed.calls["input_tokens"].append(count)
            parsed.calls["prompt"].append(
                self.logged_prompt(key, self.prompt_tokens(row, layout)) if has_text else None
            )

    def prompt_tokens(self, row: Row, layout: TableLayout) -> np.ndarray:
        """Return the tokens of a row's text column, which may hold text, chat messages or token ids."""
        name = layout.columns["text"]
        system = row.value(layout.columns["system"]) if "system" in layout.columns else None
        cell = row.value(name)
        value = decoded(cell)
        if isinstance(value, list):
            if value and all(type(item) is int for item in value):
                return Row({name: value}).ids(name)
            # Text that only looks like a list, such as "[]", is still text.
            if not isinstance(cell, str) or (value and isinstance(value[0], dict)):
                return self.tokens_of(render_chat(None, system, value))
        return self.tokens_of(f"{system or ''}{row.text(name)}")

    def complete(self) -> None:
        """Settle what only the whole table shows about its counts, then add the calls."""
        if self.layout is None:
            return
        self._add_cached_tokens_if_left_out()
        if self.num_short_id_lists > len(self.builder) / 2 and "token_ids" not in self.options.columns:
            raise TraceError(
                f"{self.trace_name}: most requests have far fewer token ids than their prompt_tokens, as if cut. "
                f"Log them whole, or replay just these ids with --column token_ids={self.layout.columns['token_ids']}"
            )
        if self.num_short_id_lists:
            self.caveats.append(
                f"{self.num_short_id_lists:,} requests have far fewer token ids than their prompt_tokens: the ids were "
                "cut, or stand for images. Only the ids are replayed."
            )
        super().complete()
        roles = ", ".join(f"{role} is {name!r}" for role, name in self.layout.columns.items())
        self.notes.append(f"Columns: {roles}.")
        self.warn_if_unit_assumed()

    def _add_cached_tokens_if_left_out(self) -> None:
        """Add the cached tokens to the input counts if they often exceed them, as they do in Anthropic's counts."""
        cached = np.frombuffer(self.cached_tokens, np.int64)
        if not cached.any():
            return
        # Calls with text are not in the builder yet.
        counts = (
            np.array([call.input_tokens for call in self.calls]) if self.calls else self.builder.column("input_tokens")
        )
        has_both = (cached > 0) & (counts != UNKNOWN)
        if np.count_nonzero(has_both & (cached > counts)) > np.count_nonzero(has_both) / 4:
            self.caveats.append("Cached tokens exceed the input tokens, so the prompt is taken to be their sum.")
            counts[has_both] += cached[has_both]
            for call, count in zip(self.calls, counts.tolist(), strict=False):
                call.input_tokens = count

    def finish(self) -> Trace:
        """Return the trace, without the extra columns that turned out to hold text as well as numbers."""
        trace = super().finish()
        kept = {name: values for name, values in trace.extra_columns.items() if name not in self.dropped_columns}
        if mixed := sorted(self.mixed_columns | (trace.extra_columns.keys() - kept.keys())):
            trace.origin.skips.append(f"Left out columns that mix numbers and text: {', '.join(map(repr, mixed))}.")
        if kept:
            trace.origin.notes.append(f"Kept for policies, as numbers of your own: {', '.join(map(repr, kept))}.")
        return replace(trace, extra_columns=kept)


def _part_of_key(row: Row, name: str) -> Hashable:
    """Return what a cell with a salt, an adapter or an image adds to a cache key, or None if it is empty."""
    value = decoded(row.value(name))
    return None if is_empty(value) or value == [] else media_key(value)


def _number_in(row: Row, name: str) -> float | None:
    """Return the number in a cell of the user's own, NaN if the cell is empty, or None if it holds anything else."""
    value = row.value(name)
    if is_empty(value):
        return math.nan
    with suppress(ValueError, OverflowError):
        if is_number(value):
            return float(value)
    return None
