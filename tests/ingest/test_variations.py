"""The inputs under cases/ must still be read correctly when written as other tools and versions write them."""

import csv
import gzip
import json

import pytest
from helpers import ROOT, write_lines

import kvsim
from kvsim.errors import TraceError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CASES = ROOT / "tests" / "ingest" / "cases"
SERVER_LINES = (CASES / "vllm-plain-start" / "vllm.log").read_text().splitlines()
TIME = "2026-08-01T10:00:00.000000000Z"


def rows_of(name):
    return [json.loads(line) for line in (CASES / name).read_text().splitlines()]


def docker(line):
    pieces = [(line[:50], "stdout"), ("a warning\n", "stderr"), (line[50:] + "\n", "stdout")]
    return "\n".join(json.dumps({"log": text, "stream": stream, "time": TIME}) for text, stream in pieces)


def journald(line):
    pieces = {"MESSAGE": line[:50], "CONTAINER_PARTIAL_MESSAGE": "true"}, {"MESSAGE": list(line[50:].encode())}
    return "\n".join(json.dumps({"__CURSOR": "s=1", **piece}) for piece in pieces)


WRAPPINGS = {
    "docker": docker,
    "journald": journald,
    "cri": lambda line: f"{TIME} stdout P {line[:50]}\n{TIME} stderr F a warning\n{TIME} stdout F {line[50:]}",
    "fluent bit": lambda line: json.dumps({"time": TIME, "stream": "stdout", "_p": "F", "log": line}),
    "timestamps": lambda line: f"{TIME} {line}",
    "compose": lambda line: f"vllm-1  | {line}",
    "kubectl": lambda line: f"[pod/vllm-0/server] {line}",
    "process": lambda line: f"\x1b[1;36m(APIServer pid=1)\x1b[0;0m {line}",
}


@pytest.mark.parametrize("start", [0, 2])
@pytest.mark.parametrize("name", WRAPPINGS)
def test_a_servers_log_as_containers_keep_it(tmp_path, name, start):
    text = "".join(WRAPPINGS[name](line) + "\n" for line in SERVER_LINES[start:])
    (tmp_path / "0.log.gz").write_bytes(gzip.compress(text.encode()))
    trace = kvsim.load(tmp_path)
    assert (trace.input_tokens.tolist(), trace.span_seconds) == ([32, 48], 10)
    assert trace.lacks_output_lengths


@pytest.mark.parametrize(
    "names", [("0.log.2", "0.log.1", "0.log"), ("0.log.20260801-09", "0.log.20260802-08", "0.log")]
)
def test_a_request_may_span_two_files_of_a_rotated_log(tmp_path, names):
    for name, lines in zip(names, (SERVER_LINES[:3], SERVER_LINES[3:5], SERVER_LINES[5:]), strict=True):
        (tmp_path / name).write_text("".join(docker(line) + "\n" for line in lines))
    assert kvsim.load(tmp_path).input_tokens.tolist() == [32, 48]


@pytest.mark.parametrize(
    "date",
    [
        "Mar 14, 2026 @ 09:00:00.000",
        "March 14th 2026, 09:00:00.000",
        "Mar 14, 2026 at 9:00:00\u202fAM",
        "14 Mar 2026 - 09:00:00",
        "14.03.2026 @ 09:00",
        "[14/Mar/2026:10:00:00 +0100]",
        "Sat Mar 14 2026 10:00:00 GMT+0100 (Central European Standard Time)",
        "March 14, 2026, 10:00:00 (UTC+01:00)",
        "2026-03-14 09:00:00 (UTC)",
        "2026-03-14T10:00:00+01:00[Europe/Paris]",
    ],
)
def test_dates_as_log_viewers_spell_them(tmp_path, date):
    text = f'@timestamp,session,prompt_tokens\n"{date}",a,100\n2026-03-14T09:01:00Z,a,200\n'
    (tmp_path / "t.csv").write_text(text)
    assert kvsim.load(tmp_path / "t.csv").span_seconds == 60


