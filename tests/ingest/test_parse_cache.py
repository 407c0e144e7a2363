"""The parse cache must save a second reading, and must never return an out-of-date trace."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import fixtures
import pytest
from helpers import assert_is_the_workload, write_lines

import kvsim
from kvsim.ingest import parse_cache as cache


@pytest.fixture
def log(tmp_path, monkeypatch):
    """A folder of logs. `parses` below counts how often it is really read."""
    monkeypatch.setenv("KVSIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_TICK_NANOSECONDS", -1)
    return write_lines(tmp_path / "logs" / "log.jsonl", fixtures.claude_code()).parent


@pytest.fixture
def parses(monkeypatch):
    calls, read = [], cache.read_files
    monkeypatch.setattr(cache, "read_files", lambda *arguments: calls.append(1) or read(*arguments))
    return calls


def entries(log):
    return [file for file in (log.parent / "cache").rglob("*") if file.is_file()]


def test_a_second_run_skips_parsing_and_says_the_same(cli, log, parses):
    assert cli.json("inspect", log) == cli.json("inspect", log)
    assert_is_the_workload(kvsim.load(log, sessions=2))
    assert len(parses) == 1
    assert fixtures.SECRET.encode() not in entries(log)[0].read_bytes()


def test_it_notices_an_edit_that_keeps_size_and_date_a_new_file_and_an_option(log, parses):
    file, before = log / "log.jsonl", kvsim.load(log).output_tokens.sum()
    stat = file.stat()
    time.sleep(0.02)
    file.write_text(file.read_text().replace('"output_tokens": 40', '"output_tokens": 41'))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert kvsim.load(log).output_tokens.sum() == before + 5
    write_lines(log / "more.jsonl", fixtures.claude_lines("c", 500, 99, 0))
    assert len(kvsim.load(log)) == 6
    assert len(entries(log)) == 1
    assert kvsim.load(log, block_size=32).block_size == 32


def test_a_file_that_has_only_just_changed_is_not_trusted(log, monkeypatch):
    monkeypatch.setattr(cache, "_TICK_NANOSECONDS", 10**12)
    kvsim.load(log)
    assert entries(log) == []


def test_it_survives_corruption_anywhere(log, parses):
    kvsim.load(log)
    (entry,) = entries(log)
    good = entry.read_bytes()
    for damaged in [
        b"",
        good[:999],
        *(good[:at] + bytes([good[at] ^ 4]) + good[at + 1 :] for at in range(0, len(good), 37)),
    ]:
        entry.write_bytes(damaged)
        assert_is_the_workload(kvsim.load(log))
    assert len(parses) > 100


def test_many_writers_at_once(log):
    with ThreadPoolExecutor(8) as pool:
        for trace in pool.map(kvsim.load, [log] * 16):
            assert_is_the_workload(trace)
    assert len(entries(log)) == 1


def test_it_can_be_turned_off_cleared_and_unwritable(cli, log, monkeypatch):
    cli.output("inspect", log, "--no-cache")
    with monkeypatch.context() as patch:
        patch.setenv("KVSIM_NO_CACHE", "1")
        cli.output("inspect", log)
    assert entries(log) == []
    cli.output("inspect", log)
    assert "1 entries" in cli.output("cache", "--clear")
    assert entries(log) == []
    monkeypatch.setenv("KVSIM_CACHE", str(log / "log.jsonl"))
    assert_is_the_workload(kvsim.load(log))


def test_the_oldest_entries_make_room(log, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 1)
    for size in (16, 32, 64):
        kvsim.load(log, block_size=size)
    assert len(entries(log)) == 1
