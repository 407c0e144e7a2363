"""Reads Mooncake's JSON lines, and the dialects that borrow its field names.

A line is `{"timestamp": 0, "input_length": 1024, "output_length": 50, "hash_ids": [0, 1]}`. kvcache.ai writes epoch
seconds and adds `block_size`. AIPerf adds `session_id`, may give `delay` in place of `timestamp`, and has only the new
turn in a session's later rows.
"""

from functools import lru_cache
from typing import ClassVar

from kvsim.errors import TraceError
from kvsim.ingest.formats.calls import Call, Place
from kvsim.ingest.formats.delays import Delays
from kvsim.ingest.formats.new_turns import join_turns, rows_are_new_turns
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE
from kvsim.ingest.formats.table import TableReader
from kvsim.ingest.records import _batch
from kvsim.ingest.records.columns import TableLayout, UserColumns, layout_of
from kvsim.ingest.records.json_text import Record
from kvsim.ingest.records.row import REQUIRED, Row, RowError, is_empty, plain_key
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.builder import EMPTY_CHAIN
from kvsim.trace.export import MOONCAKE_BLOCK_SIZE
from kvsim.trace.limits import MAX_CHAIN_BLOCKS, MAX_TOKENS

_MOONCAKE_NAMES = {"time": "timestamp", "block_ids": "hash_ids", "input_tokens": "input_length"}
# The plain keys of fields that this reader handles itself, and that are not columns of the table.
_SETTINGS = ("delay", "timeunit", "synthetic")
# Rows that have only these fields can be read in a batch. Most files have nothing else, in millions of rows.
_BATCHABLE_FIELDS = frozenset(["timestamp", "input_length", "output_length", "hash_ids", "block_size", "time_unit"])
# A batch has at most this many rows, and fewer if it would otherwise hold much more than this many ids.
_MAX_BATCH_ROWS = 512
_MAX_BATCH_IDS = 2**18


@lru_cache(maxsize=256)
def _mooncake_layout(names: tuple[str, ...], user_columns: UserColumns, numeric: frozenset[str]) -> TableLayout:
    """Return the layout of a row. For each role, the user's choice wins, then Mooncake's name, then any usual name."""
    user_names = [name for _, name in user_columns]
    unclaimed = set(map(plain_key, names)) - set(map(plain_key, user_names))
    mooncake_columns = {role: name for role, name in _MOONCAKE_NAMES.items() if plain_key(name) in unclaimed}
    column_names = tuple(name for name in names if plain_key(name) not in _SETTINGS or name in user_names)
    return layout_of(column_names, tuple((mooncake_columns | dict(user_columns)).items()), numeric)


