"""Reads Gemini CLI's chat logs (~/.gemini/tmp/*/chats).

A log is either a header line followed by one line for each message, or a single object that holds both.
"""

from collections import defaultdict
from pathlib import PurePath

from kvsim.ingest.formats.arrivals import Owner, start_at_last_input
from kvsim.ingest.formats.calls import Call, LeftOut
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.records.row import Row
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.trace import Stop


class GeminiCliReader(CountedReader):
    """Makes a call of each `gemini` message, which is dated at its end, and finds its arrival afterwards."""

    name = "gemini-cli"
    is_agent_log = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # A message is written again when it changes, so calls are kept by its id and time.
        self.calls_by_key: dict[object, Call] = {}
        self.without_counts: set[object] = set()
        # The times of user messages and tool results, by session and agent.
        self.input_times: dict[Owner, set[int]] = defaultdict(set)
        # Whose log is being read.
        self.session = ""
        self.agent: str | None = None

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("sessionId", "projectHash") or (row.keyword("type") == "gemini" and row.has("tokens"))

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self.session = PurePath(source.name).stem
        self.agent = None

    def read(self, row: Row) -> None:
        if row.has("sessionId", "projectHash"):
            self._read_header(row)
        for message in [*row.children_or_empty("messages"), *row.child("$set").children_or_empty("messages"), row]:
            if message.keyword("type") == "gemini" or message.child("tokens").has("input"):
                self._read_call(message)
            else:
                self.row_counts["lines that are no call, skipped"] += 1
                if message.keyword("type") == "user":
                    self.input_times[self.session, self.agent].add(self.clock.read(message, "timestamp"))

    def _read_header(self, row: Row) -> None:
        """Note the session and the agent that the following messages belong to."""
        self.session = row.label("sessionId")
        self.agent = None
        # A subagent's log lies in a folder that is named after its parent's session.
        path = self.files[-1].path_parts
        if row.keyword("kind") == "subagent" and len(path) > 1 and path[-2] != "chats":
            self.agent = self.session or None
            self.session = str(path[-2])

    def _read_call(self, message: Row) -> None:
        """Keep a model's message as a call. Until `complete`, its `arrival` is the time at which it ended."""
        tokens = message.child("tokens")
        tools = message.children_or_empty("toolCalls")
        written = self.clock.read(message, "timestamp")
        call = Call(
            place=self.place,
            arrival=written,
            input_tokens=tokens.count("input", 0),
            output_tokens=tokens.count("output", 0) + tokens.count("thoughts", 0),
            session=self.session,
            agent=self.agent,
            model=message.label("model"),
            reported_hit_tokens=tokens.count("cached", 0),
            stop=Stop.TOOL_USE if tools else Stop.END_TURN,
            tool=tools[0].label("name") if tools else None,
        )
        result_times = {self.clock.read(tool, "timestamp") for tool in tools if tool.has("timestamp")}
        self.input_times[self.session, self.agent] |= result_times
        key = (message.label("id"), written) if message.has("id") else (self.place, len(self.calls_by_key))
        if not call.input_tokens:
            self.without_counts.add(key)
            return
        earlier = self.calls_by_key.setdefault(key, call)
        if earlier is not call:
            self.row_counts["repeated lines of one call, merged"] += 1
            earlier.output_tokens = max(earlier.output_tokens, call.output_tokens)
            if tools:
                earlier.stop = call.stop
                earlier.tool = call.tool

    def complete(self) -> None:
        if num_without_counts := len(self.without_counts - set(self.calls_by_key)):
            self.left_out[LeftOut.NO_PROMPT] += num_without_counts
        self.calls = list(self.calls_by_key.values())
        start_at_last_input(self.calls, self.input_times)
        self.notes.append("A call is taken to arrive at the user's message or the tool's result before it.")
        super().complete()
