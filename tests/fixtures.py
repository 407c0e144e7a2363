"""One small workload of our own, written in every format that kvsim reads.

Two sessions share a system prompt of 32 tokens, and each prompt extends its session's previous one. Blocks are 16
tokens. A function named after a format returns the workload as that format's records.
"""

import base64
import itertools
import json
from datetime import UTC, datetime

EPOCH = 1_780_000_000
# This word stands in the logs' prompts, and must never reach an output.
SECRET = "zebra"
TOOL = "grep"
# Each call's session, arrival in seconds, and prompt tokens.
CALLS = [("a", 0, 70), ("b", 5, 50), ("a", 20, 120), ("b", 31, 100), ("a", 400, 170)]
# Every call has this many output tokens, and lasts this many seconds.
OUTPUT = 40
DURATION = 1
# How many blocks of each call an earlier call already had.
REUSED_BLOCKS = [0, 2, 4, 3, 7]


def tokens(session, count):
    """Return the first `count` token ids of a session's conversation."""
    return [at if at < 32 else ord(session) * 1000 + at for at in range(count)]


def text(session, count):
    """Return the same conversation as text, with four bytes for each token."""
    return "".join(f"{token % 1000:03}{session if token >= 32 else ' '}" for token in tokens(session, count))


def block_ids(session, count, first=0):
    """Return an id for each whole block of a prompt and one for its partly filled last block, offset by `first`."""
    whole = [first + token for token in tokens(session, count)[: max(count - 15, 0) : 16]]
    return [*whole, first + 10**6 + count]


