"""Reads plain tables, in which each row has a time and one of: block ids, token ids, text, or a session and a
length.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import hash_blocks
from kvsim.ingest.formats.billing_terms import region_named, service_tier_named
from kvsim.ingest.formats.calls import (
    Call,
    LeftOut,
    generates_no_text,
    is_error,
    is_failure,
    provider_of,
    stop_named,
)
from kvsim.ingest.formats.chat import media_key, render_chat
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.columns import TableLayout, is_number, layout_of, numeric_names
from kvsim.ingest.records.row import Row, RowError, decoded, is_empty
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.builder import Chain
from kvsim.trace.trace import SECOND, UNKNOWN, Trace

# If most durations would be longer than this when read as seconds, they are more likely in milliseconds.
_PLAUSIBLE_DURATION = 300 * SECOND
_PLAUSIBLE_TTFT = 30 * SECOND
# Requests that differ in one of these columns share no block.
_KEY_ROLES = ("salt", "adapter", "image")
# A row's token ids look cut if its prompt count exceeds them by this factor, and by a block more.
_MAX_COUNT_PER_ID = 1.1


class ColumnReader(PromptReader):
    """The base of readers whose rows may have any column of a table, under its usual name or the user's."""

    takes_columns = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.user_columns = tuple(options.columns.items())
        # How many durations without a unit are implausibly long as seconds.
        self.num_long_durations = 0
        # Whether a TTFT was taken to be in seconds because nothing named its unit.
        self.assumed_ttft_unit = False

    def time_in(self, row: Row, layout: TableLayout, role: str) -> int:
        """Return the time in the column with this role, in microseconds."""
        name = layout.columns[role]
        return self.clock.read(self.with_date(row, layout, name), name, layout.units.get(role))

    @staticmethod
    def with_date(row: Row, layout: TableLayout, name: str) -> Row:
        """Return a row whose field `name` has the date too, if the table has the date and the time in two columns."""
        if "date" not in layout.columns:
            return row
        time = str(row.value(name)).strip()
        is_time_of_day = ":" in time[:3]
        if not is_time_of_day:
            return row
        # A date may have been saved as that day's midnight.
        day = str(row.value(layout.columns["date"], "")).split("T00:00")[0].removesuffix("00:00:00")
        return Row({name: f"{day} {time}"})

    def why_left_out(self, row: Row, layout: TableLayout) -> LeftOut | None:
        """Return why a row is not a request to replay, or None if it is one."""
        columns = layout.columns
        if "status" in columns and is_failure(row.word(columns["status"])):
            return LeftOut.FAILED
        if "error" in columns and is_error(row.value(columns["error"])):
            return LeftOut.FAILED
        for role in ("call_type", "model"):
            if role in columns and generates_no_text(row.word(columns[role])):
                return LeftOut.NO_GENERATION
        return None

    def call_in(self, row: Row, layout: TableLayout, arrival: int | None) -> Call:
        """Return a call with everything that a row says except its prompt. `arrival` is None if the row has no time."""
        column = layout.columns.get
        call = Call(place=self.place, arrival=arrival or 0)
        if name := column("output_tokens"):
            call.output_tokens = row.count(name, 0)
        if name := column("session"):
            call.session = row.label(name, None)
        if (name := column("agent")) and not row.is_nested(name):
            call.agent = row.label(name, None)
        if name := column("model"):
            model = row.label(name)
            call.model = model
            call.provider = provider_of(model)
        if name := column("cached_tokens"):
            call.reported_hit_tokens = row.count(name, UNKNOWN)
        if name := column("cache_write_tokens"):
            call.written_tokens = row.count(name, UNKNOWN)
        if name := column("service_tier"):
            call.service_tier = service_tier_named(row.word(name), call.provider)
        if name := column("inference_geo"):
            call.region = region_named(row.word(name))
        if name := column("stop"):
            call.stop = stop_named(row.word(name))
        if name := column("tool"):
            call.tool = _first_tool_name(decoded(row.value(name)))
        if name := column("hint"):
            hint = duration_of(row, name, layout.units.get("hint", "s"), None)
            call.hint = None if hint is None else hint / SECOND
        if name := column("duration"):
            unit = self.options.duration_unit or layout.units.get("duration")
            call.duration = duration_of(row, name, unit or "s", UNKNOWN)
            if not unit and call.duration > _PLAUSIBLE_DURATION:
                self.num_long_durations += 1
        if column("end") and arrival is not None:
            self._use_end_time(call, row, layout)
        if name := column("ttft"):
            unit = layout.units.get("ttft") or self.options.duration_unit
            call.ttft = duration_of(row, name, unit or "s", UNKNOWN)
            self.assumed_ttft_unit = self.assumed_ttft_unit or not unit
        elif (name := column("first_token")) and arrival is not None and not is_empty(row.value(name) or None):
            call.ttft = self.time_in(row, layout, "first_token") - arrival
        return call

    def _use_end_time(self, call: Call, row: Row, layout: TableLayout) -> None:
        """Set the call's duration from the row's end time, which is exact where a duration's unit may be a guess."""
        name = layout.columns["end"]
        trusts_duration = "duration" in layout.units or "duration" in self.options.columns
        if (trusts_duration and call.duration != UNKNOWN) or is_empty(row.value(name)):
            return
        call.duration = self.time_in(row, layout, "end") - call.arrival
        self.num_long_durations = 0
        if call.duration < 0:
            raise RowError(f"{name} is before the request's start")

    def complete(self) -> None:
        """Refuse durations whose unit is in doubt, then add the calls that were kept for later."""
        if self.num_long_durations > (len(self.builder) + len(self.calls)) / 2:
            raise TraceError(
                f"{self.trace_name}: its durations have no unit, and as seconds most would exceed 5 minutes. "
                "Give --duration-unit ms, or --duration-unit s"
            )
        if self.calls:
            super().complete()

    def finish(self) -> Trace:
        """Return the trace, with its TTFTs in the unit that its latencies allow, or without them if none does."""
        trace = super().finish()
        if self.assumed_ttft_unit and _ttfts_are_too_long(trace, _PLAUSIBLE_TTFT):
            trace = replace(trace, ttft=np.where(trace.ttft == UNKNOWN, UNKNOWN, trace.ttft // 1000))
            trace.origin.caveats.append("The TTFTs have no unit, and are taken as ms: as seconds they are too long.")
        if _ttfts_are_too_long(trace, np.inf):
            trace = replace(trace, ttft=np.full(len(trace), UNKNOWN))
            trace.origin.caveats.append(
                "The TTFTs are left out, because most are longer than a whole request. Check their unit."
            )
        return trace


def _ttfts_are_too_long(trace: Trace, limit: float) -> bool:
    """Return whether most TTFTs exceed their request's latency, or `limit` microseconds where the log has none."""
    has_ttft = trace.ttft != UNKNOWN
    # The factor allows for a latency that was rounded, or measured at another place.
    longest = np.where(trace.duration > 0, 2 * trace.duration, limit)
    return bool(has_ttft.any() and (trace.ttft > longest)[has_ttft].mean() > 0.5)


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
        # Each call that reports cache reads or writes, with their sum.
        self.calls_with_cached_tokens: list[tuple[Call, int]] = []
        # How many rows have far fewer token ids than their prompt count.
        self.num_short_id_lists = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        return not layout_of(tuple(row.fields)).lack

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self.numeric = numeric_names(first_rows)

    def read(self, row: Row) -> None:
        layout = layout_of(tuple(row.fields), self.user_columns, self.numeric)
        if reason := self.why_left_out(row, layout):
            self.left_out[reason] += 1
            return
        if layout is not self.layout:
            self.check_layout(layout)
        call = self.call_in(row, layout, self.time_in(row, layout, "time"))
        content = layout.content
        self.add_key_and_extra_columns(call, row, layout)
        chain: Chain | None = None
        if content == "block_ids":
            chain = self.chain_from_block_ids(call, row, layout)
        elif content == "token_ids":
            chain = self.chain_from_token_ids(call, row, layout)
        elif not self.read_text_or_count(call, row, layout):
            self.left_out[LeftOut.NO_PROMPT] += 1
            return
        call_id = self.request_id(row, layout)
        prompt = chain or call.prompt or call.model
        if self.is_repeat((call.arrival, call.session, prompt, call.input_tokens, call.output_tokens), call_id):
            return
        if chain:
            self.add(call, chain)
        else:
            # A chain can be built from text or a count only once the calls are in order of arrival.
            self.calls.append(call)

    @staticmethod
    def request_id(row: Row, layout: TableLayout) -> str | None:
        """Return the row's request id, or None if the table has no such column."""
        return row.word(layout.columns["request_id"]) if "request_id" in layout.columns else None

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

    def add_key_and_extra_columns(self, call: Call, row: Row, layout: TableLayout) -> None:
        """Add the row's salt, adapter and image to the call's cache key, and keep its numbers that have no role."""
        for role in _KEY_ROLES:
            if role in layout.columns:
                value = decoded(row.value(layout.columns[role]))
                if not is_empty(value) and value != []:
                    call.model = call.model, role, media_key(value)
        for name in layout.others:
            if name not in self.dropped_columns and not is_empty(value := row.value(name)):
                call.extra_columns = call.extra_columns or {}
                with suppress(ValueError, OverflowError):
                    if is_number(value):
                        call.extra_columns[name] = float(value)
                if name not in call.extra_columns:
                    self.dropped_columns.add(name)

    def chain_from_block_ids(self, call: Call, row: Row, layout: TableLayout) -> Chain:
        """Return the chain of a row's block ids, and set the call's input tokens."""
        column = layout.columns.get
        ids = row.ids(layout.columns["block_ids"])
        if name := column("block_size"):
            self.declare_block_size(row.count(name, None))
        if name := column("input_tokens"):
            call.input_tokens = row.count(name)
            return self.chain_of(call.model, ids)
        self.declare_block_size(self.declared_block_size or self.options.block_size)
        if not self.declared_block_size:
            raise TraceError(
                f"{self.location}: with ids and no prompt length, the block size is unknown. Give --block-size"
            )
        call.input_tokens = len(ids) * self.declared_block_size
        return self.chain_of(call.model, ids)

    def chain_from_token_ids(self, call: Call, row: Row, layout: TableLayout) -> Chain:
        """Return the chain of a row's token ids cut into blocks, and set the call's input tokens."""
        ids = row.ids(layout.columns["token_ids"])
        self.chosen_block_size = self.options.block_size or DEFAULT_BLOCK_SIZE
        name = layout.columns.get("input_tokens")
        if name and row.count(name, 0) > _MAX_COUNT_PER_ID * len(ids) + self.chosen_block_size:
            self.num_short_id_lists += 1
        call.input_tokens = len(ids)
        return self.chain_of(call.model, hash_blocks(ids, self.chosen_block_size))

    def read_text_or_count(self, call: Call, row: Row, layout: TableLayout) -> bool:
        """Set the call's input tokens and, if the row has text, its prompt. Return False if there was no prompt."""
        cached_tokens = max(call.reported_hit_tokens, 0) + max(call.written_tokens, 0)
        if layout.content == "input_tokens":
            call.input_tokens = row.count(layout.columns["input_tokens"])
        else:
            name = layout.columns.get("input_tokens")
            count = row.count(name, UNKNOWN) if name else UNKNOWN
            # Loggers write 0 for a count that they never got.
            call.input_tokens = count if count or cached_tokens else UNKNOWN
            if call.input_tokens == UNKNOWN or row.value(layout.columns["text"]) is not None:
                call.prompt = self.logged_prompt(call.model, self.prompt_tokens(row, layout))
        if cached_tokens and call.input_tokens != UNKNOWN:
            self.calls_with_cached_tokens.append((call, cached_tokens))
        return bool(call.input_tokens or cached_tokens)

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
        # Anthropic's input count leaves out the cached tokens. That shows when they often exceed it.
        num_exceeding = sum(cached > call.input_tokens for call, cached in self.calls_with_cached_tokens)
        if num_exceeding > len(self.calls_with_cached_tokens) / 4:
            self.caveats.append("Cached tokens exceed the input tokens, so the prompt is taken to be their sum.")
            for call, cached in self.calls_with_cached_tokens:
                call.input_tokens += cached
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

    def finish(self) -> Trace:
        """Return the trace, without the extra columns that turned out to hold text as well as numbers."""
        trace = super().finish()
        kept = {name: values for name, values in trace.extra_columns.items() if name not in self.dropped_columns}
        if mixed := [name for name in trace.extra_columns if name not in kept]:
            trace.origin.skips.append(f"Left out columns that mix numbers and text: {', '.join(map(repr, mixed))}.")
        if kept:
            trace.origin.notes.append(f"Kept for policies, as numbers of your own: {', '.join(map(repr, kept))}.")
        return replace(trace, extra_columns=kept)


def _first_tool_name(tools: object) -> str | None:
    """Return the tool's name in a cell that holds one name or a list of names, or None."""
    tool = next(iter(tools), None) if isinstance(tools, list) else tools
    return None if is_empty(tool) or isinstance(tool, list | dict) else Row({"tool": tool}).label("tool")
