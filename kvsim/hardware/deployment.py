"""What a model on some GPUs gives an engine: room for the cache, and the time of a step."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property

from kvsim.errors import KvsimError
from kvsim.hardware.acceptance import acceptance_of, default_acceptance_length
from kvsim.hardware.constants import fitted_constants
from kvsim.hardware.engines import ENGINES, batch_limits, memory_share, takes_fp8_cache
from kvsim.hardware.evidence import step_time_source
from kvsim.hardware.gpus import Gpu, find_gpu, gpu_presets
from kvsim.hardware.parallelism import check_parallelism, even_sizes
from kvsim.hardware.placement import Placement
from kvsim.hardware.reserve import fitted_reserve
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.step_time import StepTime
from kvsim.models.config import DTYPE_BYTES, Model
from kvsim.models.layers import KvFormat
from kvsim.models.layout import CacheLayout
from kvsim.models.shape import Shape
from kvsim.models.weights import BF16, Use
from kvsim.specs import unknown

__all__ = ["Deployment", "default_acceptance_length", "deploy", "find_gpu"]

VLLM_BLOCK_SIZE = 64
_GIB = 1 << 30
# A suggested context is a multiple of this.
_CONTEXT_STEP = 1024
_VAST_CONTEXT = 262_144


@dataclass(frozen=True)
class Deployment:
    """One data-parallel rank, which is a whole replica where there is only one."""

    model: Model
    """As this rank holds it: with the cache's type on this GPU, and sizes over all of its GPUs."""
    gpu: Gpu
    stated_memory_share: float | None
    context_length: int | None
    """The longest request, which the cache must hold."""
    max_num_batched_tokens: int
    """Under SGLang, before it is divided between the ranks."""
    max_num_seqs: int
    assumptions: list[str]
    """Each default that was taken."""
    data_parallel_size: int = 1
    expert_parallel: bool = False
    engine: str = "vllm"
    speculative_tokens: int = 0
    acceptance_length: float | None = None
    """None without drafts."""

    @property
    def model_name(self) -> str:
        return str(self.model.name)

    @cached_property
    def placement(self) -> Placement:
        assert self.model.shape
        layout = self.data_parallel_size, self.expert_parallel, self.engine, self.speculative_tokens
        return Placement(self.model.shape, self.gpu, self.model.kv, *layout)

    @property
    def ranks_step_together(self) -> bool:
        return self.placement.ranks_step_together

    @property
    def gpu_memory_utilization(self) -> float:
        return self.stated_memory_share or memory_share(self.placement, self.max_num_batched_tokens)

    @property
    def weight_bytes_per_gpu(self) -> int:
        return round(self.placement.weight_bytes)

    @property
    def cache_bytes_per_gpu(self) -> int:
        return max(self._usable_bytes - self.weight_bytes_per_gpu, 0)

    def layout(self, usual_block_size: int) -> CacheLayout:
        return self.model.layout(usual_block_size)

    def kv_slots(self, usual_block_size: int) -> int:
        """The capacity. It raises unless that holds one context, so leave it alone where the user states one."""
        if not self.holds_a_context(usual_block_size):
            raise KvsimError(self._does_not_fit(usual_block_size))
        return self._slots(usual_block_size)

    def holds_a_context(self, usual_block_size: int) -> bool:
        needed = self.layout(usual_block_size).slots_to_run(self.context_length or 1, self.max_num_batched_tokens)
        return self._slots(usual_block_size) >= needed

    def with_vast_context_cut(self) -> "Deployment":
        """As vLLM's `--max-model-len auto`, but only where a context of a million would leave hundreds of thousands."""
        if self.holds_a_context(VLLM_BLOCK_SIZE) or (longest := self._longest_context(VLLM_BLOCK_SIZE)) < _VAST_CONTEXT:
            return self
        note = f"--max-model-len {longest}, since these GPUs do not hold the model's {self.context_length:,}"
        return replace(self, context_length=longest, assumptions=[*self.assumptions, note])

    @cached_property
    def step_time(self) -> StepTime:
        return Roofline(self.placement, fitted_constants()).step_time(step_time_source(self.placement))

    @property
    def _usable_bytes(self) -> int:
        reserve = fitted_reserve().total(self.placement, self.max_num_batched_tokens, self.max_num_seqs)
        return int(self.gpu.memory_gib * _GIB * self.gpu_memory_utilization - reserve)

    def _slots(self, usual_block_size: int) -> int:
        return int(self.cache_bytes_per_gpu * self.model.kv.gpus / self.layout(usual_block_size).slot_bytes)

    def _tokens(self, usual_block_size: int) -> int:
        return self._slots(usual_block_size) * self.layout(usual_block_size).block_size

    def _keeping(self, kv: KvFormat) -> "Deployment":
        return replace(self, model=self.model.kept_as(kv))

    def _on_fewest_gpus(self, usual_block_size: int) -> "Deployment":
        """That hold a context, or as it is if none do."""
        sizes = even_sizes(self.placement.shape, self.data_parallel_size, self.expert_parallel)
        sized = (self._keeping(replace(self.model.kv, gpus=gpus)) for gpus in sizes)
        return next((each for each in sized if each.holds_a_context(usual_block_size)), self)

    def _remedies(self, block: int) -> list[str]:
        """Single changes, each of which leaves room for a context."""
        kv, shape, larger = self.model.kv, self.placement.shape, self._on_fewest_gpus(block)
        changes = {f"--tensor-parallel-size {larger.model.kv.gpus}": larger}
        if DTYPE_BYTES[kv.dtype] > 1:
            changes["--kv-dtype fp8"] = self._keeping(replace(kv, dtype="fp8"))
        for dtype in ("fp8", "int4"):
            narrower = replace(self.model, shape=shape.with_weights_in(dtype))
            changes[f"--weight-dtype {dtype}"] = replace(self, model=narrower)
        for name, gpu in gpu_presets().items():
            # Another GPU brings its own defaults, so it must fit under the less favourable.
            own = self.max_num_batched_tokens, self.max_num_seqs
            budget, sequences = map(max, batch_limits(self.engine, gpu), own)
            moved = replace(self, gpu=gpu, max_num_batched_tokens=budget, max_num_seqs=sequences)
            dtype = "bf16" if takes_fp8_cache(self.engine, self.model, self.gpu) else kv.dtype
            changes[f"--gpu {name}"] = moved._keeping(_kv_format(self.engine, gpu, kv.gpus, dtype))
        found = [option for option, each in changes.items() if each.holds_a_context(block)]
        longest = self._longest_context(block)
        return found[:4] + ([f"--max-model-len {longest}"] if longest else [])

    def _longest_context(self, block: int) -> int:
        """That is shorter than its own and would fit, or 0."""

        def too_long(tokens: int) -> bool:
            return not replace(self, context_length=tokens).holds_a_context(block)

        return _CONTEXT_STEP * bisect_left(
            range(_CONTEXT_STEP, self.context_length or 0, _CONTEXT_STEP), True, key=too_long
        )

    def _does_not_fit(self, block: int) -> str:
        gpus, remedies, tokens = self.placement.expert_gpus, self._remedies(block), self._tokens(block)
        left = f", which leaves {tokens:,} tokens of cache{' on each rank' * (self.data_parallel_size > 1)}"
        left += f" for a context of {self.context_length or 1:,}"
        left += " and its side blocks" * (self.layout(block).side_slots > 0)
        return (
            f"{self.model_name} does not fit on {gpus} × {self.gpu.name}: its {self.placement.weight_dtype} weights "
            f"take {gpus * self.weight_bytes_per_gpu / _GIB:,.0f} GiB, and at --gpu-memory-utilization "
            f"{self.gpu_memory_utilization:g} there are {max(gpus * self._usable_bytes, 0) / _GIB:,.0f} GiB for "
            f"weights and cache{left if tokens else ''}. "
            + (f"It would fit with {', or '.join(remedies)}" if remedies else "Raise that, or give --capacity")
        )


