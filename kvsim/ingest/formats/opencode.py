"""Reads OpenCode's sessions (~/.local/share/opencode).

A session has *messages*, and a message has *parts*. Each `step-finish` part of an assistant's message is one call, and
the message itself repeats the counts of its last. The same objects come from OpenCode's database, from the files of its
older versions, from `opencode export`, and as the events of `opencode run --format json`. Events have parts and their
times, but no messages and so no model.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from kvsim.ingest.formats.arrivals import estimated_start
from kvsim.ingest.formats.calls import Call, LeftOut, provider_of, stop_named
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.reader import find_roots
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Provider, Stop


@dataclass(slots=True, kw_only=True)
class _Message:
    """What has been read of an assistant's message and its parts, which may come in any order."""

    session: str = ""
    model: str = ""
    created: int | None = None
    completed: int | None = None
    has_failed: bool = False
    # Whether it is the summary of a compaction.
    is_summary: bool = False
    # The call that the message's own counts describe.
    last_step: Call | None = None
    # The calls of its `step-finish` parts, by the parts' ids.
    steps: dict[str, Call] = field(default_factory=dict)
    # The times of the events that started and finished its steps.
    step_starts: set[int] = field(default_factory=set)
    step_ends: dict[str, int] = field(default_factory=dict)
    # The name of each tool that it called, and when that started to run, by the parts' ids.
    tools: dict[str, tuple[str, int | None]] = field(default_factory=dict)


def _is_event(row: Row) -> bool:
    return row.has("sessionID", "timestamp") and row.child("part").has("messageID")


def _is_part(row: Row) -> bool:
    return (
        row.has("sessionID", "type")
        and row.keyword("messageID").startswith("msg")
        and row.keyword("id").startswith("prt")
    )


def _is_message(row: Row) -> bool:
    return row.has("id", "sessionID") and row.child("time").has("created")


def _is_session(row: Row) -> bool:
    return row.keyword("id").startswith("ses") and row.child("time").has("created")


