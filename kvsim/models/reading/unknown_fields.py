"""Finds the fields of a config that concern attention or quantization, and that kvsim does not know.

New models keep adding fields that change the size of the cache or the weights severalfold. To ignore one would give a
wrong size with no sign of it, so kvsim refuses the model instead. A field is known if kvsim has read it, or if this
module lists it as one that changes no size.
"""

import re

from kvsim.models.reading.fields import ConfigFields

# A field concerns attention if one of the words in its name, between underscores, matches this.
_ATTENTION_WORD = re.compile(
    r"att|attn|attentions?|q?kv|qk|keys?|values?|query|queries|heads?|cached?|latent|lora|mixer"
    r"|windows?|windowed|sliding|local|global|chunk(ed)?|sinks?|dilat\w+|stride"
    r"|index\w*|sparse|compress\w*|topk|pool\w*"
    r"|linear|mamba\d?|ssm|conv|state|recurren\w+|hybrid|loops?|looped"
    r"|mla|mqa|gqa|swa|cla|yoco|nsa|dsa|csa|hca|moba|kda|gdn"
)
# These are the other ways in which a name can say that a field concerns attention.
_ATTENTION_NAME = re.compile(
    r"^[qkv]_|^ut_steps$|^is_encoder_decoder$"
    r"|(layer|block)s?_(types?|pattern|list|configs?|indices|idxs?|ids|map|overrides|setting|shar\w+)"
    r"|shared?_layers"
)
_QUANTIZATION_NAME = re.compile(r"quant|(^|_)n?bits?(_|$)|^(weights?|experts?)_(dtype|format|precision)|fp[48]|int[48]")

# Fields of the parts of a model that have no KV cache. DeepSeek V4.1's engram tables are in host memory by default.
_OTHER_PART = re.compile(
    r"^(use_|num_|enable_)?"
    r"(vision|visual|audio|image|video|mm|moe|mlp|ffn|activation|router|mtp|dspark|engram|ple|summary|lm_head)_"
    r"|_for_mtp_|_vision_"
)
# Fields that only change the numbers that a layer computes, or how it was trained.
_ARITHMETIC_ONLY = re.compile(
    r"_(dropout|dropout_prob|pdrop|bias|eps|epsilon|norm|norm_type|layernorm|scale|scalar|scaling|multipliers?"
    r"|softcapping|theta|interleave|act|init|in_fp32|token_id|token_index|clip_threshold|(alpha|beta)_factor)$"
    r"|^(rope|scale_attn|attn_temperature|linear_(dt|a_log))_"
)
# Each of these was checked against the model's code in Transformers or vLLM.
_FIELDS_THAT_CHANGE_NO_SIZE = frozenset(
    [
        # Transformers writes these, whatever the model.
        *("use_cache", "cache_implementation", "output_attentions", "ignore_index", "chunk_size_feed_forward"),
        *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "_flash_attn_2_enabled"),
        # These choose between kernels.
        *("use_flash_attn", "use_flash_attention", "flash_attn", "attn_impl", "use_mamba_kernels"),
        *("chunk_size", "mamba_chunk_size", "reorder_and_upcast_attn", "use_logn_attn"),
        # These concern the routing of tokens to experts.
        *("topk_group", "topk_method", "norm_topk_prob", "use_grouped_topk", "shared_expert_sink"),
        # These change the arithmetic, or add weights that are too few to matter.
        *("clip_qkv", "parallel_attn", "num_ln_in_parallel_attn", "mla_use_nope", "learnable_sink", "attention_k_eq_v"),
        *("mla_scale_q_lora", "mla_scale_kv_lora", "use_head_wise_attn_gate", "attn_res_block_size"),
        *("mamba_dt_rank", "mamba_norm_before_gate", "linear_allow_neg_eigval", "linear_lower_bound"),
        # These only restrict which entries an index may pick, or say how its pooled keys are computed.
        *("candidate_source_layer_id", "candidate_topk_blocks", "candidate_block_size"),
        *("index_kpool_compress", "index_kpool_always_select_tail"),
        # This is the sum of two fields that kvsim reads.
        "qk_head_dim",
    ]
)


def refuse_unknown_attention_fields(config: ConfigFields) -> None:
    """Raise ValueError if the config has fields about attention that nothing has read. Call it after reading."""
    if config.values.get("use_bidirectional_attention") == "vision":
        # Only the tokens within an image then see each other.
        config.ignore("use_bidirectional_attention")
    unknown = [key for key in _unread_fields(config) if _concerns_attention(key)]
    if unknown:
        raise ValueError(f"it has {', '.join(unknown)}, which kvsim does not know and which may change the cache")


def unknown_quantization_fields(config: ConfigFields) -> list[str]:
    """Return the fields about quantization, outside `quantization_config`, that nothing has read."""
    return [key for key in config.unread_keys() if _QUANTIZATION_NAME.search(key.lower())]


def _unread_fields(config: ConfigFields) -> list[str]:
    """Return the fields that nothing has read, without those that are known to leave the cache as it is."""
    return [
        key
        for key in config.unread_keys()
        if not (key in _FIELDS_THAT_CHANGE_NO_SIZE or _OTHER_PART.search(key) or _ARITHMETIC_ONLY.search(key))
    ]


def _concerns_attention(key: str) -> bool:
    """Return True if a field's name suggests that it describes attention or a recurrent layer."""
    name = key.lower()
    return bool(_ATTENTION_NAME.search(name)) or any(_ATTENTION_WORD.fullmatch(word) for word in name.split("_"))