def _kv_format(engine: str, gpu: Gpu, gpus: int, dtype: str) -> KvFormat:
    scaled = gpu.architecture in ("hopper", "blackwell-rtx")
    copies = gpu.architecture in ("cdna", "cdna4") or engine == "sglang"
    return KvFormat(dtype, gpus, scaled_sparse_entries=scaled, host_keeps_copies=copies)


def _checked_shape(model: Model, weight_dtype: str | None) -> Shape:
    if model.gaps:
        raise KvsimError(
            f"--gpu cannot work out the weights and step times of {model.name}: {'; '.join(model.gaps)}. "
            "Mend its config, or give --timing and --capacity"
        )
    if model.shape is None:
        raise KvsimError("--gpu needs a --model whose shape is known. Without one, give --timing and --capacity")
    if weight_dtype:
        return model.shape.with_weights_in(weight_dtype)
    if model.shape.weight_dtype is None:
        raise KvsimError(f"the quantization_config of {model.name} is not understood: give --weight-dtype")
    return model.shape


def deploy(
    model: Model,
    gpu: Gpu,
    tensor_parallel_size: int | None = None,
    weight_dtype: str | None = None,
    gpu_memory_utilization: float | None = None,
    max_model_len: int | None = None,
    max_num_batched_tokens: int | None = None,
    max_num_seqs: int | None = None,
    usual_block_size: int = VLLM_BLOCK_SIZE,
    *,
    data_parallel_size: int = 1,
    expert_parallel: bool = False,
    engine: str = "vllm",
    speculative_tokens: int = 0,
    acceptance_length: float | None = None,
) -> Deployment:
    """Pass None for what the user left out. Of types, memory and GPUs, each default is listed in `assumptions`."""
    shape, share = _checked_shape(model, weight_dtype), gpu_memory_utilization
    if engine not in ENGINES:
        raise KvsimError(unknown("--engine", engine, ENGINES))
    check_parallelism(str(model.name), shape, tensor_parallel_size, data_parallel_size, expert_parallel)
    accepted, about_drafts = acceptance_of(model, speculative_tokens, acceptance_length)
    if share is not None and not 0 < share <= 1:
        raise KvsimError(f"--gpu-memory-utilization must be above 0 and at most 1, like 0.9, not {share}")
    kv_dtype = "fp8" if takes_fp8_cache(engine, model, gpu) else model.kv_dtype
    kv, (budget, sequences) = _kv_format(engine, gpu, tensor_parallel_size or 1, kv_dtype), batch_limits(engine, gpu)
    model = replace(model, shape=shape).kept_as(kv)
    deployment = Deployment(
        replace(model, shape=shape.with_drafters(speculative_tokens)) if speculative_tokens else model,
        gpu,
        share,
        max_model_len or model.context_length,
        max_num_batched_tokens or budget,
        max_num_seqs or sequences,
        [],
        data_parallel_size,
        expert_parallel,
        engine,
        speculative_tokens,
        accepted,
    )
    assumptions = []
    if not model.kv_dtype_given:
        reason = f", as {ENGINES[engine]} takes it for this model"
        assumptions.append(f"--kv-dtype {kv.dtype}" + reason * (kv.dtype != "bf16"))
    if not weight_dtype:
        assumptions.append(f"--weight-dtype {shape.weight_dtype}, as the model's config has it")
    elif shape.weight_dtype != BF16.dtype and all(
        each.format == BF16 for each in shape.weights if each.use is Use.DENSE
    ):
        assumptions.append(f"only the experts are {shape.weight_dtype}, and the other weights bf16")
    if tensor_parallel_size is None:
        deployment = deployment._on_fewest_gpus(usual_block_size)
    if share is None:
        assumptions.append(f"--gpu-memory-utilization {deployment.gpu_memory_utilization:g}")
    if tensor_parallel_size is None:
        gpus = deployment.model.kv.gpus
        assumptions.append(f"--tensor-parallel-size {gpus}, the fewest GPUs that hold it and one context")
    return replace(deployment, assumptions=assumptions + about_drafts)
