"""Tests the logs that have text or token ids: those of gateways, SGLang, vLLM and AIPerf."""

import json

import fixtures
import pandas as pd
import pytest
from fixtures import EPOCH, date
from helpers import assert_is_the_workload, write_lines

import kvsim
from kvsim.errors import TraceError

RULES = "Rules of the house. " * 320


def load_rows(tmp_path, rows, **options):
    return kvsim.load(write_lines(tmp_path / "log.jsonl", rows), **options)


def hit_tokens(trace):
    return (trace.whole_chains.reuse.seen_blocks * trace.block_size).tolist()


def call(time, *turns, usage=None, line=None, **body):
    messages = [{"role": "user", "content": turn} for turn in turns]
    request = {"model": "m", "messages": messages, **body}
    return {"timestamp": EPOCH + time, "request": request, "response": {"usage": usage or {}}, **(line or {})}


def said(trace):
    return " ".join(trace.origin.warnings)


def test_counts_set_the_lengths_and_text_says_what_is_shared(tmp_path):
    rows = [
        call(0, RULES, "a" * 6400, usage={"prompt_tokens": 6400}),
        call(1, RULES, "b" * 6400, usage={"prompt_tokens": 4800}),
        call(2, RULES, "a" * 6400, "more" * 99, usage={"prompt_tokens": 6500}),
        call(3, RULES, "c" * 640, usage={"prompt_tokens": 3500}),
    ]
    trace = load_rows(tmp_path, rows)
    assert (trace.input_tokens.tolist(), hit_tokens(trace)) == ([6400, 4800, 6500, 3500], [0, 3200, 6400, 3200])


def test_anthropic_s_input_tokens_leave_out_the_cached_ones(tmp_path):
    usage = {"input_tokens": 3, "cache_read_input_tokens": 1000, "cache_creation_input_tokens": 600}
    trace = load_rows(tmp_path, [call(0, RULES, usage=usage)])
    assert (trace.input_tokens.tolist(), trace.reported_hit_tokens.tolist()) == ([1603], [1000])
    table = load_rows(tmp_path, [{"time_s": 0, "session": "a", **usage}])
    assert (table.input_tokens.tolist(), "their sum" in said(table)) == ([1603], True)


@pytest.mark.parametrize(
    "logged",
    [
        lambda turn: f"turn {turn}",
        lambda turn: RULES[:1200],
        lambda turn: str(turn) * 6400,
        lambda turn: f"{RULES[:99]}... (litellm_truncated skipped 9999 chars. Note) ...{turn}",
        lambda turn: "redacted-by-litellm",
    ],
    ids=["last message", "same preview", "long new turn", "cut", "redacted"],
)
def test_text_that_is_not_the_whole_prompt_gives_way_to_counts(tmp_path, logged):
    rows = [call(at, logged(at), usage={"prompt_tokens": 1600 * (at + 1)}, line={"session_id": "s"}) for at in range(3)]
    trace = load_rows(tmp_path, rows)
    assert (hit_tokens(trace), "not the whole prompt" in said(trace)) == ([0, 1600, 3200], True)


def test_a_conversation_whose_tools_are_not_logged_still_continues(tmp_path):
    rows = [call(at, *["words " * 99] * (at + 1), usage={"prompt_tokens": 8000 + 160 * at}) for at in range(3)]
    assert hit_tokens(load_rows(tmp_path, rows)) == [0, 8000, 8160]


@pytest.mark.parametrize("usage", [{}, {"prompt_tokens": 900}])
def test_redacted_prompts_with_nothing_to_tie_them_are_refused(tmp_path, usage):
    with pytest.raises(TraceError, match=r"line 1: .*redacted"):
        load_rows(tmp_path, [call(at, "redacted-by-litellm", usage=usage) for at in range(2)])


