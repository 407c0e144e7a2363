import json

import pandas as pd
import pytest
from helpers import MIRROR
from small_model import DELTA, model_of

import kvsim
from kvsim.errors import KvsimError
from kvsim.models.config import find_model
from kvsim.models.layers import KvFormat
from kvsim.models.layout import CacheLayout

GOLDEN = MIRROR.parent / "golden"


@pytest.mark.parametrize(
    ("name", "block", "token", "slots_per_hybrid_block", "blocks", "slots"),
    [
        ("gpt-oss-120b", 64, 36_864, 1, 2, 2),
        ("gemma-3-27b", 64, 81_920, 6, 16, 96),
        ("qwen3-next-80b", 576, 24_576, 3, 1, 3),
        ("gemma-4-31b-nvfp4", 64, 40_960, 10, 16, 160),
        ("mimo-v2-flash", 64, 23_040, 9, 2, 18),
        ("llama-3.1-8b", 64, 131_072, 0, 0, 0),
    ],
)
def test_slots_and_checkpoints(name, block, token, slots_per_hybrid_block, blocks, slots):
    model = find_model(name)
    layout = model.layout(64)
    assert (layout.block_size, layout.slot_bytes, model.bytes_per_token) == (block, block * token, token)
    assert (layout.slots_per_hybrid_block, layout.checkpoint_blocks, layout.checkpoint_slots) == (
        slots_per_hybrid_block,
        blocks,
        slots,
    )


@pytest.mark.skipif(not GOLDEN.is_dir(), reason="needs golden/ beside the folder of KVSIM_MIRROR")
def test_as_many_slots_as_vllm_has():
    rows = pd.read_csv(GOLDEN / "hybrid.csv").drop_duplicates(["model", "capacity_bytes"])
    assert rows.model.nunique() == 3
    for row in rows.itertuples():
        layout = find_model(GOLDEN / row.model).layout(64)
        assert (layout.block_size, row.capacity_bytes // layout.slot_bytes) == (row.block_size, row.capacity_blocks)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("deepseek-r1", (70_272, 35_136, 35_136)),
        ("deepseek-v3.2", (78_324, 43_188, 48_068)),
        ("glm-5", (100_152, 55_224, 61_464)),
        ("glm-5.2", (92_628, 47_700, 53_940)),
    ],
)
def test_latent_and_sparse_bytes_a_token(name, sizes):
    formats = KvFormat("bf16"), KvFormat("fp8"), KvFormat("fp8", scaled_sparse_entries=True)
    assert tuple(find_model(name).with_kv_format(kv).bytes_per_token for kv in formats) == sizes


def test_compressed_layers_keep_an_entry_for_several_tokens_and_a_window():
    model = find_model("deepseek-v4-pro")
    assert (model.kv_dtype, round(model.bytes_per_token)) == ("fp8", 5511)
    assert (model.layout(64).window, model.layout(64).slots_per_hybrid_block) == (128, 7)


def test_a_block_grows_with_the_state_on_each_gpu():
    model = find_model("qwen3-next-80b")
    formats = KvFormat("fp8"), KvFormat(gpus=2), KvFormat(gpus=4)
    assert [model.with_kv_format(kv).layout(16).block_size for kv in formats] == [1072, 544, 272]
    assert model.layout(512).block_size == 1024


def test_windows_of_several_lengths_count_as_the_longest(tmp_path):
    changes = {"sliding_window": [128, 0, 512, 0] * 2, "layer_types": ["sliding_attention", "full_attention"]}
    assert model_of(tmp_path, changes).layout(64) == CacheLayout(64, 64 * 4096, 64 * 4096, 1, 512)


def test_a_window_that_covers_the_whole_context_is_full_attention(tmp_path):
    model = model_of(tmp_path, {"sliding_window": 128, "max_position_embeddings": 128})
    assert model.layout(64) == CacheLayout(64, 64 * 8192, 64 * 8192)


def test_with_windows_alone_a_request_holds_its_window_and_little_else(tmp_path):
    model = model_of(tmp_path, {"sliding_window": 1025})
    layout = model.layout(64)
    assert (model.bytes_per_token, model.warnings) == (8192, [])
    assert layout.checkpoint_slots * layout.slot_bytes == 1024 * 8192
    window_and_chunk_bytes = (1024 + 512 + 64) * 8192
    assert layout.peak_slots(8192, 512) * layout.slot_bytes == pytest.approx(window_and_chunk_bytes, rel=0.03)
    assert model_of(tmp_path, {"sliding_window": 1025}, kv_bytes_per_token=1000).bytes_per_token == 1000


def test_with_windows_alone_a_long_prompt_fits_a_small_cache_and_its_next_turn_hits(tmp_path):
    model_of(tmp_path, {"sliding_window": 1025})
    trace = tmp_path / "turns.jsonl"
    turns = [
        {"timestamp": 60_000 * turn, "input_length": 64 * blocks, "output_length": 10, "hash_ids": list(range(blocks))}
        for turn, blocks in enumerate([300, 320])
    ]
    trace.write_text("\n".join(map(json.dumps, turns)))
    # That is room for 4,096 tokens.
    for capacity in ("32MiB", "4096-tokens"):
        result = kvsim.run(trace, "lru", capacity, model=tmp_path, block_size=64)
        assert result["hit_tokens"].item() == 64 * 299
    with pytest.raises(KvsimError, match="bytes or tokens"):
        kvsim.run(trace, "lru", 64, model=tmp_path, block_size=64)


@pytest.mark.parametrize("attention", ["full_attention", "sliding_attention"])
def test_beside_recurrent_layers_a_checkpoint_is_the_state_and_the_window(tmp_path, attention):
    layer_types = ["sliding_attention", attention, "linear", "linear"]
    model = model_of(tmp_path, DELTA | {"sliding_window": 257, "layer_types": layer_types})
    layout = model.layout(64)
    # A layer's state takes 71,680 bytes. It is padded to a layer's part of a block, which is 128 tokens of 1,024 bytes.
    num_window_layers = 2 * layer_types.count("sliding_attention")
    assert (layout.block_size, layout.checkpoint_blocks, model.warnings) == (128, 1, [])
    assert layout.checkpoint_slots * layout.slot_bytes == 4 * 128 * 1024 + num_window_layers * 256 * 1024


def test_a_stated_size_is_that_of_a_slot():
    assert find_model("gemma-3-27b", kv_bytes_per_token=1001).layout(64) == CacheLayout(64, 64_064, 64_064, 6, 1024)
    assert find_model(None, kv_bytes_per_token=10).layout(16) == CacheLayout(16, 160, 160)


def test_slots_for_one_request():
    assert CacheLayout(64, 1, 1).peak_slots(6401, 512) == 101
    assert CacheLayout(64, 1, 1, 6, 1024).peak_slots(6400, 512) == 100 + 6 * (16 + 8 + 1)
    assert CacheLayout(64, 1, 1, 6, 1024).peak_slots(128, 512) == 2 + 6 * 2
    assert CacheLayout(576, 1, 1, 3).peak_slots(5760, 8192) == 10 + 3 * 4
