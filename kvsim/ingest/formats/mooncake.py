"""Mooncake's JSON lines, and the dialects that borrow its field names.

kvcache.ai writes epoch seconds and `block_size`. AIPerf adds `session_id`, may give `delay` for `timestamp`, and
in a session's later rows has only the new turn.
"""

from functools import lru_cache
from typing import Annotated, ClassVar

import msgspec
import numpy as np

from kvsim.errors import TraceError
from kvsim.ingest._ids import ListScanner
from kvsim.ingest.formats.calls import Place
from kvsim.ingest.formats.delays import Delays
from kvsim.ingest.formats.reader import DEFAULT_BLOCK_SIZE
from kvsim.ingest.formats.table import TableReader
from kvsim.ingest.records.columns import Mapped, TableLayout, layout_of
from kvsim.ingest.records.row import Row, RowError, is_empty, plain_key
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.builder import EMPTY_CHAIN, Chain, ChainBuilder
from kvsim.trace.chains import Chains
from kvsim.trace.export import MOONCAKE_BLOCK_SIZE
from kvsim.trace.limits import MAX_CHAIN_BLOCKS, MAX_TOKENS
from kvsim.trace.trace import TIME_PER_OUTPUT_TOKEN, UNKNOWN

_OWN_NAMES = {"time": "timestamp", "block_ids": "hash_ids", "input_tokens": "input_length"}
_SETTINGS = ("delay", "timeunit", "synthetic")
_SHORT_TURN = 0.75
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]


