"""Any online policy runs vLLM's host tier, through its `CachePolicy` hook."""

import pytest
from virtual_clock import Engine, host_tier
from workloads import conversations, in_closed_loop, simulated, trace_of_calls

from kvsim import KvsimError
from kvsim.policy.loader import builtin, named_policies
from kvsim.vllm.counters import Metric

CAPACITY = 100
HOST_BLOCKS = 300


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    calls = conversations(sessions=24, turns=8, longest_answer=8, mean_gap_seconds=1)
    folder = tmp_path_factory.mktemp("workload")
    trace = trace_of_calls(calls, folder)
    table = simulated(trace, folder, capacity=CAPACITY, host_memory=HOST_BLOCKS, arrivals="closed")
    return in_closed_loop(calls, table), trace, folder


def serve(calls, plugin, async_scheduling=False, **tier):
    """Return the hit rate, the share of the tokens that the host supplied, and the engine."""
    transfer = host_tier(HOST_BLOCKS, **tier)
    engine = Engine(CAPACITY, plugin=plugin, kv_transfer_config=transfer, async_scheduling=async_scheduling)
    outcomes = engine.play(calls)
    num_tokens = sum(len(call.prompt) for call in calls)
    hit_rate = sum(outcome.hit_tokens for outcome in outcomes) / num_tokens
    return hit_rate, sum(outcome.host_hit_tokens for outcome in outcomes) / num_tokens, engine


def failures(engine):
    counts = engine.scheduler.counters.totals
    return counts[Metric.POLICY_FAILURES] + counts[Metric.ADMISSION_FAILURES] + counts[Metric.INTERNAL_FAILURES]


@pytest.mark.parametrize("setup", [{}, {"blocks_per_chunk": 2}, {"async_scheduling": True}], ids=str)
def test_lru_is_within_a_point_of_vllms_own(workload, tmp_path, setup):
    (tmp_path / "imitation.py").write_text("def priority(leaf):\n    return leaf.recency\n")
    stock_rate, from_host, _ = serve(workload[0], None, **setup)
    assert from_host > 0.1
    assert serve(workload[0], {"host_policy": "lru"}, **setup)[0] == stock_rate
    rate, _, engine = serve(workload[0], {"host_policy": str(tmp_path / "imitation.py")}, **setup)
    assert rate == pytest.approx(stock_rate, abs=0.01)
    assert engine.scheduler.counters.totals[Metric.HOST_EVICTED_CHUNKS] > HOST_BLOCKS / 2
    assert not failures(engine)


@pytest.mark.parametrize("policy", [name for name in named_policies() if builtin(name).overridden and name != "belady"])
def test_each_built_in_policy_serves_every_request(workload, policy):
    calls = workload[0][:90]
    _, from_host, engine = serve(calls, {"policy": policy, "admission": "session-gate"})
    assert from_host > 0
    assert not failures(engine)


def test_a_host_policy_moves_the_hits_as_the_simulation_says(workload, tmp_path):
    calls, trace, folder = workload
    (tmp_path / "newest_first.py").write_text("def priority(leaf):\n    return -leaf.recency\n")
    for policy in ("lru", "lfu", str(tmp_path / "newest_first.py")):
        table = simulated(
            trace, folder, capacity=CAPACITY, host_memory=HOST_BLOCKS, host_policy=policy, arrivals="closed"
        )
        rate, _, _ = serve(calls, {"host_policy": policy})
        assert rate == pytest.approx(table.hit_tokens.sum() / table.input_tokens.sum(), abs=0.03), policy


def test_a_failing_host_policy_and_a_reset_lose_no_request(workload, tmp_path):
    (tmp_path / "late.py").write_text("def priority(leaf):\n    return 1 / (leaf.last.index < 100)\n")
    calls = workload[0]
    _, _, engine = serve(calls, {"host_policy": str(tmp_path / "late.py")})
    assert engine.scheduler.counters.totals[Metric.POLICY_FAILURES] == failures(engine) == 1

    _, _, engine = serve(calls, {"policy": "lfu"})
    assert engine.scheduler.reset_prefix_cache(reset_connector=True)
    outcomes = engine.play(calls)
    assert outcomes[0].hit_tokens == 0
    assert sum(outcome.host_hit_tokens for outcome in outcomes) > 0
    assert not failures(engine)


def test_a_host_policy_that_could_not_run_is_refused():
    with pytest.raises(KvsimError, match="needs a host tier"):
        Engine(CAPACITY, plugin={"host_policy": "lfu"})
    with pytest.raises(KvsimError, match="eviction_policy is arc"):
        Engine(CAPACITY, plugin={"policy": "lfu"}, kv_transfer_config=host_tier(HOST_BLOCKS, eviction_policy="arc"))
