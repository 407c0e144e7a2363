"""Reads a checkpoint's `quantization_config`: the number format of each matrix, and the type of the KV cache.

Each quantization tool has its own way to write this. A config may give a format for each module, for each of some
groups of modules, or for the whole model, and it may list modules that stay unquantized.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from kvsim.models.reading.fields import ConfigFields
from kvsim.models.reading.modules import ModuleNames
from kvsim.models.weights import BF16, FP8, MXFP4, MXFP8, NVFP4, Matrix, Use, WeightFormat

# The keys under which different tools list the modules that are not quantized.
_UNQUANTIZED_KEYS = (
    "exclude_modules",
    "ignore",
    "modules_to_not_convert",
    "ignored_layers",
    "exclude",
    "llm_int8_skip_modules",
)
_EVERY_MATRIX = ModuleNames(["layers"])
# Each group of weights shares a scale of this many bits.
_FLOAT_SCALE_BITS = 8
_INTEGER_SCALE_BITS = 16
_BITSANDBYTES_GROUP_SIZE = 64


class FormatRule(NamedTuple):
    """Some modules, and the format of their weights. The format is None if kvsim does not understand it."""

    modules: ModuleNames
    format: WeightFormat | None


@dataclass(frozen=True, kw_only=True)
class Quantization:
    """The formats of a checkpoint's weights and cache."""

    rules: list[FormatRule]
    """The first rule that includes a matrix gives its format."""
    kv_dtype: str | None
    """The cache type that the checkpoint declares, if any."""

    @property
    def understood(self) -> bool:
        """True if kvsim knows every format that the config names."""
        return all(rule.format for rule in self.rules)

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
    if unquantized := [name for key in _UNQUANTIZED_KEYS for name in _module_names(settings, key)]:
        rules.append(FormatRule(ModuleNames(unquantized), BF16))
    if expert_dtype := config.get("expert_dtype"):
        expert_format = {"fp4": MXFP4, "fp8": FP8}.get(str(expert_dtype))
        rules.append(FormatRule(ModuleNames(["mlp.experts."]), expert_format))
    rules += _rules_for_quantized_modules(settings)
    return Quantization(rules=rules, kv_dtype=_declared_kv_dtype(settings))


def _module_names(settings: ConfigFields, key: str) -> list[object]:
    """Return the names in a field that holds either one module name or a list of them."""
    value = settings.get(key)
    return [value] if isinstance(value, str) else settings.as_list(key)


def _rules_for_quantized_modules(settings: ConfigFields) -> list[FormatRule]:
    """Return the rules from whichever way the config gives its formats: by module, by group, or for the whole model."""
    if settings.section("quantized_layers").values:
        return _rules_by_module(settings.section("quantized_layers"))
    if settings.section("config_groups").values:
        return _rules_by_group(settings)
    describes_weights = any(value for key, value in settings.values.items() if not key.startswith(("kv_", "producer")))
    algorithm_is_null = "quant_algo" in settings.values and settings.values["quant_algo"] is None
    if not describes_weights or algorithm_is_null:
        return []
    return [FormatRule(_EVERY_MATRIX, _format_of_method(settings))]


def _rules_by_module(modules: ConfigFields) -> list[FormatRule]:
    """Return a rule for each format in `quantized_layers`, which has settings for each module by name."""
    names_by_format = defaultdict(list)
    for name in modules.values:
        names_by_format[_format_of_method(modules.section(name))].append(name)
    return [FormatRule(ModuleNames(names), weight_format) for weight_format, names in names_by_format.items()]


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
        weight_format = _format_of_group(group, settings)
        if not targets or "Linear" in targets:
            general_rules.append(FormatRule(_EVERY_MATRIX, weight_format))
        else:
            specific_rules.append(FormatRule(ModuleNames(targets), weight_format))
    return specific_rules + general_rules


def _format_of_group(group: ConfigFields, settings: ConfigFields) -> WeightFormat | None:
    """Return the format that a group describes by its type, bits and group size, or None if it is not understood."""
    weights = group.section("weights")
    bits = weights.number("num_bits", 0)
    group_size = _group_size(weights)
    if weights.get("type") != "float":
        return _integer_format(bits, group_size, has_zero_points=weights.values.get("symmetric") is False)
    if bits == 4 and not group_size:
        is_mxfp4 = "mxfp4" in _method_names(group) or "mxfp4" in _method_names(settings)
        return MXFP4 if is_mxfp4 else NVFP4
    if bits not in (4, 8):
        return None
    scale_bits_per_weight = _FLOAT_SCALE_BITS / group_size if group_size else 0
    return WeightFormat(f"fp{bits}", bits + scale_bits_per_weight)


def _method_names(settings: ConfigFields) -> str:
    """Return, in lower case, the text of every field in which a tool may name its method."""
    return " ".join(str(settings.get(key)) for key in ("quant_method", "quant_algo", "format")).lower()


def _format_of_method(settings: ConfigFields) -> WeightFormat | None:
    """Return the format that follows from the method's name and its options, or None if it is not understood."""
    method = _method_names(settings)
    group_size = _group_size(settings)
    if "nvfp4" in method:
        return WeightFormat("fp4", 4 + _FLOAT_SCALE_BITS / group_size) if group_size else NVFP4
    # AMD's Quark gives the weights' type in a section of its own.
    quark_dtype = str(settings.section("global_quant_config").section("weight").get("dtype"))
    if "mxfp4" in method or quark_dtype == "fp4":
        return MXFP4
    if "mxfp8" in method:
        return MXFP8
    if "fp8" in method or quark_dtype.startswith("fp8"):
        return FP8
    if settings.get("load_in_4bit"):
        # This is bitsandbytes. Its scales have 32 bits, unless they are quantized too.
        scale_bits = 8 if settings.get("bnb_4bit_use_double_quant") else 32
        return WeightFormat("int4", 4 + scale_bits / _BITSANDBYTES_GROUP_SIZE)
    if settings.get("load_in_8bit") or "w8a" in method:
        return WeightFormat("int8", 8)

    # What remains are integer methods such as AWQ and GPTQ. AWQ has zero points unless it says otherwise.
    bits_in_name = 4 if "w4a" in method or "int4" in method else 0
    declares_zero_points = settings.values.get("zero_point", settings.get("quant_method") == "awq")
    has_zero_points = bool(declares_zero_points) or settings.values.get("sym") is False
    return _integer_format(settings.number("bits", bits_in_name), group_size, has_zero_points)


def _group_size(settings: ConfigFields) -> int:
    """Return how many weights share a scale, or 0 if a whole row or more does. Some tools write that as -1."""
    return 0 if settings.get("group_size") == -1 else settings.number("group_size", 0)


def _integer_format(bits: int, group_size: int, has_zero_points: bool) -> WeightFormat | None:
    """Return the format of integer weights with their scales and zero points, or None unless they have 2 to 8 bits."""
    if not 2 <= bits <= 8:
        return None
    bits_per_group = _INTEGER_SCALE_BITS + bits if has_zero_points else _INTEGER_SCALE_BITS
    extra_bits_per_weight = bits_per_group / group_size if group_size else 0
    return WeightFormat(f"int{bits}", bits + extra_bits_per_weight)


def _declared_kv_dtype(settings: ConfigFields) -> str | None:
    """Return "fp8" if the checkpoint declares an fp8 cache, and otherwise None."""
    declared = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if isinstance(declared, dict):
        is_fp8 = declared.get("type") == "float" and declared.get("num_bits") == 8
    else:
        is_fp8 = str(declared).lower().startswith("fp8")
    return "fp8" if is_fp8 else None