class OpenCodeReader(CountedReader):
    """Collects sessions, messages and parts, and makes calls of each message at the end."""

    name = "opencode"
    usual_time_unit = "ms"
    is_agent_log = True
    allows_text_lines = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # The messages by their session's id and their own.
        self.messages: dict[tuple[str, str], _Message] = defaultdict(_Message)
        # A subagent has a session of its own. This has the session that started it.
        self.parents: dict[Hashable, Hashable] = {}
        self.session_starts: dict[str, int] = {}
        self.compaction_times: dict[str, set[int]] = defaultdict(set)

    @staticmethod
    def recognises(row: Row) -> bool:
        return _is_event(row) or _is_part(row) or _is_message(row) or _is_session(row) or _is_session(row.child("info"))

    def read(self, row: Row) -> None:
        if _is_event(row):
            self._read_part(row.child("part"), row.label("sessionID"), self.clock.read(row, "timestamp"))
        elif _is_part(row):
            self._read_part(row, row.label("sessionID"))
        elif _is_message(row):
            self._read_message(row, row.label("sessionID"))
        elif _is_session(row):
            self._read_session(row)
        elif row.has("info", "messages"):
            self._read_export(row)
        else:
            self.row_counts["lines that are no call, skipped"] += 1

    def _read_export(self, export: Row) -> None:
        """Read what `opencode export` prints: a session with all its messages and their parts."""
        session = export.child("info").label("id", REQUIRED)
        self._read_session(export.child("info"))
        for message in export.children("messages"):
            self._read_message(message.child("info") if message.has("info") else message, session)
            for part in message.children_or_empty("parts"):
                self._read_part(part, session)

    def _read_session(self, row: Row) -> None:
        self.session_starts[row.label("id")] = self.clock.read(row.child("time"), "created")
        if parent := row.label("parentID"):
            self.parents[row.label("id")] = parent

    def _read_message(self, row: Row, session: str) -> None:
        """Read a message without its parts. The newer form has a `type` for its role, and its parts as `content`."""
        role = row.keyword("role") or row.keyword("type")
        times = row.child("time")
        created = self.clock.read(times, "created")
        if role == "compaction" or row.keyword("summary") == "true":
            self.compaction_times[session].add(created)
        if role not in ("assistant", "compaction") and not row.has("tokens"):
            self.row_counts["lines that are no call, skipped"] += 1
            return
        last_step = self._step(row, row.keyword("finish"))
        completed = self._time(times, "completed")
        model = row.label("modelID") or row.child("model").label("id")
        tools = {
            part.label("id"): (part.label("name"), self._time(part.child("time"), "ran"))
            for part in row.children_or_empty("content")
            if part.keyword("type") == "tool"
        }
        if role == "compaction" and not last_step.input_tokens:
            return
        message = self.messages[session, row.label("id", REQUIRED)]
        message.session = session
        message.model = model
        message.created = created
        message.completed = completed
        message.has_failed = bool(row.value("error"))
        message.is_summary = role == "compaction" or row.keyword("summary") == "true"
        message.last_step = last_step
        message.tools |= tools

    def _read_part(self, part: Row, session: str, time: int | None = None) -> None:
        """Read a part of a message. `time` is that of the event which carried it, if one did."""
        kind = part.keyword("type")
        if kind != "step-finish":
            self.row_counts["lines that are no call, skipped"] += 1
        if kind not in ("step-start", "step-finish", "tool"):
            return
        step = self._step(part, part.keyword("reason"))
        tool = part.label("tool"), self._time(part.child("state").child("time"), "start")
        part_id = part.label("id") or str(time or self.place)
        message = self.messages[session, part.label("messageID", REQUIRED)]
        message.session = session
        if kind == "tool":
            message.tools[part_id] = tool
        elif kind == "step-finish":
            message.steps[part_id] = step
            if time is not None:
                message.step_ends[part_id] = time
        elif time is not None:
            message.step_starts.add(time)

    def _time(self, times: Row, name: str) -> int | None:
        return self.clock.read(times, name) if times.value(name) else None

    def _step(self, row: Row, finish_reason: str) -> Call:
        """Return a call with the `tokens` of a part or a message. It has no time, session or model yet."""
        tokens = row.child("tokens")
        cache_read = tokens.child("cache").count("read", 0)
        cache_write = tokens.child("cache").count("write", 0)
        input_tokens = tokens.count("input", REQUIRED if cache_read or cache_write else 0) + cache_read + cache_write
        output_tokens = tokens.count("output", 0)
        # Older versions count the reasoning as output too, and then the total shows it.
        if tokens.count("total", None) != input_tokens + output_tokens:
            output_tokens += tokens.count("reasoning", 0)
        return Call(
            place=self.place,
            arrival=0,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            reported_hit_tokens=cache_read,
            written_tokens=cache_write,
            stop=stop_named(finish_reason.replace("-", "_")),
        )

    def complete(self) -> None:
        roots = find_roots(self.parents)
        compaction_times = {session: sorted(times) for session, times in self.compaction_times.items()}
        # A fork repeats its parent's messages under new ids, with their old times. So older sessions are taken first.
        messages = sorted(self.messages.values(), key=lambda message: self.session_starts.get(message.session, 0))
        originals: dict[Hashable, tuple[str, Call]] = {}
        copies: dict[str, list[Call]] = defaultdict(list)
        own_calls: dict[str, list[Call]] = defaultdict(list)
        for message in messages:
            for call in self._calls_of(message):
                call.session = roots.get(message.session, message.session)
                call.agent = message.session if message.session in self.parents else None
                call.num_compactions = bisect_left(compaction_times.get(message.session, []), call.arrival)
                key = call.arrival, call.duration, call.input_tokens, call.output_tokens, call.reported_hit_tokens
                session, original = originals.setdefault(key, (message.session, call))
                if session != message.session and call.agent is None and message.created is not None:
                    self.row_counts["calls that a fork or a copy repeats, merged"] += 1
                    copies[message.session].append(original)
                    continue
                if message.is_summary:
                    # The summary is written under a system prompt of its own, so it does not extend the conversation.
                    call.agent = "summary", message.session, call.arrival
                own_calls[message.session].append(call)
        for session, calls in own_calls.items():
            first_call = min(calls, key=lambda call: call.arrival)
            first_call.continues = max(copies[session], key=lambda call: call.arrival, default=None)
            self.calls += calls
        self.notes.append("A call is taken to end when its last tool starts, or else when its step finishes.")
        super().complete()

    def _calls_of(self, message: _Message) -> list[Call]:
        """Return a message's calls with their times, model and tool. Count the message as left out if it has none."""
        steps = {part_id: step for part_id, step in sorted(message.steps.items()) if step.input_tokens}
        if not steps and message.last_step and message.last_step.input_tokens:
            steps = {"": message.last_step}
        if not steps:
            self.left_out[LeftOut.FAILED if message.has_failed else LeftOut.NO_PROMPT] += 1
            return []
        if message.created is not None:
            _share_time_equally(list(steps.values()), message.created, message.completed)
        elif steps.keys() <= message.step_ends.keys():
            _time_by_events(steps, message)
        else:
            self.left_out[LeftOut.NO_MESSAGE] += len(steps)
            return []
        for call in steps.values():
            call.model = message.model
            call.provider = provider_of(message.model)
            # OpenCode also logs 0 for a provider that does not count cache writes.
            if not call.written_tokens and call.provider != Provider.ANTHROPIC:
                call.written_tokens = UNKNOWN
            _end_at_tools(call, [tool for _, tool in sorted(message.tools.items())], is_only_step=len(steps) == 1)
        return list(steps.values())


def _share_time_equally(calls: list[Call], created: int, completed: int | None) -> None:
    """Set the times of a message's calls from the message's own."""
    duration = 0 if completed is None else max(completed - created, 0) // len(calls)
    for index, call in enumerate(calls):
        call.arrival = created + index * duration
        call.duration = UNKNOWN if completed is None else duration


def _time_by_events(steps: dict[str, Call], message: _Message) -> None:
    """Set each call's times from the events that started and finished its step."""
    for part_id, call in steps.items():
        end = message.step_ends[part_id]
        earlier_starts = (start for start in message.step_starts if start <= end)
        call.arrival = max(earlier_starts, default=estimated_start(end, call.output_tokens, not_before=0))
        call.duration = end - call.arrival


def _end_at_tools(call: Call, tools: list[tuple[str, int | None]], *, is_only_step: bool) -> None:
    """Set a call's tool, and end the call when its last tool starts. A step lasts until its tools have finished."""
    end = call.arrival + call.duration
    called = [(name, start) for name, start in tools if is_only_step or (start and call.arrival <= start <= end)]
    if not called:
        return
    call.tool = called[0][0]
    call.stop = Stop.TOOL_USE
    if starts := [start for _, start in called if start and call.arrival < start <= end]:
        call.duration = max(starts) - call.arrival
