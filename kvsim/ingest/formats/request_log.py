"""Reads logs of OpenAI- and Anthropic-style requests, including LiteLLM's, and AIPerf's rows that have text.

No standard says how to log a request. So each fact is looked for in all the places where common loggers put it: in
the line itself, in the request's body, and in the response.
"""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kvsim.errors import TraceError
from kvsim.ingest.formats.billing_terms import read_billing_terms
from kvsim.ingest.formats.calls import (
    Call,
    LeftOut,
    cache_key,
    generates_no_text,
    has_failed,
    is_error,
    provider_of,
    stop_named,
)
from kvsim.ingest.formats.chat import ATTRIBUTION_HEADER, lifetime_asked, render_chat
from kvsim.ingest.formats.column_reader import ColumnReader
from kvsim.ingest.formats.delays import Delays
from kvsim.ingest.formats.usage import fill_in_omitted_hits, read_usage
from kvsim.ingest.records.columns import TableLayout, is_number, layout_of
from kvsim.ingest.records.row import Row, RowError, decoded, is_empty, plain_key
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Stop

# The fields under which loggers keep the request's body, its other settings, its session and its endpoint.
_BODY_FIELDS = ("request", "body", "request_body", "kwargs", "proxy_server_request", "payload")
_SETTINGS_FIELDS = ("model_parameters", "optional_params", "extra_body", "extra")
_SESSION_FIELDS = ("session_id", "conversation_id", "thread_id", "litellm_session_id")
_ENDPOINT_FIELDS = ("call_type", "url", "path", "endpoint", "route")
# What LiteLLM leaves in a prompt that it has shortened or redacted.
_CUT_MARKER = re.compile(
    r"\.\.\. \(litellm_truncated (skipped )?\d+ chars|>redacted-by-litellm\n|\.\.\.truncated by litellm,"
)
_REDACTED = "redacted-by-litellm"
# A text that has such a marker is still whole if the logged count is at most this many times its own length.
_MAX_COUNT_OF_WHOLE_TEXT = 1.3
# Trace ids are not sessions if more than this share of them are distinct.
_MAX_DISTINCT_TRACE_IDS = 0.9
_ONE_DAY = 24 * 3600
# The column roles that a line's top-level fields may have. Names such as `stop` and `input` are left out, because here
# they are the request's own settings.
_LINE_ROLES = {
    "time",
    "date",
    "end",
    "duration",
    "ttft",
    "first_token",
    "session",
    "agent",
    "model",
    "tool",
    "hint",
    "request_id",
}


def _has_prompt(body: Row, is_nested: bool) -> bool:
    """Return whether an object is a request with a prompt. `is_nested` means that it stands under a body's field.

    Plain tables have columns called `input` and `prompt` too, so at the top of a line these need another sign.
    """
    if body.is_list("messages"):
        return bool(body.value("messages"))
    is_request = is_nested or any(map(body.has, ("call_type", "previous_response_id", "instructions", "usage")))
    if is_request and isinstance(text := body.value("messages"), str) and not text.startswith("{"):
        return not is_empty(text)
    if body.has("prompt") and (is_nested or body.is_nested("usage")):
        return True
    return body.has("input") and (is_request or (body.has("model") and body.is_list("input")))


def body_of(row: Row) -> Row | None:
    """Return the object in a line that holds the prompt, which may be the line itself, or None if none does."""
    if _has_prompt(row, is_nested=False) or _is_aiperf_text(row):
        return row
    nested = (
        *map(row.child, _BODY_FIELDS),
        row.child("request").child("body"),
        row.child("proxy_server_request").child("body"),
    )
    return next((body for body in nested if _has_prompt(body, is_nested=True)), None)


def _is_aiperf(row: Row) -> bool:
    """Return whether a line is from an AIPerf input file, and so may have a delay in place of a time."""
    return row.has("output_length") or row.has("delay") or (row.has("payload") and len(row.fields) <= 3)


def _is_aiperf_text(row: Row) -> bool:
    """Return whether a line is AIPerf's with a `text_input`, which in a session is only the new turn."""
    return row.has("text_input") and _is_aiperf(row)


def _usages(row: Row, response: Row) -> list[Row]:
    """Return the objects in which a line may hold the provider's usage, the likeliest first."""
    return [response.child("usage"), row.child("usage"), row.child("metadata").child("usage_object")]


