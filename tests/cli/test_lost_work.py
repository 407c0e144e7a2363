"""A file that cannot be written is refused before the work, and a write that fails later loses no answer."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

import kvsim

LOG = "synthetic:sessions=30,requests=6,first_prompt=2000,output=20"
ENGINE = {"model": "llama-3.1-8b", "gpu": "h100", "agents": 2, "duration": 300, "jobs": 1}
PINNED = {"tensor_parallel_size": 1, "host_memory": 0, "shared_pool": 0, "prefill_replicas": 0, "kv_dtype": "bf16"}
WRITERS = [
    ("run", "per_request", "out.csv", {"policy": "lru", "capacity": 500, "jobs": 1}),
    ("curve", "plot", "out.svg", {}),
    ("diagnose", "html", "out.html", {"capacity": 500, "jobs": 1}),
    ("simulate", "per_request", "out.csv", ENGINE),
    ("simulate", "plot", "out.svg", ENGINE),
    ("plan", "html", "out.html", ENGINE | PINNED),
]
OUTPUTS = [
    *((command, f"--{option.replace('_', '-')}", name) for command, option, name, _ in WRITERS),
    ("evaluate lru", "--plot", "out.png"),
    ("calibrate", "--out", "out.toml"),
    ("convert", "--out", "out.parquet"),
    ("sweep", "--out", "out.parquet"),
]


def words(options):
    return [word for name, value in options.items() for word in (f"--{name.replace('_', '-')}", value)]


def fail_with(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize(("command", "flag", "name"), OUTPUTS)
@pytest.mark.parametrize("obstacle", ["folder", "file", "long name", errno.EACCES, errno.EROFS])
def test_an_unwritable_output_is_refused_before_the_input_is_read(
    cli, tmp_path, monkeypatch, command, flag, name, obstacle
):
    target = tmp_path / "results" / name
    if obstacle == "folder":
        target.mkdir(parents=True)
    elif obstacle == "file":
        target.parent.touch()
    elif obstacle == "long name":
        target = tmp_path / ("x" * 245 + name)
    else:
        # Tests may run as root, whom permissions do not stop.
        monkeypatch.setattr(Path, "touch", fail_with(obstacle))
    message = cli.error(*command.split(), tmp_path / "absent", flag, target)
    assert str(target) in message and "absent" not in message


def test_the_study_checks_its_folder_first(cli, tmp_path):
    (tmp_path / "taken").touch()
    result = cli("repro", "--data", "synthetic", "--out", tmp_path / "taken")
    assert "cannot write" in result.stderr and not result.stdout


def test_the_check_leaves_nothing_behind_and_a_missing_folder_is_made(cli, tmp_path):
    target = tmp_path / "new" / "out.csv"
    cli.error("run", tmp_path / "absent", "--per-request", target)
    assert list(tmp_path.iterdir()) == []
    cli.output("run", LOG, "--policy", "lru", "-j", 1, "--per-request", target)
    assert target.exists()


@pytest.mark.parametrize(("command", "option", "name", "options"), WRITERS)
def test_a_write_that_fails_late_keeps_the_answer(cli, tmp_path, monkeypatch, command, option, name, options):
    options = options | {option: tmp_path / name}
    replace = Path.replace
    no_space = fail_with(errno.ENOSPC)
    monkeypatch.setattr(Path, "replace", lambda old, new: no_space() if new.name == name else replace(old, new))
    result = cli(command, LOG, *words(options), "--json")
    assert result.exit_code == 1 and '"meta"' in result.stdout and "No space" in result.stderr
    with pytest.warns(UserWarning) as caught:
        assert getattr(kvsim, command)(LOG, **options) is not None
    assert [warning.filename for warning in caught if "No space" in str(warning.message)] == [__file__]


def test_a_closed_pipe_does_not_lose_the_file(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "kvsim", "run", LOG, "--policy=lru", "-j1", "--per-request", tmp_path / "out.csv"]
    with os.fdopen(writer) as closed:
        subprocess.run(command, stdout=closed)
    assert (tmp_path / "out.csv").exists()
