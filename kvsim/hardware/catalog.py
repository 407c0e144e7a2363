"""The presets, with what each model costs on one kind of GPU."""

from dataclasses import dataclass

import msgspec

from kvsim.hardware.deployment import VLLM_BLOCK_SIZE, deploy
from kvsim.hardware.gpus import Gpu, gpu_presets
from kvsim.models.config import find_model
from kvsim.models.presets import OTHER_NAMES, presets


@dataclass(frozen=True)
class ListedModel:
    """Sizes are without the copies that several GPUs would hold."""

    name: str
    other_names: list[str]
    layers: dict[str, int]
    weight_dtype: str
    weight_bytes: int
    context_length: int | None
    kv_dtype: str
    block_size: int
    bytes_per_token: float
    checkpoint_bytes: int
    least_gpus: int | None
    """That hold its weights and one whole context. None where no tensor-parallel size does."""


@dataclass(frozen=True)
class Catalog:
    gpu: str
    models: list[ListedModel]
    gpus: dict[str, dict[str, object]]
    """Each with the keys of a GPU's file."""


def catalog(gpu: Gpu) -> Catalog:
    gpus = {name: msgspec.structs.asdict(each) for name, each in gpu_presets().items()}
    return Catalog(gpu.name, [_listed(name, gpu) for name in presets()], gpus)


def _listed(name: str, gpu: Gpu) -> ListedModel:
    model = find_model(name)
    assert model
    alone, fewest = deploy(model, gpu, 1), deploy(model, gpu)
    layout = alone.layout(VLLM_BLOCK_SIZE)
    return ListedModel(
        name=name,
        other_names=[other for other, preset in OTHER_NAMES.items() if preset == name],
        layers=alone.placement.shape.layer_kinds,
        weight_dtype=alone.placement.weight_dtype,
        weight_bytes=alone.weight_bytes_per_gpu,
        context_length=model.context_length,
        kv_dtype=alone.model.kv_dtype,
        block_size=layout.block_size,
        bytes_per_token=alone.model.bytes_per_token,
        checkpoint_bytes=round(layout.checkpoint_slots * layout.slot_bytes),
        least_gpus=fewest.placement.tensor_parallel_size if fewest.holds_a_context(VLLM_BLOCK_SIZE) else None,
    )
