"""Models with window or recurrent layers, in a replay and in the commands that build on it."""

import csv
import math
from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, TIMING, hits_of, one_by_one, replay_of, small_traces, trace_of
from hypothesis import given, settings
from hypothesis import strategies as st
from slow_model import SlowHybridCache

import kvsim
from kvsim.analysis.levers import LEVERS
from kvsim.errors import KvsimError
from kvsim.models.layout import CacheLayout
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload

GOLDEN = ROOT / "tests" / "golden"
# Blocks are so large that a prefill chunk ends within a short chain, and not always at the end of a block.
BLOCK_SIZE = 3000
RECURRENT_LAYOUT = CacheLayout(1, 1, 1, 1)
layouts = st.builds(
    lambda slots, width: CacheLayout(BLOCK_SIZE, 1, 1, slots, width * BLOCK_SIZE), st.integers(1, 3), st.integers(0, 3)
)
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def trace(agents):
    return agents.head(250)


@settings(max_examples=150)
@given(small_traces(), layouts, st.integers(1, 40), st.integers(0, 3), st.sampled_from([math.inf, math.inf, 2]))
def test_lru_block_by_block(requests, layout, capacity, interval, ttl):
    trace = trace_of(requests, BLOCK_SIZE)
    # Two prompts in three get a token more, so that they do not end with a full block.
    trace = replace(trace, input_tokens=trace.input_tokens + (np.arange(len(trace)) % 3 > 0))
    expected = SlowHybridCache(requests, trace.input_tokens.tolist(), capacity, layout, interval, ttl).run()
    rules = {"layout": layout, "interval": interval * BLOCK_SIZE, "ttl": ttl}
    result = replay_of(trace, "lru", capacity, record=True, **rules)
    assert (result.hit_blocks.tolist(), result.references_left) == (expected, 0)
    assert hits_of(trace, lambda leaf: leaf.recency, capacity, **rules) == expected


def test_a_shared_prompt_hits_from_its_third_use():
    assert hits_of(one_by_one("abcxx abcyy abczz"), "lru", None, layout=RECURRENT_LAYOUT) == [0, 0, 3]


def test_ample_room_gives_the_hits_of_vllm():
    rows = [row for row in csv.DictReader((GOLDEN / "hybrid.csv").read_text().splitlines()) if row["room"] == "ample"]
    assert rows
    for row in rows:
        model = {"model": GOLDEN / row["model"], "prefix_cache_retention_interval": int(row["retention_interval"])}
        result = kvsim.run(GOLDEN / row["trace"], "lru", f"{row['capacity_bytes']}B", jobs=1, **model).iloc[0]
        assert result["capacity_blocks"] == int(row["capacity_blocks"])
        assert abs(result["hit_tokens"] - int(row["hit_tokens"])) <= 0.002 * int(row["input_tokens"]), row


def test_the_ceiling_has_the_same_rules_and_belady_is_no_bound(trace):
    result = kvsim.run(trace, "lru,fifo,belady", "10GiB,inf", model="qwen3.5-27b", jobs=1, compile=False)
    unlimited = result["computed_tokens"].iloc[-1]
    assert result["recomputed_tokens"].tolist() == (result["computed_tokens"] - unlimited).clip(lower=0).tolist()
    assert result["recomputed_tokens"][0] > 0 and result.attrs["block_size"] > trace.block_size
    assert "no bound" in result.attrs["belady_caveat"]
    assert "belady_caveat" not in kvsim.run(trace, "lru", "inf", model="llama-3.1-70b").attrs


def test_the_curve_is_a_replay_at_each_size(trace):
    curve = kvsim.curve(trace, "2000,6000", target=0.5, model="gpt-oss-120b")
    sizes = [2000, 6000, curve.attrs["target_capacity_blocks"]]
    replayed = kvsim.run(trace, "lru", sizes, model="gpt-oss-120b", hold="none", jobs=1)
    assert curve["lru_hit_blocks"].tolist() == replayed["hit_blocks"].tolist()[:2]
    assert replayed["block_hit_rate"].iloc[-1] >= 0.5


