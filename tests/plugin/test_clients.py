"""What clients send is read safely, and sessions are inferred as they are for logs."""

import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import write_lines
from toy_engine import BLOCK_SIZE, ToyEngine, make_tracker, turns

import kvsim
from kvsim.trace.trace import number_by_first_use
from kvsim.vllm.clients import MAX_HINT_SECONDS, Claims


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (12, 12.0),
        (0.0, 0.0),
        (math.inf, MAX_HINT_SECONDS),
        (10**400, MAX_HINT_SECONDS),
        *((value, None) for value in (math.nan, -1, -math.inf, "12", [12], True, None, {})),
    ],
)
def test_a_hint_is_a_number_of_seconds_or_nothing(sent, read):
    assert Claims.read(None, None, {"kvsim_hint": sent}).hint == read


@pytest.mark.parametrize("name", ["x" * 10**7, "\udc80", 10**5000], ids=["huge", "surrogate", "huge number"])
def test_any_id_becomes_sixteen_bytes(name):
    claims = Claims.read(name, None, {"kvsim_agent": name})
    assert len(claims.session) == len(claims.agent) == 16


def test_two_salts_share_no_session():
    assert len({Claims.read("same", salt, None).session for salt in (None, "a", "b")}) == 3


def test_unnamed_sessions_are_those_inferred_from_a_log(tmp_path):
    mixed = [replace(turn, session=None) if index % 5 else turn for index, turn in enumerate(turns(1500))]
    mixed = [turn for turn in mixed if turn.num_prompt_blocks]
    tracker, _ = make_tracker(capacity=150)
    engine = ToyEngine(tracker)
    sessions = []
    for turn in mixed:
        request_id, _, _ = engine.start(turn)
        sessions.append(tracker.requests[request_id].session)
        engine.finish(request_id)

    rows = [
        {
            "timestamp": 10_000 * index,
            "input_length": turn.num_prompt_blocks * BLOCK_SIZE,
            "output_length": 1,
            "hash_ids": [int.from_bytes(block[:6]) for block in turn.hashes[: turn.num_prompt_blocks]],
            "session_id": turn.session,
        }
        for index, turn in enumerate(mixed)
    ]
    trace = kvsim.load(write_lines(tmp_path / "log.jsonl", rows), time_unit="ms")
    assert 100 < trace.sessions < len(trace) * 0.8
    assert number_by_first_use(np.array(sessions)).tolist() == trace.session.tolist()