def _first_value(rows: Iterable[Row], *names: str) -> Any:
    """Return the first value that any of the rows has under any of the names, skipping empty ones, or None."""
    return next((value for row in rows for name in names if not is_empty(value := row.value(name)) and value), None)


def _response_of(row: Row) -> Row:
    """Return a line's response, with the fields of the response's `body` lifted to its top."""
    response = next((child for name in ("response", "response_body") if (child := row.child(name)).fields), Row({}))
    return Row({**response.fields, **response.child("body").fields})


def _message_of(response: Row) -> object:
    """Return the model's message in a response of Chat Completions, Anthropic or the Responses API, or None."""
    if choices := response.children_or_empty("choices"):
        message = choices[0].child("message")
    else:
        message = next(iter(response.children_or_empty("output")), response)
    fields = {name: message.value(name) for name in ("content", "reasoning_content")}
    text = str(fields)
    return None if _CUT_MARKER.search(text) or _REDACTED in text else fields


def _can_have_role(row: Row, name: str, role: str) -> bool:
    """Return whether a top-level field really has the role that its name would give it in a table."""
    if role == "session":
        # These ids are often made up for each call.
        return plain_key(name) not in ("traceid", "chatid")
    if role in ("duration", "ttft", "hint"):
        return is_number(row.value(name))
    return role in _LINE_ROLES


