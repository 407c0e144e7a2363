from dataclasses import fields

import numpy as np
import pytest
from helpers import ROOT

from kvsim.errors import KvsimError
from kvsim.hardware.constants import fitted_constants
from kvsim.hardware.deployment import deploy, find_gpu
from kvsim.hardware.gpus import gpu_presets
from kvsim.hardware.timing_file import Timing, read_timing, write_timing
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
    timing = read_timing(saved(tmp_path, LINEAR)).step_time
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
        ("version = 4\n" + LINEAR, "version 4"),
        (LINEAR + "span = 128", "needs version = 2"),
        ("version = 2\n" + LINEAR + "span_read_ps = 5", "need a span"),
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
    write_timing(tmp_path / "file.toml", Timing(step_time=timing))
    again = read_timing(tmp_path / "file.toml").step_time
    for name in (field.name for field in fields(timing)):
        if isinstance(getattr(timing, name), np.ndarray):
            np.testing.assert_allclose(getattr(again, name), getattr(timing, name), rtol=0.01)
        else:
            assert getattr(again, name) == getattr(timing, name)


@pytest.mark.parametrize("gpu", gpu_presets())
def test_no_step_beats_the_data_sheet(gpu):
    sheet, timing = find_gpu(gpu), deployed("llama-3.1-8b", gpu, 1).step_time
    slowdown = fitted_constants().cdna_slowdown if sheet.architecture == "cdna" else 1
    byte_ps, flop_ps = slowdown * 1000 / sheet.memory_gb_per_second, slowdown / sheet.bf16_tflops
    assert 1 < timing.decode_step_ps[1] / (15e9 * byte_ps) < 2.5
    assert 1 < timing.prefill_step_ps[8192] / (8192 * 14e9 * flop_ps) < 2.5
    assert 1 < timing.kv_read_ps / (131_072 * byte_ps) < 1.5
    assert 1 < timing.attention_pair_ps / (32 * 32 * 512 * flop_ps) < 2


# As the engines reported them, in llm-d's and LLMServingSim's benchmarks.
@pytest.mark.parametrize(
    ("model", "gpu", "gpus", "engine", "reported"),
    [
        *(("qwen3-32b", "h100", 2, "vllm", tokens) for tokens in (298_000, 307_328)),
        ("qwen3-32b", "h100", 2, "sglang", 321_856),
        ("llama-3.1-8b", "RTX4090", 1, "vllm", 2588 * 16),
    ],
)
def test_capacity(model, gpu, gpus, engine, reported):
    deployment = deployed(model, gpu, gpus, gpu_memory_utilization=0.9, max_model_len=8192, engine=engine)
    assert deployment.kv_slots(1) == pytest.approx(reported, rel=0.1)


@pytest.mark.parametrize(("model", "gpus", "copies"), [("qwen3-32b", 8, 1), ("qwen3-235b", 8, 2), ("kimi-k2", 16, 16)])
def test_kv_heads_are_copied_and_never_split(model, gpus, copies):
    assert deployed(model, "h200", gpus).model.bytes_per_token == copies * find_model(model).bytes_per_token


def test_stated_bytes_a_token_set_the_capacity():
    halved = deploy(find_model("qwen3-32b", kv_bytes_per_token=131_072), find_gpu("h100"), 2)
    assert halved.kv_slots(1) == pytest.approx(2 * deployed("qwen3-32b", "h100", 2).kv_slots(1), abs=1)


def test_a_model_that_does_not_fit_is_told_what_would():
    tokens = deployed("llama-3.1-70b", "h100", 4).kv_slots(1)
    with pytest.raises(KvsimError, match=r"131 GiB.*--tensor-parallel-size 4"):
        _ = deployed("llama-3.1-70b", "h100", 1).kv_slots(1)
    chosen = deployed("llama-3.1-70b", "h100")
    assert chosen.kv_slots(1) == tokens
    assert any("--tensor-parallel-size 4" in each for each in chosen.assumptions)


def test_a_cache_holds_one_whole_context():
    with pytest.raises(KvsimError, match=r"context of 40,960.*--kv-dtype fp8.*--max-model-len \d+$") as error:
        _ = deployed("qwen3-32b", "h100", 1).kv_slots(1)
    shorter = int(str(error.value).split()[-1])
    assert deployed("qwen3-32b", "h100", 1, max_model_len=shorter).kv_slots(1) >= shorter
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


