"""Logs of OpenAI- and Anthropic-style requests, LiteLLM's among them, and AIPerf's rows with text."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from kvsim.errors import TraceError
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
from kvsim.ingest.formats.delays import Delays
from kvsim.ingest.formats.table import ColumnReader
from kvsim.ingest.formats.usage import read_usage
from kvsim.ingest.records.columns import TableLayout, is_number, layout_of
from kvsim.ingest.records.row import Row, RowError, decoded, is_empty, plain_key
from kvsim.settings import ReadOptions
from kvsim.trace.trace import UNKNOWN, Stop

_BODIES = ("request", "body", "request_body", "kwargs", "proxy_server_request", "payload")
_SETTINGS = ("model_parameters", "optional_params", "extra_body", "extra")
_SESSIONS = ("session_id", "conversation_id", "thread_id", "litellm_session_id")
_ENDPOINTS = ("call_type", "url", "path", "endpoint", "route")
_CUT = re.compile(r"\.\.\. \(litellm_truncated (skipped )?\d+ chars|>redacted-by-litellm\n|\.\.\.truncated by litellm,")
# The roles that a line's other fields keep, where the names could as well be those of a request's own settings.
_ROLES = {"time", "date", "end", "duration", "session", "agent", "model", "tool", "hint", "request_id"}


def _has_prompt(body: Row, is_nested: bool) -> bool:
    if body.is_list("messages"):
        return bool(body.value("messages"))
    is_request = is_nested or any(map(body.has, ("call_type", "previous_response_id", "instructions", "usage")))
    if is_request and isinstance(text := body.value("messages"), str) and not text.startswith("{"):
        return not is_empty(text)
    is_completion = body.has("prompt") and (is_nested or body.is_nested("usage"))
    return is_completion or (body.has("input") and (is_request or (body.has("model") and body.is_list("input"))))


def body_of(row: Row) -> Row | None:
    if _has_prompt(row, is_nested=False) or _is_aiperf_text(row):
        return row
    nested = (
        *map(row.child, _BODIES),
        row.child("request").child("body"),
        row.child("proxy_server_request").child("body"),
    )
    return next((body for body in nested if _has_prompt(body, is_nested=True)), None)


def _is_aiperf(row: Row) -> bool:
    return row.has("output_length") or row.has("delay") or (row.has("payload") and len(row.fields) <= 3)


def _is_aiperf_text(row: Row) -> bool:
    return row.has("text_input") and _is_aiperf(row)


def _first(rows: Iterable[Row], *names: str) -> Any:
    return next((found for row in rows for name in names if not is_empty(found := row.value(name)) and found), None)


def _response_of(row: Row) -> Row:
    response = next((child for name in ("response", "response_body") if (child := row.child(name)).fields), Row({}))
    return Row({**response.fields, **response.child("body").fields})


class RequestLogReader(ColumnReader):
    name = "request-log"

    def __init__(self, trace_name: str, options: ReadOptions) -> None:
        super().__init__(trace_name, options)
        self.delays = Delays(self)
        self.columns_not_met = {name for _, name in self.mapped}
        self.by_response: dict[str, Call] = {}
        self.latest_turn: dict[object, Call] = {}
        self.previous_responses: list[tuple[Call, str]] = []
        self.trace_ids: list[tuple[Call, str]] = []
        self.cut: list[Call] = []

    @staticmethod
    def recognises(row: Row) -> bool:
        timed = "time" in layout_of(tuple(row.fields)).columns or _first([_response_of(row)], "created", "created_at")
        is_spend_log = row.has("call_type", "startTime", "prompt_tokens", "proxy_server_request")
        counts = any(row.child("usage").has(name) for name in ("prompt_tokens", "input_tokens"))
        has_counts_only = is_spend_log or (timed and counts and any(map(row.has, _SESSIONS)))
        return bool(has_counts_only or ((timed or _is_aiperf(row)) and body_of(row) is not None))

    def read(self, row: Row) -> None:
        body, response = body_of(row), _response_of(row)
        if why := self._why_left_out(row, body or row, response):
            self.left_out[why] += 1
            return
        is_aiperf = _is_aiperf(row)
        if is_aiperf and not self.clock.has_read:
            self.clock.usual = "ms"
        fields, layout = self._columns(row, body or row, response)
        timed = "time" in layout.columns and not (is_aiperf and is_empty(fields.value(layout.columns["time"])))
        if not timed and not is_aiperf:
            raise RowError("timestamp is missing")
        timestamp = self.time_in(fields, layout, "time") if timed else None
        call = self.call_in(fields, layout, timestamp)
        settings = [body or row, *(each.child(name) for each in (row, body or row) for name in _SETTINGS)]
        model = str(call.model) if "model" in self.options.columns else settings[0].label("model") or str(call.model)
        call.model, call.provider = cache_key(model, row, *settings), provider_of(model)
        self._read_answer(call, row, response, layout, fields)
        if body is not None:
            self._read_prompt(call, settings)
        elif call.input_tokens == UNKNOWN:
            raise RowError("messages is missing")

        metadata = [row, *settings, row.child("metadata"), settings[0].child("metadata")]
        if "session" not in self.options.columns:
            labels = (each.label(name) for each in metadata for name in _SESSIONS)
            call.session = next(filter(None, labels), None) or call.session
        names = "litellm_call_id", layout.columns.get("request_id", "id"), "id"
        call_id = next(filter(None, (each.word(name) for each in (fields, response) for name in names)), None)
        content = timestamp if timed else str(row.value("delay")), call.prompt, call.input_tokens, call.output_tokens
        if self.is_repeat(content, call_id):
            return
        if is_aiperf:
            self.delays.date(call, row, timestamp)
        self._link(call, row, settings, response)
        self.calls.append(call)

    @staticmethod
    def _why_left_out(row: Row, body: Row, response: Row) -> LeftOut | None:
        if has_failed(row) or has_failed(response) or is_error(row.value("error_str")):
            return LeftOut.FAILED
        if row.word("cache_hit") == "true" and (row.has("call_type") or row.value("cache_hit") is True):
            return LeftOut.ANSWERED_BY_GATEWAY
        kinds = [each.word(name) for each in (row, row.child("request")) for name in _ENDPOINTS]
        embeds = body.value("encoding_format") or any(each.has("embedding") for each in response.items("data")[:1])
        if any(map(generates_no_text, [*kinds, body.word("model")])) or embeds or response.word("object") == "list":
            return LeftOut.NO_GENERATION
        return None

    def _columns(self, row: Row, body: Row, response: Row) -> tuple[Row, TableLayout]:
        """The line's plain fields as a table's row. A name of the user's may be a path, or lie in the request."""
        fields = {name: value for name, value in row.fields.items() if not row.is_nested(name)}
        for _, name in self.mapped:
            *path, last = name.split(".")
            places = [row, body, row.child("metadata"), body.child("metadata")]
            for step in path:
                places = [each.child(step) for each in places]
            holder = row if row.has(name) else next((each for each in places if each.has(last)), None)
            fields = {key: value for key, value in fields.items() if plain_key(key) != plain_key(name)}
            fields[name] = holder and holder.value(name if row.has(name) else last)
            self.columns_not_met -= {name} if holder else set()
        layout = layout_of(tuple(fields), self.mapped, frozenset(["hint"]))
        if "time" not in layout.columns and (created := _first([response], "created", "created_at")):
            fields["created"] = created
            layout = layout_of(tuple(fields), self.mapped, frozenset(["hint"]))
        roles = _ROLES | set(self.options.columns)
        columns = {role: name for role, name in layout.columns.items() if role in roles}
        if plain_key(columns.get("session", "")) in ("traceid", "chatid") and "session" not in self.options.columns:
            del columns["session"]
        plain = Row(fields)
        for role in {"duration", "hint"} & set(columns) - set(self.options.columns):
            if not is_number(plain.value(columns[role])):
                del columns[role]
        return plain, replace(layout, columns=columns)

    def _read_answer(self, call: Call, row: Row, response: Row, layout: TableLayout, fields: Row) -> None:
        usages = [response.child("usage"), row.child("usage"), row.child("metadata").child("usage_object"), row]
        read_usage(call, usages)
        if name := layout.columns.get("input_tokens"):
            call.input_tokens = fields.count(name, 0) or UNKNOWN
        call.output_tokens = call.output_tokens or row.count("output_length", 0)
        choice = next(iter(response.items("choices")), response)
        reason = _first([choice, row], "finish_reason", "stop_reason")
        blocks = [*response.items("content"), *response.items("output")]
        tools = [each.child("function") for each in choice.child("message").items("tool_calls")]
        tools += [each for each in blocks if each.word("type") in ("tool_use", "function_call", "custom_tool_call")]
        call.tool = call.tool or next((each.label("name") for each in tools), None)
        finished = Stop.END_TURN if response.word("status") == "completed" else Stop.UNKNOWN
        call.stop = call.stop or stop_named(str(reason or "")) or (Stop.TOOL_USE if tools else finished)

    def _read_prompt(self, call: Call, settings: list[Row]) -> None:
        tools, system = (
            decoded(_first(settings, "tools", "functions")),
            decoded(_first(settings, "system", "instructions")),
        )
        body = settings[0]
        given = next((each for each in map(body.value, ("messages", "input", "prompt", "text_input")) if each), "")
        turns = decoded(given) if isinstance(decoded(given), list) else given
        if isinstance(turns, list) and turns and all(type(each) is int for each in turns):
            call.prompt = self.logged_prompt(call.model, Row({"prompt": turns}).ids("prompt"))
            return
        text = render_chat(tools, system, turns)
        call.prompt = self.logged_prompt(call.model, self.tokens_of(text))
        # A prompt may quote such a marker. If it does, it is as long as its count says.
        if _CUT.search(text) and not 0 < call.input_tokens <= 1.3 * call.prompt.tokens:
            if call.input_tokens == UNKNOWN:
                raise TraceError(f"{self.here}: its prompt was cut or redacted by the logger; log it whole")
            call.is_partial = True
            self.cut.append(call)
        if ATTRIBUTION_HEADER in str(system or (turns[0] if turns else ""))[:300]:
            self.rows[f"prompts whose {ATTRIBUTION_HEADER} was stripped, as vLLM does"] += 1
        control = {"cache_control": decoded(_first(settings, "cache_control"))}
        retention = 24 * 3600 if _first(settings, "prompt_cache_retention") == "24h" else 0
        call.lifetime = call.lifetime or lifetime_asked(control, tools, system, turns) or retention

    def _link(self, call: Call, row: Row, settings: list[Row], response: Row) -> None:
        """Note what ties the call to earlier ones, where the server keeps the history."""
        if previous := _first([*settings, row, response], "previous_response_id"):
            self.previous_responses.append((call, str(previous)))
        for each in filter(None, (response.label("id"), row.word("id") and row.label("id"))):
            self.by_response[each] = call
        conversation = _first(settings, "conversation") if settings[0].has("input") else None
        if conversation or (call.session is not None and _is_aiperf_text(row)):
            key = str(conversation.get("id") if isinstance(conversation, dict) else conversation or call.session)
            call.session, call.continues = call.session or key, self.latest_turn.get(key)
            call.is_partial = call.is_partial or call.continues is not None
            self.latest_turn[key] = call
        if call.session is None and (trace_id := row.label("trace_id")):
            self.trace_ids.append((call, trace_id))

    def complete(self) -> None:
        if self.calls and self.columns_not_met:
            raise TraceError(f"{self.trace_name}: no column is named {min(self.columns_not_met)!r}")
        # LiteLLM makes up a trace_id for each call unless its client sends one.
        if len({trace_id for _, trace_id in self.trace_ids}) <= 0.9 * len(self.trace_ids):
            for call, trace_id in self.trace_ids:
                call.session = trace_id
        for call, response in self.previous_responses:
            call.continues, call.is_partial = self.by_response.get(response), True
        textless = [*self.cut, *(call for call in self.calls if call.prompt is None)]
        sessions = [call.session for call in textless if call.session is not None]
        if len(textless) > len(self.calls) / 2 and len(set(sessions)) == len(sessions):
            raise TraceError(
                f"{self.place_in(*textless[0].place)}: the logger cut, redacted or left out its prompt, and no session "
                "ties the calls together, so nothing says which share a prefix. Log prompts whole"
            )
        self.notes.append("A prompt is its tools, system and messages, each after its role, without cache_control.")
        super().complete()
        self.doubt_offsets()