def test_a_previous_response_without_counts_adds_its_prompt_and_answer(tmp_path):
    def row(time, text, **body):
        response = {"id": f"r{time}", "usage": {"output_tokens": 100}}
        return {"timestamp": EPOCH + time, "request": {"model": "m", "input": text, **body}, "response": response}

    trace = load_rows(tmp_path, [row(1, "x" * 57, previous_response_id="r0"), row(0, "y" * 6393)])
    assert (trace.input_tokens.tolist(), hit_tokens(trace)) == ([1600, 1716], [0, 1600])


def image(address):
    return [{"type": "image_url", "image_url": {"url": address}}]


@pytest.mark.parametrize(
    "other",
    [
        call(1, image("cat"), RULES, model="n"),
        call(1, image("cat"), RULES, cache_salt="b"),
        call(1, image("cat"), RULES, extra_body={"cache_salt": "b"}),
        call(1, image("cat"), RULES, lora_path="b"),
        call(1, image("dog"), RULES),
    ],
)
def test_what_an_engine_keys_on_separates_requests(tmp_path, other):
    rows = [call(0, image("cat"), RULES), other, call(2, image("cat"), RULES)]
    assert hit_tokens(load_rows(tmp_path, rows)) == [0, 0, 2592]


@pytest.mark.parametrize("name", ["mooncake", "table of ids", "table of tokens", "table of text", "table of counts"])
@pytest.mark.parametrize("key", ["model", "cache_salt", "lora_name", "image_url"])
def test_and_separates_rows(tmp_path, name, key):
    rows = [{**row, key: f"k{index}"} for index, row in enumerate(fixtures.FIXTURES[name][1])]
    assert hit_tokens(load_rows(tmp_path, rows)) == [0] * 5


@pytest.mark.parametrize("name", ["litellm", "mooncake", "lmcache", "table of text", "table of counts"])
@pytest.mark.parametrize(
    "mark", [{"status": "failure"}, {"status_code": 503}, {"error": "overloaded"}, {"model": "text-embedding-3"}]
)
def test_failed_and_embedding_calls_are_left_out_aloud(tmp_path, name, mark):
    rows = fixtures.FIXTURES[name][1]
    trace = load_rows(tmp_path, [rows[0] | mark, *({**row, "status": 200, "error": None} for row in rows)])
    assert_is_the_workload(trace)
    assert "Left out" in said(trace)


@pytest.mark.parametrize("name", ["litellm", "mooncake", "table of text"])
def test_a_line_written_twice_is_told_by_its_id(tmp_path, name):
    rows = [{**row, "request_id": index} for index, row in enumerate(fixtures.FIXTURES[name][1])]
    assert_is_the_workload(load_rows(tmp_path, rows + rows[:2]))
    assert len(load_rows(tmp_path, fixtures.FIXTURES[name][1] * 2)) == 10


@pytest.mark.parametrize("prompt", [{"prompt": RULES}, {}])
def test_usage_beside_a_plain_prompt_or_none(tmp_path, prompt):
    rows = [{"time_s": at, "session_id": "s", "usage": {"prompt_tokens": 2000}, **prompt} for at in (0, 9, 9)]
    trace = load_rows(tmp_path, rows)
    assert (hit_tokens(trace), "1 requests equal another" in said(trace)) == ([0, 2000, 2000], True)


def test_an_embedding_is_known_by_its_answer(tmp_path):
    embedding = {**call(0), "request": {"model": "bge", "input": RULES}, "response": {"data": [{"embedding": [1]}]}}
    assert len(load_rows(tmp_path, [embedding, call(1, RULES)])) == 1


def test_columns_of_a_request_log(tmp_path):
    line = {"totalMs": 1500, "eta": 9}
    rows = [call(at, RULES, metadata={"user": f"u{at % 2}"}, line=line) for at in range(4)]
    trace = load_rows(tmp_path, rows, columns={"session": "metadata.user", "duration": "totalMs", "hint": "eta"})
    assert (trace.origin.format, trace.session.tolist()) == ("request-log", [0, 1, 0, 1])
    assert (trace.duration[0], trace.hint[0]) == (1_500_000, 9)
    with pytest.raises(TraceError, match="no column is named 'who'"):
        load_rows(tmp_path, rows, columns={"session": "who"})
    with pytest.raises(TraceError, match="sglang, whose fields are fixed"):
        load_rows(tmp_path, fixtures.sglang(), columns={"session": "rid"})


