"""One small workload of our own, written in every format.

Two sessions share a system prompt of 32 tokens. Each prompt extends its session's last. Blocks are 16 tokens.
"""

import itertools
from datetime import UTC, datetime

EPOCH = 1_780_000_000
SECRET = "zebra"
# session, arrival in seconds, prompt tokens
CALLS = [("a", 0, 70), ("b", 5, 50), ("a", 20, 120), ("b", 31, 100), ("a", 400, 170)]
OUTPUT, DURATION = 40, 1
REUSED_BLOCKS = [0, 2, 4, 3, 7]


def tokens(session, count):
    return [at if at < 32 else ord(session) * 1000 + at for at in range(count)]


def text(session, count):
    return "".join(f"{token % 1000:03}{session if token >= 32 else ' '}" for token in tokens(session, count))


def block_ids(session, count, first=0):
    whole = [first + tokens(session, count)[at] for at in range(0, count - 15, 16)]
    return [*whole, first + 10**6 + count]


def date(seconds):
    return datetime.fromtimestamp(EPOCH + seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def each_call():
    return [
        (session, time, count, 16 * reused) for (session, time, count), reused in zip(CALLS, REUSED_BLOCKS, strict=True)
    ]


def lengths(session, count):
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
        content = [{"type": block, "text": SECRET}]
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
            line(time + 0.5, "response_item", type="function_call"),
            *(line(time + DURATION + late, "event_msg", type="token_count", info=info) for late in (0, 2)),
        ]
    return lines


def codex():
    return [*codex_lines("a"), *codex_lines("b")]


def tracelab():
    def row(session, time, count, hit):
        events = [
            {"event_type": "tool_result", "timestamp": date(time)},
            {"event_type": "text", "timestamp": date(time + DURATION)},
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
        response = {"usage": {"completion_tokens": OUTPUT}, "choices": [{"finish_reason": "tool_calls"}]}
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
        for make in (bailian, weka, dynamo, claude_code, codex, tracelab, lmcache, sglang)
    },
    "litellm": ("request-log", litellm()),
    **{f"table of {content}": ("table", table(content)) for content in ("ids", "tokens", "text", "counts")},
}
