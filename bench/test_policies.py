"""What a policy costs, on one core, beside kvcache-simulator's C++ LRU."""

from functools import partial

import pytest

from kvsim.policy.loader import find_policy
from kvsim.replay.prepare import prepare
from kvsim.replay.replay import replay
from kvsim.replay.schedule import Rules, Schedule

pytestmark = pytest.mark.usefixtures("one_core")


def priority(leaf):
    return leaf.last_used + 30 * leaf.hits


@pytest.mark.parametrize("capacity", [10_000, 50_000])
@pytest.mark.parametrize(
    ("label", "policy", "compile", "target"),
    [
        ("a compiled priority", priority, True, 50),
        ("it in plain Python", priority, False, 5),
        ("adaptive", "adaptive", None, 15),
    ],
    ids=["compiled", "python", "adaptive"],
)
def test_policy(in_turns, peers, report, label, policy, compile, target, capacity):
    peer = peers("claude-code", 100)
    schedule = Schedule(peer.trace, Rules("none", "keep"))
    job = partial(replay, schedule, prepare(find_policy(policy), schedule, 10**9, compile), capacity)
    ours, theirs, _ = in_turns(job, peer.timers("lru", capacity))
    report(f"{label}, claude-code, {capacity:,}", ours, theirs, at_least=target)
