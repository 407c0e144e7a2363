"""In agents' logs, which have only token counts, each call must be read once and must extend the right prompt."""

import shutil
from pathlib import Path

import fixtures
import pytest
from fixtures import claude_lines, date, otlp, pi_call, pi_header
from helpers import assert_is_the_workload, write_lines

import kvsim

CASES = Path(__file__).parent / "cases"


def load_rows(tmp_path, rows):
    return kvsim.load(write_lines(tmp_path / "log.jsonl", rows))


def hit_tokens(trace):
    return (trace.whole_chains.reuse.seen_blocks * trace.block_size).tolist()


def test_what_a_request_follows(tmp_path):
    boundary = {"type": "system", "subtype": "compact_boundary", "sessionId": "a", "uuid": "c", "timestamp": date(5)}
    switched = claude_lines("a", 20, 960, 0)
    for line in switched[1:3]:
        line["message"]["model"] = "claude-y"
    rows = [*claude_lines("a", 0, 1600, 0), boundary, *claude_lines("a", 9, 800, 0), *switched]
    assert load_rows(tmp_path, rows).to_frame().follows.tolist() == ["nothing", "compaction", "model_change"]
    assert not kvsim.load(CASES / "claude-iterations").follows.any()


def test_claude_code_lines_of_one_id_are_two_calls_only_with_an_input_between(tmp_path):
    rows = [*claude_lines("a", 0, 1600, 0), *claude_lines("a", 9, 3200, 1600)]
    for row in (row for row in rows if row["type"] == "assistant"):
        row["message"]["id"] = "same"
    rows[1]["message"]["usage"]["input_tokens"] = 1
    assert load_rows(tmp_path, rows).input_tokens.tolist() == [1600, 3200]


@pytest.mark.parametrize("name", ["a.csv", "z.csv", "s/tool-results/x.txt"])
def test_a_table_among_an_agent_s_logs_is_passed_over(tmp_path, name):
    write_lines(tmp_path / "log.jsonl", fixtures.claude_code())
    write_lines(tmp_path / "empty-session.jsonl", [{"type": "summary", "leafUuid": "u"}])
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("date,prompt\n2026-03-01,fix login\n")
    trace = kvsim.load(tmp_path)
    assert_is_the_workload(trace)
    assert len(trace.origin.skips) == name.endswith(".csv")


def test_a_codex_fork_without_its_parent_s_log_counts_only_its_own_calls():
    assert kvsim.load(CASES / "codex-fork/sessions/c.jsonl").input_tokens.tolist() == [20_800]


def test_two_codex_forks_both_continue_their_parent(tmp_path):
    shutil.copytree(CASES / "codex-fork/sessions", tmp_path / "s")
    other = (tmp_path / "s/c.jsonl").read_text().replace('"C"', '"D"').replace("T10:01", "T10:02")
    (tmp_path / "s/d.jsonl").write_text(other)
    assert hit_tokens(kvsim.load(tmp_path)) == [0, 16_000, 17_600, 19_200, 19_200]


def test_a_codex_call_that_was_broken_off_does_not_date_the_next(tmp_path):
    lines = fixtures.codex_lines("a")
    broken = [{**line, "timestamp": date(200)} for line in (lines[2], lines[4])]
    broken[1]["timestamp"] = date(201)
    assert (load_rows(tmp_path, lines + broken).arrival // 10**6).tolist() == [0, 20, 400]


def test_pi_s_branches_forks_and_compactions(tmp_path):
    first = pi_call(0, 1600, 0, id="1")
    rows = [first, pi_call(5, 3200, 0, id="2", parentId="1"), pi_call(9, 4800, 0, id="3", parentId="1")]
    rows += [{"type": "compaction", "id": "4", "parentId": "3"}, pi_call(12, 4800, 320, id="5", parentId="4")]
    write_lines(tmp_path / "b.jsonl", [pi_header("parent"), *rows])
    write_lines(tmp_path / "a.jsonl", [pi_header("fork", 19), first, pi_call(20, 1760, 0, id="6", parentId="1")])
    trace = kvsim.load(tmp_path)
    assert (hit_tokens(trace), trace.session.tolist()) == ([0, 1600, 1600, 320, 1600], [0, 0, 0, 0, 1])


def test_gemini_cli_s_older_log_is_one_object(tmp_path):
    rows = fixtures.gemini_cli()
    second = [index for index, row in enumerate(rows) if "sessionId" in row][1]
    logs = [{**log[0], "messages": log[1:]} for log in (rows[:second], rows[second:])]
    assert_is_the_workload(load_rows(tmp_path, logs))


def test_spans_that_sum_fail_embed_or_lie_inside_a_tool(tmp_path):
    def usage(tokens, operation="chat", **more):
        return {"gen_ai.operation.name": operation, "gen_ai.usage.input_tokens": tokens, **more}

    spans = [
        ("t", "agent", "", 0, usage(5120, "invoke_agent")),
        ("t", "failed", "agent", 0, usage(1600, **{"error.type": "429"})),
        ("t", "first", "agent", 2, usage(1600)),
        ("t", "tool", "first", 3, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "ask"}),
        ("t", "helper", "tool", 4, usage(320, **{"gen_ai.agent.name": "helper"})),
        ("t", "vector", "tool", 5, usage(999, "embeddings")),
        ("t", "second", "agent", 9, usage(3200)),
    ]
    trace = load_rows(tmp_path, otlp(spans))
    assert (trace.input_tokens.tolist(), hit_tokens(trace)) == ([1600, 320, 3200], [0, 0, 1600])
    assert (trace.agent.tolist(), trace.to_frame().tool[0]) == ([0, 1, 0], "ask")
    assert "failed calls (1), embedding" in trace.origin.warnings[-1]


@pytest.mark.parametrize(
    ("prompts", "hits", "meaning"),
    [
        ((1600, 3200), (0, 1600), None),
        ((1600, 3200), (0, 0), "overcounted"),
        ((1600, 3200), (1590, 3190), "undercounted"),
    ],
)
def test_reported_hits_far_from_an_unlimited_replay_are_a_warning(tmp_path, prompts, hits, meaning):
    rows = [line for at in (0, 1) for line in claude_lines("a", 9 * at, prompts[at], hits[at])]
    warnings = load_rows(tmp_path, rows).origin.warnings[1:]
    assert [meaning in each for each in warnings] == ([True] if meaning else [])
