"""Replay alone, on one core, beside the peers."""

from functools import partial

import pytest

from kvsim.policy.loader import find_policy
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Rules, Schedule

pytestmark = pytest.mark.usefixtures("one_core")
CASES = [("claude-code", 100, 10_000), ("claude-code", 100, 50_000), ("mooncake-conversation", None, 10_000)]


# The rules part where a prompt is longer than the cache: the peer then keeps one block fewer. Claude Code has
# prompts of 14,000 blocks.
@pytest.mark.parametrize(("name", "sessions", "capacity"), [("claude-code", 100, 15_000), *CASES[1:]])
def test_same_lru_hits_as_kvcache_simulator(peers, name, sessions, capacity):
    peer = peers(name, sessions)
    hits = replay(Schedule(peer.trace, Rules("none", "keep")), find_policy("lru"), capacity).hit_blocks
    assert hits[peer.warmup :].sum() == peer.kvcache_simulator("lru", capacity)[0] > 0


@pytest.mark.parametrize(("name", "sessions", "capacity"), CASES)
def test_lru(in_turns, peers, report, name, sessions, capacity):
    peer = peers(name, sessions)
    job = partial(replay, Schedule(peer.trace, Rules("none", "keep")), find_policy("lru"), capacity)
    ours, theirs, faster = in_turns(job, peer.timers("lru", capacity, both=True))
    report(f"LRU, no hold, {name}, {capacity:,} ({faster})", ours, theirs, at_least=300 if sessions else 20)


def from_scratch(trace, hold, factory, capacity):
    """With all that is usually shared between policies: release order, overflow, the tree's growth, next uses."""
    return replay(Schedule(trace.take(slice(None)), Rules(hold, "keep")), factory, capacity)


@pytest.mark.parametrize("capacity", [10_000, 50_000])
def test_lru_with_pins(in_turns, peers, report, capacity):
    peer = peers("claude-code", 100)
    job = partial(from_scratch, peer.trace, "trace", find_policy("lru"), capacity)
    ours, theirs, faster = in_turns(job, peer.timers("lru", capacity, both=True))
    report(f"LRU, hold trace, with its preparation, claude-code, {capacity:,} ({faster})", ours, theirs, at_least=100)


@pytest.mark.parametrize("capacity", [10_000, 50_000])
@pytest.mark.parametrize("compile", [False, True], ids=["python", "compiled"])
def test_belady(in_turns, peers, report, capacity, compile):
    peer = peers("claude-code", 100)
    factory = prepare(find_policy("belady"), Schedule(peer.trace), 0, compile)
    ours, theirs, _ = in_turns(
        partial(from_scratch, peer.trace, "none", factory, capacity), peer.timers("optimal", capacity)
    )
    how = "compiled" if compile else "in Python"
    work = f"Belady {how}, with its preparation, claude-code, {capacity:,} (the peer's optimal)"
    report(work, ours, theirs, at_least=30)
