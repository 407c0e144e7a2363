"""Whatever a policy or a client does, vLLM with the plug-in serves every request, and keeps tenants apart."""

import logging
import math
import random
from dataclasses import replace

import pytest
import vllm
from virtual_clock import Engine
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.v1.request import RequestStatus
from workloads import Call, conversations

import kvsim
import kvsim.vllm
from kvsim.vllm.counters import Metric, logger

CAPACITY = 130
LIMITS = {"max_num_batched_tokens": 128, "max_num_seqs": 16}
CALLS = conversations(sessions=12, turns=8, longest_answer=40, mean_gap_seconds=0.8)
FAILURES = (Metric.POLICY_FAILURES, Metric.ADMISSION_FAILURES, Metric.INTERNAL_FAILURES)


def failures(engine):
    return [engine.scheduler.counters.totals[metric] for metric in FAILURES]


@pytest.fixture
def errors():
    """A function that returns the errors that the plug-in has logged."""
    records = []

    # A filter, since the first engine in a process sets up vLLM's logging anew, and so removes any handler.
    def keep(record):
        records.append(record)
        return True

    logger.addFilter(keep)
    yield lambda: [record.getMessage() for record in records if record.levelno >= logging.ERROR]
    logger.removeFilter(keep)


def finish_all(engine):
    while engine.scheduler.has_requests():
        if not engine.step():
            engine.now_us += 10**6


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def priority(leaf):\n    return leaf.recency / (leaf.last.index < 30)\n", "line 2"),
        ("def priority(leaf):\n    return leaf.recency if leaf.last.index < 30 else float('nan')\n", "NaN"),
        (
            "import kvsim\nclass InUse(kvsim.Policy):\n"
            "    def on_arrival(self, request):\n        self.latest = request\n"
            "    def choose(self):\n        return self.latest.leaf\n",
            "it chose node",
        ),
    ],
    ids=["raises", "NaN", "a block in use"],
)
def test_a_failing_policy_gives_way_to_lru(tmp_path, errors, source, cause):
    (tmp_path / "mine.py").write_text(source)
    calls = [replace(call, answer=call.answer[:1]) for call in CALLS]
    engine = Engine(CAPACITY, plugin={"policy": str(tmp_path / "mine.py")}, **LIMITS)
    assert engine.play(calls) == Engine(CAPACITY, **LIMITS).play(calls)
    assert failures(engine) == [1, 0, 0]
    (error,) = errors()
    assert cause in error


def test_a_failing_rule_gives_way_to_the_order_of_arrival(tmp_path, errors):
    (tmp_path / "mine.py").write_text(
        "def choose(waiting, replica):\n    return waiting[0 if replica.now < 2 else 99]\n"
    )
    engine = Engine(CAPACITY, plugin={"admission": str(tmp_path / "mine.py")}, **LIMITS)
    assert engine.play(CALLS) == Engine(CAPACITY, **LIMITS).play(CALLS)
    assert failures(engine) == [0, 1, 0]
    (error,) = errors()
    assert "IndexError" in error


def test_a_fault_in_the_plugin_itself_leaves_vllm_serving(errors):
    engine = Engine(CAPACITY, plugin={"policy": "lfu", "admission": "session-gate"}, **LIMITS)
    for call in CALLS[:20]:
        engine.add(call)
    engine.step()
    engine.scheduler.tracker.finish = None
    finish_all(engine)
    assert all(outcome.finish_us for outcome in engine.outcomes.values())
    assert failures(engine) == [0, 0, 1]
    assert len(errors()) == 1


@pytest.mark.parametrize("async_scheduling", [False, True])
@pytest.mark.parametrize(("policy", "admission"), [("session", "session-gate"), ("ttl:seconds=0", "working-set")])
def test_aborts_resets_and_odd_requests_leave_every_block_in_order(policy, admission, async_scheduling):
    plugin = {"policy": policy, "admission": admission}
    engine = Engine(CAPACITY, plugin=plugin, async_scheduling=async_scheduling, **LIMITS)
    scheduler = engine.scheduler
    block_tables = scheduler.kv_cache_manager.coordinator.single_type_managers[0]
    generator = random.Random(0)
    aborted = set()
    for call in CALLS * 2:
        if generator.random() < 0.15:
            # It may read nothing from the cache, so vLLM holds its blocks twice.
            parameters = SamplingParams(max_tokens=3, ignore_eos=True, skip_reading_prefix_cache=True)
            engine.add(call, sampling_params=parameters)
        else:
            engine.add(call)
        for _ in range(generator.randrange(20)):
            engine.step()
            # No block that a request uses has lost its place in the cache.
            for request_id, num_cached in block_tables.num_cached_block.items():
                assert all(block.block_hash for block in block_tables.req_to_blocks[request_id][:num_cached])
        if scheduler.requests and generator.random() < 0.3:
            request_id = generator.choice(list(scheduler.requests))
            scheduler.finish_requests(request_id, RequestStatus.FINISHED_ABORTED)
            aborted.add(request_id)
        if generator.random() < 0.05:
            scheduler.reset_prefix_cache(reset_running_requests=generator.random() < 0.5)
    finish_all(engine)
    assert {request_id for request_id, outcome in engine.outcomes.items() if outcome.finish_us is None} == aborted
    assert failures(engine) == [0, 0, 0]
    assert scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == scheduler.tracker.gpu.available == CAPACITY
    assert not scheduler.tracker.requests


