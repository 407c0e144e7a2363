"""The ways of splitting a model between GPUs that engines allow."""

from kvsim.errors import KvsimError
from kvsim.models.shape import Shape

_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MOST_GPUS = 1024
_GPUS_IN_A_MACHINE = 8


def even_sizes(shape: Shape, ranks: int = 1, expert_parallel: bool = False) -> list[int]:
    """The usual tensor-parallel sizes that would be accepted."""
    sizes = [gpus for gpus in _SIZES if _splits_heads(shape, gpus)]
    return [gpus for gpus in sizes if not expert_parallel or _splits_experts(shape, ranks * gpus)]


def splits_scales(shape: Shape, gpus: int) -> bool:
    """Whether slicing each expert between so many GPUs cuts through fp8's blocks of scales. vLLM and SGLang then
    refuse to load the usual checkpoints, such as MiniMax's on eight GPUs, but for expert parallelism."""
    return shape.weight_dtype == "fp8" and shape.experts > 0 and gpus > 1 and shape.expert_width % (128 * gpus) > 0


def check_parallelism(name: str, shape: Shape, gpus: int | None, ranks: int, expert_parallel: bool) -> None:
    for flag, size in (("--tensor-parallel-size", gpus), ("--data-parallel-size", ranks)):
        if size is not None and not (isinstance(size, int) and 1 <= size <= _MOST_GPUS):
            raise KvsimError(f"{flag} must be a whole number from 1 to {_MOST_GPUS:,}, not {size}")
    if gpus and not _splits_heads(shape, gpus):
        first = shape.attention[0]
        raise KvsimError(
            f"--tensor-parallel-size {gpus} does not split the {first.heads} heads and {first.kv_heads} KV heads of "
            f"{name} evenly, so an engine would refuse it. Choose from {even_sizes(shape)}"
        )
    if expert_parallel and not shape.experts:
        raise KvsimError(f"--enable-expert-parallel is for a mixture of experts, and {name} is dense")
    if expert_parallel and not _splits_experts(shape, sharing := ranks * (gpus or 1)):
        raise KvsimError(
            f"--enable-expert-parallel cannot split the {shape.experts} experts of {name} evenly between {sharing} "
            "GPUs. Choose tensor- and data-parallel sizes whose product divides them"
        )


def _splits_heads(shape: Shape, gpus: int) -> bool:
    """As vLLM demands: each GPU has as many heads, and as many KV heads or a copy of one."""
    return all(
        layers.heads % gpus == 0 and (layers.kv_heads % gpus == 0 or gpus % layers.kv_heads == 0)
        for layers in shape.attention
        if layers.kind != "index"
    )


def _splits_experts(shape: Shape, gpus: int) -> bool:
    """Over several machines, copies of up to an eighth of them even it out: DeepSeek's 256 become 288 on 48 GPUs."""
    return -shape.experts % gpus <= (shape.experts / 8 if gpus > _GPUS_IN_A_MACHINE else 0)
