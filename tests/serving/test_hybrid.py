"""Models with window or recurrent layers, in an engine."""

from dataclasses import replace

import pytest
import slow_engine
from crowded import ROUND, Case, trace_of

import kvsim
from kvsim.models.layout import CacheLayout
from kvsim.policies import ONLINE
from kvsim.policy.compiler import compile_policy
from kvsim.policy.loader import builtin, find_policy, overridden_hooks
from kvsim.policy.rule_contracts import ADMISSION, ROUTING

DEFAULTS = {
    "policy": builtin("lru"),
    "router": builtin("round-robin", ROUTING),
    "admission": builtin("fcfs", ADMISSION),
}
STATE, WINDOW = CacheLayout(2, 1, 1, 3), CacheLayout(2, 1, 1, 2, 5)


def drawn(seed, **more):
    return Case.drawn(seed, **more).with_side_blocks(seed)


def fast(case, **rules):
    return case.fast(**DEFAULTS | rules)


def hits(chains, layout, **more):
    requests = [(100 * at, 0, at, 0, chain, 1, 1) for at, chain in enumerate(chains)]
    jobs = fast(Case(trace_of(requests, 2), ROUND, **{"capacity": 1000, "hybrid": layout} | more))[1]
    return [job[6] // 2 for job in jobs.values()]


@pytest.mark.parametrize("more", [{}, {"tiers": True}, {"tiers": True, "replicas": True}], ids=str)
def test_every_request_is_served_as_step_by_step(more):
    for seed in range(250):
        case = drawn(seed, **more).with_span(seed)
        assert fast(case) == case.slow(), seed


def test_with_a_router_and_an_admission_rule():
    rules = {"router": builtin("sticky", ROUTING), "admission": builtin("longest-prefix", ADMISSION)}
    for seed in range(60):
        case = drawn(seed, tiers=True, replicas=True)
        assert fast(case, **rules) == case.slow(route=slow_engine.sticky, choose=slow_engine.longest_prefix), seed


def test_the_cases_are_crowded():
    served = [fast(drawn(seed, tiers=True))[1] for seed in range(150)]
    for place, what in enumerate(["preemptions", "hits", "host hits", "disk hits"], start=5):
        assert sum(any(job[place] for job in jobs.values()) for jobs in served) > 8, what


@pytest.mark.parametrize("layout", [STATE, WINDOW], ids=["state", "window"])
def test_a_next_turn_resumes_and_a_shared_prompt_hits_from_its_third_use(layout):
    assert hits(["ssssaaaa", "ssssaaaabb", "sssscccc", "ssssdddd"], layout) == [0, 8, 0, 4]


def test_an_interval_keeps_a_window_at_every_multiple_and_a_state_only_where_a_chunk_ends():
    chains = ["ssssssssaaaa", "sssssssbbbbb"]
    assert hits(chains, WINDOW, interval=6) == [0, 6]
    assert hits(chains, STATE, interval=6) == [0, 0]
    assert hits(chains, STATE, interval=6, budget=6) == [0, 6]


def test_a_host_brings_back_a_checkpoint_with_its_chain():
    chains = ["aaaaaa", "bbbbbb", "aaaaaac"]
    timing = {"timing": ROUND | {"host_token_ps": 1}}
    requests = [(100 * at, 0, at, 0, chain, 1, 1) for at, chain in enumerate(chains)]
    case = Case(trace_of(requests, 2), capacity=17, hybrid=STATE, **timing)
    assert [fast(replace(case, host=host))[1][2][6:8] for host in (0, 14, 100)] == [(0, 0), (0, 0), (12, 12)]


@pytest.mark.parametrize("imitation", [lambda leaf: 0, lambda leaf: leaf.last_used], ids=["ties", "last_used"])
def test_a_policy_that_imitates_lru_equals_it(imitation):
    policy = find_policy(imitation)
    for seed in range(150):
        case = drawn(seed, tiers=True)
        assert fast(case, policy=policy) == fast(case), seed


class Bookkeeper(kvsim.Policy):
    """Evicts the newest, and fails if it is shown a request in flight or loses count of the checkpoints."""

    def __init__(self):
        self.slots, self.seen = 0, 0

    def on_resize(self, leaf, blocks):
        self.slots += blocks * leaf.is_checkpoint

    def on_evict(self, leaf, blocks):
        assert leaf.last.finished and (blocks == leaf.size or not leaf.is_checkpoint)
        self.slots -= blocks * leaf.is_checkpoint
        self.seen += leaf.is_checkpoint

    def priority(self, leaf):
        return -leaf.last.end

    def on_arrival(self, request):
        assert self.slots == sum(leaf.size for leaf in self.cache.all_leaves() if leaf.is_checkpoint)


def test_a_policy_is_told_of_each_checkpoint_that_it_may_evict():
    policy = find_policy(Bookkeeper)
    assert sum(fast(drawn(seed), policy=policy) != fast(drawn(seed)) for seed in range(100)) > 10


@pytest.mark.parametrize("name", ONLINE)
def test_every_policy_serves_all_and_is_the_same_compiled(name):
    policy = find_policy({"adaptive": "adaptive:memory=256", "ttl": "ttl:seconds=6"}.get(name, name))
    compiled = replace(policy, compiled=compile_policy(policy.make()) if overridden_hooks(policy.make()) else None)
    for seed in range(15):
        case = drawn(seed, tiers=seed % 3 == 0)
        served = fast(case, policy=policy)
        assert served == fast(case, policy=compiled), seed
        assert served[1].keys() == fast(case)[1].keys() and all(job[4] > 0 for job in served[1].values())
