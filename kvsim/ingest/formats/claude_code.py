"""Claude Code's session logs (~/.claude/projects).

Lines are tied together by their times and ids, never by their order, so files may come in any.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from kvsim.ingest.formats.calls import Call, LeftOut, stop_named
from kvsim.ingest.formats.claude_output import BlockSizes, Outputs, block_sizes
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.reader import roots
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.row import Row, RowError
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Provider, Stop

_BOOKKEEPING = {"summary": "leafUuid", "file-history-snapshot": "messageId", "queue-operation": "sessionId"}

# A session and an agent.
_Owner = tuple[Hashable, Hashable]


class _Key(NamedTuple):
    message_id: Hashable
    request_id: str
    is_sidechain: bool


@dataclass(slots=True)
class _Message:
    """One answer, written over several lines. `calls` are as its last line has them, and dated at that line.

    There are several where the server sampled more than once, as it does around an advisor or a compaction.
    """

    id: Hashable
    calls: list[Call]
    first_written: int
    tool: tuple[int, str] | None
    sizes: BlockSizes

    def absorb(self, other: "_Message") -> None:
        mine, theirs = self.calls[-1], other.calls[-1]
        if (theirs.arrival, len(other.calls), theirs.output_tokens) >= (
            mine.arrival,
            len(self.calls),
            mine.output_tokens,
        ):
            self.calls = other.calls
        self.sizes |= other.sizes
        self.first_written = min(self.first_written, other.first_written)
        self.tool = min(filter(None, (self.tool, other.tool)), key=lambda tool: tool[0], default=None)


class ClaudeCodeReader(CountedReader):
    name = "claude-code"
    is_agent_log = True

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # Under each key, by the prompt's length.
        self.messages: dict[_Key, dict[int, _Message]] = defaultdict(dict)
        self.without_usage: set[_Key] = set()
        self.marks: list[tuple[str, str, Hashable, int]] = []
        self.sidechain_parents: dict[Hashable, Hashable] = {}
        self.resumed: dict[Hashable, Hashable] = {}
        self.session_of: dict[Hashable, Hashable] = {}
        self.agent_of: dict[Hashable, Hashable] = {}
        self.outputs = Outputs()

    @staticmethod
    def recognises(row: Row) -> bool:
        kind = row.word("type")
        if kind in _BOOKKEEPING:
            return row.has(_BOOKKEEPING[kind])
        in_conversation = kind in ("user", "assistant", "system", "progress")
        return in_conversation and (row.has("sessionId", "uuid") or row.child("message").has("usage"))

    def read(self, row: Row) -> None:
        kind = row.label("type").lower()
        session = row.label("sessionId") or PurePath(self.files[-1].name).stem
        agent = self._agent(row)
        if kind == "assistant":
            self._read_call(row, session, agent)
        elif kind == "user" and row.has("timestamp"):
            self.marks.append(("input", session, agent, self.clock.read(row, "timestamp")))
            self.outputs.note_result(row, session, row.child("toolUseResult").label("agentId", None))
        elif kind == "system" and row.label("subtype").lower() == "compact_boundary":
            self.marks.append(("compaction", session, agent, self.clock.read(row, "timestamp")))
        elif not kind:
            raise RowError("type is missing")
        if kind != "assistant":
            self.rows["lines that are no call, skipped"] += 1

    def _agent(self, row: Row) -> Hashable:
        """Older logs name no subagent: there each is a chain of sidechain lines, known by its first."""
        if row.word("isSidechain") != "true" and "subagents" not in self.files[-1].place[-3:]:
            return None
        if named := row.label("agentId"):
            return named
        own, parent = row.label("uuid"), row.label("parentUuid")
        if own and parent:
            self.sidechain_parents[own] = parent
        return own or self.files[-1].name

    def _read_call(self, row: Row, session: str, agent: Hashable) -> None:
        message = row.child("message")
        usage, model = message.child("usage"), message.label("model")
        if model == "<synthetic>" or row.word("isApiErrorMessage") == "true":
            self.left_out[LeftOut.FAILED if row.word("isApiErrorMessage") == "true" else LeftOut.NO_PROMPT] += 1
            return
        request_id = row.label("requestId")
        key = _Key(message.label("id") or request_id or self.place, request_id, agent is not None)
        written, stop = self.clock.read(row, "timestamp"), stop_named(message.word("stop_reason"))
        calls = []
        iterations = usage.items("iterations")
        for each in iterations if len(iterations) > 1 or (iterations and _is_zero(usage)) else [usage]:
            # An advisor is another model, with a prompt of its own.
            owner = (agent, "advisor") if each.word("type") == "advisor_message" else agent
            call = Call(self.place, written, UNKNOWN, 0, session, each.label("model") or model, owner, stop=stop)
            read_usage(call, [each])
            if call.input_tokens == UNKNOWN and each.count("cache_read_input_tokens", 0) > 0:
                raise RowError("input_tokens is missing")
            call.reported, call.provider = max(call.reported, 0), Provider.ANTHROPIC
            calls += [call] if call.input_tokens != UNKNOWN else []
        if not calls:
            self.without_usage.add(key)
            return
        tools = (block.label("name") for block in message.items("content") if block.word("type") == "tool_use")
        first_tool = next(((written, tool) for tool in tools), None)
        new = _Message(key.message_id, calls, written, first_tool, {} if stop else block_sizes(message))
        known = self.messages[key].setdefault(sum(call.input_tokens for call in calls), new)
        if known is not new:
            self.rows["repeated lines of one call, merged"] += 1
            if known.calls[0].session != session:
                self._join(known.calls[0].session, session)
            known.absorb(new)

    def _join(self, *sessions: Hashable) -> None:
        """A resumed session repeats the calls of the one that it continues."""
        tops = set()
        for session in sessions:
            while session in self.resumed:
                session = self.resumed[session]
            tops.add(session)
        if len(tops) > 1:
            self.resumed[max(tops, key=str)] = min(tops, key=str)

    def _owner(self, session: Hashable, agent: Hashable) -> _Owner:
        root = self.agent_of.get(own := agent[0] if isinstance(agent, tuple) else agent, own)
        return self.session_of.get(session, session), (root, "advisor") if isinstance(agent, tuple) else root

    def _answers(self, inputs: dict[_Owner, list[int]]) -> Iterator[tuple[_Message, _Owner]]:
        """Lines of one id and unequal usage are one answer, unless a gateway gave the id to several."""
        for (_, request_id, _), by_prompt in self.messages.items():
            current, *later = sorted(by_prompt.values(), key=lambda each: each.first_written)
            for message in [*later, None]:
                last = current.calls[-1]
                who = self._owner(last.session, last.agent[0] if isinstance(last.agent, tuple) else last.agent)
                if message is None or (
                    message.calls[-1].session != last.session
                    or (not request_id and _any_between(inputs[who], current.first_written, message.first_written))
                ):
                    yield current, who
                    current = message or current
                else:
                    self.rows["repeated lines of one call, merged"] += 1
                    current.absorb(message)

    def _repeated(self, answers: list[tuple[_Message, _Owner]]) -> dict[int, Call]:
        """The log of a side question or a fork repeats its parent's answers. By `id()`, the call behind each copy."""
        originals: dict[Hashable, Call] = {}
        copies: dict[int, Call] = {}
        for message, (session, agent) in sorted(answers, key=lambda each: each[1][1] is not None):
            call = message.calls[-1]
            in_main = session, message.id, call.input_tokens, call.reported
            # Subagents that start together may be alike in all but their times, if a gateway repeats its ids.
            in_sidechain = *in_main, message.first_written
            if agent is None:
                originals.setdefault(in_main, call)
            elif (original := originals.get(in_main) or originals.setdefault(in_sidechain, call)) is not call:
                copies[id(message)] = original
                self.rows["calls that a side question or a fork repeats, skipped"] += 1
        return copies

    def complete(self) -> None:
        self.session_of, self.agent_of = roots(self.resumed), roots(self.sidechain_parents)
        times: dict[str, dict[_Owner, list[int]]] = {"input": defaultdict(list), "compaction": defaultdict(list)}
        for kind, session, agent, time in sorted(set(self.marks), key=lambda mark: mark[3]):
            times[kind][self._owner(session, agent)].append(time)
        if unused := len(self.without_usage - set(self.messages)):
            self.left_out[LeftOut.NO_PROMPT] += unused
        previous: dict[_Owner, tuple[int, int]] = {}
        answers = sorted(
            self._answers(times["input"]), key=lambda each: (each[0].first_written, each[0].calls[0].input_tokens)
        )
        copies = self._repeated(answers)
        last_copied: dict[_Owner, tuple[Call, int]] = {}
        epochs_inherited: dict[_Owner, int] = defaultdict(int)
        for message, who in answers:
            epoch = bisect_left(times["compaction"][who], message.first_written)
            if id(message) in copies:
                last_copied[who] = copies[id(message)], epoch
                continue
            if who in last_copied:
                original, epoch_then = last_copied.pop(who)
                message.calls[0].continues, epochs_inherited[who] = original, original.epoch - epoch_then
            # An assistant line is dated when output was written. The request left at the input before it.
            inputs, last, end = times["input"][who], message.calls[-1], message.calls[-1].arrival
            at = bisect_right(inputs, message.first_written)
            arrival = inputs[at - 1] if at else message.first_written
            if who in previous and arrival < previous[who][0]:
                arrival = min(previous[who][1], message.first_written)
            previous[who] = message.first_written, end
            if not last.stop:
                self.outputs.settle(last, message.sizes)
            stop = last.stop or (Stop.TOOL_USE if message.tool else Stop.END_TURN)
            step = (end - arrival) // len(message.calls)
            for index, call in enumerate(message.calls):
                call.session, call.agent = self._owner(call.session, call.agent)
                call.arrival, call.duration, call.stop = arrival + index * step, step, Stop.TOOL_USE
                call.epoch = epoch + epochs_inherited[who]
            last.duration, last.stop, last.tool = end - last.arrival, stop, message.tool[1] if message.tool else None
            self.calls += message.calls
        self.stub_outputs = len(self.outputs.estimated)
        self.notes.append("A call is taken to arrive at the user line before it, and to end at its last line.")
        super().complete()


def _is_zero(usage: Row) -> bool:
    return not any(usage.count(f"{part}input_tokens", 0) for part in ("", "cache_read_", "cache_creation_"))


def _any_between(times: list[int], after: int, until: int) -> bool:
    return bisect_right(times, after) < bisect_right(times, until)
