"""Reads Codex's session logs (~/.codex/sessions).

A log is a series of events, in which each `token_count` event stands for one call. Recent versions also write a
`token_usage_record` for each call, and only that for a compaction's call.

Codex calls a conversation a *thread*. A thread that was forked from another, as a subagent's may be, starts by
repeating its parent's history under new times, and that copy must be skipped.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import PurePath
from typing import NamedTuple

from kvsim.ingest.formats.arrivals import estimated_start
from kvsim.ingest.formats.billing_terms import service_tier_named
from kvsim.ingest.formats.calls import Call, Place, provider_behind
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.reader import find_roots
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.settings import ReadOptions
from kvsim.trace.trace import SECOND, UNKNOWN, Provider, Stop

_LINE_TYPES = ("session_meta", "response_item", "event_msg", "turn_context", "compacted", "token_usage_record")
# No model answers this quickly, so output that follows a token count within this time belongs to that count's call.
_MIN_ANSWER_TIME = SECOND // 10
# A fork writes its parent's history without ever pausing this long. A real call does cause such a pause.
_MIN_PAUSE = SECOND // 2
# A thread's running totals may be far larger than any one prompt.
_MAX_TOTAL_TOKENS = 10**15


class _Kind(IntEnum):
    """The kinds of event. Events that have the same time are taken to happen in this order."""

    MODEL = 0
    OUTPUT = 1
    TOOL_CALL = 2
    COUNT = 3
    SERVICE_TIER = 4
    COMPACTION = 5
    TOOL_RESULT = 6
    USER_MESSAGE = 7


class _Count(NamedTuple):
    """The token counts of one call."""

    input_tokens: int
    output_tokens: int
    cached_tokens: int
    written_tokens: int
    # The thread's input and output tokens so far, or zeros if the log does not have them.
    totals: tuple[int, int]
    # The id of the call's response if these counts are from a usage record, and None if from a `token_count`.
    response: str | None

    @property
    def usage(self) -> tuple[int, int, int]:
        """Return what a call's usage record and its `token_count` have in common."""
        return self.input_tokens, self.output_tokens, self.cached_tokens

    @property
    def identity(self) -> object:
        """Return what stays the same when Codex logs this count again, and changes with each new call."""
        return self.totals if any(self.totals) and self.response is None else self


class _Event(NamedTuple):
    """A line that bears on the calls."""

    time: int
    kind: _Kind
    place: Place
    # How many headers its file had before it.
    headers_before: int
    # The model for a MODEL event, the tier for a SERVICE_TIER, and the tool for a TOOL_CALL.
    name: str
    # Only a COUNT has these.
    tokens: _Count | None


class _Header(NamedTuple):
    """A `session_meta` line, which starts the log of a thread."""

    thread: str = ""
    # The thread that this one was forked from or spawned by, if any.
    parent: str = ""
    is_subagent: bool = False
    time: int = 0
    # How many events had been read before it, from all files.
    events_before: int = 0


