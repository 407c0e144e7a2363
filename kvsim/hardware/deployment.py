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
_UTILIZATION = 0.92
_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MOST_GPUS = 1024
_GPUS_IN_A_NODE = 8
# A suggested context is a multiple of this, and so of any usual block.
_CONTEXT_STEP = 1024
_LONGEST_SHORT_WINDOW = 1024
_MEASURED_GPUS = ("a100", "h100", "h200", "b200", "rtx-4090", "rtx-pro-6000")


@dataclass(frozen=True)
class Deployment:
    model_name: str
    placement: Placement
    gpu_memory_utilization: float
    context_length: int | None
    """The longest request, which the cache must hold."""
    max_num_batched_tokens: int
    assumptions: list[str]
    """Each default that was taken."""
    warnings: list[str]
    """Beyond the model's own."""

    @property
    def max_num_seqs(self) -> int:
        return self.placement.gpu.batch_limits[1]

    @property
    def bytes_per_token(self) -> float:
        """Over all GPUs of the replica, with the copies of KV heads or of a latent cache."""
        return self.placement.kv_bytes_on_one_gpu * self.placement.tensor_parallel_size

    @property
    def weight_bytes_per_gpu(self) -> int:
        return round(self.placement.weight_bytes / self.placement.tensor_parallel_size)

    @property
    def cache_bytes_per_gpu(self) -> int:
        return max(int(self._usable_bytes) - self.weight_bytes_per_gpu, 0)

    @property
    def kv_tokens(self) -> int:
        """The capacity. It raises unless that holds one context, so leave it alone where the user states one."""
        if not self._holds_a_context:
            raise KvsimError(self._does_not_fit())
        return self._tokens

    @cached_property
    def step_time(self) -> StepTime:
        # The errors are those that scripts/fit_step_time.py prints.
        sparse = self.placement.shape.expert_weights
        kind, typical, worst = ("mixtures of experts", 17, 45) if sparse else ("dense models", 11, 34)
        return Roofline(self.placement, fitted_constants()).step_time(
            f"Step times come from the model's shape and the GPU's data sheet. On {kind}, with both the model and "
            f"the GPU left out of the fit, TPOT was off by {typical}% at the median, and by over {worst}% in a tenth "
            "of the runs; TTFT by about 30%. `kvsim calibrate` fits your own deployment."
        )

    @property
    def _usable_bytes(self) -> float:
        """Less the engine's activations and buffers, which are smaller on small GPUs, as its default batches are."""
        memory = self.placement.gpu.memory_gib * _GIB
        return memory * self.gpu_memory_utilization - min(6 * _GIB, memory / 13)

    @property
    def _tokens(self) -> int:
        return int(self.cache_bytes_per_gpu / self.placement.kv_bytes_on_one_gpu)

    @property
    def _holds_a_context(self) -> bool:
        return self._tokens >= (self.context_length or 1)

    def _on_fewest_gpus(self) -> "Deployment":
        """That hold a context, or as it is if none do."""
        sizes = (gpus for gpus in _SIZES if _splits_evenly(self.placement, gpus))
        sized = (replace(self, placement=replace(self.placement, tensor_parallel_size=gpus)) for gpus in sizes)
        return next((each for each in sized if each._holds_a_context), self)

    def _remedies(self) -> list[str]:
        """Single changes, each of which leaves room for a context."""
        placement, larger = self.placement, self._on_fewest_gpus().placement
        changes = {f"--tensor-parallel-size {larger.tensor_parallel_size}": larger}
        if DTYPE_BYTES[placement.kv_dtype] > 1:
            changes["--kv-dtype fp8"] = replace(placement, kv_dtype="fp8")
        for dtype in ("fp8", "int4"):
            if DTYPE_BYTES[dtype] < DTYPE_BYTES[placement.weight_dtype]:
                changes[f"--weight-dtype {dtype}"] = replace(placement, weight_dtype=dtype)
        changes |= {f"--gpu {name}": replace(placement, gpu=gpu) for name, gpu in gpu_presets().items()}
        changed = {option: replace(self, placement=each) for option, each in changes.items()}
        found = [f"{option} ({each._tokens:,} tokens)" for option, each in changed.items() if each._holds_a_context]
        shorter = self._tokens // _CONTEXT_STEP * _CONTEXT_STEP
        return found[:4] + [f"--max-model-len {shorter}"] * (shorter > 0)

    def _does_not_fit(self) -> str:
        placement, remedies = self.placement, self._remedies()
        gpus = placement.tensor_parallel_size
        left = f", which leaves {self._tokens:,} tokens of cache for a context of {self.context_length or 1:,}"
        return (
            f"{self.model_name} does not fit on {gpus} × {placement.gpu.name}: its {placement.weight_dtype} weights "
            f"take {placement.weight_bytes / _GIB:,.0f} GiB, and at --gpu-memory-utilization "
            f"{self.gpu_memory_utilization:g} there are {max(gpus * self._usable_bytes, 0) / _GIB:,.0f} GiB for "
            f"weights and cache{left if self._tokens else ''}. "
            + (f"It would fit with {', or '.join(remedies)}" if remedies else "Raise that, or give --capacity")
        )


def _splits_evenly(placement: Placement, gpus: int) -> bool:
    return all(layers.heads % gpus == 0 for layers in placement.shape.attention)


def deploy(
    model: Model,
    gpu: Gpu,
    tensor_parallel_size: int | None = None,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
    max_model_len: int | None = None,
    max_num_batched_tokens: int | None = None,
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
    context, budget = max_model_len or model.context_length, max_num_batched_tokens or gpu.batch_limits[0]
    deployment = Deployment(name, placement, share, context, budget, [], [])
    if gpus is None:
        placement = deployment._on_fewest_gpus().placement
        assumptions.append(
            f"--tensor-parallel-size {placement.tensor_parallel_size}, the fewest GPUs that hold it and one context"
        )
    if placement.dense_dtype != dtype:
        assumptions.append(f"only the experts are {dtype}, and the other weights bf16")
    return replace(deployment, placement=placement, assumptions=assumptions, warnings=_warnings(name, placement))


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
