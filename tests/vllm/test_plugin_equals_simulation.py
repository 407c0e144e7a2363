"""With kvsim's plug-in, the real vLLM gives the hits that `simulate` gives."""

from dataclasses import replace

import pytest
from virtual_clock import Engine
from workloads import conversations, in_closed_loop, simulated, trace_of_calls

from kvsim.policy.loader import builtin, named_policies
from kvsim.policy.rule_contracts import ADMISSION
from kvsim.vllm.counters import Metric

CAPACITY = 170
LIMITS = {"max_num_batched_tokens": 128, "max_num_seqs": 16}
# Where the defaults suit hours of long prompts, these make the same code decide something in a few seconds.
PARAMETERS = {
    "ttl": ":seconds=2",
    "hazard-ttl": ":patience=20",
    "tlru": ":threshold=200:next_prompt=50",
    "session-cap": ":sessions=3:silence=1",
    "thunderagent": ":interval=0.25:release_after=2",
}
POLICIES = [name + PARAMETERS.get(name, "") for name in named_policies() if not builtin(name).offline]
RULES = [name + PARAMETERS.get(name, "") for name in named_policies(contract=ADMISSION) if name != "fcfs"]

USERS_POLICY = """
def priority(leaf):
    return leaf.last_used + leaf.hits - leaf.cost + leaf.last.output_tokens % 3 + leaf.last.session % 2
"""
USERS_RULE = """
from kvsim import Admission

class Everything(Admission):
    def on_arrival(self, request, replica):
        if request.index == 0:
            self.record = replica.new_record(256)

    def on_finish(self, request, replica):
        self.record.add(request)

    def choose(self, waiting, replica):
        def mix(request):
            figures = (
                replica.matched(request), replica.pinned(request), replica.ever_sent(request),
                replica.active_blocks_with(request), replica.waiting, replica.running, replica.blocks_to_compute,
                self.record.matched(request), request.turn, request.input_tokens, request.index,
                round(request.arrival * 1000),
            )
            return hash(figures)
        return min(waiting, key=mix)
"""


@pytest.fixture(scope="module")
def workload(tmp_path_factory):
    calls = conversations(sessions=14, turns=8, longest_answer=200, mean_gap_seconds=5)
    calls = [replace(call, hint=index % 7 / 4) for index, call in enumerate(calls)]
    folder = tmp_path_factory.mktemp("workload")
    trace = trace_of_calls(calls, folder).with_columns(hint=[call.hint for call in calls])
    return calls, trace, folder


def compare(workload, async_scheduling=False, limits=LIMITS, **settings):
    """Return the simulation's table of requests, vLLM's outcomes, and the plug-in's counts."""
    calls, trace, folder = workload
    expected = simulated(trace, folder, capacity=CAPACITY, arrivals="closed", **limits, **settings)
    expected = expected.sort_values("request")
    engine = Engine(CAPACITY, plugin=settings, async_scheduling=async_scheduling, **limits)
    outcomes = engine.play(in_closed_loop(calls, expected))
    counts = engine.scheduler.counters.totals
    assert not counts[Metric.POLICY_FAILURES] + counts[Metric.ADMISSION_FAILURES] + counts[Metric.INTERNAL_FAILURES]
    return expected, outcomes, counts


def assert_equal_on_every_request(workload, **settings):
    expected, outcomes, counts = compare(workload, **settings)
    assert [outcome.hit_tokens for outcome in outcomes] == expected.hit_tokens.tolist()
    assert [outcome.finish_us for outcome in outcomes] == expected.finish_us.tolist()
    assert [outcome.preemptions for outcome in outcomes] == expected.preemptions.tolist()
    assert counts[Metric.MISMATCHED_HITS] == 0
    return expected


@pytest.fixture(scope="module")
def under_lru(workload):
    _, trace, folder = workload
    expected = simulated(trace, folder, capacity=CAPACITY, arrivals="closed", **LIMITS).sort_values("request")
    without_reuse = simulated(trace, folder, capacity=CAPACITY, arrivals="closed", output_reuse=False, **LIMITS)
    # The workload has preemptions, and answers that come back.
    assert expected.preemptions.sum() >= 5
    assert expected.hit_tokens.sum() > without_reuse.hit_tokens.sum()
    return expected