class CodexReader(CountedReader):
    """Collects the events of all the files, and makes calls of them thread by thread at the end."""

    name = "codex"
    is_agent_log = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.events: list[_Event] = []
        # The headers of each file. There are several if logs were joined into one file.
        self.headers: dict[int, list[_Header]] = defaultdict(list)
        # A file and a thread, if a header of that thread in that file would be a fork's copy of its ancestor's.
        self.ancestors_in_file: set[tuple[int, str]] = set()
        # The calls by thread and token counts, which is how a fork's copies are recognised.
        self.calls_by_count: dict[tuple[str, _Count], Call] = {}

    @staticmethod
    def recognises(row: Row) -> bool:
        return row.has("payload") and row.keyword("type") in _LINE_TYPES

    def read(self, row: Row) -> None:
        line_type = row.label("type", REQUIRED).lower()
        payload = row.child("payload")
        if line_type == "session_meta":
            self._read_header(row, payload)
        kind, name, tokens = _classify(line_type, payload)
        if kind is not None:
            time = self.clock.read(row, "timestamp")
            headers_before = len(self.headers[self.builder.file])
            self.events.append(_Event(time, kind, self.place, headers_before, name, tokens))
        if kind != _Kind.COUNT:
            self.row_counts["lines that are no call, skipped"] += 1

    def _read_header(self, row: Row, payload: Row) -> None:
        """Start a new thread, unless this header is one of its ancestors', which a fork copies after its own."""
        file = self.builder.file
        headers = self.headers[file]
        thread = payload.label("id")
        spawned_by = payload.child("source").child("subagent").child("thread_spawn").label("parent_thread_id")
        spawned_by = spawned_by or payload.label("parent_thread_id")
        parent = payload.label("forked_from_id") or spawned_by
        follows_header = bool(headers) and headers[-1].events_before == len(self.events)
        if follows_header or (file, thread) in self.ancestors_in_file:
            if thread != headers[-1].thread and not headers[-1].parent:
                headers[-1] = headers[-1]._replace(parent=thread)
        else:
            time = self.clock.read(row, "timestamp") if row.has("timestamp") else 0
            headers.append(
                _Header(
                    thread=thread,
                    parent=parent,
                    is_subagent=bool(spawned_by),
                    time=time,
                    events_before=len(self.events),
                )
            )
        if parent:
            self.ancestors_in_file.add((file, parent))

    def _header_of(self, event: _Event) -> _Header:
        """Return the header of the thread that an event is in. A thread without an id is named after its file."""
        file, _ = event.place
        headers = self.headers[file]
        header = headers[max(event.headers_before - 1, 0)] if headers else _Header()
        return header if header.thread else header._replace(thread=PurePath(self.files[file].name).stem)

    def complete(self) -> None:
        headers: dict[str, _Header] = {}
        events: dict[str, list[_Event]] = defaultdict(list)
        for event in sorted(self.events, key=lambda event: (event.time, event.kind)):
            header = self._header_of(event)
            headers.setdefault(header.thread, header)
            events[header.thread].append(event)
        parents = {thread: header.parent for thread, header in headers.items() if header.parent}
        # A subagent is part of its parent's session. A fork that the user made is a session of its own.
        session_of = find_roots({thread: parent for thread, parent in parents.items() if headers[thread].is_subagent})

        # Parents come first, so that their counts are known when a fork repeats them.
        for thread in sorted(headers, key=lambda thread: (thread in parents, headers[thread].time)):
            header = headers[thread]
            own_events, last_copied = self._skip_copied_history(
                header, events[thread], _ancestors(thread, parents), has_parents_log=header.parent in headers
            )
            first_model = next((event.name for event in events[thread] if event.kind == _Kind.MODEL), "")
            calls = self._calls(own_events, first_model, thread)
            for call in calls:
                call.session = session_of.get(thread, thread)
                call.agent = thread if header.is_subagent else None
                if last_copied:
                    call.num_compactions += last_copied.num_compactions
            if calls:
                calls[0].continues = last_copied
            self.calls += calls
        self.notes.append("A call is taken to arrive at the last input before its first output.")
        super().complete()

    def _skip_copied_history(
        self, header: _Header, events: list[_Event], ancestors: list[str], *, has_parents_log: bool
    ) -> tuple[list[_Event], Call | None]:
        """Return a thread's events without those copied from its parent, and the last call that it copied.

        A count is a copy if an ancestor has the same one. Where no ancestor's log shows it, it is a copy if it was
        written before the first pause.
        """
        if not header.parent:
            return events, None
        num_copied = 0
        last_copied = None
        latest_time = header.time
        has_paused = False
        for index, event in enumerate(events):
            has_paused = has_paused or event.time - latest_time >= _MIN_PAUSE
            latest_time = max(event.time, latest_time)
            if event.tokens and event.tokens.input_tokens:
                candidates = (self.calls_by_count.get((ancestor, event.tokens)) for ancestor in ancestors)
                original = next(filter(None, candidates), None)
                if original is None and (has_paused or (has_parents_log and not num_copied)):
                    break
                self.row_counts["counts that a fork repeats, skipped"] += 1
                num_copied = index + 1
                last_copied = original or last_copied
        # Older versions write a call's output after its count, so output after the last copied count is a copy too.
        while 0 < num_copied < len(events) and events[num_copied].kind in (_Kind.OUTPUT, _Kind.TOOL_CALL):
            num_copied += 1
        settings = [event for event in events[:num_copied] if event.kind in (_Kind.MODEL, _Kind.SERVICE_TIER)]
        return settings + events[num_copied:], last_copied

    def _calls(self, events: list[_Event], first_model: str, thread: str) -> list[Call]:
        """Return the calls that a thread's own events describe."""
        state = _ThreadState(model=first_model)
        records = {event.tokens for event in events if event.tokens and event.tokens.response is not None}
        # Where a call has both, the record stands for it. It is written first, when the answer ends.
        num_unpaired_records = Counter(record.usage for record in records)
        paired_counts = []
        for event in events:
            if event.kind == _Kind.MODEL:
                state.model = event.name or state.model
            elif event.kind == _Kind.SERVICE_TIER:
                state.service_tier = event.name
            elif event.kind == _Kind.COMPACTION:
                state.note_compaction(event)
            elif event.kind in (_Kind.TOOL_RESULT, _Kind.USER_MESSAGE):
                state.note_input(event)
            elif event.tokens is None:
                state.note_output(event)
            elif not state.is_new(event.tokens):
                self.row_counts["repeated token counts, skipped"] += 1
            elif event.tokens.response is None and num_unpaired_records[event.tokens.usage]:
                self.row_counts["repeated token counts, skipped"] += 1
                num_unpaired_records[event.tokens.usage] -= 1
                paired_counts.append(event.tokens)
            else:
                self.calls_by_count.setdefault((thread, event.tokens), state.end_call(event, event.tokens))
        # A fork may repeat either of the two.
        record_with = {record.usage: record for record in records}
        for count in paired_counts:
            self.calls_by_count.setdefault((thread, count), self.calls_by_count[thread, record_with[count.usage]])
        return state.calls


