"""Replay alone, on one core, beside the peers."""

import pytest

from kvsim.engine.loader import find_policy
from kvsim.engine.plan import Rules, Schedule
from kvsim.engine.prepare import prepare
from kvsim.engine.replay import replay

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
def test_lru(benchmark, peers, report, name, sessions, capacity):
    peer = peers(name, sessions)
    benchmark(replay, Schedule(peer.trace, Rules("none", "keep")), find_policy("lru"), capacity)
    faster, seconds = peer.faster_lru(capacity)
    work = f"LRU, no hold, {name}, {capacity:,} ({faster})"
    report(work, benchmark.stats["min"], seconds, at_least=300 if sessions else 20)


def from_scratch(trace, hold, recipe, capacity):
    """With all that is usually shared between policies: release order, overflow, the tree's growth, next uses."""
    return replay(Schedule(trace.take(slice(None)), Rules(hold, "keep")), recipe, capacity)


@pytest.mark.parametrize("capacity", [10_000, 50_000])
def test_lru_with_pins(benchmark, peers, report, capacity):
    peer = peers("claude-code", 100)
    benchmark(from_scratch, peer.trace, "trace", find_policy("lru"), capacity)
    faster, seconds = peer.faster_lru(capacity)
    work = f"LRU, hold trace, with its preparation, claude-code, {capacity:,} ({faster})"
    report(work, benchmark.stats["min"], seconds, at_least=100)


@pytest.mark.parametrize("capacity", [10_000, 50_000])
@pytest.mark.parametrize("compile", [False, True], ids=["python", "compiled"])
def test_belady(benchmark, peers, report, capacity, compile):
    peer = peers("claude-code", 100)
    recipe = prepare(find_policy("belady"), Schedule(peer.trace), 0, compile)
    benchmark(from_scratch, peer.trace, "none", recipe, capacity)
    how = "compiled" if compile else "in Python"
    work = f"Belady {how}, with its preparation, claude-code, {capacity:,} (the peer's optimal)"
    report(work, benchmark.stats["min"], peer.kvcache_simulator("optimal", capacity)[1], at_least=30)
