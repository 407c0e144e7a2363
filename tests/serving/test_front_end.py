"""Prompts queue for the tokenizer. test_deployments.py checks the front end against the step-by-step engine."""

import pytest
from helpers import write_lines

import kvsim
from kvsim.analysis.levers import LEVERS
from kvsim.errors import KvsimError
from kvsim.launch.lines import launch_lines
from kvsim.serving.config import Setup
from kvsim.serving.scenario import Scenario
from kvsim.serving.workload.workload import Workload

PROMPT_TOKENS = 10_240
SERVER = Setup(model="llama-3.1-8b", gpu="h100")


@pytest.fixture
def burst(tmp_path):
    """Eight long prompts that arrive at once."""
    request = {"timestamp": 0, "input_length": PROMPT_TOKENS, "output_length": 1, "hash_ids": list(range(20))}
    return kvsim.load(write_lines(tmp_path / "burst.jsonl", [request] * 8))


@pytest.mark.filterwarnings("ignore:The recorded arrivals outrun")
@pytest.mark.parametrize(
    ("settings", "prompts_in_a_row"),
    [
        ({}, 2),
        ({"renderer_num_workers": 1}, 8),
        ({"renderer_num_workers": 1, "api_server_count": 2}, 4),
        ({"renderer_num_workers": 1, "data_parallel_size": 2}, 4),
        ({"renderer_num_workers": 1, "replicas": 8}, 1),
        ({"rust_frontend": True}, 0.18),
    ],
)
def test_a_burst_waits_for_the_tokenizers(burst, tmp_path, settings, prompts_in_a_row):
    # A token takes 100 µs to tokenize, and the engine takes almost no time.
    timing = "version = 2\nstep_ps = 1e6\ntoken_ps = 0\nkv_read_ps = 0\nattention_pair_ps = 0\nfront_token_ps = 1e8\n"
    (tmp_path / "timing.toml").write_text(timing)
    row = kvsim.simulate(burst, timing=str(tmp_path / "timing.toml"), capacity=1000, **settings).iloc[0]
    assert row["p99_ttft_seconds"] == pytest.approx(prompts_in_a_row * PROMPT_TOKENS * 1e-4, rel=0.02)


@pytest.mark.parametrize(
    ("engine", "lever", "words"),
    [
        ("vllm", "api_servers", "--api-server-count 4"),
        ("sglang", "api_servers", "--tokenizer-worker-num 4"),
        ("vllm", "rust_frontend", "VLLM_USE_RUST_FRONTEND=1"),
    ],
)
def test_the_levers_reach_the_launch_lines(burst, engine, lever, words):
    today = Scenario.of(Workload(burst), SERVER.changed({"engine": engine}))
    (change,) = LEVERS[lever].changes(today)
    changed = Scenario.of(today.workload, today.setup.changed(change.settings))
    assert words in " ".join(launch_lines(changed.service))
    assert words not in " ".join(launch_lines(today.service))


@pytest.mark.parametrize("settings", [{"engine": "sglang"}, {"api_server_count": 2}])
def test_the_rust_front_end_is_vllms_and_has_one_process(burst, settings):
    with pytest.raises(KvsimError, match="Drop"):
        Scenario.of(Workload(burst), SERVER.changed({"rust_frontend": True, **settings}))
