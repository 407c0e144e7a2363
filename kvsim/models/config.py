"""A model as commands use it, from a preset or a config.json: what a token costs it, and how its cache is laid out."""

import json
import os
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from kvsim.errors import KvsimError
from kvsim.models.dtypes import DTYPE_BYTES, find_dtype
from kvsim.models.layers import CompressedLayers, KvFormat
from kvsim.models.layout import CacheLayout, cache_layout, token_bytes, windows_kept_whole
from kvsim.models.presets import find_preset, preset_name, presets
from kvsim.models.reading.fields import ConfigFields
from kvsim.models.reading.quantization import read_quantization
from kvsim.models.reading.whole import read_context_length, read_shape
from kvsim.models.shape import Shape
from kvsim.overwrite import will_read

__all__ = ["DTYPE_BYTES", "Model", "find_dtype", "find_model", "preset_name", "presets"]

_MOST_BYTES_PER_TOKEN = 1e9
# Without these a replay still has the right cache.
_ONLY_OF_WEIGHTS = ("vocab_size", "intermediate_size", "moe_intermediate_size", "num_experts", "o_")


@dataclass(frozen=True)
class Model:
    """Its sizes are over the GPUs of `kv`: one, unless it is a deployment's."""

    name: str | None
    """None where the user gave only the bytes a token."""
    kv: KvFormat
    shape: Shape | None = None
    context_length: int | None = None
    stated_bytes_per_token: float | None = None
    kv_dtype_given: bool = False
    gaps: tuple[str, ...] = ()
    """What keeps its weights or its step time from being worked out."""
    warnings: list[str] = field(default_factory=list)

    @property
    def kv_dtype(self) -> str:
        return self.kv.dtype

    @property
    def attention_length(self) -> int | None:
        return self.shape.attention_length if self.shape else None

    @property
    def bytes_per_token(self) -> float:
        """In a slot, so of the layers that keep every token."""
        layout = self.layout(1)
        return _whole_if_it_is(layout.slot_bytes / layout.block_size)

    @property
    def written_bytes_per_token(self) -> float:
        """With what the layers with a window keep of it for a while."""
        if self.shape is None or self.stated_bytes_per_token:
            return self.bytes_per_token
        return _whole_if_it_is(token_bytes(self.shape.attention, self.kv))

    def layout(self, usual_block_size: int) -> CacheLayout:
        if self.shape:
            return cache_layout(self.shape, self.kv, usual_block_size)
        assert self.stated_bytes_per_token
        slot = usual_block_size * self.stated_bytes_per_token
        return CacheLayout(usual_block_size, slot, slot)

    def kept_as(self, kv: KvFormat) -> "Model":
        """A stated size holds on one GPU, whatever the format."""
        if self.shape and self.stated_bytes_per_token:
            unscaled = replace(self, kv=replace(kv, gpus=1, scale=1))
            kv = replace(kv, scale=self.stated_bytes_per_token / unscaled.bytes_per_token)
        return replace(self, kv=kv)


def _whole_if_it_is(size: float) -> float:
    size = round(size, 6)
    return int(size) if size % 1 == 0 else size


def find_model(
    name: str | Path | None, kv_dtype: str | None = None, kv_bytes_per_token: float | None = None
) -> Model | None:
    """`kv_dtype` outranks what a checkpoint declares. `kv_bytes_per_token` outranks the shape, and needs no model."""
    stated = kv_bytes_per_token
    if stated is not None and not (isinstance(stated, int | float) and 1 <= stated <= _MOST_BYTES_PER_TOKEN):
        raise KvsimError(f"--kv-bytes-per-token must be a number from 1 to {_MOST_BYTES_PER_TOKEN:,.0f}, not {stated}")
    bare = _bare(name, kv_dtype, stated)
    if name is None:
        if kv_dtype:
            raise KvsimError("--kv-dtype needs --model" + ("; --kv-bytes-per-token is final" if stated else ""))
        return bare if stated else None
    return _described(bare) if os.path.exists(name) else _described_preset(name, kv_dtype, stated)


@cache
def _described_preset(name: str | Path, kv_dtype: str | None, stated: float | None) -> Model:
    """A search asks for one hundreds of times. A file is read afresh, since it may have changed."""
    return _described(_bare(name, kv_dtype, stated))


def _bare(name: str | Path | None, kv_dtype: str | None, stated: float | None) -> Model:
    kv = KvFormat(find_dtype("--kv-dtype", kv_dtype or "bf16"))
    return Model(None if name is None else str(name), kv, stated_bytes_per_token=stated, kv_dtype_given=bool(kv_dtype))


def _described(bare: Model) -> Model:
    name, kv, stated = str(bare.name), bare.kv, bare.stated_bytes_per_token
    config = _read(name)
    try:
        quantization = read_quantization(config)
        shape, context = read_shape(config, quantization), read_context_length(config)
    except (ValueError, TypeError, ArithmeticError) as error:
        if stated:
            warning = f"{name} is not understood ({error}), and sets no cost model."
            return replace(bare, gaps=(str(error),), warnings=[warning])
        raise KvsimError(
            f"{name}: not a model's config.json that kvsim understands ({error}); give --kv-bytes-per-token"
        ) from None
    # Engines keep compressed attention in fp8 unless they are told otherwise.
    compressed = any(isinstance(layers, CompressedLayers) for layers in shape.attention)
    if not bare.kv_dtype_given:
        kv = KvFormat(quantization.kv_dtype or ("fp8" if compressed else kv.dtype))
    model = replace(bare, shape=shape, context_length=context, gaps=tuple(config.gaps)).kept_as(kv)
    return model if stated else replace(model, warnings=_warnings(model, config))


def _warnings(model: Model, config: ConfigFields) -> list[str]:
    assert model.shape
    warnings = []
    doubts = [gap for gap in model.gaps if not gap.startswith(_ONLY_OF_WEIGHTS)]
    doubts += [f"kvsim does not understand {key}" for key in config.not_understood()]
    if doubts:
        warnings.append(
            f"In {model.name}, {'; '.join(doubts)}. So {model.bytes_per_token:,.0f} bytes a token may be wrong. "
            "--kv-bytes-per-token sets the true size."
        )
    if windows_kept_whole(model.shape):
        warnings.append(
            f"{model.name} has sliding windows {'beside recurrent layers' if model.shape.recurrent else 'alone'}. "
            "They are counted as keeping every token, so an engine may have more room than this."
        )
    return warnings


def _read(name: str | Path) -> ConfigFields:
    path = Path(name, "config.json") if Path(name).is_dir() else Path(name)
    if not path.is_file():
        if path.suffix == ".json":
            raise KvsimError(f"cannot read the model's {path}: no such file")
        return ConfigFields.of(find_preset(str(name)))
    config = _read_json(path)
    beside = path.with_name("hf_quant_config.json")
    if not config.get("quantization_config") and beside.is_file():
        return config.at(0, quantization_config=_read_json(beside).values)
    return config


def _read_json(path: Path) -> ConfigFields:
    will_read(path)
    try:
        return ConfigFields.of(json.loads(path.read_bytes()))
    except (ValueError, RecursionError) as error:
        raise KvsimError(f"{path}: not a model's JSON file ({error})") from None
