"""What `claude -p --output-format stream-json` prints. Its lines are in order, and few of them have a time."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field

from kvsim.ingest.formats.calls import Call, LeftOut, stop_named
from kvsim.ingest.formats.claude_output import BlockSizes, Outputs, block_sizes
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.row import REQUIRED, Row, plain_key
from kvsim.ingest.sources import Source
from kvsim.settings import ReadOptions
from kvsim.trace.trace import TIME_PER_OUTPUT_TOKEN, UNKNOWN, Provider, Stop


@dataclass(slots=True)
class _Run:
    """The lines of one prompt, up to its `result`. `times` has what is known of when each call left and ended."""

    calls: list[Call] = field(default_factory=list)
    times: list[tuple[int, Hashable, int]] = field(default_factory=list)
    total: Call | None = None


class ClaudeStreamReader(CountedReader):
    name = "claude-stream"
    is_agent_log = among_other_lines = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.runs: list[_Run] = []
        self.latest_run: dict[str, _Run] = {}
        self.known: dict[Hashable, Call] = {}
        self.unfinished: dict[Call, BlockSizes] = {}
        self.epochs: defaultdict[Hashable, int] = defaultdict(int)
        self.outputs = Outputs()

    @staticmethod
    def recognises(row: Row) -> bool:
        is_notice = row.word("type") == "system" and row.has("subtype") and not row.value("timestamp")
        in_conversation = "parenttooluseid" in map(plain_key, row.fields)
        return row.has("session_id", "type") and (is_notice or in_conversation)

    def open(self, source: Source, unit: str, first_rows: list[Row]) -> None:
        super().open(source, unit, first_rows)
        self.latest_run = {}

    def read(self, row: Row) -> None:
        kind, session, message = row.label("type", REQUIRED).lower(), row.label("session_id"), row.child("message")
        agent = row.label("parent_tool_use_id", None)
        time = self.clock.read(row, "timestamp") if kind in ("user", "assistant") and row.value("timestamp") else None
        if session not in self.latest_run:
            self.runs.append(self.latest_run.setdefault(session, _Run()))
        run = self.latest_run[session]
        if kind == "assistant":
            self._read_call(message, run, session, agent)
        else:
            self.rows["lines that are no call, skipped"] += 1
        if time is not None:
            run.times.append((len(run.calls), agent, time))
        if kind == "user":
            for block in message.items("content"):
                self.outputs.note_result(row, session, block.label("tool_use_id"))
        elif kind == "result":
            run.total = Call(self.place, 0, UNKNOWN, 0)
            read_usage(run.total, [row.child("usage")])
            del self.latest_run[session]
        elif row.word("subtype") == "compact_boundary":
            self.epochs[session, agent] += 1

    def _read_call(self, message: Row, run: _Run, session: str, agent: str | None) -> None:
        new = Call(self.place, 0, UNKNOWN, 0, session, message.label("model"), agent, provider=Provider.ANTHROPIC)
        read_usage(new, [message.child("usage")])
        if new.input_tokens == UNKNOWN:
            self.left_out[LeftOut.NO_PROMPT] += 1
            return
        call = self.known.setdefault((session, message.label("id") or self.place, new.input_tokens), new)
        if call is new:
            call.reported, call.epoch, self.unfinished[call] = max(call.reported, 0), self.epochs[session, agent], {}
            run.calls.append(call)
        else:
            self.rows["repeated lines of one call, merged"] += 1
        tools = (block.label("name") for block in message.items("content") if block.word("type") == "tool_use")
        call.output_tokens, call.tool = max(call.output_tokens, new.output_tokens), call.tool or next(tools, None)
        call.stop = stop_named(message.word("stop_reason")) or call.stop
        self.unfinished[call] |= block_sizes(message)

    def complete(self) -> None:
        for call, sizes in self.unfinished.items():
            if not call.stop:
                self.outputs.settle(call, sizes)
                call.stop = Stop.TOOL_USE if call.tool else Stop.END_TURN
        latest: dict[Hashable, Call] = {}
        for run in filter(lambda run: run.calls, self.runs):
            # Whether the total covers the subagents shows in its input tokens.
            for calls in ([call for call in run.calls if call.agent is None], run.calls):
                if run.total and run.total.input_tokens == sum(call.input_tokens for call in calls):
                    self.outputs.share_out(run.total.output_tokens, calls)
            if before := latest.get(run.calls[0].session):
                run.times = run.times or [(0, None, before.arrival + before.output_tokens * TIME_PER_OUTPUT_TOKEN)]
            if run.times:
                _date(run)
                self.calls += run.calls
                latest[run.calls[0].session] = run.calls[-1]
            else:
                self.left_out[LeftOut.NO_TIME] += len(run.calls)
        self.stub_outputs = len(self.outputs.estimated.intersection(self.calls))
        self.notes.append("A call is taken to arrive at the tool's result before it. Outputs share their run's total.")
        super().complete()


def _date(run: _Run) -> None:
    """A call leaves at its agent's last dated line, or else at anyone's, and ends by its agent's next."""
    times_before: defaultdict[int, list[tuple[Hashable, int]]] = defaultdict(list)
    for position, agent, time in run.times:
        times_before[position].append((agent, time))
    undated, _, now = run.times[0]
    now -= sum(call.output_tokens for call in run.calls[:undated]) * TIME_PER_OUTPUT_TOKEN
    ready: dict[Hashable, int] = {}
    under_way: dict[Hashable, Call] = {}
    for position, call in enumerate([*run.calls, None]):
        for agent, now in times_before[position]:
            ready[agent] = now
            if last := under_way.pop(agent, None):
                last.duration = max(min(last.duration, now - last.arrival), 0)
        if call:
            call.arrival, call.duration = ready.get(call.agent, now), call.output_tokens * TIME_PER_OUTPUT_TOKEN
            ready[call.agent], under_way[call.agent] = call.arrival + call.duration, call
            now += call.duration * (position < undated)
