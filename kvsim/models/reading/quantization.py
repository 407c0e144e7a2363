"""Reads a checkpoint's `quantization_config`: the number format of each matrix, and the type of the KV cache.

Each quantization tool has its own way to write this. A config may give a format for each module, for each of some
groups of modules, or for the whole model, and it may list modules that stay unquantized.
"""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from kvsim.models.reading.fields import ConfigFields
from kvsim.models.reading.formats import format_of_group, format_of_method, format_of_quark_scheme
from kvsim.models.reading.modules import ModuleNames
from kvsim.models.reading.quantization_keys import UNQUANTIZED_MODULE_KEYS, unknown_settings
from kvsim.models.reading.unknown_fields import unknown_quantization_fields
from kvsim.models.weights import BF16, FP8, MXFP4, Matrix, Use, WeightFormat

_EVERY_MATRIX = ModuleNames(["layers"])
_ROUTED_EXPERTS = ModuleNames(["mlp.experts."])
_EXPERT_FORMATS = {"fp4": MXFP4, "mxfp4": MXFP4, "fp8": FP8, "bf16": BF16}
_CONCERNS_THE_CACHE = re.compile("kv|cache")


class FormatRule(NamedTuple):
    """Some modules, and the format of their weights."""

    modules: ModuleNames
    format: WeightFormat | None
    """It is None if kvsim does not understand the format."""
    source: str
    """The field that gave this rule, for use in messages."""


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """The formats of a checkpoint's weights and cache."""

    rules: list[FormatRule]
    """The first rule that includes a matrix gives its format."""
    kv_dtype: str | None
    """The cache type that the checkpoint declares, if any."""
    unknown_weight_fields: list[str]
    """The fields that kvsim does not understand. If there are any, the size of the weights is not known."""
    unknown_cache_fields: list[str]
    """Those that concern the KV cache. If there are any, the cache's type is not known."""

    def format_of(self, layer_index: int, matrix: Matrix) -> WeightFormat:
        """Return the format of one matrix. Routers, and matrices without a known format, are in bf16."""
        if matrix.use is Use.ROUTER:
            return BF16
        for rule in self.rules:
            if rule.modules.include(layer_index, matrix.name):
                return rule.format or BF16
        return BF16


def read_quantization(config: ConfigFields) -> Quantization:
    """Return the quantization of a model. It has no rules if the model is not quantized."""
    settings = config.section("quantization_config")
    # hf_quant_config.json nests its settings one level deeper.
    if settings.get("quantization"):
        settings = settings.section("quantization")

    rules = []
    if unquantized := [name for key in UNQUANTIZED_MODULE_KEYS for name in _module_names(settings, key)]:
        rules.append(FormatRule(ModuleNames(unquantized), BF16, "ignore"))
    if expert_dtype := config.get("expert_dtype") or settings.get("expert_dtype"):
        rules.append(FormatRule(_ROUTED_EXPERTS, _EXPERT_FORMATS.get(str(expert_dtype)), "expert_dtype"))
    rules += _exceptions_for_some_modules(settings)
    rules += _rules_for_quantized_modules(settings)

    unknown = unknown_settings(settings) + unknown_quantization_fields(config)
    unknown += [rule.source for rule in rules if rule.format is None]
    cache_key = "kv_cache_scheme" if settings.get("kv_cache_scheme") else "kv_cache_quant_algo"
    has_fp8_cache = _declares_fp8(settings.get(cache_key))
    if settings.get(cache_key) and not has_fp8_cache:
        unknown.append(cache_key)
    unknown = list(dict.fromkeys(unknown))
    return Quantization(
        rules=rules,
        kv_dtype="fp8" if has_fp8_cache else None,
        unknown_weight_fields=[name for name in unknown if not _CONCERNS_THE_CACHE.search(name)],
        unknown_cache_fields=[name for name in unknown if _CONCERNS_THE_CACHE.search(name)],
    )


