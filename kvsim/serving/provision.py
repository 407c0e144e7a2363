"""What a `Setup` gives its replicas: a model on GPUs, step times, sizes and the engine's own defaults."""

from dataclasses import dataclass, replace
from typing import Self

import msgspec

from kvsim.errors import KvsimError
from kvsim.hardware.coverage import Coverage, MeasuredLayout
from kvsim.hardware.deployment import Deployment, default_acceptance_length, deploy, find_gpu
from kvsim.hardware.engines import ENGINES
from kvsim.hardware.evidence import step_time_source
from kvsim.hardware.step_time import StepTime
from kvsim.hardware.timing_file import read_timing_and_coverage
from kvsim.models.config import Model, find_model
from kvsim.serving.config import Setup
from kvsim.serving.engine.spec import Side
from kvsim.serving.tiers import TIERS, Tier, TierKind
from kvsim.sizes import UNLIMITED, parse_capacity

DEFAULT_MODEL, DEFAULT_GPU, DEFAULT_GPUS = "llama-3.1-70b", "h100", 8
DEFAULT_BUDGET, DEFAULT_SEQUENCES = 8192, 256
_SGLANG_SEQUENCES_A_CONTEXT, _SGLANG_SEQUENCES = 512, (2048, 4096)
_LINKS = (*(kind.name for kind in TIERS), "transfer")


@dataclass(frozen=True)
class Hardware:
    """Of one rank. The model's bytes a token include the copies on its GPUs. With `--timing`, neither need be known."""

    model: Model | None
    deployment: Deployment | None
    step_time: StepTime
    link_ps: dict[str, int | None]
    """The time to load a token from each tier, where it is known."""
    acceptance_length: float | None
    assumptions: list[str]
    coverage: Coverage | None
    """What the `--timing` file's benchmarks measured, if it says so and they were run on this very layout."""

    @classmethod
    def of(cls, setup: Setup) -> Self:
        about_gpus = setup.gpu, setup.tensor_parallel_size, setup.weight_dtype, setup.gpu_memory_utilization
        _check_acceptance(setup)
        if setup.timing and setup.capacity is not None and all(each is None for each in about_gpus):
            model, deployment, assumed = find_model(setup.model, setup.kv_dtype, setup.kv_bytes_per_token), None, []
            accepted = setup.acceptance_length
            if setup.speculative_tokens and accepted is None:
                accepted = default_acceptance_length(setup.model, setup.speculative_tokens)
                assumed.append(f"--acceptance-length {accepted:g}, as measured on coding prompts")
        else:
            deployment, assumed = _deployment(setup)
            model, accepted = deployment.model, deployment.acceptance_length
        step_time, coverage = _step_time(setup, deployment)
        link_ps, about_links = _link_speeds(setup, model, [step_time, deployment.step_time if deployment else None])
        return cls(
            model=model,
            deployment=deployment,
            step_time=replace(step_time, transfer_token_ps=link_ps["transfer"]),
            link_ps=link_ps,
            acceptance_length=accepted,
            assumptions=assumed + about_links,
            coverage=coverage,
        )

    def token_ps(self, kind: TierKind) -> int | None:
        return self.link_ps[kind.name]

    def side(self, setup: Setup, usual_block_size: int) -> Side:
        deployment, ranks = self.deployment, setup.data_parallel_size
        layout = self.model.layout(usual_block_size) if self.model else None
        block_size = layout.block_size if layout else usual_block_size
        if deployment and setup.capacity is None:
            capacity = ranks * deployment.kv_slots(usual_block_size)
        else:
            capacity = _blocks(setup.capacity, block_size, layout.slot_bytes if layout else None, ranks)
        filled: dict[str, object] = {"capacity": capacity, "acceptance_length": self.acceptance_length}
        budget, sequences = DEFAULT_BUDGET, DEFAULT_SEQUENCES
        if deployment:
            budget, sequences = deployment.max_num_batched_tokens, deployment.max_num_seqs
            if setup.engine == "sglang":
                contexts = capacity // ranks * block_size / (setup.max_model_len or UNLIMITED)
                fewest, most = _SGLANG_SEQUENCES
                sequences = min(max(int(_SGLANG_SEQUENCES_A_CONTEXT * contexts), fewest), most)
            filled |= {
                "gpu": deployment.placement.gpu.name,
                "tensor_parallel_size": deployment.placement.tensor_parallel_size,
                "weight_dtype": deployment.placement.weight_dtype,
                "gpu_memory_utilization": deployment.gpu_memory_utilization,
            }
        filled["max_num_batched_tokens"] = setup.max_num_batched_tokens or budget
        filled["max_num_seqs"] = setup.max_num_seqs or sequences
        # With nothing known of the model, ranks are taken to be those of a mixture of experts.
        has_experts = not (self.model and self.model.shape) or self.model.shape.expert_weights > 0
        hybrid = layout if layout and layout.side_slots else None
        return Side(setup.changed(filled), self.step_time, capacity, hybrid, ranks > 1 and has_experts)

    def tiers(self, setup: Setup, usual_block_size: int) -> tuple[Tier, ...]:
        layout = self.model.layout(usual_block_size) if self.model else None
        block_size, slot_bytes = (layout.block_size, layout.host_slot_bytes) if layout else (usual_block_size, None)
        ranks, found = setup.prefill_data_parallel_size or setup.data_parallel_size, []
        for kind in TIERS:
            if _is_zero(size := getattr(setup, kind.setting)):
                continue
            if (token_ps := self.token_ps(kind)) is None:
                raise _no_speed(f"the {kind.name} tier", kind.name)
            found.append(Tier(kind, _blocks(size, block_size, slot_bytes, 1 if kind.shared else ranks), token_ps))
        return tuple(found)


