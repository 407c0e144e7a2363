"""Candidates that declare the trace that they were trained on."""

import uuid
from dataclasses import replace

import numpy as np
import pytest
from helpers import TIMING

import kvsim
from kvsim.evaluation.training import shared_sessions
from kvsim.trace.arrange import select

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRACE = "synthetic:sessions=20,requests=8,requests_spread=0.3"


def from_other_files(trace):
    return replace(trace, origin=replace(trace.origin, inputs={"sources": ["elsewhere"]}))


def test_a_model_that_reads_a_file_wins_fairly_only_on_other_sessions(agents, tmp_path):
    np.save(tmp_path / "weight.npy", 1.0)

    def judge(training):
        class Learned(kvsim.Policy):
            trained_on = training

            def __init__(self):
                self.weight = np.load(tmp_path / "weight.npy")

        return kvsim.evaluate(Learned, agents, 6000, baseline="lfu", no_rivals=True, compile=False, jobs=1)

    assert judge(f"{TRACE},seed=1").verdict == "better"
    leaked = judge(lambda self: agents.split(0.25)[0])
    assert leaked.verdict == "invalid"
    assert "at least 6 of them" in leaked.checks[2]["detail"]
    with pytest.raises(kvsim.KvsimError, match=r"trained_on cannot be read.*gone\.jsonl"):
        judge(tmp_path / "gone.jsonl")


def test_a_router_can_declare_it_too():
    class Learned(kvsim.Router):
        trained_on = TRACE

        def route(self, request, replicas):
            return replicas[0]

    evaluation = kvsim.evaluate(Learned, TRACE, 9000, timing=TIMING, replicas=2, agents=2, duration=60, jobs=1)
    assert [check["check"] for check in evaluation.checks if check["passed"] is False] == ["held out"]


def test_sessions_are_recognised_under_other_numbers_times_and_block_sizes():
    trace = kvsim.load(TRACE)
    training, test = trace.split(0.5)
    assert not shared_sessions(training, test)
    assert not shared_sessions(kvsim.load(f"{TRACE},seed=1"), trace)
    disguised = kvsim.load(select(trace, np.array([7, 3])), window=500, block_size=256)
    assert shared_sessions(from_other_files(disguised), trace) == {3, 7}


def test_sessions_of_one_request_are_recognised():
    trace = kvsim.load(TRACE)
    each_alone = np.arange(len(trace), dtype=np.int32)
    trace = replace(trace, session=each_alone, agent=each_alone, session_start=trace.arrival, session_names=[])
    trace = replace(trace, input_order=each_alone)
    assert shared_sessions(select(trace, np.array([5])), trace) == {5}
    assert shared_sessions(from_other_files(select(trace, np.arange(4))), trace) == {0, 1, 2, 3}


def test_a_session_that_was_cut_in_two_is_recognised_by_its_uuid():
    trace = kvsim.load(TRACE)
    trace = replace(trace, session_names=[str(uuid.UUID(int=number)) for number in range(trace.sessions)])
    is_early = trace.turns[1] < 2
    early = from_other_files(select(trace.take(np.flatnonzero(is_early)), np.array([4])))
    assert shared_sessions(early, trace.take(np.flatnonzero(~is_early))) == {4}
