"""The fields of a Hugging Face config.json, under whichever names a model gives them."""

import re
from dataclasses import dataclass, field
from typing import Any

_OTHER_NAMES = {
    "num_hidden_layers": "n_layer n_layers num_layers num_transformer_layers",
    "hidden_size": "n_embd n_embed d_model model_dim",
    "num_attention_heads": "n_head n_heads num_heads num_query_heads attention_heads",
    "num_key_value_heads": "num_kv_heads n_head_kv kv_n_heads multi_query_group_num num_attention_groups",
    "head_dim": "attention_head_dim kv_channels hidden_size_per_head",
    "intermediate_size": "ffn_hidden_size ffn_dim n_inner",
    "dense_intermediate_size": "intermediate_size_mlp mlp_only_intermediate_size first_dense_intermediate_size",
    "moe_intermediate_size": "expert_ffn_hidden_size",
    "num_experts": "num_local_experts n_routed_experts moe_num_experts",
    "num_experts_per_tok": "num_experts_per_token experts_per_token top_k_experts moe_topk moe_top_k moe_k",
    "n_shared_experts": "num_shared_experts num_shared_expert moe_num_shared_experts",
    "shared_expert_intermediate_size": "moe_shared_expert_intermediate_size shared_intermediate_size share_expert_dim",
    "moe_latent_size": "routed_expert_hidden_size",
    "first_k_dense_replace": "num_dense_layers moe_layer_start_index",
    "moe_layer_freq": "decoder_sparse_step interleave_moe_layer_step expert_layer_period moe_layer_interval",
    "layer_types": "layers_block_type block_types attention_layers",
    "attn_layer_indices": "full_attn_idxs",
    "full_attention_interval": "attn_layer_period layer_group_size",
    "sliding_window": "sliding_window_size attention_window_size window_size attention_chunk_size",
    "sliding_window_pattern": "_sliding_window_pattern global_attn_every_n_layers no_rope_layer_interval",
    "max_position_embeddings": "n_positions max_seq_len seq_length model_max_length",
    "num_nextn_predict_layers": "mtp_num_hidden_layers num_mtp_modules",
    "mamba_num_heads": "mamba_n_heads",
    "mamba_head_dim": "mamba_d_head",
    "mamba_d_state": "ssm_state_size mamba_state_dim",
    "mamba_n_groups": "n_groups mamba_num_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_expand": "expand",
    "mamba_ssm_dtype": "mamba_ssm_cache_dtype",
    "quantization_config": "compression_config",
    "bits": "w_bit",
    "group_size": "q_group_size",
}
_NEVER_ZERO = frozenset(
    ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
)
# Contexts and vocabularies run to millions of tokens. No width or count of a real model comes near a million.
_COUNTS_TOKENS = re.compile("position_embeddings|vocab_size|sliding_window$")
_MOST_TOKENS = 10**9
_MOST_OF_A_DIMENSION = 10**6
# What a model's own class takes for a field that its config leaves out, where that is not what most do.
_GEMMA = {"head_dim": 256, "tie_word_embeddings": True}
_DEFAULTS: dict[str, dict[str, int]] = {
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA | {"sliding_window_pattern": 6},
    "gpt_oss": {"sliding_window_pattern": 2},
    "llama4_text": {"sliding_window_pattern": 4, "n_shared_experts": 1},
    "qwen3": {"head_dim": 128},
    "qwen3_next": {"attn_output_gate": True, "full_attention_interval": 4},
}
# Multimodal models keep the language model's fields in a section, and some keep those of attention in another.
_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config", "attn_config", "ffn_config")
# A field that is named like this, and that nothing read, may change what is cached.
_BEARS_ON_CACHE = re.compile(
    r"(^|_)(kv|cla|swa|mla|yoco)(_|$)|key_value|multi_query|hybrid|cross_att|loop|recurrent|ut_steps|encoder_decoder$"
    r"|(layer|block|mixer|attn|attention)s?_(types?|pattern|list|configs?|indices|idxs?|ids|map|overrides|setting)"
    r"|(attn|attention)_(layers?|period|interval|freq)|heads?\w*_per_layer|head_?(dim|size)|(query|attention)_groups"
)
_HARMLESS = re.compile(
    r"mtp|mamba|linear|index|vision|audio|mlp|norm|bias|scale|gate|rope|offset|nope|sparse|^qk_head_dim"
)


