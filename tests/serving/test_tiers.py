"""Write policies, and a policy for each tier. The step-by-step engine is the judge, on every request."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from crowded import ROUND, Case, trace_of
from helpers import TIMING
from slow_cache import SlowCache
from slow_engine import PlainLru

import kvsim
from kvsim.analysis.tier_bound import tier_bounds
from kvsim.policies import ONLINE
from kvsim.policy.loader import builtin, find_policy
from kvsim.serving.workload.load import Load
from kvsim.serving.workload.workload import Workload

pytestmark = pytest.mark.filterwarnings("ignore")
HOST_HITS = 7
QUICK_HOST = ROUND | {"host_token_ps": 1}


class ImitatesLru(kvsim.Policy):
    """Takes the cache off its path for plain LRU."""

    def priority(self, leaf):
        return leaf.recency


def with_small_host(seed, write_back):
    case = Case.drawn(seed, tiers=True, replicas=seed % 4 == 0)
    # The plain engine gives a request at least one token of output, and tells its policy so.
    trace = case.trace.take(slice(None), output_tokens=case.trace.output_tokens.clip(1))
    return replace(case, trace=trace, host=1 + seed % 13, write_back=write_back)


def only_in(case, cache_number, policy):
    """Return a maker of slow caches that gives the policy to one cache of each replica: 0 is the GPU's."""
    caches_per_replica = 2 + bool(case.disk)
    made = []

    def make_cache(capacity):
        has_policy = len(made) % caches_per_replica == cache_number
        made.append(SlowCache(capacity, policy.make(), case.trace.block_size) if has_policy else PlainLru(capacity))
        return made[-1]

    return make_cache


@pytest.mark.parametrize("write_back", [False, True])
@pytest.mark.parametrize("hybrid", [False, True])
def test_a_small_host_under_lru(write_back, hybrid):
    num_with_hits = 0
    for seed in range(150):
        case = with_small_host(seed, write_back)
        case = case.with_side_blocks(seed) if hybrid else case
        expected = case.slow()
        assert case.fast() == expected, seed
        assert case.fast(host_policy=find_policy(ImitatesLru)) == expected, seed
        num_with_hits += any(job[HOST_HITS] for job in expected[1].values())
    assert num_with_hits > 10


@pytest.mark.parametrize("name", ["arc", "s3fifo", "tlru", "adaptive:memory=256,without=queue"])
def test_a_policy_in_the_host_alone(name):
    policy = builtin(name)
    for seed in range(25):
        case = with_small_host(seed, write_back=False)
        assert case.fast(host_policy=policy) == case.slow(only_in(case, 1, policy)), seed


def test_write_back_from_a_gpu_with_another_policy():
    policy = builtin("lfu")
    for seed in range(60):
        case = with_small_host(seed, write_back=True)
        expected = case.slow(only_in(case, 0, policy))
        assert case.fast(policy=policy, host_policy=builtin("lru"), disk_policy=builtin("lru")) == expected, seed


@pytest.mark.parametrize("name", ONLINE)
def test_every_policy_serves_every_request_under_write_back(name):
    policy = builtin({"adaptive": "adaptive:memory=256", "ttl": "ttl:seconds=6"}.get(name, name))
    for seed in range(20):
        case = with_small_host(seed, write_back=True)
        assert case.fast(policy=policy)[1].keys() == case.fast()[1].keys(), seed


def test_write_back_holds_the_sum_of_both_caches():
    prompts = ["abc", "def", "ghi"] * 2
    trace = trace_of([(10 * at, 0, at, at, chain, 1, 1) for at, chain in enumerate(prompts)], 2)
    # The GPU holds one prompt and the host two. Under write-through, one of those two is the GPU's.
    case = Case(trace, QUICK_HOST, capacity=4, host=6)
    assert [job[HOST_HITS] for job in case.fast()[1].values()] == [0] * 6
    assert [job[HOST_HITS] for job in replace(case, write_back=True).fast()[1].values()] == [0, 0, 0, 6, 6, 6]


def test_an_answer_is_written_back_but_not_through():
    requests = [(0, 0, 0, 0, "a", 0, 5), (10, 0, 1, 1, "wxyz", 1, 1), (20, 0, 0, 0, "abc", 1, 1)]
    case = Case(trace_of(requests, 2), QUICK_HOST, capacity=5, host=20)
    assert case.fast()[1][2][HOST_HITS] == 2
    assert replace(case, write_back=True).fast()[1][2][HOST_HITS] == 6


class Notes(kvsim.Policy):
    def on_release(self, request):
        self.last_seen = (self.cache.tier, request.input_tokens, request.output_tokens)


def simulated(**settings):
    trace = trace_of([(0, 0, 0, 0, "ab", 1, 3)], 2)
    speeds = {"disk_bandwidth": 1, "pool_bandwidth": 1, "kv_bytes_per_token": 1}
    return kvsim.simulate(trace, timing=TIMING, capacity=9, host_memory=9, disk=9, shared_pool=9, **speeds, **settings)