def date(seconds):
    """Return a time of the workload as an ISO date."""
    return datetime.fromtimestamp(EPOCH + seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def each_call():
    """Return each call's session, arrival, prompt tokens and cached tokens."""
    return [
        (session, time, count, 16 * reused) for (session, time, count), reused in zip(CALLS, REUSED_BLOCKS, strict=True)
    ]


def lengths(session, count):
    """Return a call's lengths and block ids under Mooncake's field names."""
    return {"input_length": count, "output_length": OUTPUT, "hash_ids": block_ids(session, count)}


def mooncake():
    return [{"timestamp": 1000 * time, **lengths(session, count)} for session, time, count in CALLS]


def kvcache_ai():
    return [
        {
            "timestamp": EPOCH + time,
            "block_size": 16,
            **lengths(session, count),
            "hash_ids": block_ids(session, count, 2**63),
        }
        for session, time, count in CALLS
    ]


def aiperf():
    rows, ends = [], {}
    for session, time, count in CALLS:
        when = {"delay": 1000 * (time - ends[session])} if session in ends else {"timestamp": 1000 * time}
        rows.append({"session_id": session, **when, **lengths(session, count)})
        ends[session] = time + DURATION
    return rows


def bailian():
    rows, last = [], {}
    for chat, (session, time, count) in enumerate(CALLS):
        links = {"chat_id": chat, "parent_chat_id": last.get(session, -1), "type": "text"}
        rows.append({**links, "timestamp": time, **lengths(session, count)})
        last[session] = chat
    return rows


def weka():
    def request(session, time, count):
        ids = block_ids(session, count)[:-1]
        return {"t": time, "model": "m", "in": count, "out": OUTPUT, "hash_ids": ids, "api_time": DURATION}

    requests = {
        name: [request(s, time - start, count) for s, time, count in CALLS if s == name]
        for name, start in (("a", 0), ("b", 5))
    }
    return [
        {"id": name, "block_size": 16, "hash_id_scope": "global", "requests": own} for name, own in requests.items()
    ]


def recording():
    def line(session, time, count, hit):
        ids = b"".join(block.to_bytes(8) for block in block_ids(session, count)[:-1])
        return {
            **{"kvsim_recording": 1, "key": "k", "session": session, "arrival_us": 10**6 * (EPOCH + time)},
            **{"duration_us": 10**6 * DURATION, "input_tokens": count, "output_tokens": OUTPUT, "cached_tokens": hit},
            **{"block_size": 16, "blocks": base64.b64encode(ids).decode()},
        }

    return [line(*call) for call in each_call()]


def dynamo():
    def event(session, time, count, hit):
        replay = {
            "trace_block_size": 16,
            "input_length": count,
            "input_sequence_hashes": block_ids(session, count, 2**63),
        }
        request = {"output_tokens": OUTPUT, "cached_tokens": hit, "total_time_ms": 1000 * DURATION, "replay": replay}
        request["request_received_ms"] = 1000 * (EPOCH + time)
        return {"event_type": "request_end", "agent_context": {"session_id": session}, "request": request}

    tool = {"event": {"schema": "dynamo.request.trace.v1", "event_type": "tool_start"}}
    return [tool, *({"event": event(*call)} for call in reversed(each_call()))]


def claude_lines(session, time, count, hit, **more):
    """Return the lines that Claude Code logs for one call. `more` is added to each."""
    usage = {"input_tokens": 3, "cache_creation_input_tokens": count - hit - 3, "cache_read_input_tokens": hit}
    usage["cache_creation"] = {"ephemeral_1h_input_tokens": count - hit - 3, "ephemeral_5m_input_tokens": 0}

    def line(kind, at, message):
        return {
            "type": kind,
            "sessionId": session,
            "uuid": f"{kind}{at}",
            "timestamp": date(at),
            "message": message,
            **more,
        }

    def reply(block, output):
        content = [{"type": block, "text": SECRET, "name": TOOL}]
        return {
            "id": f"msg{time}",
            "model": "claude-x",
            "content": content,
            "usage": {**usage, "output_tokens": output},
        }

    return [
        line("user", time, {"role": "user", "content": SECRET}),
        line("assistant", time + DURATION / 2, reply("tool_use", 1)),
        line("assistant", time + DURATION, reply("text", OUTPUT)),
        {**line("progress", time + DURATION, None), "data": {"message": reply("text", 9)}},
    ]


def claude_code():
    return [line for call in each_call() for line in claude_lines(*call)]


def codex_lines(name):
    def line(time, kind, **payload):
        return {"timestamp": date(time), "type": kind, "payload": payload}

    lines, total = [line(0, "session_meta", id=name), line(0, "turn_context", model="gpt-5")], 0
    for _, time, count, hit in (call for call in each_call() if call[0] == name):
        total += count
        usage = {"input_tokens": count, "cached_input_tokens": hit, "output_tokens": OUTPUT}
        info = {"last_token_usage": usage, "total_token_usage": {"input_tokens": total}}
        lines += [
            line(time, "event_msg", type="user_message", message=SECRET),
            line(time + 0.1, "event_msg", type="token_count", info=None),
            line(time + 0.5, "response_item", type="function_call", name=TOOL),
            *(line(time + DURATION + late, "event_msg", type="token_count", info=info) for late in (0, 2)),
        ]
    return lines


def codex():
    return [*codex_lines("a"), *codex_lines("b")]


def tracelab():
    def row(session, time, count, hit):
        events = [
            {"event_type": "tool_result", "timestamp": date(time)},
            {"event_type": "tool_call", "tool_name": TOOL, "timestamp": date(time + DURATION)},
        ]
        counts = {"input_tokens_total": count, "prefix_tokens": hit, "output_tokens": OUTPUT}
        return {"session_id": session, "model": "claude-x", **counts, "timing_events": events}

    return list(itertools.starmap(row, each_call()))


def lmcache():
    return [
        {
            "timestamp": (EPOCH + time) * 10**6,
            "input": text(session, count),
            "output": "word" * OUTPUT,
            "session_id": session,
        }
        for session, time, count in reversed(CALLS)
    ]


def litellm():
    def row(session, time, count):
        # The role's tag and the closing newline make up nine bytes.
        messages = [{"role": "system", "content": text(session, count)[8:-1]}]
        choice = {"finish_reason": "tool_calls", "message": {"tool_calls": [{"function": {"name": TOOL}}]}}
        response = {"usage": {"completion_tokens": OUTPUT}, "choices": [choice]}
        times = {"startTime": EPOCH + time, "endTime": EPOCH + time + DURATION}
        return {**times, "model": "gpt-5", "trace_id": session, "messages": messages, "response": response}

    return list(itertools.starmap(row, CALLS))


def sglang():
    rows = []
    for session, time, count, hit in each_call():
        request = {"rid": f"r{time}", "obj": {"input_ids": tokens(session, count), "text": None}}
        meta = {"completion_tokens": OUTPUT, "cached_tokens": hit, "e2e_latency": DURATION}
        rows.append({"timestamp": date(time)[:-1], "event": "request.received", **request})
        rows.append(
            {
                "timestamp": date(time + DURATION)[:-1],
                "event": "request.finished",
                **request,
                "out": {"meta_info": meta},
            }
        )
    return rows


def gemini_cli():
    rows = []
    for name in "ab":
        rows.append({"sessionId": name, "projectHash": "p", "startTime": date(0), "kind": "main"})
        for _, time, count, hit in (call for call in each_call() if call[0] == name):
            usage = {"input": count, "cached": hit, "output": OUTPUT - 10, "thoughts": 10}
            answer = {"id": f"g{time}", "timestamp": date(time + DURATION), "type": "gemini", "tokens": usage}
            rows += [
                {"id": f"u{time}", "timestamp": date(time), "type": "user", "content": SECRET},
                {**answer, "model": "gemini-x"},
                {"$set": {"lastUpdated": date(time + DURATION)}},
                {**answer, "model": "gemini-x", "toolCalls": [{"name": TOOL, "timestamp": date(time + 2)}]},
            ]
    return rows


def pi_call(time, count, hit, **entry):
    usage = {"input": 3, "output": OUTPUT, "cacheRead": hit, "cacheWrite": count - hit - 3}
    message = {"role": "assistant", "model": "claude-x", "usage": usage, "timestamp": 1000 * (EPOCH + time)}
    message |= {"content": [{"type": "toolCall", "name": TOOL}], "stopReason": "toolUse"}
    return {"type": "message", "timestamp": date(time + DURATION), "message": message, **entry}


def pi_header(name, time=0):
    return {"type": "session", "id": name, "timestamp": date(time), "cwd": "/"}


def pi():
    return [
        row
        for name in "ab"
        for row in (pi_header(name), *(pi_call(*call[1:]) for call in each_call() if call[0] == name))
    ]


def qwen_line(session, kind, time, **more):
    return {"uuid": f"{kind}{time}", "sessionId": session, "timestamp": date(time), "type": kind, **more}


def qwen_answer(session, time, count, hit, **more):
    usage = {"promptTokenCount": count, "cachedContentTokenCount": hit, "candidatesTokenCount": OUTPUT}
    usage |= {"thoughtsTokenCount": 10, "totalTokenCount": count + OUTPUT}
    message = {"role": "model", "parts": [{"text": SECRET}, {"functionCall": {"name": TOOL}}]}
    return qwen_line(session, "assistant", time, model="qwen-x", message=message, usageMetadata=usage, **more)


def qwen_event(session, time, count, hit, **more):
    event = {"event.name": "qwen-code.api_response", "model": "qwen-x", "prompt_id": f"{session}########0"}
    event |= {"input_token_count": count, "cached_content_token_count": hit, "output_token_count": OUTPUT}
    event |= {"duration_ms": 1000 * DURATION, **more}
    return qwen_line(session, "system", time, subtype="ui_telemetry", systemPayload={"uiEvent": event})


def qwen_code():
    rows = []
    for session, time, count, hit in each_call():
        rows.append(qwen_line(session, "user", time, message={"role": "user", "parts": [{"text": SECRET}]}))
        if session == "a":
            rows.append(qwen_event(session, time + DURATION, count, hit))
        rows.append(qwen_answer(session, time + DURATION, count, hit))
    return rows


def milliseconds(seconds):
    return round(1000 * (EPOCH + seconds))


def opencode_message(session, time, count, hit, **more):
    """Return a message as `opencode export` has it. Its tool runs for two seconds, and the step waits for that."""
    ids = {"sessionID": f"ses_{session}", "messageID": f"msg_{session}{time}"}
    tokens = {"input": 3, "output": OUTPUT - 10, "reasoning": 10, "cache": {"read": hit, "write": count - hit - 3}}
    state = {"output": SECRET, "time": {"start": milliseconds(time + DURATION)}}
    parts = [
        {"type": "step-start"},
        {"type": "tool", "tool": TOOL, "state": state},
        {"type": "step-finish", "reason": "tool-calls", "tokens": tokens},
    ]
    info = {"id": ids["messageID"], "sessionID": ids["sessionID"], "role": "assistant", "modelID": "claude-x"}
    info |= {"time": {"created": milliseconds(time), "completed": milliseconds(time + DURATION + 2)}, "tokens": tokens}
    return {"info": info | more, "parts": [{"id": f"prt_{time}{at}", **ids, **part} for at, part in enumerate(parts)]}


def opencode_session(name, messages, time=0, **more):
    return {"info": {"id": f"ses_{name}", "time": {"created": milliseconds(time)}, **more}, "messages": messages}


def opencode_export():
    return [
        opencode_session(name, [opencode_message(*call) for call in each_call() if call[0] == name]) for name in "ab"
    ]


def opencode_run():
    return [
        {"type": part["type"], "timestamp": milliseconds(call[1] + delay), "sessionID": part["sessionID"], "part": part}
        for call in each_call()
        for delay, part in zip((0, DURATION + 2, DURATION + 2), opencode_message(*call)["parts"], strict=True)
    ]


def cline_says(time, kind, text=SECRET, **more):
    text = text if isinstance(text, str) else json.dumps(text)
    return {"ts": milliseconds(time), "type": "say", "say": kind, "text": text, **more}


def cline_request(time, tokens_in, hit, written=0, **more):
    counts = {"request": SECRET, "tokensIn": tokens_in, "tokensOut": OUTPUT, "cacheReads": hit, "cacheWrites": written}
    return cline_says(time, "api_req_started", counts, **more)


def cline():
    rows = []
    for name in "ab":
        rows.append(cline_says(ord(name) - 100, "task"))
        for _, time, count, hit in (call for call in each_call() if call[0] == name):
            rows += [cline_request(time, 3, hit, count - hit - 3), cline_says(time + 0.5, "tool", {"tool": TOOL})]
    return rows


def cline_sessions():
    def messages(time, count, hit):
        metrics = {"inputTokens": count, "outputTokens": OUTPUT, "cacheReadTokens": hit, "cacheWriteTokens": 0}
        answer = {"content": [{"type": "tool_use", "name": TOOL}], "modelInfo": {"id": "gpt-5"}, "metrics": metrics}
        return [
            {"role": "user", "ts": milliseconds(time), "content": SECRET},
            {"role": "assistant", "ts": milliseconds(time + DURATION), **answer},
        ]

    header = {"version": 1, "updated_at": date(500), "agent": "lead"}
    calls = {name: [call[1:] for call in each_call() if call[0] == name] for name in "ab"}
    return [
        {**header, "sessionId": name, "messages": [message for call in calls[name] for message in messages(*call)]}
        for name in "ab"
    ]


def spans():
    """Each call as a framework's span and the client's inside it: (trace, id, parent, start, attributes)."""
    for session, time, count, hit in each_call():
        outer = {"gen_ai.conversation.id": session, "gen_ai.request.model": "gpt-5"}
        outer |= {"gen_ai.usage.input_tokens": count, "gen_ai.usage.cache_read.input_tokens": hit}
        inner = {"gen_ai.usage.prompt_tokens": str(count), "gen_ai.usage.completion_tokens": OUTPUT}
        yield f"t{time}", "inner", "outer", time, inner | {"gen_ai.completion.0.tool_calls.0.name": TOOL}
        yield f"t{time}", "outer", "", time, outer


def otlp(given, key="resourceSpans"):
    def span(trace, own, parent, time, attributes):
        values = {
            name: {"intValue" if type(each) is int else "stringValue": str(each)} for name, each in attributes.items()
        }
        times = {"startTimeUnixNano": (EPOCH + time) * 10**9, "endTimeUnixNano": (EPOCH + time + DURATION) * 10**9}
        ids = {"traceId": trace, "spanId": own, "parentSpanId": parent}
        listed = [{"key": name, "value": value} for name, value in values.items()]
        return {**ids, **{name: str(each) for name, each in times.items()}, "attributes": listed}

    return [{key: [{"resource": {}, "scopeSpans": [{"spans": [span(*each)]}]}]} for each in given]


def jaeger():
    def trace(name, own, parent, time, attributes):
        span = {"traceID": name, "spanID": own, "startTime": (EPOCH + time) * 10**6, "duration": DURATION * 10**6}
        span["references"] = [{"refType": "CHILD_OF", "spanID": parent}] if parent else []
        span["tags"] = [{"key": key, "value": value} for key, value in attributes.items()]
        return {"traceID": name, "spans": [span]}

    return [{"data": list(itertools.starmap(trace, spans()))}]


def vllm_messages():
    for session, time, count in CALLS:
        name = f"chatcmpl-r{time}"
        prompt = f"prompt: {SECRET!r}, prompt_token_ids: {tokens(session, count)}, prompt_embeds shape: None."
        yield time, f"Request {name} details: {prompt}"
        yield time, f"Received request {name}: params: SamplingParams(n=1, max_tokens=99), lora_request: None."
        yield time + DURATION, f"Generated response {name} details: output_token_ids: {[7] * OUTPUT}"
        yield (
            time + DURATION,
            f"Generated response {name}: output: '[tool_calls: {TOOL}(1)]', finish_reason: tool_calls",
        )


def vllm():
    return [
        {"asctime": date(time)[:-1].replace("T", " ").replace(".", ","), "name": "vllm.logger", "message": message}
        for time, message in vllm_messages()
    ]


def table(content):
    def cells(session, count, hit):
        return {
            "ids": {"prompt_tokens": count, "block_ids": block_ids(session, count)},
            "tokens": {"input_ids": tokens(session, count)},
            "text": {"prompt": text(session, count)},
            "counts": {"session": session, "prompt_tokens": count, "cached_tokens": hit},
        }[content]

    return [
        {"time_s": time + 0.5, **cells(session, count, hit), "output_tokens": OUTPUT}
        for session, time, count, hit in each_call()
    ]


# The name of each fixture, with its format and its rows.
FIXTURES = {
    **{
        name: ("mooncake", rows)
        for name, rows in (("mooncake", mooncake()), ("kvcache.ai", kvcache_ai()), ("aiperf", aiperf()))
    },
    **{
        make.__name__: (make.__name__.replace("_", "-"), make())
        for make in (bailian, weka, dynamo, claude_code, codex, tracelab, lmcache, sglang, gemini_cli, pi, vllm)
    },
    "recording": ("recording", recording()),
    "qwen_code": ("qwen-code", qwen_code()),
    "opencode_run": ("opencode", opencode_run()),
    "opencode_export": ("opencode", opencode_export()),
    "cline": ("cline", cline()),
    "cline_sessions": ("cline", cline_sessions()),
    "otlp": ("opentelemetry", otlp(spans())),
    "tempo": ("opentelemetry", otlp(spans(), "batches")),
    "jaeger": ("opentelemetry", jaeger()),
    "litellm": ("request-log", litellm()),
    **{f"table of {content}": ("table", table(content)) for content in ("ids", "tokens", "text", "counts")},
}