def _module_names(settings: ConfigFields, key: str) -> list[object]:
    """Return the names in a field that holds one module name, a list of them, or a list of such lists."""
    value = settings.get(key)
    entries = [value] if isinstance(value, str) else settings.as_list(key)
    return [name for entry in entries for name in (entry if isinstance(entry, list) else [entry])]


def _exceptions_for_some_modules(settings: ConfigFields) -> list[FormatRule]:
    """Return the rules with which GPTQ, AutoRound and Quark give some modules another format than the model's."""
    rules = []
    # GPTQ's keys are regular expressions. Those that start with "-:" name modules that are not quantized.
    dynamic = settings.section("dynamic")
    for key in dynamic.values:
        modules = ModuleNames(["re:" + re.sub(r"^[-+]:", "", key)])
        if key.startswith("-:"):
            rules.append(FormatRule(modules, BF16, "dynamic"))
        else:
            overridden = settings.overridden(**dynamic.section(key).values)
            rules.append(FormatRule(modules, format_of_method(overridden), "dynamic"))

    # AutoRound's keys are either names or regular expressions.
    extra_config = settings.section("extra_config")
    for key in extra_config.values:
        is_pattern = re.search(r"[*+?^$()\[\]{}|\\]", key)
        modules = ModuleNames([f"re:.*(?:{key})" if is_pattern else key])
        overridden = settings.overridden(**extra_config.section(key).values)
        rules.append(FormatRule(modules, format_of_method(overridden), "extra_config"))

    schemes = settings.section("layer_quant_config")
    for key in schemes.values:
        weight_format = format_of_quark_scheme(schemes.section(key))
        rules.append(FormatRule(ModuleNames([key]), weight_format, "layer_quant_config"))
    return rules


def _rules_for_quantized_modules(settings: ConfigFields) -> list[FormatRule]:
    """Return the rules from whichever way the config gives its formats: by module, by group, or for the whole model."""
    if settings.section("quantized_layers").values:
        return _rules_by_module(settings.section("quantized_layers"))
    if settings.section("config_groups").values:
        return _rules_by_group(settings)
    other_topics = ("kv_", "producer", "expert_dtype")
    describes_weights = any(value for key, value in settings.values.items() if not key.startswith(other_topics))
    algorithm_is_null = "quant_algo" in settings.values and settings.values["quant_algo"] is None
    if not describes_weights or algorithm_is_null:
        return []
    quantized_names = _module_names(settings, "modules_in_block_to_quantize")
    modules = ModuleNames(quantized_names) if quantized_names else _EVERY_MATRIX
    method_key = "quant_algo" if settings.get("quant_algo") else "quant_method"
    return [FormatRule(modules, format_of_method(settings), f"{method_key} {settings.get(method_key)!r:.40}")]


def _rules_by_module(modules: ConfigFields) -> list[FormatRule]:
    """Return a rule for each format in `quantized_layers`, which has settings for each module by name."""
    names_by_format = defaultdict(list)
    for name in modules.values:
        names_by_format[format_of_method(modules.section(name))].append(name)
    return [
        FormatRule(ModuleNames(names), weight_format, "quantized_layers")
        for weight_format, names in names_by_format.items()
    ]


def _rules_by_group(settings: ConfigFields) -> list[FormatRule]:
    """Return a rule for each of the `config_groups`. A group that names its modules wins over one that takes all."""
    section = settings.section("config_groups")
    groups = [section.section(name) for name in section.values]
    specific_rules = []
    general_rules = []
    for group in groups:
        if not group.get("weights"):
            continue
        targets = _module_names(group, "targets")
        weight_format = format_of_group(group, settings)
        if not targets or "Linear" in targets:
            general_rules.append(FormatRule(_EVERY_MATRIX, weight_format, "config_groups"))
        else:
            specific_rules.append(FormatRule(ModuleNames(targets), weight_format, "config_groups"))
    return specific_rules + general_rules


def _declares_fp8(declared: object) -> bool:
    """Return True if a `kv_cache_scheme` or a `kv_cache_quant_algo` describes an fp8 cache."""
    if isinstance(declared, dict):
        return declared.get("type") == "float" and declared.get("num_bits") == 8
    return str(declared).lower().startswith("fp8")
