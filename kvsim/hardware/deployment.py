"""What a model on some GPUs gives an engine: room for the cache, and the time of a step."""

from dataclasses import dataclass, replace
from functools import cached_property

from kvsim.errors import KvsimError
from kvsim.hardware.gpus import Gpu, find_gpu, gpu_presets
from kvsim.hardware.roofline import Placement, Roofline, fitted_constants
from kvsim.hardware.step_time import StepTime
from kvsim.models.config import DTYPE_BYTES, Model, find_dtype

__all__ = ["Deployment", "deploy", "find_gpu"]

_GIB = 1 << 30
_UTILIZATION = 0.9
_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MOST_GPUS = 1024
_GPUS_IN_A_NODE = 8
# A size of replica that is chosen or suggested leaves the cache at least this share of the usable memory.
_USEFUL_CACHE = 0.1
_LONGEST_SHORT_WINDOW = 1024
_MEASURED_GPUS = ("a100", "h100", "h200", "b200", "rtx-4090", "rtx-pro-6000")


@dataclass(frozen=True)
class Deployment:
    model_name: str
    placement: Placement
    gpu_memory_utilization: float
    assumptions: list[str]
    """Each default that was taken."""
    warnings: list[str]
    """Beyond the model's own."""

    @property
    def bytes_per_token(self) -> float:
        """Over all GPUs of the replica, with the copies of KV heads or of a latent cache."""
        return self.placement.kv_bytes_on_one_gpu * self.placement.tensor_parallel_size

    @property
    def kv_tokens(self) -> int:
        """The capacity. It raises if the model does not fit, so leave it alone where the user states one."""
        tokens = _kv_tokens(self.placement, self.gpu_memory_utilization)
        if tokens < 1:
            raise KvsimError(self._does_not_fit())
        return tokens

    @cached_property
    def step_time(self) -> StepTime:
        # The errors are those that scripts/fit_step_time.py prints.
        sparse = self.placement.shape.expert_weights
        kind, typical, worst = ("mixtures of experts", 16, 40) if sparse else ("dense models", 9, 25)
        return Roofline(self.placement, fitted_constants()).step_time(
            f"Step times come from the model's shape and the GPU's data sheet. On {kind} and GPUs left out of the "
            f"fit, TPOT was off by {typical}% at the median, and by over {worst}% in a tenth of the runs; TTFT by "
            "about 30%. `kvsim calibrate` fits your own deployment."
        )

    def _does_not_fit(self) -> str:
        placement, share = self.placement, self.gpu_memory_utilization
        gpus, narrower = placement.tensor_parallel_size, DTYPE_BYTES[placement.weight_dtype] / 2
        changes = {f"--tensor-parallel-size {(larger := _smallest(placement, share)).tensor_parallel_size}": larger}
        for dtype in ("fp8", "int4"):
            if DTYPE_BYTES[dtype] <= narrower:
                changes[f"--weight-dtype {dtype}"] = replace(placement, weight_dtype=dtype)
        changes |= {f"--gpu {name}": replace(placement, gpu=gpu) for name, gpu in gpu_presets().items()}
        fitting = [
            f"{option} ({_kv_tokens(changed, share):,} tokens of cache)"
            for option, changed in changes.items()
            if _is_useful(changed, share)
        ]
        return (
            f"{self.model_name} does not fit on {gpus} × {placement.gpu.name}: its {placement.weight_dtype} weights "
            f"take {placement.weight_bytes / _GIB:,.0f} GiB, and at --gpu-memory-utilization {share:g} there are "
            f"{max(gpus * _usable_bytes(placement.gpu, share), 0) / _GIB:,.0f} GiB for weights and cache. "
            + (f"It would fit with {', or '.join(fitting[:4])}" if fitting else "Raise that, or give --capacity")
        )


def _usable_bytes(gpu: Gpu, utilization: float) -> float:
    """Less the engine's activations and buffers, which are larger on large GPUs, as its default batches are."""
    memory = gpu.memory_gib * _GIB
    return memory * utilization - min(4 * _GIB, memory / 15)


def _kv_tokens(placement: Placement, utilization: float) -> int:
    room = _usable_bytes(placement.gpu, utilization) - placement.weight_bytes / placement.tensor_parallel_size
    return int(room / placement.kv_bytes_on_one_gpu)


