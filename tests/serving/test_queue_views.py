"""What rules and policies may ask about the queue and about all replicas, against plain scans."""

import math
from dataclasses import replace

import pytest
import slow_rules
from crowded import ROUND, Case, trace_of
from slow_cache import SlowCache

import kvsim
from kvsim.errors import PolicyError
from kvsim.models.layout import CacheLayout
from kvsim.policy.compiler import compile_policy
from kvsim.policy.loader import find_policy


def test_the_quick_views_of_a_queue_equal_a_scan():
    found = []

    class Checking(kvsim.Admission):
        def choose(self, waiting, replica):
            assert replica.best_matched() is max(waiting, key=replica.matched)
            for share in (0.5, 1):
                held = [max(replica.matched(each), replica.matched_in_host(each)) for each in waiting]
                cached = [each for each, blocks in zip(waiting, held, strict=True) if blocks >= share * each.blocks]
                assert replica.cached_waiting(share) == cached
                found.append(0 < len(cached) < len(waiting))
            return waiting[-1]

    for seed in range(100):
        Case.drawn(seed, tiers=True).fast(admission=Checking)
    assert sum(found) > 500


def test_a_question_about_all_replicas_equals_one_about_each():
    spreads = []

    def route(request, replicas):
        for name in ("available", "waiting", "running", "load", "blocks_to_compute"):
            assert list(getattr(replicas, name)) == [getattr(each, name) for each in replicas]
        for name in ("ever_sent", "active_blocks_with"):
            assert list(getattr(replicas, name)(request)) == [getattr(each, name)(request) for each in replicas]
        sent, room = replicas.ever_sent(request), replicas.available
        mixed = [2 / (1 + a) - (3 - b) * a / 4 for a, b in zip(sent, room, strict=True)]
        assert list(2 / (1 + sent) - (3 - room) * sent / 4) == mixed
        costs = [-each.matched(request) for each in replicas]
        best = [at for at, cost in enumerate(costs) if cost == min(costs)]
        assert (0 - replicas.ever_held(request)).least(costs.__getitem__) == best
        spreads.append(sent.max() - sent.min())
        return request.index * 7 // 3 % len(replicas)

    for seed in range(60):
        Case.drawn(seed, replicas=True).fast(router=route)
    assert sum(map(bool, spreads)) > 200


def test_a_list_that_a_rule_keeps_stays_as_it_was():
    kept = []

    def choose(waiting, replica):
        kept.append((waiting, list(waiting)))
        return waiting[0]

    Case.drawn(3).fast(admission=choose)
    assert len(kept) > 5 and all(waiting == copy for waiting, copy in kept)


class Holding(kvsim.Router):
    def route(self, request, replicas):
        return None

    def route_held(self, held, replicas):
        first = next(iter(held))
        if round((replicas[0].now - first.arrival) * 1e6) < 2e6:
            return first.arrival + 2 - 1e-7
        return next(((first, replica) for replica in replicas if replica.load < 2), None)


def test_a_router_holds_requests_and_places_them_later():
    for seed in range(100):
        case = Case.drawn(seed, tiers=True, replicas=True)
        assert case.fast(router=Holding) == case.slow(release=slow_rules.holding_router(2)), seed


@pytest.mark.parametrize(
    ("answer", "says"),
    [
        (lambda request: None, "named no time"),
        (lambda request: 0.0, "100,000 times in a row"),
        (lambda request: request, "a held request and its replica"),
        (lambda request: (request, 2), "one of the 2 replicas"),
    ],
)
def test_a_router_cannot_hold_a_request_for_ever_or_misplace_it(answer, says):
    class Faulty(Holding):
        def route_held(self, held, replicas):
            return answer(next(iter(held)))

    case = Case(trace_of([(0, 0, 0, 0, "ab", 1, 3)], 2), ROUND, capacity=9, replicas=2)
    with pytest.raises(PolicyError, match=f"(?s)route_held.*{says}"):
        case.fast(router=Faulty)


def test_a_router_that_returns_nothing_is_told_so():
    with pytest.raises(PolicyError, match="needs route_held"):
        Case.drawn(0, replicas=True).fast(router=lambda request, replicas: None)


