"""Curves, units, models and concurrency."""

import json

import numpy as np
import pytest
from helpers import hits_of, small_traces, trace_of
from hypothesis import given
from hypothesis import strategies as st

import kvsim
from kvsim.analysis.stack import LruCurve
from kvsim.errors import KvsimError
from kvsim.models.config import find_model, presets
from kvsim.replay.measures import ReplayScenario
from kvsim.replay.schedule import Schedule
from kvsim.settings import ReplayOptions

SMALL = "synthetic:sessions=60,requests=20,requests_spread=0.5,away=0"


@given(small_traces(), st.integers(0, 3))
def test_the_curve_equals_the_replay_at_every_size(requests, skip):
    trace = trace_of(requests)
    curve = LruCurve.of(Schedule(trace), min(skip, len(requests)))
    for size in range(1, 25):
        assert curve.hit_blocks(size) == sum(hits_of(trace, "lru", size, hold="none")[skip:])


def test_the_size_that_reaches_a_target_is_the_least(cli, tmp_path):
    found = cli.json("curve", SMALL, "--target", "80%", "--plot", tmp_path / "curve.svg")
    size = found["target_capacity_blocks"]
    below, at = kvsim.run(SMALL, "lru", [size - 1, size], hold="none")["block_hit_rate"]
    assert below < 0.8 <= at
    ceiling = found["ceiling_block_hit_rate"]
    assert all(row["lru_block_hit_rate"] <= row["belady_block_hit_rate"] <= ceiling for row in found["curve"])
    assert "No cache hits 99.9%" in cli.output("curve", SMALL, "--target", 0.999)


@pytest.mark.parametrize(
    ("text", "blocks"),
    [
        ("8000", 8000),
        ("50k", 50_000),
        ("1e4", 10_000),
        ("2M-tokens", 31_250),
        ("100 tokens", 1),
        ("80GiB", 4096),
        ("80GB", 3814),
    ],
)
def test_capacities_in_any_unit(agents, text, blocks):
    assert ReplayScenario.of(agents, ReplayOptions(model="llama-3.1-70b")).capacity(text) == blocks


@pytest.mark.parametrize(
    ("text", "message"), [("80GiB", "needs --model"), ("1.5", "whole"), ("9-tokens", "one block"), ("80G", "GiB")]
)
def test_capacities_that_cannot_be_used(agents, text, message):
    with pytest.raises(KvsimError, match=message):
        ReplayScenario.of(agents).capacity(text)


# Table 1 of DeepSeek's "Insights into DeepSeek-V3" (arXiv 2505.09343), in BF16; and Llama 3 8B's 128 KiB.
@pytest.mark.parametrize(
    ("name", "published"),
    [("deepseek-v3", 70_272), ("qwen2.5-72b", 327_680), ("llama-3.1-405b", 516_096), ("llama-3.1-8b", 131_072)],
)
def test_presets_match_published_bytes_a_token(name, published):
    assert find_model(name).bytes_per_token == published == 2 * find_model(name, "fp8").bytes_per_token


def test_the_model_sets_the_cost(agents):
    assert find_model("llama-3.1-70b").attention_length == pytest.approx(50_000, rel=0.05)
    small, large = (
        kvsim.run(agents, "lru", 6000, model=name)["prefill_cost"].item() for name in ("llama-3.1-8b", "llama-3.1-405b")
    )
    assert small > large


@pytest.mark.parametrize(
    ("changes", "bytes_per_token", "warning"),
    [
        ({}, 131_072, None),
        ({"num_key_value_heads": None, "head_dim": None}, 524_288, None),
        ({"sliding_window": 4096, "use_sliding_window": False}, 131_072, None),
        ({"sliding_window": 4096}, 131_072, None),
        ({"layer_types": ["linear_attention"] * 24 + ["full_attention"] * 8}, 32_768, "recurrent layers"),
    ],
)
def test_a_config_file(cli, tmp_path, changes, bytes_per_token, warning):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": presets()["llama-3.1-8b"] | changes}))
    meta = cli.json("run", "--sessions", 2, "--capacity", "80GiB", "--model", tmp_path / "config.json")["meta"]
    assert meta["bytes_per_token"] == bytes_per_token
    assert [warning in each for each in meta["warnings"] if "config.json" in each] == [True] * bool(warning)


def test_a_model_that_cannot_be_used(cli, tmp_path):
    (tmp_path / "config.json").write_text('{"hidden_size": 1}')
    assert "num_hidden_layers is missing" in cli.error("run", "--model", tmp_path)
    assert "Did you mean llama-3.1-70b" in cli.error("run", "--model", "llama-3-70b")


def test_concurrency_starts_a_session_as_one_ends(agents):
    trace = kvsim.load(agents, concurrency=5)
    ends = np.array([trace.end[trace.session == session].max() for session in range(trace.sessions)])
    live = [np.sum((trace.session_start <= moment) & (moment < ends)) for moment in trace.session_start]
    assert live == [5] * trace.sessions