class _PlainRow(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """Most files have nothing but these fields, in millions of rows. The ids are scanned apart."""

    timestamp: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    input_length: _Tokens
    hash_ids: tuple[()]
    output_length: _Tokens = 0
    block_size: int | None = None
    time_unit: str = ""


@lru_cache(maxsize=256)
def _layout(names: tuple[str, ...], mapped: Mapped, numeric: frozenset[str]) -> TableLayout:
    """The format's own names come before any other for the same role."""
    free = set(map(plain_key, names)) - {plain_key(name) for _, name in mapped}
    own = {role: name for role, name in _OWN_NAMES.items() if plain_key(name) in free}
    others = tuple(name for name in names if plain_key(name) not in _SETTINGS or name in dict(mapped).values())
    return layout_of(others, tuple((own | dict(mapped)).items()), numeric)


class MooncakeReader(TableReader):
    name = "mooncake"
    usual_time_unit = "ms"
    usual_block_size = MOONCAKE_BLOCK_SIZE
    holds_new_turns: ClassVar[bool] = False

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.delays = Delays(self)
        self.first_without_ids: Place | None = None
        self.has_session_ids = self.has_delays = False
        self.scanner = ListScanner()

    @staticmethod
    def recognises(row: Row) -> bool:
        if not row.has("input_length") or row.has("time"):
            return False
        untimed = "time" not in layout_of(tuple(row.fields)).columns
        if row.has("hash_ids"):
            return row.has("timestamp") or (untimed and (row.has("delay") or row.has("session_id")))
        return MooncakeReader.is_later_turn(row)

    @staticmethod
    def is_later_turn(row: Row) -> bool:
        return row.has("session_id", "delay", "input_length")

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self.source = source

    def _take_plain_lines(self, text: bytes, first_line: int) -> tuple[int, int]:
        """Add all the whole lines of `text` or, if any needs a closer look, none. Returns the lines and bytes taken."""
        decode, scan = msgspec.json.Decoder(_PlainRow).decode, self.scanner.scan
        rows, chains, at = [], [], 0
        try:
            while end := text.find(b"\n", at) + 1:
                start, stop = text.find(b"[", at, end), text.rfind(b"]", at, end)
                if start < 0 or (ids := scan(text[start : stop + 1], MAX_CHAIN_BLOCKS)) is None:
                    return 0, 0
                rows.append(decode(text[at : start + 1] + text[stop:end]))
                chains.append(ids)
                at = end
        except (msgspec.DecodeError, UnicodeDecodeError):
            return 0, 0
        is_alike = rows and {row.block_size for row in rows} <= {None, self.declared_block_size}
        if not is_alike or (arrival := self.clock.read_all([row.timestamp for row in rows])) is None:
            return 0, 0
        self.builder.add_like_last(
            arrival=arrival,
            input_tokens=[row.input_length for row in rows],
            output_tokens=[row.output_length for row in rows],
            lane=self.ids.insert_all(self.namespaces[""], chains),
            length=[len(ids) // 8 for ids in chains],
            line=range(first_line, first_line + len(rows)),
        )
        self.delays.ends[None] = arrival[-1] + rows[-1].output_length * TIME_PER_OUTPUT_TOKEN
        return len(rows), at

    def read(self, row: Row) -> None:
        self.source.take_lines = None
        layout = _layout(tuple(row.fields), self.mapped, self.numeric)
        if layout is not self.layout:
            self.check(layout)
        if why := self.why_left_out(row, layout):
            self.left_out[why] += 1
            return
        columns = layout.columns
        if not self.clock.has_read and row.value("time_unit") == "ms":
            self.clock.forced = self.clock.forced or "ms"
        timed = "time" in columns and not is_empty(row.value(columns["time"]))
        timestamp = self.time_in(row, layout, "time") if timed else None
        call = self.call_in(row, layout, timestamp)
        self.add_own_columns(call, row, layout)
        if "block_ids" in columns:
            chain = self.block_ids(call, row, layout)
        elif call.session is None:
            raise RowError("hash_ids is missing")
        else:
            chain, call.input_tokens = EMPTY_CHAIN, row.count(columns["input_tokens"])
            self.first_without_ids = self.first_without_ids or self.place
        call_id = row.word(columns["request_id"]) if "request_id" in columns else None
        when = timestamp if timed else str(row.value("delay"))
        if not self.is_repeat((when, call.session, chain, call.input_tokens, call.output_tokens), call_id):
            self.delays.date(call, row, timestamp)
            self.has_delays = self.has_delays or not is_empty(row.value("delay"))
            self.synthetic = self.synthetic or ("synthetic" in row.fields and row.value("synthetic") is True)
            self.add(call, chain)
            if timed and self.is_one_file and not self.mapped and row.fields.keys() <= {*_PlainRow.__struct_fields__}:
                self.source.take_lines = self._take_plain_lines

    def check(self, layout: TableLayout) -> None:
        needed = ["input_tokens"] if "session" in layout.columns else ["block_ids", "input_tokens"]
        if layout.missing and self.layout is None:
            raise TraceError(f"{self.here}: {layout.problem}")
        if missing := layout.missing or next((_OWN_NAMES[role] for role in needed if role not in layout.columns), ""):
            raise RowError(f"{missing} is missing")
        self.layout = layout
        named = plain_key(layout.columns.get("session", "")) == "sessionid" and "session" not in self.options.columns
        self.has_session_ids = self.has_session_ids or named

    def doubt_offsets(self) -> None:
        if self.clock.assumed_unit and (self.clock.fractions or self.declared_block_size) and not self.delays.used:
            self.caveats.append(
                "Timestamps are taken as ms, but other tools write seconds under these names: --time-unit settles it."
            )

    def block_size(self) -> int:
        """Only once the size is known can new turns be told from whole prompts, and joined."""
        if self.first_without_ids and not self.builder.column("length").any():
            self.chosen_block_size = self.options.block_size or DEFAULT_BLOCK_SIZE
        size = super().block_size()
        if self.holds_new_turns or (self.has_session_ids and self._rows_are_new_turns(size)):
            self._join_turns(size)
        elif self.first_without_ids:
            raise TraceError(f"{self.place_in(*self.first_without_ids)}: hash_ids is missing")
        return size

    def _rows_are_new_turns(self, block_size: int) -> bool:
        """A whole prompt begins as its session's previous one did, as a rule. A new turn never does."""
        session, tokens = self.builder.column("session"), self.builder.column("input_tokens")
        order = np.lexsort((self.builder.column("arrival"), session))
        follows = (session[order[1:]] == session[order[:-1]]) & (session[order[1:]] != UNKNOWN)
        before, after = order[:-1][follows], order[1:][follows]
        lane, length = (self.builder.column(name).astype(np.int32) for name in ("lane", "length"))
        parent, start = self.lanes.arrays()
        first_block = Chains(parent, start, lane, length).cut(np.minimum(length, 1)).lane
        # A part-filled first block has another id once it has grown.
        telling = (tokens[before] >= block_size) & (length[before] > 0) & (length[after] > 0)
        begins_alike = (first_block[before] == first_block[after])[telling]
        if not len(after):
            return False
        if self.has_delays or begins_alike.any():
            new_turns = self.has_delays and 2 * begins_alike.sum() < max(len(begins_alike), 1)
        else:
            new_turns = self._lengths_show_turns(tokens[order], follows)
        if new_turns:
            self.caveats.append(
                "A session's later rows are taken to hold only the new turn, as in AIPerf, and are added to its "
                "earlier inputs and outputs. If they are whole prompts, give --column session=session_id."
            )
        else:
            sure = len(begins_alike) and begins_alike.mean() >= 0.5
            (self.notes if sure else self.caveats).append(
                "Each row is taken as a whole prompt. If later rows hold only the new turn, give --format aiperf."
            )
        return bool(new_turns)

    def _lengths_show_turns(self, tokens: np.ndarray, follows: np.ndarray) -> bool:
        """Where no id tells. A rewritten prompt outgrows the one before, and a new turn is far shorter than the first.

        `tokens` are by session and time, and `follows` says which, from the second on, continue a session.
        """
        is_first = np.append(True, ~follows)
        is_short = (tokens <= _SHORT_TURN * tokens[is_first][np.cumsum(is_first) - 1])[1:]
        second_is_short = is_short[follows & is_first[:-1]].mean() > 0.5
        grew = (np.diff(tokens) > 0)[follows].mean()
        if second_is_short and is_short[follows].mean() > 0.5 and grew < 0.8:
            return True
        if not second_is_short and grew >= 2 / 3:
            return False
        raise TraceError(
            f"{self.trace_name}: no row begins like the one before it in its session, and their lengths do not show "
            "why. If a later row holds only the new turn, give --format aiperf; if each is a whole prompt, "
            "--column session=session_id"
        )

    def _join_turns(self, block_size: int) -> None:
        """After its first row a session's blocks hold its own answers, so no other session shares them."""
        lanes = ChainBuilder()
        for extended, old in zip((lanes.parent, lanes.start), self.lanes.arrays(), strict=True):
            extended.extend(old.tolist())
        names = "session", "lane", "length", "input_tokens", "output_tokens"
        session, lane, length, tokens, output = map(self.builder.column, names)
        history: dict[int, tuple[Chain, int, int]] = {}
        for row in np.argsort(self.builder.column("arrival"), kind="stable").tolist():
            chain = int(lane[row]), int(length[row])
            if session[row] in history or not length[row]:
                base, sent, answered = history.get(session[row], (EMPTY_CHAIN, 0, 0))
                tokens[row] += sent + answered
                if tokens[row] > MAX_TOKENS:
                    raise TraceError(f"{self.trace_name}: a session grows past the limit of {MAX_TOKENS:,} tokens")
                chain = lanes.extend(base, sent // block_size, -(-int(tokens[row]) // block_size))
                lane[row], length[row] = chain
            if session[row] != UNKNOWN:
                history[session[row]] = chain, int(tokens[row]), int(output[row])
        self.lanes = lanes


class AIPerfReader(MooncakeReader):
    """For `--format aiperf`, where the ids do not show that later rows hold only the new turn."""

    name = "aiperf"
    holds_new_turns = True

    @staticmethod
    def recognises(row: Row) -> bool:
        return False