@dataclass(kw_only=True)
class _ThreadState:
    """Follows one thread's events in order of time, and makes a call at each new token count."""

    model: str
    service_tier: str = ""
    num_compactions: int = 0
    calls: list[Call] = field(default_factory=list)
    # The time of the latest input that no call has answered yet.
    last_input: int | None = None
    # The arrival and the first tool of the call whose output has begun, and whose count is still to come.
    arrival: int | None = None
    tool: str | None = None
    # The latest count's identity and time, and whether it came before its call's output, as in older versions.
    last_count: object = None
    last_count_time: int = 0
    count_came_first: bool = False
    # The usage records so far.
    records: set[_Count] = field(default_factory=set)

    def is_new(self, tokens: _Count) -> bool:
        """Take in some counts, and return whether they are those of a call and have not been logged in this way yet."""
        if not tokens.input_tokens or tokens.identity == self.last_count or tokens in self.records:
            return False
        if tokens.response is None:
            self.last_count = tokens.identity
        else:
            self.records.add(tokens)
        return True

    def note_compaction(self, event: _Event) -> None:
        """Take in a compaction. In the middle of a turn, the next call is sent as soon as that is done."""
        self.num_compactions += 1
        self.last_input = event.time

    def note_input(self, event: _Event) -> None:
        """Take in a tool's result or a user's message."""
        self.last_input = event.time
        if event.kind == _Kind.USER_MESSAGE:
            # Output that got no count before the user spoke again was of a call that was interrupted.
            self.arrival = None
            self.tool = None

    def note_output(self, event: _Event) -> None:
        """Take in the model's text or tool call, which belongs to the call just counted or to the next."""
        is_too_soon = event.time - self.last_count_time < _MIN_ANSWER_TIME
        if self.calls and (is_too_soon or (self.count_came_first and self.last_input is None)):
            if event.kind == _Kind.TOOL_CALL:
                self.calls[-1].stop = Stop.TOOL_USE
                self.calls[-1].tool = self.calls[-1].tool or event.name
            return
        self.arrival = self._arrival_by(event.time)
        if self.tool is None and event.kind == _Kind.TOOL_CALL:
            self.tool = event.name

    def end_call(self, event: _Event, tokens: _Count) -> Call:
        """Add and return the call that a token count stands for."""
        arrival = self._arrival_by(event.time)
        if tokens.response is not None and self.arrival is None and self.last_input is None:
            # A compaction at the end of a turn follows no input, and its output is not logged.
            arrival = estimated_start(event.time, tokens.output_tokens, not_before=self.last_count_time)
        call = Call(
            place=event.place,
            arrival=arrival,
            duration=event.time - arrival,
            input_tokens=tokens.input_tokens,
            output_tokens=tokens.output_tokens,
            model=self.model,
            provider=provider_behind(self.model, Provider.OPENAI_EARLIER),
            service_tier=service_tier_named(self.service_tier, Provider.OPENAI),
            stop=Stop.END_TURN if self.tool is None else Stop.TOOL_USE,
            tool=self.tool,
            reported_hit_tokens=tokens.cached_tokens,
            written_tokens=tokens.written_tokens,
            num_compactions=self.num_compactions,
        )
        self.calls.append(call)
        self.last_count_time = event.time
        self.count_came_first = self.arrival is None and tokens.response is None
        if self.last_input == arrival:
            self.last_input = None
        self.arrival = None
        self.tool = None
        return call

    def _arrival_by(self, now: int) -> int:
        """Return when the current call arrived: as already settled, else at the latest input, else `now`."""
        if self.arrival is not None:
            return self.arrival
        return now if self.last_input is None else self.last_input


