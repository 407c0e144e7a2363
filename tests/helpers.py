"""Builds small traces for tests, replays them, and finds the real data that some tests need."""

import json
import os
from pathlib import Path

import fixtures
import numpy as np
import pytest
from hypothesis import strategies as st

import kvsim
from kvsim.ingest._ids import Interner
from kvsim.policy.loader import find_policy
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.replay.schedule import UNLIMITED, Rules, Schedule
from kvsim.trace.builder import Builder
from kvsim.trace.trace import SECOND, Origin

ROOT = Path(__file__).parents[1]
TIMING = str(ROOT / "tests" / "golden_timing.toml")
MIRROR = Path(os.environ.get("KVSIM_MIRROR") or ROOT / "traces").resolve()


def mirrored(name):
    """Return the path of a real data set, or skip the test if it is not at hand."""
    if not (MIRROR / name).exists():
        pytest.skip(f"needs {name}: run `make data`, or set KVSIM_MIRROR")
    return MIRROR / name


def trace_of(requests, block_size=1, **columns):
    """Return a trace of (arrival, duration, chain) tuples. Times are in seconds, and a chain has a letter a block."""
    builder = Builder()
    interner = Interner()
    for builder.line, (arrival, duration, chain) in enumerate(requests):
        lane = interner.insert(0, np.array([ord(letter) for letter in chain], np.uint64))
        details = {name: values[builder.line] for name, values in columns.items()}
        tokens = len(chain) * block_size
        duration = round(duration * SECOND)
        builder.add(round(arrival * SECOND), (lane, len(chain)), tokens, 0, duration=duration, **details)
    return builder.finish(interner, block_size, Origin("test", "test"))


def one_by_one(chains):
    """Return a request for each word of `chains`. They come a second apart, and take no time."""
    return [(second, 0, chain) for second, chain in enumerate(chains.split())]


def replay_of(trace, policy, capacity, compile=False, hold="trace", layout=None, interval=0, **options):
    """Replay a trace, or the requests that `trace_of` takes, under one policy. A capacity of None is unlimited."""
    rules = Rules(hold, layout=layout, retention_interval=interval)
    schedule = Schedule(trace_of(trace) if isinstance(trace, list) else trace, rules)
    factory = prepare(find_policy(policy), schedule, 0, compile)
    return replay(schedule, factory, capacity or UNLIMITED, **options)


def hits_of(trace, policy, capacity, **options):
    """Return how many blocks each request hits."""
    return replay_of(trace, policy, capacity, **options).hit_blocks.tolist()


@st.composite
def small_traces(draw, most=24, longest=5):
    """Draw requests for `trace_of`, with overlaps in time, ties, branches, repeats and empty chains."""
    requests = []
    now = 0
    for _ in range(draw(st.integers(1, most))):
        now += draw(st.sampled_from([0, 0, 1, 1, 2, 5]))
        base = draw(st.sampled_from(["", *(chain for _, _, chain in requests)]))
        kept = len(base) - draw(st.sampled_from([0, 0, 0, 1, 2, 4]))
        chain = base[: max(kept, 0)] + draw(st.text("abc", max_size=longest))
        requests.append((now, draw(st.sampled_from([0, 0, 1, 2, 3, 9])), chain))
    return requests


def write_lines(path, rows):
    """Write the rows as JSON lines, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def mooncake_rows(chains, block_size=512, step=1000):
    """Return a row in Mooncake's format for each list of block ids, `step` milliseconds apart."""
    return [
        {"timestamp": index * step, "input_length": len(ids) * block_size, "output_length": 4, "hash_ids": ids}
        for index, ids in enumerate(chains)
    ]


def sample(name):
    """Return the path of a real log, or skip the test if it is not at hand."""
    path = MIRROR.parent / "samples" / name
    if not path.exists():
        pytest.skip(f"needs samples/{name} beside the folder that KVSIM_MIRROR names")
    return path


def assert_is_the_workload(trace):
    """Assert that a trace is the workload that `fixtures.py` writes in every format."""
    trace = kvsim.load(trace, stagger=5) if trace.starts.value == 60 else trace
    assert trace.block_size == 16
    assert (trace.arrival / SECOND).tolist() == [time for _, time, _ in fixtures.CALLS]
    assert (trace.end - trace.arrival).tolist() == [fixtures.DURATION * SECOND] * len(trace)
    assert trace.input_tokens.tolist() == [count for _, _, count in fixtures.CALLS]
    assert trace.session.tolist() == [0, 1, 0, 1, 0]
    assert trace.whole_chains.reuse.seen_blocks.tolist() == fixtures.REUSED_BLOCKS