@pytest.mark.usefixtures("slow_caches_see_the_queue")
def test_what_the_queue_needs_of_each_leaf_equals_a_scan():
    class Noting(kvsim.Policy):
        def choose(self):
            leaves = self.cache.all_leaves()
            needs.add(frozenset((leaf.recency, leaf.depth, leaf.needed_after, leaf.needed_blocks) for leaf in leaves))
            return self.cache.first(0)

    num_needed = 0
    for seed in range(100):
        case = Case.drawn(seed, tiers=seed % 3 == 0)
        needs = scanned = set()
        case.slow(lambda capacity, case=case: SlowCache(capacity, Noting(), case.trace.block_size))
        needs = indexed = set()
        case.fast(policy=Noting)
        assert indexed == scanned, seed
        num_needed += sum(num_blocks > 0 for leaves in needs for *_, num_blocks in leaves)
    assert num_needed > 300


@pytest.mark.usefixtures("slow_caches_see_the_queue")
@pytest.mark.parametrize("name", ["queue-aware", "adaptive:memory=256"])
def test_a_policy_that_reads_the_queue_in_python_and_compiled(name):
    policy, unlike_lru = find_policy(name), 0
    compiled = replace(policy, compiled=compile_policy(policy.make()))
    for seed in range(75):
        case = Case.drawn(seed, tiers=seed % 3 == 0)
        # The plain engine gives a request at least one token of output, and tells its policy so.
        case.trace = case.trace.take(slice(None), output_tokens=case.trace.output_tokens.clip(1))
        expected = case.slow(lambda capacity, case=case: SlowCache(capacity, policy.make(), case.trace.block_size))
        assert case.fast(policy=policy) == case.fast(policy=compiled) == expected, seed
        unlike_lru += expected != case.fast()
    assert unlike_lru > 15


def test_queue_aware_evicts_what_is_needed_last():
    first = [(second, 0, second, second, chain, 1, 1) for second, chain in enumerate(["ab", "cd", "ef"])]
    queue = [(5, 0, 5 + at, 5 + at, chain, 1, 1) for at, chain in enumerate(["wx", "ab", "ef", "cd"])]
    case = Case(trace_of(first + queue, 2), ROUND, capacity=7, seqs=1)
    hits = {name: [job[6] for job in case.fast(policy=name)[1].values()][4:] for name in ("lru", "queue-aware")}
    assert hits == {"lru": [0, 4, 0], "queue-aware": [4, 4, 0]}


def test_a_checkpoint_is_needed_by_the_first_waiting_request_that_has_its_prefix():
    places = []

    class Noting(kvsim.Policy):
        def choose(self):
            checkpoints = [leaf for leaf in self.cache.all_leaves() if leaf.is_checkpoint]
            places.append({leaf.last.index: (leaf.needed_after, leaf.needed_blocks) for leaf in checkpoints})
            return self.cache.first(0)

    first = [(second, 0, second, second, chain, 1, 1) for second, chain in enumerate(["ab", "cd", "ef"])]
    queue = [(5, 0, 5 + at, 5 + at, chain, 1, 1) for at, chain in enumerate(["wxyz", "cx", "efg", "ab", "ef"])]
    case = Case(trace_of(first + queue, 2), ROUND, capacity=12, seqs=1, hybrid=CacheLayout(2, 1, 1, 1, 0))
    case.fast(policy=Noting)
    assert places[0] == {0: (3, 1), 1: (math.inf, 0), 2: (2, 1)}


def test_adaptive_keeps_what_a_waiting_request_needs():
    first = [(20 * at, 0, at, at, chain, 1, 1) for at, chain in enumerate(["ab", "cd", "ef"])]
    queue = [(45, 0, 5 + at, 5 + at, chain, 1, 1) for at, chain in enumerate(["wx", "ab"])]
    case = Case(trace_of(first + queue, 2), ROUND, capacity=7, seqs=1)
    assert case.fast(policy="adaptive:memory=256,without=queue")[1][4][6] == 0
    assert case.fast(policy="adaptive:memory=256")[1][4][6] == 4
