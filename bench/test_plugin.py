"""What the plug-in costs a server: the scheduler's time, memory, and the hits that its horizon gives up."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import kvsim
from kvsim.ingest.datasets import manifest
from kvsim.policy.loader import builtin, named_policies
from kvsim.vllm.counters import Metric
from kvsim.vllm.served_policy import HORIZON_BLOCKS, HORIZON_REQUESTS, ServedPolicy

HERE = Path(__file__).parent
VLLM_TESTS = HERE.parent / "tests" / "vllm"
# Large blocks make the replay quick. The horizon is scaled to hold as many tokens as with vLLM's blocks of 16.
BLOCK_SIZE = 512
CAPACITY = 6250


def test_the_schedulers_time(report):
    python = Path(os.environ.get("KVSIM_VLLM_ENV", HERE.parent / ".venv-vllm")) / "bin" / "python"
    if not python.exists():
        pytest.skip("needs vLLM: run `make setup-vllm`")
    path = os.pathsep.join(map(str, [VLLM_TESTS / "environment", VLLM_TESTS, VLLM_TESTS.parent]))
    output = subprocess.check_output([python, HERE / "plugin_overhead.py"], env=os.environ | {"PYTHONPATH": path})
    for kind, seconds in json.loads(output.splitlines()[-1]).items():
        stock = seconds.pop("stock")
        for job, with_plugin in seconds.items():
            work = f"vLLM's scheduler with the plug-in {job}, 100,000 tokens: {kind}"
            report(work, with_plugin, stock, at_most=1.5 if kind == "cold" else 1.1)


@pytest.mark.parametrize(
    ("policy", "admission", "counts"),
    [("adaptive", "fcfs", (10**6, 10**7)), ("lru", "session-gate", (5 * 10**5, 10**6))],
)
def test_memory(report, policy, admission, counts):
    def peak_megabytes(*counts):
        command = [sys.executable, HERE / "endless_server.py", policy, admission, *map(str, counts)]
        # Through a shell, which forks it afresh: a direct child would start with this process's peak memory.
        return json.loads(subprocess.check_output(["sh", "-c", '"$@"; exit', "sh", *command]))

    # This compiles the policy, which would otherwise set the peak.
    peak_megabytes(1)
    fewer, more = peak_megabytes(*counts)
    work = f"the plug-in's memory after {counts[1]:,} requests, beside {counts[0]:,}: {policy}, {admission}"
    report(work, more, fewer, at_most=1.1, unit="MB")


@pytest.fixture(scope="module")
def claude_code():
    """The trace, and each request's list of block hashes."""
    if not manifest()["claude-code"].at_hand:
        pytest.skip("needs claude-code: run `make data`")
    trace = kvsim.load("claude-code", block_size=BLOCK_SIZE)
    block_ids = list(trace.whole_chains.block_ids())
    num_blocks = 1 + max(ids.max(initial=0) for ids in block_ids)
    hash_of = np.array([block.to_bytes(8) for block in range(num_blocks)], object)
    return trace, [hash_of[ids].tolist() for ids in block_ids]


def hit_points(trace, prompts, policy, capacity, **horizon):
    """Return the percentage of the tokens that a mirror hits, serving one request at a time."""
    served = ServedPolicy(factory=builtin(policy), block_size=BLOCK_SIZE)
    mirror = served.mirror(capacity, **horizon)
    columns = (trace.arrival, trace.session, trace.agent, trace.input_tokens, trace.output_tokens)
    num_hit = 0
    for hashes, arrival, session, agent, input_tokens, output_tokens in zip(prompts, *columns, strict=True):
        mirror.advance(arrival)
        entry = mirror.add(hashes, len(hashes), input_tokens)
        entry.describe(session, agent, None)
        mirror.hold(entry, len(hashes), len(hashes), len(hashes))
        mirror.finish(entry, hashes, output_tokens)
        mirror.victims.clear()
        num_hit += entry.num_hit
    assert not served.counters.totals[Metric.POLICY_FAILURES]
    return 100 * num_hit * BLOCK_SIZE / trace.input_tokens.sum()


@pytest.mark.parametrize("policy", [name for name in named_policies() if not builtin(name).offline])
def test_hits_lost_to_the_horizon(claude_code, report, policy):
    # Any change reshuffles the random policy's choices, so its loss is a mean over caches of nearly the same size.
    capacities = range(CAPACITY, CAPACITY + (12 if policy == "random" else 1))

    def mean_points(**horizon):
        return np.mean([hit_points(*claude_code, policy, capacity, **horizon) for capacity in capacities])

    endless = mean_points(horizon_requests=2**60, horizon_blocks=2**60)
    lost = endless - mean_points(horizon_requests=HORIZON_REQUESTS, horizon_blocks=HORIZON_BLOCKS * 16 // BLOCK_SIZE)
    report(
        f"hits that {policy} loses to the horizon, of {endless:.1f}, beside 0.1", lost, 0.1, at_most=1, unit="points"
    )
