"""`kvsim run`: its measures, its outputs and its messages."""

import csv
import json

import pandas as pd
import pytest
from helpers import mooncake_rows, one_by_one, trace_of, write_lines

import kvsim


@pytest.fixture
def small(tmp_path):
    rows = mooncake_rows([[1, 2], [3, 4], [5, 6], [1, 2, 7], [3, 4]])
    rows[3]["input_length"] = 1100
    return write_lines(tmp_path / "small.jsonl", rows)


def test_measures_worked_by_hand(cli, small):
    lru, belady = cli.json("run", small, "--policy", "lru,belady", "--capacity", 4)["results"]
    assert (lru["requests"], lru["blocks"], lru["input_tokens"]) == (5, 10, 5196)
    assert (lru["hit_blocks"], lru["computed_tokens"], lru["recomputed_tokens"]) == (0, 5196, 2048)
    assert lru["recompute_cost"] == pytest.approx(2 * sum(1 + p / 50_000 for p in range(1024)))
    assert (belady["hit_blocks"], belady["hit_tokens"], belady["gap_closed"]) == (2, 1024, 1)
    assert belady["recompute_cost_vs_lru"] == pytest.approx(0.5)
    assert lru["prefill_cost"] - belady["prefill_cost"] == pytest.approx(belady["recompute_cost"])


def test_a_kept_partial_block_hits_no_more_tokens_than_the_prompt_has(cli, tmp_path):
    rows = [{"timestamp": t, "input_length": 600, "output_length": 0, "hash_ids": [1, 2]} for t in (0, 1)]
    path = write_lines(tmp_path / "t.jsonl", rows)
    for rule, expected in (("keep", (4, 2, 600)), ("drop", (2, 1, 512))):
        row = cli.json("run", path, "--policy", "lru", "--capacity", "inf", "--partial-block", rule)["results"][0]
        assert (row["blocks"], row["hit_blocks"], row["hit_tokens"]) == expected


def test_unlimited_capacity_and_undefined_ratios_are_null(cli, small):
    document = cli.json("run", small, "--policy", "lru", "--capacity", "inf")
    row = document["results"][0]
    assert row["capacity_blocks"] is row["gap_closed"] is row["recompute_cost_vs_lru"] is None
    assert document["meta"]["sources"] == [str(small)]


@pytest.mark.parametrize("warmup", ["3", "60%", "0.6"])
def test_warmup_leaves_the_first_requests_out(cli, small, warmup):
    row = cli.json("run", small, "--policy", "lru", "--capacity", "inf", "--warmup", warmup)["results"][0]
    assert (row["requests"], row["blocks"], row["hit_blocks"]) == (2, 4, 4)


def test_per_request_file(cli, small, tmp_path):
    cli.output("run", small, "--policy", "lru,ttl:seconds=1", "--capacity", 6, "--per-request", tmp_path / "hits.csv")
    with (tmp_path / "hits.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert rows[3] == {
        "policy": "lru",
        "capacity_blocks": "6",
        "request": "3",
        "hit_blocks": "2",
        "output_reuse": "False",
    }
    assert [row["hit_blocks"] for row in rows[5:]] == ["0"] * 5


def test_per_request_parquet_holds_what_the_csv_does(cli, tmp_path):
    for name in ("hits.csv", "hits.Parquet"):
        cli.output("run", "--sessions", 2, "--capacity", "1234567,inf", "--per-request", tmp_path / name)
    table = pd.read_parquet(tmp_path / "hits.Parquet")
    pd.testing.assert_frame_equal(table, pd.read_csv(tmp_path / "hits.csv"), check_dtype=False)
    assert set(table["capacity_blocks"]) == {1234567, float("inf")}
    assert table["synthetic"].all()


def test_with_no_trace_it_is_labelled_synthetic(cli):
    assert cli.output("run", "--sessions", 5).startswith("synthetic: ")
    document = cli.json("run", "--sessions", 5)
    assert document["meta"]["synthetic"]
    assert document["meta"]["stagger"] == 60


def test_overflow_is_warned_of_on_standard_error(cli, small):
    result = cli("run", small, "--capacity", 1, "--json")
    assert json.loads(result.stdout)["results"][0]["overflow_blocks"] == 5
    assert "Overflow" in result.stderr


def test_python_gives_a_data_frame():
    table = kvsim.run(trace_of(one_by_one("ab cd ab")), ["lru", "belady"], [2, 4, float("inf")])
    assert table["hit_blocks"].tolist() == [0, 0, 2, 2, 2, 2]
    assert table["capacity_blocks"].tolist()[-1] == float("inf")
    assert table.attrs["hold"] == "trace"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--capacity", "0"], "above 0"),
        (["--capacity", "-5"], "above 0"),
        (["--capacity", "lots"], "'lots'"),
        (["--policy", "lur"], "Did you mean lru?"),
        (["--policy", "./absent.py"], "no such policy file"),
        (["--policy", "ttl:second=3"], "Did you mean seconds?"),
        (["--policy", "ttl:seconds=soon"], "must be a number"),
        (["--policy", "ttl:seconds=-1"], "cannot be negative"),
        (["--sessions", "0"], "--sessions must be from 1"),
        (["--stagger", "nan"], "--stagger must be from 0"),
        (["--stagger", "1", "--window", "9"], "choose one"),
        (["--warmup", "5"], "must leave some"),
        (["--per-request", "."], "it is a folder"),
    ],
)
def test_a_mistake_gets_a_message(cli, small, arguments, message):
    assert message in cli.error("run", small, *arguments)


GOOD = '{"timestamp": 0, "input_length": 1024, "output_length": 1, "hash_ids": [1, 2]}\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "bad.jsonl: no such file"),
        ("", "bad.jsonl: the file is empty"),
        ("\n\n", "bad.jsonl: the file is empty"),
        (GOOD + '{"timestamp": 1, "inp\n' + GOOD, "bad.jsonl, line 2: not valid JSON"),
        ('{"timestamp": 1, "inp\n' + GOOD, "bad.jsonl, line 1: not valid JSON"),
        (GOOD + "\n\n" + GOOD.replace("1024", "-1024"), "bad.jsonl, line 4: input_length is negative"),
        (GOOD + GOOD.replace('"output_length": 1', '"output_length": -1'), "line 2: output_length is negative"),
        (GOOD + GOOD.replace('"timestamp": 0, ', ""), "line 2: timestamp is missing"),
        (GOOD + GOOD.replace("[1, 2]", "[1, null]"), "line 2: hash_ids must hold integers"),
        (GOOD * 2 + GOOD.replace("1024", "9000"), "line 3: 2 ids do not fit 9,000 tokens"),
        (GOOD + "[1, 2]\n", "line 2: not a JSON object"),
    ],
)
def test_a_bad_file_is_named_with_its_line(cli, tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.jsonl").write_text(content)
    assert message in cli.error("run", tmp_path / "bad.jsonl")
