"""Codex's session logs (~/.codex/sessions)."""

from collections import defaultdict
from enum import IntEnum
from pathlib import PurePath
from typing import NamedTuple

from kvsim.ingest.formats.calls import Call, Place, provider_of
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.reader import roots
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.settings import ReadOptions
from kvsim.trace.trace import SECOND, UNKNOWN, Provider, Stop

_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted")
# No model answers this soon, so output within it belongs to the count before it.
_INSTANT = SECOND // 10
# A fork writes its parent's history without a pause of this length, and a call of its own has one.
_PAUSE = SECOND // 2


class _Kind(IntEnum):
    """Events of one instant, in the order in which they can happen."""

    MODEL = 0
    COMPACTION = 1
    OUTPUT = 2
    TOOL_CALL = 3
    COUNT = 4
    TOOL_RESULT = 5
    USER_MESSAGE = 6


class _Count(NamedTuple):
    input_tokens: int
    output_tokens: int
    cached_tokens: int
    written_tokens: int
    totals: tuple[int, int]


class _Event(NamedTuple):
    """`name` is a model's or a tool's."""

    time: int
    kind: _Kind
    place: Place
    headers_before: int
    name: str
    tokens: _Count | None


class _Header(NamedTuple):
    thread: str
    parent: str
    is_subagent: bool
    time: int
    events_before: int


