"""Reads OpenTelemetry's GenAI spans, and Claude Code's own.

They may be in OTLP JSON (from a collector or Tempo), in Jaeger's JSON, or as the console exporter prints them. Here
"trace" has OpenTelemetry's meaning: a tree of spans.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from kvsim.ingest.formats.billing_terms import service_tier_named
from kvsim.ingest.formats.calls import (
    Call,
    LeftOut,
    first_tool_name,
    generates_no_text,
    provider_behind,
    provider_of,
    stop_named,
)
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.spans import LoggedSpan, has_spans, spans_in
from kvsim.ingest.formats.usage import add_cached_tokens_if_left_out, first_count
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import Row, decoded
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Provider, Stop

# The attributes that instrumentation libraries use for each fact. Names match regardless of their dots and
# underscores, so each also stands for its older spelling.
_INPUT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
_CACHE_READ = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_tokens",
    "gen_ai.usage.cached_tokens",
    "gen_ai.usage.cached_input_tokens",
    "gen_ai.usage.input_tokens.cached",
    "gen_ai.usage.details.cache_read_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_CACHE_WRITE = (
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_write_tokens",
    "gen_ai.usage.input_tokens.cache_write",
    "gen_ai.usage.details.cache_write_tokens",
    "llm.token_count.prompt_details.cache_write",
)
# In seconds. The first is the convention's own, and the second is vLLM's.
_TTFT = ("gen_ai.response.time_to_first_chunk", "gen_ai.latency.time_to_first_token")
_MODEL = ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
_SESSION = ("gen_ai.conversation.id", "session.id", "gen_ai.session.id", "gcp.vertex.agent.session_id")
_OPERATION = ("gen_ai.operation.name", "llm.request.type", "openinference.span.kind")
_TOOL_CALLED = (
    "gen_ai.completion.0.tool_calls.0.name",
    "llm.output_messages.0.message.tool_calls.0.tool_call.function.name",
)
_TOOL_EXECUTED = ("gen_ai.tool.name", "tool.name")
_PROVIDER = ("gen_ai.provider.name", "gen_ai.system", "llm.provider", "llm.system")
# The tier that was given comes before the one that was asked for.
_SERVICE_TIER = (
    "openai.response.service_tier",
    "gen_ai.openai.response.service_tier",
    "openai.request.service_tier",
    "gen_ai.openai.request.service_tier",
)

# Claude Code's spans have a type in place of an operation. Its tools that start a subagent have these names.
_CLAUDE_CODE_OPERATIONS = {"llm_request": "chat", "tool": "execute_tool", "interaction": "invoke_agent"}
_SUBAGENT_TOOLS = ("Agent", "Task")
# Claude Code says what each call was for. These purposes are the main conversation's.
_MAIN_QUERY_SOURCES = ("repl_main_thread", "sdk", "main")

_AGENT_OPERATIONS = ("invoke_agent", "invoke_workflow", "create_agent", "agent", "chain")
_TOOL_OPERATIONS = ("execute_tool", "tool")

# The id of a trace, and the id of a span in it.
_SpanId = tuple[str, str]


@dataclass(slots=True, kw_only=True, eq=False)
class _Span:
    """What is kept of a span. Its attributes are not, since they may hold whole prompts."""

    parent: _SpanId
    operation: str
    session: str
    agent: str
    response_id: str
    # Calls with the same `logger` count their input in the same way. It is None if the count is known to be whole.
    logger: Hashable
    is_claude_code: bool
    starts_subagent: bool
    # A span that describes a call to a model has either the call, or the reason why it is left out.
    call: Call | None
    left_out: LeftOut | None


class OpenTelemetryReader(CountedReader):
    """Collects all the spans, and at the end picks the innermost one that describes each call."""

    name = "opentelemetry"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.spans: dict[_SpanId, _Span] = {}
        # The start, the span and the tool's name for each execution of a tool.
        self.tool_executions: list[tuple[int, _SpanId, str]] = []

    @staticmethod
    def recognises(row: Row) -> bool:
        return has_spans(row)

    def read(self, row: Row) -> None:
        # All the spans are parsed first, so that a bad row adds none.
        spans = [(logged, self._summarise(logged)) for logged in spans_in(row, self.clock)]
        for logged, span in spans:
            span_id = logged.trace_id, logged.span_id
            if self.spans.setdefault(span_id, span) is not span:
                self.row_counts["repeated spans, merged"] += 1
            elif span.operation in _TOOL_OPERATIONS and (tool := _first_label(logged.attributes, _TOOL_EXECUTED)):
                self.tool_executions.append((logged.start, span_id, tool))

    def _summarise(self, logged: LoggedSpan) -> _Span:
        """Return what a span's attributes say about a call, its session and its agent."""
        attributes = logged.attributes
        operation = _first_label(attributes, _OPERATION).lower()
        model = _first_label(attributes, _MODEL)
        agent = attributes.label("gen_ai.agent.name")
        claude_code_operation = _claude_code_operation(logged)
        if claude_code_operation:
            operation = claude_code_operation
            model = model or attributes.label("model")
            agent = _claude_code_agent(attributes)
        call = Call(place=self.place, arrival=logged.start, duration=max(logged.duration, 0), model=model)
        call.ttft = max(duration_of(attributes, name, "s", UNKNOWN) for name in _TTFT)
        logger = None
        if claude_code_operation and attributes.has("input_tokens"):
            _read_claude_code_counts(call, attributes)
        else:
            _read_counts(call, attributes)
            # A library may pass on each provider's own count, and providers differ in what they count.
            logger = logged.writer, _first_label(attributes, _PROVIDER), provider_of(model) or model
        prompt_counts = call.input_tokens, call.reported_hit_tokens, call.written_tokens
        has_prompt = call.input_tokens != UNKNOWN and max(prompt_counts) > 0
        has_failed = logged.has_failed or attributes.has("error.type") or attributes.keyword("success") == "false"

        left_out = None
        if (model or has_prompt) and operation not in _AGENT_OPERATIONS + _TOOL_OPERATIONS:
            if generates_no_text(f"{operation} {model}"):
                left_out = LeftOut.NO_GENERATION
            elif has_failed and not call.output_tokens:
                left_out = LeftOut.FAILED
            elif not has_prompt and operation:
                left_out = LeftOut.NO_PROMPT
        is_call = has_prompt and not left_out
        if is_call:
            _read_stop_and_tool(call, attributes)
            # `speed` is Claude Code's attribute.
            tier = "fast" if attributes.keyword("speed") == "fast" else _first_label(attributes, _SERVICE_TIER).lower()
            call.service_tier = service_tier_named(tier, provider_of(model))
        return _Span(
            parent=(logged.trace_id, logged.parent_id),
            operation=operation,
            session=_first_label(attributes, _SESSION),
            agent=agent,
            response_id=attributes.label("gen_ai.response.id"),
            logger=logger,
            is_claude_code=bool(claude_code_operation),
            starts_subagent=claude_code_operation == "execute_tool"
            and attributes.label("tool_name") in _SUBAGENT_TOOLS,
            call=call if is_call else None,
            left_out=left_out,
        )

    def _ancestors(self, span: _Span) -> Iterator[_Span]:
        """Yield a span's parent, that span's parent, and so on, stopping if they form a cycle."""
        seen = set()
        while span.parent in self.spans and span.parent not in seen:
            seen.add(span.parent)
            span = self.spans[span.parent]
            yield span

    def _wrappers_of(self, span: _Span) -> list[_Span]:
        """Return the outer spans that only repeat or sum what this span describes."""
        wrappers = []
        is_inside_tool = False
        for outer in self._ancestors(span):
            # A call that a tool makes is not the same as the call that asked for the tool.
            is_inside_tool = is_inside_tool or outer.operation in _TOOL_OPERATIONS
            wraps_call = span.call and (not is_inside_tool or outer.operation in _AGENT_OPERATIONS)
            if wraps_call or (span.left_out and outer.left_out):
                wrappers.append(outer)
        return wrappers

    def _calls(self) -> dict[_SpanId, Call]:
        """Return each call once. It is that of the innermost span, completed with what the spans around it know."""
        shortest_first = sorted(self.spans.items(), key=lambda item: item[1].call.duration if item[1].call else 0)
        wrappers: set[_Span] = set()
        for _, span in shortest_first:
            if span.call or span.left_out:
                for outer in self._wrappers_of(span):
                    wrappers.add(outer)
                    if span.call and outer.call and _same_counts(outer.call, span.call):
                        _merge(span.call, outer.call)

        calls: dict[_SpanId, Call] = {}
        # Two libraries may each write a span for one call, and neither inside the other.
        by_response: dict[object, Call] = {}
        for span_id, span in shortest_first:
            if span in wrappers:
                if span.call:
                    self.row_counts["spans that repeat or sum the calls inside them, merged"] += 1
            elif span.left_out:
                self.left_out[span.left_out] += 1
            elif span.call:
                trace_id, _ = span_id
                identity = (trace_id, span.response_id, span.call.input_tokens) if span.response_id else span_id
                earlier = by_response.setdefault(identity, span.call)
                if earlier is span.call:
                    calls[span_id] = span.call
                else:
                    self.row_counts["repeated spans, merged"] += 1
                    _merge(earlier, span.call)
        return calls

    def _owner(self, span_id: _SpanId, session_of_trace: dict[str, str]) -> tuple[str, str]:
        """Return a span's session and agent, from the nearest span that names each. A trace is a session otherwise."""
        trace_id, _ = span_id
        lineage = [self.spans[span_id], *self._ancestors(self.spans[span_id])]
        session = next((span.session for span in lineage if span.session), "")
        agent = next((span.agent for span in lineage if span.agent), "")
        if not agent:
            # Older versions of Claude Code name no subagent, so each is known by the tool call that started it.
            agent = next((span.parent[1] for span, outer in pairwise(lineage) if outer.starts_subagent), "")
        return session or session_of_trace.get(trace_id, f"trace {trace_id}"), agent

    def complete(self) -> None:
        calls_by_logger = defaultdict(list)
        for span in self.spans.values():
            if span.call and span.logger:
                calls_by_logger[span.logger].append(span.call)
        self.notes += add_cached_tokens_if_left_out(calls_by_logger.values())

        session_of_trace = {trace_id: span.session for (trace_id, _), span in self.spans.items() if span.session}
        events: list[tuple[int, _SpanId, Call | str]] = [
            (call.arrival, span_id, call) for span_id, call in self._calls().items()
        ]
        events += self.tool_executions
        # A session's main agent is the one that makes its first call. In Claude Code it is the one without a name.
        main_agents: dict[str, str] = {}
        latest_call: dict[tuple[str, str], Call] = {}
        for _, span_id, call_or_tool in sorted(events, key=lambda event: event[0]):
            session, agent = self._owner(span_id, session_of_trace)
            if isinstance(call_or_tool, Call):
                call = call_or_tool
                call.session = session
                main_agent = main_agents.setdefault(session, "" if self.spans[span_id].is_claude_code else agent)
                call.agent = None if agent == main_agent else agent
                if self.spans[span_id].is_claude_code:
                    call.provider = provider_behind(str(call.model), Provider.ANTHROPIC)
                else:
                    call.provider = provider_of(str(call.model))
                latest_call[session, agent] = call
                self.calls.append(call)
            elif caller := latest_call.get((session, agent)):
                caller.tool = caller.tool or call_or_tool
                caller.stop = Stop.TOOL_USE
        self.check_has_prefix_information("Set gen_ai.conversation.id on the spans")
        super().complete()


