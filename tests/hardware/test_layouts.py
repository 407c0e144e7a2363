"""Data-parallel ranks, expert parallelism, drafts and SGLang, as a deployment has them."""

import numpy as np
import pytest

from kvsim.errors import KvsimError
from kvsim.hardware.constants import fitted_constants
from kvsim.hardware.deployment import default_acceptance_length, deploy, find_gpu
from kvsim.hardware.timing_file import Timing, read_timing, write_timing
from kvsim.models.config import find_model, presets

EIGHT_RANKS = {"data_parallel_size": 8, "expert_parallel": True}


def deployed(model, gpu, gpus=None, **options):
    return deploy(find_model(model), find_gpu(gpu), gpus, **options)


def test_a_rank_has_its_share_of_the_experts_and_all_other_weights():
    rank, whole = deployed("deepseek-r1", "b300", 1, **EIGHT_RANKS), deployed("deepseek-r1", "b300", 8)
    assert rank.weight_bytes_per_gpu / 2**30 == pytest.approx(76.1 + 17.7, rel=0.01)
    assert 6 < 8 * rank.kv_slots(64) / whole.kv_slots(64) < 8
    assert rank.ranks_step_together and not whole.ranks_step_together


def test_the_default_tensor_parallel_size_counts_the_ranks():
    sizes = [
        deployed("deepseek-r1", "b200", data_parallel_size=ranks).placement.tensor_parallel_size for ranks in (1, 2, 8)
    ]
    assert sizes == [8, 4, 1]


def test_a_dense_models_ranks_are_replicas():
    rank, alone = deployed("qwen3-32b", "h200", 1, data_parallel_size=4), deployed("qwen3-32b", "h200", 1)
    assert not rank.ranks_step_together and rank.step_time.expert_step_ps is None
    assert rank.kv_slots(64) == alone.kv_slots(64)
    np.testing.assert_array_equal(rank.step_time.decode_step_ps, alone.step_time.decode_step_ps)


def test_ranks_that_step_together_pay_for_the_experts_once(tmp_path):
    rank, whole = deployed("deepseek-r1", "b200", 1, **EIGHT_RANKS).step_time, deployed("deepseek-r1", "b200").step_time
    assert rank.decode_step_ps[32] - rank.decode_step_ps[1] < (whole.decode_step_ps[32] - whole.decode_step_ps[1]) / 4
    assert 1 < (rank.decode_step_ps[32] + rank.expert_step_ps[256]) / whole.decode_step_ps[256] < 1.6
    write_timing(tmp_path / "file.toml", Timing(step_time=rank))
    again = read_timing(tmp_path / "file.toml").step_time
    np.testing.assert_allclose(again.expert_step_ps, rank.expert_step_ps, rtol=0.02)
    assert again.graph_tokens == rank.graph_tokens == 512


def test_experts_in_several_machines_wait_for_the_network():
    def exchange_ps(gpu):
        return deployed("deepseek-r1", gpu, 1, data_parallel_size=48, expert_parallel=True).step_time.expert_step_ps

    assert exchange_ps("b200")[4096] > 1.5 * exchange_ps("gb200")[4096]


def test_a_drafting_layer_has_weights_work_and_cache():
    plain, one, three = (deployed("deepseek-r1", "b200", 8, speculative_tokens=drafts) for drafts in (0, 1, 3))
    assert three.model.bytes_per_token * 61 == plain.model.bytes_per_token * 62
    assert 1.015 < three.weight_bytes_per_gpu / plain.weight_bytes_per_gpu < 1.02
    times = [each.step_time.decode_step_ps[16] for each in (plain, one, three)]
    # Accepting drafts costs the same however many there are. The drafting layer's own work is small.
    verifying_ps = 10**6 * fitted_constants().verifying_us
    assert times[0] < times[1] - verifying_ps < times[2] - verifying_ps < 1.2 * times[0]


@pytest.mark.parametrize("model", [name for name in presets() if find_model(name).shape.draft_layers])
def test_every_preset_with_drafting_layers_drafts(model):
    plain, drafting = (deployed(model, "b300", 4, speculative_tokens=drafts) for drafts in (0, 2))
    assert 1 < drafting.weight_bytes_per_gpu / plain.weight_bytes_per_gpu < 1.05
    assert 1 <= drafting.model.bytes_per_token / plain.model.bytes_per_token < 1.11


def test_the_default_acceptance_length_is_the_models_own_or_a_median():
    own, median = (deployed(model, "b200", speculative_tokens=3) for model in ("glm-5.2-nvfp4", "deepseek-r1"))
    assert own.acceptance_length == default_acceptance_length("models/GLM-5.2-FP8/config.json", 3)
    assert median.acceptance_length == default_acceptance_length(None, 3)
    assert "this model's" in own.assumptions[-1] and "median" in median.assumptions[-1]
    assert default_acceptance_length("qwen3.5-397b", 3) > median.acceptance_length > default_acceptance_length(None, 2)
    stated = deployed("kimi-k2.5", "b200", speculative_tokens=3, acceptance_length=2.6)
    assert stated.acceptance_length == 2.6 and "separate draft model" in stated.assumptions[-1]


def test_sglangs_defaults():
    sglang, vllm = (deployed("deepseek-v3.2", "b200", 8, engine=engine) for engine in ("sglang", "vllm"))
    assert (sglang.model.kv_dtype, vllm.model.kv_dtype) == ("fp8", "bf16")
    assert sglang.layout(64).host_slot_bytes == sglang.layout(64).slot_bytes
    assert sglang.gpu_memory_utilization == pytest.approx(1 - (0.5 + 24 + 1 + 2) / 180, abs=0.001)
    chunks = [deployed("llama-3.1-8b", gpu, engine="sglang").max_num_batched_tokens for gpu in ("l40s", "a100", "b200")]
    assert chunks == [4096, 8192, 16384]


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        ("qwen3-32b", {"expert_parallel": True}, "is dense"),
        ("deepseek-r1", {"expert_parallel": True, "data_parallel_size": 3}, "256 experts.*3 GPUs"),
        ("deepseek-r1", {"data_parallel_size": 0}, "--data-parallel-size must"),
        ("qwen3-32b", {"speculative_tokens": 2}, "has none"),
        ("deepseek-r1", {"speculative_tokens": 2, "acceptance_length": 3.5}, "from 1 to 3"),
        ("deepseek-r1", {"acceptance_length": 2}, "needs --speculative-tokens"),
        ("deepseek-r1", {"engine": "sgang"}, "sglang"),
    ],
)
def test_what_no_engine_allows_is_refused(model, options, reason):
    with pytest.raises(KvsimError, match=reason):
        deployed(model, "b200", **options)
