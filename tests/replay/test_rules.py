"""Checks a replay against the slow reference, and against the rules of docs/replay.md one by one."""

import numpy as np
import pytest
from helpers import hits_of, one_by_one, replay_of, small_traces, trace_of
from hypothesis import given
from hypothesis import strategies as st
from slow_model import SlowCache, belady, blocks_of, in_flight, kept_blocks, most_hits_possible

from kvsim import Policy
from kvsim.cache._cache import Departure
from kvsim.replay.schedule import Schedule

capacities = st.integers(1, 14)


class Newest(Policy):
    """Evicts the blocks that were used last, and so would take a running request's if the cache let it."""

    def priority(self, leaf):
        return -leaf.recency


@given(small_traces(), capacities)
def test_lru(requests, capacity):
    expected = SlowCache(requests, capacity).run()
    assert hits_of(requests, "lru", capacity) == expected
    assert hits_of(requests, "lru", capacity, record=True) == expected
    assert hits_of(requests, lambda leaf: leaf.last_used, capacity) == expected


@given(small_traces(), capacities, st.integers(0, 6))
def test_ttl(requests, capacity, seconds):
    expected = SlowCache(requests, capacity, lifetime=lambda index: seconds).run()
    assert hits_of(requests, f"ttl:seconds={seconds}", capacity) == expected


@given(small_traces(), capacities)
def test_lifetimes_that_differ_with_a_priority(requests, capacity):
    class Mixed(Policy):
        def lifetime(self, request):
            return request.index * 5 % 7

        def priority(self, leaf):
            return leaf.uses

    model = SlowCache(requests, capacity, lambda cache, b: cache.uses[b], lambda index: index * 5 % 7, True)
    assert hits_of(requests, Mixed, capacity) == model.run()


@given(small_traces(), capacities)
def test_belady(requests, capacity):
    assert hits_of(requests, "belady", capacity) == SlowCache(requests, capacity, belady).run()


@given(small_traces(most=8, longest=3), st.integers(1, 6))
def test_belady_equals_exhaustive_search(requests, capacity):
    assert sum(hits_of(requests, "belady", capacity)) == most_hits_possible(requests, capacity)


@pytest.mark.parametrize(
    ("priority", "rank"),
    [
        (lambda leaf: -leaf.depth, lambda cache, block: -len(block)),
        (lambda leaf: -leaf.size, lambda cache, block: -cache.leaf_size(block)),
        (lambda leaf: leaf.size, lambda cache, block: cache.leaf_size(block)),
        (lambda leaf: -leaf.uses, lambda cache, block: -cache.uses[block]),
        (lambda leaf: -leaf.last.index, lambda cache, block: -cache.last_user[block]),
    ],
    ids=["deepest", "largest", "smallest", "most used", "newest"],
)
@given(small_traces(), capacities)
def test_a_leaf_is_a_node_of_the_tree_seen_so_far(priority, rank, requests, capacity):
    assert hits_of(requests, priority, capacity) == SlowCache(requests, capacity, rank, whole_nodes=True).run()


@given(small_traces(), capacities)
def test_overflow(requests, capacity):
    kept = Schedule(trace_of(requests)).script(capacity).kept.length
    assert kept.tolist() == [len(blocks) for blocks in kept_blocks(requests, capacity)]


@given(small_traces(), capacities)
def test_nothing_in_flight_is_evicted_and_every_pin_is_released(requests, capacity):
    result = replay_of(requests, Newest, capacity, record=True)
    kept = kept_blocks(requests, capacity)
    for record in result.departures[result.departures["departure"] == Departure.EVICTED]:
        evicted = blocks_of(requests[record["last_user"]][2])[record["start"] : record["stop"]]
        running = [*in_flight(requests, record["request"]), record["request"]]
        assert not any(block in kept[other] for other in running for block in evicted)
    assert result.references_left == 0
    admitted = sum(map(len, kept)) - result.hit_blocks.sum()
    assert np.sum(result.departures["stop"] - result.departures["start"]) == admitted


def test_the_hostile_policy_cannot_take_a_long_request_s_blocks():
    requests = [(0, 0, "xy"), (1, 0, "ab"), (2, 99, "ab"), (3, 0, "cd"), (4, 0, "ab")]
    assert hits_of(requests, Newest, 4)[-1] == 2
    assert hits_of(requests, Newest, 4, hold="none")[-1] == 0


def test_references_are_counted_while_requests_are_in_flight():
    requests = [(0, 9, "ab"), (1, 9, "abc"), (2, 0, "d")]
    assert replay_of(requests, "lru", 9, requests=2).references_left == 2


def test_overflow_splits_a_node():
    requests = [(0, 1, "xy"), (0, 99, "abc"), (1, 0, "abc"), (2, 0, "z"), (3, 0, "abc")]
    assert sum(hits_of(requests, "lru", 3)) == 3


def test_a_node_that_is_split_later_is_whole_until_then():
    def deepest(leaf):
        return -leaf.depth

    assert hits_of(one_by_one("bb cc aa bb b"), deepest, 4)[:4] == hits_of(one_by_one("bb cc aa bb"), deepest, 4)


def test_ttl_expires_only_after_more_than_its_limit():
    requests = [(0, 2, "a"), (7, 0, "a"), (12.000001, 0, "a")]
    assert hits_of(requests, "ttl:seconds=5", None) == [0, 1, 0]


def test_lfu_keeps_what_was_hit_and_forgets_on_eviction():
    assert hits_of(one_by_one("a a b c a"), "lfu", 2) == [0, 1, 0, 0, 1]
    assert hits_of(one_by_one("a a a xy b b a c a"), "lfu", 2)[-1] == 0
