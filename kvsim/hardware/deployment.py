"""Puts a model on GPUs, and works out what the simulated engine needs: the cache's capacity and the time of a step.

`deploy` fills in whatever the user left out with the real engine's default. If the model does not fit, the error says
which single changes would make it fit.

Several methods take `usual_block_size`, the engine's block size in tokens. A model with recurrent layers enlarges
it, so the block size that is really used is the one in `Deployment.layout`.
"""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from kvsim.errors import KvsimError
from kvsim.hardware.acceptance import choose_acceptance_length, default_acceptance_length
from kvsim.hardware.constants import fitted_constants
from kvsim.hardware.evidence import step_time_source
from kvsim.hardware.gpus import Gpu, find_gpu, gpu_presets
from kvsim.hardware.parallelism import check_parallelism, valid_tensor_parallel_sizes
from kvsim.hardware.placement import Placement
from kvsim.hardware.reserve import fitted_reserve
from kvsim.hardware.roofline import Roofline
from kvsim.hardware.step_time import StepTime
from kvsim.launch.engines import ENGINES
from kvsim.launch.vllm import BLOCK_SIZE as VLLM_BLOCK_SIZE
from kvsim.models.config import DTYPE_BYTES, Model
from kvsim.models.layers import KvFormat
from kvsim.models.layout import CacheLayout
from kvsim.models.shape import Shape
from kvsim.models.weights import BF16, Use
from kvsim.specs import unknown_name_message

__all__ = ["Deployment", "default_acceptance_length", "deploy", "find_gpu"]

_GIB = 1 << 30
# A `--max-model-len` that kvsim suggests or chooses is a multiple of this many tokens.
_CONTEXT_STEP = 1024
# kvsim shortens a model's context by itself only if at least this many tokens remain.
_MIN_SHORTENED_CONTEXT = 262_144
# The most changes of hardware or precision that an error suggests.
_MAX_REMEDIES = 4


