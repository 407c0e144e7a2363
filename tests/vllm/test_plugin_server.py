"""The guide's loop against one real `vllm serve`: deploy, record, and read the recording back."""

import json
import math
import re
import time
from dataclasses import replace

import pytest
import requests
from workloads import conversations, simulated

import kvsim

CAPACITY = 150
RULE = """
from kvsim import Admission

class HoldsForTheHint(Admission):
    def choose(self, waiting, replica):
        due = waiting[0].arrival + (waiting[0].hint or 0)
        return waiting[0] if replica.now >= due else due
"""
# It is compiled, since it asks to be.
POLICY = """
from kvsim import Policy

class MostRecentFirst(Policy):
    compile_above = 0

    def priority(self, leaf):
        return -leaf.recency
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deployed")
    (folder / "rule.py").write_text(RULE)
    (folder / "policy.py").write_text(POLICY)
    return folder


@pytest.fixture(scope="module")
def server(start_server, folder):
    settings = {name: str(folder / file) for name, file in [("policy", "policy.py"), ("admission", "rule.py")]}
    settings["trace"] = str(folder / "trace.jsonl")
    flags = ("--scheduler-cls", "kvsim.vllm.Scheduler", "--additional-config", json.dumps({"kvsim": settings}))
    return start_server(*flags, "--max-model-len", 2048, capacity=CAPACITY, environment={"KVSIM_CACHE": str(folder)})


def counter(server, name):
    return float(re.search(rf"^kvsim:{name}_total{{.*}} (.*)$", server.get("/metrics").text, re.MULTILINE)[1])


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_recording_replays_to_the_servers_own_hits(server, folder, cli):
    # The policy was compiled before the server took any request.
    assert list((folder / "kvsim-policies").glob("*/__pycache__/*.nbi"))
    calls = conversations(sessions=8, turns=10, longest_answer=40, mean_gap_seconds=5)
    cached_tokens = [server.complete(call) for call in calls]
    path = folder / "trace.jsonl"
    wait_for(lambda: path.read_text().count("\n") == len(calls))

    trace = kvsim.load(path)
    assert trace.reported_hit_tokens.tolist() == cached_tokens
    assert trace.output_tokens.tolist() == [len(call.answer) for call in calls]
    assert trace.sessions == 8
    assert ((trace.ttft > 0) & (trace.ttft <= trace.duration)).all()
    # Slowed down, so that simulated requests run one at a time as the real ones did.
    settings = {"capacity": CAPACITY, "speedup": 1e-3}
    assert simulated(trace, folder, policy=str(folder / "policy.py"), **settings).hit_tokens.tolist() == cached_tokens
    assert simulated(trace, folder, **settings).hit_tokens.tolist() != cached_tokens
    assert cli.json("diagnose", path, "--capacity", CAPACITY)["computed_tokens"] > 0

    assert counter(server, "requests") == len(calls)
    assert counter(server, "evicted_blocks") > 0
    assert counter(server, "policy_failures") == counter(server, "mismatched_hits") == 0


def test_a_rule_is_woken_at_the_time_that_it_named_and_an_abort_frees_the_queue(server):
    (call,) = conversations(sessions=1, turns=2, longest_answer=1, mean_gap_seconds=1, seed=1)[:1]
    started = time.monotonic()
    server.complete(replace(call, hint=0.3))
    assert time.monotonic() - started >= 0.3

    held = {"prompt": call.prompt, "max_tokens": 1, "vllm_xargs": {"kvsim_hint": 1e6}}
    with pytest.raises(requests.Timeout):
        requests.post(server.url + "/v1/completions", json=held, timeout=1)
    assert server.complete(call) > 0
    server.post("/reset_prefix_cache")
    assert server.complete(call) == 0
    assert counter(server, "admission_failures") == counter(server, "internal_failures") == 0


def test_a_client_cannot_name_a_policy_or_a_file(server, folder):
    xargs = {"kvsim": "belady", "policy": "./evil.py", "trace": str(folder / "stolen"), "kvsim_hint": math.nan}
    body = json.dumps({"prompt": [1000] * 40, "max_tokens": 1, "vllm_xargs": xargs, "session_id": "../" * 10**5})
    headers = {"Content-Type": "application/json"}
    assert requests.post(server.url + "/v1/completions", data=body, headers=headers, timeout=600).ok
    assert not (folder / "stolen").exists()
    assert counter(server, "policy_failures") == counter(server, "internal_failures") == 0
