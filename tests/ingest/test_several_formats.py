"""Logs of several formats are read as one trace, with figures for each source."""

import fixtures
import numpy as np
import pandas as pd
import pytest
from fixtures import CALLS, EPOCH, FIXTURES, REUSED_BLOCKS, claude_lines
from helpers import TIMING, mooncake_rows, write_lines

import kvsim
from kvsim.errors import TraceError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def logs(tmp_path):
    """A folder of Claude Code's logs and one of Codex's. Both have a session "a", and Claude's starts 7 s later."""
    lines = [*claude_lines("a", 7, 1600, 0), *claude_lines("a", 27, 3200, 1600)]
    write_lines(tmp_path / "team" / "claude" / "log.jsonl", lines)
    write_lines(tmp_path / "team" / "codex" / "log.jsonl", fixtures.codex())
    return tmp_path / "team" / "claude", tmp_path / "team" / "codex"


def write_table(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"when,timestamp,session,prompt_tokens\n{EPOCH + 2},{EPOCH + 1},{path.stem},64\n")
    return path


def test_dated_logs_are_lined_up_by_the_clock(logs):
    for trace in (kvsim.load(*logs), kvsim.load(*logs[::-1]), kvsim.load(logs[0].parent), kvsim.load(*logs)):
        frame = trace.to_frame()
        assert frame.arrival_seconds.tolist() == [0, 5, 7, 20, 27, 31, 400]
        assert frame.source.tolist() == ["codex", "codex", "claude-code", "codex", "claude-code", "codex", "codex"]
        assert trace.session.tolist() == [0, 1, 2, 0, 2, 1, 0]
        assert trace.whole_chains.reuse.seen_blocks.tolist() == [0, 2, 0, 4, 100, 3, 7]
        assert [trace.model_names[model] for model in trace.model[1:3]] == ["gpt-5", "claude-x"]
        assert set(frame.tool) == {fixtures.TOOL}
    assert len(kvsim.load(*logs, since=fixtures.date(7), until=fixtures.date(30))) == 3


def test_every_format_at_once_keeps_sessions_and_blocks_apart(tmp_path):
    rows_by_format = dict(FIXTURES.values())
    trace = kvsim.load(*(write_lines(tmp_path / f"{name}.jsonl", rows) for name, rows in rows_by_format.items()))
    assert trace.source_names == sorted(rows_by_format)
    assert trace.sessions == 2 * len(rows_by_format)
    for source in range(len(rows_by_format)):
        assert trace.whole_chains.reuse.seen_blocks[trace.source == source].sum() == sum(REUSED_BLOCKS)
    assert any("logged the same calls" in warning for warning in trace.origin.warnings)


def test_inspect_gives_each_source_what_it_has_alone(cli, logs):
    mixed = cli.json("inspect", *logs)
    assert not any("same calls" in warning for warning in mixed["warnings"])
    for source, folder in zip(mixed["by_source"], logs, strict=True):
        alone = cli.json("inspect", folder)
        assert (source["source"], "by_source" in alone) == (alone["format"], False)
        for name in ("sessions", "requests", "input_tokens", "output_tokens", "reusable_tokens", "reported_hit_tokens"):
            assert source[name] == alone[name]


def test_simulate_gives_each_source_its_own_latency(cli, logs):
    table = kvsim.simulate(logs, timing=TIMING, capacity=1000)
    requests = table.per_request()
    ttft = ((requests.first_token_us - requests.arrival_us) / 1e6).groupby(requests.source).mean()
    assert table.by_source().mean_ttft_seconds.to_dict() == pytest.approx(ttft.to_dict())
    assert ttft["claude-code"] > ttft["codex"]
    assert table.by_source().hit_tokens.sum() == table.hit_tokens[0]
    options = "--timing", TIMING, "--capacity", 1000, "--agents", "2,3", "--seeds", 2, "--jobs", 1, "--duration", 600
    for row in cli.json("simulate", *logs, *options)["results"]:
        assert sum(source["requests"] for source in row["by_source"]) == row["requests"]
    assert cli.output("simulate", *logs, *options).count("claude-code") == 2


