"""Unmodified vLLM gives the hits that `simulate` says, and its log is read rightly."""

import json
from collections import Counter
from dataclasses import replace

import pytest
from virtual_clock import Engine
from workloads import Call, conversations, simulated, trace_of_calls

import kvsim

CAPACITY = 150
# The recipe in docs/capture.md.
CAPTURE_FLAGS = ("--enable-log-requests", "--enable-log-outputs", "--logging-config.formatter", "json")
CAPTURE_ENVIRONMENT = {"VLLM_LOGGING_LEVEL": "DEBUG"}


@pytest.fixture(scope="module")
def server(start_server):
    return start_server(*CAPTURE_FLAGS, "--max-model-len", 2048, capacity=CAPACITY, environment=CAPTURE_ENVIRONMENT)


def test_a_real_servers_cached_tokens_equal_the_simulated_hits(server, tmp_path):
    calls = conversations(sessions=8, turns=10, longest_answer=1, mean_gap_seconds=5)
    one_at_a_time = [replace(call, arrival_us=index * 10**7) for index, call in enumerate(calls)]
    trace = trace_of_calls(one_at_a_time, tmp_path)
    expected = simulated(trace, tmp_path, capacity=CAPACITY).hit_tokens

    server.post("/reset_prefix_cache")
    assert [server.complete(call) for call in calls] == expected.tolist()
    # The cache was too small to keep everything, so the order of eviction mattered.
    assert 0 < expected.sum() < simulated(trace, tmp_path, capacity=100 * CAPACITY).hit_tokens.sum()


def test_a_real_server_reuses_answers_as_simulated(server, tmp_path):
    calls = conversations(sessions=10, turns=6, longest_answer=60, mean_gap_seconds=5, seed=1)
    one_at_a_time = [replace(call, arrival_us=index * 10**7) for index, call in enumerate(calls)]
    trace = trace_of_calls(one_at_a_time, tmp_path)
    expected = simulated(trace, tmp_path, capacity=CAPACITY).hit_tokens

    server.post("/reset_prefix_cache")
    assert [server.complete(call) for call in calls] == expected.tolist()
    assert simulated(trace, tmp_path, capacity=CAPACITY, output_reuse=False).hit_tokens.sum() < expected.sum()
    assert expected.sum() < simulated(trace, tmp_path, capacity=100 * CAPACITY).hit_tokens.sum()


@pytest.mark.parametrize("mean_gap_seconds", [0.3, 1.5])
def test_concurrent_requests_with_answers_get_the_simulated_hits_and_times(mean_gap_seconds, tmp_path):
    calls = conversations(sessions=10, turns=6, longest_answer=80, mean_gap_seconds=mean_gap_seconds)
    # An agent cannot send an answer back before it has been written.
    turns = Counter()
    for call in calls:
        call.arrival_us += turns[call.session] * 4 * 10**6
        turns[call.session] += 1
    calls.sort(key=lambda call: call.arrival_us)
    limits = {"max_num_batched_tokens": 256, "max_num_seqs": 16}
    trace = trace_of_calls(calls, tmp_path)
    expected = simulated(trace, tmp_path, capacity=2 * CAPACITY, **limits)

    outcomes = Engine(2 * CAPACITY, **limits).play(calls)
    assert [outcome.hit_tokens for outcome in outcomes] == expected.hit_tokens.tolist()
    assert [outcome.finish_us for outcome in outcomes] == expected.finish_us.tolist()
    without_reuse = simulated(trace, tmp_path, capacity=2 * CAPACITY, output_reuse=False, **limits)
    assert without_reuse.hit_tokens.sum() < expected.hit_tokens.sum()


def test_concurrent_requests_get_the_simulated_hits_and_times(tmp_path):
    calls = conversations(sessions=12, turns=10, longest_answer=1, mean_gap_seconds=0.05)
    limits = {"max_num_batched_tokens": 256, "max_num_seqs": 16}
    expected = simulated(trace_of_calls(calls, tmp_path), tmp_path, capacity=CAPACITY, **limits)

    outcomes = Engine(CAPACITY, **limits).play(calls)
    assert [outcome.hit_tokens for outcome in outcomes] == expected.hit_tokens.tolist()
    assert [outcome.finish_us for outcome in outcomes] == expected.finish_us.tolist()


def test_a_servers_log_shows_how_much_of_each_answer_came_back(server, tmp_path):
    start = len(server.log.read_text())
    server.post("/reset_prefix_cache")
    cached_tokens = []
    for session, num_repeated in enumerate((100, 60, 0)):
        answer = list(range(2000, 2100))
        first = Call(prompt=list(range(3000 + session, 3090 + session)), answer=answer)
        second = replace(first, prompt=[*first.prompt, *answer[:num_repeated], *range(4000, 4150)])
        cached_tokens += [server.complete(first), server.complete(second)]

    log = tmp_path / "vllm.log"
    log.write_text(server.log.read_text()[start:])
    assert cached_tokens == [0, 176, 0, 144, 0, 80]
    assert kvsim.run(log, policy="lru", capacity="inf").hit_tokens.item() == sum(cached_tokens)


def test_the_capture_recipe_gives_a_log_that_is_read_rightly(server, cli):
    num_earlier_requests = server.log.read_text().count("Received request ")
    server.post("/reset_prefix_cache")
    messages = [{"role": "system", "content": "You review changes to a build system, and answer briefly. " * 6}]
    usages = []

    def chat(**fields):
        reply = server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 5, **fields})
        if fields.get("stream"):
            last_event = reply.text.split("data: ")[-2]
            usages.append(json.loads(last_event)["usage"])
        else:
            usages.append(reply.json()["usage"])

    messages.append({"role": "user", "content": 'Why does the "Arm" build fail?\nIt’s been so since Monday. ' * 4})  # noqa: RUF001
    chat()
    messages.append({"role": "assistant", "content": "Compare the lock files."})
    messages.append({"role": "user", "content": "They are the same. " * 10})
    chat(stream=True, stream_options={"include_usage": True}, max_tokens=9)
    chat(cache_salt="another tenant")

    assert cli.json("inspect", server.log)["requests"] == num_earlier_requests + 3
    trace = kvsim.load(server.log)
    assert trace.input_tokens[-3:].tolist() == [usage["prompt_tokens"] for usage in usages]
    assert trace.output_tokens[-3:].tolist() == [5, 9, 5]
    cached_tokens = [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages]
    assert (trace.whole_chains.reuse.seen_blocks[-3:] * trace.block_size).tolist() == cached_tokens
    assert cached_tokens[1] > 0
    assert trace.session[-3] == trace.session[-2] != trace.session[-1]
