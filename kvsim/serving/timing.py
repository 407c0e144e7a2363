"""Decides what a `--timing` file may be used for. Its step times hold only for the layout that was measured."""

from dataclasses import replace

import msgspec

from kvsim.errors import KvsimError
from kvsim.hardware.coverage import Coverage, MeasuredLayout
from kvsim.hardware.deployment import Deployment
from kvsim.hardware.step_time import StepTime
from kvsim.hardware.timing_file import Timing
from kvsim.models.config import DTYPE_BYTES
from kvsim.serving.config import Setup
from kvsim.settings import flag_of

_FIELDS_OF_THE_MODEL = {"layers", "hidden_size", "experts"}


def with_measured_hardware(setup: Setup, coverage: Coverage) -> Setup:
    """Return the set-up with the model, GPUs and number types that were measured, wherever the user named none."""
    layout = coverage.layout
    return replace(
        setup,
        model=setup.model or coverage.model or None,
        gpu=setup.gpu or coverage.gpu or None,
        tensor_parallel_size=setup.tensor_parallel_size or layout.tensor_parallel_size,
        weight_dtype=setup.weight_dtype or coverage.stated_weight_dtype or None,
        kv_dtype=setup.kv_dtype or coverage.stated_kv_dtype or None,
    )


def step_time_for(timing: Timing, setup: Setup, deployment: Deployment | None) -> tuple[StepTime, Coverage | None]:
    """Return a file's step times for the replicas of a set-up, and its measurements if they bound the error there.

    Raise if the file was measured on another layout. A file that does not record its layout is taken on trust.
    """
    if not timing.coverage:
        return timing.step_time, None
    measured = timing.coverage.layout
    simulated = _layout_of(setup, deployment, measured)
    differences = _differences(measured, simulated)
    # The scheduler and the workers' roles do not change what a given step costs. A narrower cache only makes it
    # cheaper, so the file then errs on the safe side.
    tolerated = {"engine", "prefill_workers"}
    if DTYPE_BYTES[simulated.kv_dtype] <= DTYPE_BYTES[measured.kv_dtype]:
        tolerated.add("kv_dtype")
    if refused := [words for name, words in differences.items() if name not in tolerated]:
        raise KvsimError(
            f"{setup.timing} was measured {'; '.join(dict.fromkeys(refused))}. Step times hold only for their own "
            "layout: simulate that one, calibrate this one, or leave out --timing"
        )
    if differences:
        remark = f"They were measured {'; '.join(differences.values())}, so their errors may be larger here."
        return with_remark(timing.step_time, remark), None
    return timing.step_time, timing.coverage


def prefill_workers_differ(setup: Setup, decode_deployment: Deployment | None) -> bool:
    """Return whether the prefill workers have other parallel sizes than the decode workers."""
    decode_gpus = decode_deployment.placement.tensor_parallel_size if decode_deployment else None
    gpus_differ = setup.prefill_tensor_parallel_size not in (None, decode_gpus)
    return gpus_differ or setup.prefill_data_parallel_size not in (None, setup.data_parallel_size)


def measured_prefill_workers(timing: Timing, deployment: Deployment) -> Timing | None:
    """Return the file's step times for prefill workers, if it has any that were measured on this very layout."""
    workers = timing.prefill_workers
    if not (workers and workers.coverage):
        return None
    measured = workers.coverage.layout
    placement = deployment.placement
    sizes = (placement.tensor_parallel_size, placement.ranks)
    return workers if sizes == (measured.tensor_parallel_size, measured.data_parallel_size) else None


def with_remark(step_time: StepTime, remark: str) -> StepTime:
    """Return the step times with a sentence added to the statement of their source."""
    return replace(step_time, source=f"{step_time.source} {remark}")


def _layout_of(setup: Setup, deployment: Deployment | None, measured: MeasuredLayout) -> MeasuredLayout:
    """Return the layout that is simulated. Whatever the set-up does not say is taken to be as it was measured."""
    has_prefill_workers = setup.prefill_replicas > 0
    if deployment:
        return MeasuredLayout.of(deployment.placement, has_prefill_workers)
    return msgspec.structs.replace(
        measured,
        data_parallel_size=setup.data_parallel_size,
        speculative_tokens=setup.speculative_tokens,
        prefill_workers=has_prefill_workers,
    )


def _differences(measured: MeasuredLayout, simulated: MeasuredLayout) -> dict[str, str]:
    """Return a phrase for each field in which two layouts differ, which goes on from "it was measured"."""
    phrases = {}
    for name, value in msgspec.structs.asdict(measured).items():
        if value == getattr(simulated, name):
            continue
        if name in _FIELDS_OF_THE_MODEL:
            phrases[name] = "with another --model"
        elif name == "prefill_workers":
            phrases[name] = f"{'with' if value else 'without'} prefill workers"
        elif name == "expert_parallel":
            phrases[name] = f"{'with' if value else 'without'} --enable-expert-parallel"
        else:
            phrases[name] = f"with {flag_of(name)} {value}, not {getattr(simulated, name)}"
    return phrases
