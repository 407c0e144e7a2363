"""Reads what `claude -p --output-format stream-json` prints. Its lines are in order, but few of them have a time."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kvsim.ingest.formats.billing_terms import read_billing_terms
from kvsim.ingest.formats.calls import Call, LeftOut, first_tool_name, provider_behind, stop_named
from kvsim.ingest.formats.claude_output import BlockSizes, OutputLengths, block_sizes
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.row import REQUIRED, Row, plain_key
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.trace import TIME_PER_OUTPUT_TOKEN, UNKNOWN, Provider, Stop


class _TimedLine(NamedTuple):
    """A line that has a time, and how many of its task's calls had been seen by then."""

    calls_before: int
    agent: Hashable
    time: int


@dataclass(slots=True)
class _Task:
    """All that one prompt of the user led to, up to its `result` line."""

    calls: list[Call] = field(default_factory=list)
    timed_lines: list[_TimedLine] = field(default_factory=list)
    # The token counts of the `result` line, which are sums over the task's calls.
    total: Call | None = None


class ClaudeStreamReader(CountedReader):
    """Groups the lines into tasks, and estimates each call's times from the few lines that have one."""

    name = "claude-stream"
    is_agent_log = True
    resembles = ("claude-code",)
    allows_text_lines = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.tasks: list[_Task] = []
        # For each session of the current file, the task that has no `result` yet.
        self.open_tasks: dict[str, _Task] = {}
        # The calls by session, message id and input tokens, which the lines of one call have in common.
        self.calls_by_key: dict[Hashable, Call] = {}
        self.answer_sizes: dict[Call, BlockSizes] = {}
        # The compactions so far, by session and agent.
        self.num_compactions: defaultdict[Hashable, int] = defaultdict(int)
        self.outputs = OutputLengths()

    @staticmethod
    def recognises(row: Row) -> bool:
        is_notice = row.keyword("type") == "system" and row.has("subtype") and not row.value("timestamp")
        in_conversation = "parenttooluseid" in map(plain_key, row.fields)
        return row.has("session_id", "type") and (is_notice or in_conversation)

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self.open_tasks = {}

    def read(self, row: Row) -> None:
        kind = row.label("type", REQUIRED).lower()
        session = row.label("session_id")
        message = row.child("message")
        agent = row.label("parent_tool_use_id", None)
        has_time = kind in ("user", "assistant") and row.value("timestamp")
        time = self.clock.read(row, "timestamp") if has_time else None
        if session not in self.open_tasks:
            self.open_tasks[session] = _Task()
            self.tasks.append(self.open_tasks[session])
        task = self.open_tasks[session]

        if kind == "assistant":
            self._read_call(message, task, session, agent)
        else:
            self.row_counts["lines that are no call, skipped"] += 1
        if time is not None:
            task.timed_lines.append(_TimedLine(len(task.calls), agent, time))
        if kind == "user":
            for block in message.children_or_empty("content"):
                self.outputs.note_subagent_result(row, session, block.label("tool_use_id"))
        elif kind == "result":
            task.total = Call(place=self.place, arrival=0)
            read_usage(task.total, [row.child("usage")])
            del self.open_tasks[session]
        elif row.keyword("subtype") == "compact_boundary":
            self.num_compactions[session, agent] += 1

    def _read_call(self, message: Row, task: _Task, session: str, agent: str | None) -> None:
        """Add an `assistant` line to the task as a new call, or merge it into the call that it continues."""
        model = message.label("model")
        provider = provider_behind(model, Provider.ANTHROPIC)
        new = Call(place=self.place, arrival=0, session=session, agent=agent, model=model, provider=provider)
        read_usage(new, [message.child("usage")])
        read_billing_terms(new, [message.child("usage")])
        if new.input_tokens == UNKNOWN:
            self.left_out[LeftOut.NO_PROMPT] += 1
            return
        call = self.calls_by_key.setdefault((session, message.label("id") or self.place, new.input_tokens), new)
        if call is new:
            call.reported_hit_tokens = max(call.reported_hit_tokens, 0)
            call.num_compactions = self.num_compactions[session, agent]
            self.answer_sizes[call] = {}
            task.calls.append(call)
        else:
            self.row_counts["repeated lines of one call, merged"] += 1
        call.output_tokens = max(call.output_tokens, new.output_tokens)
        call.service_tier = call.service_tier or new.service_tier
        call.tool = call.tool or first_tool_name(message.children_or_empty("content"), "tool_use")
        call.stop = stop_named(message.keyword("stop_reason")) or call.stop
        self.answer_sizes[call] |= block_sizes(message)

    def complete(self) -> None:
        for call, sizes in self.answer_sizes.items():
            if not call.stop:
                self.outputs.correct(call, sizes)
                call.stop = Stop.TOOL_USE if call.tool else Stop.END_TURN
        latest_call: dict[Hashable, Call] = {}
        for task in self.tasks:
            if not task.calls:
                continue
            self._match_total_output(task)
            session = task.calls[0].session
            if not task.timed_lines and (previous := latest_call.get(session)):
                # A task with no time of its own starts when the session's previous one ends.
                previous_end = previous.arrival + previous.output_tokens * TIME_PER_OUTPUT_TOKEN
                task.timed_lines = [_TimedLine(calls_before=0, agent=None, time=previous_end)]
            if task.timed_lines:
                _set_times(task)
                self.calls += task.calls
                latest_call[session] = task.calls[-1]
            else:
                self.left_out[LeftOut.NO_TIME] += len(task.calls)
        self.num_estimated_outputs = len(self.outputs.estimated.intersection(self.calls))
        self.notes.append(
            "A call is taken to arrive at the tool's result before it. Output lengths are adjusted to add up to the "
            "total in each result line."
        )
        super().complete()

    def _match_total_output(self, task: _Task) -> None:
        """Adjust the output lengths to the task's total. Its input tokens show whether it includes the subagents."""
        main_calls = [call for call in task.calls if call.agent is None]
        for calls in (main_calls, task.calls):
            if task.total and task.total.input_tokens == sum(call.input_tokens for call in calls):
                self.outputs.match_total(task.total.output_tokens, calls)


def _set_times(task: _Task) -> None:
    """Set the arrival and the duration of each call in a task that has at least one timed line.

    A call arrives at its agent's last timed line or, failing that, at any agent's. It lasts as long as its output
    takes to generate, but ends by its agent's next timed line.
    """
    lines_before_call = defaultdict(list)
    for line in task.timed_lines:
        lines_before_call[line.calls_before].append(line)
    # The calls before the first timed line are placed back to back, so that they end at that line.
    num_untimed = task.timed_lines[0].calls_before
    untimed_tokens = sum(call.output_tokens for call in task.calls[:num_untimed])
    now = task.timed_lines[0].time - untimed_tokens * TIME_PER_OUTPUT_TOKEN

    ready_at: dict[Hashable, int] = {}
    running: dict[Hashable, Call] = {}
    # The last round has no call. It handles the lines after the last one.
    for position, call in enumerate([*task.calls, None]):
        for line in lines_before_call[position]:
            now = line.time
            ready_at[line.agent] = now
            if ended := running.pop(line.agent, None):
                ended.duration = max(min(ended.duration, now - ended.arrival), 0)
        if call:
            call.arrival = ready_at.get(call.agent, now)
            call.duration = call.output_tokens * TIME_PER_OUTPUT_TOKEN
            ready_at[call.agent] = call.arrival + call.duration
            running[call.agent] = call
            if position < num_untimed:
                now += call.duration