def test_a_users_gpu(tmp_path):
    assert deployed("qwen3-32b", saved(tmp_path, CARD), 2).kv_slots(1) == deployed("qwen3-32b", "H100 SXM", 2).kv_slots(
        1
    )
    with pytest.raises(KvsimError, match="memory_gb_per_second"):
        find_gpu(saved(tmp_path, CARD.replace("3350", "3.35")))
    with pytest.raises(KvsimError, match="unknown GPU 'h100-pcie'"):
        find_gpu("h100-pcie")


@pytest.mark.parametrize("name", ["timing-0.1.0.toml", "timing-v2.toml"])
def test_a_released_timing_file_keeps_its_times_when_it_is_written_again(tmp_path, name):
    released = read_timing(ROOT / "tests" / "stored" / name).step_time
    assert len(released.prefill_step_ps) == 16_385 and not released.schedules_ahead
    write_timing(tmp_path / "file.toml", Timing(step_time=released))
    np.testing.assert_equal(vars(read_timing(tmp_path / "file.toml").step_time), vars(released))


def test_the_first_released_timing_file_still_opens():
    released = read_timing(ROOT / "tests" / "stored" / "timing-0.1.0.toml").step_time
    assert (released.kv_read_ps, released.span) == (49_733, 0)


def decode_ps(timing, context):
    return timing.kv_read_ps * context + timing.span_read_ps * min(context, timing.span)


def test_a_window_costs_no_more_past_its_length():
    timing = deployed("gpt-oss-120b", "h200", 1).step_time
    assert (timing.span, timing.span_read_ps, timing.span_pair_ps) == (128, timing.kv_read_ps, timing.attention_pair_ps)


def test_sparse_attention_is_nearly_flat_over_long_contexts():
    dense, sparse = (deployed(model, "h200", 8).step_time for model in ("deepseek-v3", "deepseek-v3.2"))
    assert sparse.span == 2048
    assert 1 < decode_ps(sparse, 2048) / decode_ps(dense, 2048) < 1.2
    # All that grows is the scan of 132 bytes a layer, where the latent entries have 1,152.
    assert sparse.kv_read_ps / dense.kv_read_ps == pytest.approx(132 / 1152, rel=0.01)


def test_the_shorter_of_two_spans_is_a_constant():
    timing = deployed("deepseek-v4-pro", "b300", 4).step_time
    assert timing.span == 4 * 1024
    assert timing.request_ps > deployed("deepseek-v3", "b300", 4).step_time.request_ps + 128 * 61 * 584 / 7.75


def test_a_recurrent_layer_costs_its_state_at_any_length():
    hybrid, plain = (deployed(model, "h200", 2).step_time for model in ("qwen3-next-80b", "qwen3-30b-a3b"))
    assert hybrid.kv_read_ps / plain.kv_read_ps == pytest.approx(24_576 / 98_304, rel=0.001)
    assert 1 < (hybrid.request_ps - plain.request_ps) / (36 * 1_097_728 / 4.8) < 1.5


@pytest.mark.parametrize(
    ("model", "gpu", "stated", "dtype", "token"),
    [
        ("glm-5", "b300", None, "fp8", 55_224),
        ("glm-5", "b300", "bf16", "bf16", 100_152),
        ("glm-5", "h200", None, "bf16", 100_152),
        ("glm-5", "h200", "fp8", "fp8", 61_464),
        ("deepseek-v3.2", "b300", None, "bf16", 78_324),
    ],
)
def test_a_sparse_cache_follows_the_gpu(model, gpu, stated, dtype, token):
    deployment = deploy(find_model(model, stated), find_gpu(gpu), 8)
    assert (deployment.model.kv_dtype, deployment.layout(64).slot_bytes) == (dtype, 8 * 64 * token)
    assert any(f"--kv-dtype {dtype}" in each for each in deployment.assumptions) == (stated is None)


@pytest.mark.parametrize(
    ("model", "gpu", "saved"),
    [("glm-5", "b200", 8), ("glm-5", "mi355x", 1), ("qwen3-235b", "h200", 1), ("kimi-k3", "b300", 1)],
)
def test_the_host_holds_a_latent_cache_once(model, gpu, saved):
    layout = deployed(model, gpu, 8).layout(64)
    assert layout.slot_bytes == saved * layout.host_slot_bytes


