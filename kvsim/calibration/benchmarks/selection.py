"""Picks the benchmarks of one deployment, and works out its settings from their labels and the user's options."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from statistics import fmean

from kvsim import text
from kvsim.calibration.benchmarks.measured import MeasuredBenchmark
from kvsim.calibration.benchmarks.record import AUTO, LABELS, LAYOUT_LABELS
from kvsim.errors import KvsimError
from kvsim.hardware.gpus import find_gpu
from kvsim.launch.engines import ENGINES
from kvsim.models.config import DTYPE_BYTES, find_dtype, preset_name
from kvsim.serving.config import Setup
from kvsim.specs import unknown_name_message

_KV_DTYPE_OF_BYTES = {"0.5": "fp4", "1": "fp8", "2": "bf16", "4": "fp32"}
# The field of `Setup` that each label stands for.
_SETTING_OF_LABEL = {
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
# These labels' flags have defaults, and a flag that is at its default picks nothing. So only `--only` can pick them.
_PICKED_BY_ONLY = {"dp": "N", "replicas": "N", "prefill_replicas": "N", "engine": "NAME"}
# Benchmarks that differ only in these labels are near enough to be fitted together, with a warning.
_MINOR_LABELS = ("version", "ep")
# The value that stands for a label which a benchmark does not have.
_UNLABELLED = ""


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The benchmarks of one deployment, and the settings that simulate it."""

    benchmarks: list[MeasuredBenchmark]
    setup: Setup
    assumptions: list[str]
    warnings: list[str]


def select_deployment(benchmarks: list[MeasuredBenchmark], options: Setup, only: Mapping[str, str]) -> Selection:
    """Return the benchmarks that the user's options and `--only` pick. Raise if they are of several deployments."""
    for label in only:
        if label not in LABELS:
            raise KvsimError(f"--only: {unknown_name_message('column', label, LABELS)}")
    stated = _labels_of_options(options)
    picked, warnings = _pick(benchmarks, stated, only)
    if num_left_out := len(benchmarks) - len(picked):
        warnings.append(
            f"{num_left_out:,} of the {len(benchmarks):,} runs are of other deployments, and were left out."
        )
    labels, label_warnings = _common_labels(picked, stated)
    setup = _setup_of_labels(labels | stated, options)

    assumptions = []
    acceptance_lengths = [benchmark.acceptance_length for benchmark in picked if benchmark.acceptance_length]
    if acceptance_lengths and setup.acceptance_length is None:
        setup = replace(setup, acceptance_length=round(fmean(acceptance_lengths), 2))
        assumptions.append(f"--acceptance-length {setup.acceptance_length:g}, the mean that the runs report")
    if setup.engine != options.engine:
        assumptions.append(f"--engine {setup.engine}, since the runs are {ENGINES[setup.engine].NAME}'s")
    return Selection(benchmarks=picked, setup=setup, assumptions=assumptions, warnings=warnings + label_warnings)


def _pick(
    benchmarks: list[MeasuredBenchmark], stated: Mapping[str, str], only: Mapping[str, str]
) -> tuple[list[MeasuredBenchmark], list[str]]:
    """Return the benchmarks that have the wanted labels, and warnings.

    `only` always filters. A label that the user `stated` with a flag filters if the benchmarks differ in it. If they
    all agree, it overrides their value instead, since a result file may name its model by a folder.
    """
    warnings = []
    for label, wanted in (*stated.items(), *only.items()):
        counts = _value_counts(benchmarks, label)
        values = counts.keys() - {_UNLABELLED}
        wanted_value = _normalized(label, wanted)
        if only.get(label) == wanted:
            accepted_values = {wanted_value}
        elif len(values) > 1:
            accepted_values = {wanted_value if wanted_value in values else AUTO, _UNLABELLED}
        else:
            if overridden := values - {AUTO, wanted_value}:
                warnings.append(
                    f"The runs give {label} as {overridden.pop()}, and {_flag(label)} is taken in its place."
                )
            continue
        benchmarks = [benchmark for benchmark in benchmarks if _value(benchmark, label) in accepted_values]
        if not benchmarks:
            raise KvsimError(f"no run has {label} {wanted}; there are {_counts_in_words(counts)}")
    return benchmarks, warnings