def _is_useful(placement: Placement, utilization: float) -> bool:
    usable = placement.tensor_parallel_size * _usable_bytes(placement.gpu, utilization)
    return placement.weight_bytes <= (1 - _USEFUL_CACHE) * usable


def _splits_evenly(placement: Placement, gpus: int) -> bool:
    return all(layers.heads % gpus == 0 for layers in placement.shape.attention)


def _smallest(placement: Placement, utilization: float) -> Placement:
    """On the fewest GPUs that leave a useful cache, or as it is if none do."""
    sized = (replace(placement, tensor_parallel_size=gpus) for gpus in _SIZES if _splits_evenly(placement, gpus))
    return next((each for each in sized if _is_useful(each, utilization)), placement)


def deploy(
    model: Model,
    gpu: Gpu,
    tensor_parallel_size: int | None = None,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
) -> Deployment:
    """Pass None for what the user left out: its default is then listed in `assumptions`."""
    shape, name, gpus, share = model.shape, str(model.name), tensor_parallel_size, gpu_memory_utilization
    if shape is None:
        raise KvsimError("--gpu needs a --model whose shape is known. Without one, give --timing and --capacity")
    if shape.expert_share is None:
        raise KvsimError(f"{name} does not say how many experts it has, and so how large it is: add num_experts")
    if gpus is not None and not (isinstance(gpus, int) and 1 <= gpus <= _MOST_GPUS):
        raise KvsimError(f"--tensor-parallel-size must be a whole number from 1 to {_MOST_GPUS:,}, not {gpus}")
    if share is not None and not 0 < share <= 1:
        raise KvsimError(f"--gpu-memory-utilization must be above 0 and at most 1, like 0.9, not {share}")
    dtype = find_dtype("--weight-dtype", weight_dtype) if weight_dtype else shape.weight_dtype
    if dtype is None:
        raise KvsimError(f"the quantization_config of {name} is not understood: give --weight-dtype")
    assumptions = [] if weight_dtype else [f"--weight-dtype {dtype}, as the model's config has it"]
    if share is None:
        share = _UTILIZATION
        assumptions.append(f"--gpu-memory-utilization {share}")
    scale = model.bytes_per_token / (shape.cached_per_token * DTYPE_BYTES[model.kv_dtype])
    placement = Placement(shape, gpu, gpus or 1, dtype, model.kv_dtype, scale)
    if gpus is None:
        placement = _smallest(placement, share)
        assumptions.append(f"--tensor-parallel-size {placement.tensor_parallel_size}, the fewest GPUs that hold it")
    if placement.dense_dtype != dtype:
        assumptions.append(f"only the experts are {dtype}, and the other weights bf16")
    return Deployment(name, placement, share, assumptions, _warnings(name, placement))


def _warnings(name: str, placement: Placement) -> list[str]:
    gpu, gpus, attention = placement.gpu, placement.tensor_parallel_size, placement.shape.attention
    warnings = []
    presets = gpu_presets()
    if gpu not in (presets[key] for key in _MEASURED_GPUS):
        warnings.append(f"Step times on {gpu.name} were never checked against a measurement.")
    if not _splits_evenly(placement, gpus):
        warnings.append(f"{gpus} GPUs do not divide the {attention[0].heads} heads of {name}; vLLM would refuse that.")
    if gpus > _GPUS_IN_A_NODE:
        warnings.append(f"{gpus} GPUs usually span machines. Their network is not modelled, so times are too short.")
    if gpus > 1 and not gpu.gpu_link_gb_per_second:
        warnings.append("These GPUs talk over PCIe. In two such runs, simulated TPOT was 13% and 22% too short.")
    if any(layers.latent_rank for layers in attention):
        copies = f" Each of the {gpus} GPUs holds a copy of it." if gpus > 1 else ""
        warnings.append(f"Step times with a latent (MLA) cache were never checked against a measurement.{copies}")
    if window := max((layers.window or 0 for layers in attention), default=0):
        longer = f", also where a context is shorter than their {window:,} tokens" * (window > _LONGEST_SHORT_WINDOW)
        warnings.append(f"Step times do allow for sliding windows: those layers attend to one full window{longer}.")
    return warnings
