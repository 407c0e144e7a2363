"""Reads Cline's tasks, and those of Roo Code and Kilo Code, which are forks of it.

The editor's extension writes `tasks/ID/ui_messages.json`, a list of all that it showed. There each `api_req_started`
is a call, with its counts as JSON inside its text. The command line writes `sessions/ID/ID.messages.json`, in which
each assistant's message has the counts of its call.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import PurePath

from kvsim.ingest.formats.arrivals import Owner, start_at_last_input
from kvsim.ingest.formats.calls import Call, LeftOut, first_tool_name, provider_of
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.usage import add_cached_tokens_if_left_out
from kvsim.ingest.records.row import REQUIRED, Row, RowError
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.trace import TIME_PER_OUTPUT_TOKEN, UNKNOWN, Provider, Stop

_TASK_FILES = ("ui_messages.json", "task_metadata.json")
# The kinds of message that show what the answer before them did.
_TOOL_MESSAGES = ("tool", "command", "use_mcp_server", "browser_action_launch", "browser_action", "use_subagents")
_FINAL_MESSAGES = ("completion_result", "followup", "plan_mode_respond")
_COMPACTION_MESSAGES = ("condense", "condense_context", "summarize_task", "sliding_window_truncation")
# These hold sums over a subagent's calls, or over calls that were deleted when a checkpoint was restored.
_SUM_MESSAGES = ("subagent_usage", "deleted_api_reqs")


@dataclass(kw_only=True)
class _Task:
    """A task of the extension, whose messages are read in order."""

    session: Hashable
    folder: Hashable
    calls: list[Call] = field(default_factory=list)
    num_compactions: int = 0
    # The part of the history that was cut to fit the context. It changes at each cut.
    deleted_range: object = None


def _is_shown_message(row: Row) -> bool:
    return row.has("ts") and row.keyword("type") in ("say", "ask") and row.has(row.keyword("type"))


def _is_transcript(row: Row) -> bool:
    return row.has("version", "updated_at", "sessionId", "agent") and row.is_list("messages")


class ClineReader(CountedReader):
    """Collects the calls of all the tasks, and settles their models and prompt lengths at the end."""

    name = "cline"
    usual_time_unit = "ms"
    is_agent_log = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.tasks: list[_Task] = []
        # The models that each task's metadata lists, with the times from which they were used, by the task's folder.
        self.model_changes: dict[Hashable, list[tuple[int, str]]] = {}
        # The calls of the command line. Until `complete`, their `arrival` is the time at which they ended.
        self.transcript_calls: list[Call] = []
        self.input_times: dict[Owner, set[int]] = defaultdict(set)

    @staticmethod
    def recognises(row: Row) -> bool:
        # A task's metadata, and a session's manifest and summary, would otherwise be taken for tables.
        is_side_file = (
            row.has("model_usage", "files_in_context")
            or row.has("session_id", "messages_path")
            or row.has("source_message_count", "messages")
        )
        return _is_shown_message(row) or _is_transcript(row) or is_side_file

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        folder = source.path_parts[:-1]
        name = str(folder[-1]) if source.path_parts[-1] in _TASK_FILES else PurePath(source.name).stem
        self.tasks.append(_Task(session=(folder, name), folder=folder))

    def read(self, row: Row) -> None:
        if _is_transcript(row):
            self._read_transcript(row)
        elif row.keyword("say") in ("api_req_started", "api_req_finished"):
            self._read_request(row)
        else:
            self.row_counts["lines that are no call, skipped"] += 1
            if _is_shown_message(row):
                self._read_other_message(row)
            elif changes := row.children_or_empty("model_usage"):
                self.model_changes[self.tasks[-1].folder] = sorted(
                    (self.clock.read(change, "ts"), change.label("model_id")) for change in changes
                )

    def _read_request(self, row: Row) -> None:
        """Start a call. Early versions put its counts in a second message, `api_req_finished`."""
        task = self.tasks[-1]
        counts = row.child("text")
        if not counts.fields and "tokensIn" in str(row.value("text")):
            raise RowError("text has the call's counts, but is not valid JSON")
        call = Call(
            place=self.place,
            arrival=self.clock.read(row, "ts"),
            input_tokens=counts.count("tokensIn", REQUIRED if counts.count("cacheReads", 0) else 0),
            output_tokens=counts.count("tokensOut", 0),
            reported_hit_tokens=counts.count("cacheReads", 0),
            written_tokens=counts.count("cacheWrites", 0),
            session=task.session,
            model=row.child("modelInfo").label("modelId"),
            stop=Stop.OTHER if counts.keyword("cancelReason") else Stop.UNKNOWN,
        )
        if row.keyword("say") == "api_req_finished" and task.calls:
            if not call.input_tokens:
                return
            call.duration = max(call.arrival - task.calls[-1].arrival, 0)
            call.arrival = task.calls.pop().arrival
        call.num_compactions = task.num_compactions
        task.calls.append(call)

    def _read_other_message(self, row: Row) -> None:
        """Take in what a message says of the latest call's answer, or of the task's history."""
        task = self.tasks[-1]
        kind = row.keyword(row.keyword("type"))
        tool = row.child("text").label("tool") if kind == "tool" else ""
        if kind == "task" and task.calls:
            # Several tasks were joined into one file.
            self.tasks.append(_Task(session=f"task {row.label('ts')}", folder=task.folder))
            return
        if kind in _SUM_MESSAGES:
            self.left_out[LeftOut.SUMS] += 1
        if kind in _COMPACTION_MESSAGES or tool == "summarizeTask":
            task.num_compactions += 1
        if not task.calls:
            return
        call = task.calls[-1]
        # Cline cuts the history after it has logged the request, so the cut first shows in the answer's messages.
        deleted_range = row.value("conversationHistoryDeletedRange")
        if deleted_range and deleted_range != task.deleted_range:
            task.deleted_range = deleted_range
            if call.num_compactions == task.num_compactions:
                task.num_compactions += 1
                call.num_compactions += 1
        if kind in _TOOL_MESSAGES and not call.stop:
            call.stop = Stop.TOOL_USE
            call.tool = tool or kind
        elif kind in _FINAL_MESSAGES and not call.stop:
            call.stop = Stop.END_TURN

    def _read_transcript(self, row: Row) -> None:
        """Read a session of the command line. A subagent's id is its parent's, two underscores and its own."""
        session, _, agent = row.label("sessionId", REQUIRED).partition("__")
        calls = []
        model = ""
        for message in row.children("messages"):
            metrics = message.child("metrics")
            model = message.child("modelInfo").label("id") or model
            if message.keyword("role") == "user" and message.has("ts"):
                self.input_times[session, agent or None].add(self.clock.read(message, "ts"))
            elif metrics.fields:
                tool = first_tool_name(message.children_or_empty("content"), "tool_use")
                calls.append(
                    Call(
                        place=self.place,
                        arrival=self.clock.read(message, "ts"),
                        input_tokens=metrics.count(
                            "inputTokens", REQUIRED if metrics.count("cacheReadTokens", 0) else 0
                        ),
                        output_tokens=metrics.count("outputTokens", 0),
                        reported_hit_tokens=metrics.count("cacheReadTokens", 0),
                        written_tokens=metrics.count("cacheWriteTokens", 0),
                        session=session,
                        agent=agent or None,
                        model=model,
                        stop=Stop.TOOL_USE if tool else Stop.END_TURN,
                        tool=tool,
                    )
                )
        self.transcript_calls += calls

    def complete(self) -> None:
        for task in self.tasks:
            _fill_in_models(task.calls, self.model_changes.get(task.folder, []))
            _end_before_next_call(task.calls)
            self.calls += self._real_calls(task.calls)
        transcript_calls = self._real_calls(self.transcript_calls)
        start_at_last_input(transcript_calls, self.input_times)
        self.calls += transcript_calls

        # Whether the input count includes the cached tokens depends on the fork, its version and the provider.
        calls_logged_alike = defaultdict(list)
        for call in self.calls:
            calls_logged_alike[call.session, call.model].append(call)
            call.provider = provider_of(str(call.model))
        self.notes += add_cached_tokens_if_left_out(calls_logged_alike.values())
        for call in self.calls:
            # Cline also logs 0 for a provider that does not count cache writes.
            if not call.written_tokens and call.provider != Provider.ANTHROPIC:
                call.written_tokens = UNKNOWN
        super().complete()

    def _real_calls(self, calls: list[Call]) -> list[Call]:
        """Return the calls that have a prompt and are not in an earlier file, and count the others as left out."""
        kept = []
        for call in calls:
            self.builder.file, _ = call.place
            counts = call.input_tokens, call.reported_hit_tokens, call.written_tokens
            if not any(counts):
                self.left_out[LeftOut.FAILED if call.stop == Stop.OTHER else LeftOut.NO_PROMPT] += 1
            elif not self.is_repeat((call.arrival, counts, call.output_tokens)):
                kept.append(call)
        return kept


def _fill_in_models(calls: list[Call], model_changes: list[tuple[int, str]]) -> None:
    """Give each call that names no model the one that the task's metadata has for its time."""
    times = [time for time, _ in model_changes]
    for call in calls:
        if model_changes and not call.model:
            _, call.model = model_changes[max(bisect_right(times, call.arrival) - 1, 0)]


def _end_before_next_call(calls: list[Call]) -> None:
    """Give a duration to each call whose estimated one would reach into the next call. The log has no end times."""
    for call, next_call in pairwise(calls):
        gap = next_call.arrival - call.arrival
        if call.duration == UNKNOWN and 0 <= gap < call.output_tokens * TIME_PER_OUTPUT_TOKEN:
            call.duration = gap