def test_a_context_needs_room_for_its_window_blocks():
    def on_one_gpu(context):
        return deployed("gemma-3-27b", "h100", 1, max_model_len=context)

    longest = 64 * (on_one_gpu(64).kv_slots(64) - 6 * (16 + 128 + 1))
    assert on_one_gpu(longest).holds_a_context(64)
    with pytest.raises(KvsimError, match=f"window or state blocks.*--max-model-len {longest // 1024 * 1024}$"):
        on_one_gpu(longest + 1).kv_slots(64)


def test_every_remedy_works():
    with pytest.raises(KvsimError) as error:
        deployed("qwen3-32b", "h100", 1).kv_slots(64)
    remedies = [each.split() for each in str(error.value).partition("fit with ")[2].split(", or ")]
    assert len(remedies) == 5
    for flag, value in remedies:
        options = {flag[2:].replace("-", "_"): int(value) if value.isdecimal() else value}
        model, gpu = find_model("qwen3-32b", options.pop("kv_dtype", None)), find_gpu(options.pop("gpu", "h100"))
        assert deploy(model, gpu, **{"tensor_parallel_size": 1} | options).holds_a_context(64), flag


def test_a_smaller_step_leaves_more_cache():
    changes = {"max_num_batched_tokens": 2048}, {"max_num_seqs": 64}
    usual = deployed("qwen3-32b", "h100", 2).cache_bytes_per_gpu
    assert all(deployed("qwen3-32b", "h100", 2, **each).cache_bytes_per_gpu > usual + 2**29 for each in changes)


def test_a_stated_type_of_weights():
    def gib(model, dtype):
        return deployed(model, "b300", 1, weight_dtype=dtype).weight_bytes_per_gpu / 2**30

    assert gib("minimax-m2.5", "nvfp4") == gib("minimax-m2.5-nvfp4", None) > gib("minimax-m2.5", "mxfp4")
    assert gib("glm-5", "bf16") == gib("glm-5-bf16", None)


def test_heads_that_do_not_split_are_refused():
    with pytest.raises(KvsimError, match=r"64 heads.*\[1, 2, 4, 8, 16, 32, 64\]"):
        deployed("qwen3-32b", "h100", 3)


def test_gpus_in_several_machines_wait_for_the_network():
    def step_ps(gpu, gpus):
        return deployed("llama-3.1-8b", gpu, gpus).step_time.decode_step_ps[1]

    assert step_ps("b200", 16) > 1.3 * step_ps("b200", 8) and step_ps("gb200", 16) < 1.1 * step_ps("gb200", 8)


def test_the_source_says_what_was_not_measured():
    source = deployed("glm-5", "b300").step_time.source
    assert "B300 SXM only DeepSeek R1 was measured" in source and "Sparse attention was not fitted" in source
    assert "No benchmark on L40S" in deployed("llama-3.1-8b", "l40s").step_time.source
    assert "not fitted" not in deployed("llama-3.1-8b", "h100").step_time.source


def test_few_heads_on_a_gpu_do_not_make_a_latent_decode_cheaper():
    four, eight = (deployed("deepseek-r1-nvfp4", "b200", gpus).step_time for gpus in (4, 8))
    assert four.kv_read_ps == pytest.approx(eight.kv_read_ps, abs=1)
    assert eight.kv_read_ps > 2 * 35_136 / 7.7


def test_an_fp8_cache_saves_hopper_little_time():
    def saving(gpu):
        wide, narrow = (deploy(find_model("qwen3-32b", dtype), find_gpu(gpu), 2) for dtype in ("bf16", "fp8"))
        return wide.step_time.kv_read_ps / narrow.step_time.kv_read_ps

    assert 1 < saving("h200") < 1.5 and saving("b200") == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("model", "gpu", "row"),
    [
        ("llama-3.1-8b", "h100", "TPOT, dense"),
        ("qwen3-30b-a3b", "h100", "TPOT, mixtures of experts"),
        ("glm-5", "h200", "glm-5-fp8, TPOT"),
        *(
            ("qwen3-8b", gpu, f"deepseek-r1, {gpu_presets()[gpu].name}")
            for gpu in ("b300", "gb300", "mi300x", "mi355x")
        ),
    ],
)
def test_the_source_quotes_the_measured_errors(model, gpu, row):
    page = (ROOT / "results/hardware/step-time.md").read_text()
    error = float(page.partition(f"| {row} |")[2].split("|")[1].strip(" %"))
    assert f"off by {error:.0f}%" in deployed(model, gpu).step_time.source
