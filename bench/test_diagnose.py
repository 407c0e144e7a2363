"""A whole diagnosis, once the trace is loaded, beside one replay by kvcache-simulator; and what a service adds."""

import statistics
import subprocess
import sys
import time

import pytest
from kvcache_sim.calculator import calculate_cache_size, load_models_data, models_by_id

from kvsim.diagnosis.findings import run_diagnosis
from kvsim.models.config import find_model, presets
from kvsim.replay.measures import ReplayScenario

PEER_MODELS = models_by_id(load_models_data())


@pytest.mark.parametrize("name", sorted(set(presets()) & set(PEER_MODELS)))
def test_same_bytes_a_token_as_kvcache_simulator(name):
    model = find_model(name, "bf16")
    if "compressed" in model.shape.layer_kinds:
        pytest.skip("the peer counts compressed entries alone, without the window that every layer writes")
    theirs = calculate_cache_size(PEER_MODELS[name], tokens=1024, precision="bf16_fp16")
    # An engine keeps an index key in 132 B whatever the cache's type, and the peer in 128 numbers of that type.
    smaller_keys = (2 * 128 - 132) * model.shape.layer_kinds.get("index", 0)
    assert model.written_bytes_per_token == theirs.bytes_per_token - smaller_keys


@pytest.mark.usefixtures("one_core")
@pytest.mark.parametrize(("capacity", "ttl"), [(50_000, 300), (None, None)])
def test_diagnosis(in_turns, peers, report, capacity, ttl):
    peer = peers("claude-code")

    def diagnose():
        # A copy, so that nothing worked out in an earlier round is left on the trace.
        return run_diagnosis(ReplayScenario.of(peer.trace.take(slice(None))), capacity, ttl)

    ours, theirs, _ = in_turns(diagnose, peer.timers("lru", 50_000), turns=5, rounds_a_turn=1)
    where = f"at {capacity:,} with a TTL" if capacity else "at every size"
    report(f"diagnose all of claude-code {where}", ours, theirs, at_least=1)


def test_diagnosis_of_a_service(peers, report):
    """Whole commands, after a first run of each has parsed and compiled."""
    peers("claude-code")
    service = "--model llama-3.1-70b --gpu h100 --tensor-parallel-size 8 --agents 16"
    seconds = {service: [], "--capacity 50000 --ttl 300": []}
    for _ in range(4):
        for options, times in seconds.items():
            started = time.perf_counter()
            command = [sys.executable, "-m", "kvsim", "diagnose", "claude-code", *options.split()]
            subprocess.run(command, check=True, capture_output=True)
            times.append(time.perf_counter() - started)
    ours, cache_alone = (statistics.median(times[1:]) for times in seconds.values())
    report("diagnose claude-code on 8 GPUs, beside the cache alone", ours, cache_alone, at_most=3)
