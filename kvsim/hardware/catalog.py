"""Collects what `kvsim models` lists: every model preset with its memory needs on one GPU, and every GPU preset."""

from dataclasses import dataclass

import msgspec

from kvsim.hardware.deployment import VLLM_BLOCK_SIZE, deploy
from kvsim.hardware.gpus import Gpu, gpu_presets
from kvsim.models.config import find_model
from kvsim.models.presets import OTHER_NAMES, presets


@dataclass(frozen=True, kw_only=True)
class ListedModel:
    """One model preset. Sizes are for a single GPU, so they leave out the copies that tensor parallelism makes."""

    name: str
    other_names: list[str]
    layers: dict[str, int]
    """The number of layers of each kind, such as "full", "window" or "recurrent"."""
    weight_dtype: str
    weight_bytes: int
    context_length: int | None
    kv_dtype: str
    block_size: int
    bytes_per_token: float
    """The KV cache that one token takes in the layers that keep every token."""
    checkpoint_bytes: int
    """The windows or recurrent states that a hybrid model needs to resume from a prefix. 0 for other models."""
    least_gpus: int | None
    """The fewest GPUs that hold the weights and one full-length request. None if no tensor-parallel size does."""


@dataclass(frozen=True, kw_only=True)
class Catalog:
    """All model and GPU presets."""

    gpu: str
    """The name of the GPU for which the models' figures were worked out."""
    models: list[ListedModel]
    gpus: dict[str, dict[str, object]]
    """Each GPU preset by name, with the same keys as a GPU's TOML file."""


def catalog(gpu: Gpu) -> Catalog:
    """Return all presets, with each model's memory needs on `gpu`."""
    return Catalog(
        gpu=gpu.name,
        models=[_describe_preset(name, gpu) for name in presets()],
        gpus={name: msgspec.structs.asdict(preset) for name, preset in gpu_presets().items()},
    )


def _describe_preset(name: str, gpu: Gpu) -> ListedModel:
    """Return the catalog's entry for one model preset."""
    model = find_model(name)
    assert model
    on_one_gpu = deploy(model, gpu, tensor_parallel_size=1)
    layout = on_one_gpu.layout(VLLM_BLOCK_SIZE)
    on_fewest_gpus = deploy(model, gpu)
    fits = on_fewest_gpus.holds_a_context(VLLM_BLOCK_SIZE)
    return ListedModel(
        name=name,
        other_names=[alias for alias, preset in OTHER_NAMES.items() if preset == name],
        layers=on_one_gpu.placement.shape.layer_kinds,
        weight_dtype=on_one_gpu.placement.weight_dtype,
        weight_bytes=on_one_gpu.weight_bytes_per_gpu,
        context_length=model.context_length,
        kv_dtype=on_one_gpu.model.kv_dtype,
        block_size=layout.block_size,
        bytes_per_token=on_one_gpu.model.bytes_per_token,
        checkpoint_bytes=round(layout.checkpoint_slots * layout.slot_bytes),
        least_gpus=on_fewest_gpus.placement.tensor_parallel_size if fits else None,
    )