def _first_label(attributes: Row, names: tuple[str, ...]) -> str:
    """Return the first of these attributes that is set, or ""."""
    return next(filter(None, map(attributes.label, names)), "")


def _read_counts(call: Call, attributes: Row) -> None:
    """Set the call's token counts from a span's attributes."""
    call.input_tokens = first_count([attributes], *_INPUT)
    call.reported_hit_tokens = first_count([attributes], *_CACHE_READ)
    call.output_tokens = max(first_count([attributes], *_OUTPUT), 0)
    call.written_tokens = first_count([attributes], *_CACHE_WRITE)


def _claude_code_operation(logged: LoggedSpan) -> str:
    """Return the operation of one of Claude Code's own spans, or "" for any other span."""
    if logged.name.startswith("claude_code."):
        return _CLAUDE_CODE_OPERATIONS.get(logged.name.removeprefix("claude_code."), "")
    return "chat" if logged.attributes.keyword("span.type") == "llm_request" else ""


def _claude_code_agent(attributes: Row) -> str:
    """Return the subagent or the side task, such as naming the session, that a span is of. The main agent is ""."""
    purpose = attributes.keyword("query_source") or attributes.keyword("query_source_safe")
    # Several subagents may have one purpose, so that does not tell them apart.
    is_side_task = purpose and not purpose.startswith((*_MAIN_QUERY_SOURCES, "agent"))
    return attributes.label("agent_id") or (purpose if is_side_task else "")