def _names_of(key: str) -> list[str]:
    return [f"{key}_per_layer", key, *_OTHER_NAMES.get(key, "").split()]


@dataclass(frozen=True)
class ConfigFields:
    """Raises ValueError for a field that is missing or of the wrong kind, and remembers which were asked for."""

    values: dict[str, Any]
    layer: int = 0
    asked: set[str] = field(default_factory=set)
    gaps: list[str] = field(default_factory=list)
    """Why the weights or the step time cannot be worked out. A replay needs neither."""
    _found: dict[str, object] = field(default_factory=dict)

    @classmethod
    def of(cls, config: object) -> "ConfigFields":
        if not isinstance(config, dict):
            raise ValueError("it is no JSON object")
        values = dict(config)
        for section in _SECTIONS:
            if isinstance(inner := values.pop(section, None), dict):
                values |= {key: value for key, value in inner.items() if value is not None}
        return cls(_DEFAULTS.get(str(values.get("model_type")), {}) | values)

    def at(self, layer: int, **overrides: object) -> "ConfigFields":
        """As one layer sees them: a list of numbers has one for each layer."""
        if overrides:
            return ConfigFields(self.values | overrides, layer, self.asked, self.gaps)
        return ConfigFields(self.values, layer, self.asked, self.gaps, self._found)

    def get(self, key: str) -> object:
        """None where it is absent, zero or empty."""
        if key not in self._found:
            names = _names_of(key)
            self.asked.update(names)
            self._found[key] = next(filter(None, map(self.values.get, names)), None)
        return self._found[key]

    def number(self, key: str, default: int | None = None) -> int:
        """Return a whole number. A 0 stands for a field that is left out, unless no model could have it."""
        if key in _NEVER_ZERO and default != 0 and self.get(key) is None:
            self.refuse_zero(key)
        value = self.get(key) or default
        if isinstance(value, list):
            value = value[min(self.layer, len(value) - 1)]
        if value is None:
            raise ValueError(f"{key} is missing")
        most = _MOST_TOKENS if _COUNTS_TOKENS.search(key) else _MOST_OF_A_DIMENSION
        if not isinstance(value, int | float) or not 0 <= value <= most or value % 1:
            raise ValueError(f"{self.name_of(key)} is not a whole number from 0 to {most:,}: {value!r:.40}")
        return int(value)

    def refuse_zero(self, key: str) -> None:
        if self.values.get(name := self.name_of(key)) == 0:
            raise ValueError(f"{name} is 0")

    def name_of(self, key: str) -> str:
        """Return the name that this config gives the field."""
        stated = [name for name in _names_of(key) if self.values.get(name) is not None]
        return next((name for name in stated if self.values[name]), stated[0] if stated else key)

    def needed(self, key: str, stand_in: int = 0) -> int:
        """A number whose absence is a gap, and no error."""
        if self.get(key) is None:
            self.note_gap(f"{key} is missing")
        return self.number(key, stand_in)

    def note_gap(self, reason: str) -> None:
        if reason not in self.gaps:
            self.gaps.append(reason)

    def listed(self, key: str) -> list[object]:
        value = self.get(key) or []
        if not isinstance(value, list | str):
            raise ValueError(f"{key} is not a list")
        return list(value)

    def section(self, key: str) -> "ConfigFields":
        if not isinstance(inner := self.get(key) or {}, dict):
            raise ValueError(f"{key} is no JSON object")
        return ConfigFields(inner, gaps=self.gaps)

    def not_understood(self) -> list[str]:
        unread = (key for key, value in self.values.items() if value and key not in self.asked)
        return [key for key in unread if _BEARS_ON_CACHE.search(key) and not _HARMLESS.search(key)]
