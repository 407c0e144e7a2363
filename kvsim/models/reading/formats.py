"""Works out a number format from the settings that a quantization tool wrote for a model, a group or a module.

Every function returns None for a format that kvsim does not understand.
"""

from kvsim.models.reading.fields import ConfigFields
from kvsim.models.weights import BF16, FP8, MXFP4, MXFP8, NVFP4, WeightFormat

# Each group of weights shares a scale of this many bits.
_FLOAT_SCALE_BITS = 8
_INTEGER_SCALE_BITS = 16
_BITSANDBYTES_GROUP_SIZE = 64


def format_of_group(group: ConfigFields, settings: ConfigFields) -> WeightFormat | None:
    """Return the format that one of the `config_groups` describes by its type, bits and group size."""
    weights = group.section("weights")
    bits = weights.number("num_bits", 0)
    group_size = _group_size(weights)
    if weights.get("type") in (None, "int"):
        return _integer_format(bits, group_size, has_zero_points=weights.values.get("symmetric") is False)
    if weights.get("type") != "float" or bits not in (4, 8):
        return None
    if bits == 4 and not group_size:
        is_mxfp4 = "mxfp4" in _method_names(group) or "mxfp4" in _method_names(settings)
        return MXFP4 if is_mxfp4 else NVFP4
    return _float_format(bits, group_size)


def format_of_quark_scheme(scheme: ConfigFields) -> WeightFormat | None:
    """Return the format that AMD's Quark describes in `global_quant_config`, or for some modules."""
    weights = scheme.section("weight")
    if not weights.values:
        return BF16
    dtype = str(weights.get("dtype"))
    if dtype == "fp4":
        return _float_format(4, _group_size(weights)) if _group_size(weights) else MXFP4
    if dtype.startswith("fp8"):
        return FP8
    bits = {"int4": 4, "uint4": 4, "int8": 8}.get(dtype, 0)
    return _integer_format(bits, _group_size(weights), has_zero_points=weights.values.get("symmetric") is False)


def format_of_method(settings: ConfigFields) -> WeightFormat | None:
    """Return the format that follows from the method's name and its options."""
    method = _method_names(settings)
    group_size = _group_size(settings)
    if settings.get("global_quant_config"):
        return format_of_quark_scheme(settings.section("global_quant_config"))
    if "nvfp4" in method:
        return _float_format(4, group_size) if group_size else NVFP4
    if "mxfp4" in method:
        return MXFP4
    if "mxfp8" in method:
        return MXFP8
    if "fp8" in method:
        return FP8
    if settings.get("load_in_4bit"):
        # This is bitsandbytes. Its scales have 32 bits, unless they are quantized too.
        scale_bits = 8 if settings.get("bnb_4bit_use_double_quant") else 32
        return WeightFormat("int4", 4 + scale_bits / _BITSANDBYTES_GROUP_SIZE)
    if settings.get("load_in_8bit") or "w8a" in method:
        return WeightFormat("int8", 8)

    # What remains are integer methods such as AWQ, GPTQ and AutoRound.
    bits_in_name = 4 if "w4a" in method or "int4" in method else 0
    bits = settings.number("bits", bits_in_name)
    if bits == BF16.bits:
        # This is how a module is exempted in AutoRound.
        return BF16
    if settings.get("data_type") not in (None, "int"):
        return None
    # AWQ has zero points unless it says otherwise.
    declares_zero_points = settings.values.get("zero_point", settings.get("quant_method") == "awq")
    has_zero_points = bool(declares_zero_points or settings.get("has_zero_point"))
    return _integer_format(bits, group_size, has_zero_points or settings.values.get("sym") is False)


def _method_names(settings: ConfigFields) -> str:
    """Return, in lower case, the text of every field in which a tool may name its method."""
    return " ".join(str(settings.get(key)) for key in ("quant_method", "quant_algo", "format")).lower()


def _group_size(settings: ConfigFields) -> int:
    """Return how many weights share a scale, or 0 if a whole row or more does. Some tools write that as -1."""
    return 0 if settings.get("group_size") == -1 else settings.number("group_size", 0)


def _float_format(bits: int, group_size: int) -> WeightFormat:
    """Return the format of floating-point weights with their scales."""
    scale_bits_per_weight = _FLOAT_SCALE_BITS / group_size if group_size else 0
    return WeightFormat(f"fp{bits}", bits + scale_bits_per_weight)


def _integer_format(bits: int, group_size: int, has_zero_points: bool) -> WeightFormat | None:
    """Return the format of integer weights with their scales and zero points, if they have 2 to 8 bits."""
    if not 2 <= bits <= 8:
        return None
    bits_per_group = _INTEGER_SCALE_BITS + bits if has_zero_points else _INTEGER_SCALE_BITS
    extra_bits_per_weight = bits_per_group / group_size if group_size else 0
    return WeightFormat(f"int{bits}", bits + extra_bits_per_weight)
