from dataclasses import fields

import numpy as np
import pytest

from kvsim.errors import KvsimError
from kvsim.hardware.deployment import deploy, find_gpu
from kvsim.hardware.gpus import gpu_presets
from kvsim.hardware.step_time import read_timing, write_timing
from kvsim.models.config import find_model, presets

LINEAR = "step_ps = 8e9\ntoken_ps = 40_000_000\nattention_pair_ps = 800\nkv_read_ps = 15_000\n"
CURVED = "attention_pair_ps = 1\nkv_read_ps = 1\nprefill_step_ps = [[0, 1e9], [8, 2e9]]\n"
CARD = "memory_gib = 80\nmemory_gb_per_second = 3350\nbf16_tflops = 989\n"


def deployed(model, gpu, gpus=None, **options):
    return deploy(find_model(model), find_gpu(gpu), gpus, **options)


def saved(folder, text):
    (folder / "file.toml").write_text(text)
    return folder / "file.toml"


def test_a_linear_timing_file(tmp_path):
    timing = read_timing(saved(tmp_path, LINEAR))
    assert timing.decode_step_ps.tolist() == timing.prefill_step_ps.tolist() == [8_000_000_000, 8_040_000_000]
    assert (timing.kv_read_ps, timing.attention_pair_ps, timing.request_ps) == (15_000, 800, 0)
    assert timing.host_token_ps is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LINEAR + "host_tokens_ps = 1", "Did you mean host_token_ps"),
        (LINEAR.replace("800", "-1"), ">= 0 - at `attention_pair_ps`"),
        (LINEAR.replace("800", "1e18"), "attention_pair_ps"),
        (LINEAR.replace("800", "0.5"), "attention_pair_ps"),
        (LINEAR.replace("token_ps = 40_000_000", ""), "missing.*token_ps"),
        (LINEAR.replace("8e9", "8").replace("40_000_000", "0"), "picoseconds"),
        ("version = 2\n" + LINEAR, "version 2"),
        (CURVED + "decode_step_ps = [[0, 2e9], [8, 1e9]]", "never fall"),
        (CURVED + "decode_step_ps = []", "two or more"),
        ("{}", "not a TOML file"),
    ],
)
def test_a_timing_file_that_cannot_be_used(tmp_path, text, message):
    with pytest.raises(KvsimError, match=f"file.toml.*{message}"):
        read_timing(saved(tmp_path, text))


@pytest.mark.parametrize("model", presets())
def test_a_written_timing_file_reads_back(tmp_path, model):
    timing = deployed(model, "h200").step_time
    write_timing(tmp_path / "file.toml", timing)
    again = read_timing(tmp_path / "file.toml")
    for name in (field.name for field in fields(timing)):
        if name.endswith("step_ps"):
            np.testing.assert_allclose(getattr(again, name), getattr(timing, name), rtol=0.01)
        else:
            assert getattr(again, name) == getattr(timing, name)


@pytest.mark.parametrize("gpu", gpu_presets())
def test_no_step_beats_the_data_sheet(gpu):
    sheet, timing = find_gpu(gpu), deployed("llama-3.1-8b", gpu, 1).step_time
    byte_ps, flop_ps = 1000 / sheet.memory_gb_per_second, 1 / sheet.bf16_tflops
    assert 1 < timing.decode_step_ps[1] / (15e9 * byte_ps) < 2.5
    assert 1 < timing.prefill_step_ps[8192] / (8192 * 14e9 * flop_ps) < 2.5
    assert 1 < timing.kv_read_ps / (131_072 * byte_ps) < 1.5
    assert 1 < timing.attention_pair_ps / (32 * 32 * 512 * flop_ps) < 2


