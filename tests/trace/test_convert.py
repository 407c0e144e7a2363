"""`kvsim convert`, and the promise that what a release stored stays readable."""

import json

import fixtures
import pandas as pd
import pyarrow.parquet as pq
import pytest
from fixtures import FIXTURES
from helpers import ROOT, assert_is_the_workload, mirrored, write_lines

import kvsim
from kvsim.errors import TraceError
from kvsim.trace import store
from kvsim.trace.export import write_trace


def results(trace, **options):
    table = kvsim.run(trace, "lru,ttl,session,belady", [12, 6000], compile=False, **options)
    return table.drop(columns=["replay_seconds", "prepare_seconds"])


@pytest.mark.parametrize("name", FIXTURES)
@pytest.mark.filterwarnings("ignore")
def test_parquet_gives_the_same_results_and_holds_no_text(cli, tmp_path, name):
    rows = json.loads(json.dumps(FIXTURES[name][1]).replace('"a"', '"private-session"'))
    source = write_lines(tmp_path / "private-folder" / "private-file.jsonl", rows)
    source.write_text(source.read_text() + "broken\n")
    cli.output("convert", source, "--skip-bad-lines", "--out", tmp_path / "out.parquet")
    original, stored = kvsim.load(source, skip_bad_lines=True), kvsim.load(tmp_path / "out.parquet")
    for rule in ("drop", "keep"):
        pd.testing.assert_frame_equal(results(original, partial_block=rule), results(stored, partial_block=rule))
    table = pq.read_table(tmp_path / "out.parquet")
    assert all(str(kind).startswith(("int", "bool", "double")) for kind in table.schema.types)
    assert not any(word in str(table.schema.metadata) for word in ("private", fixtures.SECRET, str(tmp_path)))


def test_a_converted_trace_can_be_given_other_start_times(agents, tmp_path):
    write_trace(agents, tmp_path / "out.parquet")
    for options in ({}, {"sessions": 9, "stagger": 1}, {"window": 99, "seed": 2}):
        stored = kvsim.load(tmp_path / "out.parquet", **options)
        pd.testing.assert_frame_equal(results(kvsim.load(agents, **options)), results(stored))
    assert "synthetic" in stored.label


def test_claude_code_takes_under_five_megabytes(tmp_path):
    trace = kvsim.load(mirrored("claude-code.tar.xz"))
    write_trace(trace, tmp_path / "out.parquet")
    assert (tmp_path / "out.parquet").stat().st_size < 5e6
    assert kvsim.run(tmp_path / "out.parquet", "lru", 100_000)["hit_blocks"].item() == 70_876_021


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.gz"])
def test_mooncake_export(cli, agents, tmp_path, name):
    write_trace(agents, tmp_path / name)
    exported = kvsim.load(tmp_path / name)
    assert (exported.origin.format, exported.origin.synthetic) == ("mooncake", True)
    assert (exported.chains.length == -(-agents.input_tokens // 64)).all()
    hits = [kvsim.run(trace, "lru", 6000, hold="none")["hit_tokens"].item() for trace in (agents, exported)]
    assert hits[0] == hits[1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("version", [*(f"v{each}" for each in range(1, store.VERSION)), "0.1.0"])
def test_every_version_still_opens(version):
    trace = kvsim.load(ROOT / "tests" / "stored" / f"trace-{version}.parquet")
    assert_is_the_workload(trace)
    assert (trace.reported_hit_tokens.tolist(), trace.lifetime.tolist()) == ([0, 32, 64, 48, 112], [3600] * 5)
    assert kvsim.bill(trace, input_price=5)["spent_dollars"][0] > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shared_with": 3}, "row 1: shared_with"),
        ({"shared_blocks": 9}, "shared_blocks"),
        ({"session": -1}, "session"),
        ({"blocks": None}, "blocks"),
        ({"version": 99}, "update kvsim"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, change, message):
    table = pq.read_table(ROOT / "tests" / "stored" / "trace-v1.parquet")
    about = json.loads(table.schema.metadata[b"kvsim"]) | change
    changed = type(table).from_pydict(table.to_pydict() | {name: [value] * 5 for name, value in change.items()})
    pq.write_table(changed.replace_schema_metadata({"kvsim": json.dumps(about)}), tmp_path / "t.parquet")
    with pytest.raises(TraceError, match=message):
        kvsim.load(tmp_path / "t.parquet")


def test_convert_loses_nothing(cli, tmp_path):
    source = write_lines(tmp_path / "t.jsonl", fixtures.mooncake())
    assert "would be lost" in cli.error("convert", source, "--out", source)
    assert "must end in" in cli.error("convert", source, "--out", tmp_path / "t.xlsx")
    assert [file.name for file in tmp_path.iterdir()] == ["t.jsonl"]