class CodexReader(CountedReader):
    name = "codex"
    is_agent_log = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.events: list[_Event] = []
        self.headers: dict[int, list[_Header]] = defaultdict(list)
        self.copied_headers: set[tuple[int, str]] = set()
        self.call_with: dict[tuple[str, _Count], Call] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("payload") and row.word("type") in _LINE_TYPES

    def read(self, row: Row) -> None:
        line_type, payload = row.label("type", REQUIRED).lower(), row.child("payload")
        if line_type == "session_meta":
            self._read_header(row, payload)
        kind, name, tokens = _classify(line_type, payload)
        if kind is not None:
            time, headers = self.clock.read(row, "timestamp"), len(self.headers[self.builder.file])
            self.events.append(_Event(time, kind, self.place, headers, name, tokens))
        if kind != _Kind.COUNT:
            self.rows["lines that are no call, skipped"] += 1

    def _read_header(self, row: Row, payload: Row) -> None:
        """A fork's header is followed by its ancestors'. Any other begins a log that was joined to this file."""
        headers, thread = self.headers[self.builder.file], payload.label("id")
        spawned_by = payload.child("source").child("subagent").child("thread_spawn").label("parent_thread_id")
        spawned_by = spawned_by or payload.label("parent_thread_id")
        parent = payload.label("forked_from_id") or spawned_by
        if headers and (
            headers[-1].events_before == len(self.events) or (self.builder.file, thread) in self.copied_headers
        ):
            if thread != headers[-1].thread:
                headers[-1] = headers[-1]._replace(parent=headers[-1].parent or thread)
        else:
            time = self.clock.read(row, "timestamp") if row.has("timestamp") else 0
            headers.append(_Header(thread, parent, bool(spawned_by), time, len(self.events)))
        if parent:
            self.copied_headers.add((self.builder.file, parent))

    def _header_of(self, event: _Event) -> _Header:
        headers = self.headers[event.place[0]]
        header = headers[max(event.headers_before - 1, 0)] if headers else _Header("", "", False, 0, 0)
        return header if header.thread else header._replace(thread=PurePath(self.files[event.place[0]].name).stem)

    def complete(self) -> None:
        headers: dict[str, _Header] = {}
        events: dict[str, list[_Event]] = defaultdict(list)
        for event in sorted(self.events, key=lambda event: (event.time, event.kind)):
            header = self._header_of(event)
            headers.setdefault(header.thread, header)
            events[header.thread].append(event)
        parents = {thread: header.parent for thread, header in headers.items() if header.parent}
        session_of = roots({thread: parent for thread, parent in parents.items() if headers[thread].is_subagent})
        # Parents first, so that their counts are known when a fork repeats them.
        for thread in sorted(headers, key=lambda thread: (thread in parents, headers[thread].time)):
            header, ancestors = headers[thread], [thread]
            while ancestors[-1] in parents and parents[ancestors[-1]] not in ancestors:
                ancestors.append(parents[ancestors[-1]])
            own, last_copied = self._own_events(header, events[thread], ancestors[1:], header.parent in headers)
            first_model = next((each.name for each in events[thread] if each.kind == _Kind.MODEL), "")
            calls = self._calls(own, first_model, thread)
            for call in calls:
                call.session, call.agent = session_of.get(thread, thread), thread if header.is_subagent else None
                call.epoch += last_copied.epoch if last_copied else 0
            if calls:
                calls[0].continues = last_copied
            self.calls += calls
        self.notes.append("A call is taken to arrive at the last input before its first output.")
        super().complete()

    def _own_events(
        self, header: _Header, events: list[_Event], ancestors: list[str], has_parents_log: bool
    ) -> tuple[list[_Event], Call | None]:
        """The events after the history that a fork repeats under new times, and the last call of that history."""
        if not header.parent:
            return events, None
        start, last_copied, written, paused = 0, None, header.time, False
        for index, event in enumerate(events):
            paused, written = paused or event.time - written >= _PAUSE, max(event.time, written)
            if event.tokens and event.tokens.input_tokens:
                original = next(filter(None, (self.call_with.get((each, event.tokens)) for each in ancestors)), None)
                if original is None and (paused or (has_parents_log and not start)):
                    break
                self.rows["counts that a fork repeats, skipped"] += 1
                start, last_copied = index + 1, original or last_copied
        # What follows the last copied count at once is still history: its output, in the older order of lines.
        while 0 < start < len(events) and events[start].kind in (_Kind.OUTPUT, _Kind.TOOL_CALL):
            start += 1
        return [each for each in events[:start] if each.kind == _Kind.MODEL] + events[start:], last_copied

    def _calls(self, events: list[_Event], model: str, thread: str) -> list[Call]:
        calls: list[Call] = []
        epoch, counted, counted_at, counted_first = 0, None, 0, False
        last_input = arrival = tool = None
        for event in events:
            if event.kind == _Kind.MODEL:
                model = event.name or model
            elif event.kind == _Kind.COMPACTION:
                epoch += 1
            elif event.kind >= _Kind.TOOL_RESULT:
                last_input = event.time
                # Output that got no count before the user spoke again was of a call that was broken off.
                arrival, tool = (None, None) if event.kind == _Kind.USER_MESSAGE else (arrival, tool)
            elif not event.tokens:
                # Older versions write a call's count before its output.
                if calls and (event.time - counted_at < _INSTANT or (counted_first and last_input is None)):
                    if event.kind == _Kind.TOOL_CALL:
                        calls[-1].stop, calls[-1].tool = Stop.TOOL_USE, calls[-1].tool or event.name
                    continue
                arrival = next(time for time in (arrival, last_input, event.time) if time is not None)
                tool = event.name if tool is None and event.kind == _Kind.TOOL_CALL else tool
            elif (
                event.tokens.totals if any(event.tokens.totals) else event.tokens
            ) == counted or not event.tokens.input_tokens:
                self.rows["repeated token counts, skipped"] += 1
            else:
                tokens, counted_first = event.tokens, arrival is None
                arrival = next(time for time in (arrival, last_input, event.time) if time is not None)
                call = Call(event.place, arrival, tokens.input_tokens, tokens.output_tokens, model=model, epoch=epoch)
                call.duration, call.reported, call.tool = event.time - arrival, tokens.cached_tokens, tool
                call.stop = Stop.END_TURN if tool is None else Stop.TOOL_USE
                call.provider, call.written = provider_of(model) or Provider.OPENAI_EARLIER, tokens.written_tokens
                calls.append(call)
                self.call_with.setdefault((thread, tokens), call)
                counted, counted_at = tokens.totals if any(tokens.totals) else tokens, event.time
                last_input, arrival, tool = None if last_input == arrival else last_input, None, None
        return calls


def _classify(line_type: str, payload: Row) -> tuple[_Kind | None, str, _Count | None]:
    item = payload.word("type")
    if line_type == "turn_context":
        return _Kind.MODEL, payload.label("model"), None
    if line_type == "compacted" or item == "context_compacted":
        return _Kind.COMPACTION, "", None
    if item == "token_count" and payload.child("info").has("last_token_usage"):
        last, total = (payload.child("info").child(f"{which}_token_usage") for which in ("last", "total"))
        usage = last.count("input_tokens"), last.count("output_tokens", 0), last.count("cached_input_tokens", 0)
        totals = total.count("input_tokens", 0, 10**15), total.count("output_tokens", 0, 10**15)
        return _Kind.COUNT, "", _Count(*usage, last.count("cache_write_input_tokens", UNKNOWN), totals)
    if item == "user_message" or item.endswith("_output"):
        return _Kind.USER_MESSAGE if item == "user_message" else _Kind.TOOL_RESULT, "", None
    if line_type == "response_item" and item.endswith("_call") and item != "web_search_call":
        return _Kind.TOOL_CALL, payload.label("name") or item.removesuffix("_call"), None
    if item == "reasoning" or (item == "message" and payload.word("role") == "assistant"):
        return _Kind.OUTPUT, "", None
    return None, "", None