def test_a_request_log_exported_as_a_table(tmp_path):
    frame = pd.DataFrame(fixtures.litellm())
    frame.to_parquet(tmp_path / "log.parquet")
    frame.map(lambda cell: json.dumps(cell) if isinstance(cell, list | dict) else cell).to_csv(tmp_path / "log.csv")
    for source in (frame, tmp_path / "log.parquet", tmp_path / "log.csv"):
        assert_is_the_workload(kvsim.load(source))


def test_lifetimes_that_requests_ask_for(tmp_path):
    def block(**ttl):
        return [{"type": "text", "text": RULES, "cache_control": {"type": "ephemeral", **ttl}}]

    rows = [call(0, block()), call(1, "a", system=block(ttl="1h")), call(2, "b", prompt_cache_retention="24h")]
    assert load_rows(tmp_path, rows).lifetime.tolist() == [300, 3600, 86_400]


def sglang_pair(time, request, rid=None, **meta):
    common = {"rid": rid or f"r{time}", "obj": request}
    return [
        {"timestamp": date(time), "event": "request.received", **common},
        {"timestamp": date(time + 1), "event": "request.finished", **common, "out": {"meta_info": meta}},
    ]


def test_sglang_among_a_server_s_other_output(tmp_path):
    lines = [
        f"[2026-05-28 20:26:40] {json.dumps(row)}\n[2026-05-28 20:26:40] Prefill batch\n" for row in fixtures.sglang()
    ]
    (tmp_path / "out.log").write_text("[2026-05-28 20:26:00] Load weight\n" * 3000 + "".join(lines))
    assert_is_the_workload(kvsim.load(tmp_path / "out.log"))


def test_sglang_batches_failures_sessions_and_images(tmp_path):
    ids = list(range(64))
    batch = sglang_pair(0, {"input_ids": [ids, ids], "extra_key": ["a", "b"]}, ["x", "y"])[:1]
    batch += [sglang_pair(0, {"input_ids": ids, "extra_key": key}, rid)[1] for rid, key in ("xa", "yb")]
    refused = sglang_pair(5, {"input_ids": ids}, finish_reason={"type": "abort", "status_code": 400})
    turn = sglang_pair(9, {"input_ids": [7] * 32, "extra_key": "a", "session_params": {"id": "s", "rid": "x"}})
    pictures = [
        row for at in (20, 22) for row in sglang_pair(at, {"text": f"{RULES}<image>{RULES}", "image_data": f"{at}.png"})
    ]
    trace = load_rows(tmp_path, [*batch, *refused, *turn, *pictures])
    assert (trace.input_tokens.tolist(), hit_tokens(trace)) == ([64, 64, 96, 4200, 4200], [0, 0, 64, 0, 1600])


def vllm_log(tmp_path, messages, before="(APIServer pid=7) "):
    lines = [f"{before}INFO {date(time)[5:19].replace('T', ' ')} [logger.py:49] {text}\n" for time, text in messages]
    (tmp_path / "vllm.log").write_text("INFO:     Started server process\n" + "".join(lines))
    return kvsim.load(tmp_path / "vllm.log")


def receipt(name, ids=None, text=None, params="SamplingParams(n=1)", adapter=None):
    """As older versions write it."""
    rest = f"params: {params}, prompt_token_ids: {ids}, lora_request: {adapter}."
    return f"Received request {name}: prompt: {text!r}, {rest}"


@pytest.mark.parametrize("before", ["", "\x1b[0;36m(APIServer pid=7)\x1b[0;0m ", "2026-05-28T20:26:40.1Z stdout F "])
def test_vllm_s_text_log(tmp_path, before):
    assert_is_the_workload(vllm_log(tmp_path, fixtures.vllm_messages(), before))


