"""The plug-in's recording is read back whole, reveals no prompt, and stops quietly when the disk is full."""

import base64
import errno
import json
import os
import threading

import pytest
from toy_engine import BLOCK_SIZE, turns

import kvsim
from kvsim.vllm import recording
from kvsim.vllm._keyed_hash import keyed_ids
from kvsim.vllm.clients import Claims
from kvsim.vllm.counters import Counters, Metric
from kvsim.vllm.recording import KEY_VARIABLE, Recorder
from kvsim.vllm.tracked import TrackedRequest

START = 1_790_000_000
STORED = os.path.join(os.path.dirname(__file__), os.pardir, "stored", "recording-v1.jsonl")


def add_line(recorder, index, turn):
    tracked = TrackedRequest(
        index=index,
        arrival_us=0,
        input_tokens=turn.input_tokens,
        num_blocks=turn.num_prompt_blocks,
        claims=Claims.read(turn.session, None, {"kvsim_hint": index}),
        hit_tokens=0,
        first_token_us=20_000,
        end_us=50_000,
        output_tokens=(len(turn.hashes) - turn.num_prompt_blocks) * BLOCK_SIZE + 2,
    )
    recorder.record(tracked, turn.hashes, received_at=START + index, front_end_us=1000, aborted=False)


def record(path, all_turns):
    counters = Counters()
    recorder = Recorder(str(path), BLOCK_SIZE, counters)
    for index, turn in enumerate(all_turns):
        add_line(recorder, index, turn)
    recorder.close()
    return counters.totals


def test_the_keyed_hash_is_siphash():
    # The reference implementation's value for the key 00 to 0f, and the message 00 to 07.
    assert keyed_ids([bytes(range(32))], 1, bytes(range(16))) == bytes.fromhex("6224939a79f5f593")


def test_a_recording_is_read_back(tmp_path):
    sent = list(turns(200))
    counts = record(tmp_path / "trace.jsonl", sent)
    trace = kvsim.load(tmp_path / "trace.jsonl")
    assert counts[Metric.RECORDED_REQUESTS] == len(trace) == 200
    assert trace.origin.format == "recording"
    assert trace.input_tokens.tolist() == [turn.input_tokens for turn in sent]
    assert trace.sessions == len({turn.session for turn in sent})
    assert trace.hint.tolist() == list(range(200))
    assert (set(trace.ttft), set(trace.duration)) == ({21_000}, {51_000})
    assert not trace.extra_columns

    seen = set()
    previous_of = {}
    for request, turn in enumerate(sent):
        prompt = set(turn.hashes[: turn.num_prompt_blocks])
        assert trace.whole_chains.reuse.seen_blocks[request] == len(prompt & seen)
        seen |= prompt
        if previous := previous_of.get(turn.session):
            num_repeated = len(prompt & set(previous.hashes[previous.num_prompt_blocks :]))
            # The first token of the answer's first block is the prompt's last.
            assert trace.repeated_output_tokens[request] == max(num_repeated * BLOCK_SIZE - 1, 0)
        previous_of[turn.session] = turn
    assert trace.repeated_output_tokens.any()


def test_the_first_version_still_opens():
    trace = kvsim.load(STORED)
    assert (len(trace), trace.sessions, trace.block_size) == (3, 2, 16)
    assert trace.reported_hit_tokens.tolist() == [0, 16, 48]


def test_the_file_has_no_hash_or_name_that_could_be_guessed(tmp_path):
    sent = list(turns(20))
    texts = []
    for name in ("first", "second"):
        record(tmp_path / name, sent)
        texts.append((tmp_path / name).read_text())
    first, second = ([json.loads(line) for line in text.splitlines()] for text in texts)
    for turn, line, other in zip(sent, first, second, strict=True):
        blocks = base64.b64decode(line["blocks"])
        assert not any(block_hash[:8] in blocks for block_hash in turn.hashes)
        assert line["session"] != other["session"]
        assert line["blocks"] != other["blocks"] or not blocks
    assert (tmp_path / "first").stat().st_mode & 0o077 == 0


def test_servers_with_one_secret_are_read_as_one_and_others_are_not(tmp_path, monkeypatch):
    sent = list(turns(20))
    record(tmp_path / "keys", sent)
    record(tmp_path / "keys", sent)
    assert any("under 2 keys" in caveat for caveat in kvsim.load(tmp_path / "keys").origin.caveats)

    monkeypatch.setenv(KEY_VARIABLE, "a secret that is long enough")
    record(tmp_path / "first", sent)
    record(tmp_path / "second", sent)
    assert (tmp_path / "first").read_text() == (tmp_path / "second").read_text()
    monkeypatch.setenv(KEY_VARIABLE, "short")
    with pytest.raises(kvsim.KvsimError, match="could be guessed"):
        record(tmp_path / "third", sent)


def test_a_full_disk_stops_the_recording_at_a_whole_line(tmp_path, monkeypatch, caplog):
    write = os.write

    def write_to_small_disk(file, text):
        room = 3000 - os.fstat(file).st_size
        if room <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(file, text[:room])

    with monkeypatch.context() as patch:
        patch.setattr(recording.os, "write", write_to_small_disk)
        counts = record(tmp_path / "trace.jsonl", turns(50))
    trace = kvsim.load(tmp_path / "trace.jsonl")
    assert 0 < len(trace) == counts[Metric.RECORDED_REQUESTS] == 50 - counts[Metric.UNRECORDED_REQUESTS] < 50
    assert not trace.origin.skips
    assert caplog.text.count("No space left on device") == 1


def test_a_stalled_disk_loses_lines_and_holds_nobody_up(tmp_path, monkeypatch):
    disk_is_back = threading.Event()
    monkeypatch.setattr(recording, "MAX_PENDING_LINES", 10)
    monkeypatch.setattr(recording, "_append_whole", lambda file, line: disk_is_back.wait())
    counters = Counters()
    recorder = Recorder(str(tmp_path / "trace.jsonl"), BLOCK_SIZE, counters)
    for index, turn in enumerate(turns(50)):
        add_line(recorder, index, turn)
    disk_is_back.set()
    recorder.close()
    # The writer may have taken one line before it stalled.
    assert counters.totals[Metric.UNRECORDED_REQUESTS] in (39, 40)


def test_another_file_is_never_written_to(tmp_path):
    (tmp_path / "notes").write_text("mine\n")
    with pytest.raises(kvsim.KvsimError, match="is not a recording"):
        record(tmp_path / "notes", [])
    with pytest.raises(kvsim.KvsimError, match="cannot write the trace"):
        record(tmp_path, [])
    assert (tmp_path / "notes").read_text() == "mine\n"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"blocks": "not base64"}, "in base64"), ({"blocks": ""}, "too few"), ({"kvsim_recording": 2}, "later version")],
)
def test_a_damaged_line_is_named(tmp_path, change, message):
    with open(STORED) as file:
        lines = [json.loads(line) for line in file]
    lines[1] |= change
    (tmp_path / "trace.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    with pytest.raises(kvsim.KvsimError, match=f"line 2.*{message}"):
        kvsim.load(tmp_path / "trace.jsonl")
