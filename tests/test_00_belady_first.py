"""Runs first: no comparison means anything unless Belady beats LRU."""

import pytest
from helpers import one_by_one
from slow_model import SlowCache, belady

import kvsim
from kvsim.analysis import compare
from kvsim.errors import BeladyViolation

SIZES = [6_000, 9_000, 12_000]


def test_belady_beats_lru_and_only_then_are_costs_compared(agents):
    table = kvsim.run(agents, "lru,ttl,lfu,hazard,cost,session,belady", SIZES)
    hits = table.pivot(index="capacity_blocks", columns="policy", values="hit_blocks")
    assert (hits["belady"] > hits["lru"]).all()

    cost = table.pivot(index="capacity_blocks", columns="policy", values="recompute_cost")
    for size in SIZES:
        assert cost["belady"][size] < cost["lru"][size] <= cost["ttl"][size]
        assert cost["lru"][size] < cost["lfu"][size]
        assert cost["hazard"][size] == pytest.approx(cost["lru"][size], rel=0.25)


def test_the_check_fails_on_a_replay_with_wrong_next_uses():
    requests = one_by_one("ab cd ab ef ab cd ab ef ab")
    lru = {"lru": sum(SlowCache(requests, 4).run())}
    compare.check_belady(lru, sum(SlowCache(requests, 4, belady).run()), 4)

    class CountsFromTheWrongEnd(SlowCache):
        def next_use(self, block):
            return len(self.requests) - super().next_use(block)

    with pytest.raises(BeladyViolation, match="nothing is reported"):
        compare.check_belady(lru, sum(CountsFromTheWrongEnd(requests, 4, belady).run()), 4)


def test_a_comparison_refuses_to_report_when_the_engine_s_next_uses_are_wrong(cli, monkeypatch):
    from kvsim.replay.schedule import ReplayScript

    true_future = ReplayScript.future.func

    def backwards(plan):
        future = true_future(plan)
        return future._replace(request=future.request.max() - future.request)

    monkeypatch.setattr(ReplayScript, "future", property(backwards))
    result = cli("run", "synthetic:sessions=20", "--policy", "lru", "--capacity", 6000)
    assert result.exit_code == 1
    assert "the replay is broken" in result.stderr
    assert result.stdout == ""
