"""How fast each format is read, beside what Python's own parser takes for the same file. All the logs are synthetic."""

import csv
import json
import sys
from functools import partial
from timeit import timeit

import fixtures
import numpy as np
import pytest
from processes import BIN, taking_turns

import kvsim
from kvsim.ingest.formats import FORMATS

REQUESTS = 4000
TURNS = 40
TABLE_ROWS = 1_000_000
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("one_core")]


def use_longer_workload(monkeypatch):
    """Make the tests' fixtures write two agents whose prompts grow to 4,000 tokens, and are then compacted."""
    turns = [number // 2 % TURNS for number in range(REQUESTS)]
    calls = [("ab"[number % 2], 5 * number, 165 + 96 * turn) for number, turn in enumerate(turns)]
    monkeypatch.setattr(fixtures, "CALLS", calls)
    monkeypatch.setattr(fixtures, "REUSED_BLOCKS", [4 + 6 * turn if turn else 2 for turn in turns])


def aiperf_records():
    return [
        {
            "metadata": {"request_start_ns": (fixtures.EPOCH + time) * 10**9, "conversation_id": session},
            "metrics": {"input_sequence_length": {"value": count}, "output_sequence_length": {"value": 40}},
        }
        for session, time, count in fixtures.CALLS
    ]


def claude_stream():
    return [
        line | {"session_id": line.pop("sessionId"), "parent_tool_use_id": None}
        for line in fixtures.claude_code()
        if line["type"] != "progress"
    ]


def langfuse():
    return [
        {
            **{"id": time, "trace_id": time, "session_id": session, "type": "GENERATION", "model": "m"},
            **{"start_time": fixtures.date(time), "input": fixtures.text(session, count)},
            "usage_details": {"input": count, "output": 40},
        }
        for session, time, count in fixtures.CALLS
    ]


def sglang():
    """Return the fixture's lines with as many further fields as SGLang logs for a request."""
    settings = {f"setting_{number}": None for number in range(50)}
    return [row | {"obj": row["obj"] | settings} for row in fixtures.sglang()]


WRITERS = {
    "weka": fixtures.weka,
    "bailian": fixtures.bailian,
    "mooncake": fixtures.mooncake,
    "aiperf": fixtures.aiperf,
    "aiperf-records": aiperf_records,
    "dynamo": fixtures.dynamo,
    "tracelab": fixtures.tracelab,
    "codex": fixtures.codex,
    "opencode": fixtures.opencode_run,
    "qwen-code": fixtures.qwen_code,
    "cline": fixtures.cline,
    "claude-stream": claude_stream,
    "claude-code": fixtures.claude_code,
    "gemini-cli": fixtures.gemini_cli,
    "pi": fixtures.pi,
    "opentelemetry": lambda: fixtures.otlp(fixtures.spans()),
    "langfuse": langfuse,
    "sglang": sglang,
    "vllm": fixtures.vllm,
    "recording": fixtures.recording,
    "request-log": fixtures.litellm,
    "lmcache": fixtures.lmcache,
    "table": partial(fixtures.table, "counts"),
}


@pytest.fixture
def log_in(monkeypatch, tmp_path):
    """Return a function that writes the workload in a format, and returns the file."""
    use_longer_workload(monkeypatch)

    def write(format):
        path = tmp_path / f"{format}.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in WRITERS[format]()))
        assert len(read(path)) == REQUESTS
        return path

    return write


def read(path):
    return kvsim.load(path, format=path.stem, cache=False)


def parse_lines(path):
    with path.open("rb") as file:
        for line in file:
            json.loads(line)


@pytest.mark.parametrize("format", FORMATS)
def test_each_reader(log_in, in_turns, report, format):
    path = log_in(format)
    parser = {"json": partial(timeit, partial(parse_lines, path), number=1)}
    ours, parsing, _ = in_turns(partial(read, path), parser, turns=5, rounds_a_turn=1)
    report(f"reading {REQUESTS:,} requests of {format}, beside json.loads on each line", ours, parsing)


def test_sglang_beside_vllm(log_in, in_turns, report):
    vllm = {"vllm": partial(timeit, partial(read, log_in("vllm")), number=1)}
    ours, other, _ = in_turns(partial(read, log_in("sglang")), vllm, turns=5, rounds_a_turn=1)
    report("reading SGLang's log, which has each prompt twice, beside vLLM's", ours, other, at_most=1)


def write_table_of_counts(path, num_rows):
    """Write a CSV file in which a thousand sessions are live at once, and each has about twenty turns."""
    random = np.random.default_rng(0)
    times = np.cumsum(random.exponential(0.05, num_rows)).round(3)
    sessions = np.arange(num_rows) // 20_000 * 1000 + random.integers(1000, size=num_rows)
    new_tokens = random.integers(50, 3000, num_rows)
    prompt_tokens = dict.fromkeys(sessions.tolist(), 0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["timestamp", "session_id", "prompt_tokens", "completion_tokens"])
        for time, session, tokens in zip(times.tolist(), sessions.tolist(), new_tokens.tolist(), strict=True):
            prompt_tokens[session] += tokens
            writer.writerow([time, f"s{session}", prompt_tokens[session], tokens // 4])


def test_a_million_rows_of_counts(report, tmp_path):
    write_table_of_counts(path := tmp_path / "counts.csv", TABLE_ROWS)
    as_dicts = sys.executable, "-c", "import csv, sys; list(csv.DictReader(open(sys.argv[1])))", path
    ours, other = taking_turns((BIN / "kvsim", "inspect", path, "--no-cache"), as_dicts, turns=3)
    report("inspecting a million rows of counts, beside csv.DictReader", ours.seconds, other.seconds, at_most=3)
    report("its peak memory", ours.megabytes, other.megabytes, at_most=1, unit="MB")