@pytest.mark.parametrize("tier", ["host", "disk", "pool"])
def test_a_tiers_policy_knows_its_tier_and_its_requests(tier):
    table = simulated(**{f"{tier}_policy": Notes})
    assert table.learned(tier=tier).last_seen == (kvsim.CacheTier[tier.upper()], 5, 3)
    assert not isinstance(table.learned(), Notes)


def test_tiers_follow_the_gpus_policy_by_default():
    table = simulated(policy=Notes, disk_policy="lru")
    assert [table.learned(tier=tier).last_seen[0] for tier in ("gpu", "host", "pool")] == [0, 1, 3]
    assert not isinstance(table.learned(tier="disk"), Notes)


def test_an_offline_policy_is_refused_in_a_tier():
    with pytest.raises(kvsim.KvsimError, match="belady is offline"):
        simulated(host_policy="belady")


@pytest.mark.parametrize("write_back", [False, True])
def test_no_policy_holds_more_than_belady(write_back):
    num_below = 0
    for seed in range(40):
        case = with_small_host(seed, write_back)
        engine = case.engine(policy=("lru", "lfu", "arc")[seed % 3])
        scenario = SimpleNamespace(workload=Workload(case.trace), engine=engine, load=Load(), seed=0)
        shares = tier_bounds(scenario)
        assert shares["pool_held_share"] is None
        if shares["host_held_share"] is not None:
            assert shares["host_held_share"] <= shares["host_belady_share"] <= 1, seed
            num_below += shares["host_held_share"] < shares["host_belady_share"]
    assert num_below > 5


def test_the_bound_on_a_loop_that_defeats_lru():
    trace = trace_of([(10 * at, 0, at, at, chain, 1, 1) for at, chain in enumerate(["abc", "def", "ghi"] * 2)], 2)
    table = kvsim.simulate(trace, timing=TIMING, capacity=4, host_memory=[0, 6], tier_bounds=True)
    # Belady's policy keeps "abc" and "ghi", and then gives up "abc" for "def".
    assert table.loc[1, ["host_held_share", "host_belady_share"]].tolist() == [0, 6 / 9]
    assert table.loc[0, ["host_held_share", "host_belady_share"]].isna().all()


LOOP = trace_of([(10 * at, 0, at, at, chain, 1, 1) for at, chain in enumerate(["abc", "def", "ghi"] * 8)], 2)
SMALL_CACHES = {"timing": TIMING, "capacity": 4, "host_memory": 6}


def most_recent_first(leaf):
    return -leaf.recency


@pytest.mark.parametrize(("tier", "setting", "gains"), [("host", "host_policy", True), ("gpu", "policy", False)])
def test_evaluate_judges_a_policy_in_one_tier(tier, setting, gains):
    evaluation = kvsim.evaluate(most_recent_first, LOOP, tier=tier, draws=20, jobs=1, **SMALL_CACHES)
    (row,) = evaluation.results.to_dict("records")
    policies = {"policy": "lru", "host_policy": "lru", setting: "most_recent_first"}
    assert {name: row[name] for name in policies} == policies
    assert (row["host_hit_tokens"] > 0) == gains


@pytest.mark.parametrize(
    ("candidate", "settings", "says"),
    [
        ("lfu", {"tier": "disk"}, "--tier disk needs --disk"),
        ("lfu", {"tier": "ram"}, "ram"),
        ("lfu", {"tier": "host", "host_policy": "lru"}, "is what is judged here"),
        ("sticky", {"tier": "host", "replicas": 2}, "for eviction policies"),
    ],
)
def test_evaluate_refuses_a_tier_that_makes_no_sense(candidate, settings, says):
    with pytest.raises(kvsim.KvsimError, match=says):
        kvsim.evaluate(candidate, LOOP, **SMALL_CACHES, **settings)


def test_a_sweep_varies_the_policy_of_one_tier(tmp_path):
    source = "def priority(leaf):\n    return {}leaf.recency\n"
    mine = tmp_path / "mine.py"
    mine.write_text(source.format("-"))
    grid = {**SMALL_CACHES, "timing": str(TIMING), "traces": [LOOP]}
    policies = ["lru", str(mine)]

    def host_hits(**settings):
        return kvsim.sweep(grid | settings, out=tmp_path / "out.parquet", jobs=1)["host_hit_tokens"].tolist()

    expected = kvsim.simulate(LOOP, host_policy=policies, **SMALL_CACHES)["host_hit_tokens"].tolist()
    assert expected[0] < expected[1]
    assert host_hits(host_policies=policies) == expected
    assert host_hits(policies=policies, tier="host") == expected
    assert host_hits(policies=policies, tier="gpu") == [expected[0]] * 2
    # An edit to the file is no reason to reuse its row.
    mine.write_text(source.format(""))
    assert host_hits(host_policies=policies) == [expected[0]] * 2
    with pytest.raises(kvsim.KvsimError, match="needs disk"):
        host_hits(policies=policies, tier="disk")
