"""A Trace that Python code built or changed gives an answer or an error, and never reaches compiled code unchecked."""

from dataclasses import replace

import numpy as np
import pytest

import kvsim
from kvsim.errors import TraceError
from kvsim.trace.trace import COLUMNS, OPTIONAL_COLUMNS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ENGINE = {"model": "llama-3.1-8b", "gpu": "h100", "jobs": 1}
USES = {
    "run": lambda trace: kvsim.run(trace, capacity=500, jobs=1),
    "recorded": lambda trace: kvsim.simulate(trace, **ENGINE),
    "closed": lambda trace: kvsim.simulate(trace, **ENGINE, arrivals="closed"),
    "agents": lambda trace: kvsim.simulate(trace, **ENGINE, agents=3, duration=300),
    "curve": kvsim.curve,
    "load": lambda trace: kvsim.load(trace, concurrency=2),
    "sweep": lambda trace: kvsim.sweep(
        {"traces": [trace], "policies": ["lru"], "capacities": [500]}, out="table.parquet", jobs=1
    ),
    "split": lambda trace: trace.split(),
    "to_frame": lambda trace: trace.to_frame(),
    "with_columns": lambda trace: trace.with_columns(mine=np.zeros(len(trace))),
}


@pytest.fixture(scope="module")
def trace():
    return kvsim.load("synthetic:sessions=8,requests=5")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def with_last(values, value):
    changed = values.copy()
    changed[-1] = value
    return changed


def broken_copies(trace):
    yield trace.take(slice(0))
    yield trace.take(np.arange(len(trace))[::-1])
    yield replace(trace, block_size=0)
    yield replace(trace, session_start=trace.session_start[:2], session_names=[])
    yield replace(trace, session_start=trace.session_start + 10**15)
    yield replace(trace, session=with_last(trace.session, trace.sessions))
    yield replace(trace, extra_columns={"mine": np.zeros(2)})
    for name in (*COLUMNS, *OPTIONAL_COLUMNS):
        values = getattr(trace, name)
        yield replace(trace, **{name: values[:3]})
        yield replace(trace, **{name: values.astype(np.float32)})
        if values.dtype.kind == "i":
            yield replace(trace, **{name: with_last(values, -100)})
    for name in ("lane_parent", "lane_start", "lane", "length"):
        values = getattr(trace.chains, name)
        for changed in (values[:1], with_last(values, -100), with_last(values, 2**30)):
            yield replace(trace, chains=replace(trace.chains, **{name: changed}))


@pytest.mark.parametrize("use", USES)
def test_a_broken_trace_is_refused(trace, use):
    for broken in broken_copies(trace):
        with pytest.raises(TraceError, match="is not a valid Trace"):
            USES[use](broken)


def test_a_trace_that_was_changed_in_place_is_checked_again(trace):
    copy = trace.take(np.arange(len(trace)))
    USES["closed"](copy)
    copy.session[0] = 10**6
    with pytest.raises(TraceError, match="session must be from 0 to 7"):
        USES["closed"](copy)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("part", ["some sessions", "every other request"])
def test_a_part_of_a_trace_can_be_used(trace, use, part):
    rows = np.isin(trace.session, [1, 2, 5]) if part == "some sessions" else slice(None, None, 2)
    assert len(USES[use](trace.take(rows))) > 0


def test_sessions_without_requests_change_nothing_in_a_closed_loop(trace):
    kept = np.array([1, 2, 5])
    with_gaps = trace.take(np.isin(trace.session, kept))
    renumbered = replace(
        with_gaps,
        session=np.searchsorted(kept, with_gaps.session).astype(np.int32),
        session_start=trace.session_start[kept],
        session_names=[],
    )
    columns = ["requests", "mean_ttft_seconds", "token_hit_rate", "mean_session_slowdown"]
    assert USES["closed"](with_gaps)[columns].equals(USES["closed"](renumbered)[columns])
