"""The engine against the step-by-step one, on every request."""

import random
import shutil
from dataclasses import replace
from functools import partial

import pytest
import slow_engine
from crowded import ROUND, Case, trace_of
from helpers import ROOT
from slow_cache import SlowCache

from kvsim.policies import ONLINE
from kvsim.policy.compiler import compile_policy
from kvsim.policy.loader import find_policy, overridden_hooks
from kvsim.policy.rule_contracts import ADMISSION, ROUTING

LRU, ROUND_ROBIN, FCFS = find_policy("lru"), find_policy("round-robin", ROUTING), find_policy("fcfs", ADMISSION)
DEFAULTS = {"policy": LRU, "router": ROUND_ROBIN, "admission": FCFS}
SECOND = 1_000_000


def fast(case, seed=0, **rules):
    return case.fast(seed, **DEFAULTS | rules)


@pytest.mark.parametrize("more", [{}, {"tiers": True}, {"tiers": True, "replicas": True}], ids=str)
def test_lru(more):
    for seed in range(300):
        case = Case.drawn(seed, **more)
        assert fast(case) == case.slow(), seed


def test_attention_that_is_bounded_by_a_span():
    for seed in range(150):
        case = Case.drawn(seed, tiers=True).with_span(seed)
        assert fast(case) == case.slow(), seed


def test_the_cases_are_crowded():
    cases = [Case.drawn(seed, tiers=True) for seed in range(100)]
    served = [(case, fast(case)[1]) for case in cases]
    assert sum(len(jobs) < len(case.trace) for case, jobs in served) > 20, "rejections"
    for place, what in enumerate(["preemptions", "hits", "host hits", "disk hits"], start=5):
        assert sum(any(job[place] for job in jobs.values()) for _, jobs in served) > 10, what


@pytest.mark.usefixtures("slow_caches_see_the_queue")
@pytest.mark.parametrize("name", [name for name in ONLINE if name != "random"])
def test_every_policy_in_python_and_compiled(name):
    policy = find_policy({"adaptive": "adaptive:memory=256", "ttl": "ttl:seconds=6"}.get(name, name))
    compiled = replace(policy, compiled=compile_policy(policy.make()) if overridden_hooks(policy.make()) else None)
    for seed in range(15):
        case = Case.drawn(seed, tiers=seed % 3 == 0)
        # The plain engine gives a request at least one token of output, and tells its policy so.
        case.trace = case.trace.take(slice(None), output_tokens=case.trace.output_tokens.clip(1))
        expected = case.slow(lambda capacity, case=case: SlowCache(capacity, policy.make(), case.trace.block_size))
        assert fast(case, policy=policy) == expected, seed
        assert fast(case, policy=compiled) == expected, seed


def test_random_eviction_is_the_same_compiled():
    policy = find_policy("random")
    compiled = replace(policy, compiled=compile_policy(policy.make()))
    cases = [Case.drawn(seed, tiers=True) for seed in range(20)]
    assert [fast(case, policy=policy) for case in cases] == [fast(case, policy=compiled) for case in cases]
    assert [fast(case, policy=policy) for case in cases] != [fast(case, 1, policy=policy) for case in cases]


