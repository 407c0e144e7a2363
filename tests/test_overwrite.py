"""No output replaces a file that was read."""

import json
import os
import subprocess
import sys

import pytest
from helpers import mooncake_rows, write_lines

import kvsim
from kvsim.files import write_text
from kvsim.overwrite import inputs_protected, will_read

WRITERS = [("run", "--per-request"), ("diagnose", "--html"), ("convert", "--out"), ("curve", "--plot")]


@pytest.fixture
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_lines(tmp_path / "logs" / "t.jsonl", mooncake_rows([[1, 2], [1, 2, 3]]))
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before


@pytest.mark.parametrize(("command", "flag"), [*WRITERS, ("evaluate lru", "--plot"), ("plan", "--html")])
@pytest.mark.parametrize(
    ("read", "written"),
    [
        ("logs/t.jsonl", "logs/t.jsonl"),
        ("logs/t.jsonl", "./missing/../logs/t.jsonl"),
        ("logs/t.jsonl", "soft.jsonl"),
        ("soft.jsonl", "logs/t.jsonl"),
        ("logs/t.jsonl", "hard.jsonl"),
        ("logs", "logs/t.jsonl"),
        ("links", "logs/t.jsonl"),
    ],
)
def test_a_trace_is_never_replaced(cli, log, command, flag, read, written):
    os.symlink(log, "soft.jsonl")
    os.link(log, "hard.jsonl")
    os.mkdir("links")
    os.symlink(log.parent, "links/elsewhere")
    result = cli(*command.split(), read, flag, written)
    assert result.exit_code and "would be lost" in result.stderr and not result.stdout


def test_a_policy_a_model_or_a_price_list_is_never_replaced(cli, log, tmp_path):
    shape = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 2}
    files = {"mine.py": "def priority(leaf):\n    return 0\n", "config.json": json.dumps(shape), "prices.toml": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert "would be lost" in cli.error("run", log, "--policy", "mine.py", "--per-request", "mine.py")
    assert "would be lost" in cli.error("run", log, "--model", ".", "--per-request", "config.json")
    assert "would be lost" in cli.error("diagnose", log, "--prices", "prices.toml", "--html", "prices.toml")
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_a_file_read_as_standard_input_is_never_replaced(log):
    with log.open() as stream:
        command = [sys.executable, "-m", "kvsim", "run", "-", "--per-request", log]
        done = subprocess.run(command, stdin=stream, capture_output=True, text=True)
    assert done.returncode and "as standard input" in done.stderr


def test_an_input_is_never_replaced_from_python(log, tmp_path):
    with pytest.raises(kvsim.KvsimError, match="would be lost"), pytest.warns(UserWarning):
        kvsim.diagnose(log).to_html(log)
    os.symlink(log, "out.cells.jsonl")
    with pytest.raises(kvsim.KvsimError, match="would be lost"):
        kvsim.sweep({"traces": str(log), "policies": "lru", "capacities": 5}, "out.parquet")


def test_a_new_file_in_the_folder_and_an_earlier_output_may_be_written(cli, log, tmp_path):
    cli.output("run", "logs", "--per-request", "logs/hits.csv")
    cli.output("run", log, "--per-request", "logs/hits.csv")
    assert (tmp_path / "logs" / "hits.csv").read_text().startswith("policy,")


def test_an_inode_that_an_output_has_left_may_be_read(tmp_path):
    (tmp_path / "out").write_text("old")
    os.link(tmp_path / "out", tmp_path / "heir")
    with inputs_protected():
        write_text(tmp_path / "out", "new")
        will_read(tmp_path / "heir")
        with pytest.raises(kvsim.KvsimError, match="would be lost"):
            write_text(tmp_path / "heir", "new")