def test_vllm_salts_adapters_embeddings_failures_and_streams(tmp_path):
    ids, quoting = list(range(64)), 'it\'s "prompt_token_ids: [1]", params: None\n' * 8
    messages = [
        receipt("chatcmpl-a", ids),
        "Generated response chatcmpl-a (streaming delta) details: output_token_ids: [1, 2]",
        "Generated response chatcmpl-a (streaming delta): output: 'finish_reason: x', finish_reason: None",
        "Generated response chatcmpl-a (streaming delta) details: output_token_ids: [3]",
        'Request b JSON body: {"cache_salt": "s", "prompt": "x"}',
        receipt("cmpl-b-0", ids),
        receipt("chatcmpl-c", ids, adapter="LoRARequest(lora_name='sql', lora_int_id=1)"),
        receipt("embd-d", ids, params="PoolingParams(task=embed)"),
        receipt("chatcmpl-e", ids),
        "Request chatcmpl-e failed (bad request): too long.",
        receipt("chatcmpl-f", ids, quoting),
        receipt("chatcmpl-g", None, quoting),
    ]
    trace = vllm_log(tmp_path, enumerate(messages))
    assert (trace.input_tokens.tolist(), hit_tokens(trace)) == ([64, 64, 64, 64, 86], [0, 0, 0, 64, 0])
    assert (trace.output_tokens[0], trace.duration[0]) == (3, 3_000_000)


def test_vllm_s_dates_cross_the_new_year(tmp_path):
    midnight = 1_798_761_600 - EPOCH
    trace = vllm_log(tmp_path, [(midnight + at, receipt(f"r{at}", [1])) for at in (-5, 5)])
    assert trace.span_seconds == 10


@pytest.mark.parametrize(
    "messages",
    [
        ["Starting vLLM API server"],
        ["Received request a: params: SamplingParams(n=1), lora_request: None."],
        ["non-default args: {'max_log_len': 3}", receipt("a", [1, 2, 3])],
        [receipt("a", list(range(40)), "word " * 8)],
    ],
)
def test_vllm_logs_without_whole_prompts_are_refused_with_the_flags_to_use(tmp_path, messages):
    with pytest.raises(TraceError, match="--enable-log-requests and VLLM_LOGGING_LEVEL=DEBUG"):
        vllm_log(tmp_path, enumerate(messages))


@pytest.mark.parametrize(
    "contents",
    [
        [{"input_length": 1100, "hash_ids": [1, 2, 3]}, {"input_length": 500, "hash_ids": [4]}],
        [{"input_length": 1100}, {"input_length": 500}],
        [{"text_input": "a" * 4393}, {"text_input": "b" * 1993}],
    ],
    ids=["ids", "lengths", "text"],
)
@pytest.mark.parametrize("start", [{"timestamp": 0}, {}])
def test_aiperf_sends_the_history_before_each_turn(tmp_path, contents, start):
    rows = [
        {"session_id": "a", "output_length": 40, **each} for each in (contents[0] | start, contents[1] | {"delay": 500})
    ]
    trace = load_rows(tmp_path, rows)
    assert (trace.input_tokens.tolist(), trace.arrival.tolist()) == ([1100, 1640], [0, 1_500_000])
    assert hit_tokens(trace) == [0, 1100 - 1100 % trace.block_size]


def test_the_user_can_say_whether_rows_are_turns(tmp_path):
    def rows(*ids):
        return [{"session_id": "a", "timestamp": 9000 * each, "input_length": 512, "hash_ids": [each]} for each in ids]

    whole = load_rows(tmp_path, rows(1, 2), columns={"session": "session_id"})
    turns = load_rows(tmp_path, rows(1, 1), format="aiperf")
    assert (whole.input_tokens.tolist(), turns.input_tokens.tolist()) == ([512, 512], [512, 1024])
