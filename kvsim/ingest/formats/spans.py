"""Finds the OpenTelemetry spans in a record, whether it is OTLP JSON, Jaeger's JSON or the console exporter's."""

from collections.abc import Iterator
from dataclasses import dataclass

from kvsim.ingest.records.clock import Clock, duration_of
from kvsim.ingest.records.row import REQUIRED, Row

_JAEGER_LIBRARY_TAGS = ("otel.scope.name", "otel.scope.version", "otel.library.name", "otel.library.version")


@dataclass(slots=True, kw_only=True)
class LoggedSpan:
    """One span, in the same form for all three layouts. Times are in microseconds."""

    trace_id: str
    span_id: str
    parent_id: str
    start: int
    duration: int
    name: str
    attributes: Row
    # The service, and the name and version of the library that wrote the span, as far as the layout has them.
    writer: tuple[str, ...]
    has_failed: bool


def has_spans(row: Row) -> bool:
    """Return whether a record is in one of the three layouts."""
    is_otlp = any(entry.has("resource") or entry.has("scopeSpans") for entry in _otlp_resources(row))
    is_console = row.has("attributes", "start_time") and row.child("context").has("span_id")
    return is_otlp or is_console or bool(_jaeger_traces(row))


def spans_in(row: Row, clock: Clock) -> Iterator[LoggedSpan]:
    """Yield all the spans in a record."""
    for resource in _otlp_resources(row):
        yield from _otlp_spans(resource, clock)
    for trace in _jaeger_traces(row):
        yield from _jaeger_spans(trace, clock)
    if row.child("context").has("span_id"):
        yield _console_span(row, clock)


def _otlp_resources(row: Row) -> list[Row]:
    """Return the OTLP entries in a record, each of which has the spans of one service."""
    holders = row, row.child("trace"), row.child("result")
    return [
        entry for holder in holders for name in ("resourceSpans", "batches") for entry in holder.children_or_empty(name)
    ]


def _otlp_spans(resource: Row, clock: Clock) -> Iterator[LoggedSpan]:
    """Yield the spans of one service, each with the service's attributes added to its own."""
    service_attributes = _otlp_attributes(resource.child("resource"))
    for scope in (
        *resource.children_or_empty("scopeSpans"),
        *resource.children_or_empty("instrumentationLibrarySpans"),
    ):
        library = scope.child("scope") if scope.has("scope") else scope.child("instrumentationLibrary")
        writer = Row(service_attributes).label("service.name"), library.label("name"), library.label("version")
        for span in scope.children_or_empty("spans"):
            start = clock.read(span, "startTimeUnixNano", "ns")
            yield LoggedSpan(
                start=start,
                duration=clock.read(span, "endTimeUnixNano", "ns") - start,
                trace_id=span.label("traceId"),
                span_id=span.label("spanId", REQUIRED),
                parent_id=span.label("parentSpanId"),
                name=span.keyword("name"),
                writer=writer,
                attributes=Row(service_attributes | _otlp_attributes(span)),
                has_failed=span.child("status").keyword("code") in ("2", "status_code_error"),
            )


def _otlp_attributes(holder: Row) -> dict[str, object]:
    """Return OTLP's list of keys and values as a dict."""
    return {entry.label("key"): _otlp_value(entry.child("value")) for entry in holder.children_or_empty("attributes")}


def _otlp_value(value: Row) -> object:
    """Return the value inside one of OTLP's typed wrappers, such as {"intValue": 7}."""
    if value.has("arrayValue"):
        return [_otlp_value(item) for item in value.child("arrayValue").children_or_empty("values")]
    return next((value.value(name) for name in value.fields), None)


def _jaeger_traces(row: Row) -> list[Row]:
    """Return the Jaeger traces in a record, which is either one trace or an API response that lists several."""
    return [entry for entry in (row, *row.children_or_empty("data")) if entry.has("traceID") and entry.is_list("spans")]


def _jaeger_spans(trace: Row, clock: Clock) -> Iterator[LoggedSpan]:
    """Yield the spans of one Jaeger trace."""
    for span in trace.children("spans"):
        tags = Row({tag.label("key"): tag.raw("value") for tag in span.children_or_empty("tags")})
        references = span.children_or_empty("references")
        service = trace.child("processes").child(span.label("processID")).label("serviceName")
        yield LoggedSpan(
            trace_id=span.label("traceID") or trace.label("traceID"),
            span_id=span.label("spanID", REQUIRED),
            parent_id=references[0].label("spanID") if references else span.label("parentSpanID"),
            start=clock.read(span, "startTime", "us"),
            duration=duration_of(span, "duration", "us"),
            name=span.keyword("operationName"),
            writer=(service, *map(tags.label, _JAEGER_LIBRARY_TAGS)),
            attributes=tags,
            has_failed=tags.keyword("error") == "true" or tags.keyword("otel.status_code") == "error",
        )


def _console_span(row: Row, clock: Clock) -> LoggedSpan:
    """Return the span that the console exporter printed as this record."""
    context = row.child("context")
    start = clock.read(row, "start_time")
    return LoggedSpan(
        start=start,
        duration=clock.read(row, "end_time") - start,
        trace_id=context.label("trace_id"),
        span_id=context.label("span_id"),
        parent_id=row.label("parent_id"),
        name=row.keyword("name"),
        writer=(row.child("resource").child("attributes").label("service.name"),),
        attributes=row.child("attributes"),
        has_failed=row.child("status").keyword("status_code") == "error",
    )
