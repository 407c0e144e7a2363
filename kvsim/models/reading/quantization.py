"""A checkpoint's `quantization_config`: the format of each matrix, and the type that it declares for the cache."""

from dataclasses import dataclass, field

from kvsim.models.reading.fields import ConfigFields
from kvsim.models.reading.modules import ModuleNames
from kvsim.models.weights import BF16, FP8, MXFP4, NVFP4, Matrix, Use, WeightFormat

_SPARING = ("exclude_modules", "ignore", "modules_to_not_convert", "ignored_layers", "exclude", "llm_int8_skip_modules")
_EVERY_MATRIX = ModuleNames(["layers"])


@dataclass(frozen=True)
class Quantization:
    formats: list[tuple[ModuleNames, WeightFormat | None]] = field(default_factory=list)
    """The first that covers a matrix holds. None for a format that is not understood."""
    kv_dtype: str | None = None

    @property
    def understood(self) -> bool:
        return all(found for _, found in self.formats)

    def format_of(self, layer: int, matrix: Matrix) -> WeightFormat:
        if matrix.use is Use.ROUTER:
            return BF16
        return next((found for names, found in self.formats if names.cover(layer, matrix.name)), None) or BF16


def read_quantization(config: ConfigFields) -> Quantization:
    found = config.section("quantization_config")
    if found.get("quantization"):
        found = found.section("quantization")  # As hf_quant_config.json has it.
    formats: list[tuple[ModuleNames, WeightFormat | None]] = []
    if spared := [name for key in _SPARING for name in _names(found, key)]:
        formats.append((ModuleNames(spared), BF16))
    if experts := config.get("expert_dtype"):
        formats.append((ModuleNames(["mlp.experts."]), {"fp4": MXFP4, "fp8": FP8}.get(str(experts))))
    return Quantization(formats + _formats(found), _kv_dtype(found))


def _names(found: ConfigFields, key: str) -> list[object]:
    return [name] if isinstance(name := found.get(key), str) else found.listed(key)


def _formats(found: ConfigFields) -> list[tuple[ModuleNames, WeightFormat | None]]:
    if (layers := found.section("quantized_layers")).values:
        by_format: dict[WeightFormat | None, list[str]] = {}
        for name in layers.values:
            by_format.setdefault(_named_format(layers.section(name)), []).append(name)
        return [(ModuleNames(names), each) for each, names in by_format.items()]
    if (groups := found.section("config_groups")).values:
        described = [groups.section(name) for name in groups.values]
        # A group that names its matrices outranks one that takes all of a class.
        ranked = sorted((group for group in described if group.get("weights")), key=_takes_all)
        return [
            (_EVERY_MATRIX if _takes_all(group) else ModuleNames(_names(group, "targets")), _group_format(group, found))
            for group in ranked
        ]
    only_the_cache = not any(value for key, value in found.values.items() if not key.startswith(("kv_", "producer")))
    if only_the_cache or found.values.get("quant_algo", "") is None:
        return []
    return [(_EVERY_MATRIX, _named_format(found))]


def _takes_all(group: ConfigFields) -> bool:
    return "Linear" in (_names(group, "targets") or ["Linear"])


def _group_format(group: ConfigFields, whole: ConfigFields) -> WeightFormat | None:
    weights = group.section("weights")
    bits, size = weights.number("num_bits", 0), _group_size(weights)
    if weights.get("type") != "float":
        return _integers(bits, size, weights.values.get("symmetric") is False)
    if bits == 4 and not size:
        return MXFP4 if "mxfp4" in f"{_method(group)} {_method(whole)}" else NVFP4
    return WeightFormat(f"fp{bits}", bits + (8 / size if size else 0)) if bits in (4, 8) else None


def _method(found: ConfigFields) -> str:
    return " ".join(str(found.get(key)) for key in ("quant_method", "quant_algo", "format")).lower()


def _named_format(found: ConfigFields) -> WeightFormat | None:
    method, size = _method(found), _group_size(found)
    if "nvfp4" in method:
        return WeightFormat("fp4", 4 + 8 / size) if size else NVFP4
    # Quark describes its weights apart.
    quark = str(found.section("global_quant_config").section("weight").get("dtype"))
    if "mxfp4" in method or quark == "fp4":
        return MXFP4
    if "mxfp8" in method:
        return WeightFormat("fp8", 8 + 8 / 32)
    if "fp8" in method or quark.startswith("fp8"):
        return FP8
    if found.get("load_in_4bit"):
        # bitsandbytes has a scale for 64 weights, in 32 bits unless that is quantized too.
        return WeightFormat("int4", 4 + (8 if found.get("bnb_4bit_use_double_quant") else 32) / 64)
    if found.get("load_in_8bit") or "w8a" in method:
        return WeightFormat("int8", 8)
    bits = found.number("bits", 4 if "w4a" in method or "int4" in method else 0)
    zero_points = found.values.get("zero_point", found.get("quant_method") == "awq") or found.values.get("sym") is False
    return _integers(bits, size, bool(zero_points))


def _group_size(found: ConfigFields) -> int:
    """0 where a whole row or more shares a scale."""
    return 0 if found.get("group_size") == -1 else found.number("group_size", 0)


def _integers(bits: int, group_size: int, zero_points: bool) -> WeightFormat | None:
    shared = (16 + bits * zero_points) / group_size if group_size else 0
    return WeightFormat(f"int{bits}", bits + shared) if 2 <= bits <= 8 else None


def _kv_dtype(found: ConfigFields) -> str | None:
    declared = found.get("kv_cache_scheme") or found.get("kv_cache_quant_algo")
    if isinstance(declared, dict):
        return "fp8" if (declared.get("type"), declared.get("num_bits")) == ("float", 8) else None
    return "fp8" if str(declared).lower().startswith("fp8") else None
