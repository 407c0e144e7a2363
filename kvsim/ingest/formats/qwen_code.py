"""Reads Qwen Code's chat logs (~/.qwen/projects).

The lines are laid out like Claude Code's, with Gemini's token counts. Most calls are logged twice: as an `assistant`
line, which has the answer's place in the conversation, and as an `api_response` event, which has its times. A call
whose answer joins no conversation, such as one that writes a summary, has only the event.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from kvsim.ingest.formats.arrivals import Owner, start_at_last_input
from kvsim.ingest.formats.calls import Call, LeftOut, provider_of
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import REQUIRED, Row
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Stop

# The main agent's prompt ids are the session's id, this mark and a number. A subagent's are "session#agent#number".
_MAIN_PROMPT_MARK = "########"


class _CountNames(NamedTuple):
    """What one kind of line calls each token count. The prompt's count includes the cached tokens."""

    prompt: str
    cached: str
    output: str
    total: str


_IN_ANSWER = _CountNames("promptTokenCount", "cachedContentTokenCount", "candidatesTokenCount", "totalTokenCount")
_IN_EVENT = _CountNames("input_token_count", "cached_content_token_count", "output_token_count", "total_token_count")


class QwenCodeReader(CountedReader):
    """Collects the answers and the events, and pairs them up at the end. A fork repeats lines under their own ids."""

    name = "qwen-code"
    is_agent_log = True
    resembles = ("claude-code", "claude-stream")

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        # The calls by the ids of their lines. Until `complete`, an answer's `arrival` is the time at which it ended.
        self.answers: dict[Hashable, Call] = {}
        self.events: dict[Hashable, Call] = {}
        # The line that each line follows. A rewind makes that another than the one before it in the file.
        self.parents: dict[Hashable, str] = {}
        self.input_times: dict[Owner, set[int]] = defaultdict(set)
        self.compaction_times: dict[Owner, set[int]] = defaultdict(set)

    @staticmethod
    def recognises(row: Row) -> bool:
        has_own_field = any(map(row.has, ("usageMetadata", "systemPayload", "provenance")))
        return row.has("sessionId", "type") and (has_own_field or row.child("message").has("parts"))

    def read(self, row: Row) -> None:
        kind = row.label("type", REQUIRED).lower()
        owner = row.label("sessionId", REQUIRED), row.label("agentId", None)
        line_id = row.label("uuid") or self.place
        event = row.child("systemPayload").child("uiEvent")
        if kind == "assistant" and row.value("usageMetadata"):
            self._keep(self.answers, line_id, self._answer(row), row)
        elif event.keyword("event.name").endswith("api_response"):
            self._keep(self.events, line_id, self._event(row, event), row)
        elif event.keyword("event.name").endswith("api_error") and line_id not in self.parents:
            self.left_out[LeftOut.FAILED] += 1
        else:
            if kind in ("user", "tool_result"):
                self.input_times[owner].add(self.clock.read(row, "timestamp"))
            elif row.keyword("subtype") == "chat_compression":
                self.compaction_times[owner].add(self.clock.read(row, "timestamp"))
            self.row_counts["lines that are no call, skipped"] += 1
        self.parents.setdefault(line_id, row.label("parentUuid"))

    def _keep(self, calls: dict[Hashable, Call], line_id: Hashable, call: Call, row: Row) -> None:
        """Keep a call under its line's id. Of a line and a fork's copy of it, the line itself is kept."""
        if not call.input_tokens:
            return
        if line_id in calls:
            self.row_counts["calls that a fork or a copy repeats, merged"] += 1
        if line_id not in calls or not row.has("forkedFrom"):
            calls[line_id] = call

    def _call(self, row: Row, counts: Row, names: _CountNames, model: str) -> Call:
        """Return a call with these token counts, which arrives at the time of its line."""
        input_tokens = counts.count(names.prompt, 0)
        return Call(
            place=self.place,
            arrival=self.clock.read(row, "timestamp"),
            input_tokens=input_tokens,
            # Some providers count thoughts as output and others beside it. The total has them once in either case.
            output_tokens=max(counts.count(names.output, 0), counts.count(names.total, 0) - input_tokens),
            reported_hit_tokens=counts.count(names.cached, 0),
            session=row.label("sessionId"),
            model=model,
            provider=provider_of(model),
        )

    def _answer(self, row: Row) -> Call:
        """Return the call of an `assistant` line."""
        call = self._call(row, row.child("usageMetadata"), _IN_ANSWER, row.label("model"))
        call.agent = row.label("agentId", None)
        tools = (part.child("functionCall").label("name") for part in row.child("message").children_or_empty("parts"))
        call.tool = next(filter(None, tools), None)
        # A subagent's tool calls are on lines of their own, so its answer does not show why it ended.
        call.stop = Stop.TOOL_USE if call.tool else Stop.UNKNOWN if call.agent else Stop.END_TURN
        if not call.input_tokens:
            self.left_out[LeftOut.NO_PROMPT] += 1
        return call

    def _event(self, row: Row, event: Row) -> Call:
        """Return the call of an `api_response` event, with its own times if the event has them."""
        call = self._call(row, event, _IN_EVENT, event.label("model"))
        call.duration = duration_of(event, "duration_ms", "ms", UNKNOWN)
        call.arrival -= max(call.duration, 0)
        call.ttft = duration_of(event, "ttft_ms", "ms", UNKNOWN)
        prompt_id = event.label("prompt_id")
        if _MAIN_PROMPT_MARK not in prompt_id:
            agent_in_prompt_id = prompt_id.split("#")[1] if "#" in prompt_id else prompt_id
            call.agent = event.label("subagent_id") or agent_in_prompt_id or event.label("subagent_name", None)
        return call

    def complete(self) -> None:
        self.calls = [*self.answers.values(), *self._events_without_answer()]
        start_at_last_input(self.calls, self.input_times)
        compaction_times = {owner: sorted(times) for owner, times in self.compaction_times.items()}
        for call in self.calls:
            end = call.arrival + call.duration
            call.num_compactions = bisect_left(compaction_times.get((call.session, call.agent), []), end)
        for line_id, answer in self.answers.items():
            answer.continues = self._answer_before(line_id)
        self.notes.append(
            "A call with no duration is taken to arrive at the user's message or tool's result before it."
        )
        super().complete()

    def _events_without_answer(self) -> list[Call]:
        """Give each answer the times of the nearest event with its counts, and return the events that are left."""
        events_by_counts: dict[Hashable, list[Call]] = defaultdict(list)
        for event in self.events.values():
            events_by_counts[event.session, event.input_tokens, event.output_tokens].append(event)
        for answer in self.answers.values():
            if events := events_by_counts[answer.session, answer.input_tokens, answer.output_tokens]:
                gaps = [abs(event.arrival + event.duration - answer.arrival) for event in events]
                event = events.pop(gaps.index(min(gaps)))
                self.row_counts["repeated lines of one call, merged"] += 1
                answer.arrival = event.arrival
                answer.duration = event.duration
                answer.ttft = event.ttft
                # A subagent's answer names no model.
                answer.model = answer.model or event.model
                answer.provider = answer.provider or event.provider
        return [event for events in events_by_counts.values() for event in events]

    def _answer_before(self, line_id: Hashable) -> Call | None:
        """Return the nearest answer among a line's ancestors, or None."""
        seen = {line_id}
        while (line_id := self.parents.get(line_id)) and line_id not in seen:
            if line_id in self.answers:
                return self.answers[line_id]
            seen.add(line_id)
        return None
