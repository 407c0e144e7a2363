"""Reads the session logs of the pi coding agent (~/.pi/agent/sessions).

Entries form a tree by their `parentId`. In the first version of the format, each simply follows the one before. The
file of a forked session repeats its parent's entries.
"""

from pathlib import PurePath

from kvsim.ingest.formats.calls import Call, LeftOut, first_tool_name, provider_of, stop_named
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Provider

# The latest call on the way to an entry, and the number of compactions on that way.
_History = tuple[Call | None, int]


class PiReader(CountedReader):
    """Follows the tree of entries, so that each call continues the one before it on its own branch."""

    name = "pi"
    usual_time_unit = "ms"
    is_agent_log = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # The calls by their times, model and counts, which a fork's copy has in common with the original.
        self.calls_by_key: dict[object, Call] = {}
        self.session_starts: dict[object, int] = {}
        self._begin_session("", 0)

    @staticmethod
    def recognises(row: Row) -> bool:
        is_header = row.word("type") == "session" and row.has("id", "timestamp", "cwd")
        return is_header or (row.word("type") == "message" and row.child("message").child("usage").has("cacheRead"))

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self._begin_session(PurePath(source.name).stem, 0)

    def _begin_session(self, session: str, start: int) -> None:
        """Start on the entries of another session."""
        self.session = session
        self.session_start = start
        # The history of each entry by its id, and that of the entry read last.
        self.histories: dict[str, _History] = {}
        self.latest: _History = None, 0

    def read(self, row: Row) -> None:
        kind = row.label("type", REQUIRED).lower()
        message = row.child("message")
        if kind == "session":
            self._begin_session(row.label("id") or self.session, self.clock.read(row, "timestamp"))
        latest_call, num_compactions = self.histories.get(row.label("parentId"), self.latest)
        if kind == "message" and message.has("usage") and message.word("role") != "toolresult":
            latest_call = self._read_call(row, message, latest_call, num_compactions) or latest_call
        else:
            self.row_counts["lines that are no call, skipped"] += 1
        if kind == "compaction":
            num_compactions += 1
        self.latest = latest_call, num_compactions
        if entry_id := row.label("id"):
            self.histories[entry_id] = self.latest

    def _read_call(self, row: Row, message: Row, previous: Call | None, num_compactions: int) -> Call | None:
        """Keep and return the call in an entry. Return the original if it is a copy, and None if it has no prompt."""
        usage = message.child("usage")
        model = message.label("model")
        cache_read = usage.count("cacheRead", 0)
        cache_write = usage.count("cacheWrite", 0)
        input_tokens = usage.count("input", 0) + cache_read + cache_write
        if not input_tokens:
            self.left_out[LeftOut.FAILED if message.word("stopReason") == "error" else LeftOut.NO_PROMPT] += 1
            return None
        end = self.clock.read(row, "timestamp")
        arrival = self.clock.read(message, "timestamp") if message.has("timestamp") else end
        provider = provider_of(model)
        if not provider and message.word("provider") == "anthropic":
            provider = Provider.ANTHROPIC
        call = Call(
            place=self.place,
            arrival=arrival,
            duration=max(end - arrival, 0),
            input_tokens=input_tokens,
            output_tokens=usage.count("output", 0),
            session=self.session,
            model=model,
            provider=provider,
            stop=stop_named(message.word("stopReason")),
            tool=first_tool_name(message.items("content"), "toolcall"),
            reported_hit_tokens=cache_read,
            # pi also logs 0 for a provider that does not count cache writes.
            written_tokens=cache_write if cache_write or provider == Provider.ANTHROPIC else UNKNOWN,
            num_compactions=num_compactions,
            continues=previous if previous and previous.arrival <= arrival else None,
        )
        self.session_starts[self.session] = self.session_start
        original = self.calls_by_key.setdefault((arrival, model, input_tokens, call.output_tokens, end), call)
        if original is not call:
            self.row_counts["calls that a fork or a copy repeats, merged"] += 1
            # The call belongs to the older of the two sessions, whichever file was read first.
            if self.session_start < self.session_starts[original.session]:
                original.session = self.session
        return original

    def complete(self) -> None:
        self.calls = list(self.calls_by_key.values())
        super().complete()