# As the engines reported them, in llm-d's and LLMServingSim's benchmarks.
@pytest.mark.parametrize(
    ("model", "gpu", "gpus", "reported"),
    [
        *(("qwen3-32b", "h100", 2, tokens) for tokens in (298_000, 307_328, 321_856)),
        ("llama-3.1-8b", "RTX4090", 1, 2588 * 16),
    ],
)
def test_capacity(model, gpu, gpus, reported):
    assert deployed(model, gpu, gpus, gpu_memory_utilization=0.9, max_model_len=8192).kv_tokens == pytest.approx(
        reported, rel=0.1
    )


@pytest.mark.parametrize(("model", "gpus", "copies"), [("qwen3-32b", 8, 1), ("qwen3-235b", 8, 2), ("kimi-k2", 16, 16)])
def test_kv_heads_are_copied_and_never_split(model, gpus, copies):
    assert deployed(model, "h200", gpus).bytes_per_token == copies * find_model(model).bytes_per_token


def test_stated_bytes_a_token_set_the_capacity():
    halved = deploy(find_model("qwen3-32b", kv_bytes_per_token=131_072), find_gpu("h100"), 2)
    assert halved.kv_tokens == pytest.approx(2 * deployed("qwen3-32b", "h100", 2).kv_tokens, abs=1)


def test_a_model_that_does_not_fit_is_told_what_would():
    tokens = deployed("llama-3.1-70b", "h100", 4).kv_tokens
    with pytest.raises(KvsimError, match=rf"131 GiB.*--tensor-parallel-size 4 \({tokens:,} tokens"):
        _ = deployed("llama-3.1-70b", "h100", 1).kv_tokens
    chosen = deployed("llama-3.1-70b", "h100")
    assert chosen.kv_tokens == tokens
    assert any("--tensor-parallel-size 4" in each for each in chosen.assumptions)


def test_a_cache_holds_one_whole_context():
    with pytest.raises(KvsimError, match=r"context of 40,960.*--kv-dtype fp8.*--max-model-len \d+$") as error:
        _ = deployed("qwen3-32b", "h100", 1).kv_tokens
    shorter = int(str(error.value).split()[-1])
    assert deployed("qwen3-32b", "h100", 1, max_model_len=shorter).kv_tokens >= shorter
    assert deployed("qwen3-32b", "h100").placement.tensor_parallel_size == 2
    assert deployed("qwen3-32b", "h100", max_model_len=shorter).placement.tensor_parallel_size == 1


@pytest.mark.parametrize(
    ("gpu", "limits"), [("l40s", (2048, 256)), ("a100", (2048, 256)), ("h200", (8192, 1024)), ("b200", (16384, 1024))]
)
def test_the_engines_limits_follow_the_gpu(gpu, limits):
    deployment = deployed("llama-3.1-8b", gpu)
    assert (deployment.max_num_batched_tokens, deployment.max_num_seqs) == limits
    assert deployed("llama-3.1-8b", gpu, max_num_batched_tokens=512).max_num_batched_tokens == 512


@pytest.mark.parametrize(
    "options", [{"gpus": 0}, {"gpu_memory_utilization": 90}, {"gpu_memory_utilization": 0}, {"weight_dtype": "fp7"}]
)
def test_a_deployment_that_cannot_be(options):
    with pytest.raises(KvsimError, match="--"):
        deployed("qwen3-32b", "h100", **options)


def test_gpus_that_were_never_measured_say_so(tmp_path):
    def warns(gpu):
        return any("never checked" in each for each in deployed("llama-3.1-8b", gpu).warnings)

    assert [gpu for gpu in gpu_presets() if warns(gpu)] == ["l40s", "mi300x"]
    assert warns(saved(tmp_path, CARD))


def test_a_users_gpu(tmp_path):
    assert deployed("qwen3-32b", saved(tmp_path, CARD), 2).kv_tokens == deployed("qwen3-32b", "H100 SXM", 2).kv_tokens
    with pytest.raises(KvsimError, match="memory_gb_per_second"):
        find_gpu(saved(tmp_path, CARD.replace("3350", "3.35")))
    with pytest.raises(KvsimError, match="unknown GPU 'h100-pcie'"):
        find_gpu("h100-pcie")