@dataclass(frozen=True, kw_only=True)
class Deployment:
    """A model on the GPUs of one data-parallel rank. Without data parallelism, that is a whole replica."""

    model: Model
    """The model with the cache format that it has on these GPUs. Its sizes are summed over the rank's GPUs."""
    gpu: Gpu
    stated_memory_share: float | None
    """The user's `--gpu-memory-utilization`, or None for the engine's default."""
    context_length: int | None
    """The tokens in the longest request allowed (`--max-model-len`). The cache must hold one such request."""
    max_num_batched_tokens: int
    """The token budget of a step. SGLang divides it between the ranks, and this is the value before that."""
    max_num_seqs: int
    assumptions: list[str]
    """A phrase for each default that was taken, for printing."""
    data_parallel_size: int = 1
    expert_parallel: bool = False
    engine: str = "vllm"
    speculative_tokens: int = 0
    acceptance_length: float | None = None
    """The mean tokens that a request gains in a step of speculative decoding, or None without it."""

    @property
    def model_name(self) -> str:
        """The preset's name or the config's path, as the user gave it."""
        return str(self.model.name)

    @cached_property
    def placement(self) -> Placement:
        """How the model is spread over the GPUs."""
        assert self.model.shape
        return Placement(
            shape=self.model.shape,
            gpu=self.gpu,
            kv=self.model.kv,
            ranks=self.data_parallel_size,
            expert_parallel=self.expert_parallel,
            engine=self.engine,
            drafts=self.speculative_tokens,
        )

    @property
    def step_time(self) -> StepTime:
        """The step times that the formula gives with kvsim's own fitted constants."""
        return _fitted_step_time(self.placement)

    @property
    def ranks_step_together(self) -> bool:
        """True if the data-parallel ranks share experts, and so run each step in lockstep."""
        return self.placement.ranks_step_together

    @property
    def gpu_memory_utilization(self) -> float:
        """The share of each GPU's memory that the engine uses: the user's, or else the engine's default."""
        if self.stated_memory_share:
            return self.stated_memory_share
        num_gpus = self.placement.gpus_stepping_together
        return ENGINES[self.engine].default_memory_share(self.gpu, self.max_num_batched_tokens, num_gpus)

    @property
    def weight_bytes_per_gpu(self) -> int:
        """The memory that the weights take on each GPU."""
        return round(self.placement.weight_bytes)

    @property
    def cache_bytes_per_gpu(self) -> int:
        """The memory that is left for the KV cache on each GPU. It is 0 if the weights do not fit."""
        return max(self._usable_bytes_per_gpu - self.weight_bytes_per_gpu, 0)

    def layout(self, usual_block_size: int) -> CacheLayout:
        """Return how the cache is divided into slots and blocks."""
        return self.model.layout(usual_block_size)

    def kv_slots(self, usual_block_size: int) -> int:
        """Return the cache's capacity in slots. Raise if it cannot hold one full-length request.

        Do not call this when the user has stated a capacity, since the error would then be beside the point.
        """
        if not self.holds_a_context(usual_block_size):
            raise KvsimError(self._explain_why_it_does_not_fit(usual_block_size))
        return self._num_slots(self.layout(usual_block_size))

    def holds_a_context(self, usual_block_size: int) -> bool:
        """Return True if the cache has room for one request of `context_length` tokens."""
        layout = self.layout(usual_block_size)
        slots_needed = layout.peak_slots(self.context_length or 1, self.max_num_batched_tokens)
        return self._num_slots(layout) >= slots_needed

    def with_context_shortened_to_fit(self) -> "Deployment":
        """Return this deployment with its context shortened to what fits, as vLLM's `--max-model-len auto` does.

        This is meant for models with a context of a million tokens, of which hundreds of thousands fit. If the whole
        context fits, or only a short one does, the deployment is returned unchanged.
        """
        if self.holds_a_context(VLLM_BLOCK_SIZE):
            return self
        longest = self._longest_context_that_fits(VLLM_BLOCK_SIZE)
        if longest < _MIN_SHORTENED_CONTEXT:
            return self
        assumption = f"--max-model-len {longest}, since these GPUs do not hold the model's {self.context_length:,}"
        return replace(self, context_length=longest, assumptions=[*self.assumptions, assumption])

    @property
    def _usable_bytes_per_gpu(self) -> int:
        """The memory on each GPU that the weights and the cache can use between them."""
        reserved_bytes = fitted_reserve().total(self.placement, self.max_num_batched_tokens, self.max_num_seqs)
        return int(self.gpu.memory_gib * _GIB * self.gpu_memory_utilization - reserved_bytes)

    def _num_slots(self, layout: CacheLayout) -> int:
        """Return the cache's capacity in slots, however small."""
        return int(self.cache_bytes_per_gpu * self.model.kv.gpus / layout.slot_bytes)

    def _with_kv_format(self, kv: KvFormat) -> "Deployment":
        """Return this deployment with another cache format, which may mean another tensor-parallel size."""
        return replace(self, model=self.model.with_kv_format(kv))

    def _on_fewest_gpus(self, usual_block_size: int) -> "Deployment":
        """Return this deployment at the smallest tensor-parallel size that fits, or unchanged if no size does."""
        for num_gpus in valid_tensor_parallel_sizes(
            self.placement.shape, self.data_parallel_size, self.expert_parallel
        ):
            resized = self._with_kv_format(replace(self.model.kv, gpus=num_gpus))
            if resized.holds_a_context(usual_block_size):
                return resized
        return self

    def _on_other_gpu(self, gpu: Gpu) -> "Deployment":
        """Return this deployment on another kind of GPU, with settings that do not overstate the room there.

        The other GPU has its own default batch limits. The user may or may not have set ours, so the larger count.
        """
        default_tokens, default_seqs = ENGINES[self.engine].batch_limits(gpu)
        moved = replace(
            self,
            gpu=gpu,
            max_num_batched_tokens=max(default_tokens, self.max_num_batched_tokens),
            max_num_seqs=max(default_seqs, self.max_num_seqs),
        )
        # An fp8 cache that is only the default on our GPU cannot be counted on elsewhere.
        kv_dtype = "bf16" if _defaults_to_fp8_cache(self.engine, self.model, self.gpu) else self.model.kv_dtype
        return moved._with_kv_format(_kv_format(self.engine, gpu, self.model.kv.gpus, kv_dtype))

    def _longest_context_that_fits(self, usual_block_size: int) -> int:
        """Return the longest round context below `context_length` that the cache holds, or 0 if it holds none."""

        def is_too_long(num_tokens: int) -> bool:
            return not replace(self, context_length=num_tokens).holds_a_context(usual_block_size)

        lengths = range(_CONTEXT_STEP, self.context_length or 0, _CONTEXT_STEP)
        return _CONTEXT_STEP * bisect_left(lengths, True, key=is_too_long)

    def _options_that_would_fit(self, usual_block_size: int) -> list[str]:
        """Return command-line options, any one of which would leave room for a full-length request."""
        on_more_gpus = self._on_fewest_gpus(usual_block_size)
        alternatives = {f"--tensor-parallel-size {on_more_gpus.model.kv.gpus}": on_more_gpus}
        if DTYPE_BYTES[self.model.kv_dtype] > 1:
            alternatives["--kv-dtype fp8"] = self._with_kv_format(replace(self.model.kv, dtype="fp8"))
        for dtype in ("fp8", "int4"):
            quantized = replace(self.model, shape=self.placement.shape.with_weights_in(dtype))
            alternatives[f"--weight-dtype {dtype}"] = replace(self, model=quantized)
        for name, gpu in gpu_presets().items():
            alternatives[f"--gpu {name}"] = self._on_other_gpu(gpu)

        options = [option for option, changed in alternatives.items() if changed.holds_a_context(usual_block_size)]
        options = options[:_MAX_REMEDIES]
        if longest := self._longest_context_that_fits(usual_block_size):
            options.append(f"--max-model-len {longest}")
        return options

    def _explain_why_it_does_not_fit(self, usual_block_size: int) -> str:
        """Return the error message for a cache that is too small: where the memory went, and what would help."""
        num_gpus = self.placement.expert_gpus
        weight_gib = num_gpus * self.weight_bytes_per_gpu / _GIB
        usable_gib = max(num_gpus * self._usable_bytes_per_gpu, 0) / _GIB
        message = (
            f"{self.model_name} does not fit on {num_gpus} × {self.gpu.name}: its {self.placement.weight_dtype} "
            f"weights take {weight_gib:,.0f} GiB, and at --gpu-memory-utilization {self.gpu_memory_utilization:g} "
            f"there are {usable_gib:,.0f} GiB for weights and cache"
        )

        layout = self.layout(usual_block_size)
        if cache_tokens := self._num_slots(layout) * layout.block_size:
            message += f", which leaves {cache_tokens:,} tokens of cache"
            if self.data_parallel_size > 1:
                message += " on each rank"
            message += f" for a context of {self.context_length or 1:,}"
            if layout.slots_per_hybrid_block:
                message += " and its window or state blocks"

        if options := self._options_that_would_fit(usual_block_size):
            return f"{message}. It would fit with {', or '.join(options)}"
        return f"{message}. Raise --gpu-memory-utilization, or give --capacity"