@pytest.mark.parametrize("limits", [{"capacity": 5000}, {"capacity": 5000, "ttl": 20}, {"capacity": "inf", "ttl": 20}])
def test_a_missing_checkpoint_is_a_cause_and_the_interval_a_lever(trace, limits):
    result = kvsim.diagnose(trace, model="gpt-oss-120b", **limits).findings
    causes = result["causes"]
    assert sum(causes.values()) == result["computed_tokens"] and min(causes.values()) >= 0
    assert causes["no_checkpoint"] > 0
    if limits["capacity"] == "inf":
        assert causes["expired"] == result["recomputed_tokens"] > 0
        (lever,) = (row for row in result["levers"] if row["lever"] == "retention_interval")
        changed = kvsim.run(
            trace, "ttl:seconds=20", "inf", model="gpt-oss-120b", prefix_cache_retention_interval=lever["setting"]
        )
        assert changed["computed_tokens"][0] == result["computed_tokens"] - lever["saved_tokens"]
        assert changed.attrs["prefix_cache_retention_interval"] == lever["setting"]
        assert "--prefix-cache-retention-interval" in changed.attrs["flags"]


def test_explain_accounts_for_every_missed_block(trace):
    causes = set()
    for request in range(0, len(trace), 6):
        result = kvsim.explain(trace, capacity=5000, request=request, model="gemma-3-27b")
        edges = [result.attrs["hit_blocks"], *result["stop"]]
        assert edges == [*result["start"], result.attrs["blocks"]]
        causes |= set(result["cause"])
    assert {"no_checkpoint", "lost_checkpoint", "evicted"} <= causes


def test_a_sweep_tells_intervals_and_types_of_cache_apart(tmp_path):
    source = "synthetic:sessions=4,requests=10"
    grid = {"model": "gpt-oss-120b", "kv_dtype": ["bf16", "fp8"], "prefix_cache_retention_interval": [0, 512]}
    for model, interval in (("gpt-oss-120b", [0, 512]), ("llama-3.1-8b", [0])):
        grid |= {"model": model, "prefix_cache_retention_interval": interval}
        rows = kvsim.sweep(
            {"traces": [source], "policies": ["lru"], "capacities": ["8GiB"], **grid},
            out=tmp_path / f"{model}.parquet",
            jobs=1,
        )
        for row in rows.to_dict("records"):
            alone = kvsim.run(source, "lru", "8GiB", **{name: row[name] for name in grid}).iloc[0]
            assert (row["capacity_blocks"], row["hit_blocks"]) == (alone["capacity_blocks"], alone["hit_blocks"])


def test_an_interval_needs_a_hybrid_model(trace):
    with pytest.raises(KvsimError, match="window or recurrent"):
        kvsim.run(trace, prefix_cache_retention_interval=1024)


@pytest.mark.parametrize("model", ["qwen3.5-27b", "gpt-oss-120b", "deepseek-v3.2"])
def test_an_fp8_cache_has_the_same_bytes(trace, model):
    setup = Setup(model=model, kv_dtype="bf16", gpu="h200", capacity="40GiB", host_memory="200GiB")
    if model == "qwen3.5-27b":
        # Only an older vLLM takes an interval for this model, so its step times stand for the GPU.
        setup = replace(setup, prefix_cache_retention_interval=832, gpu=None, timing=TIMING)
    today = Scenario.of(Workload(trace), setup)
    (change,) = LEVERS["fp8_kv"].changes(today)
    fp8 = Scenario.of(Workload(trace), setup.changed(change.settings))
    assert fp8.layout.slot_bytes / fp8.layout.block_size < today.layout.slot_bytes / today.layout.block_size
    assert fp8.engine.capacity * fp8.layout.slot_bytes == pytest.approx(40 * 2**30, rel=0.01)
    assert fp8.engine.tiers[0].blocks * fp8.layout.host_slot_bytes == pytest.approx(200 * 2**30, rel=0.01)
