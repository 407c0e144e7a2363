"""Reads Alibaba Bailian's Qwen traces.

Each request has its own `chat_id`, and `parent_chat_id` names the turn before it. A block id is a hash of that
block's content alone, not of the prefix before it.
"""

from collections.abc import Hashable

from kvsim.ingest.formats.reader import Reader, find_roots
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.columns import layout_of
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN


class BailianReader(Reader):
    """Makes each request a session of its own, and joins the turns of a chat at the end."""

    name = "bailian"
    usual_block_size = 16

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.parents: dict[Hashable, Hashable] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("chat_id", "parent_chat_id", "hash_ids")

    def read(self, row: Row) -> None:
        chat_id = row.label("chat_id", REQUIRED)
        parent_id = row.label("parent_chat_id", "-1")
        arrival = self.clock.read(row, "timestamp")
        chain = self.chain_of("", row.ids("hash_ids"))
        input_tokens = row.count("input_length")
        output_tokens = row.count("output_length", 0)
        layout = layout_of(tuple(row.fields))
        duration = UNKNOWN
        if name := layout.columns.get("duration"):
            duration = duration_of(row, name, layout.units.get("duration", "s"), UNKNOWN)
        if self.is_repeat((chat_id, arrival, chain, input_tokens, output_tokens)):
            return
        # Each published file numbers its chats from 0, so an id is unique only together with its file.
        chat = self.builder.file, chat_id
        kind = row.label("type")
        self.builder.add(arrival, chain, input_tokens, output_tokens, duration=duration, session=chat, kind=kind)
        if parent_id not in ("-1", "-1.0"):
            self.parents[chat] = self.builder.file, parent_id

    def complete(self) -> None:
        self.builder.join_sessions(find_roots(self.parents), as_subagents=False)