def _ancestors(thread: str, parents: dict[str, str]) -> list[str]:
    """Return a thread's parent, that thread's parent, and so on, stopping if they form a cycle."""
    lineage = [thread]
    while lineage[-1] in parents and parents[lineage[-1]] not in lineage:
        lineage.append(parents[lineage[-1]])
    return lineage[1:]


def _read_count(last: Row, total: Row, response: str | None = None) -> _Count:
    """Return the counts of a call, given its usage and its thread's usage so far."""
    return _Count(
        input_tokens=last.count("input_tokens"),
        output_tokens=last.count("output_tokens", 0),
        cached_tokens=last.count("cached_input_tokens", 0),
        written_tokens=last.count("cache_write_input_tokens", UNKNOWN),
        totals=(total.count("input_tokens", 0, _MAX_TOTAL_TOKENS), total.count("output_tokens", 0, _MAX_TOTAL_TOKENS)),
        response=response,
    )


def _classify(line_type: str, payload: Row) -> tuple[_Kind | None, str, _Count | None]:
    """Return a line's `kind`, `name` and `tokens` as an _Event has them. The kind is None if the line is no event."""
    item = payload.keyword("type")
    if line_type == "turn_context":
        return _Kind.MODEL, payload.label("model"), None
    if item == "thread_settings_applied":
        # This is a snapshot of all the settings, so a tier that it leaves out is the standard one.
        return _Kind.SERVICE_TIER, payload.child("thread_settings").keyword("service_tier"), None
    if line_type == "compacted" or item == "context_compacted":
        return _Kind.COMPACTION, "", None
    if line_type == "token_usage_record":
        usage = payload.child("usage")
        return _Kind.COUNT, "", _read_count(usage, payload.child("thread_token_usage"), payload.label("response_id"))
    if item == "token_count" and (info := payload.child("info")).has("last_token_usage"):
        return _Kind.COUNT, "", _read_count(info.child("last_token_usage"), info.child("total_token_usage"))
    # A turn that another agent or a command starts has no message of the user's.
    if item in ("user_message", "task_started", "turn_started"):
        return _Kind.USER_MESSAGE, "", None
    if item == "item_completed" and payload.child("item").keyword("type") in ("usermessage", "user_message"):
        return _Kind.USER_MESSAGE, "", None
    if item.endswith("_output") or (item == "message" and payload.keyword("role") == "user"):
        return _Kind.TOOL_RESULT, "", None
    if line_type == "response_item" and item.endswith("_call") and item != "web_search_call":
        return _Kind.TOOL_CALL, payload.label("name") or item.removesuffix("_call"), None
    if item == "reasoning" or (item == "message" and payload.keyword("role") == "assistant"):
        return _Kind.OUTPUT, "", None
    return None, "", None
