"""Alibaba Bailian's Qwen traces. Ids hash a block's content alone, and `parent_chat_id` chains a session."""

from collections.abc import Hashable

from kvsim.ingest.formats.reader import Reader, roots
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.columns import layout_of
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN


class BailianReader(Reader):
    name = "bailian"
    usual_block_size = 16

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.parents: dict[Hashable, Hashable] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("chat_id", "parent_chat_id", "hash_ids")

    def read(self, row: Row) -> None:
        # Each published file numbers its chats from 0.
        chat, parent = (self.builder.file, row.label("chat_id", REQUIRED)), row.label("parent_chat_id", "-1")
        arrival, chain = self.clock.read(row, "timestamp"), self.chain_of("", row.ids("hash_ids"))
        tokens = row.count("input_length"), row.count("output_length", 0)
        layout = layout_of(tuple(row.fields))
        name, unit = layout.columns.get("duration"), layout.units.get("duration", "s")
        duration = duration_of(row, name, unit, UNKNOWN) if name else UNKNOWN
        if self.is_repeat((chat[1], arrival, chain, tokens)):
            return
        self.builder.add(arrival, chain, *tokens, duration=duration, session=chat, kind=row.label("type"))
        if parent not in ("-1", "-1.0"):
            self.parents[chat] = (self.builder.file, parent)

    def complete(self) -> None:
        self.builder.join_sessions(roots(self.parents), as_subagents=False)