def _read_claude_code_counts(call: Call, attributes: Row) -> None:
    """Set the call's token counts and TTFT from one of Claude Code's spans, whose three input counts do not overlap."""
    call.reported_hit_tokens = attributes.count("cache_read_tokens", 0)
    call.written_tokens = attributes.count("cache_creation_tokens", 0)
    call.input_tokens = attributes.count("input_tokens", 0) + call.reported_hit_tokens + call.written_tokens
    call.output_tokens = attributes.count("output_tokens", 0)
    call.ttft = duration_of(attributes, "ttft_ms", "ms", UNKNOWN)


def _read_stop_and_tool(call: Call, attributes: Row) -> None:
    """Set why the call's answer ended, and the first tool that it called."""
    reasons = decoded(attributes.value("gen_ai.response.finish_reasons"))
    reason = reasons[0] if isinstance(reasons, list) and reasons else reasons
    reason = attributes.keyword("gen_ai.completion.0.finish_reason") or reason or attributes.keyword("stop_reason")
    call.stop = stop_named(str(reason))
    parts = (
        part
        for message in attributes.children_or_empty("gen_ai.output.messages")
        for part in message.children_or_empty("parts")
    )
    call.tool = _first_label(attributes, _TOOL_CALLED) or first_tool_name(parts, "tool_call")


def _same_counts(one: Call, other: Call) -> bool:
    """Return whether two spans' counts show them to describe the same call."""
    return one.input_tokens == other.input_tokens or one.output_tokens == other.output_tokens > 0


def _merge(call: Call, other: Call) -> None:
    """Complete a call with what another span knows of it."""
    call.input_tokens = max(call.input_tokens, other.input_tokens)
    call.output_tokens = call.output_tokens or other.output_tokens
    if call.reported_hit_tokens == UNKNOWN:
        call.reported_hit_tokens = other.reported_hit_tokens
    call.written_tokens = max(call.written_tokens, other.written_tokens)
    if call.ttft == UNKNOWN:
        call.ttft = other.ttft
    call.model = call.model or other.model
    call.service_tier = call.service_tier or other.service_tier
    call.stop = call.stop or other.stop
    call.tool = call.tool or other.tool
