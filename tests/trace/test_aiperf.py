"""`kvsim convert --aiperf`. tests/vllm/test_measured_loop.py gives such a file to the real AIPerf."""

import json

import pandas as pd
import pytest

import kvsim

pytestmark = pytest.mark.filterwarnings("ignore")


def converted(cli, tmp_path, source):
    cli.output("convert", source, "--aiperf", "--out", tmp_path / "replay.jsonl")
    return [json.loads(line) for line in (tmp_path / "replay.jsonl").read_text().splitlines()]


def test_a_later_turn_has_its_pause_and_only_its_new_tokens(cli, tmp_path):
    rows = [(0, "secret", 1000, 50, 2), (1, "other", 5, 0, 1), (5, "secret", 1300, 20, 1), (9, "secret", 400, 20, 1)]
    columns = ["time_s", "session_id", "prompt_tokens", "completion_tokens", "latency_s"]
    pd.DataFrame(rows, columns=columns).to_csv(tmp_path / "log.csv", index=False)
    first, tiny, second, rewritten = converted(cli, tmp_path, tmp_path / "log.csv")

    assert (first["timestamp"], first["input_length"], len(first["hash_ids"])) == (0, 1000, 1000 // 16)
    assert second == {"session_id": first["session_id"], "input_length": 250, "output_length": 20, "delay": 3000}
    assert (tiny["hash_ids"], tiny["output_length"]) == ([], 1)
    # AIPerf cannot shorten a history.
    assert (rewritten["timestamp"], rewritten["input_length"]) == (9000, 400)
    assert len({line["session_id"] for line in (first, tiny, rewritten)}) == 3
    assert "secret" not in (tmp_path / "replay.jsonl").read_text()
    assert kvsim.load(tmp_path / "replay.jsonl").input_tokens.tolist() == [1000, 5, 1300, 400]


def test_the_file_reads_back_with_the_same_prompts_and_reuse(cli, tmp_path):
    source = "synthetic:sessions=6,requests=8,rewrite=0,subagent=0"
    converted(cli, tmp_path, source)
    original = kvsim.load(source)
    read_back = kvsim.load(tmp_path / "replay.jsonl")
    assert (read_back.sessions, read_back.origin.synthetic) == (original.sessions, True)
    assert sorted(read_back.input_tokens) == sorted(original.input_tokens)
    assert read_back.whole_chains.reuse.seen_blocks.sum() == original.whole_chains.reuse.seen_blocks.sum()


def test_aiperf_reads_only_json_lines(cli, tmp_path):
    assert "must end in .jsonl" in cli.error(
        "convert", "synthetic:sessions=2", "--aiperf", "-o", tmp_path / "a.parquet"
    )