class MooncakeReader(TableReader):
    """Reads rows that have block ids under Mooncake's names. They may have any other column of a table too."""

    name = "mooncake"
    usual_time_unit = "ms"
    usual_block_size = MOONCAKE_BLOCK_SIZE
    # Whether a session's later rows are known to hold only the new turn. If not, the rows themselves must show it.
    holds_new_turns: ClassVar[bool] = False

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.delays = Delays(self)
        self.first_without_ids: Place | None = None
        self.has_session_ids = False
        self.has_delays = False

    @staticmethod
    def recognises(row: Row) -> bool:
        if not row.has("input_length") or row.has("time"):
            return False
        if not row.has("hash_ids"):
            return MooncakeReader.is_later_turn(row)
        if row.has("timestamp"):
            return True
        has_other_time = "time" in layout_of(tuple(row.fields)).columns
        return not has_other_time and (row.has("delay") or row.has("session_id"))

    @staticmethod
    def is_later_turn(row: Row) -> bool:
        """Return whether a row looks like a later turn of an AIPerf session, which needs neither a time nor ids."""
        return row.has("session_id", "delay", "input_length")

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self.batch_size = 1

    def read(self, row: Row) -> None:
        self._read_rows([self.builder.line], [row])

    def try_batch(self, records: list[Record]) -> bool:
        groups = _batch.group_records(records)
        if groups is None or len(groups) > 1:
            return False
        lines, rows = groups[0]
        if not self._can_batch(rows[0]):
            return False
        try:
            self._read_rows(lines, rows)
        except (RowError, TraceError):
            return False
        return True

    def _can_batch(self, row: Row) -> bool:
        """Return whether rows with this row's fields can be read together.

        Rows from several files cannot, because each must be checked against the other files' rows.
        """
        return self.is_one_file and not self.user_columns and row.fields.keys() <= _BATCHABLE_FIELDS

    def _read_rows(self, lines: list[int], rows: list[Row]) -> None:
        """Add a request for each row or, if any row is bad, raise and add none.

        Times, lengths and ids are read column by column. All else (the session, the model and so on) is read from
        the first row, so there may be several rows only if `_can_batch` holds for them.
        """
        first = rows[0]
        self.builder.line = lines[0]
        layout = _mooncake_layout(tuple(first.fields), self.user_columns, self.numeric)
        if layout is not self.layout:
            self.check_layout(layout)
        if reasons := self.why_left_out([first], layout):
            self.left_out.update(reasons.values())
            return

        timestamps = self._timestamps(rows, layout)
        timestamp = timestamps[0] if timestamps else None
        call = self.call_in(first, layout, timestamp)
        if layout.others:
            call.extra_columns = {name: values[0] for name, values in self.extra_columns_in([first], layout).items()}
        columns = self._lengths_and_chains(rows, layout, call)
        call.input_tokens = columns["input_tokens"][0]
        chain = columns["lane"][0], columns["length"][0]

        delay = first.value("delay")
        when = str(delay) if timestamp is None else timestamp
        content = when, call.session, chain, call.input_tokens, call.output_tokens
        if self.is_repeat(content, self.request_id(first, layout)):
            return
        call.arrival = self.delays.arrival_of(call.session, first, timestamp)
        self.has_delays = self.has_delays or not is_empty(delay)
        self.synthetic = self.synthetic or ("synthetic" in first.fields and first.value("synthetic") is True)

        self.add(call, chain)
        if len(rows) > 1:
            later = {name: values[1:] for name, values in columns.items()}
            self.add_all(later | {"arrival": timestamps[1:], "line": lines[1:]}, extra_columns={})
            call.arrival = timestamps[-1]
            call.output_tokens = columns["output_tokens"][-1]
        self.delays.note_end(call)

        self.batch_size = 1
        if self._can_batch(first):
            self.batch_size = min(1 + _MAX_BATCH_IDS // (1 + max(columns["length"])), _MAX_BATCH_ROWS)

    def _timestamps(self, rows: list[Row], layout: TableLayout) -> list[int]:
        """Return each row's time in microseconds, or an empty list if the first row has no time."""
        if not self.clock.has_read and rows[0].value("time_unit") == "ms":
            self.clock.forced_unit = self.clock.forced_unit or "ms"
        name = layout.columns.get("time")
        if name is None or is_empty(rows[0].value(name)):
            return []
        return self.times_in(rows, layout, "time")

    def _lengths_and_chains(self, rows: list[Row], layout: TableLayout, call: Call) -> dict[str, list[int]]:
        """Return the rows' token counts and chains, as columns under the Builder's names. `call` is the first row's."""
        ids_name = layout.columns.get("block_ids")
        input_name = layout.columns["input_tokens"]
        if ids_name is None:
            # A turn of a session may have only a length. `join_turns` gives it blocks later.
            if call.session is None:
                raise RowError("hash_ids is missing")
            input_tokens = [rows[0].count(input_name)]
            self.first_without_ids = self.first_without_ids or self.place
            return {"input_tokens": input_tokens, "lane": [EMPTY_CHAIN[0]], "length": [EMPTY_CHAIN[1]]}

        output_name = layout.columns.get("output_tokens")
        output_tokens = _batch.counts(rows, output_name, 0, MAX_TOKENS) if output_name else [0] * len(rows)
        id_lists = _batch.id_lists(rows, ids_name, MAX_CHAIN_BLOCKS)
        if size_name := layout.columns.get("block_size"):
            for size in dict.fromkeys(row.count(size_name, None) for row in rows):
                self.declare_block_size(size)
        input_tokens = _batch.counts(rows, input_name, REQUIRED, MAX_TOKENS)
        namespace = self.namespaces[call.model]
        return {
            "input_tokens": input_tokens,
            "output_tokens": output_tokens,
            "lane": self.interner.insert_all(namespace, id_lists),
            "length": list(map(len, id_lists)),
        }

    def check_layout(self, layout: TableLayout) -> None:
        """Raise if a row lacks a column that it needs. Unlike a table's, the rows need not all have the same."""
        if layout.missing:
            if self.layout is None:
                raise TraceError(f"{self.location}: {layout.problem}")
            raise RowError(f"{layout.missing} is missing")
        needed_roles = ["input_tokens"] if "session" in layout.columns else ["block_ids", "input_tokens"]
        for role in needed_roles:
            if role not in layout.columns:
                raise RowError(f"{_MOONCAKE_NAMES[role]} is missing")
        self.layout = layout
        # By naming the session column, the user says that each row is a whole prompt.
        if plain_key(layout.columns.get("session", "")) == "sessionid" and "session" not in self.options.columns:
            self.has_session_ids = True

    def warn_if_unit_assumed(self) -> None:
        """Add a caveat only if there is a sign of a dialect that writes seconds. Mooncake itself writes ms."""
        may_be_seconds = self.clock.has_fractions or self.declared_block_size
        if self.clock.assumed_unit and may_be_seconds and not self.delays.used:
            self.caveats.append(
                "Timestamps are taken as ms, but other tools write seconds under these names: --time-unit settles it."
            )

    def resolve_block_size(self) -> int:
        """Return the block size, and make whole prompts of rows that hold only a new turn, which needs that size."""
        has_no_ids = self.first_without_ids and not self.builder.column("length").any()
        if has_no_ids:
            self.chosen_block_size = self.options.block_size or DEFAULT_BLOCK_SIZE
        size = super().resolve_block_size()
        if self.holds_new_turns or (self.has_session_ids and rows_are_new_turns(self, size, self.has_delays)):
            join_turns(self, size)
        elif self.first_without_ids:
            raise TraceError(f"{self.describe_place(*self.first_without_ids)}: hash_ids is missing")
        return size


class AIPerfReader(MooncakeReader):
    """Reads the same rows, but always takes a session's later rows as new turns. Only --format aiperf selects it."""

    name = "aiperf"
    holds_new_turns = True

    @staticmethod
    def recognises(row: Row) -> bool:
        return False
