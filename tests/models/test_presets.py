import tomllib

import pytest
from helpers import MIRROR, ROOT

from kvsim.errors import KvsimError
from kvsim.models.config import find_model
from kvsim.models.presets import OTHER_NAMES, preset_name, presets
from kvsim.models.weights import Use

SAMPLES = sorted((MIRROR.parent / "samples" / "models").glob("*"))
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="needs samples/ beside the folder of KVSIM_MIRROR"))


@pytest.mark.parametrize("folder", SAMPLES or [ABSENT], ids=lambda folder: folder and folder.name)
def test_a_preset_equals_its_published_config(folder):
    published, preset = find_model(folder), find_model(folder.name)
    assert (preset.shape, preset.kv, preset.context_length) == (published.shape, published.kv, published.context_length)
    assert not published.warnings and not published.unknowns


def test_every_preset_is_whole():
    assert list(presets()) == list(tomllib.loads((ROOT / "kvsim/models/presets.toml").read_text()))
    assert set(OTHER_NAMES.values()) <= set(presets())
    for name in presets():
        model = find_model(name)
        assert preset_name(name) == name and model.context_length and not model.warnings and not model.unknowns, name


# Billions of weights, as their makers give them.
@pytest.mark.parametrize(
    ("name", "billions"),
    [
        ("llama-3.1-8b", 8),
        ("qwen3-30b-a3b", 30.5),
        ("qwen3.5-397b-a17b", 397),
        ("gpt-oss-120b", 117),
        ("deepseek-v3", 671),
        ("deepseek-v4-flash", 284),
        ("glm-5", 744),
        ("minimax-m2.5", 229),
        ("mimo-v2-flash", 309),
        ("nemotron-3-nano", 31.6),
    ],
)
def test_presets_have_their_published_size(name, billions):
    assert sum(each.numbers for each in find_model(name).shape.weights) == pytest.approx(1e9 * billions, rel=0.01)


def test_routed_experts_and_drafting_layers_are_kept_apart():
    shape = find_model("deepseek-r1").shape
    assert sum(each.numbers for each in shape.weights if each.use is Use.EXPERT) == 58 * 256 * 3 * 7168 * 2048
    assert [find_model(name).shape.draft_layers for name in ("glm-5", "minimax-m2.5", "kimi-k2.5")] == [1, 3, 0]


def test_presets_with_one_kind_of_layer_keep_their_released_figures():
    for name, figures in {"kimi-k2": (70_272, 24_291), "qwen3-235b-a22b": (192_512, 13_568)}.items():
        assert (find_model(name).bytes_per_token, find_model(name).attention_length) == figures


@pytest.mark.parametrize(
    ("hub", "preset"),
    [
        ("meta-llama/Meta-Llama-3.1-8B-Instruct", "llama-3.1-8b"),
        ("nvidia/Llama-3.1-70B-Instruct-FP8", "llama-3.1-70b-fp8"),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct-FP8", "qwen3-coder-30b-a3b-fp8"),
        ("nvidia/Gemma-4-31B-IT-NVFP4", "gemma-4-31b-nvfp4"),
        ("google/gemma-4-26B-A4B-it", "gemma-4-26b-a4b"),
        ("nvidia/DeepSeek-R1-0528-FP4", "deepseek-v3.1-nvfp4"),
        ("nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "nemotron-3-nano-30b-a3b"),
        ("zai-org/GLM-5-FP8", "glm-5"),
        ("zai-org/GLM-5", "glm-5-bf16"),
    ],
)
def test_names_on_the_hub(hub, preset):
    assert find_model(hub).shape == find_model(preset).shape


@pytest.mark.parametrize(
    ("name", "suggested"),
    [("lama-3.1-70b", "llama-3.1-70b"), ("qwen-32b", "qwen3-32b"), ("gemma-3-8b", None), ("qwen3-14b", None)],
)
def test_a_suggestion_is_related_or_absent(name, suggested):
    with pytest.raises(KvsimError) as error:
        find_model(name)
    assert f"Did you mean {suggested}?" in str(error.value) if suggested else "Did you" not in str(error.value)


def test_the_listing(cli):
    listed = cli.json("models", "--gpu", "b300")
    models = {each["name"]: each for each in listed["models"]}
    assert list(models) == list(presets()) and {"b300", "gb200", "gb300", "mi325x", "mi355x"} <= set(listed["gpus"])
    assert (models["glm-5"]["bytes_per_token"], models["glm-5"]["least_gpus"]) == (55_224, 4)
    assert models["gemma-3-27b"]["checkpoint_bytes"] == 96 * 64 * 81_920
    row = next(line for line in cli.output("models").splitlines() if line.startswith("gpt-oss-120b"))
    assert row.split()[-3:] == ["36,864", "4.5", "2"]
    assert "unknown GPU" in cli.error("models", "--gpu", "h1000")
