"""Finds the model that `--model` names, and says how much KV cache its tokens take."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from kvsim.errors import KvsimError
from kvsim.models.dtypes import DTYPE_BYTES, find_dtype
from kvsim.models.layers import CompressedLayers, KvFormat
from kvsim.models.layout import CacheLayout, cache_layout, token_bytes
from kvsim.models.presets import find_preset, preset_name, presets
from kvsim.models.reading.assemble import read_context_length, read_shape
from kvsim.models.reading.fields import ConfigFields
from kvsim.models.reading.quantization import Quantization, read_quantization
from kvsim.models.shape import Shape
from kvsim.overwrite import will_read

__all__ = ["DTYPE_BYTES", "Model", "find_dtype", "find_model", "preset_name", "presets"]

_MAX_BYTES_PER_TOKEN = 1e9
# Fields whose names start like this size only the weights. If one is missing, the cache's size is still right.
_WEIGHT_ONLY_FIELDS = ("vocab_size", "intermediate_size", "moe_intermediate_size", "num_experts", "o_")


@dataclass(frozen=True, kw_only=True)
class Model:
    """A model, together with the format in which its KV cache is stored.

    Sizes are summed over the `kv.gpus` GPUs that share the model. That is one GPU until the model is deployed.
    """

    name: str | None
    """The preset's name or the config's path. It is None if the user gave only `--kv-bytes-per-token`."""
    kv: KvFormat
    shape: Shape | None = None
    """The model's dimensions. They are None if there is no config, or if it could not be understood."""
    context_length: int | None = None
    stated_bytes_per_token: float | None = None
    """The user's `--kv-bytes-per-token`, which overrides the size that follows from the shape."""
    kv_dtype_given: bool = False
    """True if the user chose the cache's number type, so that no engine's default may replace it."""
    unknowns: tuple[str, ...] = ()
    """What the config lacks. A replay can go on regardless, but `--gpu` refuses a model that has any."""
    warnings: list[str] = field(default_factory=list)

    @property
    def kv_dtype(self) -> str:
        """The number type of the KV cache."""
        return self.kv.dtype

    @property
    def attention_length(self) -> int | None:
        """The context length at which attention costs a token as much as all else does, or None without a shape."""
        return self.shape.attention_length if self.shape else None

    @property
    def bytes_per_token(self) -> float:
        """The KV cache that one token takes in the layers that keep every token, or else in the window layers."""
        return _int_if_whole(self.slot_bytes_per_token * self.layout(1).slots_per_block)

    @property
    def slot_bytes_per_token(self) -> float:
        """The bytes of a slot for each token of a block. It is `bytes_per_token`, unless the model has only windows."""
        layout = self.layout(1)
        return _int_if_whole(layout.slot_bytes / layout.block_size)

    @property
    def written_bytes_per_token(self) -> float:
        """The KV cache that one token writes in all layers, including those that drop it once it leaves a window."""
        if self.shape is None or self.stated_bytes_per_token:
            return self.bytes_per_token
        return _int_if_whole(token_bytes(self.shape.attention, self.kv))

    def layout(self, usual_block_size: int) -> CacheLayout:
        """Return how the cache is divided into slots, given the engine's usual block size in tokens."""
        if self.shape:
            return cache_layout(self.shape, self.kv, usual_block_size)
        assert self.stated_bytes_per_token
        slot_bytes = usual_block_size * self.stated_bytes_per_token
        return CacheLayout(block_size=usual_block_size, slot_bytes=slot_bytes, host_slot_bytes=slot_bytes)

    def with_kv_format(self, kv: KvFormat) -> "Model":
        """Return this model with its cache stored in another format.

        If the user stated the bytes a token, the format is scaled so that a token still has that size on one GPU.
        """
        if self.shape and self.stated_bytes_per_token:
            unscaled = replace(self, kv=replace(kv, gpus=1, scale=1))
            kv = replace(kv, scale=self.stated_bytes_per_token / unscaled.bytes_per_token)
        return replace(self, kv=kv)


def _int_if_whole(size: float) -> float:
    """Return a size without floating-point noise, and as an int if it is whole, so that it prints without ".0"."""
    size = round(size, 6)
    return int(size) if size % 1 == 0 else size


def find_model(
    name: str | Path | None, kv_dtype: str | None = None, kv_bytes_per_token: float | None = None
) -> Model | None:
    """Return the model with this preset name, config.json or checkpoint folder, or None if nothing was given.

    `kv_dtype` overrides the cache type that the checkpoint declares. `kv_bytes_per_token` overrides the size that
    follows from the model's shape, and can also be given without a model.
    """
    if kv_bytes_per_token is not None:
        _check_bytes_per_token(kv_bytes_per_token)
    without_config = _model_without_config(name, kv_dtype, kv_bytes_per_token)
    if name is None:
        if kv_dtype:
            hint = "; --kv-bytes-per-token already fixes the size" if kv_bytes_per_token else ""
            raise KvsimError(f"--kv-dtype needs --model{hint}")
        return without_config if kv_bytes_per_token else None
    if os.path.exists(name):
        return _complete_from_config(without_config)
    return _find_preset_model(name, kv_dtype, kv_bytes_per_token)