def test_a_token_id_that_was_broken_in_two_is_refused(tmp_path):
    (tmp_path / "vllm.log").write_text("\n".join(SERVER_LINES).replace("1038", "10 38"))
    with pytest.raises(TraceError, match="line 5: prompt_token_ids"):
        kvsim.load(tmp_path / "vllm.log")


def fresh_rows(tmp_path, lengths):
    rows = [
        {"timestamp": 9000 * at, "session_id": "a", "input_length": 512 * blocks, "output_length": 0}
        | {"hash_ids": [100 * at + each for each in range(blocks)]}
        for at, blocks in enumerate(lengths)
    ]
    return write_lines(tmp_path / "t.jsonl", rows)


@pytest.mark.parametrize(
    ("lengths", "prompts"),
    [
        ([8, 1, 2, 1], [8, 9, 11, 12]),
        ([8, 1, 2, 3], [8, 9, 11, 14]),
        ([16, 18, 20, 4, 5, 6, 7], [16, 18, 20, 4, 5, 6, 7]),
    ],
    ids=["turns", "growing turns", "rewritten and compacted"],
)
def test_lengths_tell_turns_from_rewritten_prompts(tmp_path, lengths, prompts):
    assert (kvsim.load(fresh_rows(tmp_path, lengths)).input_tokens // 512).tolist() == prompts


@pytest.mark.parametrize("lengths", [[4, 4, 4], [4, 5, 3, 6, 4], [40, 2, 3, 4, 5, 6, 7]])
def test_where_lengths_do_not_tell_a_flag_is_asked_for(tmp_path, lengths):
    with pytest.raises(TraceError, match=r"--format aiperf.*--column session=session_id"):
        kvsim.load(fresh_rows(tmp_path, lengths))


@pytest.mark.parametrize(("times", "is_advised"), [("x,1", True), ("1,x", True), ("x,y", False)])
def test_skipping_is_advised_only_where_a_line_is_good(cli, tmp_path, times, is_advised):
    rows = "".join(f"{time},a,100\n" for time in times.split(","))
    (path := tmp_path / "t.csv").write_text("time,session,prompt_tokens\n" + rows)
    assert ("--skip-bad-lines" in cli.error("inspect", path)) == is_advised
    assert is_advised or "line 2" in cli.error("inspect", path, "--skip-bad-lines")


@pytest.mark.parametrize(
    ("text", "flag", "value"),
    [
        ("time,session,prompt_tokens,latency\n0,a,100,2500\n9,a,200,1800\n", "--duration-unit", "ms"),
        ("time,session,who,prompt_tokens\n0,,a,100\n9,,a,200\n", "--column", "session=who"),
        ("time,input_ids,prompt_tokens\n0,1 2 3,900\n", "--column", "token_ids=input_ids"),
        ("date,at,session,prompt_tokens\n2026-03-14,09:00,a,100\n", "--column", "time=at"),
    ],
)
def test_a_likely_misreading_is_refused_with_the_flag_that_settles_it(cli, tmp_path, text, flag, value):
    (path := tmp_path / "t.csv").write_text(text)
    assert flag in cli.error("inspect", path)
    assert cli.json("inspect", path, flag, value)["requests"] == text.count("\n") - 1


def test_fractional_times_that_overlap_as_ms_need_their_unit(tmp_path):
    row = {"input_length": 1024, "output_length": 100, "hash_ids": [1, 2], "session_id": "a"}
    path = write_lines(tmp_path / "t.jsonl", [row | {"timestamp": 10 * at + 0.5} for at in range(30)])
    with pytest.raises(TraceError, match="--time-unit s"):
        kvsim.load(path)
    assert kvsim.load(path, time_unit="s").span_seconds == 290


def test_a_side_question_under_its_parents_request_ids_takes_no_call_from_it(tmp_path):
    side = rows_of("claude-side-question/p/s1/subagents/agent-aside_question-1a.jsonl")
    write_lines(tmp_path / "s1.jsonl", rows_of("claude-side-question/p/s1.jsonl"))
    for row in side:
        row["requestId"] = row.get("requestId", "").replace("q", "r")
    write_lines(tmp_path / "s1" / "subagents" / "agent-a.jsonl", side)
    assert kvsim.load(tmp_path).agent.tolist() == [0, 0, 0, 1]


def test_stub_outputs_show_in_the_trace_also_once_converted(cli, tmp_path):
    cli.output("convert", CASES / "claude-stub-output", "-o", tmp_path / "t.parquet")
    assert kvsim.load(CASES / "claude-stub-output").lacks_output_lengths
    assert kvsim.load(tmp_path / "t.parquet").lacks_output_lengths
    assert not kvsim.load(CASES / "claude-late-output").lacks_output_lengths


def test_a_streams_subagent_has_its_own_chain_and_its_final_count(tmp_path):
    rows = rows_of("claude-stream-json/out.jsonl")
    usage = {"input_tokens": 1600, "output_tokens": 1}
    rows[3]["tool_use_result"] = {"usage": usage | {"output_tokens": 70}}
    rows.insert(3, rows[1] | {"parent_tool_use_id": "t0", "message": {"id": "m9", "usage": usage}})
    trace = kvsim.load(write_lines(tmp_path / "out.jsonl", rows))
    main = trace.agent == trace.agent[-1]
    assert (trace.input_tokens[main].tolist(), trace.output_tokens[main].sum()) == ([3200, 4000, 4800], 450)
    assert (trace.output_tokens[~main].tolist(), trace.lacks_output_lengths) == ([70], False)
    assert trace.arrival[-1] - trace.arrival[-2] == 5_000_000


def test_a_stream_with_no_time_is_refused(tmp_path):
    rows = [row | {"timestamp": None} for row in rows_of("claude-stream-json/out.jsonl")]
    with pytest.raises(TraceError, match="no line has a time"):
        kvsim.load(write_lines(tmp_path / "out.jsonl", rows))


@pytest.mark.parametrize("form", ["csv", "api", "traces apart"])
def test_langfuses_other_exports(tmp_path, form):
    rows = rows_of("langfuse-spans/observations.jsonl")
    rows[3]["trace_id"] = "t2"
    if form == "csv":
        with (tmp_path / "o.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(row | {"usage_details": json.dumps(row["usage_details"])} for row in rows)
    elif form == "api":
        write_lines(tmp_path / "o.json", [{"data": rows, "meta": {}}])
    else:
        write_lines(tmp_path / "observations" / "1.jsonl", [row | {"session_id": None} for row in rows])
        fields = {"project_id": "p", "timestamp": TIME, "tags": [], "session_id": "s1", "input": "x", "output": "y"}
        write_lines(tmp_path / "traces" / "1.jsonl", [fields | {"id": name} for name in ("t1", "t2")])
    trace = kvsim.load(tmp_path)
    assert (trace.input_tokens.tolist(), trace.whole_chains.reuse.seen_blocks.tolist()) == ([2048, 2560], [0, 128])


def test_calls_that_nothing_ties_together_are_refused(tmp_path):
    fields = {"input": None, "session_id": None, "usage_details": {"input": 2048}}
    rows = [row | fields | {"trace_id": row["id"]} for row in rows_of("langfuse-spans/observations.jsonl")]
    with pytest.raises(TraceError, match="no prefix information"):
        kvsim.load(write_lines(tmp_path / "o.jsonl", rows))


def test_names_and_prompts_in_windows_1252_stay_apart(cli, tmp_path):
    names = ["Müller", "Möller", "MÃ¼ller", r"M\xfcller", "M\u20acller", "M?ller"]
    rows = [f"{at};{name};{name * 40};{name};1\u00a0500" for at, name in enumerate(names)]
    text = "\n".join(["time;Gespräch;prompt;tool;latency (µs)", *rows])
    (path := tmp_path / "t.csv").write_bytes(text.encode("cp1252"))
    trace = kvsim.load(path, columns={"session": "Gespräch"})
    assert (trace.session_names[:2], trace.sessions, len(set(trace.tool))) == (names[:2], 6, 6)
    assert (trace.whole_chains.reuse.seen_blocks.sum(), set(trace.duration)) == (0, {1500})
    assert cli.json("inspect", path, "--column", "session=Gespräch")["sessions"] == 6
