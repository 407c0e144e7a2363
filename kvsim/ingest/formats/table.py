"""A plain table: a time, and either block ids, token ids, text, or a session and a prompt length."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import hash_blocks
from kvsim.ingest.formats.calls import (
    Call,
    LeftOut,
    generates_no_text,
    is_error,
    is_failure,
    provider_of,
    stop_named,
)
from kvsim.ingest.formats.chat import media_text, render_chat
from kvsim.ingest.formats.prompts import PromptReader
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.columns import TableLayout, is_number, layout_of, numeric_names
from kvsim.ingest.records.row import Row, RowError, decoded, is_empty
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.builder import Chain
from kvsim.trace.trace import SECOND, UNKNOWN, Trace

# A typical call that lasts longer than this is more likely to be in milliseconds.
_PLAUSIBLE_DURATION = 300 * SECOND
_KEY_ROLES = ("salt", "adapter", "image")


class ColumnReader(PromptReader):
    """A reader whose rows may have any of a table's roles, under the usual names or the user's."""

    takes_columns = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.mapped = tuple(options.columns.items())
        self.long_durations = 0

    def time_in(self, row: Row, layout: TableLayout, role: str) -> int:
        name, day = layout.columns[role], layout.columns.get("date")
        if day and ":" in (time := str(row.value(name)).strip())[:3]:
            row = Row({name: f"{str(row.value(day, '')).split('T00:00')[0].removesuffix('00:00:00')} {time}"})
        return self.clock.read(row, name, layout.units.get(role))

    def why_left_out(self, row: Row, layout: TableLayout) -> LeftOut | None:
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
        """All of a row but its prompt."""
        column, call = layout.columns.get, Call(self.place, arrival or 0, UNKNOWN, 0)
        if name := column("output_tokens"):
            call.output_tokens = row.count(name, 0)
        if name := column("session"):
            call.session = row.label(name, None)
        if (name := column("agent")) and not row.is_nested(name):
            call.agent = row.label(name, None)
        if name := column("model"):
            call.model = model = row.label(name)
            call.provider = provider_of(model)
        if name := column("cached_tokens"):
            call.reported = row.count(name, UNKNOWN)
        if name := column("cache_write_tokens"):
            call.written = row.count(name, UNKNOWN)
        if name := column("stop"):
            call.stop = stop_named(row.word(name))
        if name := column("tool"):
            call.tool = _first_name(decoded(row.value(name)))
        if (name := column("hint")) and (
            hint := duration_of(row, name, layout.units.get("hint", "s"), None)
        ) is not None:
            call.hint = hint / SECOND
        if name := column("duration"):
            unit = self.options.duration_unit or layout.units.get("duration")
            call.duration = duration_of(row, name, unit or "s", UNKNOWN)
            self.long_durations += not unit and call.duration > _PLAUSIBLE_DURATION
        # An end is exact, where a duration's unit may be a guess.
        is_sure = call.duration != UNKNOWN and ("duration" in layout.units or "duration" in self.options.columns)
        if (name := column("end")) and arrival is not None and not is_sure and not is_empty(row.value(name)):
            call.duration, self.long_durations = self.time_in(row, layout, "end") - arrival, 0
            if call.duration < 0:
                raise RowError(f"{name} is before the request's start")
        return call

    def complete(self) -> None:
        if self.long_durations > (len(self.builder) + len(self.calls)) / 2:
            raise TraceError(
                f"{self.trace_name}: its durations have no unit, and as seconds most would exceed 5 minutes. "
                "Give --duration-unit ms, or --duration-unit s"
            )
        if self.calls:
            super().complete()


class TableReader(ColumnReader):
    name = "table"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.layout: TableLayout | None = None
        self.numeric: frozenset[str] = frozenset()
        self.not_kept = {"Unnamed: 0"}
        self.cached_and_written: list[tuple[Call, int]] = []
        self.short_of_count = 0

    @staticmethod
    def recognises(row: Row) -> bool:
        return not layout_of(tuple(row.fields)).lack

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self.numeric = numeric_names(first_rows)

    def read(self, row: Row) -> None:
        layout = layout_of(tuple(row.fields), self.mapped, self.numeric)
        if why := self.why_left_out(row, layout):
            self.left_out[why] += 1
            return
        if layout is not self.layout:
            self.check(layout)
        call, content = self.call_in(row, layout, self.time_in(row, layout, "time")), layout.content
        self.add_own_columns(call, row, layout)
        chain: Chain | None = None
        if content == "block_ids":
            chain = self.block_ids(call, row, layout)
        elif content == "token_ids":
            chain = self.token_ids(call, row, layout)
        elif not self.text_or_count(call, row, layout):
            self.left_out[LeftOut.NO_PROMPT] += 1
            return
        call_id = row.word(layout.columns["request_id"]) if "request_id" in layout.columns else None
        prompt = chain or call.prompt or call.model
        if self.is_repeat((call.arrival, call.session, prompt, call.input_tokens, call.output_tokens), call_id):
            return
        if chain:
            self.add(call, chain)
        else:
            self.calls.append(call)

    def check(self, layout: TableLayout) -> None:
        if layout.lack:
            raise RowError(layout.problem) if self.layout else TraceError(f"{self.here}: {layout.problem}")
        self.layout = self.layout or layout
        if layout.content != self.layout.content:
            raise TraceError(
                f"{self.here}: a mix of tables, with {layout.content} here and {self.layout.content} before"
            )

    def add_own_columns(self, call: Call, row: Row, layout: TableLayout) -> None:
        """What separates its chain beside the model, and the numbers that have no role."""
        for role in _KEY_ROLES:
            if (
                role in layout.columns
                and not is_empty(value := decoded(row.value(layout.columns[role])))
                and value != []
            ):
                call.model = call.model, role, media_text(value)[:32]
        for name in layout.others:
            if name not in self.not_kept and not is_empty(value := row.value(name)):
                call.columns = call.columns or {}
                with suppress(ValueError, OverflowError):
                    if is_number(value):
                        call.columns[name] = float(value)
                if name not in call.columns:
                    self.not_kept.add(name)

    def block_ids(self, call: Call, row: Row, layout: TableLayout) -> Chain:
        ids, column = row.ids(layout.columns["block_ids"]), layout.columns.get
        if name := column("block_size"):
            self.declare_block_size(row.count(name, None))
        if name := column("input_tokens"):
            call.input_tokens = row.count(name)
            return self.chain_of(call.model, ids)
        self.declare_block_size(self.declared_block_size or self.options.block_size)
        if not self.declared_block_size:
            raise TraceError(
                f"{self.here}: with ids and no prompt length, the block size is unknown. Give --block-size"
            )
        call.input_tokens = len(ids) * self.declared_block_size
        return self.chain_of(call.model, ids)

    def token_ids(self, call: Call, row: Row, layout: TableLayout) -> Chain:
        ids = row.ids(layout.columns["token_ids"])
        self.chosen_block_size = self.options.block_size or DEFAULT_BLOCK_SIZE
        if name := layout.columns.get("input_tokens"):
            self.short_of_count += row.count(name, 0) > 1.1 * len(ids) + self.chosen_block_size
        call.input_tokens = len(ids)
        return self.chain_of(call.model, hash_blocks(ids, self.chosen_block_size))

    def text_or_count(self, call: Call, row: Row, layout: TableLayout) -> bool:
        """Whether there is a prompt."""
        column = layout.columns.get
        cached = max(call.reported, 0) + (row.count(name, 0) if (name := column("cache_write_tokens")) else 0)
        if layout.content == "input_tokens":
            call.input_tokens = row.count(layout.columns["input_tokens"])
        else:
            count = row.count(name, UNKNOWN) if (name := column("input_tokens")) else UNKNOWN
            # Loggers write 0 for a count that they never got.
            call.input_tokens = count if count or cached else UNKNOWN
            if call.input_tokens == UNKNOWN or row.value(layout.columns["text"]) is not None:
                call.prompt = self.logged_prompt(call.model, self.prompt_tokens(row, layout))
        if cached and call.input_tokens != UNKNOWN:
            self.cached_and_written.append((call, cached))
        return bool(call.input_tokens or cached)

    def prompt_tokens(self, row: Row, layout: TableLayout) -> np.ndarray:
        name = layout.columns["text"]
        system = row.value(layout.columns["system"]) if "system" in layout.columns else None
        value = decoded(given := row.value(name))
        if isinstance(value, list) and value and all(type(item) is int for item in value):
            return Row({name: value}).ids(name)
        # A prompt that only looks like a list, such as "[]", is text.
        if isinstance(value, list) and (not isinstance(given, str) or (value and isinstance(value[0], dict))):
            return self.tokens_of(render_chat(None, system, value))
        return self.tokens_of(f"{system or ''}{row.text(name)}")

    def complete(self) -> None:
        if self.layout is None:
            return
        exceeding = sum(cached > call.input_tokens for call, cached in self.cached_and_written)
        if exceeding > len(self.cached_and_written) / 4:
            self.caveats.append("Cached tokens exceed the input tokens, so the prompt is taken to be their sum.")
            for call, cached in self.cached_and_written:
                call.input_tokens += cached
        if self.short_of_count > len(self.builder) / 2 and "token_ids" not in self.options.columns:
            raise TraceError(
                f"{self.trace_name}: most requests have far fewer token ids than their prompt_tokens, as if cut. "
                f"Log them whole, or replay just these ids with --column token_ids={self.layout.columns['token_ids']}"
            )
        if self.short_of_count:
            self.caveats.append(
                f"{self.short_of_count:,} requests have far fewer token ids than their prompt_tokens: the ids were "
                "cut, or stand for images. Only the ids are replayed."
            )
        super().complete()
        self.notes.append(f"Columns: {', '.join(f'{role} is {name!r}' for role, name in self.layout.columns.items())}.")
        self.doubt_offsets()

    def finish(self) -> Trace:
        trace = super().finish()
        kept = {name: values for name, values in trace.extra_columns.items() if name not in self.not_kept}
        if mixed := [name for name in trace.extra_columns if name not in kept]:
            trace.origin.skips.append(f"Left out columns that mix numbers and text: {', '.join(map(repr, mixed))}.")
        if kept:
            trace.origin.notes.append(f"Kept for policies, as numbers of your own: {', '.join(map(repr, kept))}.")
        return replace(trace, extra_columns=kept)


def _first_name(tools: object) -> str | None:
    tool = next(iter(tools), None) if isinstance(tools, list) else tools
    return None if is_empty(tool) or isinstance(tool, list | dict) else Row({"tool": tool}).label("tool")
