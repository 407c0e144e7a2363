"""Reads one attention layer from a config: what it caches, and its weight matrices."""

from typing import NamedTuple

from msgspec.structs import replace

from kvsim.models.layers import AttentionLayers, CompressedLayers, IndexLayers, LatentLayers, SparseLayers
from kvsim.models.reading.fields import ConfigFields
from kvsim.models.weights import Matrix

# DeepSeek V4 has an index in the layers that compress this many tokens into an entry. The others read all entries.
_INDEXED_COMPRESSION_RATIO = 4
_INDEX_KEYS = ("index_topk", "index_n_heads", "index_head_dim")


class Attention(NamedTuple):
    """The attention of one layer."""

    parts: list[AttentionLayers]
    """The ways in which the layer attends, the main one first. Sparse attention, for example, also has an index."""
    matrices: list[Matrix]


def read_attention(layer: ConfigFields, *, is_sliding: bool, num_layers: int) -> Attention:
    """Return the attention of one layer, in a model that has `num_layers` in all."""
    if layer.get("compress_ratios") or str(layer.get("model_type")).startswith("deepseek_v4"):
        return _read_compressed(layer)
    if layer.get("qk_nope_head_dim"):
        # Only latent attention has that field. If its rank is missing, that is the fault to name.
        layer.expect("kv_lora_rank")
        layer.ignore("qk_rope_head_dim", "q_lora_rank")
    attention = _read_latent(layer) if layer.get("kv_lora_rank") else _read_ordinary(layer)

    window = layer.expected_number("sliding_window") if is_sliding else 0
    # A window that covers the longest context never drops a token.
    if window >= layer.number("max_position_embeddings", window + 1):
        window = 0
    main_part, *other_parts = attention.parts
    main_part = replace(main_part, window=window, shares_cache=_reads_earlier_layers_cache(layer, num_layers))
    return Attention([main_part, *other_parts], attention.matrices)


def _reads_earlier_layers_cache(layer: ConfigFields, num_layers: int) -> bool:
    """Return True if the layer stores no cache of its own. Configs have three ways to say so."""
    index = layer.layer_index
    layers_per_cache = layer.number("cla_share_factor", 1)
    signs_of_sharing = [
        index >= num_layers - layer.number("num_kv_shared_layers", 0),
        layer.number("kv_source_layers", index) != index,
        layer.get("use_cla") and index % layers_per_cache,
    ]
    return any(signs_of_sharing)


def _is_sparse(layer: ConfigFields) -> bool:
    """Return True if the config has any field of a sparse attention's index."""
    return any(layer.get(key) for key in _INDEX_KEYS)


