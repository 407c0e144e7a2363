"""Reads the fields of a Hugging Face config.json, under whichever names a model gives them."""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

# The name that kvsim uses for a field, and the other names that configs use for it, separated by spaces.
_OTHER_NAMES = {
    "num_hidden_layers": "n_layer n_layers num_layers num_transformer_layers",
    "hidden_size": "n_embd n_embed d_model model_dim",
    "num_attention_heads": "n_head n_heads num_heads num_query_heads attention_heads",
    "num_key_value_heads": "num_kv_heads n_head_kv kv_n_heads multi_query_group_num num_attention_groups",
    "head_dim": "attention_head_dim dim_head kv_channels hidden_size_per_head",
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
    "mamba_num_heads": "mamba_n_heads n_mamba_heads",
    "mamba_head_dim": "mamba_d_head",
    "mamba_d_state": "ssm_state_size mamba_state_dim",
    "mamba_n_groups": "n_groups mamba_num_groups mamba_ngroups",
    "mamba_d_conv": "conv_kernel",
    "mamba_expand": "expand",
    "mamba_ssm_dtype": "mamba_ssm_cache_dtype",
    "quantization_config": "compression_config",
    "bits": "w_bit",
    "group_size": "q_group_size",
}
# Configs often write 0 for "not used", but no model can do without these.
_NEVER_ZERO = frozenset(
    ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
)
# Contexts and vocabularies can have millions of tokens. No other dimension of a real model comes near a million.
_COUNTS_TOKENS = re.compile("position_embeddings|vocab_size|sliding_window$")
_MAX_TOKENS = 10**9
_MAX_DIMENSION = 10**6
# Some model classes have unusual defaults for fields that their configs leave out. These are by `model_type`.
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
# Multimodal models nest the language model's fields in a section, and some models nest those of attention or of the
# feed-forward network. These sections are merged into the top level.
_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config", "attn_config", "ffn_config")


@cache
def _maximum_of(key: str) -> int:
    """Return the largest value that a real model could have in this field."""
    return _MAX_TOKENS if _COUNTS_TOKENS.search(key) else _MAX_DIMENSION


@cache
def _names_of(key: str) -> tuple[str, ...]:
    """Return every name under which a config may give this field, in order of precedence."""
    return (f"{key}_per_layer", key, *_OTHER_NAMES.get(key, "").split())


@dataclass(frozen=True, kw_only=True)
class ConfigFields:
    """A config's fields as one layer sees them. Its methods raise ValueError for a value that no model could have.

    The views of all layers share `keys_read` and `unknowns`, so that after reading the whole model the caller can tell
    what was unclear and what was ignored.
    """

    values: dict[str, Any]
    """The fields as the config spells them."""
    layer_index: int = 0
    """Where a field has a list with a number for each layer, this picks the entry."""
    keys_read: set[str] = field(default_factory=set)
    """The names that have been looked up so far."""
    unknowns: list[str] = field(default_factory=list)
    """The reasons found so far why the weights or the step time cannot be worked out. A replay needs neither."""
    _lookups: dict[str, object] = field(default_factory=dict)
    """The earlier results of `get`. Every layer asks for the same fields."""

    @classmethod
    def of(cls, config: object) -> "ConfigFields":
        """Return the fields of a parsed config, with nested sections merged in and its model class's defaults added."""
        if not isinstance(config, dict):
            raise ValueError("it is not a JSON object")
        values = dict(config)
        for section_name in _SECTIONS:
            section = values.pop(section_name, None)
            if isinstance(section, dict):
                values |= {key: value for key, value in section.items() if value is not None}
        defaults = _DEFAULTS.get(str(values.get("model_type")), {})
        return cls(values=defaults | values)

    def for_layer(self, layer_index: int) -> "ConfigFields":
        """Return these fields as the layer with this index sees them."""
        return replace(self, layer_index=layer_index)

    def overridden(self, /, **overrides: object) -> "ConfigFields":
        """Return these fields with some values replaced."""
        if not overrides:
            return self
        return replace(self, values=self.values | overrides, _lookups={})

    def get(self, key: str) -> object:
        """Return a field's value under any of its names, or None if it is absent, zero, false or empty."""
        if key not in self._lookups:
            names = _names_of(key)
            self.keys_read.update(names)
            self._lookups[key] = next((self.values[name] for name in names if self.values.get(name)), None)
        return self._lookups[key]

    def number(self, key: str, default: int | None = None) -> int:
        """Return a field as a whole number. If it is absent, return `default`, or raise if there is no default.

        A value of 0 counts as absent, except in a field that every model needs, where it is an error.
        """
        if key in _NEVER_ZERO and default != 0 and self.get(key) is None:
            self.refuse_zero(key)
        value = self.get(key) or default
        if isinstance(value, list):
            value = value[min(self.layer_index, len(value) - 1)]
        if value is None:
            raise ValueError(f"{key} is missing")
        maximum = _maximum_of(key)
        if not isinstance(value, int | float) or not 0 <= value <= maximum or value % 1:
            raise ValueError(f"{self.name_of(key)} is not a whole number from 0 to {maximum:,}: {value!r:.40}")
        return int(value)

    def expected_number(self, key: str, placeholder: int = 0) -> int:
        """Return a field as a whole number. If it is absent, record that in `unknowns` and return `placeholder`."""
        self.expect(key)
        return self.number(key, placeholder)

    def expect(self, key: str) -> None:
        """Record in `unknowns` that a field is missing, if it is."""
        if self.get(key) is None:
            self.note_unknown(f"{key} is missing")

    def as_list(self, key: str) -> list[object]:
        """Return a field as a list, which is empty if the field is absent. A string gives its characters."""
        value = self.get(key) or []
        if not isinstance(value, list | str):
            raise ValueError(f"{key} is not a list")
        return list(value)

    def section(self, key: str) -> "ConfigFields":
        """Return the fields of a nested object. There are none if it is absent."""
        values = self.get(key) or {}
        if not isinstance(values, dict):
            raise ValueError(f"{key} is not a JSON object")
        return ConfigFields(values=values, unknowns=self.unknowns)

    def refuse_zero(self, key: str) -> None:
        """Raise if the config sets this field to 0."""
        name = self.name_of(key)
        if self.values.get(name) == 0:
            raise ValueError(f"{name} is 0")

    def name_of(self, key: str) -> str:
        """Return the name that this config gives a field, for use in messages."""
        names_present = [name for name in _names_of(key) if self.values.get(name) is not None]
        for name in names_present:
            if self.values[name]:
                return name
        return names_present[0] if names_present else key

    def note_unknown(self, reason: str) -> None:
        """Record a reason why the weights or the step time cannot be worked out, unless it is recorded already."""
        if reason not in self.unknowns:
            self.unknowns.append(reason)

    def ignore(self, *names: str) -> None:
        """Mark fields as understood without using them, so that the model is not refused for them."""
        self.keys_read.update(names)

    def unread_keys(self) -> list[str]:
        """Return the fields that nothing has read, other than those that are zero, false or empty."""
        return [key for key, value in self.values.items() if value and key not in self.keys_read]