def _blocks(size: object, block_size: int, slot_bytes: float | None, ranks: int) -> int:
    if (blocks := parse_capacity(size, block_size, slot_bytes)) < ranks:
        raise KvsimError(f"a replica's {size} is {blocks} blocks, too few to divide between {ranks} ranks")
    return blocks


def _is_zero(size: object) -> bool:
    text = str(size).strip().lower()
    return text == "none" or (text[:1] == "0" and not any(digit in text for digit in "123456789"))


def _no_speed(what: str, link: str) -> KvsimError:
    return KvsimError(
        f"{what} has no speed: add {link}_token_ps to the --timing file, "
        f"or give --model with --gpu or --{link}-bandwidth"
    )


def _check_acceptance(setup: Setup) -> None:
    accepted, drafts = setup.acceptance_length, setup.speculative_tokens
    if accepted is not None and not drafts:
        raise KvsimError("--acceptance-length needs --speculative-tokens")
    if accepted is not None and not 1 <= accepted <= drafts + 1:
        raise KvsimError(
            f"--acceptance-length must be from 1 to {drafts + 1}, one more than the drafts; not {accepted}"
        )


def _deployment(setup: Setup) -> tuple[Deployment, list[str]]:
    """And what was assumed."""
    name, gpu, gpus, assumed = setup.model, setup.gpu, setup.tensor_parallel_size, []
    if name is None:
        assumed.append(f"--model {(name := DEFAULT_MODEL)}")
        if gpu is None and gpus is None:
            assumed.append(f"--tensor-parallel-size {(gpus := DEFAULT_GPUS)}")
    if gpu is None:
        assumed.append(f"--gpu {(gpu := DEFAULT_GPU)}")
    model = find_model(name, setup.kv_dtype, setup.kv_bytes_per_token)
    assert model
    deployment = deploy(
        model,
        find_gpu(gpu),
        gpus,
        setup.weight_dtype,
        setup.gpu_memory_utilization,
        setup.max_model_len,
        setup.max_num_batched_tokens,
        setup.max_num_seqs,
        data_parallel_size=setup.data_parallel_size,
        expert_parallel=setup.enable_expert_parallel,
        engine=setup.engine,
        speculative_tokens=setup.speculative_tokens,
        acceptance_length=setup.acceptance_length,
    )
    if setup.tensor_parallel_size and not setup.max_model_len and setup.capacity is None:
        deployment = deployment.with_vast_context_cut()
    whose = f"{ENGINES[setup.engine]}'s on this GPU"
    if not setup.max_num_batched_tokens:
        assumed.append(f"--max-num-batched-tokens {deployment.max_num_batched_tokens}, {whose}")
    if not setup.max_num_seqs and setup.engine == "vllm":
        assumed.append(f"--max-num-seqs {deployment.max_num_seqs}, {whose}")
    return deployment, assumed + deployment.assumptions


