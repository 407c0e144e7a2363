"""A config whose numbers no model could have is refused by the field's name."""

import json
import math

import pytest

from kvsim.errors import KvsimError
from kvsim.models.config import find_model, presets
from kvsim.models.presets import find_preset

ONE_OF_EACH_FAMILY = {find_preset(name).get("model_type"): name for name in presets()}.values()


@pytest.fixture
def read(tmp_path):
    def read(preset, **changes):
        (tmp_path / "config.json").write_text(json.dumps(find_preset(preset) | changes))
        return find_model(tmp_path / "config.json")

    return read


@pytest.mark.parametrize("preset", ONE_OF_EACH_FAMILY)
def test_every_number_that_is_read_is_checked(read, preset):
    unchanged = read(preset)
    fields = [key for key, value in find_preset(preset).items() if type(value) is int]
    assert fields
    for key in fields:
        for value in (-1, 0.5, math.nan, math.inf, 10**10):
            try:
                assert read(preset, **{key: value}) == unchanged, (key, value)
            except KvsimError as error:
                assert key in str(error)


@pytest.mark.parametrize(
    ("preset", "key", "value"),
    [
        *(
            ("llama-3.1-8b", key, 0)
            for key in ("num_key_value_heads", "num_attention_heads", "head_dim", "hidden_size", "num_hidden_layers")
        ),
        ("llama-3.1-8b", "max_position_embeddings", 0),
        ("llama-3.1-8b", "num_key_value_heads", 64),
        ("llama-3.1-8b", "num_key_value_heads", 5),
        ("llama-3.1-8b", "intermediate_size", 10**8),
        ("gpt-oss-120b", "num_experts_per_tok", 129),
        ("gpt-oss-120b", "num_experts_per_tok", 0),
        ("gpt-oss-120b", "swa_num_key_value_heads", 0),
    ],
)
def test_a_shape_that_cannot_exist_is_refused(read, preset, key, value):
    with pytest.raises(KvsimError, match=rf"config\.json.*{key} is"):
        read(preset, **{key: value})


@pytest.mark.parametrize("factor", [-1, math.nan, math.inf, 1e308])
def test_a_context_is_not_stretched_by_nonsense(read, factor):
    with pytest.raises(KvsimError, match="factor"):
        read("llama-3.1-8b", rope_scaling={"rope_type": "yarn", "factor": factor})


def test_a_dense_model_may_state_that_it_has_no_experts(read):
    assert read("llama-3.1-8b", num_local_experts=0, num_experts_per_tok=0) == read("llama-3.1-8b")
