"""Replay alone, on one core, beside the peers."""

import pytest

from kvsim.engine.loader import find_policy
from kvsim.engine.plan import Rules, Schedule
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
    seconds = peer.kvcache_simulator("lru", capacity)[1]
    report(f"LRU, no hold, {name}, {capacity:,}", benchmark.stats["min"], seconds, at_least=100 if sessions else 10)