@pytest.mark.parametrize("policy", POLICIES)
def test_each_built_in_policy(workload, under_lru, policy):
    expected = assert_equal_on_every_request(workload, policy=policy)
    # These are LRU without tool calls, checkpoints or a long queue.
    is_lru = policy in ("lru", "continuum", "supersede", "queue-aware")
    assert (expected.hit_tokens.tolist() == under_lru.hit_tokens.tolist()) == is_lru


def test_a_policy_that_looks_at_a_long_queue(workload):
    _, trace, folder = workload
    limits = LIMITS | {"max_num_seqs": 1}
    expected = assert_equal_on_every_request(workload, limits=limits, policy="queue-aware")
    under_lru = simulated(trace, folder, capacity=CAPACITY, arrivals="closed", **limits)
    assert expected.hit_tokens.sum() > under_lru.hit_tokens.sum()


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("policy", ["lru", "adaptive"])
def test_each_built_in_admission_rule(workload, under_lru, policy, rule):
    expected = assert_equal_on_every_request(workload, policy=policy, admission=rule)
    assert expected.scheduled_us.tolist() != under_lru.scheduled_us.tolist()


def test_a_users_files(workload, tmp_path):
    (tmp_path / "policy.py").write_text(USERS_POLICY)
    (tmp_path / "rule.py").write_text(USERS_RULE)
    assert_equal_on_every_request(workload, policy=str(tmp_path / "policy.py"), admission=str(tmp_path / "rule.py"))


def test_sessions_that_no_client_names(workload, tmp_path):
    calls, _, _ = workload
    spread = [replace(call, session=None, hint=None, arrival_us=index * 10**7) for index, call in enumerate(calls)]
    expected = simulated(trace_of_calls(spread, tmp_path), tmp_path, capacity=CAPACITY, policy="hazard")
    outcomes = Engine(CAPACITY, plugin={"policy": "hazard"}).play(spread)
    assert [outcome.hit_tokens for outcome in outcomes] == expected.hit_tokens.tolist()


@pytest.mark.parametrize("async_scheduling", [False, True])
def test_lru_equals_stock_vllm(workload, under_lru, tmp_path, async_scheduling):
    calls = in_closed_loop(workload[0], under_lru)
    # Unlike `lru`, this one does name every victim.
    (tmp_path / "imitation.py").write_text("def priority(leaf):\n    return leaf.recency\n")
    stock = Engine(CAPACITY, async_scheduling=async_scheduling, **LIMITS).play(calls)
    for policy in ("lru", str(tmp_path / "imitation.py")):
        engine = Engine(CAPACITY, plugin={"policy": policy}, async_scheduling=async_scheduling, **LIMITS)
        assert engine.play(calls) == stock
    assert engine.scheduler.counters.totals[Metric.EVICTED_BLOCKS] > CAPACITY


@pytest.fixture(scope="module")
def longer_workload(tmp_path_factory):
    """Enough tokens that one request's luck moves the hit rate by less than the 0.1 points that are allowed."""
    calls = conversations(sessions=24, turns=16, longest_answer=24, mean_gap_seconds=30)
    folder = tmp_path_factory.mktemp("longer")
    return calls, trace_of_calls(calls, folder), folder


@pytest.mark.parametrize(
    "settings",
    [{"policy": "lru"}, {"policy": "s3fifo"}, {"policy": "adaptive"}, {"admission": "session-gate"}],
    ids=str,
)
def test_the_asynchronous_scheduler(longer_workload, settings):
    expected, outcomes, _ = compare(longer_workload, async_scheduling=True, **settings)
    gap = sum(outcome.hit_tokens for outcome in outcomes) - expected.hit_tokens.sum()
    assert abs(gap) / expected.input_tokens.sum() < 0.001
