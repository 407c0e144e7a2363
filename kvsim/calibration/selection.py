"""Settles which one deployment a set of runs measured, from their labels and the user's options."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache

from kvsim.calibration.record import AUTO, LABELS
from kvsim.calibration.runs import MeasuredRun
from kvsim.errors import KvsimError
from kvsim.hardware.gpus import find_gpu
from kvsim.models.config import find_dtype, preset_name
from kvsim.specs import unknown_name_message

KV_DTYPES = {"0.5": "fp4", "1": "fp8", "2": "bf16", "4": "fp32"}
# The field of `Setup` that each label stands for.
SETTINGS = {
    "model": "model",
    "gpu": "gpu",
    "tp": "tensor_parallel_size",
    "dp": "data_parallel_size",
    "replicas": "replicas",
    "prefill_replicas": "prefill_replicas",
    "prefill_tp": "prefill_tensor_parallel_size",
    "prefill_dp": "prefill_data_parallel_size",
    "weights": "weight_dtype",
    "kv_bytes": "kv_dtype",
    "engine": "engine",
    "ep": "enable_expert_parallel",
}
_FLAGS = {label: "--" + setting.replace("_", "-") for label, setting in SETTINGS.items()}
# Their flags have defaults, and a default picks nothing.
_PICKED_BY_ONLY = ("dp", "replicas", "prefill_replicas", "engine")
# Runs that differ only in these are near enough to fit together, with a warning.
_MINOR = ("version", "ep")


def select_runs(
    runs: list[MeasuredRun], stated: Mapping[str, str], only: Mapping[str, str]
) -> tuple[list[MeasuredRun], dict[str, str], list[str]]:
    """The runs of one deployment, their labels, and warnings.

    A label that the user `stated` picks among several, and outranks a single one: a result file may name its
    model by a folder. `only` always picks.
    """
    read, warnings = len(runs), []
    for label in only:
        if label not in LABELS:
            raise KvsimError(f"--only: {unknown_name_message('column', label, LABELS)}")
    for label, wanted in (*stated.items(), *only.items()):
        found = _values(runs, label)
        if only.get(label) == wanted:
            kept = [run for run in runs if _value(run, label) == _plain(label, wanted)]
        elif len(found.keys() - {""}) > 1:
            chosen = _plain(label, wanted) if _plain(label, wanted) in found else AUTO
            kept = [run for run in runs if _value(run, label) in (chosen, "")]
        else:
            kept = runs
            if other := found.keys() - {"", AUTO, _plain(label, wanted)}:
                warnings.append(f"The runs give {label} as {other.pop()}, and {_FLAGS[label]} is taken in its place.")
        if not kept:
            raise KvsimError(f"no run has {label} {wanted}; there are {_listed(found)}")
        runs = kept
    if len(runs) < read:
        warnings.append(f"{read - len(runs):,} of the {read:,} runs are of other deployments, and were left out.")
    mixed = {label: found for label in LABELS if len((found := _values(runs, label)).keys() - {""}) > 1}
    if major := [label for label in mixed if label not in _MINOR]:
        flags = _FLAGS | {label: f"--only {label}={'NAME' if label == 'engine' else 'N'}" for label in _PICKED_BY_ONLY}
        choices = (f"{flags[label]}: {_listed(mixed[label])}" for label in major)
        raise KvsimError(
            f"these runs are of several deployments, and a timing file is for one. Choose {'; '.join(choices)}"
        )
    for label, found in mixed.items():
        warnings.append(f"Runs of more than one {label} are fitted together: {_listed(found)}. --only {label}=… picks.")
    labels = {label: value for run in runs for label, value in run.labels.items() if label not in mixed}
    labels = {label: value for label, value in labels.items() if value != AUTO}
    for label in labels.keys() - stated.keys():
        if silent := _values(runs, label)[""]:
            warnings.append(
                f"{silent} of the runs give no {label}, and are taken as of {labels[label]}, like the rest."
            )
    return runs, labels | dict(stated), warnings


@cache
def _plain(label: str, value: str) -> str:
    if label == "kv_bytes" or value == AUTO:
        return KV_DTYPES.get(value, value)
    if label == "ep" and value.isdecimal():
        return "on" if int(value) > 1 else "off"
    with suppress(KvsimError):
        if label == "gpu":
            return find_gpu(value).name
        if label == "weights":
            return find_dtype(label, value)
    return preset_name(value) if label == "model" else value.lower()


def has_expert_parallelism(labels: Mapping[str, str]) -> bool:
    return _plain("ep", labels.get("ep", "")) in ("on", "true")


def _value(run: MeasuredRun, label: str) -> str:
    return _plain(label, run.labels[label]) if label in run.labels else ""


def _values(runs: list[MeasuredRun], label: str) -> Counter[str]:
    return Counter(_value(run, label) for run in runs)


def _listed(found: Counter[str]) -> str:
    return ", ".join(f"{value or 'none'} ({count} runs)" for value, count in sorted(found.items()))
