"""Tests each reader on the workload of tests/fixtures.py, on the pitfalls of its format, and on real samples."""

import json

import fixtures
import pandas as pd
import pytest
from fixtures import CALLS, FIXTURES, REUSED_BLOCKS, SECRET, claude_lines, date
from helpers import assert_is_the_workload, sample, write_lines

import kvsim
from kvsim import Stop
from kvsim.errors import TraceError


def load_rows(tmp_path, rows, **options):
    return kvsim.load(write_lines(tmp_path / "log.jsonl", rows), **options)


def reused(trace):
    return trace.whole_chains.reuse.seen_blocks.tolist()


@pytest.mark.parametrize("name", FIXTURES)
def test_every_format_gives_the_same_workload(tmp_path, name):
    trace = load_rows(tmp_path, FIXTURES[name][1])
    assert trace.origin.format == FIXTURES[name][0]
    assert_is_the_workload(trace)


@pytest.mark.parametrize(
    ("name", "totals"),
    [
        ("claude-code-logs", (475, 45_218_861, 43_961_296)),
        ("codex-logs", (119, 9_085_741, 8_571_264)),
        ("tracelab.jsonl", (19, 514_012, 473_556)),
        ("dynamo.jsonl.gz", (17, 66_520, 50_256)),
        ("bailian.jsonl", (24, 23_942, None)),
        ("agentx.jsonl", (9, 168_896, None)),
        ("aiperf.jsonl", (582, 63_614_125, None)),
        ("codex-0.39.jsonl", (19, 270_530, 136_832)),
        ("gemini-cli.jsonl", (6, 202_586, 48_951)),
        ("pi.jsonl", (439, 47_526_750, 43_229_469)),
        ("otel-jaeger.json", (2, 3_776, 1_792)),
        *((f"litellm/{name}.jsonl", (3, 3_900, 2_048)) for name in ("chat", "anthropic-messages", "responses")),
        ("../traces/mooncake-conversation.jsonl", (12_031, 144_793_823, None)),
    ],
)
def test_totals_of_real_samples(cli, name, totals):
    found = cli.json("inspect", sample(name))
    assert (found["requests"], found["input_tokens"], found.get("reported_hit_tokens")) == totals


def test_more_of_the_real_samples(cli):
    assert cli.json("inspect", sample("text-logs"))["requests"] == 471
    dynamo = ("run", sample("dynamo.jsonl.gz"), "--capacity", "inf")
    assert cli.json(*dynamo, "--no-output-reuse")["results"][0]["hit_tokens"] == 47_680
    assert cli.json(*dynamo)["meta"]["output_reuse"]
    assert "no prefix information" in cli.error("run", sample("azure-no-prefixes.csv"))
    assert "embedding" in cli.error("run", sample("litellm/embeddings.jsonl"))
    aiperf = cli.json("inspect", sample("aiperf.jsonl"))
    assert round(aiperf["reusable_tokens"] / aiperf["input_tokens"], 2) == 0.95


@pytest.mark.parametrize(
    "name",
    [
        "claude_code",
        "codex",
        "gemini_cli",
        "pi",
        "tracelab",
        "litellm",
        "otlp",
        "jaeger",
        "vllm",
        "qwen_code",
        "opencode_run",
        "opencode_export",
        "cline",
        "cline_sessions",
    ],
)
def test_the_tool_that_an_answer_called(tmp_path, name):
    frame = load_rows(tmp_path, FIXTURES[name][1]).to_frame()
    assert frame.tool.tolist() == [fixtures.TOOL] * len(CALLS)


@pytest.mark.parametrize("name", FIXTURES)
def test_a_copy_of_a_log_adds_nothing(tmp_path, name):
    for file in ("log.jsonl", "log.jsonl.1"):
        write_lines(tmp_path / file, FIXTURES[name][1])
    assert_is_the_workload(kvsim.load(tmp_path))


def test_reconstruction_is_said_in_every_output(cli, tmp_path):
    path = write_lines(tmp_path / "log.jsonl", fixtures.claude_code())
    for command in (["run"], ["inspect"], ["convert", "--out", tmp_path / "out.parquet"]):
        assert "reconstructed" in cli(*command, path).stderr
    assert "reconstructed" in cli.json("run", tmp_path / "out.parquet")["meta"]["warnings"][0]


def test_a_provider_s_miss_does_not_break_a_continuing_prompt(tmp_path):
    trace = load_rows(tmp_path, [*claude_lines("a", 0, 1600, 0), *claude_lines("a", 9, 3200, 0)])
    assert (reused(trace), trace.reported_hit_tokens.tolist()) == ([0, 100], [0, 0])
    assert (trace.lifetime.tolist(), trace.stop.tolist()) == ([3600] * 2, [Stop.TOOL_USE] * 2)


@pytest.mark.parametrize(("marked", "length"), [(True, 3200), (False, 800)], ids=["compacted", "shrank"])
def test_a_rewritten_prompt_shares_what_the_provider_hit(tmp_path, marked, length):
    boundary = {"type": "system", "subtype": "compact_boundary", "sessionId": "a", "uuid": "c", "timestamp": date(5)}
    rows = [*claude_lines("a", 0, 1600, 0), *[boundary] * marked, *claude_lines("a", 9, length, 320)]
    assert reused(load_rows(tmp_path, rows)) == [0, 20]