class RequestLogReader(ColumnReader):
    """Makes a call of each line, with its prompt rendered as text and its counts taken from the usage."""

    name = "request-log"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.delays = Delays(self)
        # The columns that the user named and no line has had yet.
        self.columns_never_found = {name for _, name in self.user_columns}
        # The calls by the id of their response, and each call that names a `previous_response_id`, with that id.
        self.by_response: dict[str, Call] = {}
        self.previous_responses: list[tuple[Call, str]] = []
        # The latest call of each conversation whose lines hold only the new turn.
        self.latest_turn: dict[object, Call] = {}
        # The calls that have no session but do have a trace id, each with that id.
        self.trace_ids: list[tuple[Call, str]] = []
        # The calls whose prompt the logger shortened or redacted.
        self.cut_calls: list[Call] = []

    @staticmethod
    def recognises(row: Row) -> bool:
        timed = "time" in layout_of(tuple(row.fields)).columns or _first_value(
            [_response_of(row)], "created", "created_at"
        )
        is_spend_log = row.has("call_type", "startTime", "prompt_tokens", "proxy_server_request")
        counts = any(row.child("usage").has(name) for name in ("prompt_tokens", "input_tokens"))
        has_counts_only = is_spend_log or (timed and counts and any(map(row.has, _SESSION_FIELDS)))
        return bool(has_counts_only or ((timed or _is_aiperf(row)) and body_of(row) is not None))

    def read(self, row: Row) -> None:
        prompt_body = body_of(row)
        body = prompt_body or row
        response = _response_of(row)
        if reason := self._why_left_out(row, body, response):
            self.left_out[reason] += 1
            return
        is_aiperf = _is_aiperf(row)
        if is_aiperf and not self.clock.has_read:
            self.clock.usual_unit = "ms"
        fields, layout = self._as_table_row(row, body, response)
        timestamp = self._timestamp(fields, layout, is_aiperf)
        call = self.call_in(fields, layout, timestamp)

        # The objects that may hold a setting of the request. The body comes first.
        settings = [body, *(holder.child(name) for holder in (row, body) for name in _SETTINGS_FIELDS)]
        model = str(call.model)
        if "model" not in self.options.columns:
            model = body.label("model") or model
        call.model = cache_key(model, row, *settings)
        call.provider = provider_of(model)
        self._read_answer(call, row, response, layout, fields)
        read_billing_terms(call, [*_usages(row, response), response, row, *settings])
        if prompt_body is not None:
            self._read_prompt(call, settings, response)
        elif call.input_tokens == UNKNOWN:
            raise RowError("messages is missing")
        if "session" not in self.options.columns:
            holders = [row, *settings, row.child("metadata"), body.child("metadata")]
            sessions = (holder.label(name) for holder in holders for name in _SESSION_FIELDS)
            call.session = next(filter(None, sessions), call.session)

        id_names = "litellm_call_id", layout.columns.get("request_id", "id"), "id"
        call_ids = (holder.keyword(name) for holder in (fields, response) for name in id_names)
        when = str(row.value("delay")) if timestamp is None else timestamp
        if self.is_repeat(
            (when, call.prompt, call.input_tokens, call.output_tokens), next(filter(None, call_ids), None)
        ):
            return
        if is_aiperf:
            call.arrival = self.delays.arrival_of(call.session, row, timestamp)
            self.delays.note_end(call)
        self._link(call, row, settings, response)
        self.calls.append(call)

    def _timestamp(self, fields: Row, layout: TableLayout, is_aiperf: bool) -> int | None:
        """Return a line's time in microseconds. Only AIPerf's lines may have none, and then return None."""
        name = layout.columns.get("time")
        if is_aiperf and (name is None or is_empty(fields.value(name))):
            return None
        if name is None:
            raise RowError("timestamp is missing")
        return self.times_in([fields], layout, "time")[0]

    @staticmethod
    def _why_left_out(row: Row, body: Row, response: Row) -> LeftOut | None:
        """Return why a line is not a request to replay, or None if it is one."""
        if has_failed(row) or has_failed(response) or is_error(row.value("error_str")):
            return LeftOut.FAILED
        if row.keyword("cache_hit") == "true" and (row.has("call_type") or row.value("cache_hit") is True):
            return LeftOut.ANSWERED_BY_GATEWAY
        endpoints = [holder.keyword(name) for holder in (row, row.child("request")) for name in _ENDPOINT_FIELDS]
        is_embedding = (
            body.value("encoding_format")
            or any(item.has("embedding") for item in response.children_or_empty("data")[:1])
            or response.keyword("object") == "list"
        )
        if is_embedding or any(map(generates_no_text, [*endpoints, body.keyword("model")])):
            return LeftOut.NO_GENERATION
        return None

    def _as_table_row(self, row: Row, body: Row, response: Row) -> tuple[Row, TableLayout]:
        """Return a line's flat fields, and the columns that the user named, as a table's row with its layout."""
        fields = {name: value for name, value in row.fields.items() if not row.is_nested(name)}
        for _, name in self.user_columns:
            fields = {key: value for key, value in fields.items() if plain_key(key) != plain_key(name)}
            fields[name] = self._user_column(name, row, body)
        numeric = frozenset(["hint"])
        layout = layout_of(tuple(fields), self.user_columns, numeric)
        if "time" not in layout.columns and (created := _first_value([response], "created", "created_at")):
            fields["created"] = created
            layout = layout_of(tuple(fields), self.user_columns, numeric)

        table_row = Row(fields)
        columns = {}
        for role, name in layout.columns.items():
            if role in self.options.columns or _can_have_role(table_row, name, role):
                columns[role] = name
        return table_row, replace(layout, columns=columns)

    def _user_column(self, name: str, row: Row, body: Row) -> object:
        """Return the value of a column that the user named, or None.

        The name may be a dotted path, and may start from the line, the request's body, or the metadata of either.
        """
        if row.has(name):
            self.columns_never_found.discard(name)
            return row.value(name)
        *path, last = name.split(".")
        for holder in (row, body, row.child("metadata"), body.child("metadata")):
            for step in path:
                holder = holder.child(step)
            if holder.has(last):
                self.columns_never_found.discard(name)
                return holder.value(last)
        return None

    def _read_answer(self, call: Call, row: Row, response: Row, layout: TableLayout, fields: Row) -> None:
        """Set the call's token counts, why its answer ended, and the first tool that it called."""
        read_usage(call, [*_usages(row, response), row])
        if name := layout.columns.get("input_tokens"):
            call.input_tokens = fields.count(name, 0) or UNKNOWN
        call.output_tokens = call.output_tokens or row.count("output_length", 0)

        # Chat Completions answers under `choices`, Anthropic under `content`, and the Responses API under `output`.
        choice = next(iter(response.children_or_empty("choices")), response)
        blocks = [*response.children_or_empty("content"), *response.children_or_empty("output")]
        tools = [tool_call.child("function") for tool_call in choice.child("message").children_or_empty("tool_calls")]
        tools += [
            block for block in blocks if block.keyword("type") in ("tool_use", "function_call", "custom_tool_call")
        ]
        call.tool = call.tool or next((tool.label("name") for tool in tools), None)
        call.stop = call.stop or stop_named(str(_first_value([choice, row], "finish_reason", "stop_reason") or ""))
        if not call.stop and tools:
            call.stop = Stop.TOOL_USE
        elif not call.stop and response.keyword("status") == "completed":
            call.stop = Stop.END_TURN

    def _read_prompt(self, call: Call, settings: list[Row], response: Row) -> None:
        """Set the call's prompt, its answers, and the cache lifetime that it asks for. `settings[0]` is the body."""
        tools = decoded(_first_value(settings, "tools", "functions"))
        system = decoded(_first_value(settings, "system", "instructions"))
        body = settings[0]
        turns = next(filter(None, map(body.value, ("messages", "input", "prompt", "text_input"))), "")
        if isinstance(decoded_turns := decoded(turns), list):
            turns = decoded_turns
        if isinstance(turns, list) and turns and all(type(item) is int for item in turns):
            call.prompt = self.logged_prompt(call.model, Row({"prompt": turns}).ids("prompt"))
            return
        text = render_chat(tools, system, turns)
        call.prompt = self.logged_prompt(call.model, self.tokens_of(text))
        call.answers = self.answers_in_message(call.prompt, _message_of(response))
        # A whole prompt may merely quote a marker. Its text is then about as long as its count says.
        if _CUT_MARKER.search(text) and not 0 < call.input_tokens <= _MAX_COUNT_OF_WHOLE_TEXT * call.prompt.num_tokens:
            if call.input_tokens == UNKNOWN:
                raise TraceError(f"{self.location}: its prompt was cut or redacted by the logger; log it whole")
            call.is_partial = True
            self.cut_calls.append(call)
        if ATTRIBUTION_HEADER in str(system or (turns[0] if turns else ""))[:300]:
            self.row_counts[f"prompts whose {ATTRIBUTION_HEADER} was stripped, as vLLM does"] += 1
        control = {"cache_control": decoded(_first_value(settings, "cache_control"))}
        retention = _ONE_DAY if _first_value(settings, "prompt_cache_retention") == "24h" else 0
        call.lifetime = call.lifetime or lifetime_asked(control, tools, system, turns) or retention

    def _link(self, call: Call, row: Row, settings: list[Row], response: Row) -> None:
        """Note what ties a call to earlier ones. If the server keeps the history, a line has only the new turn."""
        if previous_id := _first_value([*settings, row, response], "previous_response_id"):
            self.previous_responses.append((call, str(previous_id)))
        if response_id := response.label("id"):
            self.by_response[response_id] = call
        if row.keyword("id"):
            self.by_response[row.label("id")] = call

        conversation = _first_value(settings, "conversation") if settings[0].has("input") else None
        if conversation or (call.session is not None and _is_aiperf_text(row)):
            key = str(conversation.get("id") if isinstance(conversation, dict) else conversation or call.session)
            call.session = call.session or key
            call.continues = self.latest_turn.get(key)
            call.is_partial = call.is_partial or call.continues is not None
            self.latest_turn[key] = call
        if call.session is None and (trace_id := row.label("trace_id")):
            self.trace_ids.append((call, trace_id))

    def complete(self) -> None:
        if self.calls and self.columns_never_found:
            raise TraceError(f"{self.trace_name}: no column is named {min(self.columns_never_found)!r}")
        # LiteLLM makes up a trace_id for each call unless its client sends one.
        if len({trace_id for _, trace_id in self.trace_ids}) <= _MAX_DISTINCT_TRACE_IDS * len(self.trace_ids):
            for call, trace_id in self.trace_ids:
                call.session = trace_id
        for call, response_id in self.previous_responses:
            call.continues = self.by_response.get(response_id)
            call.is_partial = True
        without_text = [*self.cut_calls, *(call for call in self.calls if call.prompt is None)]
        sessions = [call.session for call in without_text if call.session is not None]
        if len(without_text) > len(self.calls) / 2 and len(set(sessions)) == len(sessions):
            raise TraceError(
                f"{self.describe_place(*without_text[0].place)}: the logger cut, redacted or left out its prompt, "
                "and no session ties the calls together, so nothing says which share a prefix. Log prompts whole"
            )
        fill_in_omitted_hits(self.calls)
        self.notes.append("A prompt is its tools, system and messages, each after its role, without cache_control.")
        super().complete()
        self.warn_if_unit_assumed()