@lru_cache(maxsize=256)
def _fitted_step_time(placement: Placement) -> StepTime:
    """Return a placement's step times. A plan tries thousands of deployments, which share these large tables."""
    return Roofline(placement, fitted_constants()).step_time(step_time_source(placement))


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
    """Return the deployment of a model on GPUs of one kind. Raise if an engine would refuse the options.

    The arguments mean what vLLM's options of the same names mean. Pass None for any that the user left out. The
    defaults taken for number types, memory share, GPU count and speculation are listed in the result's `assumptions`.
    A model that is too large for its GPUs is not an error yet: `Deployment.kv_slots` raises that.
    """
    shape = _shape_to_deploy(model, weight_dtype)
    if engine not in ENGINES:
        raise KvsimError(unknown_name_message("--engine", engine, ENGINES))
    check_parallelism(str(model.name), shape, tensor_parallel_size, data_parallel_size, expert_parallel)
    acceptance_length, draft_assumptions = choose_acceptance_length(model, speculative_tokens, acceptance_length)
    if gpu_memory_utilization is not None and not 0 < gpu_memory_utilization <= 1:
        raise KvsimError(
            f"--gpu-memory-utilization must be above 0 and at most 1, like 0.9, not {gpu_memory_utilization}"
        )

    kv_dtype = "fp8" if _defaults_to_fp8_cache(engine, model, gpu) else model.kv_dtype
    model = replace(model, shape=shape).with_kv_format(_kv_format(engine, gpu, tensor_parallel_size or 1, kv_dtype))
    # The drafting layers are added last, because a stated `--kv-bytes-per-token` does not include their cache.
    if speculative_tokens:
        model = replace(model, shape=shape.with_drafters(speculative_tokens))
    default_tokens, default_seqs = ENGINES[engine].batch_limits(gpu, max_num_batched_tokens)
    deployment = Deployment(
        model=model,
        gpu=gpu,
        stated_memory_share=gpu_memory_utilization,
        context_length=max_model_len or model.context_length,
        max_num_batched_tokens=max_num_batched_tokens or default_tokens,
        max_num_seqs=max_num_seqs or default_seqs,
        assumptions=[],
        data_parallel_size=data_parallel_size,
        expert_parallel=expert_parallel,
        engine=engine,
        speculative_tokens=speculative_tokens,
        acceptance_length=acceptance_length,
    )
    if tensor_parallel_size is None:
        deployment = deployment._on_fewest_gpus(usual_block_size)

    assumptions = _dtype_assumptions(model, shape, engine, weight_dtype)
    if gpu_memory_utilization is None:
        assumptions.append(f"--gpu-memory-utilization {deployment.gpu_memory_utilization:g}")
    if tensor_parallel_size is None:
        num_gpus = deployment.model.kv.gpus
        assumptions.append(f"--tensor-parallel-size {num_gpus}, the fewest GPUs that hold it and one context")
    return replace(deployment, assumptions=assumptions + draft_assumptions)


