"""Finds the checkpoint that a line must name for a model, and the parsers that its tool calls need."""

import json
import os
import re
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from pathlib import Path

import msgspec

from kvsim.models.config import Model, preset_name

# What a line has in place of a name that kvsim does not know.
UNKNOWN_CHECKPOINT = "MODEL"
UNKNOWN_PARSER = "TOOL_PARSER"
# These take the same memory and time, so a line has whichever of them the checkpoint has.
SIXTEEN_BIT_DTYPES = ("bf16", "fp16")


class ModelFamily(msgspec.Struct, frozen=True, kw_only=True):
    """Models that write tool calls and reasoning in the same way. checkpoints.toml lists them."""

    model_types: tuple[str, ...] = ()
    """The values of `model_type` in a config.json that are taken to be of this family."""
    checkpoints: dict[str, str] = {}
    """The Hugging Face repository for each name that `--model` accepts."""
    vllm_tool_parser: str = UNKNOWN_PARSER
    vllm_reasoning_parser: str | None = None
    dynamo_tool_parser: str = UNKNOWN_PARSER
    dynamo_reasoning_parser: str | None = None
    has_own_code: bool = False
    """True if the repository has code that the engine must be allowed to run, such as a tokenizer."""
    needs_triton_on_ampere: bool = False
    """True if, of vLLM's attention kernels for Ampere GPUs, only Triton's can run these models."""
    video_tokens: int = 0
    """The tokens of the longest video, if vLLM cannot split one between steps."""


class _Catalog(msgspec.Struct):
    family: list[ModelFamily]


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The weights that an engine loads."""

    name: str = UNKNOWN_CHECKPOINT
    """A Hugging Face repository, or a folder."""
    family: ModelFamily = field(default_factory=ModelFamily)
    quantization: str | None = None
    """The number type to which the engine must convert the weights as it loads them, if any."""
    wanted_dtype: str | None = None
    """The number type of the weights, if the reader has to find a checkpoint that has it."""
    context_length: int | None = None
    """The longest context that its config allows, if that is known."""


@cache
def families() -> list[ModelFamily]:
    """Return the families in checkpoints.toml."""
    return msgspec.toml.decode((files("kvsim.launch") / "checkpoints.toml").read_bytes(), type=_Catalog).family


def find_checkpoint(model: Model | None, published_dtype: str | None, weight_dtype: str | None) -> Checkpoint:
    """Return the checkpoint of a model, whose weights are published in one number type and simulated in another."""
    if not (model and model.name):
        return Checkpoint()
    if os.path.exists(model.name):
        name, family = _on_disk(Path(model.name))
    else:
        name, family = _published(model.name)

    published = Checkpoint(name=name, family=family, context_length=model.context_length)
    if weight_dtype == published_dtype or {weight_dtype, published_dtype} == set(SIXTEEN_BIT_DTYPES):
        return published
    # Both engines can round 16-bit weights to fp8 as they load them. Any other type takes a calibrated checkpoint.
    if weight_dtype == "fp8" and published_dtype in SIXTEEN_BIT_DTYPES:
        return replace(published, quantization="fp8")
    return replace(published, name=UNKNOWN_CHECKPOINT, wanted_dtype=weight_dtype)


def _on_disk(path: Path) -> tuple[str, ModelFamily]:
    """Return the folder and the family of a checkpoint that was given by its folder or its config.json."""
    config = path / "config.json" if path.is_dir() else path
    folder = config.parent
    # A folder's name can tell apart models whose configs are alike, such as Qwen3 and Qwen3-Coder.
    repository, family = _published(folder.name)
    if repository == UNKNOWN_CHECKPOINT and config.is_file():
        model_type = json.loads(config.read_bytes()).get("model_type")
        family = next((family for family in families() if model_type in family.model_types), ModelFamily())
    if config.name != "config.json":
        # An engine would not read this file, so its folder is not the checkpoint.
        return UNKNOWN_CHECKPOINT, family
    # With a leading dot, a relative path cannot be taken for a flag or a repository.
    return (str(folder) if folder.is_absolute() else os.path.join(".", *folder.parts)), family


@cache
def _published(name: str) -> tuple[str, ModelFamily]:
    """Return the repository and the family of a preset, in any of its spellings."""
    name = name.strip()
    # A preset stands for all checkpoints of one shape, which may differ in their parsers. So the user's name is first.
    short_name = name.rsplit("/", 1)[-1].lower().replace("-instruct", "").replace("-fp4", "-nvfp4")
    is_repository = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
    for key in (short_name, preset_name(name)):
        for family in families():
            if key in family.checkpoints:
                return (name if is_repository else family.checkpoints[key]), family
    return UNKNOWN_CHECKPOINT, ModelFamily()