def test_claude_code_resumed_sessions_errors_and_sidechains(tmp_path):
    first = claude_lines("a", 0, 1600, 0)
    error = claude_lines("b", 7, 99, 0)[2]
    error["message"]["model"] = "<synthetic>"
    side = claude_lines("b", 8, 320, 0, isSidechain=True, parentUuid="user8")
    write_lines(tmp_path / "a.jsonl", first)
    write_lines(
        tmp_path / "b.jsonl",
        [*({**row, "sessionId": "b"} for row in first), error, *side, *claude_lines("b", 20, 3200, 0)],
    )
    trace = kvsim.load(tmp_path)
    assert (trace.sessions, trace.agent.tolist(), reused(trace)) == (1, [0, 1, 0], [0, 0, 100])


def test_aiperf_sessions_with_delays_alone_are_given_start_times(tmp_path):
    rows = [{key: value for key, value in row.items() if key != "timestamp"} for row in fixtures.aiperf()]
    assert_is_the_workload(load_rows(tmp_path, rows, stagger=5))


def test_dynamo_subagents_join_their_session(tmp_path):
    rows = fixtures.dynamo()
    for context in (row["event"].get("agent_context", {}) for row in rows):
        context |= {"parent_session_id": "a"} if context.get("session_id") == "b" else {}
    trace = load_rows(tmp_path, rows)
    assert (trace.sessions, trace.agent.tolist()) == (1, [0, 1, 0, 1, 0])


def test_anthropic_requests_share_tools_then_system_and_ignore_cache_control(tmp_path):
    tools, words = [{"name": "grep", "description": "finds " * 60}], "go on " * 40
    marked = [{"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}]
    bodies = [
        {"system": "one", "messages": [{"role": "user", "content": marked}]},
        {"system": "one", "messages": [{"role": "user", "content": words}, {"role": "assistant", "content": words}]},
        {"system": "two", "messages": [{"role": "user", "content": words}]},
    ]
    rows = [
        {"timestamp": date(at), "request": {"model": "claude-x", "tools": tools, **body}}
        for at, body in enumerate(bodies)
    ]
    trace = load_rows(tmp_path, rows)
    assert reused(trace) == [0, trace.input_tokens[0] // 16, 6]
    assert "approximated" in trace.origin.caveats[0]


def test_trace_ids_that_are_all_different_are_no_sessions(tmp_path):
    rows = [{**row, "trace_id": f"call {index}"} for index, row in enumerate(fixtures.litellm())]
    assert load_rows(tmp_path, rows).session.tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("prompt", [{"input_ids": [1, "...", 2]}, {"text": "a" * 1024 + "..." + "b" * 1024}, {}])
def test_sglang_logs_without_whole_prompts_are_refused(tmp_path, prompt):
    with pytest.raises(TraceError, match=r"line 1: .*--log-requests-level 3"):
        load_rows(tmp_path, [{**fixtures.sglang()[0], "obj": prompt}], skip_bad_lines=True)


def test_a_hugging_face_tokenizer(tmp_path):
    vocabulary = {"model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"}}
    settings = {"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(vocabulary | settings))
    rows = [{"time_s": 0, "prompt": "a b a b a", "latency": 1}, {"time_s": 1, "prompt": "a  b  a  a", "latency": 1}]
    trace = load_rows(tmp_path, rows, tokenizer=str(tmp_path), block_size=1)
    assert (trace.input_tokens.tolist(), reused(trace), trace.origin.caveats) == ([5, 4], [0, 3], [])


@pytest.mark.parametrize("content", ["ids", "tokens", "text", "counts"])
def test_a_data_frame_and_its_parquet_csv_and_tsv(tmp_path, content):
    frame = pd.DataFrame(fixtures.table(content))
    assert_is_the_workload(kvsim.load(frame))
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv")
    frame.to_csv(tmp_path / "t.tsv", sep="\t", index=False)
    for name in ("t.parquet", "t.csv", "t.tsv"):
        assert_is_the_workload(kvsim.load(tmp_path / name))
    assert_is_the_workload(
        kvsim.load(
            frame.set_index(pd.to_datetime(frame.pop("time_s"), unit="s").rename("when")), columns={"time": "when"}
        )
    )


def test_other_column_names_can_be_mapped(cli, tmp_path):
    lines = ["wann,wer,wie lang", *(f"{time},{session},{count}" for session, time, count in CALLS)]
    (tmp_path / "t.csv").write_text("\n".join(lines))
    assert "--column" in cli.error("inspect", tmp_path / "t.csv")
    mapping = "--column", "time=wann,session=wer", "--column", "input_tokens=wie lang"
    found = cli.json("inspect", tmp_path / "t.csv", *mapping)
    assert (found["sessions"], found["reusable_tokens"]) == (2, 16 * (sum(REUSED_BLOCKS) - 2))
    assert "--time-unit" in found["warnings"][1]
    assert "hold no pins" in found["warnings"][2]
    assert "no column is named 'wo'" in cli.error("inspect", tmp_path / "t.csv", "--column", "session=wer,time=wo")


@pytest.mark.parametrize(
    ("name", "expected"), [("mooncake", [0, 1, 2, 1, 3]), ("lmcache", [0, 1, 2, 1, 3]), ("codex", [0, 1, 2, 1, 3])]
)
def test_block_size_coarsens_or_sets(tmp_path, name, expected):
    trace = load_rows(tmp_path, FIXTURES[name][1], block_size=32)
    assert (trace.block_size, reused(trace)) == (32, expected)


def test_prompts_reach_no_output(cli, tmp_path):
    rows = [
        {"time_s": 0, "prompt": SECRET * 9, "output_tokens": 1},
        {"time_s": 1, "prompt": "", "output_tokens": f"my {SECRET}"},
    ]
    path = write_lines(tmp_path / "log.jsonl", rows)
    for arguments in (["inspect"], ["inspect", "--skip-bad-lines"], ["run", "--skip-bad-lines", "--json"]):
        assert SECRET not in cli(*arguments, path).output
