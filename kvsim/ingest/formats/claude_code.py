"""Reads Claude Code's session logs (~/.claude/projects).

One answer is written as several `assistant` lines, which must be merged. No line says when a request was sent, so
that is taken from the `user` line before it. Lines are tied together by their times and ids, never by their order,
so the files may be read in any order.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import PurePath
from typing import NamedTuple

from kvsim.ingest.formats.billing_terms import read_billing_terms
from kvsim.ingest.formats.calls import Call, LeftOut, first_tool_name, provider_behind, stop_named
from kvsim.ingest.formats.claude_output import BlockSizes, OutputLengths, block_sizes
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.reader import find_roots
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.row import Row, RowError
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Provider, ServiceTier, Stop

# The types of line that are not part of the conversation, each with a field that marks it as Claude Code's.
_BOOKKEEPING = {"summary": "leafUuid", "file-history-snapshot": "messageId", "queue-operation": "sessionId"}

# A session, and an agent in it.
_Owner = tuple[Hashable, Hashable]
# The session, the agent and the time of a line.
_Event = tuple[Hashable, Hashable, int]


class _AnswerKey(NamedTuple):
    """What the lines of one answer have in common. A sidechain is the conversation of a subagent."""

    message_id: Hashable
    request_id: str
    is_sidechain: bool


@dataclass(slots=True, kw_only=True, eq=False)
class _Answer:
    """One answer of the model, merged from the lines that it was written in."""

    message_id: Hashable
    # The calls as the answer's last line has them. Until `complete`, their `arrival` is the time of that line. There
    # are several if the server sampled more than once, as it does around an advisor or a compaction.
    calls: list[Call]
    # The time of the answer's first line.
    first_written: int
    # The time and the name of the answer's first tool call.
    tool: tuple[int, str] | None
    sizes: BlockSizes

    def merge(self, other: "_Answer") -> None:
        """Take in more lines of the same answer."""
        if other._progress() >= self._progress():
            self.calls = other.calls
        self.sizes |= other.sizes
        self.first_written = min(self.first_written, other.first_written)
        if other.tool and (self.tool is None or other.tool[0] < self.tool[0]):
            self.tool = other.tool

    def _progress(self) -> tuple[int, int, int]:
        """Return a key that is greater for lines written later in the answer."""
        last_call = self.calls[-1]
        return last_call.arrival, len(self.calls), last_call.output_tokens


class ClaudeCodeReader(CountedReader):
    """Collects answers, inputs and compactions from all the files, and makes timed calls of them at the end."""

    name = "claude-code"
    is_agent_log = True
    resembles = ("claude-stream",)

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # Under each key, the answers by the length of their prompt.
        self.answers: dict[_AnswerKey, dict[int, _Answer]] = defaultdict(dict)
        self.without_usage: set[_AnswerKey] = set()
        # An input is a user's message or a tool's result.
        self.inputs: list[_Event] = []
        self.compactions: list[_Event] = []
        # Links from a sidechain line to its parent line, and between sessions of which one resumes the other.
        self.sidechain_parents: dict[Hashable, Hashable] = {}
        self.joined_sessions: dict[Hashable, Hashable] = {}
        # Where those links finally lead. `complete` fills these in.
        self.root_agents: dict[Hashable, Hashable] = {}
        self.root_sessions: dict[Hashable, Hashable] = {}
        self.outputs = OutputLengths()

    @staticmethod
    def recognises(row: Row) -> bool:
        kind = row.keyword("type")
        if kind in _BOOKKEEPING:
            return row.has(_BOOKKEEPING[kind])
        in_conversation = kind in ("user", "assistant", "system", "progress") and not row.has("usageMetadata")
        return in_conversation and (row.has("sessionId", "uuid") or row.child("message").has("usage"))

    def read(self, row: Row) -> None:
        kind = row.label("type").lower()
        session = row.label("sessionId") or PurePath(self.files[-1].name).stem
        agent = self._agent(row)
        if kind == "assistant":
            self._read_answer(row, session, agent)
            return
        if not kind:
            raise RowError("type is missing")
        if kind == "user" and row.has("timestamp"):
            self.inputs.append((session, agent, self.clock.read(row, "timestamp")))
            self.outputs.note_subagent_result(row, session, row.child("toolUseResult").label("agentId", None))
        elif kind == "system" and row.label("subtype").lower() == "compact_boundary":
            self.compactions.append((session, agent, self.clock.read(row, "timestamp")))
        self.row_counts["lines that are no call, skipped"] += 1

    def _agent(self, row: Row) -> Hashable:
        """Return the subagent that wrote a line, or None for the main agent.

        Older logs do not name subagents. There the line's own id is returned, and `_owner` later follows the parent
        links to the subagent's first line.
        """
        if row.keyword("isSidechain") != "true" and "subagents" not in self.files[-1].path_parts[-3:]:
            return None
        if agent_id := row.label("agentId"):
            return agent_id
        line_id = row.label("uuid")
        parent_id = row.label("parentUuid")
        if line_id and parent_id:
            self.sidechain_parents[line_id] = parent_id
        return line_id or self.files[-1].name

    def _read_answer(self, row: Row, session: str, agent: Hashable) -> None:
        """Read an `assistant` line, and merge it with the other lines of its answer."""
        message = row.child("message")
        model = message.label("model")
        if row.keyword("isApiErrorMessage") == "true":
            self.left_out[LeftOut.FAILED] += 1
            return
        if model == "<synthetic>":
            # Claude Code wrote this answer itself, without calling a model.
            self.left_out[LeftOut.NO_PROMPT] += 1
            return
        request_id = row.label("requestId")
        key = _AnswerKey(message.label("id") or request_id or self.place, request_id, agent is not None)
        written = self.clock.read(row, "timestamp")
        stop = stop_named(message.keyword("stop_reason"))
        calls = []
        for usage in _usage_of_each_call(message.child("usage")):
            called_model = usage.label("model") or model
            is_advisor = usage.keyword("type") == "advisor_message"
            call = Call(
                place=self.place,
                arrival=written,
                session=session,
                # An advisor is another model, with a prompt of its own.
                agent=(agent, "advisor") if is_advisor else agent,
                model=called_model,
                provider=provider_behind(called_model, Provider.ANTHROPIC),
                stop=stop,
            )
            read_usage(call, [usage])
            read_billing_terms(call, [message.child("usage")])
            if is_advisor and call.service_tier == ServiceTier.FAST:
                # Fast mode speeds up only the model that asks for the advice.
                call.service_tier = ServiceTier.STANDARD
            call.reported_hit_tokens = max(call.reported_hit_tokens, 0)
            if call.input_tokens != UNKNOWN:
                calls.append(call)
            elif usage.count("cache_read_input_tokens", 0) > 0:
                raise RowError("input_tokens is missing")
        if not calls:
            self.without_usage.add(key)
            return

        tool = first_tool_name(message.children_or_empty("content"), "tool_use")
        answer = _Answer(
            message_id=key.message_id,
            calls=calls,
            first_written=written,
            tool=None if tool is None else (written, tool),
            # A line with a stop reason has the final count, so its text need not be measured.
            sizes={} if stop else block_sizes(message),
        )
        earlier = self.answers[key].setdefault(sum(call.input_tokens for call in calls), answer)
        if earlier is not answer:
            self.row_counts["repeated lines of one call, merged"] += 1
            if earlier.calls[0].session != session:
                self._join_sessions(earlier.calls[0].session, session)
            earlier.merge(answer)

    def _join_sessions(self, *sessions: Hashable) -> None:
        """Make one session of two that have the same answer. A resumed session repeats the one that it continues."""
        roots = set()
        for session in sessions:
            while session in self.joined_sessions:
                session = self.joined_sessions[session]
            roots.add(session)
        if len(roots) > 1:
            self.joined_sessions[max(roots, key=str)] = min(roots, key=str)

    def _owner(self, session: Hashable, agent: Hashable) -> _Owner:
        """Return the session and the agent that a line belongs to, now that all the links between lines are known."""
        session = self.root_sessions.get(session, session)
        advised = _without_advisor(agent)
        root_agent = self.root_agents.get(advised, advised)
        return session, (root_agent, "advisor") if isinstance(agent, tuple) else root_agent

    def _times_by_owner(self, events: list[_Event]) -> dict[_Owner, list[int]]:
        """Return the sorted times of each agent's events."""
        times = defaultdict(list)
        for session, agent, time in sorted(set(events), key=lambda event: event[2]):
            times[self._owner(session, agent)].append(time)
        return times

    def _owner_of_answer(self, answer: _Answer) -> _Owner:
        """Return the session and the agent that asked for an answer."""
        last_call = answer.calls[-1]
        return self._owner(last_call.session, _without_advisor(last_call.agent))

    def _merged_answers(self, input_times: dict[_Owner, list[int]]) -> Iterator[_Answer]:
        """Yield the answers, after merging those that have one key but unequal prompt lengths.

        They stay apart if a gateway seems to have given one id to several answers: if they are in different sessions,
        or have no request id and an input between them.
        """
        for key, by_prompt_length in self.answers.items():
            current, *later = sorted(by_prompt_length.values(), key=lambda answer: answer.first_written)
            for answer in later:
                inputs = input_times[self._owner_of_answer(current)]
                has_input_between = _any_between(inputs, current.first_written, answer.first_written)
                in_other_session = answer.calls[-1].session != current.calls[-1].session
                if in_other_session or (has_input_between and not key.request_id):
                    yield current
                    current = answer
                else:
                    self.row_counts["repeated lines of one call, merged"] += 1
                    current.merge(answer)
            yield current

    def _find_copies(self, answers: list[tuple[_Answer, _Owner]]) -> dict[_Answer, Call]:
        """Return the answers that are copies, each with the original call.

        The log of a side question or a fork starts by repeating its parent's answers.
        """
        originals: dict[Hashable, Call] = {}
        copies = {}
        main_agents_first = sorted(answers, key=lambda pair: pair[1][1] is not None)
        for answer, (session, agent) in main_agents_first:
            call = answer.calls[-1]
            key = session, answer.message_id, call.input_tokens, call.reported_hit_tokens
            if agent is None:
                originals.setdefault(key, call)
                continue
            # If a gateway repeats its ids, subagents that start together may be alike in all but their times.
            original = originals.get(key) or originals.setdefault((*key, answer.first_written), call)
            if original is not call:
                copies[answer] = original
                self.row_counts["calls that a side question or a fork repeats, skipped"] += 1
        return copies

    def complete(self) -> None:
        self.root_sessions = find_roots(self.joined_sessions)
        self.root_agents = find_roots(self.sidechain_parents)
        input_times = self._times_by_owner(self.inputs)
        compaction_times = self._times_by_owner(self.compactions)
        if num_without_usage := len(self.without_usage - set(self.answers)):
            self.left_out[LeftOut.NO_PROMPT] += num_without_usage
        answers = [(answer, self._owner_of_answer(answer)) for answer in self._merged_answers(input_times)]
        answers.sort(key=lambda pair: (pair[0].first_written, pair[0].calls[0].input_tokens))
        copies = self._find_copies(answers)

        # For each agent, the times of the first and the last line of its latest answer.
        previous_answer: dict[_Owner, tuple[int, int]] = {}
        # For each fork, the last call that it copied from its parent, and its own compactions up to then.
        last_copied: dict[_Owner, tuple[Call, int]] = {}
        inherited_compactions: dict[_Owner, int] = defaultdict(int)
        for answer, owner in answers:
            num_compactions = bisect_left(compaction_times[owner], answer.first_written)
            if answer in copies:
                last_copied[owner] = copies[answer], num_compactions
                continue
            if owner in last_copied:
                original, compactions_at_copy = last_copied.pop(owner)
                answer.calls[0].continues = original
                inherited_compactions[owner] = original.num_compactions - compactions_at_copy
            arrival = _arrival(answer, input_times[owner], previous_answer.get(owner))
            previous_answer[owner] = answer.first_written, answer.calls[-1].arrival
            self._add_calls(answer, arrival, num_compactions + inherited_compactions[owner])
        self.num_estimated_outputs = len(self.outputs.estimated)
        self.notes.append("A call is taken to arrive at the user line before it, and to end at its last line.")
        super().complete()

    def _add_calls(self, answer: _Answer, arrival: int, num_compactions: int) -> None:
        """Add an answer's calls. They share the time from `arrival` to the answer's last line equally."""
        last_call = answer.calls[-1]
        end = last_call.arrival
        stop = last_call.stop
        if not stop:
            self.outputs.correct(last_call, answer.sizes)
            stop = Stop.TOOL_USE if answer.tool else Stop.END_TURN
        duration = (end - arrival) // len(answer.calls)
        for index, call in enumerate(answer.calls):
            call.session, call.agent = self._owner(call.session, call.agent)
            call.arrival = arrival + index * duration
            call.duration = duration
            call.stop = Stop.TOOL_USE
            call.num_compactions = num_compactions
        last_call.duration = end - last_call.arrival
        last_call.stop = stop
        last_call.tool = answer.tool[1] if answer.tool else None
        self.calls += answer.calls