def _check_bytes_per_token(size: object) -> None:
    """Raise unless this is a possible value of `--kv-bytes-per-token`."""
    if not (isinstance(size, int | float) and 1 <= size <= _MAX_BYTES_PER_TOKEN):
        raise KvsimError(f"--kv-bytes-per-token must be a number from 1 to {_MAX_BYTES_PER_TOKEN:,.0f}, not {size}")


@cache
def _find_preset_model(name: str | Path, kv_dtype: str | None, kv_bytes_per_token: float | None) -> Model:
    """Return a preset's model. A search asks for it hundreds of times, and unlike a file it cannot have changed."""
    return _complete_from_config(_model_without_config(name, kv_dtype, kv_bytes_per_token))


def _model_without_config(name: str | Path | None, kv_dtype: str | None, kv_bytes_per_token: float | None) -> Model:
    """Return a model that has only what the user's options say."""
    return Model(
        name=None if name is None else str(name),
        kv=KvFormat(dtype=find_dtype("--kv-dtype", kv_dtype or "bf16")),
        stated_bytes_per_token=kv_bytes_per_token,
        kv_dtype_given=bool(kv_dtype),
    )


def _complete_from_config(model: Model) -> Model:
    """Return the model with everything added that its config says: shape, context length and cache type.

    A config that cannot be understood is an error, unless the user stated the bytes a token.
    """
    config = _load_config(str(model.name))
    try:
        quantization = read_quantization(config)
        shape = read_shape(config, quantization)
        context_length = read_context_length(config)
    except (ValueError, TypeError, ArithmeticError) as error:
        if model.stated_bytes_per_token:
            warning = f"{model.name} is not understood ({error}), so only --kv-bytes-per-token is used."
            return replace(model, unknowns=(str(error),), warnings=[warning])
        raise KvsimError(
            f"{model.name}: not a model's config.json that kvsim understands ({error}); give --kv-bytes-per-token"
        ) from None

    if quantization.unknown_cache_fields and not (model.kv_dtype_given or model.stated_bytes_per_token):
        raise KvsimError(
            f"{model.name}: kvsim does not understand {', '.join(quantization.unknown_cache_fields)} in its "
            "quantization, so the type of its KV cache is not known; give --kv-dtype"
        )
    kv = model.kv if model.kv_dtype_given else KvFormat(dtype=_default_kv_dtype(shape, quantization))
    model = replace(model, shape=shape, context_length=context_length, unknowns=tuple(config.unknowns))
    model = model.with_kv_format(kv)
    if model.stated_bytes_per_token:
        return model
    return replace(model, warnings=_missing_field_warnings(model))


def _default_kv_dtype(shape: Shape, quantization: Quantization) -> str:
    """Return the cache type that engines use for this checkpoint on any GPU, unless they are told otherwise."""
    if quantization.kv_dtype:
        return quantization.kv_dtype
    has_compressed_attention = any(isinstance(layers, CompressedLayers) for layers in shape.attention)
    return "fp8" if has_compressed_attention else "bf16"


def _missing_field_warnings(model: Model) -> list[str]:
    """Return a warning if the config lacks a field on which the size of the cache may rest."""
    doubts = [unknown for unknown in model.unknowns if not unknown.startswith(_WEIGHT_ONLY_FIELDS)]
    if not doubts:
        return []
    return [
        f"In {model.name}, {'; '.join(doubts)}. So {model.bytes_per_token:,.0f} bytes a token may be wrong. "
        "--kv-bytes-per-token sets the true size."
    ]


def _load_config(name: str) -> ConfigFields:
    """Return the fields of a config.json, of the config.json in a folder, or of a preset."""
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    if not path.is_file():
        if path.suffix == ".json":
            raise KvsimError(f"cannot read the model's {path}: no such file")
        return ConfigFields.of(find_preset(name))
    config = _read_json(path)
    # NVIDIA's checkpoints describe their quantization in a file of its own.
    quantization_path = path.with_name("hf_quant_config.json")
    if not config.get("quantization_config") and quantization_path.is_file():
        return config.overridden(quantization_config=_read_json(quantization_path).values)
    return config


def _read_json(path: Path) -> ConfigFields:
    """Return the fields of a JSON file. Raise if it does not hold a JSON object."""
    will_read(path)
    try:
        return ConfigFields.of(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise KvsimError(f"{path}: not a model's JSON file ({error})") from None