def _read_ordinary(layer: ConfigFields) -> Attention:
    """Return multi-head, grouped-query or multi-query attention."""
    hidden_size = layer.number("hidden_size")
    heads = layer.number("num_attention_heads")
    key_width = layer.number("head_dim", hidden_size // heads)
    value_width = layer.number("v_head_dim", key_width)
    kv_heads = _num_kv_heads(layer, heads)
    if _is_sparse(layer):
        index_key = next(key for key in _INDEX_KEYS if layer.get(key))
        raise ValueError(f"it has {index_key} and no kv_lora_rank: sparse attention of a kind that kvsim does not know")

    # An output gate is computed by the query's matrix, which doubles that matrix.
    query_width = 2 * key_width if layer.get("attn_output_gate") else key_width
    matrices = [
        Matrix("self_attn.q_proj", hidden_size * heads * query_width),
        Matrix("self_attn.k_proj", hidden_size * kv_heads * key_width, max_shards=kv_heads),
        Matrix("self_attn.v_proj", hidden_size * kv_heads * value_width, max_shards=kv_heads),
        Matrix("self_attn.o_proj", heads * value_width * hidden_size),
    ]
    entry_width = key_width + value_width
    part = AttentionLayers(heads=heads, kv_heads=kv_heads, cached_width=entry_width, pair_width=entry_width)
    return Attention([part], matrices)


def _num_kv_heads(layer: ConfigFields, heads: int) -> int:
    """Return the layer's number of KV heads. Raise unless it divides the number of query heads."""
    kv_heads = layer.number("num_key_value_heads", heads)
    is_multi_query = layer.get("multi_query") or layer.get("attn_type") == "multiquery_attention"
    # Falcon's newer architecture ignores `multi_query`.
    if is_multi_query and not layer.get("new_decoder_architecture"):
        kv_heads = 1
    if kv_heads and heads % kv_heads:
        raise ValueError(
            f"{layer.name_of('num_key_value_heads')} is {kv_heads}, "
            f"and must divide {layer.name_of('num_attention_heads')}, which is {heads}"
        )
    # Configs that have these fields also state the number of KV heads.
    layer.ignore("multi_query_attention", "num_query_groups")
    return kv_heads


def _read_latent(layer: ConfigFields) -> Attention:
    """Return multi-head latent attention (MLA), or the sparse attention that is built on it."""
    hidden_size = layer.number("hidden_size")
    heads = layer.number("num_attention_heads")
    rank = layer.number("kv_lora_rank")
    # A key has a rotary part, which a few models set to 0, and a part without positions.
    rope_width = 0 if layer.values.get("qk_rope_head_dim") == 0 else layer.expected_number("qk_rope_head_dim")
    nope_width = layer.number("qk_nope_head_dim")
    key_width = nope_width + rope_width
    value_width = layer.expected_number("v_head_dim", nope_width)
    cached_width = rank + rope_width
    pair_width = key_width + value_width
    # Configs with latent attention often carry these fields too, but the models do not use them.
    layer.ignore("head_dim", "num_key_value_heads", "num_kv_heads")

    matrices = [
        *_query_matrices(layer, heads * key_width),
        Matrix("self_attn.kv_a_proj_with_mqa", hidden_size * cached_width, max_shards=1),
        Matrix("self_attn.kv_b_proj", rank * heads * (nope_width + value_width)),
        Matrix("self_attn.o_proj", heads * value_width * hidden_size),
    ]
    if layer.get("mla_use_output_gate"):
        matrices.append(Matrix("self_attn.g_proj", hidden_size * heads * value_width))
    if not _is_sparse(layer):
        latent = LatentLayers(heads=heads, cached_width=cached_width, pair_width=pair_width, rank=rank)
        return Attention([latent], matrices)

    top_k = layer.expected_number("index_topk")
    sparse = SparseLayers(heads=heads, cached_width=cached_width, pair_width=pair_width, rank=rank, top_k=top_k)
    if _reuses_earlier_layers_index(layer):
        return Attention([sparse], matrices)
    # In GLM-5.3 several tokens are pooled into one key of the index.
    index = _read_index(layer, tokens_per_entry=layer.number("index_kpool", 1))
    return Attention([sparse, *index.parts], matrices + index.matrices)


def _read_compressed(layer: ConfigFields) -> Attention:
    """Return DeepSeek V4's attention: a window of recent tokens, and in most layers compressed entries for the rest."""
    hidden_size = layer.number("hidden_size")
    heads = layer.number("num_attention_heads")
    width = layer.number("head_dim")
    tokens_per_entry = layer.expected_number("compress_ratios")
    output_groups = layer.expected_number("o_groups")
    output_rank = layer.expected_number("o_lora_rank")
    # This model always has one KV head, and its config describes an index even if no layer has one.
    layer.ignore("num_key_value_heads", *_INDEX_KEYS)

    recent_tokens = CompressedLayers(
        heads=heads,
        cached_width=width,
        pair_width=2 * width,
        position_width=layer.expected_number("qk_rope_head_dim"),
        window=layer.expected_number("sliding_window"),
    )
    matrices = [
        *_query_matrices(layer, heads * width),
        Matrix("self_attn.kv_proj", hidden_size * width, max_shards=1),
        Matrix("self_attn.o_a_proj", heads * width * output_rank),
        Matrix("self_attn.o_b_proj", output_groups * output_rank * hidden_size),
    ]
    if not tokens_per_entry:
        return Attention([recent_tokens], matrices)

    older_tokens = replace(recent_tokens, window=0, tokens_per_entry=tokens_per_entry)
    if layer.get("kv_source_layer_ids") or str(layer.get("model_type")).startswith("deepseek_v41"):
        compressed = _read_shared_entries(layer, older_tokens)
    else:
        compressed = _read_own_entries(layer, older_tokens)
    return Attention([recent_tokens, *compressed.parts], matrices + compressed.matrices)


def _read_own_entries(layer: ConfigFields, entries: CompressedLayers) -> Attention:
    """Return the compressed attention of DeepSeek V4, in which every layer stores entries of its own."""
    if entries.tokens_per_entry != _INDEXED_COMPRESSION_RATIO:
        return Attention([entries], [_compressor(layer, outputs_per_token=2)])
    # Indexed entries overlap, so that each token goes into two of them.
    compressor = _compressor(layer, outputs_per_token=4)
    index = _read_index(layer, entries.tokens_per_entry)
    entries = replace(entries, top_k=layer.expected_number("index_topk"))
    return Attention([entries, *index.parts], [compressor, *index.matrices])


def _read_shared_entries(layer: ConfigFields, entries: CompressedLayers) -> Attention:
    """Return the compressed attention of DeepSeek V4.1, in which a few layers store the entries that all others read.

    Likewise only some layers have an index. One that stores no entries scans the keys of the last layer that does.
    """
    for key in ("kv_source_layer_ids", "index_source_layer_ids"):
        if not layer.get(key):
            raise ValueError(f"{key} is missing")
    stores_entries = layer.layer_index in layer.as_list("kv_source_layer_ids")
    has_index = layer.layer_index in layer.as_list("index_source_layer_ids")

    top_k = layer.expected_number("index_topk")
    attention = Attention([replace(entries, top_k=top_k, shares_cache=not stores_entries)], [])
    if stores_entries:
        # An entry for a single token needs no gate.
        attention.matrices.append(_compressor(layer, outputs_per_token=1 if entries.tokens_per_entry == 1 else 2))
    if has_index:
        index = _read_index(layer, entries.tokens_per_entry)
        attention.parts.extend(replace(part, shares_cache=not stores_entries) for part in index.parts)
        attention.matrices.extend(index.matrices)
    return attention


def _compressor(layer: ConfigFields, outputs_per_token: int) -> Matrix:
    """Return the matrix that computes a token's value and gate for each compressed entry that it goes into."""
    numbers = outputs_per_token * layer.number("hidden_size") * layer.number("head_dim")
    return Matrix("self_attn.compressor", numbers, max_shards=1)


def _query_matrices(layer: ConfigFields, total_query_width: int) -> list[Matrix]:
    """Return the matrix that computes all heads' queries, or its two low-rank factors if the model has those."""
    hidden_size = layer.number("hidden_size")
    rank = layer.number("q_lora_rank", 0)
    if not rank:
        return [Matrix("self_attn.q_proj", hidden_size * total_query_width)]
    return [
        Matrix("self_attn.q_a_proj", hidden_size * rank, max_shards=1),
        Matrix("self_attn.q_b_proj", rank * total_query_width),
    ]


def _reuses_earlier_layers_index(layer: ConfigFields) -> bool:
    """Return True if a sparse layer has no index, and attends to the entries that an earlier layer's index picked."""
    # These two are read first, because a config may have them beside the list that overrides them.
    offset = layer.number("index_skip_topk_offset", 2)
    period = layer.number("index_topk_freq", 1)
    layer.ignore("index_topk_pattern")
    if indexer_types := layer.as_list("indexer_types") or layer.as_list("index_topk_pattern"):
        indexer_type = indexer_types[layer.layer_index % len(indexer_types)]
        if indexer_type not in ("full", "shared", "F", "S"):
            raise ValueError(f"indexer_types has {indexer_type!r:.40}, a kind of layer that kvsim does not know")
        return indexer_type in ("shared", "S")
    # Otherwise the first few layers all have an index, and after them one layer in every `index_topk_freq` does.
    layers_past_offset = max(layer.layer_index + 1 - offset, 0)
    return layers_past_offset % period > 0


def _read_index(layer: ConfigFields, tokens_per_entry: int) -> Attention:
    """Return the index with which a sparse layer picks the entries to attend to."""
    hidden_size = layer.number("hidden_size")
    heads = layer.expected_number("index_n_heads", 1)
    width = layer.expected_number("index_head_dim")
    matrices = [
        Matrix("self_attn.indexer.wq_b", layer.number("q_lora_rank", hidden_size) * heads * width, max_shards=1),
        Matrix("self_attn.indexer.wk", hidden_size * width, max_shards=1),
    ]
    index = IndexLayers(heads=heads, cached_width=width, pair_width=width or 1, tokens_per_entry=tokens_per_entry)
    return Attention([index], matrices)