def _shape_to_deploy(model: Model, weight_dtype: str | None) -> Shape:
    """Return the model's shape, with its weights in `weight_dtype` if that is given. Raise if too little is known."""
    if model.unknowns:
        raise KvsimError(
            f"--gpu cannot work out the weights and step times of {model.name}: {'; '.join(model.unknowns)}. "
            "Correct its config, or give --timing and --capacity"
        )
    if model.shape is None:
        raise KvsimError("--gpu needs a --model whose shape is known. Without one, give --timing and --capacity")
    if weight_dtype:
        return model.shape.with_weights_in(weight_dtype)
    if model.shape.weight_dtype is None:
        raise KvsimError(
            f"the quantization of {model.name} is not understood, so its weights' size is not known: it has "
            f"{', '.join(model.shape.unknown_quantization)}. Give --weight-dtype"
        )
    return model.shape


def _defaults_to_fp8_cache(engine: str, model: Model, gpu: Gpu) -> bool:
    """Return True if the user gave no `--kv-dtype`, and the engine then picks fp8 for this model on this GPU."""
    return bool(model.shape and not model.kv_dtype_given and ENGINES[engine].defaults_to_fp8_cache(model.shape, gpu))


def _kv_format(engine: str, gpu: Gpu, num_gpus: int, dtype: str) -> KvFormat:
    """Return the format in which this engine's kernels store the cache on this GPU."""
    return KvFormat(
        dtype=dtype,
        gpus=num_gpus,
        scaled_sparse_entries=gpu.architecture in ("hopper", "blackwell-rtx"),
        host_keeps_copies=ENGINES[engine].host_keeps_copies(gpu),
        needs_full_layers_to_drop_tokens=ENGINES[engine].NEEDS_FULL_LAYERS_TO_DROP_TOKENS,
    )


def _dtype_assumptions(model: Model, shape: Shape, engine: str, stated_weight_dtype: str | None) -> list[str]:
    """Return a phrase for each assumption about the number types of the cache and the weights."""
    assumptions = []
    if not model.kv_dtype_given:
        reason = "" if model.kv_dtype == "bf16" else f", {ENGINES[engine].NAME}'s default for this model"
        assumptions.append(f"--kv-dtype {model.kv_dtype}{reason}")

    dense_layers_are_bf16 = all(weights.format == BF16 for weights in shape.weights if weights.use is Use.DENSE)
    if not stated_weight_dtype:
        assumptions.append(f"--weight-dtype {shape.weight_dtype}, as the model's config has it")
    elif shape.weight_dtype != BF16.dtype and dense_layers_are_bf16:
        assumptions.append(f"only the experts are {shape.weight_dtype}, and the other weights bf16")
    return assumptions
