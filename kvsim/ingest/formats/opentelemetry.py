"""OpenTelemetry's GenAI spans, as OTLP JSON (from a collector or Tempo), Jaeger's JSON, or the console exporter's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvsim.ingest.formats.calls import Call, LeftOut, generates_no_text, provider_of, stop_named
from kvsim.ingest.formats.counted import CountedReader
from kvsim.ingest.formats.usage import first_count
from kvsim.ingest.records.clock import duration_of
from kvsim.ingest.records.row import REQUIRED, Row, decoded
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Stop

_INPUT = ("gen_ai.usage.input_tokens", "gen_ai.usage.prompt_tokens", "llm.token_count.prompt")
_OUTPUT = ("gen_ai.usage.output_tokens", "gen_ai.usage.completion_tokens", "llm.token_count.completion")
# Names match whatever their dots and underscores, so each stands for its older spelling too.
_READ = (
    "gen_ai.usage.cache_read.input_tokens",
    "gen_ai.usage.cache_read_tokens",
    "gen_ai.usage.cached_tokens",
    "gen_ai.usage.cached_input_tokens",
    "gen_ai.usage.input_tokens.cached",
    "gen_ai.usage.details.cache_read_tokens",
    "llm.token_count.prompt_details.cache_read",
)
_WRITTEN = (
    "gen_ai.usage.cache_write.input_tokens",
    "gen_ai.usage.cache_creation.input_tokens",
    "gen_ai.usage.cache_write_tokens",
    "gen_ai.usage.input_tokens.cache_write",
    "gen_ai.usage.details.cache_write_tokens",
    "llm.token_count.prompt_details.cache_write",
)
_MODEL = ("gen_ai.request.model", "gen_ai.response.model", "llm.model_name")
_SESSION = ("gen_ai.conversation.id", "session.id", "gen_ai.session.id", "gcp.vertex.agent.session_id")
_OPERATION = ("gen_ai.operation.name", "llm.request.type", "openinference.span.kind")
_TOOL = ("gen_ai.completion.0.tool_calls.0.name", "llm.output_messages.0.message.tool_calls.0.tool_call.function.name")
_AGENT_OPERATIONS = ("invoke_agent", "invoke_workflow", "create_agent", "agent", "chain")
_TOOL_OPERATIONS = ("execute_tool", "tool")

_SpanId = tuple[str, str]


class _Logged(NamedTuple):
    """A span in any of the layouts."""

    trace: str
    own: str
    parent: str
    start: int
    duration: int
    attributes: Row
    has_failed: bool


@dataclass(slots=True)
class _Span:
    parent: _SpanId
    operation: str
    session: str
    agent: str
    call: Call | None
    response_id: str
    left_out: LeftOut | None


def _otlp_resources(row: Row) -> list[Row]:
    holders = row, row.child("trace"), row.child("result")
    return [each for holder in holders for name in ("resourceSpans", "batches") for each in holder.items(name)]


def _jaeger_traces(row: Row) -> list[Row]:
    return [each for each in (row, *row.items("data")) if each.has("traceID") and each.is_list("spans")]


def _label(attributes: Row, names: tuple[str, ...]) -> str:
    return next(filter(None, map(attributes.label, names)), "")


def _otlp_value(value: Row) -> object:
    if value.has("arrayValue"):
        return [_otlp_value(each) for each in value.child("arrayValue").items("values")]
    return next((value.value(name) for name in value.fields), None)


def _otlp_attributes(holder: Row) -> dict[str, object]:
    return {each.label("key"): _otlp_value(each.child("value")) for each in holder.items("attributes")}


class OpenTelemetryReader(CountedReader):
    name = "opentelemetry"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.spans: dict[_SpanId, _Span] = {}
        self.tools_run: list[tuple[int, _SpanId, str]] = []

    @staticmethod
    def recognises(row: Row) -> bool:
        is_printed = row.has("attributes", "start_time") and row.child("context").has("span_id")
        is_otlp = any(each.has("resource") or each.has("scopeSpans") for each in _otlp_resources(row))
        return is_otlp or bool(_jaeger_traces(row)) or is_printed

    def read(self, row: Row) -> None:
        spans = [(logged, self._span(logged)) for logged in self._logged(row)]
        for logged, span in spans:
            if self.spans.setdefault((logged.trace, logged.own), span) is not span:
                self.rows["repeated spans, merged"] += 1
            elif span.operation in _TOOL_OPERATIONS and (
                tool := _label(logged.attributes, ("gen_ai.tool.name", "tool.name"))
            ):
                self.tools_run.append((logged.start, (logged.trace, logged.own), tool))

    def _logged(self, row: Row) -> Iterator[_Logged]:
        for resource in _otlp_resources(row):
            shared = _otlp_attributes(resource.child("resource"))
            for scope in (*resource.items("scopeSpans"), *resource.items("instrumentationLibrarySpans")):
                for span in scope.items("spans"):
                    start, end = (self.clock.read(span, f"{side}TimeUnixNano", "ns") for side in ("start", "end"))
                    ids = span.label("traceId"), span.label("spanId", REQUIRED), span.label("parentSpanId")
                    failed = span.child("status").word("code") in ("2", "status_code_error")
                    yield _Logged(*ids, start, end - start, Row(shared | _otlp_attributes(span)), failed)
        for trace in _jaeger_traces(row):
            for span in trace.children("spans"):
                tags = Row({each.label("key"): each.raw("value") for each in span.items("tags")})
                parent = next((each.label("spanID") for each in span.items("references")), span.label("parentSpanID"))
                ids = span.label("traceID") or trace.label("traceID"), span.label("spanID", REQUIRED), parent
                times = self.clock.read(span, "startTime", "us"), duration_of(span, "duration", "us")
                yield _Logged(
                    *ids, *times, tags, tags.word("error") == "true" or tags.word("otel.status_code") == "error"
                )
        if (context := row.child("context")).has("span_id"):
            start, end = self.clock.read(row, "start_time"), self.clock.read(row, "end_time")
            ids = context.label("trace_id"), context.label("span_id"), row.label("parent_id")
            yield _Logged(
                *ids, start, end - start, row.child("attributes"), row.child("status").word("status_code") == "error"
            )

    def _span(self, logged: _Logged) -> _Span:
        attributes = logged.attributes
        operation, model = _label(attributes, _OPERATION).lower(), _label(attributes, _MODEL)
        prompt, read = first_count([attributes], *_INPUT), first_count([attributes], *_READ)
        output = max(first_count([attributes], *_OUTPUT), 0)
        cached = max(read, 0) + max(first_count([attributes], *_WRITTEN), 0)
        # The convention counts cached tokens among the input. Some spans copy Anthropic's count, which does not.
        prompt += cached if cached > prompt >= 0 else 0
        call, left_out = None, None
        if (model or prompt > 0) and operation not in _AGENT_OPERATIONS + _TOOL_OPERATIONS:
            if generates_no_text(f"{operation} {model}"):
                left_out = LeftOut.NO_GENERATION
            elif (logged.has_failed or attributes.has("error.type")) and not output:
                left_out = LeftOut.FAILED
            elif prompt <= 0 and operation:
                left_out = LeftOut.NO_PROMPT
        if prompt > 0 and not left_out:
            call = Call(self.place, logged.start, prompt, output, model=model, duration=max(logged.duration, 0))
            reasons = decoded(attributes.value("gen_ai.response.finish_reasons"))
            reason = reasons[0] if isinstance(reasons, list) and reasons else reasons
            call.stop = stop_named(attributes.word("gen_ai.completion.0.finish_reason") or str(reason or ""))
            parts = (part for each in attributes.items("gen_ai.output.messages") for part in each.items("parts"))
            tools = (part.label("name") for part in parts if part.word("type") == "tool_call")
            call.reported, call.tool = read, _label(attributes, _TOOL) or next(tools, None)
            call.written = first_count([attributes], *_WRITTEN)
        names = _label(attributes, _SESSION), attributes.label("gen_ai.agent.name")
        return _Span(
            (logged.trace, logged.parent), operation, *names, call, attributes.label("gen_ai.response.id"), left_out
        )

    def _ancestors(self, span: _Span) -> Iterator[_Span]:
        seen = set()
        while span.parent in self.spans and span.parent not in seen:
            seen.add(span.parent)
            span = self.spans[span.parent]
            yield span

    def _calls(self) -> dict[_SpanId, Call]:
        """A framework's span repeats or sums the calls inside it. The innermost is the call, with what any knows."""
        covered: set[int] = set()
        calls: dict[_SpanId, Call] = {}
        inner_first = sorted(self.spans.items(), key=lambda item: item[1].call.duration if item[1].call else 0)
        by_response: dict[object, Call] = {}
        for _, span in inner_first:
            is_inside_tool = False
            for outer in self._ancestors(span) if span.call or span.left_out else ():
                is_inside_tool = is_inside_tool or outer.operation in _TOOL_OPERATIONS
                if span.call and (not is_inside_tool or outer.operation in _AGENT_OPERATIONS):
                    covered.add(id(outer))
                    if outer.call and _same_counts(outer.call, span.call):
                        _merge(span.call, outer.call)
                elif span.left_out and outer.left_out:
                    covered.add(id(outer))
        for key, span in inner_first:
            if id(span) in covered and span.left_out is not LeftOut.NO_GENERATION:
                self.rows["spans that repeat or sum the calls inside them, merged"] += bool(span.call)
            elif span.left_out and id(span) not in covered:
                self.left_out[span.left_out] += 1
            elif span.call:
                identity = (key[0], span.response_id, span.call.input_tokens) if span.response_id else key
                if (known := by_response.setdefault(identity, span.call)) is span.call:
                    calls[key] = known
                else:
                    self.rows["repeated spans, merged"] += 1
                    _merge(known, span.call)
        self.rows = +self.rows
        return calls

    def _owner(self, key: _SpanId, sessions: dict[str, str]) -> tuple[str, str]:
        spans = [self.spans[key], *self._ancestors(self.spans[key])]
        session = next((span.session for span in spans if span.session), "") or sessions.get(key[0], f"trace {key[0]}")
        return session, next((span.agent for span in spans if span.agent), "")

    def complete(self) -> None:
        sessions = {trace: span.session for (trace, _), span in self.spans.items() if span.session}
        events: list[tuple[int, _SpanId, Call | str]] = [
            (call.arrival, key, call) for key, call in self._calls().items()
        ]
        main_agents: dict[str, str] = {}
        latest: dict[tuple[str, str], Call] = {}
        for _, key, event in sorted([*events, *self.tools_run], key=lambda each: each[0]):
            session, agent = who = self._owner(key, sessions)
            if isinstance(event, Call):
                event.session, event.agent = session, None if main_agents.setdefault(session, agent) == agent else agent
                event.provider, latest[who] = provider_of(str(event.model)), event
                self.calls.append(event)
            elif who in latest:
                latest[who].tool, latest[who].stop = latest[who].tool or event, Stop.TOOL_USE
        self.check_prefixes_show("Set gen_ai.conversation.id on the spans")
        super().complete()


def _same_counts(one: Call, other: Call) -> bool:
    return one.input_tokens == other.input_tokens or one.output_tokens == other.output_tokens > 0


def _merge(call: Call, other: Call) -> None:
    call.input_tokens, call.output_tokens = (
        max(call.input_tokens, other.input_tokens),
        call.output_tokens or other.output_tokens,
    )
    call.reported = other.reported if call.reported == UNKNOWN else call.reported
    call.written = max(call.written, other.written)
    call.model, call.stop, call.tool = call.model or other.model, call.stop or other.stop, call.tool or other.tool