def test_a_converted_mix_keeps_its_sources(cli, logs, tmp_path):
    cli.output("convert", *logs, "--out", tmp_path / "both.parquet")
    assert cli.json("inspect", tmp_path / "both.parquet")["by_source"] == cli.json("inspect", *logs)["by_source"]


def test_converted_traces_start_together_and_their_names_are_not_stored(cli, logs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    other = write_lines(tmp_path / "other.jsonl", claude_lines("z", 900, 800, 0))
    files = ["private-0.parquet", "private-1.parquet", "private-2.parquet"]
    for log, file in zip([*logs, other], files, strict=True):
        cli.output("convert", log, "--out", file)
    trace = kvsim.load(*files)
    assert trace.source_names == [f"claude-code in {files[2]}", f"claude-code in {files[0]}", "codex"]
    assert (len(trace), trace.arrival[:3].tolist()) == (8, [0, 0, 0])
    assert any("keeps no date" in warning for warning in trace.origin.warnings)
    cli.output("convert", *files, "--out", "all.parquet")
    assert b"private" not in (tmp_path / "all.parquet").read_bytes()
    assert kvsim.load("all.parquet").source_names == ["claude-code 1", "claude-code 2", "codex"]


def test_a_log_beside_its_converted_form_is_refused(cli, logs, tmp_path):
    cli.output("convert", *logs, "--out", tmp_path / "both.parquet")
    assert "would count twice" in cli.error("inspect", logs[0], tmp_path / "both.parquet")


@pytest.mark.parametrize("block_size", [512, 100, 12])
def test_a_log_without_ids_takes_the_block_size_of_one_with_them(logs, tmp_path, block_size):
    rows = [row | {"block_size": block_size} for row in mooncake_rows([[1, 2], [1, 2, 3]], block_size)]
    trace = kvsim.load(logs[0], write_lines(tmp_path / "ids.jsonl", rows))
    assert trace.block_size == block_size
    assert trace.whole_chains.reuse.seen_blocks.sum() == 2 + 1600 // block_size


def test_only_block_sizes_that_do_not_divide_are_refused(tmp_path):
    def log(size):
        rows = [row | {"block_size": size} for row in mooncake_rows([[1, 2, 3, 4], [1, 2, 3, 4, 5]], size)]
        return write_lines(tmp_path / f"{size}.jsonl", rows)

    trace = kvsim.load(log(16), log(64))
    assert (trace.block_size, trace.whole_chains.reuse.seen_blocks.sum()) == (64, 1 + 4)
    with pytest.raises(TraceError, match=r"cannot be reconciled.*--block-size 192"):
        kvsim.load(log(48), log(64))
    assert kvsim.load(log(48), log(64), block_size=192).whole_chains.reuse.seen_blocks.sum() == 1 + 1


@pytest.mark.parametrize("stray", ["a.csv", "z.csv", "work/a.csv"])
def test_only_a_table_among_an_agent_s_logs_is_left_out(logs, stray):
    write_table(logs[0] / stray)
    assert kvsim.load(logs[0].parent).source_names == ["claude-code", "codex"]
    write_table(logs[0].parent / "chat" / "chat.csv")
    trace = kvsim.load(logs[0].parent)
    assert np.bincount(trace.source).tolist() == [2, len(CALLS), 1]
    assert stray in trace.origin.skips[0]


def test_columns_are_for_the_table_in_a_mix(logs, tmp_path):
    trace = kvsim.load(logs[1], write_table(tmp_path / "t.csv"), columns={"time": "when"})
    assert trace.arrival[trace.source == 1].tolist() == [2_000_000]


def test_traces_frames_and_generated_workloads_mix_too(logs):
    frame = pd.DataFrame({"time_s": [0, 9], "session": "s", "prompt_tokens": [640, 700], "tenant": 3})
    trace = kvsim.load(kvsim.load(*logs), frame, "synthetic:sessions=2,requests=3")
    assert (trace.source_names, trace.origin.synthetic) == (["claude-code", "codex", "synthetic", "table"], True)
    assert trace.origin.caveats[0].startswith("claude-code, codex: Chains are")
    assert (np.isnan(trace.extra_columns["tenant"]) == (trace.source != 3)).all()
    # The table is a small part of the whole, and its own latency would still be wrong.
    assert trace.lacks_output_lengths
