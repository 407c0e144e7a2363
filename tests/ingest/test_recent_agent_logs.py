"""Calls outside ordinary messages are read, cached tokens are counted once, and unknown formats are named as such."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import fixtures
import pytest
from fixtures import (
    EPOCH,
    cline_request,
    cline_says,
    date,
    milliseconds,
    opencode_message,
    opencode_session,
    otlp,
    pi_call,
    pi_header,
    qwen_answer,
    qwen_event,
    qwen_line,
)
from helpers import assert_is_the_workload, write_lines

import kvsim
from kvsim.trace.trace import Follows

CASES = Path(__file__).parent / "cases"
pytestmark = pytest.mark.filterwarnings("ignore")


def load_rows(tmp_path, rows):
    return kvsim.load(write_lines(tmp_path / "log.jsonl", rows))


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


def hit_tokens(trace):
    return (trace.whole_chains.reuse.seen_blocks * trace.block_size).tolist()


def seconds(times):
    return (times / 1e6).tolist()


def codex_line(time, kind, **payload):
    return {"timestamp": date(time), "type": kind, "payload": payload}


def codex_call(time, tokens, total, *, count_delay=0):
    """Return the lines of a call that ends at `time`, as recent versions write them."""
    usage = {"input_tokens": tokens, "output_tokens": 40}
    info = {"last_token_usage": usage, "total_token_usage": {"input_tokens": total}}
    return [
        codex_line(time - 1, "response_item", type="function_call", name="shell"),
        codex_line(time, "token_usage_record", response_id=f"r{total}", usage=usage),
        codex_line(time + count_delay, "event_msg", type="token_count", info=info),
    ]


def test_codex_s_compaction_extends_the_old_prompt_and_ends_it():
    trace = kvsim.load(CASES / "codex-compaction-call")
    assert (hit_tokens(trace), trace.follows.tolist()) == ([0, 60_000, 0], [0, 0, Follows.COMPACTION])
    assert (seconds(trace.arrival), seconds(trace.duration)) == ([0, 5, 59], [5, 34, 5])


def test_codex_compacts_in_the_middle_of_a_turn(tmp_path):
    usage = {"input_tokens": 3200, "output_tokens": 40}
    rows = [
        codex_line(0, "session_meta", id="a"),
        codex_line(0, "event_msg", type="task_started"),
        # The count is written only once the tool has finished.
        *codex_call(3, 1600, 1600, count_delay=7),
        codex_line(10, "response_item", type="function_call_output"),
        codex_line(40, "token_usage_record", response_id="summary", usage=usage),
        codex_line(40, "compacted"),
        *codex_call(45, 800, 2400),
    ]
    trace = load_rows(tmp_path, rows)
    assert (seconds(trace.arrival), seconds(trace.duration)) == ([0, 10, 40], [3, 30, 5])
    write_lines(tmp_path / "copy.jsonl", rows)
    assert len(kvsim.load(tmp_path)) == 3


@pytest.mark.parametrize("copies_records", [False, True])
def test_a_codex_fork_repeats_no_usage_record(tmp_path, copies_records):
    history = [codex_line(0, "event_msg", type="task_started"), *codex_call(3, 1600, 1600)]
    write_lines(tmp_path / "parent.jsonl", [codex_line(0, "session_meta", id="a"), *history])
    copied = [row | {"timestamp": date(9)} for row in history if copies_records or row["type"] != "token_usage_record"]
    own_turn = [codex_line(10, "event_msg", type="task_started"), *codex_call(13, 3200, 4800)]
    write_lines(
        tmp_path / "fork.jsonl", [codex_line(9, "session_meta", id="b", forked_from_id="a"), *copied, *own_turn]
    )
    trace = kvsim.load(tmp_path)
    assert (seconds(trace.arrival), hit_tokens(trace)) == ([0, 10], [0, 1600])


def test_pi_s_summaries_stand_apart_and_its_cache_warming_repeats_the_prompt(tmp_path):
    def entry(kind, time, name, /, **more):
        usage = {"input": 0, "output": 1, "cacheRead": 1600} if kind == "usage" else {"input": 960, "output": 80}
        return {"type": kind, "id": name, "timestamp": date(time), "usage": usage, **more}

    nested = {"type": "message", "message": {"role": "toolResult", "usage": {"input": 99_999}}}
    rows = [
        pi_header("a"),
        pi_call(0, 1600, 0),
        entry("usage", 270, "1", kind="cache_warm", model="claude-x-20260101"),
        entry("usage", 280, "2", kind="title", model="small"),
        entry("branch_summary", 290, "3"),
        pi_call(300, 3200, 1600),
        nested,
        entry("compaction", 320, "4"),
        pi_call(330, 800, 0),
    ]
    trace = load_rows(tmp_path, rows)
    assert trace.input_tokens.tolist() == [1600, 1600, 1600, 960, 3200, 960, 800]
    assert hit_tokens(trace) == [0, 1600, 0, 0, 1600, 0, 0]
    assert (trace.agent == 0).tolist() == [True, True, False, False, True, False, True]
    assert [trace.model_names[model] for model in trace.model] == ["claude-x"] * 2 + ["small"] + ["claude-x"] * 4
    assert any("sums over calls" in warning for warning in trace.origin.warnings)


def test_pi_s_writes_for_an_hour(tmp_path):
    rows = [pi_header("a"), pi_call(0, 1603, 0), pi_call(9, 3203, 1600), pi_call(19, 4803, 3200)]
    rows[1]["message"]["usage"]["cacheWrite1h"] = 1000
    rows[2]["message"]["usage"]["cacheWrite1h"] = 1600
    trace = load_rows(tmp_path, rows)
    assert (trace.lifetime.tolist(), trace.written_5m_tokens.tolist()) == ([3600, 3600, 300], [600, 0, 0])


def genai_span(time, model, input_tokens, cache_read):
    attributes = {"gen_ai.request.model": model, "gen_ai.conversation.id": f"c{time}"}
    attributes |= {"gen_ai.usage.input_tokens": input_tokens, "gen_ai.usage.cache_read.input_tokens": cache_read}
    return f"t{time}", "span", "", time, attributes


def test_each_library_and_provider_counts_its_input_in_one_way(tmp_path):
    calls = [("claude-a", 400, 4000), ("claude-b", 6000, 4000), ("gpt-5", 6000, 4000), ("claude-a", 6000, 4000)]
    rows = otlp(genai_span(time, *call) for time, call in enumerate(calls))
    rows[-1]["resourceSpans"][0]["scopeSpans"][0]["scope"] = {"name": "another library"}
    for order in (rows, rows[::-1]):
        assert load_rows(tmp_path, order).input_tokens.tolist() == [4400, 10_000, 6000, 6000]


def test_one_odd_span_does_not_double_all_the_others(tmp_path):
    rows = otlp(genai_span(time, "gpt-5", 4100 if time else 100, 4000) for time in range(20))
    assert set(load_rows(tmp_path, rows).input_tokens.tolist()) == {4100}


@pytest.mark.parametrize("names_subagents", [False, True])
def test_claude_code_s_spans_keep_subagents_and_side_tasks_apart(tmp_path, names_subagents):
    def request(name, parent, time, read, **more):
        counts = {"input_tokens": 1600, "cache_read_tokens": read, "cache_creation_tokens": 0, "output_tokens": 9}
        return "t", name, parent, time, {"span.type": "llm_request", "model": "claude-x", **counts, **more}

    subagent = {"agent_id": "helper"} if names_subagents else {}
    spans = [
        ("t", "turn", "", 0, {"span.type": "interaction", "session.id": "s"}),
        request("title", "turn", 0, 0, query_source_safe="generate_session_title"),
        request("first", "turn", 1, 0, query_source_safe="repl_main_thread", ttft_ms=250),
        ("t", "tool", "turn", 3, {"span.type": "tool", "tool_name": "Agent"}),
        request("inside", "tool", 4, 0, **subagent),
        ("t", "failed", "turn", 6, {"span.type": "llm_request", "model": "claude-x", "success": "false"}),
        request("second", "turn", 8, 800),
    ]
    rows = otlp(spans)
    for row, (*_, attributes) in zip(rows, spans, strict=True):
        row["resourceSpans"][0]["scopeSpans"][0]["spans"][0]["name"] = f"claude_code.{attributes['span.type']}"
    trace = load_rows(tmp_path, rows)
    assert (trace.input_tokens.tolist(), hit_tokens(trace)) == ([1600, 1600, 1600, 2400], [0, 0, 0, 1600])
    assert (trace.agent.tolist(), trace.ttft[1], trace.tool_names[trace.tool[1]]) == ([0, 1, 2, 1], 250_000, "Agent")
    assert trace.origin.rows["failed calls, left out"] == 1


def test_qwen_code_s_subagents_summaries_and_forks(tmp_path):
    first = qwen_answer("a", 1, 1600, 0)
    main = [
        qwen_event("a", 1, 1600, 0, ttft_ms=200),
        first,
        qwen_event("a", 5, 800, 0, prompt_id="a#helper#0"),
        qwen_event("a", 7, 960, 800, prompt_id="a#helper#0"),
        qwen_event("a", 10, 3200, 1600),
        qwen_line("a", "system", 11, subtype="chat_compression", systemPayload={}),
        qwen_event("a", 20, 3360, 320),
        qwen_answer("a", 20, 3360, 320),
    ]
    write_lines(tmp_path / "chats" / "a.jsonl", main)
    write_lines(tmp_path / "subagents" / "a" / "agent.jsonl", [qwen_answer("a", 5, 800, 0, agentId="helper")])
    fork = [
        first | {"sessionId": "0", "forkedFrom": {"sessionId": "a"}},
        qwen_line("0", "user", 30, parentUuid=first["uuid"], message={"parts": []}),
        qwen_answer("0", 32, 1760, 0, parentUuid="user30"),
    ]
    write_lines(tmp_path / "chats" / "0.jsonl", fork)
    trace = kvsim.load(tmp_path)
    assert (seconds(trace.arrival), hit_tokens(trace)) == ([0, 4, 6, 9, 19, 30], [0, 0, 800, 1600, 320, 1600])
    assert (trace.agent.tolist(), trace.session.tolist()) == ([0, 1, 1, 0, 0, 2], [0, 0, 0, 0, 0, 1])
    assert trace.ttft[0] == 200_000


@pytest.mark.parametrize(("more", "output_tokens"), [({"totalTokenCount": 1650}, 50), ({"totalTokenCount": 1640}, 40)])
def test_qwen_code_counts_thoughts_once(tmp_path, more, output_tokens):
    answer = qwen_answer("a", 1, 1600, 0)
    answer["usageMetadata"] |= more
    assert load_rows(tmp_path, [answer]).output_tokens.tolist() == [output_tokens]


def test_opencode_s_subagents_summaries_and_forks(tmp_path):
    main = [opencode_message("a", 0, 1600, 0), opencode_message("a", 20, 1920, 0, summary=True)]
    sessions = [
        opencode_session("fork", [opencode_message("fork", 0, 1600, 0), opencode_message("fork", 50, 1760, 0)], 49),
        opencode_session("a", [*main, opencode_message("a", 30, 1680, 320)]),
        opencode_session("helper", [opencode_message("helper", 10, 800, 0)], 10, parentID="ses_a"),
    ]
    trace = load_rows(tmp_path, sessions)
    assert (hit_tokens(trace), trace.session.tolist()) == ([0, 0, 0, 320, 1600], [0, 0, 0, 0, 1])
    assert (trace.agent.tolist(), trace.follows[3]) == ([0, 1, 2, 0, 3], Follows.COMPACTION)
    assert set(trace.output_tokens.tolist()) == {fixtures.OUTPUT}


def test_opencode_s_folder_of_files(tmp_path):
    for session in fixtures.opencode_export():
        write_json(tmp_path / "storage" / "session" / f"{session['info']['id']}.json", session["info"])
        for message in session["messages"]:
            write_json(tmp_path / "storage" / "message" / f"{message['info']['id']}.json", message["info"])
            for part in message["parts"]:
                write_json(tmp_path / "storage" / "part" / f"{part['id']}.json", part)
    assert_is_the_workload(kvsim.load(tmp_path))
    assert len(kvsim.load(tmp_path / "storage" / "message")) == len(fixtures.CALLS)


def test_opencode_s_database_is_read_while_it_is_open(tmp_path):
    def data(content):
        return json.dumps({key: value for key, value in content.items() if key not in ("id", "sessionID", "messageID")})

    path = tmp_path / "opencode.db"
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.executescript("""
            PRAGMA journal_mode = WAL;
            CREATE TABLE session (id, parent_id, time_created);
            CREATE TABLE message (id, session_id, data);
            CREATE TABLE part (id, session_id, message_id, data);
            CREATE TABLE session_message (id, session_id, type, data);
        """)
        for session in fixtures.opencode_export():
            name = session["info"]["id"]
            database.execute("INSERT INTO session VALUES (?, NULL, ?)", (name, milliseconds(0)))
            for message in session["messages"]:
                info = message["info"]
                database.execute("INSERT INTO message VALUES (?, ?, ?)", (info["id"], name, data(info)))
                parts = [(part["id"], name, info["id"], data(part)) for part in message["parts"]]
                database.executemany("INSERT INTO part VALUES (?, ?, ?, ?)", parts)
        assert_is_the_workload(kvsim.load(path))
        newer = {"time": {"created": milliseconds(500)}, "model": {"id": "m"}, "tokens": {"input": 64}}
        database.execute("INSERT INTO session_message VALUES ('msg_new', 'ses_c', 'assistant', ?)", (data(newer),))
        assert len(kvsim.load(path)) == len(kvsim.load(tmp_path)) == len(fixtures.CALLS) + 1
    assert kvsim.load(tmp_path).origin.skips == []
    assert [file.name for file in tmp_path.iterdir()] == ["opencode.db"]


def test_each_cline_task_counts_its_input_in_one_way(tmp_path):
    write_json(tmp_path / "1" / "ui_messages.json", [cline_request(0, 16, 0, 4000), cline_request(9, 6000, 4000)])
    write_json(tmp_path / "2" / "ui_messages.json", [cline_request(20, 4016, 0), cline_request(29, 6000, 4000)])
    trace = kvsim.load(tmp_path)
    assert (trace.input_tokens.tolist(), trace.session_names) == ([4016, 10_000, 4016, 6000], ["1", "2"])


def test_a_cline_task_s_folder(tmp_path):
    messages = [
        cline_says(0, "task"),
        cline_request(0, 1600, 0),
        cline_says(5, "api_req_started", {"request": "x", "cancelReason": "streaming_failed"}),
        cline_request(9, 3200, 320),
        cline_says(10, "text", conversationHistoryDeletedRange=[2, 5]),
        cline_says(11, "subagent_usage", {"tokensIn": 99_999}),
    ]
    models = [{"ts": milliseconds(0.1), "model_id": "claude-x"}]
    write_json(tmp_path / "1" / "ui_messages.json", messages)
    write_json(tmp_path / "1" / "task_metadata.json", {"files_in_context": [], "model_usage": models})
    write_json(tmp_path / "1" / "api_conversation_history.json", [{"role": "user", "content": "input_tokens"}])
    trace = kvsim.load(tmp_path)
    assert (hit_tokens(trace), trace.model_names[trace.model[0]], trace.origin.skips) == ([0, 320], "claude-x", [])
    assert trace.origin.rows["failed calls, left out"] == 1
    assert any("sums over calls" in warning for warning in trace.origin.warnings)


def test_broken_counts_in_a_cline_task_are_an_error(cli, tmp_path):
    write_json(tmp_path / "ui_messages.json", [cline_says(0, "api_req_started", '{"tokensIn": 16,')])
    assert "not valid JSON" in cli.error("inspect", tmp_path)


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "content",
    [
        json_lines({"type": "session.start", "data": {"id": 1}, "timestamp": date(0)}),
        json_lines({"type": "thread.started", "thread_id": "a"}, {"type": "turn.completed", "usage": {"n": 1}}),
        json_lines({"resourceLogs": [{"scopeLogs": []}]}),
        json_lines({"type": "say", "ts": EPOCH, "text": "Hello"}, {"type": "tool", "ts": EPOCH, "text": "", "id": 1}),
        json_lines({"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}),
        json_lines({"role": "user", "ts": EPOCH, "text": "Hello"}, {"role": "assistant", "ts": EPOCH, "text": "Hello"}),
        json_lines({"title": "A chat", "messages": [{"from": "me", "words": "Hello"}]}),
        "2026-03-14 09:00:00,123 started, time is short\n2026-03-14 09:00:01,456 stopped, time is up\n",
        "# A chat\n\n> Tokens: 12k sent, 200 received.\n",
        "\0\1\2 binary",
    ],
    ids=range(10),
)
def test_an_unknown_format_is_named_as_such(cli, tmp_path, content):
    (tmp_path / "log").write_text(content)
    for path in (tmp_path / "log", tmp_path):
        message = " ".join(cli.error("inspect", path).split())
        assert "a format that kvsim does not read" in message
        assert "--column" not in message


def test_another_program_s_database_is_named_as_such(cli, tmp_path):
    with closing(sqlite3.connect(tmp_path / "state.db")) as database:
        database.execute("CREATE TABLE items (key, value)")
    assert "SQLite" in cli.error("inspect", tmp_path / "state.db")


@pytest.mark.parametrize("content", ["wann,wer,n\n0,a,100\n", json_lines({"wann": 0, "wer": "a", "n": 100})])
def test_a_table_with_unknown_names_still_gets_the_advice(cli, tmp_path, content):
    (tmp_path / "table").write_text(content)
    assert "--column" in cli.error("inspect", tmp_path / "table")