def _common_labels(benchmarks: list[MeasuredBenchmark], stated: Mapping[str, str]) -> tuple[dict[str, str], list[str]]:
    """Return the labels on which the benchmarks agree, and warnings. Raise if they differ in one that matters."""
    counts = {label: _value_counts(benchmarks, label) for label in LABELS}
    mixed = [label for label in LABELS if len(counts[label].keys() - {_UNLABELLED}) > 1]
    if major := [label for label in mixed if label not in _MINOR_LABELS]:
        choices = "; ".join(f"{_option_that_picks(label)}: {_counts_in_words(counts[label])}" for label in major)
        raise KvsimError(f"these runs are of several deployments, and a timing file is for one. Choose {choices}")
    warnings = [
        f"Runs of more than one {label} are fitted together: {_counts_in_words(counts[label])}. --only {label}=… picks."
        for label in mixed
    ]

    labels: dict[str, str] = {}
    for benchmark in benchmarks:
        labels |= {label: value for label, value in benchmark.labels.items() if label not in mixed and value != AUTO}
    for label, value in labels.items():
        num_unlabelled = counts[label][_UNLABELLED]
        if num_unlabelled and label not in stated:
            warnings.append(
                f"{num_unlabelled} of the runs give no {label}, and are taken as of {value}, like the rest."
            )
    return labels, warnings


def _labels_of_options(options: Setup) -> dict[str, str]:
    """Return the settings that are not at their defaults, as labels."""
    labels = {}
    for label, setting in _SETTING_OF_LABEL.items():
        if getattr(options, setting) != getattr(Setup, setting):
            labels[label] = str(getattr(options, setting))
    if options.kv_dtype:
        labels["kv_bytes"] = str(DTYPE_BYTES[find_dtype("--kv-dtype", options.kv_dtype)])
    if options.enable_expert_parallel:
        labels["ep"] = "on"
    return labels


def _setup_of_labels(labels: Mapping[str, str], options: Setup) -> Setup:
    """Return the user's options with the deployment that the labels describe filled in."""
    if missing_flags := [f"--{label}" for label in ("model", "gpu") if label not in labels]:
        raise KvsimError(f"the runs do not say what they measured: give {' and '.join(missing_flags)}")
    sizes = {label: labels[label] for label in LAYOUT_LABELS if label in labels}
    for label, size in sizes.items():
        if not size.isdecimal():
            raise KvsimError(f"{label} is a number of {'GPUs' if 'tp' in label else 'engines'}, not {size!r}")
    kv_bytes = labels.get("kv_bytes", "")
    if kv_bytes and kv_bytes not in _KV_DTYPE_OF_BYTES:
        raise KvsimError(
            f"kv_bytes is the size of one cached number, {' or '.join(_KV_DTYPE_OF_BYTES)}; not {kv_bytes!r}"
        )
    return replace(
        options.changed({_SETTING_OF_LABEL[label]: int(size) for label, size in sizes.items()}),
        model=labels["model"],
        gpu=labels["gpu"],
        weight_dtype=labels.get("weights"),
        kv_dtype=options.kv_dtype or _KV_DTYPE_OF_BYTES.get(kv_bytes),
        # Other engines schedule much as vLLM does.
        engine="sglang" if labels.get("engine", "").lower() == "sglang" else "vllm",
        enable_expert_parallel=_normalized("ep", labels.get("ep", "")) in ("on", "true"),
    )


@cache
def _normalized(label: str, value: str) -> str:
    """Return one spelling for all values of a label that mean the same, such as h100 and h100_sxm."""
    if value == AUTO:
        return value
    if label == "kv_bytes":
        return _KV_DTYPE_OF_BYTES.get(value, value)
    if label == "model":
        return preset_name(value)
    if label == "ep" and value.isdecimal():
        return "on" if int(value) > 1 else "off"
    # An unknown name is an error only if its benchmarks are picked.
    with suppress(KvsimError):
        if label == "gpu":
            return find_gpu(value).name
        if label == "weights":
            return find_dtype(label, value)
    return value.lower()


def _value(benchmark: MeasuredBenchmark, label: str) -> str:
    """Return the normalized value that a benchmark has for a label."""
    return _normalized(label, benchmark.labels[label]) if label in benchmark.labels else _UNLABELLED


def _value_counts(benchmarks: list[MeasuredBenchmark], label: str) -> Counter[str]:
    """Return how many benchmarks have each value of a label."""
    return Counter(_value(benchmark, label) for benchmark in benchmarks)


def _counts_in_words(counts: Counter[str]) -> str:
    """Return a label's values with their counts, like "1 (4 runs), 2 (1 run)"."""
    return ", ".join(f"{value or 'none'} ({text.count(count, 'run')})" for value, count in sorted(counts.items()))


def _flag(label: str) -> str:
    """Return the flag of the setting that a label stands for."""
    return "--" + _SETTING_OF_LABEL[label].replace("_", "-")


def _option_that_picks(label: str) -> str:
    """Return the option with which a user can pick one value of a label."""
    return f"--only {label}={_PICKED_BY_ONLY[label]}" if label in _PICKED_BY_ONLY else _flag(label)
