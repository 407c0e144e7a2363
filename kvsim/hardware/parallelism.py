"""Says which tensor-, data- and expert-parallel sizes a real engine accepts for a model."""

from kvsim.errors import KvsimError
from kvsim.models.shape import Shape

_USUAL_TENSOR_PARALLEL_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MAX_PARALLEL_SIZE = 1024
_GPUS_PER_MACHINE = 8
# The usual fp8 checkpoints have one scale for each square of this many weights by this many.
_FP8_SCALE_BLOCK = 128
_MAX_REDUNDANT_EXPERT_SHARE = 1 / 8


def valid_tensor_parallel_sizes(shape: Shape, ranks: int = 1, expert_parallel: bool = False) -> list[int]:
    """Return the usual tensor-parallel sizes that split the heads evenly, and the experts under expert parallelism."""
    sizes = [size for size in _USUAL_TENSOR_PARALLEL_SIZES if _heads_split_evenly(shape, size)]
    if expert_parallel:
        return [size for size in sizes if _experts_split_evenly(shape, ranks * size)]
    return sizes


def cuts_fp8_scale_blocks(shape: Shape, gpus: int) -> bool:
    """Return True if slicing each expert between this many GPUs would cut through a block that shares an fp8 scale.

    Without expert parallelism, the engines cannot then use their usual kernels. MiniMax on eight GPUs is an example.
    """
    has_fp8_experts = shape.weight_dtype == "fp8" and shape.experts > 0
    return has_fp8_experts and gpus > 1 and shape.expert_width % (_FP8_SCALE_BLOCK * gpus) > 0


def check_parallelism(name: str, shape: Shape, gpus: int | None, ranks: int, expert_parallel: bool) -> None:
    """Raise if an engine would refuse to split the model called `name` in this way.

    `gpus` is the tensor-parallel size, or None if it is not chosen yet. `ranks` is the data-parallel size.
    """
    for flag, size in (("--tensor-parallel-size", gpus), ("--data-parallel-size", ranks)):
        if size is not None and not (isinstance(size, int) and 1 <= size <= _MAX_PARALLEL_SIZE):
            raise KvsimError(f"{flag} must be a whole number from 1 to {_MAX_PARALLEL_SIZE:,}, not {size}")
    if gpus and not _heads_split_evenly(shape, gpus):
        layers = shape.attention[0]
        raise KvsimError(
            f"--tensor-parallel-size {gpus} does not split the {layers.heads} heads and {layers.kv_heads} KV heads of "
            f"{name} evenly, so an engine would refuse it. Choose from {valid_tensor_parallel_sizes(shape)}"
        )
    if not expert_parallel:
        return
    if not shape.experts:
        raise KvsimError(f"--enable-expert-parallel is for a mixture of experts, and {name} is dense")
    expert_gpus = ranks * (gpus or 1)
    if not _experts_split_evenly(shape, expert_gpus):
        raise KvsimError(
            f"--enable-expert-parallel cannot split the {shape.experts} experts of {name} evenly between "
            f"{expert_gpus} GPUs. Choose tensor- and data-parallel sizes whose product divides them"
        )


def num_redundant_experts(shape: Shape, gpus: int) -> int:
    """Return how many experts of a layer must be duplicated so that all GPUs hold the same number."""
    return -shape.experts % gpus


def _heads_split_evenly(shape: Shape, gpus: int) -> bool:
    """Return True if all GPUs get equally many heads, and equally many KV heads or a copy of one, as vLLM demands."""
    return all(
        layers.heads % gpus == 0 and (layers.kv_heads % gpus == 0 or gpus % layers.kv_heads == 0)
        for layers in shape.attention
        if layers.kind != "index"
    )


def _experts_split_evenly(shape: Shape, gpus: int) -> bool:
    """Return True if all GPUs can hold the same number of whole experts.

    Deployments on several machines duplicate some experts to make that so: DeepSeek's 256 become 288 on 48 GPUs.
    """
    max_redundant = shape.experts * _MAX_REDUNDANT_EXPERT_SHARE if gpus > _GPUS_PER_MACHINE else 0
    return num_redundant_experts(shape, gpus) <= max_redundant