def _usage_of_each_call(usage: Row) -> list[Row]:
    """Return one usage object for each time that the server sampled for an answer."""
    iterations = usage.children_or_empty("iterations")
    if len(iterations) > 1:
        return iterations
    prompt_counts = "input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"
    if iterations and not any(usage.count(name, 0) for name in prompt_counts):
        return iterations
    return [usage]


def _without_advisor(agent: Hashable) -> Hashable:
    """Return the agent that an advisor serves. Any other agent is returned as it is."""
    return agent[0] if isinstance(agent, tuple) else agent


def _arrival(answer: _Answer, input_times: list[int], previous_answer: tuple[int, int] | None) -> int:
    """Return when the request for an answer was sent, which is usually at its agent's last input before it.

    `previous_answer` has the times of the first and the last line of the agent's previous answer.
    """
    num_earlier_inputs = bisect_right(input_times, answer.first_written)
    arrival = input_times[num_earlier_inputs - 1] if num_earlier_inputs else answer.first_written
    if previous_answer:
        previous_start, previous_end = previous_answer
        if arrival < previous_start:
            # That input was already answered, so this request followed the previous answer directly.
            return min(previous_end, answer.first_written)
    return arrival


def _any_between(times: list[int], after: int, until: int) -> bool:
    """Return whether any of the sorted times is later than `after` and no later than `until`."""
    return bisect_right(times, after) < bisect_right(times, until)