def test_after_a_reset_the_server_is_as_new():
    engine = Engine(CAPACITY, plugin={"policy": "s3fifo"}, **LIMITS)
    first = engine.play(CALLS)
    assert engine.scheduler.reset_prefix_cache()
    assert [outcome.hit_tokens for outcome in engine.play(CALLS)] == [outcome.hit_tokens for outcome in first]


def test_a_request_that_vllm_puts_aside_holds_up_no_other():
    engine = Engine(CAPACITY, plugin={"admission": "session-cap"}, **LIMITS)
    blocked = engine.add(CALLS[0])
    other = engine.add(CALLS[1])
    # As while its grammar is being compiled.
    engine.scheduler._handle_blocked_waiting_request = lambda request: request.request_id != blocked
    for _ in range(100):
        engine.step()
    assert engine.outcomes[other].finish_us
    assert engine.outcomes[blocked].first_token_us is None
    del engine.scheduler._handle_blocked_waiting_request
    finish_all(engine)
    assert engine.outcomes[blocked].finish_us
    assert failures(engine) == [0, 0, 0]


def test_no_request_hits_across_a_salt_or_an_adapter():
    engine = Engine(CAPACITY, plugin={"policy": "adaptive", "admission": "longest-prefix"})
    call = Call(prompt=list(range(1000, 1100)), answer=[7], session="the same")
    tenants = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"lora_request": LoRARequest("first", 1, "first")},
        {"lora_request": LoRARequest("second", 2, "second")},
    ]
    for fields in tenants * 2:
        engine.add(call, **fields)
        finish_all(engine)
    assert [outcome.hit_tokens for outcome in engine.outcomes.values()] == [0] * 5 + [96] * 5
    assert engine.scheduler.counters.totals[Metric.MISMATCHED_HITS] == 0


@pytest.mark.parametrize("policy", ["adaptive", "trust-hint"])
def test_senseless_hints_and_ids_count_as_none(policy):
    nonsense = [math.nan, -1.0, "./evil.py", [1, 2]]
    calls = [
        replace(call, session=call.session + "x" * 10**6, hint=nonsense[index % 4], agent=[index])
        for index, call in enumerate(CALLS)
    ]
    engine = Engine(CAPACITY, plugin={"policy": policy}, **LIMITS)
    assert engine.play(calls) == Engine(CAPACITY, plugin={"policy": policy}, **LIMITS).play(CALLS)
    assert failures(engine) == [0, 0, 0]


@pytest.mark.parametrize(
    ("plugin", "arguments", "reason"),
    [
        ({"policy": "belady"}, {}, "reads the future"),
        ({"policy": "adaptve"}, {}, "Did you mean adaptive"),
        ({"polcy": "lfu"}, {}, "Did you mean policy"),
        ({"policy": 3}, {}, "Expected `str`"),
        ({"admission": "./missing.py"}, {}, "no such admission rule file"),
        ({"policy": "lfu"}, {"additional_config": {"sliding_window": 64}, "max_model_len": 256}, "a hybrid model"),
        ({"policy": "lfu"}, {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"policy": "lfu"}, {"enable_prefix_caching": False}, "needs prefix caching"),
        ({"admission": "session-gate"}, {"scheduling_policy": "priority"}, "would both order the queue"),
        (None, {"scheduler_cls": "kvsim.vllm.Scheduler"}, "needs its settings"),
    ],
)
def test_what_it_cannot_handle_is_refused_at_start_up(plugin, arguments, reason):
    with pytest.raises(kvsim.KvsimError, match=reason):
        Engine(CAPACITY, plugin=plugin, **arguments)


def test_an_untested_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with pytest.raises(kvsim.KvsimError, match=r"tested only with vLLM 0\.36, and this is 0\.37\.0"):
        Engine(CAPACITY, plugin={})


def test_a_hybrid_model_can_be_recorded(tmp_path):
    path = tmp_path / "trace.jsonl"
    engine = Engine(
        4 * CAPACITY, plugin={"trace": str(path)}, additional_config={"sliding_window": 64}, max_model_len=2048
    )
    outcomes = engine.play(CALLS)
    engine.scheduler.shutdown()
    trace = kvsim.load(path)
    assert trace.reported_hit_tokens.tolist() == [outcome.hit_tokens for outcome in outcomes]
    assert trace.input_tokens.tolist() == [len(call.prompt) for call in CALLS]
