"""One attention layer of a config: the ways in which it attends, and its matrices."""

from msgspec.structs import replace

from kvsim.models.layers import AttentionLayers, CompressedLayers, IndexLayers, LatentLayers, SparseLayers
from kvsim.models.reading.fields import ConfigFields
from kvsim.models.weights import Matrix

_Attention = tuple[list[AttentionLayers], list[Matrix]]
# DeepSeek V4 indexes the layers of this ratio, and reads all entries of the others.
_INDEXED_RATIO = 4


def read_attention(layer: ConfigFields, slides: bool, layers: int) -> _Attention:
    if layer.get("compress_ratios") or layer.get("model_type") == "deepseek_v4":
        return _compressed(layer)
    if layer.get("qk_nope_head_dim"):
        layer.needed("kv_lora_rank")
    (main, *index), matrices = _latent(layer) if layer.get("kv_lora_rank") else _plain(layer)
    window = layer.needed("sliding_window") if slides else 0
    if window >= layer.number("max_position_embeddings", window + 1):
        window = 0
    return [replace(main, window=window, shares_cache=_shares_cache(layer, layers)), *index], matrices


def _shares_cache(layer: ConfigFields, layers: int) -> bool:
    index, every = layer.layer, layer.number("cla_share_factor", 1)
    return (
        index >= layers - layer.number("num_kv_shared_layers", 0)
        or layer.number("kv_source_layers", index) != index
        or bool(layer.get("use_cla") and index % every)
    )


def _is_sparse(layer: ConfigFields) -> bool:
    return any(map(layer.get, ("index_topk", "index_n_heads", "index_head_dim")))


def _plain(layer: ConfigFields) -> _Attention:
    hidden, heads = layer.number("hidden_size"), layer.number("num_attention_heads")
    key = layer.number("head_dim", hidden // heads)
    value = layer.number("v_head_dim", key)
    kv_heads = layer.number("num_key_value_heads", heads)
    one_for_all = layer.get("multi_query") or layer.get("attn_type") == "multiquery_attention"
    if one_for_all and not layer.get("new_decoder_architecture"):
        kv_heads = 1
    if kv_heads and heads % kv_heads:
        raise ValueError(
            f"{layer.name_of('num_key_value_heads')} is {kv_heads}, "
            f"and must divide {layer.name_of('num_attention_heads')}, which is {heads}"
        )
    layer.asked.update(("multi_query_attention", "num_query_groups"))  # Only ever beside the count of KV heads.
    if _is_sparse(layer):
        layer.note_gap("it has index_topk and no kv_lora_rank: sparse attention of a kind that kvsim does not know")
    matrices = [
        Matrix("self_attn.q_proj", hidden * heads * key * (2 if layer.get("attn_output_gate") else 1)),
        Matrix("self_attn.k_proj", hidden * kv_heads * key, most_parts=kv_heads),
        Matrix("self_attn.v_proj", hidden * kv_heads * value, most_parts=kv_heads),
        Matrix("self_attn.o_proj", heads * value * hidden),
    ]
    return [AttentionLayers(heads=heads, kv_heads=kv_heads, cached_width=key + value, pair_width=key + value)], matrices


def _latent(layer: ConfigFields) -> _Attention:
    hidden, heads, rank = (layer.number(key) for key in ("hidden_size", "num_attention_heads", "kv_lora_rank"))
    position = 0 if layer.values.get("qk_rope_head_dim") == 0 else layer.needed("qk_rope_head_dim")
    plain = layer.number("qk_nope_head_dim")
    key, value, width = plain + position, layer.needed("v_head_dim", plain), rank + position
    layer.asked.update(("head_dim", "num_key_value_heads", "num_kv_heads"))  # Written by habit, and unused.
    matrices = [
        *_queries(layer, heads * key),
        Matrix("self_attn.kv_a_proj_with_mqa", hidden * width, most_parts=1),
        Matrix("self_attn.kv_b_proj", rank * heads * (plain + value)),
        Matrix("self_attn.o_proj", heads * value * hidden),
    ]
    if layer.get("mla_use_output_gate"):
        matrices.append(Matrix("self_attn.g_proj", hidden * heads * value))
    if not _is_sparse(layer):
        return [LatentLayers(heads=heads, cached_width=width, pair_width=key + value, rank=rank)], matrices
    top_k = layer.needed("index_topk")
    sparse = SparseLayers(heads=heads, cached_width=width, pair_width=key + value, rank=rank, top_k=top_k)
    index, index_matrices = ([], []) if _borrows_index(layer) else _index(layer, 1)
    return [sparse, *index], matrices + index_matrices


def _compressed(layer: ConfigFields) -> _Attention:
    hidden, heads, width = (layer.number(key) for key in ("hidden_size", "num_attention_heads", "head_dim"))
    ratio, groups, rank = (layer.needed(key) for key in ("compress_ratios", "o_groups", "o_lora_rank"))
    layer.asked.add("num_key_value_heads")  # Always 1.
    recent = CompressedLayers(
        heads=heads,
        cached_width=width,
        pair_width=2 * width,
        position_width=layer.needed("qk_rope_head_dim"),
        window=layer.needed("sliding_window"),
    )
    matrices = [
        *_queries(layer, heads * width),
        Matrix("self_attn.kv_proj", hidden * width, most_parts=1),
        Matrix("self_attn.o_a_proj", heads * width * rank),
        Matrix("self_attn.o_b_proj", groups * rank * hidden),
    ]
    if not ratio:
        return [recent], matrices
    indexed = ratio == _INDEXED_RATIO
    # It has a value and a gate. Indexed entries overlap, so that each token goes into two.
    matrices.append(Matrix("self_attn.compressor", 2 * hidden * width * (2 if indexed else 1), most_parts=1))
    past = replace(recent, window=0, tokens_per_entry=ratio, top_k=layer.needed("index_topk") if indexed else 0)
    index, index_matrices = _index(layer, ratio) if indexed else ([], [])
    return [recent, past, *index], matrices + index_matrices


def _queries(layer: ConfigFields, width: int) -> list[Matrix]:
    hidden, rank = layer.number("hidden_size"), layer.number("q_lora_rank", 0)
    if not rank:
        return [Matrix("self_attn.q_proj", hidden * width)]
    return [Matrix("self_attn.q_a_proj", hidden * rank, most_parts=1), Matrix("self_attn.q_b_proj", rank * width)]


def _borrows_index(layer: ConfigFields) -> bool:
    """Whether it attends to the entries that an earlier layer picked."""
    if types := layer.listed("indexer_types") or layer.listed("index_topk_pattern"):
        own = types[layer.layer % len(types)]
        if own not in ("full", "shared", "F", "S"):
            layer.note_gap(f"indexer_types has {own!r}, a kind of layer that kvsim does not know")
        return own in ("shared", "S")
    since_first = max(layer.layer + 1 - layer.number("index_skip_topk_offset", 2), 0)
    return since_first % layer.number("index_topk_freq", 1) > 0


def _index(layer: ConfigFields, tokens_per_entry: int) -> _Attention:
    hidden, heads, width = layer.number("hidden_size"), layer.needed("index_n_heads", 1), layer.needed("index_head_dim")
    matrices = [
        Matrix("self_attn.indexer.wq_b", layer.number("q_lora_rank", hidden) * heads * width, most_parts=1),
        Matrix("self_attn.indexer.wk", hidden * width, most_parts=1),
    ]
    index = IndexLayers(heads=heads, cached_width=width, pair_width=width or 1, tokens_per_entry=tokens_per_entry)
    return [index], matrices