@pytest.mark.filterwarnings("ignore:.*encountered in scalar divide")
def test_policies_written_before_the_engine_run_in_it(tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "stored" / "policies-0.1.0.zip", tmp_path)
    policies = [policy for file in tmp_path.glob("*.py") if not (policy := find_policy(file)).offline]
    assert len(policies) > 10
    for seed in range(8):
        case = Case.drawn(seed, tiers=True)
        for policy in policies:
            assert fast(case, policy=policy)[1].keys() == fast(case)[1].keys(), (seed, policy.name)


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("random", lambda job, replicas, draw: draw.choice(replicas)),
        ("least-loaded", lambda job, replicas, draw: slow_engine.least_loaded(job, replicas)),
        ("sticky", lambda job, replicas, draw: slow_engine.sticky(job, replicas)),
        ("sglang", lambda job, replicas, draw: slow_engine.sglang(job, replicas)),
        ("sglang:balance_absolute=2", lambda job, replicas, draw: slow_engine.sglang(job, replicas, 2)),
        ("dynamo", slow_engine.dynamo),
        ("llm-d", slow_engine.llm_d),
        ("llm-d-affinity", slow_engine.llm_d_affinity),
        (
            "llm-d-affinity:penalty_seconds=1,tokens_per_second=3,prefix_tokens=6",
            partial(slow_engine.llm_d_affinity, penalty=3, tokens=6),
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_routers(name, route):
    router = find_policy(name, ROUTING)
    for seed in range(80):
        case = Case.drawn(seed, tiers=True, replicas=True)
        assert fast(case, seed, router=router) == case.slow(route=partial(route, draw=random.Random(seed))), seed


@pytest.mark.parametrize("policy", ["lru", "ttl:seconds=4"])
def test_longest_prefix(policy):
    rule, policy = find_policy("longest-prefix", ADMISSION), find_policy(policy)
    for seed in range(100):
        case = Case.drawn(seed, tiers=True, replicas=seed % 4 == 0)
        expected = case.slow(lambda capacity: SlowCache(capacity, policy.make()), choose=slow_engine.longest_prefix)
        assert fast(case, policy=policy, admission=rule) == expected, seed


def test_a_rule_that_names_a_time():
    def newest_once_it_has_waited(waiting, replica):
        ripe = [each for each in waiting if round((replica.now - each.arrival) * SECOND) >= 4.5 * SECOND]
        return ripe[-1] if ripe else waiting[0].arrival + 4.5 - 1e-7

    def slowly(waiting, replica):
        ripe = [job for job in waiting if replica.now - job.arrival >= 4.5 * SECOND]
        return ripe[-1] if ripe else waiting[0].arrival + round(4.5 * SECOND)

    rule = find_policy(newest_once_it_has_waited, ADMISSION)
    for seed in range(250):
        case = Case.drawn(seed, replicas=seed % 2)
        assert fast(case, admission=rule) == case.slow(choose=slowly), seed


@pytest.mark.parametrize(
    "rules", [{"policy": "adaptive:memory=256", "router": "dynamo"}, {"policy": "random"}], ids=str
)
def test_cutting_a_trace_short_changes_nothing_before_the_cut(rules):
    rules = {kind: find_policy(name, {"router": ROUTING}.get(kind, LRU.contract)) for kind, name in rules.items()}
    for seed in range(25):
        case = replace(Case.drawn(seed, tiers=True, replicas=True), closed=False)
        cut = len(case.trace) // 2
        whole, part = fast(case, **rules)[1], fast(replace(case, trace=case.trace.head(cut)), **rules)[1]
        for row, job in part.items():
            before = [time if time < case.trace.arrival[cut] else None for time in job[1:5]]
            assert before == [time if time < case.trace.arrival[cut] else None for time in whole[row][1:5]]
            assert job[0] == whole[row][0] and (before[1] is None or job[6:] == whole[row][6:])


def test_a_wholly_cached_prompt_computes_its_last_block_again_in_the_same_slots():
    case = Case(trace_of([(0, 0, 0, 0, "ab", 0, 1), (5, 0, 0, 0, "ab", 0, 1)], 4), ROUND, capacity=2)
    steps, jobs = fast(case)
    assert (steps, jobs[1][2:7]) == (2, (5 * SECOND, 6 * SECOND, 6 * SECOND, 0, 4))


def test_a_preempted_request_hits_its_own_output():
    requests = [(0, 0, 0, 0, "a", 0, 5), (0, 0, 1, 0, "b", 0, 6)]
    case = Case(trace_of(requests, 2), ROUND | {"token_ps": 10**9}, capacity=5)
    _, jobs = fast(case)
    # It is preempted with "b" and one block of output. Once the first has finished, it computes one token, not five.
    assert [job[5] for job in jobs.values()] == [0, 1]
    assert jobs[1][4] - jobs[0][4] == 3 * (SECOND + 1000)