def _step_time(setup: Setup, deployment: Deployment | None) -> tuple[StepTime, Coverage | None]:
    """Return the step times with a statement of their error that fits this set-up, and what was measured of it."""
    if not setup.timing:
        assert deployment
        source = step_time_source(deployment.placement, prefill_workers=setup.prefill_replicas > 0)
        return replace(deployment.step_time, source=source), None
    step_time, coverage = read_timing_and_coverage(setup.timing)
    if coverage and (differences := _differences(coverage.layout, setup, deployment)):
        remark = f"The runs were of another deployment ({'; '.join(differences)}), so they do not bound the error here."
        return _with_remark(step_time, remark), None
    if coverage and coverage.of_phase("prefill") and _prefill_workers_differ(setup, coverage.layout):
        remark = "The prefill workers here are laid out otherwise, so the runs do not bound the error of prefill."
        return _with_remark(step_time, remark), coverage
    return step_time, coverage


def _prefill_workers_differ(setup: Setup, measured: MeasuredLayout) -> bool:
    gpus_differ = setup.prefill_tensor_parallel_size not in (None, measured.tensor_parallel_size)
    return gpus_differ or setup.prefill_data_parallel_size not in (None, measured.data_parallel_size)


def _with_remark(step_time: StepTime, remark: str) -> StepTime:
    return replace(step_time, source=f"{step_time.source} {remark}")


def _differences(measured: MeasuredLayout, setup: Setup, deployment: Deployment | None) -> list[str]:
    """Return, in words, each way in which the set-up is known to differ from the layout that was measured."""
    prefill_workers = setup.prefill_replicas > 0
    if deployment:
        simulated = MeasuredLayout.of(deployment.placement, prefill_workers)
    else:
        simulated = msgspec.structs.replace(
            measured,
            data_parallel_size=setup.data_parallel_size,
            speculative_tokens=setup.speculative_tokens,
            prefill_workers=prefill_workers,
        )
    return [
        f"{name} {getattr(measured, name)}, not {value}"
        for name, value in msgspec.structs.asdict(simulated).items()
        if value != getattr(measured, name)
    ]


def _link_speeds(
    setup: Setup, model: Model | None, sources: list[StepTime | None]
) -> tuple[dict[str, int | None], list[str]]:
    """Return each link's time for a token, from its flag or else the first source that has it, and any assumptions."""

    def token_ps(link: str) -> int | None:
        if (bandwidth := getattr(setup, f"{link}_bandwidth")) is None:
            return next((ps for each in sources if (ps := getattr(each, f"{link}_token_ps", None)) is not None), None)
        if not model:
            raise KvsimError(f"--{link}-bandwidth needs --model or --kv-bytes-per-token")
        if not bandwidth >= 0.001:
            raise KvsimError(f"--{link}-bandwidth is in GB a second, at least 0.001; not {bandwidth:g}")
        layout = model.layout(1)
        return round(1000 * layout.host_slot_bytes / layout.block_size * setup.data_parallel_size / bandwidth)

    speeds, assumed = {link: token_ps(link) for link in _LINKS}, []
    for link, used in (("pool", not _is_zero(setup.shared_pool)), ("transfer", setup.prefill_replicas)):
        if used and speeds[link] is None and speeds["host"] is not None:
            speeds[link] = speeds["host"]
            assumed.append(f"{link}_token_ps as host_token_ps, since the --timing file has none")
    if setup.prefill_replicas and speeds["transfer"] is None:
        raise _no_speed("the link from the prefill workers", "transfer")
    return speeds, assumed
